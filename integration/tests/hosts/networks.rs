//! The CNI networks of a scenario, and the containers on them.

use std::fmt;
use std::net::IpAddr;

use holdfast_integration::{Attachment, HOST_V4, LOCALHOST, Network};
use serde_json::json;

use crate::addresses::{Family, LAN, SERVED_PORT, Subnet};
use crate::random::Random;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    /// The bridge has this name too.
    pub name: &'static str,
    pub subnet: Subnet,
    pub admin_chain: &'static str,
    pub dual_stack: bool,
    pub ip_masq: bool,
    hairpin_mode: bool,
    snat: bool,
    same_bridge: bool,
    /// Conditions close the published ports to the LAN.
    conditions: bool,
}

impl Settings {
    /// What Nomad's built-in list amounts to.
    const NOMAD: Self = Self {
        name: "nomad",
        subnet: Subnet::new("172.26.64.0/20", "fd26::/64"),
        admin_chain: "NOMAD-ADMIN",
        dual_stack: false,
        ip_masq: true,
        hairpin_mode: false,
        snat: true,
        same_bridge: false,
        conditions: false,
    };

    /// One network or two.
    pub fn draw(random: &mut Random) -> Vec<Self> {
        let red = Subnet::new("10.1.0.0/24", "fd00:1::/64");
        let blue = Subnet::new("10.2.0.0/24", "fd00:2::/64");
        let mut networks = vec![match random.percent(25) {
            true => Self::NOMAD,
            false => Self::draw_one(random, "red", red),
        }];
        if random.percent(50) {
            networks.push(Self::draw_one(random, "blue", blue));
        }
        networks
    }

    fn draw_one(random: &mut Random, name: &'static str, subnet: Subnet) -> Self {
        Self {
            name,
            subnet,
            admin_chain: random.pick(&["CNI-ADMIN", "SITE-ADMIN"]),
            dual_stack: random.percent(30),
            ip_masq: random.percent(70),
            hairpin_mode: random.percent(50),
            snat: random.percent(75),
            same_bridge: random.percent(40),
            conditions: random.percent(20),
        }
    }

    pub fn is_nomads(&self) -> bool {
        *self == Self::NOMAD
    }

    pub fn families(&self) -> &'static [Family] {
        Family::list(self.dual_stack)
    }

    /// The list, with only such keys as every release of the reference knows.
    fn list(&self) -> Network {
        if self.is_nomads() {
            return Network::nomad();
        }
        let range = |&family| json!([{"subnet": self.subnet.prefix(family)}]);
        let ranges: Vec<_> = self.families().iter().map(range).collect();
        let bridge = json!({
            "type": "bridge",
            "bridge": self.name,
            "isDefaultGateway": true,
            "ipMasq": self.ip_masq,
            "hairpinMode": self.hairpin_mode,
            "ipam": {"type": "host-local", "ranges": ranges},
        });
        let firewall = json!({
            "type": "firewall",
            "backend": "iptables",
            "iptablesAdminChainName": self.admin_chain,
            "ingressPolicy": if self.same_bridge { "same-bridge" } else { "open" },
        });
        let mut portmap =
            json!({"type": "portmap", "capabilities": {"portMappings": true}, "snat": self.snat});
        if self.conditions {
            portmap["conditionsV4"] = json!(["!", "-s", LAN.prefix(Family::V4)]);
            portmap["conditionsV6"] = json!(["!", "-s", LAN.prefix(Family::V6)]);
        }
        Network::new(self.name, "1.0.0", [bridge, firewall, portmap])
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:", self.name)?;
        for &family in self.families() {
            write!(f, " {},", self.subnet.prefix(family))?;
        }
        let switches = [
            (self.ip_masq, "ipMasq"),
            (self.hairpin_mode, "hairpinMode"),
            (self.snat, "snat"),
            (self.same_bridge, "same-bridge"),
            (self.conditions, "ports closed to the LAN"),
        ];
        for (_, name) in switches.iter().filter(|(is_on, _)| *is_on) {
            write!(f, " {name},")?;
        }
        write!(f, " {}", self.admin_chain)
    }
}

/// A published port, on TCP and UDP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Port {
    pub host_ip: Option<IpAddr>,
    pub number: u16,
}

impl Port {
    pub fn draw(random: &mut Random, number: u16) -> Self {
        let host_ip = random.pick(&[None, None, Some(HOST_V4), Some(LOCALHOST)]);
        Self { host_ip, number }
    }
}

/// What a runtime asks for in one ADD.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub name: String,
    pub network: Settings,
    /// Which of the subnet's addresses it has.
    pub number: u8,
    pub port: Option<Port>,
}

impl Workload {
    pub fn address(&self, family: Family) -> IpAddr {
        self.network.subnet.address(family, self.number)
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        let families = self.network.families().iter();
        families.map(|&family| self.address(family)).collect()
    }

    pub fn publishes(&self, number: u16) -> bool {
        self.port.is_some_and(|port| port.number == number)
    }

    /// It asks for its addresses, so that both hosts give the same. The MAC goes with the
    /// address, so that no neighbour's cache is stale when an address is reused.
    pub fn attachment(&self) -> Attachment {
        let mac = format!("02:00:00:00:01:{:02x}", self.number);
        let request = json!({"ips": self.addresses(), "mac": mac});
        let list = self.network.list().set("bridge", "args.cni", request);
        let attachment = match self.network.is_nomads() {
            true => Attachment::nomad_on(&list, &self.name),
            false => Attachment::new(&list, &self.name),
        };
        let Some(Port { host_ip, number }) = self.port else {
            return attachment;
        };
        match host_ip {
            Some(address) => attachment.port_on(address, number, SERVED_PORT),
            None => attachment.port(number, SERVED_PORT),
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = self.address(Family::V4);
        write!(f, "{} on {} at {address}", self.name, self.network.name)?;
        if let Some(Port { host_ip, number }) = self.port {
            let host_ip = host_ip.map_or("*".to_owned(), |address| address.to_string());
            write!(f, ", published on {host_ip}:{number}")?;
        }
        Ok(())
    }
}
