//! The lists under test, and what it means for their containers to work.

use holdfast_integration::*;
use serde_json::{Value, json};

/// Those that Nomad's own list does without.
pub const LESS_USUAL_PLUGINS: [&str; 12] = [
    "bandwidth",
    "dummy",
    "host-device",
    "ipvlan",
    "macvlan",
    "ptp",
    "sbr",
    "static",
    "tap",
    "tuning",
    "vlan",
    "vrf",
];
pub const TUNED_MAC: &str = "02:00:00:00:aa:01";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum List {
    Ptp,
    Macvlan,
    /// With `tuning` and `sbr`.
    Ipvlan,
    /// With `static`, and all three adjustments.
    AdjustedBridge,
    AdjustedPtp,
    AdjustedMacvlan,
    AdjustedInsideCheckpoint,
    /// With `tuning`.
    HostDevice,
    Tap,
    Dummy,
    VlanInVrf,
}

pub fn ipv4_ranges() -> [Value; 1] {
    [json!([{"subnet": "10.1.0.0/24"}])]
}

pub fn ptp() -> Network {
    let [ipv4] = ipv4_ranges();
    Network::routed("net", &[ipv4, json!([{"subnet": "fd00:1::/64"}])])
}

pub fn macvlan() -> Network {
    Network::stacked("net", "macvlan", 9)
}

pub fn bridge() -> Network {
    Network::bridged("net", &["10.1.0.0/24"]).at_version("1.0.0")
}

pub fn web_on(network: &Network) -> Attachment {
    Attachment::new(network, "web").port(8080, SERVED_PORT)
}

impl List {
    pub fn network(self) -> Network {
        let adjusted = |network: Network| network.tuned().shaped().routed_by_source();
        let fixed = json!({"type": "static", "addresses": [{"address": "10.1.0.7/24"}]});
        match self {
            Self::Ptp => ptp(),
            Self::Macvlan => macvlan(),
            Self::Ipvlan => Network::stacked("net", "ipvlan", 9)
                .tuned()
                .routed_by_source(),
            Self::AdjustedBridge => adjusted(bridge().set("bridge", "ipam", fixed)),
            Self::AdjustedPtp => adjusted(ptp()).set("tuning", "mac", TUNED_MAC),
            Self::AdjustedMacvlan => macvlan().tuned().routed_by_source(),
            Self::AdjustedInsideCheckpoint => adjusted(ptp()).inside_checkpoint(),
            Self::HostDevice => Network::standalone("host-device", 9).tuned(),
            Self::Tap => Network::standalone("tap", 9),
            Self::Dummy => Network::standalone("dummy", 9),
            Self::VlanInVrf => Network::standalone("vlan", 9).in_vrf(),
        }
    }

    /// Equips the host, if this kernel can attach it. If not, tests the refusal, and says that less was tested.
    pub fn suits(self, host: &Host) -> bool {
        let (network, kind) = (
            self.network(),
            match self {
                Self::Ipvlan => Some("ipvlan"),
                Self::Dummy => Some("dummy"),
                Self::VlanInVrf => Some("vlan"),
                _ => None,
            },
        );
        match kind.filter(|kind| !host.has_links(kind)) {
            Some(kind) => {
                assert_refused(host, &network, &[kind, "not supported"]);
                false
            }
            None => {
                host.equip(&network);
                true
            }
        }
    }
}

/// Traffic flows both ways at each of its addresses.
#[track_caller]
pub fn assert_has_traffic(host: &Host, web: &Workload) {
    let link = web.container.link("eth0").unwrap();
    let kind = &link["linkinfo"]["info_kind"];
    let is_stacked = kind != "veth";
    let addresses = web.result().addresses();
    assert!(!addresses.is_empty(), "no address");
    for address in addresses {
        // These lead nowhere, so only the container itself reaches them.
        if kind == "tun" || kind == "dummy" {
            web.container
                .assert_reaches((address, SERVED_PORT), web.container.name());
            continue;
        }
        let (front, port) = match (is_stacked, address.is_ipv4()) {
            (true, _) => (address, SERVED_PORT),
            (false, true) => (HOST_V4, 8080),
            (false, false) => (HOST_V6, 8080),
        };
        // Only a socket that is bound to the VRF could ask from there, or answer a datagram.
        if link["master"].is_string() {
            let answer = host.outside().tcp((front, port)).unwrap();
            assert_eq!(answer.server, web.container.name());
            continue;
        }
        host.outside()
            .assert_reaches((front, port), web.container.name());
        let answer = (web.container).ask_from(address, Protocol::Tcp, host.outside_server(address));
        assert_eq!(answer.unwrap().peer, front, "as the outside saw it");
    }
}

/// It works, CHECK agrees, and it has exactly `outfit`.
#[track_caller]
pub fn assert_has(host: &Host, web: &Workload, outfit: &Outfit) {
    host.assert_outfit(&web.container, outfit);
    assert_has_traffic(host, web);
    host.check_only(&web.attachment).unwrap();
}

/// After `damage`, CHECK fails and mentions `words`. Each way to mend it then gives back all that it had.
#[track_caller]
pub fn assert_mends(host: &Host, web: &Workload, words: &[&str], damage: impl Fn()) {
    let cures: [&dyn Fn(); 3] = [
        &|| host.check_and_repair(&web.attachment).unwrap(),
        &|| drop(host.sh("exec holdfast repair")),
        &|| drop(host.attach(web.attachment.clone())),
    ];
    assert_each_cures(host, web, words, damage, &cures);
}

/// Likewise for a change inside the container, which healing leaves. It takes an order to undo it.
#[track_caller]
pub fn assert_restores(host: &Host, web: &Workload, words: &[&str], change: impl Fn()) {
    let change_and_heal = || {
        change();
        host.check_and_repair(&web.attachment).unwrap_err();
        host.sh("exec holdfast repair");
    };
    let cures: [&dyn Fn(); 2] = [
        &|| drop(host.sh(&format!("exec holdfast repair {}", web.attachment.id))),
        &|| drop(host.attach(web.attachment.clone())),
    ];
    assert_each_cures(host, web, words, change_and_heal, &cures);
}

#[track_caller]
fn assert_each_cures(
    host: &Host,
    web: &Workload,
    words: &[&str],
    damage: impl Fn(),
    cures: &[&dyn Fn()],
) {
    let outfit = host.outfit_of(&web.container);
    for cure in cures {
        damage();
        host.check_only(&web.attachment)
            .unwrap_err()
            .assert_mentions(words);
        cure();
        assert_has(host, web, &outfit);
    }
}

/// Nothing is left on the host, nor in the container.
#[track_caller]
pub fn assert_gone(host: &Host, container: &Container) {
    host.assert_clean();
    let links = container.ip("link show");
    assert!(
        links.iter().all(|link| link["link_type"] != "ether"),
        "{links:?}"
    );
    let rules = container.sh("ip -4 rule; ip -6 rule");
    assert!(
        rules.lines().all(|rule| rule.contains("from all")),
        "{rules}"
    );
}

/// ADD fails and mentions `words`, and the runtime's DEL then leaves nothing.
#[track_caller]
pub fn assert_refused(host: &Host, network: &Network, words: &[&str]) {
    let container = host.container("web");
    let mut attachment = web_on(network);
    host.add(&mut attachment)
        .unwrap_err()
        .assert_mentions(words);
    host.del(&attachment).unwrap();
    assert_gone(host, &container);
    container.destroy();
}

pub fn index_of_eth0(web: &Workload) -> Value {
    web.container.link("eth0").unwrap()["ifindex"].take()
}

pub fn lose_journals(host: &Host) {
    host.sh(&format!("exec rm -r {STATE_DIR}"));
}

/// Makes a module for each [`List`], with a test of each named `fn(Host, Network)`.
#[macro_export]
macro_rules! for_each_list {
    ($($test:ident),+ $(,)?) => {
        $crate::for_each_list!(@all ($($test)+)
            ptp Ptp, macvlan Macvlan, ipvlan Ipvlan, adjusted_bridge AdjustedBridge,
            adjusted_ptp AdjustedPtp, adjusted_macvlan AdjustedMacvlan,
            adjusted_inside_checkpoint AdjustedInsideCheckpoint,
            host_device HostDevice, tap Tap, dummy Dummy, vlan_in_vrf VlanInVrf);
    };
    (@all $tests:tt $($module:ident $list:ident),+) => {
        $($crate::for_each_list!(@one $module $list $tests);)+
    };
    (@one $module:ident $list:ident ($($test:ident)+)) => {
        mod $module {$(
            #[test]
            fn $test() {
                let list = $crate::lists::List::$list;
                let host = holdfast_integration::need!(holdfast_integration::Host::new());
                if list.suits(&host) {
                    super::$test(host, list.network());
                }
            }
        )+}
    };
}
