//! Which containers live after some of a scenario's steps, and whose NAT a reload has taken.

use std::net::SocketAddr;

use holdfast_integration::{Flavour, LOCALHOST};

use crate::networks::{Port, Workload};
use crate::scenario::{Reload, Scenario, Step};

pub struct State<'a> {
    pub scenario: &'a Scenario,
    pub living: Vec<Living<'a>>,
    /// The host ports that have been published, whether or not they still are.
    pub used_ports: Vec<u16>,
}

pub struct Living<'a> {
    pub workload: &'a Workload,
    /// Whether iptables has been flushed since its ADD.
    pub lost_iptables: bool,
    /// Whether nftables has.
    pub lost_nftables: bool,
}

impl<'a> State<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        Self {
            scenario,
            living: Vec::new(),
            used_ports: Vec::new(),
        }
    }

    pub fn take(&mut self, step: &'a Step) {
        match step {
            Step::Add(workload) => {
                self.living.push(Living {
                    workload,
                    lost_iptables: false,
                    lost_nftables: false,
                });
                self.used_ports
                    .extend(workload.port.map(|port| port.number));
            }
            Step::Del(workload) => self.living.retain(|living| living.workload != workload),
            Step::Reload(reload) => self.reload(*reload),
            Step::Nat(_) => {}
        }
    }

    fn reload(&mut self, reload: Reload) {
        let (iptables, nftables) = match reload {
            Reload::Everything => (true, true),
            Reload::Iptables => (true, false),
            Reload::Nftables => (self.scenario.flavour == Flavour::Nft, true),
            Reload::Saved => (false, false),
        };
        for living in &mut self.living {
            living.lost_iptables |= iptables;
            living.lost_nftables |= nftables;
        }
    }

    pub fn container(&self, name: &str) -> Option<&Living<'a>> {
        self.living.iter().find(|c| c.workload.name == name)
    }

    /// The container that a published port at this address of the host should lead to.
    pub fn publisher(&self, to: SocketAddr) -> Option<&Living<'a>> {
        let covers = |port: Port| {
            port.number == to.port() && port.host_ip.is_none_or(|address| address == to.ip())
        };
        self.living
            .iter()
            .find(|c| c.workload.port.is_some_and(covers))
    }

    pub fn is_published_on_localhost(&self, number: u16) -> bool {
        let port = Some(Port {
            host_ip: Some(LOCALHOST),
            number,
        });
        self.living.iter().any(|c| c.workload.port == port)
    }
}
