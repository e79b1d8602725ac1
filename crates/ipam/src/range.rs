use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use cni::json::Field;
use cni::{IpConfig, Result};
use ipnetwork::IpNetwork;

/// Consecutive addresses of one subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Range {
    pub subnet: IpNetwork,
    pub start: IpAddr,
    pub end: IpAddr,
    pub gateway: IpAddr,
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// The address with this number in the family of `like`.
fn address(like: IpAddr, number: u128) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::from_bits(number as u32).into(),
        IpAddr::V6(_) => Ipv6Addr::from_bits(number).into(),
    }
}

impl Range {
    /// The gateway of a subnet that names none.
    pub fn first_host(subnet: IpNetwork) -> IpAddr {
        address(subnet.ip(), number(subnet.network()).saturating_add(1))
    }

    pub(crate) fn read(range: &Field) -> Result<Self> {
        let field = range.get("subnet");
        let subnet = field.cidr()?;
        let bits = if subnet.is_ipv4() { 32 } else { 128 };
        if subnet.prefix() > bits - 2 {
            return Err(field.invalid(format_args!(
                "/{} or larger; it is too small to allocate from",
                bits - 2
            )));
        }
        if subnet.ip() != subnet.network() {
            return Err(field.invalid(format_args!(
                "no host bits, as in {}/{}",
                subnet.network(),
                subnet.prefix()
            )));
        }
        let highest = number(subnet.network()) | u128::MAX >> (128 - bits + subnet.prefix());
        // IPv4 keeps the highest for broadcasts.
        let last = address(subnet.ip(), highest - u128::from(subnet.is_ipv4()));
        let bound = |key, lowest: IpAddr, default| {
            let field = range.get(key);
            let value = field.address()?.unwrap_or(default);
            let fits = subnet.contains(value) && value >= lowest;
            if fits {
                Ok(value)
            } else {
                Err(field.invalid(format_args!("an address in {subnet}, from {lowest} on")))
            }
        };
        let start = bound("rangeStart", subnet.network(), Self::first_host(subnet))?;
        let end = bound("rangeEnd", start, last)?;
        let field = range.get("gateway");
        let gateway = field.address()?.unwrap_or(Self::first_host(subnet));
        if gateway.is_ipv4() != subnet.is_ipv4() {
            return Err(field.invalid(format_args!("an address of the same family as {subnet}")));
        }
        Ok(Self {
            subnet,
            start,
            end,
            gateway,
        })
    }

    /// IPv4 addresses sort before all IPv6 ones, so the comparison keeps families apart.
    fn contains(&self, address: IpAddr) -> bool {
        (self.start..=self.end).contains(&address)
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.start, self.end)
    }
}

/// Ranges of one family, from which a container gets one address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RangeSet(pub Vec<Range>);

impl RangeSet {
    /// Such a set is a way to fix an address, and is meant to be full.
    pub fn is_for_one_container(&self) -> bool {
        self.capacity() == 1
    }

    /// How a container is to use `address`; `None` if this set does not give it out.
    pub fn grant(&self, address: IpAddr) -> Option<IpConfig> {
        let range = self
            .0
            .iter()
            .find(|range| range.contains(address))
            .filter(|_| !self.is_gateway(address))?;
        let address = IpNetwork::new(address, range.subnet.prefix()).ok()?;
        Some(IpConfig {
            address,
            gateway: Some(range.gateway),
            interface: None,
        })
    }

    pub fn offers(&self, address: IpAddr) -> bool {
        self.grant(address).is_some()
    }

    pub(crate) fn is_gateway(&self, address: IpAddr) -> bool {
        self.0.iter().any(|range| range.gateway == address)
    }

    /// How many addresses it can give out.
    pub fn capacity(&self) -> u128 {
        let sizes = self.0.iter().map(|range| {
            let mut gateways: Vec<_> = self
                .0
                .iter()
                .map(|one| one.gateway)
                .filter(|&one| range.contains(one))
                .collect();
            gateways.sort_unstable();
            gateways.dedup();
            let size = number(range.end)
                .saturating_sub(number(range.start))
                .saturating_add(1);
            size.saturating_sub(gateways.len() as u128)
        });
        sizes.fold(0, u128::saturating_add)
    }

    /// Every address once, lazily, starting behind `last`: going round the set
    /// keeps a freed address unused for as long as possible.
    pub fn after(&self, last: Option<IpAddr>) -> impl Iterator<Item = IpAddr> {
        let place = last.and_then(|last| {
            Some((
                self.0.iter().position(|range| range.contains(last))?,
                number(last),
            ))
        });
        let mut spans: Vec<_> = self
            .0
            .iter()
            .map(|range| (range.start, number(range.start)..=number(range.end)))
            .collect();
        if let Some((index, last)) = place {
            spans.rotate_left(index);
            if let Some((like, first)) = spans.first_mut() {
                let passed = (*like, *first.start()..=last);
                *first = last..=*first.end();
                first.next();
                spans.push(passed);
            }
        }
        let addresses = spans
            .into_iter()
            .flat_map(|(like, span)| span.map(move |number| address(like, number)));
        addresses.filter(|&address| !self.is_gateway(address))
    }
}

impl fmt::Display for RangeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &self
                .0
                .iter()
                .map(Range::to_string)
                .collect::<Vec<_>>()
                .join(","),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(subnets: &[&str]) -> RangeSet {
        let read = |subnet| {
            let document =
                cni::json::parse("it", format!(r#"{{"subnet":"{subnet}"}}"#).as_bytes()).unwrap();
            Range::read(&Field::root(&document)).unwrap()
        };
        RangeSet(subnets.iter().map(read).collect())
    }

    #[test]
    fn allocation_goes_round_the_set_once_and_skips_gateways() {
        let set = set(&["10.0.0.0/30", "10.0.1.0/29"]);
        let order: Vec<_> = set
            .after("10.0.1.4".parse().ok())
            .map(|address| address.to_string())
            .collect();
        assert_eq!(
            order,
            [
                "10.0.1.5", "10.0.1.6", "10.0.0.2", "10.0.1.2", "10.0.1.3", "10.0.1.4"
            ]
        );
        assert_eq!(set.capacity(), 6);
    }

    #[test]
    fn the_largest_ranges_do_not_overflow() {
        let everything = set(&["::/0"]);
        let last = Ipv6Addr::from_bits(u128::MAX).into();
        assert_eq!(everything.after(Some(last)).next(), "::2".parse().ok());
        assert_eq!(everything.capacity(), u128::MAX - 1);
        assert_eq!(set(&["0.0.0.0/0"]).capacity(), (1 << 32) - 3);
    }
}
