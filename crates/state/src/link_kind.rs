//! Which link an edit is about, and how it is made.

use std::collections::BTreeMap;

use cni::LinkName;
use kernel::Mac;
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
            Self::Stacked(stacked) => model::LinkKind::Stacked(stacked.convert()),
            Self::Link(KnownLink(stacked)) => model::LinkKind::Stacked(stacked),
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
            Self::Stacked(stacked) => LinkKind::Link(KnownLink(stacked)),
        }
    }
}

/// A link of any driver. A new one needs no new format.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Link {
    /// The kernel's name for it.
    driver: String,
    parent: Option<(LinkName, Side)>,
    /// As `ip link add` names them.
    options: BTreeMap<String, String>,
}

/// One that this release can make.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "Link", into = "Link")]
pub(crate) struct KnownLink(model::Stacked);

const MODE: &str = "mode";
const BROADCAST_QUEUE: &str = "bcqueuelen";

impl From<KnownLink> for Link {
    fn from(KnownLink(stacked): KnownLink) -> Self {
        let mode = (MODE.into(), stacked.stacking.mode().into());
        let queue =
            (stacked.broadcast_queue).map(|length| (BROADCAST_QUEUE.into(), length.to_string()));
        Self {
            driver: stacked.stacking.driver().name().into(),
            parent: Some((stacked.parent, stacked.parent_side.convert())),
            options: queue.into_iter().chain([mode]).collect(),
        }
    }
}

impl TryFrom<Link> for KnownLink {
    type Error = String;

    fn try_from(mut link: Link) -> Result<Self, String> {
        let known = || {
            let (parent, side) = link.parent?;
            let queue = link
                .options
                .remove(BROADCAST_QUEUE)
                .map(|length| length.parse());
            let stacked = model::Stacked {
                parent,
                parent_side: side.convert(),
                stacking: kernel::Stacking::named(&link.driver, &link.options.remove(MODE)?)?,
                broadcast_queue: queue.transpose().ok()?,
            };
            link.options.is_empty().then_some(Self(stacked))
        };
        known().ok_or_else(|| format!("this release cannot make such a {:?} link", link.driver))
    }
}

disk_struct!(Stacked = model::Stacked {
    parent: LinkName,
    parent_side: Side,
    stacking: Stacking,
    broadcast_queue: Option<u32>,
});

disk_enum!(Side = model::Side { Host, Container });
disk_enum!(Stacking = kernel::Stacking { Macvlan(mode: MacvlanMode), Ipvlan(mode: IpvlanMode) });
disk_enum!(
    MacvlanMode = kernel::MacvlanMode {
        Private,
        Vepa,
        Bridge,
        Passthru
    }
);
disk_enum!(IpvlanMode = kernel::IpvlanMode { L2, L3, L3s });
