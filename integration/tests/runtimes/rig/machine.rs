//! A throwaway host with a system running on it, and the workload's files.

use anyhow::ensure;
use holdfast_integration::{CNI_PATH, Host, HostOptions, Missing, Network, tools};

use super::system::{System, lists_dir};
use super::{eventually, workload};

pub struct Machine {
    /// Absent only during a reboot.
    system: Option<System>,
    pub host: Host,
}

impl Machine {
    /// A machine whose runtimes know `network` and no other list.
    pub fn new(options: HostOptions, network: &Network) -> Result<Self, Missing> {
        let machine = Self::without_network(options)?;
        let list = format!("{}/{}.conflist", lists_dir(), network.name());
        machine.host.write(list, network.0.to_string());
        Ok(machine)
    }

    pub fn without_network(options: HostOptions) -> Result<Self, Missing> {
        let host = options.start()?;
        let system = Some(System::boot(&host)?);
        host.add_tool(&tools::BUSYBOX.get()?);
        host.sh(&format!("exec mkdir -p {}", lists_dir()));
        workload::install(&host);
        Ok(Self { system, host })
    }

    pub fn system(&self) -> &System {
        self.system.as_ref().expect("a machine that is on")
    }

    /// Cuts the power and boots again, with no daemon started.
    pub fn reboot(&mut self) {
        self.system = None;
        self.host.reboot();
        self.system = Some(System::boot(&self.host).expect("a second boot"));
    }

    pub fn start_watch(&self) {
        self.system().start("watch", "holdfast watch");
    }

    pub fn start_dhcp_daemon(&self) {
        self.system()
            .start("dhcp", &format!("{CNI_PATH}/dhcp daemon"));
        self.host.wait_for_dhcp_daemon();
    }

    /// Waits until no container holds a link, lease, rule or journal.
    #[track_caller]
    pub fn wait_until_clean(&self) {
        eventually("a clean host", || {
            let leftovers = self.host.leftovers();
            ensure!(leftovers.is_empty(), "{leftovers:#?}");
            Ok(())
        });
    }
}
