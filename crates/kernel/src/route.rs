use std::fmt;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_route::route::{
    RouteAttribute, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType, RouteVia,
};
use serde::{Deserialize, Serialize};

use crate::netlink::{Attributes, Request, number_at};
use crate::{During, Family, Link, Result, Stack, address_from, subnet_of};

pub const MAIN_TABLE: u32 = 254;
const ROUTE_HEADER_LENGTH: usize = 12;
const RTA_VIA: u16 = 18;

/// A route through one link. What is `None` is left to the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    #[serde(rename = "dst")]
    pub destination: IpNetwork,
    #[serde(rename = "gw", skip_serializing_if = "Option::is_none")]
    pub gateway: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advmss: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub table: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<u8>,
}

impl Route {
    pub fn to(destination: IpNetwork, gateway: Option<IpAddr>) -> Self {
        Self {
            destination,
            gateway,
            mtu: None,
            advmss: None,
            priority: None,
            table: None,
            scope: None,
        }
    }

    pub fn table(&self) -> u32 {
        self.table.filter(|&table| table != 0).unwrap_or(MAIN_TABLE)
    }

    /// Whether `actual`, as the kernel lists it, sends traffic as this route asks.
    pub fn is_met_by(&self, actual: &Self) -> bool {
        subnet_of(self.destination) == actual.destination
            && self.gateway.filter(|gateway| !gateway.is_unspecified()) == actual.gateway
            && self.table() == actual.table()
            && self
                .priority
                .is_none_or(|priority| actual.priority == Some(priority))
    }

    /// The hops of a listed route that leave by `link`. IPv6 merges equal routes into one.
    fn read(payload: &[u8], family: Family, link: u32) -> Option<Vec<Self>> {
        let attributes = Attributes::after(ROUTE_HEADER_LENGTH, payload);
        let address = attributes.bytes(libc::RTA_DST).and_then(address_from);
        let destination = IpNetwork::new(
            address.unwrap_or(family.everything().ip()),
            *payload.get(1)?,
        )
        .ok()?;
        let mut hops = vec![(attributes.number(libc::RTA_OIF), attributes)];
        let mut rest = attributes.bytes(libc::RTA_MULTIPATH).unwrap_or_default();
        while let Some(length) = rest.first_chunk().map(|&length| u16::from_ne_bytes(length)) {
            let (hop, next) = rest.split_at_checked(usize::from(length).max(8))?;
            hops.push((number_at(hop, 4), Attributes::after(8, hop)));
            rest = next;
        }
        let routes = hops
            .into_iter()
            .filter(|(index, _)| *index == Some(link))
            .map(|(_, hop)| {
                let other_family = || hop.bytes(RTA_VIA)?.get(2..);
                let gateway = hop
                    .bytes(libc::RTA_GATEWAY)
                    .or_else(other_family)
                    .and_then(address_from);
                Self {
                    priority: attributes.number(libc::RTA_PRIORITY),
                    table: attributes.number(libc::RTA_TABLE),
                    ..Self::to(destination, gateway)
                }
            });
        Some(routes.collect())
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.destination)?;
        self.gateway
            .map_or(Ok(()), |gateway| write!(f, " via {gateway}"))
    }
}

fn message_for(destination: IpNetwork) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = Family::of(destination.ip()).on_wire();
    message.header.destination_prefix_length = destination.prefix();
    message
        .attributes
        .push(RouteAttribute::Destination(destination.network().into()));
    message
}

impl Stack {
    /// The routes of one family through `link`, in every table.
    pub fn routes(&self, link: &Link, family: Family) -> Result<Vec<Route>> {
        let mut filter = RouteMessage::default();
        filter.header.address_family = family.on_wire();
        filter.attributes.push(RouteAttribute::Oif(link.index));
        let request = Request::new(libc::RTM_GETROUTE, 0, &filter);
        let listed = self
            .socket
            .dump(&request, |payload| Route::read(payload, family, link.index));
        Ok(listed
            .during(|| format!("list the {family} routes through {:?}", link.name))?
            .concat())
    }

    /// Adds a route behind any others to the same destination, so that a
    /// second network's default route does not take over from the first's.
    pub fn add_route(&self, link: &Link, route: &Route) -> Result<()> {
        let mut message = message_for(route.destination);
        message.header.kind = RouteType::Unicast;
        message.header.protocol = RouteProtocol::Boot;
        message.header.scope = route.scope.map_or(RouteScope::Universe, RouteScope::from);
        let gateway = route.gateway.filter(|gateway| !gateway.is_unspecified());
        let metrics = [
            route.mtu.map(RouteMetric::Mtu),
            route.advmss.map(RouteMetric::Advmss),
        ];
        let metrics: Vec<_> = metrics.into_iter().flatten().collect();
        let attributes = [
            Some(RouteAttribute::Oif(link.index)),
            Some(RouteAttribute::Table(route.table())),
            gateway.map(|gateway| match gateway {
                IpAddr::V6(via) if route.destination.is_ipv4() => {
                    RouteAttribute::Via(RouteVia::Inet6(via))
                }
                _ => RouteAttribute::Gateway(gateway.into()),
            }),
            route.priority.map(RouteAttribute::Priority),
            (!metrics.is_empty()).then_some(RouteAttribute::Metrics(metrics)),
        ];
        message.attributes.extend(attributes.into_iter().flatten());
        self.socket
            .execute(&Request::new(
                libc::RTM_NEWROUTE,
                NLM_F_CREATE | NLM_F_APPEND,
                &message,
            ))
            .or_done(&[libc::EEXIST])
            .during(|| format!("add the route to {route} on {:?}", link.name))
    }

    /// The link by which a packet for `address` would leave.
    pub fn link_towards(&self, address: IpAddr) -> Result<Option<Link>> {
        let route = self.resolve(address)?.unwrap_or_default();
        let index = Attributes::after(ROUTE_HEADER_LENGTH, &route).number(libc::RTA_OIF);
        index.map_or(Ok(None), |index| self.link_at(index))
    }

    /// Whether packets for `address` are delivered here. For a new IPv6
    /// address that starts a moment after it was added.
    pub fn receives(&self, address: IpAddr) -> Result<bool> {
        Ok(self
            .resolve(address)?
            .is_some_and(|route| route.get(7) == Some(&libc::RTN_LOCAL)))
    }

    fn resolve(&self, address: IpAddr) -> Result<Option<Vec<u8>>> {
        const NO_ROUTE: &[i32] = &[
            libc::ENETUNREACH,
            libc::EHOSTUNREACH,
            libc::EINVAL,
            libc::EACCES,
        ];
        self.socket
            .get(&Request::new(
                libc::RTM_GETROUTE,
                0,
                &message_for(address.into()),
            ))
            .unless(NO_ROUTE)
            .during(|| format!("look up the route to {address}"))
    }
}
