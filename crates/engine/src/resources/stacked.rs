//! A stacked link. It is made under a name of the attachment's own, tagged, and only then given the
//! interface's name, so that it can be told from a stranger's at every moment.

use kernel::{Link, LinkChange, Namespace, NewStacked};
use model::{LinkSpec, Side, Stacked};

use crate::attachment::tags::{self, DYING};
use crate::attachment::{Attachment, location};
use crate::{Error, Result};

pub(super) fn make(
    attachment: &Attachment,
    namespace: &Namespace,
    stacked: &Stacked,
    wanted: &LinkSpec,
) -> Result<()> {
    location::refuse_foreign_interface(attachment, namespace)?;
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
    let draft = tags::draft_name(&attachment.key);
    let new = NewStacked {
        name: &draft,
        parent: &parent,
        stacking: stacked.stacking,
        mac: wanted.mac.map(|(mac, _)| mac),
        mtu: wanted.mtu.map(|(mtu, _)| mtu),
        broadcast_queue: stacked.broadcast_queue,
    };
    once_free(|| socket.create_stacked(&new, namespace))?;
    match namespace.route_socket().link_named(&draft)? {
        Some(link) => give_name(attachment, namespace, &link),
        None => Err(Error::Refused(format!(
            "{ifname} was deleted as it was made"
        ))),
    }
}

/// The link must be down.
pub(super) fn give_name(attachment: &Attachment, namespace: &Namespace, link: &Link) -> Result<()> {
    let id = &attachment.record.id;
    tags::tag_stacked(namespace, link, id, &tags::addresses_on(link, &id.network))?;
    let socket = namespace.route_socket();
    Ok(socket.change(link, LinkChange::Name(&id.ifname))?)
}

/// Links on one parent cannot share a MAC, nor ipvlans an address. The container's last link may
/// still have them, while its namespace ends.
pub(super) fn once_free(change: impl Fn() -> kernel::Result<()>) -> Result<()> {
    let mut outcome = Ok(());
    deadline::poll(DYING, || {
        outcome = change();
        let is_taken = |error: &kernel::Error| error.is(&[libc::EADDRINUSE]);
        Ok::<_, Error>(!outcome.as_ref().is_err_and(is_taken))
    })?;
    Ok(outcome?)
}
