//! A runtime: it makes random calls, and judges their outcomes.
//!
//! As CNI demands, no two calls are about one container at once: a runtime holds an identity's
//! lock for each step. Everything else overlaps.

use std::process::Output;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use holdfast_integration::{Attachment, Call, CniError, Launcher, Network};

use crate::identity::{Identity, State};
use crate::kill::{Fate, was_killed};
use crate::random::Random;
use crate::round::Hazards;
use crate::soak::Soak;
use crate::{audit, foreign, operator};

const FULL_RANGE: &str = "no IP addresses available";
const TRY_AGAIN: u64 = 11;

pub struct Runtime<'a> {
    pub soak: &'a Soak<'a>,
    pub hazards: Hazards,
    pub random: Random,
}

/// How the run of a list ended.
enum Outcome {
    Succeeded,
    /// It was killed, or failed while the firewall was being reloaded.
    Disturbed,
    Failed(CniError),
}

/// One run of a list.
struct Run {
    outcome: Outcome,
    /// Whether a plugin that was given ports succeeded or was killed.
    reached_ports: bool,
}

impl Runtime<'_> {
    pub fn step(&mut self, identity: &mut Identity) -> Result<()> {
        // A later ADD or `repair` would hide the loss before the next audit.
        if identity.state == State::Acknowledged {
            audit::answers_the_host(self.soak.host, identity)?;
        }
        match self.random.below(100) {
            0..15 if self.hazards.deaths => {
                self.lose(identity, "dies", Identity::destroy);
                Ok(())
            }
            15..30 if self.hazards.deaths => self.restart(identity),
            30..34 if self.hazards.deaths => {
                self.lose(identity, "is abandoned", Identity::abandon);
                Ok(())
            }
            34..44 => self.gc(identity),
            44..56 if identity.state == State::Acknowledged => self.check(identity),
            56..76 => self.stop(identity),
            _ => self.start(identity),
        }
    }

    fn lose(&self, identity: &mut Identity, what: &str, how: fn(&mut Identity)) {
        if identity.sandbox.is_some() {
            let start = Instant::now();
            how(identity);
            let name = identity.name();
            self.soak.history.note(start, format!("{name} {what}"));
        }
    }

    /// The namespace dies, and ADD comes again. Often `gc` has just found it dead: left to chance,
    /// the two would seldom meet.
    fn restart(&mut self, identity: &mut Identity) -> Result<()> {
        self.lose(identity, "dies", Identity::destroy);
        if self.random.percent(40) {
            return self.start(identity);
        }
        let soak = self.soak;
        thread::scope(|scope| {
            let gc = scope.spawn(|| operator::holdfast(soak, "gc", Fate::Finishes));
            thread::sleep(Duration::from_millis(self.random.below(80) as u64));
            self.start(identity)?;
            gc.join().expect("the thread of gc")
        })
    }

    /// After an ADD that fails, it mostly tidies up or tries again. An uncertain container excuses
    /// a dead port, so they must be few.
    fn start(&mut self, identity: &mut Identity) -> Result<()> {
        identity.start(self.soak.host, &mut self.random);
        if identity.state != State::Acknowledged && self.random.percent(15) {
            let id = identity.id.clone();
            foreign::refusing(self.soak.host, &id, || self.add(identity))?;
        } else {
            self.add(identity)?;
        }
        if identity.state == State::Acknowledged {
            return Ok(());
        }
        match self.random.below(100) {
            0..50 => self.stop(identity),
            50..80 => self.start(identity),
            _ => Ok(()),
        }
    }

    pub fn stop(&mut self, identity: &mut Identity) -> Result<()> {
        // Docker ends the namespace before Nomad sends DEL.
        if self.hazards.deaths && self.random.percent(25) {
            self.lose(identity, "dies", Identity::destroy);
        }
        self.del(identity)?;
        if identity.state != State::Detached {
            if self.random.percent(70) {
                return self.stop(identity);
            }
        } else if self.random.percent(70) {
            identity.destroy();
        }
        Ok(())
    }

    pub fn add(&mut self, identity: &mut Identity) -> Result<()> {
        let (start, name) = (Instant::now(), identity.name());
        let ports = identity
            .mappings
            .iter()
            .map(|mapping| match mapping.host_ip {
                Some(ip) => format!(" {ip}:{}", mapping.port),
                None => format!(" *:{}", mapping.port),
            });
        let what = format!("ADD {name}{}", ports.collect::<String>());
        let mut reached_ports = false;
        for index in 0..identity.attachments.len() {
            let attachment = &mut identity.attachments[index];
            let (network, before) = (attachment.network.clone(), attachment.result.clone());
            let run = self.run(&what, &network, |soak, launcher| {
                let result = soak.host.add_with(attachment, launcher)?;
                Ok(format!("{:?}", result.addresses()))
            })?;
            reached_ports |= run.reached_ports;
            let is_repeat = identity.state == State::Acknowledged;
            match run.outcome {
                Outcome::Succeeded => {
                    if let Some(before) = before.filter(|_| is_repeat) {
                        let (old, new) = (&before, attachment.added());
                        let is_same = old.addresses() == new.addresses() && old.mac() == new.mac();
                        ensure!(is_same, "{what} again changed {} to {}", old.0, new.0);
                    }
                    continue;
                }
                Outcome::Disturbed => {}
                Outcome::Failed(error) => {
                    let has_cause = error.mentions(FULL_RANGE) || error.mentions(foreign::REFUSAL);
                    ensure!(!is_repeat, "{what} again failed: {error}");
                    ensure!(has_cause, "{what} failed: {error}");
                }
            }
            identity.note_unfinished_add();
            if reached_ports {
                identity.note_possible_claims();
            }
            return Ok(());
        }
        identity.note_add(start);
        Ok(())
    }

    pub fn del(&mut self, identity: &mut Identity) -> Result<()> {
        let what = format!("DEL {}", identity.name());
        identity.doubt();
        for attachment in identity.attachments.iter().rev() {
            // A late DEL's result may name an address that has since gone to another container.
            let told = self.random.pick(&[
                attachment.clone(),
                attachment.without_netns(),
                attachment.bare(),
            ]);
            let run = self.run(&what, &told.network, |soak, launcher| {
                soak.host.del_with(&told, launcher).map(|()| String::new())
            })?;
            match run.outcome {
                Outcome::Succeeded => {}
                Outcome::Disturbed => return Ok(()),
                Outcome::Failed(error) => bail!("{what} failed: {error}"),
            }
        }
        identity.note_del();
        Ok(())
    }

    fn check(&mut self, identity: &Identity) -> Result<()> {
        let what = format!("CHECK {}", identity.name());
        let Hazards { kills, reloads, .. } = self.hazards;
        // Whether it holds its ports is known only at a quiet point.
        let must_pass = identity.mappings.is_empty() && !kills && !reloads;
        for attachment in &identity.attachments {
            let run = self.run(&what, &attachment.network, |soak, launcher| {
                let checked = soak.host.check_with(attachment, launcher);
                checked.map(|()| String::new())
            })?;
            if let Outcome::Failed(error) = run.outcome {
                ensure!(!must_pass, "{what} failed: {error}");
            }
        }
        Ok(())
    }

    /// Sends GC with no list, or with one that leaves out this identity alone. The other runtimes
    /// may be starting any of the rest.
    fn gc(&mut self, identity: &mut Identity) -> Result<()> {
        let network = self.random.pick(&identity.attachments).network;
        if network.version() < "1.1.0" {
            return Ok(());
        }
        let others = self.soak.known.iter();
        let others = others.filter(|one| one.network == network && one.id != identity.id);
        let others: Vec<&Attachment> = others.collect();
        let (what, valid) = if self.random.percent(50) {
            ("GC with no list".to_owned(), None)
        } else {
            identity.doubt();
            (format!("GC without {}", identity.name()), Some(&others[..]))
        };
        let run = self.run(&what, &network, |soak, launcher| {
            let collected = soak.host.gc_with(&network, valid, launcher);
            collected.map(|()| String::new())
        })?;
        match run.outcome {
            // It only tries each attachment's lock, and may say that one was busy.
            Outcome::Failed(error) if error.code != TRY_AGAIN => bail!("{what} failed: {error}"),
            _ => Ok(()),
        }
    }

    /// Runs a list through `verb`, perhaps kills one of its plugins, and notes it in the history.
    fn run(
        &mut self,
        what: &str,
        network: &Network,
        verb: impl FnOnce(&Soak, &mut dyn Launcher) -> Result<String, CniError>,
    ) -> Result<Run> {
        let mut fates = vec![Fate::Finishes; network.plugins().len()];
        if self.hazards.kills && self.random.percent(35) {
            let victim = self.random.below(fates.len());
            fates[victim] = Fate::killed(&mut self.random);
        }
        let (mut killed, mut reached_ports) = (false, false);
        let mut launcher = |call: &Call| -> Output {
            let output = fates.remove(0).run_plugin(call);
            killed = was_killed(&output);
            let has_ports = call.config()["runtimeConfig"]["portMappings"].is_array();
            reached_ports |= has_ports && (killed || output.status.success());
            output
        };

        let start = Instant::now();
        let result = verb(self.soak, &mut launcher);
        let ending = match &result {
            Ok(detail) => format!("ok {detail}"),
            Err(error) if killed => format!("{} was killed", error.plugin),
            Err(error) => error.to_string(),
        };
        let line = format!("{what} on {}: {ending}", network.name());
        self.soak.history.note(start, &line);

        let outcome = match result {
            Ok(_) => Outcome::Succeeded,
            Err(_) if killed => Outcome::Disturbed,
            Err(error) if error.code == 0 => return Err(error).context(format!("{what} crashed")),
            Err(_) if self.soak.reloads.overlap(start) => Outcome::Disturbed,
            Err(error) => Outcome::Failed(error),
        };
        Ok(Run {
            outcome,
            reached_ports,
        })
    }
}
