//! The job or pod that a container belongs to, and who runs it.

use kernel::program::quoted;

use crate::{NOMAD_ALLOCATION, Placement, Record};

/// The namespace that is left out of a name.
pub const DEFAULT_NAMESPACE: &str = "default";

impl Placement {
    /// `namespace/name`, or just the name in the default namespace.
    pub fn workload_name(&self) -> Option<String> {
        let keys = [
            ("NOMAD_NAMESPACE", "NOMAD_JOB_ID"),
            ("K8S_POD_NAMESPACE", "K8S_POD_NAME"),
        ];
        keys.into_iter().find_map(|(namespace, name)| {
            let name = self.workload.get(name)?;
            Some(match self.workload.get(namespace).map(String::as_str) {
                None | Some(DEFAULT_NAMESPACE) => name.clone(),
                Some(namespace) => format!("{namespace}/{name}"),
            })
        })
    }
}

/// A runtime that gives a host port to one container at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheduler {
    Nomad,
    Kubelet,
}

impl Record {
    fn argument(&self, key: &str) -> Option<&str> {
        self.placement.workload.get(key).map(String::as_str)
    }

    /// The ID of its Nomad allocation. Older releases send no arguments, but no other runtime's
    /// container IDs are UUIDs.
    pub fn allocation(&self) -> Option<&str> {
        let id = &*self.id.container;
        let is_uuid = id.split('-').map(str::len).eq([8, 4, 4, 4, 12])
            && id.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
        self.argument(NOMAD_ALLOCATION).or(is_uuid.then_some(id))
    }

    pub fn scheduler(&self) -> Option<Scheduler> {
        let kubelet = self.argument("K8S_POD_UID").map(|_| Scheduler::Kubelet);
        kubelet.or(self.allocation().map(|_| Scheduler::Nomad))
    }

    /// Its group in a Nomad job.
    pub fn group(&self) -> Option<&str> {
        self.argument("NOMAD_GROUP_NAME")
    }

    pub fn is_of_the_job_of(&self, other: &Self) -> bool {
        let job = |one: &'_ Self| {
            one.argument("NOMAD_JOB_ID")
                .and(one.placement.workload_name())
        };
        job(self).is_some() && job(self) == job(other)
    }

    /// What has its runtime send DEL and ADD. Under Nomad, restarting a task does not.
    pub fn replacing_command(&self) -> Option<String> {
        if let Some(allocation) = self.allocation() {
            let namespace = self
                .argument("NOMAD_NAMESPACE")
                .filter(|&one| one != DEFAULT_NAMESPACE);
            let flag = namespace.map(|one| format!("-namespace {} ", quoted(one)));
            let (flag, allocation) = (flag.unwrap_or_default(), quoted(allocation));
            return Some(format!("nomad alloc stop {flag}{allocation}"));
        }
        let name = quoted(self.argument("K8S_POD_NAME")?);
        Some(match self.argument("K8S_POD_NAMESPACE") {
            Some(namespace) => format!("kubectl -n {} delete pod {name}", quoted(namespace)),
            // Podman gives a container's name as a pod's.
            None => format!("podman stop {name} && podman start {name}"),
        })
    }

    /// The same as advice, which starts with a verb.
    pub fn how_to_replace(&self) -> String {
        match self.replacing_command() {
            Some(command) => format!("have the container attached anew with `{command}`"),
            None => "have its runtime remove the container and start it anew".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use cni::{Args, AttachmentId};

    use super::*;

    const UUID: &str = "3f9c2a71-5d0e-4b8a-9c16-7e2f0a4d8b35";

    fn record(container: &str, args: &str) -> Record {
        let mut record = Record::new(AttachmentId::new("net", container, "eth0").unwrap());
        record.placement.note_workload(&Args(args.into()));
        record
    }

    #[test]
    fn a_uuid_is_nomads_even_with_no_arguments() {
        assert_eq!(record(UUID, "").allocation(), Some(UUID));
        assert_eq!(record(&UUID.replace('-', ""), "").scheduler(), None);
        assert_eq!(record("web", "K8S_POD_NAME=web").scheduler(), None);
        assert_eq!(
            record("web", "K8S_POD_UID=1").scheduler(),
            Some(Scheduler::Kubelet)
        );
    }

    #[test]
    fn each_runtime_has_its_own_way_to_send_a_new_add() {
        let command = |id, args| record(id, args).replacing_command().unwrap_or_default();
        assert_eq!(command(UUID, ""), format!("nomad alloc stop {UUID}"));
        assert_eq!(
            command("a", "NOMAD_ALLOC_ID=a;NOMAD_NAMESPACE=shop"),
            "nomad alloc stop -namespace shop a"
        );
        assert_eq!(
            command("a", "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=$x"),
            "kubectl -n shop delete pod '$x'"
        );
        assert_eq!(
            command("a", "K8S_POD_NAME=web"),
            "podman stop web && podman start web"
        );
        assert_eq!(command("a", ""), "");
    }
}
