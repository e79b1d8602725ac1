//! Compares an attachment's share of a table with the kernel.

use std::collections::HashSet;

use cni::digest;

use super::bypass;
use crate::nft::layout::{self, OWNERS};
use crate::nft::{Chain, Listed, Rules, Set, Share, Table, Value};
use crate::{ElementProblem, Error, Fault, Owner, OwnerMarker, Plan, Purpose, Result};

/// The key of an owner marker.
fn marker_key(owner: &Owner, purpose: Purpose) -> Vec<u8> {
    let number = u64::from_str_radix(&digest(format!("{} {}", owner.key, purpose.word()), 16), 16);
    number.unwrap_or_default().to_be_bytes().into()
}

/// Ends a marker's comment. While it matches, the share lists every element that
/// the owner has, and nobody needs to search the sets.
fn fingerprint(share: &Share) -> String {
    let keys: Vec<_> = share
        .elements
        .iter()
        .flat_map(|element| [element.set.name.as_bytes(), &element.key])
        .collect();
    digest(keys.concat(), 8)
}

fn is_owned(listed: &Listed, owner: &Owner) -> bool {
    Owner::named_in(&listed.comment).is_some_and(|key| key == owner.key)
}

impl Plan<'_> {
    pub(crate) fn want_share(
        &mut self,
        owner: &Owner,
        purpose: Purpose,
        share: &Share,
    ) -> Result<()> {
        let table = share.table;
        let sets = [layout::sets(purpose), &[OWNERS]].concat();
        self.want_chains(table, &sets, &share.chains)?;
        self.want_marker(owner, purpose, share)?;
        self.nft.read_ahead(table, share.places())?;
        let comment = owner.comment();
        for element in &share.elements {
            let problem = match self.nft.element(table, element.set.name, &element.key)? {
                None => ElementProblem::Missing,
                Some(actual) if !is_owned(&actual, owner) => {
                    ElementProblem::BelongsTo(actual.comment)
                }
                Some(actual) if actual.value != element.value => ElementProblem::Changed,
                Some(_) => continue,
            };
            // The elements of one port all have the same role.
            let role = element.role.clone();
            let fault = Fault::Element { role, problem };
            if self.faults.last() != Some(&fault) {
                self.faults.push(fault);
            }
            let wanted = Listed {
                key: element.key.clone(),
                value: element.value.clone(),
                comment: comment.clone(),
            };
            self.nft.put_element(table, element.set.name, wanted)?;
        }
        Ok(())
    }

    /// Also deletes the owner's elements that `share` no longer has.
    fn want_marker(&mut self, owner: &Owner, purpose: Purpose, share: &Share) -> Result<()> {
        let (table, fingerprint) = (share.table, fingerprint(share));
        let wanted = Listed {
            key: marker_key(owner, purpose),
            value: Value::None,
            comment: format!("{} {fingerprint}", owner.marker(purpose)),
        };
        match self.nft.element(table, OWNERS.name, &wanted.key)? {
            Some(actual) if actual.comment == wanted.comment => return Ok(()),
            Some(actual) if !actual.comment.ends_with(&fingerprint) => {
                self.search_and_delete(owner, purpose, table, &share.places().collect())?;
            }
            _ => {}
        }
        self.nft.put_element(table, OWNERS.name, wanted)
    }

    /// Plans for a table of ours to have these sets and chains.
    pub(crate) fn want_chains(
        &mut self,
        table: Table,
        sets: &[Set],
        chains: &[Chain],
    ) -> Result<()> {
        if self.nft.client.0.is_none() {
            return Err(Error::NoNftables(
                "the nftables back end, like macspoofchk,",
            ));
        }
        let was_active = self.nft.activate(table)?;
        if !was_active {
            let table = table.to_string();
            self.faults.push(Fault::Table { table });
        }
        for &set in sets {
            match self.nft.shape(table, set.name)? {
                Some(shape) if shape == set.shape(table) => continue,
                // Its chains have to let go of it, and then show as changed.
                Some(_) => {
                    for chain in chains {
                        if let Rules::Built(_) = chain.rules {
                            self.nft.flush_chain(table, &chain.name)?;
                        }
                    }
                    self.nft.delete_set(table, set.name)?;
                }
                None => {}
            }
            self.nft.add_set(table, set)?;
        }
        for chain in chains {
            if self.nft.has(table, chain)? {
                continue;
            }
            self.nft.write_chain(table, chain)?;
            if was_active {
                self.faults.push(Fault::Chain {
                    table: table.to_string(),
                    chain: chain.name.clone(),
                });
            }
        }
        Ok(())
    }

    /// Deletes all that `owner` has in a table. `recorded` is what it is thought to have.
    pub(crate) fn release_share(
        &mut self,
        owner: &Owner,
        purpose: Purpose,
        table: Table,
        recorded: Option<&Share>,
    ) -> Result<()> {
        (self.nft).read_ahead(table, recorded.into_iter().flat_map(Share::places))?;
        for element in recorded.iter().flat_map(|share| &share.elements) {
            let actual = self.nft.element(table, element.set.name, &element.key)?;
            if actual.is_some_and(|actual| is_owned(&actual, owner)) {
                self.delete_element(table, element.set, &element.key)?;
            }
            // An ADD that was cut short may have left the chain without its element.
            if let Value::Jump(chain) = &element.value {
                self.nft.delete_if_unused(table, chain);
            }
        }
        let key = marker_key(owner, purpose);
        if let Some(marker) = self.nft.element(table, OWNERS.name, &key)? {
            if !recorded.is_some_and(|share| marker.comment.ends_with(&fingerprint(share))) {
                self.search_and_delete(owner, purpose, table, &HashSet::new())?;
            }
            self.nft.delete_element(table, OWNERS.name, &key)?;
        }
        Ok(())
    }

    fn search_and_delete(
        &mut self,
        owner: &Owner,
        purpose: Purpose,
        table: Table,
        kept: &HashSet<(&str, &[u8])>,
    ) -> Result<()> {
        for &set in layout::sets(purpose) {
            for key in self.nft.keys_of(table, set.name, &owner.key)? {
                if !kept.contains(&(set.name, &key)) {
                    self.delete_element(table, set, &key)?;
                }
            }
        }
        Ok(())
    }

    fn delete_element(&mut self, table: Table, set: Set, key: &[u8]) -> Result<()> {
        let port = layout::port_at(table, set, key);
        self.rerouted.extend(port);
        self.moved.extend(port.filter(bypass::concerns_our_table));
        self.nft.delete_element(table, set.name, key)
    }

    pub(crate) fn has_nft_marker(&mut self, owner: &Owner, purpose: Purpose) -> Result<bool> {
        let key = marker_key(owner, purpose);
        for table in layout::tables(purpose) {
            if self.nft.element(table, OWNERS.name, &key)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(crate) fn nft_markers(&mut self) -> Result<Vec<(Table, OwnerMarker)>> {
        let mut markers = Vec::new();
        for table in [Purpose::Ports, Purpose::SourceFilter]
            .map(layout::tables)
            .concat()
        {
            let listed = self.nft.elements(table, OWNERS.name)?;
            markers.extend(
                listed
                    .iter()
                    .filter_map(|one| Some((table, OwnerMarker::parse(&one.comment)?))),
            );
        }
        Ok(markers)
    }
}
