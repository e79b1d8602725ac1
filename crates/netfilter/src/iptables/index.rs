//! An index of iptables-nft's shared chains, so that one container's call reads no other's rules.
//!
//! The kernel finds a rule only by its handle, and the index lists the handles by topic. Every
//! commit, by any program, raises the generation of nftables. The index holds for one generation,
//! and our own commits carry it to the next. After any other, each chain is listed anew.

use std::cell::{Cell, RefCell, RefMut};
use std::fs;
use std::path::PathBuf;

use super::Tool;
use super::layout::{BUILT_IN, FORWARD, OWNERS, PORTS};
use super::listing::{Added, Listing, Record, checksum};
use super::memory::Memory;
use crate::nft::Client;
use crate::{Flavour, Result};

/// The first is only a hint, and so outlasts its generation: FORWARD may be too long to list.
const CHAINS: [(&str, &str); 6] = [
    ("filter", BUILT_IN),
    ("filter", FORWARD),
    ("filter", OWNERS),
    ("nat", "POSTROUTING"),
    ("nat", PORTS),
    ("nat", OWNERS),
];
/// In place of the length of a chain that has not been listed.
const UNLISTED: u32 = u32::MAX;

/// One of the indexed chains, in one family.
#[derive(Clone, Copy)]
pub(super) struct Slot(usize);

impl Slot {
    pub fn of(tool: Tool, table: &str, chain: &str) -> Option<Self> {
        let number = CHAINS.iter().position(|&one| one == (table, chain))?;
        (tool.flavour == Flavour::Nft).then_some(Self(2 * number + tool.family.pick(0, 1)))
    }
}

#[derive(Debug, Default, PartialEq)]
struct Contents {
    /// The kernel has no generation 0.
    generation: u32,
    listings: [Option<Listing>; 2 * CHAINS.len()],
}

impl Contents {
    /// Another release may name its topics otherwise.
    fn seal(body: &[u8]) -> [u8; 4] {
        checksum((env!("CARGO_PKG_VERSION"), body))
    }

    fn encode(&self) -> Vec<u8> {
        let records = self.listings.iter().flatten().map(Listing::len);
        let mut bytes = Vec::with_capacity(size_of::<Record>() * (records.sum::<usize>() + 8));
        bytes.extend(self.generation.to_ne_bytes());
        for listing in &self.listings {
            let length = listing.as_ref().map_or(UNLISTED, |one| one.len() as u32);
            bytes.extend(length.to_ne_bytes());
            bytes.extend_from_slice(
                listing
                    .as_ref()
                    .map_or(&[], |one| one.records().as_flattened()),
            );
        }
        bytes.extend(Self::seal(&bytes));
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (body, _) =
            (bytes.split_last_chunk()).filter(|&(body, &end)| end == Self::seal(body))?;
        let (generation, mut rest) = body.split_first_chunk()?;
        let mut contents = Self {
            generation: u32::from_ne_bytes(*generation),
            ..Self::default()
        };
        for listing in &mut contents.listings {
            let length = u32::from_ne_bytes(rest.split_off(..4)?.try_into().ok()?);
            if length != UNLISTED {
                let records = rest.split_off(..size_of::<Record>() * length as usize)?;
                *listing = Some(Listing::from(records.as_chunks().0.to_vec()));
            }
        }
        Some(contents)
    }

    /// Forgets what may have changed, unless it is known to hold for `generation`.
    fn move_to(&mut self, generation: u32) {
        if self.generation != generation {
            let [_hints_v4, _hints_v6, others @ ..] = &mut self.listings;
            others.fill(None);
            self.generation = generation;
        }
    }
}

pub(crate) struct Index {
    path: PathBuf,
    contents: RefCell<Contents>,
    memory: RefCell<Memory>,
    /// Whether the present plan has asked for the generation.
    is_current: Cell<bool>,
    is_saved: Cell<bool>,
}

impl Index {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            contents: RefCell::default(),
            memory: RefCell::default(),
            is_current: Cell::new(false),
            is_saved: Cell::new(true),
        }
    }

    /// Has the next look-up ask whether the rules have changed.
    pub fn doubt(&self) {
        self.is_current.set(false);
    }

    /// Notes that a rule is asked for by its handle.
    pub(super) fn count_read(&self) {
        self.memory.borrow_mut().count_read();
    }

    /// `None` while the process has read too few rules to gain from it.
    pub(super) fn memory(&self, client: Client) -> Result<Option<RefMut<'_, Memory>>> {
        if !self.memory.borrow().is_in_use() {
            return Ok(None);
        }
        self.bring_up_to_date(client)?;
        Ok(Some(self.memory.borrow_mut()))
    }

    /// Follows a commit of ours in a chain of any kind.
    pub(super) fn forget_chain(&self, table: crate::nft::Table, chain: &str) {
        self.memory.borrow_mut().forget_chain(table, chain);
    }

    pub(super) fn bring_up_to_date(&self, client: Client) -> Result<()> {
        if self.is_current.get() {
            return Ok(());
        }
        let (generation, mut contents) = (client.generation()?, self.contents.borrow_mut());
        if contents.generation != generation {
            self.memory.borrow_mut().forget_all();
            // An index that cannot be read is one that has to be made anew.
            let saved = fs::read(&self.path).ok();
            if let Some(saved) = saved.as_deref().and_then(Contents::decode) {
                *contents = saved;
            }
            contents.move_to(generation);
        }
        self.is_current.set(true);
        Ok(())
    }

    /// Call this before the chain is listed, so that the listing is no older than the generation.
    pub(super) fn listing(&self, client: Client, slot: Slot) -> Result<Option<Listing>> {
        self.bring_up_to_date(client)?;
        Ok(self
            .contents
            .borrow()
            .listings
            .get(slot.0)
            .cloned()
            .flatten())
    }

    pub(super) fn note(&self, slot: Slot, listing: Listing) {
        self.change(slot, |_| Some(listing));
    }

    /// Follows a commit of ours in one chain.
    pub(super) fn edit(&self, slot: Slot, deleted: &[u64], added: &[Added]) {
        self.change(slot, |listing| listing?.edited(deleted, added));
    }

    fn change(&self, slot: Slot, change: impl FnOnce(Option<Listing>) -> Option<Listing>) {
        if let Some(listing) = self.contents.borrow_mut().listings.get_mut(slot.0) {
            *listing = change(listing.take());
            self.is_saved.set(false);
        }
    }

    /// Ends a plan that has made one commit or none, each of whose edits has been followed.
    pub(super) fn save(&self, client: Client, has_committed: bool) -> Result<()> {
        let mut contents = self.contents.borrow_mut();
        if has_committed {
            contents.generation = contents.generation.wrapping_add(1);
            let generation = client.generation()?;
            if contents.generation != generation {
                self.memory.borrow_mut().forget_all();
            }
            contents.move_to(generation);
        }
        let is_news = !self.is_saved.replace(true) || has_committed;
        if is_news && contents.listings.iter().any(Option::is_some) {
            // CHECK reads it without a lock. Without it, calls are only slower.
            let (path, draft) = (&self.path, self.path.with_added_extension("new"));
            let written = fs::write(&draft, contents.encode());
            if let Err(error) = written.and_then(|()| fs::rename(&draft, path)) {
                cni::warn(format_args!("cannot update the index {path:?}: {error}"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::iptables::listing::tests::listing;

    fn contents() -> Contents {
        let mut contents = Contents {
            generation: 7,
            ..Contents::default()
        };
        contents.listings[1] = Some(listing(&[("a", 1)]));
        contents.listings[2] = Some(Listing::default());
        contents.listings[8] = Some(listing(&[("b", 2), ("c", 3)]));
        contents
    }

    #[test]
    fn only_the_hints_outlast_their_generation() {
        let mut moved = contents();
        moved.move_to(7);
        assert_eq!(moved, contents());
        moved.move_to(8);
        let kept = Vec::from_iter(moved.listings.iter().flatten());
        assert_eq!(kept, [&listing(&[("a", 1)])]);
    }

    #[test]
    fn a_file_that_is_cut_or_altered_anywhere_is_not_read() {
        let bytes = contents().encode();
        assert_eq!(Contents::decode(&bytes), Some(contents()));
        for at in 0..bytes.len() {
            let mut altered = bytes.clone();
            altered[at] ^= 1;
            assert_eq!(Contents::decode(&altered), None);
            assert_eq!(Contents::decode(&bytes[..at]), None);
        }
    }
}
