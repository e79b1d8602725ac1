//! Containers that run without a record: the reference plugins made them, or the journal was lost.

use std::net::IpAddr;

use cni::{CniResult, Target};
use ipam::LeaseDirectory;
use kernel::{Link, Namespace};
use model::{ClaimTimes, Difference, Edit, Hints, Ipam, Part, Problem, Resource, Stamp, Wiring};
use netfilter::Purpose;

use crate::attachment::Attachment;
use crate::facts::Lookup;
use crate::liveness::{self, UnmanagedLink};
use crate::request::Request;
use crate::{Error, Host, Result, clock, leases, rules, tags};

/// Says that some edits are presumed, so that the reference plugins' ways count as ours.
#[derive(Clone, Default)]
pub(crate) struct Adoption {
    /// The host's end of the container's veth, where that has no tag yet.
    pub host_end: Option<Link>,
    /// Or its stacked link.
    pub stacked: Option<Link>,
}

/// Says of an untagged link on the host whether it is a veth that is wired as the hints have it.
fn wiring_test(host: &Host, hints: &Hints) -> Result<Option<impl Fn(&Link) -> bool + use<>>> {
    let (is_a_port, bridge) = match &hints.wiring {
        Some(Wiring::Bridge(name)) => (true, host.socket.link_named(name)?),
        Some(Wiring::Routed) => (false, None),
        Some(Wiring::Stacked(_)) | None => return Ok(None),
    };
    let master = bridge.map(|bridge| bridge.index);
    Ok(Some(move |link: &Link| {
        is_untagged(link) && link.master.is_some() == is_a_port && link.master == master
    }))
}

fn is_untagged(link: &Link) -> bool {
    link.is_veth() && tags::key_on(link).is_none()
}

/// The veth of an attachment that the reference plugins made. Its name alone proves nothing: it must
/// match the result, or be wired as ours and have our lease's address.
pub(crate) fn untagged_veth(
    host: &Host,
    ifname: &str,
    hints: &Hints,
    leased: &[IpAddr],
    namespace: Option<&Namespace>,
) -> Result<Option<Link>> {
    let Some(is_wired) = wiring_test(host, hints)? else {
        return Ok(None);
    };
    let interfaces = hints.previous.iter().flat_map(|result| &result.interfaces);
    for named in interfaces.filter(|one| one.sandbox.is_none()) {
        let matches = |link: &Link| {
            is_untagged(link) && link.peer_namespace.is_some() && Some(link.mac) == named.ethernet()
        };
        if let Some(link) = host.socket.link_named(&named.name)?.filter(matches) {
            return Ok(Some(link));
        }
    }
    if !leased.is_empty() {
        let has_lease = |UnmanagedLink { link, addresses }: &UnmanagedLink| {
            is_wired(link) && leased.iter().any(|one| addresses.contains(one))
        };
        let mut unmanaged = liveness::unmanaged_links(host)?.into_iter().flatten();
        return Ok(unmanaged.find(has_lease).map(|found| found.link));
    }
    match (namespace, &hints.lease_directory) {
        (Some(namespace), None) => {
            Ok(liveness::outer_end(host, namespace, ifname)?.filter(is_wired))
        }
        _ => Ok(None),
    }
}

/// The same, for a stacked link. Where there are leases, it must match one or the result.
pub(crate) fn untagged_stacked(
    namespace: &Namespace,
    ifname: &str,
    hints: &Hints,
    leased: &[IpAddr],
) -> Result<Option<Link>> {
    let Some(driver) = hints.driver() else {
        return Ok(None);
    };
    let fits = |link: &Link| link.kind == driver.name() && tags::keys_inside(link).count() == 0;
    let Some(link) = namespace.route_socket().link_named(ifname)?.filter(fits) else {
        return Ok(None);
    };
    let present = liveness::addresses_inside(namespace, ifname)?;
    let mut expected = leased.iter().copied().chain(hints.previous_addresses());
    let is_proven = hints.lease_directory.is_none() || expected.any(|one| present.contains(&one));
    Ok(is_proven.then_some(link))
}

/// For ADD: tags the link that the reference plugins gave this attachment, if it has the addresses to
/// prove that.
pub(crate) fn tag_reference_link(
    attachment: &Attachment,
    request: &Request,
    namespace: &Namespace,
) -> Result<()> {
    let Attachment { host, record, .. } = attachment;
    let (id, ifname) = (&record.id, &record.id.ifname);
    if record.makes_interface() {
        return Ok(());
    }
    let (mut leased, mut fixed) = (Vec::new(), Vec::new());
    match request.plugin.ipam() {
        Ipam::Leases(asked) => leased = leases::leased_in(attachment, &asked.directory)?,
        Ipam::Fixed(granted) => {
            let present = liveness::addresses_inside(namespace, ifname)?;
            fixed = granted.addresses_of(ifname);
            fixed.retain(|address| present.contains(address));
        }
        Ipam::None | Ipam::External(_) => {}
    }
    let addresses = [&*leased, &fixed].concat();
    if addresses.is_empty() || attachment.link()?.is_some() {
        return Ok(());
    }
    // An ADD's `prevResult` is about other plugins' links.
    let hints = Hints {
        previous: None,
        ..request.hints.clone()
    };
    if let Some(link) = untagged_veth(host, ifname, &hints, &leased, Some(namespace))? {
        tags::tag(host, &link, id, &addresses)?;
    }
    if let Some(link) = untagged_stacked(namespace, ifname, &hints, &leased)? {
        tags::tag_stacked(namespace, &link, id, &addresses)?;
    }
    Ok(())
}

/// Gives the record, in memory, the edits that the plugin would have made. `adoption` gets the link
/// that it would have made, which the later plugins of its list build on.
pub(crate) fn presume(
    attachment: &mut Attachment,
    request: &Request,
    target: &Target,
    namespace: Option<&Namespace>,
    adoption: &mut Adoption,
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
        adoption.host_end = untagged_veth(attachment.host, ifname, hints, &leased, namespace)?;
        if let Some(namespace) = namespace {
            adoption.stacked = untagged_stacked(namespace, ifname, hints, &leased)?;
        }
    }
    let granted = previous.map(|previous| CniResult {
        interfaces: Vec::new(),
        ips: previous.ips_of(ifname).copied().collect(),
        ..previous.clone()
    });
    let lookup = Lookup {
        attachment,
        request,
        target,
        namespace,
        adoption: Some(adoption),
    };
    let planned = lookup.plan(granted.as_ref())?;
    let mut edits = match request.plugin.ipam() {
        Ipam::None | Ipam::Fixed(_) => Vec::new(),
        Ipam::Leases(_) => Vec::from_iter(attachment.record.leases().cloned().map(Edit::Lease)),
        Ipam::External(plugin) => vec![Edit::ExternalIpam(plugin.clone())],
    };
    edits.extend(planned);
    attachment.record.set_edits(request.name, edits);
    if request.part == Part::Ports && attachment.record.ports().is_some() {
        attachment.record.claimed = Some(presumed_claim(attachment)?);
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
fn presumed_claim(attachment: &Attachment) -> Result<ClaimTimes> {
    let owner = rules::owner(&attachment.record);
    let mut plan = attachment.host.netfilter()?.plan();
    let ports = attachment.record.host_ports().collect();
    let conflicts = plan.port_conflicts(&owner, &ports, false)?;
    let now = clock::now(attachment.host)?;
    if conflicts.is_empty() && plan.backend_holding(&owner, Purpose::Ports)?.is_some() {
        return Ok(ClaimTimes {
            first: now,
            latest: now,
        });
    }
    let mut comes_first = !conflicts.is_empty();
    for conflict in &conflicts {
        let target = plan.first_target_of(conflict.port)?;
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
