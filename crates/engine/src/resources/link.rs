//! Links.

use kernel::sysctl::Setting;
use kernel::{BRIDGE_PORT_LIMIT, During, Family, Link, LinkChange, Mac, PortFlags, VethEnd};
use model::{Difference, LinkId, LinkKind, LinkSpec, LinkState, Mode, Problem};

use super::{Found, Kernel, refusal, stacked};
use crate::attachment::Attachment;
use crate::finder::Finder;
use crate::{Error, Host, Result, placement};

pub(super) fn observe_once(
    kernel: &mut Kernel,
    attachment: &Attachment,
    id: &LinkId,
) -> Result<()> {
    if kernel.observed.links.contains_key(id) {
        return Ok(());
    }
    observe(kernel, attachment, id)
}

pub(super) fn observe(kernel: &mut Kernel, attachment: &Attachment, id: &LinkId) -> Result<()> {
    let Some(state) = state_of(kernel, attachment, id)? else {
        return Ok(());
    };
    if let Some(port) = kernel.spec.link(id).and_then(|wanted| wanted.port.as_ref()) {
        observe_once(kernel, attachment, &LinkId::Shared(port.bridge.clone()))?;
        if let (LinkState::Present(link), Some(_)) = (&state, &port.vlans) {
            kernel
                .observed
                .vlans
                .insert(id.clone(), kernel.host.socket.vlans(link)?);
        }
    }
    kernel.observed.links.insert(id.clone(), state);
    Ok(())
}

fn state_of(
    kernel: &mut Kernel,
    attachment: &Attachment,
    id: &LinkId,
) -> Result<Option<LinkState>> {
    let finder = Finder {
        attachment,
        spec: kernel.spec,
        namespace: kernel.options.namespace,
        adoption: kernel.options.adoption,
    };
    if *id == LinkId::Container && kernel.spec.host_end().is_some() {
        observe_once(kernel, attachment, &LinkId::HostEnd)?;
        return finder.behind(kernel.observed.link(&LinkId::HostEnd));
    }
    finder.find(id)
}

pub(super) fn make(
    kernel: &Kernel,
    attachment: &Attachment,
    id: &LinkId,
    difference: &Difference,
) -> Result<()> {
    let socket = &kernel.host.socket;
    let Some(wanted) = kernel
        .spec
        .link(id)
        .filter(|_| difference.is_a_missing_link())
    else {
        return Err(refusal(difference));
    };
    let namespace = || kernel.options.namespace.ok_or_else(|| refusal(difference));
    match (id, &wanted.kind, bridge_of(kernel, wanted)) {
        (_, Some(LinkKind::Stacked(how)), _) => {
            stacked::make(attachment, namespace()?, how, wanted)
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
            placement::refuse_foreign_interface(attachment, namespace)?;
            let inside = end(&attachment.record.id.ifname, kernel.spec.container_mac());
            let mtu = wanted.mtu.map(|(mtu, _)| mtu);
            match socket.create_veth(bridge, end(name, *mac), inside, Some(namespace), mtu) {
                Err(error) if error.is(&[libc::EXFULL]) => Err(Error::Refused(format!(
                    "the bridge {:?} is full: it holds at most {BRIDGE_PORT_LIMIT} ports, so put \
                     further containers on another",
                    bridge.map_or("", |bridge| &bridge.name)
                ))),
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

fn bridge_of<'k>(kernel: &'k Kernel, wanted: &LinkSpec) -> Option<&'k Link> {
    let bridge = LinkId::Shared(wanted.port.as_ref()?.bridge.clone());
    kernel
        .observed
        .link(&bridge)
        .filter(|link| link.is_bridge())
}

pub(super) fn correct(
    kernel: &Kernel,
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
            match kernel.options.namespace {
                Some(namespace) if link.stacking.is_some() => {
                    stacked::give_name(attachment, namespace, link)?
                }
                _ => socket.change(link, LinkChange::Name(&attachment.record.id.ifname))?,
            }
        }
        Problem::NotAPortOf(_) => {
            let bridge = bridge_of(kernel, wanted).ok_or_else(|| refusal(difference))?;
            socket.change(link, LinkChange::Master(bridge))?;
        }
        Problem::Hairpin { .. } | Problem::Isolation { .. } => {
            let flags = wanted
                .port
                .as_ref()
                .map(|port| port.flags)
                .unwrap_or_default();
            let hairpin = flags.hairpin || (link.port.hairpin && kernel.options.mode != Mode::Add);
            socket.set_port_flags(link, PortFlags { hairpin, ..flags })?;
        }
        Problem::ExtraVlans(vlans) => socket.leave_vlans(link, vlans)?,
        Problem::MissingVlans(vlans) => socket.join_vlans(link, vlans)?,
        &Problem::Mac { wanted, .. } => socket.change(link, LinkChange::Mac(wanted))?,
        &Problem::Mtu { wanted, .. } => socket.change(link, LinkChange::Mtu(wanted))?,
        Problem::NotPromiscuous => socket.change(link, LinkChange::Promiscuous(true))?,
        Problem::NoVlanFiltering => filter_vlans(kernel, link)?,
        Problem::HeedsRouters => {
            configure(
                kernel,
                id,
                &[Setting::of_link(Family::V6, &link.name, "accept_ra", false)],
            )?;
        }
        Problem::Unprepared => {
            let sysctls = wanted.before_up.iter();
            let settings =
                sysctls.map(|one| Setting::of_link(one.family, &link.name, &one.name, one.on));
            configure(kernel, id, &Vec::from_iter(settings))?;
        }
        Problem::Down => stacked::once_free(|| socket.change(link, LinkChange::Up))?,
        _ => return Err(refusal(difference)),
    }
    Ok(())
}

/// Applies sysctls in the link's namespace, as far as the kernel has them.
pub(super) fn configure(kernel: &Kernel, id: &LinkId, settings: &[Setting]) -> Result<()> {
    match kernel.options.namespace {
        Some(namespace) if id.is_in_container() => namespace.configure(settings)?,
        _ => settings.iter().try_for_each(Setting::apply_if_possible)?,
    }
    Ok(())
}

fn filter_vlans(kernel: &Kernel, bridge: &Link) -> Result<()> {
    let (socket, name) = (&kernel.host.socket, &bridge.name);
    // Filtering would stop the tagged frames of an uplink, and perhaps the host's own.
    let is_uplink = |link: &Link| link.master == Some(bridge.index) && !link.is_veth();
    if kernel.options.mode == Mode::Add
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
pub(super) fn pin_bridge_mac(kernel: &Kernel, port_is_new: bool) -> Result<()> {
    let Some(Found {
        link: port, wanted, ..
    }) = kernel.found(&LinkId::HostEnd)
    else {
        return Ok(());
    };
    let Some(bridge) = bridge_of(kernel, wanted).filter(|one| port_is_new || one.mac == port.mac)
    else {
        return Ok(());
    };
    let bridge_id = kernel.spec.bridge().cloned().map(LinkId::Shared);
    let planned = match bridge_id.and_then(|id| kernel.spec.link(&id)?.kind.clone()) {
        Some(LinkKind::Bridge { mac, .. }) => Some(mac),
        _ => None,
    };
    let former = Some(bridge.mac).filter(|mac| mac.is_assignable());
    pin_mac_borrowed_from(kernel.host, port, former.or(planned))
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
