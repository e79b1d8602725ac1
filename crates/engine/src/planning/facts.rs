//! The answers to a plan's questions about the host.

use std::path::Path;

use cni::{CniResult, LinkName, Target};
use ipnetwork::IpNetwork;
use kernel::sysctl::Reading;
use kernel::{Family, Link, Mac, Namespace, Route, RouteSocket, RoutingRule};
use model::{
    BackendKind, Edit, Facts, HostFacts, LinkId, LinkSetting, Need, Part, Record, Side, Spec,
    Wiring,
};
use netfilter::{Backend, Flavour, Plan, Purpose};

use crate::attachment::finder::{Adoption, Finder};
use crate::attachment::{Attachment, tags};
use crate::host::notes;
use crate::planning::request::Request;
use crate::planning::survey::Survey;
use crate::planning::{backend, needs};
use crate::resources::backup::Backup;
use crate::resources::{ifb, rules};
use crate::{Error, Result};

pub(crate) struct Lookup<'a, 'h> {
    pub attachment: &'a Attachment<'a>,
    /// The attachment's, with any steps that have been planned and not yet applied.
    pub record: &'a Record,
    pub request: &'a Request,
    pub target: &'a Target,
    pub namespace: Option<&'a Namespace>,
    /// For a plugin that has no edits in the record, and may have things on the host all the same.
    pub adoption: Option<&'a Adoption>,
    /// Without one, each question about the rules reads them anew.
    pub survey: Option<&'a Survey<'h>>,
}

impl<'l> Lookup<'l, '_> {
    pub fn new(
        attachment: &'l Attachment,
        request: &'l Request,
        target: &'l Target,
        namespace: Option<&'l Namespace>,
    ) -> Self {
        Self {
            attachment,
            record: &attachment.record,
            request,
            target,
            namespace,
            adoption: None,
            survey: None,
        }
    }

    pub fn plan(&self, granted: Option<&CniResult>) -> Result<Vec<Edit>> {
        let spec = self.record.spec();
        Ok(self.request.plugin.plan(&self.facts(&spec, granted))?)
    }

    pub fn result(&self, granted: Option<&CniResult>) -> Result<CniResult> {
        let spec = self.record.spec();
        let mut result = self.request.plugin.result(&self.facts(&spec, granted))?;
        let interfaces = result
            .interfaces
            .iter_mut()
            .filter(|_| self.request.reports_mtus);
        for interface in interfaces {
            let side = match &interface.sandbox {
                None => Side::Host,
                Some(sandbox) if *sandbox == self.target.sandbox => Side::Container,
                Some(_) => continue,
            };
            // An earlier plugin's interface is only kept true.
            if self.request.part == Part::Interface || interface.mtu.is_some() {
                let link = self.socket_on(side)?.link_named(&interface.name)?;
                interface.mtu = link.map(|link| link.mtu).or(interface.mtu);
            }
        }
        Ok(result)
    }

    pub fn revise(&self) -> Option<Vec<Edit>> {
        let spec = Spec::of(self.request.edits_in(self.record));
        self.request.plugin.revise(&self.facts(&spec, None))
    }

    fn facts<'a>(&'a self, spec: &'a Spec, granted: Option<&'a CniResult>) -> Facts<'a> {
        Facts {
            target: self.target,
            previous: self.request.previous(),
            granted,
            former_mac: (self.attachment.record.own_mac.as_ref().map(|own| own.mac))
                .or(self.request.former_mac),
            spec,
            host: self,
        }
    }

    fn finder<'a>(&'a self, spec: &'a Spec) -> Finder<'a> {
        Finder {
            attachment: self.attachment,
            spec,
            namespace: self.namespace,
            adoption: self.adoption,
        }
    }

    fn namespace(&self) -> Result<&Namespace> {
        let refusal = || Error::Refused(format!("{:?} is no namespace", self.target.sandbox));
        self.namespace.ok_or_else(refusal)
    }

    pub fn socket_on(&self, side: Side) -> Result<&RouteSocket> {
        Ok(match side {
            Side::Host => &self.attachment.host.socket,
            Side::Container => self.namespace()?.route_socket(),
        })
    }

    pub fn find_link(&self, id: &LinkId) -> Result<Option<Link>> {
        self.finder(&self.record.spec()).present(id)
    }

    /// What `list` finds on a link, in both families.
    fn both_families<T>(
        &self,
        id: &LinkId,
        list: fn(&RouteSocket, &Link, Family) -> kernel::Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        if let Some(link) = self.find_link(id)? {
            for family in Family::BOTH {
                found.extend(list(self.socket_on(id.side())?, &link, family)?);
            }
        }
        Ok(found)
    }

    /// A result names the host's end just before the container's.
    fn host_end_in_result(&self) -> Option<&cni::Interface> {
        let interfaces = &self.adoption.and(self.request.previous())?.interfaces;
        let is_inside =
            |one: &cni::Interface| one.sandbox.is_some() && one.name == self.target.id.ifname;
        let inside = interfaces.iter().position(is_inside)?;
        let named = interfaces.get(inside.checked_sub(1)?)?;
        let name = LinkName::new(&named.name)?;
        let is_the_bridge = self.request.hints.wiring == Some(Wiring::Bridge(name));
        (named.sandbox.is_none() && !is_the_bridge).then_some(named)
    }

    fn choose_host_end(&self) -> Result<(String, Mac)> {
        const ATTEMPTS: u32 = 16;
        if let Some(link) = self.finder(&Spec::default()).own_host_end()? {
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
        self.ask_rules(|plan| plan.backend_holding(&owner, purpose))
    }

    fn ask_rules<T>(&self, question: impl FnOnce(&mut Plan) -> netfilter::Result<T>) -> Result<T> {
        match self.survey {
            Some(survey) => survey.ask(question),
            None => Survey::new(self.attachment.host).ask(question),
        }
    }

    /// Where a running container has its NAT. A repeated ADD that names no back end leaves it there.
    fn backend_in_use(&self, purpose: Purpose) -> Result<Option<Backend>> {
        match self.attachment.record.nat_backend(purpose) {
            Some(recorded) if self.find_link(&LinkId::Container)?.is_some() => Ok(Some(recorded)),
            _ => Ok(None),
        }
    }
}

impl HostFacts for Lookup<'_, '_> {
    fn link(&self, id: &LinkId) -> cni::Result<Option<Link>> {
        Ok(self.find_link(id)?)
    }

    fn addresses(&self, id: &LinkId) -> cni::Result<Vec<IpNetwork>> {
        Ok(self.both_families(id, RouteSocket::addresses_on)?)
    }

    fn routes(&self, id: &LinkId) -> cni::Result<Vec<Route>> {
        Ok(self.both_families(id, RouteSocket::routes)?)
    }

    fn routing_rules(&self) -> cni::Result<Vec<RoutingRule>> {
        Ok(self.socket_on(Side::Container)?.routing_rules()?)
    }

    fn links_in_container(&self) -> cni::Result<Vec<Link>> {
        Ok(self.socket_on(Side::Container)?.links()?)
    }

    fn sysctl(&self, path: &str) -> cni::Result<Reading> {
        Ok(self.namespace()?.read_sysctl(path)?)
    }

    fn file(&self, path: &Path) -> cni::Result<Option<String>> {
        Ok(notes::read_if_there(path)?)
    }

    fn backup(&self, directory: &Path) -> cni::Result<Vec<LinkSetting>> {
        Ok(Backup::of(directory, &self.target.id).read()?)
    }

    fn link_called(&self, side: Side, name: &str) -> cni::Result<Option<Link>> {
        Ok(self.socket_on(side)?.link_called(name)?)
    }

    fn usual_parent(&self, side: Side) -> cni::Result<Option<Link>> {
        let socket = self.socket_on(side)?;
        Ok(match self.find_link(&LinkId::Container)? {
            Some(link) if link.stacking.is_some() => socket.link_at(link.peer)?,
            _ => socket.link_of_default_route()?,
        })
    }

    fn ifb(&self) -> cni::Result<(String, Mac)> {
        Ok(ifb::choose(self.attachment.host, &self.target.id)?)
    }

    fn host_end(&self) -> cni::Result<(String, Mac)> {
        Ok(self.choose_host_end()?)
    }

    fn random_mac(&self) -> Mac {
        Mac::random()
    }

    fn backend(&self, purpose: Purpose, configured: Option<BackendKind>) -> cni::Result<Backend> {
        let host = self.attachment.host;
        let mut present = self.adopted_backend(purpose)?;
        if present.is_none() && configured.or(host.settings.backend).is_none() {
            present = self.backend_in_use(purpose)?;
        }
        Ok(present.map_or_else(|| backend::for_nat(host, configured), Ok)?)
    }

    fn require(&self, need: &Need) -> cni::Result<()> {
        Ok(needs::require(self.attachment.host, need)?)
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
        Ok(self.ask_rules(|plan| plan.admin_accepts(flavour, chain, bridge, subnet))?)
    }
}
