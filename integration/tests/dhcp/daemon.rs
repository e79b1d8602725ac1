//! The ways in which the daemon is run.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use holdfast_integration::daemons::Daemon;
use holdfast_integration::dhcp::{Dnsmasq, SOCKET};
use holdfast_integration::*;

use crate::support::*;

#[test]
fn it_takes_its_socket_from_systemd() {
    let host = need!(Host::new());
    let _server = need!(Dnsmasq::start(&host, &[]));
    let listener = host
        .enter(|| UnixListener::bind("/run/activated.sock"))
        .unwrap();
    let script = format!("LISTEN_PID=$$ LISTEN_FDS=1 exec {CNI_PATH}/dhcp daemon 3<&0 </dev/null");
    let mut command = host.command("sh");
    let _daemon = Daemon::start(command.args(["-c", &script]).stdin(OwnedFd::from(listener)));
    let network = Network::leased().set("macvlan", "ipam.daemonSocketPath", "/run/activated.sock");
    assert_on_the_lan(&host, &host.launch(Attachment::new(&network, "web")));
    assert_eq!(wait_for_state(&host, "bound"), "");
}

#[test]
fn it_leaves_a_running_daemon_its_socket_and_tidies_up_on_sigterm() {
    let host = need!(Host::new());
    let daemon = host.start_dhcp_daemon(&["-pidfile", "/run/dhcp.pid"]);
    let second = host.try_sh(&format!(
        "exec {CNI_PATH}/dhcp daemon -pidfile /run/dhcp.pid"
    ));
    assert_mentions(
        &String::from_utf8_lossy(&second.stderr),
        &["another daemon does"],
    );
    wait_until("its file", || {
        host.try_sh(&format!("grep -qx {} /run/dhcp.pid", daemon.id()))
            .status
            .success()
    });
    host.sh(&format!("kill {}", daemon.id()));
    wait_until("its files to go", || {
        host.try_sh(&format!("[ ! -e {SOCKET} -a ! -e /run/dhcp.pid ]"))
            .status
            .success()
    });
}

/// As the reference's DaemonSets run it: with the host's socket, namespaces and `/proc`, and none of its other files.
fn in_a_pod(host: &Host) -> Daemon {
    // Its `/proc` is made up, since the real one would lead to the real machine's mounts.
    let script = format!(
        "mkdir -p /run/pod /run/cni
         exec 3</proc/self/ns/mnt
         exec unshare --mount sh -ec '
             mount -t tmpfs tmpfs /run/pod
             mkdir -p /run/pod/run/cni /run/pod/proc/1/ns
             mount --bind /run/cni /run/pod/run/cni
             ln -s /proc/self/fd/3 /run/pod/proc/1/ns/mnt
             mount -t tmpfs tmpfs /var/lib
             exec {CNI_PATH}/dhcp daemon -hostprefix /run/pod'"
    );
    let pod = Daemon::start(
        host.command("sh")
            .args(["-ec", &script])
            .stderr(Stdio::null()),
    );
    host.wait_for_dhcp_daemon();
    pod
}

#[test]
fn in_a_pod_it_keeps_its_leases_in_the_hosts_journal() {
    let host = need!(Host::new());
    let (server, pod) = (need!(Dnsmasq::start(&host, &[])), in_a_pod(&host));
    let web = host.launch(web());
    assert_eq!(wait_for_state(&host, "bound"), "");
    drop(pod);
    let _pod = in_a_pod(&host);
    server.wait_for_renewal(web.result().ipv4());
}

#[test]
fn it_holds_no_namespace_open_not_even_while_it_waits_for_a_server() {
    let host = need!(Host::new());
    let (server, _daemon) = (
        need!(Dnsmasq::start(&host, &[])),
        host.start_dhcp_daemon(&["-timeout=1m"]),
    );
    let [idle, asking] =
        ["idle", "asking"].map(|id| host.launch(Attachment::new(&Network::leased(), id)));
    // This waits for the namespace to end.
    idle.kill();
    drop(server);
    wait_until("its request", || {
        asking
            .container
            .read("/proc/thread-self/net/packet")
            .lines()
            .count()
            > 1
    });
    asking.kill();
}
