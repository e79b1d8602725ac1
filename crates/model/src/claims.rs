//! Who holds a host port. That follows from the records, and never from the rules that happen to be
//! loaded, which may be an old saved copy.

use std::collections::{BTreeMap, HashMap, HashSet};

use cni::AttachmentId;
use netfilter::HostPort;

use crate::{Difference, Part, Problem, Record, Resource, Stamp};

/// When ADD asked for an attachment's ports. Repair changes neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClaimTimes {
    pub first: Stamp,
    pub latest: Stamp,
}

/// Ports that an attachment has had to leave to another.
#[derive(Clone, Debug, PartialEq)]
pub struct Displacement {
    pub by: String,
    pub ports: Vec<HostPort>,
}

/// The ports that one live attachment asks for.
#[derive(Clone, Debug)]
pub struct Claim {
    pub id: AttachmentId,
    /// The cookie of its namespace. A runtime may give a new container an old one's ID.
    pub namespace: Option<u64>,
    pub times: ClaimTimes,
    pub ports: HashSet<HostPort>,
    /// Ports that it has lost, and does not get back while nothing runs in its namespace.
    pub forgone: HashSet<HostPort>,
    /// The holders that it was last seen to wait for.
    pub behind: HashMap<HostPort, String>,
}

impl Claim {
    /// `is_abandoned` is asked only if the attachment has lost a port.
    pub fn of<E>(
        record: &Record,
        is_abandoned: impl FnOnce() -> Result<bool, E>,
    ) -> Result<Option<Self>, E> {
        if !record.has(Part::Ports) {
            return Ok(None);
        }
        let mut forgone = record.displaced_ports();
        if !forgone.is_empty() && !is_abandoned()? {
            forgone.clear();
        }
        let added = record.placement.added;
        Ok(Some(Self {
            id: record.id.clone(),
            namespace: record.placement.cookie,
            times: record.claimed.unwrap_or(ClaimTimes {
                first: added,
                latest: added,
            }),
            ports: record.host_ports().collect(),
            forgone,
            behind: (record.displaced.iter())
                .flat_map(|loss| loss.ports.iter().map(|&port| (port, loss.by.clone())))
                .collect(),
        }))
    }

    pub fn is_same_container(&self, other: &Self) -> bool {
        (&self.id.container, self.namespace) == (&other.id.container, other.namespace)
    }
}

/// Where a claim stands on one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing<'a> {
    Holds,
    /// Another attachment of the same container holds it.
    StandsBy,
    /// For this holder, or else for something to run in its own namespace.
    Waits(Option<&'a AttachmentId>),
}

/// The ports that a claim waits for, by their holders. A forgone port may have none.
pub type Waits = BTreeMap<Option<String>, Vec<HostPort>>;

/// The claims of live attachments.
#[derive(Default)]
pub struct Claims {
    claims: Vec<Claim>,
    /// Places in `claims`.
    by_port: HashMap<HostPort, Vec<usize>>,
}

impl Claims {
    pub fn insert(&mut self, claim: Claim) {
        for &port in &claim.ports {
            self.by_port
                .entry(port)
                .or_default()
                .push(self.claims.len());
        }
        self.claims.push(claim);
    }

    pub fn get(&self, id: &AttachmentId) -> Option<&Claim> {
        self.claims.iter().find(|claim| claim.id == *id)
    }

    pub fn on(&self, port: HostPort) -> impl Iterator<Item = &Claim> + Clone {
        let places = self.by_port.get(&port).into_iter().flatten();
        places.filter_map(|&place| self.claims.get(place))
    }

    /// The container with the newest claim has the port, through its first attachment that asks. But a
    /// claim that has left the port to an older one waits until that goes.
    pub fn holder(&self, port: HostPort) -> Option<&Claim> {
        let able = self.on(port).filter(|claim| !claim.forgone.contains(&port));
        let defers = |claim: &Claim| {
            let mut older = (able.clone()).filter(|one| one.times.first < claim.times.latest);
            (claim.behind.get(&port)).is_some_and(|by| older.any(|one| one.id.to_string() == *by))
        };
        let newest =
            (able.clone()).max_by_key(|claim| (!defers(claim), claim.times.latest, &claim.id))?;
        able.filter(|claim| claim.is_same_container(newest))
            .min_by_key(|claim| (claim.times.first, &claim.id))
    }

    pub fn standing(&self, claim: &Claim, port: HostPort) -> Standing<'_> {
        match self.holder(port) {
            Some(holder) if holder.id == claim.id => Standing::Holds,
            Some(holder) if holder.is_same_container(claim) => Standing::StandsBy,
            holder => Standing::Waits(holder.map(|holder| &holder.id)),
        }
    }

    pub fn waits_of(&self, claim: &Claim) -> Waits {
        let mut waits = Waits::new();
        for &port in &claim.ports {
            if let Standing::Waits(holder) = self.standing(claim, port) {
                let holder = holder.map(AttachmentId::to_string);
                waits.entry(holder).or_default().push(port);
            }
        }
        waits.values_mut().for_each(|ports| ports.sort_unstable());
        waits
    }
}

impl Difference {
    pub fn displaced(by: Option<String>, ports: Vec<HostPort>) -> Self {
        let resource = Resource::Rules(netfilter::Purpose::Ports);
        Self::unnamed(resource, Problem::Displaced { ports, by })
    }
}
