//! `HOLDFAST_HOST_PID`: the command either sees the host as the plugins do, or says why it cannot.

use std::process::Output;

use holdfast_integration::{Attachment, Host, need};

/// Runs `holdfast ls` without the host's journal in sight, and with a shell of the host's to enter.
fn list_from_a_pod(host: &Host, pid: &str, confinement: &str) -> Output {
    host.try_sh(&format!(
        "host=$$ unshare --mount sh -ec '
             mount -t tmpfs tmpfs /var/lib
             HOLDFAST_HOST_PID={pid} exec {confinement} holdfast ls'
         exit"
    ))
}

#[test]
fn the_command_sees_the_hosts_journal_from_other_mounts() {
    let host = need!(Host::new());
    let _web = host.container("web");
    host.add(&mut Attachment::nomad("web")).unwrap();

    let lists_it = |pid| {
        let output = list_from_a_pod(&host, pid, "");
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stdout).contains("live")
    };
    assert!(lists_it("$host"));
    assert!(!lists_it(""));
}

#[test]
fn a_pod_that_cannot_see_the_host_names_what_it_lacks() {
    let host = need!(Host::new());
    for (pid, confinement, remedy) in [
        ("1", "unshare --pid --fork --mount-proc", "needs hostPID,"),
        ("$host", "unshare --net", "needs hostNetwork"),
        ("$host", "setpriv --bounding-set -sys_ptrace", "SYS_PTRACE"),
        ("$host", "setpriv --bounding-set -sys_admin", "SYS_ADMIN"),
        ("$host", "setpriv --bounding-set -sys_chroot", "SYS_CHROOT"),
        ("true", "", "expected a process ID"),
    ] {
        let output = list_from_a_pod(&host, pid, confinement);
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{confinement}: {output:?}");
        assert!(complaint.contains(remedy), "{confinement}: {complaint}");
    }
}
