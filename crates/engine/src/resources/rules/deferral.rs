//! A container that serves its port keeps it. The newcomer's claim waits.

use std::collections::{BTreeMap, HashMap, HashSet};

use kernel::Namespace;
use model::{Claim, Difference, Record};
use netfilter::{HostPort, PortConflict};

use super::contest::Contest;
use crate::attachment::inside::Servers;
use crate::attachment::{liveness, tags, unmanaged};
use crate::host::port_index::Access;
use crate::host::{clock, events};
use crate::{Action, Host, Result};

/// Notes in `record` that an ADD asks for its ports, and which of them it leaves to their holders. That
/// is written before any rule, so no other call takes the new claim for the winner.
pub(crate) fn renew_claim(host: &Host, record: &mut Record) -> Result<()> {
    record.renew_claim(clock::now(host)?);
    let Some(own) = Claim::of(record, || Ok::<_, crate::Error>(false))? else {
        return Ok(());
    };
    let mut contest = Contest::new(host, Access::Read);
    contest.enter(&own.ports)?;
    let mut by_holder: BTreeMap<_, HashSet<HostPort>> = BTreeMap::new();
    for &port in &own.ports {
        if let Some(holder) = contest
            .holder(port)
            .filter(|one| !one.is_same_container(&own))
        {
            by_holder.entry(&holder.id).or_default().insert(port);
        }
    }
    let mut waits = model::Waits::new();
    for (id, ports) in by_holder {
        // A scheduler gives a port out again only once it has given up the old holder.
        let is_a_rival = |holder: &&Record| {
            holder.scheduler().is_none() || holder.scheduler() != record.scheduler()
        };
        if let Some(holder) = contest.record(&id.key()).filter(is_a_rival) {
            waits.insert(Some(id.to_string()), served_among(host, holder, ports)?);
        }
    }
    waits.retain(|_, ports| !ports.is_empty());
    record.is_deferred = !waits.is_empty();
    for loss in record.note_waits(waits) {
        let words = Difference::displaced(Some(loss.by), loss.ports).to_string();
        events::log(host, Action::Displace, &*record, &words);
    }
    Ok(())
}

fn served_among(host: &Host, holder: &Record, ports: HashSet<HostPort>) -> Result<Vec<HostPort>> {
    let Some(namespace) = liveness::namespace_by_any_path(host, holder)? else {
        return Ok(Vec::new());
    };
    let servers = Servers::of(namespace)?;
    let targets: HashMap<_, _> = holder.ports().iter().flat_map(|one| one.routes()).collect();
    let mut served = Vec::new();
    for port in ports {
        if servers.serve(port.protocol, targets.get(&port).map(|to| to.port()))? {
            served.push(port);
        }
    }
    served.sort_unstable();
    Ok(served)
}

/// The servers of the holders that have no record, such as the reference plugins' containers.
#[derive(Default)]
pub(super) struct Unrecorded(HashMap<String, Option<Servers>>);

impl Unrecorded {
    pub fn serves(&mut self, host: &Host, rule: &PortConflict) -> Result<bool> {
        if !self.0.contains_key(&rule.name) {
            let servers = namespace_behind(host, rule)?.map(Servers::of).transpose()?;
            self.0.insert(rule.name.clone(), servers);
        }
        let port = rule.target.map(|to| to.port());
        let servers = self.0.get(&rule.name).and_then(Option::as_ref);
        servers.map_or(Ok(false), |servers| servers.serve(rule.port.protocol, port))
    }
}

fn namespace_behind(host: &Host, rule: &PortConflict) -> Result<Option<Namespace>> {
    let link = match (&rule.key, rule.target) {
        (Some(key), _) => tags::link_of(host, key, None)?,
        (None, Some(to)) => {
            unmanaged::unmanaged_addresses(host)?.and_then(|mut all| all.remove(&to.ip()))
        }
        (None, None) => None,
    };
    let id = link.and_then(|link| link.peer_namespace);
    id.map_or(Ok(None), |id| liveness::namespace_with_id(host, id))
}
