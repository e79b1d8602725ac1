//! The rules of the reference plugins' nftables back end. We recognise them, so that its
//! containers can be checked and removed. [`crate::ReferenceRules`] writes them.

use cni::{AttachmentId, digest};
use kernel::{Family, address_from};

use crate::nft::{Field, ListedRule, Rule, Table};
use crate::{HostPort, Owner, Plan, Protocol, Purpose, Result, Ruleset};

pub(crate) const MASQUERADE: Table = Table::Inet("cni_plugins_masquerade");
pub(crate) const SPOOF_CHECK: Table = Table::Bridge("nat");
pub(crate) const PORT_CHAINS: [&str; 2] = ["hostports", "hostip_hostports"];

pub(crate) fn port_table(family: Family) -> Table {
    Table::Ip(family, "cni_hostport")
}

/// The host port of a rule such as `[ip daddr A] tcp dport P dnat to B:Q`.
pub(crate) fn host_port(family: Family, rule: &Rule) -> Option<HostPort> {
    let address = rule
        .requires(Field::Destination(family))
        .and_then(address_from);
    Some(HostPort {
        protocol: Protocol::from_number(*rule.requires(Field::Protocol)?.first()?)?,
        port: u16::from_be_bytes(*rule.requires(Field::DestinationPort)?.first_chunk()?),
        address: address.unwrap_or(family.everything().ip()),
    })
}

/// What the comments of an attachment's masquerade rules start with.
pub(crate) fn masquerade_hashes(id: &AttachmentId) -> String {
    let instance = format!("{}:{}", id.ifname, id.container);
    format!("{}-{}", digest(&id.network, 16), digest(instance, 16))
}

pub(crate) fn spoof_chain(id: &AttachmentId) -> String {
    format!("cni-br-iface-{}-{}", id.container, id.ifname)
}

impl Plan<'_> {
    pub(crate) fn reference_rules(
        &mut self,
        owner: &Owner,
        purpose: Purpose,
    ) -> Result<Vec<(Table, &'static str, ListedRule)>> {
        let mut found = Vec::new();
        let Some(id) = &owner.id else {
            return Ok(found);
        };
        let mut gather = |table, chain, fits: &dyn Fn(&Rule) -> bool| {
            found.extend(
                self.nft
                    .rules(table, chain)?
                    .iter()
                    .filter(|listed| fits(&listed.rule))
                    .map(|rule| (table, chain, rule.clone())),
            );
            Ok::<_, crate::Error>(())
        };
        match purpose {
            Purpose::Ports => {
                // These name only the container. Its addresses tell this network's from another's.
                for family in Family::BOTH {
                    let fits = |rule: &Rule| {
                        let masqueraded =
                            || address_from(rule.requires(Field::Destination(family))?);
                        let container = rule.dnat_address().or_else(masqueraded);
                        rule.comment == id.container
                            && (owner.addresses.is_empty()
                                || container
                                    .is_some_and(|address| owner.addresses.contains(&address)))
                    };
                    for chain in PORT_CHAINS.into_iter().chain(["masquerading"]) {
                        gather(port_table(family), chain, &fits)?;
                    }
                }
            }
            Purpose::Masquerade => {
                let hashes = masquerade_hashes(id);
                gather(MASQUERADE, "masq_checks", &|rule| {
                    rule.comment.starts_with(&hashes)
                })?;
            }
            Purpose::SourceFilter => gather(SPOOF_CHECK, "PREROUTING", &|rule| {
                rule.target() == Some(&spoof_chain(id))
            })?,
            Purpose::Forward => {}
        }
        Ok(found)
    }

    /// Whether the reference's rules do the work of `rules`.
    pub(crate) fn reference_covers(&mut self, owner: &Owner, rules: &Ruleset) -> Result<bool> {
        let found = self.reference_rules(owner, rules.purpose)?;
        let publishes = |port: &HostPort| {
            let table = port_table(port.family());
            found.iter().any(|(of, _, listed)| {
                *of == table && host_port(port.family(), &listed.rule) == Some(*port)
            })
        };
        let enough = rules.purpose != Purpose::Masquerade || found.len() >= owner.addresses.len();
        Ok(!found.is_empty() && enough && rules.ports.iter().all(publishes))
    }

    pub(crate) fn release_reference(&mut self, owner: &Owner, purpose: Purpose) -> Result<()> {
        for (table, chain, ListedRule { handle, rule }) in self.reference_rules(owner, purpose)? {
            if let Table::Ip(family, _) = table {
                let port = host_port(family, &rule);
                self.rerouted.extend(port);
                self.moved.extend(port);
            }
            self.nft
                .delete_rules(table, chain, |one| one.handle == handle)?;
        }
        if let (Purpose::SourceFilter, Some(id)) = (purpose, &owner.id) {
            // The kernel refuses to look up a longer name, and so has none.
            for chain in [spoof_chain(id), spoof_chain(id) + "-mac"]
                .iter()
                .filter(|chain| chain.len() < 256)
            {
                self.nft.delete_chain(SPOOF_CHECK, chain)?;
            }
        }
        Ok(())
    }
}
