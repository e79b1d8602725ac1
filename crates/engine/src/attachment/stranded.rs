//! After a failed CHECK, Nomad sends ADD for a new namespace and leaves its tasks in the old one. That ADD
//! has to fail, as the reference's does, so that the allocation is replaced.

use kernel::Namespace;

use crate::attachment::Attachment;
use crate::attachment::flags::Flag;
use crate::{Error, Result};

pub(crate) fn note_failed_check(attachment: &Attachment, namespace: &Namespace) -> Result<()> {
    if let (Some(cookie), true) = (namespace.route_socket().cookie()?, attachment.has_journal()) {
        Flag::FailedCheck.set_to(&attachment.key, &cookie.to_string());
    }
    Ok(())
}

/// For an ADD into `namespace`.
pub(crate) fn refuse(attachment: &Attachment, namespace: &Namespace) -> Result<()> {
    if !attachment.has_journal() {
        return Ok(());
    }
    let Ok(cookie) = Flag::FailedCheck.value(&attachment.key)?.parse() else {
        return Ok(());
    };
    let is_it = |one: &Namespace| Ok(one.route_socket().cookie()? == Some(cookie));
    if is_it(namespace)? || Namespace::find_inhabited(is_it)?.is_none() {
        Flag::FailedCheck.clear(&attachment.key);
        return Ok(());
    }
    Err(Error::Refused(format!(
        "the tasks of {} still run in the namespace whose CHECK failed, and would have no network: \
         let the allocation be replaced",
        attachment.record.id
    )))
}
