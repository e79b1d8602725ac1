//! Telling a flush from the everyday deletion of a rule, at a cost that does not grow with the
//! host: a flush hits all attachments alike, so one of each kind is enough to look at.

use std::collections::BTreeMap;

use anyhow::Result;
use cni::AttachmentId;
use kernel::Family;
use model::Record;
use netfilter::{Backend, Flavour};

const LEGACY: Backend = Backend::Iptables(Flavour::Legacy);

/// What decides which tables an attachment has rules in.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    network: String,
    has_ports: bool,
    uses_legacy: bool,
}

#[derive(Default)]
pub struct Sentinels {
    /// The attachments that were sound at the last look at everything, newest first.
    kinds: BTreeMap<Kind, Vec<AttachmentId>>,
    /// The outlines of iptables-legacy's tables at the last poll.
    legacy: Vec<Vec<u8>>,
}

impl Sentinels {
    /// Chooses them afresh.
    pub fn post<'a>(&mut self, sound: impl Iterator<Item = &'a Record>) {
        self.kinds.clear();
        for record in sound {
            let spec = record.spec();
            let masquerade = spec.masquerade;
            let ports = spec.ports.first().map(|ports| ports.backend);
            let mut passages = spec.forwarding.iter().flat_map(|one| &one.passages);
            if masquerade.or(ports).is_some() || spec.forwarding.is_some() {
                let kind = Kind {
                    network: record.id.network.clone(),
                    has_ports: ports.is_some(),
                    uses_legacy: [masquerade, ports].contains(&Some(LEGACY))
                        || passages.any(|passage| passage.flavour == Flavour::Legacy),
                };
                self.kinds.entry(kind).or_default().push(record.id.clone());
            }
        }
    }

    /// Those of each kind, any one of which can speak for the rest. The oldest come
    /// first, as the least likely to have gone since.
    pub fn by_kind(&self) -> impl Iterator<Item = impl Iterator<Item = &AttachmentId>> {
        self.kinds.values().map(|ids| ids.iter().rev())
    }

    pub fn needs_polling(&self) -> bool {
        self.kinds.keys().any(|kind| kind.uses_legacy)
    }

    /// Whether iptables-legacy has gained or lost a rule since the last call. This runs no program.
    pub fn legacy_has_changed(&mut self) -> Result<bool> {
        let mut outlines = Vec::new();
        for family in Family::BOTH.into_iter().filter(|_| self.needs_polling()) {
            for name in ["filter", "nat", "raw"] {
                let table = kernel::legacy_table(family, name)?;
                outlines.extend(table.map(|table| table.outline().to_vec()));
            }
        }
        Ok(std::mem::replace(&mut self.legacy, outlines) != self.legacy)
    }

    /// For after a repair: a second flush would look just like the first, and so like no change.
    pub fn forget_legacy(&mut self) {
        self.legacy.clear();
    }
}
