//! Where an attachment's rules go.

use kernel::Family;
use model::BackendKind;
use netfilter::{Backend, Flavour, Nat, Netfilter};

use crate::{Host, Result};

/// The back end that the list or else the settings name, or else the usual one.
pub(crate) fn usual(host: &Host, configured: Option<BackendKind>) -> Result<Backend> {
    let is_nftables = match configured.or(host.settings.backend) {
        Some(kind) => kind == BackendKind::Nftables,
        None => host.netfilter()?.has_nftables(),
    };
    if is_nftables {
        return Ok(Backend::Nftables);
    }
    let flavour = Flavour::of_host()?.ok_or(netfilter::Error::NoProgram("iptables".into()))?;
    Ok(Backend::Iptables(flavour))
}

/// The back end for new rules. With none named, that is iptables if the operator's rules there exempt
/// traffic from this kind of NAT: an exemption holds only within its own table.
pub(crate) fn for_nat(host: &Host, nat: Nat, configured: Option<BackendKind>) -> Result<Backend> {
    if configured.or(host.settings.backend).is_none() {
        let exempting = if nat == Nat::Ports && has_local_services(host)? {
            Flavour::of_host()?
        } else {
            host.netfilter()?.exempting_flavour(nat)?
        };
        if let Some(flavour) = exempting {
            return Ok(Backend::Iptables(flavour));
        }
    }
    usual(host, configured)
}

/// In IPVS mode, kube-proxy makes every service's address a local one, and exempts them all in
/// iptables. A port in nftables would take that port of every service.
pub fn has_local_services(host: &Host) -> Result<bool> {
    Ok(host.socket.link_named("kube-ipvs0")?.is_some())
}

/// The host's flavour of iptables, and the other one if that filters too: a packet must pass both.
pub(crate) fn forwarding_flavours(host: &Host, families: &[Family]) -> Result<Vec<Flavour>> {
    let mut flavours = Vec::from_iter(Flavour::of_host()?);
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
