//! Leaving rules to the reference plugins. On iptables ours are theirs already, but for the owner
//! markers. Any others are first written their way, and removed only once those are in place.

use std::collections::{BTreeSet, HashSet};

use engine::attachment::Attachment;
use engine::resources::rules::{Batch, StaleFlows, change, is_idle, localnet, owner, ruleset};
use engine::{Error, Host, Result};
use model::{Record, Spec, Tag};
use netfilter::{Backend, HostPort, Owner, Plan, Purpose, ReferenceRules, Ruleset};

use super::Leaver;

/// One purpose's rules, as the reference has them.
enum Theirs {
    Iptables(Ruleset),
    Nftables(ReferenceRules),
}

/// An attachment's ports that others have rules for.
#[derive(Default)]
struct Rivalry {
    /// Its own rules can go behind those, and get the packets once the others' DEL has come.
    contested: HashSet<HostPort>,
    /// No rule of its own is sure to come later.
    omitted: HashSet<HostPort>,
}

/// What has been written for one attachment.
struct Written {
    owner: Owner,
    rules: Vec<Theirs>,
    /// The ports that have got no rule, and that it has not forgone.
    omitted: BTreeSet<HostPort>,
}

/// Returns the ports that each one gets no rule for, since another container has them.
pub(super) fn rewrite(host: &Host, leavers: &[Leaver]) -> Result<Vec<BTreeSet<HostPort>>> {
    let mut written = Vec::new();
    change(host, &mut StaleFlows::default(), |batch| {
        let all = leavers.iter().map(|one| write(&mut batch.plan, one));
        written = all.collect::<Result<_>>()?;
        Ok(())
    })?;

    let release_the_rest =
        |batch: &mut Batch| (written.iter()).try_for_each(|one| release(&mut batch.plan, one));
    if !is_idle(host, release_the_rest)? {
        // A packet that our rules have redirected may still need them to be masqueraded.
        kernel::machine::await_packets_under_way();
        change(host, &mut StaleFlows::default(), release_the_rest)?;
    }
    Ok(written.into_iter().map(|one| one.omitted).collect())
}

fn write(plan: &mut Plan, leaver: &Leaver) -> Result<Written> {
    let Leaver {
        attachment,
        spec,
        forgone,
    } = leaver;
    let record = &attachment.record;
    let owner = untagged_owner(record);
    let mut is_stopping = false;
    if let Some(rules) = ruleset(record, spec, Purpose::Forward, None) {
        if plan.leave_in_place(&owner, &rules)? {
            is_stopping = plan.backend_holding(&owner, Purpose::Forward)?.is_none();
        } else {
            plan.want(&owner, &rules, false)?;
        }
    }
    let mut rivalry = rivalry(plan, &owner, spec)?;
    let omitted = rivalry.omitted.difference(forgone).copied().collect();
    rivalry.omitted.extend(forgone);
    if is_stopping {
        // The reference's DEL has passed firewall, so portmap's may not come again.
        rivalry.omitted.extend(record.host_ports());
    }
    rivalry
        .contested
        .retain(|port| !rivalry.omitted.contains(port));
    let mut rules = translate(attachment, spec, &rivalry)?;
    for theirs in &mut rules {
        match theirs {
            Theirs::Iptables(rules)
                if rules.purpose() == Purpose::Ports && !rivalry.contested.is_empty() =>
            {
                plan.want_behind_others(&owner, rules, &rivalry.contested)?;
            }
            Theirs::Iptables(rules) if plan.leave_in_place(&owner, rules)? => {}
            Theirs::Iptables(rules) => plan.want(&owner, rules, false)?,
            Theirs::Nftables(rules) => plan.want_reference(&owner, rules)?,
        }
    }
    Ok(Written {
        owner,
        rules,
        omitted,
    })
}

/// Plans to remove the rules whose place `written` has taken.
fn release(plan: &mut Plan, written: &Written) -> Result<()> {
    let owner = &written.owner;
    for theirs in &written.rules {
        match theirs {
            Theirs::Iptables(rules) => plan.release(owner, rules.purpose(), None, Some(rules))?,
            Theirs::Nftables(rules) => plan.release_for_reference(owner, rules)?,
        }
    }
    Ok(())
}

/// Its markers outlast its tags, and must not then show it to be dead.
fn untagged_owner(record: &Record) -> Owner {
    let mut record = record.clone();
    record.placement.origin.tag = Tag::Nowhere;
    owner(&record)
}

fn rivalry(plan: &mut Plan, owner: &Owner, spec: &Spec) -> Result<Rivalry> {
    let mut rivalry = Rivalry::default();
    let Some(mappings) = spec.ports.first() else {
        return Ok(rivalry);
    };
    let wanted = spec.port_routes().map(|(port, _)| port).collect();
    for conflict in plan.port_conflicts(owner, &wanted, false)? {
        let Some(backend) = conflict.reference_backend() else {
            return Err(Error::Refused(format!(
                "its port {} is held by {}, which has to be handed back first",
                conflict.port, conflict.name
            )));
        };
        let shares_its_chain = (conflict.key.as_ref())
            .is_some_and(|key| key.reference_digest() == owner.key.reference_digest());
        let target = plan.first_target_of(conflict.port)?;
        let has_it = target.is_some_and(|target| owner.addresses.contains(&target));
        if has_it || (backend == mappings.backend && !shares_its_chain) {
            rivalry.contested.insert(conflict.port);
        } else {
            rivalry.omitted.insert(conflict.port);
        }
    }
    Ok(rivalry)
}

fn translate(attachment: &Attachment, spec: &Spec, rivalry: &Rivalry) -> Result<Vec<Theirs>> {
    let (id, mut all) = (&attachment.record.id, Vec::new());
    let (networks, excluded) = (spec.container_networks(), &spec.unmasqueraded);
    all.extend(spec.masquerade.map(|backend| match backend {
        Backend::Nftables => Theirs::Nftables(ReferenceRules::masquerade(id, &networks, excluded)),
        Backend::Iptables(_) => {
            Theirs::Iptables(Ruleset::masquerade(id, backend, &networks, excluded))
        }
    }));
    let Rivalry { contested, omitted } = rivalry;
    let ports = &spec.ports;
    all.extend(ports.first().map(|first| match first.backend {
        Backend::Nftables => Theirs::Nftables(ReferenceRules::ports(id, ports, omitted, contested)),
        Backend::Iptables(_) => Theirs::Iptables(Ruleset::ports(id, ports, omitted)),
    }));
    if spec.filters_source_mac
        && let Some((link, mac)) = attachment.link()?.zip(spec.container_mac())
    {
        let port = &link.name;
        let rules = ReferenceRules::source_filter(id, port, mac).ok_or_else(|| {
            Error::Refused(format!(
                "nft cannot name a MAC filter for {:?} on {port:?}: stop the container",
                id.ifname
            ))
        })?;
        all.push(Theirs::Nftables(rules));
    }
    Ok(all)
}

/// For an attachment whose rules in iptables may by now be another container's, under the same names.
pub(crate) fn disown(host: &Host, record: &Record) -> Result<()> {
    change(host, &mut StaleFlows::default(), |batch| {
        Ok(batch.plan.disown(&owner(record))?)
    })
}

/// Removes all that attachments have shared, if `may_go` agrees under the host's lock. Returns the
/// links that keep `route_localnet`, now without a guard.
pub(crate) fn remove_shared(
    host: &Host,
    may_go: impl Fn(&mut Plan) -> Result<()>,
) -> Result<Vec<String>> {
    let exposed = change(host, &mut StaleFlows::default(), |batch| {
        may_go(&mut batch.plan)?;
        plan_removal(host, &mut batch.plan)
    })?;
    for link in host.socket.links()? {
        localnet::remove_markers(host, &link)?;
    }
    Ok(exposed)
}

/// The same as a plan. A link that no container needs the setting on loses it with its guard.
pub(crate) fn plan_removal(host: &Host, plan: &mut Plan) -> Result<Vec<String>> {
    let (guarded, links) = (plan.release_shared()?, host.socket.links()?);
    let mut exposed = Vec::new();
    for link in links.iter().filter(|link| link.route_localnet) {
        if !guarded.contains(&link.name) {
            continue;
        }
        if localnet::serves_containers(host, link, &links)? {
            exposed.push(link.name.clone());
        } else {
            plan.unguarded.push(link.name.clone());
        }
    }
    exposed.sort_unstable();
    Ok(exposed)
}
