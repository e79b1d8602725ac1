//! The attachments in the journal, and what has become of their containers.

use std::cell::Cell;
use std::cmp::Reverse;
use std::fmt;
use std::path::Path;

use anstyle::Style;
use anyhow::Result;
use clap::ValueEnum;
use cni::AttachmentId;
use engine::{Depth, Host, Order};
use model::{Difference, LinkId, Liveness, Part, Problem, Record, Resource, Waits};
use ops::Entry;
use serde::Serialize;

use crate::docker::Docker;
use crate::name::{Names, Selector};
use crate::output;

/// The engine calls an attachment dead once its link is gone. An operator also
/// wants to know whether the container is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    /// Attached
    Live,
    /// The container is still there, but has lost its interface
    CutOff,
    /// A plugin is at work on it
    Busy,
    /// A DEL has begun and not finished
    Deleting,
    /// The container has gone, and no DEL came
    Dead,
}

impl Standing {
    pub fn should_work(self) -> bool {
        matches!(self, Self::Live | Self::CutOff)
    }

    pub fn style(self) -> Style {
        match self {
            Self::Live => output::GOOD,
            Self::CutOff => output::BAD,
            Self::Busy | Self::Deleting => output::DOUBTFUL,
            Self::Dead => output::FAINT,
        }
    }
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

pub struct Attachment {
    pub record: Record,
    pub standing: Standing,
    /// The empty namespace in which Docker has started its container again.
    pub new_sandbox: Option<String>,
    /// The host ports that it waits for.
    pub waits: Waits,
    /// Whether its last examination found no difference.
    pub has_passed: Cell<bool>,
    /// Set for its next examination by [`Inventory::compare_rules`].
    has_sound_rules: Cell<bool>,
}

impl Attachment {
    /// `None` if nothing of the journal can be read.
    fn judge(host: &Host, entry: Entry, docker: &mut Docker) -> Result<Option<Self>> {
        let Some(record) = entry.record else {
            return Ok(None);
        };
        let standing = match entry.liveness {
            Liveness::InFlight => Standing::Busy,
            Liveness::Live if entry.is_being_deleted => Standing::Deleting,
            Liveness::Live if is_left_behind(host, &record)? => Standing::Dead,
            Liveness::Live => Standing::Live,
            Liveness::Dead
                if !entry.is_being_deleted && engine::namespace_of(host, &record)?.is_some() =>
            {
                Standing::CutOff
            }
            Liveness::Dead => Standing::Dead,
        };
        let losses = record.displaced.iter();
        let mut attachment = Self {
            waits: losses
                .map(|loss| (Some(loss.by.clone()), loss.ports.clone()))
                .collect(),
            record,
            standing,
            new_sandbox: None,
            has_passed: Cell::new(false),
            has_sound_rules: Cell::new(false),
        };
        if !entry.is_being_deleted
            && let Some(allocation) = attachment.lost_allocation()
            && let Some(sandbox) = docker.namespace_of(allocation)
        {
            attachment.standing = Standing::CutOff;
            attachment.new_sandbox = Some(sandbox);
        }
        Ok(Some(attachment))
    }

    pub fn id(&self) -> &AttachmentId {
        &self.record.id
    }

    /// The ID of a Nomad allocation that has died, and that Docker may bring back.
    pub fn lost_allocation(&self) -> Option<&str> {
        let can_be_rebuilt = self.record.makes_interface()
            || self.record.has(Part::FinalResult)
            || self.record.ran_a_chain();
        (self.record.allocation()).filter(|_| self.standing == Standing::Dead && can_be_rebuilt)
    }

    /// Like [`Self::examine`], without what the container has changed inside.
    pub fn faults(&self, host: &Host, depth: Depth) -> Result<Option<Vec<Difference>>> {
        let mut found = self.examine(host, depth)?;
        found
            .iter_mut()
            .for_each(|all| all.retain(|one| !one.is_inside()));
        Ok(found)
    }

    /// How a running container differs from its record. `None` if a call was at work on it, since
    /// what we saw may then have been that call's half-done work.
    pub fn examine(&self, host: &Host, depth: Depth) -> Result<Option<Vec<Difference>>> {
        if let Some(sandbox) = &self.new_sandbox {
            let resource = Resource::Link(LinkId::Container);
            let problem = Problem::Restarted(sandbox.clone());
            return Ok(Some(vec![Difference::unnamed(resource, problem)]));
        }
        let with_sound_rules = self.has_sound_rules.take().then_some(&self.record);
        let differences = ops::examine(host, self.id(), depth, with_sound_rules);
        let is_sound = differences.as_ref().is_ok_and(Vec::is_empty);
        self.has_passed.set(is_sound);
        if !is_sound && self.has_been_disturbed(host)? {
            return Ok(None);
        }
        Ok(Some(differences?))
    }

    fn has_been_disturbed(&self, host: &Host) -> Result<bool> {
        let is_as_it_was = |now: Entry| {
            let has_died = self.standing == Standing::Live && now.liveness != Liveness::Live;
            !now.is_being_deleted && !has_died && now.record.as_ref() == Some(&self.record)
        };
        Ok(ops::is_busy(host, self.id())?
            || !ops::entry(host, self.id().key())?.is_some_and(is_as_it_was))
    }

    pub fn repair_order(&self) -> Order {
        Order {
            id: self.id().clone(),
            new_sandbox: self.new_sandbox.clone(),
            restores_inside: false,
        }
    }
}

/// Whether an allocation's link is in a namespace that Docker has given up, and something else holds open.
fn is_left_behind(host: &Host, record: &Record) -> Result<bool> {
    let path = Path::new(&record.placement.sandbox);
    // From a pod, the whole directory may be out of sight.
    let has_gone = || !path.exists() && path.parent().is_some_and(Path::exists);
    Ok(record.allocation().is_some() && has_gone() && engine::is_forsaken(host, record)?)
}

pub struct Inventory {
    /// Newest first.
    pub attachments: Vec<Attachment>,
    pub names: Names,
    /// What is wrong with the journals' files.
    pub damage: Vec<String>,
    /// Why some that are listed as dead may only be cut off.
    pub docker_failure: Option<anyhow::Error>,
}

impl Inventory {
    pub fn take(host: &Host) -> Result<Self> {
        let mut inventory = Self::of(host, ops::entries(host)?, Docker::local())?;
        let is_live = |one: &Attachment| one.standing == Standing::Live;
        let live = inventory.attachments.iter().filter(|one| is_live(one));
        let mut waits = ops::waits(host, live.map(|one| &one.record))?;
        for attachment in inventory.attachments.iter_mut().filter(|one| is_live(one)) {
            attachment.waits = waits.remove(&attachment.id().key()).unwrap_or_default();
        }
        Ok(inventory)
    }

    /// Of only some journals. Who waits for a port is then as each record has it.
    pub fn of(host: &Host, mut entries: Vec<Entry>, mut docker: Docker) -> Result<Self> {
        entries.sort_by_key(|entry| Reverse(entry.record.as_ref().map(|one| one.placement.added)));
        let mut attachments = Vec::new();
        let mut damage = Vec::new();
        for mut entry in entries {
            damage.extend(entry.problem.take());
            attachments.extend(Attachment::judge(host, entry, &mut docker)?);
        }
        Ok(Self {
            names: Names::of(attachments.iter().map(|one| &one.record)),
            attachments,
            damage,
            docker_failure: docker.failure,
        })
    }

    /// Call just before all are examined. Compared together, their rules are read only once.
    pub fn compare_rules(&self, host: &Host) {
        let live = || (self.attachments.iter()).filter(|one| one.standing == Standing::Live);
        let sound = engine::with_sound_rules(host, live().map(|one| &one.record));
        live().for_each(|one| one.has_sound_rules.set(sound.contains(&one.id().key())));
    }

    /// Says on standard error what the inventory may be missing.
    pub fn with_warnings(self) -> Self {
        self.damage.iter().for_each(output::warn);
        if let Some(error) = &self.docker_failure {
            output::warn(format_args!("{error:#}"));
        }
        self
    }

    pub fn narrowed(mut self, selector: Option<&Selector>) -> Result<Self> {
        if let Some(selector) = selector {
            selector.narrow(&mut self.attachments, &self.names, |one| Some(one.id()))?;
        }
        Ok(self)
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.attachments.iter().map(|one| &one.record)
    }

    pub fn running(&self) -> impl Iterator<Item = &Attachment> {
        self.attachments
            .iter()
            .filter(|one| one.standing.should_work())
    }
}
