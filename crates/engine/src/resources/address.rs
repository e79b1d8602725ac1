//! Addresses, on the container's interface and on its gateway's link.

use ipnetwork::IpNetwork;
use kernel::sysctl::Setting;
use kernel::{Family, LinkChange};
use model::{Difference, LinkId, Mode, Problem};

use super::{Found, Site, link, refusal, standalone};
use crate::Result;
use crate::attachment::Attachment;

pub(super) fn observe(site: &mut Site, id: &LinkId) -> Result<()> {
    let Some(Found {
        socket,
        link,
        wanted,
    }) = site.found(id)
    else {
        return Ok(());
    };
    let mut addresses = Vec::new();
    for family in wanted.families() {
        addresses.extend(socket.addresses_of(link, family)?);
    }
    site.observed.addresses.insert(id.clone(), addresses);
    Ok(())
}

pub(super) fn correct(
    site: &Site,
    id: &LinkId,
    found: &Found,
    difference: &Difference,
) -> Result<()> {
    let &Found {
        socket,
        link,
        wanted,
    } = found;
    let replaces = wanted.exclusive.as_ref().is_some_and(|one| one.replaces);
    match difference.problem {
        Problem::AddressInTheWay { other, .. } if replaces => {
            Ok(socket.remove_address(link, other)?)
        }
        Problem::AddressMissing(address) => {
            if id.is_in_container() && address.network.is_ipv6() {
                link::configure(site, id, &ipv6_settings(&link.name))?;
            }
            if site.options.mode == Mode::Add && link.is_bridge() && link.mac.is_assignable() {
                // Containers will remember it, so it must not follow the bridge's ports.
                socket.change(link, LinkChange::Mac(link.mac))?;
            }
            standalone::once_free(|| {
                socket.add_address(link, address.network, address.detects_duplicates)
            })
        }
        _ => Err(refusal(difference)),
    }
}

/// Docker turns IPv6 off in the namespaces that it makes.
fn ipv6_settings(link: &str) -> [Setting; 4] {
    let settings = [
        ("lo", "disable_ipv6", false),
        (link, "disable_ipv6", false),
        (link, "keep_addr_on_down", true),
        (link, "ndisc_notify", true),
    ];
    settings.map(|(link, name, on)| Setting::of_link(Family::V6, link, name, on))
}

pub(super) fn remove(
    site: &mut Site,
    attachment: &Attachment,
    id: &LinkId,
    address: IpNetwork,
) -> Result<()> {
    let found = site.look_for(attachment, id)?;
    Ok(found.map_or(Ok(()), |(socket, link)| {
        socket.remove_address(&link, address)
    })?)
}
