use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_route::route::{
    RouteAttribute, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType, RouteVia,
};
use serde::Serialize;

use crate::netlink::{Attributes, Request, number_at};
use crate::{During, Family, Link, Result, RouteSocket, address_from, subnet_of};

pub const MAIN_TABLE: u32 = 254;
pub(crate) const ROUTE_HEADER_LENGTH: usize = 12;
const TABLE_AT: usize = 4;
const PROTOCOL_AT: usize = 5;
const SCOPE_AT: usize = 6;
pub(crate) const TYPE_AT: usize = 7;
pub(crate) const RTA_VIA: u16 = 18;
const RTAX_MTU: u16 = 2;
const RTAX_ADVMSS: u16 = 8;
pub(crate) const NO_ROUTE: &[i32] = &[
    libc::ENETUNREACH,
    libc::EHOSTUNREACH,
    libc::EINVAL,
    libc::EACCES,
];

/// Where a new route goes among those with the same destination and metric.
#[derive(Clone, Copy)]
pub enum Precedence {
    First,
    Last,
}

/// A route through one link. What is `None` is left to the kernel. It serialises as in a CNI result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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
    /// The address to send from. A CNI result has no word for it.
    #[serde(skip)]
    pub source: Option<IpAddr>,
}

impl Route {
    pub const SCOPE_LINK: u8 = libc::RT_SCOPE_LINK;
    pub const SCOPE_HOST: u8 = libc::RT_SCOPE_HOST;

    pub fn to(destination: IpNetwork, gateway: Option<IpAddr>) -> Self {
        Self {
            destination,
            gateway,
            mtu: None,
            advmss: None,
            priority: None,
            table: None,
            scope: None,
            source: None,
        }
    }

    /// The route by which a link reaches the one address at its other end.
    pub fn to_neighbour(address: IpAddr, scope: u8) -> Self {
        Self {
            scope: Some(scope),
            ..Self::to(address.into(), None)
        }
    }

    /// The same route, in another table.
    pub fn in_table(self, table: u32) -> Self {
        let table = Some(table);
        Self { table, ..self }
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
                .source
                .is_none_or(|source| actual.source == Some(source))
            && self
                .priority
                .is_none_or(|priority| actual.priority == Some(priority))
    }

    /// The hops of a listed route that leave by `link`. IPv6 merges equal routes into one.
    fn read(payload: &[u8], family: Family, link: u32) -> Option<Vec<Self>> {
        let attributes = Attributes::after(ROUTE_HEADER_LENGTH, payload);
        let destination = destination_in(payload, family)?;
        let metrics = attributes.nested(libc::RTA_METRICS);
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
                    mtu: metrics.number(RTAX_MTU),
                    advmss: metrics.number(RTAX_ADVMSS),
                    scope: payload.get(SCOPE_AT).copied(),
                    source: attributes.bytes(libc::RTA_PREFSRC).and_then(address_from),
                    ..Self::to(destination, gateway)
                }
            });
        Some(routes.collect())
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.destination)?;
        if let Some(gateway) = self.gateway {
            write!(f, " via {gateway}")?;
        }
        match self.table() {
            MAIN_TABLE => Ok(()),
            table => write!(f, " in table {table}"),
        }
    }
}

pub(crate) fn destination_in(payload: &[u8], family: Family) -> Option<IpNetwork> {
    let attributes = Attributes::after(ROUTE_HEADER_LENGTH, payload);
    let address = attributes.bytes(libc::RTA_DST).and_then(address_from);
    let network = IpNetwork::new(
        address.unwrap_or(family.everything().ip()),
        *payload.get(1)?,
    );
    network.ok().filter(|network| family.has(network.ip()))
}

pub(crate) fn message_for(destination: IpNetwork) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = Family::of(destination.ip()).on_wire();
    message.header.destination_prefix_length = destination.prefix();
    message
        .attributes
        .push(RouteAttribute::Destination(destination.network().into()));
    message
}

fn message_through(link: &Link, route: &Route) -> RouteMessage {
    let mut message = message_for(route.destination);
    message.header.kind = RouteType::Unicast;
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
        route
            .source
            .map(|source| RouteAttribute::PrefSource(source.into())),
        route.priority.map(RouteAttribute::Priority),
        (!metrics.is_empty()).then_some(RouteAttribute::Metrics(metrics)),
    ];
    message.attributes.extend(attributes.into_iter().flatten());
    message
}

impl RouteSocket {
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

    /// The link of the first default route in the main table, IPv4 before IPv6.
    pub fn link_of_default_route(&self) -> Result<Option<Link>> {
        for family in Family::BOTH {
            let mut filter = RouteMessage::default();
            filter.header.address_family = family.on_wire();
            filter.header.table = libc::RT_TABLE_MAIN;
            let read = |payload: &[u8]| {
                let attributes = Attributes::after(ROUTE_HEADER_LENGTH, payload);
                let is_default = destination_in(payload, family)? == family.everything()
                    && attributes.number(libc::RTA_TABLE) == Some(MAIN_TABLE);
                attributes.number(libc::RTA_OIF).filter(|_| is_default)
            };
            let request = Request::new(libc::RTM_GETROUTE, 0, &filter);
            let listed = self.socket.dump(&request, read).unless(&[libc::ENOENT]);
            let listed = listed.during(|| format!("list the {family} routes"))?;
            if let Some(&index) = listed.iter().flatten().next() {
                return self.link_at(index);
            }
        }
        Ok(None)
    }

    /// The networks all of whose addresses are this namespace's own, such as 127.0.0.0/8.
    pub fn local_networks(&self, family: Family) -> Result<Vec<IpNetwork>> {
        let mut filter = RouteMessage::default();
        filter.header.address_family = family.on_wire();
        filter.header.table = libc::RT_TABLE_LOCAL;
        filter.header.kind = RouteType::Local;
        let read = |payload: &[u8]| {
            let is_local = payload.get(TABLE_AT) == Some(&libc::RT_TABLE_LOCAL)
                && payload.get(TYPE_AT) == Some(&libc::RTN_LOCAL);
            destination_in(payload, family).filter(|_| is_local)
        };
        let listed = self
            .socket
            .dump(&Request::new(libc::RTM_GETROUTE, 0, &filter), read);
        let listed = listed
            .unless(&[libc::ENOENT])
            .during(|| format!("list the local {family} routes"));
        Ok(listed?.unwrap_or_default())
    }

    /// The indexes of the links that have a route from a router's advertisement.
    pub fn links_with_advertised_routes(&self) -> Result<BTreeSet<u32>> {
        let mut filter = RouteMessage::default();
        filter.header.address_family = Family::V6.on_wire();
        filter.header.protocol = RouteProtocol::Ra;
        let read = |payload: &[u8]| {
            let link = Attributes::after(ROUTE_HEADER_LENGTH, payload).number(libc::RTA_OIF);
            link.filter(|_| payload.get(PROTOCOL_AT) == Some(&RouteProtocol::Ra.into()))
        };
        let listed = self
            .socket
            .dump(&Request::new(libc::RTM_GETROUTE, 0, &filter), read);
        Ok(listed
            .during(|| "list the advertised routes".into())?
            .into_iter()
            .collect())
    }

    /// Puts back the route that the kernel made for an address, behind any other to its subnet.
    pub fn add_subnet_route(&self, link: &Link, address: IpNetwork) -> Result<()> {
        const IPV6_METRIC: u32 = 256;
        let mut message = message_for(address);
        message.header.kind = RouteType::Unicast;
        message.header.protocol = RouteProtocol::Kernel;
        message.attributes.push(RouteAttribute::Oif(link.index));
        if address.is_ipv4() {
            message.header.scope = RouteScope::Link;
            message
                .attributes
                .push(RouteAttribute::PrefSource(address.ip().into()));
        } else {
            message
                .attributes
                .push(RouteAttribute::Priority(IPV6_METRIC));
        }
        self.create_route(&message, Precedence::Last)
            .during(|| format!("add the route to {} on {:?}", subnet_of(address), link.name))
    }

    fn create_route(&self, message: &RouteMessage, precedence: Precedence) -> Result<()> {
        let flags = match precedence {
            Precedence::First => NLM_F_CREATE,
            Precedence::Last => NLM_F_CREATE | NLM_F_APPEND,
        };
        let request = Request::new(libc::RTM_NEWROUTE, flags, message);
        self.socket.execute(&request).or_done(&[libc::EEXIST])
    }

    pub fn add_route(&self, link: &Link, route: &Route, precedence: Precedence) -> Result<()> {
        let mut message = message_through(link, route);
        message.header.protocol = RouteProtocol::Boot;
        self.create_route(&message, precedence)
            .during(|| format!("add the route to {route} on {:?}", link.name))
    }

    /// `route` is as the kernel listed it.
    pub fn remove_route(&self, link: &Link, route: &Route) -> Result<()> {
        let message = message_through(link, route);
        self.socket
            .execute(&Request::new(libc::RTM_DELROUTE, 0, &message))
            .or_done(&[libc::ESRCH])
            .during(|| format!("remove the route to {route} from {:?}", link.name))
    }

    /// The index of the link by which a packet for `address` would leave.
    pub fn way_to(&self, address: IpAddr) -> Result<Option<u32>> {
        let route = self.resolve(address)?.unwrap_or_default();
        Ok(Attributes::after(ROUTE_HEADER_LENGTH, &route).number(libc::RTA_OIF))
    }

    /// That link itself.
    pub fn link_towards(&self, address: IpAddr) -> Result<Option<Link>> {
        self.way_to(address)?
            .map_or(Ok(None), |index| self.link_at(index))
    }

    /// Whether packets for `address` are delivered here. For a new IPv6
    /// address that starts a moment after it was added.
    pub fn receives(&self, address: IpAddr) -> Result<bool> {
        Ok(self
            .resolve(address)?
            .is_some_and(|route| route.get(TYPE_AT) == Some(&libc::RTN_LOCAL)))
    }

    fn resolve(&self, address: IpAddr) -> Result<Option<Vec<u8>>> {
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
