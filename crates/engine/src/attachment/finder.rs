//! Which link plays which part. The container's end of our veth is only ever reached as the peer of
//! ours, and a standalone link by its tag: a name proves nothing.

use kernel::{LOOPBACK_INDEX, Link, Namespace};
use model::{Device, LinkId, LinkState, Spec, Standalone};

use crate::Result;
use crate::attachment::{Attachment, ends, tags};

/// The links that have been found to be an attachment's, although they may have no tag. With one of these,
/// the reference plugins' ways count as ours.
#[derive(Clone, Default)]
pub struct Adoption {
    pub host_end: Option<Link>,
    pub standalone: Option<Link>,
    /// A standalone link in the namespace with this ID, to which no path leads.
    pub remote: Option<(i32, Link)>,
}

pub(crate) struct Finder<'a> {
    pub attachment: &'a Attachment<'a>,
    pub spec: &'a Spec,
    pub namespace: Option<&'a Namespace>,
    pub adoption: Option<&'a Adoption>,
}

impl Finder<'_> {
    /// `None` if it is out of reach, or not ours to judge.
    pub fn find(&self, id: &LinkId) -> Result<Option<LinkState>> {
        let Attachment { host, record, .. } = self.attachment;
        let link = match (id, self.namespace) {
            (LinkId::Shared(name), _) => host.socket.link_named(name)?,
            (LinkId::PeerOf(name), _) => match host.socket.link_named(name)? {
                None => None,
                Some(end) if end.is_veth() && end.peer_namespace.is_none() => {
                    host.socket.link_at(end.peer)?
                }
                // Anything else by that name, such as an 802.1Q link, is the operator's to arrange.
                Some(_) => return Ok(None),
            },
            (LinkId::HostEnd, namespace) => match (self.own_host_end()?, namespace) {
                (own, _) if own.is_some() || self.spec.makes_interface() => own,
                (_, Some(namespace)) => ends::outer_end(host, namespace, &record.id.ifname)?,
                (_, None) => return Ok(None),
            },
            (LinkId::Container, Some(namespace)) => match self.spec.interface() {
                Some(LinkId::HostEnd) => return self.behind(self.own_host_end()?.as_ref()),
                Some(_)
                    if matches!(
                        self.spec.standalone(),
                        Some(Standalone::Device(Device::InUserSpace(_)))
                    ) =>
                {
                    let tagged = namespace
                        .route_socket()
                        .link_known_as(&tags::inner_name(&self.attachment.key))?;
                    return Ok(tagged.is_none().then_some(LinkState::Missing));
                }
                Some(_) => self.standalone(namespace)?,
                None => self.unrecorded_interface(namespace)?,
            },
            (LinkId::Loopback, Some(namespace)) => {
                namespace.route_socket().link_at(LOOPBACK_INDEX)?
            }
            (LinkId::Container | LinkId::Loopback, None) => return Ok(None),
        };
        Ok(Some(link.into()))
    }

    pub fn present(&self, id: &LinkId) -> Result<Option<Link>> {
        Ok(match self.find(id)? {
            Some(LinkState::Present(link)) => Some(*link),
            _ => None,
        })
    }

    /// The container's end of our veth.
    pub fn behind(&self, host_end: Option<&Link>) -> Result<Option<LinkState>> {
        Ok(match (self.namespace, host_end) {
            (None, _) => None,
            (_, None) => Some(LinkState::Missing),
            (Some(namespace), Some(host_end)) => {
                let inner = ends::inner_end(self.attachment.host, host_end, namespace)?;
                Some(inner.map_or(LinkState::Elsewhere, |link| Some(link).into()))
            }
        })
    }

    /// The host's end, if it is proven to be this attachment's.
    pub fn own_host_end(&self) -> Result<Option<Link>> {
        let adopted = || self.adoption?.host_end.clone();
        Ok(self.attachment.link()?.or_else(adopted))
    }

    fn standalone(&self, namespace: &Namespace) -> Result<Option<Link>> {
        let adopted = || self.adoption?.standalone.clone();
        Ok(self.attachment.standalone_link(namespace)?.or_else(adopted))
    }

    /// A foreign plugin's, or ours after the journal was lost.
    fn unrecorded_interface(&self, namespace: &Namespace) -> Result<Option<Link>> {
        let Attachment {
            host, record, key, ..
        } = self.attachment;
        let socket = namespace.route_socket();
        if let Some(named) = socket.link_named(&record.id.ifname)? {
            return Ok(Some(named));
        }
        match self.own_host_end()? {
            Some(link) => ends::inner_end(host, &link, namespace),
            None => Ok(socket.link_known_as(&tags::inner_name(key))?),
        }
    }
}

/// The container's interface, under any name.
pub(crate) fn interface_of(attachment: &Attachment, namespace: &Namespace) -> Result<Option<Link>> {
    let finder = Finder {
        attachment,
        spec: &attachment.record.spec(),
        namespace: Some(namespace),
        adoption: None,
    };
    finder.present(&LinkId::Container)
}
