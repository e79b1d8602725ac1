//! A scenario's host, running with one set of plugins.

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeFrom;
use std::time::Duration;

use holdfast_integration::{Answer, Attachment, CniError, Container, Host, Missing, Node, Plugins};

use crate::addresses::{Bystander, Family, HOST_PORTS, INTERNET, SERVED_PORT, Subnet, UPLINK};
use crate::client::{self, Exchange};
use crate::networks::Workload;
use crate::owners::Habit;
use crate::parts::Part;
use crate::probes::Probe;
use crate::rules;
use crate::scenario::{Reload, Scenario, Step};

pub struct Testbed<'a> {
    scenario: &'a Scenario,
    /// The bystanders and the containers, by name.
    nodes: BTreeMap<String, Container>,
    attachments: BTreeMap<String, Attachment>,
    /// None is used twice, so that no probe follows the tracked flow of an earlier one.
    source_ports: RangeFrom<u16>,
    host: Host,
}

pub fn has_br_netfilter() -> Result<(), Missing> {
    let found = fs::metadata("/proc/sys/net/bridge").map(drop);
    found.map_err(|error| Missing::new("the module br_netfilter", error))
}

impl<'a> Testbed<'a> {
    pub fn start(scenario: &'a Scenario, plugins: Plugins) -> Self {
        let mut options = Host::options()
            .debian(scenario.debian)
            .flavour(scenario.flavour)
            .plugins(plugins);
        if scenario.nftables_backend {
            options = options.env("HOLDFAST_BACKEND", "nftables");
        }
        let mut testbed = Self {
            scenario,
            nodes: BTreeMap::new(),
            attachments: BTreeMap::new(),
            source_ports: 10_000..,
            host: options.start().expect("a host"),
        };
        testbed.set_sysctls();
        testbed.set_up_uplink();
        for bystander in scenario.bystanders() {
            testbed.connect(bystander);
        }
        testbed.load_routing();
        testbed.load_iptables();
        testbed.load_nftables();
        testbed.host.serve(SERVED_PORT);
        testbed.host.serve(HOST_PORTS[0]);
        testbed
    }

    pub fn take(&mut self, step: &Step) -> Result<(), CniError> {
        match step {
            Step::Add(workload) => self.add(workload, workload.attachment())?,
            Step::Del(workload) => self.del(workload)?,
            Step::Reload(reload) => self.reload(*reload),
            Step::Nat(rule) => {
                for &family in self.scenario.families() {
                    let restore = format!("{}-restore --noflush", family.iptables());
                    feed(&self.host, &restore, &rules::late(*rule, family));
                }
            }
        }
        Ok(())
    }

    pub fn ask(&mut self, probes: &[Probe], patience: Duration) -> Vec<Option<Answer>> {
        let mut exchanges = Vec::new();
        for batch in probes.chunk_by(|a, b| a.from == b.from) {
            let node: &Node = match batch[0].from.as_str() {
                "host" => &self.host,
                "outside" => self.host.outside(),
                name => &self.nodes[name],
            };
            let numbered = batch.iter().zip(&mut self.source_ports);
            let started = numbered.map(|(probe, port)| Exchange::start(probe, port));
            node.enter(|| exchanges.extend(started));
        }
        client::finish(exchanges, patience)
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    fn set_sysctls(&self) {
        let (host, scenario) = (&self.host, self.scenario);
        let switch = |is_on| if is_on { "1" } else { "0" };
        skip_duplicate_address_detection(host);
        for &family in scenario.families() {
            let name = format!("bridge/bridge-nf-call-{}", family.iptables());
            host.set_sysctl(&name, switch(scenario.has(Part::BrNetfilter)));
            // With no bystander to route for, forwarding is the plugins' to turn on.
            let name = family.either("ipv4/ip_forward", "ipv6/conf/all/forwarding");
            host.set_sysctl(name, switch(!scenario.bystanders().is_empty()));
        }
        let is_strict = scenario.has(Part::StrictRpFilter);
        host.set_sysctl("ipv4/conf/all/rp_filter", switch(is_strict));
    }

    fn set_up_uplink(&self) {
        let outside = self.host.outside();
        let internet = self.addresses(INTERNET, 2, "lo");
        ip(outside, &internet);
        serve_behind(outside, UPLINK);
        if self.scenario.has(Part::Snat) {
            let second = self.addresses(UPLINK, rules::SNAT_ADDRESS, "eth0");
            ip(&self.host, &second);
        }
    }

    fn connect(&mut self, bystander: Bystander) {
        let Bystander { name, link, subnet } = bystander;
        let node = self.host.container(name);
        skip_duplicate_address_detection(&node);
        // The kernel may put off a carrier change by a second when both ends have one index.
        let veth = format!("type veth peer name eth0 index 99 netns {name}");
        let links = match link {
            "docker0" => {
                format!("link add {link} up type bridge\nlink add up master {link} {veth}")
            }
            _ => format!("link add {link} up {veth}"),
        };
        let addresses = self.addresses(subnet, 1, link);
        ip(&self.host, &format!("{links}\n{addresses}"));

        let mut commands = "link set lo up\nlink set eth0 up\n".to_owned();
        commands += &self.addresses(subnet, 2, "eth0");
        if name == Bystander::PEER.name {
            commands += &self.addresses(INTERNET, 2, "lo");
        }
        for &family in self.scenario.families() {
            commands += &format!("route add default via {}\n", subnet.host(family));
        }
        ip(&node, &commands);
        serve_behind(&node, subnet);
        self.nodes.insert(name.to_owned(), node);
    }

    /// The `ip` commands that give a link this address of the subnet, in each family.
    fn addresses(&self, subnet: Subnet, number: u8, link: &str) -> String {
        let command = |&family| {
            let address = subnet.address(family, number);
            let length = subnet.prefix(family).prefix();
            let flags = family.either("", "nodad");
            format!("address add {address}/{length} dev {link} {flags}\n")
        };
        self.scenario.families().iter().map(command).collect()
    }

    fn load_routing(&self) {
        for &family in self.scenario.families() {
            let parts = self.scenario.parts.iter();
            for commands in parts.filter_map(|part| part.routing(family, &self.scenario.networks)) {
                let option = family.either("-4", "-6");
                feed(&self.host, &format!("ip {option} -batch -"), &commands);
            }
        }
    }

    fn load_iptables(&self) {
        for &family in self.scenario.families() {
            self.restore(family, &rules::iptables(self.scenario, family));
        }
    }

    fn restore(&self, family: Family, rules: &str) {
        feed(&self.host, &format!("{}-restore", family.iptables()), rules);
    }

    fn load_nftables(&self) {
        if let Some(rules) = rules::nftables(self.scenario) {
            feed(&self.host, "nft -f -", &rules);
        }
    }

    fn add(&mut self, workload: &Workload, mut attachment: Attachment) -> Result<(), CniError> {
        let container = self.host.container(&workload.name);
        skip_duplicate_address_detection(&container);
        if workload.network.is_nomads() {
            self.host.add_nomad_admin_rule();
        }
        let result = self.host.add(&mut attachment)?;
        assert_eq!(result.addresses(), workload.addresses());
        serve_behind(&container, workload.network.subnet);
        self.nodes.insert(workload.name.clone(), container);
        self.attachments.insert(workload.name.clone(), attachment);
        Ok(())
    }

    pub fn add_with(&mut self, workload: &Workload, habit: Habit) -> Result<(), CniError> {
        let (name, mut attachment) = (&workload.name, workload.attachment());
        if habit == Habit::Meshed {
            self.host.install_mesh_plugin();
            attachment.network = attachment.network.in_mesh();
            attachment = attachment.with_sidecar();
        }
        self.add(workload, attachment)?;
        let (container, attachment) = (&self.nodes[name], &self.attachments[name]);
        self.host.cache(attachment);
        match habit {
            Habit::Meshed => {}
            Habit::Vpn => {
                drop(container.sh("ip -4 route flush default; ip -6 route flush default"))
            }
            Habit::TurnsIpv6Off => container.set_sysctl("ipv6/conf/eth0/disable_ipv6", "1"),
            Habit::HandsItsLinkToAGuest => {
                let guest = self.host.container(&format!("{name}-guest"));
                container.hand_link_to(&guest, attachment.added());
                serve_behind(&guest, workload.network.subnet);
                // The container's namespace stays mounted.
                self.nodes.insert(name.clone(), guest);
            }
        }
        Ok(())
    }

    /// Deletes a container's link, or its whole namespace, in whose place comes an empty one.
    pub fn take_interface(&mut self, workload: &Workload, with_namespace: bool) {
        let mut container = self.nodes.remove(&workload.name).unwrap();
        if with_namespace {
            container = container.replace();
            skip_duplicate_address_detection(&container);
            container.serve(SERVED_PORT);
        } else {
            container.sh("exec ip link delete eth0");
        }
        self.nodes.insert(workload.name.clone(), container);
    }

    /// That route goes with the link.
    pub fn route_localhost(&self, workload: &Workload) {
        route_localhost(&self.nodes[&workload.name], workload.network.subnet);
    }

    pub fn attachments(&self) -> impl Iterator<Item = &Attachment> {
        self.attachments.values()
    }

    fn del(&mut self, workload: &Workload) -> Result<(), CniError> {
        let outcome = self.host.del(&self.attachments[&workload.name]);
        let container = self.nodes.remove(&workload.name).unwrap();
        container.destroy_without_waiting();
        outcome
    }

    fn reload(&self, reload: Reload) {
        match reload {
            Reload::Everything => {
                self.host.flush_firewall();
                self.load_iptables();
                self.load_nftables();
            }
            Reload::Iptables => {
                // Only the tables that a file names are replaced.
                for &family in self.scenario.families() {
                    self.restore(family, "*filter\nCOMMIT\n*nat\nCOMMIT\n");
                }
                self.load_iptables();
            }
            Reload::Nftables => {
                self.host.sh("exec nft flush ruleset");
                self.load_nftables();
            }
            Reload::Saved => self.save_and_restore(),
        }
    }

    /// `nft` cannot load what it lists of iptables-nft's tables, so each tool saves its own.
    fn save_and_restore(&self) {
        self.host.sh("iptables-save > /run/saved.v4
             ip6tables-save > /run/saved.v6
             nft list tables | grep -Ev '^table ip6? (raw|mangle|nat|filter)$' |
                 while read -r table; do nft list $table; done > /run/saved.nft");
        self.host.flush_firewall();
        self.host.sh("iptables-restore /run/saved.v4
             ip6tables-restore /run/saved.v6
             nft -f /run/saved.nft");
    }
}

/// The reference leaves new IPv6 addresses unusable for a second or two otherwise.
fn skip_duplicate_address_detection(node: &Node) {
    node.set_sysctl("ipv6/conf/default/accept_dad", "0");
}

fn serve_behind(node: &Node, subnet: Subnet) {
    route_localhost(node, subnet);
    node.serve(SERVED_PORT);
}

/// Sends what is for 127.0.0.1 to the host, so that probes show who can reach the host's own loopback.
fn route_localhost(node: &Node, subnet: Subnet) {
    let host = subnet.host(Family::V4);
    node.set_sysctl("ipv4/conf/all/route_localnet", "1");
    ip(
        node,
        &format!("route replace 127.0.0.1 via {host} table local"),
    );
}

fn ip(node: &Node, commands: &str) {
    feed(node, "ip -batch -", commands);
}

fn feed(node: &Node, command: &str, input: &str) {
    if !input.is_empty() {
        node.sh(&format!("exec {command} <<'END'\n{input}\nEND"));
    }
}
