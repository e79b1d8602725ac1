use serde_json::{Value, json};

use super::*;
use crate::testing::config;

fn given(keys: Value, args: &str) -> Result<Vec<String>> {
    let ips = read(&config(keys), Some(&Args(args.into())))?.ips;
    let words = |ip: &IpConfig| match ip.gateway {
        Some(gateway) => format!("{} via {gateway}", ip.address),
        None => ip.address.to_string(),
    };
    Ok(ips.iter().map(words).collect())
}

fn keys() -> Value {
    json!({"ipam": {"addresses": [{"address": "10.1.0.2/24", "gateway": "10.1.0.1"}]}})
}

#[test]
fn arguments_add_addresses_and_each_takes_the_gateway_in_its_subnet() {
    let args = "IP=10.2.0.2/24, fd00::2/64;GATEWAY=10.1.0.9,10.2.0.1";
    assert_eq!(
        given(keys(), args).unwrap(),
        [
            "10.1.0.2/24 via 10.1.0.1",
            "10.2.0.2/24 via 10.2.0.1",
            "fd00::2/64"
        ]
    );
}

#[test]
fn the_capability_replaces_args_which_replace_the_rest() {
    let mut keys = keys();
    keys["args"] = json!({"cni": {"ips": ["10.3.0.2/24"]}});
    assert_eq!(
        given(keys.clone(), "IP=10.2.0.2/24").unwrap(),
        ["10.3.0.2/24"]
    );
    keys["runtimeConfig"] = json!({"ips": ["10.4.0.2/24"]});
    assert_eq!(given(keys, "").unwrap(), ["10.4.0.2/24"]);
}

#[test]
fn an_address_without_a_prefix_is_refused_by_its_place() {
    let bare = json!({"ipam": {"addresses": [{"address": "10.1.0.2"}]}});
    let refusal = given(bare, "").unwrap_err().message;
    assert!(
        refusal.starts_with("ipam.addresses[0].address is \"10.1.0.2\""),
        "{refusal}"
    );
    let refusal = given(keys(), "IP=10.2.0.2").unwrap_err().message;
    assert!(refusal.contains("IP=\"10.2.0.2\""), "{refusal}");
}
