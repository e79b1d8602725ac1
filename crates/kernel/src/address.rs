use std::net::IpAddr;

use ipnetwork::IpNetwork;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, CacheInfo,
};

use crate::netlink::{Attributes, Request, number_at};
use crate::{During, Family, Link, Result, RouteSocket, address_from};

const FOR_EVER: u32 = u32::MAX;

/// An address on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    pub network: IpNetwork,
    /// Whether the kernel gave it a route to its subnet, as it does unless asked not to.
    pub has_subnet_route: bool,
    /// The seconds until the kernel removes it.
    pub lifetime: Option<u32>,
}

impl Address {
    fn read(payload: &[u8]) -> Option<Self> {
        let attributes = Attributes::after(8, payload);
        let address = attributes
            .bytes(libc::IFA_LOCAL)
            .or(attributes.bytes(libc::IFA_ADDRESS))?;
        let network = IpNetwork::new(address_from(address)?, *payload.get(1)?).ok()?;
        Some(Self {
            link: number_at(payload, 4)?,
            network,
            lifetime: (attributes.bytes(libc::IFA_CACHEINFO))
                .and_then(|times| number_at(times, 4))
                .filter(|&seconds| seconds != FOR_EVER),
            has_subnet_route: attributes.number(libc::IFA_FLAGS).unwrap_or_default()
                & libc::IFA_F_NOPREFIXROUTE
                == 0,
        })
    }
}

fn message(link: &Link, address: IpNetwork) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = Family::of(address.ip()).on_wire();
    message.header.prefix_len = address.prefix();
    message.header.index = link.index;
    message.attributes = vec![
        AddressAttribute::Local(address.ip()),
        AddressAttribute::Address(address.ip()),
    ];
    message
}

impl RouteSocket {
    /// Every address of one family in this namespace.
    pub fn addresses(&self, family: Family) -> Result<Vec<Address>> {
        self.list_addresses(family, AddressMessage::default())
            .during(|| format!("list the {family} addresses"))
    }

    pub fn addresses_on(&self, link: &Link, family: Family) -> Result<Vec<IpNetwork>> {
        let addresses = self.addresses_of(link, family)?;
        Ok(addresses.iter().map(|address| address.network).collect())
    }

    /// The same, with all that is known of each.
    pub fn addresses_of(&self, link: &Link, family: Family) -> Result<Vec<Address>> {
        let mut filter = AddressMessage::default();
        filter.header.index = link.index;
        let mut all = self
            .list_addresses(family, filter)
            .during(|| format!("list the {family} addresses of {:?}", link.name))?;
        all.retain(|one| one.link == link.index);
        Ok(all)
    }

    /// Every address in the namespace at the other end of a veth, read without
    /// entering it. `None` before Linux 4.20, which cannot tell.
    pub fn addresses_behind(&self, veth: &Link) -> Result<Option<Vec<IpAddr>>> {
        let in_namespace = |namespace| self.addresses_in(namespace);
        veth.peer_namespace
            .map_or(Ok(Some(Vec::new())), in_namespace)
    }

    /// The same for the namespace that has this ID here.
    pub fn addresses_in(&self, namespace: i32) -> Result<Option<Vec<IpAddr>>> {
        if !self.socket.filters_dumps() {
            return Ok(None);
        }
        let mut found = Vec::new();
        for family in Family::BOTH {
            let mut filter = AddressMessage::default();
            filter
                .attributes
                .push(AddressAttribute::TargetNetNsId(namespace));
            let listed = self
                .list_addresses(family, filter)
                // It may have ended since, or lie outside our user namespace and so hold no
                // container of ours.
                .unless(&[libc::EINVAL, libc::EACCES])
                .during(|| format!("list the addresses in the namespace {namespace}"))?;
            found.extend(listed.iter().flatten().map(|address| address.network.ip()));
        }
        Ok(Some(found))
    }

    fn list_addresses(&self, family: Family, mut filter: AddressMessage) -> Result<Vec<Address>> {
        filter.header.family = family.on_wire();
        // A kernel without IPv6 answers that request with the other families.
        let read =
            |payload: &[u8]| Address::read(payload).filter(|one| family.has(one.network.ip()));
        self.socket
            .dump(&Request::new(libc::RTM_GETADDR, 0, &filter), read)
    }

    /// Adds an address. An IPv6 one is usable at once unless `detect_duplicates` is set.
    pub fn add_address(
        &self,
        link: &Link,
        address: IpNetwork,
        detect_duplicates: bool,
    ) -> Result<()> {
        let mut message = message(link, address);
        match address {
            IpNetwork::V4(network) if network.prefix() < 31 => {
                message
                    .attributes
                    .push(AddressAttribute::Broadcast(network.broadcast()));
            }
            IpNetwork::V6(_) if !detect_duplicates => {
                message.header.flags = AddressHeaderFlags::Nodad
            }
            _ => {}
        }
        self.socket
            .execute(&Request::new(
                libc::RTM_NEWADDR,
                NLM_F_CREATE | NLM_F_EXCL,
                &message,
            ))
            .or_done(&[libc::EEXIST])
            .during(|| format!("add the address {address} to {:?}", link.name))
    }

    /// Has the kernel remove an address that the link has after so many seconds, or never.
    pub fn set_lifetime(
        &self,
        link: &Link,
        address: IpNetwork,
        seconds: Option<u32>,
    ) -> Result<()> {
        let (mut message, mut times) = (message(link, address), CacheInfo::default());
        times.ifa_valid = seconds.unwrap_or(FOR_EVER);
        times.ifa_preferred = times.ifa_valid;
        message.attributes.push(AddressAttribute::CacheInfo(times));
        self.socket
            .execute(&Request::new(libc::RTM_NEWADDR, NLM_F_REPLACE, &message))
            .during(|| format!("set the lifetime of {address} on {:?}", link.name))
    }

    pub fn remove_address(&self, link: &Link, address: IpNetwork) -> Result<()> {
        self.socket
            .execute(&Request::new(libc::RTM_DELADDR, 0, &message(link, address)))
            .or_done(&[libc::EADDRNOTAVAIL, libc::ENODEV])
            .during(|| format!("remove the address {address} from {:?}", link.name))
    }
}
