//! What Holdfast asks of Linux: namespaces, links, addresses, routes, queues, sysctls
//! and conntrack, over blocking netlink sockets.

mod address;
mod bridge;
pub mod conntrack;
mod error;
mod family;
mod link;
mod listener;
mod mac;
pub mod machine;
mod mounts;
mod namespace;
pub mod netlink;
mod occupants;
mod packet;
pub mod program;
mod qdisc;
mod rejection;
mod release;
mod route;
mod route_lookup;
mod routing_rule;
mod standalone;
mod sys;
pub mod sysctl;
mod tap;

pub use address::Address;
pub use bridge::{BRIDGE_PORT_LIMIT, PortFlags, Vlan};
pub use error::{During, Error, Result};
pub use family::{Family, address_from, octets, subnet_of};
pub use link::{LOOPBACK_INDEX, Link, LinkChange, VethEnd};
pub use listener::{Listener, Process, Transport};
pub use mac::Mac;
pub use mounts::MountNamespace;
pub use namespace::{Namespace, NamespaceLock, RouteSocket};
pub use occupants::Occupants;
pub use packet::PacketSocket;
pub use qdisc::{Redirect, RootQueue, TokenBucket};
pub use rejection::Rejection;
pub use release::Release;
pub use route::{MAIN_TABLE, Precedence, Route};
pub use route_lookup::NextHop;
pub use routing_rule::RoutingRule;
pub use standalone::{Driver, IpvlanMode, MacvlanMode, NewStacked, Stacking};
pub use sys::{LegacyTable, legacy_table, start};
pub use tap::TapOptions;
