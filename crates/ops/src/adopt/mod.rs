//! Adopting a running container from the call that its runtime has cached.
//!
//! It is a repairing CHECK of the whole list at once, with two differences. The cache may be stale, so
//! the container has to be proven first. And nobody has asked for a repair, so a container whose side on
//! the host is not as its list says is left as it is.

mod proof;

use cni::Invocation;
use cni::cache::CachedCall;
use engine::attachment::finder::Adoption;
use engine::attachment::phase::Phase;
use engine::attachment::{Attachment, liveness};
use engine::host::events;
use engine::planning::request::Request;
use engine::resources::Options;
use engine::{Action, Builtins, Error, Host, Result, recover, transition};
use kernel::Release;
use model::{Definition, Difference, Mode, Part, Resource, Scope};

use crate::run::Run;

pub(crate) use self::proof::namespace_of;

pub enum Adopted {
    /// With what was wrong with its rules, which have been repaired.
    Now(Vec<Difference>),
    Before,
    /// The container has gone, or its DEL has begun.
    Gone,
    /// No installed plugin of ours has made anything for it.
    Foreign,
}

pub fn adopt(host: &Host, call: &CachedCall, builtins: Builtins, run: Run) -> Result<Adopted> {
    let id = &call.target.id;
    // Most are our own, and their calls must not wait for this one.
    if is_complete(&Attachment::peek(host, id).readable()?)? {
        return Ok(Adopted::Before);
    }
    let own = installed_definitions(call, builtins)?;
    if own.is_empty() {
        return Ok(Adopted::Foreign);
    }
    let mut attachment = run.open(host, id)?;
    if is_complete(&attachment)? {
        return Ok(Adopted::Before);
    }
    let (Some(namespace), false) = (namespace_of(host, call)?, attachment.is_deleted()) else {
        return Ok(Adopted::Gone);
    };
    if !attachment.record.is_empty() && has_died(&attachment)? {
        // It is of an earlier container with this ID.
        attachment.record = model::Record::new(id.clone());
        attachment.record.is_partial = true;
    }

    let before = attachment.record.clone();
    let mut adoption = Adoption::default();
    for (definition, plugin) in own {
        if before.edits_of(definition.name).next().is_none() {
            let (target, namespace) = (&call.target, Some(&namespace));
            let config = plugin.config()?;
            let mut request = Request::read(host, definition, &config, target, Mode::Repair)?;
            request.follow(Some(&call.result));
            let options = Options {
                adoption: Some(&adoption),
                ..Options::new(Mode::Repair, namespace)
            };
            let reading = recover::likelier(&mut attachment, &request, target, options);
            recover::presume(&mut attachment, reading, target, namespace, &mut adoption)?;
        }
    }
    if attachment.record.is_empty() {
        return Ok(Adopted::Foreign);
    }
    if attachment.record == before && !attachment.is_being_adopted() {
        return Ok(Adopted::Before);
    }
    if let (None, Some(claim)) = (before.claimed, &mut attachment.record.claimed) {
        // Of the claims that nothing else tells apart, the newest wins.
        let since_epoch = call.written.duration_since(std::time::UNIX_EPOCH);
        claim.latest.unix_seconds = since_epoch.unwrap_or_default().as_secs();
    }

    let scope = Scope::of(attachment.record.edits());
    let options = Options {
        adoption: Some(&adoption),
        ..Options::new(Mode::Repair, Some(&namespace))
    };
    let faults = rule_faults(&mut attachment, &scope, options)?;
    if run == Run::Real {
        engine::can_record(host)?;
        attachment.enter(Phase::Adopting)?;
        let report = recover::record_and_repair(&mut attachment, &scope, &call.target, options)?;
        // A CHECK goes on without its journal, which is the whole point here.
        attachment.commit_changes()?;
        report.into_result()?;
        let addresses = events::address_words(&attachment.record);
        events::log(
            host,
            Action::Adopt,
            &attachment.record,
            &format!("running{addresses}"),
        );
        attachment.enter(Phase::Adopted)?;
    }
    Ok(Adopted::Now(faults))
}

/// Whether an ADD of ours has recorded this very container.
fn is_complete(attachment: &Attachment) -> Result<bool> {
    Ok(!attachment.record.is_partial && !has_died(attachment)?)
}

fn has_died(attachment: &Attachment) -> Result<bool> {
    liveness::is_gone(attachment.host, &attachment.key, &attachment.record)
}

/// The plugins of the list whose files are this release's. No other's DEL would remove a journal.
fn installed_definitions(
    call: &CachedCall,
    builtins: Builtins,
) -> Result<Vec<(&'static Definition, &Invocation)>> {
    let mut own = Vec::new();
    for plugin in &call.plugins {
        let definition = builtins.iter().find(|one| one.name == plugin.plugin);
        if let (Some(&definition), Ok(file)) = (definition, plugin.locate())
            && definition.part != Part::Loopback
            && Release::of(&file)? == Release::This
        {
            own.push((definition, plugin));
        }
    }
    Ok(own)
}

/// Fails if anything else differs.
fn rule_faults(
    attachment: &mut Attachment,
    scope: &Scope,
    options: Options,
) -> Result<Vec<Difference>> {
    let mut found = transition::compare(attachment, scope, options)?;
    found.retain(|one| !one.is_a_waiting_claim() && !one.is_inside());
    // Rules are also missing in the middle of a DEL. Only that of our own interface would then
    // remove them again.
    let may_restore = attachment.record.makes_interface();
    let is_restorable =
        |one: &Difference| may_restore && matches!(one.resource, Resource::Rules(_));
    if found.iter().all(is_restorable) {
        return Ok(found);
    }
    found.retain(|one| !is_restorable(one));
    Err(Error::Differences(found))
}
