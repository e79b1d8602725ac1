//! DHCP messages, in their Ethernet frames.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use ipnetwork::{IpNetwork, Ipv4Network};
use kernel::{Family, Mac, Route};
use model::Term;
use smoltcp::wire::{
    ArpHardware, DHCP_CLIENT_PORT, DHCP_SERVER_PORT, DhcpFlags, DhcpMessageType, DhcpOpCode,
    DhcpOption, DhcpPacket, EthernetAddress, EthernetFrame, EthernetProtocol, IpProtocol,
    Ipv4Packet, UdpPacket,
};

/// Of the options, from RFC 2132 and RFC 3442.
pub(crate) mod code {
    pub const SUBNET_MASK: u8 = 1;
    pub const ROUTERS: u8 = 3;
    pub const STATIC_ROUTES: u8 = 33;
    pub const REQUESTED_ADDRESS: u8 = 50;
    pub const LEASE_TIME: u8 = 51;
    pub const MESSAGE_TYPE: u8 = 53;
    pub const SERVER: u8 = 54;
    pub const REQUEST_LIST: u8 = 55;
    pub const MESSAGE: u8 = 56;
    pub const LARGEST_MESSAGE: u8 = 57;
    pub const RENEWAL_TIME: u8 = 58;
    pub const REBINDING_TIME: u8 = 59;
    pub const CLIENT_ID: u8 = 61;
    pub const CLASSLESS_ROUTES: u8 = 121;
}

const MAGIC_COOKIE: u32 = 0x6382_5363;
const ETHERNET_HEADER: usize = 14;
const IP_HEADER: usize = 20;
const UDP_HEADER: usize = 8;
const DHCP_HEADER: usize = 240;
/// Some relays drop a shorter one.
const SHORTEST_MESSAGE: usize = 300;

pub(crate) struct Message {
    pub kind: DhcpMessageType,
    pub transaction: u32,
    /// By which the server knows the client.
    pub mac: Mac,
    /// Whether the answer has to be broadcast.
    pub wants_broadcast: bool,
    /// Unspecified while the client has none.
    pub address: Ipv4Addr,
    /// `None` to broadcast it.
    pub to: Option<Term>,
    pub options: BTreeMap<u8, Vec<u8>>,
}

impl Message {
    /// `None` if an option is too long.
    pub fn frame(&self, sender: Mac) -> Option<Vec<u8>> {
        let own = [
            (code::MESSAGE_TYPE, vec![self.kind.into()]),
            (code::LARGEST_MESSAGE, 1500_u16.to_be_bytes().into()),
        ];
        let is_own = |code: &u8| own.iter().any(|(one, _)| one == code);
        let others = self.options.iter().filter(|(code, _)| !is_own(code));
        let options = own.iter().map(|(code, data)| (code, data)).chain(others);
        let length = DHCP_HEADER
            + options
                .clone()
                .map(|(_, data)| 2 + data.len())
                .sum::<usize>()
            + 1;
        let udp_length = UDP_HEADER + length.max(SHORTEST_MESSAGE);
        let (to, next_hop) = (self.to).map_or((Ipv4Addr::BROADCAST, Mac([0xff; 6])), |term| {
            (term.server, term.next_hop)
        });

        let mut frame =
            EthernetFrame::new_unchecked(vec![0; ETHERNET_HEADER + IP_HEADER + udp_length]);
        frame.set_src_addr(EthernetAddress(sender.0));
        frame.set_dst_addr(EthernetAddress(next_hop.0));
        frame.set_ethertype(EthernetProtocol::Ipv4);

        let mut ip = Ipv4Packet::new_unchecked(frame.payload_mut());
        ip.set_version(4);
        ip.set_header_len(IP_HEADER as u8);
        ip.set_total_len((IP_HEADER + udp_length).try_into().ok()?);
        ip.set_hop_limit(64);
        ip.set_next_header(IpProtocol::Udp);
        ip.set_src_addr(self.address);
        ip.set_dst_addr(to);
        ip.fill_checksum();

        let mut udp = UdpPacket::new_unchecked(ip.payload_mut());
        udp.set_src_port(DHCP_CLIENT_PORT);
        udp.set_dst_port(DHCP_SERVER_PORT);
        udp.set_len(udp_length.try_into().ok()?);

        let mut payload = udp.payload_mut();
        let mut dhcp = DhcpPacket::new_unchecked(&mut payload);
        dhcp.set_opcode(DhcpOpCode::Request);
        dhcp.set_hardware_type(ArpHardware::Ethernet);
        dhcp.set_hardware_len(size_of::<Mac>() as u8);
        dhcp.set_transaction_id(self.transaction);
        dhcp.set_flags(if self.wants_broadcast {
            DhcpFlags::BROADCAST
        } else {
            DhcpFlags::empty()
        });
        dhcp.set_client_ip(self.address);
        dhcp.set_client_hardware_address(EthernetAddress(self.mac.0));
        dhcp.set_magic_number(MAGIC_COOKIE);
        let mut writer = dhcp.options_mut();
        for (&kind, data) in options {
            writer.emit(DhcpOption { kind, data }).ok()?;
        }
        writer.end().ok()?;
        udp.fill_checksum(&self.address.into(), &to.into());
        Some(frame.into_inner())
    }
}

/// What a server has sent. Each option is checked as it is read.
pub struct Reply {
    pub transaction: u32,
    pub address: Ipv4Addr,
    pub sender: Ipv4Addr,
    next_hop: Mac,
    options: BTreeMap<u8, Vec<u8>>,
}

/// Completes "the server's answer".
pub type Flaw = &'static str;

impl Reply {
    /// `None` if it does not even say whom it is for. A veth leaves UDP checksums unfinished, so none is checked.
    pub fn read(frame: &[u8]) -> Option<Self> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        let ip = Ipv4Packet::new_checked(frame.payload()).ok()?;
        let udp = UdpPacket::new_checked(ip.payload()).ok()?;
        let dhcp = DhcpPacket::new_checked(udp.payload()).ok()?;
        let mut options: BTreeMap<u8, Vec<u8>> = BTreeMap::new();
        for option in dhcp
            .options()
            .filter(|_| dhcp.magic_number() == MAGIC_COOKIE)
        {
            // A long one comes in pieces.
            options.entry(option.kind).or_default().extend(option.data);
        }
        (dhcp.opcode() == DhcpOpCode::Reply).then(|| Self {
            transaction: dhcp.transaction_id(),
            address: dhcp.your_ip(),
            sender: ip.src_addr(),
            next_hop: Mac(frame.src_addr().0),
            options,
        })
    }

    fn option(&self, code: u8) -> &[u8] {
        self.options.get(&code).map_or(&[], Vec::as_slice)
    }

    fn word(&self, code: u8) -> Option<[u8; 4]> {
        self.option(code).first_chunk().copied()
    }

    pub fn kind(&self) -> Result<DhcpMessageType, Flaw> {
        self.option(code::MESSAGE_TYPE)
            .first()
            .map(|&kind| kind.into())
            .ok_or("has no message type")
    }

    pub fn server(&self) -> Ipv4Addr {
        self.word(code::SERVER).map_or(self.sender, Ipv4Addr::from)
    }

    /// The server's own words, if it has any.
    pub fn message(&self) -> String {
        String::from_utf8_lossy(self.option(code::MESSAGE)).into()
    }

    pub fn network(&self) -> Result<IpNetwork, Flaw> {
        let address = self.address;
        if address.is_unspecified()
            || address.is_multicast()
            || address.is_broadcast()
            || address.is_loopback()
        {
            return Err("has no usable address");
        }
        let mask = self.word(code::SUBNET_MASK).ok_or("has no subnet mask")?;
        let network = Ipv4Network::with_netmask(address, mask.into());
        network
            .map(IpNetwork::V4)
            .or(Err("has a subnet mask with gaps"))
    }

    pub fn gateway(&self) -> Option<Ipv4Addr> {
        self.word(code::ROUTERS).map(Ipv4Addr::from)
    }

    /// Classless routes take the place of all others, as RFC 3442 has it.
    pub fn routes(&self) -> Vec<Route> {
        let classless = classless_routes(self.option(code::CLASSLESS_ROUTES));
        classless
            .filter(|routes| !routes.is_empty())
            .unwrap_or_else(|| {
                let (pairs, _) = self.option(code::STATIC_ROUTES).as_chunks();
                let default = self
                    .gateway()
                    .map(|gateway| Route::to(Family::V4.everything(), Some(gateway.into())));
                pairs
                    .iter()
                    .filter_map(classful_route)
                    .chain(default)
                    .collect()
            })
    }

    /// `asked` is the uptime at which the request was sent.
    pub fn term(&self, asked: Duration) -> Result<Term, Flaw> {
        let time = |code| {
            self.word(code)
                .map(|word| u64::from(u32::from_be_bytes(word)) * 1000)
                .filter(|&time| time > 0)
        };
        if self.word(code::LEASE_TIME) == Some([0; 4]) {
            return Err("has a lease time of zero");
        }
        let length = time(code::LEASE_TIME).unwrap_or(3_600_000);
        let rebinding = time(code::REBINDING_TIME)
            .filter(|&time| time < length)
            .unwrap_or(length * 85 / 100);
        let renewal = time(code::RENEWAL_TIME)
            .unwrap_or(length / 2)
            .min(rebinding);
        let start = asked.as_millis() as u64;
        Ok(Term {
            server: self.server(),
            next_hop: self.next_hop,
            renews: start + renewal,
            rebinds: start + rebinding,
            expires: start + length,
            granted_unix_seconds: SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_secs(),
        })
    }
}

/// `None` if any is malformed.
fn classless_routes(mut bytes: &[u8]) -> Option<Vec<Route>> {
    let mut routes = Vec::new();
    while let Some((&prefix, rest)) = bytes.split_first() {
        let (start, rest) = rest.split_at_checked(prefix.div_ceil(8).into())?;
        let (&router, rest) = rest.split_first_chunk::<4>()?;
        let destination: [u8; 4] =
            std::array::from_fn(|place| start.get(place).copied().unwrap_or_default());
        routes.push(Route {
            scope: (router == [0; 4]).then_some(Route::SCOPE_LINK),
            ..Route::to(
                IpNetwork::new(destination.into(), prefix).ok()?,
                Some(router.into()),
            )
        });
        bytes = rest;
    }
    Some(routes)
}

fn classful_route(pair: &[u8; 8]) -> Option<Route> {
    let (&destination, &router) = pair.first_chunk::<4>().zip(pair.last_chunk::<4>())?;
    let prefix = match destination {
        [..0x80, ..] => 8,
        [..0xc0, ..] => 16,
        _ => 24,
    };
    Some(Route::to(
        IpNetwork::new(destination.into(), prefix).ok()?,
        Some(router.into()),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(options: &[(u8, &[u8])]) -> Reply {
        Reply {
            transaction: 0,
            address: [10, 1, 0, 2].into(),
            sender: [10, 1, 0, 1].into(),
            next_hop: Mac::default(),
            options: options
                .iter()
                .map(|&(code, data)| (code, data.into()))
                .collect(),
        }
    }

    #[test]
    fn classless_routes_take_the_place_of_the_others_unless_they_are_malformed() {
        let routes = |classless: &[u8]| {
            let options = [
                (3, &[10, 1, 0, 1][..]),
                (33, &[172, 16, 0, 0, 10, 1, 0, 9]),
                (121, classless),
            ];
            Vec::from_iter(reply(&options).routes().iter().map(ToString::to_string))
        };
        assert_eq!(
            routes(&[12, 10, 16, 10, 1, 0, 7, 0, 0, 0, 0, 0]),
            ["10.16.0.0/12 via 10.1.0.7", "0.0.0.0/0 via 0.0.0.0"]
        );
        for malformed in [&[][..], &[8, 10, 10, 1], &[33, 1, 2, 3, 4, 5, 10, 1, 0, 7]] {
            assert_eq!(
                routes(malformed),
                ["172.16.0.0/16 via 10.1.0.9", "0.0.0.0/0 via 10.1.0.1"]
            );
        }
    }

    #[test]
    fn the_times_of_a_term_are_in_order_whatever_the_server_says() {
        let times = |seconds: [u32; 3]| {
            let [lease, renewal, rebinding] = seconds.map(u32::to_be_bytes);
            let term = reply(&[(51, &lease), (58, &renewal), (59, &rebinding)])
                .term(Duration::from_secs(7));
            term.map(|term| [term.renews, term.rebinds, term.expires].map(|time| time / 1000 - 7))
        };
        assert_eq!(times([100, 10, 20]), Ok([10, 20, 100]));
        assert_eq!(times([100, 0, 0]), Ok([50, 85, 100]));
        assert_eq!(times([100, 300, 200]), Ok([85, 85, 100]));
        assert_eq!(times([0, 0, 0]), Err("has a lease time of zero"));
    }

    #[test]
    fn an_address_needs_a_whole_mask() {
        assert_eq!(
            reply(&[(1, &[255, 255, 0, 0])])
                .network()
                .unwrap()
                .to_string(),
            "10.1.0.2/16"
        );
        assert_eq!(
            reply(&[(1, &[255, 255])]).network(),
            Err("has no subnet mask")
        );
        assert_eq!(
            reply(&[(1, &[255, 0, 255, 0])]).network(),
            Err("has a subnet mask with gaps")
        );
    }
}
