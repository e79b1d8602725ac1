//! How an operator names attachments, and the shortest names that we can give back.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail};
use cni::AttachmentId;

use crate::output;

/// `ID`, `NETWORK/ID` or `NETWORK/ID/INTERFACE`, where the container's ID may be cut short.
#[derive(Clone)]
pub struct Selector {
    network: Option<String>,
    prefix: String,
    ifname: Option<String>,
}

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (network, prefix, ifname) = match *text.split('/').collect::<Vec<_>>() {
            [prefix] => (None, prefix, None),
            [network, prefix] => (Some(network), prefix, None),
            [network, prefix, ifname] => (Some(network), prefix, Some(ifname)),
            _ => (None, "", None),
        };
        if prefix.is_empty() {
            return Err("expected ID, NETWORK/ID or NETWORK/ID/INTERFACE");
        }
        Ok(Self {
            network: network.map(String::from),
            prefix: prefix.into(),
            ifname: ifname.map(String::from),
        })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.network.as_deref(),
            Some(&self.prefix),
            self.ifname.as_deref(),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join("/"))
    }
}

impl Selector {
    pub fn matches(&self, id: &AttachmentId) -> bool {
        id.container.starts_with(&self.prefix)
            && self.network.as_ref().is_none_or(|name| *name == id.network)
            && self.ifname.as_ref().is_none_or(|name| *name == id.ifname)
    }

    /// Keeps the items of the one container that is meant. A whole ID beats the start of a longer
    /// one.
    pub fn narrow<T>(
        &self,
        items: &mut Vec<T>,
        id_of: impl Fn(&T) -> Option<&AttachmentId>,
    ) -> Result<()> {
        items.retain(|item| id_of(item).is_some_and(|id| self.matches(id)));
        let is_exact = |item: &T| id_of(item).is_some_and(|id| id.container == self.prefix);
        if items.iter().any(is_exact) {
            items.retain(is_exact);
        }
        let ids = items.iter().filter_map(&id_of);
        let containers: BTreeSet<_> = ids.map(|id| id.container.clone()).collect();
        match containers.len() {
            0 => bail!("no attachment matches \"{self}\": see `holdfast ls` and `holdfast log`"),
            1 => Ok(()),
            _ => bail!(
                "\"{self}\" matches several containers: {}",
                output::at_most(5, &Vec::from_iter(containers)).join(", ")
            ),
        }
    }
}

/// The containers on the host, each with its number of attachments.
pub struct Names(BTreeMap<String, usize>);

impl Names {
    pub fn new<'a>(ids: impl IntoIterator<Item = &'a AttachmentId>) -> Self {
        let mut containers = BTreeMap::new();
        for id in ids {
            *containers.entry(id.container.clone()).or_default() += 1;
        }
        Self(containers)
    }

    /// A generated ID as Nomad or Docker would cut it, unless that is ambiguous.
    pub fn short<'a>(&self, container: &'a str) -> &'a str {
        let is_generated =
            container.len() >= 32 && container.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
        let length = if container.contains('-') { 8 } else { 12 };
        let is_unique = |prefix: &&str| {
            let mut alike = (self.0.range((*prefix).to_owned()..).map(|(name, _)| name))
                .take_while(|name| name.starts_with(prefix));
            alike.all(|name| name == container)
        };
        let prefix = container.get(..length).filter(|_| is_generated);
        prefix.filter(is_unique).unwrap_or(container)
    }

    /// A [`Selector`] for just this attachment, as a word that is safe to paste into a shell.
    pub fn argument(&self, id: &AttachmentId) -> String {
        let short = self.short(&id.container);
        let word = match self.0.get(&id.container) {
            Some(2..) => format!("{}/{short}/{}", id.network, id.ifname),
            _ => short.into(),
        };
        if word
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "/_.-".contains(c))
        {
            word
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    }

    pub fn title(&self, id: &AttachmentId) -> String {
        format!("{}/{}/{}", id.network, self.short(&id.container), id.ifname)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(container: &str, ifname: &str) -> AttachmentId {
        AttachmentId::new("net", container, ifname).unwrap()
    }

    fn select(text: &str) -> Result<Vec<String>> {
        let mut ids = vec![id("web", "eth0"), id("web", "eth1"), id("web2", "eth0")];
        let selector: Selector = text.parse().map_err(anyhow::Error::msg)?;
        selector.narrow(&mut ids, |id| Some(id))?;
        Ok(ids.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn a_selector_means_one_container_or_is_refused() {
        assert_eq!(select("web").unwrap(), ["net/web/eth0", "net/web/eth1"]);
        assert_eq!(select("net/w/eth1").unwrap(), ["net/web/eth1"]);
        for refused in ["we", "other/web", "", "net/", "a/b/c/d"] {
            assert!(select(refused).is_err(), "{refused}");
        }
    }

    #[test]
    fn an_id_is_cut_short_only_while_it_stays_unique() {
        let uuid = |start: &str, end: u8| format!("{start}-0000-0000-0000-00000000000{end}");
        let containers = [
            uuid("aaaaaaaa", 1),
            uuid("aaaaaaaa", 2),
            uuid("bbbbbbbb", 1),
        ];
        let names = Names::new(&containers.each_ref().map(|one| id(one, "eth0")));
        assert_eq!(names.short(&containers[0]), containers[0]);
        assert_eq!(names.short(&containers[2]), "bbbbbbbb");
    }

    #[test]
    fn a_suggested_argument_is_inert_in_a_shell() {
        let ids = [id("web", "eth0"), id("web", "$(x)'")];
        assert_eq!(Names::new(&ids).argument(&ids[1]), r"'net/web/$(x)'\'''");
    }
}
