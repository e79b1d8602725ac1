//! Whether the host has what a plugin needs.

use kernel::BRIDGE_PORT_LIMIT;
use model::Need;
use netfilter::Flavour;

use crate::planning::backend;
use crate::{Error, Host, Result};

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
