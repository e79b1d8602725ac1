//! Where a container is, and whose.

use std::collections::BTreeMap;

use cni::Args;

use crate::{Origin, Stamp};

/// The key of `CNI_ARGS` by which Nomad 1.9 and later show that they are the caller.
pub const NOMAD_ALLOCATION: &str = "NOMAD_ALLOC_ID";

/// The `CNI_ARGS` that say whose container this is.
const WORKLOAD_KEYS: [&str; 7] = [
    "NOMAD_NAMESPACE",
    "NOMAD_JOB_ID",
    "NOMAD_GROUP_NAME",
    NOMAD_ALLOCATION,
    "K8S_POD_NAMESPACE",
    "K8S_POD_NAME",
    "K8S_POD_UID",
];

/// Where and when the container was last attached.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    pub origin: Origin,
    pub added: Stamp,
    /// The path of its network namespace. Paths are reused, so this proves nothing.
    pub sandbox: String,
    /// The namespace's cookie, which no other has in that boot.
    pub cookie: Option<u64>,
    /// The index of the host's end of its veth, if another plugin made that and it has no tag.
    pub foreign_veth: Option<u32>,
    /// The job or pod.
    pub workload: BTreeMap<String, String>,
}

impl Placement {
    pub fn note_workload(&mut self, args: &Args) {
        const LONGEST: usize = 256;
        for key in WORKLOAD_KEYS {
            if let Some(value) = args.get(key) {
                let value = value.chars().take(LONGEST).collect();
                self.workload.insert(key.into(), value);
            }
        }
    }
}
