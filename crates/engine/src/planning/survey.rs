//! One look at the host's rules, for the plans of one container or of many.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use netfilter::Plan;

use crate::{Host, Result};

/// It reads each chain once, and nothing until it is asked.
pub struct Survey<'h> {
    host: &'h Host,
    began: Instant,
    plan: RefCell<Option<Plan<'h>>>,
}

impl<'h> Survey<'h> {
    pub fn new(host: &'h Host) -> Self {
        Self {
            host,
            began: Instant::now(),
            plan: RefCell::default(),
        }
    }

    /// None of its answers is older.
    pub(crate) fn age(&self) -> Duration {
        self.began.elapsed()
    }

    /// `question` must plan no change.
    pub(crate) fn ask<T>(
        &self,
        question: impl FnOnce(&mut Plan) -> netfilter::Result<T>,
    ) -> Result<T> {
        let netfilter = self.host.netfilter()?;
        let mut plan = self.plan.borrow_mut();
        Ok(question(plan.get_or_insert_with(|| netfilter.plan()))?)
    }
}
