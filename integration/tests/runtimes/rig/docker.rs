//! The machine's own dockerd.

use holdfast_integration::{Missing, tools};
use nix::sys::signal::Signal;

use super::machine::Machine;
use super::workload;

/// Puts Docker on the machine and starts it, with the workload's image loaded.
pub fn install(machine: &Machine) -> Result<(), Missing> {
    machine.host.add_tool(&tools::CONTAINERD.get()?);
    machine.host.add_tool(&tools::DOCKER.get()?);
    start(machine);
    let load = format!("docker load --input {}", workload::archive());
    machine.system().sh(&load);
    Ok(())
}

pub fn start(machine: &Machine) {
    let system = machine.system();
    system.start("dockerd", "dockerd --storage-driver vfs");
    system.wait_for_log("dockerd", &["API listen on"]);
}

/// Every container stops. Nomad's pause containers come back, each in an empty namespace.
pub fn restart(machine: &Machine) {
    machine.system().stop("dockerd", Signal::SIGTERM);
    start(machine);
}
