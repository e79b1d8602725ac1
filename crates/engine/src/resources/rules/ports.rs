//! The rules for one attachment's host ports: it gets those that it holds, and no others.

use std::collections::{BTreeSet, HashMap, HashSet};

use model::{Difference, Mode, Problem, Resource, Spec, Waits};
use netfilter::{Fault, HostPort, Owner, PortConflict, Purpose, Ruleset};

use super::localnet::Localnet;
use super::{Batch, Subject};
use crate::Result;
use crate::attachment::flags::Flag;

const RESOURCE: Resource = Resource::Rules(Purpose::Ports);

/// Returns the differences that are not the plan's faults.
pub(super) fn want(batch: &mut Batch, subject: &Subject, owner: &Owner) -> Result<Vec<Difference>> {
    let Subject {
        record,
        spec,
        options,
        ..
    } = subject;
    let (key, mode) = (&owner.key, options.mode);
    let former = subject.before.into_iter().flat_map(Spec::port_routes);
    batch.vacated.extend(former.map(|(port, _)| port));
    if spec.ports.is_empty() {
        batch.contest.withdraw(key);
        batch.want_exactly(subject, owner, Purpose::Ports, None)?;
        batch.plan.release_guard(key)?;
        batch.note_rerouted(key, &HashMap::new(), mode);
        return Ok(Vec::new());
    }

    let mut routes: HashMap<_, _> = spec.port_routes().collect();
    let wanted: HashSet<_> = routes.keys().copied().collect();
    let conflicts = batch
        .plan
        .port_conflicts(owner, &wanted, mode == Mode::Add)?;
    let (mut lost, mut waits) = batch.contest.judge(record, &wanted, &conflicts)?;
    let mut found = Vec::new();
    let mut evicted = Vec::new();
    for conflict in conflicts {
        match judge(batch, subject, &conflict, &wanted, &lost)? {
            Verdict::Leave => {}
            Verdict::Clear => evicted.push(conflict),
            Verdict::Evict => {
                let (port, by) = (conflict.port, conflict.name.clone());
                found.push(Difference::unnamed(
                    RESOURCE,
                    Problem::PortTaken { port, by },
                ));
                evicted.push(conflict);
            }
            Verdict::Wait => wait_for(&conflict, &mut lost, &mut waits),
        }
    }
    routes.retain(|port, _| !lost.contains(port));
    if mode != Mode::Check {
        batch.plan.evict(&evicted)?;
    }

    let rules = Ruleset::ports(&record.id, &spec.ports, &lost);
    batch.want_exactly(subject, owner, Purpose::Ports, Some(&rules))?;
    // A record that has just changed may give ports up, and one that is being adopted may lack some.
    if subject.before.is_none() && options.adoption.is_none() {
        let surplus = BTreeSet::from_iter(batch.plan.rerouted.difference(&wanted).copied());
        (batch.plan.faults).extend(surplus.into_iter().map(|port| Fault::SurplusPort { port }));
    }
    if Flag::StaleFlows.is_set(key) {
        found.push(Difference::unnamed(RESOURCE, Problem::StaleFlows));
        batch.plan.rerouted.extend(&wanted);
    }
    batch.note_rerouted(key, &routes, mode);
    batch.vacated.extend(lost);

    if let Some(localnet) = Localnet::needed_by(batch.host, subject)? {
        batch
            .plan
            .want_guard(&localnet.guard, options.adoption.is_some())?;
        found.extend(localnet.difference()?);
        batch.localnets.push(localnet);
    }
    found.extend(
        waits
            .into_iter()
            .map(|(by, ports)| Difference::displaced(by, ports)),
    );
    Ok(found)
}

/// What to do about another's rule.
enum Verdict {
    Leave,
    /// Remove it, as a dead container's that could shadow ours.
    Clear,
    /// Remove it, as it takes a port that is ours.
    Evict,
    /// Its owner lives and has no record of its claim, so only an ADD may take the port, if nothing serves it.
    Wait,
}

fn judge(
    batch: &mut Batch,
    subject: &Subject,
    conflict: &PortConflict,
    wanted: &HashSet<HostPort>,
    lost: &HashSet<HostPort>,
) -> Result<Verdict> {
    let (contest, plan) = (&mut batch.contest, &mut batch.plan);
    // Which of the reference's own rules came first is not for us to undo.
    let is_tolerated = subject.options.adoption.is_some() && conflict.key.is_none();
    Ok(if lost.contains(&conflict.port) {
        Verdict::Leave
    } else if !wanted.contains(&conflict.port) || is_tolerated {
        if contest.has_died(plan, conflict)? {
            Verdict::Clear
        } else {
            Verdict::Leave
        }
    } else if contest.knows_claims_of(conflict)
        || contest.has_died(plan, conflict)?
        || (subject.options.mode == Mode::Add && !batch.unrecorded.serves(batch.host, conflict)?)
    {
        Verdict::Evict
    } else {
        Verdict::Wait
    })
}

fn wait_for(conflict: &PortConflict, lost: &mut HashSet<HostPort>, waits: &mut Waits) {
    lost.insert(conflict.port);
    let ports = waits.entry(Some(conflict.name.clone())).or_default();
    let place = ports.partition_point(|port| *port < conflict.port);
    ports.insert(place, conflict.port);
}
