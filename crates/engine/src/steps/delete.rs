//! DEL: go to the record without some parts.

use model::{Hints, Part};

use crate::attachment::Attachment;
use crate::host::events;
use crate::resources::interface::Wait;
use crate::transition::remains::Remains;
use crate::{Action, Result, recover, transition};

/// Removes these parts, and those that would be left hanging without them, and logs that.
pub(crate) fn delete_parts(
    attachment: &mut Attachment,
    parts: &[Part],
    hints: &Hints,
    sandbox: &str,
    wait: Wait,
) -> Result<()> {
    let host = attachment.host;
    let summaries = Vec::from_iter(
        parts
            .iter()
            .filter_map(|&part| events::summary(&attachment.record, part)),
    );
    let mut all = Vec::from_iter(parts.iter().flat_map(|part| part.with_dependents()));
    if attachment.is_beneath_a_call() {
        // The call around this one sees to its own part.
        all.retain(|&part| part != Part::FinalResult);
    }
    let remains = Remains {
        wait,
        ..recover::remains(attachment, &all, hints, sandbox)?
    };
    transition::remove(attachment, &remains)?;
    for summary in &summaries {
        events::log(host, Action::Del, &attachment.record, summary);
    }
    if wait == Wait::UntilUnlisted && !summaries.is_empty() {
        host.close_netfilter_later();
    }
    Ok(())
}
