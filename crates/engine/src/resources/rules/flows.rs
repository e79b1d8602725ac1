//! Clearing the tracked UDP flows that began under other NAT rules than those in force.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use cni::Key;
use ipnetwork::IpNetwork;
use kernel::conntrack::{self, End, UdpFlow};
use kernel::netlink::Socket;
use kernel::{During, Family};
use model::{Mode, Spec};
use netfilter::{HostPort, Protocol};

use crate::attachment::flags::Flag;
use crate::{Host, Result};

/// Up to this many filtered flushes cost less than one listing of the table.
const FLUSH_LIMIT: usize = 24;

/// Work that is put off until the rules have changed, so that many attachments can share it.
#[derive(Default)]
pub struct StaleFlows {
    /// Each port, and where its flows may go on leading.
    ports: HashMap<HostPort, Option<SocketAddr>>,
    /// Where a port has led, if that is known. Once it leads nowhere, only those flows are stale.
    former: HashMap<HostPort, IpAddr>,
    /// Addresses that have sent unmasqueraded for a while, with the subnets where that is right.
    exposed: HashMap<IpAddr, Vec<IpNetwork>>,
    /// Whether some flows may be right already, and must be spared.
    selective: bool,
    flagged: Vec<(Flag, Key)>,
}

/// The destinations that a wildcard port takes.
struct Local {
    addresses: HashSet<IpAddr>,
    /// Those of local routes, such as 127.0.0.0/8.
    networks: Vec<IpNetwork>,
}

impl Local {
    fn read(host: &Host, family: Family) -> Result<Self> {
        let routes = host.socket.local_networks(family)?;
        let assigned = host.socket.addresses(family)?;
        let (single, networks): (Vec<_>, Vec<_>) = routes
            .into_iter()
            .partition(|route| *route == route.ip().into());
        // In a VRF, an address has its route in another table.
        let addresses = single
            .into_iter()
            .chain(assigned.iter().map(|one| one.network));
        Ok(Self {
            addresses: addresses.map(|address| address.ip()).collect(),
            networks,
        })
    }

    fn contains(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address) || self.networks.iter().any(|one| one.contains(address))
    }

    /// What to flush by; `None` if there is a network that no filter covers. A filter takes no
    /// mask, but flows to anywhere in 127.0.0.0/8 come from 127.0.0.1 unless their sender chooses.
    fn ends(&self) -> Option<impl Iterator<Item = End>> {
        let from_localhost =
            (!self.networks.is_empty()).then_some(End::From(Ipv4Addr::LOCALHOST.into()));
        let ends = self
            .addresses
            .iter()
            .copied()
            .map(End::To)
            .chain(from_localhost);
        self.networks
            .iter()
            .all(|one| one.ip().is_loopback())
            .then_some(ends)
    }
}

impl StaleFlows {
    /// Call before the rules change. The flag then tells a retry that this is still to do.
    pub fn expect(
        &mut self,
        key: &Key,
        ports: impl IntoIterator<Item = (HostPort, Option<SocketAddr>)>,
        mode: Mode,
    ) {
        let ports: Vec<_> = ports
            .into_iter()
            .filter(|(port, _)| port.protocol == Protocol::Udp)
            .collect();
        if !ports.is_empty() || Flag::StaleFlows.is_set(key) {
            self.flag(Flag::StaleFlows, key);
            self.ports.extend(ports);
            self.selective |= mode == Mode::Repair;
        }
    }

    /// Call when an attachment's ports go, if its earlier calls have left no stale flows.
    pub fn note_former_routes(&mut self, spec: &Spec) {
        (self.former).extend(spec.port_routes().map(|(port, to)| (port, to.ip())));
    }

    /// Call before masquerading comes back for a container that has been running without.
    pub fn expect_from(&mut self, key: &Key, spec: &Spec) {
        self.flag(Flag::Unmasqueraded, key);
        for address in spec.container_networks() {
            let subnets = [&[address], &*spec.unmasqueraded].concat();
            self.exposed.insert(address.ip(), subnets);
            self.selective = true;
        }
    }

    fn flag(&mut self, flag: Flag, key: &Key) {
        flag.set(key);
        self.flagged.push((flag, key.clone()));
    }

    fn concerns(&self, family: Family) -> bool {
        let mut addresses = self
            .ports
            .keys()
            .map(|port| &port.address)
            .chain(self.exposed.keys());
        addresses.any(|&address| family.has(address))
    }

    pub fn clear(self, host: &Host) -> Result<()> {
        let mut locals = Vec::new();
        for family in Family::BOTH
            .into_iter()
            .filter(|&family| self.concerns(family))
        {
            locals.push((family, Local::read(host, family)?));
        }
        if !locals.is_empty()
            && let Some(socket) = host.netfilter()?.socket()
        {
            let cleared = self
                .forget(socket, locals)
                .unless(&[libc::EINVAL, libc::EOPNOTSUPP])?;
            if cleared.is_none() {
                cni::warn("cannot clear tracked UDP flows: this kernel lacks nf_conntrack_netlink");
            }
        }
        for (flag, key) in &self.flagged {
            flag.clear(key);
        }
        Ok(())
    }

    /// The quick way. Returns false if the flows have to be listed after all.
    fn flush(&self, socket: &Socket, family: Family, local: &Local) -> kernel::Result<bool> {
        let mut filters = Vec::new();
        for (port, wanted) in self
            .ports
            .iter()
            .filter(|(port, _)| port.family() == family)
        {
            if let (None, Some(&former)) = (wanted, self.former.get(port)) {
                filters.push((End::LedTo(former), port.port));
            } else if !port.is_wildcard() {
                filters.push((End::To(port.address), port.port));
            } else if let Some(ends) = local.ends() {
                filters.extend(ends.take(FLUSH_LIMIT + 1).map(|end| (end, port.port)));
            } else {
                return Ok(false);
            }
            if filters.len() > FLUSH_LIMIT {
                return Ok(false);
            }
        }
        for (end, port) in filters {
            if !conntrack::forget_all(socket, end, port)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Only flows to the host's own addresses count: others merely pass through to the same port
    /// number.
    fn forget(&self, socket: &Socket, locals: Vec<(Family, Local)>) -> kernel::Result<()> {
        let mut listed = Vec::new();
        for (family, local) in locals {
            if self.selective || !self.flush(socket, family, &local)? {
                listed.push((family, local));
            }
        }
        let family = match listed[..] {
            [] => return Ok(()),
            [(family, _)] => Some(family),
            _ => None,
        };
        let is_stale = |flow: &UdpFlow| {
            let port = HostPort {
                protocol: Protocol::Udp,
                port: flow.sent_to.port(),
                address: flow.sent_to.ip(),
            };
            let is_local = listed.iter().any(|(_, local)| local.contains(port.address));
            let wanted = self
                .ports
                .get(&port)
                .or_else(|| self.ports.get(&port.widened()).filter(|_| is_local));
            let subnets = self
                .exposed
                .get(&flow.sent_from.ip())
                .filter(|_| flow.appears_from == flow.sent_from);
            let is_reached = |subnet: &IpNetwork| subnet.contains(flow.leads_to.ip());
            let escapes = !is_local && subnets.is_some_and(|all| !all.iter().any(is_reached));
            escapes || wanted.is_some_and(|&wanted| wanted != Some(flow.leads_to))
        };
        conntrack::udp_flows(socket, family, is_stale)?
            .iter()
            .try_for_each(|flow| conntrack::forget(socket, flow))
    }
}
