//! Journals of format 1, as the first release wrote them. Every later release must open them.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs};

use attachment::Record;
use holdfast_integration::{Attachment, HOST_V4, Host, Network, STATE_DIR, need, tools};
use journal::{RealDisk, Store};
use serde_json::{Value, json};

use crate::scene::{Chain, Job};

/// Between them, these fill every part of a record.
fn subjects() -> [(&'static str, Job); 4] {
    let job = |attachment: Attachment| Job {
        attachment: attachment.port(8080, 80),
        port: 8080,
    };
    let elaborate = Network::bridged("elaborate", &["10.1.0.0/24", "fd00::/64"])
        .set("bridge", "mtu", 1400)
        .set("bridge", "hairpinMode", true)
        .set("bridge", "macspoofchk", true)
        .set(
            "bridge",
            "dns",
            json!({"nameservers": ["10.1.0.1"], "search": ["example.org"]}),
        )
        .set(
            "bridge",
            "ipam.routes",
            json!([{"dst": "10.2.0.0/16", "gw": "10.1.0.9", "priority": 7}]),
        )
        .set("bridge", "ipam.stickyBy", json!(["K8S_POD_NAME"]))
        .set("firewall", "ingressPolicy", "same-bridge")
        .then(json!({"type": "checkpoint", "repair": true}));
    let elaborate = Attachment::new(&elaborate, "web")
        .arg("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=web")
        .mapping("sctp", &HOST_V4.to_string(), 9000, 90);
    let on_iptables = Network::bridged("classic", &["10.1.0.0/24"])
        .set("bridge", "ipMasqBackend", "iptables")
        .set("portmap", "markMasqBit", 5)
        .set("portmap", "masqAll", true)
        .set("portmap", "conditionsV4", json!(["!", "-s", "10.9.0.0/16"]));
    [
        ("nomad", job(Attachment::nomad("web"))),
        ("checkpoint-last", job(elaborate)),
        (
            "checkpoint-around",
            Job::new(&Chain::Around.network(9), "web", 8080),
        ),
        ("iptables", job(Attachment::new(&on_iptables, "web"))),
    ]
}

fn path(name: &str) -> PathBuf {
    tools::workspace().join(format!(
        "integration/fixtures/journal/format-1/{name}.jsonl"
    ))
}

fn fixture(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap()
}

/// A journal's record, as this release understands it and as plain JSON.
fn open(text: &str) -> (Record, Value) {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("attachments")).unwrap();
    fs::write(root.path().join("attachments/it.jsonl"), text).unwrap();
    let store = Store::new(RealDisk, root.path().into());
    let (journal, record) = store.open("it").unwrap();
    assert!(!journal.is_damaged());
    (record.unwrap(), store.open("it").unwrap().1.unwrap())
}

/// Each value that is neither an object, a list nor `null`, with the keys that lead to it.
fn leaves(value: &Value, keys: &str) -> BTreeSet<(String, String)> {
    match value {
        Value::Null => BTreeSet::new(),
        Value::Array(items) => items.iter().flat_map(|item| leaves(item, keys)).collect(),
        Value::Object(members) => members
            .iter()
            .flat_map(|(key, member)| leaves(member, &format!("{keys}.{key}")))
            .collect(),
        leaf => BTreeSet::from([(keys.to_owned(), leaf.to_string())]),
    }
}

#[test]
fn every_fixture_opens_whole() {
    for (name, _) in subjects() {
        let (record, stored) = open(&fixture(name));
        let (stored, understood) = (leaves(&stored, name), leaves(&json!(record), name));
        let lost: Vec<_> = stored.difference(&understood).collect();
        assert!(lost.is_empty(), "{lost:#?}");
    }
}

#[test]
fn a_container_in_a_fixture_comes_back_as_it_was() {
    for (name, job) in subjects() {
        let host = need!(Host::new());
        let text = fixture(name);
        let (record, stored) = open(&text);
        host.write(
            format!("{STATE_DIR}/attachments/{}.jsonl", record.id.key()),
            &text,
        );

        let web = job.start(&host);
        let result = web.job.attachment.added();
        assert_eq!(result.addresses(), record.addresses(), "{name}");
        assert_eq!(stored["interface"]["mac"], result.mac(), "{name}");
        web.assert_published(&host);
        web.job.del(&host);
        host.assert_clean();
    }
}

/// The journal of a job that is second on its network, loses its port and is then seen dead.
fn record_anew(mut host: Host, job: &Job) -> String {
    let other = |id: &str| {
        let mut other = job.clone();
        other.attachment = Attachment::new(&job.attachment.network, id).port(8080, 80);
        other
    };
    other("elder").start(&host);
    let journal = job.clone().start(&host).job.journal(&host);
    other("usurper").start(&host);
    host.reboot();
    other("latecomer").start(&host);
    host.read(journal)
}

/// Until format 1 is released, `HOLDFAST_FIXTURES=rewrite` takes what is written as the new
/// fixtures. After that they never change: a new format gets a directory of its own.
#[test]
fn the_fixtures_have_every_key_that_is_written() {
    for (name, job) in subjects() {
        let written = record_anew(need!(Host::new()), &job);
        if env::var_os("HOLDFAST_FIXTURES").is_some_and(|value| value == "rewrite") {
            fs::write(path(name), &written).unwrap();
        }
        let keys = |text: &str| -> BTreeSet<String> {
            let leaves = leaves(&open(text).1, name).into_iter();
            leaves.map(|(keys, _)| keys).collect()
        };
        let (written, kept) = (keys(&written), keys(&fixture(name)));
        let new: Vec<_> = written.difference(&kept).collect();
        assert!(new.is_empty(), "the format has changed: {new:#?}");
    }
}
