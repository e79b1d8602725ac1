//! A container's `lo`. It ends with the namespace and serves all its networks, so it has no record.

use cni::{CniResult, Target};
use kernel::{Family, LOOPBACK_INDEX, Link, LinkChange, Namespace};
use model::{Attribute, Edit, LinkId, Mode, Scope, Spec};

use crate::Result;
use crate::attachment::{Attachment, Mandate};
use crate::facts::Lookup;
use crate::reconcile::{self, Options};
use crate::request::Request;

const UP: Edit = Edit::Set(LinkId::Loopback, Attribute::Up);

pub(crate) fn add(
    attachment: &mut Attachment,
    request: &Request,
    target: &Target,
    namespace: Option<&Namespace>,
) -> Result<CniResult> {
    let edits = Lookup {
        attachment,
        request,
        target,
        namespace,
        adoption: None,
    }
    .plan(None)?;
    reconcile(attachment, &edits, Options::new(Mode::Add, namespace))?;
    Lookup {
        attachment,
        request,
        target,
        namespace,
        adoption: None,
    }
    .result(None)
}

pub(crate) fn check(attachment: &mut Attachment, options: Options) -> Result<()> {
    // It comes before the interface in a list, and is the container's only once that is there.
    if let (Some(namespace), Mode::Repair, Mandate::Heal) =
        (options.namespace, options.mode, attachment.mandate)
        && !namespace
            .route_socket()
            .links()?
            .iter()
            .any(Link::is_in_use)
    {
        attachment.mandate = Mandate::Restore;
        let outcome = reconcile(attachment, &[UP], options);
        attachment.mandate = Mandate::Heal;
        return outcome;
    }
    reconcile(attachment, &[UP], options)
}

fn reconcile(attachment: &mut Attachment, edits: &[Edit], options: Options) -> Result<()> {
    let (spec, scope) = (Spec::of(edits), Scope::of(edits));
    let mut report =
        reconcile::reconcile(attachment, &spec, &scope, options, &mut Default::default())?;
    report.left.append(&mut report.changed);
    report.into_result()
}

/// Another network may still serve the container, or the path may by now be another container's.
pub(crate) fn delete(target: &Target) -> Result<()> {
    let Some(namespace) = target.find_namespace()? else {
        return Ok(());
    };
    let socket = namespace.route_socket();
    let links = socket.links()?;
    let loopback = links.iter().find(|link| link.index == LOOPBACK_INDEX);
    if let (Some(link), false) = (loopback, links.iter().any(Link::is_in_use)) {
        socket.change(link, LinkChange::Down)?;
    }
    Ok(())
}

/// The edit that a record lacks, if `lo` has gone down. It has an IPv4 address only once it has been up.
pub(crate) fn lost_edit(namespace: Option<&Namespace>) -> Result<Option<Edit>> {
    let Some(socket) = namespace.map(Namespace::route_socket) else {
        return Ok(None);
    };
    Ok(match socket.link_at(LOOPBACK_INDEX)? {
        Some(link) if !link.up && !socket.addresses_on(&link, Family::V4)?.is_empty() => Some(UP),
        _ => None,
    })
}
