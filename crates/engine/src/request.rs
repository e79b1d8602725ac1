//! One call of one of our plugins.

use cni::{CniResult, Config, Target};
use kernel::{Mac, Namespace};
use model::{Definition, Edit, Hints, Ipam, Part, Plugin, Record};

use crate::Result;

pub(crate) struct Request {
    pub name: &'static str,
    pub part: Part,
    pub plugin: Box<dyn Plugin>,
    pub hints: Hints,
    /// The MAC that the interface had when its chain was last run.
    pub former_mac: Option<Mac>,
}

impl Request {
    pub fn read(definition: &Definition, config: &Config, target: &Target) -> cni::Result<Self> {
        Ok(Self {
            name: definition.name,
            part: definition.part,
            plugin: (definition.read)(config, Some(&target.args))?,
            hints: (definition.hints)(config),
            former_mac: None,
        })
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
