//! Comparing the rules of many attachments in one plan, which reads each chain once.

use std::collections::HashSet;

use cni::Key;
use model::{Difference, Mode, Record, Scope};

use super::{Batch, StaleFlows, Subject, zone};
use crate::Host;
use crate::host::port_index::Access;

/// Those among these live attachments whose rules are right. The others have to be compared alone,
/// which shows their difference or their error. This takes no lock.
pub fn with_sound_rules<'r>(host: &Host, live: impl Iterator<Item = &'r Record>) -> HashSet<Key> {
    let is_here = |record: &&Record| record.placement.origin.is_on_same_host(&host.here);
    let has_rules = |record: &&Record| !Scope::of(record.edits()).purposes().is_empty();
    let mut records = live.filter(is_here).filter(has_rules).peekable();
    let mut sound = HashSet::new();
    while records.peek().is_some()
        && let Ok(netfilter) = host.netfilter()
    {
        // A plan takes what it has found missing to be there from then on, so it ends at that.
        let mut flows = StaleFlows::default();
        let mut batch = Batch::new(host, netfilter.plan(), &mut flows, Access::Read);
        let leading = (records.by_ref()).take_while(|record| finds_nothing(&mut batch, record));
        sound.extend(leading.map(|record| record.id.key()));
    }
    sound
}

fn finds_nothing(batch: &mut Batch, record: &Record) -> bool {
    let (spec, purposes) = (record.spec(), Scope::of(record.edits()).purposes());
    let mut subject = Subject::to_repair(record, &spec);
    subject.options.mode = Mode::Check;
    let is_right = |found: Vec<Difference>| found.iter().all(Difference::is_a_waiting_claim);
    batch.want(&subject, &purposes).is_ok_and(is_right)
        && batch.plan.is_empty()
        && zone::admit(&spec, &purposes, Mode::Check).is_ok_and(is_right)
}
