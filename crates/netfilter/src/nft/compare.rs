//! Compares an attachment's share of a table with the kernel.

use std::collections::HashSet;

use cni::digest;

use super::layout::{self, STAKES};
use super::model::{Listed, Set, Share, Table, Value};
use crate::{Error, Owner, Plan, Purpose, Result, Stake};

/// The key of an owner's stake.
fn stake_key(owner: &Owner, purpose: Purpose) -> Vec<u8> {
    let number = u64::from_str_radix(&digest(format!("{} {}", owner.key, purpose.word()), 16), 16);
    number.unwrap_or_default().to_be_bytes().into()
}

/// Ends a stake's comment. While it matches, the share lists every element that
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
        if self.nft.0.is_none() {
            return Err(Error::NoNftables(
                "the nftables back end, like macspoofchk,",
            ));
        }
        let table = share.table;
        self.want_chains(purpose, share)?;

        let (key, fingerprint) = (stake_key(owner, purpose), fingerprint(share));
        let wanted = format!("{} {fingerprint}", owner.stake(purpose));
        let actual = self
            .nft
            .element(table, STAKES, &key)?
            .map(|stake| stake.comment);
        if actual
            .as_ref()
            .is_some_and(|actual| !actual.ends_with(&fingerprint))
        {
            let kept = share
                .elements
                .iter()
                .map(|element| (element.set.name, element.key.as_slice()))
                .collect();
            self.search_and_delete(owner, purpose, table, &kept)?;
        }
        if actual.as_ref() != Some(&wanted) {
            self.replace(table, STAKES, &key, actual.is_some(), &Value::None, &wanted);
        }

        let comment = owner.comment();
        for element in &share.elements {
            let actual =
                match self
                    .read_ahead
                    .remove(&(table, element.set.name, element.key.clone()))
                {
                    Some(actual) => actual,
                    None => self.nft.element(table, element.set, &element.key)?,
                };
            let problem = match &actual {
                None => "is missing".into(),
                Some(actual) if !is_owned(actual, owner) => {
                    format!("belongs to {:?}", actual.comment)
                }
                Some(actual) if actual.value != element.value => "has been changed".into(),
                Some(_) => continue,
            };
            self.differences
                .push(format!("{} {problem}", element.meaning));
            self.replace(
                table,
                element.set,
                &element.key,
                actual.is_some(),
                &element.value,
                &comment,
            );
        }
        Ok(())
    }

    fn replace(
        &mut self,
        table: Table,
        set: Set,
        key: &[u8],
        exists: bool,
        value: &Value,
        comment: &str,
    ) {
        if exists {
            self.batch.delete_element(table, set, key);
        }
        self.batch.add_element(table, set, key, value, comment);
    }

    /// A plan may serve many attachments, and looks at what they share once.
    fn is_unseen(&mut self, table: Table, kind: &str, name: &str) -> bool {
        self.seen.insert(format!("{table} {kind} {name}"))
    }

    fn want_chains(&mut self, purpose: Purpose, share: &Share) -> Result<()> {
        let table = share.table;
        let active = !self.is_unseen(table, "table", "") || self.nft.is_active(table)?;
        if !active {
            self.differences
                .push(format!("the nftables table {table} is missing or dormant"));
            self.batch.activate(table);
        }
        for &set in layout::sets(purpose).iter().chain([&STAKES]) {
            if self.is_unseen(table, "set", set.name) && !self.nft.has_set(table, set)? {
                self.batch.add_set(table, set);
            }
        }
        for chain in &share.chains {
            if !self.is_unseen(table, "chain", &chain.name) {
                continue;
            }
            let actual = self.nft.rules(table, &chain.name)?;
            if actual
                .iter()
                .map(|rule| rule.comment.as_str())
                .ne(chain.rules.comments())
            {
                if active {
                    self.differences.push(format!("the rules of the chain {} in the nftables table {table} are missing or changed", chain.name));
                }
                self.batch
                    .write_chain(table, chain, self.nft.has_chain(table, &chain.name)?);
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
        for element in recorded.iter().flat_map(|share| &share.elements) {
            if self
                .nft
                .element(table, element.set, &element.key)?
                .is_some_and(|actual| is_owned(&actual, owner))
            {
                self.delete_element(table, element.set, &element.key);
            }
        }
        let key = stake_key(owner, purpose);
        if let Some(stake) = self.nft.element(table, STAKES, &key)? {
            if !recorded.is_some_and(|share| stake.comment.ends_with(&fingerprint(share))) {
                self.search_and_delete(owner, purpose, table, &HashSet::new())?;
            }
            self.batch.delete_element(table, STAKES, &key);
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
            for listed in self.nft.elements(table, set)? {
                if is_owned(&listed, owner) && !kept.contains(&(set.name, &listed.key)) {
                    self.delete_element(table, set, &listed.key);
                }
            }
        }
        Ok(())
    }

    fn delete_element(&mut self, table: Table, set: Set, key: &[u8]) {
        self.rerouted.extend(layout::port_at(table, set, key));
        self.batch.delete_element(table, set, key);
    }

    pub(crate) fn nft_stakes(&self) -> Result<Vec<Stake>> {
        let mut stakes = Vec::new();
        for table in [Purpose::Ports, Purpose::SourceFilter]
            .map(layout::tables)
            .concat()
        {
            stakes.extend(
                self.nft
                    .elements(table, STAKES)?
                    .iter()
                    .filter_map(|stake| Stake::parse(&stake.comment)),
            );
        }
        Ok(stakes)
    }
}
