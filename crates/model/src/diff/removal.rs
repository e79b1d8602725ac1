//! What one spec has and the next does not.

use std::path::PathBuf;

use cni::{Invocation, LinkName};
use ipnetwork::IpNetwork;
use kernel::{Route, RoutingRule};

use super::Mode;
use crate::{LinkId, LinkSetting, Part, Spec, Sysctl};

/// Each is done already if its object has gone, so none takes a look beforehand.
#[derive(Clone, Debug, PartialEq)]
pub enum Removal {
    /// Those of these parts, in one batch.
    Rules(Vec<Part>),
    /// The interface leaves this VRF, which goes with its last member.
    Vrf(LinkName),
    /// Routes that were taken from the main table go back there.
    MovedRoutes(Vec<Route>),
    TableRoutes(Vec<Route>),
    RoutingRule(RoutingRule),
    /// They get the values that they have replaced.
    Sysctls(Vec<Sysctl>),
    /// The interface gets this value back.
    Setting(LinkSetting),
    /// The file of replaced settings in this directory.
    Backup(PathBuf),
    IngressLimit,
    /// What sends the container's packets through its ifb link.
    Redirects,
    Ifb,
    Routes(LinkId, Vec<Route>),
    Address(LinkId, IpNetwork),
    /// The link gets the MTU that the kernel would have given it.
    Mtu(LinkId),
    /// The tag on a device that outlasts its container.
    DeviceTag,
    /// The addresses that this IPAM plugin has given.
    Grant(Invocation),
    Interface,
}

impl Removal {
    /// The parts that stay in the record if it fails. An address is not free while anything uses it.
    pub fn holds_back(&self) -> &'static [Part] {
        match self {
            Self::Rules(_) => &[Part::Leases, Part::Interface, Part::Forwarding, Part::Ports],
            Self::Vrf(_) | Self::MovedRoutes(_) | Self::TableRoutes(_) | Self::RoutingRule(_) => {
                &[Part::PolicyRouting]
            }
            Self::Sysctls(_) | Self::Setting(_) | Self::Backup(_) => &[Part::Overrides],
            Self::IngressLimit | Self::Redirects | Self::Ifb => &[Part::RateLimits],
            Self::Routes(..) | Self::Address(..) | Self::Mtu(_) | Self::Interface => {
                &[Part::Leases, Part::Interface]
            }
            Self::Grant(_) => &[Part::Interface],
            Self::DeviceTag => &[],
        }
    }
}

/// In the order in which to remove them: the rules, and then the order of creation backwards. Shared links
/// stay, and the leases go once all else is done.
///
/// Of the `cleared` parts, whatever bears the attachment's name goes too, although `before` may lack it.
pub fn removals(before: &Spec, after: &Spec, cleared: &[Part], mode: Mode) -> Vec<Removal> {
    let ends =
        |part, has: fn(&Spec) -> bool| cleared.contains(&part) || (has(before) && !has(after));
    let interface_ends = ends(Part::Interface, Spec::makes_interface);
    let rules = [
        interface_ends.then_some(Part::Interface),
        (ends(Part::Forwarding, |spec| spec.forwarding.is_some()) || has_other_zone(before, after))
            .then_some(Part::Forwarding),
        (ends(Part::Ports, |spec| !spec.ports.is_empty()) || has_other_conditions(before, after))
            .then_some(Part::Ports),
    ];
    let rules = Vec::from_iter(rules.into_iter().flatten());
    let mut all = Vec::from_iter((!rules.is_empty()).then_some(Removal::Rules(rules)));
    all.extend(policy_routing(before, after, mode));
    all.extend(overrides(before, after));
    all.extend(rate_limits(
        before,
        after,
        cleared.contains(&Part::RateLimits),
    ));
    if ends(Part::FinalResult, |spec| spec.final_result.is_some()) {
        all.push(Removal::DeviceTag);
    }
    if !interface_ends {
        for id in [LinkId::Container, LinkId::HostEnd] {
            all.extend(on_link(&id, before, after));
        }
    }
    let stays = |old: &Invocation| {
        after
            .external_ipam
            .as_ref()
            .is_some_and(|new| new.has_input_of(old))
    };
    let returned = before
        .external_ipam
        .clone()
        .filter(|old| interface_ends || !stays(old));
    all.extend(returned.map(Removal::Grant));
    all.extend(interface_ends.then_some(Removal::Interface));
    all
}

/// No look at the rules would find a source in a zone that is no longer named.
fn has_other_zone(before: &Spec, after: &Spec) -> bool {
    (before.forwarding.as_ref().zip(after.forwarding.as_ref())).is_some_and(|(old, new)| {
        old.zone.is_some() && (&old.zone, &old.addresses) != (&new.zone, &new.addresses)
    })
}

/// Conditions are reworded as they are loaded, so they cannot be compared word for word.
fn has_other_conditions(before: &Spec, after: &Spec) -> bool {
    (before.ports.iter().zip(&after.ports)).any(|(old, new)| {
        (&old.conditions_v4, &old.conditions_v6) != (&new.conditions_v4, &new.conditions_v6)
    })
}

/// Those of `before` that `after` lacks, last first.
fn dropped<T: Clone + PartialEq>(before: &[T], after: &[T]) -> Vec<T> {
    let dropped = before.iter().rev().filter(|one| !after.contains(one));
    dropped.cloned().collect()
}

fn unless_empty<T>(items: Vec<T>, removal: impl FnOnce(Vec<T>) -> Removal) -> Option<Removal> {
    (!items.is_empty()).then(|| removal(items))
}

fn policy_routing(before: &Spec, after: &Spec, mode: Mode) -> Vec<Removal> {
    let Some(old) = &before.policy_routing else {
        return Vec::new();
    };
    let new = after.policy_routing.clone().unwrap_or_default();
    let left = old.vrf.clone().filter(|_| old.vrf != new.vrf);
    let mut all = Vec::from_iter(left.map(|vrf| Removal::Vrf(vrf.name)));
    // After a DEL the routes go with the interface. In the main table, they would meanwhile draw traffic
    // from the container's other networks.
    if mode != Mode::Delete {
        let mut moved = dropped(&old.moved, &new.moved);
        // A gateway must be reachable before a route can lead through it.
        moved.sort_by_key(|route| route.gateway.is_some());
        all.extend(unless_empty(moved, Removal::MovedRoutes));
        let mut copies = dropped(&old.routes, &new.routes);
        copies.retain(|route| old.fills(route.table()));
        all.extend(unless_empty(copies, Removal::TableRoutes));
    }
    all.extend(
        dropped(&old.rules, &new.rules)
            .into_iter()
            .map(Removal::RoutingRule),
    );
    all
}

fn overrides(before: &Spec, after: &Spec) -> Vec<Removal> {
    let Some(old) = &before.overrides else {
        return Vec::new();
    };
    let new = after.overrides.clone().unwrap_or_default();
    let mut sysctls = old.sysctls.clone();
    sysctls.retain(|one| new.sysctls.iter().all(|kept| kept.path != one.path));
    let mut all = Vec::from_iter(unless_empty(sysctls, Removal::Sysctls));
    let originals = old
        .replaced
        .iter()
        .filter(|one| one.among(&new.settings).is_none());
    all.extend(originals.copied().map(Removal::Setting));
    if old.backup_directory != new.backup_directory
        || (new.settings.is_empty() && !old.settings.is_empty())
    {
        all.push(Removal::Backup(old.backup_directory.clone()));
    }
    all
}

/// The redirect goes before the ifb link, without which it would drop every packet.
fn rate_limits(
    before: &Spec,
    after: &Spec,
    is_cleared: bool,
) -> impl Iterator<Item = Removal> + use<> {
    let [old, new] = [before, after].map(|spec| spec.rate_limits.clone().unwrap_or_default());
    let egress_ends = old.egress.is_some() && new.egress.is_none();
    let all = [
        (old.ingress.is_some() && new.ingress.is_none()).then_some(Removal::IngressLimit),
        egress_ends.then_some(Removal::Redirects),
        (egress_ends || is_cleared).then_some(Removal::Ifb),
    ];
    all.into_iter().flatten()
}

/// For a link that stays.
fn on_link(id: &LinkId, before: &Spec, after: &Spec) -> Vec<Removal> {
    let Some((old, new)) = before.link(id).zip(after.link(id)) else {
        return Vec::new();
    };
    let [had, has] = [old, new].map(|link| [link.moved_routes.as_slice(), &link.routes].concat());
    let routes = dropped(&had, &has);
    let mut all = Vec::from_iter(unless_empty(routes, |routes| {
        Removal::Routes(id.clone(), routes)
    }));
    let [had, has] = [old, new].map(|link| Vec::from_iter(link.networks()));
    all.extend(
        dropped(&had, &has)
            .into_iter()
            .map(|address| Removal::Address(id.clone(), address)),
    );
    if old.has_own_mtu && new.mtu.is_none() {
        all.push(Removal::Mtu(id.clone()));
    }
    all
}
