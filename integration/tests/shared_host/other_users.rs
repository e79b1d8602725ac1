//! The plugins share a machine with users who are not root, and with runtimes that are no init.

use std::fs::File;
use std::process::Command;

use holdfast_integration::daemons::Daemon;
use holdfast_integration::*;
use nix::fcntl::{FcntlArg, fcntl};
use serde_json::json;

use crate::support::*;

#[test]
fn a_lock_that_any_user_can_take_on_run_holds_nothing_up() {
    let host = need!(Host::new());
    host.set_env("HOLDFAST_TIMEOUT", "1");
    let run = host.enter(|| File::open("/run")).unwrap();
    let everything = libc::flock {
        l_type: libc::F_RDLCK as i16,
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    fcntl(&run, FcntlArg::F_OFD_SETLK(&everything)).unwrap();

    let web = host.launch(web_on(&ipv4()));

    host.assert_works(&web);
    host.sh("rm -r /run/holdfast; mount -o remount,bind,ro /run");
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

/// RootlessKit gives such a runtime a `/run` of its own, with a link to each of the host's entries.
#[test]
fn a_rootless_runtime_works_after_root_has_used_the_plugins() {
    need!(is_real_root());
    let host = need!(Host::new());
    host.launch(web_on(&ipv4()));
    let ipam = json!({"type": "host-local", "subnet": "10.4.0.0/24"});
    let list = json!({"cniVersion": "1.0.0", "name": "mine", "type": "bridge", "isGateway": true, "ipam": ipam});
    host.write("/var/lib/user/list", list.to_string());
    host.write(
        "/var/lib/user/script",
        "mount -t tmpfs tmpfs /var/lib/cni
         mount --rbind /run /var/lib/user/run; mount -t tmpfs tmpfs /run
         ln -s /var/lib/user/run/* /run
         touch /run/pod; unshare --net=/run/pod true
         export CNI_CONTAINERID=pod CNI_IFNAME=eth0 CNI_NETNS=/run/pod CNI_PATH=/var/lib/user
         for verb in ADD DEL; do
           CNI_COMMAND=$verb /var/lib/user/bridge < /var/lib/user/list >&2
           nsenter --net=/run/pod cat /proc/self/net/dev | grep -c eth0 || true
         done",
    );

    let links = host.sh(&format!(
        "mkdir /var/lib/user/run; cp {CNI_PATH}/bridge /var/lib/user; unset HOLDFAST_CONFIG
         exec setpriv --reuid=65534 --regid=65534 --clear-groups unshare -Urnm sh -e /var/lib/user/script"
    ));

    assert_eq!(links, "1\n0\n");
}

#[test]
fn del_leaves_no_process_to_a_pid_1_that_reaps_none() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&ipv4()));
    let mut unshare = host.command("unshare");
    let launcher =
        Daemon::start(unshare.args(["--pid", "--mount-proc", "--kill-child", "sleep", "600"]));
    let children_of = |parent: &str| host.sh(&format!("ps --ppid {parent} -o pid=,comm= || true"));
    let pid_1 = wait_for("the runtime", || {
        let child = children_of(&launcher.id().to_string());
        Some(child.strip_suffix("sleep\n")?.trim().to_owned())
    });

    let beneath_it = |call: &Call| {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--target", &pid_1, "--pid", "--mount"]);
        call.output_under(nsenter)
    };
    host.del_with(&web.attachment, beneath_it).unwrap();

    assert_eq!(children_of(&pid_1), "");
    host.assert_clean();
}
