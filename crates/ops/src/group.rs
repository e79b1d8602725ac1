//! Going through many attachments in groups, each of which shares its changes of the rules. The
//! kernel's work for a change grows with the host's rules, so one for each would be quadratic.

use std::collections::{BTreeMap, HashSet};

use cni::AttachmentId;
use engine::attachment::Attachment;
use engine::planning::survey::Survey;
use engine::{Host, Result};
use model::Record;

use crate::run::Run;

/// So many stay locked until their rules have been changed.
const SIZE: usize = 64;

/// What has come of beginning on one attachment.
pub(crate) enum Turn<M, T> {
    Done(T),
    Joins(M),
    /// The group has refused it, so it is the first of the next.
    Waits,
}

/// No member's rules bear on another's, so their order does not matter.
pub(crate) struct Group<'h> {
    pub host: &'h Host,
    /// The rules as the last group left them.
    pub survey: Survey<'h>,
    containers: HashSet<String>,
    ports: HashSet<u16>,
}

fn ports_of(record: &Record) -> impl Iterator<Item = u16> {
    record.host_ports().map(|port| port.port)
}

impl<'h> Group<'h> {
    /// `None` if it is busy while members are locked. Only the first lock may be waited for.
    pub fn open(&self, id: &AttachmentId, run: Run) -> Result<Option<Attachment<'h>>> {
        if self.containers.is_empty() {
            return run.open(self.host, id).map(Some);
        }
        let locked = Attachment::try_lock(self.host, id)?;
        locked.map(Attachment::readable).transpose()
    }

    /// Whether it shares no container and no port number with a member.
    pub fn admits(&self, record: &Record) -> bool {
        !self.containers.contains(&record.id.container)
            && !ports_of(record).any(|port| self.ports.contains(&port))
    }

    pub fn enrol(&mut self, record: &Record) {
        self.containers.insert(record.id.container.clone());
        self.ports.extend(ports_of(record));
    }
}

/// Returns an outcome for each item, as `finish` must for each member.
pub(crate) fn in_groups<'h, I, M, T>(
    host: &'h Host,
    items: &[I],
    begin: impl Fn(&mut Group<'h>, &I) -> Result<Turn<M, T>>,
    finish: impl Fn(Vec<M>) -> Vec<Result<T>>,
) -> Vec<Result<T>> {
    let (mut pending, mut outcomes) = (items.iter().enumerate().peekable(), BTreeMap::new());
    while pending.peek().is_some() {
        let mut group = Group {
            host,
            survey: Survey::new(host),
            containers: HashSet::new(),
            ports: HashSet::new(),
        };
        let (mut places, mut members) = (Vec::new(), Vec::new());
        while let Some(&(place, item)) = pending.peek().filter(|_| members.len() < SIZE) {
            match begin(&mut group, item) {
                Ok(Turn::Waits) => break,
                Ok(Turn::Joins(member)) => {
                    places.push(place);
                    members.push(member);
                }
                Ok(Turn::Done(outcome)) => drop(outcomes.insert(place, Ok(outcome))),
                Err(error) => drop(outcomes.insert(place, Err(error))),
            }
            pending.next();
        }
        if !members.is_empty() {
            outcomes.extend(places.into_iter().zip(finish(members)));
        }
    }
    outcomes.into_values().collect()
}
