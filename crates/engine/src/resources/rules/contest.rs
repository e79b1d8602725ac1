//! The claims on the ports that one batch is about. Each journal is read once.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use cni::Key;
use model::{
    Claim, Claims, Difference, Liveness, Origin, Part, Problem, Record, Standing, Waits, summarise,
};
use netfilter::{HostPort, Plan, PortConflict};

use crate::attachment::{Attachment, journals, liveness, phase, unmanaged};
use crate::error::best_effort;
use crate::host::events;
use crate::host::port_index::{Access, PortIndex};
use crate::{Action, Host, Result};

pub(super) struct Contest<'h> {
    host: &'h Host,
    index: PortIndex<'h>,
    claims: Claims,
    claimants: HashMap<Key, Claimant>,
    /// The ports whose claims are all in `claims`.
    read: HashSet<HostPort>,
    /// Those that the batch may change.
    in_play: HashSet<HostPort>,
    /// The attachments whose ports the batch sees to.
    served: HashSet<Key>,
    /// Those among them that are served because another has gone, with what they get.
    next_holders: HashMap<Key, Vec<Difference>>,
    deaths: HashMap<Key, bool>,
    /// What the host's rules say of their owners' origins.
    origins: Option<HashMap<Key, Origin>>,
    /// The addresses behind unmanaged links, if the kernel can tell.
    unmanaged: Option<Option<HashSet<IpAddr>>>,
}

enum Claimant {
    Recorded(Box<Record>),
    /// The batch takes its ports away.
    Leaving,
    /// It has no record that can be read.
    Unknown,
}

impl<'h> Contest<'h> {
    pub fn new(host: &'h Host, access: Access) -> Self {
        Self {
            host,
            index: PortIndex::new(host, access),
            claims: Claims::default(),
            claimants: HashMap::new(),
            read: HashSet::new(),
            in_play: HashSet::new(),
            served: HashSet::new(),
            next_holders: HashMap::new(),
            deaths: HashMap::new(),
            origins: None,
            unmanaged: None,
        }
    }

    /// Call before any port is entered.
    pub fn withdraw(&mut self, key: &Key) {
        self.claimants.insert(key.clone(), Claimant::Leaving);
    }

    pub fn record(&self, key: &Key) -> Option<&Record> {
        match self.claimants.get(key)? {
            Claimant::Recorded(record) => Some(record),
            Claimant::Leaving | Claimant::Unknown => None,
        }
    }

    pub fn holder(&self, port: HostPort) -> Option<&Claim> {
        self.claims.holder(port)
    }

    /// Brings `ports` into play, with all their claims.
    pub fn enter(&mut self, ports: &HashSet<HostPort>) -> Result<()> {
        self.in_play.extend(ports);
        self.read_claims_on(ports)
    }

    fn read_claims_on(&mut self, ports: &HashSet<HostPort>) -> Result<()> {
        for &port in ports {
            if self.read.insert(port) {
                for key in self.index.claimants(port)? {
                    self.read_claimant(&key)?;
                }
            }
        }
        Ok(())
    }

    fn read_claimant(&mut self, key: &Key) -> Result<()> {
        if self.claimants.contains_key(key) {
            return Ok(());
        }
        let Some(record) = journals::read(self.host, key) else {
            self.claimants.insert(key.clone(), Claimant::Unknown);
            return Ok(());
        };
        let is_here = record.placement.origin.is_on_same_host(&self.host.here);
        if is_here && !phase::is_deleted(key) && !liveness::is_gone(self.host, key, &record)? {
            self.add_claim(&record)?;
        }
        self.claimants
            .insert(key.clone(), Claimant::Recorded(Box::new(record)));
        Ok(())
    }

    fn add_claim(&mut self, record: &Record) -> Result<()> {
        if let Some(claim) = Claim::of(record, || liveness::forgoes_ports(self.host, record))? {
            self.claims.insert(claim);
        }
        Ok(())
    }

    /// The ports that `record` wants and does not hold, and those among them that it waits for.
    pub fn judge(
        &mut self,
        record: &Record,
        wanted: &HashSet<HostPort>,
        conflicts: &[PortConflict],
    ) -> Result<(HashSet<HostPort>, Waits)> {
        let key = record.id.key();
        if self.claims.get(&record.id).is_none() {
            self.add_claim(record)?;
        }
        self.claimants
            .insert(key.clone(), Claimant::Recorded(Box::new(record.clone())));
        self.served.insert(key);
        self.enter(wanted)?;
        // A rule may lead to a claim that the index lacks.
        for key in conflicts
            .iter()
            .filter_map(|conflict| conflict.key.as_ref())
        {
            self.read_claimant(key)?;
        }
        let Some(claim) = self.claims.get(&record.id) else {
            return Ok(Default::default());
        };
        let mut lost = wanted.clone();
        lost.retain(|&port| self.claims.standing(claim, port) != Standing::Holds);
        Ok((lost, self.claims.waits_of(claim)))
    }

    /// Whether a record says all that the rule's owner claims.
    pub fn knows_claims_of(&self, conflict: &PortConflict) -> bool {
        match conflict
            .key
            .as_ref()
            .and_then(|key| self.claimants.get(key))
        {
            Some(Claimant::Recorded(record)) => !record.is_partial || record.has(Part::Ports),
            Some(Claimant::Leaving) => true,
            Some(Claimant::Unknown) | None => false,
        }
    }

    pub fn has_died(&mut self, plan: &mut Plan, conflict: &PortConflict) -> Result<bool> {
        let Some(key) = &conflict.key else {
            return conflict
                .target
                .map_or(Ok(false), |target| self.is_unused(target.ip()));
        };
        if let Some(&has_died) = self.deaths.get(key) {
            return Ok(has_died);
        }
        let liveness = match self.record(key) {
            Some(record) => liveness::of_record(self.host, key, record)?,
            None => liveness::of_unrecorded(self.host, key, self.origin_of(plan, key)?.as_ref())?,
        };
        self.deaths.insert(key.clone(), liveness == Liveness::Dead);
        Ok(liveness == Liveness::Dead)
    }

    fn origin_of(&mut self, plan: &mut Plan, key: &Key) -> Result<Option<Origin>> {
        if self.origins.is_none() {
            let markers = plan.owner_markers()?.into_iter();
            let origins =
                markers.filter_map(|marker| Some((marker.key, Origin::parse(&marker.origin)?)));
            self.origins = Some(origins.collect());
        }
        Ok(self
            .origins
            .as_ref()
            .and_then(|origins| origins.get(key).cloned()))
    }

    /// Whether no container of the reference plugins can have this address.
    fn is_unused(&mut self, address: IpAddr) -> Result<bool> {
        if self.unmanaged.is_none() {
            let links = unmanaged::unmanaged_addresses(self.host)?;
            self.unmanaged = Some(links.map(|links| links.into_keys().collect()));
        }
        Ok(matches!(&self.unmanaged, Some(Some(used)) if !used.contains(&address)))
    }

    pub fn unserved_holders(&self, ports: &HashSet<HostPort>) -> BTreeSet<Key> {
        let holders: BTreeSet<_> = (ports
            .iter()
            .filter_map(|&port| Some(&self.claims.holder(port)?.id)))
        .collect();
        let keys = holders.into_iter().map(|id| id.key());
        keys.filter(|key| !self.served.contains(key)).collect()
    }

    pub fn note_next_holder(&mut self, key: &Key, found: &[Difference]) {
        self.next_holders.insert(key.clone(), found.to_vec());
    }

    /// Leaves the index with just the live claims on the ports in play.
    pub fn update_index(&mut self) {
        let mut keys = BTreeMap::new();
        for &port in &self.in_play {
            let key_of = |claim: &Claim| {
                keys.entry(claim.id.clone())
                    .or_insert_with(|| claim.id.key())
                    .clone()
            };
            self.index
                .set(port, self.claims.on(port).map(key_of).collect());
        }
        self.index.write();
    }

    /// Tells the other claimants' records which ports they now wait for. That only serves the operator,
    /// and keeps an abandoned one from taking over, so one that is busy does without.
    pub fn note_displacements(mut self) {
        let claims = self.in_play.iter().flat_map(|&port| self.claims.on(port));
        let ids: BTreeSet<_> = claims.map(|claim| &claim.id).collect();
        let keys: Vec<_> = ids.into_iter().map(|id| id.key()).collect();
        for key in keys {
            if self.next_holders.contains_key(&key) || !self.served.contains(&key) {
                best_effort(self.note_displacement_of(&key));
            }
        }
    }

    fn note_displacement_of(&mut self, key: &Key) -> Result<()> {
        let Some(record) = self.record(key).cloned() else {
            return Ok(());
        };
        let waits = match self.next_holders.get(key) {
            Some(found) => {
                let regained: Vec<_> = found
                    .iter()
                    .filter(|one| !one.is_a_waiting_claim())
                    .collect();
                if !regained.is_empty() {
                    let detail = format!("took over its ports: {}", summarise(&regained, "; "));
                    events::log(self.host, Action::Repair, &record, &detail);
                }
                waits_in(found)
            }
            None => {
                // The lock has been given up.
                self.index.forbid_writing();
                self.read_claims_on(&record.host_ports().collect())?;
                let claim = self.claims.get(&record.id);
                claim
                    .map(|claim| self.claims.waits_of(claim))
                    .unwrap_or_default()
            }
        };
        if !is_noted(&record, &waits)
            && let Some(mut other) = Attachment::try_lock(self.host, &record.id)?
            && other.record == record
        {
            note_waits(&mut other, waits);
        }
        Ok(())
    }
}

fn waits_in(found: &[Difference]) -> Waits {
    let wait = |difference: &Difference| match &difference.problem {
        Problem::Displaced { ports, by } => Some((by.clone(), ports.clone())),
        _ => None,
    };
    found.iter().filter_map(wait).collect()
}

fn is_noted(record: &Record, waits: &Waits) -> bool {
    record.displaced_ports() == waits.values().flatten().copied().collect()
}

/// Notes in an attachment's own record the waits among the differences that a batch found.
pub(crate) fn note_own_waits(attachment: &mut Attachment, found: &[Difference]) {
    let waits = waits_in(found);
    if !is_noted(&attachment.record, &waits) {
        note_waits(attachment, waits);
    }
}

fn note_waits(attachment: &mut Attachment, waits: Waits) {
    for loss in attachment.record.note_waits(waits) {
        let words = Difference::displaced(Some(loss.by), loss.ports).to_string();
        events::log(
            attachment.host,
            Action::Displace,
            &attachment.record,
            &words,
        );
    }
    best_effort(attachment.save());
}
