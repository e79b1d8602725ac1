//! Whether a container that has no record was made with the settings file's keys.
//!
//! It was not if the reference plugins made it, or the keys are newer than it is. Holding it to them
//! would fail its CHECK, and a repair would change a container that works.

use cni::Target;
use model::{Resource, Scope};

use super::presume::presume;
use crate::attachment::Attachment;
use crate::planning::request::Request;
use crate::planning::survey::Survey;
use crate::resources::Options;
use crate::{Result, transition};

/// How far the kernel is from a reading. Rules count for little, since a flush takes them all.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    None,
    OnlyRules,
    Differences(usize),
    /// The reading leads to nothing that could be compared. If it is chosen, CHECK says why.
    Unknown,
}

/// The reading of the call that the kernel bears out better; the file's, if that is a tie.
pub fn likelier<'r>(
    attachment: &mut Attachment,
    request: &'r Request,
    target: &Target,
    options: Options,
    survey: &Survey,
) -> &'r Request {
    let Some(as_listed) = request.as_listed.as_deref() else {
        return request;
    };
    let mut distance_of = |reading| {
        let before = attachment.record.clone();
        let distance = distance(attachment, reading, target, options, survey);
        attachment.record = before;
        distance.unwrap_or(Distance::Unknown)
    };
    if distance_of(as_listed) < distance_of(request) {
        as_listed
    } else {
        request
    }
}

fn distance(
    attachment: &mut Attachment,
    reading: &Request,
    target: &Target,
    options: Options,
    survey: &Survey,
) -> Result<Distance> {
    let mut adoption = options.adoption.cloned().unwrap_or_default();
    presume(
        attachment,
        reading,
        target,
        options.namespace,
        &mut adoption,
        survey,
    )?;
    let scope = Scope::of(reading.edits_in(&attachment.record));
    let options = Options {
        adoption: Some(&adoption),
        ..options
    };
    let found = transition::compare(attachment, &scope, options)?;
    let others = found
        .iter()
        .filter(|one| !matches!(one.resource, Resource::Rules(_)));
    Ok(match others.count() {
        _ if found.is_empty() => Distance::None,
        0 => Distance::OnlyRules,
        count => Distance::Differences(count),
    })
}
