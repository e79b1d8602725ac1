//! All that a transition sees of the host, and does to it. The tests stand a fake in its place.

use std::path::Path;

use model::{Difference, Mandate, Observed, Record, Removal, Resource, Spec};
use netfilter::Purpose;

use crate::Result;

/// How far a record is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Write {
    /// Not at all, which is safe while the journal names all that the record does.
    Later,
    /// A full or read-only disk is only warned of.
    IfPossible,
    /// It survives a kill.
    Save,
    /// It survives a power cut.
    Commit,
}

/// The specs that a transition is between, and what it has seen so far.
pub(crate) struct View<'a> {
    /// `None` if the record has not changed.
    pub before: Option<&'a Spec>,
    pub after: &'a Spec,
    pub observed: Observed,
}

/// A point on the way to a working interface, with work that no diff asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Milestone {
    /// A repair is about to make the interface again.
    InterfaceIsLost,
    /// It is there, and its addresses have no rules yet.
    InterfaceExists {
        is_new: bool,
    },
    /// It is about to get its addresses, so it gets its tags.
    RulesAreInPlace,
    ResultIsCompared,
    /// The call waits for the first packet's way to be clear.
    LinksAreSetUp,
}

pub(crate) trait Kernel {
    /// The attachment's, as this call has it.
    fn record(&mut self) -> &mut Record;
    fn write(&mut self, how: Write) -> Result<()>;
    /// Whether the reference plugins may have made the attachment, in their own way.
    fn is_adopting(&self) -> bool;
    fn mandate(&self) -> Mandate;
    /// Whether the container's side is in reach.
    fn has_namespace(&self) -> bool;

    fn observe(&mut self, resource: &Resource, view: &mut View) -> Result<()>;
    /// Fails with [`Error::Differences`](crate::Error::Differences) if it must be left as it is.
    fn correct(&mut self, difference: &Difference, view: &mut View) -> Result<()>;
    /// Takes the recorded addresses' leases again.
    fn restore_leases(&mut self) -> Result<()>;
    /// Returns how the rules differed. Unless this is a CHECK, they are then corrected in one batch.
    fn want_rules(
        &mut self,
        purposes: &[Purpose],
        view: &View,
        was_running: bool,
    ) -> Result<Vec<Difference>>;
    fn pass(&mut self, milestone: Milestone, view: &mut View) -> Result<()>;

    fn remove(&mut self, removal: &Removal, before: &Spec) -> Result<()>;
    /// Frees the attachment's leases in `directory`, but for those that the record has.
    fn free_leases(&mut self, directory: &Path, former: &Record) -> Result<()>;
}
