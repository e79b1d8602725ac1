//! Tracked flows. A UDP flow keeps the destination that its first packet was
//! given, and a steady sender never lets it expire.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED};
use netlink_packet_netfilter::conntrack::{ConntrackMessage, IPTuple, ProtoTuple, Protocol, Tuple};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};

use crate::netlink::{Attributes, Request, Socket};
use crate::sysctl::{Procfs, Reading};
use crate::{During, Family, Result, Transport, address_from, machine};

// From linux/netfilter/nfnetlink_conntrack.h.
const IPCTNL_MSG_CT_GET: u8 = 1;
const IPCTNL_MSG_CT_DELETE: u8 = 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_ZONE: u16 = 18;
const CTA_FILTER: u16 = 25;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
const CTA_FILTER_REPLY_FLAGS: u16 = 2;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
// From net/netfilter/nf_internals.h.
const BY_SOURCE: u32 = 1;
const BY_DESTINATION: u32 = 1 << 1;
const BY_PROTOCOL: u32 = 1 << 3;
const BY_DESTINATION_PORT: u32 = 1 << 5;

pub struct UdpFlow {
    /// Where the sender addressed it.
    pub sent_to: SocketAddr,
    /// Where NAT delivers it.
    pub leads_to: SocketAddr,
    pub sent_from: SocketAddr,
    /// The source that NAT gives it.
    pub appears_from: SocketAddr,
    identity: Vec<DefaultNla>,
}

/// Without a family, it is about both.
fn request(
    family: impl Into<Option<Family>>,
    message_type: u8,
    attributes: Vec<DefaultNla>,
) -> Request {
    let number =
        |family: Family| family.pick(NetfilterProtoFamily::IPv4, NetfilterProtoFamily::IPv6);
    let family = family.into().map_or(NetfilterProtoFamily::Unspec, number);
    let body = ConntrackMessage::Other {
        message_type,
        attributes,
    };
    Request::netfilter(
        0,
        &NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), body),
    )
}

fn nested(kind: u16, attributes: &(impl Emitable + ?Sized)) -> DefaultNla {
    let mut bytes = vec![0; attributes.buffer_len()];
    attributes.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}

/// The source (`end` 0) or the destination (1) of a tuple.
fn endpoint(tuple: Attributes, end: u16) -> Option<SocketAddr> {
    let addresses = tuple.nested(CTA_TUPLE_IP);
    let address = addresses
        .bytes(CTA_IP_V4_SRC + end)
        .or_else(|| addresses.bytes(CTA_IP_V6_SRC + end))?;
    let port = tuple
        .nested(CTA_TUPLE_PROTO)
        .array(CTA_PROTO_SRC_PORT + end)?;
    Some(SocketAddr::new(
        address_from(address)?,
        u16::from_be_bytes(port),
    ))
}

/// The flows that `wanted` picks, of one family or both. This walks the kernel's whole table, which takes
/// some 10 ms.
pub fn udp_flows(
    socket: &Socket,
    family: Option<Family>,
    wanted: impl Fn(&UdpFlow) -> bool,
) -> Result<Vec<UdpFlow>> {
    let read = |payload: &[u8]| {
        let attributes = Attributes::after(4, payload);
        let original = attributes.nested(CTA_TUPLE_ORIG);
        let [protocol] = original.nested(CTA_TUPLE_PROTO).array(CTA_PROTO_NUM)?;
        let mut identity = vec![DefaultNla::new(
            CTA_TUPLE_ORIG | NLA_F_NESTED,
            original.0.into(),
        )];
        identity.extend(
            attributes
                .bytes(CTA_ZONE)
                .map(|zone| DefaultNla::new(CTA_ZONE, zone.into())),
        );
        let reply = attributes.nested(CTA_TUPLE_REPLY);
        let flow = UdpFlow {
            sent_to: endpoint(original, 1)?,
            leads_to: endpoint(reply, 0)?,
            sent_from: endpoint(original, 0)?,
            appears_from: endpoint(reply, 1)?,
            identity,
        };
        (i32::from(protocol) == libc::IPPROTO_UDP && wanted(&flow)).then_some(flow)
    };
    socket
        .dump(&request(family, IPCTNL_MSG_CT_GET, Vec::new()), read)
        .during(|| "list the tracked flows".into())
}

pub fn forget(socket: &Socket, flow: &UdpFlow) -> Result<()> {
    let family = Family::of(flow.sent_to.ip());
    socket
        .execute(&request(
            family,
            IPCTNL_MSG_CT_DELETE,
            flow.identity.clone(),
        ))
        .or_done(&[libc::ENOENT])
        .during(|| format!("clear a tracked flow to {}", flow.sent_to))
}

/// One end of the flows to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    From(IpAddr),
    To(IpAddr),
    /// Where NAT delivers them.
    LedTo(IpAddr),
}

/// Has the kernel clear every UDP flow with this end that is sent to `port`, some thirty times
/// faster than listing them. Returns false where it cannot: before Linux 6.12,
/// and for IPv6 before 7.3, since earlier kernels may match the filter's address the wrong way round.
pub fn forget_all(socket: &Socket, end: End, port: u16) -> Result<bool> {
    let (End::From(address) | End::To(address) | End::LedTo(address)) = end;
    let family = Family::of(address);
    if family == Family::V6 && !machine::runs_at_least([7, 3]) {
        return Ok(false);
    }
    let source = || Tuple::Ip(vec![IPTuple::SourceAddress(address)]);
    let destination = || Tuple::Ip(vec![IPTuple::DestinationAddress(address)]);
    let (mut original, by_address, reply) = match end {
        End::From(_) => (vec![source()], BY_SOURCE, None),
        End::To(_) => (vec![destination()], BY_DESTINATION, None),
        End::LedTo(_) => (Vec::new(), 0, Some([source()])),
    };
    original.push(Tuple::Proto(vec![
        ProtoTuple::Protocol(Protocol::Udp),
        ProtoTuple::DestinationPort(port),
    ]));
    let flags = |kind, flags: u32| DefaultNla::new(kind, flags.to_ne_bytes().into());
    let mut filter = vec![flags(
        CTA_FILTER_ORIG_FLAGS,
        by_address | BY_PROTOCOL | BY_DESTINATION_PORT,
    )];
    // An older kernel refuses the partial tuple; it does not take this for a plain flush.
    let mut attributes = vec![nested(CTA_TUPLE_ORIG, &original.as_slice())];
    if let Some(reply) = reply {
        attributes.push(nested(CTA_TUPLE_REPLY, &reply.as_slice()));
        filter.push(flags(CTA_FILTER_REPLY_FLAGS, BY_SOURCE));
    }
    attributes.push(nested(CTA_FILTER, &filter.as_slice()));
    let outcome = socket
        .execute(&request(family, IPCTNL_MSG_CT_DELETE, attributes))
        .unless(&[libc::EINVAL, libc::EOPNOTSUPP])
        .during(|| format!("clear the tracked flows to UDP port {port}"))?;
    Ok(outcome.is_some())
}

/// What a kernel answers that lacks nf_conntrack_netlink, or all of netfilter.
const UNSUPPORTED: &[i32] = &[libc::EINVAL, libc::EOPNOTSUPP, libc::EPROTONOSUPPORT];

/// Clears the one flow that has a packet with these ends, in the namespace that this thread is in.
pub fn forget_one(transport: Transport, from: SocketAddr, to: SocketAddr) -> Result<()> {
    let tuple = [
        Tuple::Ip(vec![
            IPTuple::SourceAddress(from.ip()),
            IPTuple::DestinationAddress(to.ip()),
        ]),
        Tuple::Proto(vec![
            ProtoTuple::Protocol(transport.number().into()),
            ProtoTuple::SourcePort(from.port()),
            ProtoTuple::DestinationPort(to.port()),
        ]),
    ];
    let attributes = vec![nested(CTA_TUPLE_ORIG, &tuple.as_slice())];
    let deletion = request(Family::of(to.ip()), IPCTNL_MSG_CT_DELETE, attributes);
    (Socket::netfilter().and_then(|socket| socket.execute(&deletion)))
        .or_done(&[libc::ENOENT])
        .or_done(UNSUPPORTED)
        .during(|| format!("clear the tracked flow from {from} to {to}"))
}

/// Those of `candidates` that are an end of some flow. This walks the kernel's whole table.
pub fn addresses_among(family: Family, candidates: &HashSet<IpAddr>) -> Result<Vec<IpAddr>> {
    let read = |payload: &[u8]| {
        let ends = [CTA_TUPLE_ORIG, CTA_TUPLE_REPLY]
            .into_iter()
            .flat_map(|kind| {
                let tuple = Attributes::after(4, payload).nested(kind);
                [0, 1].map(|end| endpoint(tuple, end))
            });
        ends.flatten()
            .map(|end| end.ip())
            .find(|address| candidates.contains(address))
    };
    let listing = request(family, IPCTNL_MSG_CT_GET, Vec::new());
    let found = Socket::netfilter().and_then(|socket| socket.dump(&listing, read));
    let found =
        (found.unless(UNSUPPORTED)).during(|| format!("list the tracked {family} flows"))?;
    Ok(found.unwrap_or_default())
}

/// How many flows a namespace tracks, and how many it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Occupancy {
    pub flows: u64,
    /// Zero for no limit.
    pub limit: u64,
}

/// For the namespace that this thread is in. `None` if the kernel tracks no flows.
pub fn occupancy() -> Result<Option<Occupancy>> {
    let read = |name| {
        Ok::<_, crate::Error>(match Procfs::Shared.read(name)? {
            Reading::Value(text) => text.parse().ok(),
            Reading::Unreadable | Reading::Absent => None,
        })
    };
    let both = read("netfilter/nf_conntrack_count")?.zip(read("netfilter/nf_conntrack_max")?);
    Ok(both.map(|(flows, limit)| Occupancy { flows, limit }))
}
