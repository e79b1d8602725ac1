//! The wait until a container's first packet will get through.

use std::time::Duration;

use ipnetwork::IpNetwork;
use kernel::{LinkChange, RouteSocket};
use model::{LinkId, LinkSpec};

use super::{Found, Site};
use crate::attachment::Attachment;
use crate::{Error, Result};

/// Long enough for duplicate address detection, where that is asked for.
const LIMIT: Duration = Duration::from_secs(5);

/// Waits for our own interface, and then tells the neighbours who has its addresses now.
pub(crate) fn await_traffic(site: &Site, attachment: &Attachment) -> Result<()> {
    let Some(inside) = site.found(&LinkId::Container) else {
        return Ok(());
    };
    let outside = site.found(&LinkId::HostEnd);
    let is_ours = attachment.may_write_inside();
    let has_ipv6 = is_ours && !site.spec.turns_ipv6_off(&attachment.record.id.ifname);
    // A parent's carrier is not ours to wait for, and until it comes no address is tried.
    let is_due = match &outside {
        Some(_) => inside.wanted.up && (is_ours || inside.link.up),
        None => site.spec.stacked().is_some() && inside.socket.refresh(inside.link)?.running,
    };
    if !is_due {
        return Ok(());
    }
    let mut awaited = None;
    deadline::poll(LIMIT, || {
        awaited =
            (outside.as_ref()).map_or(Ok(None), |outside| unready_veth(site, outside, &inside))?;
        if awaited.is_none() && has_ipv6 {
            awaited = unusable_address(inside.socket, inside.wanted)?;
        }
        Ok::<_, Error>(awaited.is_none())
    })?;
    if let Some(awaited) = awaited {
        let seconds = LIMIT.as_secs();
        return Err(Error::Refused(format!(
            "waited {seconds} s in vain for {awaited}"
        )));
    }
    if is_ours && !inside.wanted.addresses.is_empty() && inside.link.has_own_mac() {
        // Setting a MAC, even the same one, makes the kernel announce the link's addresses.
        let mac = inside.socket.refresh(inside.link)?.mac;
        inside.socket.change(inside.link, LinkChange::Mac(mac))?;
    }
    Ok(())
}

fn unready_veth(site: &Site, outside: &Found, inside: &Found) -> Result<Option<String>> {
    let host = outside.socket;
    let inside_runs = inside.socket.refresh(inside.link)?.running;
    let port = host.refresh(outside.link)?;
    let gateway = site.spec.gateway();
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
    unusable_address(host, gateway.map_or(outside.wanted, |(_, link)| link))
}

fn unusable_address(socket: &RouteSocket, link: &LinkSpec) -> Result<Option<String>> {
    for address in link.networks().filter(IpNetwork::is_ipv6) {
        if !socket.receives(address.ip())? {
            return Ok(Some(format!(
                "the address {address} to become usable; another host may have it"
            )));
        }
    }
    Ok(None)
}
