//! Random histories on the real kernel, checked against a small model of the promises.

use std::path::PathBuf;

use holdfast_integration::{Host, Network, need};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::damage::Damage;
use crate::scene::{Chain, Guest, Identity, Job, assert_no_address_twice, serve_outside};
use crate::sweep::{is_full, seed};

/// More jobs than addresses, so that the dead must give way and the living must not.
const JOBS: usize = 5;
const ROOM: u8 = 3;

#[derive(Clone, Debug)]
enum Step {
    Add(usize),
    Del { job: usize, is_bare: bool },
    Check(usize),
    Repair(usize),
    Gc { listed: [bool; JOBS] },
    Die(usize),
    Flush,
    Reboot,
    DamageJournal(usize, Damage),
    DamageLeases(usize, Damage),
}

fn step() -> impl Strategy<Value = Step> {
    let job = || 0..JOBS;
    let loss = || select(&Damage::LOSSES);
    let damage = prop_oneof![
        loss(),
        (0..100usize).prop_map(Damage::Truncated),
        (0..100usize).prop_map(Damage::Zeroed),
        (0..100usize).prop_map(Damage::Flipped),
    ];
    prop_oneof![
        10 => job().prop_map(Step::Add),
        2 => (job(), any::<bool>()).prop_map(|(job, is_bare)| Step::Del { job, is_bare }),
        3 => job().prop_map(Step::Check),
        3 => job().prop_map(Step::Repair),
        1 => prop::array::uniform(prop::bool::weighted(0.7)).prop_map(|listed| Step::Gc { listed }),
        3 => job().prop_map(Step::Die),
        1 => Just(Step::Flush),
        1 => Just(Step::Reboot),
        2 => (job(), damage).prop_map(|(job, damage)| Step::DamageJournal(job, damage)),
        // A lease has no checksum: other damage can make it read as someone else's.
        1 => (job(), loss()).prop_map(|(job, damage)| Step::DamageLeases(job, damage)),
    ]
}

/// What the promises say of one job.
#[derive(Default)]
struct Expected {
    /// The job, while it is attached and its namespace lives.
    live: Option<Guest>,
    /// What its next ADD must give it.
    owed: Option<Identity>,
    journal: Option<PathBuf>,
    lacks_rules: bool,
    has_damaged_journal: bool,
    has_damaged_leases: bool,
}

struct World {
    host: Host,
    network: Network,
    /// What the runtime remembers.
    jobs: [Job; JOBS],
    model: [Expected; JOBS],
}

impl World {
    fn new(chain: Chain) -> Self {
        let host = Host::new().unwrap();
        serve_outside(&host);
        let network = chain.network(ROOM).at_version("1.1.0");
        let job = |index| Job::new(&network, &format!("job-{index}"), 8000 + index as u16);
        Self {
            host,
            jobs: std::array::from_fn(job),
            network,
            model: Default::default(),
        }
    }

    fn living(&self) -> impl Iterator<Item = &Guest> {
        self.model.iter().filter_map(|job| job.live.as_ref())
    }

    fn take(&mut self, step: &Step) {
        match *step {
            Step::Add(job) => self.add(job),
            Step::Del { job, is_bare } => {
                let full = &self.jobs[job].attachment;
                let attachment = if is_bare { &full.bare() } else { full };
                self.host.del(attachment).expect("DEL");
                self.forget(job);
            }
            Step::Check(job) => self.check(job),
            Step::Repair(job) => {
                let expected = &mut self.model[job];
                if let Some(guest) = &expected.live {
                    guest.repair(&self.host);
                    (expected.lacks_rules, expected.has_damaged_leases) = (false, false);
                }
            }
            Step::Gc { listed } => {
                let valid = (0..JOBS).filter(|&job| listed[job]);
                let valid: Vec<_> = valid.map(|job| &self.jobs[job].attachment).collect();
                self.host.gc(&self.network, Some(&valid)).expect("GC");
                let is_empty = valid.is_empty();
                for job in (0..JOBS).filter(|&job| !listed[job]) {
                    // An empty list spares a container that has a socket, as each of these has.
                    if !is_empty || self.model[job].live.is_none() {
                        self.forget(job);
                    }
                }
            }
            Step::Die(job) => self.die(job),
            Step::Flush => {
                self.host.flush_firewall();
                self.model.iter_mut().for_each(|job| job.lacks_rules = true);
            }
            Step::Reboot => {
                self.model.iter_mut().for_each(|job| job.live = None);
                self.host.reboot();
            }
            Step::DamageJournal(job, damage) => {
                if let Some(journal) = &self.model[job].journal {
                    damage.inflict(&self.host, journal);
                    self.model[job].has_damaged_journal = true;
                }
            }
            Step::DamageLeases(job, damage) => {
                if self.model[job].owed.is_some() {
                    for lease in self.jobs[job].leases(&self.host) {
                        damage.inflict(&self.host, &lease);
                    }
                    self.model[job].has_damaged_leases = true;
                }
            }
        }
    }

    fn add(&mut self, job: usize) {
        let was_live = self.model[job].live.is_some();
        let fits = was_live || self.living().count() < ROOM.into();
        let live = self.model[job].live.take();
        let mut guest = live.unwrap_or_else(|| self.jobs[job].clone().place(&self.host));
        if let Err(error) = self.host.add(&mut guest.job.attachment) {
            assert!(!fits && error.code != 0, "ADD: {error}");
            // As a runtime does after a failure.
            guest.die().del(&self.host);
            return self.forget(job);
        }
        assert!(fits, "ADD succeeded though the living hold every address");

        let given = guest.job.identity();
        let expected = &self.model[job];
        if let Some(owed) = &expected.owed
            && (was_live || !expected.has_damaged_journal)
        {
            assert_eq!(&given, owed, "a job came back changed");
        }
        self.model[job].owed = None;
        self.take_from_the_dead(&given);
        self.jobs[job] = guest.job.clone();
        self.model[job] = Expected {
            journal: Some(guest.job.journal(&self.host)),
            owed: Some(given),
            live: Some(guest),
            ..Expected::default()
        };
    }

    /// The dead give up an address only when there is no other, or its record was damaged.
    fn take_from_the_dead(&mut self, given: &Identity) {
        let holders = self.model.iter().filter(|job| job.owed.is_some());
        let was_full = holders.count() >= ROOM.into();
        let is_given =
            |owed: &mut Identity| owed.addresses.iter().any(|a| given.addresses.contains(a));
        for (index, job) in self.model.iter_mut().enumerate() {
            if job.owed.take_if(is_given).is_some() {
                assert!(job.live.is_none(), "job-{index} was robbed while it lived");
                let is_excused = was_full || job.has_damaged_journal || job.has_damaged_leases;
                assert!(
                    is_excused,
                    "job-{index} lost its address while another was free"
                );
            }
        }
    }

    fn check(&self, job: usize) {
        let expected = &self.model[job];
        // Any call that finds the directory changed writes lost leases again, from the journals.
        let lacks_a_lease = expected.has_damaged_leases && !self.has_whole_leases(job);
        let verdict = self.host.check(&self.jobs[job].attachment);
        if expected.live.is_none() || expected.lacks_rules || lacks_a_lease {
            assert_ne!(verdict.expect_err("CHECK should fail").code, 0, "a crash");
        } else if let Err(error) = verdict {
            assert!(
                expected.has_damaged_journal && error.code != 0,
                "CHECK: {error}"
            );
        }
    }

    fn has_whole_leases(&self, job: usize) -> bool {
        let attachment = &self.jobs[job].attachment;
        let mut leases = self.jobs[job].leases(&self.host);
        leases.retain(|lease| self.host.read(lease).starts_with(&attachment.id));
        leases.len() == attachment.added().addresses().len()
    }

    fn die(&mut self, job: usize) {
        self.model[job].live.take().map(Guest::die);
    }

    fn forget(&mut self, job: usize) {
        if let Some(guest) = &self.model[job].live {
            assert_eq!(
                guest.container.link("eth0"),
                None,
                "job-{job} kept its link"
            );
        }
        self.die(job);
        self.model[job] = Expected::default();
    }

    fn assert_the_living_are_well(&self) {
        assert_no_address_twice(self.living());
        for job in &self.model {
            let Some(guest) = &job.live else { continue };
            guest.assert_holds_its_addresses(&self.host);
            if !job.lacks_rules {
                guest.assert_has_traffic(&self.host);
            }
        }
    }
}

fn live_through(chain: Chain, history: &[Step]) {
    let mut world = World::new(chain);
    for step in history {
        world.take(step);
        world.assert_the_living_are_well();
    }
    for job in &world.jobs {
        job.del(&world.host);
    }
    world.host.assert_clean();
}

fn explore(chain: Chain) {
    need!(Host::new());
    let mut runner = TestRunner::new(Config {
        cases: if is_full() { 150 } else { 8 },
        rng_seed: RngSeed::Fixed((seed() * Chain::ALL.len() + chain as usize) as u64),
        max_shrink_iters: 100,
        failure_persistence: None,
        ..Config::default()
    });
    let outcome = runner.run(&prop::collection::vec(step(), 0..60), |history| {
        live_through(chain, &history);
        Ok(())
    });
    // The debug form has the whole history on one line.
    assert!(outcome.is_ok(), "{outcome:?}");
}

/// Random histories seldom damage both of one job's files, so each next step after that is tried.
fn lose_journal_and_leases(chain: Chain) {
    need!(Host::new());
    let del = |is_bare| Step::Del { job: 0, is_bare };
    let gc = |is_listed| Step::Gc {
        listed: std::array::from_fn(|job| job != 0 || is_listed),
    };
    let sequels = [
        vec![Step::Add(0)],
        vec![Step::Repair(0)],
        vec![Step::Flush, Step::Repair(0)],
        vec![del(false)],
        vec![del(true)],
        vec![gc(true)],
        vec![gc(false)],
        vec![Step::Die(0), Step::Add(0)],
        vec![Step::Reboot, Step::Add(0)],
    ];
    for journal in [Damage::Deleted, Damage::Flipped(0), Damage::Truncated(50)] {
        for leases in [Damage::Deleted, Damage::Zeroed(0)] {
            for sequel in &sequels {
                let mut history = vec![
                    Step::Add(0),
                    Step::DamageJournal(0, journal),
                    Step::DamageLeases(0, leases),
                ];
                history.extend_from_slice(sequel);
                history.push(Step::Check(0));
                history.extend((1..=ROOM.into()).map(Step::Add));
                println!("{history:?}");
                live_through(chain, &history);
            }
        }
    }
}

#[test]
fn losing_journal_and_leases_keeps_the_promises_on_nomads_list() {
    lose_journal_and_leases(Chain::Nomad);
}

#[test]
fn losing_journal_and_leases_keeps_the_promises_with_checkpoint_last() {
    lose_journal_and_leases(Chain::Last);
}

#[test]
fn losing_journal_and_leases_keeps_the_promises_inside_checkpoint() {
    lose_journal_and_leases(Chain::Around);
}

#[test]
fn any_history_keeps_the_promises_on_nomads_list() {
    explore(Chain::Nomad);
}

#[test]
fn any_history_keeps_the_promises_with_checkpoint_last() {
    explore(Chain::Last);
}

#[test]
fn any_history_keeps_the_promises_inside_checkpoint() {
    explore(Chain::Around);
}
