//! Leaving the host to the reference plugins, while its containers run.
//!
//! An attachment's journal goes last, and what attachments share goes after the last journal. So a
//! run that is killed leaves each container with working rules, and the next run with all it needs.

mod order;
mod rules;

use std::collections::{BTreeSet, HashSet};
use std::iter::zip;
use std::time::Duration;

use cni::cache::CachedCall;
use engine::attachment::phase::Phase;
use engine::attachment::{Attachment, journals, liveness, location, tags, unmanaged};
use engine::host::{events, store};
use engine::resources::device;
use engine::transition::reclaim;
use engine::{Action, Error, Host, Result};
use ipam::LeaseDirectory;
use model::{BackendKind, Claim, Evidence, Record, Spec, Standalone, Tag};
use netfilter::{Backend, HostPort, Plan};

use crate::group::{Group, Turn, in_groups};
use crate::run::Run;
use crate::{adopt, tidy};

pub use self::order::hand_back_order;

/// Where the reference plugins would put one attachment's NAT.
#[derive(Clone, Copy)]
pub struct ReferenceBackends {
    pub masquerade: BackendKind,
    pub ports: BackendKind,
}

/// What becomes of an attachment.
pub enum Fate {
    /// With the ports that it asks for and gets no rule for, since another container has them.
    HandedBack(BTreeSet<HostPort>),
    /// It is dead, and all of it is removed.
    Released,
    /// The reference plugins have removed or replaced it, and only what they cannot know of is removed.
    Forgotten,
}

/// An attachment that is to be handed back.
pub struct Departure<'a> {
    pub id: &'a cni::AttachmentId,
    /// The runtime's latest ADD under this identity.
    pub call: Option<&'a CachedCall>,
    pub backends: ReferenceBackends,
}

/// A running attachment whose rules have yet to be left to the reference plugins.
struct Leaver<'h> {
    attachment: Attachment<'h>,
    /// It names the reference's back ends.
    spec: Spec,
    /// No rules are written for these ports.
    forgone: HashSet<HostPort>,
}

/// Returns an outcome for each. Give them in [`hand_back_order`].
pub fn hand_back(host: &Host, departures: &[Departure], run: Run) -> Vec<Result<Fate>> {
    let begin = |group: &mut _, departure: &_| begin(group, departure, run);
    in_groups(host, departures, begin, |leavers| finish(host, leavers))
}

fn begin<'h>(
    group: &mut Group<'h>,
    departure: &Departure,
    run: Run,
) -> Result<Turn<Leaver<'h>, Fate>> {
    let opened = group.open(departure.id, run)?;
    let Some(mut attachment) = opened.filter(|one| group.admits(&one.record)) else {
        return Ok(Turn::Waits);
    };
    if attachment.record.is_empty() {
        return Ok(Turn::Done(Fate::Forgotten));
    }
    let fate = fate_of(&attachment, departure.call)?;
    let (host, record) = (group.host, &attachment.record);
    match fate {
        Fate::HandedBack(_) => {
            let spec = spec_for_reference(host, record, departure.backends)?;
            if run == Run::Real {
                // An abandoned container that was given its ports back would shadow the next one.
                let claim = Claim::of(record, || liveness::forgoes_ports(host, record))?;
                group.enrol(record);
                return Ok(Turn::Joins(Leaver {
                    attachment,
                    spec,
                    forgone: claim.map(|claim| claim.forgone).unwrap_or_default(),
                }));
            }
        }
        _ if run == Run::Dry => {}
        Fate::Released => {
            let reason = "holdfast hand-back found it dead";
            reclaim::reclaim(&mut attachment, None, reason)?;
        }
        Fate::Forgotten => {
            rules::disown(host, record)?;
            let_go(&mut attachment, "already removed or replaced, it had")?;
        }
    }
    Ok(Turn::Done(fate))
}

fn finish(host: &Host, leavers: Vec<Leaver>) -> Vec<Result<Fate>> {
    let leave = |mut leaver: Leaver, omitted| {
        wrap_bursts(&leaver.attachment, &leaver.spec)?;
        let_go(&mut leaver.attachment, "running")?;
        Ok(Fate::HandedBack(omitted))
    };
    match rules::rewrite(host, &leavers) {
        Ok(omitted) => zip(leavers, omitted)
            .map(|(one, omitted)| leave(one, omitted))
            .collect(),
        Err(error) if leavers.len() == 1 => vec![Err(error)],
        // Together they fail if any one does.
        Err(_) => leavers
            .into_iter()
            .flat_map(|one| finish(host, vec![one]))
            .collect(),
    }
}

/// The reference plugins are installed by now, and may have been at work without our knowing.
fn fate_of(attachment: &Attachment, call: Option<&CachedCall>) -> Result<Fate> {
    let (host, record) = (attachment.host, &attachment.record);
    let origin = &record.placement.origin;
    if origin.boot_id == host.here.boot_id && origin.host != host.here.host {
        return Err(Error::Refused(
            "it was attached from another host namespace: hand it back from there".into(),
        ));
    }
    let namespace = liveness::namespace_of(host, record)?;
    if !liveness::is_gone(host, &attachment.key, record)? {
        let is_proven = origin.evidence(&host.here) != Evidence::None
            || attachment.link()?.is_some()
            || record.addresses().is_empty()
            || match &namespace {
                Some(namespace) => location::has_an_address_in(attachment, namespace)?,
                None => unmanaged_link_may_have(host, &record.addresses())?,
            };
        return Ok(match is_proven {
            true => Fate::HandedBack(BTreeSet::new()),
            false => Fate::Forgotten,
        });
    }
    let is_running = |call| adopt::namespace_of(host, call).map(|found| found.is_some());
    if call.map_or(Ok(false), is_running)? || unmanaged_link_may_have(host, &held_now(record)?)? {
        return Ok(Fate::Forgotten);
    }
    if namespace.is_some() && !attachment.is_deleted() && !liveness::is_abandoned(host, record)? {
        return Err(Error::Refused(
            "it runs without its interface: use holdfast repair, or holdfast gc --force".into(),
        ));
    }
    Ok(Fate::Released)
}

/// The addresses that are leased under its identity today, or else those that it needed no lease for.
fn held_now(record: &Record) -> Result<Vec<std::net::IpAddr>> {
    let Some(leases) = record.leases() else {
        return Ok(record.addresses());
    };
    let all = LeaseDirectory::new(&leases.directory).leases()?.into_iter();
    let own = all.filter(|lease| lease.is_held_by(&record.id));
    Ok(own.map(|lease| lease.address).collect())
}

fn unmanaged_link_may_have(host: &Host, addresses: &[std::net::IpAddr]) -> Result<bool> {
    if addresses.is_empty() {
        return Ok(false);
    }
    let used = unmanaged::unmanaged_addresses(host)?;
    Ok(used.is_none_or(|used| addresses.iter().any(|one| used.contains_key(one))))
}

/// What the attachment is to have under the reference plugins.
fn spec_for_reference(host: &Host, record: &Record, backends: ReferenceBackends) -> Result<Spec> {
    let resolve = |kind| -> Result<_> {
        if kind == BackendKind::Nftables {
            return Ok(Backend::Nftables);
        }
        let flavour = host
            .iptables()?
            .ok_or(netfilter::Error::NoProgram("iptables".into()))?;
        Ok(Backend::Iptables(flavour))
    };
    let mut spec = record.spec();
    if let Some(backend) = &mut spec.masquerade {
        *backend = resolve(backends.masquerade)?;
    }
    for ports in &mut spec.ports {
        let backend = resolve(backends.ports)?;
        if ports.has_conditions()
            && (backend == Backend::Nftables) != (ports.backend == Backend::Nftables)
        {
            return Err(Error::Refused(
                "the reference plugins cannot read its ports' conditions: stop it".into(),
            ));
        }
        ports.backend = backend;
    }
    Ok(spec)
}

/// The reference's CHECK wants its own numbers for a burst that is too long for the kernel. Where
/// those leave next to no burst, the container's traffic matters more.
fn wrap_bursts(attachment: &Attachment, spec: &Spec) -> Result<()> {
    let (Some(limits), socket) = (&spec.rate_limits, &attachment.host.socket) else {
        return Ok(());
    };
    let mut buckets = Vec::from_iter(attachment.link()?.zip(limits.ingress));
    if let Some(egress) = &limits.egress {
        buckets.extend(
            socket
                .link_named(&egress.ifb)?
                .map(|ifb| (ifb, egress.bucket)),
        );
    }
    for (link, bucket) in buckets {
        let theirs = bucket.wrapped();
        if theirs != bucket && theirs.burst_time() >= Duration::from_secs(1) {
            socket.set_bucket(&link, theirs)?;
        }
    }
    Ok(())
}

/// Removes the notes on its leases, its tags and its journal.
fn let_go(attachment: &mut Attachment, words: &str) -> Result<()> {
    let (host, record) = (attachment.host, attachment.record.clone());
    // With no tag, a note would show a running container to be dead.
    if let Some(leases) = record.leases() {
        let directory = LeaseDirectory::new(&leases.directory);
        for &address in &leases.addresses {
            if (directory.lease(address)?).is_some_and(|lease| lease.is_held_by(&record.id)) {
                directory.remove_note(address)?;
            }
        }
    }
    let namespace = liveness::namespace_of(host, &record)?;
    let link = attachment.link()?;
    // So would the record, should this run be killed.
    attachment.record.placement.origin.tag = Tag::Nowhere;
    attachment.save()?;
    if let Some(link) = link {
        tags::untag(&host.socket, &link, &record.id)?;
    }
    if let Some(socket) = namespace.as_ref().map(kernel::Namespace::route_socket)
        && let Some(link) = socket.link_known_as(&tags::inner_name(&attachment.key))?
    {
        tags::untag(socket, &link, &record.id)?;
    }
    if let Some(Standalone::Device(_)) = record.standalone() {
        device::forget(host, &record.id)?;
    }
    attachment.record = Record::new(record.id.clone());
    attachment.save()?;
    attachment.enter(Phase::Adopted)?;
    let detail = format!("{words}{}", events::address_words(&record));
    events::log(host, Action::HandBack, &record, &detail);
    Ok(())
}

/// Removes what the attachments shared, once they have all been handed back. Returns the links whose
/// containers can reach the host's 127.0.0.0/8 from then on, as the reference's can.
pub fn leave_host(host: &Host, run: Run) -> Result<Vec<String>> {
    if run == Run::Dry {
        let mut plan = host.netfilter()?.plan();
        refuse_unrecorded_owners(host, &mut plan)?;
        return rules::plan_removal(host, &mut plan);
    }
    // That removes the journals which stand for nothing.
    tidy::sweep(host)?;
    engine::remove_stale_rules(host, None, [])?;
    let exposed = rules::remove_shared(host, |plan| {
        if let Some(key) = store::keys(host)?.first() {
            return Err(Error::Refused(format!(
                "the attachment {key} still has a journal: see holdfast doctor"
            )));
        }
        refuse_unrecorded_owners(host, plan)
    })?;
    for link in host.socket.links()? {
        tags::remove_all(host, &link)?;
    }
    Ok(exposed)
}

/// Fails if a running container depends on our tables, and no record says what it should have.
fn refuse_unrecorded_owners(host: &Host, plan: &mut Plan) -> Result<()> {
    let markers = plan.owner_markers()?;
    for key in plan.owners_in_our_tables()? {
        let own = Vec::from_iter(markers.iter().filter(|one| one.key == key).cloned());
        if journals::read(host, &key).is_none() && !liveness::is_dead_by(host, &own)? {
            let link = tags::link_of(host, &key, None)?;
            let whose = link.map_or(format!("attachment {key}"), |link| {
                tags::describe(host, &link)
            });
            return Err(Error::Refused(format!(
                "{whose} has rules and no journal: stop it, or run holdfast adopt while \
                 Holdfast's plugins are installed"
            )));
        }
    }
    Ok(())
}
