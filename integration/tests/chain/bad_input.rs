//! Bad input gets an error that names it, before anything is changed.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::{dual_stack, ipv4};

/// A host with one empty container, and a good ADD to spoil for each plugin.
struct Bench {
    host: Host,
    container: Container,
}

impl Bench {
    fn new() -> Result<Self, Missing> {
        let host = Host::new()?;
        let container = host.container("web");
        Ok(Self { host, container })
    }

    fn good_add(&self, plugin: &str) -> Call {
        let ipam = json!({"type": "host-local", "subnet": "10.1.0.0/24"});
        let network = dual_stack()
            .with_checkpoint()
            .then(json!({"type": "host-local", "ipam": ipam}))
            .then(json!({"type": "static", "ipam": {"addresses": [{"address": "10.1.0.2/24"}]}}))
            .then(json!({"type": "ptp", "ipam": ipam}))
            .then(json!({"type": "macvlan", "ipam": ipam}))
            .then(json!({"type": "ipvlan", "ipam": ipam}))
            .then(json!({"type": "vlan", "master": "eth0", "vlanId": 5, "ipam": ipam}))
            .then(json!({"type": "host-device", "device": "lan", "ipam": ipam}))
            .then(json!({"type": "tap", "owner": 107, "ipam": ipam}))
            .then(json!({"type": "dummy", "ipam": ipam}))
            .then(json!({"type": "dhcp", "ipam": {"provide": [{"option": "host-name", "value": "web"}]}}))
            .then(json!({"type": "vrf", "vrfname": "blue"}))
            .tuned()
            .shaped()
            .routed_by_source();
        let mut web = Attachment::new(&network, "web").port(8080, 80);
        web.result = Some(CniResult(json!({
            "cniVersion": "1.1.0",
            "interfaces": [{"name": "eth0", "sandbox": web.netns}],
            "ips": [{"address": "10.1.0.2/24", "gateway": "10.1.0.1", "interface": 0}],
        })));
        self.host.call(plugin, Verb::Add, &web)
    }

    fn add_with(&self, plugin: &str, pointer: &str, value: Value) -> Call {
        let call = self.good_add(plugin);
        let mut config = call.config();
        *config.pointer_mut(pointer).unwrap() = value;
        call.with_stdin(config.to_string())
    }

    #[track_caller]
    fn assert_refused(&self, call: &Call, code: u64, mentions: &[&str]) {
        let error = self.host.run(call).unwrap_err();
        assert_eq!(error.code, code, "{error}");
        error.assert_mentions(mentions);
    }

    #[track_caller]
    fn assert_untouched(&self) {
        self.host.assert_clean();
        assert_eq!(self.host.link("net"), None);
        assert_eq!(self.host.sh("nft list ruleset"), "");
        assert_eq!(self.host.sysctl("ipv4/ip_forward"), "0");
        assert_eq!(self.host.link("lo").unwrap()["operstate"], "UNKNOWN");
        assert_eq!(self.container.ip("link show up"), [] as [Value; 0]);
    }
}

#[test]
fn bad_json_is_code_6() {
    let bench = need!(Bench::new());
    for plugin in product::PLUGINS {
        for input in ["", "{", "[]", "{\"name\": \"net\",}", "{} {}", "\0"] {
            bench.assert_refused(&bench.good_add(plugin).with_stdin(input), 6, &[]);
        }
    }
    bench.assert_untouched();
}

#[test]
fn an_unknown_version_is_code_1() {
    let bench = need!(Bench::new());
    for plugin in product::PLUGINS {
        for version in ["0.5.0", "1.9.0", "2.0.0", "one"] {
            let call = bench.add_with(plugin, "/cniVersion", version.into());
            bench.assert_refused(&call, 1, &["cniVersion", version]);
        }
    }
    bench.assert_untouched();
}

#[test]
fn a_bad_variable_is_code_4() {
    let bench = need!(Bench::new());
    let cases = [
        ("CNI_COMMAND", "REMOVE"),
        ("CNI_CONTAINERID", "../escape"),
        ("CNI_CONTAINERID", "-dash"),
        ("CNI_CONTAINERID", "two words"),
        ("CNI_IFNAME", "sixteen-letters!"),
        ("CNI_IFNAME", "a/b"),
        ("CNI_IFNAME", "a:b"),
        ("CNI_IFNAME", "a b"),
        ("CNI_IFNAME", ".."),
    ];
    for plugin in product::PLUGINS {
        for (name, value) in cases {
            bench.assert_refused(
                &bench.good_add(plugin).with_env(name, value),
                4,
                &[name, value],
            );
        }
        for name in ["CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS"] {
            bench.assert_refused(&bench.good_add(plugin).without_env(name), 4, &[name]);
            bench.assert_refused(&bench.good_add(plugin).with_env(name, ""), 4, &[name]);
        }
    }
    bench.assert_untouched();
}

#[test]
fn a_bad_network_name_is_code_7() {
    let bench = need!(Bench::new());
    for plugin in product::PLUGINS {
        for name in ["", "../escape", "two words"] {
            bench.assert_refused(
                &bench.add_with(plugin, "/name", name.into()),
                7,
                &["name", name],
            );
        }
    }
    bench.assert_untouched();
}

#[test]
fn a_bad_subnet_is_code_7() {
    let bench = need!(Bench::new());
    let subnets = [
        "10.1.0.0",
        "10.1.0.0/33",
        "10.1.0.0/31",
        "10.1.0.0/+24",
        "10.1.0.0/255.255.255.0",
        "10.1.0.5/24",
        "10.1.0/24",
        "fd00::/127",
        "everything",
    ];
    for subnet in subnets {
        for (plugin, pointer) in [
            ("bridge", "/ipam/ranges/0/0/subnet"),
            ("host-local", "/ipam/subnet"),
        ] {
            let call = bench.add_with(plugin, pointer, subnet.into());
            bench.assert_refused(&call, 7, &["subnet", subnet]);
        }
    }
    bench.assert_untouched();
}

#[test]
fn a_bad_mapping_is_code_7() {
    let bench = need!(Bench::new());
    let cases = [
        ("hostPort", json!(0)),
        ("hostPort", json!(-1)),
        ("hostPort", json!(65536)),
        ("containerPort", json!(0)),
        ("containerPort", json!(70000)),
        ("protocol", json!("icmp")),
        ("hostIP", json!("192.0.2")),
    ];
    for (field, value) in cases {
        let mut mapping = json!({"hostPort": 8081, "containerPort": 80, "protocol": "tcp"});
        mapping[field] = value.clone();
        // The first mapping stays good, and must not be made either.
        let call = bench.add_with("portmap", "/runtimeConfig/portMappings/1", mapping);
        bench.assert_refused(&call, 7, &[field, value.to_string().trim_matches('"')]);
    }
    bench.assert_untouched();
}

#[test]
fn a_path_that_is_not_a_network_namespace_is_refused() {
    let bench = need!(Bench::new());
    bench.host.sh("touch /run/file; mkfifo /run/fifo");
    for plugin in ["loopback", "bridge"] {
        for path in [
            "/run/absent",
            "/run/file",
            "/run/fifo",
            "/run",
            "/proc/self/ns/mnt",
        ] {
            let error = bench
                .host
                .run(&bench.good_add(plugin).with_env("CNI_NETNS", path));
            let error = error.unwrap_err();
            assert!([4, 8].contains(&error.code), "{error}");
            error.assert_mentions(&["CNI_NETNS", path]);
        }
    }
    bench.assert_untouched();
}

#[test]
fn the_hosts_own_namespace_is_code_8() {
    let bench = need!(Bench::new());
    let own = "/proc/self/ns/net";
    for plugin in product::PLUGINS {
        let add = bench.good_add(plugin).with_env("CNI_NETNS", own);
        bench.assert_refused(&add, 8, &["CNI_NETNS", own]);
        // Whether or not DEL objects, it must not touch the host's `lo` and `eth0`.
        bench.host.output_of(&add.with_env("CNI_COMMAND", "DEL"));
    }
    bench.assert_untouched();
    bench
        .host
        .assert_reaches(bench.host.outside_server(HOST_V4), "outside");
}

#[test]
fn a_setting_that_add_refused_does_not_fail_del() {
    let host = need!(Host::new());
    let _container = host.container("web");
    let bad_networks = [
        ipv4().set(
            "bridge",
            "ipam.ranges",
            json!([[{"subnet": "10.1.0.0/33"}]]),
        ),
        ipv4().set("bridge", "mtu", "large"),
        ipv4().set("bridge", "vlan", 5000),
        ipv4().set("portmap", "markMasqBit", 99),
        ipv4().set("portmap", "backend", "pf"),
    ];
    let attachments = bad_networks
        .iter()
        .map(|network| Attachment::new(network, "web").port(8080, 80));
    let bad_mapping = Attachment::new(&ipv4(), "web").mapping("icmp", "", 0, 0);
    for mut attachment in attachments.chain([bad_mapping]) {
        host.add(&mut attachment).unwrap_err();
        host.del(&attachment).unwrap();
        host.assert_clean();
    }
}

/// The JSON pointer of every value in a document.
fn pointers(value: &Value, at: String) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(object) => object.iter().map(|(key, v)| (key.clone(), v)).collect(),
        Value::Array(list) => list
            .iter()
            .enumerate()
            .map(|(i, v)| (i.to_string(), v))
            .collect(),
        _ => Vec::new(),
    };
    let below = children
        .into_iter()
        .flat_map(|(key, v)| pointers(v, format!("{at}/{key}")));
    below.chain([at.clone()]).collect()
}

#[test]
fn no_value_in_any_place_makes_a_plugin_crash() {
    let bench = need!(Bench::new());
    let values = [
        json!(null),
        json!(-1),
        json!(u64::MAX),
        json!(""),
        json!("é\u{0}\n\"/0"),
        json!([null]),
        json!({}),
    ];
    for plugin in product::PLUGINS {
        for pointer in pointers(&bench.good_add(plugin).config(), String::new()) {
            for value in &values {
                let call = bench.add_with(plugin, &pointer, value.clone());
                for verb in ["ADD", "CHECK", "DEL"] {
                    let call = call.clone().with_env("CNI_COMMAND", verb);
                    let output = bench.host.output_of(&call);
                    let crashed = call.interpret(&output).is_err_and(|error| error.code == 0)
                        || String::from_utf8_lossy(&output.stderr).contains("panicked");
                    assert!(!crashed, "{plugin} {verb}, {pointer} = {value}: {output:?}");
                }
            }
        }
    }
}
