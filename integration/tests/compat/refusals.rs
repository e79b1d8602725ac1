//! A setting that is ambiguous or cannot be honoured is refused by name, and never ignored.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

/// Each case is a plugin's settings, then the words that their refusal must mention.
#[track_caller]
fn assert_each_refused(network: &Network, plugin: &str, cases: Value) {
    let host = need!(Host::new());
    for case in cases.as_array().unwrap() {
        let (settings, words) = case.as_array().unwrap().split_first().unwrap();
        let words: Vec<_> = words.iter().filter_map(Value::as_str).collect();
        let network = network.clone().with(plugin, settings.clone());
        host.assert_refuses(Attachment::new(&network, "web").port(8080, 80), &words);
    }
}

#[test]
fn values_of_the_wrong_type() {
    let cases = json!([
        [{"mtu": "1400"}, "mtu", "expected"],
        [{"mtu": 1400.5}, "mtu", "expected"],
        [{"ipMasq": "true"}, "ipMasq", "expected"],
        [{"isGateway": 1}, "isGateway", "expected"],
        [{"bridge": 0}, "bridge", "expected"],
        [{"ipam": "host-local"}, "ipam", "expected"],
        [{"ipam.ranges": [{"subnet": SUBNET_V4}]}, "ranges", "expected"],
        [{"ipam.routes": ["0.0.0.0/0"]}, "routes", "expected"],
        [{"dns.nameservers": "10.1.0.53"}, "nameservers", "expected"],
    ]);
    assert_each_refused(&ipv4_network(), "bridge", cases);
}

#[test]
fn bridge_settings() {
    let cases = json!([
        [{"bridge": "a-name-that-is-too-long"}, "bridge", "a-name-that-is-too-long"],
        [{"bridge": "eth0"}, "eth0", "bridge"],
        [{"mtu": -1}, "mtu", "-1"],
        [{"hairpinMode": true, "promiscMode": true}, "hairpinMode", "promiscMode"],
        [{"disableContainerInterface": true}, "disableContainerInterface", "ipam"],
        [{"ipMasqBackend": "pf"}, "ipMasqBackend", "pf"],
        [{"args.cni.mac": "02:00:00"}, "mac", "02:00:00"],
        [{"args.cni.mac": "01:00:5e:00:00:01"}, "mac", "01:00:5e:00:00:01"],
        [{"vlan": 4095}, "vlan", "4095"],
        [{"vlanTrunk": [{"id": 0}]}, "vlanTrunk"],
        [{"vlanTrunk": [{"minID": 10}]}, "vlanTrunk", "maxID"],
        [{"vlanTrunk": [{"minID": 20, "maxID": 10}]}, "vlanTrunk", "minID"],
    ]);
    assert_each_refused(&ipv4_network(), "bridge", cases);
}

#[test]
fn host_local_settings() {
    let cases = json!([
        [{"ipam.ranges": []}, "range"],
        [{"ipam.ranges": [[]]}, "range"],
        [{"ipam.ranges": [[{"subnet": "10.1.0.5/24"}]]}, "subnet", "10.1.0.5/24"],
        [{"ipam.ranges": [[{"subnet": "10.1.0.0"}]]}, "subnet", "10.1.0.0"],
        [{"ipam.ranges": [[{"subnet": "10.1.0.0/31"}]]}, "subnet", "10.1.0.0/31"],
        [{"ipam.ranges": [[{"subnet": SUBNET_V4, "rangeStart": "10.2.0.1"}]]}, "rangeStart", "10.2.0.1"],
        [{"ipam.ranges": [[{"subnet": SUBNET_V4, "rangeEnd": "10.2.0.1"}]]}, "rangeEnd", "10.2.0.1"],
        [{"ipam.ranges": [[{"subnet": SUBNET_V4, "gateway": "fd00:1::1"}]]}, "gateway", "fd00:1::1"],
        [{"ipam.ranges": [[{"subnet": SUBNET_V4}, {"subnet": SUBNET_V6}]]}, "famil"],
        [{"ipam.subnet": "10.1.0.0/25"}, "overlap"],
        [{"ipam.routes": [{"dst": "default"}]}, "dst", "default"],
        [{"ipam.resolvConf": "/run/absent"}, "/run/absent"],
    ]);
    assert_each_refused(&ipv4_network(), "bridge", cases);

    let old = ipv4_network().without("firewall").without("portmap");
    let two_of_a_family = json!([[{"ipam.subnet": "10.2.0.0/24"}, "0.2.0"]]);
    assert_each_refused(&old.at_version("0.2.0"), "bridge", two_of_a_family);
}

#[test]
fn portmap_settings() {
    let cases = json!([
        [{"backend": "pf"}, "backend", "pf"],
        [{"snat": "false"}, "snat", "expected"],
        [{"markMasqBit": 32}, "markMasqBit", "32"],
        [{"markMasqBit": 5, "externalSetMarkChain": "X"}, "markMasqBit", "externalSetMarkChain"],
        [{"backend": "nftables", "externalSetMarkChain": "X"}, "externalSetMarkChain"],
        [{"backend": "nftables", "conditionsV4": ["-s", "10.0.0.1"]}, "conditionsV4"],
        [{"backend": "iptables", "conditionsV4": ["ip", "saddr", "10.0.0.1"]}, "conditionsV4"],
        [{"conditionsV4": ["-s", "10.0.0.1"], "conditionsV6": ["ip6", "saddr", "::1"]}, "conditionsV"],
        [{"conditionsV4": ["--no-such-option"]}, "no-such-option"],
        [{"conditionsV4": ["ip", "nonsense"]}, "nonsense"],
    ]);
    assert_each_refused(&ipv4_network(), "portmap", cases);
}

#[test]
fn firewall_settings() {
    let cases = json!([
        [{"ingressPolicy": "closed"}, "ingressPolicy", "closed"],
        [{"backend": "firewalld"}, "firewalld"],
        [{"iptablesAdminChainName": "A-NAME-THAT-IS-TOO-LONG-FOR-IPTABLES"}, "iptablesAdminChainName"],
    ]);
    assert_each_refused(&ipv4_network(), "firewall", cases);
}
