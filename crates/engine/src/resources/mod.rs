//! A module for each kind of resource, to observe it and to correct it.

mod address;
pub(crate) mod backup;
pub(crate) mod final_result;
pub(crate) mod ifb;
mod link;
pub(crate) mod overrides;
mod rate_limits;
pub(crate) mod ready;
mod route;
mod stacked;
mod sysctl;
pub(crate) mod tag;

use kernel::{Link, RouteSocket};
use model::{Difference, LinkId, LinkSpec, Observed, Resource, Spec};

pub(crate) use link::pin_mac_borrowed_from;
pub(crate) use route::has_route_to;

use crate::attachment::Attachment;
use crate::reconcile::Options;
use crate::{Error, Host, Result, leases};

/// The host and one container's namespace, with what has been seen of them.
pub(crate) struct Kernel<'a> {
    host: &'a Host,
    spec: &'a Spec,
    options: Options<'a>,
    pub observed: Observed,
}

/// A link that is both wanted and there.
struct Found<'a> {
    socket: &'a RouteSocket,
    link: &'a Link,
    wanted: &'a LinkSpec,
}

impl<'a> Kernel<'a> {
    pub fn new(host: &'a Host, spec: &'a Spec, options: Options<'a>) -> Self {
        Self {
            host,
            spec,
            options,
            observed: Observed::default(),
        }
    }

    pub fn observe(&mut self, attachment: &Attachment, resource: &Resource) -> Result<()> {
        match resource {
            Resource::Leases => self.observed.leases = leases::observe(&attachment.record)?,
            Resource::Link(id) => link::observe(self, attachment, id)?,
            Resource::Addresses(id) => {
                link::observe_once(self, attachment, id)?;
                address::observe(self, id)?;
            }
            Resource::Routes(id) => {
                link::observe_once(self, attachment, id)?;
                route::observe(self, id)?;
            }
            &Resource::IpForwarding(family) => {
                let is_on = self.host.socket.forwards(family)?;
                self.observed.ip_forwarding.insert(family, is_on);
            }
            Resource::Overrides => overrides::observe(self, attachment)?,
            Resource::RateLimits => rate_limits::observe(self, attachment)?,
            Resource::SourceRouting => {
                link::observe_once(self, attachment, &LinkId::Container)?;
                route::observe_source_routing(self)?;
            }
            Resource::FinalResult => final_result::observe(self, attachment)?,
            Resource::Rules(_) | Resource::Tag | Resource::Delegate => {}
        }
        Ok(())
    }

    /// Fails with [`Error::Differences`] if it must be left as it is.
    pub fn correct(&self, attachment: &Attachment, difference: &Difference) -> Result<()> {
        let found = difference.resource.link().and_then(|id| self.found(id));
        match (&difference.resource, found) {
            (Resource::Link(id), None) => link::make(self, attachment, id, difference),
            (Resource::Link(id), Some(found)) => {
                link::correct(self, attachment, id, &found, difference)
            }
            (Resource::Addresses(id), Some(found)) => {
                address::correct(self, id, &found, difference)
            }
            (Resource::Routes(id), _) => route::correct(self, id, difference),
            (Resource::SourceRouting, _) => route::correct(self, &LinkId::Container, difference),
            (Resource::Overrides, _) => overrides::correct(self, attachment, difference),
            (Resource::RateLimits, _) => rate_limits::correct(self, difference),
            (&Resource::IpForwarding(family), _) => sysctl::turn_on_forwarding(self.host, family),
            _ => Err(refusal(difference)),
        }
    }

    pub fn pin_bridge_mac(&self, port_is_new: bool) -> Result<()> {
        link::pin_bridge_mac(self, port_is_new)
    }

    fn socket_of(&self, id: &LinkId) -> Option<&'a RouteSocket> {
        if id.is_in_container() {
            self.options
                .namespace
                .map(|namespace| namespace.route_socket())
        } else {
            Some(&self.host.socket)
        }
    }

    /// A link that is there, whoever made it.
    fn reach(&self, id: &LinkId) -> Option<(&'a RouteSocket, &Link)> {
        self.socket_of(id).zip(self.observed.link(id))
    }

    fn found(&self, id: &LinkId) -> Option<Found<'_>> {
        let (socket, link) = self.reach(id)?;
        Some(Found {
            socket,
            link,
            wanted: self.spec.link(id)?,
        })
    }
}

fn refusal(difference: &Difference) -> Error {
    Error::Differences(vec![difference.clone()])
}
