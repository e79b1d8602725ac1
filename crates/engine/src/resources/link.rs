//! Making links, and setting their attributes.

use kernel::sysctl::Setting;
use kernel::{BRIDGE_PORT_LIMIT, During, Family, Link, LinkChange, Mac, PortFlags, VethEnd};
use model::{Difference, ETHERNET_MTU, LinkId, LinkKind, LinkSpec, LinkState, Mode, Problem, Side};

use super::{Found, Site, refusal, standalone};
use crate::attachment::finder::Finder;
use crate::attachment::{Attachment, location};
use crate::{Error, Host, Result};

pub(super) fn observe_once(site: &mut Site, attachment: &Attachment, id: &LinkId) -> Result<()> {
    if site.observed.links.contains_key(id) {
        return Ok(());
    }
    observe(site, attachment, id)
}

pub(super) fn observe(site: &mut Site, attachment: &Attachment, id: &LinkId) -> Result<()> {
    let Some(state) = state_of(site, attachment, id)? else {
        site.observed.links.remove(id);
        return Ok(());
    };
    if let (LinkState::Present(link), Some(socket)) = (&state, site.socket_of(id))
        && site
            .spec
            .link(id)
            .is_some_and(|wanted| wanted.master.is_some())
    {
        site.observed.master = link
            .master
            .map_or(Ok(None), |index| socket.link_at(index))?;
    }
    if let Some(port) = site.spec.link(id).and_then(|wanted| wanted.port.as_ref()) {
        observe_once(site, attachment, &LinkId::Shared(port.bridge.clone()))?;
        let former = site
            .before
            .link(id)
            .and_then(|link| link.port.as_ref()?.vlans.as_ref());
        if let (LinkState::Present(link), Some(_)) = (&state, port.vlans.as_ref().or(former)) {
            site.observed
                .vlans
                .insert(id.clone(), site.host.socket.vlans(link)?);
        }
    }
    site.observed.links.insert(id.clone(), state);
    Ok(())
}

fn state_of(site: &mut Site, attachment: &Attachment, id: &LinkId) -> Result<Option<LinkState>> {
    let finder = Finder {
        attachment,
        spec: site.spec,
        namespace: site.options.namespace,
        adoption: site.options.adoption,
    };
    if *id == LinkId::Container && site.spec.host_end().is_some() {
        observe_once(site, attachment, &LinkId::HostEnd)?;
        return finder.behind(site.observed.link(&LinkId::HostEnd));
    }
    finder.find(id)
}

pub(super) fn make(
    site: &Site,
    attachment: &Attachment,
    id: &LinkId,
    difference: &Difference,
) -> Result<()> {
    let socket = &site.host.socket;
    let Some(wanted) = site
        .spec
        .link(id)
        .filter(|_| difference.is_a_missing_link())
    else {
        return Err(refusal(difference));
    };
    let namespace = || site.options.namespace.ok_or_else(|| refusal(difference));
    match (id, &wanted.kind, bridge_of(site, wanted)) {
        (_, Some(LinkKind::Standalone(how)), _) => {
            standalone::make(attachment, namespace()?, how, wanted)
        }
        (LinkId::Shared(name), &Some(LinkKind::Bridge { mac, mtu }), _) => {
            socket.create_bridge(name, mac, mtu, wanted.filters_vlans)?;
            // Its link-local address comes with its first port, and detection would keep packets waiting.
            Ok(Setting::of_link(Family::V6, name, "accept_dad", false).apply_if_possible()?)
        }
        (LinkId::PeerOf(shared), Some(LinkKind::Veth { name, mac, .. }), Some(bridge)) => {
            let created = socket.create_veth(
                Some(bridge),
                end(name, *mac),
                end(shared, None),
                None,
                Some(bridge.mtu),
            );
            // Another container's ADD may have been quicker.
            Ok(created.or_done(&[libc::EEXIST])?)
        }
        (LinkId::HostEnd, Some(LinkKind::Veth { name, mac, .. }), bridge)
            if bridge.is_some() || wanted.port.is_none() =>
        {
            let namespace = namespace()?;
            location::refuse_foreign_interface(attachment, namespace)?;
            let inside = end(&attachment.record.id.ifname, site.spec.container_mac());
            // A bridge falls to the MTU of its smallest port.
            let jumbo = bridge
                .map(|bridge| bridge.mtu)
                .filter(|&mtu| mtu > ETHERNET_MTU);
            let mtu = wanted.mtu.map(|(mtu, _)| mtu).or(jumbo);
            match socket.create_veth(bridge, end(name, *mac), inside, Some(namespace), mtu) {
                Err(error) if error.is(&[libc::EXFULL]) => Err(Error::Refused(format!(
                    "the bridge {:?} is full: it holds at most {BRIDGE_PORT_LIMIT} ports, so put \
                     further containers on another",
                    bridge.map_or("", |bridge| &bridge.name)
                ))),
                // A port has no use for IPv6 routes of its own, and each change of any link walks them all.
                Ok(()) if bridge.is_some() => {
                    Ok(Setting::of_link(Family::V6, name, "disable_ipv6", true)
                        .apply_if_possible()?)
                }
                created => Ok(created?),
            }
        }
        _ => Err(refusal(difference)),
    }
}

fn end(name: &str, mac: Option<Mac>) -> VethEnd<'_> {
    VethEnd {
        name,
        mac: mac.unwrap_or_else(Mac::random),
    }
}

fn bridge_of<'k>(site: &'k Site, wanted: &LinkSpec) -> Option<&'k Link> {
    let bridge = LinkId::Shared(wanted.port.as_ref()?.bridge.clone());
    site.observed.link(&bridge).filter(|link| link.is_bridge())
}

pub(super) fn correct(
    site: &Site,
    attachment: &Attachment,
    id: &LinkId,
    found: &Found,
    difference: &Difference,
) -> Result<()> {
    let &Found {
        socket,
        link,
        wanted,
    } = found;
    match &difference.problem {
        Problem::Renamed(_) => {
            socket.change(link, LinkChange::Down)?;
            match site.options.namespace.zip(site.spec.standalone()) {
                Some((namespace, kind)) => {
                    standalone::give_name(attachment, namespace, link, kind.driver())?
                }
                _ => socket.change(link, LinkChange::Name(&attachment.record.id.ifname))?,
            }
        }
        Problem::NotAPortOf(name) if wanted.master.is_some() => {
            let missing = || {
                Error::Refused(format!(
                    "the container has no bridge {name}: have an earlier network make it"
                ))
            };
            socket.change(
                link,
                LinkChange::Master(&socket.link_named(name)?.ok_or_else(missing)?),
            )?;
        }
        Problem::NotAPortOf(_) => {
            let bridge = bridge_of(site, wanted).ok_or_else(|| refusal(difference))?;
            socket.change(link, LinkChange::Master(bridge))?;
        }
        Problem::Hairpin { .. } | Problem::Isolation { .. } => {
            let flags = wanted
                .port
                .as_ref()
                .map(|port| port.flags)
                .unwrap_or_default();
            // Hairpin mode that is no difference stays as it is.
            let hairpin = match difference.problem {
                Problem::Hairpin { wanted } => wanted,
                _ => site.host.socket.refresh(link)?.port.hairpin,
            };
            socket.set_port_flags(link, PortFlags { hairpin, ..flags })?;
        }
        Problem::ExtraVlans(vlans) => socket.leave_vlans(link, vlans)?,
        Problem::MissingVlans(vlans) => socket.join_vlans(link, vlans)?,
        &Problem::Mac { wanted, .. } => socket.change(link, LinkChange::Mac(wanted))?,
        &Problem::Mtu { wanted, .. } => socket.change(link, LinkChange::Mtu(wanted))?,
        Problem::NotPromiscuous => socket.change(link, LinkChange::Promiscuous(true))?,
        Problem::NoVlanFiltering => filter_vlans(site, link)?,
        Problem::HeedsRouters => {
            configure(
                site,
                id,
                &[Setting::of_link(Family::V6, &link.name, "accept_ra", false)],
            )?;
        }
        Problem::Unprepared => {
            let sysctls = wanted.before_up.iter();
            let settings =
                sysctls.map(|one| Setting::of_link(one.family, &link.name, &one.name, one.on));
            configure(site, id, &Vec::from_iter(settings))?;
        }
        Problem::Down => standalone::once_free(|| socket.change(link, LinkChange::Up))?,
        _ => return Err(refusal(difference)),
    }
    Ok(())
}

pub(super) fn reset_mtu(site: &mut Site, attachment: &Attachment, id: &LinkId) -> Result<()> {
    let Some((socket, link)) = site.look_for(attachment, id)? else {
        return Ok(());
    };
    let parent = match site.spec.stacked() {
        Some(stacked) if stacked.parent_side == Side::Host => {
            site.host.socket.link_at(link.peer)?
        }
        Some(_) => socket.link_at(link.peer)?,
        None => None,
    };
    Ok(socket.change(
        &link,
        LinkChange::Mtu(parent.map_or(ETHERNET_MTU, |one| one.mtu)),
    )?)
}

/// Applies sysctls in the link's namespace, as far as the kernel has them.
pub(super) fn configure(site: &Site, id: &LinkId, settings: &[Setting]) -> Result<()> {
    match site.options.namespace {
        Some(namespace) if id.is_in_container() => namespace.configure(settings)?,
        _ => settings.iter().try_for_each(Setting::apply_if_possible)?,
    }
    Ok(())
}

fn filter_vlans(site: &Site, bridge: &Link) -> Result<()> {
    let (socket, name) = (&site.host.socket, &bridge.name);
    // Filtering would stop the tagged frames of an uplink, and perhaps the host's own.
    let is_uplink = |link: &Link| link.master == Some(bridge.index) && !link.is_veth();
    if site.options.mode == Mode::Add
        && let Some(uplink) = socket.links()?.into_iter().find(is_uplink)
    {
        return Err(Error::Refused(format!(
            "the bridge {name:?} does not filter VLANs, and has the port {:?}: give that its VLANs, \
             then run `ip link set {} type bridge vlan_filtering 1`",
            uplink.name,
            kernel::program::quoted(name)
        )));
    }
    Ok(socket.filter_vlans(bridge)?)
}

/// Gives the bridge back the MAC that it had, if it has borrowed that of the host's end.
pub(crate) fn pin_bridge_mac(site: &Site, port_is_new: bool) -> Result<()> {
    let Some(Found {
        link: port, wanted, ..
    }) = site.found(&LinkId::HostEnd)
    else {
        return Ok(());
    };
    let Some(bridge) = bridge_of(site, wanted).filter(|one| port_is_new || one.mac == port.mac)
    else {
        return Ok(());
    };
    let bridge_id = site.spec.bridge().cloned().map(LinkId::Shared);
    let planned = match bridge_id.and_then(|id| site.spec.link(&id)?.kind.clone()) {
        Some(LinkKind::Bridge { mac, .. }) => Some(mac),
        _ => None,
    };
    let former = Some(bridge.mac).filter(|mac| mac.is_assignable());
    pin_mac_borrowed_from(site.host, port, former.or(planned))
}

/// A bridge that was made without a MAC borrows its lowest port's, and changes it when that port
/// leaves. If the bridge of `port` has done so, this fixes its MAC: as `former`, or as it is.
pub(crate) fn pin_mac_borrowed_from(host: &Host, port: &Link, former: Option<Mac>) -> Result<()> {
    if let Some(index) = port.master
        && let Some(bridge) = host.socket.link_at(index)?
        && bridge.is_bridge()
        && bridge.mac == port.mac
    {
        host.socket
            .change(&bridge, LinkChange::Mac(former.unwrap_or(bridge.mac)))?;
    }
    Ok(())
}
