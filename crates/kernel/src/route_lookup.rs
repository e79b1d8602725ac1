//! Asking the kernel how it would route one packet.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage};

use crate::netlink::{Attributes, Request};
use crate::route::{NO_ROUTE, ROUTE_HEADER_LENGTH, RTA_VIA, TYPE_AT, destination_in, message_for};
use crate::{During, Family, MAIN_TABLE, Result, RouteSocket, address_from};

/// Where a packet would go, and by which route.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub link: u32,
    pub gateway: Option<IpAddr>,
    /// The address that this namespace would send it from.
    pub source: Option<IpAddr>,
    /// Whether it is delivered here.
    pub is_local: bool,
    pub route: IpNetwork,
    pub table: u32,
}

impl RouteSocket {
    /// For a packet that is sent from here, from any address or from `source`. `None` if there is
    /// no route, or one that rejects it.
    pub fn next_hop(&self, destination: IpAddr, source: Option<IpAddr>) -> Result<Option<NextHop>> {
        let family = Family::of(destination);
        let mut question = message_for(destination.into());
        if let Some(source) = source {
            question.header.source_prefix_length = family.pick(32, 128);
            (question.attributes).push(RouteAttribute::Source(source.into()));
        }
        let ask = |question: &RouteMessage| {
            (self
                .socket
                .get(&Request::new(libc::RTM_GETROUTE, 0, question)))
            .unless(NO_ROUTE)
            .during(|| format!("look up the route to {destination}"))
        };
        let Some(answer) = ask(&question)? else {
            return Ok(None);
        };
        // That answer is about the one address. This one is the entry that it came from.
        // IPv4 names its table only if asked, and IPv6 refuses the question.
        let with_table = family.pick(RouteFlags::LookupTable, RouteFlags::empty());
        question.header.flags = RouteFlags::FibMatch | with_table;
        let Some(entry) = ask(&question)? else {
            return Ok(None);
        };
        let hop = Attributes::after(ROUTE_HEADER_LENGTH, &answer);
        let other_family = || hop.bytes(RTA_VIA)?.get(2..);
        let gateway = hop.bytes(libc::RTA_GATEWAY).or_else(other_family);
        let table = Attributes::after(ROUTE_HEADER_LENGTH, &entry).number(libc::RTA_TABLE);
        Ok(Some(NextHop {
            link: hop.number(libc::RTA_OIF).unwrap_or_default(),
            gateway: gateway.and_then(address_from),
            source: source.or(hop.bytes(libc::RTA_PREFSRC).and_then(address_from)),
            is_local: answer.get(TYPE_AT) == Some(&libc::RTN_LOCAL),
            route: destination_in(&entry, family).unwrap_or(destination.into()),
            table: table.unwrap_or(MAIN_TABLE),
        }))
    }
}
