//! What a DEL or a GC has to remove besides what is recorded.

use std::net::IpAddr;

use kernel::{Driver, Link, Namespace, RoutingRule};
use model::{Edit, Hints, Overrides, Part, PolicyRouting, Tables, Vrf};
use netfilter::{ChainName, Forwarding, IngressPolicy};

use super::links;
use crate::Result;
use crate::attachment::{Attachment, ends, tags};
use crate::error::best_effort;
use crate::resources::backup::Backup;
use crate::transition::remains::Remains;

/// `sandbox` may lead nowhere.
pub(crate) fn remains(
    attachment: &Attachment,
    parts: &[Part],
    hints: &Hints,
    sandbox: &str,
) -> Result<Remains> {
    let record = &attachment.record;
    let mut remains = Remains::of(attachment, parts, sandbox, hints.lease_directory.as_deref())?;
    remains.previous.clone_from(&hints.previous);
    let lacks = |part| parts.contains(&part) && !record.has(part);
    if parts.contains(&Part::Interface) {
        find_interface(attachment, hints, &mut remains)?;
    }
    if remains.addresses.is_empty()
        && record.addresses().is_empty()
        && parts.iter().any(|part| !part.purposes().is_empty())
    {
        for address in hints.previous_addresses() {
            // A late DEL may name an address that has since gone to another container.
            if tags::other_link_with(attachment.host, &record.id, address)?.is_none() {
                remains.addresses.push(address);
            }
        }
    }
    if lacks(Part::Forwarding) && hints.zone.is_some() {
        let addresses = [record.addresses(), remains.addresses.clone()].concat();
        remains.presumed.extend(sources_in_zone(hints, addresses)?);
    }
    if let Some(directory) = hints
        .backup_directory
        .clone()
        .filter(|_| lacks(Part::Overrides))
    {
        remains.open_namespace(attachment)?;
        let replaced = best_effort(Backup::of(&directory, &record.id).read()).unwrap_or_default();
        let overrides = Overrides {
            replaced,
            backup_directory: directory,
            ..Overrides::default()
        };
        remains.presumed.push(Edit::Override(overrides));
    }
    if let Some(tables) = hints.source_tables.filter(|_| lacks(Part::PolicyRouting)) {
        remains.open_namespace(attachment)?;
        if let Some(namespace) = &remains.namespace {
            let rules = routing_rules(attachment, namespace, tables)?;
            remains.presumed.push(Edit::RouteByPolicy(PolicyRouting {
                rules,
                ..PolicyRouting::default()
            }));
        }
    }
    if let Some(name) = hints.vrf.clone().filter(|_| lacks(Part::PolicyRouting)) {
        remains.open_namespace(attachment)?;
        if let Some(namespace) = &remains.namespace
            && let Some(table) = namespace
                .route_socket()
                .link_named(&name)?
                .and_then(|link| link.table)
            && !ends::is_anothers(
                attachment.host,
                namespace,
                &record.id.ifname,
                &attachment.key,
            )?
        {
            remains.presumed.push(Edit::RouteByPolicy(PolicyRouting {
                vrf: Some(Vrf { name, table }),
                ..PolicyRouting::default()
            }));
        }
    }
    Ok(remains)
}

/// So far, the addresses of `remains` are those that are leased to the attachment.
fn find_interface(attachment: &Attachment, hints: &Hints, remains: &mut Remains) -> Result<()> {
    let Attachment {
        host, record, key, ..
    } = attachment;
    let (ifname, leased) = (&record.id.ifname, remains.addresses.clone());
    let is_recorded = record.makes_interface();
    if !is_recorded {
        remains.driver = hints.driver();
    }
    let driver = remains.driver;
    if !is_recorded {
        remains.open_namespace(attachment)?;
        // One that is not there has given nothing.
        let ipam = hints
            .external_ipam
            .clone()
            .filter(|ipam| ipam.locate().is_ok());
        remains.presumed.extend(ipam.map(Edit::ExternalIpam));
        match (&remains.namespace, driver) {
            (Some(namespace), Some(driver)) => {
                remains.links.standalone = match attachment.standalone_link(namespace)? {
                    None => links::untagged_standalone(namespace, ifname, hints, &leased)?,
                    tagged => tagged.filter(|link| driver.could_have_made(link)),
                };
            }
            (namespace, _) if attachment.link()?.is_none() => {
                remains.links.host_end =
                    links::untagged_veth(host, ifname, hints, &leased, namespace.as_ref())?;
            }
            _ => {}
        }
    }
    // The search reads every namespace, so it takes a sign that the journal has been lost.
    let is_lost = !leased.is_empty() || attachment.is_damaged();
    if let Some(driver) = driver.filter(|&one| one != Driver::Device)
        && is_lost
        && remains.links.standalone.is_none()
    {
        let is_ours = |link: &Link| {
            driver.could_have_made(link) && tags::keys_inside(link).any(|one| one == *key)
        };
        remains.links.remote = tags::links_inside(host)?
            .into_iter()
            .find(|(_, link)| is_ours(link));
    }
    Ok(())
}

/// Those that the reference plugins would have put in firewalld.
fn sources_in_zone(hints: &Hints, addresses: Vec<IpAddr>) -> Result<Option<Edit>> {
    if addresses.is_empty() || !netfilter::firewalld_answers()? {
        return Ok(None);
    }
    Ok(Some(Edit::Forward(Forwarding {
        addresses,
        zone: hints.zone.clone(),
        admin_chain: ChainName::default_admin(),
        passages: Vec::new(),
        bridge: None,
        policy: IngressPolicy::Open,
        admits_published: false,
    })))
}

/// Those for the interface's addresses.
fn routing_rules(
    attachment: &Attachment,
    namespace: &Namespace,
    tables: Tables,
) -> Result<Vec<RoutingRule>> {
    let ifname = &attachment.record.id.ifname;
    // A late DEL may name a path that has since gone to another container.
    if ends::is_anothers(attachment.host, namespace, ifname, &attachment.key)? {
        return Ok(Vec::new());
    }
    let addresses = ends::addresses_inside(namespace, ifname)?;
    let mut rules = namespace.route_socket().routing_rules()?;
    rules.retain(|rule| {
        rule.source.is_some_and(|one| addresses.contains(&one))
            && [Tables::Any, Tables::Only(rule.table)].contains(&tables)
    });
    Ok(rules)
}
