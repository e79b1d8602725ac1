//! From one record to the next: what that no longer has is removed, then it is written, and then what it has
//! is made so. A kill therefore leaves nothing in the kernel that the journal does not name.
//!
//! | Verb | The next record |
//! |---|---|
//! | ADD | This one, with a step as its plugin now plans it ([`attempt`]) |
//! | A failed ADD | The one that it found |
//! | DEL, reclaim | This one, without some parts or all |
//! | Repair | The same |
//! | CHECK | The same, and nothing is applied |

pub(crate) mod attempt;
pub mod calls;
pub(crate) mod group;
mod kernel;
pub(crate) mod linux;
pub(crate) mod placement;
pub mod reclaim;
pub(crate) mod remains;
mod report;
#[cfg(test)]
mod tests;
mod walk;

pub use self::calls::compare;
pub(crate) use self::calls::{apply, remove, repair};
pub(crate) use self::kernel::{Kernel, Write};
pub use self::report::Report;

use std::collections::BTreeSet;
use std::mem;
use std::path::PathBuf;

use model::{Edit, LinkId, Mode, Part, Record, Removal, Resource, Scope, Spec};

use crate::Result;
use crate::error::{Failures, despite_the_disk};

#[derive(Clone, Copy)]
pub(crate) struct Policy<'a> {
    pub mode: Mode,
    /// What is to be made as the next record says. Removal needs no scope.
    pub scope: &'a Scope,
    pub write: Write,
    /// Parts of which all that bears the attachment's name goes, whether or not it is recorded.
    pub cleared: &'a [Part],
    /// What the attachment is taken to have besides its record.
    pub presumed: &'a [Edit],
    /// The record that a failed transition was bound for. Whatever is otherwise there is enforced.
    pub abandoned: Option<&'a Record>,
    /// Where it may hold leases that the next record lacks.
    pub lease_directories: &'a [PathBuf],
}

impl<'a> Policy<'a> {
    pub fn new(mode: Mode, scope: &'a Scope, write: Write) -> Self {
        Self {
            mode,
            scope,
            write,
            cleared: &[],
            presumed: &[],
            abandoned: None,
            lease_directories: &[],
        }
    }

    /// For a transition that makes nothing.
    pub fn removal(mode: Mode, write: Write) -> Self {
        Self::new(mode, const { &Scope::EMPTY }, write)
    }
}

fn spec_of(record: &Record, scope: &Scope) -> Spec {
    let has_loopback = scope.contains(&Resource::Link(LinkId::Loopback));
    Spec::of(
        has_loopback
            .then_some(Edit::LOOPBACK_UP)
            .iter()
            .chain(record.edits()),
    )
}

pub(crate) fn transition(kernel: &mut impl Kernel, next: Record, policy: Policy) -> Result<Report> {
    let after = spec_of(&next, policy.scope);
    if next == *kernel.record() && policy.write == Write::Later && policy.cleared.is_empty() {
        return walk::run(kernel, None, &after, policy);
    }
    let mut before = spec_of(kernel.record(), policy.scope);
    policy
        .presumed
        .iter()
        .for_each(|edit| before.apply(edit.clone()));
    let mut ending = Vec::from(Part::HELD);
    ending.retain(|&part| {
        (policy.cleared.contains(&part) || kernel.record().has(part)) && !next.has(part)
    });

    let mut failures = Failures::default();
    let held_back = remove_all(kernel, &before, &after, policy, &mut failures);
    if !failures.0.is_empty() {
        // What is left stays in the record, for the next DEL.
        let keeps_leases = policy.mode != Mode::Delete;
        ending
            .retain(|part| !(held_back.contains(part) || (keeps_leases && *part == Part::Leases)));
        let rest = kernel.record().without(&ending);
        let mut policy = Policy {
            write: Write::IfPossible,
            ..policy
        };
        if !ending.contains(&Part::Leases) {
            policy.lease_directories = &[];
        }
        failures.keep(conclude_removal(kernel, rest, &ending, policy));
        return failures.into_result().map(|()| Report::default());
    }
    if policy.scope.is_empty() {
        return conclude_removal(kernel, next, &ending, policy).map(|()| Report::default());
    }

    let former = mem::replace(kernel.record(), next);
    if let Err(error) = kernel.write(policy.write) {
        *kernel.record() = former;
        return Err(error);
    }
    let before = policy.abandoned.map_or(before, Record::spec);
    let report = walk::run(kernel, Some(&before), &after, policy)?;
    if report.is_whole() {
        free_leases(kernel, &former, policy)?;
    }
    Ok(report)
}

/// Goes on past failures. Returns the parts that those hold back.
fn remove_all(
    kernel: &mut impl Kernel,
    before: &Spec,
    after: &Spec,
    policy: Policy,
    failures: &mut Failures,
) -> Vec<Part> {
    let mut held_back = Vec::new();
    for removal in model::removals(before, after, policy.cleared, policy.mode) {
        // An IPAM plugin would free an address to which rules still lead.
        if matches!(removal, Removal::Grant(_)) && held_back.contains(&Part::Ports) {
            break;
        }
        if failures.keep(kernel.remove(&removal, before)).is_none() {
            held_back.extend(removal.holds_back());
        }
    }
    held_back
}

/// The leases go last, and stay in the record until they have.
fn conclude_removal(
    kernel: &mut impl Kernel,
    next: Record,
    ending: &[Part],
    policy: Policy,
) -> Result<()> {
    let former = mem::replace(kernel.record(), next);
    let mut freed = free_leases(kernel, &former, policy);
    if freed.is_err() && ending.contains(&Part::Leases) {
        let others = ending.iter().copied().filter(|&part| part != Part::Leases);
        *kernel.record() = former.without(&Vec::from_iter(others));
        freed = despite_the_disk(freed);
    }
    let written = kernel.write(policy.write);
    freed.and(written)
}

/// Frees those that the record no longer has.
fn free_leases(kernel: &mut impl Kernel, former: &Record, policy: Policy) -> Result<()> {
    let ended = former
        .leases()
        .filter(|_| kernel.record().leases().is_none());
    let recorded = ended.map(|leases| &leases.directory).into_iter();
    let directories = BTreeSet::from_iter(recorded.chain(policy.lease_directories));
    directories
        .into_iter()
        .try_for_each(|directory| kernel.free_leases(directory, former))
}
