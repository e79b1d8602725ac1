//! Text from a caller stays text: in paths, rule comments, `iptables-restore` input and on a
//! terminal. Each odd text is either refused or carried along, and means nothing either way.

use std::path::PathBuf;

use holdfast_integration::{Attachment, HOST_V4, Host, need, on_each_backend};

use crate::scene::{Chain, Job};

/// Each would make a file, a chain or a colour if something took it for more than text.
const ODD: [&str; 12] = [
    "../../stray",
    "/run/stray",
    "..",
    "a\n-N STRAY\n#",
    "a\nCOMMIT\n*filter\n:STRAY - [0:0]\n#",
    "a\" -j STRAY \"",
    "a -j STRAY",
    "-NSTRAY",
    "$(>/run/stray)",
    "a\"b'c\\",
    "\u{1b}[31mred",
    "%d{é}#*",
];

type Setter = fn(&mut Attachment, &str);

/// The ways in which a caller's text gets in.
const FIELDS: [(&str, Setter); 7] = [
    ("container ID", |a, text| a.id = text.into()),
    ("interface", |a, text| a.ifname = text.into()),
    ("CNI_ARGS", |a, text| {
        a.args = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=ns;K8S_POD_NAME={text}");
    }),
    ("network", |a, text| a.network.0["name"] = text.into()),
    ("bridge", |a, text| set(a, "bridge", "bridge", text)),
    ("admin chain", |a, text| {
        set(a, "firewall", "iptablesAdminChainName", text)
    }),
    ("mark chain", |a, text| {
        set(a, "portmap", "externalSetMarkChain", text)
    }),
];

fn set(attachment: &mut Attachment, plugin: &str, key: &str, text: &str) {
    attachment.network = attachment.network.clone().set(plugin, key, text);
}

fn assert_nothing_strayed(host: &Host) {
    let homes = [
        "/var/lib/cni/holdfast",
        "/var/lib/cni/networks",
        "/run/holdfast",
        "/run/netns",
    ];
    let files = [host.files("/var/lib"), host.files("/run")].concat();
    let is_astray = |file: &PathBuf| {
        let is_named = file.iter().any(|part| part == "stray");
        let is_at_home = homes.iter().any(|home| file.starts_with(home));
        is_named || (file.starts_with("/var/lib") && !is_at_home)
    };
    assert_eq!(files.into_iter().find(is_astray), None);
    let rules = host.iptables_rules();
    let obeys = |rule: &&String| rule.contains(" :STRAY ") || rule.ends_with(" -j STRAY");
    assert_eq!(rules.iter().find(obeys), None);
}

fn odd_text_is_refused_or_means_nothing(host: Host) {
    let web = host.container("web");
    web.serve(80);
    for (index, (field, put)) in FIELDS.into_iter().enumerate() {
        for text in ODD {
            let network = Chain::Last.network(1);
            let mut attachment = Job::new(&network, "web", 8080).attachment;
            put(&mut attachment, text);
            let outcome = host.add(&mut attachment);
            println!("{field} {text:?}: {:?}", outcome.as_ref().err());
            match outcome {
                Ok(_) => {
                    host.outside().assert_reaches((HOST_V4, 8080), "web");
                    host.check(&attachment).unwrap();
                    assert_nothing_strayed(&host);
                    assert_saved_rules_load(&host);
                    host.del(&attachment.bare()).unwrap();
                }
                Err(error) => {
                    assert_ne!(error.code, 0, "a crash");
                    assert!(!error.to_string().contains('\u{1b}'), "a raw escape");
                    // An identity that ADD cannot have accepted may be refused here too.
                    let deleted = host.del(&attachment);
                    assert!(
                        deleted.is_ok() || index < 2 || field == "network",
                        "{deleted:?}"
                    );
                }
            }
            // The next bridge has the same subnet.
            if field == "bridge" {
                delete_bridges(&host);
            }
        }
        delete_bridges(&host);
        assert_nothing_strayed(&host);
        host.assert_clean();
    }
}

fn delete_bridges(host: &Host) {
    for bridge in host.ip("link show type bridge") {
        let name = bridge["ifname"].as_str().unwrap();
        let deleted = host
            .command("ip")
            .args(["link", "delete", "dev", name])
            .status();
        assert!(deleted.unwrap().success());
    }
}

/// A host that saves its rules reads our comments back as input.
fn assert_saved_rules_load(host: &Host) {
    host.sh("iptables-save | iptables-restore --test
             if nft list table ip holdfast > /run/saved; then
               unshare --net nft --check --file /run/saved
             fi");
}

on_each_backend!(odd_text_is_refused_or_means_nothing);

#[test]
fn the_command_prints_no_control_character_from_a_caller() {
    let host = need!(Host::new());
    let mut job = Job::new(&Chain::Last.network(1), "web", 8080);
    job.attachment.args =
        "IgnoreUnknown=1;K8S_POD_NAMESPACE=\u{9b}2J;K8S_POD_NAME=marker\u{1b}]0;x\u{7}\r".into();
    let web = job.start(&host);
    host.flush_firewall();
    web.container.sh("exec ip -4 address flush scope global");

    let mut printed = String::new();
    for arguments in [
        "ls",
        "show web",
        "doctor",
        "repair --dry-run",
        "log",
        "metrics",
    ] {
        let output = host.try_sh(&format!("exec holdfast {arguments} 2>&1"));
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(
            !text.contains(|c: char| c.is_control() && c != '\n'),
            "{arguments}: {text:?}"
        );
        printed += &text;
    }
    assert!(
        printed.contains("marker"),
        "the pod's name is never shown: {printed}"
    );
}
