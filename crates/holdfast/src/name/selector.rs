//! How an operator names attachments.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail};
use cni::AttachmentId;
use model::DEFAULT_NAMESPACE;

use super::Names;
use crate::output;

const CHOICES_SHOWN: usize = 5;

/// `WHO`, `NETWORK/WHO` or `NETWORK/WHO/INTERFACE`. `WHO` is a container's ID, which may be cut
/// short, or the name of a job or pod, which may have slashes of its own.
#[derive(Clone)]
pub struct Selector(String);

/// How a selector fits an attachment, best first. Only those that it fits best are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    WholeId,
    Name,
    NameWithoutNamespace,
    StartOfId,
}

impl Fit {
    pub fn is_by_id(self) -> bool {
        matches!(self, Self::WholeId | Self::StartOfId)
    }
}

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The third may be empty: the oldest leases name no interface.
        if text.split('/').take(2).any(str::is_empty) {
            return Err("expected ID, NETWORK/ID or NETWORK/ID/INTERFACE");
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Selector {
    pub fn fit(&self, id: &AttachmentId, workload: Option<&str>) -> Option<Fit> {
        let on_network = self.0.strip_prefix(&format!("{}/", id.network));
        let as_interface = on_network.and_then(|who| who.strip_suffix(&format!("/{}", id.ifname)));
        let readings = [Some(&*self.0), on_network, as_interface];
        let readings = readings.into_iter().flatten().filter(|who| !who.is_empty());
        readings
            .filter_map(|who| fit_of(who, &id.container, workload))
            .min()
    }

    /// Keeps the items of the one container that is meant, or of every container of the one job or
    /// pod.
    pub fn narrow<T>(
        &self,
        items: &mut Vec<T>,
        names: &Names,
        id_of: impl Fn(&T) -> Option<&AttachmentId>,
    ) -> Result<()> {
        let fit = |item: &T| id_of(item).and_then(|id| self.fit(id, names.workload(id)));
        let Some(best) = items.iter().filter_map(fit).min() else {
            bail!("no attachment matches \"{self}\": see `holdfast ls` and `holdfast log`");
        };
        items.retain(|item| fit(item) == Some(best));
        let ids = items.iter().filter_map(&id_of);
        if best.is_by_id() {
            return self.require_one("containers", ids.map(|id| &*id.container));
        }
        self.require_one("jobs or pods", ids.filter_map(|id| names.workload(id)))
    }

    /// For what cuts a container off. Short of a whole ID, it must fit one container only, however it
    /// is read.
    pub fn narrow_to_one<T>(
        &self,
        items: &mut Vec<T>,
        names: &Names,
        id_of: impl Fn(&T) -> Option<&AttachmentId>,
    ) -> Result<()> {
        let ids = items.iter().filter_map(&id_of);
        let fits =
            Vec::from_iter(ids.filter_map(|id| Some((self.fit(id, names.workload(id))?, id))));
        if fits.iter().all(|&(fit, _)| fit != Fit::WholeId) {
            let containers = fits.iter().map(|(_, id)| names.short(&id.container));
            self.require_one("containers", containers)?;
        }
        self.narrow(items, names, id_of)
    }

    fn require_one<'a>(&self, kind: &str, found: impl Iterator<Item = &'a str>) -> Result<()> {
        let found = Vec::from_iter(BTreeSet::from_iter(found.map(String::from)));
        if found.len() > 1 {
            let choices = output::at_most(CHOICES_SHOWN, &found).join(", ");
            bail!("\"{self}\" matches several {kind}, so name one: {choices}");
        }
        Ok(())
    }
}

fn fit_of(who: &str, container: &str, workload: Option<&str>) -> Option<Fit> {
    if who == container {
        return Some(Fit::WholeId);
    }
    if let Some(name) = workload {
        if who == name || who.split_once('/') == Some((DEFAULT_NAMESPACE, name)) {
            return Some(Fit::Name);
        }
        if name.split_once('/').is_some_and(|(_, bare)| who == bare) {
            return Some(Fit::NameWithoutNamespace);
        }
    }
    container.starts_with(who).then_some(Fit::StartOfId)
}

/// Keeps the containers whose items are all `wanted`, unless that would leave none.
pub fn prefer_containers<T>(
    items: &mut Vec<T>,
    id_of: impl Fn(&T) -> Option<&AttachmentId>,
    wanted: impl Fn(&T) -> bool,
) {
    let container = |item: &T| id_of(item).map(|id| id.container.clone());
    let unwanted = BTreeSet::from_iter(items.iter().filter(|item| !wanted(item)).map(container));
    let is_preferred = |item: &T| !unwanted.contains(&container(item));
    if items.iter().any(is_preferred) {
        items.retain(is_preferred);
    }
}

#[cfg(test)]
mod tests {
    use model::Record;

    use super::*;

    /// Its namespace and name.
    type Job = (&'static str, &'static str);

    /// Container, interface and job.
    const HOST: [(&str, &str, Option<Job>); 10] = [
        ("web", "eth0", None),
        ("web", "eth1", None),
        ("web2", "eth0", Some(("default", "web"))),
        ("a1", "eth0", Some(("default", "api"))),
        ("a2", "eth0", Some(("default", "api"))),
        ("a3", "eth0", Some(("shop", "api"))),
        ("db77", "eth0", Some(("ops", "backup/periodic-1"))),
        ("c1", "eth0", Some(("shop", "db"))),
        ("c2", "eth0", Some(("shop", "cache"))),
        ("c3", "eth0", Some(("ops", "cache"))),
    ];

    fn records() -> Vec<Record> {
        let record = |(container, ifname, job): (_, _, Option<_>)| {
            let mut record = Record::new(AttachmentId::new("net", container, ifname).unwrap());
            if let Some((namespace, name)) = job {
                let args = format!("NOMAD_NAMESPACE={namespace};NOMAD_JOB_ID={name}");
                record.placement.note_workload(&cni::Args(args));
            }
            record
        };
        HOST.map(record).into()
    }

    fn id_of(record: &Record) -> Option<&AttachmentId> {
        Some(&record.id)
    }

    fn words(records: &[Record]) -> String {
        let word = |one: &Record| format!("{}/{}", one.id.container, one.id.ifname);
        Vec::from_iter(records.iter().map(word)).join(" ")
    }

    /// What [`Selector::narrow`] and [`Selector::narrow_to_one`] keep, or `refused`.
    fn select(text: &str) -> [String; 2] {
        let (selector, names) = (text.parse::<Selector>().unwrap(), Names::of(&records()));
        [Selector::narrow, Selector::narrow_to_one].map(|narrow| {
            let mut kept = records();
            let narrowed = narrow(&selector, &mut kept, &names, id_of);
            narrowed.map_or("refused".into(), |()| words(&kept))
        })
    }

    #[test]
    fn an_id_means_one_container_or_is_refused() {
        assert_eq!(select("web"), ["web/eth0 web/eth1"; 2]);
        assert_eq!(select("net/w/eth1"), ["web/eth1"; 2]);
        for text in ["we", "other/web", "net/web/", "a/b/c/d"] {
            assert_eq!(select(text), ["refused"; 2], "{text}");
        }
        for text in ["", "/web", "net/", "net//eth0"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_name_stands_wherever_an_id_does_with_or_without_its_namespace() {
        assert_eq!(select("default/web"), ["web2/eth0"; 2]);
        for text in ["shop/db", "net/shop/db", "net/shop/db/eth0"] {
            assert_eq!(select(text), ["c1/eth0"; 2], "{text}");
        }
        for text in ["backup/periodic-1", "net/ops/backup/periodic-1/eth0"] {
            assert_eq!(select(text), ["db77/eth0"; 2], "{text}");
        }
        for text in ["cache", "ap", "shop", "ops/db"] {
            assert_eq!(select(text), ["refused"; 2], "{text}");
        }
    }

    #[test]
    fn what_cuts_a_container_off_takes_no_name_that_could_mean_another() {
        assert_eq!(select("api"), ["a1/eth0 a2/eth0", "refused"]);
        // It is also the start of another container's ID.
        assert_eq!(select("db"), ["c1/eth0", "refused"]);
    }

    #[test]
    fn a_container_is_preferred_whole_or_not_at_all() {
        let prefer = |wanted: fn(&Record) -> bool| {
            let mut kept = Vec::from_iter(records().into_iter().take(3));
            prefer_containers(&mut kept, id_of, wanted);
            words(&kept)
        };
        assert_eq!(prefer(|one| one.id.ifname == "eth0"), "web2/eth0");
        assert_eq!(prefer(|_| false), "web/eth0 web/eth1 web2/eth0");
    }
}
