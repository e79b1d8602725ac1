use std::collections::HashSet;
use std::env;
use std::net::{IpAddr, Ipv4Addr};
use std::process::Command;

use cni::AttachmentId;
use holdfast_netfilter::*;
use ipnetwork::IpNetwork;
use kernel::Family;

/// Runs the calling test again in namespaces of its own, and there calls `test`.
pub fn isolated(test: impl FnOnce(&Netfilter)) {
    const INSIDE: &str = "HOLDFAST_TEST_IS_ISOLATED";
    if env::var_os(INSIDE).is_some() {
        return test(&Netfilter::open("/run/index".into()).unwrap());
    }
    let thread = std::thread::current();
    let output = Command::new("unshare")
        .args(["--map-root-user", "--net", "--mount", "sh", "-c"])
        .args(["mount -t tmpfs run /run && exec \"$@\"", "sh"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread.name().unwrap(), "--nocapture"])
        .env(INSIDE, "1")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(printed.contains("ok. 1 passed"), "{printed}");
}

/// Only iptables-legacy needs programs, and is left out where they are not on `PATH`.
pub fn backends() -> Vec<Backend> {
    let mut backends = vec![Backend::Nftables, Backend::Iptables(Flavour::Nft)];
    if Netfilter::can_write(Flavour::Legacy, Family::V4).is_ok() {
        backends.push(Backend::Iptables(Flavour::Legacy));
    }
    backends
}

pub fn change(netfilter: &Netfilter, draw_up: impl FnOnce(&mut Plan)) {
    let mut plan = netfilter.plan();
    draw_up(&mut plan);
    plan.apply().unwrap();
}

pub fn wildcard(port: u16) -> HostPort {
    HostPort {
        protocol: Protocol::Tcp,
        port,
        address: Ipv4Addr::UNSPECIFIED.into(),
    }
}

pub struct Attachment {
    pub id: AttachmentId,
    pub owner: Owner,
    pub mappings: PortMappings,
}

impl Attachment {
    /// `name` is `network/container/interface`, and `number` gives the address.
    pub fn new(name: &str, number: u16, backend: Backend, ports: &[HostPort]) -> Self {
        let (network, rest) = name.split_once('/').unwrap();
        let (container, interface) = rest.split_once('/').unwrap();
        let id = AttachmentId::new(network, container, interface).unwrap();
        let [high, low] = number.to_be_bytes();
        let address = IpAddr::from([10, 1, high, low]);
        let mapping = |port: &HostPort| Mapping {
            protocol: port.protocol,
            host_ip: (!port.is_wildcard()).then_some(port.address),
            host_port: port.port,
            container_port: 80,
        };
        let owner = Owner {
            key: id.key(),
            id: Some(id.clone()),
            origin: "first".into(),
            addresses: vec![address],
        };
        let mappings = PortMappings {
            backend,
            targets: vec![IpNetwork::new(address, 16).unwrap()],
            mappings: ports.iter().map(mapping).collect(),
            snat: Snat::Hairpin,
            mark: MasqueradeMark::Bit(13),
            conditions_v4: Vec::new(),
            conditions_v6: Vec::new(),
        };
        Self {
            id,
            owner,
            mappings,
        }
    }

    pub fn ports(&self) -> HashSet<HostPort> {
        self.mappings.routes().map(|(port, _)| port).collect()
    }

    /// Plans for it to have its ports but the `lost`, and no others.
    pub fn want(&self, plan: &mut Plan, lost: &[HostPort]) {
        let rules = Ruleset::ports(
            &self.id,
            std::slice::from_ref(&self.mappings),
            &lost.iter().copied().collect(),
        );
        plan.want(&self.owner, &rules, false).unwrap();
        plan.release(&self.owner, Purpose::Ports, None, Some(&rules))
            .unwrap();
    }

    pub fn release(&self, plan: &mut Plan) {
        plan.release(&self.owner, Purpose::Ports, None, None)
            .unwrap();
    }

    pub fn conflicts(&self, plan: &mut Plan) -> Vec<PortConflict> {
        plan.port_conflicts(&self.owner, &self.ports(), false)
            .unwrap()
    }

    /// Its ports but the `lost` lead to it, and to nobody else.
    #[track_caller]
    pub fn assert_holds(&self, netfilter: &Netfilter, lost: &[HostPort], when: &str) {
        let mut plan = netfilter.plan();
        let mut conflicts = self.conflicts(&mut plan);
        conflicts.retain(|conflict| !lost.contains(&conflict.port));
        assert!(conflicts.is_empty(), "{when}: {conflicts:?}");
        self.want(&mut plan, lost);
        assert_eq!(plan.faults, [], "{when}: {}", self.id);
    }
}

/// Removes every owner's rules, and checks that no port is left.
#[track_caller]
pub fn clear(netfilter: &Netfilter) {
    change(netfilter, |plan| {
        let markers = plan.owner_markers().unwrap();
        plan.release_markers(&markers).unwrap();
    });
    let mut plan = netfilter.plan();
    assert_eq!(plan.owner_markers().unwrap(), HashSet::new());
    assert!(plan.reference_ports().unwrap().is_empty());
}
