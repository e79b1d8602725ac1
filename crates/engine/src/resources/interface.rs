//! Removing the container's interface, or only its addresses.

use std::net::IpAddr;

use kernel::{Driver, Family, Link, Namespace, RouteSocket};
use model::Evidence;

use crate::Result;
use crate::attachment::{Attachment, ends, tags};
use crate::resources::{Options, link};

/// When a call goes on after it has deleted a link.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Wait {
    #[default]
    UntilFreed,
    /// For a process that ends soon, and may leave the kernel's waits to short-lived children.
    UntilUnlisted,
}

impl Wait {
    pub(crate) fn delete(
        self,
        attachment: &Attachment,
        socket: &RouteSocket,
        link: &Link,
    ) -> Result<()> {
        match self {
            Self::UntilFreed => socket.delete_link(link)?,
            // With the lock, the child keeps a retry waiting should we be killed before it has acted.
            Self::UntilUnlisted => {
                socket.delete_link_without_waiting(link, attachment.lock_descriptor())?;
            }
        }
        Ok(())
    }
}

/// The link whose deletion takes the container's interface away.
pub(crate) struct Interface<'a> {
    pub link: Link,
    place: Place<'a>,
}

enum Place<'a> {
    Host,
    Inside(&'a Namespace),
    /// In the namespace with this ID, to which no path leads.
    Remote(i32),
}

impl<'a> Interface<'a> {
    /// `None` unless a link is proven to be the attachment's.
    pub fn find(attachment: &Attachment, options: Options<'a>) -> Result<Option<Self>> {
        let at = |place| move |link| Self { link, place };
        let adopted = options.adoption.cloned().unwrap_or_default();
        let remote = adopted.remote.map(|(id, link)| at(Place::Remote(id))(link));
        let inside = |link: Option<Link>| Some(at(Place::Inside(options.namespace?))(link?));
        if attachment.record.standalone().is_none() {
            let on_host = attachment.link()?.or(adopted.host_end).map(at(Place::Host));
            return Ok(on_host.or_else(|| inside(adopted.standalone)).or(remote));
        }
        let tagged = options
            .namespace
            .map(|namespace| attachment.standalone_link(namespace));
        match inside(tagged.transpose()?.flatten()) {
            None => Ok(Self::remote(attachment)?.or(remote)),
            found => Ok(found),
        }
    }

    /// For an attachment that moves, while its old namespace is held open.
    pub fn forsaken(attachment: &Attachment) -> Result<Option<Self>> {
        match attachment.link()? {
            Some(link) => Ok(Some(Self {
                link,
                place: Place::Host,
            })),
            None => Self::remote(attachment),
        }
    }

    fn remote(attachment: &Attachment) -> Result<Option<Self>> {
        let Attachment {
            host, record, key, ..
        } = attachment;
        let Evidence::TagIn(id) = record.placement.origin.evidence(&host.here) else {
            return Ok(None);
        };
        let link = host.socket.link_in(id, &tags::inner_name(key))?;
        // A foreign plugin may have lent it a stacked link of the host's.
        let is_its_own = |link: &Link| match record.standalone() {
            Some(kind) => kind.driver() != Driver::Device,
            None => link.stacking.is_some() && !Driver::Device.could_have_made(link),
        };
        Ok(link.filter(is_its_own).map(|link| Self {
            link,
            place: Place::Remote(id),
        }))
    }

    pub fn delete(&self, attachment: &Attachment, wait: Wait) -> Result<()> {
        let (host, link) = (attachment.host, &self.link);
        match self.place {
            Place::Host => {
                link::pin_mac_borrowed_from(host, link, None)?;
                wait.delete(attachment, &host.socket, link)
            }
            Place::Inside(namespace) => wait.delete(attachment, namespace.route_socket(), link),
            Place::Remote(id) => Ok(host.socket.delete_link_in(id, link)?),
        }
    }

    /// Removes its addresses, or else the link. DHCP gives its lease back through the link, so that stays
    /// if it can.
    pub fn strip(&self, attachment: &Attachment, namespace: Option<&Namespace>) -> Result<()> {
        let inner = match (&self.place, namespace) {
            (Place::Inside(_), _) => Some(self.link.clone()),
            (Place::Host, Some(namespace)) => {
                ends::inner_end(attachment.host, &self.link, namespace)?
            }
            _ => None,
        };
        let Some((inner, socket)) = inner.zip(namespace.map(Namespace::route_socket)) else {
            return self.delete(attachment, Wait::UntilFreed);
        };
        for family in Family::BOTH {
            for address in socket.addresses_on(&inner, family)? {
                if !is_link_local(address.ip()) {
                    socket.remove_address(&inner, address)?;
                }
            }
        }
        Ok(())
    }
}

pub(super) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
