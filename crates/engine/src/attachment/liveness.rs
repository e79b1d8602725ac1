//! Who is alive, and which namespace is whose.

use std::path::Path;
use std::time::Duration;

use cni::Key;
use kernel::{Namespace, Occupants};
use model::{Evidence, Liveness, Origin, Record};
use netfilter::OwnerMarker;

use crate::attachment::{ends, tags};
use crate::host::{clock, locks};
use crate::{Host, Result};

/// Whether an attachment is dead but for any call at work on it.
pub fn is_gone(host: &Host, key: &Key, record: &Record) -> Result<bool> {
    has_ended(host, key, &record.placement.origin, Some(record))
}

fn has_ended(host: &Host, key: &Key, origin: &Origin, record: Option<&Record>) -> Result<bool> {
    let lives = match origin.evidence(&host.here) {
        Evidence::None => {
            !record.map_or(Ok(false), |record| has_lost_foreign_veth(host, record))?
        }
        Evidence::TagIn(namespace) => {
            let link = host.socket.link_in(namespace, &tags::inner_name(key))?;
            link.is_some()
        }
        Evidence::Died => false,
    };
    Ok(!lives && tags::link_of(host, key, record)?.is_none())
}

/// The kernel does not give a link's index out again. But the plugin that made the veth may have made
/// another without our knowing, so the namespace has to be gone from its path too.
fn has_lost_foreign_veth(host: &Host, record: &Record) -> Result<bool> {
    let placement = &record.placement;
    let can_tell = placement.cookie.is_some() && placement.origin.is_on_same_host(&host.here);
    let Some(index) = placement.foreign_veth.filter(|_| can_tell) else {
        return Ok(false);
    };
    Ok(host.socket.link_at(index)?.is_none() && namespace_of(host, record)?.is_none())
}

pub fn of_record(host: &Host, key: &Key, record: &Record) -> Result<Liveness> {
    judge(host, key, &record.placement.origin, Some(record))
}

/// For an attachment with no record, going by what a rule or a lease says of its origin.
pub(crate) fn of_unrecorded(host: &Host, key: &Key, origin: Option<&Origin>) -> Result<Liveness> {
    origin.map_or(Ok(Liveness::Live), |origin| judge(host, key, origin, None))
}

/// Whether each of an unrecorded attachment's owner markers shows it to be dead.
pub fn is_dead_by(host: &Host, markers: &[OwnerMarker]) -> Result<bool> {
    for marker in markers {
        let origin = Origin::parse(&marker.origin);
        if of_unrecorded(host, &marker.key, origin.as_ref())? != Liveness::Dead {
            return Ok(false);
        }
    }
    Ok(true)
}

fn judge(host: &Host, key: &Key, origin: &Origin, record: Option<&Record>) -> Result<Liveness> {
    // In this order: a call that ends between the two has left its link.
    let is_in_flight = locks::is_in_flight(host, key)?;
    Ok(match has_ended(host, key, origin, record)? {
        false => Liveness::Live,
        true if is_in_flight => Liveness::InFlight,
        true => Liveness::Dead,
    })
}

/// Whether nothing runs in an attachment's namespace. One that is out of reach may be in use.
pub fn is_abandoned(host: &Host, record: &Record) -> Result<bool> {
    is_abandoned_among(host, record, &Occupants::default())
}

/// The same, for a caller that asks about many.
pub fn is_abandoned_among(host: &Host, record: &Record, occupants: &Occupants) -> Result<bool> {
    let Some(namespace) = namespace_of(host, record)? else {
        return Ok(false);
    };
    Ok(!namespace.has_socket()? && !namespace.may_have_process(occupants)?)
}

/// Whether a claim that waits is passed over. One that has only just been made may be about to start.
pub fn forgoes_ports(host: &Host, record: &Record) -> Result<bool> {
    const STARTING: Duration = Duration::from_mins(10);
    let age = clock::now(host)?.since(record.placement.added);
    Ok(!(record.is_deferred && age < STARTING) && is_abandoned(host, record)?)
}

/// The ID of the namespace that an attachment's link is in, if it has one.
fn namespace_id(host: &Host, record: &Record) -> Result<Option<i32>> {
    let key = record.id.key();
    Ok(
        match (
            tags::link_of(host, &key, Some(record))?,
            record.placement.origin.evidence(&host.here),
        ) {
            (Some(link), _) => link.peer_namespace,
            (None, Evidence::TagIn(id)) if !is_gone(host, &key, record)? => Some(id),
            _ => None,
        },
    )
}

/// `None` unless it is mounted, or has a process in sight.
pub(crate) fn namespace_with_id(host: &Host, id: i32) -> Result<Option<Namespace>> {
    Ok(Namespace::find(|one| {
        Ok(host.socket.id_of(one)? == Some(id))
    })?)
}

pub(crate) fn namespace_by_any_path(host: &Host, record: &Record) -> Result<Option<Namespace>> {
    match (namespace_of(host, record)?, namespace_id(host, record)?) {
        (None, Some(id)) => namespace_with_id(host, id),
        (found, _) => Ok(found),
    }
}

/// Whether its link lives on in a namespace that has lost its path and has no process. Only a socket or a
/// daemon holds that open, and no container will come back to it.
pub fn is_forsaken(host: &Host, record: &Record) -> Result<bool> {
    Ok(namespace_id(host, record)?.is_some() && namespace_by_any_path(host, record)?.is_none())
}

/// The recorded namespace, if its path provably still leads to it.
pub fn namespace_of(host: &Host, record: &Record) -> Result<Option<Namespace>> {
    let placement = &record.placement;
    let Some(namespace) = Namespace::open(Path::new(&placement.sandbox))? else {
        return Ok(None);
    };
    let is_the_same = match tags::link_of(host, &record.id.key(), Some(record))? {
        Some(link) => ends::leads_into(host, &link, &namespace)?,
        None if !placement.origin.is_on_same_host(&host.here) => false,
        None if placement.cookie.is_some() => {
            placement.cookie == namespace.route_socket().cookie()?
        }
        None => {
            let name = tags::inner_name(&record.id.key());
            namespace.route_socket().link_known_as(&name)?.is_some()
        }
    };
    Ok(is_the_same.then_some(namespace))
}

/// The namespace to remove an attachment from, and its path: the recorded one if it is still there, or
/// else that at `sandbox`, unless it is known to be another's.
pub(crate) fn namespace_to_leave<'a>(
    host: &Host,
    record: &'a Record,
    sandbox: &'a str,
) -> Result<Option<(&'a str, Namespace)>> {
    let placement = &record.placement;
    if let Some(recorded) = namespace_of(host, record)? {
        return Ok(Some((&placement.sandbox, recorded)));
    }
    let Some(namespace) = Namespace::open(Path::new(sandbox))? else {
        return Ok(None);
    };
    let is_ours = placement.cookie.is_none()
        || (placement.origin.boot_id == host.here.boot_id
            && placement.cookie == namespace.route_socket().cookie()?);
    Ok(is_ours.then_some((sandbox, namespace)))
}
