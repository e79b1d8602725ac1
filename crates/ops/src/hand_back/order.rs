//! Who is handed back first. Under the reference plugins the oldest rule for a port wins, so the
//! holder's has to be written before those of the claims that wait, and theirs from the newest on.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use cni::AttachmentId;
use engine::attachment::liveness;
use engine::{Host, Result};
use model::{Claim, Claims, Record};

/// The dead come first, since their ports go to the living.
pub fn hand_back_order<'a>(
    host: &Host,
    records: impl IntoIterator<Item = &'a Record>,
) -> Result<Vec<AttachmentId>> {
    let (mut dead, mut portless, mut claims) = (Vec::new(), Vec::new(), Vec::new());
    for record in records {
        if liveness::is_gone(host, &record.id.key(), record)? {
            dead.push(record.id.clone());
        } else if let Some(claim) = Claim::of(record, || liveness::forgoes_ports(host, record))? {
            claims.push(claim);
        } else {
            portless.push(record.id.clone());
        }
    }
    Ok([dead, portless, holders_first(claims)].concat())
}

fn holders_first(mut pending: Vec<Claim>) -> Vec<AttachmentId> {
    let mut claims = Claims::default();
    pending.iter().cloned().for_each(|one| claims.insert(one));
    pending.sort_by_key(|claim| Reverse(claim.times.latest));
    let (mut order, mut done) = (Vec::new(), BTreeSet::new());
    while !pending.is_empty() {
        let is_ready = |claim: &Claim| {
            let mut holders = claim.ports.iter().filter_map(|&port| claims.holder(port));
            holders.all(|holder| holder.id == claim.id || done.contains(&holder.id))
        };
        let next = pending.remove(pending.iter().position(is_ready).unwrap_or(0));
        done.insert(next.id.clone());
        order.push(next.id);
    }
    order
}

#[cfg(test)]
mod tests {
    use model::{ClaimTimes, Stamp};
    use netfilter::{HostPort, Protocol};

    use super::*;

    fn claim(network: &str, container: &str, uptime_ms: u64) -> Claim {
        let at = Stamp {
            uptime_ms,
            ..Stamp::default()
        };
        let port = HostPort {
            protocol: Protocol::Tcp,
            port: 80,
            address: [0; 4].into(),
        };
        Claim {
            id: AttachmentId::new(network, container, "eth0").unwrap(),
            namespace: None,
            times: ClaimTimes {
                first: at,
                latest: at,
            },
            ports: [port].into(),
            forgone: [].into(),
            behind: Default::default(),
        }
    }

    #[test]
    fn a_ports_claims_come_in_the_order_in_which_they_would_get_it() {
        let claims = vec![
            claim("a", "oldest", 1),
            claim("b", "holder", 4),
            claim("a", "holder", 3),
            claim("a", "older", 2),
        ];
        let order = holders_first(claims).into_iter().map(|id| id.to_string());
        let expected = ["a/holder", "b/holder", "a/older", "a/oldest"];
        assert!(order.eq(expected.map(|name| format!("{name}/eth0"))));
    }
}
