//! `bridge` with an IPAM plugin other than host-local.

use cni::{CniResult, Invocation, Target, Verb};

use crate::attachment::Attachment;
use crate::chain::asking_for;
use crate::error::best_effort;
use crate::pass::Pass;
use crate::{Error, Interface, Part, Result};

impl Attachment<'_> {
    /// Gets addresses from a foreign IPAM plugin, which may need the link to do so, as DHCP does.
    pub(super) fn ask_delegate(
        &mut self,
        plugin: &Invocation,
        blank: &Interface,
        is_live: bool,
        target: &Target,
        pass: &mut Pass,
    ) -> Result<CniResult> {
        let old = self.record.interface.clone();
        let former = old.as_ref().map(|old| CniResult {
            ips: old.ips.clone(),
            routes: old.routes.clone(),
            dns: old.dns.clone(),
            ..CniResult::default()
        });
        let old_plugin = old.and_then(|old| old.ipam);
        let unchanged = old_plugin
            .as_ref()
            .is_some_and(|old| old.input == plugin.input);
        if let Some(former) = former
            .as_ref()
            .filter(|former| is_live && unchanged && !former.ips.is_empty())
        {
            return Ok(former.clone());
        }
        if is_live && old_plugin.is_some() {
            // Its addresses are about to be freed, so they must leave the link first.
            self.link()?
                .map_or(Ok(()), |link| self.host.stack.delete_link(&link))?;
        }
        self.withdraw_rules()?;
        self.record.interface = Some(blank.clone());
        self.save()?;
        self.converge(pass, &[Part::Interface])?;
        let asking = former.and_then(|former| asking_for(plugin, &former, &target.id.ifname));
        let granted = self.unlocked(|| {
            // An earlier ADD may have got further than its journal says, and a repeat would be
            // refused.
            old_plugin.map_or(Ok(()), |old| old.call(Verb::Del, Some(target), None))?;
            match asking.and_then(|asking| best_effort(asking.add(target, None))) {
                Some(granted) => Ok(granted),
                None => plugin.add(target, None),
            }
        })??;
        if granted.ips.is_empty() {
            return Err(Error::Refused(format!(
                "the IPAM plugin {:?} returned no address",
                plugin.plugin
            )));
        }
        Ok(granted)
    }
}
