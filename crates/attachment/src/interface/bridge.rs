//! What containers share: the bridge and the gateway. Neither is ever removed.

use ipnetwork::IpNetwork;
use kernel::sysctl::Setting;
use kernel::{During, Family, Link, LinkChange, Mac, PortFlags, VethEnd, subnet_of};

use super::{Interface, Vlans};
use crate::attachment::Attachment;
use crate::pass::{Aim, Pass};
use crate::{Error, Host, Result};

impl Interface {
    pub(super) fn gateways(&self) -> Vec<IpNetwork> {
        let ips = self.ips.iter().filter(|_| self.settings.gateway);
        ips.filter_map(|ip| IpNetwork::new(ip.gateway?, ip.address.prefix()).ok())
            .collect()
    }
}

impl Host {
    /// A bridge that was made without a MAC borrows its lowest port's, and changes it when that port
    /// leaves. If the bridge of `port` has done so, this fixes its MAC: as `former`, or as it is.
    pub(crate) fn pin_mac_borrowed_from(&self, port: &Link, former: Option<Mac>) -> Result<()> {
        if let Some(index) = port.master
            && let Some(bridge) = self.stack.link_at(index)?
            && bridge.is_bridge()
            && bridge.mac == port.mac
        {
            self.stack
                .change(&bridge, LinkChange::Mac(former.unwrap_or(bridge.mac)))?;
        }
        Ok(())
    }

    /// Whether any table has a route through `link` to the subnet of `address`.
    pub(crate) fn has_route_to(&self, link: &Link, address: IpNetwork) -> Result<bool> {
        let routes = self.stack.routes(link, Family::of(address.ip()))?;
        Ok(routes
            .iter()
            .any(|route| route.destination == subnet_of(address)))
    }

    /// Turning IPv6 forwarding on takes the routes that were advertised from every link, and stops
    /// it listening, unless it is told to go on.
    fn keep_advertised_routes(&self) -> Result<()> {
        for index in self.stack.links_with_advertised_routes()? {
            if let Some(link) = self
                .stack
                .link_at(index)?
                .filter(|link| link.accept_ra == 1)
            {
                Setting::accept_ra_while_forwarding(&link.name).apply()?;
            }
        }
        Ok(())
    }
}

impl Attachment<'_> {
    pub(super) fn reconcile_bridge(
        &self,
        pass: &mut Pass,
        interface: &Interface,
    ) -> Result<Option<Link>> {
        let (stack, settings) = (&self.host.stack, &interface.settings);
        let name: &str = &settings.bridge;
        let mut bridge = stack.link_named(name)?;
        let made = bridge.is_none() && pass.mend(format!("the bridge {name} is missing"));
        if made {
            stack.create_bridge(
                name,
                interface.bridge_mac,
                settings.mtu,
                settings.vlans.is_some(),
            )?;
            bridge = stack.link_named(name)?;
        }
        let Some(bridge) = bridge else {
            return Ok(None);
        };
        if !bridge.is_bridge() {
            return pass
                .refuse(format!(
                    "{name:?} already exists but is not a bridge: choose another name"
                ))
                .map(|()| None);
        }
        if made || pass.aim == Aim::Add {
            // A container must not be able to give the host a route.
            if bridge.accept_ra != 0 {
                Setting::of_link(Family::V6, name, "accept_ra", false).apply_if_possible()?;
            }
            let routes_ipv6 = interface.gateways().iter().any(IpNetwork::is_ipv6);
            if made || (routes_ipv6 && !bridge.running) {
                // Its link-local address comes with its first port, and detection would keep
                // packets waiting.
                Setting::of_link(Family::V6, name, "accept_dad", false).apply_if_possible()?;
            }
        }
        if !bridge.up && pass.mend(format!("the bridge {name} is down")) {
            stack.change(&bridge, LinkChange::Up)?;
        }
        if settings.promiscuous
            && !bridge.promiscuous
            && pass.mend(format!("the bridge {name} is not promiscuous"))
        {
            stack.change(&bridge, LinkChange::Promiscuous)?;
        }
        // The reference leaves an existing bridge as it is, and its containers do without.
        let lacks_vlans = settings.vlans.is_some() && !bridge.filters_vlans && !pass.inherited;
        if lacks_vlans && pass.mend(format!("the bridge {name} does not filter VLANs")) {
            // Filtering would stop the tagged frames of an uplink, and perhaps the host's own.
            let is_uplink = |link: &Link| link.master == Some(bridge.index) && !link.is_veth();
            if let Some(uplink) = stack
                .links()?
                .into_iter()
                .find(is_uplink)
                .filter(|_| pass.aim == Aim::Add)
            {
                return Err(Error::Refused(format!(
                    "the bridge {name:?} does not filter VLANs, and has the port {:?}: give that \
                     its VLANs, then run `ip link set {name} type bridge vlan_filtering 1`",
                    uplink.name
                )));
            }
            stack.filter_vlans(&bridge)?;
        }
        Ok(Some(bridge))
    }

    /// Returns the link that has the gateway, if the host is one.
    pub(super) fn reconcile_gateway(
        &self,
        pass: &mut Pass,
        interface: &Interface,
        bridge: &Link,
    ) -> Result<Option<Link>> {
        let (stack, gateways) = (&self.host.stack, interface.gateways());
        if gateways.is_empty() {
            return Ok(None);
        }
        for family in interface.families() {
            let forwards = stack.forwards(family)?;
            if family == Family::V6 && !forwards && pass.mends() {
                self.host.keep_advertised_routes()?;
            }
            pass.require(Setting::forwarding(family), forwards)?;
        }
        let holder = match interface.settings.vlan_gateway() {
            Some(name) => self.reconcile_vlan_gateway(pass, interface, bridge, &name)?,
            None => Some(bridge.clone()),
        };
        let Some(holder) = holder else {
            return Ok(None);
        };
        for &gateway in &gateways {
            let present = stack.addresses_on(&holder, Family::of(gateway.ip()))?;
            if present.contains(&gateway) {
                self.reconcile_subnet_route(pass, interface, &holder, gateway)?;
                continue;
            }
            if !pass.mend(format!(
                "the gateway {gateway} is missing from {}",
                holder.name
            )) {
                continue;
            }
            // Repair adds its gateway beside any other: those may serve newer containers.
            let in_the_way = present.into_iter().filter(|&other| {
                pass.aim == Aim::Add && self.is_in_the_way(other, gateway, &gateways)
            });
            for other in in_the_way.collect::<Vec<_>>() {
                if !interface.settings.force_address {
                    return pass.refuse(format!(
                        "{:?} already has an IP address different from {gateway}, namely {other}: \
                         set forceAddress, or remove that address",
                        holder.name
                    )).map(|()| None);
                }
                stack.remove_address(&holder, other)?;
            }
            if pass.aim == Aim::Add && holder.is_bridge() && holder.mac.is_assignable() {
                // Containers will remember it, so it must not follow the bridge's ports.
                stack.change(&holder, LinkChange::Mac(holder.mac))?;
            }
            stack.add_address(&holder, gateway, false)?;
        }
        Ok(Some(holder))
    }

    /// The route that came with the gateway's address.
    fn reconcile_subnet_route(
        &self,
        pass: &mut Pass,
        interface: &Interface,
        holder: &Link,
        gateway: IpNetwork,
    ) -> Result<()> {
        let stack = &self.host.stack;
        let served = interface
            .addresses()
            .into_iter()
            .find(|&one| gateway.contains(one));
        // A look-up is quick, and a listing grows with the host's routes.
        let Some(address) = served.filter(|_| holder.up) else {
            return Ok(());
        };
        if stack.way_to(address)? == Some(holder.index)
            || self.host.has_route_to(holder, gateway)?
        {
            return Ok(());
        }
        let had_one = |one: &kernel::Address| {
            one.link == holder.index && one.network == gateway && one.has_subnet_route
        };
        if stack.addresses(Family::of(address))?.iter().any(had_one)
            && pass.mend(format!(
                "the route to {} is missing from {}",
                subnet_of(gateway),
                holder.name
            ))
        {
            stack.add_subnet_route(holder, gateway)?;
        }
        Ok(())
    }

    /// The gateways of the network's other ranges are in nobody's way.
    fn is_in_the_way(&self, other: IpNetwork, gateway: IpNetwork, gateways: &[IpNetwork]) -> bool {
        let mut ranges = self
            .record
            .leases
            .iter()
            .flat_map(|leases| &leases.sets)
            .flat_map(|set| &set.0);
        let is_ours = gateways.contains(&other)
            || ranges.any(|range| {
                (range.gateway, range.subnet.prefix()) == (other.ip(), other.prefix())
            });
        !is_ours
            && (gateway.is_ipv4() || other.contains(gateway.ip()) || gateway.contains(other.ip()))
    }

    /// A VLAN's gateway is a veth pair on the host, with its other end on the bridge.
    fn reconcile_vlan_gateway(
        &self,
        pass: &mut Pass,
        interface: &Interface,
        bridge: &Link,
        name: &str,
    ) -> Result<Option<Link>> {
        let stack = &self.host.stack;
        let mut gateway = stack.link_named(name)?;
        if gateway.is_none() && pass.mend(format!("the VLAN gateway {name} is missing")) {
            let port_name = format!("veth{}", cni::digest(name, 8));
            let (port, end) = (
                VethEnd {
                    name: &port_name,
                    mac: Mac::random(),
                },
                VethEnd {
                    name,
                    mac: Mac::random(),
                },
            );
            stack
                .create_veth(bridge, port, end, None, Some(bridge.mtu))
                .or_done(&[libc::EEXIST])?;
            gateway = stack.link_named(name)?;
        }
        let Some(gateway) = gateway else {
            return Ok(None);
        };
        // Anything else by that name, such as an 802.1Q link, is the operator's to arrange.
        if gateway.is_veth()
            && gateway.peer_namespace.is_none()
            && let Some(port) = stack.link_at(gateway.peer)?
        {
            let vlans = interface.settings.vlans.clone().map(|vlans| Vlans {
                trunk: Vec::new(),
                ..vlans
            });
            self.reconcile_membership(
                pass,
                &port,
                Some(bridge),
                PortFlags::default(),
                vlans.as_ref(),
            )?;
        }
        if !gateway.up && pass.mend(format!("the VLAN gateway {name} is down")) {
            Setting::of_link(Family::V6, name, "accept_ra", false).apply_if_possible()?;
            Setting::of_link(Family::V6, name, "accept_dad", false).apply_if_possible()?;
            stack.change(&gateway, LinkChange::Up)?;
        }
        Ok(Some(gateway))
    }

    /// Makes `port` a working port of `bridge`.
    pub(super) fn reconcile_membership(
        &self,
        pass: &mut Pass,
        port: &Link,
        bridge: Option<&Link>,
        flags: PortFlags,
        vlans: Option<&Vlans>,
    ) -> Result<()> {
        let (stack, name, mut port) = (&self.host.stack, &port.name, port.clone());
        if let Some(bridge) = bridge.filter(|bridge| port.master != Some(bridge.index)) {
            if !pass.mend(format!(
                "the veth {name} is not a port of the bridge {}",
                bridge.name
            )) {
                return Ok(());
            }
            stack.change(&port, LinkChange::Master(bridge))?;
            port = stack.refresh(&port)?;
        }
        // Hairpin mode that someone else turned on, as kubelet does, harms nothing.
        let flags = PortFlags {
            hairpin: flags.hairpin || (port.port.hairpin && pass.aim != Aim::Add),
            ..flags
        };
        let mut wrong = false;
        for (what, wanted, actual) in [
            ("hairpin mode", flags.hairpin, port.port.hairpin),
            ("isolation", flags.isolated, port.port.isolated),
        ] {
            let state = if actual { "on" } else { "off" };
            wrong |= wanted != actual && pass.mend(format!("{what} is {state} on the veth {name}"));
        }
        if wrong {
            stack.set_port_flags(&port, flags)?;
        }
        if let Some(vlans) = vlans {
            self.reconcile_vlans(pass, &port, vlans)?;
        }
        if !port.up && pass.mend(format!("the veth {name} is down")) {
            stack.change(&port, LinkChange::Up)?;
        }
        Ok(())
    }

    fn reconcile_vlans(&self, pass: &mut Pass, port: &Link, vlans: &Vlans) -> Result<()> {
        let (stack, wanted) = (&self.host.stack, vlans.memberships());
        let actual = stack.vlans(port)?;
        let ids = |vlans: &[kernel::Vlan]| {
            crate::error::summarise(&vlans.iter().map(|vlan| vlan.id).collect::<Vec<_>>())
        };
        // The default of keeping it has changed between the reference's releases.
        let exact = !vlans.keep_default && !pass.inherited;
        let extra: Vec<_> = actual
            .iter()
            .copied()
            .filter(|vlan| exact && wanted.iter().all(|one| one.id != vlan.id))
            .collect();
        if !extra.is_empty()
            && pass.mend(format!(
                "the veth {} is also in VLAN {}",
                port.name,
                ids(&extra)
            ))
        {
            stack.leave_vlans(port, &extra)?;
        }
        let missing: Vec<_> = wanted
            .into_iter()
            .filter(|vlan| !actual.contains(vlan))
            .collect();
        if !missing.is_empty()
            && pass.mend(format!(
                "the veth {} is not in VLAN {}",
                port.name,
                ids(&missing)
            ))
        {
            stack.join_vlans(port, &missing)?;
        }
        Ok(())
    }
}
