//! The foreign plugins inside `checkpoint`. Only their own CHECK can tell what they have lost.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use cni::AttachmentId;
use engine::{Depth, Host};
use model::{Difference, Problem};
use plugins::BUILTINS;

use super::followup::Followup;
use super::healer;
use super::program::Program;
use super::worker::Worker;
use crate::docker::Docker;
use crate::inventory::{Attachment, Inventory, Standing};
use crate::output::Recurring;

/// Before each further attempt at a repair that did not help.
const WAITS: [Duration; 2] = [Duration::from_mins(1), Duration::from_mins(10)];

/// The live attachments that have such plugins.
pub fn users_in(inventory: &Inventory) -> Vec<AttachmentId> {
    let is_a_user = |one: &&Attachment| {
        let mut calls = one.record.chains.iter().flat_map(|chain| &chain.calls);
        one.standing == Standing::Live && calls.any(|call| !call.in_process)
    };
    let users = inventory.attachments.iter().filter(is_a_user);
    users.map(|one| one.id().clone()).collect()
}

/// The worker examines the attachments that it is sent, and repairs them.
pub fn start(program: Program) -> Result<Worker<Vec<AttachmentId>>> {
    let mut cases: BTreeMap<AttachmentId, Case> = BTreeMap::new();
    Worker::start("delegates", move |ids: Vec<AttachmentId>| {
        let mut former = std::mem::take(&mut cases);
        let mut is_unfinished = false;
        for id in ids.iter().take_while(|_| program.is_installed()) {
            let mut case = former.remove(id).unwrap_or_default();
            let outcome = case.see_to(id);
            case.failure.report(outcome);
            is_unfinished |= case.wants_a_visit();
            cases.insert(id.clone(), case);
        }
        is_unfinished.then_some(ids)
    })
}

#[derive(Default)]
struct Case {
    followup: Followup,
    stalemate: Option<Stalemate>,
    failure: Recurring,
}

impl Case {
    /// Whether a call or a hold has kept us from it. A stalemate can wait for the next look.
    fn wants_a_visit(&self) -> bool {
        self.followup.visit.is_some() && self.stalemate.is_none()
    }

    fn see_to(&mut self, id: &AttachmentId) -> Result<()> {
        if self.followup.is_held(Instant::now()) {
            return Ok(());
        }
        self.followup.visit = None;
        // Those before it may have taken minutes, so it is read afresh.
        let host = &crate::open_host()?;
        let entries = Vec::from_iter(ops::entry(host, id.key())?);
        let inventory = Inventory::of(host, entries, Docker::local())?;
        let mut live = inventory
            .running()
            .filter(|one| one.standing == Standing::Live);
        live.try_for_each(|attachment| self.examine_and_repair(host, attachment))
    }

    fn examine_and_repair(&mut self, host: &Host, attachment: &Attachment) -> Result<()> {
        let is_reported = |one: &Difference| matches!(one.problem, Problem::Reported(_));
        let complaints = match attachment.faults(host, Depth::Delegates)? {
            Some(found) if found.iter().all(is_reported) => found.len(),
            // The healer has yet to mend our own part.
            Some(_) => return Ok(()),
            None => {
                self.followup.was_busy(Instant::now());
                return Ok(());
            }
        };
        if complaints == 0 {
            self.followup.was_sound();
            self.stalemate = None;
            return Ok(());
        }
        if let Some(stalemate) = &mut self.stalemate
            && stalemate.lasts(Instant::now(), complaints)
        {
            return Ok(());
        }
        let order = [attachment.repair_order()];
        for outcome in engine::repair(host, &order, Depth::Delegates, BUILTINS)? {
            if !healer::note(&mut self.followup, attachment.id(), outcome) {
                let before = self.stalemate.take();
                self.stalemate = Some(Stalemate::after(before, Instant::now(), complaints));
            }
        }
        Ok(())
    }
}

/// A repair that did not help. Some plugins fail every CHECK, and running one again may break
/// connections, so it is soon given up.
struct Stalemate {
    /// The fewest plugins that have complained since.
    complaints: usize,
    since: Instant,
    retries: usize,
}

impl Stalemate {
    fn after(before: Option<Self>, now: Instant, complaints: usize) -> Self {
        Self {
            complaints,
            since: now,
            retries: before.map_or(0, |before| before.retries + 1),
        }
    }

    /// A further plugin's complaint is new damage, and ends it.
    fn lasts(&mut self, now: Instant, complaints: usize) -> bool {
        self.complaints = self.complaints.min(complaints);
        let wait = WAITS.get(self.retries);
        complaints == self.complaints && wait.is_none_or(|&wait| now < self.since + wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repair_that_does_not_help_is_tried_twice_more() {
        let (mut stalemate, now) = (None, Instant::now());
        for minutes in [1, 10] {
            let mut next = Stalemate::after(stalemate, now, 1);
            let end = now + Duration::from_mins(minutes);
            assert!(next.lasts(end - Duration::from_secs(1), 1));
            assert!(!next.lasts(end, 1));
            stalemate = Some(next);
        }
        assert!(Stalemate::after(stalemate, now, 1).lasts(now + Duration::from_hours(99), 1));
    }

    #[test]
    fn new_damage_does_not_wait_behind_old() {
        let now = Instant::now();
        let mut stalemate = Stalemate::after(None, now, 2);
        assert!(stalemate.lasts(now, 1));
        assert!(!stalemate.lasts(now, 2));
    }
}
