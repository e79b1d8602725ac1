//! Nomad jobs: one task, with one static port, and in a mesh its sidecar.

use serde_json::{Value, json};

use super::consul;
use super::workload::{self, IMAGE, SERVE};

const SECOND: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    RawExec,
    Docker,
}

#[derive(Clone, Copy, Debug)]
pub enum Mode {
    /// Nomad's built-in list.
    Bridge,
    /// The machine's own list, as `cni/<name>`.
    Cni,
    /// The built-in list, for a service that only its sidecar exposes.
    Api { is_transparent: bool },
    /// The built-in list, for a service whose page is that one's, fetched through the mesh.
    Dashboard,
}

#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub name: &'static str,
    pub driver: Driver,
    pub mode: Mode,
    pub port: u16,
}

impl Job {
    /// Each driver in each mode.
    pub const ALL: [Self; 4] = [
        Self::new("exec-bridge", Driver::RawExec, Mode::Bridge, 18080),
        Self::new("exec-cni", Driver::RawExec, Mode::Cni, 18081),
        Self::new("docker-bridge", Driver::Docker, Mode::Bridge, 18082),
        Self::new("docker-cni", Driver::Docker, Mode::Cni, 18083),
    ];

    pub const fn new(name: &'static str, driver: Driver, mode: Mode, port: u16) -> Self {
        Self {
            name,
            driver,
            mode,
            port,
        }
    }

    pub fn with_driver(driver: Driver) -> Vec<Self> {
        Self::ALL
            .into_iter()
            .filter(|job| job.driver == driver)
            .collect()
    }

    /// The job as Nomad's API takes it.
    pub fn specification(&self, network_name: &str) -> Value {
        let mode = match self.mode {
            Mode::Cni => format!("cni/{network_name}"),
            _ => "bridge".to_owned(),
        };
        let (driver, config) = match self.driver {
            Driver::RawExec => ("raw_exec", json!({"command": workload::root() + SERVE})),
            Driver::Docker => ("docker", json!({"image": IMAGE})),
        };
        let mut group = json!({
            "Name": "web",
            "Networks": [{
                "Mode": mode,
                "ReservedPorts": [{"Label": "http", "Value": self.port, "To": workload::PORT}],
            }],
            // A task that restarts before dockerd is back fails its allocation.
            "RestartPolicy": {"Attempts": 10, "Delay": 30 * SECOND, "Mode": "delay"},
            // A replacement would bring the port back, and hide the failure.
            "ReschedulePolicy": {"Attempts": 0, "Unlimited": false},
            "Update": {"MaxParallel": 0},
            "Tasks": [{
                "Name": "web",
                "Driver": driver,
                "Config": config,
                "KillSignal": "SIGTERM",
                "KillTimeout": 30 * SECOND,
                "Resources": {"CPU": 20, "MemoryMB": 64},
                "LogConfig": {"Disabled": true},
            }],
        });
        match self.mode {
            Mode::Bridge | Mode::Cni => {}
            Mode::Api { is_transparent } => {
                group["Networks"][0]["ReservedPorts"] = json!([]);
                consul::connect(&mut group, self.name, workload::PORT, None, is_transparent);
            }
            Mode::Dashboard => {
                group["Tasks"][0]["Config"]["command"] = workload::DASHBOARD.into();
                let upstream = Some(("api", workload::UPSTREAM_PORT));
                consul::connect(&mut group, self.name, workload::PORT, upstream, false);
            }
        }
        json!({"Job": {"ID": self.name, "Type": "service", "Datacenters": ["dc1"], "TaskGroups": [group]}})
    }
}
