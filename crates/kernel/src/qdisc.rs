//! Queueing disciplines: a token bucket at a link's root, and a redirect of all that it receives.
//!
//! The kernel shapes only what a link sends. So what one receives is sent through an *ifb* link.

use std::time::Duration;

use netlink_packet_core::{DefaultNla, NLM_F_CREATE, NLM_F_ECHO, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo};
use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMirrorOption, TcActionOption, TcActionType, TcAttribute,
    TcFilterU32Option, TcHandle, TcMessage, TcMirror, TcOption, TcU32Key, TcU32Selector,
    TcU32SelectorFlags,
};

use crate::netlink::{Attributes, Request, number_at};
use crate::{During, Link, Mac, Result, RouteSocket};

// From linux/rtnetlink.h, linux/pkt_sched.h, linux/pkt_cls.h and linux/tc_act/tc_mirred.h.
const HEADER_LENGTH: usize = 20;
const HANDLE_AT: usize = 8;
const TCA_TBF_PARMS: u16 = 1;
const TCA_TBF_RATE64: u16 = 4;
const TCA_U32_ACT: u16 = 7;
const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TCA_MIRRED_PARMS: u16 = 2;
// Places in `struct tc_tbf_qopt` and `struct tc_mirred`.
const RATE_AT: usize = 8;
const LIMIT_AT: usize = 24;
const BUFFER_AT: usize = 28;
const TARGET_AT: usize = 24;

const BUCKET: TcHandle = TcHandle { major: 1, minor: 0 };
const INGRESS: TcHandle = TcHandle {
    major: 0xffff,
    minor: 0,
};
/// A filter of priority 1, for every protocol.
const FIRST_FOR_ALL: u32 = 1 << 16 | (libc::ETH_P_ALL as u16).to_be() as u32;

/// The settings of a `tbf` discipline, in the kernel's units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenBucket {
    pub bytes_per_second: u64,
    /// How long a burst lasts at that rate, in ticks of 64 ns.
    pub buffer: u32,
    /// How many bytes may wait.
    pub limit: u32,
}

/// What a link has at its root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RootQueue {
    /// Whatever the kernel gave it.
    Default,
    Bucket(TokenBucket),
    /// Someone has put one of this kind there.
    Other(String),
}

/// A filter that sends what a link receives to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Redirect {
    pub handle: u32,
    /// That link's index. It is 0 once the link has gone, and the packets are then dropped.
    pub target: u32,
}

/// How long the queue behind a bucket may grow beyond its burst.
const QUEUED_MICROSECONDS: f64 = 25_000.0;

impl TokenBucket {
    /// With the reference plugin's rounding, so that each passes the other's CHECK. A burst that the
    /// kernel's 32 bits cannot hold is as large as they can.
    pub fn new(bytes_per_second: u64, burst_bytes: u32) -> Self {
        Self::narrowed(bytes_per_second, burst_bytes, |number| number as u32)
    }

    /// Whether `actual` is this bucket, or what the reference plugin makes of it.
    pub fn is_met_by(self, actual: Self) -> bool {
        let burst = actual.burst_bytes();
        actual == self
            || (actual == actual.wrapped() && self == Self::new(actual.bytes_per_second, burst))
    }

    /// As the reference has it, where a number that is too large wraps round. Kubernetes asks for
    /// such bursts.
    pub fn wrapped(self) -> Self {
        Self::narrowed(self.bytes_per_second, self.burst_bytes(), |number| {
            number as u64 as u32
        })
    }

    pub fn burst_time(self) -> Duration {
        Duration::from_nanos(u64::from(self.buffer) * 64)
    }

    /// As it was asked for.
    fn burst_bytes(self) -> u32 {
        self.limit
            .wrapping_sub(queued(self.bytes_per_second) as u64 as u32)
    }

    fn narrowed(bytes_per_second: u64, burst_bytes: u32, narrow: fn(f64) -> u32) -> Self {
        const TICKS_PER_MICROSECOND: f64 = 1000.0 / 64.0;
        let burst = f64::from(burst_bytes);
        let microseconds = narrow(burst * 1e6 / bytes_per_second as f64);
        Self {
            bytes_per_second,
            buffer: narrow(f64::from(microseconds) * TICKS_PER_MICROSECOND),
            limit: narrow(queued(bytes_per_second).trunc() + burst),
        }
    }

    fn read(options: Attributes) -> Option<Self> {
        let parameters = options.bytes(TCA_TBF_PARMS)?;
        let wide = options.array(TCA_TBF_RATE64).map(u64::from_ne_bytes);
        Some(Self {
            bytes_per_second: wide.or(number_at(parameters, RATE_AT).map(u64::from))?,
            buffer: number_at(parameters, BUFFER_AT)?,
            limit: number_at(parameters, LIMIT_AT)?,
        })
    }

    fn options(self) -> Vec<TcOption> {
        let narrow = u32::try_from(self.bytes_per_second).unwrap_or(u32::MAX);
        let words = [0, 0, narrow, 0, 0, 0, self.limit, self.buffer, 0];
        let values = [
            (TCA_TBF_PARMS, words.map(u32::to_ne_bytes).concat()),
            (TCA_TBF_RATE64, self.bytes_per_second.to_ne_bytes().into()),
        ];
        let option = |(kind, value)| TcOption::Other(DefaultNla::new(kind, value));
        values.map(option).into()
    }
}

fn queued(bytes_per_second: u64) -> f64 {
    bytes_per_second as f64 * QUEUED_MICROSECONDS / 1e6
}

impl RootQueue {
    fn read(payload: &[u8]) -> Option<Self> {
        let attributes = Attributes::after(HEADER_LENGTH, payload);
        let kind = attributes.text(libc::TCA_KIND)?;
        Some(match number_at(payload, HANDLE_AT)? {
            0 => Self::Default,
            _ if kind == "tbf" => {
                Self::Bucket(TokenBucket::read(attributes.nested(libc::TCA_OPTIONS))?)
            }
            _ => Self::Other(kind),
        })
    }
}

impl Redirect {
    fn read(payload: &[u8]) -> Option<Self> {
        const FIRST_ACTION: u16 = 1;
        let filter = Attributes::after(HEADER_LENGTH, payload);
        let actions = filter.nested(libc::TCA_OPTIONS).nested(TCA_U32_ACT);
        let action = actions.nested(FIRST_ACTION);
        if filter.text(libc::TCA_KIND)? != "u32" || action.text(TCA_ACT_KIND)? != "mirred" {
            return None;
        }
        let parameters = action.nested(TCA_ACT_OPTIONS).bytes(TCA_MIRRED_PARMS)?;
        Some(Self {
            handle: number_at(payload, HANDLE_AT)?,
            target: number_at(parameters, TARGET_AT)?,
        })
    }
}

fn message(link: &Link, parent: TcHandle, kind: Option<&str>) -> TcMessage {
    let mut message = TcMessage::with_index(link.index.cast_signed());
    message.header.parent = parent;
    message.attributes = Vec::from_iter(kind.map(|kind| TcAttribute::Kind(kind.into())));
    message
}

fn filter_message(link: &Link) -> TcMessage {
    let mut message = message(link, INGRESS, Some("u32"));
    message.header.info = FIRST_FOR_ALL;
    message
}

fn redirect_options(target: &Link) -> Vec<TcOption> {
    let mut everything = TcU32Selector::default();
    everything.flags = TcU32SelectorFlags::Terminal;
    everything.nkeys = 1;
    everything.keys = vec![TcU32Key::default()];
    let mut mirror = TcMirror::default();
    mirror.generic.action = TcActionType::Stolen;
    mirror.ifindex = target.index;
    let mut action = TcAction::default();
    action.attributes = vec![
        TcActionAttribute::Kind("mirred".into()),
        TcActionAttribute::Options(vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(
            mirror,
        ))]),
    ];
    let options = [
        TcFilterU32Option::ClassId(TcHandle { major: 1, minor: 1 }),
        TcFilterU32Option::Selector(everything),
        TcFilterU32Option::Action(vec![action]),
    ];
    options.map(TcOption::U32).into()
}

impl RouteSocket {
    pub fn create_ifb(&self, name: &str, mac: Mac, mtu: u32) -> Result<()> {
        let attributes = vec![
            LinkAttribute::IfName(name.into()),
            LinkAttribute::Address(mac.0.into()),
            LinkAttribute::Mtu(mtu),
            LinkAttribute::TxQueueLen(0),
            LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Ifb)]),
        ];
        self.create(attributes)
            .during(|| format!("make the ifb link {name:?}"))
    }

    pub fn root_queue(&self, link: &Link) -> Result<RootQueue> {
        // A listing has every link's. A single one is told only to those who ask for an echo, and
        // not at all if it is built in.
        let message = message(link, TcHandle::ROOT, None);
        let request = Request::new(libc::RTM_GETQDISC, NLM_F_ECHO, &message);
        let echo = (self.socket.execute_with_echo(&request))
            .unless(&[libc::ENOENT, libc::EINVAL])
            .during(|| format!("read the queueing discipline of {:?}", link.name))?;
        let found = echo.and_then(|echo| RootQueue::read(&echo));
        Ok(found.unwrap_or(RootQueue::Default))
    }

    /// Puts a token bucket at the link's root, or changes the one that is there.
    pub fn set_bucket(&self, link: &Link, bucket: TokenBucket) -> Result<()> {
        let mut message = message(link, TcHandle::ROOT, Some("tbf"));
        message.header.handle = BUCKET;
        message
            .attributes
            .push(TcAttribute::Options(bucket.options()));
        let flags = NLM_F_CREATE | NLM_F_REPLACE;
        self.socket
            .execute(&Request::new(libc::RTM_NEWQDISC, flags, &message))
            .during(|| format!("limit the rate of {:?}", link.name))
    }

    pub fn redirects(&self, link: &Link) -> Result<Vec<Redirect>> {
        let request = Request::new(libc::RTM_GETTFILTER, 0, &message(link, INGRESS, None));
        self.socket
            .dump(&request, Redirect::read)
            .during(|| format!("list the filters of {:?}", link.name))
    }

    /// Fails on a link that has a `clsact` discipline, whose programs the redirect would bypass.
    pub fn add_redirect(&self, link: &Link, target: &Link) -> Result<()> {
        const NEW: u16 = NLM_F_CREATE | NLM_F_EXCL;
        let mut discipline = message(link, TcHandle::INGRESS, Some("ingress"));
        discipline.header.handle = INGRESS;
        let mut filter = filter_message(link);
        filter
            .attributes
            .push(TcAttribute::Options(redirect_options(target)));
        let create = |kind, message| self.socket.execute(&Request::new(kind, NEW, message));
        create(libc::RTM_NEWQDISC, &discipline)
            .or_done(&[libc::EEXIST])
            .and_then(|()| create(libc::RTM_NEWTFILTER, &filter))
            .during(|| format!("redirect {:?} to {:?}", link.name, target.name))
    }

    pub fn remove_redirect(&self, link: &Link, redirect: Redirect) -> Result<()> {
        let mut message = filter_message(link);
        message.header.handle = redirect.handle.into();
        self.socket
            .execute(&Request::new(libc::RTM_DELTFILTER, 0, &message))
            .or_done(&[libc::ENOENT, libc::ENODEV])
            .during(|| format!("remove a filter of {:?}", link.name))
    }

    /// A discipline of another kind stays.
    pub fn remove_bucket(&self, link: &Link) -> Result<()> {
        self.remove_discipline(link, TcHandle::ROOT, "tbf")
    }

    /// Its filters go with it. A `clsact` discipline stays.
    pub fn remove_ingress(&self, link: &Link) -> Result<()> {
        self.remove_discipline(link, TcHandle::INGRESS, "ingress")
    }

    fn remove_discipline(&self, link: &Link, parent: TcHandle, kind: &str) -> Result<()> {
        let message = message(link, parent, Some(kind));
        self.socket
            .execute(&Request::new(libc::RTM_DELQDISC, 0, &message))
            // There is none, or it is of another kind.
            .or_done(&[libc::ENOENT, libc::EINVAL, libc::ENODEV])
            .during(|| format!("remove the {kind} queueing discipline of {:?}", link.name))
    }
}
