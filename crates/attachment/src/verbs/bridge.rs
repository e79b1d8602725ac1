use std::net::IpAddr;

use cni::{CniResult, Dns, Invocation, IpConfig, Target, Verb};
use ipam::{Range, Request};
use kernel::{BRIDGE_PORT_LIMIT, Family, Link, Mac, Namespace, Route};
use netfilter::{Nat, Purpose};

use super::host_local::unavailable;
use crate::attachment::{Attachment, NOMAD_ALLOCATION};

use crate::checkpoint::{addresses_of, refuse_other_addresses};
use crate::error::Failures;
use crate::host::Guarded;
use crate::pass::{Aim, Pass};
use crate::{BackendKind, BridgeSettings, Clues, Error, Host, Interface, Part, Result, witness};

/// Where a container's addresses come from.
pub enum Ipam {
    None,
    /// host-local, in this process.
    Local(Box<Request>),
    Delegated(Invocation),
}

/// What `bridge` is asked for.
pub struct BridgeRequest {
    pub settings: BridgeSettings,
    pub ipam: Ipam,
    pub mac: Option<Mac>,
    pub default_route: bool,
    pub masquerade: bool,
    pub masquerade_backend: Option<BackendKind>,
    /// Replaces IPAM's, unless it is empty.
    pub dns: Dns,
}

/// Nomad's built-in list, which has no plugin that changes a MAC.
const NOMAD_NETWORK: &str = "nomad";
/// The result lists the bridge, the host's end, and then the container's.
const CONTAINER_INDEX: usize = 2;

impl BridgeRequest {
    fn local(&self) -> Option<&Request> {
        if let Ipam::Local(request) = &self.ipam {
            Some(request)
        } else {
            None
        }
    }

    fn delegate(&self) -> Option<&Invocation> {
        if let Ipam::Delegated(plugin) = &self.ipam {
            Some(plugin)
        } else {
            None
        }
    }

    /// STATUS of a foreign IPAM plugin, if there is one.
    pub fn delegate_status(&self) -> Result<()> {
        let Some(plugin) = self.delegate() else {
            return Ok(());
        };
        plugin.locate().map_err(unavailable)?;
        Ok(plugin.call(Verb::Status, None, None)?)
    }

    fn clues(&self, previous: Option<&CniResult>) -> Clues {
        let lease_directory = self.local().map(|request| request.directory.clone());
        Clues {
            previous: previous.cloned(),
            lease_directory,
            bridge: Some(self.settings.bridge.clone()),
            ..Clues::default()
        }
    }

    /// Gives the interface what IPAM granted, with the gateways and default routes that the
    /// settings add.
    fn address(&self, interface: &mut Interface, granted: CniResult) {
        let complete = |ip: IpConfig| {
            let gateway = ip
                .gateway
                .or(self.settings.gateway.then(|| Range::first_host(ip.address)));
            IpConfig {
                gateway,
                interface: Some(CONTAINER_INDEX),
                ..ip
            }
        };
        (interface.ips, interface.routes) = (
            granted.ips.into_iter().map(complete).collect(),
            granted.routes,
        );
        interface.dns = if self.dns == Dns::default() {
            granted.dns
        } else {
            self.dns.clone()
        };
        for family in Family::BOTH.into_iter().filter(|_| self.default_route) {
            let Some(ip) = interface.ips.iter().find(|ip| family.has(ip.address.ip())) else {
                continue;
            };
            let is_default = |route: &&mut Route| {
                route.destination == family.everything() && route.table() == kernel::MAIN_TABLE
            };
            match interface.routes.iter_mut().find(is_default) {
                Some(route) => route.gateway = route.gateway.or(ip.gateway),
                None => interface
                    .routes
                    .push(Route::to(family.everything(), ip.gateway)),
            }
        }
    }
}

impl Interface {
    /// Takes over what the plugins after `bridge` changed, from the chain's final result.
    pub(crate) fn defer_to(&mut self, result: &CniResult, ifname: &str) {
        if let Some(mac) = result.inside(ifname).and_then(cni::Interface::ethernet) {
            (self.mac, self.mac_is_final) = (mac, true);
        }
        self.routes.retain(|route| {
            result
                .routes
                .iter()
                .any(|kept| kept.destination == route.destination)
        });
    }
}

impl Host {
    pub fn add_interface(&self, target: &Target, request: &BridgeRequest) -> Result<CniResult> {
        let namespace = target.namespace()?;
        let dns = request
            .local()
            .map(Request::dns)
            .transpose()?
            .unwrap_or_default();
        let _ipam = self.lock(Guarded::Ipam(&target.id.key()))?;
        self.take_over(target, request)?;
        self.add(target, Some(&namespace), Part::Interface, |attachment| {
            let mut pass = Pass::new(Aim::Add, Some(&namespace));
            let before = attachment.record.clone();
            let link = attachment.link()?;
            if link.is_none() {
                attachment.refuse_foreign_interface(&namespace)?;
            }
            let mut interface = attachment.design(request, link.as_ref(), Some(&namespace))?;
            interface.mac_is_final =
                target.id.network == NOMAD_NETWORK && target.args.get(NOMAD_ALLOCATION).is_some();
            attachment.record.placement.origin.witnessed = true;
            match &request.ipam {
                Ipam::None => attachment.record.leases = None,
                Ipam::Local(local) => {
                    let addresses = attachment.lease(local, true)?;
                    request.address(
                        &mut interface,
                        CniResult {
                            dns: dns.clone(),
                            ..local.outcome(&addresses)
                        },
                    );
                }
                Ipam::Delegated(plugin) => {
                    let granted = attachment.ask_delegate(
                        plugin,
                        &interface,
                        link.is_some(),
                        target,
                        &mut pass,
                    )?;
                    request.address(&mut interface, granted);
                }
            }
            attachment.record.interface = Some(interface.clone());
            attachment.commit()?;
            attachment.converge(&mut pass, &[Part::Interface])?;
            if request.delegate().is_none() {
                attachment.drop_old_leases(before.leases)?;
            }
            attachment.outcome(&interface, target)
        })
    }

    /// Makes the link that the reference plugins gave this attachment its witness, if there is one.
    fn take_over(&self, target: &Target, request: &BridgeRequest) -> Result<()> {
        let attachment = self.peek(&target.id).readable()?;
        let Some(local) = request
            .local()
            .filter(|_| attachment.record.interface.is_none())
        else {
            return Ok(());
        };
        let leased = attachment.leased_in(&local.directory)?;
        if !leased.is_empty()
            && attachment.link()?.is_none()
            && let Some(link) =
                self.inherited_link(&target.id.ifname, &request.clues(None), &leased, None)?
        {
            self.witness(&link, &target.id, &leased)?;
        }
        Ok(())
    }

    pub fn check_interface(
        &self,
        target: &Target,
        request: &BridgeRequest,
        previous: Option<&CniResult>,
    ) -> Result<()> {
        let (namespace, mut failures) = (target.namespace()?, Failures::default());
        failures.keep(self.check(
            target,
            Some(&namespace),
            Part::Interface,
            |attachment, pass| {
                match (&mut attachment.record.interface, previous) {
                    (Some(interface), Some(previous)) => {
                        let (given, recorded) =
                            (addresses_of(previous, target), interface.addresses());
                        if !recorded.iter().all(|address| given.contains(address)) {
                            refuse_other_addresses(&given, &recorded)?;
                        }
                        interface.defer_to(previous, &target.id.ifname);
                    }
                    (Some(_), None) => {}
                    (None, Some(previous)) => {
                        attachment.presume_interface(request, previous, pass)?
                    }
                    (None, None) => {
                        return Err(Error::Differences(vec![format!(
                            "{} has neither a journal nor a prevResult",
                            target.id
                        )]));
                    }
                }
                Ok(())
            },
        ));
        if let Some(plugin) = request.delegate() {
            let _ipam = self.lock(Guarded::Ipam(&target.id.key()))?;
            failures.keep(plugin.call(Verb::Check, Some(target), previous));
        }
        failures.into_result()
    }

    /// Fails with code 50 unless an ADD of `bridge` could succeed now.
    pub fn ready_for_bridge(&self, request: &BridgeRequest) -> Result<()> {
        self.ready_for_add(request.local(), true)?;
        if request.masquerade {
            self.usual_backend(request.masquerade_backend)
                .map_err(unavailable)?;
        }
        self.bridge_has_room(&request.settings.bridge)
            .map_err(unavailable)
    }

    /// Fails unless a port could be added to a bridge of this name.
    pub fn bridge_has_room(&self, name: &str) -> Result<()> {
        let Some(bridge) = self.stack.link_named(name)? else {
            return Ok(());
        };
        if !bridge.is_bridge() {
            return Err(Error::Refused(format!(
                "{name:?} already exists but is not a bridge: choose another name"
            )));
        }
        if self
            .stack
            .links()?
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
}

impl Attachment<'_> {
    /// The interface, still without addresses. Names and MACs are those that it had, wherever that
    /// can be known.
    fn design(
        &self,
        request: &BridgeRequest,
        link: Option<&Link>,
        namespace: Option<&Namespace>,
    ) -> Result<Interface> {
        let (stack, old) = (&self.host.stack, self.record.interface.as_ref());
        let inside = match link.zip(namespace) {
            Some((link, namespace)) if self.host.leads_into(link, namespace)? => {
                namespace.route_socket().link_at(link.peer)?
            }
            _ => None,
        };
        let mac = request
            .mac
            .or(old.map(|old| old.mac))
            .or(inside.map(|inside| inside.mac));
        let bridge = stack
            .link_named(&request.settings.bridge)?
            .map(|bridge| bridge.mac)
            .filter(|mac| mac.is_assignable());
        let same_bridge = old.filter(|old| old.settings.bridge == request.settings.bridge);
        Ok(Interface {
            settings: request.settings.clone(),
            masquerade: request
                .masquerade
                .then(|| {
                    self.host
                        .backend_for(Nat::Masquerade, request.masquerade_backend)
                })
                .transpose()?,
            bridge_mac: bridge
                .or(same_bridge.map(|old| old.bridge_mac))
                .unwrap_or_else(Mac::random),
            host_name: link.map_or_else(|| self.free_host_name(), |link| Ok(link.name.clone()))?,
            host_mac: link
                .map(|link| link.mac)
                .or(old.map(|old| old.host_mac))
                .unwrap_or(witness::host_mac(&self.key)),
            mac: mac.unwrap_or_else(Mac::random),
            mac_is_final: false,
            ips: Vec::new(),
            routes: Vec::new(),
            dns: request.dns.clone(),
            ipam: request.delegate().cloned(),
        })
    }

    fn free_host_name(&self) -> Result<String> {
        let old = self
            .record
            .interface
            .as_ref()
            .map(|old| old.host_name.clone());
        for name in old
            .into_iter()
            .chain((0..16).map(|attempt| witness::host_name(&self.key, attempt)))
        {
            if self.host.stack.link_named(&name)?.is_none() {
                return Ok(name);
            }
        }
        Err(Error::Refused(format!(
            "every host interface name for {} is taken",
            self.record.id
        )))
    }

    fn outcome(&self, interface: &Interface, target: &Target) -> Result<CniResult> {
        let entry = |name: &str, mac: Mac| cni::Interface {
            name: name.into(),
            mac: Some(mac.to_string()),
            ..Default::default()
        };
        let on_host = |name: &str| {
            Ok::<_, Error>(
                self.host
                    .stack
                    .link_named(name)?
                    .map(|link| entry(name, link.mac)),
            )
        };
        let mut interfaces = vec![
            on_host(&interface.settings.bridge)?
                .unwrap_or(entry(&interface.settings.bridge, interface.bridge_mac)),
            entry(&interface.host_name, interface.host_mac),
            cni::Interface {
                sandbox: Some(target.sandbox.clone()),
                ..entry(&target.id.ifname, interface.mac)
            },
        ];
        if let Some(name) = interface
            .settings
            .vlan_gateway()
            .filter(|_| !interface.ips.is_empty())
        {
            interfaces.extend(on_host(&name)?);
        }
        Ok(CniResult {
            interfaces,
            ips: interface.ips.clone(),
            routes: interface.routes.clone(),
            dns: interface.dns.clone(),
        })
    }

    /// Without a record, the interface is what the configuration and `prevResult` describe.
    fn presume_interface(
        &mut self,
        request: &BridgeRequest,
        previous: &CniResult,
        pass: &mut Pass,
    ) -> Result<()> {
        let ifname = self.record.id.ifname.clone();
        if let Some(local) = request.local() {
            self.presume_leases(local, Some(previous))?;
        }
        let mut link = self.link()?;
        if link.is_none() {
            let leased: Vec<IpAddr> = if self.holds_a_lease()? {
                self.record.addresses()
            } else {
                Vec::new()
            };
            link = self.host.inherited_link(
                &ifname,
                &request.clues(Some(previous)),
                &leased,
                pass.namespace,
            )?;
            pass.inherited_link.clone_from(&link);
        }
        let mut interface = self.design(request, link.as_ref(), pass.namespace)?;
        let named = previous
            .interfaces
            .get(CONTAINER_INDEX - 1)
            .filter(|named| link.is_none() && cni::LinkName::new(&named.name).is_some());
        if let Some(named) = named {
            (interface.host_name, interface.host_mac) = (
                named.name.clone(),
                named.ethernet().unwrap_or(interface.host_mac),
            );
        }
        interface.ips = previous.ips_of(&ifname).copied().collect();
        (interface.routes, interface.dns) = (previous.routes.clone(), previous.dns.clone());
        interface.defer_to(previous, &ifname);
        if let Some(backend) = &mut interface.masquerade {
            *backend = self
                .inherited_backend(Purpose::Masquerade)?
                .unwrap_or(*backend);
        }
        self.record.interface = Some(interface);
        Ok(())
    }
}
