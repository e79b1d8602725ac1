//! What a newer release wrote in a journal is kept, or the journal is refused and left as it is.
//!
//! These tests edit whatever format the plugins write, by the framing that all formats share.

use std::path::PathBuf;

use holdfast_integration::*;
use serde_json::{Map, Value, json};

use crate::support::*;

const IO_FAILURE: u64 = 5;

/// The journal of a host's only attachment.
struct Journal(PathBuf);

impl Journal {
    fn on(host: &Host) -> Self {
        let [path] = host.journals().try_into().expect("one journal");
        Self(path)
    }

    fn text(&self, host: &Host) -> String {
        host.read(&self.0)
    }

    fn entries(&self, host: &Host) -> Vec<Value> {
        let entry = |line| serde_json::from_str::<Value>(line).unwrap()["entry"].take();
        self.text(host).lines().map(entry).collect()
    }

    fn record(&self, host: &Host) -> Value {
        let entries = self.entries(host);
        let changes = entries.iter().filter_map(|entry| entry["set"].as_object());
        changes.flat_map(Map::clone).collect()
    }

    fn append(&self, host: &Host, entry: &Value) {
        host.write(&self.0, self.text(host) + &line(&entry.to_string()));
    }

    /// Replaces text in each entry, and corrects the checksums.
    fn replace(&self, host: &Host, old: &str, new: &str) {
        assert!(self.text(host).contains(old), "no {old} in the journal");
        let edit = |entry: Value| line(&entry.to_string().replace(old, new));
        let text: String = self.entries(host).into_iter().map(edit).collect();
        host.write(&self.0, text);
    }
}

fn line(entry: &str) -> String {
    format!("{{\"crc32\":\"{:08x}\",\"entry\":{entry}}}\n", crc32(entry))
}

fn crc32(text: &str) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0xedb8_8320);
    !text
        .bytes()
        .fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(byte), shift))
}

#[test]
fn a_member_that_this_release_does_not_know_is_kept() {
    let mut host = need!(Host::new());
    let web = host.launch(publishing(&ipv4(), "web"));
    let journal = Journal::on(&host);
    let novelty = json!({"colour": "teal", "sizes": [1, 2]});
    journal.append(&host, &json!({"set": {"novelty": novelty}}));
    let assert_kept = |host: &Host, after: &str| {
        assert_eq!(journal.record(host)["novelty"], novelty, "after {after}");
    };

    host.check_only(&web.attachment).unwrap();
    host.attach(web.attachment.clone());
    assert_kept(&host, "a repeated ADD");

    // A journal that has grown long is written anew.
    let has_shrunk = (9000..9100).any(|port| {
        let length = journal.entries(&host).len();
        let changed = web.attachment.clone().port(port, SERVED_PORT);
        host.run(&host.call("portmap", Verb::Add, &changed))
            .unwrap();
        journal.entries(&host).len() < length
    });
    assert!(has_shrunk);
    assert_kept(&host, "compaction");

    host.launch(publishing(&ipv4(), "usurper"));
    assert_kept(&host, "the loss of a port");

    host.reboot();
    let web = host.launch(web.attachment);
    assert_kept(&host, "a reboot");
    host.assert_works(&web);

    host.del(&web.attachment).unwrap();
    assert!(!host.journals().contains(&journal.0));
}

/// Asserts that once `edit` has changed a live container's journal, nothing writes to it.
fn assert_refused_and_left_alone(edit: impl FnOnce(&Host, &Journal)) {
    let mut host = need!(Host::new());
    let web = host.launch(publishing(&ipv4(), "web"));
    let journal = Journal::on(&host);
    edit(&host, &journal);
    let text = journal.text(&host);

    let add = host.add(&mut web.attachment.clone()).map(drop);
    assert_eq!(journal.text(&host), text, "ADD wrote to it");
    for outcome in [add, host.check_and_repair(&web.attachment)] {
        let error = outcome.unwrap_err();
        assert_eq!(error.code, IO_FAILURE, "{error}");
        error.assert_mentions(&["newer"]);
    }
    host.try_sh("holdfast repair || true; holdfast gc");
    assert_eq!(journal.text(&host), text, "the command wrote to it");
    host.assert_works(&web);

    host.reboot();
    let newcomer = host.launch(publishing(&ipv4(), "newcomer"));
    host.try_sh("exec holdfast gc");
    host.assert_works(&newcomer);
    host.del(&web.attachment).unwrap();
    assert_eq!(
        journal.text(&host),
        text,
        "it did not outlast a reboot and DEL"
    );
}

#[test]
fn a_value_that_this_release_does_not_know_is_refused_as_newer() {
    assert_refused_and_left_alone(|host, journal| journal.replace(host, "\"tcp\"", "\"dccp\""));
}

#[test]
fn a_kind_of_entry_that_this_release_does_not_know_is_refused_as_newer() {
    assert_refused_and_left_alone(|host, journal| journal.append(host, &json!({"merge": {}})));
}

#[test]
fn a_member_of_another_type_is_refused_as_newer() {
    assert_refused_and_left_alone(|host, journal| {
        journal.append(host, &json!({"set": {"placement": ["here", "there"]}}));
    });
}

#[test]
fn an_unknown_member_deep_in_the_record_is_kept_or_refused() {
    for known in ["\"boot_id\":", "\"host_port\":", "\"ifname\":"] {
        let host = need!(Host::new());
        let web = host.launch(publishing(&ipv4(), "web"));
        let journal = Journal::on(&host);
        journal.replace(&host, known, &format!("\"novelty\":1,{known}"));
        let count = || journal.record(&host).to_string().matches("novelty").count();
        let before = count();

        if let Err(error) = host.add(&mut web.attachment.clone()) {
            error.assert_mentions(&["newer"]);
        }

        assert_eq!(count(), before, "beside {known}");
        host.assert_works(&web);
    }
}

#[test]
fn the_same_line_with_a_bad_checksum_is_only_damage() {
    let host = need!(Host::new());
    let web = host.launch(publishing(&ipv4(), "web"));
    let journal = Journal::on(&host);
    let damaged = line(r#"{"merge":{}}"#).replace("merge", "marge");
    host.write(&journal.0, journal.text(&host) + &damaged);

    let again = host.attach(web.attachment.clone());

    assert_eq!(again.added(), web.result());
    assert!(!journal.text(&host).contains("marge"));
}
