//! Which link an edit is about, and how it is made.

use std::collections::BTreeMap;

use cni::LinkName;
use kernel::{Mac, TapOptions};
use model::{Device, Standalone};
use serde::{Deserialize, Serialize};

use crate::convert::Convert;

disk_enum!(LinkId = model::LinkId {
    Shared(name: LinkName),
    PeerOf(name: LinkName),
    HostEnd,
    Container,
    Loopback,
});

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum LinkKind {
    Bridge {
        mac: Mac,
        mtu: Option<u32>,
    },
    Veth {
        name: String,
        mac: Option<Mac>,
        peer: LinkId,
    },
    /// Format 2's.
    Stacked(Stacked),
    Link(KnownLink),
}

impl Convert<model::LinkKind> for LinkKind {
    fn convert(self) -> model::LinkKind {
        match self {
            Self::Bridge { mac, mtu } => model::LinkKind::Bridge { mac, mtu },
            Self::Veth { name, mac, peer } => model::LinkKind::Veth {
                name,
                mac,
                peer: peer.convert(),
            },
            Self::Stacked(stacked) => {
                model::LinkKind::Standalone(Standalone::Stacked(stacked.convert()))
            }
            Self::Link(KnownLink(kind)) => model::LinkKind::Standalone(kind),
        }
    }
}

impl Convert<LinkKind> for model::LinkKind {
    fn convert(self) -> LinkKind {
        match self {
            Self::Bridge { mac, mtu } => LinkKind::Bridge { mac, mtu },
            Self::Veth { name, mac, peer } => LinkKind::Veth {
                name,
                mac,
                peer: peer.convert(),
            },
            Self::Standalone(kind) => LinkKind::Link(KnownLink(kind)),
        }
    }
}

/// A link of any driver. A new one needs no new format.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Link {
    /// The kernel's name for it, or `device` for one of the host's.
    driver: String,
    parent: Option<(LinkName, Side)>,
    /// As `ip link add` names them.
    options: BTreeMap<String, String>,
}

/// One that this release can make.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "Link", into = "Link")]
pub(crate) struct KnownLink(Standalone);

impl From<KnownLink> for Link {
    fn from(KnownLink(kind): KnownLink) -> Self {
        let number = |number: Option<u32>| number.map(|one| one.to_string());
        let options = match &kind {
            Standalone::Stacked(one) => vec![
                match one.stacking {
                    kernel::Stacking::Vlan(id) => ("id", Some(id.to_string())),
                    other => ("mode", Some(other.mode().into())),
                },
                ("bcqueuelen", number(one.broadcast_queue)),
            ],
            Standalone::Dummy => Vec::new(),
            Standalone::Tap(tap) => vec![
                ("multi_queue", tap.has_many_queues.then(String::new)),
                ("user", number(tap.owner)),
                ("group", number(tap.group)),
                ("context", tap.selinux_context.clone()),
            ],
            Standalone::Device(device) => {
                let key = match device {
                    Device::Named(_) => "name",
                    Device::Addressed(_) => "address",
                    Device::At(_) => "path",
                    Device::InUserSpace(_) => "user_space",
                };
                vec![(key, Some(device.to_string()))]
            }
        };
        Self {
            driver: kind.driver().name().into(),
            parent: kind
                .stacked()
                .map(|one| (one.parent.clone(), one.parent_side.convert())),
            options: options
                .into_iter()
                .filter_map(|(key, value)| Some((key.into(), value?)))
                .collect(),
        }
    }
}

impl TryFrom<Link> for KnownLink {
    type Error = String;

    fn try_from(mut link: Link) -> Result<Self, String> {
        let known = link
            .take_kind()
            .filter(|_| link.options.is_empty() && link.parent.is_none());
        known
            .map(Self)
            .ok_or_else(|| format!("this release cannot make such a {:?} link", link.driver))
    }
}

impl Link {
    /// Leaves whatever it does not understand.
    fn take_kind(&mut self) -> Option<Standalone> {
        Some(match self.driver.clone().as_str() {
            "dummy" => Standalone::Dummy,
            "tun" => Standalone::Tap(TapOptions {
                has_many_queues: self.options.remove("multi_queue").is_some(),
                owner: self.take_number("user"),
                group: self.take_number("group"),
                selinux_context: self.options.remove("context"),
            }),
            "device" => {
                let (key, value) = self.options.pop_first()?;
                Standalone::Device(match key.as_str() {
                    "name" => Device::Named(value),
                    "address" => Device::Addressed(value),
                    "path" => Device::At(value.into()),
                    "user_space" => Device::InUserSpace(value.into()),
                    _ => return None,
                })
            }
            driver => {
                let (parent, side) = self.parent.take()?;
                Standalone::Stacked(model::Stacked {
                    parent,
                    parent_side: side.convert(),
                    stacking: match driver {
                        "vlan" => kernel::Stacking::Vlan(self.take_number("id")?),
                        _ => kernel::Stacking::named(driver, &self.options.remove("mode")?)?,
                    },
                    broadcast_queue: self.take_number("bcqueuelen"),
                })
            }
        })
    }

    fn take_number<T: std::str::FromStr>(&mut self, key: &str) -> Option<T> {
        let number = self.options.get(key)?.parse().ok()?;
        self.options.remove(key).and(Some(number))
    }
}

disk_struct!(Stacked = model::Stacked {
    parent: LinkName,
    parent_side: Side,
    stacking: Stacking,
    broadcast_queue: Option<u32>,
});

disk_enum!(Side = model::Side { Host, Container });
disk_enum!(Stacking = kernel::Stacking { Macvlan(mode: MacvlanMode), Ipvlan(mode: IpvlanMode), Vlan(id: u16) });
disk_enum!(
    MacvlanMode = kernel::MacvlanMode {
        Private,
        Vepa,
        Bridge,
        Passthru
    }
);
disk_enum!(IpvlanMode = kernel::IpvlanMode { L2, L3, L3s });
