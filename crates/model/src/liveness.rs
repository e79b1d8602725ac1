//! Who is alive, and what may be taken from whom.

use std::fmt;

use crate::Stamp;

/// Where an attachment was made: what it takes to tell whether it has died.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub boot_id: String,
    /// The cookie of the host's own namespace.
    pub host: Option<u64>,
    pub tag: Tag,
}

/// Which link has the attachment's alternative name. It vanishes with the container's namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tag {
    #[default]
    Nowhere,
    OnHost,
    /// The container's interface, in the namespace that the host knows by this ID.
    InNamespace(i32),
}

/// What shows whether an attachment that has no link on the host is still there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// Nothing can, so it counts as live.
    None,
    Died,
    /// It lives while the namespace with this ID has its tag.
    TagIn(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    /// Its link exists, or nothing could tell us that it does not.
    Live,
    /// It has no link, but a call is at work on it.
    InFlight,
    Dead,
}

impl Origin {
    /// As seen from the boot and the host of `here`.
    pub fn evidence(&self, here: &Self) -> Evidence {
        let is_another_hosts =
            (self.host.zip(here.host)).is_some_and(|(theirs, ours)| theirs != ours);
        match self.tag {
            _ if self.boot_id != here.boot_id => Evidence::Died,
            // Nested hosts may share journals, and cannot see each other's links.
            _ if is_another_hosts => Evidence::None,
            Tag::Nowhere => Evidence::None,
            Tag::OnHost => Evidence::Died,
            Tag::InNamespace(id) => Evidence::TagIn(id),
        }
    }

    pub fn is_on_same_host(&self, here: &Self) -> bool {
        (&self.boot_id, self.host) == (&here.boot_id, here.host)
    }

    /// Reads the word that [`Display`](fmt::Display) writes.
    pub fn parse(word: &str) -> Option<Self> {
        let (boot_id, rest) = word.split_once('.')?;
        let (host, tag) = rest.split_once('.')?;
        let namespace = tag.strip_prefix('n').and_then(|id| id.parse().ok());
        Some(Self {
            boot_id: boot_id.into(),
            host: host.parse().ok(),
            tag: match namespace {
                Some(id) => Tag::InNamespace(id),
                None if tag == "w" => Tag::OnHost,
                None => Tag::Nowhere,
            },
        })
    }
}

/// One word, for the notes on rules and leases that outlast a lost journal. Releases share it.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.host.map(|cookie| cookie.to_string());
        write!(f, "{}.{}.", self.boot_id, host.unwrap_or_default())?;
        match self.tag {
            Tag::Nowhere => f.write_str("u"),
            Tag::OnHost => f.write_str("w"),
            Tag::InNamespace(id) => write!(f, "n{id}"),
        }
    }
}

/// Whom a removal without a DEL may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GcScope {
    Dead,
    /// Also one whose namespace lives on, with no process and no socket in it.
    Abandoned,
    Live,
}

impl GcScope {
    /// For GC of one attachment; `None` if it stays. The runtime's list is its word, and
    /// `is_listed` is `None` if it sent none.
    pub fn of_gc(is_listed: Option<bool>) -> Option<Self> {
        match is_listed {
            Some(true) => None,
            Some(false) => Some(Self::Live),
            // A pod that is still pulling its image has no process either.
            None => Some(Self::Dead),
        }
    }

    /// `is_abandoned` reads every process's namespace, so it is asked only if that decides.
    pub fn covers<E>(
        self,
        liveness: Liveness,
        is_abandoned: impl FnOnce() -> Result<bool, E>,
    ) -> Result<bool, E> {
        match (self, liveness) {
            (Self::Live, _) | (_, Liveness::Dead) => Ok(true),
            (Self::Abandoned, Liveness::Live) => is_abandoned(),
            (Self::Dead, Liveness::Live) | (_, Liveness::InFlight) => Ok(false),
        }
    }
}

/// What a sweep does with a dead attachment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sweep {
    NoteDeath,
    /// It keeps its address, in case it comes back.
    Keep,
    Forget,
}

impl Sweep {
    pub fn of(dead_since: Option<Stamp>, now: Stamp) -> Self {
        match dead_since {
            None => Self::NoteDeath,
            Some(since) if now.since(since) >= Stamp::MEMORY => Self::Forget,
            Some(_) => Self::Keep,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TAGS: [Tag; 3] = [Tag::Nowhere, Tag::OnHost, Tag::InNamespace(7)];

    fn origin(boot_id: &str, host: u64, tag: Tag) -> Origin {
        Origin {
            boot_id: boot_id.into(),
            host: Some(host),
            tag,
        }
    }

    #[test]
    fn only_a_missing_tag_or_a_reboot_shows_death() {
        let here = origin("now", 1, Tag::Nowhere);
        let evidence = |boot_id, host| TAGS.map(|tag| origin(boot_id, host, tag).evidence(&here));
        assert_eq!(
            evidence("now", 1),
            [Evidence::None, Evidence::Died, Evidence::TagIn(7)]
        );
        assert_eq!(evidence("before", 1), [Evidence::Died; 3]);
        assert_eq!(evidence("now", 2), [Evidence::None; 3]);
    }

    #[test]
    fn an_origin_survives_being_a_word_and_the_first_releases_words_are_read() {
        for tag in TAGS {
            let written = origin("a-b", 9, tag);
            assert_eq!(Origin::parse(&written.to_string()), Some(written));
        }
        assert_eq!(Origin::parse("b.9.w"), Some(origin("b", 9, Tag::OnHost)));
        assert_eq!(Origin::parse("b.9.u"), Some(origin("b", 9, Tag::Nowhere)));
    }

    #[test]
    fn a_container_in_use_is_taken_only_on_the_runtimes_word_or_by_force() {
        let covers = |reach: GcScope, liveness, is_abandoned| {
            reach.covers(liveness, || Ok::<_, ()>(is_abandoned)) == Ok(true)
        };
        assert_eq!(GcScope::of_gc(Some(true)), None);
        let (unlisted, no_list) = (GcScope::of_gc(Some(false)), GcScope::of_gc(None));
        assert!(covers(unlisted.unwrap(), Liveness::Live, false));
        assert_eq!(no_list, Some(GcScope::Dead));
        assert!(covers(GcScope::Abandoned, Liveness::Live, true));
        for reach in [GcScope::Dead, GcScope::Abandoned] {
            assert!(covers(reach, Liveness::Dead, false));
            assert!(!covers(reach, Liveness::Live, false));
            assert!(!covers(reach, Liveness::InFlight, true));
        }
        assert!(!covers(GcScope::Dead, Liveness::Live, true));
    }

    #[test]
    fn the_dead_are_forgotten_a_week_after_they_are_first_seen_dead() {
        let day = |number: u64| Stamp {
            boot_number: 1,
            uptime_ms: number * 24 * 3_600_000,
            unix_seconds: 0,
        };
        assert_eq!(Sweep::of(None, day(30)), Sweep::NoteDeath);
        assert_eq!(Sweep::of(Some(day(30)), day(36)), Sweep::Keep);
        assert_eq!(Sweep::of(Some(day(30)), day(37)), Sweep::Forget);
    }
}
