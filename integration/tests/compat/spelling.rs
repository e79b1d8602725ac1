//! A configuration means the same however it was saved.

use holdfast_integration::*;
use serde_json::{Map, Value, json};

use crate::support::snapshot::Scene;
use crate::support::*;

/// A configuration in which a key that went unread would show.
fn network() -> Network {
    let range = json!({"subnet": SUBNET_V4, "rangeStart": "10.1.0.50", "gateway": "10.1.0.254"});
    let bridge = json!({
        "mtu": 1400,
        "hairpinMode": true,
        "dns": {"nameservers": ["10.1.0.53"]},
        "ipam.ranges": [[range]],
        "ipam.dataDir": "/run/cni/leases",
        "ipam.routes": [{"dst": "198.51.100.0/24", "gw": "10.1.0.9"}],
    });
    let network = ipv4_network().with("bridge", bridge);
    network.set("portmap", "masqAll", true)
}

/// Runs ADD and CHECK for two containers, with each plugin's input passed through `save`.
fn scene(save: fn(Value) -> String) -> Result<Scene, Missing> {
    let host = Host::new()?;
    let web = Attachment::new(&network(), "web").port_on(HOST_V4, 8080, 80);
    let containers = [web, Attachment::new(&network(), "peer")].map(|mut attachment| {
        let container = host.container(&attachment.id);
        container.serve(80);
        host.add_with(&mut attachment, launcher(save)).unwrap();
        host.check_with(&attachment, launcher(save)).unwrap();
        Running {
            container,
            attachment,
        }
    });
    Ok(Scene { host, containers })
}

fn launcher(save: fn(Value) -> String) -> impl Launcher {
    move |call: &Call| call.clone().with_stdin(save(call.config())).output()
}

#[track_caller]
fn assert_reads_as_clean(save: fn(Value) -> String) {
    let clean = need!(scene(|config| config.to_string()));
    let saved = need!(scene(save));
    let differences = clean.differences(&saved);
    assert!(differences.is_empty(), "clean, saved: {differences:#?}");
    for running in &saved.containers {
        let removed = saved.host.del_with(&running.attachment, launcher(save));
        removed.unwrap();
    }
    saved.host.assert_clean();
}

/// Applies `edit` to every object at any depth.
fn each_object(value: Value, edit: &impl Fn(Map<String, Value>) -> Map<String, Value>) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(|v| each_object(v, edit)).collect(),
        Value::Object(members) => {
            let members = members.into_iter().map(|(k, v)| (k, each_object(v, edit)));
            edit(members.collect()).into()
        }
        scalar => scalar,
    }
}

fn with_keys(config: Value, spell: fn(&str) -> String) -> String {
    let respell = |members: Map<_, _>| {
        let members = members.into_iter();
        members
            .map(|(key, value): (String, _)| (spell(&key), value))
            .collect()
    };
    each_object(config, &respell).to_string()
}

/// Gives every object each of these keys that it lacks.
fn with_unset(config: Value, keys: &str, unset: Value) -> String {
    let fill = |mut members: Map<_, _>| {
        for key in keys.split_whitespace() {
            members.entry(key).or_insert(unset.clone());
        }
        members
    };
    each_object(config, &fill).to_string()
}

const TEXT_KEYS: &str = "ipMasqBackend mac resolvConf rangeStart rangeEnd gateway gw domain \
    externalSetMarkChain backend iptablesAdminChainName firewalldZone ingressPolicy";

const OTHER_KEYS: &str = "isGateway forceAddress promiscMode portIsolation macspoofchk vlan \
    vlanTrunk preserveDefaultVlan enabledad disableContainerInterface ipam dns args cni ips \
    runtimeConfig ipRanges portMappings snat markMasqBit conditionsV4 conditionsV6 subnet \
    routes search options stickyBy prevResult";

#[test]
fn keys_in_upper_case() {
    assert_reads_as_clean(|config| with_keys(config, str::to_uppercase));
}

#[test]
fn keys_in_lower_case() {
    assert_reads_as_clean(|config| with_keys(config, str::to_lowercase));
}

#[test]
fn null_for_unset() {
    assert_reads_as_clean(|c| with_unset(c, &[TEXT_KEYS, OTHER_KEYS].join(" "), json!(null)));
}

#[test]
fn an_empty_string_for_unset() {
    assert_reads_as_clean(|config| with_unset(config, TEXT_KEYS, json!("")));
}

#[test]
fn unknown_keys() {
    assert_reads_as_clean(|c| with_unset(c, "_comment addIf größe", json!([{"mtu": "any"}])));
}

#[test]
fn a_byte_order_mark_tabs_and_crlf() {
    assert_reads_as_clean(|config| {
        let text = format!("\u{feff}{config:#}\n\n");
        text.replace('\n', "\r\n").replace("  ", "\t")
    });
}

#[test]
fn protocols_in_upper_and_mixed_case() {
    assert_reads_as_clean(|config| {
        config
            .to_string()
            .replace("tcp", "TCP")
            .replace("udp", "Udp")
    });
}

#[test]
fn a_repeated_key_of_which_the_last_counts() {
    assert_reads_as_clean(|config| {
        let text = config.to_string();
        text.replace(r#""mtu":1400"#, r#""mtu":1300,"MTU":1200,"mtu":1400"#)
            .replace(r#""masqAll":true"#, r#""masqall":false,"MASQALL":true"#)
    });
}
