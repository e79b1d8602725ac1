//! All that plugins have given a container, read with the system's own tools.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{Host, Node};

/// A line for each fact. A new link may have the same ones, so none has a link's index or a counter.
pub type Outfit = BTreeSet<String>;

const SYSCTLS: [&str; 2] = ["core/somaxconn", "ipv4/conf/eth0/arp_ignore"];

impl Host {
    /// The container's `eth0`, its routing, and the queues on the host that its packets pass.
    #[track_caller]
    pub fn outfit_of(&self, container: &Node) -> Outfit {
        let link = container.link("eth0").expect("an eth0");
        let mut facts = Outfit::new();
        for pointer in [
            "/address",
            "/mtu",
            "/flags",
            "/master",
            "/linkinfo/info_kind",
        ] {
            facts.insert(format!(
                "{pointer} {}",
                link.pointer(pointer).unwrap_or(&Value::Null)
            ));
        }
        facts.insert(format!("addresses {:?}", container.addresses("eth0")));
        facts.extend(SYSCTLS.map(|name| format!("{name} {}", container.sysctl(name))));
        for family in ["-4", "-6"] {
            for route in container.ip(&format!("{family} route show table all")) {
                // The kernel's own come when they will.
                let is_local = route["table"] == "local"
                    || route["type"] == "local"
                    || route["type"] == "multicast";
                if !is_local && route["dst"] != "fe80::/64" {
                    let keys = ["dst", "gateway", "dev", "table", "prefsrc", "metric"];
                    facts.insert(format!("route {}", picked(&route, &keys)));
                }
            }
            for rule in container.ip(&format!("{family} rule show")) {
                facts.insert(format!("rule {}", picked(&rule, &["src", "table"])));
            }
        }
        if link["linkinfo"]["info_kind"] == "veth" {
            let links = self.ip("link show type veth");
            let is_peer = |one: &&Value| one["ifindex"] == link["link_index"];
            let host_end = links.iter().find(is_peer).expect("an end on the host");
            facts.extend(self.queues_from(&host_end["ifname"]));
        }
        facts
    }

    #[track_caller]
    pub fn assert_outfit(&self, container: &Node, expected: &Outfit) {
        let actual = self.outfit_of(container);
        let (lost, gained) = (expected - &actual, &actual - expected);
        assert!(actual == *expected, "lost {lost:#?}, gained {gained:#?}");
    }

    /// A link's token bucket, and that of each link to which it is redirected.
    fn queues_from(&self, link: &Value) -> Vec<String> {
        let tc = |arguments: String| -> Vec<Value> {
            serde_json::from_str(&self.sh(&format!("exec tc -json {arguments}"))).unwrap()
        };
        let queues = tc(format!("qdisc show dev {link}"));
        let buckets = queues.iter().filter(|queue| queue["kind"] == "tbf");
        let mut facts = Vec::from_iter(buckets.map(|queue| format!("tbf {}", queue["options"])));
        if queues.iter().any(|queue| queue["kind"] == "ingress") {
            for filter in tc(format!("filter show dev {link} parent ffff:")) {
                let target = &filter["options"]["actions"][0]["to_dev"];
                if target == "*" {
                    facts.push("redirect to nowhere".to_owned());
                } else if !target.is_null() {
                    let behind = self.queues_from(target).join(", ");
                    facts.push(format!("redirect to {target}: {behind}"));
                }
            }
        }
        facts
    }
}

fn picked(object: &Value, keys: &[&str]) -> String {
    let known = keys
        .iter()
        .filter_map(|key| Some(format!("{key} {}", object.get(key)?)));
    Vec::from_iter(known).join(" ")
}
