//! The wait until a container's first packet will get through.

use std::time::Duration;

use ipnetwork::IpNetwork;
use kernel::{Family, Link, LinkChange, MAIN_TABLE, Route, RouteSocket};
use model::LinkId;

use super::{Found, Site, interface};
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
        None => site.spec.standalone().is_some() && settled(inside.socket, inside.link)?.running,
    };
    if !is_due {
        return Ok(());
    }
    wait_while(|| {
        match (outside.as_ref()).map_or(Ok(None), |outside| unready_veth(site, outside, &inside))? {
            None if has_ipv6 => {
                unusable_address(inside.socket, inside.link, inside.wanted.networks())
            }
            awaited => Ok(awaited),
        }
    })?;
    if is_ours && !inside.wanted.addresses.is_empty() && inside.link.has_own_mac() {
        // Setting a MAC, even the same one, makes the kernel announce the link's addresses.
        let mac = inside.socket.refresh(inside.link)?.mac;
        inside.socket.change(inside.link, LinkChange::Mac(mac))?;
    }
    Ok(())
}

/// The link once it runs, if it has a carrier. Older kernels may take a second to act on that, and a
/// dormant link never runs.
fn settled(socket: &RouteSocket, link: &Link) -> Result<Link> {
    let mut now = link.clone();
    deadline::poll(Duration::from_millis(1500), || {
        now = socket.refresh(link)?;
        Ok::<_, Error>(now.running || !now.has_carrier)
    })?;
    Ok(now)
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
    unusable_address(
        host,
        &port,
        gateway.map_or(outside.wanted, |(_, link)| link).networks(),
    )
}

fn unusable_address(
    socket: &RouteSocket,
    link: &Link,
    addresses: impl Iterator<Item = IpNetwork>,
) -> Result<Option<String>> {
    for address in addresses.filter(IpNetwork::is_ipv6) {
        // In a VRF, the route that delivers it is in that one's table.
        let is_its_route =
            |route: &Route| route.destination == address.ip().into() && route.table() != MAIN_TABLE;
        let is_usable = socket.receives(address.ip())?
            || (link.master.is_some() && socket.routes(link, Family::V6)?.iter().any(is_its_route));
        if !is_usable {
            return Ok(Some(format!(
                "the address {address} to become usable; another host may have it"
            )));
        }
    }
    Ok(None)
}

/// For a link that has been down for a moment. The kernel then tries its IPv6 addresses anew.
pub(super) fn await_addresses(socket: &RouteSocket, link: &Link) -> Result<()> {
    let link = settled(socket, link)?;
    let mut addresses = socket.addresses_on(&link, Family::V6)?;
    addresses.retain(|one| link.running && !interface::is_link_local(one.ip()));
    wait_while(|| unusable_address(socket, &link, addresses.iter().copied()))
}

/// `awaited` says what is still lacking.
fn wait_while(mut awaited: impl FnMut() -> Result<Option<String>>) -> Result<()> {
    let mut last = None;
    deadline::poll(LIMIT, || {
        last = awaited()?;
        Ok::<_, Error>(last.is_none())
    })?;
    let seconds = LIMIT.as_secs();
    last.map_or(Ok(()), |what| {
        Err(Error::Refused(format!(
            "waited {seconds} s in vain for {what}"
        )))
    })
}
