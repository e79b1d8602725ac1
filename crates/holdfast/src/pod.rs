//! Working on the host from a pod.
//!
//! The image has no iptables, and a volume for each thing that the plugins touch would still miss
//! some: the settings, any `dataDir`, firewalld, and whatever foreign plugins need. What is out of
//! sight would look lost. So the command joins the host's mount namespace, and sees what they see.

use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, panic, thread};

use anyhow::{Context, Result, ensure};
use kernel::{MountNamespace, Namespace};

const VARIABLE: &str = "HOLDFAST_HOST_PID";
const MAIN_STACK_SIZE: usize = 8 << 20;

fn host_pid() -> Option<OsString> {
    env::var_os(VARIABLE).filter(|value| !value.is_empty())
}

/// Whether paths lead to the host's files, among which this program's own is not.
pub fn has_left_its_image() -> bool {
    host_pid().is_some()
}

/// Does `work` in the host's mounts if the variable asks for that, and otherwise just does it.
pub fn on_host<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let Some(value) = host_pid() else {
        return work();
    };
    let pid = value.to_str().and_then(|text| text.parse::<u32>().ok());
    let pid = pid.with_context(|| format!("{VARIABLE} is {value:?}: expected a process ID"))?;
    let enter_and_work = || {
        enter(pid)
            .with_context(|| format!("cannot work in the mounts of process {pid} ({VARIABLE})"))?;
        work()
    };
    // The main thread stays in the image, because `kubectl exec` starts programs wherever that is.
    thread::scope(|scope| {
        let worker = thread::Builder::new().stack_size(MAIN_STACK_SIZE);
        let worker = (worker.spawn_scoped(scope, enter_and_work))
            .context("cannot start a thread for the host's mounts")?;
        (worker.join()).unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

fn enter(pid: u32) -> Result<()> {
    let namespaces = PathBuf::from(format!("/proc/{pid}/ns"));
    let mounts = MountNamespace::open(&namespaces.join("mnt"))
        .context("a pod needs hostPID and SYS_PTRACE, and no AppArmor profile")?;
    // Without hostPID, the first process is the container's own.
    ensure!(
        !mounts.is_current()?,
        "they are this program's own: a pod needs hostPID, and the host has no need of the variable"
    );
    ensure!(
        Namespace::is_current(&namespaces.join("net")),
        "it is in another network namespace: a pod needs hostNetwork"
    );
    (mounts.enter()).context("a pod needs SYS_ADMIN and SYS_CHROOT")
}
