//! The journal on a disk that loses, tears, reorders and zeroes whatever was not synced.
//!
//! A record is always one that was written, and never older than the last that was committed.
#![cfg(test)]

mod simulated;

use std::collections::BTreeSet;

use holdfast_journal::{Journal, Members, Store};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde::{Deserialize, Serialize};

use simulated::{Fault, Ignored, SimulatedDisk};

const NAMES: [&str; 2] = ["first", "second"];

/// Its members change at different rates, so entries replayed with a gap make no valid record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Record {
    serial: u32,
    slow: u32,
    sometimes: Option<String>,
}

impl Record {
    fn number(serial: u32) -> Self {
        let sometimes = (serial % 5 < 2).then(|| format!("\"é\n{}", serial / 5));
        Self {
            serial,
            slow: serial / 3,
            sometimes,
        }
    }

    fn of(members: &Members) -> Option<Self> {
        let json = serde_json::to_string(members).unwrap();
        (!members.is_empty()).then(|| serde_json::from_str(&json).unwrap())
    }

    fn members(&self) -> Members {
        serde_json::from_str(&serde_json::to_string(self).unwrap()).unwrap()
    }
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Write,
    /// As a retry does: what is there is written again.
    Repeat,
    Commit,
    Remove,
}

#[derive(Clone, Debug)]
enum Event {
    /// One process opens a journal, and goes on past any error.
    Process {
        journal: usize,
        actions: Vec<Action>,
        fault: Fault,
    },
    PowerCut,
}

type Verdict = Result<(), String>;

struct World {
    disk: SimulatedDisk,
    store: Store<SimulatedDisk>,
    /// For each journal, what a power cut may leave.
    may_survive: [BTreeSet<Option<Record>>; NAMES.len()],
    serial: u32,
}

impl World {
    fn new(seed: u64, ignored: Ignored) -> Self {
        let disk = SimulatedDisk::new(seed, ignored);
        Self {
            store: Store::new(disk.clone(), "/var/lib/cni/holdfast".into()),
            disk,
            may_survive: NAMES.map(|_| BTreeSet::from([None])),
            serial: 0,
        }
    }

    fn current(&self, index: usize) -> Option<Record> {
        Record::of(
            self.disk
                .peek(|| self.store.open(NAMES[index]).unwrap())
                .members(),
        )
    }

    fn live_through(&mut self, history: &[Event]) -> Verdict {
        history.iter().try_for_each(|event| match event {
            Event::Process {
                journal,
                actions,
                fault,
            } => self.run(*journal, actions, *fault),
            Event::PowerCut => self.cut_power(),
        })
    }

    fn run(&mut self, index: usize, actions: &[Action], fault: Fault) -> Verdict {
        self.disk.set_fault(fault);
        let Ok(mut journal) = self.store.open(NAMES[index]) else {
            return self
                .disk
                .has_faulted()
                .then_some(())
                .ok_or("cannot open".into());
        };
        actions
            .iter()
            .try_for_each(|&action| self.act(index, &mut journal, action))
    }

    fn act(
        &mut self,
        index: usize,
        journal: &mut Journal<SimulatedDisk>,
        action: Action,
    ) -> Verdict {
        let before = self.current(index);
        let (outcome, wanted) = match (action, &before) {
            (Action::Write, _) | (Action::Repeat, None) => {
                self.serial += 1;
                let record = Record::number(self.serial);
                (journal.write(record.members()), Some(record))
            }
            (Action::Repeat, Some(record)) => (journal.write(record.members()), before.clone()),
            (Action::Commit, Some(_)) => (journal.commit(), before.clone()),
            (Action::Commit, None) => return Ok(()),
            (Action::Remove, _) => (journal.remove(), None),
        };
        let after = self.current(index);
        match outcome {
            Err(error) if !self.disk.has_faulted() => return Err(format!("{action:?}: {error}")),
            Err(_) if after == before => {}
            _ if after != wanted => {
                return Err(format!("{action:?} made {before:?} into {after:?}"));
            }
            Ok(()) if matches!(action, Action::Commit) => self.may_survive[index].clear(),
            _ => {}
        }
        self.may_survive[index].insert(wanted);
        Ok(())
    }

    fn cut_power(&mut self) -> Verdict {
        self.disk.cut_power();
        let listed = self.disk.peek(|| self.store.names().unwrap());
        for (index, name) in NAMES.into_iter().enumerate() {
            let survivor = self.current(index);
            let allowed = &mut self.may_survive[index];
            if !allowed.contains(&survivor) {
                return Err(format!(
                    "the power cut left {survivor:?}, not one of {allowed:?}"
                ));
            }
            if survivor.is_some() && !listed.iter().any(|listed| listed == name) {
                return Err(format!("{name} is not listed"));
            }
            *allowed = BTreeSet::from([survivor]);
        }
        Ok(())
    }
}

fn faultless(actions: &[Action]) -> Event {
    Event::Process {
        journal: 0,
        actions: actions.to_vec(),
        fault: Fault::None,
    }
}

/// Strikes each operation of a journal's life in turn. The power then fails, at once or after a
/// retry.
fn strike_each_operation(fault: fn(usize) -> Fault, ignored: Ignored) -> Verdict {
    use Action::{Commit, Remove, Repeat, Write};
    // Enough writes for the file to be compacted.
    let life = [
        &[Write, Commit][..],
        &[Write; 31],
        &[Commit, Remove, Write, Commit],
    ]
    .concat();
    for operation in 0.. {
        for seed in 0..24 {
            let mut world = World::new(seed + 100 * operation as u64, ignored);
            let mut struck = Ok(());
            world.disk.set_fault(fault(operation));
            if let Ok(mut journal) = world.store.open(NAMES[0]) {
                for &action in &life {
                    if struck.is_ok() && !world.disk.has_faulted() {
                        struck = world.act(0, &mut journal, action);
                    }
                }
            }
            if !world.disk.has_faulted() {
                return struck;
            }
            let retry = (seed % 2 == 0).then(|| faultless(&[Repeat, Commit]));
            let sequel = [
                Event::PowerCut,
                faultless(&[Write, Commit]),
                Event::PowerCut,
            ];
            let sequel: Vec<_> = retry.into_iter().chain(sequel).collect();
            let verdict = struck.and_then(|()| world.live_through(&sequel));
            verdict.map_err(|why| format!("operation {operation}, seed {seed}: {why}"))?;
        }
    }
    Ok(())
}

#[test]
fn what_was_committed_survives_an_error_in_any_operation() {
    strike_each_operation(Fault::Error, Ignored::Nothing).unwrap();
}

#[test]
fn what_was_committed_survives_a_kill_in_any_operation() {
    strike_each_operation(Fault::Kill, Ignored::Nothing).unwrap();
}

#[test]
fn a_commit_after_a_failed_sync_is_not_fooled_by_the_cache() {
    let mut world = World::new(0, Ignored::Nothing);
    let mut journal = world.store.open(NAMES[0]).unwrap();
    for action in [Action::Write, Action::Commit, Action::Write] {
        world.act(0, &mut journal, action).unwrap();
    }
    world.disk.set_fault(Fault::Error(0));
    let failure = journal.commit().unwrap_err().to_string();
    assert!(failure.contains("sync the journal"), "{failure}");

    let retry = faultless(&[Action::Repeat, Action::Commit]);
    world.live_through(&[retry, Event::PowerCut]).unwrap();
    assert_eq!(world.current(0), Some(Record::number(2)));
}

/// The control. Real filesystems forgive a missing directory sync, so only this disk shows one.
#[test]
fn the_rig_notices_when_either_kind_of_sync_is_taken_out() {
    for ignored in [Ignored::FileSyncs, Ignored::DirectorySyncs] {
        let loss = strike_each_operation(Fault::Kill, ignored).unwrap_err();
        assert!(loss.contains("the power cut left"), "{ignored:?}: {loss}");
    }
}

fn event() -> impl Strategy<Value = Event> {
    let action = prop_oneof![
        12 => Just(Action::Write),
        2 => Just(Action::Repeat),
        5 => Just(Action::Commit),
        1 => Just(Action::Remove),
    ];
    let fault = prop_oneof![
        Just(Fault::None),
        (0..16usize).prop_map(Fault::Error),
        (0..16usize).prop_map(Fault::Kill),
    ];
    let process = (0..NAMES.len(), prop::collection::vec(action, 0..12), fault);
    prop_oneof![
        4 => process.prop_map(|(journal, actions, fault)| Event::Process { journal, actions, fault }),
        1 => Just(Event::PowerCut),
    ]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

    #[test]
    fn what_was_committed_survives_any_history(history in prop::collection::vec(event(), 0..40), seed: u64) {
        let mut world = World::new(seed, Ignored::Nothing);
        let verdict = world.live_through(&history).and_then(|()| world.cut_power());
        prop_assert_eq!(verdict, Ok(()));
    }
}
