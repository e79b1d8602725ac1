//! Link tags: the alternative names by which the kernel shows who lives.
//!
//! An attachment's link on the host has a name for the attachment and one for each of its first few
//! addresses. They are unique, survive a rename, and vanish with the container's namespace. Where no
//! end is on the host, the container's interface has a name for the attachment, and if it is ours,
//! those for the addresses too.
//!
//! A device that the host has lent gets none, and the container's `lo` bears its tags. The device outlasts
//! the namespace, and before Linux 6.6 a link's alternative names stay behind when it moves.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use cni::{AttachmentId, Key, digest};
use kernel::{LOOPBACK_INDEX, Link, Mac, Namespace, RouteSocket};
use model::{Record, Tag};

use crate::error::best_effort;
use crate::host::store;
use crate::{Error, Host, Result};

/// Namespaces die asynchronously, so a link may outlast its container by this much.
pub(crate) const DYING: Duration = Duration::from_secs(5);

const PREFIX: &str = "holdfast-";
/// A device may take this name back to the host, where it must not pass for a live attachment's.
const INNER_PREFIX: &str = "holdfast_in_";
/// Goes before each name on the host. systemd-networkd matches any of a link's names, and is told
/// to leave `veth*` alone. The containers that 0.2.0 started have their names without it.
const ON_HOST: &str = "veth-";
/// So many names stay under 1 KiB. With much more, `getifaddrs` and Go's `net.Interfaces` cannot list
/// the link, or any after it.
const ADDRESS_LIMIT: usize = 12;

/// A link's alternative names, without [`ON_HOST`].
fn names(link: &Link) -> impl Iterator<Item = &str> {
    link.alternative_names.iter().map(|name| bare(name))
}

fn bare(name: &str) -> &str {
    name.strip_prefix(ON_HOST).unwrap_or(name)
}

fn link_tagged(host: &Host, name: &str) -> Result<Option<Link>> {
    match host.socket.link_known_as(&format!("{ON_HOST}{name}"))? {
        None => Ok(host.socket.link_known_as(name)?),
        found => Ok(found),
    }
}

fn attachment_name(key: &Key) -> String {
    format!("{PREFIX}{key}")
}

pub fn inner_name(key: &Key) -> String {
    format!("{INNER_PREFIX}{key}")
}

fn address_prefix(network: &str) -> String {
    format!("{PREFIX}{}-", digest(network, 12))
}

/// Tools take a colon in a link's name for an alias.
fn address_name(network: &str, address: IpAddr) -> String {
    address_prefix(network) + &address.to_string().replace(':', "_")
}

/// The attachment that a link stands for.
pub(crate) fn key_on(link: &Link) -> Option<Key> {
    names(link).find_map(|name| Key::parse(name.strip_prefix(PREFIX)?))
}

/// The attachments that a link in a container stands for.
pub(crate) fn keys_inside(link: &Link) -> impl Iterator<Item = Key> {
    names(link).filter_map(|name| Key::parse(name.strip_prefix(INNER_PREFIX)?))
}

/// The same, with the one whose device it is.
pub(crate) fn keys_of(namespace: &Namespace, link: &Link) -> Result<Vec<Key>> {
    let mut keys = Vec::from_iter(keys_inside(link));
    if !link.alias.is_empty()
        && let Some(loopback) = namespace.route_socket().link_at(LOOPBACK_INDEX)?
    {
        let has_it = |key: &Key| {
            loopback
                .alternative_names
                .contains(&(device_prefix(key) + &link.alias))
        };
        keys.extend(keys_inside(&loopback).filter(has_it));
    }
    Ok(keys)
}

pub(crate) fn addresses_on(link: &Link, network: &str) -> Vec<IpAddr> {
    let prefix = address_prefix(network);
    let parse = |name: &str| name.strip_prefix(&prefix)?.replace('_', ":").parse().ok();
    names(link).filter_map(parse).collect()
}

/// Whether the link may have more addresses than it has room to be tagged with.
pub(crate) fn is_full(link: &Link) -> bool {
    names(link)
        .filter(|name| name.starts_with(PREFIX) || name.starts_with(INNER_PREFIX))
        .count()
        > ADDRESS_LIMIT
}

/// A tagged link's addresses. If it is full, or stands for a device, all in its container's namespace count
/// too. `inside` is the ID of that namespace, for a link that is there and not on the host.
pub(crate) fn all_addresses_of(
    host: &Host,
    link: &Link,
    inside: Option<i32>,
    network: &str,
) -> Result<Vec<IpAddr>> {
    let mut addresses = addresses_on(link, network);
    let lacks_tags = is_full(link) || link.index == LOOPBACK_INDEX;
    if let Some(namespace) = inside.or(link.peer_namespace).filter(|_| lacks_tags) {
        let present = host.socket.addresses_in(namespace)?.into_iter().flatten();
        addresses.extend(Vec::from_iter(
            present.filter(|one| !addresses.contains(one)),
        ));
    }
    Ok(addresses)
}

/// The name to try for the host's end on the `attempt`th collision.
pub(crate) fn host_name(key: &Key, attempt: u32) -> String {
    format!("veth{}", digest(format!("name {key} {attempt}"), 8))
}

/// Proves a link ours before it has its tags, and on kernels that have none. It starts high because
/// a bridge with no MAC of its own borrows its lowest port's.
pub(crate) fn host_mac(key: &Key) -> Mac {
    let number = u64::from_str_radix(&digest(format!("mac {key}"), 10), 16).unwrap_or_default();
    let [_, _, _, a, b, c, d, e] = number.to_be_bytes();
    Mac([0xfe, a, b, c, d, e])
}

/// An attachment's link on the host.
pub fn link_of(host: &Host, key: &Key, record: Option<&Record>) -> Result<Option<Link>> {
    if let Some(link) = link_tagged(host, &attachment_name(key))? {
        return Ok(Some(link));
    }
    let (name, mac) = match record.and_then(Record::host_end) {
        Some((name, mac)) => (name.into(), mac),
        None => (host_name(key, 0), host_mac(key)),
    };
    let is_ours = |link: &Link| link.is_veth() && link.mac == mac && key_on(link).is_none();
    Ok(host.socket.link_named(&name)?.filter(is_ours))
}

/// The name under which a standalone link is made. It gets the interface's once it has its tag.
pub(crate) fn draft_name(key: &Key) -> String {
    format!("hf{}", digest(format!("draft {key}"), 13))
}

fn device_prefix(key: &Key) -> String {
    format!("holdfast_device_{key}_")
}

pub(crate) fn standalone_link_of(
    namespace: &Namespace,
    key: &Key,
    record: &Record,
) -> Result<Option<Link>> {
    let socket = namespace.route_socket();
    match socket.link_known_as(&inner_name(key))? {
        Some(loopback) if loopback.index == LOOPBACK_INDEX => {
            let prefix = device_prefix(key);
            let lent = names(&loopback).find_map(|name| name.strip_prefix(&prefix));
            return Ok(socket
                .links()?
                .into_iter()
                .find(|link| Some(&*link.alias) == lent));
        }
        None => {}
        tagged => return Ok(tagged),
    }
    let draft = socket.link_named(&draft_name(key))?;
    // Before Linux 5.5, the record and the name are all that there is to go by.
    match record.standalone() {
        Some(kind) if draft.is_none() && !socket.has_alternative_names()? => Ok(socket
            .link_named(&record.id.ifname)?
            .filter(|link| kind.driver().could_have_made(link))),
        _ => Ok(draft),
    }
}

/// Says on the container's `lo` that it has the host's device of this name, or one with no link.
pub(crate) fn tag_for_device(namespace: &Namespace, key: &Key, name: Option<&str>) -> Result<()> {
    let socket = namespace.route_socket();
    // A device that a foreign plugin has moved may bear the tag itself.
    let bearer = socket.link_known_as(&inner_name(key))?;
    let Some(loopback) = socket
        .link_at(LOOPBACK_INDEX)?
        .filter(|_| bearer.is_none_or(|link| link.index == LOOPBACK_INDEX))
    else {
        return Ok(());
    };
    let prefix = device_prefix(key);
    let mut wanted = Vec::from_iter(name.map(|name| format!("{prefix}{name}")));
    remove_names(socket, &loopback, |one| {
        one.starts_with(&prefix) && wanted.iter().all(|kept| kept != one)
    })?;
    wanted.push(inner_name(key));
    wanted.retain(|name| !loopback.alternative_names.contains(name));
    if !wanted.is_empty() {
        socket.add_names(&loopback, &wanted)?;
    }
    Ok(())
}

/// Every link that is tagged inside a container. This reads each namespace.
pub(crate) fn links_inside(host: &Host) -> Result<Vec<(i32, Link)>> {
    let mut found = Vec::new();
    for namespace in host.socket.namespace_ids()? {
        let links = host.socket.links_in(namespace)?.into_iter();
        let tagged = links.filter(|link| keys_inside(link).next().is_some());
        found.extend(tagged.map(|link| (namespace, link)));
    }
    Ok(found)
}

/// The link on the host that has this address.
pub(crate) fn link_with(host: &Host, network: &str, address: IpAddr) -> Result<Option<Link>> {
    link_tagged(host, &address_name(network, address))
}

/// The same, unless it is the link of `id`.
pub(crate) fn other_link_with(
    host: &Host,
    id: &AttachmentId,
    address: IpAddr,
) -> Result<Option<Link>> {
    let link = link_with(host, &id.network, address)?;
    Ok(link.filter(|link| key_on(link) != Some(id.key())))
}

/// Gives a link on the host the names of `id` and of exactly `addresses`. Before Linux 5.5 it can
/// have none.
pub(crate) fn tag(
    host: &Host,
    link: &Link,
    id: &AttachmentId,
    addresses: &[IpAddr],
) -> Result<Tag> {
    let bare_names = names_for(attachment_name(&id.key()), id, addresses);
    let wanted = Vec::from_iter(bare_names.map(|name| format!("{ON_HOST}{name}")));
    let tagged = addresses_on(link, &id.network);
    let first = addresses.iter().take(ADDRESS_LIMIT);
    for &address in first.filter(|address| !tagged.contains(address)) {
        let other = || other_link_with(host, id, address);
        if !deadline::poll(DYING, || other().map(|other| other.is_none()))? {
            let holder = other()?.map_or(String::new(), |link| describe(host, &link));
            return Err(Error::Refused(format!(
                "the address {address} is in use by {holder}"
            )));
        }
    }
    let is_tagged = set_names(&host.socket, link, wanted)?;
    Ok(if is_tagged { Tag::OnHost } else { Tag::Nowhere })
}

/// The same, for a standalone link of ours.
pub(crate) fn tag_standalone(
    namespace: &Namespace,
    link: &Link,
    id: &AttachmentId,
    addresses: &[IpAddr],
) -> Result<()> {
    let wanted = names_for(inner_name(&id.key()), id, addresses).collect();
    set_names(namespace.route_socket(), link, wanted).map(drop)
}

fn names_for(own: String, id: &AttachmentId, addresses: &[IpAddr]) -> impl Iterator<Item = String> {
    let first = addresses.iter().take(ADDRESS_LIMIT);
    first
        .map(|&address| address_name(&id.network, address))
        .chain([own])
}

/// Leaves the link with exactly these tags, and at no moment with none. Returns false if the kernel
/// has no alternative names.
fn set_names(socket: &RouteSocket, link: &Link, wanted: Vec<String>) -> Result<bool> {
    let wanted = BTreeSet::from_iter(wanted);
    let lacking = wanted
        .iter()
        .filter(|name| !link.alternative_names.contains(name));
    let lacking = Vec::from_iter(lacking.cloned());
    let is_tagged = lacking.is_empty() || socket.add_names(link, &lacking)?;
    remove_names(socket, link, |name| {
        bare(name).starts_with(PREFIX) && !wanted.contains(name)
    })?;
    Ok(is_tagged)
}

/// What to record for a standalone link of ours, which has no address until it has its tag.
pub(crate) fn expected_inside(host: &Host, namespace: &Namespace) -> Result<Tag> {
    if !host.socket.has_alternative_names()? {
        return Ok(Tag::Nowhere);
    }
    let id = host.socket.assign_id(namespace)?;
    Ok(id.map_or(Tag::Nowhere, Tag::InNamespace))
}

/// Tags a foreign plugin's interface that has no end on the host.
pub(crate) fn tag_inside(
    host: &Host,
    namespace: &Namespace,
    link: &Link,
    key: &Key,
) -> Result<Tag> {
    let Some(id) = host.socket.assign_id(namespace)? else {
        return Ok(Tag::Nowhere);
    };
    let (socket, name) = (namespace.route_socket(), inner_name(key));
    // Several attachments may name one interface, so others' tags stay unless their journals are gone.
    let is_stale = |name: &str| {
        let key = name.strip_prefix(INNER_PREFIX).and_then(Key::parse);
        key.is_some_and(|key| store::open(host, &key).is_ok_and(|(file, _)| !file.journal.exists()))
    };
    remove_names(socket, link, |other| other != name && is_stale(other))?;
    let is_tagged = link.alternative_names.contains(&name) || socket.add_names(link, &[name])?;
    Ok(if is_tagged {
        Tag::InNamespace(id)
    } else {
        Tag::Nowhere
    })
}

/// Takes an attachment's tags off a link on the host or in a container, and leaves those of others.
pub fn untag(socket: &RouteSocket, link: &Link, id: &AttachmentId) -> Result<()> {
    let key = id.key();
    let (own, addresses) = (
        [attachment_name(&key), inner_name(&key)],
        address_prefix(&id.network),
    );
    let device = device_prefix(&key);
    remove_names(socket, link, |name| {
        own.iter().any(|one| one == bare(name))
            || bare(name).starts_with(&addresses)
            || name.starts_with(&device)
    })
}

/// Takes every attachment's tags off a link on the host.
pub fn remove_all(host: &Host, link: &Link) -> Result<()> {
    remove_names(&host.socket, link, |name| {
        bare(name).starts_with(PREFIX) || name.starts_with(INNER_PREFIX)
    })
}

pub(crate) fn remove_names(
    socket: &RouteSocket,
    link: &Link,
    is_doomed: impl Fn(&str) -> bool,
) -> Result<()> {
    let mut names = link.alternative_names.clone();
    names.retain(|name| is_doomed(name));
    if !names.is_empty() {
        socket.remove_names(link, &names)?;
    }
    Ok(())
}

/// Names the attachment behind a link, for an error.
pub fn describe(host: &Host, link: &Link) -> String {
    let record = key_on(link).and_then(|key| best_effort(store::open(host, &key))?.1);
    let whose = record.map_or("the container".into(), |record| record.id.to_string());
    format!("{whose} on the link {:?}", link.name)
}
