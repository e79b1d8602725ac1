//! The one task that every runtime runs: a web server whose page reports on its network.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use holdfast_integration::{
    BIN_DIR, HOST_V4, Host, LOCALHOST, Node, OUTSIDE_V4, Protocol, SCRATCH,
};
use serde::Deserialize;
use serde_json::json;

use super::eventually;

/// With the tag `latest`, Nomad would try to pull it.
pub const IMAGE: &str = "localhost/workload:1";
/// Holds a namespace open for Nomad's Docker driver, and serves nothing.
pub const PAUSE_IMAGE: &str = "localhost/pause:1";
pub const PORT: u16 = 8080;
const OUTSIDE_PORT: u16 = 9000;

/// The server's script, in the image or under [`root`].
pub const SERVE: &str = "/srv/serve";
/// One that serves the page of whatever is at [`UPSTREAM_PORT`] on its own localhost.
pub const DASHBOARD: &str = "/dashboard/serve";
pub const UPSTREAM_PORT: u16 = 9090;

pub fn root() -> String {
    format!("{SCRATCH}/rootfs")
}

/// Both images, as `docker load` and `ctr images import` read it.
pub fn archive() -> String {
    format!("{SCRATCH}/image.tar")
}

/// While this file exists, a task outside a container does not finish stopping.
pub fn stop_blocker() -> String {
    format!("{}/srv/blocked", root())
}

/// Writes the files and the image, and starts the server that tasks call outside.
pub fn install(host: &Host) {
    let root = root();
    let serve = format!(
        r#"srv=${{0%/*}}
export PROCESS=$(busybox cat /proc/sys/kernel/random/uuid)
trap 'kill $!; while [ -e $srv/blocked ]; do busybox sleep 0.1; done; exit' TERM
busybox httpd -f -p 0.0.0.0:{PORT} -h $srv &
wait"#
    );
    let page = format!(
        r#"set -- $(busybox ip -4 -o address show eth0); address=${{4%/*}}
mac=$(busybox ip link show eth0 | busybox awk '/ether/ {{ print $2 }}')
mtu=$(busybox ip link show eth0 | busybox awk '/mtu/ {{ print $5 }}')
backlog=$(busybox cat /proc/sys/net/core/somaxconn)
set -- $(echo | busybox nc -w 5 {OUTSIDE_V4} {OUTSIDE_PORT})
printf 'HTTP/1.0 200 OK\r\n\r\n'
printf '{{"task": {{"process": "%s", "address": "%s", "mac": "%s", ' "$PROCESS" "$address" "$mac"
printf '"mtu": %s, "somaxconn": %s}}, ' "$mtu" "$backlog"
printf '"client": "%s", "seen_outside_as": "%s"}}' "$REMOTE_ADDR" "$2""#
    );
    host.write_script(&format!("{root}{SERVE}"), &serve);
    host.write_script(&format!("{root}/srv/cgi-bin/index.cgi"), &page);
    host.write_script(&format!("{root}{DASHBOARD}"), &serve);
    host.write_script(
        &format!("{root}/dashboard/cgi-bin/index.cgi"),
        &format!("printf 'HTTP/1.0 200 OK\\r\\n\\r\\n'; busybox timeout 3 busybox wget -qO- http://127.0.0.1:{UPSTREAM_PORT}/"),
    );
    host.sh(&format!(
        "mkdir {root}/bin; cp {BIN_DIR}/busybox {root}/bin; ln -s busybox {root}/bin/sh"
    ));
    pack_images(host);
    host.outside().serve(OUTSIDE_PORT);
}

fn pack_images(host: &Host) {
    let (dir, root) = (format!("{SCRATCH}/image"), root());
    let checksum = host.sh(&format!(
        "mkdir {dir}; tar -C {root} -cf {dir}/layer.tar .; sha256sum <{dir}/layer.tar"
    ));
    let digest = checksum.split(' ').next().unwrap();
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    // dockerd waits ten seconds for a first process that ignores SIGTERM.
    let pause = json!(["sh", "-c", "trap exit TERM; busybox sleep 1d & wait"]);
    let images = [
        ("workload.json", IMAGE, json!([SERVE])),
        ("pause.json", PAUSE_IMAGE, pause),
    ];
    let manifest = json!(images.map(|(file, tag, command)| {
        let config = json!({
            "architecture": architecture,
            "os": "linux",
            "config": {"Cmd": command, "Env": ["PATH=/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{digest}")]},
        });
        host.write(format!("{dir}/{file}"), config.to_string());
        json!({"Config": file, "RepoTags": [tag], "Layers": ["layer.tar"]})
    }));
    host.write(format!("{dir}/manifest.json"), manifest.to_string());
    host.sh(&format!("cd {dir}; tar -cf {} *", archive()));
}

/// A running task, as it describes itself.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
pub struct Task {
    /// Drawn at random when the server starts. Unlike a PID, it never comes round again.
    pub process: String,
    pub address: IpAddr,
    pub mac: String,
    pub mtu: u32,
    pub somaxconn: u32,
}

impl Task {
    /// Asserts that this is a new process in the place that `earlier` had on the network.
    #[track_caller]
    pub fn assert_succeeds(&self, earlier: &Task) {
        assert_ne!(self.process, earlier.process, "the task never stopped");
        let process = self.process.clone();
        assert_eq!(
            *self,
            Task {
                process,
                ..earlier.clone()
            }
        );
    }
}

#[derive(Deserialize)]
struct Page {
    task: Task,
    client: IpAddr,
    seen_outside_as: IpAddr,
}

fn fetch(from: &Node, address: IpAddr, port: u16) -> Result<Page> {
    let context = || format!("from {} to {address}:{port}", from.name());
    let body = from.http_get((address, port)).with_context(context)?;
    serde_json::from_str(&body).with_context(|| format!("{}: {body}", context()))
}

/// The task whose page comes back, whichever way it took.
pub fn task_at(from: &Node, address: IpAddr, port: u16) -> Result<Task> {
    Ok(fetch(from, address, port)?.task)
}

/// The task behind a host port, if traffic flows every way: to it from outside and from the
/// host, and from it to the outside, masqueraded.
pub fn probe(host: &Host, port: u16) -> Result<Task> {
    let page = fetch(host.outside(), HOST_V4, port)?;
    let Page {
        task,
        client,
        seen_outside_as,
    } = page;
    ensure!(
        client == OUTSIDE_V4,
        "the task took its client for {client}"
    );
    ensure!(seen_outside_as == HOST_V4, "{seen_outside_as} got out");
    for address in [HOST_V4, LOCALHOST] {
        let other = fetch(host, address, port)?.task;
        ensure!(other == task, "{address} leads to {other:?}, not {task:?}");
    }
    Ok(task)
}

/// The task at an address on the outside's own link, if traffic flows both ways.
pub fn probe_directly(host: &Host, address: IpAddr) -> Result<Task> {
    let page = fetch(host.outside(), address, PORT)?;
    ensure!(
        page.seen_outside_as == address,
        "{} got out",
        page.seen_outside_as
    );
    Ok(page.task)
}

#[track_caller]
pub fn wait_for_task(host: &Host, port: u16) -> Task {
    eventually(&format!("port {port} to answer"), || probe(host, port))
}

#[track_caller]
pub fn assert_silent(host: &Host, port: u16) {
    // A connection is enough: the task would not answer the harness's own request.
    let outcome = host.outside().connect(Protocol::Tcp, (HOST_V4, port));
    assert!(outcome.is_err(), "port {port} still answers");
}
