//! The result of ADD, in the shape of each version.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use kernel::{Family, Mac, Route};
use serde_json::{Map, Value, json};

use crate::json::Field;
use crate::{Code, Result, Version};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CniResult {
    pub interfaces: Vec<Interface>,
    pub ips: Vec<IpConfig>,
    pub routes: Vec<Route>,
    pub dns: Dns,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    pub name: String,
    /// Text, since another plugin's link need not be Ethernet.
    pub mac: Option<String>,
    pub mtu: Option<u32>,
    /// Set for an interface inside the container.
    pub sandbox: Option<String>,
    pub socket_path: Option<String>,
    pub pci_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpConfig {
    pub address: IpNetwork,
    pub gateway: Option<IpAddr>,
    /// An index into [`CniResult::interfaces`].
    pub interface: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dns {
    pub nameservers: Vec<String>,
    pub domain: Option<String>,
    pub search: Vec<String>,
    pub options: Vec<String>,
}

impl CniResult {
    /// Reads a result of any version, told by its shape.
    pub fn read(result: &Field) -> Result<Self> {
        let mut read = Self {
            interfaces: result
                .get("interfaces")
                .each(|item| Interface::read(&item))?,
            ips: result
                .get("ips")
                .each(|item| IpConfig::read(&item, "address"))?,
            routes: read_routes(&result.get("routes"))?,
            dns: Dns::read(&result.get("dns"))?,
        };
        for old in ["ip4", "ip6"]
            .map(|key| result.get(key))
            .iter()
            .filter(|old| old.is_set())
        {
            read.ips.push(IpConfig::read(old, "ip")?);
            read.routes.extend(read_routes(&old.get("routes"))?);
        }
        Ok(read)
    }

    pub fn to_json(&self, version: Version) -> Result<Value> {
        let mut members = vec![("cniVersion", json!(version.to_string()))];
        if version < Version::LISTS {
            if self.ips.is_empty() {
                return Err(Code::INCOMPATIBLE_VERSION.because(format_args!(
                    "cniVersion is \"{version}\", whose results need an address: use 0.3.0 or later"
                )));
            }
            members.extend(
                Family::BOTH.map(|family| (family.pick("ip4", "ip6"), self.old_shape(family))),
            );
        } else {
            members.push((
                "interfaces",
                self.interfaces
                    .iter()
                    .map(|one| one.to_json(version))
                    .collect(),
            ));
            members.push((
                "ips",
                self.ips.iter().map(|ip| ip.to_json(version)).collect(),
            ));
            members.push(("routes", json!(self.routes)));
        }
        if version < Version::STABLE || self.dns != Dns::default() {
            members.push(("dns", self.dns.to_json()));
        }
        Ok(object(members))
    }

    fn old_shape(&self, family: Family) -> Value {
        let Some(ip) = self.ips.iter().find(|ip| family.has(ip.address.ip())) else {
            return Value::Null;
        };
        let routes = self
            .routes
            .iter()
            .filter(|route| family.has(route.destination.ip()));
        let routes = routes.map(|route| json!(Route::to(route.destination, route.gateway)));
        object([
            ("ip", json!(ip.address)),
            ("gateway", json!(ip.gateway)),
            ("routes", routes.collect()),
        ])
    }

    /// Its routes as they are to be added. One without a gateway goes through its family's first,
    /// unless its scope says that it needs none.
    pub fn complete_routes(&self) -> impl Iterator<Item = Route> {
        self.routes.iter().map(|&route| {
            if route.gateway.is_some()
                || route.scope.is_some_and(|scope| scope >= Route::SCOPE_LINK)
            {
                return route;
            }
            let family = Family::of(route.destination.ip());
            let mut gateways = self.ips.iter().filter_map(|ip| ip.gateway);
            let gateway = gateways.find(|&gateway| family.has(gateway));
            Route { gateway, ..route }
        })
    }

    /// The addresses of [`Self::ips_of`].
    pub fn addresses_of(&self, ifname: &str) -> Vec<IpAddr> {
        self.ips_of(ifname).map(|ip| ip.address.ip()).collect()
    }

    /// The container's interface of this name.
    pub fn inside(&self, ifname: &str) -> Option<&Interface> {
        self.interfaces
            .iter()
            .find(|one| one.name == ifname && one.sandbox.is_some())
    }

    /// Whether it lists an interface of this name on the host.
    pub fn has_outside(&self, name: &str) -> bool {
        let mut interfaces = self.interfaces.iter();
        interfaces.any(|one| one.name == name && one.sandbox.is_none())
    }

    /// The addresses that are not tied to some other interface than the container's `ifname`.
    pub fn ips_of(&self, ifname: &str) -> impl Iterator<Item = &IpConfig> {
        self.ips.iter().filter(move |ip| {
            let interface = ip.interface.and_then(|index| self.interfaces.get(index));
            interface.is_none_or(|one| one.name == ifname && one.sandbox.is_some())
        })
    }
}

impl Interface {
    pub fn ethernet(&self) -> Option<Mac> {
        self.mac.as_ref()?.parse().ok()
    }

    fn read(interface: &Field) -> Result<Self> {
        let text = |key| Ok::<_, crate::Error>(interface.get(key).text()?.map(String::from));
        Ok(Self {
            name: text("name")?.unwrap_or_default(),
            mac: text("mac")?,
            mtu: interface.get("mtu").positive()?,
            sandbox: text("sandbox")?,
            socket_path: text("socketPath")?,
            pci_id: text("pciID")?,
        })
    }

    fn to_json(&self, version: Version) -> Value {
        let mut members = vec![
            ("name", json!(self.name)),
            ("mac", json!(self.mac)),
            ("sandbox", json!(self.sandbox)),
        ];
        // They are 1.1's, but Go passes them on from 1.0.
        if version >= Version::STABLE {
            members.extend([
                ("mtu", json!(self.mtu)),
                ("socketPath", json!(self.socket_path)),
                ("pciID", json!(self.pci_id)),
            ]);
        }
        object(members)
    }
}

impl IpConfig {
    fn read(ip: &Field, address_key: &str) -> Result<Self> {
        // A negative index says that there is no interface.
        let interface = ip
            .get("interface")
            .integer(i32::MIN..=i32::MAX)?
            .and_then(|index| index.try_into().ok());
        Ok(Self {
            address: ip.get(address_key).cidr()?,
            gateway: ip.get("gateway").address()?,
            interface,
        })
    }

    fn to_json(self, version: Version) -> Value {
        let family =
            (version < Version::STABLE).then(|| Family::of(self.address.ip()).pick("4", "6"));
        object([
            ("version", json!(family)),
            ("interface", json!(self.interface)),
            ("address", json!(self.address)),
            ("gateway", json!(self.gateway)),
        ])
    }
}

impl Dns {
    pub fn read(dns: &Field) -> Result<Self> {
        Ok(Self {
            nameservers: dns.get("nameservers").texts()?,
            domain: dns.get("domain").text()?.map(String::from),
            search: dns.get("search").texts()?,
            options: dns.get("options").texts()?,
        })
    }

    fn to_json(&self) -> Value {
        object([
            ("nameservers", json!(self.nameservers)),
            ("domain", json!(self.domain)),
            ("search", json!(self.search)),
            ("options", json!(self.options)),
        ])
    }
}

pub fn read_routes(routes: &Field) -> Result<Vec<Route>> {
    routes.each(|route| {
        Ok(Route {
            destination: route.get("dst").cidr()?,
            gateway: route.get("gw").address()?,
            mtu: route.get("mtu").positive()?,
            advmss: route.get("advmss").positive()?,
            priority: route.get("priority").positive()?,
            table: route.get("table").integer(0..=u32::MAX)?,
            scope: route.get("scope").integer(0..=u8::MAX)?,
            source: None,
        })
    })
}

/// An object without the members that Go leaves out: nulls and empty lists.
fn object<'a>(members: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    let is_empty = |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    let kept = members.into_iter().filter(|(_, value)| !is_empty(value));
    kept.map(|(key, value)| (key.to_owned(), value))
        .collect::<Map<_, _>>()
        .into()
}
