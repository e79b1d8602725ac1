//! Addresses from an IPAM plugin that runs as a program.

use cni::{CniResult, Invocation, Verb};
use model::Edit;

use super::add::Transaction;
use crate::error::best_effort;
use crate::host::store;
use crate::planning::asking;
use crate::planning::request::Request;
use crate::{Error, Result};

impl Transaction<'_, '_> {
    /// The link is made first, since the plugin may need it, as DHCP does.
    pub(super) fn ask_ipam(&mut self, request: &Request, plugin: &Invocation) -> Result<CniResult> {
        let spec = self.next().spec();
        let was_asked = spec
            .external_ipam
            .as_ref()
            .filter(|old| old.has_input_of(plugin));
        // One of ours can be asked again, and has to be, since its leases expire.
        let is_ours = store::is_our_program(plugin).unwrap_or_default();
        let has_link = match (was_asked, &spec.granted, spec.interface()) {
            (Some(_), Some(_), Some(id)) => self.lookup(request).find_link(&id)?.is_some(),
            _ => false,
        };
        match &spec.granted {
            Some(granted) if has_link && !is_ours => return Ok(granted.clone()),
            _ if has_link => {}
            _ => {
                let mut edits = vec![Edit::ExternalIpam(plugin.clone())];
                edits.extend(self.lookup(request).plan(None)?);
                self.record(request, edits)?;
                self.apply_staged()?;
            }
        }

        let target = self.target;
        let asking = (spec.granted.as_ref())
            .and_then(|former| asking::asking_for(plugin, former, &target.id.ifname));
        let granted = self.attachment.delegate(&[], |environment| {
            // An earlier ADD may have got further than its journal says, and a repeat would be refused.
            if let Some(old) = was_asked.filter(|_| !is_ours) {
                old.call(Verb::Del, Some(target), None, environment)?;
            }
            if is_ours {
                return asking
                    .as_ref()
                    .unwrap_or(plugin)
                    .add(target, None, environment);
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
}
