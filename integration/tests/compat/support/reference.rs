//! The reference plugins, of whichever release is at hand.

use std::net::{IpAddr, SocketAddr};

use holdfast_integration::*;
use serde_json::json;

use super::{Running, SUBNET_V4, SUBNET_V6, Scenario, Settings};

/// The plugins that ours replace.
pub const REPLACED: [&str; 5] = ["bridge", "firewall", "host-local", "loopback", "portmap"];

pub fn host(flavour: Flavour) -> Result<Host, Missing> {
    let options = Host::options().plugins(Plugins::Reference);
    options.flavour(flavour).start()
}

/// Whether a reference host has v1.6 or later. The packaged plugins are older: they lack
/// CNI 1.1.0, the nftables back ends and a few keys.
pub fn is_recent(host: &Host) -> bool {
    let call = host.plain_call("bridge", Verb::Version, &json!({}));
    let versions = &host.run(&call).unwrap()["supportedVersions"];
    versions.as_array().unwrap().contains(&json!("1.1.0"))
}

/// Waits for the duplicate address detection that the reference leaves running.
pub fn settle(node: &Node) {
    wait_until("addresses to be usable", || {
        node.sh("exec ip -6 address show tentative up").is_empty()
    });
}

/// Selects the nftables back ends.
pub fn with_nftables(network: Network) -> Network {
    network
        .with("bridge", json!({"ipMasqBackend": "nftables"}))
        .with("portmap", json!({"backend": "nftables"}))
}

/// Starts a container on a network [with nftables](with_nftables), with its port 80 published.
/// Where the reference is too old for that, the rules of v1.9.1 are written in its place.
pub fn start_on_nftables(host: &Host, network: &Network, id: &str, port: u16) -> Running {
    let attachment = Attachment::new(network, id).port(port, 80);
    if is_recent(host) {
        return host.start(attachment);
    }
    let mut running = host.start_on(&network.clone().set("bridge", "ipMasq", false), id);
    running.attachment.network = attachment.network;
    running.attachment.capabilities = attachment.capabilities;
    for address in running.attachment.added().addresses() {
        let masquerade = masquerade_rules(host, &running.attachment, address);
        host.write(
            "/run/rules",
            masquerade + &hostport_rules(id, port, address),
        );
        host.sh("exec nft -f /run/rules");
    }
    host.set_sysctl("ipv4/conf/net/route_localnet", "1");
    running
}

fn masquerade_rules(host: &Host, attachment: &Attachment, address: IpAddr) -> String {
    let hash = |text: &str| host.sh(&format!("printf %s {text} | sha512sum"))[..16].to_owned();
    let (network, id, ifname) = (
        attachment.network.name(),
        &attachment.id,
        &attachment.ifname,
    );
    let owner = format!("{}-{}", hash(network), hash(&format!("{ifname}:{id}")));
    let mut comment = format!("{owner}, net: {network}, if: {ifname}, id: {id}");
    comment.truncate(128);
    let (ip, subnet) = match address.is_ipv4() {
        true => ("ip", SUBNET_V4),
        false => ("ip6", SUBNET_V6),
    };
    let table = "inet cni_plugins_masquerade";
    format!(
        r#"add table {table}
        add chain {table} masq_checks
        add chain {table} postrouting {{ type nat hook postrouting priority 100; }}
        flush chain {table} postrouting
        add rule {table} postrouting ip daddr 224.0.0.0/4 return
        add rule {table} postrouting ip6 daddr ff00::/8 return
        add rule {table} postrouting goto masq_checks
        add rule {table} masq_checks {ip} saddr {address} {ip} daddr != {subnet} masquerade comment "{comment}"
        "#
    )
}

fn hostport_rules(id: &str, port: u16, address: IpAddr) -> String {
    let ip = if address.is_ipv4() { "ip" } else { "ip6" };
    let table = format!("{ip} cni_hostport");
    let mut rules = format!(
        "add table {table}
        add chain {table} hostports
        add chain {table} hostip_hostports
        add chain {table} hostports_all
        flush chain {table} hostports_all
        add rule {table} hostports_all jump hostip_hostports
        add rule {table} hostports_all jump hostports
        add chain {table} masquerading {{ type nat hook postrouting priority 100; }}\n"
    );
    for hook in ["prerouting", "output"] {
        rules += &format!(
            "add chain {table} {hook} {{ type nat hook {hook} priority -100; }}
            flush chain {table} {hook}
            add rule {table} {hook} fib daddr type local jump hostports_all\n"
        );
    }
    let mut add = |rule: String| rules += &format!("add rule {table} {rule} comment \"{id}\"\n");
    let target = SocketAddr::new(address, 80);
    for protocol in ["tcp", "udp"] {
        add(format!(
            "hostports {protocol} dport {port} dnat to {target}"
        ));
    }
    for source in [address, LOCALHOST] {
        if source.is_ipv4() == address.is_ipv4() {
            add(format!(
                "masquerading {ip} saddr {source} {ip} daddr {address} masquerade"
            ));
        }
    }
    rules
}
