//! Addresses from an IPAM plugin that runs as a program.

use cni::{CniResult, Invocation, Verb};
use model::Edit;

use crate::chain::asking_for;
use crate::error::best_effort;
use crate::request::Request;
use crate::transaction::Transaction;
use crate::{Error, Result};

/// The link is made first, since the plugin may need it, as DHCP does.
pub(crate) fn ask(
    transaction: &mut Transaction,
    request: &Request,
    plugin: &Invocation,
) -> Result<CniResult> {
    let spec = transaction.attachment.record.spec();
    let mut in_use = None;
    if let Some((id, old)) = spec.interface().zip(spec.external_ipam.as_ref()) {
        let link = transaction.lookup(request).find_link(&id)?;
        in_use = link.map(|link| (link, id.side(), old));
    }
    if let (Some((.., old)), Some(granted)) = (&in_use, &spec.granted)
        && old.input == plugin.input
    {
        return Ok(granted.clone());
    }
    let mut edits = vec![Edit::ExternalIpam(plugin.clone())];
    edits.extend(transaction.lookup(request).plan(None)?);
    transaction.withdraw_rules()?;
    if let Some((link, side, _)) = in_use {
        // Its addresses are about to be freed, so they must leave the link first.
        transaction
            .lookup(request)
            .socket_on(side)?
            .delete_link(&link)?;
    }
    transaction.record(request, edits)?;
    transaction.attachment.save()?;
    transaction.apply()?;

    let target = transaction.target;
    let asking = spec
        .granted
        .and_then(|former| asking_for(plugin, &former, &target.id.ifname));
    let granted = transaction.attachment.delegate(&[], |environment| {
        // An earlier ADD may have got further than its journal says, and a repeat would be refused.
        if let Some(old) = spec.external_ipam {
            old.call(Verb::Del, Some(target), None, environment)?;
        }
        match asking.and_then(|asking| best_effort(asking.add(target, None, environment))) {
            Some(granted) => Ok(granted),
            None => plugin.add(target, None, environment),
        }
    })?;
    if granted.ips.is_empty() {
        let name = &plugin.plugin;
        return Err(Error::Refused(format!(
            "the IPAM plugin {name:?} returned no address"
        )));
    }
    Ok(granted)
}
