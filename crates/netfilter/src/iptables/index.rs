//! An index of iptables-nft's forwarding rules, so that one container's call reads no other's.
//!
//! The kernel finds a rule only by its handle. The index is a file that lists the handles by
//! address and by owner. It is a hint and no more: each rule is then read from the kernel, and the
//! chains are listed whole if the file is missing, or anything differs from what it says.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{fs, io};

use kernel::Family;
use memchr::memmem;

use super::chain::{Chain, Entry, Site};
use super::layout::{FORWARD, OWNERS};
use super::{Rule, Table, Test};
use crate::nft::Echo;
use crate::{Owner, OwnerMarker, Result};

const CHAINS: [&str; 3] = ["FORWARD", FORWARD, OWNERS];
/// In place of an address or an owner.
const NONE: &str = "-";
/// The kernel's echoes of more new rules than this might not fit the socket.
const ECHO_LIMIT: usize = 64;

/// What the journal leads a caller to expect of an owner's forwarding rules.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expected {
    /// They are new or gone, so the index is believed if it has none.
    Nothing,
    Rules,
}

fn path_of(stem: &Path, family: Family) -> PathBuf {
    stem.with_added_extension(family.pick("ipv4", "ipv6"))
}

/// A rule's line: its chain, its handle, its address and its owner. `None` if no call needs it.
fn line_of(rule: &Rule, handle: u64) -> Option<String> {
    let is_shared = match &*rule.chain {
        "FORWARD" => rule.jumps_to()?.starts_with("CNI-"),
        _ => rule.jumps_to().is_some() || rule.tests().any(|test| matches!(test, Test::Mark(_))),
    };
    let address = match is_shared {
        true => NONE.into(),
        false if rule.chain == "FORWARD" => return None,
        false => rule.subject()?.to_string(),
    };
    let marker = OwnerMarker::parse(&rule.comment);
    let owner = marker.as_ref().map_or(NONE, |marker| &marker.key);
    Some(format!("{} {handle} {address} {owner}", rule.chain))
}

/// The handles that the jumps in FORWARD had, even if the index is out of date.
pub(super) fn jump_handles(stem: &Path, family: Family) -> Vec<u64> {
    let handle_in = |line: &str| {
        line.strip_prefix("FORWARD ")?
            .split(' ')
            .next()?
            .parse()
            .ok()
    };
    read(stem, family).lines().filter_map(handle_in).collect()
}

/// An index that cannot be read is one that has to be made anew.
fn read(stem: &Path, family: Family) -> String {
    fs::read_to_string(path_of(stem, family)).unwrap_or_default()
}

/// Where the lines that contain `text` are. Taking each line apart would cost a millisecond a call
/// among a thousand containers.
fn lines_with<'a>(lines: &'a str, text: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
    memmem::find_iter(lines.as_bytes(), text).filter_map(|at| {
        let (before, after) = lines.split_at_checked(at)?;
        let start = before.rfind('\n').map_or(0, |end| end + 1);
        Some(start..after.find('\n').map_or(lines.len(), |end| at + end + 1))
    })
}

/// The lines about `owner` or about nobody, and the text of the others.
fn split<'i>(lines: &'i str, owner: &Owner) -> (Vec<&'i str>, String) {
    let marked = lines_with(lines, &owner.key).filter_map(|line| lines.get(line));
    let marked = marked.filter_map(|line| line.split(' ').nth(2));
    let mut addresses: Vec<_> = marked.chain([NONE]).map(String::from).collect();
    addresses.extend(owner.addresses.iter().map(IpAddr::to_string));
    let mut places = BTreeMap::new();
    for address in addresses {
        places
            .extend(lines_with(lines, &format!(" {address} ")).map(|line| (line.start, line.end)));
    }
    let (mut wanted, mut others, mut next) = (Vec::new(), String::new(), 0);
    for (start, end) in places {
        others.extend(lines.get(next..start));
        wanted.extend(lines.get(start..end).map(str::trim_end));
        next = end;
    }
    others.extend(lines.get(next..));
    (wanted, others)
}

impl Table<'_> {
    /// Changes when the table or a chain is made anew, or a chain gains or loses a rule.
    fn revision(&self) -> Result<Option<String>> {
        let table = self.tool.nft_table(self.name);
        let Some(mut revision) = self.client.table_handle(table)?.map(|one| one.to_string()) else {
            return Ok(None);
        };
        for chain in [FORWARD, OWNERS] {
            let head = self.client.chain(table, chain)?;
            revision.extend(head.map(|head| format!(" {chain} {} {}", head.handle, head.uses)));
        }
        Ok(Some(revision))
    }

    /// Reads just the shared rules and those of `owner`, if the index can say where they are.
    pub(crate) fn focus_on(
        &mut self,
        stem: &Path,
        owner: &Owner,
        expected: Expected,
    ) -> Result<()> {
        let (family, table) = (self.tool.family, self.tool.nft_table(self.name));
        let index = read(stem, family);
        let Some((revision, lines)) = index.split_once('\n') else {
            return Ok(());
        };
        let is_whole = index.ends_with('\n');
        if !is_whole || !self.chains.is_empty() || self.revision()?.as_deref() != Some(revision) {
            return Ok(());
        }
        let (wanted, others) = split(lines, owner);
        let mut entries = Vec::new();
        for line in wanted {
            let mut words = line.split(' ');
            let chain = words.next().unwrap_or_default();
            let Some(handle) = words.next().and_then(|handle| handle.parse().ok()) else {
                return Ok(());
            };
            let listed = self.client.rule(table, chain, handle)?;
            match listed.map(|listed| Rule::from_steps(chain, listed.rule, family)) {
                Some(rule) if line_of(&rule, handle).as_deref() == Some(line) => {
                    let site = Site::Handle(handle);
                    entries.push(Entry { rule, site });
                }
                _ => return Ok(()),
            }
        }
        let is_found = |rule: Rule| entries.iter().any(|entry| entry.rule == rule);
        let addresses = owner
            .addresses
            .iter()
            .filter(|&&address| family.has(address));
        let mut accepts = addresses.flat_map(|&address| super::layout::accepts_for(address));
        if expected == Expected::Rules && !accepts.all(is_found) {
            return Ok(());
        }
        self.chains
            .extend(CHAINS.map(|chain| (chain.into(), Chain::default())));
        for entry in entries {
            self.chains
                .entry(entry.rule.chain.clone())
                .or_default()
                .insert(usize::MAX, entry);
        }
        self.unread = Some(others);
        Ok(())
    }

    /// Undoes [`Table::focus_on`], before any edit.
    pub fn widen(&mut self) {
        if self.unread.take().is_some() {
            self.chains
                .retain(|chain, _| !CHAINS.contains(&chain.as_str()));
        }
    }

    /// Whether the index is to be written after this table's edits.
    fn has_news(&self) -> bool {
        match self.unread {
            Some(_) => self.has_edits(),
            None => self.chains.contains_key(FORWARD),
        }
    }

    /// Whether the handles of its new rules are to come from the kernel's echoes.
    pub(super) fn wants_echoes(&self) -> bool {
        self.has_news() && self.new_rules().count() <= ECHO_LIMIT
    }

    fn read_indexed_chains(&mut self) -> Result<()> {
        CHAINS
            .iter()
            .try_for_each(|chain| self.rules(chain).map(drop))
    }

    /// Call before the edits are made. Should we be killed after them, there is no index to believe.
    pub(super) fn withdraw_index(&mut self, stem: &Path) -> Result<()> {
        if self.has_news() {
            self.read_indexed_chains()?;
        }
        let path = path_of(stem, self.tool.family);
        if self.has_edits() && path.exists() {
            warn_unless_done(&path, fs::remove_file(&path));
        }
        Ok(())
    }

    pub(super) fn write_index(&self, stem: &Path, echoes: &[Echo]) -> Result<()> {
        let (family, table) = (self.tool.family, self.tool.nft_table(self.name));
        if !self.has_news() {
            return Ok(());
        }
        if !self.wants_echoes() {
            let mut now = self.reread();
            now.read_indexed_chains()?;
            return now.write_index(stem, &[]);
        }
        let Some(revision) = self.revision()? else {
            return Ok(());
        };
        let entries = CHAINS
            .iter()
            .filter_map(|&chain| self.chains.get(chain))
            .flat_map(Chain::iter);
        let kept = entries.filter_map(|Entry { rule, site }| match *site {
            Site::Handle(handle) => line_of(rule, handle),
            Site::New | Site::Line(_) => None,
        });
        let echoes = echoes
            .iter()
            .filter(|one| one.table == table && CHAINS.contains(&&*one.chain));
        let added = echoes.filter_map(|Echo { chain, listed, .. }| {
            line_of(
                &Rule::from_steps(chain, listed.rule.clone(), family),
                listed.handle,
            )
        });
        let mut index = format!("{revision}\n{}", self.unread.as_deref().unwrap_or_default());
        index.extend(kept.chain(added).map(|line| line + "\n"));
        // CHECK reads it without a lock.
        let path = path_of(stem, family);
        let draft = path.with_added_extension("new");
        warn_unless_done(
            &path,
            fs::write(&draft, index).and_then(|()| fs::rename(&draft, &path)),
        );
        Ok(())
    }
}

/// Without the index, calls are only slower.
fn warn_unless_done(path: &Path, outcome: io::Result<()>) {
    if let Err(error) = outcome {
        cni::warn(format_args!("cannot update the index {path:?}: {error}"));
    }
}

#[cfg(test)]
mod tests {
    use cni::AttachmentId;

    use super::*;

    #[test]
    fn an_owner_needs_the_shared_rules_and_those_of_its_present_and_marked_addresses() {
        let owner = Owner {
            key: AttachmentId::new("net", "web", "eth0").unwrap().key(),
            id: None,
            origin: String::new(),
            addresses: vec!["10.1.0.2".parse().unwrap()],
        };
        let marked = format!("HOLDFAST-OWNERS 9 10.1.0.7 {}", owner.key);
        let ours = [
            "FORWARD 3 - -",
            "CNI-FORWARD 5 10.1.0.2 -",
            "CNI-FORWARD 8 10.1.0.7 -",
            &marked,
        ];
        let others = [
            "CNI-FORWARD 6 10.1.0.22 -",
            "HOLDFAST-OWNERS 7 10.1.0.22 0123",
        ];
        let [a, b, c, d] = ours;
        let index = [a, others[0], b, c, d, others[1], ""].join("\n");
        let others = others.join("\n") + "\n";
        assert_eq!(split(&index, &owner), (ours.into(), others));
    }
}
