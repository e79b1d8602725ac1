//! What foreign plugins have made. Only their own DEL can remove it.

use cni::{CniResult, Environment, Invocation, Target, Verb, Version};

use crate::Result;
use crate::attachment::Attachment;

/// The DEL of a call that has been made.
pub(crate) fn delete(
    attachment: &mut Attachment,
    plugin: &Invocation,
    target: &Target,
    previous: Option<&CniResult>,
    environment: Environment,
) -> Result<()> {
    let takes_result = plugin
        .config()
        .is_ok_and(|config| config.version >= Version::CHECK);
    let previous = previous.filter(|_| takes_result);
    attachment.delegate(environment, |environment| {
        plugin.call(Verb::Del, Some(target), previous, environment)
    })
}

/// A plugin that limits rates leaves its queueing disciplines to go with the link. Where the link
/// stays, they would send its packets to a device that has gone, and fail the plugin's next ADD.
pub(crate) fn remove_shaping_of(attachment: &Attachment, plugin: &Invocation) -> Result<()> {
    if plugin.config()?.limits_rates()
        && let Some(link) = attachment.link()?
    {
        attachment.host.socket.remove_bucket(&link)?;
        attachment.host.socket.remove_ingress(&link)?;
    }
    Ok(())
}
