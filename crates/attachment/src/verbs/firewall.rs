use cni::{CniResult, LinkName, Target};
use ipnetwork::IpNetwork;
use kernel::{Family, subnet_of};
use netfilter::{
    Backend, ChainName, Flavour, Forwarding, IngressPolicy, Netfilter, Passage, Purpose,
};

use super::host_local::unavailable;
use crate::attachment::{Attachment, NOMAD_ALLOCATION};
use crate::pass::{Aim, Pass};
use crate::{Error, Host, Part, Result};

const NOMAD_ADMIN_CHAIN: &str = "NOMAD-ADMIN";

/// What `firewall` is asked for.
pub struct FirewallRequest {
    /// `None` leaves it to whether firewalld is running.
    pub use_firewalld: Option<bool>,
    pub zone: String,
    pub admin_chain: ChainName,
    pub policy: IngressPolicy,
}

impl FirewallRequest {
    fn require_named_firewalld(&self) -> Result<()> {
        if self.use_firewalld == Some(true) && !netfilter::firewalld_answers()? {
            return Err(Error::Refused(
                "firewalld is not running, or the system bus does not lead to it: start it, or set \
                 backend to iptables"
.into(),
            ));
        }
        Ok(())
    }

    /// The firewalld zone, if firewalld is to be used.
    fn zone_in_use(&self) -> Result<Option<String>> {
        let used = self
            .use_firewalld
            .map_or_else(netfilter::firewalld_answers, Ok)?;
        Ok(used.then(|| self.zone.clone()))
    }
}

impl Host {
    /// The record is not synced: after a power cut the rules are gone, and an ADD or a repair says
    /// it all again.
    pub fn add_forwarding(
        &self,
        target: &Target,
        request: &FirewallRequest,
        previous: &CniResult,
    ) -> Result<()> {
        let namespace = target.namespace()?;
        // Before a zone is recorded, which DEL could then neither see nor leave out.
        request.require_named_firewalld()?;
        self.add(target, Some(&namespace), Part::Forwarding, |attachment| {
            let wanted = attachment.admission(target, request, previous)?;
            // No look at the rules would find a source in a zone that is no longer named.
            if attachment.record.forwarding.as_ref().is_some_and(|old| {
                old.zone.is_some()
                    && (&old.zone, &old.addresses) != (&wanted.zone, &wanted.addresses)
            }) {
                attachment.remove_rules(&[Part::Forwarding], &Default::default(), &[])?;
            }
            attachment.record.forwarding = Some(wanted);
            attachment.save()?;
            attachment.converge(
                &mut Pass::new(Aim::Add, Some(&namespace)),
                &[Part::Forwarding],
            )
        })
    }

    pub fn check_forwarding(
        &self,
        target: &Target,
        request: &FirewallRequest,
        previous: &CniResult,
    ) -> Result<()> {
        self.check(
            target,
            Some(&target.namespace()?),
            Part::Forwarding,
            |attachment, _| {
                if attachment.record.forwarding.is_none() {
                    let mut presumed = attachment.admission(target, request, previous)?;
                    attachment.record.forwarding = Some(presumed.clone());
                    if let Some(Backend::Iptables(flavour)) =
                        attachment.inherited_backend(Purpose::Forward)?
                    {
                        presumed
                            .passages
                            .retain(|passage| passage.flavour == flavour);
                        attachment.record.forwarding = Some(presumed);
                    }
                }
                Ok(())
            },
        )
    }

    /// Fails with code 50 unless an ADD of `firewall` could succeed now.
    pub fn ready_for_firewall(&self, request: &FirewallRequest) -> Result<()> {
        self.ready_for_add(None, false)?;
        request.require_named_firewalld().map_err(unavailable)?;
        self.flavours(request.policy, &[Family::V4])
            .map(drop)
            .map_err(unavailable)
    }

    /// The host's flavour of iptables, and the other one if that filters too: a packet must pass
    /// both.
    fn flavours(&self, policy: IngressPolicy, families: &[Family]) -> Result<Vec<Flavour>> {
        let (netfilter, usual) = (self.netfilter()?, Flavour::of_host()?);
        if usual.is_none() && policy != IngressPolicy::Open {
            return Err(
                netfilter::Error::NoProgram("iptables, which ingressPolicy needs".into()).into(),
            );
        }
        let mut flavours = Vec::from_iter(usual);
        for flavour in Flavour::BOTH
            .into_iter()
            .filter(|&flavour| Some(flavour) != usual)
        {
            for &family in families {
                if !flavours.contains(&flavour)
                    && netfilter.filters_forwarding(flavour, family)?
                    && Netfilter::can_write(flavour, family).is_ok()
                {
                    flavours.push(flavour);
                }
            }
        }
        Ok(flavours)
    }
}

impl Attachment<'_> {
    fn admission(
        &self,
        target: &Target,
        request: &FirewallRequest,
        previous: &CniResult,
    ) -> Result<Forwarding> {
        let host = self.host;
        let ips: Vec<IpNetwork> = previous
            .ips
            .iter()
            .map(|ip| ip.address)
            .filter(|address| !address.ip().is_loopback())
            .collect();
        let bridge = previous
            .interfaces
            .first()
            .and_then(|first| LinkName::new(&first.name));
        if bridge.is_none() && request.policy != IngressPolicy::Open {
            return Err(Error::Refused("ingressPolicy needs a bridge as the first interface of prevResult: put firewall after bridge".into()));
        }
        let zone = request.zone_in_use()?;
        let families: Vec<_> = ips.iter().map(|ip| Family::of(ip.ip())).collect();
        let is_nomads = &*request.admin_chain == NOMAD_ADMIN_CHAIN
            || target.args.get(NOMAD_ALLOCATION).is_some();
        let mut passages = Vec::new();
        for flavour in host
            .flavours(request.policy, &families)?
            .into_iter()
            .filter(|_| zone.is_none() || request.policy != IngressPolicy::Open)
        {
            let old = self
                .record
                .forwarding
                .iter()
                .filter(|old| old.admin_chain == request.admin_chain)
                .flat_map(|old| &old.passages);
            let seen: Vec<_> = old
                .filter(|old| old.flavour == flavour)
                .flat_map(|old| old.admin_accepts.clone())
                .collect();
            let mut admin_accepts = Vec::new();
            if let Some(bridge) = bridge.as_ref().filter(|_| is_nomads && zone.is_none()) {
                for subnet in ips.iter().copied().map(subnet_of) {
                    if seen.contains(&subnet)
                        || host.netfilter()?.admin_accepts(
                            flavour,
                            &request.admin_chain,
                            bridge,
                            subnet,
                        )?
                    {
                        admin_accepts.push(subnet);
                    }
                }
            }
            passages.push(Passage {
                flavour,
                mark_bit: None,
                admin_accepts,
            });
        }
        let mut addresses: Vec<_> = ips.iter().map(|ip| ip.ip()).collect();
        addresses.sort_unstable();
        addresses.dedup();
        Ok(Forwarding {
            addresses,
            zone,
            admin_chain: request.admin_chain.clone(),
            passages,
            bridge,
            policy: request.policy,
        })
    }
}
