#![allow(clippy::unwrap_used, clippy::indexing_slicing)]

use std::path::Path;
use std::time::Duration;

use cni::{Code, Config};
use holdfast_settings::{Settings, Source, Vocabulary};
use model::BackendKind;
use serde_json::{Value, json};

const PLUGINS: &[Vocabulary] = &[
    Vocabulary {
        plugin: "bridge",
        keys: &["mtu", "isGateway", "ipam", "dns.nameservers", "dns.search"],
        is_ipam: false,
    },
    Vocabulary {
        plugin: "portmap",
        keys: &["backend", "snat"],
        is_ipam: false,
    },
    Vocabulary {
        plugin: "host-local",
        keys: &["stickyBy", "dataDir", "ranges.subnet"],
        is_ipam: true,
    },
];

fn load(file: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Settings {
    let variables = variables.iter().chain(&[("HOLDFAST_CONFIG", "f")]);
    let variables = variables.map(|&(name, value)| (name.into(), value.into()));
    Settings::from_parts(variables, |_| Ok(Some(file.as_ref().into())), PLUGINS)
}

fn problems(file: impl AsRef<[u8]>) -> Vec<String> {
    let problems = load(file, &[]).problems.into_iter();
    problems.map(|one| one.error.message).collect()
}

fn list(network: &str, mut entry: Value) -> Config {
    entry["name"] = network.into();
    Config::parse(entry.to_string().as_bytes()).unwrap()
}

fn overridden(file: &str, plugin: &str, config: &Config) -> Option<Value> {
    let settings = load(file, &[]);
    assert_eq!(settings.problems, []);
    Some(settings.overrides.apply(plugin, config)?.document)
}

#[test]
fn the_usual_file_is_in_etc_and_is_optional() {
    let settings = Settings::from_parts([], |_| Ok(None), PLUGINS);
    assert_eq!(settings.file, Path::new("/etc/holdfast/config.toml"));
    assert!(settings.problems.is_empty() && !settings.has_file);
    assert_eq!(settings.state_directory, Path::new("/var/lib/cni/holdfast"));
}

#[test]
fn a_variable_wins_over_its_key_unless_it_is_empty_or_bad() {
    let file = "backend = 'nftables'\ntimeout = 5\nrepair = 'never'\nstate_dir = '/s'";
    let variables = [
        ("HOLDFAST_BACKEND", "IPTABLES"),
        ("HOLDFAST_TIMEOUT", ""),
        ("HOLDFAST_REPAIR", "sometimes"),
    ];
    let settings = load(file, &variables);

    assert_eq!(settings.backend, Some(BackendKind::Iptables));
    assert_eq!(settings.timeout, Some(Duration::from_secs(5)));
    assert_eq!(settings.repair, Some(false));
    let source = |key| {
        &settings
            .chosen
            .iter()
            .find(|one| one.key == key)
            .unwrap()
            .source
    };
    assert_eq!(
        source("backend"),
        &Source::Variable("HOLDFAST_BACKEND".into())
    );
    assert_eq!(source("state_dir"), &Source::Line("f".into(), 4));
    let problem = settings.problem_of("any").unwrap();
    assert_eq!(problem.code, Code::INVALID_ENVIRONMENT);
    assert_eq!(
        problem.message,
        "HOLDFAST_REPAIR is \"sometimes\": expected always or never"
    );
}

#[test]
fn the_file_is_read_as_people_save_it() {
    let file = b"\xef\xbb\xbfBackend = \"IPTables\" # caf\xe9\r\n\r\n[NETWORKS.Nomad.Bridge]\r\nMTU = 1_400";
    let settings = load(file, &[]);

    assert_eq!(settings.problems, []);
    assert_eq!(settings.backend, Some(BackendKind::Iptables));
    let config = list("nomad", json!({"mtu": 9000}));
    let config = settings.overrides.apply("bridge", &config).unwrap();
    assert_eq!(config.document, json!({"name": "nomad", "MTU": 1400}));
}

#[test]
fn a_mistake_is_named_with_its_line_and_its_remedy() {
    for (file, expected) in [
        (
            "\nbackent = 1",
            "f:2: backent is no setting: did you mean backend?",
        ),
        (
            "stateDir = 1",
            "f:1: stateDir is no setting: did you mean state_dir?",
        ),
        (
            "mtu = 1",
            "f:1: mtu is no setting: put it under [networks.NAME.bridge]",
        ),
        (
            "[network.a.bridge]\nmtu = 1",
            "f:2: network.a.bridge.mtu is no setting: did you mean networks?",
        ),
        (
            "[networks.bridge]\nmtu = 1",
            "f:2: networks.bridge.mtu is no setting: expected keys under [networks.NAME.PLUGIN]",
        ),
        (
            "[networks.a.brigde]\nmtu = 1",
            "f:2: brigde is none of Holdfast's plugins: did you mean bridge?",
        ),
        (
            "[networks.a.bridge]\nisGatway = true",
            "f:2: for bridge, isGatway is no key: did you mean isGateway?",
        ),
        (
            "[networks.a.bridge]\nipam.ranges = [[{subnett = 1}]]",
            "f:2: for bridge, ipam.ranges.subnett is no key: did you mean subnet?",
        ),
        (
            "[networks.a.bridge]\nsnat = true",
            "f:2: bridge has no key snat: portmap has it",
        ),
        (
            "[networks.a.bridge]\ntimeout = 5",
            "f:2: bridge has no key timeout: put it above the first table",
        ),
        (
            "timeout = 0",
            "f:1: timeout is \"0\": expected whole seconds, from 1 to 65535",
        ),
        (
            "state_dir = 'here'",
            "f:1: state_dir is \"here\": expected an absolute path",
        ),
    ] {
        assert_eq!(problems(file), [expected]);
    }
    assert_eq!(
        problems(b"\xff\xfea\0"),
        ["f:1: it is UTF-16: save it as UTF-8"]
    );
}

#[test]
fn the_journal_is_found_on_either_side_of_a_syntax_error() {
    for bad in [
        "backend = nftables",
        "backend = \"nftables",
        "backend: 1",
        "= 1",
    ] {
        for (file, line) in [
            (format!("{bad}\nstate_dir = '/s'"), 1),
            (format!("state_dir = '/s'\n{bad}"), 2),
        ] {
            let settings = load(&file, &[]);
            assert_eq!(settings.state_directory, Path::new("/s"), "{file}");
            assert_eq!(
                (settings.backend, settings.problems.len()),
                (None, 1),
                "{file}"
            );
            let message = &settings.problem_of("any").unwrap().message;
            assert!(
                message.starts_with(&format!("f:{line}: this is not valid TOML")),
                "{message}"
            );
        }
    }
}

#[test]
fn deep_nesting_is_refused_and_overflows_no_stack() {
    for file in [
        format!("a = {}", "[".repeat(100_000)),
        format!("{}a = 1", "a.".repeat(100_000)),
    ] {
        assert!(!problems(file).is_empty());
    }
}

#[test]
fn a_mistake_in_one_networks_table_spares_the_others() {
    let settings = load("[networks.a.bridge]\nmtuu = 1", &[]);
    assert!(settings.problem_of("a").is_some() && settings.problem_of("b").is_none());
    assert!(
        load("[networks.'*'.bridge]\nmtuu = 1", &[])
            .problem_of("b")
            .is_some()
    );
}

#[test]
fn an_unknown_variable_is_reported_and_fails_nothing() {
    let names = [
        "HOLDFAST_BACKEN",
        "HOLDFAST_SERVICE_HOST",
        "HOLDFAST_INTERNAL_LOCK",
        "HOME",
    ];
    let settings = load("", &names.map(|name| (name, "1")));

    assert_eq!(settings.problems, []);
    assert_eq!(
        Vec::from_iter(settings.unknown_variables.iter().map(ToString::to_string)),
        [
            "HOLDFAST_BACKEN is no setting, and is ignored: did you mean HOLDFAST_BACKEND?",
            "HOLDFAST_SERVICE_HOST is no setting, and is ignored",
        ]
    );
}

#[test]
fn a_named_network_wins_over_every_network_and_that_over_the_list() {
    let file = "[networks.a.bridge]\nmtu = 1\n[networks.A.bridge]\nmtu = 2\n[networks.'*'.bridge]\nmtu = 3";
    let mtu_of = |network| {
        overridden(file, "bridge", &list(network, json!({"mtu": 4}))).unwrap()["mtu"].clone()
    };
    assert_eq!(["a", "A", "b"].map(mtu_of), [1, 2, 3]);
    assert_eq!(overridden(file, "portmap", &list("a", json!({}))), None);
}

#[test]
fn objects_are_merged_and_lists_are_replaced() {
    let config = list("a", json!({"dns": {"nameservers": ["x"], "search": ["y"]}}));
    let document = overridden("networks.a.bridge.dns.search = ['z']", "bridge", &config).unwrap();
    assert_eq!(
        document["dns"],
        json!({"nameservers": ["x"], "search": ["z"]})
    );
}

#[test]
fn an_ipam_plugins_keys_go_inside_ipam_wherever_it_is_used() {
    let file = "[networks.a.host-local]\nstickyBy = ['K']";
    let using = |kind| list("a", json!({"ipam": {"type": kind}}));
    for plugin in ["bridge", "host-local"] {
        let document = overridden(file, plugin, &using("host-local")).unwrap();
        assert_eq!(
            document["ipam"],
            json!({"type": "host-local", "stickyBy": ["K"]})
        );
    }
    assert_eq!(overridden(file, "bridge", &using("dhcp")), None);
}

#[test]
fn a_bad_value_is_blamed_on_its_line_and_only_an_add_fails_over_it() {
    let read = |config: &Config| {
        config.get("isGateway").flag()?;
        config.get("mtu").positive()
    };
    let overrides = load("[networks.a.bridge]\nmtu = 'big'\ndns.search = []", &[]).overrides;
    let good = list("a", json!({"mtu": 9}));
    let bad = list("a", json!({"isGateway": 1}));

    let refusal = |config| overrides.read("bridge", config, read).unwrap_err().message;
    assert!(refusal(&good).starts_with("f:2: mtu is \"big\": expected a whole number"));
    assert_eq!(refusal(&bad), "isGateway is 1: expected true or false");
    assert_eq!(overrides.read_leniently("bridge", &good, read), Ok(Some(9)));
}

#[test]
fn only_a_near_miss_in_a_list_is_a_misspelling() {
    let overrides = load("", &[]).overrides;
    let found = |entry| {
        Vec::from_iter((overrides.misspellings("bridge", &entry).into_iter()).map(|one| one.key))
    };
    let ipam = |kind| json!({"type": kind, "datadirr": "/"});

    assert_eq!(
        found(json!({"isGatway": 1, "ISGATEWAY": 1, "comment": 1, "capabilites": 1})),
        ["isGatway", "capabilites"]
    );
    assert_eq!(
        found(json!({"ipam": ipam("host-local")})),
        ["ipam.datadirr"]
    );
    assert_eq!(found(json!({"ipam": ipam("whereabouts")})), [""; 0]);
}

#[test]
fn the_file_under_var_is_read_unless_there_is_one_in_etc() {
    let files = ["/etc/holdfast/config.toml", "/var/etc/holdfast/config.toml"];
    for present in [&files[..], &files[1..]] {
        let read = |path: &Path| Ok(present.iter().any(|one| path == *one).then(Vec::new));
        let settings = Settings::from_parts([], read, PLUGINS);
        assert_eq!(
            (&*settings.file, settings.has_file),
            (Path::new(present[0]), true)
        );
    }
}
