//! The link that a lease is for. Its namespace is open only for as long as one of these lives.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cni::Result;
use kernel::{Address, Family, Link, Namespace, Precedence, machine};
use model::{DhcpClient, DhcpLease};

/// The kernel removes an address about this long after it has expired, unless the daemon has by then. It counts
/// in whole seconds, and must never be the first: that would pass for the container's own doing.
const GRACE: Duration = Duration::from_millis(2500);

pub(crate) struct Site {
    pub namespace: Namespace,
    pub link: Link,
    /// The path that led there, if one did.
    path: Option<PathBuf>,
}

fn below(prefix: &Path, path: &str) -> PathBuf {
    prefix.join(path.trim_start_matches('/'))
}

impl Site {
    /// `prefix` is where the host's files are.
    pub fn named(prefix: &Path, sandbox: &str, ifname: &str) -> Result<Option<Self>> {
        let path = below(prefix, sandbox);
        let Some(namespace) = Namespace::open(&path)? else {
            return Ok(None);
        };
        let link = namespace.route_socket().link_named(ifname)?;
        Ok(link.map(|link| Self {
            namespace,
            link,
            path: Some(path),
        }))
    }

    /// `None` if the link has gone.
    pub fn of(prefix: &Path, lease: &DhcpLease) -> Result<Option<Self>> {
        let client = &lease.client;
        if client.boot_id != machine::boot_id()? {
            return Ok(None);
        }
        let is_it = |one: &Namespace| Ok(one.route_socket().cookie()? == client.cookie);
        let path = below(prefix, &client.sandbox);
        let (namespace, path) = match Namespace::open(&path)? {
            Some(namespace) if is_it(&namespace)? => (Some(namespace), Some(path)),
            // A container may outlast its path.
            _ if client.cookie.is_some() => (Namespace::find_inhabited(is_it)?, None),
            _ => (None, None),
        };
        let Some(namespace) = namespace else {
            return Ok(None);
        };
        let Some(link) = namespace.route_socket().link_at(client.link)? else {
            return Ok(None);
        };
        let site = Self {
            namespace,
            link,
            path,
        };
        // Before Linux 5.14, only the link shows that the path has not gone to another container.
        let is_proven = client.cookie.is_some()
            || site.link.mac == client.mac
            || site.link.master.is_some()
            || site.address_of(lease)?.is_some();
        Ok(is_proven.then_some(site))
    }

    pub fn client(&self, sandbox: &str) -> Result<DhcpClient> {
        Ok(DhcpClient {
            boot_id: machine::boot_id()?,
            sandbox: sandbox.into(),
            cookie: self.namespace.route_socket().cookie()?,
            link: self.link.index,
            mac: self.link.mac,
        })
    }

    /// Whether the runtime has yet to give the namespace up.
    pub fn is_still_there(&self) -> bool {
        self.path
            .as_ref()
            .is_none_or(|path| self.namespace.is_at(path))
    }

    pub fn addresses(&self) -> Result<Vec<Address>> {
        Ok(self
            .namespace
            .route_socket()
            .addresses_of(&self.link, Family::V4)?)
    }

    fn address_of(&self, lease: &DhcpLease) -> Result<Option<Address>> {
        Ok(self
            .addresses()?
            .into_iter()
            .find(|one| one.network.ip() == lease.address.ip()))
    }

    /// For a lease that holds. Notes the routes that depend on its address, and has the kernel remove that once
    /// it expires, since the daemon may not be running then.
    pub fn maintain(&self, lease: &mut DhcpLease) -> Result<()> {
        let (socket, present) = (self.namespace.route_socket(), self.address_of(lease)?);
        lease.routes_in_use = present
            .map(|_| socket.routes(&self.link, Family::V4))
            .transpose()?;
        let left = lease
            .time_left(machine::uptime()?)
            .filter(|_| !lease.is_handed_back);
        let wanted = left.and_then(|left| u32::try_from((left + GRACE).as_secs()).ok());
        let is_right = |address: &Address| match address.lifetime.zip(wanted) {
            Some((actual, wanted)) => actual.checked_sub(wanted).is_some_and(|excess| excess <= 1),
            None => address.lifetime == wanted,
        };
        match present.filter(|address| !is_right(address)) {
            Some(address) => Ok(socket.set_lifetime(&self.link, address.network, wanted)?),
            None => Ok(()),
        }
    }

    pub fn withdraw(&self, lease: &DhcpLease) -> Result<()> {
        let socket = self.namespace.route_socket();
        Ok(self.address_of(lease)?.map_or(Ok(()), |address| {
            socket.remove_address(&self.link, address.network)
        })?)
    }

    /// Puts back what went with the address. A container that had taken that off itself is left alone.
    pub fn reinstate(&self, lease: &DhcpLease) -> Result<()> {
        let (socket, Some(mut routes)) =
            (self.namespace.route_socket(), lease.routes_in_use.clone())
        else {
            return Ok(());
        };
        socket.add_address(&self.link, lease.address, true)?;
        let present = socket.routes(&self.link, Family::V4)?;
        routes.retain(|route| !present.iter().any(|one| route.is_met_by(one)));
        // A gateway must be reachable before a route can lead through it.
        routes.sort_by_key(|route| route.gateway.is_some());
        for route in &routes {
            // One that the kernel no longer takes must not cost the container the others.
            socket
                .add_route(&self.link, route, Precedence::Last)
                .unwrap_or_else(cni::warn);
        }
        Ok(())
    }
}
