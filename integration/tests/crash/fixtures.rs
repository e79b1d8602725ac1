//! Journals of format 1, as 0.1.0 wrote them. Every later release must open them.

use std::fs;
use std::net::IpAddr;

use holdfast_integration::subjects::Subject;
use holdfast_integration::*;
use serde_json::{Map, Value, json};

use crate::sweep::{Axe, SAMPLE, sweep};

for_each_subject!(
    the_container_is_listed_and_comes_back_as_it_was,
    del_needs_nothing_but_the_journal,
);

/// What a fixture says, read by the rules of `docs/journal.md` and with none of Holdfast's code.
struct Fixture {
    text: String,
    record: Value,
}

impl Fixture {
    fn of(subject: Subject) -> Self {
        let name = subject.name();
        let path = format!("integration/fixtures/journal/format-1/{name}.jsonl");
        let text = fs::read_to_string(tools::workspace().join(path)).unwrap();
        let mut members = Map::new();
        for line in text.lines() {
            let line: Value = serde_json::from_str(line).unwrap();
            members.extend(
                line["entry"]["set"]
                    .as_object()
                    .cloned()
                    .unwrap_or_default(),
            );
        }
        let record = members.into();
        Self { text, record }
    }

    /// Puts it among the host's journals, as if an earlier boot had left it.
    fn install(&self, host: &Host) {
        let network = self.record["id"]["network"].as_str().unwrap();
        let digest = |text: String| host.sh(&format!("printf %s {text} | sha512sum"));
        let chains = digest(format!("{network}web"));
        let identity = digest(format!("{network}/web/eth0"));
        let key = format!("{}{}", &chains[..24], &identity[..8]);
        host.write(format!("{STATE_DIR}/attachments/{key}.jsonl"), &self.text);
    }

    fn addresses(&self) -> Vec<IpAddr> {
        let targets = self.record["ports"]["targets"].as_array().unwrap().iter();
        let address = |target: &Value| target.as_str()?.split('/').next()?.parse().ok();
        targets.map(|target| address(target).unwrap()).collect()
    }

    fn mac(&self) -> String {
        match self.record["interface"]["mac"].as_str() {
            Some(mac) => mac.to_owned(),
            None => {
                let result = CniResult(self.record["checkpoint"]["result"].clone());
                result.mac().to_owned()
            }
        }
    }

    #[track_caller]
    fn assert_listed_as_dead(&self, host: &Host) {
        let listed: Vec<Value> = serde_json::from_str(&host.sh("exec holdfast ls --json")).unwrap();
        let [listed] = &listed[..] else {
            panic!("not one attachment: {listed:#?}");
        };
        assert_eq!(listed["state"], "dead");
        assert_eq!(listed["network"], self.record["id"]["network"]);
        assert_eq!(listed["netns"], self.record["placement"]["sandbox"]);
        assert_eq!(listed["addresses"], json!(self.addresses()));
        assert_eq!(
            mappings(&listed["ports"]),
            mappings(&self.record["ports"]["mappings"])
        );
        let metrics = host.sh("exec holdfast metrics");
        assert!(
            metrics.contains("holdfast_damaged_journals 0\n"),
            "{metrics}"
        );
    }
}

fn mappings(list: &Value) -> Vec<String> {
    let keys = ["protocol", "host_ip", "host_port", "container_port"];
    let describe = |mapping: &Value| keys.map(|key| mapping[key].to_string()).join(" ");
    let mut mappings: Vec<_> = list.as_array().unwrap().iter().map(describe).collect();
    mappings.sort();
    mappings
}

fn the_container_is_listed_and_comes_back_as_it_was(subject: Subject) {
    let host = need!(subject.host_options().start());
    let _firewalld = need!(subject.prepare(&host));
    let fixture = Fixture::of(subject);
    fixture.install(&host);
    fixture.assert_listed_as_dead(&host);

    if !subject.suits_the_kernel(&host) {
        let _container = host.container("web");
        let refusal = host.add(&mut subject.attachment()).unwrap_err();
        refusal.assert_mentions(&["CONFIG_BRIDGE_VLAN_FILTERING"]);
        return fixture.assert_listed_as_dead(&host);
    }
    assert_comes_back(&host, subject, &fixture);
}

#[test]
fn a_killed_add_that_migrates_the_journal_loses_nothing() {
    need!(Host::new());
    let subjects = [
        Subject::Nomad,
        Subject::CheckpointLast,
        Subject::CheckpointAround,
    ];
    sweep(&subjects, SAMPLE, |&subject, axe: &mut Axe| {
        let host = subject.host_options().start().unwrap();
        let fixture = Fixture::of(subject);
        fixture.install(&host);
        let container = host.container("web");
        let mut attachment = subject.attachment().in_netns(&container.path());

        let outcome = host.add_with(&mut attachment, |call: &Call| axe.launch(call));
        axe.spared(outcome.map(drop));
        container.destroy();

        assert_comes_back(&host, subject, &fixture);
    });
}

#[track_caller]
fn assert_comes_back(host: &Host, subject: Subject, fixture: &Fixture) {
    let web = host.launch(subject.attachment());

    assert_eq!(web.result().addresses(), fixture.addresses());
    if subject.keeps_its_mac() {
        assert_eq!(web.result().mac(), fixture.mac());
    }
    if let Some(name) = fixture.record["interface"]["host_name"].as_str() {
        assert_eq!(web.result().host_veth(), name);
    }
    Subject::assert_published(host, &web);
    host.check_only(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

fn del_needs_nothing_but_the_journal(subject: Subject) {
    let host = need!(subject.host_options().start());
    let _firewalld = need!(subject.prepare(&host));
    let fixture = Fixture::of(subject);
    fixture.install(&host);
    fixture.assert_listed_as_dead(&host);

    host.del(&subject.attachment().bare()).unwrap();

    host.assert_clean();
}

#[test]
fn gc_sends_del_to_each_foreign_plugin_with_the_input_that_it_had() {
    let cases = [
        (
            Subject::DelegatedIpam,
            "static",
            "/ipam/addresses/0/address",
            json!("10.1.0.7/24"),
        ),
        (
            Subject::WrappedForeign,
            "ptp",
            "/ipam/subnet",
            json!("10.1.0.0/24"),
        ),
        (
            Subject::WrappedForeign,
            "bandwidth",
            "/runtimeConfig/bandwidth/egressRate",
            json!(8_000_000),
        ),
        (
            Subject::WrappedTail,
            "tuning",
            "/sysctl/net.core.somaxconn",
            json!("77"),
        ),
    ];
    for (subject, plugin, pointer, value) in cases {
        let host = need!(Host::new());
        need!(subject.prepare(&host));
        host.install_script(plugin, "cat > /run/input-$CNI_COMMAND-$CNI_CONTAINERID");
        Fixture::of(subject).install(&host);

        host.sh("exec holdfast gc");

        let input: Value = serde_json::from_str(&host.read("/run/input-DEL-web")).unwrap();
        assert_eq!(input.pointer(pointer), Some(&value), "{plugin}: {input}");
        host.assert_clean();
    }
}
