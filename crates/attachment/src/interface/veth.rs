//! The veth pair. The container's end is only ever reached as the peer of ours, never by its name.

use std::time::Duration;

use kernel::sysctl::Setting;
use kernel::{BRIDGE_PORT_LIMIT, Family, Link, LinkChange, Namespace, VethEnd};

use super::Interface;
use crate::attachment::Attachment;
use crate::pass::{Aim, Pass};
use crate::{Error, Result, witness};

/// Long enough for duplicate address detection, where that is asked for.
const READY: Duration = Duration::from_secs(5);

impl Attachment<'_> {
    /// Fails if the container has an interface by our name, when we have none in it.
    pub fn refuse_foreign_interface(&self, namespace: &Namespace) -> Result<()> {
        let id = &self.record.id;
        match namespace.route_socket().link_named(&id.ifname)? {
            None => Ok(()),
            Some(_) => Err(Error::Refused(format!(
                "the container's interface {:?} already exists and does not belong to {id}: remove \
                 it, or use another CNI_IFNAME",
                id.ifname
            ))),
        }
    }

    /// The host's end.
    pub(super) fn reconcile_port(
        &self,
        pass: &mut Pass,
        interface: &Interface,
        bridge: Option<&Link>,
    ) -> Result<Option<Link>> {
        let stack = &self.host.stack;
        let mut port = self.link()?.or(pass.inherited_link.clone());
        let is_new = port.is_none();
        if is_new
            && pass.mend(format!(
                "the veth pair {} and {} is missing",
                interface.host_name, self.record.id.ifname
            ))
            && let Some((bridge, namespace)) = bridge.zip(pass.namespace)
        {
            self.create_pair(interface, bridge, namespace)?;
            port = self.link()?;
        }
        let Some(port) = port else { return Ok(None) };
        let settings = &interface.settings;
        self.reconcile_membership(pass, &port, bridge, settings.port, settings.vlans.as_ref())?;
        if let Some(mtu) = settings.mtu.filter(|&mtu| mtu != port.mtu)
            && pass.mend(format!(
                "the veth {} has MTU {}, not {mtu}",
                port.name, port.mtu
            ))
        {
            stack.change(&port, LinkChange::Mtu(mtu))?;
        }
        if let Some(bridge) =
            bridge.filter(|bridge| pass.mends() && (is_new || bridge.mac == port.mac))
        {
            let former = Some(bridge.mac).filter(|mac| mac.is_assignable());
            self.host
                .pin_mac_borrowed_from(&port, former.or(Some(interface.bridge_mac)))?;
        }
        Ok(Some(port))
    }

    fn create_pair(
        &self,
        interface: &Interface,
        bridge: &Link,
        namespace: &Namespace,
    ) -> Result<()> {
        self.refuse_foreign_interface(namespace)?;
        let port = VethEnd {
            name: &interface.host_name,
            mac: interface.host_mac,
        };
        let inside = VethEnd {
            name: &self.record.id.ifname,
            mac: interface.mac,
        };
        match self.host.stack.create_veth(
            bridge,
            port,
            inside,
            Some(namespace),
            interface.settings.mtu,
        ) {
            Err(error) if error.is(&[libc::EXFULL]) => Err(Error::Refused(format!(
                "the bridge {:?} is full: it holds at most {BRIDGE_PORT_LIMIT} ports, so put \
                 further containers on another",
                bridge.name
            ))),
            outcome => Ok(outcome?),
        }
    }

    /// The container's end.
    pub(super) fn reconcile_inside(
        &self,
        pass: &mut Pass,
        interface: &Interface,
        port: &Link,
        links_changed: bool,
    ) -> Result<()> {
        let (id, known) = (&self.record.id, pass.differences.len());
        let Some(namespace) = pass.namespace else {
            return Ok(());
        };
        let stack = namespace.route_socket();
        let inside = if self.host.leads_into(port, namespace)? {
            stack.link_at(port.peer)?
        } else {
            None
        };
        let Some(mut inside) = inside else {
            return pass.refuse(format!(
                "the interface {} is missing: the veth {} leads into another network namespace",
                id.ifname, port.name
            ));
        };
        if pass.mends() {
            self.claim_addresses(interface, port, namespace, &inside)?;
        }
        if inside.name != id.ifname
            && pass.mend(format!(
                "the interface {} has been renamed {:?}",
                id.ifname, inside.name
            ))
        {
            stack.change(&inside, LinkChange::Down)?;
            stack.change(&inside, LinkChange::Name(&id.ifname))?;
            inside = stack.refresh(&inside)?;
        }
        if inside.mac != interface.mac
            && (interface.mac_is_final || pass.aim == Aim::Add)
            && pass.mend(format!(
                "the interface {} has the MAC {}, not {}",
                id.ifname, inside.mac, interface.mac
            ))
        {
            stack.change(&inside, LinkChange::Mac(interface.mac))?;
        }
        if let Some(mtu) = interface
            .settings
            .mtu
            .filter(|&mtu| pass.aim == Aim::Add && mtu != inside.mtu)
        {
            stack.change(&inside, LinkChange::Mtu(mtu))?;
        }
        if pass.mends() && !inside.up && port.accept_ra != 0 {
            Setting::of_link(Family::V6, &port.name, "accept_ra", false).apply_if_possible()?;
        }
        if !interface.settings.enabled {
            return Ok(());
        }
        if !inside.up && pass.mend(format!("the interface {} is down", id.ifname)) {
            tune(interface, namespace, &inside)?;
            stack.change(&inside, LinkChange::Up)?;
        }
        interface.reconcile_addressing(pass, namespace, &inside)?;
        if pass.aim == Aim::Add
            || (pass.mends() && (links_changed || pass.differences.len() > known))
        {
            self.await_traffic(interface, port, namespace, &inside)?;
        }
        Ok(())
    }

    /// An address is on the container's interface only while the host's end bears witness to it.
    fn claim_addresses(
        &self,
        interface: &Interface,
        port: &Link,
        namespace: &Namespace,
        inside: &Link,
    ) -> Result<()> {
        let (mut wanted, witnessed) = (
            interface.addresses(),
            witness::addresses_on(port, &self.record.id.network),
        );
        if wanted.is_empty() && interface.ipam.is_some() {
            // Its IPAM plugin has yet to answer.
            wanted.clone_from(&witnessed);
        }
        for stale in witnessed
            .into_iter()
            .filter(|address| !wanted.contains(address))
        {
            let present = namespace
                .route_socket()
                .addresses_on(inside, Family::of(stale))?;
            for address in present.into_iter().filter(|address| address.ip() == stale) {
                namespace.route_socket().remove_address(inside, address)?;
            }
        }
        self.host.witness(port, &self.record.id, &wanted).map(drop)
    }

    /// Returns once the first packet will get through, and tells the neighbours who has the address
    /// now.
    fn await_traffic(
        &self,
        interface: &Interface,
        port: &Link,
        namespace: &Namespace,
        inside: &Link,
    ) -> Result<()> {
        let (host, container) = (&self.host.stack, namespace.route_socket());
        let gateways = interface.gateways();
        let holder = interface.settings.gateway_link();
        let mut waiting_for = String::new();
        let ready = deadline::poll(READY, || {
            waiting_for = format!("the veth {} to come up", port.name);
            let (inside, port) = (container.refresh(inside)?, host.refresh(port)?);
            // Spanning tree keeps a new port from forwarding for longer than anyone would wait.
            let needs_gateway = port.forwarding && !gateways.is_empty();
            if !inside.running
                || !port.running
                || (needs_gateway && !host.link_named(&holder)?.is_some_and(|link| link.running))
            {
                return Ok(false);
            }
            let addresses = interface
                .ips
                .iter()
                .map(|ip| (container, ip.address))
                .chain(gateways.iter().map(|&gateway| (host, gateway)));
            for (stack, address) in addresses.filter(|(_, address)| address.is_ipv6()) {
                if !stack.receives(address.ip())? {
                    waiting_for =
                        format!("the address {address} to become usable; another host may have it");
                    return Ok(false);
                }
            }
            Ok::<_, Error>(true)
        })?;
        if !ready {
            return Err(Error::Refused(format!(
                "waited {} s in vain for {waiting_for}",
                READY.as_secs()
            )));
        }
        if !interface.ips.is_empty() {
            // Setting a MAC, even the same one, makes the kernel announce the link's addresses.
            container.change(inside, LinkChange::Mac(container.refresh(inside)?.mac))?;
        }
        Ok(())
    }
}

/// Sysctls that only count before the link comes up. Others may change them later.
fn tune(interface: &Interface, namespace: &Namespace, inside: &Link) -> Result<()> {
    if interface.ips.is_empty() && interface.ipam.is_none() {
        return Ok(());
    }
    let detect = interface.settings.detect_duplicates;
    let setting = |family, name, on| Setting::of_link(family, &inside.name, name, on);
    let mut settings = vec![
        setting(Family::V4, "arp_notify", true),
        setting(Family::V6, "accept_dad", detect),
    ];
    settings.extend(detect.then(|| setting(Family::V6, "enhanced_dad", true)));
    Ok(namespace.configure(&settings)?)
}
