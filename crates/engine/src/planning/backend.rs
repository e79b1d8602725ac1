//! Where an attachment's rules go.

use kernel::Family;
use model::BackendKind;
use netfilter::{Backend, Flavour, Netfilter};

use crate::{Host, Result};

/// The back end that the list or else the settings name. With none named it is the reference's:
/// iptables where that works, since other programs read those chains and put their rules ahead of them.
pub(crate) fn for_nat(host: &Host, configured: Option<BackendKind>) -> Result<Backend> {
    choose(host, configured, Flavour::in_working_order)
}

/// Fails if there could be none. It does not try iptables-legacy, which would make a table.
pub(crate) fn require_one(host: &Host, configured: Option<BackendKind>) -> Result<()> {
    let installed = || Flavour::of_host()?.ok_or(netfilter::Error::NoProgram("iptables".into()));
    choose(host, configured, installed).map(drop)
}

fn choose(
    host: &Host,
    configured: Option<BackendKind>,
    iptables: fn() -> netfilter::Result<Flavour>,
) -> Result<Backend> {
    let kind = configured.or(host.settings.backend);
    if kind == Some(BackendKind::Nftables) {
        return Ok(Backend::Nftables);
    }
    match iptables() {
        Ok(flavour) => Ok(Backend::Iptables(flavour)),
        Err(error)
            if error.is_a_programs() && kind.is_none() && host.netfilter()?.has_nftables() =>
        {
            Ok(Backend::Nftables)
        }
        Err(error) => Err(error.into()),
    }
}

/// The host's flavour of iptables, and the other one if that filters too: a packet must pass both.
pub(crate) fn forwarding_flavours(host: &Host, families: &[Family]) -> Result<Vec<Flavour>> {
    let mut flavours = Vec::from_iter(host.iptables()?);
    for flavour in Flavour::BOTH {
        for &family in families {
            if !flavours.contains(&flavour)
                && host.netfilter()?.filters_forwarding(flavour, family)?
                && Netfilter::can_write(flavour, family).is_ok()
            {
                flavours.push(flavour);
            }
        }
    }
    Ok(flavours)
}
