//! When to look at one attachment again, and when to leave it alone for a while.

use std::time::{Duration, Instant};

/// A call that is at work takes a few milliseconds.
const WHILE_BUSY: Duration = Duration::from_millis(250);
/// A restart of Docker takes seconds to minutes, and no event announces its end.
const DOCKER_POLL: Duration = Duration::from_secs(1);
const DOCKER_WAIT: Duration = Duration::from_mins(10);
/// A firewall reload may take several steps, each of which undoes a repair.
const FREE_REPAIRS: u32 = 5;
/// A repair that lasts this long has not been fought.
const PEACE: Duration = Duration::from_secs(10);
const LONGEST_HOLD: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Followup {
    pub visit: Option<Instant>,
    /// Repairs in a row that failed or did not last.
    setbacks: u32,
    /// The end of the hold that followed the last of them, which may have had no length.
    hold_ends: Option<Instant>,
    /// When its Nomad allocation was first seen dead, and the ID of that.
    lost: Option<(Instant, String)>,
    last_failure: Option<String>,
}

impl Followup {
    pub fn is_held(&self, now: Instant) -> bool {
        self.hold_ends.is_some_and(|end| now < end)
    }

    pub fn is_failing(&self) -> bool {
        self.last_failure.is_some()
    }

    pub fn was_sound(&mut self) {
        self.visit = None;
        self.lost = None;
        self.last_failure = None;
    }

    pub fn was_busy(&mut self, now: Instant) {
        self.visit = Some(now + WHILE_BUSY);
        self.lost = None;
    }

    /// Docker may bring it back. After some minutes, only the periodic look still asks.
    pub fn was_lost(&mut self, now: Instant, allocation: &str) {
        let &mut (since, _) = self.lost.get_or_insert_with(|| (now, allocation.into()));
        self.visit = (now < since + DOCKER_WAIT).then(|| now + DOCKER_POLL);
    }

    pub fn lost_allocation(&self) -> Option<String> {
        self.lost.as_ref().map(|(_, allocation)| allocation.clone())
    }

    /// Returns how long it will now be left alone, if something keeps undoing the repairs.
    pub fn was_repaired(&mut self, now: Instant) -> Option<Duration> {
        self.was_sound();
        Some(self.hold(now, 1)).filter(|hold| !hold.is_zero())
    }

    /// Returns whether the failure is news.
    pub fn has_failed(&mut self, now: Instant, why: &str) -> bool {
        self.lost = None;
        self.hold(now, FREE_REPAIRS + 1);
        self.last_failure.replace(why.into()).as_deref() != Some(why)
    }

    fn hold(&mut self, now: Instant, least_setbacks: u32) -> Duration {
        let is_in_a_row = self.hold_ends.is_some_and(|end| now < end + PEACE);
        let before = if is_in_a_row { self.setbacks } else { 0 };
        self.setbacks = before.saturating_add(1).max(least_setbacks);
        let hold = match self.setbacks.checked_sub(FREE_REPAIRS + 1) {
            Some(doublings) => {
                Duration::from_secs(2_u64.saturating_pow(doublings)).min(LONGEST_HOLD)
            }
            None => Duration::ZERO,
        };
        self.hold_ends = Some(now + hold);
        self.visit = self.hold_ends.filter(|_| !hold.is_zero());
        hold
    }

    /// Whether there is anything to remember.
    pub fn matters(&self, now: Instant) -> bool {
        self.visit.is_some()
            || self.lost.is_some()
            || self.hold_ends.is_some_and(|end| now < end + PEACE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fight_brings_ever_longer_holds_and_peace_ends_them() {
        let (mut followup, mut now) = (Followup::default(), Instant::now());
        let mut holds = Vec::new();
        for _ in 0..13 {
            let hold = followup.was_repaired(now).unwrap_or_default();
            assert_eq!(followup.is_held(now), !hold.is_zero());
            holds.push(hold.as_secs());
            now += hold;
        }
        assert_eq!(holds, [0, 0, 0, 0, 0, 1, 2, 4, 8, 16, 32, 60, 60]);
        assert_eq!(followup.was_repaired(now + PEACE), None);
    }

    #[test]
    fn a_failure_is_reported_once_and_tried_again_later() {
        let (mut followup, now) = (Followup::default(), Instant::now());
        assert!(followup.has_failed(now, "no"));
        let retry = followup.visit.unwrap();
        assert!(!followup.has_failed(retry, "no"));
        assert!(followup.visit.unwrap() - retry > retry - now);
    }

    #[test]
    fn docker_is_not_polled_for_ever() {
        let (mut followup, now) = (Followup::default(), Instant::now());
        followup.was_lost(now, "a");
        assert_eq!(followup.visit, Some(now + DOCKER_POLL));
        followup.was_lost(now + DOCKER_WAIT, "a");
        assert_eq!(followup.visit, None);
    }
}
