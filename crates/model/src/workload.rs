//! The name of the job or pod that a container belongs to.

use crate::Placement;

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
