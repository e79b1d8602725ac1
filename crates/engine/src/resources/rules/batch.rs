//! One change of the host's rules, for one attachment or for many.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem::take;

use cni::Key;
use kernel::Link;
use model::{Difference, LeaseState, Mode, Problem, Record, Resource, Spec};
use netfilter::{Containers, Forwarding, HostPort, Owner, OwnerMarker, Plan, Purpose, Ruleset};

use super::contest::Contest;
use super::deferral::Unrecorded;
use super::localnet::{self, Localnet};
use super::{StaleFlows, Subject, owner, ports};
use crate::attachment::flags::Flag;
use crate::attachment::{journals, tags, unmanaged};
use crate::error::{best_effort, despite_the_disk};
use crate::host::port_index::Access;
use crate::resources::leases;
use crate::{Host, Result};

pub struct Batch<'a, 'h> {
    pub(super) host: &'h Host,
    pub plan: Plan<'h>,
    pub(super) contest: Contest<'h>,
    pub(super) unrecorded: Unrecorded,
    pub(super) flows: &'a mut StaleFlows,
    /// Ports that somebody has left, or may not have. Each one's holder gets its rules.
    pub(super) vacated: HashSet<HostPort>,
    /// They get `route_localnet` once their guards are in place.
    pub(super) localnets: Vec<Localnet>,
    access: Access,
}

/// An attachment whose rules are to go.
pub(crate) struct RemovedOwner<'a> {
    pub owner: Owner,
    pub record: Option<&'a Record>,
    /// What it may have in firewalld, where nothing says whose a source is.
    pub forwarding: Option<&'a Forwarding>,
}

impl<'a, 'h> Batch<'a, 'h> {
    pub(super) fn new(
        host: &'h Host,
        plan: Plan<'h>,
        flows: &'a mut StaleFlows,
        access: Access,
    ) -> Self {
        Self {
            host,
            plan,
            contest: Contest::new(host, access),
            unrecorded: Unrecorded::default(),
            flows,
            vacated: HashSet::new(),
            localnets: Vec::new(),
            access,
        }
    }

    /// Plans for the subject to have its rules of these purposes. Returns how they differ now.
    pub(crate) fn want(
        &mut self,
        subject: &Subject,
        purposes: &[Purpose],
    ) -> Result<Vec<Difference>> {
        let (host, owner) = (self.host, owner(subject.record));
        if subject.options.mode == Mode::Repair {
            self.plan.containers = Some(Box::new(move || containers_of(host)));
        }
        let mut found = Vec::new();
        for &purpose in purposes {
            let others = match purpose {
                Purpose::Ports => ports::want(self, subject, &owner)?,
                _ => self.want_unshared(subject, &owner, purpose)?,
            };
            let faults = take(&mut self.plan.faults).into_iter();
            found.extend(
                faults.map(|fault| {
                    Difference::unnamed(Resource::Rules(purpose), Problem::Rule(fault))
                }),
            );
            found.extend(others);
        }
        Ok(found)
    }

    /// For the kinds of rule that attachments do not compete for. Returns the differences that are not
    /// the plan's faults.
    fn want_unshared(
        &mut self,
        subject: &Subject,
        owner: &Owner,
        purpose: Purpose,
    ) -> Result<Vec<Difference>> {
        let Subject {
            record,
            spec,
            options,
            ..
        } = subject;
        let mut host_end = None;
        if purpose == Purpose::SourceFilter && spec.filters_source_mac {
            let adopted = || options.adoption?.host_end.clone();
            host_end = tags::link_of(self.host, &owner.key, Some(record))?.or_else(adopted);
        }
        let rules = ruleset(record, spec, purpose, host_end.as_ref());
        self.want_exactly(subject, owner, purpose, rules.as_ref())?;
        if purpose != Purpose::Masquerade {
            return Ok(Vec::new());
        }
        let is_unfinished = rules.is_some() && Flag::Unmasqueraded.is_set(&owner.key);
        let comes_back = rules.is_some() && subject.was_running && !self.plan.faults.is_empty();
        if self.access == Access::Write && (is_unfinished || comes_back) {
            self.flows.expect_from(&owner.key, spec);
        }
        // Every container on a link keeps its guard, since the one that needed it may have gone.
        if let Some(name) = spec.way_to_host()
            && let Some(link) = self.host.socket.link_named(name)?
        {
            for guard in localnet::guards_of(&link) {
                self.plan.want_guard(&guard, options.adoption.is_some())?;
            }
        }
        let unfinished = Difference::unnamed(Resource::Rules(purpose), Problem::UnmasqueradedFlows);
        Ok(Vec::from_iter(is_unfinished.then_some(unfinished)))
    }

    pub(super) fn want_exactly(
        &mut self,
        subject: &Subject,
        owner: &Owner,
        purpose: Purpose,
        rules: Option<&Ruleset>,
    ) -> Result<()> {
        let is_adopted = subject.options.adoption.is_some();
        if let Some(rules) = rules {
            self.plan.want(owner, rules, is_adopted)?;
        }
        // It may also have rules in another family or back end, or from the reference plugins.
        // Of those, a comparison minds only the ports, which let traffic in.
        if self.access == Access::Write || (purpose == Purpose::Ports && !is_adopted) {
            self.plan.release(owner, purpose, None, rules)?;
        }
        Ok(())
    }

    /// Plans to remove all of an owner's rules of these purposes.
    pub(crate) fn release(&mut self, removed: &RemovedOwner, purposes: &[Purpose]) -> Result<()> {
        let (owner, key) = (&removed.owner, &removed.owner.key);
        let recorded = removed.record.map(|record| (record, record.spec()));
        for &purpose in purposes {
            let rules = match purpose {
                Purpose::Forward => {
                    if let Some(id) = &owner.id {
                        self.spare_successors(key, &id.network)?;
                    }
                    if let Some(record) = removed.record {
                        self.spare_unrecorded_successors(record)?;
                    }
                    removed.forwarding.map(|one| Ruleset::forward(one, &[]))
                }
                _ => (recorded.as_ref())
                    .and_then(|(record, spec)| ruleset(record, spec, purpose, None)),
            };
            self.plan.release(owner, purpose, rules.as_ref(), None)?;
        }
        if !purposes.contains(&Purpose::Ports) {
            return Ok(());
        }
        self.plan.release_guard(key)?;
        let claimed = || removed.record.into_iter().flat_map(Record::host_ports);
        if Flag::StaleFlows.is_set(key) {
            self.plan.rerouted.extend(claimed());
        } else if let Some((_, spec)) = recorded.filter(|(record, _)| !record.is_partial) {
            self.flows.note_former_routes(&spec);
        }
        self.contest.withdraw(key);
        self.vacated.extend(claimed());
        self.note_rerouted(key, &HashMap::new(), Mode::Add);
        Ok(())
    }

    /// Keeps the forwarding rules of any address that has since gone from `key` to another attachment.
    /// After an old ruleset has been restored, the host's rules do not show that.
    pub fn spare_successors(&mut self, key: &Key, network: &str) -> Result<()> {
        for address in self.plan.forwarded_addresses(key)? {
            let holder =
                tags::link_with(self.host, network, address)?.and_then(|link| tags::key_on(&link));
            let record = holder
                .filter(|holder| holder != key)
                .and_then(|holder| journals::read(self.host, &holder));
            if record.is_some_and(|record| record.forwarding().is_some()) {
                self.plan.spare_forwarding([address]);
            }
        }
        Ok(())
    }

    /// Likewise for an address that the reference plugins have since leased to a container of theirs.
    fn spare_unrecorded_successors(&mut self, record: &Record) -> Result<()> {
        for (address, lease) in despite_the_disk(leases::observe(record))? {
            if matches!(lease, LeaseState::HeldBy(_))
                && unmanaged::unmanaged_link_may_have(self.host, address)?
            {
                self.plan.spare_forwarding([address]);
            }
        }
        Ok(())
    }

    /// Plans to remove the rules that have these markers.
    pub fn release_markers(&mut self, markers: &HashSet<OwnerMarker>) -> Result<()> {
        self.plan.release_markers(markers)?;
        if let Some(marker) = markers.iter().next() {
            self.note_rerouted(&marker.key, &HashMap::new(), Mode::Repair);
        }
        Ok(())
    }

    /// Notes the ports that the plan has just changed on behalf of `key`, which holds those of `routes`.
    pub(super) fn note_rerouted(
        &mut self,
        key: &Key,
        routes: &HashMap<HostPort, std::net::SocketAddr>,
        mode: Mode,
    ) {
        let rerouted = take(&mut self.plan.rerouted);
        if self.access == Access::Write && !rerouted.is_empty() {
            self.vacated
                .extend(rerouted.iter().filter(|port| !routes.contains_key(port)));
            let ports = rerouted
                .into_iter()
                .map(|port| (port, routes.get(&port).copied()));
            self.flows.expect(key, ports, mode);
        }
    }

    /// The holders of the vacated ports, but for those that the batch serves already.
    pub(super) fn next_holders(&mut self) -> Result<BTreeSet<Key>> {
        let vacated = take(&mut self.vacated);
        self.contest.enter(&vacated)?;
        Ok(self.contest.unserved_holders(&vacated))
    }

    pub(super) fn reassign_freed_ports(&mut self, next_holders: &BTreeSet<Key>) -> Result<()> {
        for key in next_holders {
            let Some(record) = self.contest.record(key).cloned() else {
                continue;
            };
            let found = self.want(
                &Subject::to_repair(&record, &record.spec()),
                &[Purpose::Ports],
            )?;
            self.contest.note_next_holder(key, &found);
        }
        Ok(())
    }

    pub(super) fn apply(mut self) -> Result<Contest<'h>> {
        // First, so that a claim is known even if this call gets no further.
        self.contest.update_index();
        localnet::apply_guarded(self.plan)?;
        self.localnets
            .iter()
            .try_for_each(|localnet| localnet.turn_on(self.host))?;
        Ok(self.contest)
    }
}

fn containers_of(host: &Host) -> Containers {
    let mut containers = Containers::default();
    for record in best_effort(journals::records(host)).into_iter().flatten() {
        let spec = record.spec();
        containers.addresses.extend(record.addresses());
        let link = spec
            .way_to_host()
            .map(|name| &**name)
            .or(spec.host_end().map(|(name, _)| name));
        containers.links.extend(link.map(String::from));
    }
    containers
}

/// An attachment's rules of one purpose, as if it held all its ports.
pub fn ruleset(
    record: &Record,
    spec: &Spec,
    purpose: Purpose,
    host_end: Option<&Link>,
) -> Option<Ruleset> {
    match purpose {
        Purpose::Masquerade => Some(Ruleset::masquerade(
            &record.id,
            spec.masquerade?,
            &spec.container_networks(),
            &spec.unmasqueraded,
        )),
        Purpose::SourceFilter if spec.filters_source_mac => {
            let name = host_end.map_or(spec.host_end()?.0, |link| &link.name);
            Some(Ruleset::source_filter(name, spec.container_mac()?))
        }
        Purpose::SourceFilter => None,
        Purpose::Forward => Some(Ruleset::forward(spec.forwarding.as_ref()?, &spec.ports)),
        Purpose::Ports if spec.ports.is_empty() => None,
        Purpose::Ports => Some(Ruleset::ports(&record.id, &spec.ports, &HashSet::new())),
    }
}
