//! Adopting a running container from the call that its runtime has cached.
//!
//! It is a repairing CHECK of the whole list at once, with two differences. The cache may be stale, so
//! the container has to be proven first. And nobody has asked for a repair, so a container whose side on
//! the host is not as its list says is left as it is.

mod proof;

use cni::Invocation;
use cni::cache::CachedCall;
use engine::attachment::finder::Adoption;
use engine::attachment::{Attachment, liveness};
use engine::planning::request::Request;
use engine::recover::Adoptee;
use engine::resources::Options;
use engine::{Builtins, Error, Host, Result, recover, transition};
use kernel::Release;
use model::{Definition, Difference, Mode, Part, Resource, Scope};

use crate::group::{Group, Turn, in_groups};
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

/// Returns an outcome for each call. They are dealt with in order, as far as that matters.
pub fn adopt(
    host: &Host,
    calls: &[CachedCall],
    builtins: Builtins,
    run: Run,
) -> Vec<Result<Adopted>> {
    let finish = |adoptees| {
        let outcomes = recover::finish_adopting(host, adoptees).into_iter();
        outcomes.map(|faults| faults.map(Adopted::Now)).collect()
    };
    in_groups(
        host,
        calls,
        |group, call| begin(group, call, builtins, run),
        finish,
    )
}

fn begin<'h>(
    group: &mut Group<'h>,
    call: &CachedCall,
    builtins: Builtins,
    run: Run,
) -> Result<Turn<Adoptee<'h>, Adopted>> {
    let (host, id) = (group.host, &call.target.id);
    // Most are our own, and their calls must not wait for this one.
    if is_complete(&Attachment::peek(host, id).readable()?)? {
        return Ok(Turn::Done(Adopted::Before));
    }
    let own = installed_definitions(call, builtins)?;
    if own.is_empty() {
        return Ok(Turn::Done(Adopted::Foreign));
    }
    let Some(mut attachment) = group.open(id, run)? else {
        return Ok(Turn::Waits);
    };
    if is_complete(&attachment)? {
        return Ok(Turn::Done(Adopted::Before));
    }
    let snapshot = host.socket.snapshot();
    let (Some(namespace), false) = (namespace_of(host, call)?, attachment.is_deleted()) else {
        return Ok(Turn::Done(Adopted::Gone));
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
            let (target, namespace, survey) = (&call.target, Some(&namespace), &group.survey);
            let config = plugin.config()?;
            let mut request = Request::read(host, definition, &config, target, Mode::Repair)?;
            request.follow(Some(&call.result));
            let options = Options {
                adoption: Some(&adoption),
                ..Options::new(Mode::Repair, namespace)
            };
            let reading = recover::likelier(&mut attachment, &request, target, options, survey);
            recover::presume(
                &mut attachment,
                reading,
                target,
                namespace,
                &mut adoption,
                survey,
            )?;
        }
    }
    if attachment.record.is_empty() {
        return Ok(Turn::Done(Adopted::Foreign));
    }
    if attachment.record == before && !attachment.is_being_adopted() {
        return Ok(Turn::Done(Adopted::Before));
    }
    if !group.admits(&attachment.record) {
        return Ok(Turn::Waits);
    }
    if let (None, Some(claim)) = (before.claimed, &mut attachment.record.claimed) {
        // Of the claims that nothing else tells apart, the newest wins.
        let since_epoch = call.written.duration_since(std::time::UNIX_EPOCH);
        claim.latest.unix_seconds = since_epoch.unwrap_or_default().as_secs();
    }

    let options = Options {
        adoption: Some(&adoption),
        ..Options::new(Mode::Repair, Some(&namespace))
    };
    let faults = rule_faults(&mut attachment, options, run)?;
    if run == Run::Dry {
        return Ok(Turn::Done(Adopted::Now(faults)));
    }
    drop(snapshot);
    engine::can_record(host)?;
    group.enrol(&attachment.record);
    Adoptee::record(attachment, &call.target, namespace, adoption).map(Turn::Joins)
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

/// Fails if anything else differs. A real run finds them as it repairs them, so it may return none.
fn rule_faults(attachment: &mut Attachment, options: Options, run: Run) -> Result<Vec<Difference>> {
    // Rules are also missing in the middle of a DEL. Only that of our own interface would then
    // remove them again.
    let may_restore = attachment.record.makes_interface();
    let mut scope = Scope::of(attachment.record.edits());
    if may_restore && run == Run::Real {
        scope = scope.without_rules();
    }
    let mut found = transition::compare(attachment, &scope, options)?;
    found.retain(|one| !one.is_a_waiting_claim() && !one.is_inside());
    let is_restorable =
        |one: &Difference| may_restore && matches!(one.resource, Resource::Rules(_));
    if found.iter().all(is_restorable) {
        return Ok(found);
    }
    found.retain(|one| !is_restorable(one));
    Err(Error::Differences(found))
}
