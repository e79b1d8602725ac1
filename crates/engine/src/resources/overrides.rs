//! Overridden settings of the container's interface, and sysctls of its namespace.

use kernel::sysctl::{Reading, Setting};
use kernel::{Link, LinkChange, RouteSocket};
use model::{Difference, LinkId, LinkSetting, Mode, Problem, Sysctl};

use super::backup::Backup;
use super::{Site, link, refusal};
use crate::Result;
use crate::attachment::Attachment;
use crate::error::best_effort;

pub(super) fn observe(site: &mut Site, attachment: &Attachment) -> Result<()> {
    let Some((wanted, namespace)) = (site.spec.overrides.as_ref()).zip(site.options.namespace)
    else {
        return Ok(());
    };
    if !wanted.settings.is_empty() {
        link::observe(site, attachment, &LinkId::Container)?;
    }
    for sysctl in &wanted.sysctls {
        let reading = namespace.read_sysctl(&sysctl.path)?;
        site.observed.sysctls.insert(sysctl.path.clone(), reading);
    }
    Ok(())
}

pub(super) fn correct(site: &Site, attachment: &Attachment, difference: &Difference) -> Result<()> {
    let found = (site.spec.overrides.as_ref()).zip(site.options.namespace);
    let (overrides, namespace) = found.ok_or_else(|| refusal(difference))?;
    match (&difference.problem, site.observed.link(&LinkId::Container)) {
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

/// A value that cannot be put back must not keep the rest of the list from its DEL.
pub(super) fn restore(
    site: &mut Site,
    attachment: &Attachment,
    original: LinkSetting,
) -> Result<()> {
    let found = site.look_for(attachment, &LinkId::Container)?;
    if let Some((socket, link)) = found.filter(|(_, link)| original.on(link) != original) {
        best_effort(set(socket, &link, original));
    }
    Ok(())
}

/// After a DEL they stay while another network serves the container, which may have asked for the same.
pub(super) fn restore_sysctls(
    site: &mut Site,
    attachment: &Attachment,
    all: &[Sysctl],
) -> Result<()> {
    let Some(namespace) = site.options.namespace else {
        return Ok(());
    };
    if site.options.mode == Mode::Delete {
        let own = site
            .look_for(attachment, &LinkId::Container)?
            .map(|(_, link)| link.index);
        let links = namespace.route_socket().links()?;
        if links
            .iter()
            .any(|link| link.is_in_use() && Some(link.index) != own)
        {
            return Ok(());
        }
    }
    for sysctl in all {
        if let Some(replaced) = &sysctl.replaced
            && let Reading::Value(actual) = namespace.read_sysctl(&sysctl.path)?
            && actual != *replaced
        {
            best_effort(namespace.set_sysctl(&Setting::at(&sysctl.path, replaced)));
        }
    }
    Ok(())
}

fn set(socket: &RouteSocket, link: &Link, setting: LinkSetting) -> Result<()> {
    let change = match setting {
        LinkSetting::Mac(mac) => LinkChange::Mac(mac),
        LinkSetting::Promiscuous(on) => LinkChange::Promiscuous(on),
        LinkSetting::Mtu(mtu) => LinkChange::Mtu(mtu),
        LinkSetting::AllMulticast(on) => LinkChange::AllMulticast(on),
        LinkSetting::QueueLength(length) => LinkChange::QueueLength(length),
    };
    Ok(socket.change(link, change)?)
}
