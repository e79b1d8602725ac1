//! Every way in which a working attachment can lose something that its traffic needs.

use serde_json::Value;

use crate::{Attachment, HOST_V4, Host, Network, SERVED_PORT, Workload};

const BRIDGE: &str = "breakable";
const HOST_PORT: u16 = 8080;

/// One piece of damage to the workload of [`Breakage::subject`].
#[derive(Clone, Debug)]
pub struct Breakage {
    /// The command that does it, which also serves as its name.
    pub script: String,
    /// What a report of it must mention.
    pub mention: String,
    in_container: bool,
}

impl Breakage {
    /// A dual-stack attachment with something of every kind to lose.
    pub fn subject() -> Attachment {
        let network = Network::bridged(BRIDGE, &["10.1.0.0/24", "fd00:1::/64"])
            .set("bridge", "hairpinMode", true)
            .set("bridge", "mtu", 1400)
            .with_checkpoint();
        Attachment::new(&network, "web")
            .port(HOST_PORT, SERVED_PORT)
            .port_on(HOST_V4, HOST_PORT + 1, SERVED_PORT)
    }

    /// Each applies to the workload as it is now, or as a repair leaves it.
    pub fn all(host: &Host, workload: &Workload) -> Vec<Self> {
        [Self::of_links(workload), Self::of_rules(host)].concat()
    }

    /// Links, addresses, routes, sysctls and leases.
    pub fn of_links(workload: &Workload) -> Vec<Self> {
        let result = workload.result();
        let (v4, v6, veth) = (result.ipv4(), result.ipv6(), result.host_veth());
        let sysctl = |name: &str| format!("echo 0 > /proc/sys/net/{name}");
        vec![
            inside(format!("ip address delete {v4}/24 dev eth0"), v4),
            inside(format!("ip address delete {v6}/64 dev eth0"), v6),
            inside("ip -4 route delete default", "route"),
            inside("ip -6 route delete default", "route"),
            inside("ip -4 route replace default via 10.1.0.99", "route"),
            inside("ip link set eth0 down", "eth0"),
            inside("ip link set eth0 address 02:00:00:00:00:99", result.mac()),
            inside("ip link delete eth0", "eth0"),
            inside("ip link set lo down", "lo"),
            on_host(format!("ip link set {veth} down"), veth),
            on_host(format!("ip link set {veth} mtu 1300"), "mtu"),
            on_host(format!("ip link set {veth} nomaster"), veth),
            on_host(format!("bridge link set dev {veth} hairpin off"), "hairpin"),
            on_host(format!("ip link set {BRIDGE} down"), BRIDGE),
            on_host(format!("ip link delete {BRIDGE}"), BRIDGE),
            on_host(
                format!("ip address delete 10.1.0.1/24 dev {BRIDGE}"),
                "10.1.0.1",
            ),
            on_host(
                format!("ip address delete fd00:1::1/64 dev {BRIDGE}"),
                "fd00:1::1",
            ),
            on_host(sysctl("ipv4/ip_forward"), "forward"),
            on_host(sysctl("ipv6/conf/all/forwarding"), "forward"),
            on_host(
                sysctl(&format!("ipv4/conf/{BRIDGE}/route_localnet")),
                "route_localnet",
            ),
            on_host(format!("rm /var/lib/cni/networks/{BRIDGE}/{v4}"), v4),
            on_host(format!("rm /var/lib/cni/networks/{BRIDGE}/{v6}"), v6),
        ]
    }

    /// Each of our nftables tables, chains and sets, and each iptables rule that acts on
    /// packets. They are read from the host, so that a new kind of rule cannot be left out.
    pub fn of_rules(host: &Host) -> Vec<Self> {
        let tables = host.sh("exec nft list tables");
        let ours = tables.lines().filter(|table| table.ends_with(" holdfast"));
        let mut scripts: Vec<_> = ours
            .flat_map(|table| nftables_scripts(host, table))
            .collect();
        scripts.extend(host.iptables_rules().iter().filter_map(|line| {
            let (program, rest) = line.split_once(' ')?;
            let (table, rule) = rest.split_once(" -A ")?;
            let is_inert = rule.starts_with("HOLDFAST-OWNERS ");
            (!is_inert).then(|| format!("{program} -t {table} -D {rule}"))
        }));
        scripts
            .into_iter()
            .map(|script| on_host(script, ""))
            .collect()
    }

    /// Whether it is a change that belongs to the container, which no healing undoes.
    pub fn is_the_containers(&self) -> bool {
        self.in_container && self.script != "ip link delete eth0"
    }

    #[track_caller]
    pub fn apply(&self, host: &Host, workload: &Workload) {
        if self.in_container {
            workload.container.sh(&self.script);
        } else {
            host.sh(&self.script);
        }
    }
}

fn on_host(script: impl Into<String>, mention: impl ToString) -> Breakage {
    Breakage {
        script: script.into(),
        mention: mention.to_string(),
        in_container: false,
    }
}

fn inside(script: impl Into<String>, mention: impl ToString) -> Breakage {
    Breakage {
        in_container: true,
        ..on_host(script, mention)
    }
}

fn nftables_scripts(host: &Host, table: &str) -> Vec<String> {
    let listing = host.sh(&format!("exec nft --json list {table}"));
    let listing: Value = serde_json::from_str(&listing).expect("JSON from nft");
    let flush = |object: &Value| {
        let (kind, body) = object.as_object()?.iter().next()?;
        let (kind, name) = match kind.as_str() {
            // No rule looks at this one: it only says whose the other elements are.
            "set" if body["name"] == "owners" => return None,
            "rule" => ("chain", &body["chain"]),
            "set" | "map" if body.get("elem").is_some() => (kind.as_str(), &body["name"]),
            _ => return None,
        };
        let (family, name) = (body["family"].as_str()?, name.as_str()?);
        Some(format!("nft flush {kind} {family} holdfast {name}"))
    };
    let objects = listing["nftables"].as_array().into_iter().flatten();
    let mut scripts: Vec<_> = objects.filter_map(flush).collect();
    scripts.dedup();
    scripts.push(format!("nft delete {table}"));
    scripts
}
