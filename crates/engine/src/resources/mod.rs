//! A module for each kind of resource, to observe, create and remove it. Nothing here chooses what to change.

mod address;
pub(crate) mod backup;
pub(crate) mod delegates;
pub mod device;
pub(crate) mod final_result;
pub(crate) mod grant;
pub(crate) mod ifb;
pub(crate) mod interface;
pub mod leases;
pub(crate) mod link;
mod overrides;
mod rate_limits;
pub(crate) mod ready;
mod route;
pub mod rules;
pub(crate) mod standalone;
mod sysctl;
pub(crate) mod tag;
pub(crate) mod unleased;
mod vrf;

use kernel::{Link, Namespace, RouteSocket};
use model::{Difference, LinkId, LinkSpec, Mode, Observed, Problem, Removal, Resource, Spec};

use crate::attachment::Attachment;
use crate::attachment::finder::Adoption;
use crate::error::best_effort;
use crate::resources::backup::Backup;
use crate::{Error, Host, Result};

pub use route::has_route_to;

/// Where, and to what end, resources are looked at.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    pub mode: Mode,
    /// The container's namespace. Without it, only the host's side is in reach.
    pub namespace: Option<&'a Namespace>,
    pub adoption: Option<&'a Adoption>,
}

impl<'a> Options<'a> {
    pub fn new(mode: Mode, namespace: Option<&'a Namespace>) -> Self {
        Self {
            mode,
            namespace,
            adoption: None,
        }
    }
}

/// The host and one container's namespace, with what has been seen of them.
pub(crate) struct Site<'a> {
    pub host: &'a Host,
    pub before: &'a Spec,
    pub spec: &'a Spec,
    pub options: Options<'a>,
    pub observed: &'a mut Observed,
}

/// A link that is both wanted and there.
struct Found<'a> {
    socket: &'a RouteSocket,
    link: &'a Link,
    wanted: &'a LinkSpec,
}

impl<'a> Site<'a> {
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
            Resource::PolicyRouting => {
                vrf::observe(self, attachment)?;
                route::observe_policy_routing(self)?;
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
            (Resource::PolicyRouting, _) => match &difference.problem {
                Problem::NotInVrf(wanted) | Problem::VrfDown(wanted) => {
                    vrf::join(self, wanted, difference)
                }
                _ => route::correct(self, &LinkId::Container, difference),
            },
            (Resource::Overrides, _) => overrides::correct(self, attachment, difference),
            (Resource::RateLimits, _) => rate_limits::correct(self, difference),
            (&Resource::IpForwarding(family), _) => sysctl::turn_on_forwarding(self.host, family),
            _ => Err(refusal(difference)),
        }
    }

    /// Removes something of its spec from a link, if that is in reach.
    pub fn remove(&mut self, attachment: &Attachment, removal: &Removal) -> Result<()> {
        match removal {
            Removal::Vrf(name) => vrf::leave(self, attachment, name),
            Removal::MovedRoutes(routes) => route::put_back(self, attachment, routes),
            Removal::TableRoutes(routes) => {
                route::remove(self, attachment, &LinkId::Container, routes)
            }
            Removal::Routes(id, routes) => route::remove(self, attachment, id, routes),
            Removal::RoutingRule(rule) => route::remove_rule(self, rule),
            Removal::Sysctls(sysctls) => overrides::restore_sysctls(self, attachment, sysctls),
            Removal::Setting(original) => overrides::restore(self, attachment, *original),
            Removal::Backup(directory) => {
                best_effort(Backup::of(directory, &attachment.record.id).remove());
                Ok(())
            }
            Removal::IngressLimit | Removal::Redirects => {
                rate_limits::remove(self, attachment, removal)
            }
            Removal::Address(id, address) => address::remove(self, attachment, id, *address),
            Removal::Mtu(id) => link::reset_mtu(self, attachment, id),
            // These are on no link of the spec.
            Removal::Rules(_)
            | Removal::Ifb
            | Removal::DeviceTag
            | Removal::Grant(_)
            | Removal::Interface => Ok(()),
        }
    }

    fn look_for(
        &mut self,
        attachment: &Attachment,
        id: &LinkId,
    ) -> Result<Option<(&'a RouteSocket, Link)>> {
        link::observe_once(self, attachment, id)?;
        Ok(self.reach(id).map(|(socket, link)| (socket, link.clone())))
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
