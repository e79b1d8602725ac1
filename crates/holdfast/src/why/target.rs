//! What the operator asks about.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use kernel::Transport;
use netfilter::Protocol;

use crate::name::Selector;

#[derive(Clone)]
pub enum Target {
    Port(Port),
    Container(Selector),
}

/// `8080`, `53/udp` or `192.0.2.1:443`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    pub address: Option<IpAddr>,
    pub number: u16,
    pub protocol: Option<Protocol>,
}

/// Where `--outbound` leads: `192.0.2.9`, or `192.0.2.9:53/udp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    pub address: SocketAddr,
    pub transport: Transport,
}

/// `None` for a protocol that cannot be probed.
pub fn transport_of(protocol: Protocol) -> Option<Transport> {
    match protocol {
        Protocol::Tcp => Some(Transport::Tcp),
        Protocol::Udp => Some(Transport::Udp),
        Protocol::Sctp => None,
    }
}

pub fn protocol_of(transport: Transport) -> Protocol {
    match transport {
        Transport::Tcp => Protocol::Tcp,
        Transport::Udp => Protocol::Udp,
    }
}

fn split_protocol(text: &str) -> (&str, Option<Protocol>) {
    let split = text.rsplit_once('/').and_then(|(rest, suffix)| {
        let mut names = Protocol::NAMES.into_iter();
        let (_, protocol) = names.find(|(name, _)| name.eq_ignore_ascii_case(suffix))?;
        Some((rest, Some(protocol)))
    });
    split.unwrap_or((text, None))
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (rest, protocol) = split_protocol(text);
        let (address, number) = if let Ok(socket) = rest.parse::<SocketAddr>() {
            let address = socket.ip().to_canonical();
            (
                (!address.is_unspecified()).then_some(address),
                socket.port(),
            )
        } else if rest.parse::<IpAddr>().is_ok() {
            return Err("an address needs a port, as in 192.0.2.1:443 or [2001:db8::1]:443");
        } else if let Some(number) = rest.parse().ok().filter(|_| !rest.starts_with('0')) {
            (None, number)
        } else {
            return text.parse().map(Self::Container);
        };
        Ok(Self::Port(Port {
            address,
            number,
            protocol,
        }))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{}", SocketAddr::new(address, self.number))?,
            None => write!(f, "{}", self.number)?,
        }
        self.protocol
            .map_or(Ok(()), |protocol| write!(f, "/{protocol}"))
    }
}

impl FromStr for Destination {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const HTTPS: u16 = 443;
        let (rest, protocol) = split_protocol(text);
        let address = (rest
            .parse()
            .or_else(|_| rest.parse().map(|ip| SocketAddr::new(ip, HTTPS))))
        .map_err(|_| "expected an IP address, as in 192.0.2.9 or 192.0.2.9:53/udp")?;
        let ip = address.ip().to_canonical();
        let is_one_other_machine = match ip {
            _ if ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() => false,
            IpAddr::V4(ip) => !ip.is_broadcast(),
            IpAddr::V6(ip) => !ip.is_unicast_link_local(),
        };
        if !is_one_other_machine || address.port() == 0 {
            return Err("expected the address and port of one machine outside the container");
        }
        Ok(Self {
            address: SocketAddr::new(ip, address.port()),
            transport: transport_of(protocol.unwrap_or(Protocol::Tcp))
                .ok_or("expected tcp or udp")?,
        })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, protocol_of(self.transport))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> String {
        match text.parse() {
            Ok(Target::Port(port)) => format!("port {port}"),
            Ok(Target::Container(selector)) => format!("container {selector}"),
            Err(_) => "refused".into(),
        }
    }

    #[test]
    fn a_target_is_a_port_if_it_can_be_one() {
        for (text, meaning) in [
            ("8080", "port 8080"),
            ("53/UDP", "port 53/udp"),
            ("0.0.0.0:80", "port 80"),
            ("[2001:db8::1]:443/tcp", "port [2001:db8::1]:443/tcp"),
            ("3f9c", "container 3f9c"),
            ("0123", "container 0123"),
            ("70000", "container 70000"),
            ("nomad/8080", "container nomad/8080"),
            ("web/udp", "container web/udp"),
            ("192.0.2.1", "refused"),
            ("", "refused"),
        ] {
            assert_eq!(read(text), meaning);
        }
    }

    #[test]
    fn a_destination_is_one_other_machine() {
        let read = |text: &str| text.parse::<Destination>().map(|one| one.to_string());
        assert_eq!(read("2001:db8::2").unwrap(), "[2001:db8::2]:443/tcp");
        assert_eq!(read("192.0.2.9:53/udp").unwrap(), "192.0.2.9:53/udp");
        for text in [
            "example.com",
            "127.0.0.1",
            "224.0.0.1",
            "::",
            "192.0.2.9:0",
            "192.0.2.9/sctp",
        ] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
