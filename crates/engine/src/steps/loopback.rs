//! A container's `lo`. It ends with the namespace and serves all its networks, so it has no record.

use cni::{CniResult, Target};
use kernel::{LOOPBACK_INDEX, Link, LinkChange, Namespace};
use model::{Edit, Mandate, Mode, Scope};

use crate::attachment::Attachment;
use crate::planning::facts::Lookup;
use crate::planning::request::Request;
use crate::resources::Options;
use crate::{Result, transition};

pub(crate) fn add(
    attachment: &mut Attachment,
    request: &Request,
    target: &Target,
    namespace: Option<&Namespace>,
) -> Result<CniResult> {
    // The plan refuses a `lo` that is not as the kernel makes it.
    Lookup::new(attachment, request, target, namespace).plan(None)?;
    bring_up(attachment, Options::new(Mode::Add, namespace))?;
    Lookup::new(attachment, request, target, namespace).result(None)
}

/// If so, CHECK needs no journal.
pub(crate) fn is_up(namespace: Option<&Namespace>) -> Result<bool> {
    let link = namespace.map(|one| one.route_socket().link_at(LOOPBACK_INDEX));
    Ok(link.transpose()?.flatten().is_some_and(|link| link.up))
}

pub(crate) fn check(attachment: &mut Attachment, options: Options) -> Result<()> {
    if is_up(options.namespace)? {
        return Ok(());
    }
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
        let outcome = bring_up(attachment, options);
        attachment.mandate = Mandate::Heal;
        return outcome;
    }
    bring_up(attachment, options)
}

fn bring_up(attachment: &mut Attachment, options: Options) -> Result<()> {
    let mut report = transition::apply(attachment, &Scope::of([&Edit::LOOPBACK_UP]), options)?;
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
