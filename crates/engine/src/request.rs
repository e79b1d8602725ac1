//! One call of one of our plugins.

use cni::{CniResult, Config, Target};
use kernel::{Mac, Namespace};
use model::{Definition, Edit, Hints, Ipam, Part, Plugin, Record};

use crate::transaction::Intent;
use crate::{Host, Result};

pub(crate) struct Request {
    pub name: &'static str,
    pub part: Part,
    pub plugin: Box<dyn Plugin>,
    pub hints: Hints,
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
        intent: Intent,
    ) -> cni::Result<Self> {
        let read = |config: &Config| {
            Ok(Self {
                name: definition.name,
                part: definition.part,
                plugin: (definition.read)(config, Some(&target.args))?,
                hints: (definition.hints)(config),
                former_mac: None,
                as_listed: None,
            })
        };
        let overrides = &host.settings.overrides;
        if intent == Intent::Add {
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
        record.edits_of(self.name).iter().chain(leases)
    }
}
