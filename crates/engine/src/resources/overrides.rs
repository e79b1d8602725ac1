//! Overridden settings of the container's interface, and sysctls of its namespace.

use kernel::sysctl::Setting;
use kernel::{Link, LinkChange, RouteSocket};
use model::{Difference, LinkId, LinkSetting, Problem};

use super::backup::Backup;
use super::{Kernel, link, refusal};
use crate::Result;
use crate::attachment::Attachment;
use crate::error::best_effort;

pub(super) fn observe(kernel: &mut Kernel, attachment: &Attachment) -> Result<()> {
    let Some((wanted, namespace)) = (kernel.spec.overrides.as_ref()).zip(kernel.options.namespace)
    else {
        return Ok(());
    };
    if !wanted.settings.is_empty() {
        link::observe(kernel, attachment, &LinkId::Container)?;
    }
    for sysctl in &wanted.sysctls {
        let reading = namespace.read_sysctl(&sysctl.path)?;
        kernel.observed.sysctls.insert(sysctl.path.clone(), reading);
    }
    Ok(())
}

pub(super) fn correct(
    kernel: &Kernel,
    attachment: &Attachment,
    difference: &Difference,
) -> Result<()> {
    let found = (kernel.spec.overrides.as_ref()).zip(kernel.options.namespace);
    let (overrides, namespace) = found.ok_or_else(|| refusal(difference))?;
    match (
        &difference.problem,
        kernel.observed.link(&LinkId::Container),
    ) {
        (Problem::BackupDue, _) => {
            // The journal has them too.
            let backup = Backup::of(&overrides.backup_directory, &attachment.record.id);
            best_effort(backup.write(&overrides.replaced));
            Ok(())
        }
        (&Problem::Setting { wanted, .. }, Some(link)) => {
            set(namespace.route_socket(), link, wanted)
        }
        (
            Problem::SysctlDue(wanted)
            | Problem::Sysctl {
                wanted,
                actual: Some(_),
            },
            _,
        ) => Ok(namespace.set_sysctl(&Setting::at(&wanted.path, &wanted.value))?),
        _ => Err(refusal(difference)),
    }
}

pub(crate) fn set(socket: &RouteSocket, link: &Link, setting: LinkSetting) -> Result<()> {
    let change = match setting {
        LinkSetting::Mac(mac) => LinkChange::Mac(mac),
        LinkSetting::Promiscuous(on) => LinkChange::Promiscuous(on),
        LinkSetting::Mtu(mtu) => LinkChange::Mtu(mtu),
        LinkSetting::AllMulticast(on) => LinkChange::AllMulticast(on),
        LinkSetting::QueueLength(length) => LinkChange::QueueLength(length),
    };
    Ok(socket.change(link, change)?)
}
