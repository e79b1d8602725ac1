//! Examining and mending a host, as its operator or its runtime would.

use std::ffi::OsStr;

use serde_json::Value;

use super::{CNI_PATH, Host, SCRATCH};
use crate::{Attachment, Call, CniError, Launcher};

impl Host {
    /// Runs a CHECK that mends nothing, even for Nomad.
    pub fn check_only(&self, attachment: &Attachment) -> Result<(), CniError> {
        self.check_with(attachment, with_repair("never"))
    }

    /// Runs a CHECK that mends first, whatever the runtime.
    pub fn check_and_repair(&self, attachment: &Attachment) -> Result<(), CniError> {
        self.check_with(attachment, with_repair("always"))
    }

    /// What `holdfast doctor` finds, of the severity `error` or `warning`.
    #[track_caller]
    pub fn findings(&self, severity: &str) -> Vec<Value> {
        // Naming both places keeps it from reading the real machine's.
        let output = self.try_sh(&format!(
            "exec holdfast doctor --json --config {SCRATCH} --cni-path {CNI_PATH}"
        ));
        let findings = serde_json::from_slice(&output.stdout);
        let mut findings: Vec<Value> = findings.unwrap_or_else(|_| panic!("doctor: {output:?}"));
        findings.retain(|finding| finding["severity"] == severity);
        findings
    }

    /// Whether NAT goes in iptables, as it does unless `HOLDFAST_BACKEND` asks for nftables.
    pub fn uses_iptables(&self) -> bool {
        let backend = self.env().remove(OsStr::new("HOLDFAST_BACKEND"));
        backend.is_none_or(|backend| backend != "nftables")
    }
}

fn with_repair(when: &'static str) -> impl Launcher {
    move |call: &Call| call.clone().with_env("HOLDFAST_REPAIR", when).output()
}
