//! The wait until a container's first packet will get through.

use std::time::Duration;

use ipnetwork::IpNetwork;
use kernel::LinkChange;
use model::{LinkId, LinkSpec};

use super::{Found, Kernel};
use crate::{Error, Result};

/// Long enough for duplicate address detection, where that is asked for.
const LIMIT: Duration = Duration::from_secs(5);

/// Waits for our own veth, and then tells the neighbours who has its addresses now.
pub(crate) fn await_traffic(kernel: &Kernel) -> Result<()> {
    let ends = kernel
        .found(&LinkId::HostEnd)
        .zip(kernel.found(&LinkId::Container));
    let Some((outside, inside)) = ends.filter(|(_, inside)| inside.wanted.up) else {
        return Ok(());
    };
    let mut awaited = None;
    deadline::poll(LIMIT, || {
        awaited = first_unready(kernel, &outside, &inside)?;
        Ok::<_, Error>(awaited.is_none())
    })?;
    if let Some(awaited) = awaited {
        let seconds = LIMIT.as_secs();
        return Err(Error::Refused(format!(
            "waited {seconds} s in vain for {awaited}"
        )));
    }
    if !inside.wanted.addresses.is_empty() {
        // Setting a MAC, even the same one, makes the kernel announce the link's addresses.
        let mac = inside.socket.refresh(inside.link)?.mac;
        inside.socket.change(inside.link, LinkChange::Mac(mac))?;
    }
    Ok(())
}

fn first_unready(kernel: &Kernel, outside: &Found, inside: &Found) -> Result<Option<String>> {
    let host = outside.socket;
    let inside_runs = inside.socket.refresh(inside.link)?.running;
    let port = host.refresh(outside.link)?;
    let gateway = kernel.spec.gateway();
    let gateway_runs = match gateway {
        // Spanning tree keeps a new port from forwarding for longer than anyone would wait.
        Some((name, _)) if port.forwarding => {
            host.link_named(name)?.is_some_and(|link| link.running)
        }
        _ => true,
    };
    if !(inside_runs && port.running && gateway_runs) {
        return Ok(Some(format!("the veth {} to come up", port.name)));
    }
    let own = inside
        .wanted
        .networks()
        .map(|address| (inside.socket, address));
    let gateways = gateway
        .into_iter()
        .map(|(_, link)| link)
        .flat_map(LinkSpec::networks);
    for (socket, address) in own.chain(gateways.map(|address| (host, address))) {
        if matches!(address, IpNetwork::V6(_)) && !socket.receives(address.ip())? {
            return Ok(Some(format!(
                "the address {address} to become usable; another host may have it"
            )));
        }
    }
    Ok(None)
}
