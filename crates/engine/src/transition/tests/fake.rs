//! A kernel that is a list of objects, and that fails when it is told to.

use std::net::IpAddr;
use std::path::Path;

use kernel::sysctl::Reading;
use kernel::{Link, Mac, PortFlags, Redirect, RootQueue, Route, TokenBucket};
use model::{
    Difference, Direction, LeaseState, LinkId, LinkSetting, Mandate, Observed, Problem, Rebuild,
    Record, Removal, Resource, Spec,
};
use netfilter::{Fault, Purpose};

use super::object::{DEFAULT_MTU, DEFAULT_SYSCTL, Object, STACKING, subnet_route};
use crate::transition::kernel::{Kernel, Milestone, View, Write};
use crate::{Error, Result};

/// Every link has this index, as none is looked up by it.
const INDEX: u32 = 7;

/// Which changes fail. A write of the record counts as one.
#[derive(Clone, Copy, Debug)]
pub enum Failure {
    Never,
    Only(usize),
    /// As when the process is killed.
    From(usize),
}

#[derive(Clone)]
pub struct Fake {
    pub objects: Vec<Object>,
    pub record: Record,
    pub journal: Record,
    pub mandate: Mandate,
    pub failure: Failure,
    pub changes: usize,
}

impl Fake {
    pub fn new(record: Record) -> Self {
        let journal = record.clone();
        Self {
            objects: Vec::new(),
            record,
            journal,
            mandate: Mandate::Add,
            failure: Failure::Never,
            changes: 0,
        }
    }

    /// For another process, which knows only the journal.
    pub fn next_call(&self, failure: Failure) -> Self {
        Self {
            objects: self.objects.clone(),
            failure,
            ..Self::new(self.journal.clone())
        }
    }

    pub fn change(&mut self) -> Result<()> {
        self.changes += 1;
        match self.failure {
            Failure::Only(change) if self.changes == change => Err(Error::Refused("failed".into())),
            Failure::From(change) if self.changes >= change => Err(Error::Refused("killed".into())),
            _ => Ok(()),
        }
    }

    pub fn has(&self, object: &Object) -> bool {
        self.objects.contains(object)
    }

    pub fn put(&mut self, object: Object) {
        let has_its_link =
            |id: &LinkId| matches!(object, Object::Link(_)) || self.has(&Object::Link(id.clone()));
        let has_its_source = match &object {
            Object::Route(
                _,
                Route {
                    source: Some(source),
                    ..
                },
            ) => (self.objects.iter())
                .any(|one| matches!(one, Object::Address(_, network) if network.ip() == *source)),
            _ => true,
        };
        if !self.has(&object) && has_its_source && object.link().is_none_or(has_its_link) {
            self.objects.push(object);
        }
    }

    pub fn delete(&mut self, object: &Object) {
        if self.has(object) {
            self.objects.retain(|one| !one.ends_with(object));
        }
    }

    fn replace(&mut self, is_old: impl Fn(&Object) -> bool, new: Option<Object>) {
        self.objects.retain(|one| !is_old(one));
        new.into_iter().for_each(|object| self.put(object));
    }

    fn set_mtu(&mut self, id: &LinkId, mtu: u32) {
        let new = (mtu != DEFAULT_MTU).then(|| Object::Mtu(id.clone(), mtu));
        self.replace(|one| matches!(one, Object::Mtu(link, _) if link == id), new);
    }

    fn set_sysctl(&mut self, path: &str, value: &str) {
        let new = (value != DEFAULT_SYSCTL).then(|| Object::Sysctl(path.into(), value.into()));
        self.replace(
            |one| matches!(one, Object::Sysctl(known, _) if known == path),
            new,
        );
    }

    fn set_limit(&mut self, direction: Direction, bucket: Option<TokenBucket>) {
        let new = bucket.map(|bucket| Object::Limit(direction, bucket));
        self.replace(
            |one| matches!(one, Object::Limit(known, _) if *known == direction),
            new,
        );
    }

    fn switch(&mut self, object: &Object, on: bool) {
        self.replace(|one| one == object, on.then(|| object.clone()));
    }

    fn set(&mut self, setting: LinkSetting) {
        match setting {
            LinkSetting::Mtu(mtu) => self.set_mtu(&LinkId::Container, mtu),
            LinkSetting::Promiscuous(on) => self.switch(&Object::Promiscuous, on),
            other => panic!("no list has {other:?}"),
        }
    }

    fn link(&self, id: &LinkId, spec: &Spec) -> Option<Link> {
        let mtu = self.objects.iter().find_map(|one| match one {
            Object::Mtu(link, mtu) if link == id => Some(*mtu),
            _ => None,
        });
        self.has(&Object::Link(id.clone())).then(|| Link {
            index: INDEX,
            name: self.record.id.ifname.clone(),
            kind: spec
                .standalone()
                .map_or(Link::BRIDGE, |kind| kind.driver().name())
                .into(),
            mac: Mac::default(),
            mtu: mtu.unwrap_or(DEFAULT_MTU),
            up: self.has(&Object::Up(id.clone())),
            promiscuous: self.has(&Object::Promiscuous),
            master: (*id == LinkId::HostEnd && self.has(&Object::Port)).then_some(INDEX),
            port: PortFlags {
                hairpin: self.has(&Object::Hairpin),
                isolated: false,
            },
            stacking: spec.standalone().map(|_| STACKING),
            ..Link::default()
        })
    }

    fn look_at(&self, id: &LinkId, spec: &Spec, seen: &mut Observed) {
        let link = self.link(id, spec);
        let is_there = link.is_some();
        seen.links.insert(id.clone(), link.into());
        if !is_there {
            return;
        }
        let (mut addresses, mut routes) = (Vec::new(), Vec::new());
        for object in self.objects.iter().filter(|one| one.link() == Some(id)) {
            match *object {
                Object::Address(_, network) => addresses.push(kernel::Address {
                    link: INDEX,
                    network,
                    has_subnet_route: true,
                    lifetime: None,
                }),
                Object::Route(_, route) => routes.push(route),
                _ => {}
            }
        }
        seen.addresses.insert(id.clone(), addresses);
        seen.routes.insert(id.clone(), routes);
    }

    fn queue(&self, direction: Direction) -> RootQueue {
        let found = self.objects.iter().find_map(|one| match *one {
            Object::Limit(known, bucket) if known == direction => Some(RootQueue::Bucket(bucket)),
            _ => None,
        });
        found.unwrap_or(RootQueue::Default)
    }

    pub fn leased(&self) -> Vec<IpAddr> {
        self.record
            .leases()
            .map(|leases| leases.addresses.clone())
            .unwrap_or_default()
    }
}

fn rules_of(spec: &Spec, purpose: Purpose) -> Vec<Object> {
    let words = |addresses: &[IpAddr]| Vec::from_iter(addresses.iter().map(IpAddr::to_string));
    let rules = match purpose {
        Purpose::Masquerade if spec.masquerade.is_some() => words(&spec.container_addresses()),
        Purpose::SourceFilter if spec.filters_source_mac => vec![String::new()],
        Purpose::Forward => spec
            .forwarding
            .iter()
            .flat_map(|one| words(&one.addresses))
            .collect(),
        Purpose::Ports => spec
            .port_routes()
            .map(|(port, to)| format!("{} {}", port.port, to.ip()))
            .collect(),
        _ => Vec::new(),
    };
    rules
        .into_iter()
        .map(|rule| Object::Rule(purpose, rule))
        .collect()
}

impl Kernel for Fake {
    fn record(&mut self) -> &mut Record {
        &mut self.record
    }

    fn write(&mut self, how: Write) -> Result<()> {
        if how != Write::Later && self.journal != self.record {
            self.change()?;
            self.journal = self.record.clone();
        }
        Ok(())
    }

    fn is_adopting(&self) -> bool {
        false
    }

    fn mandate(&self) -> Mandate {
        self.mandate
    }

    fn has_namespace(&self) -> bool {
        true
    }

    fn observe(&mut self, resource: &Resource, view: &mut View) -> Result<()> {
        let (spec, seen) = (view.after, &mut view.observed);
        match resource {
            Resource::Link(id) | Resource::Addresses(id) | Resource::Routes(id) => {
                self.look_at(id, spec, seen)
            }
            Resource::Leases => {
                let state = |one| {
                    if self.has(&Object::Lease(one)) {
                        LeaseState::Ours
                    } else {
                        LeaseState::Missing
                    }
                };
                seen.leases = self
                    .leased()
                    .into_iter()
                    .map(|one| (one, state(one)))
                    .collect();
            }
            &Resource::IpForwarding(family) => {
                seen.ip_forwarding
                    .insert(family, self.has(&Object::IpForwarding(family)));
            }
            Resource::RateLimits => {
                self.look_at(&LinkId::HostEnd, spec, seen);
                let ifb = Link {
                    index: INDEX,
                    up: true,
                    ..Link::default()
                };
                let redirect = Redirect {
                    handle: 1,
                    target: INDEX,
                };
                seen.queues.host_end = Some(self.queue(Direction::Ingress));
                seen.queues.ifb = self
                    .has(&Object::Ifb)
                    .then(|| (ifb, self.queue(Direction::Egress)));
                seen.queues.redirects =
                    Vec::from_iter(self.has(&Object::Redirect).then_some(redirect));
            }
            _ => self.look_at(&LinkId::Container, spec, seen),
        }
        let sysctls = spec.overrides.iter().flat_map(|one| &one.sysctls);
        seen.sysctls = sysctls
            .map(|one| (one.path.clone(), Reading::Value(DEFAULT_SYSCTL.into())))
            .collect();
        seen.routing_rules.clear();
        let inside = seen.interface_addresses.insert(Vec::new());
        for object in &self.objects {
            match object {
                Object::Sysctl(path, value) => drop(
                    seen.sysctls
                        .insert(path.clone(), Reading::Value(value.clone())),
                ),
                Object::RoutingRule(rule) => seen.routing_rules.push(*rule),
                Object::Address(LinkId::Container, network) => inside.push(network.ip()),
                _ => {}
            }
        }
        Ok(())
    }

    fn correct(&mut self, difference: &Difference, view: &mut View) -> Result<()> {
        self.change()?;
        let id = difference
            .resource
            .link()
            .cloned()
            .unwrap_or(LinkId::Container);
        match (&difference.problem, &difference.resource) {
            (Problem::LinkMissing | Problem::PairMissing(_), _) => {
                for id in view.after.peer_of(&id).into_iter().chain([&id]) {
                    self.put(Object::Link(id.clone()));
                    let mtu = view.after.link(id).and_then(|link| link.mtu);
                    self.set_mtu(id, mtu.map_or(DEFAULT_MTU, |(mtu, _)| mtu));
                }
            }
            (Problem::NotAPortOf(_), _) => self.put(Object::Port),
            (Problem::Hairpin { wanted }, _) => self.switch(&Object::Hairpin, *wanted),
            (Problem::Mtu { wanted, .. }, _) => self.set_mtu(&id, *wanted),
            (Problem::Down, _) => self.put(Object::Up(id)),
            (Problem::AddressMissing(address), _) => {
                self.put(Object::Address(id.clone(), address.network));
                self.put(Object::Route(id, subnet_route(address.network)));
            }
            (Problem::SubnetRouteMissing(address), _) => {
                self.put(Object::Route(id, subnet_route(*address)))
            }
            (Problem::RouteMissing(route), _) => self.put(Object::Route(id, *route)),
            (Problem::StrayRoute(route), _) => self.delete(&Object::Route(id, *route)),
            (Problem::RoutingRuleMissing(rule), _) => self.put(Object::RoutingRule(*rule)),
            (_, Resource::IpForwarding(family)) => self.put(Object::IpForwarding(*family)),
            (Problem::BackupDue, _) => self.put(Object::Backup),
            (Problem::Setting { wanted, .. }, _) => self.set(*wanted),
            (Problem::Sysctl { wanted, .. } | Problem::SysctlDue(wanted), _) => {
                self.set_sysctl(&wanted.path, &wanted.value)
            }
            (
                Problem::Limit {
                    direction, wanted, ..
                },
                _,
            ) => self.set_limit(*direction, Some(*wanted)),
            (Problem::IfbMissing(_), _) => self.put(Object::Ifb),
            (Problem::RedirectMissing(_), _) => self.put(Object::Redirect),
            _ => return Err(Error::Differences(vec![difference.clone()])),
        }
        Ok(())
    }

    fn restore_leases(&mut self) -> Result<()> {
        self.change()?;
        self.leased()
            .into_iter()
            .for_each(|address| self.put(Object::Lease(address)));
        Ok(())
    }

    fn want_rules(
        &mut self,
        purposes: &[Purpose],
        view: &View,
        _: bool,
    ) -> Result<Vec<Difference>> {
        let wanted = Vec::from_iter(
            purposes
                .iter()
                .flat_map(|&purpose| rules_of(view.after, purpose)),
        );
        let is_in_scope =
            |one: &Object| matches!(one, Object::Rule(purpose, _) if purposes.contains(purpose));
        let present = self.objects.iter().filter(|one| is_in_scope(one));
        if present.count() == wanted.len() && wanted.iter().all(|one| self.has(one)) {
            return Ok(Vec::new());
        }
        self.change()?;
        self.objects.retain(|one| !is_in_scope(one));
        self.objects.extend(wanted);
        let fault = Problem::Rule(Fault::Table {
            table: String::new(),
        });
        Ok(vec![Difference::unnamed(
            Resource::Rules(purposes[0]),
            fault,
        )])
    }

    fn pass(&mut self, milestone: Milestone, view: &mut View) -> Result<()> {
        match (milestone, view.after.interface().map(Object::Tag)) {
            (Milestone::InterfaceIsLost, _) => self.record.rebuild = Some(Rebuild::default()),
            (Milestone::RulesAreInPlace, Some(tag)) if !self.has(&tag) => {
                self.change()?;
                self.put(tag);
            }
            _ => {}
        }
        Ok(())
    }

    fn remove(&mut self, removal: &Removal, _: &Spec) -> Result<()> {
        self.change()?;
        let inside = |route: &Route| Object::Route(LinkId::Container, *route);
        match removal {
            Removal::Rules(parts) => {
                let goes = |purpose| parts.iter().any(|part| part.purposes().contains(&purpose));
                self.replace(
                    |one| matches!(*one, Object::Rule(purpose, _) if goes(purpose)),
                    None,
                );
            }
            Removal::MovedRoutes(routes) => routes.iter().for_each(|route| self.put(inside(route))),
            Removal::TableRoutes(routes) => {
                routes.iter().for_each(|route| self.delete(&inside(route)))
            }
            Removal::Routes(id, routes) => routes
                .iter()
                .for_each(|route| self.delete(&Object::Route(id.clone(), *route))),
            Removal::RoutingRule(rule) => self.delete(&Object::RoutingRule(*rule)),
            Removal::Sysctls(sysctls) => {
                for sysctl in sysctls {
                    self.set_sysctl(&sysctl.path, sysctl.replaced.as_ref().unwrap());
                }
            }
            Removal::Setting(original) => self.set(*original),
            Removal::Backup(_) => self.delete(&Object::Backup),
            Removal::IngressLimit => self.set_limit(Direction::Ingress, None),
            Removal::Redirects => self.delete(&Object::Redirect),
            Removal::Ifb => self.delete(&Object::Ifb),
            Removal::Address(id, address) => self.delete(&Object::Address(id.clone(), *address)),
            Removal::Mtu(id) => self.set_mtu(id, DEFAULT_MTU),
            Removal::Grant(_) => self.delete(&Object::Grant),
            Removal::Interface => self.delete(&Object::Link(LinkId::Container)),
            Removal::DeviceTag | Removal::Vrf(_) => {}
        }
        Ok(())
    }

    fn free_leases(&mut self, _: &Path, _: &Record) -> Result<()> {
        let kept = self.leased();
        let is_spare =
            |one: &Object| matches!(one, Object::Lease(address) if !kept.contains(address));
        if self.objects.iter().any(is_spare) {
            self.change()?;
            self.replace(is_spare, None);
        }
        Ok(())
    }
}
