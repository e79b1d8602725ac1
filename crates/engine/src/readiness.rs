//! STATUS. A runtime takes its node out of service when that fails, or stops sending DEL. So for a
//! runtime it judges only the list, and only for `doctor` the state of the host.

use cni::{Code, Config, Invocation, Verb};
use ipam::{LeaseDirectory, RangeSet};
use journal::Store;
use kernel::BRIDGE_PORT_LIMIT;
use model::{Definition, Ipam, Need, Part, Plugin};
use netfilter::Flavour;

use crate::leases::{self, Links};
use crate::{Error, Host, Result, backend};

pub fn status(host: &Host, definition: &Definition, config: &Config) -> Result<()> {
    let read = |config: &Config| Ok(((definition.read)(config, None)?, (definition.hints)(config)));
    let overrides = &host.settings.overrides;
    let (plugin, hints) = if host.settings.is_diagnosing {
        overrides.read(definition.name, config, read)?
    } else {
        overrides.read_leniently(definition.name, config, read)?
    };
    if host.settings.is_diagnosing && definition.part != Part::Loopback {
        could_add(host, &*plugin, Links::of(&hints)).map_err(unavailable)?;
    }
    match plugin.ipam() {
        // `doctor` asks in the newest version whatever the list's is, and the delegate may be older.
        Ipam::External(ipam) if host.settings.is_diagnosing => {
            ipam.locate().map(drop).map_err(unavailable)
        }
        Ipam::External(ipam) => status_of(ipam),
        Ipam::None | Ipam::Leases(_) | Ipam::Fixed(_) => Ok(()),
    }
}

pub(crate) fn status_of(plugin: &Invocation) -> Result<()> {
    plugin.locate().map_err(unavailable)?;
    Ok(plugin.call(Verb::Status, None, None, &[])?)
}

/// STATUS has one code for every reason.
fn unavailable(error: impl std::fmt::Display) -> Error {
    Code::UNAVAILABLE.because(error).into()
}

/// Fails unless a journal could be written.
pub fn can_record(host: &Host) -> Result<()> {
    Ok(Store::probe(host.store.root())?)
}

pub fn full_range(set: &RangeSet) -> Error {
    Error::Refused(format!(
        "no IP addresses available in range set {set}: live containers hold them all"
    ))
}

fn could_add(host: &Host, plugin: &dyn Plugin, links: Links) -> Result<()> {
    can_record(host)?;
    if let Ipam::Leases(request) = plugin.ipam() {
        Store::probe(&request.directory)?;
        request.dns()?;
        let directory = LeaseDirectory::new(&request.directory);
        for set in &request.sets {
            if !set.is_for_one_container() && !leases::has_room(host, &directory, set, links)? {
                return Err(full_range(set));
            }
        }
    }
    plugin
        .needs()
        .iter()
        .try_for_each(|need| require(host, need))
}

pub(crate) fn require(host: &Host, need: &Need) -> Result<()> {
    match need {
        Need::Nat(configured) => backend::require_one(host, *configured),
        Need::PortOn(bridge) => bridge_has_room(host, bridge),
        Need::Parent(name) if host.socket.link_called(name)?.is_none() => Err(Error::Refused(
            format!("the link {name:?}, on which the interface is to be stacked, is missing"),
        )),
        Need::Firewalld if !netfilter::firewalld_answers()? => Err(Error::Refused(
            "firewalld is not running, or the system bus does not lead to it: start it, or set \
             backend to iptables"
                .into(),
        )),
        Need::Iptables(why) if Flavour::of_host()?.is_none() => {
            Err(netfilter::Error::NoProgram(format!("iptables, which {why} needs")).into())
        }
        Need::Parent(_) | Need::Firewalld | Need::Iptables(_) => Ok(()),
    }
}

/// Fails unless a port could be added to a bridge of this name.
pub fn bridge_has_room(host: &Host, name: &str) -> Result<()> {
    let Some(bridge) = host.socket.link_named(name)? else {
        return Ok(());
    };
    if !bridge.is_bridge() {
        return Err(Error::Refused(format!(
            "{name:?} already exists but is not a bridge: choose another name"
        )));
    }
    let links = host.socket.links()?;
    if links
        .iter()
        .filter(|link| link.master == Some(bridge.index))
        .count()
        >= BRIDGE_PORT_LIMIT
    {
        return Err(Error::Refused(format!(
            "the bridge {name:?} is full: it holds at most {BRIDGE_PORT_LIMIT} ports"
        )));
    }
    Ok(())
}
