//! From one end of a veth to the other.

use std::net::IpAddr;

use cni::Key;
use kernel::{Family, Link, Namespace};

use crate::attachment::tags;
use crate::{Host, Result};

/// Whether the other end of `link` is in `namespace`.
pub(crate) fn leads_into(host: &Host, link: &Link, namespace: &Namespace) -> Result<bool> {
    Ok(match link.peer_namespace {
        Some(id) => Some(id) == host.socket.id_of(namespace)?,
        // As `CNI_NETNS_OVERRIDE` allows.
        None => namespace.is_home(),
    })
}

/// The other end of a veth on the host, if that is in `namespace`.
pub(crate) fn inner_end(host: &Host, link: &Link, namespace: &Namespace) -> Result<Option<Link>> {
    if !leads_into(host, link, namespace)? {
        return Ok(None);
    }
    Ok(namespace.route_socket().link_at(link.peer)?)
}

/// The host's end of the veth called `ifname` in `namespace`, if it is one.
pub fn outer_end(host: &Host, namespace: &Namespace, ifname: &str) -> Result<Option<Link>> {
    let Some(inside) = namespace
        .route_socket()
        .link_named(ifname)?
        .filter(Link::is_veth)
    else {
        return Ok(None);
    };
    let is_peer = |link: &Link| link.is_veth() && link.peer == inside.index;
    match host.socket.link_at(inside.peer)?.filter(is_peer) {
        Some(link) if leads_into(host, &link, namespace)? => Ok(Some(link)),
        _ => Ok(None),
    }
}

/// The addresses on the container's interface `ifname`.
pub fn addresses_inside(namespace: &Namespace, ifname: &str) -> Result<Vec<IpAddr>> {
    let socket = namespace.route_socket();
    let mut addresses = Vec::new();
    if let Some(link) = socket.link_named(ifname)? {
        for family in Family::BOTH {
            addresses.extend(
                socket
                    .addresses_on(&link, family)?
                    .iter()
                    .map(|one| one.ip()),
            );
        }
    }
    Ok(addresses)
}

/// Whether the interface called `ifname` in `namespace` is tagged, and not for `key`.
pub fn is_anothers(host: &Host, namespace: &Namespace, ifname: &str, key: &Key) -> Result<bool> {
    let inner = namespace.route_socket().link_named(ifname)?;
    let mut keys = inner.map_or(Ok(Vec::new()), |link| tags::keys_of(namespace, &link))?;
    keys.extend(
        outer_end(host, namespace, ifname)?
            .as_ref()
            .and_then(tags::key_on),
    );
    Ok(!keys.is_empty() && !keys.contains(key))
}
