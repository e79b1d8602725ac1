//! The usual transitions, on the real kernel.

use kernel::{Family, LOOPBACK_INDEX, Namespace};
use model::{Difference, Edit, Mode, Part, Record, Resource, Scope};

use super::{Policy, Report, Write, spec_of, transition, walk};
use crate::Result;
use crate::attachment::{Attachment, finder};
use crate::host::events;
use crate::resources::Options;
use crate::transition::linux::Linux;
use crate::transition::remains::Remains;

pub(crate) fn to(
    attachment: &mut Attachment,
    next: Record,
    options: Options,
    scope: &Scope,
    write: Write,
) -> Result<Report> {
    let policy = Policy::new(options.mode, scope, write);
    Linux::serve(attachment, options, |linux| transition(linux, next, policy))
}

/// How the resources of `scope` differ from the record.
pub fn compare(
    attachment: &mut Attachment,
    scope: &Scope,
    options: Options,
) -> Result<Vec<Difference>> {
    let options = Options {
        mode: Mode::Check,
        ..options
    };
    let spec = spec_of(&attachment.record, scope);
    let policy = Policy::new(Mode::Check, scope, Write::Later);
    Ok(Linux::serve(attachment, options, |linux| {
        walk::run(linux, None, &spec, policy)
    })?
    .left)
}

/// Corrects them, as far as the attachment's mandate goes.
pub(crate) fn apply(
    attachment: &mut Attachment,
    scope: &Scope,
    options: Options,
) -> Result<Report> {
    let mut next = attachment.record.clone();
    let chooses_tables = options.mode != Mode::Check && chooses_tables(&next, scope);
    let Some(namespace) = options.namespace.filter(|_| chooses_tables) else {
        return to(attachment, next, options, scope, Write::Later);
    };
    // The container's other networks may be choosing theirs just now.
    let _lock = namespace.lock()?;
    let mut write = Write::Later;
    if attachment.may_write_inside() || finder::interface_of(attachment, namespace)?.is_none() {
        next = next.with_own_tables(&namespace.route_socket().routing_rules()?);
    }
    if next != attachment.record {
        write = Write::IfPossible;
    }
    to(attachment, next, options, scope, write)
}

pub(crate) fn chooses_tables(record: &Record, scope: &Scope) -> bool {
    scope.contains(&Resource::PolicyRouting) && record.has(Part::PolicyRouting)
}

/// The same, and logs what it has corrected.
pub(crate) fn repair(
    attachment: &mut Attachment,
    scope: &Scope,
    options: Options,
) -> Result<Report> {
    let report = apply(attachment, scope, options)?;
    events::log_repair(attachment.host, &attachment.record, &report.corrected);
    Ok(report)
}

/// It needs no more than the attachment's identity. What could not be removed stays in the journal.
pub(crate) fn remove(attachment: &mut Attachment, remains: &Remains) -> Result<()> {
    let options = Options {
        mode: Mode::Delete,
        namespace: remains.namespace.as_ref(),
        adoption: Some(&remains.links),
    };
    let policy = Policy {
        cleared: &remains.parts,
        presumed: &remains.presumed,
        lease_directories: &remains.lease_directories,
        ..Policy::removal(Mode::Delete, Write::IfPossible)
    };
    let next = attachment.record.without(&remains.parts);
    Linux::serve(attachment, options, |linux| {
        linux.remains = Some(remains);
        transition(linux, next, policy).map(drop)
    })
}

/// Takes from the host what `forget` takes from the record, which the caller will write.
pub(crate) fn withdraw(
    attachment: &mut Attachment,
    forget: impl FnOnce(&mut Record),
) -> Result<()> {
    let mut next = attachment.record.clone();
    forget(&mut next);
    to(
        attachment,
        next,
        Options::new(Mode::Delete, None),
        &Scope::EMPTY,
        Write::Later,
    )
    .map(drop)
}

/// All of an attachment's resources. They include `lo` if that has gone down, which shows since it has an
/// IPv4 address only once it has been up.
pub fn whole_scope(record: &Record, namespace: Option<&Namespace>) -> Result<Scope> {
    let mut scope = Scope::of(record.edits());
    if let Some(socket) = namespace.map(Namespace::route_socket)
        && let Some(link) = socket.link_at(LOOPBACK_INDEX)?.filter(|link| !link.up)
        && !socket.addresses_on(&link, Family::V4)?.is_empty()
    {
        scope.extend([&Edit::LOOPBACK_UP]);
    }
    Ok(scope)
}
