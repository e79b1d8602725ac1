//! The configuration lists under test. To add one, give it an entry in [`all`].

use std::net::IpAddr;

use holdfast_integration::{Attachment, Network};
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

/// Each list needs a name, a bridge and subnets of its own. It must masquerade, map ports, give a
/// default route and have [`ADDRESSES`] addresses.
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
    ]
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
