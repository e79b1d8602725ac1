use netlink_packet_route::AddressFamily;
use netlink_packet_route::link::{
    AfSpecBridge, BridgeVlanInfo, BridgeVlanInfoFlags, InfoBridge, InfoBridgePort, InfoData,
    InfoKind, InfoPortData, InfoPortKind, LinkAttribute, LinkExtentMask, LinkInfo,
};

use crate::link::{LINK_HEADER_LENGTH, link_message};
use crate::netlink::{Attributes, Request, number_at};
use crate::{During, Link, Mac, Result, RouteSocket};

/// The kernel numbers a bridge's ports with ten bits, and does not use zero.
pub const BRIDGE_PORT_LIMIT: usize = 1023;

// From linux/if_link.h and linux/if_bridge.h.
const IFLA_BR_VLAN_FILTERING: u16 = 7;
const IFLA_BRPORT_STATE: u16 = 1;
const IFLA_BRPORT_MODE: u16 = 4;
const IFLA_BRPORT_ISOLATED: u16 = 33;
const IFLA_BRIDGE_VLAN_INFO: u16 = 2;
const BR_STATE_FORWARDING: u8 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortFlags {
    pub hairpin: bool,
    pub isolated: bool,
}

impl PortFlags {
    pub(crate) fn read(port: Attributes) -> Self {
        Self {
            hairpin: port.flag(IFLA_BRPORT_MODE),
            isolated: port.flag(IFLA_BRPORT_ISOLATED),
        }
    }
}

pub(crate) fn is_forwarding(port: Attributes) -> bool {
    port.array(IFLA_BRPORT_STATE) == Some([BR_STATE_FORWARDING])
}

pub(crate) fn filters_vlans(bridge: Attributes) -> bool {
    bridge.flag(IFLA_BR_VLAN_FILTERING)
}

/// A port's membership of a VLAN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Vlan {
    pub id: u16,
    /// Whether untagged frames belong to it.
    pub native: bool,
}

const NATIVE: BridgeVlanInfoFlags = BridgeVlanInfoFlags::Pvid.union(BridgeVlanInfoFlags::Untagged);

fn bridge_info(vlan_filtering: bool) -> LinkAttribute {
    let mut info = vec![LinkInfo::Kind(InfoKind::Bridge)];
    if vlan_filtering {
        info.push(LinkInfo::Data(InfoData::Bridge(vec![
            InfoBridge::VlanFiltering(true),
        ])));
    }
    LinkAttribute::LinkInfo(info)
}

impl RouteSocket {
    /// Makes a bridge that is up, unless a link has that name already. A MAC
    /// given at creation stays; otherwise it would follow the lowest port's.
    pub fn create_bridge(&self, name: &str, mac: Mac, mtu: Option<u32>, vlans: bool) -> Result<()> {
        let mut attributes = vec![
            LinkAttribute::IfName(name.into()),
            LinkAttribute::Address(mac.0.into()),
            bridge_info(vlans),
        ];
        attributes.extend(mtu.map(LinkAttribute::Mtu));
        let feature = if vlans {
            " with VLAN filtering (CONFIG_BRIDGE_VLAN_FILTERING)"
        } else {
            ""
        };
        self.create(attributes)
            .or_done(&[libc::EEXIST])
            .during(|| format!("make the bridge {name:?}{feature}"))
    }

    pub fn filter_vlans(&self, bridge: &Link) -> Result<()> {
        let message = link_message(bridge.index, vec![bridge_info(true)]);
        self.socket
            .execute(&Request::new(libc::RTM_NEWLINK, 0, &message))
            .during(|| format!("turn on VLAN filtering on the bridge {:?}", bridge.name))
    }

    pub fn set_port_flags(&self, port: &Link, flags: PortFlags) -> Result<()> {
        let settings = vec![
            InfoBridgePort::HairpinMode(flags.hairpin),
            InfoBridgePort::Isolated(flags.isolated),
        ];
        let info = LinkAttribute::LinkInfo(vec![
            LinkInfo::PortKind(InfoPortKind::Bridge),
            LinkInfo::PortData(InfoPortData::BridgePort(settings)),
        ]);
        self.socket
            .execute(&Request::new(
                libc::RTM_NEWLINK,
                0,
                &link_message(port.index, vec![info]),
            ))
            .during(|| format!("set hairpin mode and isolation on the port {:?}", port.name))
    }

    pub fn vlans(&self, port: &Link) -> Result<Vec<Vlan>> {
        let mut message = link_message(
            0,
            vec![LinkAttribute::ExtMask(vec![LinkExtentMask::Brvlan])],
        );
        message.header.interface_family = AddressFamily::Bridge;
        let read = |payload: &[u8]| {
            number_at(payload, 4).filter(|&index| index == port.index)?;
            let specific =
                Attributes::after(LINK_HEADER_LENGTH, payload).nested(libc::IFLA_AF_SPEC);
            let vlans = specific.all(IFLA_BRIDGE_VLAN_INFO).filter_map(|info| {
                let [a, b, c, d] = info.try_into().ok()?;
                let flags = BridgeVlanInfoFlags::from_bits_retain(u16::from_ne_bytes([a, b]));
                Some(Vlan {
                    id: u16::from_ne_bytes([c, d]),
                    native: flags.contains(NATIVE),
                })
            });
            Some(vlans.collect::<Vec<_>>())
        };
        let ports = self
            .socket
            .dump(&Request::new(libc::RTM_GETLINK, 0, &message), read);
        Ok(ports
            .during(|| format!("list the VLANs of the port {:?}", port.name))?
            .concat())
    }

    pub fn join_vlans(&self, port: &Link, vlans: &[Vlan]) -> Result<()> {
        self.edit_vlans(libc::RTM_SETLINK, port, vlans)
            .during(|| format!("add the port {:?} to its VLANs", port.name))
    }

    pub fn leave_vlans(&self, port: &Link, vlans: &[Vlan]) -> Result<()> {
        self.edit_vlans(libc::RTM_DELLINK, port, vlans)
            .during(|| format!("take the port {:?} out of other VLANs", port.name))
    }

    fn edit_vlans(&self, kind: u16, port: &Link, vlans: &[Vlan]) -> Result<()> {
        let entries = vlans.iter().map(|vlan| {
            let flags = if vlan.native {
                NATIVE
            } else {
                BridgeVlanInfoFlags::empty()
            };
            AfSpecBridge::VlanInfo(BridgeVlanInfo {
                flags,
                vid: vlan.id,
            })
        });
        let mut message = link_message(
            port.index,
            vec![LinkAttribute::AfSpecBridge(entries.collect())],
        );
        message.header.interface_family = AddressFamily::Bridge;
        self.socket.execute(&Request::new(kind, 0, &message))
    }
}
