//! Netfilter rules. All that one call changes goes in one batch, under the host's lock.

mod batch;
mod contest;
mod deferral;
mod flows;
pub mod localnet;
mod ports;
pub(crate) mod release;
mod sound;
mod stale;
pub(crate) mod zone;

use model::{Difference, Mode, Record, Spec};
use netfilter::{Owner, Purpose};

use crate::host::locks::{self, Shared};
use crate::host::port_index::Access;
use crate::resources::Options;
use crate::{Error, Host, Result};

pub(crate) use batch::RemovedOwner;
pub use batch::{Batch, ruleset};
pub(crate) use contest::note_own_waits;
pub(crate) use deferral::renew_claim;
pub use flows::StaleFlows;
pub use localnet::guard_idle_links;
pub use sound::with_sound_rules;
pub use stale::{remove_stale_rules, remove_stale_rules_of};

/// An attachment whose rules are to be as its record says.
pub(crate) struct Subject<'a> {
    pub record: &'a Record,
    pub spec: &'a Spec,
    pub options: Options<'a>,
    /// Set if the record may just have changed.
    pub before: Option<&'a Spec>,
    /// Whether the container may have sent while its rules were gone.
    pub was_running: bool,
}

impl<'a> Subject<'a> {
    pub fn to_repair(record: &'a Record, spec: &'a Spec) -> Self {
        Self {
            record,
            spec,
            options: Options::new(Mode::Repair, None),
            before: None,
            was_running: true,
        }
    }
}

pub fn owner(record: &Record) -> Owner {
    Owner {
        key: record.id.key(),
        id: Some(record.id.clone()),
        origin: record.placement.origin.to_string(),
        addresses: record.addresses(),
    }
}

/// How an attachment's rules differ. This takes no lock.
pub(crate) fn compare(
    host: &Host,
    subject: &Subject,
    purposes: &[Purpose],
) -> Result<Vec<Difference>> {
    let mut flows = StaleFlows::default();
    let mut batch = Batch::new(host, host.netfilter()?.plan(), &mut flows, Access::Read);

    batch.want(subject, purposes)
}

/// Whether [`change`] would have nothing to do. This takes no lock.
pub fn is_idle(host: &Host, draw_up: impl FnOnce(&mut Batch) -> Result<()>) -> Result<bool> {
    let mut flows = StaleFlows::default();
    let mut batch = Batch::new(host, host.netfilter()?.plan(), &mut flows, Access::Read);
    draw_up(&mut batch)?;
    Ok(batch.plan.is_empty())
}

/// Draws up a batch and applies it. Ports that it frees go to their next claimants in the same batch.
/// Returns what `draw_up` made of the host as it first found it.
pub fn change<T>(
    host: &Host,
    flows: &mut StaleFlows,
    mut draw_up: impl FnMut(&mut Batch) -> Result<T>,
) -> Result<T> {
    // Programs that do not take our lock, such as Nomad and Docker, may get in a plan's way.
    const ATTEMPTS: u32 = 3;
    let lock = locks::lock(host, Shared::Rules)?;
    let mut first = None;
    let mut reassigns_ports = true;
    let mut attempt = 0;
    loop {
        attempt += 1;
        let mut batch = Batch::new(host, host.netfilter()?.plan(), flows, Access::Write);
        let drawn = draw_up(&mut batch)?;
        let found = first.take().unwrap_or(drawn);
        let next_holders = batch.next_holders()?;
        let has_next_holders = reassigns_ports && !next_holders.is_empty();
        let served = if has_next_holders {
            batch.reassign_freed_ports(&next_holders)
        } else {
            Ok(())
        };
        match served.and_then(|()| batch.apply()) {
            Ok(contest) => {
                drop(lock);
                contest.note_displacements();
                return Ok(found);
            }
            Err(Error::Netfilter(error)) if error.may_be_a_race() && attempt < ATTEMPTS => {}
            // Another container's fault must not fail this one's call.
            Err(error) if has_next_holders => {
                cni::warn(format_args!("cannot hand a port over: {error}"));
                reassigns_ports = false;
            }
            Err(error) => return Err(error),
        }
        first = Some(found);
    }
}
