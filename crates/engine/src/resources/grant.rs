//! Addresses that an IPAM plugin of ours grants only for a time. A repair asks before it puts one back in use.

use cni::{CniResult, Interface};
use model::{Difference, LinkId, Problem, Spec};

use crate::attachment::Attachment;
use crate::host::store;
use crate::{Error, Result};

pub(crate) fn is_needed_for(difference: &Difference) -> bool {
    difference.resource.link() == Some(&LinkId::Container)
        && matches!(
            difference.problem,
            Problem::Down | Problem::AddressMissing(_)
        )
}

/// Another project's plugin might answer a second ADD with a second address, so it is not asked.
pub(crate) fn confirm(attachment: &mut Attachment, spec: &Spec) -> Result<()> {
    let (Some(plugin), Some(granted)) = (&spec.external_ipam, &spec.granted) else {
        return Ok(());
    };
    if !store::is_our_program(plugin).unwrap_or_default() {
        return Ok(());
    }
    let target = attachment.target(&attachment.record.placement.sandbox);
    let ifname = &target.id.ifname;
    let inside = Interface {
        name: ifname.clone(),
        sandbox: Some(target.sandbox.clone()),
        ..Interface::default()
    };
    let former = CniResult {
        interfaces: vec![inside],
        ..granted.clone()
    };
    let plugin = if attachment.is_hurried {
        &plugin.hurried()?
    } else {
        plugin
    };
    let present = attachment.delegate(&[], |environment| {
        plugin.add(&target, Some(&former), environment)
    })?;
    match present
        .addresses_of(ifname)
        .into_iter()
        .find(|one| !former.addresses_of(ifname).contains(one))
    {
        Some(other) => Err(Error::Refused(format!(
            "the IPAM plugin {:?} now gives it another address, {other}: {}",
            plugin.plugin,
            attachment.record.how_to_replace()
        ))),
        None => Ok(()),
    }
}
