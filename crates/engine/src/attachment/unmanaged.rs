//! Veths that stand for no attachment, such as the reference plugins'. Their addresses are in use.

use std::collections::BTreeMap;
use std::net::IpAddr;

use kernel::Link;

use crate::attachment::tags;
use crate::{Host, Result};

pub(crate) struct UnmanagedLink {
    pub link: Link,
    /// Those in the namespace at its other end.
    pub addresses: Vec<IpAddr>,
}

/// `None` where the kernel cannot tell their addresses. This reads every link.
pub(crate) fn unmanaged_links(host: &Host) -> Result<Option<Vec<UnmanagedLink>>> {
    let mut found = Vec::new();
    for link in host.socket.links()? {
        if link.is_veth() && tags::key_on(&link).is_none() {
            let Some(addresses) = host.socket.addresses_behind(&link)? else {
                return Ok(None);
            };
            found.push(UnmanagedLink { link, addresses });
        }
    }
    Ok(Some(found))
}

/// The same, by the addresses behind them.
pub fn unmanaged_addresses(host: &Host) -> Result<Option<BTreeMap<IpAddr, Link>>> {
    let by_address = |UnmanagedLink { link, addresses }| {
        addresses.into_iter().map(move |one| (one, link.clone()))
    };
    Ok(unmanaged_links(host)?.map(|links| links.into_iter().flat_map(by_address).collect()))
}

pub(crate) fn unmanaged_link_may_have(host: &Host, address: IpAddr) -> Result<bool> {
    Ok(unmanaged_addresses(host)?.is_none_or(|addresses| addresses.contains_key(&address)))
}
