//! What is remembered of an attachment: enough to rebuild or remove it with no other input.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use cni::{AttachmentId, CniResult, Invocation};
use kernel::sysctl::Reading;
use kernel::{Mac, RoutingRule};
use netfilter::{Backend, Forwarding, HostPort, PortMappings, Purpose};

use crate::{
    Attribute, Chain, ClaimTimes, Displacement, Edit, FinalResult, Hold, Leases, LinkId, LinkKind,
    ListEntry, Part, Placement, Slot, Spec, Stamp, Standalone, Waits,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub id: AttachmentId,
    pub placement: Placement,
    /// When it was first seen dead, if that was in the boot in which it lived.
    pub dead_since: Option<Stamp>,
    /// Whether the container may have things that are not recorded, as after a journal was lost.
    pub is_partial: bool,
    /// The edits of our own plugins, in chain order.
    pub steps: Vec<Step>,
    /// Those that a repeated ADD of the list has yet to reach.
    pub unreached: Vec<Slot>,
    pub claimed: Option<ClaimTimes>,
    pub displaced: Vec<Displacement>,
    /// The chains that have been run on a runtime's behalf.
    pub chains: Vec<Chain>,
    /// Whether its ADD found some of its ports in use, and left them to their holders.
    pub is_deferred: bool,
    /// Set from when a repair finds the interface gone until packets may pass again.
    pub rebuild: Option<Rebuild>,
    pub own_mac: Option<OwnMac>,
    /// `CNI_PATH` at its ADD, where a rebuild finds the list's other plugins.
    pub search_path: Option<String>,
}

/// How far the making of a lost interface has come.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rebuild {
    /// Whether the namespace is the one in which the whole list has once succeeded.
    pub is_in_place: bool,
    /// So many plugins of the runtime's list have had their turn.
    pub replayed: usize,
    /// Why the last attempt failed.
    pub failure: Option<String>,
}

/// The MAC that the container gets when it asks for none.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnMac {
    pub mac: Mac,
    /// A digest of the ID of the machine that chose it. A clone of its disk must choose another.
    pub machine: String,
}

/// What one entry of the list asked for.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub slot: Slot,
    /// `None` for a plugin that a list can have only once, and where an older release wrote the step.
    pub entry: Option<ListEntry>,
    pub edits: Vec<Edit>,
}

/// How far a call may go inside a container whose link exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mandate {
    /// All that is there belongs to the container.
    Heal,
    /// An operator has asked for it to be put back.
    Restore,
    /// The runtime is at work on the whole list.
    Add,
}

impl Record {
    pub fn new(id: AttachmentId) -> Self {
        Self {
            id,
            placement: Placement::default(),
            dead_since: None,
            is_partial: false,
            steps: Vec::new(),
            unreached: Vec::new(),
            claimed: None,
            displaced: Vec::new(),
            chains: Vec::new(),
            is_deferred: false,
            rebuild: None,
            own_mac: None,
            search_path: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.chains.is_empty()
    }

    pub fn ran_a_chain(&self) -> bool {
        (self.chains.iter()).any(|chain| chain.latest_result().is_some())
    }

    pub fn edits(&self) -> impl DoubleEndedIterator<Item = &Edit> {
        self.steps.iter().flat_map(|step| &step.edits)
    }

    pub fn spec(&self) -> Spec {
        Spec::of(self.edits())
    }

    /// Those of all its entries in the list.
    pub fn edits_of<'a>(&'a self, plugin: &'a str) -> impl Iterator<Item = &'a Edit> {
        let steps = self
            .steps
            .iter()
            .filter(move |step| step.slot.plugin == plugin);
        steps.flat_map(|step| &step.edits)
    }

    /// None if the slot has no step.
    pub fn edits_in(&self, slot: &Slot) -> &[Edit] {
        let step = self.steps.iter().find(|step| step.slot == *slot);
        step.map_or(&[], |step| &step.edits)
    }

    pub fn edits_for(&self, parts: &[Part]) -> impl Iterator<Item = &Edit> {
        self.edits().filter(|edit| parts.contains(&edit.part()))
    }

    pub fn may_write_inside(&self, mandate: Mandate) -> bool {
        mandate != Mandate::Heal || self.rebuild.is_some()
    }

    pub fn has(&self, part: Part) -> bool {
        self.edits().any(|edit| edit.part() == part)
    }

    /// Replaces a slot's step. It keeps its place in the chain, or else goes last. The one that
    /// makes the interface comes first, since the others build on it.
    pub fn set_step(&mut self, new: Step) {
        let edits = &new.edits;
        // An attachment has one set of leases and one interface, whichever plugins gave them.
        let takes_leases = edits.iter().any(|edit| edit.part() == Part::Leases);
        let makes_interface = edits.iter().any(Edit::makes_interface);
        for step in &mut self.steps {
            let loses_interface = makes_interface && step.edits.iter().any(Edit::makes_interface);
            step.edits.retain(|edit| match edit.part() {
                Part::Leases => !takes_leases,
                Part::Interface => !loses_interface,
                _ => true,
            });
        }
        let place = self.steps.iter().position(|step| step.slot == new.slot);
        self.steps.retain(|step| step.slot != new.slot);
        let place = if makes_interface {
            0
        } else {
            place.unwrap_or(self.steps.len())
        };
        self.steps.insert(place, new);
        self.prune();
    }

    /// The same for a plugin that a list can have only once.
    pub fn set_edits(&mut self, plugin: &str, edits: Vec<Edit>) {
        let slot = Slot::first(plugin);
        self.set_step(Step {
            slot,
            entry: None,
            edits,
        });
    }

    /// Replaces only a plugin's leases.
    pub fn set_leases(&mut self, plugin: &str, leases: Leases) {
        let others = self
            .edits_of(plugin)
            .filter(|edit| edit.part() != Part::Leases);
        let edits = [Edit::Lease(leases)]
            .into_iter()
            .chain(others.cloned())
            .collect();
        self.set_edits(plugin, edits);
    }

    /// For an ADD. What later plugins planned from values that this step changes goes, until they plan anew.
    pub fn replan(&mut self, step: Step) {
        let makes_interface = step.edits.iter().any(Edit::makes_interface);
        let inside = |edits: &[Edit]| Spec::of(edits).link(&LinkId::Container).cloned();
        let links =
            makes_interface.then(|| inside(self.edits_in(&step.slot)).zip(inside(&step.edits)));
        if let Some((old, new)) = links.flatten() {
            if old
                .networks()
                .any(|one| !new.networks().any(|kept| kept.ip() == one.ip()))
            {
                self.forget_uses_of_addresses();
            }
            if (old.addresses, old.routes) != (new.addresses, new.routes) {
                self.forget(&[Part::PolicyRouting]);
            }
            if old.mtu != new.mtu {
                self.forget(&[Part::Overrides]);
            }
        }
        self.unreached.retain(|slot| *slot != step.slot);
        self.set_step(step);
    }

    /// Forgets what leads to its addresses, which are about to change or lapse.
    pub fn forget_uses_of_addresses(&mut self) {
        self.forget(&[Part::Ports, Part::Forwarding]);
        // A chain around this call sees to its own result.
        if self.chains.is_empty() {
            self.forget(&[Part::FinalResult]);
        }
    }

    pub fn without(&self, parts: &[Part]) -> Self {
        let mut record = self.clone();
        record.forget(parts);
        record
    }

    /// Notes what the kernel has made of the sysctls that have just been written. Returns whether that is news.
    pub fn note_sysctls(&mut self, readings: &BTreeMap<String, Reading>) -> bool {
        let mut is_news = false;
        for edit in self.steps.iter_mut().flat_map(|step| &mut step.edits) {
            let Edit::Override(overrides) = edit else {
                continue;
            };
            for sysctl in &mut overrides.sysctls {
                if let Some(Reading::Value(actual)) = readings.get(&sysctl.path)
                    && !sysctl.is_met_by(actual)
                {
                    sysctl.kept_as = Some(actual.clone());
                    is_news = true;
                }
            }
        }
        is_news
    }

    /// The record with other routing tables in place of those that `present` use for other addresses.
    pub fn with_own_tables(&self, present: &[RoutingRule]) -> Self {
        let mut record = self.clone();
        for edit in record.steps.iter_mut().flat_map(|step| &mut step.edits) {
            if let Edit::RouteByPolicy(routing) = edit {
                routing.leave_shared_tables(present);
            }
        }
        record
    }

    pub fn forget(&mut self, parts: &[Part]) {
        for step in &mut self.steps {
            step.edits.retain(|edit| !parts.contains(&edit.part()));
        }
        self.prune();
    }

    fn prune(&mut self) {
        self.steps.retain(|step| !step.edits.is_empty());
        let steps = &self.steps;
        (self.unreached).retain(|slot| steps.iter().any(|step| step.slot == *slot));
        if !self.has(Part::Ports) {
            self.displaced.clear();
        }
    }

    /// For a container that starts anew: it has its own MAC, whichever it asked for last time. `new` is
    /// for one that has had none on this machine.
    pub fn renew_mac(&mut self, machine: String, former: Option<Mac>, new: Mac) {
        let mac = match &self.own_mac {
            Some(own) if own.machine == machine => own.mac,
            Some(_) => {
                self.forget(&[Part::Interface]);
                new
            }
            None => self.spec().container_mac().or(former).unwrap_or(new),
        };
        self.own_mac = Some(OwnMac { mac, machine });
        for step in &mut self.steps {
            let is_the_mac =
                |edit: &Edit| matches!(edit, Edit::Set(LinkId::Container, Attribute::Mac(..)));
            step.edits.retain(|edit| !is_the_mac(edit));
        }
    }

    /// Where it has its masquerade or its ports.
    pub fn nat_backend(&self, purpose: Purpose) -> Option<Backend> {
        self.edits().find_map(|edit| match (edit, purpose) {
            (Edit::Masquerade(backend), Purpose::Masquerade) => Some(*backend),
            (Edit::Publish(ports), Purpose::Ports) => Some(ports.backend),
            _ => None,
        })
    }

    /// Notes that an ADD has just asked for the ports, which makes this the newest claim.
    pub fn renew_claim(&mut self, now: Stamp) {
        let first = self.claimed.map_or(now, |times| times.first);
        self.claimed = Some(ClaimTimes { first, latest: now });
        self.displaced.clear();
        self.is_deferred = false;
    }

    /// A call that has left edits here counts as made in process, if its program is one of ours.
    /// Format 1 has every call as a program's.
    pub fn recognise_own_calls(&mut self, is_our_program: impl Fn(&Invocation) -> bool) {
        for call in self.chains.iter_mut().flat_map(|chain| &mut chain.calls) {
            let has_edits =
                (self.steps.iter()).any(|step| step.slot.plugin == call.configured.plugin);
            call.in_process = call.in_process || (has_edits && is_our_program(&call.configured));
        }
    }

    /// Notes the ports that it waits for, by their holders. Returns those that it has newly lost.
    pub fn note_waits(&mut self, waits: Waits) -> Vec<Displacement> {
        let known = self.displaced_ports();
        let last_holder = self.displaced.last().map(|loss| loss.by.clone());
        let loss = |(holder, ports): (Option<String>, _)| Displacement {
            by: holder.or(last_holder.clone()).unwrap_or_default(),
            ports,
        };
        self.displaced = waits.into_iter().map(loss).collect();
        let mut news = self.displaced.clone();
        for loss in &mut news {
            loss.ports.retain(|port| !known.contains(port));
        }
        news.retain(|loss| !loss.ports.is_empty());
        news
    }

    pub fn displaced_ports(&self) -> HashSet<HostPort> {
        let losses = self.displaced.iter();
        losses.flat_map(|loss| &loss.ports).copied().collect()
    }

    /// Accepts what foreign plugins later in the chain have changed, going by its final result.
    /// From then on, the MAC is not theirs to change.
    pub fn defer_to(&mut self, result: &CniResult) {
        let inside = result.inside(&self.id.ifname);
        let final_mac = inside.and_then(cni::Interface::ethernet);
        let is_kept =
            |destination| (result.routes.iter()).any(|one| one.destination == destination);
        for step in &mut self.steps {
            step.edits.retain_mut(|edit| match (edit, final_mac) {
                (Edit::Set(LinkId::Container, attribute @ Attribute::Mac(..)), Some(mac)) => {
                    *attribute = Attribute::Mac(mac, Hold::Always);
                    true
                }
                // No result has a route with a source.
                (Edit::Route(LinkId::Container, route), _) => {
                    route.source.is_some() || is_kept(route.destination)
                }
                _ => true,
            });
        }
    }

    // The next few are the spec's, for callers that go through thousands of records.

    pub fn leases(&self) -> Option<&Leases> {
        self.edits().rev().find_map(|edit| match edit {
            Edit::Lease(leases) => Some(leases),
            _ => None,
        })
    }

    fn published(&self) -> impl Iterator<Item = &PortMappings> {
        self.edits().filter_map(|edit| match edit {
            Edit::Publish(ports) => Some(ports),
            _ => None,
        })
    }

    pub fn ports(&self) -> Cow<'_, [PortMappings]> {
        match Vec::from_iter(self.published()).as_slice() {
            [] => Cow::default(),
            &[only] => std::slice::from_ref(only).into(),
            _ => self.spec().ports.into(),
        }
    }

    /// The ports that it asks for.
    pub fn host_ports(&self) -> impl Iterator<Item = HostPort> {
        self.published()
            .flat_map(PortMappings::routes)
            .map(|(port, _)| port)
    }

    pub fn forwarding(&self) -> Option<&Forwarding> {
        self.edits().rev().find_map(|edit| match edit {
            Edit::Forward(forwarding) => Some(forwarding),
            _ => None,
        })
    }

    pub fn external_ipam(&self) -> Option<&Invocation> {
        self.edits().rev().find_map(|edit| match edit {
            Edit::ExternalIpam(plugin) => Some(plugin),
            _ => None,
        })
    }

    pub fn final_result(&self) -> Option<&FinalResult> {
        self.edits().rev().find_map(|edit| match edit {
            Edit::Finish(result) => Some(result),
            _ => None,
        })
    }

    pub fn host_end(&self) -> Option<(&str, Mac)> {
        self.edits().rev().find_map(|edit| match edit {
            Edit::Make(LinkId::HostEnd, LinkKind::Veth { name, mac, .. }) => {
                Some((&**name, (*mac)?))
            }
            _ => None,
        })
    }

    pub fn standalone(&self) -> Option<&Standalone> {
        self.edits().rev().find_map(|edit| match edit {
            Edit::Make(_, LinkKind::Standalone(kind)) => Some(kind),
            _ => None,
        })
    }

    pub fn makes_interface(&self) -> bool {
        self.edits().any(Edit::makes_interface)
    }

    /// The container's addresses, from whichever edits know them.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let mut addresses = Vec::new();
        for edit in self.edits() {
            match edit {
                Edit::Lease(leases) => addresses.extend(&leases.addresses),
                Edit::Address(LinkId::Container, address) => addresses.push(address.network.ip()),
                Edit::Forward(forwarding) => addresses.extend(&forwarding.addresses),
                Edit::Publish(ports) => addresses.extend(ports.targets.iter().map(|one| one.ip())),
                Edit::Finish(result) => addresses.extend(&result.addresses),
                _ => {}
            }
        }
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }
}
