//! Taking an attachment apart. It needs no more than the attachment's identity, and goes on past
//! errors: what could not be removed stays in the journal.

mod adjustments;
mod interface;

use std::net::IpAddr;
use std::path::PathBuf;

use cni::{Config, Target};
use kernel::{Link, RouteSocket};
use model::{Definition, Hints, Part};
use netfilter::{ChainName, Expected, Forwarding, IngressPolicy};

use self::adjustments::Undoing;
use self::interface::Outcome;
pub(crate) use self::interface::remove_link;
use crate::attachment::Attachment;
use crate::error::{Failures, best_effort, despite_the_disk};
use crate::leases::{self, Former, Preferences};
use crate::notes::Flag;
use crate::resources::final_result;
use crate::rules::{self, Batch, Leaver, StaleFlows};
use crate::transaction::Intent;
use crate::{Action, Host, Result, events, liveness, loopback, rebuild, tags, unleased};

/// What a removal has to go by, besides the record.
#[derive(Clone, Default)]
pub(crate) struct Removal {
    pub hints: Hints,
    /// The path of the container's namespace, which may lead nowhere.
    pub sandbox: String,
    /// Whether the process ends soon, and may leave the kernel's waits to short-lived children.
    pub is_exiting: bool,
    /// Whether the container goes on, and is to be as it was before.
    pub is_rollback: bool,
}

impl Removal {
    pub fn of(sandbox: &str) -> Self {
        Self {
            sandbox: sandbox.into(),
            ..Self::default()
        }
    }

    pub fn rollback(sandbox: &str) -> Self {
        Self {
            is_rollback: true,
            ..Self::of(sandbox)
        }
    }

    fn delete_link(
        &self,
        attachment: &Attachment,
        socket: &RouteSocket,
        link: &Link,
    ) -> Result<()> {
        if !self.is_exiting {
            return Ok(socket.delete_link(link)?);
        }
        // With the lock, the child keeps a retry waiting should we be killed before it has acted.
        Ok(socket.delete_link_without_waiting(link, attachment.lock_descriptor())?)
    }
}

/// DEL of one plugin.
pub fn delete(
    host: &Host,
    definition: &Definition,
    config: &Config,
    target: &Target,
) -> Result<()> {
    if definition.part == Part::Loopback {
        return loopback::delete(target);
    }
    let mut attachment = Attachment::lock(host, &target.id)?;
    let overridden = host.settings.overrides.apply(definition.name, config);
    let mut readings = vec![overridden.as_ref().unwrap_or(config)];
    // With no record, nothing says whether it was made with the settings file's keys.
    if overridden.is_some() && !attachment.record.has(definition.part) {
        readings.push(config);
    }
    begin_deletion(&mut attachment);
    readings.into_iter().try_for_each(|config| {
        let removal = Removal {
            hints: (definition.hints)(config),
            is_exiting: true,
            ..Removal::of(&target.sandbox)
        };
        delete_parts(&mut attachment, &[definition.part], &removal)
    })
}

/// DEL spans several processes. From its first step on, repair keeps away.
pub(crate) fn begin_deletion(attachment: &mut Attachment) {
    // The namespace may get another interface of this name.
    best_effort(rebuild::call_off(attachment));
    if !attachment.has_journal() {
        // An earlier DEL may have been killed just as it ended.
        Flag::Deleted.clear(&attachment.key);
    } else if !attachment.host.settings.is_repairing {
        Flag::Deleted.set(&attachment.key);
    }
}

/// Removes these parts, and those that would be left hanging without them, and logs that.
pub(crate) fn delete_parts(
    attachment: &mut Attachment,
    parts: &[Part],
    removal: &Removal,
) -> Result<()> {
    let host = attachment.host;
    let summaries = parts
        .iter()
        .filter_map(|&part| events::summary(&attachment.record, part));
    let summaries = Vec::from_iter(summaries);
    let mut all = Vec::from_iter(parts.iter().flat_map(|part| part.with_dependents()));
    if attachment.is_beneath_a_call() {
        // The call around this one sees to its own part.
        all.retain(|&part| part != Part::FinalResult);
    }
    remove(attachment, &all, removal)?;
    for summary in &summaries {
        events::log(host, Action::Del, &attachment.record, summary);
    }
    if removal.is_exiting && !summaries.is_empty() {
        host.close_netfilter_later();
    }
    Ok(())
}

/// Rules go first and leases last, so that an address is never free while anything still uses it.
pub(crate) fn remove(attachment: &mut Attachment, parts: &[Part], removal: &Removal) -> Result<()> {
    let mut failures = Failures::default();
    let directories = lease_directories(attachment, parts, &removal.hints);
    let mut leased = Vec::new();
    if let (Some(directory), false) = (directories.first(), attachment.record.makes_interface()) {
        leased = failures
            .keep(despite_the_disk(leases::leased_in(attachment, directory)))
            .unwrap_or_default();
    }
    let mut addresses = attachment.record.addresses();
    addresses.extend(removal.hints.previous_addresses());

    let mut done = parts.to_vec();
    let rules_are_gone = failures
        .keep(remove_rules(attachment, parts, &removal.hints, &leased))
        .is_some();
    if !rules_are_gone {
        done.retain(|&part| part == Part::FinalResult || part.is_an_adjustment());
    }
    if failures
        .keep(undo_adjustments(attachment, parts, removal))
        .is_none()
    {
        done.retain(|part| !part.is_an_adjustment());
    }
    if parts.contains(&Part::FinalResult) {
        failures.keep(final_result::untag_device(attachment));
    }
    // An external IPAM plugin's DEL would free the address.
    let ipam = interface::external_ipam(attachment, &removal.hints);
    if parts.contains(&Part::Interface) && (rules_are_gone || ipam.is_none()) {
        match failures.keep(interface::remove(
            attachment,
            ipam,
            removal,
            &leased,
            &mut addresses,
        )) {
            Some(Outcome::Gone) => {}
            Some(Outcome::StillOwesIpam(error)) => {
                failures.0.push(error);
                done.retain(|&part| part != Part::Interface);
            }
            None => done.retain(|part| !part.gives_addresses()),
        }
    }
    if done.contains(&Part::Interface) {
        best_effort(unleased::give_up(attachment));
    }
    let frees_leases = done.contains(&Part::Leases);
    done.retain(|&part| part != Part::Leases);
    attachment.record.forget(&done);
    if frees_leases {
        failures.keep(despite_the_disk(free_leases(
            attachment,
            &directories,
            addresses,
        )));
    }
    failures.keep(despite_the_disk(attachment.save()));
    failures.into_result()
}

fn undo_adjustments(attachment: &Attachment, parts: &[Part], removal: &Removal) -> Result<()> {
    let Attachment { host, record, .. } = attachment;
    let mut due = Vec::from_iter(Part::ADJUSTMENTS.into_iter().rev());
    due.retain(|part| parts.contains(part));
    if due.is_empty() {
        return Ok(());
    }
    let spec = record.spec();
    let mut namespace = None;
    if adjustments::need_namespace(&spec, &due, removal) {
        namespace = liveness::namespace_to_leave(host, record, &removal.sandbox)?;
    }
    let undoing = Undoing {
        attachment,
        spec: &spec,
        removal,
        namespace: namespace.as_ref().map(|(_, namespace)| namespace),
    };
    let mut failures = Failures::default();
    for part in due {
        failures.keep(undoing.undo(part));
    }
    failures.into_result()
}

/// For adjustments whose namespace has gone: removes what they have on the host.
pub(crate) fn forget_adjustments(attachment: &mut Attachment, parts: &[Part]) -> Result<()> {
    if parts.is_empty() {
        return Ok(());
    }
    let undoing = Undoing {
        attachment,
        spec: &attachment.record.spec(),
        removal: &Removal::default(),
        namespace: None,
    };
    parts.iter().try_for_each(|&part| undoing.undo(part))?;
    attachment.record.forget(parts);
    Ok(())
}

fn lease_directories(attachment: &Attachment, parts: &[Part], hints: &Hints) -> Vec<PathBuf> {
    if !parts.contains(&Part::Leases) {
        return Vec::new();
    }
    let recorded = attachment.record.leases().map(|leases| &leases.directory);
    let mut directories =
        Vec::from_iter(recorded.into_iter().chain(&hints.lease_directory).cloned());
    directories.dedup();
    directories
}

/// `addresses` are those that it may have had, whose leases may be garbled.
fn free_leases(
    attachment: &mut Attachment,
    directories: &[PathBuf],
    addresses: Vec<IpAddr>,
) -> Result<()> {
    let before = attachment.record.clone();
    if let Some(leases) = before.leases() {
        best_effort(Preferences::of(attachment.host, &before.id.network).remember(leases));
    }
    let former = Former {
        addresses,
        sticky: before.leases().and_then(|leases| leases.sticky.clone()),
    };
    attachment.record.forget(&[Part::Leases]);
    let freed = directories
        .iter()
        .try_for_each(|directory| leases::trim(attachment, directory, &former));
    if freed.is_err() {
        attachment.record = before;
    }
    freed
}

/// Removes the rules that lead to the attachment's addresses, which are about to change or lapse.
pub(crate) fn withdraw_rules(attachment: &mut Attachment) -> Result<()> {
    let mut parts = vec![Part::Ports, Part::Forwarding];
    parts.retain(|&part| attachment.record.has(part));
    remove_rules(attachment, &parts, &Hints::default(), &[])?;
    // A chain around this call sees to its own result.
    if attachment.record.chains.is_empty() {
        parts.push(Part::FinalResult);
    }
    attachment.record.forget(&parts);
    Ok(())
}

/// For a dead attachment that comes back. The rest of its chain will say what it wants this time.
pub(crate) fn start_new_life(attachment: &mut Attachment, intent: Intent) -> Result<()> {
    withdraw_rules(attachment)?;
    attachment.record.is_partial = false;
    if intent == Intent::Add {
        attachment.record.claimed = None;
    }
    Ok(())
}

/// Removes the rules of `parts` from the host, and leaves the record as it is.
pub(crate) fn remove_rules(
    attachment: &Attachment,
    parts: &[Part],
    hints: &Hints,
    leased: &[IpAddr],
) -> Result<()> {
    let Attachment { host, record, .. } = attachment;
    let mut purposes = Vec::from_iter(parts.iter().flat_map(|part| part.purposes()).copied());
    purposes.sort_unstable();
    purposes.dedup();
    if purposes.is_empty() {
        return Ok(());
    }
    let mut owner = rules::owner(record);
    owner.addresses.extend(leased);
    if owner.addresses.is_empty() {
        for address in hints.previous_addresses() {
            // A late DEL may name an address that has since gone to another container.
            if tags::other_link_with(host, &record.id, address)?.is_none() {
                owner.addresses.push(address);
            }
        }
    }
    let forwarding = match record.forwarding().cloned() {
        None => presumed_zone(hints, &owner.addresses)?,
        recorded => recorded,
    };
    // Without a journal, it may be the reference's.
    let may_be_forwarded = record.has(Part::Forwarding) || !attachment.has_journal();
    let leaver = Leaver {
        owner,
        record: Some(record),
        forwarding: forwarding.as_ref(),
        expected: if may_be_forwarded {
            Expected::Rules
        } else {
            Expected::Nothing
        },
    };
    let is_recorded = parts
        .iter()
        .any(|&part| !part.purposes().is_empty() && record.has(part));
    release(host, &leaver, &purposes, is_recorded)
}

/// With nothing to remove, it takes no lock.
pub(crate) fn release(
    host: &Host,
    leaver: &Leaver,
    purposes: &[netfilter::Purpose],
    is_recorded: bool,
) -> Result<()> {
    let draw_up = |batch: &mut Batch| batch.release(leaver, purposes);
    if is_recorded || !rules::is_idle(host, draw_up)? {
        let mut flows = StaleFlows::default();
        rules::change(host, &mut flows, draw_up)?;
        flows.clear(host)?;
    }
    rules::zone::withdraw(leaver.forwarding, purposes)
}

/// The sources that the reference plugins would have put in a firewalld zone.
fn presumed_zone(hints: &Hints, addresses: &[IpAddr]) -> Result<Option<Forwarding>> {
    if hints.zone.is_none() || addresses.is_empty() || !netfilter::firewalld_answers()? {
        return Ok(None);
    }
    Ok(Some(Forwarding {
        addresses: addresses.into(),
        zone: hints.zone.clone(),
        admin_chain: ChainName::default_admin(),
        passages: Vec::new(),
        bridge: None,
        policy: IngressPolicy::Open,
        admits_published: false,
    }))
}
