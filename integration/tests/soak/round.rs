//! One round: everyone works at once, and then the host is healed and audited.

use std::sync::PoisonError;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::audit::{Audit, Tally};
use crate::kill::Fate;
use crate::operator::{self, Operator};
use crate::ports::Allowed;
use crate::random::Random;
use crate::runtime::Runtime;
use crate::soak::{Healer, Soak};
use crate::steady::Steady;
use crate::watch::Watch;

const RUNTIMES: usize = 4;
const STEPS_OF_A_RUNTIME: usize = 8;
/// How many identities a round works on. The rest must come to no harm.
const BUSY_IDENTITIES: usize = 8;
/// `watch` may leave an attachment alone for a minute, and rest for half of one.
const WATCH_DEADLINE: Duration = Duration::from_secs(120);

/// What may go wrong in a round. The fewer there are, the more must hold before any healing.
#[derive(Clone, Copy, Debug)]
pub struct Hazards {
    /// Namespaces die or are abandoned, and their DEL is late or lost.
    pub deaths: bool,
    /// Plugins and the command get SIGKILL.
    pub kills: bool,
    /// The firewall is flushed, or an old ruleset is restored.
    pub reloads: bool,
}

impl Hazards {
    pub const NONE: Self = Self {
        deaths: false,
        kills: false,
        reloads: false,
    };

    /// For each of a seed's rounds: a mild one, one with kills and one with reloads.
    pub fn draw(random: &mut Random) -> [Self; 3] {
        let mut rounds = [(); 3].map(|()| Self {
            deaths: random.percent(65),
            ..Self::NONE
        });
        rounds[1].kills = true;
        rounds[2].kills = random.percent(50);
        rounds[2].reloads = true;
        rounds.rotate_left(random.below(3));
        rounds
    }
}

pub fn run(soak: &Soak, hazards: Hazards, random: &mut Random, tally: &mut Tally) -> Result<()> {
    soak.history.note(Instant::now(), format!("{hazards:?}"));
    // A new one each round, or it would back off for longer and longer. Where `repair` heals, it
    // is one more rival, but only in rounds that allow for its being killed at the end.
    let has_watch = soak.healer == Healer::Watch || hazards.kills;
    let mut watch = has_watch.then(|| Watch::start(soak.host));
    let steady = Steady::start(soak.host);
    work(soak, hazards, random, &mut watch, &steady)?;
    if soak.healer == Healer::Repair {
        watch.take().map(Watch::kill).transpose()?;
    }

    let audit = Audit::new(soak);
    audit_unhealed(&audit, soak.healer, hazards).context("before healing")?;
    let start = Instant::now();
    *tally += match watch {
        Some(watch) => wait_for_watch(&audit, watch).context("watch has not healed it")?,
        None => {
            operator::holdfast(soak, "repair", Fate::Finishes)?;
            audit.everything().context("after repair")?
        }
    };
    // A flow that began while the operator had the rules out, and then back, is nobody's to clear.
    if !hazards.reloads {
        audit.steady(&steady)?;
    }
    soak.history.note(start, "healed, and passed the audit");
    Ok(())
}

fn work(
    soak: &Soak,
    hazards: Hazards,
    random: &mut Random,
    watch: &mut Option<Watch>,
    steady: &Steady,
) -> Result<()> {
    // Neighbours share a list, and so compete for addresses as well as ports.
    let from_first = (soak.identities.iter().cycle()).skip(random.below(soak.identities.len()));
    let busy: &Vec<_> = &from_first.take(BUSY_IDENTITIES).collect();
    let mut fork = || Random::new(random.below(usize::MAX) as u64);
    thread::scope(|scope| {
        let start_runtime = |number| {
            let mut runtime = Runtime {
                soak,
                hazards,
                random: fork(),
            };
            spawn(scope, format!("runtime-{number}"), move || {
                (0..STEPS_OF_A_RUNTIME).try_for_each(|_| {
                    let identity = runtime.random.pick(busy).lock();
                    runtime.step(&mut identity.unwrap_or_else(PoisonError::into_inner))
                })
            })
        };
        let runtimes: Vec<_> = (0..RUNTIMES).map(start_runtime).collect();
        let mut operator = Operator {
            soak,
            hazards,
            runs_gc: fork().percent(65),
            random: fork(),
        };
        while !runtimes.iter().all(ScopedJoinHandle::is_finished) {
            steady.send();
            operator.step(watch)?;
        }
        let mut outcomes = runtimes.into_iter().map(ScopedJoinHandle::join);
        outcomes.try_for_each(|outcome| outcome.expect("a runtime's thread"))
    })
}

fn spawn<'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: String,
    work: impl FnOnce() -> Result<()> + Send + 'scope,
) -> ScopedJoinHandle<'scope, Result<()>> {
    let builder = thread::Builder::new().name(name);
    builder.spawn_scoped(scope, work).expect("a thread")
}

/// Healing would hide what Holdfast itself has broken, so this checks all that the round's
/// hazards do not excuse.
fn audit_unhealed(audit: &Audit, healer: Healer, hazards: Hazards) -> Result<()> {
    audit.links()?;
    audit.foreign_work()?;
    audit.what_is_stopped()?;
    if hazards.reloads {
        return Ok(());
    }
    audit.containers()?;
    match healer {
        // It may have been killed before it had cleared away an earlier round's old rules.
        Healer::Watch => Ok(()),
        Healer::Repair if hazards.deaths || hazards.kills => audit.ports(Allowed::claimants),
        Healer::Repair => audit.ports(Allowed::holders),
    }
}

fn wait_for_watch(audit: &Audit, mut watch: Watch) -> Result<Tally> {
    let start = Instant::now();
    while audit.everything_briefly().is_err() && start.elapsed() < WATCH_DEADLINE {
        watch.ensure_running()?;
        thread::sleep(Duration::from_millis(200));
    }
    let tally = audit.everything()?;
    watch.kill()?;
    Ok(tally)
}
