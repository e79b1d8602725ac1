//! The answers to a plan's questions about the host.

use cni::{CniResult, LinkName, Target};
use ipnetwork::IpNetwork;
use kernel::{Family, LOOPBACK_INDEX, Link, Mac, Namespace, RouteSocket};
use model::{BackendKind, Edit, Facts, HostFacts, LinkId, Need, Spec};
use netfilter::{Backend, Flavour, Nat, Purpose};

use crate::adoption::Adoption;
use crate::attachment::Attachment;
use crate::request::Request;
use crate::{Error, Result, backend, liveness, readiness, rules, tags};

pub(crate) struct Lookup<'a> {
    pub attachment: &'a Attachment<'a>,
    pub request: &'a Request,
    pub target: &'a Target,
    pub namespace: Option<&'a Namespace>,
    /// For a plugin that has no edits in the record, and may have things on the host all the same.
    pub adoption: Option<&'a Adoption>,
}

impl Lookup<'_> {
    pub fn plan(&self, granted: Option<&CniResult>) -> Result<Vec<Edit>> {
        let spec = self.attachment.record.spec();
        Ok(self.request.plugin.plan(&self.facts(&spec, granted))?)
    }

    pub fn result(&self, granted: Option<&CniResult>) -> Result<CniResult> {
        let spec = self.attachment.record.spec();
        Ok(self.request.plugin.result(&self.facts(&spec, granted))?)
    }

    pub fn revise(&self) -> Option<Vec<Edit>> {
        let spec = self.attachment.record.spec();
        self.request.plugin.revise(&self.facts(&spec, None))
    }

    fn facts<'a>(&'a self, spec: &'a Spec, granted: Option<&'a CniResult>) -> Facts<'a> {
        Facts {
            target: self.target,
            previous: self.request.previous(),
            granted,
            spec,
            host: self,
        }
    }

    fn host_link(&self) -> Result<Option<Link>> {
        let adopted = || self.adoption?.link.clone();
        Ok(self.attachment.link()?.or_else(adopted))
    }

    fn socket_of(&self, id: &LinkId) -> Option<&RouteSocket> {
        if id.is_in_container() {
            self.namespace.map(Namespace::route_socket)
        } else {
            Some(&self.attachment.host.socket)
        }
    }

    fn find_link(&self, id: &LinkId) -> Result<Option<Link>> {
        let host = self.attachment.host;
        Ok(match (id, self.namespace) {
            (LinkId::Shared(name), _) => host.socket.link_named(name)?,
            (LinkId::PeerOf(name), _) => match host.socket.link_named(name)? {
                Some(link) => host.socket.link_at(link.peer)?,
                None => None,
            },
            (LinkId::HostEnd, _) => self.host_link()?,
            (LinkId::Container, Some(namespace)) => match self.host_link()? {
                Some(link) => liveness::inner_end(host, &link, namespace)?,
                None => namespace
                    .route_socket()
                    .link_named(&self.target.id.ifname)?,
            },
            (LinkId::Loopback, Some(namespace)) => {
                namespace.route_socket().link_at(LOOPBACK_INDEX)?
            }
            (LinkId::Container | LinkId::Loopback, None) => None,
        })
    }

    /// A result names the host's end just before the container's.
    fn host_end_in_result(&self) -> Option<&cni::Interface> {
        let interfaces = &self.adoption.and(self.request.previous())?.interfaces;
        let is_inside =
            |one: &cni::Interface| one.sandbox.is_some() && one.name == self.target.id.ifname;
        let inside = interfaces.iter().position(is_inside)?;
        let named = interfaces.get(inside.checked_sub(1)?)?;
        let name = LinkName::new(&named.name)?;
        (named.sandbox.is_none() && Some(name) != self.request.hints.bridge).then_some(named)
    }

    fn choose_host_end(&self) -> Result<(String, Mac)> {
        const ATTEMPTS: u32 = 16;
        if let Some(link) = self.host_link()? {
            return Ok((link.name, link.mac));
        }
        let Attachment {
            host, key, record, ..
        } = self.attachment;
        let recorded = record.host_end();
        let mac = recorded.map_or_else(|| tags::host_mac(key), |(_, mac)| mac);
        if let Some(named) = self.host_end_in_result() {
            return Ok((named.name.clone(), named.ethernet().unwrap_or(mac)));
        }
        let fresh = (0..ATTEMPTS).map(|attempt| tags::host_name(key, attempt));
        for name in recorded
            .map(|(name, _)| name.to_owned())
            .into_iter()
            .chain(fresh)
        {
            if host.socket.link_named(&name)?.is_none() {
                return Ok((name, mac));
            }
        }
        Err(Error::Refused(format!(
            "every host interface name for {} is taken",
            record.id
        )))
    }

    /// An adopted attachment's rules stay where they are found: moving them would disturb what works.
    fn adopted_backend(&self, purpose: Purpose) -> Result<Option<Backend>> {
        if self.adoption.is_none() {
            return Ok(None);
        }
        let mut owner = rules::owner(&self.attachment.record);
        owner
            .addresses
            .extend(self.request.hints.previous_addresses());
        let mut plan = self.attachment.host.netfilter()?.plan()?;
        Ok(plan.backend_holding(&owner, purpose)?)
    }
}

impl HostFacts for Lookup<'_> {
    fn link(&self, id: &LinkId) -> cni::Result<Option<Link>> {
        Ok(self.find_link(id)?)
    }

    fn addresses(&self, id: &LinkId) -> cni::Result<Vec<IpNetwork>> {
        let mut addresses = Vec::new();
        if let Some((link, socket)) = self.find_link(id)?.zip(self.socket_of(id)) {
            for family in Family::BOTH {
                addresses.extend(socket.addresses_on(&link, family)?);
            }
        }
        Ok(addresses)
    }

    fn host_end(&self) -> cni::Result<(String, Mac)> {
        Ok(self.choose_host_end()?)
    }

    fn random_mac(&self) -> Mac {
        Mac::random()
    }

    fn backend(&self, nat: Nat, configured: Option<BackendKind>) -> cni::Result<Backend> {
        let purpose = match nat {
            Nat::Masquerade => Purpose::Masquerade,
            Nat::Ports => Purpose::Ports,
        };
        Ok(match self.adopted_backend(purpose)? {
            Some(backend) => backend,
            None => backend::for_nat(self.attachment.host, nat, configured)?,
        })
    }

    fn require(&self, need: &Need) -> cni::Result<()> {
        Ok(readiness::require(self.attachment.host, need)?)
    }

    fn firewalld_answers(&self) -> cni::Result<bool> {
        Ok(netfilter::firewalld_answers().map_err(Error::from)?)
    }

    fn iptables_flavours(&self, families: &[Family]) -> cni::Result<Vec<Flavour>> {
        let mut flavours = backend::forwarding_flavours(self.attachment.host, families)?;
        if let Some(Backend::Iptables(found)) = self.adopted_backend(Purpose::Forward)? {
            flavours.retain(|&flavour| flavour == found);
        }
        Ok(flavours)
    }

    fn chain_accepts(
        &self,
        flavour: Flavour,
        chain: &str,
        bridge: &str,
        subnet: IpNetwork,
    ) -> cni::Result<bool> {
        let netfilter = self.attachment.host.netfilter()?;
        Ok(netfilter
            .admin_accepts(flavour, chain, bridge, subnet)
            .map_err(Error::from)?)
    }
}
