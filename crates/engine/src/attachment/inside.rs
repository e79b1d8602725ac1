//! What a container has done with its interface.

use kernel::{Listener, Namespace, Transport};
use model::LinkId;
use netfilter::Protocol;

use crate::Result;
use crate::attachment::{Attachment, finder};

/// How the container has handed its link to something else, in words: to a guest, or to a network stack of
/// its own. Putting its name or addresses back would cut that off.
pub(crate) fn handover(attachment: &Attachment, namespace: &Namespace) -> Result<Option<String>> {
    let Some(link) = finder::interface_of(attachment, namespace)? else {
        return Ok(None);
    };
    let ifname = &attachment.record.id.ifname;
    let master = link
        .master
        .map(|index| namespace.route_socket().link_at(index));
    let spec = attachment.record.spec();
    let own_master = spec
        .link(&LinkId::Container)
        .and_then(|one| one.master.as_deref());
    Ok(match master.transpose()?.flatten() {
        _ if link.name != *ifname => Some(format!("{ifname} has been renamed {:?}", link.name)),
        // A later plugin may have put it in a VRF, where it works as before.
        Some(master) if master.table.is_none() && own_master != Some(&master.name) => {
            Some(format!("{ifname} is a port of {:?}", master.name))
        }
        _ => (namespace.has_packet_socket_on(&link)?)
            .then(|| format!("a packet socket serves {ifname}")),
    })
}

/// Tells which of a container's ports have a server.
pub(crate) struct Servers {
    /// `None` where there is no telling.
    tcp: Option<Vec<Listener>>,
    udp: Option<Vec<Listener>>,
    namespace: Namespace,
}

impl Servers {
    pub fn of(namespace: Namespace) -> Result<Self> {
        // A guest, or a stack such as gVisor's, has sockets that this kernel does not know.
        let mut has_its_own = false;
        for link in namespace.route_socket().links()? {
            has_its_own |= link.kind == "tun" && link.master.is_some()
                || namespace.has_packet_socket_on(&link)?;
        }
        let list = |transport| match has_its_own {
            true => Ok(None),
            false => namespace.enter(|| Listener::all(transport)),
        };
        Ok(Self {
            tcp: list(Transport::Tcp)?,
            udp: list(Transport::Udp)?,
            namespace,
        })
    }

    /// Without a `port`, any will do. A listener on another address counts, since a sidecar may lead there.
    pub fn serve(&self, protocol: Protocol, port: Option<u16>) -> Result<bool> {
        let listeners = match protocol {
            Protocol::Tcp => &self.tcp,
            Protocol::Udp => &self.udp,
            Protocol::Sctp => &None,
        };
        let is_on_it = |one: &Listener| port.is_none_or(|port| one.address.port() == port);
        match listeners {
            Some(listeners) => Ok(listeners.iter().any(is_on_it)),
            None => Ok(self.namespace.has_socket()?
                || self
                    .namespace
                    .may_have_process(&kernel::Occupants::default())?),
        }
    }
}
