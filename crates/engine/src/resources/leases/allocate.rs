//! Getting an attachment its addresses, from the dead if there are no others.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use deadline::Backoff;
use ipam::{Availability, Choice, Lease, LeaseDirectory, Wish};
use model::{Leases, Liveness, Record, Stamp, Tag, summarise};

use super::candidates::{Candidates, Shortage};
use super::{Links, Pool, Preferences};
use crate::attachment::{Attachment, journals, liveness, tags};
use crate::{Error, Host, Result};

/// How long a holder gets to turn out dead: its namespace may be ending just now.
const GRACE: Duration = Duration::from_secs(1);

/// The search for an address from each of the sets of `wanted`. Leases that the attachment held before stay
/// until they are trimmed.
pub(crate) struct Allocation<'a, 'h> {
    /// Whose edit the leases are recorded as.
    plugin: &'a str,
    wanted: &'a Leases,
    required: Vec<IpAddr>,
    recorded: Vec<IpAddr>,
    /// Those, and the addresses that its link is tagged with.
    own: Vec<IpAddr>,
    /// Its dead predecessor's.
    inherited: Vec<IpAddr>,
    pub candidates: Candidates<'h>,
    start: Instant,
    backoff: Backoff,
    has_surveyed: bool,
}

pub(crate) enum Progress<'h> {
    Leased(Vec<IpAddr>),
    /// This attachment has to be reclaimed first, for this reason. It has been locked and looked at again.
    HeldBy(Box<Attachment<'h>>, String),
    /// Something has changed, or may yet.
    TryAgain,
}

impl<'a, 'h> Allocation<'a, 'h> {
    pub fn begin(
        attachment: &Attachment<'h>,
        plugin: &'a str,
        wanted: &'a Leases,
        required: &[IpAddr],
        links: Links,
    ) -> Result<Self> {
        let in_use = addresses_in_use(attachment)?;
        let recorded = leased_by(&attachment.record);
        Ok(Self {
            plugin,
            wanted,
            required: keeping(&in_use, wanted, required),
            own: [&*recorded, &in_use].concat(),
            recorded,
            inherited: Vec::new(),
            candidates: Candidates::new(attachment.host, &wanted.directory, links),
            start: Instant::now(),
            backoff: Backoff::new(deadline::for_locks()),
            has_surveyed: false,
        })
    }

    /// It returns with the directory unlocked, since a reclaim takes that lock itself.
    pub fn attempt(&mut self, attachment: &mut Attachment<'h>) -> Result<Progress<'h>> {
        let (host, id) = (attachment.host, attachment.record.id.clone());
        let mut pool = Pool::open(host, &self.wanted.directory)?.whole()?;
        let mut preferred = self.recorded.clone();
        preferred.extend(pool.held_by(&id)?.iter().chain(&self.inherited));
        if let (Some(sticky), true) = (&self.wanted.sticky, preferred.is_empty()) {
            match predecessor(attachment, &pool, sticky, &self.candidates)? {
                Predecessor::Dead(dead) => {
                    self.inherited = leased_by(&dead.record);
                    return Ok(Progress::HeldBy(
                        dead,
                        format!("it is dead, and {id} succeeds it"),
                    ));
                }
                Predecessor::Busy => {
                    drop(pool);
                    return self.wait_for(format!("the predecessor of {id}"));
                }
                Predecessor::None => {
                    preferred = Preferences::of(host, &id.network).addresses_of(sticky)?
                }
            }
        }
        let wish = Wish {
            required: &self.required,
            preferred: &preferred,
        };
        match choose(attachment, &pool, self.wanted, wish, &self.own)? {
            Chosen::Addresses(addresses) => {
                let leases = Leases {
                    addresses: addresses.clone(),
                    ..self.wanted.clone()
                };
                take(attachment, &mut pool, self.plugin, leases, &preferred)?;
                Ok(Progress::Leased(addresses))
            }
            Chosen::Nothing(shortage) => self.ease(attachment, pool, &shortage),
        }
    }

    fn ease(
        &mut self,
        attachment: &Attachment<'h>,
        mut pool: Pool,
        shortage: &Shortage,
    ) -> Result<Progress<'h>> {
        let (host, id) = (attachment.host, &attachment.record.id);
        if self.candidates.is_exhausted() {
            // A lease that was garbled in place shows only in a survey.
            if !std::mem::replace(&mut self.has_surveyed, true) {
                return pool.survey().map(|()| Progress::TryAgain);
            }
            // Only under the lock does a search see every lease at one moment.
            if self.start.elapsed() >= GRACE && self.candidates.search(shortage, id)?.is_exhausted()
            {
                return Err(match self.candidates.failure.take() {
                    Some(failure) => failure,
                    None => explain(attachment, &pool, shortage)?,
                });
            }
        }
        // Searching reads every holder's journal.
        drop(pool);
        if let &Shortage::Taken(address) = shortage
            && let Some(lease) = LeaseDirectory::new(&self.wanted.directory).lease(address)?
            && let Some(holder) =
                record_of(host, &lease).filter(|one| !self.candidates.has_tried(&one.id.key()))
            && let Some((superseded, reason)) = attachment.lock_if_superseded(&holder)?
        {
            return Ok(Progress::HeldBy(Box::new(superseded), reason));
        }
        match self.candidates.oldest(shortage, id)? {
            Some(dead) => Ok(Progress::HeldBy(
                Box::new(dead),
                format!("it is dead, and {id} needs its address"),
            )),
            None => (self.wait_for("the last address that could be reclaimed".into())).or_else(
                |error| {
                    self.candidates
                        .is_exhausted()
                        .then_some(Progress::TryAgain)
                        .ok_or(error)
                },
            ),
        }
    }

    fn wait_for(&mut self, what: String) -> Result<Progress<'h>> {
        self.backoff
            .pause()
            .then_some(Progress::TryAgain)
            .ok_or(Error::Contended(what))
    }
}

fn leased_by(record: &Record) -> Vec<IpAddr> {
    record
        .leases()
        .map_or(Vec::new(), |one| one.addresses.clone())
}

fn record_of(host: &Host, lease: &Lease) -> Option<Record> {
    journals::read(host, &lease.holder.as_ref()?.key())
}

/// Those that the attachment's link is tagged with, which outlast its journal and its leases.
fn addresses_in_use(attachment: &Attachment) -> Result<Vec<IpAddr>> {
    let Attachment {
        host, record, key, ..
    } = attachment;
    let (link, inside) = match record.placement.origin.tag {
        Tag::InNamespace(id) => (host.socket.link_in(id, &tags::inner_name(key))?, Some(id)),
        Tag::OnHost | Tag::Nowhere => (attachment.link()?, None),
    };
    let addresses = |link| tags::all_addresses_of(host, &link, inside, &record.id.network);
    // A `lo` that stands for a device cannot tell its addresses from another's.
    link.filter(|link| link.index != kernel::LOOPBACK_INDEX)
        .map_or(Ok(Vec::new()), addresses)
}

/// A container that runs keeps its addresses, unless it asks for others.
fn keeping(in_use: &[IpAddr], wanted: &Leases, asked: &[IpAddr]) -> Vec<IpAddr> {
    let is_open = |set: &&ipam::RangeSet| !asked.iter().any(|&one| set.offers(one));
    let open = wanted.sets.iter().filter(is_open);
    let kept = (in_use.iter()).filter(|&&address| open.clone().any(|set| set.offers(address)));
    asked.iter().chain(kept).copied().collect()
}

/// The last attachment of the same workload.
enum Predecessor<'h> {
    Dead(Box<Attachment<'h>>),
    /// Its DEL, or another's reclaim, is about to free its addresses.
    Busy,
    None,
}

fn predecessor<'h>(
    attachment: &Attachment<'h>,
    pool: &Pool,
    sticky: &str,
    candidates: &Candidates,
) -> Result<Predecessor<'h>> {
    let host = attachment.host;
    let key = pool.predecessor(sticky)?;
    let key = key.filter(|key| *key != attachment.key && !candidates.has_tried(key));
    let record = key.as_ref().and_then(|key| journals::read(host, key));
    let Some((key, record)) = key.zip(record.filter(|record| record.leases().is_some())) else {
        return Ok(Predecessor::None);
    };
    if liveness::of_record(host, &key, &record)? == Liveness::Live {
        return Ok(Predecessor::None);
    }
    Ok(match Attachment::try_lock(host, &record.id)? {
        None => Predecessor::Busy,
        Some(locked) if liveness::is_gone(host, &key, &locked.record)? => {
            Predecessor::Dead(Box::new(locked))
        }
        Some(_) => Predecessor::None,
    })
}

enum Chosen<'a> {
    /// One of each set.
    Addresses(Vec<IpAddr>),
    Nothing(Shortage<'a>),
}

fn choose<'a>(
    attachment: &Attachment,
    pool: &Pool,
    wanted: &'a Leases,
    wish: Wish,
    own: &[IpAddr],
) -> Result<Chosen<'a>> {
    let preferences = Preferences::of(attachment.host, &attachment.record.id.network);
    let availability = |address| -> Result<Availability<Stamp>> {
        if !is_available(attachment, pool, address, wish, own)? {
            return Ok(Availability::Taken);
        }
        let last_user = preferences.last_user(address)?;
        Ok(last_user.map_or(Availability::Free, |(_, since)| {
            Availability::Remembered(since)
        }))
    };
    let mut chosen = Vec::new();
    for (number, set) in wanted.sets.iter().enumerate() {
        match set.choose(wish, pool.leases.last_reserved(number)?, availability)? {
            Choice::Address(address) => chosen.push(address),
            Choice::Taken(address) => return Ok(Chosen::Nothing(Shortage::Taken(address))),
            Choice::Full => return Ok(Chosen::Nothing(Shortage::Full(set))),
        }
    }
    Ok(Chosen::Addresses(chosen))
}

/// `own` are the addresses that the journal or the link shows to be the attachment's. It may write
/// over a garbled lease on one of those.
fn is_available(
    attachment: &Attachment,
    pool: &Pool,
    address: IpAddr,
    wish: Wish,
    own: &[IpAddr],
) -> Result<bool> {
    let (host, id) = (attachment.host, &attachment.record.id);
    let is_own = own.contains(&address);
    let is_untagged = || Ok(tags::other_link_with(host, id, address)?.is_none());
    match pool.leases.lease(address)? {
        Some(lease) if lease.is_held_by(id) => is_untagged(),
        Some(Lease { holder, .. }) if holder.is_some() || !is_own => Ok(false),
        // An unmanaged link that has it may be this attachment's own, from the reference plugins.
        _ if is_own && wish.required.contains(&address) => is_untagged(),
        _ => Ok(!pool.is_in_use(id, address)?),
    }
}

fn take(
    attachment: &mut Attachment,
    pool: &mut Pool,
    plugin: &str,
    leases: Leases,
    preferred: &[IpAddr],
) -> Result<()> {
    pool.begin();
    attachment.record.set_leases(plugin, leases.clone());
    attachment.save()?;
    let record = &attachment.record;
    pool.grant(&record.id, &leases.addresses, &record.placement.origin)?;
    for (number, address) in leases.addresses.iter().enumerate() {
        if !preferred.contains(address) {
            pool.leases.set_last_reserved(number, *address)?;
        }
    }
    if let Some(sticky) = &leases.sticky {
        pool.set_predecessor(sticky, Some(&attachment.key));
    }
    pool.close()
}

fn explain(attachment: &Attachment, pool: &Pool, shortage: &Shortage) -> Result<Error> {
    let (host, id) = (attachment.host, &attachment.record.id);
    let mut abandoned = Vec::new();
    for lease in pool
        .leases
        .leases()?
        .into_iter()
        .filter(|one| shortage.is_eased_by(one.address))
    {
        if let Some(holder) = record_of(host, &lease)
            && liveness::is_abandoned(host, &holder)?
        {
            abandoned.push(holder.id);
        }
    }
    let remedy = (!abandoned.is_empty()).then(|| {
        let names = summarise(&abandoned, ", ");
        format!(". Nothing runs in {names}: if the runtime has lost track of those, run `holdfast gc --abandoned`")
    });
    Ok(Error::Refused(match *shortage {
        Shortage::Full(set) => format!(
            "no IP addresses available in range set {set} of the network {:?}: live containers hold \
             them all{}",
            id.network,
            remedy.unwrap_or(", so widen the range".into())
        ),
        Shortage::Taken(address) => {
            let link =
                tags::other_link_with(host, id, address)?.map(|link| tags::describe(host, &link));
            let holder = pool.leases.lease(address)?.and_then(|lease| lease.holder);
            let holder = link.or(holder.map(|holder| holder.to_string()));
            let holder = holder.unwrap_or("another container".into());
            format!(
                "the requested IP address {address} is not available: {holder} has it{}",
                remedy.unwrap_or_default()
            )
        }
    }))
}
