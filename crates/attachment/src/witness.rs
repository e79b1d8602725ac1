//! Who is alive. The kernel is the witness: an attachment's host-side link
//! carries alternative names for the attachment and for each of its addresses.
//! They are unique, survive a rename, and vanish with the container's namespace.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use cni::{AttachmentId, Key, digest};
use kernel::{Link, Mac, Namespace};
use serde::Serialize;

use crate::{Error, Host, Origin, Record, Result};

const PREFIX: &str = "holdfast-";
/// Namespaces die asynchronously, so a link may outlast its container by this much.
pub(crate) const DYING: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Its link exists, or nothing could tell us that it does not.
    Live,
    /// It has no link, but a call is at work on it.
    InFlight,
    Dead,
}

/// A veth that stands for no attachment, such as one of the reference plugins'.
pub(crate) struct Stranger {
    pub link: Link,
    /// Those in the namespace at its other end.
    pub addresses: Vec<IpAddr>,
}

fn attachment_name(key: &Key) -> String {
    format!("{PREFIX}{key}")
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
    link.alternative_names
        .iter()
        .find_map(|name| Key::parse(name.strip_prefix(PREFIX)?))
}

pub(crate) fn addresses_on(link: &Link, network: &str) -> Vec<IpAddr> {
    let prefix = address_prefix(network);
    link.alternative_names
        .iter()
        .filter_map(|name| name.strip_prefix(&prefix)?.replace('_', ":").parse().ok())
        .collect()
}

/// The host-side name to try on the `attempt`th collision.
pub(crate) fn host_name(key: &Key, attempt: u32) -> String {
    format!("veth{}", digest(format!("name {key} {attempt}"), 8))
}

/// Proves a link ours before it has its names, and on kernels that have none. It
/// starts high because a bridge with no MAC of its own borrows its lowest port's.
pub(crate) fn host_mac(key: &Key) -> Mac {
    let number = u64::from_str_radix(&digest(format!("mac {key}"), 10), 16).unwrap_or_default();
    let [_, _, _, a, b, c, d, e] = number.to_be_bytes();
    Mac([0xfe, a, b, c, d, e])
}

impl Host {
    /// An attachment's host-side link.
    pub fn link_of(&self, key: &Key, record: Option<&Record>) -> Result<Option<Link>> {
        if let Some(link) = self.stack.link_known_as(&attachment_name(key))? {
            return Ok(Some(link));
        }
        let (name, mac) = match record.and_then(|record| record.interface.as_ref()) {
            Some(interface) => (interface.host_name.clone(), interface.host_mac),
            None => (host_name(key, 0), host_mac(key)),
        };
        Ok(self
            .stack
            .link_named(&name)?
            .filter(|link| link.is_veth() && link.mac == mac && key_on(link).is_none()))
    }

    /// The link of another attachment than `key` that has this address.
    pub(crate) fn rival_link(
        &self,
        network: &str,
        address: IpAddr,
        key: Option<&Key>,
    ) -> Result<Option<Link>> {
        let link = self.stack.link_known_as(&address_name(network, address))?;
        Ok(link.filter(|link| key.is_none() || key_on(link).as_ref() != key))
    }

    /// Gives `link` the names of `id` and of exactly `addresses`. Returns false on a kernel that
    /// has no such names.
    pub(crate) fn witness(
        &self,
        link: &Link,
        id: &AttachmentId,
        addresses: &[IpAddr],
    ) -> Result<bool> {
        let mut wanted = vec![attachment_name(&id.key())];
        wanted.extend(
            addresses
                .iter()
                .map(|&address| address_name(&id.network, address)),
        );
        wanted.sort_unstable();
        wanted.dedup();
        let mut stale = link.alternative_names.clone();
        stale.retain(|name| name.starts_with(PREFIX) && !wanted.contains(name));
        if !stale.is_empty() {
            self.stack.remove_names(link, &stale)?;
        }
        wanted.retain(|name| !link.alternative_names.contains(name));
        if wanted.is_empty() {
            return Ok(true);
        }
        for &address in addresses {
            let rival = || self.rival_link(&id.network, address, Some(&id.key()));
            if !deadline::poll(DYING, || rival().map(|rival| rival.is_none()))? {
                let holder = rival()?.map_or(String::new(), |link| self.describe(&link));
                return Err(Error::Refused(format!(
                    "the address {address} is in use by {holder}"
                )));
            }
        }
        Ok(self.stack.add_names(link, &wanted)?)
    }

    /// Names the attachment behind a link, for an error.
    pub(crate) fn describe(&self, link: &Link) -> String {
        let record = key_on(link).and_then(|key| self.journal(&key).ok()?.1);
        let whose = record.map_or("the container".into(), |record| record.id.to_string());
        format!("{whose} on the link {:?}", link.name)
    }

    /// Whether an attachment from `origin` that has no link here has ended.
    pub(crate) fn has_ended(&self, origin: &Origin) -> bool {
        let other_host = origin
            .host
            .zip(self.cookie)
            .is_some_and(|(theirs, ours)| theirs != ours);
        origin.boot_id != self.boot_id || (origin.witnessed && !other_host)
    }

    /// Whether an attachment is dead but for any call at work on it.
    pub(crate) fn is_gone(&self, key: &Key, record: &Record) -> Result<bool> {
        Ok(self.has_ended(&record.placement.origin) && self.link_of(key, Some(record))?.is_none())
    }

    /// Whether nothing runs in an attachment's namespace. One that is out of reach may be in use.
    pub(crate) fn is_abandoned(&self, record: &Record) -> Result<bool> {
        let Some(namespace) = self.namespace_of(record)? else {
            return Ok(false);
        };
        Ok(!namespace.has_socket()? && !namespace.has_process()?)
    }

    /// The state of an attachment. Without a record, `origin` is what a rule or lease of its says.
    pub(crate) fn state(
        &self,
        key: &Key,
        record: Option<&Record>,
        origin: Option<&Origin>,
    ) -> Result<State> {
        // In this order: a call that ends between the two has left its link.
        let in_flight = self.is_in_flight(key)?;
        let origin = record.map(|record| &record.placement.origin).or(origin);
        if !origin.is_some_and(|origin| self.has_ended(origin))
            || self.link_of(key, record)?.is_some()
        {
            return Ok(State::Live);
        }
        Ok(if in_flight {
            State::InFlight
        } else {
            State::Dead
        })
    }

    /// Whether the other end of `link` is in `namespace`.
    pub(crate) fn leads_into(&self, link: &Link, namespace: &Namespace) -> Result<bool> {
        Ok(match link.peer_namespace {
            Some(id) => Some(id) == self.stack.id_of(namespace)?,
            // As `CNI_NETNS_OVERRIDE` allows.
            None => namespace.is_home(),
        })
    }

    /// The host's end of the veth called `ifname` in `namespace`, if it is one.
    pub(crate) fn peer_of(&self, namespace: &Namespace, ifname: &str) -> Result<Option<Link>> {
        let Some(inside) = namespace
            .route_socket()
            .link_named(ifname)?
            .filter(Link::is_veth)
        else {
            return Ok(None);
        };
        match self.stack.link_at(inside.peer)? {
            Some(link)
                if link.is_veth()
                    && link.peer == inside.index
                    && self.leads_into(&link, namespace)? =>
            {
                Ok(Some(link))
            }
            _ => Ok(None),
        }
    }

    /// The recorded namespace, if its path provably still leads to it.
    pub fn namespace_of(&self, record: &Record) -> Result<Option<Namespace>> {
        let placement = &record.placement;
        let Some(namespace) = Namespace::open(Path::new(&placement.sandbox))? else {
            return Ok(None);
        };
        let same = match self.link_of(&record.id.key(), Some(record))? {
            Some(link) => self.leads_into(&link, &namespace)?,
            None => {
                let same_host = placement.origin.boot_id == self.boot_id
                    && placement.origin.host == self.cookie;
                same_host
                    && placement.cookie.is_some()
                    && placement.cookie == namespace.route_socket().cookie()?
            }
        };
        Ok(same.then_some(namespace))
    }

    /// `None` where the kernel cannot tell their addresses. This reads every link.
    pub(crate) fn strangers(&self) -> Result<Option<Vec<Stranger>>> {
        let links = self
            .stack
            .links()?
            .into_iter()
            .filter(|link| link.is_veth() && key_on(link).is_none());
        links
            .map(|link| {
                Ok(self
                    .stack
                    .addresses_behind(&link)?
                    .map(|addresses| Stranger { link, addresses }))
            })
            .collect()
    }

    /// Whether a veth that stands for no attachment may have this address behind it.
    pub(crate) fn stranger_may_use(&self, address: IpAddr) -> Result<bool> {
        Ok(self.strangers()?.is_none_or(|links| {
            links
                .iter()
                .any(|stranger| stranger.addresses.contains(&address))
        }))
    }
}
