//! The rules of the reference plugins' nftables back end. We never write these;
//! we recognise them, so that its containers can be checked and removed.

use cni::{AttachmentId, digest};
use kernel::{Family, address_from, octets};

use crate::nft::{Outline, Table};
use crate::{HostPort, Owner, Plan, Protocol, Purpose, Result, Ruleset};

const MASQUERADE: Table = Table::Inet("cni_plugins_masquerade");
const SPOOF_CHECK: Table = Table::Bridge("nat");
pub(crate) const PORT_CHAINS: [&str; 2] = ["hostports", "hostip_hostports"];

pub(crate) fn port_table(family: Family) -> Table {
    Table::Ip(family, "cni_hostport")
}

/// The host port of a rule such as `[ip daddr A] tcp dport P dnat to B:Q`.
pub(crate) fn host_port(family: Family, rule: &Outline) -> Option<HostPort> {
    let mut operands = rule.operands.iter().map(Vec::as_slice).rev();
    let (port, &[protocol]) = (operands.next()?.try_into().ok()?, operands.next()?) else {
        return None;
    };
    let address = operands
        .next()
        .and_then(address_from)
        .unwrap_or(family.everything().ip());
    Some(HostPort {
        protocol: Protocol::from_number(protocol)?,
        port: u16::from_be_bytes(port),
        address,
    })
}

fn spoof_chain(id: &AttachmentId) -> String {
    format!("cni-br-iface-{}-{}", id.container, id.ifname)
}

impl Plan<'_> {
    fn reference_rules(
        &self,
        owner: &Owner,
        purpose: Purpose,
    ) -> Result<Vec<(Table, &'static str, Outline)>> {
        let mut found = Vec::new();
        let Some(id) = &owner.id else {
            return Ok(found);
        };
        let mut gather = |table, chain, fits: &dyn Fn(&Outline) -> bool| {
            found.extend(
                self.nft
                    .rules(table, chain)?
                    .into_iter()
                    .filter(fits)
                    .map(|rule| (table, chain, rule)),
            );
            Ok::<_, crate::Error>(())
        };
        match purpose {
            Purpose::Ports => {
                // These name only the container. Its addresses tell this network's from another's.
                let addresses: Vec<_> = owner
                    .addresses
                    .iter()
                    .map(|&address| octets(address))
                    .collect();
                let fits = |rule: &Outline| {
                    let mut values = rule.operands.iter().chain(&rule.arguments);
                    rule.comment == id.container
                        && (addresses.is_empty() || values.any(|value| addresses.contains(value)))
                };
                for family in Family::BOTH {
                    for chain in PORT_CHAINS.into_iter().chain(["masquerading"]) {
                        gather(port_table(family), chain, &fits)?;
                    }
                }
            }
            Purpose::Masquerade => {
                let hashes = format!(
                    "{}-{}",
                    digest(&id.network, 16),
                    digest(format!("{}:{}", id.ifname, id.container), 16)
                );
                gather(MASQUERADE, "masq_checks", &|rule| {
                    rule.comment.starts_with(&hashes)
                })?;
            }
            Purpose::SourceFilter => gather(SPOOF_CHECK, "PREROUTING", &|rule| {
                rule.target == spoof_chain(id)
            })?,
            Purpose::Forward => {}
        }
        Ok(found)
    }

    /// Whether the reference's rules do the work of `rules`.
    pub(crate) fn reference_covers(&self, owner: &Owner, rules: &Ruleset) -> Result<bool> {
        let found = self.reference_rules(owner, rules.purpose)?;
        let publishes = |port: &HostPort| {
            let table = port_table(port.family());
            found
                .iter()
                .any(|(of, _, rule)| *of == table && host_port(port.family(), rule) == Some(*port))
        };
        let enough = rules.purpose != Purpose::Masquerade || found.len() >= owner.addresses.len();
        Ok(!found.is_empty() && enough && rules.ports.iter().all(publishes))
    }

    pub(crate) fn release_reference(&mut self, owner: &Owner, purpose: Purpose) -> Result<()> {
        for (table, chain, rule) in self.reference_rules(owner, purpose)? {
            if let Table::Ip(family, _) = table {
                self.rerouted.extend(host_port(family, &rule));
            }
            self.batch.delete_rule(table, chain, rule.handle);
        }
        if let (Purpose::SourceFilter, Some(id)) = (purpose, &owner.id) {
            // The kernel refuses to look up a longer name, and so has none.
            for chain in [spoof_chain(id), spoof_chain(id) + "-mac"]
                .iter()
                .filter(|chain| chain.len() < 256)
            {
                if self.nft.has_chain(SPOOF_CHECK, chain)? {
                    self.batch.delete_chain(SPOOF_CHECK, chain);
                }
            }
        }
        Ok(())
    }
}
