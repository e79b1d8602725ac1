//! The configuration lists under test. To add one, give it an entry in [`all`].

use std::net::IpAddr;
use std::sync::LazyLock;

use holdfast_integration::{Attachment, Host, Network};
use serde_json::{Value, json};

use crate::foreign;

/// How many addresses each network has to give.
pub const ADDRESSES: usize = 3;

#[derive(Clone)]
pub struct List {
    pub network: Network,
    /// Makes an attachment in the manner of the runtime that uses this list.
    pub attach: fn(&Network, &str) -> Attachment,
}

/// Each list needs a name, a bridge and subnets of its own. It must give a default route through
/// the host and have [`ADDRESSES`] addresses, or else a static one for each container.
pub fn all() -> Vec<List> {
    let plain = |network| List {
        network,
        attach: Attachment::new,
    };
    let nomad = Network::nomad().set("bridge", "ipam.ranges", json!([range("172.26.64.", 20)]));
    let dual_stack = [range("10.1.0.", 24), range("fd00:1::", 64)];
    vec![
        List {
            network: nomad,
            attach: Attachment::nomad_on,
        },
        plain(bridged("inside", &dual_stack).inside_checkpoint()),
        plain(
            bridged("before", &[range("10.2.0.", 24)])
                .then(json!({"type": "checkpoint", "plugins": [foreign::entry()]})),
        ),
        plain(
            bridged("mixed", &[range("10.3.0.", 24)])
                .then(foreign::entry())
                .inside_checkpoint(),
        ),
        plain(
            Network::routed("routed", &[range("10.4.0.", 24)])
                .tuned()
                .shaped()
                .routed_by_source(),
        ),
        plain(stacked("macvlan", "10.5.0.").tuned()),
        List {
            network: bridged("fixed", &[]).set("bridge", "ipam", json!({"type": "static"})),
            attach: at_a_static_address,
        },
    ]
    .into_iter()
    .chain(has_ipvlan().then(|| plain(stacked("ipvlan", "10.7.0.").routed_by_source())))
    .collect()
}

fn has_ipvlan() -> bool {
    static HAS_IT: LazyLock<bool> =
        LazyLock::new(|| Host::new().is_ok_and(|host| host.has_links("ipvlan")));
    *HAS_IT
}

/// Gives the host a link of its own on each parent, as the stacked containers' gateway.
pub fn prepare(host: &Host) {
    host.sh("echo 1 > /proc/sys/net/ipv4/ip_forward");
    let drivers = [
        ("macvlan", "bridge", "10.5.0."),
        ("ipvlan", "l2", "10.7.0."),
    ];
    for (driver, mode, stem) in drivers.into_iter().take(1 + usize::from(has_ipvlan())) {
        // The dots keep them from passing for containers' veths.
        host.sh(&format!(
            "ip link add {driver}.parent up type veth peer name {driver}.far
             ip link set {driver}.far up
             ip link add {driver}.gateway link {driver}.parent up type {driver} mode {mode}
             ip address add {stem}1/24 dev {driver}.gateway"
        ));
    }
}

fn stacked(driver: &str, stem: &str) -> Network {
    Network::stacked(driver, driver, 1)
        .set(driver, "master", format!("{driver}.parent"))
        .set(driver, "ipam.ranges", json!([range(stem, 24)]))
}

/// Containers whose IDs end in the same digit get the same address, and never live at once.
fn at_a_static_address(network: &Network, id: &str) -> Attachment {
    let digit = id.chars().last().expect("an ID");
    Attachment::new(network, id).arg(&format!("IP=10.6.0.1{digit}/24"))
}

fn bridged(name: &str, ranges: &[Value]) -> Network {
    Network::bridged(name, &[]).set("bridge", "ipam.ranges", ranges)
}

/// The first few addresses after the gateway's.
fn range(stem: &str, prefix: u8) -> Value {
    json!([{
        "subnet": format!("{stem}0/{prefix}"),
        "rangeStart": format!("{stem}2"),
        "rangeEnd": format!("{stem}{}", ADDRESSES + 1),
    }])
}

pub fn has_ipv6(network: &Network) -> bool {
    let is_ipv6 = |object: &Value| object["subnet"].as_str().is_some_and(|s| s.contains(':'));
    any_part(&network.0, &is_ipv6)
}

/// The containers' addresses that some rules name.
pub fn addresses_in(rules: &str) -> impl Iterator<Item = IpAddr> {
    let words = rules.split([' ', '\t', '\n', ',', '/']);
    let addresses = words.filter_map(|word| word.parse().ok());
    addresses.filter(|&address| is_in_a_range(address))
}

/// Whether any list may give this address to a container.
fn is_in_a_range(address: IpAddr) -> bool {
    let holds_it = |range: &Value| {
        let bound = |key: &str| range[key].as_str()?.parse::<IpAddr>().ok();
        let bounds = bound("rangeStart").zip(bound("rangeEnd"));
        bounds.is_some_and(|(first, last)| (first..=last).contains(&address))
    };
    all()
        .iter()
        .any(|list| any_part(&list.network.0, &holds_it))
}

pub fn masquerades(network: &Network) -> bool {
    any_part(&network.0, &|object| object["ipMasq"] == true)
}

pub fn has_plugin(network: &Network, kind: &str) -> bool {
    any_part(&network.0, &|object| object["type"] == kind)
}

/// Looks at any depth, since `checkpoint` nests lists.
fn any_part(value: &Value, is_wanted: &impl Fn(&Value) -> bool) -> bool {
    match value {
        Value::Array(items) => items.iter().any(|item| any_part(item, is_wanted)),
        Value::Object(members) => {
            is_wanted(value) || members.values().any(|member| any_part(member, is_wanted))
        }
        _ => false,
    }
}
