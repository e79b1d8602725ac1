use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{DefaultNla, NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkExtentMask, LinkFlags, LinkInfo, LinkMessage,
    Prop,
};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};

use crate::bridge::{self, PortFlags};
use crate::netlink::{Attributes, Request, number_at};
use crate::sys::Errand;
use crate::{During, Mac, Namespace, Result, RouteSocket, Stacking, sys};

/// The kernel gives every namespace's loopback link this index, whatever it is called.
pub const LOOPBACK_INDEX: u32 = 1;

pub(crate) const LINK_HEADER_LENGTH: usize = 16;
const RTM_NEWLINKPROP: u16 = 108;
const RTM_DELLINKPROP: u16 = 109;
const IFLA_VRF_TABLE: u16 = 1;
// IFLA_INET_CONF or IFLA_INET6_CONF, and a place in it, from linux/ip.h and linux/ipv6.h.
const FORWARDING: (u16, usize) = (1, 0);
const ROUTE_LOCALNET: (u16, usize) = (1, 25);
const ACCEPT_RA: (u16, usize) = (2, 3);

/// A network interface, as the kernel described it.
#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// Such as `veth` or `bridge`; empty for hardware.
    pub kind: String,
    pub mac: Mac,
    /// In place of a MAC, as InfiniBand has.
    pub other_address: Vec<u8>,
    pub alias: String,
    pub mtu: u32,
    pub up: bool,
    /// Up, with a carrier, and known to the kernel's queues as such.
    pub running: bool,
    pub has_carrier: bool,
    pub promiscuous: bool,
    pub all_multicast: bool,
    pub queue_length: u32,
    pub stacking: Option<Stacking>,
    /// Set for a VRF.
    pub table: Option<u32>,
    pub master: Option<u32>,
    /// For a veth, the index of its other end. For a stacked link, that of its parent.
    pub peer: u32,
    /// The ID of the other end's namespace, if that is not this one.
    pub peer_namespace: Option<i32>,
    pub alternative_names: Vec<String>,
    pub port: PortFlags,
    /// Whether the bridge that it is on passes its frames.
    pub forwarding: bool,
    pub filters_vlans: bool,
    /// Some of its sysctls, which cost less to read here than through procfs.
    pub forwards_ipv4: bool,
    pub route_localnet: bool,
    pub accept_ra: u32,
}

impl Link {
    fn read(payload: &[u8]) -> Option<Self> {
        let (index, flags) = (number_at(payload, 4)?, number_at(payload, 8)?);
        let flags = LinkFlags::from_bits_retain(flags);
        let attributes = Attributes::after(LINK_HEADER_LENGTH, payload);
        let info = attributes.nested(libc::IFLA_LINKINFO);
        let kind = info.text(libc::IFLA_INFO_KIND).unwrap_or_default();
        let names = attributes
            .nested(libc::IFLA_PROP_LIST)
            .all(libc::IFLA_ALT_IFNAME);
        let port = info.nested(libc::IFLA_INFO_SLAVE_DATA);
        let sysctl = |family: i32, (table, place): (u16, usize)| {
            let values = attributes
                .nested(libc::IFLA_AF_SPEC)
                .nested(family as u16)
                .bytes(table);
            values
                .and_then(|values| number_at(values, place * 4))
                .unwrap_or_default()
        };
        Some(Self {
            index,
            name: attributes.text(libc::IFLA_IFNAME)?,
            mac: attributes
                .array(libc::IFLA_ADDRESS)
                .map(Mac)
                .unwrap_or_default(),
            other_address: (attributes.bytes(libc::IFLA_ADDRESS))
                .filter(|bytes| bytes.len() != size_of::<Mac>())
                .unwrap_or_default()
                .into(),
            alias: attributes.text(libc::IFLA_IFALIAS).unwrap_or_default(),
            mtu: attributes.number(libc::IFLA_MTU).unwrap_or_default(),
            table: (kind == "vrf")
                .then(|| info.nested(libc::IFLA_INFO_DATA).number(IFLA_VRF_TABLE))
                .flatten(),
            up: flags.contains(LinkFlags::Up),
            running: flags.contains(LinkFlags::Running),
            has_carrier: flags.contains(LinkFlags::LowerUp),
            promiscuous: flags.contains(LinkFlags::Promisc),
            all_multicast: flags.contains(LinkFlags::Allmulti),
            queue_length: attributes.number(libc::IFLA_TXQLEN).unwrap_or_default(),
            stacking: Stacking::read(&kind, info.nested(libc::IFLA_INFO_DATA)),
            master: attributes.number(libc::IFLA_MASTER),
            // Older kernels leave it out when both ends have the same index.
            peer: attributes.number(libc::IFLA_LINK).unwrap_or(index),
            peer_namespace: attributes
                .number(libc::IFLA_LINK_NETNSID)
                .map(u32::cast_signed),
            alternative_names: names.map(Attributes::c_string).collect(),
            port: PortFlags::read(port),
            forwards_ipv4: sysctl(libc::AF_INET, FORWARDING) != 0,
            route_localnet: sysctl(libc::AF_INET, ROUTE_LOCALNET) != 0,
            accept_ra: sysctl(libc::AF_INET6, ACCEPT_RA),
            forwarding: bridge::is_forwarding(port),
            filters_vlans: kind == Self::BRIDGE
                && bridge::filters_vlans(info.nested(libc::IFLA_INFO_DATA)),
            kind,
        })
    }

    /// Its address of any length, as `ip link` prints it. A CAN or tun link has none.
    pub fn hardware_address(&self) -> Option<String> {
        if self.mac != Mac::default() {
            return Some(self.mac.to_string());
        }
        let octets = Vec::from_iter(self.other_address.iter().map(|one| format!("{one:02x}")));
        (!octets.is_empty()).then(|| octets.join(":"))
    }

    /// Other kinds are devices, or have the MAC of one.
    pub fn has_own_mac(&self) -> bool {
        self.is_veth() || self.stacking.is_some_and(Stacking::has_own_mac)
    }

    /// Whether it may serve a container. Some kernels put idle tunnel links, such as tunl0, in every
    /// namespace.
    pub fn is_in_use(&self) -> bool {
        self.index != LOOPBACK_INDEX && (self.up || self.mac.is_assignable())
    }

    pub fn is_ifb(&self) -> bool {
        self.kind == "ifb"
    }

    pub fn is_veth(&self) -> bool {
        self.kind == "veth"
    }

    pub const BRIDGE: &str = "bridge";

    pub fn is_bridge(&self) -> bool {
        self.kind == Self::BRIDGE
    }
}

/// One end of a veth pair that is to be made.
pub struct VethEnd<'a> {
    pub name: &'a str,
    pub mac: Mac,
}

#[derive(Clone, Copy, Debug)]
pub enum LinkChange<'a> {
    Up,
    Down,
    NoArp,
    Promiscuous(bool),
    AllMulticast(bool),
    QueueLength(u32),
    Name(&'a str),
    Mac(Mac),
    Mtu(u32),
    Master(&'a Link),
    NoMaster,
    Alias(&'a str),
}

pub(crate) fn link_message(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes = attributes;
    message
}

pub(crate) fn with_flag(mut message: LinkMessage, flag: LinkFlags, on: bool) -> LinkMessage {
    message.header.change_mask = flag;
    message.header.flags.set(flag, on);
    message
}

fn alternative_name(name: &str) -> LinkAttribute {
    let terminated = [name.as_bytes(), &[0]].concat();
    LinkAttribute::Other(DefaultNla::new(libc::IFLA_ALT_IFNAME, terminated))
}

/// Makes a request about the namespace that has this ID here.
fn in_namespace(id: i32) -> LinkAttribute {
    let id = id.to_ne_bytes().into();
    LinkAttribute::Other(DefaultNla::new(libc::IFLA_TARGET_NETNSID, id))
}

fn query(index: u32, filters: impl IntoIterator<Item = LinkAttribute>) -> Request {
    let skip_counters = LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]);
    let attributes = filters.into_iter().chain([skip_counters]).collect();
    Request::new(libc::RTM_GETLINK, 0, &link_message(index, attributes))
}

/// EINVAL says that a namespace has ended, and EACCES that its ID has gone to one that is outside our
/// user namespace.
const OUT_OF_REACH: &[i32] = &[libc::EINVAL, libc::EACCES];

fn deletion(link: &Link) -> Request {
    Request::new(libc::RTM_DELLINK, 0, &link_message(link.index, Vec::new()))
}

impl RouteSocket {
    pub fn link_named(&self, name: &str) -> Result<Option<Link>> {
        if name.len() >= libc::IFNAMSIZ {
            return Ok(None);
        }
        self.find(query(0, Some(LinkAttribute::IfName(name.into()))))
            .during(|| format!("look up the link {name:?}"))
    }

    pub fn link_at(&self, index: u32) -> Result<Option<Link>> {
        self.find(query(index, None))
            .during(|| format!("look up link number {index}"))
    }

    /// The link as it is now. Asking also makes the kernel act on a pending carrier change.
    pub fn refresh(&self, link: &Link) -> Result<Link> {
        let current = self.link_at(link.index)?.ok_or(nix::Error::ENODEV);
        current.during(|| format!("look up the link {:?}", link.name))
    }

    /// The link with this alternative name. Before Linux 5.5 no link has one.
    pub fn link_known_as(&self, name: &str) -> Result<Option<Link>> {
        let found = self.find(query(0, Some(alternative_name(name))));
        let found = found
            .unless(&[libc::EINVAL])
            .during(|| format!("look up the link {name:?}"));
        Ok(found?.flatten())
    }

    /// The link with this name or alternative name, as an operator may give either.
    pub fn link_called(&self, name: &str) -> Result<Option<Link>> {
        const LONGEST: usize = 127;
        match self.link_named(name)? {
            None if name.len() <= LONGEST => self.link_known_as(name),
            found => Ok(found),
        }
    }

    /// Whether links can have alternative names, as they can from Linux 5.5.
    pub fn has_alternative_names(&self) -> Result<bool> {
        let found = self.find(query(0, Some(alternative_name("any"))));
        let found = found.unless(&[libc::EINVAL]);
        Ok(found.during(|| "look up a link".into())?.is_some())
    }

    /// The link with this alternative name in the namespace that has the ID `namespace` here.
    pub fn link_in(&self, namespace: i32, name: &str) -> Result<Option<Link>> {
        let filters = [in_namespace(namespace), alternative_name(name)];
        let found = self.find(query(0, filters)).unless(OUT_OF_REACH);
        let found =
            found.during(|| format!("look up the link {name:?} in the namespace {namespace}"))?;
        Ok(found.flatten())
    }

    /// Every link there.
    pub fn links_in(&self, namespace: i32) -> Result<Vec<Link>> {
        let request = query(0, Some(in_namespace(namespace)));
        let listed = self.socket.dump(&request, Link::read).unless(OUT_OF_REACH);
        let listed = listed.during(|| format!("list the links in the namespace {namespace}"))?;
        Ok(listed.unwrap_or_default())
    }

    fn find(&self, request: Request) -> Result<Option<Link>> {
        let reply = self.ask_about_link(request)?;
        Ok(reply.and_then(|payload| Link::read(&payload)))
    }

    pub fn links(&self) -> Result<Vec<Link>> {
        self.socket
            .dump(&query(0, None), Link::read)
            .during(|| "list the links".into())
    }

    /// Makes a veth pair in one step: `port` here, up and on any `bridge`, and
    /// `peer` down, in `namespace` or else here too.
    pub fn create_veth(
        &self,
        bridge: Option<&Link>,
        port: VethEnd,
        peer: VethEnd,
        namespace: Option<&Namespace>,
        mtu: Option<u32>,
    ) -> Result<()> {
        let describe = |end: &VethEnd| {
            let mut attributes = vec![
                LinkAttribute::IfName(end.name.into()),
                LinkAttribute::Address(end.mac.0.into()),
            ];
            attributes.extend(mtu.map(LinkAttribute::Mtu));
            attributes
        };
        let mut far = describe(&peer);
        far.extend(namespace.map(|namespace| LinkAttribute::NetNsFd(namespace.descriptor())));
        let mut near = describe(&port);
        near.extend(bridge.map(|bridge| LinkAttribute::Controller(bridge.index)));
        near.push(LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(link_message(0, far)))),
        ]));
        self.create(near).during(|| {
            let place = bridge.map(|bridge| format!(" on {:?}", bridge.name));
            let place = place.unwrap_or_default();
            format!(
                "make the veth pair {:?} and {:?}{place}",
                port.name, peer.name
            )
        })
    }

    pub(crate) fn create(&self, attributes: Vec<LinkAttribute>) -> Result<()> {
        self.create_as(with_flag(link_message(0, attributes), LinkFlags::Up, true))
    }

    pub(crate) fn create_as(&self, message: LinkMessage) -> Result<()> {
        self.socket.execute(&Request::new(
            libc::RTM_NEWLINK,
            NLM_F_CREATE | NLM_F_EXCL,
            &message,
        ))
    }

    pub fn change(&self, link: &Link, change: LinkChange) -> Result<()> {
        let flag = |flag, on| with_flag(link_message(link.index, Vec::new()), flag, on);
        let attribute = |attribute| link_message(link.index, vec![attribute]);
        let (message, aim) = match change {
            LinkChange::Up => (flag(LinkFlags::Up, true), "up".into()),
            LinkChange::Down => (flag(LinkFlags::Up, false), "down".into()),
            LinkChange::NoArp => (flag(LinkFlags::Noarp, true), "to use no ARP".into()),
            LinkChange::Promiscuous(on) => {
                (flag(LinkFlags::Promisc, on), format!("to promisc {on}"))
            }
            LinkChange::AllMulticast(on) => {
                (flag(LinkFlags::Allmulti, on), format!("to allmulti {on}"))
            }
            LinkChange::QueueLength(length) => (
                attribute(LinkAttribute::TxQueueLen(length)),
                format!("to the queue length {length}"),
            ),
            LinkChange::Name(name) => (
                attribute(LinkAttribute::IfName(name.into())),
                format!("to the name {name:?}"),
            ),
            LinkChange::Mac(mac) => (
                attribute(LinkAttribute::Address(mac.0.into())),
                format!("to the MAC {mac}"),
            ),
            LinkChange::Mtu(mtu) => (attribute(LinkAttribute::Mtu(mtu)), format!("to MTU {mtu}")),
            LinkChange::Master(bridge) => (
                attribute(LinkAttribute::Controller(bridge.index)),
                format!("on {:?}", bridge.name),
            ),
            LinkChange::NoMaster => (
                attribute(LinkAttribute::Controller(0)),
                "free of its master".into(),
            ),
            // With the NUL that ends other texts, an empty one would not remove the alias.
            LinkChange::Alias(alias) => (
                attribute(LinkAttribute::Other(DefaultNla::new(
                    libc::IFLA_IFALIAS,
                    alias.into(),
                ))),
                format!("to the alias {alias:?}"),
            ),
        };
        self.socket
            .execute(&Request::new(libc::RTM_SETLINK, 0, &message))
            .during(|| format!("set the link {:?} {aim}", link.name))
    }

    /// Moves a link to `namespace`, where it arrives down and gets `name`.
    pub fn move_link(&self, link: &Link, namespace: &Namespace, name: &str) -> Result<()> {
        let attributes = vec![
            LinkAttribute::NetNsFd(namespace.descriptor()),
            LinkAttribute::IfName(name.into()),
        ];
        self.socket
            .execute(&Request::new(
                libc::RTM_SETLINK,
                0,
                &link_message(link.index, attributes),
            ))
            .during(|| {
                format!(
                    "move the link {:?} to another namespace as {name:?}",
                    link.name
                )
            })
    }

    /// Adds alternative names, all or none. Returns false on a kernel that has no such names.
    pub fn add_names(&self, link: &Link, names: &[String]) -> Result<bool> {
        let flags = NLM_F_CREATE | NLM_F_EXCL | NLM_F_APPEND;
        let added = self
            .edit_names(RTM_NEWLINKPROP, flags, link, names)
            .unless(&[libc::EOPNOTSUPP]);
        Ok(added
            .during(|| format!("give the link {:?} the names {names:?}", link.name))?
            .is_some())
    }

    pub fn remove_names(&self, link: &Link, names: &[String]) -> Result<()> {
        self.edit_names(RTM_DELLINKPROP, 0, link, names)
            .during(|| format!("take the names {names:?} from the link {:?}", link.name))
    }

    fn edit_names(&self, kind: u16, flags: u16, link: &Link, names: &[String]) -> Result<()> {
        let names = LinkAttribute::PropList(names.iter().cloned().map(Prop::AltIfName).collect());
        self.socket.execute(&Request::new(
            kind,
            flags,
            &link_message(link.index, vec![names]),
        ))
    }

    pub fn delete_link(&self, link: &Link) -> Result<()> {
        self.socket
            .execute(&deletion(link))
            .or_done(&[libc::ENODEV])
            .during(|| format!("delete the link {:?}", link.name))
    }

    /// Deletes a link in the namespace that has the ID `namespace` here.
    pub fn delete_link_in(&self, namespace: i32, link: &Link) -> Result<()> {
        let message = link_message(link.index, vec![in_namespace(namespace)]);
        self.socket
            .execute(&Request::new(libc::RTM_DELLINK, 0, &message))
            .or_done(&[libc::ENODEV, libc::EINVAL])
            .during(|| {
                format!(
                    "delete the link {:?} in the namespace {namespace}",
                    link.name
                )
            })
    }

    /// Deletes a link and returns once it is gone, for a process about to exit.
    ///
    /// The kernel unlists a link within a millisecond or two, then keeps the
    /// caller for tens more before it frees the memory. A child process is that
    /// caller. Of the caller's descriptors it holds only `kept`.
    pub fn delete_link_without_waiting(&self, link: &Link, kept: Option<BorrowedFd>) -> Result<()> {
        let mut message = Vec::new();
        deletion(link).frame(0, 0, &mut message);
        // Without a child, or if it fails, the plain way either works or names the error.
        let socket = self.socket.as_fd();
        if let Some(child) =
            sys::leave_behind(Errand::Send(message), [socket, kept.unwrap_or(socket)])
        {
            deadline::poll(deadline::for_locks(), || {
                let running =
                    waitpid(child, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive);
                Ok::<_, crate::Error>(self.link_at(link.index)?.is_none() || !running)
            })?;
        }
        self.delete_link(link)
    }
}
