//! Containers that run without a record: the reference plugins made them, or the journal was lost.

use std::net::IpAddr;

use cni::{CniResult, Target};
use ipam::LeaseDirectory;
use kernel::{Link, Namespace};
use model::{ClaimTimes, Difference, Edit, Hints, Ipam, Part, Problem, Resource};
use netfilter::Purpose;

use crate::attachment::Attachment;
use crate::facts::Lookup;
use crate::liveness::{self, UnmanagedLink};
use crate::request::Request;
use crate::{Error, Host, Result, clock, leases, rules, tags};

/// Says that some edits are presumed, so that the reference plugins' ways count as ours.
#[derive(Default)]
pub(crate) struct Adoption {
    /// The host's end of the container's veth, where that has no tag yet.
    pub link: Option<Link>,
}

/// The link of an attachment that the reference plugins made. Its name alone proves nothing: it must
/// match the result, or be on our bridge and have our lease's address.
pub(crate) fn untagged_link(
    host: &Host,
    ifname: &str,
    hints: &Hints,
    leased: &[IpAddr],
    namespace: Option<&Namespace>,
) -> Result<Option<Link>> {
    let Some(bridge) = &hints.bridge else {
        return Ok(None);
    };
    let bridge = host.socket.link_named(bridge)?.map(|bridge| bridge.index);
    let is_untagged = |link: &Link| link.is_veth() && tags::key_on(link).is_none();
    let is_on_bridge =
        |link: &Link| is_untagged(link) && link.master.is_some() && link.master == bridge;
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
            is_on_bridge(link) && leased.iter().any(|one| addresses.contains(one))
        };
        let mut unmanaged = liveness::unmanaged_links(host)?.into_iter().flatten();
        return Ok(unmanaged.find(has_lease).map(|found| found.link));
    }
    match (namespace, &hints.lease_directory) {
        (Some(namespace), None) => {
            Ok(liveness::outer_end(host, namespace, ifname)?.filter(is_on_bridge))
        }
        _ => Ok(None),
    }
}

/// For ADD: tags the link that the reference plugins gave this attachment, if there is one.
pub(crate) fn tag_reference_link(attachment: &Attachment, request: &Request) -> Result<()> {
    let Attachment { host, record, .. } = attachment;
    let (Some(directory), None) = (&request.hints.lease_directory, record.host_end()) else {
        return Ok(());
    };
    let leased = leases::leased_in(attachment, directory)?;
    if leased.is_empty() || attachment.link()?.is_some() {
        return Ok(());
    }
    // An ADD's `prevResult` is about other plugins' links.
    let hints = Hints {
        previous: None,
        ..request.hints.clone()
    };
    if let Some(link) = untagged_link(host, &record.id.ifname, &hints, &leased, None)? {
        tags::tag(host, &link, &record.id, &leased)?;
    }
    Ok(())
}

/// For CHECK: gives the record, in memory, the edits that the plugin would have made.
pub(crate) fn presume(
    attachment: &mut Attachment,
    request: &Request,
    target: &Target,
    namespace: Option<&Namespace>,
) -> Result<Adoption> {
    let (ifname, previous) = (&target.id.ifname, request.previous());
    if request.part == Part::Interface && previous.is_none() {
        return Err(unknown(target, Resource::Tag));
    }
    if let (Ipam::Leases(asked), None) = (request.plugin.ipam(), attachment.record.leases()) {
        presume_leases(attachment, request, asked, target)?;
    }
    let mut adoption = Adoption::default();
    if request.part == Part::Interface && attachment.link()?.is_none() {
        let mut leased = Vec::new();
        if leases::holds_a_lease(attachment)? {
            leased = attachment.record.addresses();
        }
        adoption.link = untagged_link(attachment.host, ifname, &request.hints, &leased, namespace)?;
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
        adoption: Some(&adoption),
    };
    let planned = lookup.plan(granted.as_ref())?;
    let mut edits = match request.plugin.ipam() {
        Ipam::None => Vec::new(),
        Ipam::Leases(_) => Vec::from_iter(attachment.record.leases().cloned().map(Edit::Lease)),
        Ipam::External(plugin) => vec![Edit::ExternalIpam(plugin.clone())],
    };
    edits.extend(planned);
    attachment.record.set_edits(request.name, edits);
    if request.part == Part::Ports && attachment.record.ports().is_some() {
        attachment.record.claimed = Some(presumed_claim(attachment)?);
    }
    Ok(adoption)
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

/// Nothing says when it asked for its ports. If it has them in fact, it keeps them. Otherwise it
/// waits behind every recorded claim.
fn presumed_claim(attachment: &Attachment) -> Result<ClaimTimes> {
    let owner = rules::owner(&attachment.record);
    let mut plan = attachment.host.netfilter()?.plan()?;
    let ports = attachment.record.host_ports().collect();
    if plan.backend_holding(&owner, Purpose::Ports)?.is_none()
        || !plan.port_conflicts(&owner, &ports, false)?.is_empty()
    {
        return Ok(ClaimTimes::default());
    }
    let now = clock::now(attachment.host)?;
    Ok(ClaimTimes {
        first: now,
        latest: now,
    })
}
