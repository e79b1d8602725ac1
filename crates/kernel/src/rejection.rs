//! Which rule and route reject an address. Asked for its route, the kernel says only that there is none.

use std::fmt;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use netlink_packet_route::route::RouteMessage;
use netlink_packet_route::rule::RuleMessage;

use crate::netlink::{Attributes, Request};
use crate::route::{ROUTE_HEADER_LENGTH, TYPE_AT, destination_in};
use crate::{During, Family, Result, RouteSocket};

// From linux/fib_rules.h. A rule's header is laid out as a route's, and so are its destination and table.
const SOURCE_LENGTH_AT: usize = 2;
const FLAGS_AT: usize = 8;
const FIB_RULE_INVERT: u8 = 2;
const FR_ACT_TO_TBL: u8 = 1;
const FRA_PRIORITY: u16 = 6;
/// An input or output link, a mark, a VRF, a user, a protocol and ports.
const FRA_SELECTORS: [u16; 8] = [3, 17, 10, 19, 20, 22, 23, 24];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rejection {
    /// The priority of the routing rule.
    pub rule: u32,
    /// Such as `blackhole`.
    pub kind: &'static str,
    /// The table that the rule leads to, and the route there. `None` if the rule itself rejects.
    pub route: Option<(u32, IpNetwork)>,
}

/// Rules and routes number these alike.
fn word_for(kind: u8) -> Option<&'static str> {
    match kind {
        libc::RTN_BLACKHOLE => Some("blackhole"),
        libc::RTN_UNREACHABLE => Some("unreachable"),
        libc::RTN_PROHIBIT => Some("prohibit"),
        _ => None,
    }
}

/// A rule or a route that is for an address.
struct Entry {
    kind: u8,
    table: u32,
    destination: IpNetwork,
    priority: u32,
}

impl Entry {
    fn read(payload: &[u8], address: IpAddr) -> Option<Self> {
        let attributes = Attributes::after(ROUTE_HEADER_LENGTH, payload);
        let destination = destination_in(payload, Family::of(address))?;
        destination.contains(address).then_some(Self {
            kind: *payload.get(TYPE_AT)?,
            table: attributes.number(libc::RTA_TABLE)?,
            destination,
            priority: attributes.number(FRA_PRIORITY).unwrap_or_default(),
        })
    }

    /// Leaves out a rule that is only for some of the packets to the address.
    fn read_rule(payload: &[u8], address: IpAddr) -> Option<Self> {
        let attributes = Attributes::after(ROUTE_HEADER_LENGTH, payload);
        let is_for_all = payload.get(SOURCE_LENGTH_AT) == Some(&0)
            && payload.get(FLAGS_AT)? & FIB_RULE_INVERT == 0
            && FRA_SELECTORS
                .iter()
                .all(|&kind| attributes.bytes(kind).is_none());
        Self::read(payload, address).filter(|_| is_for_all)
    }
}

impl RouteSocket {
    /// `None` if nothing rejects it outright. This reads every route of its family.
    pub fn rejection_of(&self, address: IpAddr) -> Result<Option<Rejection>> {
        let (mut rules, mut routes) = (RuleMessage::default(), RouteMessage::default());
        rules.header.family = Family::of(address).on_wire();
        routes.header.address_family = rules.header.family;
        let list = || {
            let rules = Request::new(libc::RTM_GETRULE, 0, &rules);
            let rules = self
                .socket
                .dump(&rules, |one| Entry::read_rule(one, address));
            let routes = Request::new(libc::RTM_GETROUTE, 0, &routes);
            let routes = self.socket.dump(&routes, |one| Entry::read(one, address))?;
            Ok::<_, crate::Error>((
                rules.unless(&[libc::EOPNOTSUPP])?.unwrap_or_default(),
                routes,
            ))
        };
        let (rules, routes) =
            list().during(|| format!("list the rules and routes for {address}"))?;
        for rule in rules {
            let in_table = routes.iter().filter(|route| route.table == rule.table);
            let best = in_table.max_by_key(|route| (route.destination.prefix(), !route.priority));
            let (kind, route) = match best {
                _ if word_for(rule.kind).is_some() => (rule.kind, None),
                Some(route) if rule.kind == FR_ACT_TO_TBL && route.kind != libc::RTN_THROW => {
                    (route.kind, Some((route.table, route.destination)))
                }
                _ => continue,
            };
            let rule = rule.priority;
            return Ok(word_for(kind).map(|kind| Rejection { rule, kind, route }));
        }
        Ok(None)
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rule, kind, route } = self;
        match route {
            None => write!(f, "the routing rule {rule} says `{kind}`"),
            Some((table, to)) => write!(
                f,
                "the routing rule {rule} leads to table {table}, which has the route `{kind} {to}`"
            ),
        }
    }
}
