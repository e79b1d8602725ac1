//! What `holdfast config` and `doctor` say of the settings.

use holdfast_integration::*;
use serde_json::{Value, json};

#[test]
fn config_prints_what_is_in_force_and_where_it_comes_from() {
    let host = need!(Host::options().env("HOLDFAST_TIMEOUT", "9").start());
    host.write(
        SETTINGS_FILE,
        "backend = 'iptables'
         timeout = 5
         [networks.nomad.bridge]
         mtu = 1400
         ipMasqExclude = ['10.0.0.0/8']
         [networks.'*'.firewall]
         allowPublishedPorts = true",
    );

    let expected = r#"Settings file: /run/host/config.toml

SETTING    FROM              VALUE
backend    line 1            "iptables"
repair     default           for Nomad, or as checkpoint says
state_dir  default           "/var/lib/cni/holdfast"
timeout    HOLDFAST_TIMEOUT  9

bridge on the network nomad
mtu            line 4  1400
ipMasqExclude  line 5  ["10.0.0.0/8"]

firewall on every network
allowPublishedPorts  line 7  true

The variables are this shell's. The runtime and `watch` may have others.
"#;
    assert_eq!(host.sh("exec holdfast config"), expected);
    let report: Value = serde_json::from_str(&host.sh("exec holdfast config --json")).unwrap();
    assert_eq!(
        [&report["settings"][3], &report["overrides"][0]],
        [
            &json!({"key": "timeout", "value": 9, "variable": "HOLDFAST_TIMEOUT", "line": null}),
            &json!({
                "network": "nomad", "plugin": "bridge", "key": "mtu", "value": 1400,
                "variable": null, "line": 4,
            }),
        ]
    );
}

#[test]
fn config_names_every_mistake_and_fails_only_over_those_that_fail_an_add() {
    let host = need!(Host::options().env("HOLDFAST_BACKEN", "iptables").start());
    let text = host.sh("exec holdfast config");
    assert!(text.contains("(there is none)") && text.contains("did you mean HOLDFAST_BACKEND?"));
    host.write(SETTINGS_FILE, "timeuot = 5\nnetworks.nomad.bridge.mtu = 14");

    let output = host.try_sh("exec holdfast config");

    assert_eq!(output.status.code(), Some(1));
    let text = String::from_utf8_lossy(&output.stdout);
    for words in [
        ":1: timeuot is no setting: did you mean timeout?",
        ":2: mtu is 14: expected at least 68",
    ] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn doctor_names_a_mistake_in_the_file_once_however_many_lists_it_fails() {
    let host = need!(Host::new());
    for name in ["one", "two"] {
        let list = json!({"cniVersion": "1.0.0", "name": name, "plugins": [{"type": "bridge"}]});
        host.write(format!("{SCRATCH}/{name}.conflist"), list.to_string());
    }
    host.write(SETTINGS_FILE, "networks.'*'.bridge.mtu = 'big'");

    let errors = host.findings("error");

    let kinds: Vec<_> = errors.iter().map(|error| &error["kind"]).collect();
    assert_eq!(kinds, ["unavailable"], "{errors:#?}");
    assert!(
        errors[0].to_string().contains("config.toml:1"),
        "{errors:#?}"
    );
}

#[test]
fn doctor_warns_of_a_misspelt_variable_and_of_a_misspelt_key_in_a_list() {
    let options = Host::options().env("HOLDFAST_BACKEN", "iptables");
    let host = need!(options.env("HOLDFAST_SERVICE_HOST", "10.96.0.7").start());
    let bridge = json!({"type": "bridge", "isGatway": true, "owner": "team"});
    let list = json!({"cniVersion": "1.0.0", "name": "net", "plugins": [bridge]});
    host.write(format!("{SCRATCH}/net.conflist"), list.to_string());

    let warnings = host.findings("warning");

    let details: Vec<_> = warnings.iter().map(|one| &one["details"]).collect();
    assert_eq!(
        details,
        [
            &json!([
                "HOLDFAST_BACKEN is no setting, and is ignored: did you mean HOLDFAST_BACKEND?"
            ]),
            &json!(["plugins[0].isGatway is no key: did you mean isGateway?"]),
        ]
    );
    assert!(host.findings("error").is_empty());
}
