//! What containers hold on a host, read with the system's own tools.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{Host, STATE_DIR};

/// Everything on a host that belongs to some container, each list sorted. Bridges and
/// shared chains belong to none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Leftovers {
    pub links: Vec<String>,
    pub leases: Vec<PathBuf>,
    /// Our set and map elements, and the rules of the reference's nftables back end.
    pub nftables: Vec<String>,
    pub iptables: Vec<String>,
    pub journals: Vec<PathBuf>,
    /// The settings that `tuning` has replaced.
    pub backups: Vec<PathBuf>,
}

impl Leftovers {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Host {
    pub fn leftovers(&self) -> Leftovers {
        let mut leftovers = Leftovers {
            links: self.container_links(),
            leases: self.leases(),
            nftables: self.container_nftables(),
            iptables: self.iptables_rules(),
            journals: self.journals(),
            backups: self.files("/run/cni/tuning"),
        };
        leftovers.iptables.retain(|rule| is_a_containers(rule));
        leftovers.links.sort();
        leftovers.nftables.sort();
        leftovers.iptables.sort();
        leftovers
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        let leftovers = self.leftovers();
        assert!(leftovers.is_empty(), "left behind: {leftovers:#?}");
    }

    /// The lease files under `/var/lib/cni` and `/run/cni`.
    pub fn leases(&self) -> Vec<PathBuf> {
        let mut files = [self.files("/run/cni"), self.files("/var/lib/cni")].concat();
        files.retain(|file| {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            name.parse::<IpAddr>().is_ok()
        });
        files
    }

    /// The journal's files, one for each attachment and one for each DHCP lease.
    pub fn journals(&self) -> Vec<PathBuf> {
        let moved = self
            .env()
            .remove(Path::new("HOLDFAST_STATE_DIR").as_os_str());
        let state = PathBuf::from(moved.unwrap_or(STATE_DIR.into()));
        ["attachments", "dhcp/attachments"]
            .map(|dir| self.files(state.join(dir)))
            .concat()
    }

    fn container_links(&self) -> Vec<String> {
        let links = self.ip("link show");
        let name_if_a_containers = |link: &Value| {
            let name = link["ifname"].as_str()?;
            let is_a_containers = match link["linkinfo"]["info_kind"].as_str()? {
                // A VLAN's gateway is a veth too, but has both ends on the host.
                "veth" => name != "eth0" && !(name.contains('.') || is_peer_of_gateway(link)),
                "ifb" => name.starts_with("bwp"),
                _ => false,
            };
            is_a_containers.then(|| name.to_owned())
        };
        links.iter().filter_map(name_if_a_containers).collect()
    }

    fn container_nftables(&self) -> Vec<String> {
        let mut found = Vec::new();
        for (family, name) in self.nftables_tables() {
            let table = format!("table {family} {name}");
            if table.ends_with(" holdfast") {
                found.extend(elements(
                    &self.run_tool(&format!("nft --json list {table}")),
                ));
            } else if table.contains(" cni_") || table == "table bridge nat" {
                let listing = self.run_tool(&format!("nft list {table}"));
                let rules = listing.lines().map(str::trim);
                let owned = rules.filter(|r| r.contains(" comment ") && !r.starts_with("comment"));
                found.extend(owned.map(|rule| format!("{table}: {rule}")));
            }
        }
        found
    }
}

fn is_peer_of_gateway(veth: &Value) -> bool {
    veth["link"].as_str().is_some_and(|peer| peer.contains('.'))
}

fn elements(listing: &str) -> Vec<String> {
    let listing: Value = serde_json::from_str(listing).expect("JSON from nft");
    let objects = listing["nftables"].as_array().into_iter().flatten();
    let sets = objects.filter_map(|object| object.get("set").or(object.get("map")));
    sets.flat_map(|set| {
        let [family, name] = ["family", "name"].map(|key| set[key].as_str().unwrap_or_default());
        let elements = set["elem"].as_array().into_iter().flatten();
        elements.map(move |element| format!("{family} {name}: {element}"))
    })
    .collect()
}

fn is_a_containers(rule: &str) -> bool {
    let names_own_chain = rule.split([' ', ':']).any(|word| {
        let hash = word.strip_prefix("CNI-").and_then(|w| w.rsplit('-').next());
        hash.is_some_and(|hash| hash.len() > 20 && hash.chars().all(|c| c.is_ascii_hexdigit()))
    });
    let starts = [
        "-A HOLDFAST-OWNERS ",
        "-A CNI-FORWARD -s ",
        "-A CNI-FORWARD -d ",
    ];
    names_own_chain || starts.iter().any(|start| rule.contains(start))
}
