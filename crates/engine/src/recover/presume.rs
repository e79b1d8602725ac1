//! The edits that a running container's plugins would have recorded.

use std::net::IpAddr;

use cni::{CniResult, Target};
use ipam::LeaseDirectory;
use kernel::Namespace;
use model::{ClaimTimes, Difference, Edit, Ipam, Part, Problem, Resource, Scope, Stamp};
use netfilter::Purpose;

use crate::attachment::finder::Adoption;
use crate::attachment::{Attachment, location};
use crate::host::clock;
use crate::planning::facts::Lookup;
use crate::planning::request::Request;
use crate::planning::survey::Survey;
use crate::recover::links;
use crate::resources::{Options, leases, rules, standalone};
use crate::transition::{self, Report, placement};
use crate::{Error, Result};

/// Gives the record, in memory, the edits that the plugin would have made. `adoption` gets the link
/// that it would have made, which the later plugins of its list build on.
pub fn presume(
    attachment: &mut Attachment,
    request: &Request,
    target: &Target,
    namespace: Option<&Namespace>,
    adoption: &mut Adoption,
    survey: &Survey,
) -> Result<()> {
    let (ifname, previous) = (&target.id.ifname, request.previous());
    if request.part == Part::Interface && previous.is_none() {
        return Err(unknown(target, Resource::Tag));
    }
    if let (Ipam::Leases(asked), None) = (request.plugin.ipam(), attachment.record.leases()) {
        presume_leases(attachment, request, asked, target)?;
    }
    if request.part == Part::Interface && attachment.link()?.is_none() {
        let mut leased = Vec::new();
        if leases::holds_a_lease(attachment)? {
            leased = attachment.record.addresses();
        }
        let hints = &request.hints;
        adoption.host_end =
            links::untagged_veth(attachment.host, ifname, hints, &leased, namespace)?;
        if let Some(namespace) = namespace {
            adoption.standalone = links::untagged_standalone(namespace, ifname, hints, &leased)?;
        }
    }
    let granted = previous.map(|previous| CniResult {
        interfaces: Vec::new(),
        ips: previous.ips_of(ifname).copied().collect(),
        ..previous.clone()
    });
    let lookup = Lookup {
        adoption: Some(adoption),
        survey: Some(survey),
        ..Lookup::new(attachment, request, target, namespace)
    };
    let planned = lookup.plan(granted.as_ref())?;
    let mut edits = match request.plugin.ipam() {
        Ipam::None | Ipam::Fixed(_) => Vec::new(),
        Ipam::Leases(_) => Vec::from_iter(attachment.record.leases().cloned().map(Edit::Lease)),
        Ipam::External(plugin) => vec![Edit::ExternalIpam(plugin.clone())],
    };
    edits.extend(planned);
    attachment
        .record
        .set_step(request.step_in(&attachment.record, edits));
    if request.part == Part::Ports && attachment.record.has(Part::Ports) {
        attachment.record.claimed = Some(presumed_claim(attachment, survey)?);
    }
    if let (Part::Interface, Some(previous)) = (request.part, previous) {
        attachment.record.defer_to(previous);
    }
    Ok(())
}

fn unknown(target: &Target, resource: Resource) -> Error {
    Error::Differences(vec![Difference::unnamed(
        resource,
        Problem::Unknown(target.id.clone()),
    )])
}

/// The leases are those of `prevResult`, or else whichever name this attachment.
fn presume_leases(
    attachment: &mut Attachment,
    request: &Request,
    asked: &ipam::Request,
    target: &Target,
) -> Result<()> {
    let is_offered = |address: &IpAddr| asked.sets.iter().any(|set| set.offers(*address));
    let mut addresses: Vec<_> = request
        .hints
        .previous_addresses()
        .filter(is_offered)
        .collect();
    if addresses.is_empty() {
        let all = LeaseDirectory::new(&asked.directory).leases()?.into_iter();
        addresses.extend(
            all.filter(|lease| lease.is_held_by(&target.id))
                .map(|lease| lease.address),
        );
    }
    if addresses.is_empty() {
        return Err(unknown(target, Resource::Leases));
    }
    let mut presumed = leases::wanted(asked, &target.id.ifname);
    presumed
        .sets
        .retain(|set| addresses.iter().any(|&address| set.offers(address)));
    presumed.addresses = addresses;
    attachment.record.set_leases(request.name, presumed);
    Ok(())
}

/// Nothing says when it asked for its ports. If it alone has them in fact, it keeps them. Otherwise it
/// waits behind every claim that an ADD has made, and among the rest the one that gets the packets wins.
fn presumed_claim(attachment: &Attachment, survey: &Survey) -> Result<ClaimTimes> {
    let owner = rules::owner(&attachment.record);
    let ports = attachment.record.host_ports().collect();
    let conflicts = survey.ask(|plan| plan.port_conflicts(&owner, &ports, false))?;
    let backend = survey.ask(|plan| plan.backend_holding(&owner, Purpose::Ports))?;
    // An ADD that has taken a port since the rules were read must have the later claim.
    let mut now = clock::now(attachment.host)?;
    now.uptime_ms = now
        .uptime_ms
        .saturating_sub(survey.age().as_millis() as u64);
    if conflicts.is_empty() && backend.is_some() {
        return Ok(ClaimTimes {
            first: now,
            latest: now,
        });
    }
    let mut comes_first = !conflicts.is_empty();
    for conflict in &conflicts {
        let target = survey.ask(|plan| plan.first_target_of(conflict.port))?;
        comes_first &= target.is_some_and(|target| owner.addresses.contains(&target));
    }
    // Between one container's attachments, the first to have asked wins.
    let (first, uptime_ms) = if comes_first {
        (Stamp::default(), 1)
    } else {
        (now, 0)
    };
    let latest = Stamp {
        uptime_ms,
        ..Stamp::default()
    };
    Ok(ClaimTimes { first, latest })
}

/// A finished DEL leaves no tombstone. So without a record, repair needs other proof that there was
/// none.
pub(crate) fn may_repair(attachment: &Attachment, part: Part, options: Options) -> Result<bool> {
    let is_recorded = options.adoption.is_none() || attachment.record.ran_a_chain();
    if (part.gives_addresses() || part.is_an_adjustment()) && is_recorded {
        return Ok(true);
    }
    let has_adopted_a_link =
        (options.adoption).is_some_and(|one| one.host_end.is_some() || one.standalone.is_some());
    if (part.gives_addresses() && leases::holds_a_lease(attachment)?)
        || has_adopted_a_link
        || attachment.link()?.is_some()
    {
        return Ok(true);
    }
    match options.namespace {
        Some(namespace) if attachment.standalone_link(namespace)?.is_some() => Ok(true),
        Some(namespace) if part.is_an_adjustment() => {
            let ifname = &attachment.record.id.ifname;
            Ok(namespace.route_socket().link_named(ifname)?.is_some())
        }
        Some(namespace) if part != Part::Interface => {
            location::has_an_address_in(attachment, namespace)
        }
        _ => Ok(false),
    }
}

/// Writes the record, with anything that was presumed, and makes the host agree with it.
pub(crate) fn record_and_repair(
    attachment: &mut Attachment,
    scope: &Scope,
    target: &Target,
    options: Options,
) -> Result<Report> {
    tag_adopted_link(attachment, options)?;
    placement::prepare_repair(attachment, target, options.namespace)?;
    transition::repair(attachment, scope, options)
}

/// Nothing in a record proves a standalone link, so without its tag the container would count as dead.
pub(super) fn tag_adopted_link(attachment: &Attachment, options: Options) -> Result<()> {
    let adopted = options.adoption.and_then(|one| one.standalone.as_ref());
    match (adopted, options.namespace, attachment.record.standalone()) {
        (Some(link), Some(namespace), Some(kind)) => {
            standalone::tag(attachment, namespace, link, kind.driver(), &[])
        }
        _ => Ok(()),
    }
}
