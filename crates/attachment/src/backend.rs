//! Where an attachment's NAT goes.

use netfilter::{Backend, Flavour, Nat, Purpose};

use crate::attachment::Attachment;
use crate::{BackendKind, Host, Result, settings};

impl Host {
    /// The back end that the list or else the environment names, or else the usual one.
    pub fn usual_backend(&self, configured: Option<BackendKind>) -> Result<Backend> {
        let kind = match configured.or_else(settings::backend) {
            Some(kind) => kind,
            None if self.netfilter()?.has_nftables() => BackendKind::Nftables,
            None => BackendKind::Iptables,
        };
        Ok(match kind {
            BackendKind::Nftables => Backend::Nftables,
            BackendKind::Iptables => Backend::Iptables(
                Flavour::of_host()?.ok_or(netfilter::Error::NoProgram("iptables".into()))?,
            ),
        })
    }

    /// The back end for new rules. With none named, that is iptables if the operator's rules there
    /// exempt traffic from this kind of NAT: an exemption holds only within its own table.
    pub fn backend_for(&self, nat: Nat, configured: Option<BackendKind>) -> Result<Backend> {
        if configured.or_else(settings::backend).is_none() {
            let exempting = match nat == Nat::Ports && self.has_local_services()? {
                true => Flavour::of_host()?,
                false => self.netfilter()?.exempting_flavour(nat)?,
            };
            if let Some(flavour) = exempting {
                return Ok(Backend::Iptables(flavour));
            }
        }
        self.usual_backend(configured)
    }

    /// In IPVS mode, kube-proxy makes every service's address a local one, and exempts them all in
    /// iptables. A port in nftables would take that port of every service.
    pub fn has_local_services(&self) -> Result<bool> {
        Ok(self.stack.link_named("kube-ipvs0")?.is_some())
    }
}

impl Attachment<'_> {
    /// For an attachment with no record. Rules stay where they are found: moving them would disturb
    /// what works.
    pub fn inherited_backend(&self, purpose: Purpose) -> Result<Option<Backend>> {
        let mut plan = self.host.netfilter()?.plan()?;
        Ok(plan.backend_holding(&self.owner(), purpose)?)
    }
}
