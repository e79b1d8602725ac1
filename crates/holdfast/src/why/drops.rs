//! For `doctor`: one probe for each network and family, which goes no further than the host's edge.

use std::collections::BTreeSet;

use anyhow::Result;
use engine::Host;

use super::follow::Prober;
use super::report::Failure;
use super::target::transport_of;
use super::ways::{Claim, Way};
use super::{judge, survey};
use crate::inventory::Inventory;

/// Each way on which the host's firewall stopped a probe. A way that cannot be probed, as on an old
/// kernel, is left to `why`, which says so.
pub fn drops(host: &Host, inventory: &Inventory) -> Result<Vec<(String, Box<Failure>)>> {
    let (facts, claims) = (survey::host(host)?, Claim::all(inventory));
    let (mut prober, mut tried, mut found) = (Prober::new(host), BTreeSet::new(), Vec::new());
    for claim in &claims {
        let way = Way::new(claim, None, &claims, &facts);
        let is_open_to_all = claim.holds()
            && !claim.has_conditions
            && transport_of(way.protocol()).is_some()
            && (way.dialled).is_some_and(|to| !to.ip().is_loopback() && facts.has_address(to.ip()));
        if is_open_to_all
            && tried.insert((&claim.id.network, way.family()))
            && let Ok(journey) = prober.inbound(&way, None)
        {
            let failure = judge::drop_on_host(&facts, &journey, claim.server);
            found.extend(failure.map(|failure| (way.to_string(), failure)));
        }
    }
    Ok(found)
}
