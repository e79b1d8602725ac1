//! One call of one of our plugins.

use cni::{CniResult, Config, Target};
use kernel::{Mac, Namespace};
use model::{Definition, Edit, Hints, Ipam, ListEntry, Mode, Part, Plugin, Record, Step};

use crate::{Host, Result};

pub struct Request {
    pub name: &'static str,
    pub part: Part,
    pub plugin: Box<dyn Plugin>,
    pub hints: Hints,
    /// Whether it sets the MTUs of its result's interfaces, which came with version 1.1.
    pub reports_mtus: bool,
    /// Of its entry in the list, if a list can have the plugin twice.
    digest: Option<String>,
    /// The MAC that the interface had when its chain was last run.
    pub former_mac: Option<Mac>,
    /// The same call without the settings file's keys, if there are any and it is no ADD.
    pub as_listed: Option<Box<Self>>,
}

impl Request {
    /// With the settings file's keys. Only an ADD fails over those.
    pub fn read(
        host: &Host,
        definition: &Definition,
        config: &Config,
        target: &Target,
        mode: Mode,
    ) -> cni::Result<Self> {
        let digest = definition.part.adds_up().then(|| config.entry_digest());
        let read = |config: &Config| {
            Ok(Self {
                name: definition.name,
                part: definition.part,
                plugin: (definition.read)(config, Some(&target.args))?,
                hints: (definition.hints)(config),
                reports_mtus: config.version >= cni::Version::NEWEST
                    && matches!(definition.part, Part::Interface | Part::Overrides),
                digest: digest.clone(),
                former_mac: None,
                as_listed: None,
            })
        };
        let overrides = &host.settings.overrides;
        if mode == Mode::Add {
            return overrides.read(definition.name, config, read);
        }
        let mut request = overrides.read_leniently(definition.name, config, read)?;
        if overrides.apply(definition.name, config).is_some() {
            request.as_listed = read(config).ok().map(Box::new);
        }
        Ok(request)
    }

    /// Puts it after the plugins that gave this result.
    pub fn follow(&mut self, previous: Option<&CniResult>) {
        self.hints.previous = previous.cloned();
        if let Some(as_listed) = &mut self.as_listed {
            as_listed.follow(previous);
        }
    }

    /// The result of the plugins before it.
    pub fn previous(&self) -> Option<&CniResult> {
        self.hints.previous.as_ref()
    }

    /// An IPAM plugin never enters the namespace, and its callers may name none that exists.
    pub fn namespace(&self, target: &Target) -> Result<Option<Namespace>> {
        Ok(match self.part {
            Part::Leases => target.find_namespace()?,
            _ => Some(target.namespace()?),
        })
    }

    /// Its recorded edits. The leases are those of any plugin that takes leases.
    pub fn edits_in<'r>(&self, record: &'r Record) -> impl Iterator<Item = &'r Edit> + use<'r> {
        let takes_leases = matches!(self.plugin.ipam(), Ipam::Leases(_));
        let leases = record
            .edits()
            .filter(move |edit| takes_leases && edit.part() == Part::Leases);
        record
            .edits_in(&self.step_in(record, Vec::new()).slot)
            .iter()
            .chain(leases)
    }

    fn entry(&self, record: &Record) -> Option<ListEntry> {
        let inside = self
            .previous()
            .and_then(|previous| previous.inside(&record.id.ifname));
        Some(ListEntry {
            digest: self.digest.clone()?,
            follows_interface: inside.is_some(),
        })
    }

    /// Its step with these edits, for a CHECK or a repair. One that is recorded keeps its entry.
    pub fn step_in(&self, record: &Record, edits: Vec<Edit>) -> Step {
        let entry = self.entry(record);
        let slot = record.slot_to_check(self.name, entry.as_ref());
        let recorded = record.steps.iter().find(|step| step.slot == slot);
        Step {
            entry: recorded.map_or(entry, |step| step.entry.clone()),
            slot,
            edits,
        }
    }

    /// Its step with these edits, for an ADD.
    pub fn new_step_in(&self, record: &Record, edits: Vec<Edit>) -> Step {
        let entry = self.entry(record);
        Step {
            slot: record.slot_to_fill(self.name, entry.as_ref()),
            entry,
            edits,
        }
    }
}
