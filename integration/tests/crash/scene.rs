//! The networks and containers that the rigs share, and what it means for them to be well.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use holdfast_integration::{
    Attachment, Call, CniResult, Container, HOST_V4, HOST_V6, Host, Network, OUTSIDE_V4, OUTSIDE_V6,
};
use serde_json::json;

const SERVICE_PORT: u16 = 80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chain {
    /// Nomad's built-in list: IPv4, leases in memory, no `checkpoint`.
    Nomad,
    /// Dual stack, leases on disk, `checkpoint` last.
    Last,
    /// The same plugins inside a `checkpoint`.
    Around,
}

impl Chain {
    pub const ALL: [Self; 3] = [Self::Nomad, Self::Last, Self::Around];

    /// A network with exactly `room` addresses of each family, so that a stranded one shows.
    pub fn network(self, room: u8) -> Network {
        let v4 = |last| Ipv4Addr::new(172, 26, 64, last);
        let v6 = |last: u8| Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, last.into());
        let v4 =
            json!([{"subnet": "172.26.64.0/20", "rangeStart": v4(2), "rangeEnd": v4(1 + room)}]);
        let v6 = json!([{"subnet": "fd00::/64", "rangeStart": v6(2), "rangeEnd": v6(1 + room)}]);
        let dual_stack = Network::bridged("tight", &[])
            .set("bridge", "ipam.ranges", json!([v4, v6]))
            .set("firewall", "iptablesAdminChainName", "NOMAD-ADMIN");
        match self {
            Self::Nomad => Network::nomad().set("bridge", "ipam.ranges", json!([v4])),
            Self::Last => dual_stack.with_checkpoint(),
            Self::Around => dual_stack.inside_checkpoint(),
        }
    }
}

/// What a runtime keeps of a container that publishes one port. It outlives the namespace.
#[derive(Clone, Debug)]
pub struct Job {
    pub attachment: Attachment,
    pub port: u16,
}

impl Job {
    pub fn new(network: &Network, id: &str, port: u16) -> Self {
        let attachment = Attachment::new(network, id).port(port, SERVICE_PORT);
        Self { attachment, port }
    }

    /// Gives the job a new namespace with a server in it, but no network yet.
    pub fn place(self, host: &Host) -> Guest {
        let container = host.container(&self.attachment.id);
        container.serve(SERVICE_PORT);
        Guest {
            job: self,
            container,
        }
    }

    #[track_caller]
    pub fn start(self, host: &Host) -> Guest {
        let mut guest = self.place(host);
        guest.add(host);
        guest
    }

    #[track_caller]
    pub fn del(&self, host: &Host) {
        if let Err(error) = host.del(&self.attachment) {
            panic!("DEL of {}: {error}", self.attachment.id);
        }
    }

    pub fn identity(&self) -> Identity {
        Identity::of(self.attachment.added())
    }

    /// The journal file that names this job.
    #[track_caller]
    pub fn journal(&self, host: &Host) -> PathBuf {
        let id = json!(self.attachment.id).to_string();
        let mut journals = host.journals().into_iter();
        let found = journals.find(|file| host.read(file).contains(&id));
        found.expect("a journal that names the container")
    }

    pub fn leases(&self, host: &Host) -> Vec<PathBuf> {
        let addresses = self.attachment.added().addresses();
        let mut leases = host.leases();
        leases.retain(|file| addresses.iter().any(|a| file.ends_with(a.to_string())));
        leases
    }
}

/// What an attachment keeps through every retry and reboot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub addresses: Vec<IpAddr>,
    mac: String,
    host_veth: String,
}

impl Identity {
    pub fn of(result: &CniResult) -> Self {
        Self {
            addresses: result.addresses(),
            mac: result.mac().to_owned(),
            host_veth: result.host_veth().to_owned(),
        }
    }
}

/// A job and its namespace.
pub struct Guest {
    pub job: Job,
    pub container: Container,
}

impl Guest {
    #[track_caller]
    pub fn add(&mut self, host: &Host) {
        if let Err(error) = host.add(&mut self.job.attachment) {
            panic!("ADD of {}: {error}", self.container.name());
        }
    }

    /// Ends the namespace, with no DEL.
    pub fn die(self) -> Job {
        self.container.destroy();
        self.job
    }

    /// The host reaches this container, and no other, at each of its addresses.
    #[track_caller]
    pub fn assert_holds_its_addresses(&self, host: &Host) {
        for address in self.job.attachment.added().addresses() {
            host.assert_reaches((address, SERVICE_PORT), self.container.name());
        }
    }

    /// The outside reaches the published port in each family.
    #[track_caller]
    pub fn assert_published(&self, host: &Host) {
        for address in self.job.attachment.added().addresses() {
            let front = if address.is_ipv4() { HOST_V4 } else { HOST_V6 };
            let outside = host.outside();
            outside.assert_reaches((front, self.job.port), self.container.name());
        }
    }

    /// Traffic flows in and, masqueraded, out. The outside must [be serving](serve_outside).
    #[track_caller]
    pub fn assert_has_traffic(&self, host: &Host) {
        self.assert_published(host);
        for address in self.job.attachment.added().addresses() {
            let (far, front) = match address {
                IpAddr::V4(_) => (OUTSIDE_V4, HOST_V4),
                IpAddr::V6(_) => (OUTSIDE_V6, HOST_V6),
            };
            let answer = self.container.tcp((far, SERVICE_PORT));
            let seen = answer.map(|answer| answer.peer).map_err(|e| e.kind());
            assert_eq!(seen, Ok(front), "{} going out", self.container.name());
        }
    }

    /// Traffic flows, and CHECK agrees.
    #[track_caller]
    pub fn assert_well(&self, host: &Host) {
        self.assert_has_traffic(host);
        if let Err(error) = host.check(&self.job.attachment) {
            panic!("CHECK of {}: {error}", self.container.name());
        }
    }

    /// Runs a CHECK that may mend, and must succeed.
    #[track_caller]
    pub fn repair(&self, host: &Host) {
        let launch = |call: &_| repairing(call).output();
        if let Err(error) = host.check_with(&self.job.attachment, launch) {
            panic!("repair of {}: {error}", self.container.name());
        }
    }
}

pub fn repairing(check: &Call) -> Call {
    check.clone().with_env("HOLDFAST_REPAIR", "always")
}

/// Drops what is forwarded, but for what `firewall` accepts and what comes from the outside.
pub fn forward_only_by_rule(host: &Host) {
    let rules = "*filter\n:FORWARD DROP\n:NOMAD-ADMIN -\n\
                 -A NOMAD-ADMIN -i eth0 -j ACCEPT\nCOMMIT\n";
    let load = |program| format!("{program} --noflush <<END\n{rules}END\n");
    host.sh(&(load("iptables-restore") + &load("ip6tables-restore")));
}

pub fn serve_outside(host: &Host) {
    host.outside().serve(SERVICE_PORT);
}

#[track_caller]
pub fn assert_no_address_twice<'a>(guests: impl IntoIterator<Item = &'a Guest>) {
    let mut seen = BTreeSet::new();
    for guest in guests {
        for address in guest.job.attachment.added().addresses() {
            assert!(seen.insert(address), "{address} was given out twice");
        }
    }
}

#[track_caller]
pub fn assert_no_rule_twice(host: &Host) {
    let tables = host.nftables_tables().into_iter();
    let ours = tables
        .filter(|(_, name)| name == "holdfast")
        .flat_map(|(family, _)| {
            let listing = host.run_tool(&format!(
                "nft --json --stateless --terse list table {family} holdfast"
            ));
            let listing: serde_json::Value = serde_json::from_str(&listing).unwrap();
            let rules = listing["nftables"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(|object| object.get("rule"));
            Vec::from_iter(rules.map(|rule| format!("{family} {} {}", rule["chain"], rule["expr"])))
        });
    let mut seen = BTreeSet::new();
    for rule in ours.chain(host.iptables_rules()) {
        assert!(seen.insert(rule.clone()), "made twice: {rule}");
    }
}
