//! An interface with no end on the host. It is made under a name of the attachment's own, tagged, and only
//! then given the interface's name, so that it can be told from a stranger's at every moment.

use std::net::IpAddr;

use kernel::{Driver, Link, LinkChange, Namespace, NewStacked};
use model::{LinkSpec, Side, Stacked, Standalone};

use super::device;
use crate::attachment::tags::{self, DYING};
use crate::attachment::{Attachment, location};
use crate::{Error, Result};

pub(super) fn make(
    attachment: &Attachment,
    namespace: &Namespace,
    kind: &Standalone,
    wanted: &LinkSpec,
) -> Result<()> {
    location::refuse_foreign_interface(attachment, namespace)?;
    let (socket, draft) = (namespace.route_socket(), tags::draft_name(&attachment.key));
    match kind {
        Standalone::Stacked(stacked) => stack(attachment, namespace, stacked, &draft, wanted)?,
        Standalone::Dummy => socket.create_dummy(&draft)?,
        Standalone::Tap(options) => namespace.enter(|| options.create(&draft))?,
        Standalone::Device(device) => return device::lend(attachment, namespace, device),
    }
    let deleted = || {
        Error::Refused(format!(
            "{} was deleted as it was made",
            attachment.record.id.ifname
        ))
    };
    give_name(
        attachment,
        namespace,
        &socket.link_named(&draft)?.ok_or_else(deleted)?,
        kind.driver(),
    )
}

fn stack(
    attachment: &Attachment,
    namespace: &Namespace,
    stacked: &Stacked,
    draft: &str,
    wanted: &LinkSpec,
) -> Result<()> {
    let socket = match stacked.parent_side {
        Side::Host => &attachment.host.socket,
        Side::Container => namespace.route_socket(),
    };
    let (name, ifname) = (&stacked.parent, &attachment.record.id.ifname);
    let parent = socket.link_named(name)?.ok_or_else(|| {
        Error::Refused(format!(
            "the parent of {ifname}, the link {name}, is missing"
        ))
    })?;
    let new = NewStacked {
        name: draft,
        parent: &parent,
        stacking: stacked.stacking,
        mac: wanted.mac.map(|(mac, _)| mac),
        mtu: wanted.mtu.map(|(mtu, _)| mtu),
        broadcast_queue: stacked.broadcast_queue,
    };
    once_free(|| socket.create_stacked(&new, namespace))
}

/// The link must be down.
pub(super) fn give_name(
    attachment: &Attachment,
    namespace: &Namespace,
    link: &Link,
    driver: Driver,
) -> Result<()> {
    let id = &attachment.record.id;
    tag(
        attachment,
        namespace,
        link,
        driver,
        &tags::addresses_on(link, &id.network),
    )?;
    Ok(namespace
        .route_socket()
        .change(link, LinkChange::Name(&id.ifname))?)
}

pub(crate) fn tag(
    attachment: &Attachment,
    namespace: &Namespace,
    link: &Link,
    driver: Driver,
    addresses: &[IpAddr],
) -> Result<()> {
    match driver {
        Driver::Device => device::claim(attachment, namespace, link),
        _ => tags::tag_standalone(namespace, link, &attachment.record.id, addresses),
    }
}

/// Links on one parent cannot share a MAC or a VLAN, nor ipvlans an address. The container's last link may
/// still have them, while its namespace ends.
pub(super) fn once_free(change: impl Fn() -> kernel::Result<()>) -> Result<()> {
    let mut outcome = Ok(());
    deadline::poll(DYING, || {
        outcome = change();
        let is_taken = |error: &kernel::Error| error.is(&[libc::EADDRINUSE, libc::EEXIST]);
        Ok::<_, Error>(!outcome.as_ref().is_err_and(is_taken))
    })?;
    Ok(outcome?)
}
