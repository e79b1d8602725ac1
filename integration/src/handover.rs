//! Moving a host from the reference plugins to ours, and back.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{Attachment, CNI_PATH, Host, Missing, Workload, product};

/// Where libcni caches each ADD.
pub const CACHE_DIR: &str = "/var/lib/cni/results";

impl Attachment {
    pub fn cache_path(&self) -> String {
        let (network, id, ifname) = (self.network.name(), &self.id, &self.ifname);
        format!("{CACHE_DIR}/{network}-{id}-{ifname}")
    }

    /// What libcni caches of its last ADD.
    pub fn cache_entry(&self) -> Value {
        let pairs = self.args.split(';').filter_map(|pair| pair.split_once('='));
        json!({
            "kind": "cniCacheV1",
            "containerId": self.id,
            "config": BASE64_STANDARD.encode(self.network.0.to_string()),
            "ifName": self.ifname,
            "networkName": self.network.name(),
            "netns": self.netns,
            "cniArgs": Vec::from_iter(pairs),
            "capabilityArgs": self.capabilities,
            "result": self.added().0,
        })
    }
}

impl Host {
    pub fn cache(&self, attachment: &Attachment) {
        self.write(
            attachment.cache_path(),
            attachment.cache_entry().to_string(),
        );
    }

    /// [`Host::launch`], by a runtime that uses libcni. The command is told where the plugins are.
    #[track_caller]
    pub fn launch_cached(&self, attachment: Attachment) -> Workload {
        self.set_env("CNI_PATH", CNI_PATH);
        let workload = self.launch(attachment);
        self.cache(&workload.attachment);
        workload
    }

    /// Replaces each of our plugins that the reference has too.
    pub fn put_reference_back(&self) -> Result<(), Missing> {
        let mut all = product::PLUGINS.to_vec();
        all.retain(|&name| name != "checkpoint");
        self.install_reference(&all)
    }

    /// Asserts that there is no table, chain, link name or journal of ours. A rule that goes with a
    /// container's own chain may be left.
    #[track_caller]
    pub fn assert_holdfast_has_left(&self) {
        let listings = self.sh("nft list tables; ip link show") + &self.iptables_rules().join("\n");
        let is_ours =
            |line: &&str| line.to_lowercase().contains("holdfast") && !line.contains("CNI-DN-");
        let left = Vec::from_iter(listings.lines().filter(is_ours));
        assert!(left.is_empty(), "left behind: {left:#?}");
        assert!(self.journals().is_empty(), "{:#?}", self.journals());
    }
}
