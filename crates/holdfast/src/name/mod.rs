//! How an operator names attachments, and the shortest names that we can give back.

mod selector;

use std::collections::BTreeMap;

use cni::AttachmentId;
use kernel::program::quoted;
use model::Record;

pub use self::selector::{Fit, Selector, prefer_containers};

/// The containers on the host.
#[derive(Default)]
pub struct Names {
    /// Each one's number of attachments.
    containers: BTreeMap<String, usize>,
    /// The job or pod of those that have one.
    workloads: BTreeMap<String, String>,
}

impl Names {
    pub fn of<'a>(records: impl IntoIterator<Item = &'a Record> + Clone) -> Self {
        let workload =
            |one: &Record| Some((one.id.container.clone(), one.placement.workload_name()?));
        Self {
            workloads: records.clone().into_iter().filter_map(workload).collect(),
            ..Self::of_ids(records.into_iter().map(|record| &record.id))
        }
    }

    pub fn of_ids<'a>(ids: impl IntoIterator<Item = &'a AttachmentId>) -> Self {
        let mut names = Self::default();
        for id in ids {
            *names.containers.entry(id.container.clone()).or_default() += 1;
        }
        names
    }

    pub fn workload(&self, id: &AttachmentId) -> Option<&str> {
        self.workloads.get(&id.container).map(String::as_str)
    }

    /// A generated ID as Nomad or Docker would cut it, unless that is ambiguous.
    pub fn short<'a>(&self, container: &'a str) -> &'a str {
        let is_generated =
            container.len() >= 32 && container.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
        let length = if container.contains('-') { 8 } else { 12 };
        let is_unique = |prefix: &&str| {
            let following = self.containers.range((*prefix).to_owned()..);
            let mut alike = following
                .map(|(name, _)| name)
                .take_while(|name| name.starts_with(prefix));
            alike.all(|name| name == container)
        };
        let prefix = container.get(..length).filter(|_| is_generated);
        prefix.filter(is_unique).unwrap_or(container)
    }

    /// A [`Selector`] for just this attachment, as a word that is safe to paste into a shell.
    pub fn argument(&self, id: &AttachmentId) -> String {
        let short = self.short(&id.container);
        match self.containers.get(&id.container) {
            Some(2..) => quoted(&format!("{}/{short}/{}", id.network, id.ifname)),
            _ => quoted(short),
        }
    }

    /// With its job or pod.
    pub fn full_title(&self, id: &AttachmentId) -> String {
        let job = self.workload(id).map(|name| format!(" ({name})"));
        self.title(id) + &job.unwrap_or_default()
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

    #[test]
    fn an_id_is_cut_short_only_while_it_stays_unique() {
        let uuid = |start: &str, end: u8| format!("{start}-0000-0000-0000-00000000000{end}");
        let containers = [
            uuid("aaaaaaaa", 1),
            uuid("aaaaaaaa", 2),
            uuid("bbbbbbbb", 1),
        ];
        let names = Names::of(
            &containers
                .each_ref()
                .map(|one| Record::new(id(one, "eth0"))),
        );
        assert_eq!(names.short(&containers[0]), containers[0]);
        assert_eq!(names.short(&containers[2]), "bbbbbbbb");
    }

    #[test]
    fn a_suggested_argument_is_inert_in_a_shell() {
        let ids = [id("web", "eth0"), id("web", "$(x)'")];
        let names = Names::of(&ids.clone().map(Record::new));
        assert_eq!(names.argument(&ids[1]), r"'net/web/$(x)'\'''");
    }
}
