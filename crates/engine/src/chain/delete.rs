//! DEL replays what was recorded, whatever the configuration says by now.

use cni::{CniResult, Environment};
use model::{Call, Chain, Hints, Part};

use super::{Builtins, List, definition_of, recognise_own_calls};
use crate::attachment::{Attachment, liveness};
use crate::error::{Failures, despite_the_disk};
use crate::resources::delegates;
use crate::resources::interface::Wait;
use crate::steps::delete::delete_parts;
use crate::steps::loopback;
use crate::transition::remains::Remains;
use crate::{Result, transition};

/// How a chain's calls are undone.
#[derive(Clone, Copy)]
pub(super) struct Undoing<'a> {
    pub builtins: Builtins,
    /// The path of the container's namespace, or none.
    pub sandbox: &'a str,
    pub environment: Environment<'a>,
    pub wait: Wait,
}

/// The list's own plugins get the DEL only if no chain is recorded.
pub(crate) fn run(
    attachment: &mut Attachment,
    list: &List,
    previous: Option<&CniResult>,
    sandbox: &str,
) -> Result<()> {
    // Foreign plugins delete by name, and fail on a path that is no namespace.
    let found = liveness::namespace_to_leave(attachment.host, &attachment.record, sandbox)?;
    let sandbox = &found.map_or(String::new(), |(path, _)| path.into());
    let undoing = Undoing {
        builtins: list.builtins,
        sandbox,
        environment: &[],
        wait: Wait::UntilUnlisted,
    };
    let chains = attachment.record.chains.clone();
    let made_everything = chains
        .iter()
        .any(|chain| chain.input.is_none() && chain.latest_result().is_some());
    if chains.is_empty() {
        // A plugin that is not there has made nothing.
        let present = list.plugins.iter().filter(|plugin| plugin.locate().is_ok());
        let mut presumed = Chain::new(None, present.cloned().collect()).presumed(previous);
        recognise_own_calls(&mut presumed, list.builtins)?;
        undoing.undo(attachment, &presumed, |_, _| true)?;
    }
    let mut failures = Failures::default();
    for chain in chains.iter().rev() {
        if failures
            .keep(undoing.undo(attachment, chain, |_, _| true))
            .is_some()
        {
            attachment
                .record
                .chains
                .retain(|other| !other.has_plugins_of(chain));
            failures.keep(despite_the_disk(attachment.save()));
        }
    }
    failures.into_result()?;
    // A full disk may have kept the plugins from noting what they removed.
    let rest = match made_everything && !attachment.record.is_empty() {
        true => &Part::HELD[..],
        false => &[Part::FinalResult],
    };
    let remains = Remains {
        wait: undoing.wait,
        ..Remains::of(attachment, rest, sandbox, None)?
    };
    transition::remove(attachment, &remains)
}

impl Undoing<'_> {
    /// DEL of the chosen calls that have been made, in reverse. Each is reached although another fails.
    pub fn undo(
        self,
        attachment: &mut Attachment,
        chain: &Chain,
        is_chosen: impl Fn(usize, &Call) -> bool,
    ) -> Result<()> {
        let (target, previous) = (attachment.target(self.sandbox), chain.result_for_del());
        let calls = chain.calls.iter().enumerate().rev();
        let chosen = calls.filter(|(place, call)| call.sent.is_some() && is_chosen(*place, call));
        let calls = Vec::from_iter(chosen.map(|(_, call)| call));
        let mut failures = Failures::default();
        for neighbours in calls.chunk_by(|one, next| one.in_process && next.in_process) {
            match neighbours {
                [
                    Call {
                        in_process: false,
                        sent: Some(plugin),
                        ..
                    },
                ] => {
                    let deleted =
                        delegates::delete(attachment, plugin, &target, previous, self.environment);
                    if failures.keep(deleted).is_some() && self.wait == Wait::UntilFreed {
                        failures.keep(delegates::remove_shaping_of(attachment, plugin));
                    }
                }
                own => drop(failures.keep(self.undo_own(attachment, own, previous))),
            }
        }
        failures.into_result()
    }

    /// One removal serves them all.
    fn undo_own(
        self,
        attachment: &mut Attachment,
        calls: &[&Call],
        previous: Option<&CniResult>,
    ) -> Result<()> {
        let (mut hints, mut parts) = (Hints::default(), Vec::new());
        for call in calls {
            if let Some(definition) = definition_of(&call.configured, self.builtins) {
                let listed = call.configured.config()?;
                let overridden = attachment
                    .host
                    .settings
                    .overrides
                    .apply(definition.name, &listed);
                hints = hints.or((definition.hints)(&overridden.unwrap_or(listed)));
                parts.push(definition.part);
            }
        }
        hints.previous = previous.cloned();
        let has_loopback = parts.contains(&Part::Loopback);
        parts.retain(|&part| part != Part::Loopback);
        if !parts.is_empty() {
            delete_parts(attachment, &parts, &hints, self.sandbox, self.wait)?;
        }
        if has_loopback {
            loopback::delete(&attachment.target(self.sandbox))?;
        }
        Ok(())
    }
}
