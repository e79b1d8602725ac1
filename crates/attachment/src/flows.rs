//! Clearing the tracked UDP flows that began under other NAT rules than those in force.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use cni::Key;
use ipnetwork::IpNetwork;
use kernel::conntrack::{self, UdpFlow};
use kernel::netlink::Socket;
use kernel::{During, Family};
use netfilter::{HostPort, Protocol};

use crate::host::Flag;
use crate::{Host, Result};

/// Up to this many filtered flushes cost less than one listing of the table.
const FLUSH_LIMIT: usize = 24;

/// Work that is put off until the rules have changed, so that many attachments can share it.
#[derive(Default)]
pub(crate) struct StaleFlows {
    /// Each port, and where its flows may go on leading.
    ports: HashMap<HostPort, Option<SocketAddr>>,
    /// Addresses, with their subnets, that have sent unmasqueraded for a while.
    exposed: HashMap<IpAddr, IpNetwork>,
    /// Whether some flows may be right already, and must be spared.
    selective: bool,
    flagged: Vec<Key>,
}

impl StaleFlows {
    /// Call before the rules change. The flag then tells a retry that this is still to do.
    pub fn expect(
        &mut self,
        host: &Host,
        key: &Key,
        ports: impl IntoIterator<Item = (HostPort, Option<SocketAddr>)>,
        selective: bool,
    ) -> Result<()> {
        let ports: Vec<_> = ports
            .into_iter()
            .filter(|(port, _)| port.protocol == Protocol::Udp)
            .collect();
        if !ports.is_empty() || host.is_flagged(Flag::StaleFlows, key) {
            host.set_flag(Flag::StaleFlows, key, true)?;
            self.flagged.push(key.clone());
            self.ports.extend(ports);
            self.selective |= selective;
        }
        Ok(())
    }

    /// Call when masquerading comes back for a container that has been running without.
    pub fn expect_from(&mut self, addresses: impl IntoIterator<Item = IpNetwork>) {
        for address in addresses {
            self.exposed.insert(address.ip(), address);
            self.selective = true;
        }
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
        for family in Family::BOTH
            .into_iter()
            .filter(|&family| self.concerns(family))
        {
            if let Some(socket) = host.netfilter()?.socket() {
                let local: Vec<_> = host
                    .stack
                    .addresses(family)?
                    .iter()
                    .map(|address| address.network.ip())
                    .collect();
                if self
                    .clear_family(socket, family, &local)
                    .unless(&[libc::EINVAL, libc::EOPNOTSUPP])?
                    .is_none()
                {
                    cni::warn(
                        "cannot clear tracked UDP flows: this kernel lacks nf_conntrack_netlink",
                    );
                }
            }
        }
        self.flagged
            .iter()
            .try_for_each(|key| host.set_flag(Flag::StaleFlows, key, false))
    }

    /// Only flows to the host's own addresses count: others merely pass through to the same port
    /// number.
    fn clear_family(
        &self,
        socket: &Socket,
        family: Family,
        local: &[IpAddr],
    ) -> kernel::Result<()> {
        let destinations = self
            .ports
            .keys()
            .filter(|port| port.family() == family)
            .flat_map(|port| {
                let addresses = if port.is_wildcard() {
                    local
                } else {
                    std::slice::from_ref(&port.address)
                };
                addresses
                    .iter()
                    .map(|&address| SocketAddr::new(address, port.port))
            });
        let destinations: Vec<_> = destinations.take(FLUSH_LIMIT + 1).collect();
        let mut flushed = !self.selective && destinations.len() <= FLUSH_LIMIT;
        for destination in destinations {
            flushed = flushed && conntrack::forget_all_sent_to(socket, destination)?;
        }
        if flushed {
            return Ok(());
        }
        let is_stale = |flow: &UdpFlow| {
            let port = HostPort {
                protocol: Protocol::Udp,
                port: flow.sent_to.port(),
                address: flow.sent_to.ip(),
            };
            let is_local = port.address.is_loopback() || local.contains(&port.address);
            let wanted = self
                .ports
                .get(&port)
                .or_else(|| self.ports.get(&port.widened()).filter(|_| is_local));
            let subnet = self
                .exposed
                .get(&flow.sent_from.ip())
                .filter(|_| flow.appears_from == flow.sent_from);
            let escapes =
                subnet.is_some_and(|subnet| !is_local && !subnet.contains(flow.leads_to.ip()));
            escapes || wanted.is_some_and(|&wanted| wanted != Some(flow.leads_to))
        };
        conntrack::udp_flows(socket, family, is_stale)?
            .iter()
            .try_for_each(|flow| conntrack::forget(socket, flow))
    }
}
