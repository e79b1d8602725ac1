//! Two hosts side by side: their results, links, addresses, routes, sysctls and reachability.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::{fmt, thread};

use holdfast_integration::*;
use serde_json::Value;

use super::{Running, reference};

/// Facts by name, such as `host link net mtu`.
type Facts = BTreeMap<String, String>;

/// What `ip -details link` says that a configuration decides. The rest is chance and counters.
const LINK_FACTS: [&str; 23] = [
    "/flags",
    "/ifalias",
    "/mtu",
    "/operstate",
    "/master",
    "/promiscuity",
    "/group",
    "/inet6_addr_gen_mode",
    "/linkinfo/info_kind",
    "/linkinfo/info_data/mode",
    "/linkinfo/info_data/id",
    "/linkinfo/info_data/table",
    "/linkinfo/info_data/type",
    "/linkinfo/info_data/multi_queue",
    "/linkinfo/info_data/persist",
    "/linkinfo/info_data/user",
    "/linkinfo/info_data/group",
    "/linkinfo/info_data/vlan_filtering",
    "/linkinfo/info_data/stp_state",
    "/linkinfo/info_slave_data/state",
    "/linkinfo/info_slave_data/hairpin",
    "/linkinfo/info_slave_data/isolated",
    "/linkinfo/info_slave_data/learning",
];

/// How the MACs that tests ask for begin. Any other is random.
const CHOSEN_MAC_PREFIX: &str = "02:00:00:00:";

/// A host with two containers. The first may publish port 80 as 8080.
pub struct Scene {
    pub host: Host,
    pub containers: [Running; 2],
}

pub struct Difference {
    pub fact: String,
    pub left: Option<String>,
    pub right: Option<String>,
}

impl fmt::Debug for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [left, right] = [&self.left, &self.right].map(|v| v.as_deref().unwrap_or("absent"));
        write!(f, "{}: {left} | {right}", self.fact)
    }
}

impl Scene {
    pub fn differences(&self, other: &Self) -> Vec<Difference> {
        let (mut left, mut right) = (self.facts(), other.facts());
        let (our_probes, their_probes) = (self.probes(), other.probes());
        thread::scope(|scope| {
            let pairs = our_probes.iter().zip(&their_probes);
            let asking = pairs.map(|(a, b)| (a, b, scope.spawn(move || answers(a, b))));
            for (a, b, asking) in asking.collect::<Vec<_>>() {
                let [ours, theirs] = asking.join().unwrap();
                left.insert(a.name(), format!("{ours:?}"));
                right.insert(b.name(), format!("{theirs:?}"));
            }
        });
        let names: BTreeSet<_> = left.keys().chain(right.keys()).collect();
        let differing = names.into_iter().filter(|n| left.get(*n) != right.get(*n));
        let describe = |name: &String| Difference {
            fact: name.clone(),
            left: left.get(name).cloned(),
            right: right.get(name).cloned(),
        };
        differing.map(describe).collect()
    }

    fn facts(&self) -> Facts {
        let mut facts = Facts::new();
        for node in self.nodes() {
            reference::settle(node);
            links(node, &mut facts);
            routes(node, &mut facts);
            sysctls(node, &mut facts);
        }
        for running in &self.containers {
            let name = format!("{} result", running.name());
            flatten(name, &self.result_of(running), &mut facts);
        }
        for running in &self.containers {
            // Its MAC and addresses are compared above, and a link's queues only here.
            let outfit = self.host.outfit_of(running).into_iter();
            let rest = outfit.filter(|fact| !fact.starts_with(['/', 'a']));
            facts.extend(rest.map(|fact| (format!("{} {fact}", running.name()), String::new())));
        }
        for lease in self.host.leases() {
            facts.insert(lease.display().to_string(), self.host.read(&lease));
        }
        let veths = self.veth_names();
        let rename = |text: String| {
            let names = veths.iter();
            names.fold(text, |text, (from, to)| text.replace(from, to))
        };
        let facts = facts.into_iter();
        facts.map(|(k, v)| (rename(k), rename(v))).collect()
    }

    fn nodes(&self) -> [&Node; 3] {
        let [first, second] = &self.containers;
        [&self.host, first, second]
    }

    /// A result, in which each MAC that is the link's own says so instead.
    fn result_of(&self, running: &Running) -> Value {
        let mut result = running.attachment.added().0.clone();
        let interfaces = result.get_mut("interfaces").and_then(Value::as_array_mut);
        for interface in interfaces.into_iter().flatten() {
            let is_inside = interface.get("sandbox").is_some();
            let node: &Node = if is_inside { running } else { &self.host };
            if node.link(&text(&interface["name"])).unwrap()["address"] == interface["mac"] {
                interface["mac"] = "the link's".into();
            }
        }
        result
    }

    /// The name of each container's veth, with a name for it that holds on any host.
    fn veth_names(&self) -> Vec<(String, String)> {
        let mut veths = self.host.ip("link show type veth");
        veths.retain(|veth| veth["ifname"] != "eth0");
        let names = self.containers.iter().filter_map(|running| {
            let peer = running.link("eth0").unwrap()["link_index"].take();
            let veth = veths.iter().find(|veth| veth["ifindex"] == peer)?;
            Some((text(&veth["ifname"]), format!("veth-of-{}", running.name())))
        });
        names.collect()
    }

    fn probes(&self) -> Vec<Probe<'_>> {
        let outside = self.host.outside();
        outside.serve(80);
        let addresses = self.containers.iter().flat_map(|c| c.addresses("eth0"));
        let addresses: Vec<IpAddr> = addresses.collect();
        let direct = addresses.iter().chain(&[OUTSIDE_V4, OUTSIDE_V6]);
        let published = [HOST_V4, HOST_V6, LOCALHOST].map(|address| (address, 8080));
        let targets = direct.map(|address| (*address, 80)).chain(published);
        let mut probes = Vec::new();
        for to in targets.map(SocketAddr::from) {
            for from in self.nodes().into_iter().chain([outside]) {
                probes.extend(Protocol::BOTH.map(|protocol| Probe { from, to, protocol }));
            }
        }
        probes
    }
}

struct Probe<'a> {
    from: &'a Node,
    to: SocketAddr,
    protocol: Protocol,
}

impl Probe<'_> {
    fn name(&self) -> String {
        format!(
            "{} asks {} by {:?}",
            self.from.name(),
            self.to,
            self.protocol
        )
    }
}

/// Silence on one side only may be a busy machine, so that side is given longer.
fn answers(a: &Probe, b: &Probe) -> [Option<Answer>; 2] {
    let briefly = |probe: &Probe| probe.from.ask_briefly(probe.protocol, probe.to).ok();
    let patiently = |probe: &Probe| probe.from.ask(probe.protocol, probe.to).ok();
    match (briefly(a), briefly(b)) {
        (None, Some(answer)) => [patiently(a), Some(answer)],
        (Some(answer), None) => [Some(answer), patiently(b)],
        both => both.into(),
    }
}

fn links(node: &Node, facts: &mut Facts) {
    for link in node.ip("address show") {
        let name = format!("{} link {}", node.name(), text(&link["ifname"]));
        for pointer in LINK_FACTS {
            if let Some(value) = link.pointer(pointer) {
                facts.insert(format!("{name} {pointer}"), text(value));
            }
        }
        if text(&link["address"]).starts_with(CHOSEN_MAC_PREFIX) {
            facts.insert(format!("{name} MAC"), text(&link["address"]));
        }
        for address in link["addr_info"].as_array().unwrap() {
            let local = match address["scope"].as_str() {
                Some("link") => "link-local".to_owned(),
                _ => text(&address["local"]),
            };
            let details = ["prefixlen", "broadcast", "scope"].map(|key| text(&address[key]));
            facts.insert(format!("{name} address {local}"), details.join(" "));
        }
    }
}

fn routes(node: &Node, facts: &mut Facts) {
    let listing = node.sh("exec ip -oneline -details route show table all");
    // A VRF has its local routes in its own table, and a link-local address is chance.
    let is_local = |line: &str| line.contains("table local") || line.starts_with("local fe80::");
    for route in listing.lines().filter(|line| !is_local(line)) {
        // A copy in another table is no longer the kernel's to manage, whatever it is marked as.
        let route = match route.contains("table main") {
            true => route.to_owned(),
            false => route.replace("proto kernel", "proto boot"),
        };
        facts.insert(format!("{} route {route}", node.name()), String::new());
    }
}

fn sysctls(node: &Node, facts: &mut Facts) {
    let files = ["ipv4", "ipv6"].map(|family| node.files(format!("/proc/sys/net/{family}/conf")));
    node.enter(|| {
        for file in files.concat() {
            // `stable_secret` cannot be read until it is set.
            if let Ok(value) = std::fs::read_to_string(&file) {
                let name = format!("{} sysctl {}", node.name(), file.display());
                facts.insert(name, value.trim().to_owned());
            }
        }
    });
}

fn flatten(name: String, value: &Value, facts: &mut Facts) {
    match value {
        Value::Object(members) if !members.is_empty() => {
            for (key, member) in members {
                flatten(format!("{name}.{key}"), member, facts);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                flatten(format!("{name}[{index}]"), item, facts);
            }
        }
        _ => drop(facts.insert(name, text(value))),
    }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}
