//! Undoing what later plugins did to an interface.

use kernel::sysctl::{Reading, Setting};
use kernel::{Link, Namespace, Precedence};
use model::{LinkId, Part, SourceRouting, Spec, Sysctl, Tables};

use super::Removal;
use crate::attachment::Attachment;
use crate::error::best_effort;
use crate::finder::Finder;
use crate::resources::backup::Backup;
use crate::resources::{ifb, overrides};
use crate::{Result, liveness, tags};

/// The adjustments of one attachment.
pub(super) struct Undoing<'a> {
    pub attachment: &'a Attachment<'a>,
    pub spec: &'a Spec,
    pub removal: &'a Removal,
    /// `None` if it has gone, and all in it with it.
    pub namespace: Option<&'a Namespace>,
}

/// Whether undoing some of `parts` has anything to do in the container.
pub(super) fn need_namespace(spec: &Spec, parts: &[Part], removal: &Removal) -> bool {
    let hints = &removal.hints;
    parts.iter().any(|part| match part {
        Part::Overrides => spec.overrides.is_some() || hints.backup_directory.is_some(),
        Part::RateLimits => spec.rate_limits.is_some(),
        Part::SourceRouting => spec.source_routing.is_some() || hints.source_tables.is_some(),
        _ => false,
    })
}

impl Undoing<'_> {
    pub fn undo(&self, part: Part) -> Result<()> {
        match (part, self.namespace) {
            (Part::Overrides, _) => self.overrides(),
            (Part::RateLimits, _) => self.rate_limits(),
            (Part::SourceRouting, Some(namespace)) => match &self.spec.source_routing {
                Some(routing) => self.source_routing(routing, namespace),
                None => self.unrecorded_source_routing(namespace),
            },
            _ => Ok(()),
        }
    }

    fn link(&self, id: &LinkId) -> Result<Option<Link>> {
        let finder = Finder {
            attachment: self.attachment,
            spec: self.spec,
            namespace: self.namespace,
            adoption: None,
        };
        finder.present(id)
    }

    /// A value that cannot be put back must not keep the rest of the list from its DEL.
    fn overrides(&self) -> Result<()> {
        let recorded = self.spec.overrides.as_ref();
        let directory = recorded.map(|one| &one.backup_directory);
        let Some(directory) = directory.or(self.removal.hints.backup_directory.as_ref()) else {
            return Ok(());
        };
        let backup = Backup::of(directory, &self.attachment.record.id);
        if let Some(namespace) = self.namespace {
            let link = self.link(&LinkId::Container)?;
            if let Some(recorded) = recorded {
                self.sysctls(&recorded.sysctls, link.as_ref(), namespace)?;
            }
            let replaced = match recorded {
                Some(recorded) => recorded.replaced.clone(),
                None => best_effort(backup.read()).unwrap_or_default(),
            };
            for (link, setting) in link.iter().cycle().zip(replaced) {
                if setting.on(link) != setting {
                    best_effort(overrides::set(namespace.route_socket(), link, setting));
                }
            }
        }
        best_effort(backup.remove());
        Ok(())
    }

    /// They stay while another network serves the container, which may have asked for the same.
    fn sysctls(&self, all: &[Sysctl], own: Option<&Link>, namespace: &Namespace) -> Result<()> {
        if all.is_empty() {
            return Ok(());
        }
        let is_another = |link: &Link| Some(link.index) != own.map(|own| own.index);
        let links = namespace.route_socket().links()?;
        if !self.removal.is_rollback && links.iter().any(|one| one.is_in_use() && is_another(one)) {
            return Ok(());
        }
        for sysctl in all {
            if let Some(replaced) = &sysctl.replaced
                && let Reading::Value(actual) = namespace.read_sysctl(&sysctl.path)?
                && actual != *replaced
            {
                best_effort(namespace.set_sysctl(&Setting::at(&sysctl.path, replaced)));
            }
        }
        Ok(())
    }

    /// The redirect goes before the ifb link, without which it would drop every packet.
    fn rate_limits(&self) -> Result<()> {
        let Attachment { host, record, .. } = self.attachment;
        if let Some(limits) = &self.spec.rate_limits
            && let Some(host_end) = self.link(&LinkId::HostEnd)?
        {
            if limits.ingress.is_some() {
                host.socket.remove_bucket(&host_end)?;
            }
            if limits.egress.is_some() {
                host.socket.remove_ingress(&host_end)?;
            }
        }
        match ifb::find(host, &record.id)? {
            Some(ifb) => (self.removal).delete_link(self.attachment, &host.socket, &ifb),
            None => Ok(()),
        }
    }

    /// After a DEL the routes go with the interface. In the main table, they would meanwhile draw
    /// traffic from the container's other networks.
    fn source_routing(&self, routing: &SourceRouting, namespace: &Namespace) -> Result<()> {
        let socket = namespace.route_socket();
        if self.removal.is_rollback
            && let Some(link) = self.link(&LinkId::Container)?.filter(|link| link.up)
        {
            for route in &routing.moved {
                best_effort(socket.add_route(&link, route, Precedence::Last));
            }
            for route in &routing.routes {
                socket.remove_route(&link, route)?;
            }
        }
        let mut rules = routing.rules.iter();
        Ok(rules.try_for_each(|rule| socket.remove_routing_rule(rule))?)
    }

    fn unrecorded_source_routing(&self, namespace: &Namespace) -> Result<()> {
        let Some(tables) = self.removal.hints.source_tables else {
            return Ok(());
        };
        if self.is_anothers(namespace)? {
            return Ok(());
        }
        let addresses = liveness::addresses_inside(namespace, &self.attachment.record.id.ifname)?;
        let socket = namespace.route_socket();
        for rule in socket.routing_rules()? {
            let is_for_ours = rule.source.is_some_and(|one| addresses.contains(&one));
            if is_for_ours && [Tables::Any, Tables::Only(rule.table)].contains(&tables) {
                socket.remove_routing_rule(&rule)?;
            }
        }
        Ok(())
    }

    /// A late DEL may name a path that has since gone to another container.
    fn is_anothers(&self, namespace: &Namespace) -> Result<bool> {
        let Attachment {
            host, record, key, ..
        } = self.attachment;
        let inner = namespace.route_socket().link_named(&record.id.ifname)?;
        let outer = liveness::outer_end(host, namespace, &record.id.ifname)?;
        let mut keys = Vec::from_iter(inner.iter().flat_map(tags::keys_inside));
        keys.extend(outer.as_ref().and_then(tags::key_on));
        Ok(!keys.is_empty() && !keys.contains(key))
    }
}
