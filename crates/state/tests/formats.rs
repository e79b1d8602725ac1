//! Every released journal opens whole, and what this release does not know is kept or refused.

use std::fs;
use std::path::{Path, PathBuf};

use holdfast_state::RecordFile;
use journal::{Error, RealDisk, Store};
use model::{Part, Record};
use serde_json::{Value, json};
use tempfile::TempDir;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const NAME: &str = "it";

/// A state directory with one journal.
struct State(TempDir);

impl State {
    fn with(fixture: &Path) -> Outcome<Self> {
        let state = Self(tempfile::tempdir()?);
        fs::create_dir(state.0.path().join("attachments"))?;
        fs::copy(fixture, state.file())?;
        Ok(state)
    }

    fn file(&self) -> PathBuf {
        self.0.path().join(format!("attachments/{NAME}.jsonl"))
    }

    fn store(&self) -> Store {
        Store::new(RealDisk, self.0.path().into())
    }

    fn record(&self) -> Outcome<Record> {
        Ok(RecordFile::open(&self.store(), NAME)?
            .1
            .ok_or("no record")?)
    }

    fn members(&self) -> Outcome<Value> {
        Ok(serde_json::to_value(self.store().open(NAME)?.members())?)
    }

    fn write(&self, record: &Record) -> Outcome {
        Ok(RecordFile::open(&self.store(), NAME)?.0.write(record)?)
    }

    /// Appends an entry, as another release might.
    fn set(&self, members: &Value) -> Outcome {
        let entry = json!({"set": members}).to_string();
        let checksum = crc32fast::hash(entry.as_bytes());
        let line = format!("{{\"crc32\":\"{checksum:08x}\",\"entry\":{entry}}}\n");
        Ok(fs::write(
            self.file(),
            fs::read_to_string(self.file())? + &line,
        )?)
    }
}

fn fixtures(format: u64) -> Outcome<Vec<State>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../integration/fixtures/journal");
    let files = fs::read_dir(root.join(format!("format-{format}")))?;
    let states = files
        .map(|file| State::with(&file?.path()))
        .collect::<Outcome<Vec<_>>>()?;
    assert!(!states.is_empty());
    Ok(states)
}

#[test]
fn a_format_1_record_keeps_each_of_its_parts() -> Outcome {
    for state in fixtures(1)? {
        let (old, record) = (state.members()?, state.record()?);
        for (member, part) in [
            ("leases", Part::Leases),
            ("interface", Part::Interface),
            ("forwarding", Part::Forwarding),
            ("ports", Part::Ports),
            ("checkpoint", Part::FinalResult),
        ] {
            assert_eq!(
                old.get(member).is_some(),
                record.has(part),
                "{member} of {old}"
            );
        }
        let at = |pointer| old.pointer(pointer).cloned().unwrap_or_default();
        let count = |pointer| at(pointer).as_array().map_or(0, Vec::len);
        let spec = record.spec();
        assert_eq!(json!(record.id.container), at("/id/container"));
        assert_eq!(
            json!(record.leases().map(|one| &one.addresses)),
            at("/leases/addresses")
        );
        assert_eq!(json!(spec.container_mac()), at("/interface/mac"));
        assert_eq!(
            json!(spec.host_end().map(|(name, _)| name)),
            at("/interface/host_name")
        );
        assert_eq!(json!(spec.bridge()), at("/interface/settings/bridge"));
        assert_eq!(spec.container_networks().len(), count("/interface/ips"));
        assert_eq!(
            spec.masquerade.is_some(),
            !at("/interface/masquerade").is_null()
        );
        assert_eq!(
            spec.external_ipam.is_some(),
            !at("/interface/ipam").is_null()
        );
        assert_eq!(
            spec.ports.first().map_or(0, |one| one.mappings.len()),
            count("/ports/mappings")
        );
        assert_eq!(record.displaced.len(), count("/displaced"));
        assert_eq!(
            record.chains.first().map_or(0, |one| one.calls.len()),
            count("/chains/0/steps")
        );
    }
    Ok(())
}

#[test]
fn reading_changes_nothing_and_the_first_write_migrates() -> Outcome {
    for state in fixtures(1)?.into_iter().chain(fixtures(2)?) {
        let bytes = fs::read(state.file())?;
        let record = state.record()?;
        assert_eq!(fs::read(state.file())?, bytes);

        state.write(&record)?;
        let (file, again) = RecordFile::open(&state.store(), NAME)?;
        assert_eq!(
            (file.journal.format(), again),
            (journal::FORMAT, Some(record))
        );
    }
    Ok(())
}

#[test]
fn a_record_of_format_2_or_3_is_written_just_as_it_was_read() -> Outcome {
    let stacked = r#"{"stacked":{"parent":"eth0","parent_side":"host","stacking":{"macvlan":"vepa"},"broadcast_queue":100}}"#;
    let link = r#"{"link":{"driver":"macvlan","parent":["eth0","host"],"options":{"bcqueuelen":"100","mode":"vepa"}}}"#;
    for state in fixtures(2)?.into_iter().chain(fixtures(3)?) {
        let members = state.members()?.to_string().replace(stacked, link);
        state.write(&state.record()?)?;
        assert_eq!(state.members()?.to_string(), members);
    }
    Ok(())
}

#[test]
fn an_unknown_member_outlasts_a_migration_and_a_change() -> Outcome {
    for state in fixtures(1)?.into_iter().chain(fixtures(2)?) {
        state.set(&json!({"later": [1, 2]}))?;
        let mut record = state.record()?;
        record.forget(&[Part::Ports]);
        state.write(&record)?;
        assert_eq!(state.members()?.get("later"), Some(&json!([1, 2])));
    }
    Ok(())
}

/// Sets `members` in each fixture of a format, and asserts that it is then refused.
fn assert_taken_for_newer(format: u64, members: &Value) -> Outcome {
    for state in fixtures(format)? {
        state.set(members)?;
        let opened = RecordFile::open(&state.store(), NAME);
        assert!(
            matches!(opened, Err(Error::NewerFormat { .. })),
            "{members}"
        );
    }
    Ok(())
}

#[test]
fn a_member_that_only_format_2_has_is_refused_in_format_1() -> Outcome {
    for members in [json!({"plugin.later": 1}), json!({"claimed": 1})] {
        assert_taken_for_newer(1, &members)?;
    }
    Ok(())
}

#[test]
fn an_unknown_edit_or_field_means_a_newer_format() -> Outcome {
    let id = json!({"network": "a", "container": "b", "ifname": "c", "later": 1});
    let link = json!({"link": {"driver": "later", "parent": null, "options": {}}});
    for members in [
        json!({"plugin.later": {"place": 9, "edits": ["later"]}}),
        json!({"plugin.later": {"place": 9, "edits": [{"make": ["container", link]}]}}),
        json!({"id": id}),
    ] {
        assert_taken_for_newer(3, &members)?;
        assert_taken_for_newer(2, &members)?;
    }
    Ok(())
}
