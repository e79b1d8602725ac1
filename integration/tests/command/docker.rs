//! A pause container that Docker brings back in an empty namespace. Docker is a
//! stand-in here, on a socket inside the throwaway host; the real one is among the runtimes' tests.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread;

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

const ALLOCATION: &str = "3f9c2a71-5d0e-4b8a-9c16-7e2f0a4d8b35";

#[derive(Default)]
struct State {
    reply: String,
    requests: Vec<String>,
}

/// Gives every request the same reply.
struct Docker(Arc<Mutex<State>>);

impl Docker {
    fn listen(host: &Host, path: &str) -> Self {
        let listener = host.enter(|| UnixListener::bind(path)).unwrap();
        let docker = Self(Arc::default());
        docker.reply("404 Not Found", "{}");
        let state = docker.0.clone();
        let answer = move |mut stream: UnixStream| {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let mut state = state.lock().unwrap();
            state.requests.extend(head.into_iter().next());
            // A client that has been killed or has given up takes no reply.
            let _ = stream.write_all(state.reply.as_bytes());
        };
        thread::spawn(move || listener.incoming().flatten().for_each(answer));
        docker
    }

    fn reply(&self, status: &str, body: impl ToString) {
        self.0.lock().unwrap().reply = format!("HTTP/1.0 {status}\r\n\r\n{}", body.to_string());
    }

    fn describe(&self, running: bool, sandbox: &str) {
        self.reply(
            "200 OK",
            json!({"State": {"Running": running}, "NetworkSettings": {"SandboxKey": sandbox}}),
        );
    }

    fn requests(&self) -> Vec<String> {
        self.0.lock().unwrap().requests.clone()
    }

    fn wait_for_two_more_requests(&self) {
        let seen = self.requests().len();
        wait_until("Docker to be polled", || self.requests().len() >= seen + 2);
    }
}

fn launch_allocation(host: &Host) -> Workload {
    host.launch(Attachment::nomad(ALLOCATION).port(8080, 80))
}

/// The allocation in a new, empty namespace, as Docker makes one.
fn restart(host: &Host, attachment: &Attachment) -> Workload {
    let container = host.container("restarted");
    container.sh("ip link set lo up");
    container.serve(SERVED_PORT);
    let attachment = attachment.in_netns(&container.path());
    Workload {
        container,
        attachment,
    }
}

#[test]
fn watch_rebuilds_an_allocation_where_docker_brings_it_back() {
    let host = need!(Host::new());
    let web = launch_allocation(&host);
    let _watch = Background::watch(&host);
    let attachment = web.kill();

    let docker = Docker::listen(&host, "/var/run/docker.sock");
    let web = restart(&host, &attachment);
    docker.describe(false, &web.container.path());
    docker.wait_for_two_more_requests();
    assert!(web.container.link("eth0").is_none());
    assert_eq!(
        docker.requests()[0],
        format!("GET /containers/nomad_init_{ALLOCATION}/json HTTP/1.0")
    );

    docker.describe(true, &web.container.path());
    wait_to_heal(&host, &web);
    assert_eq!(
        web.container.addresses("eth0"),
        attachment.added().addresses()
    );
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn an_allocation_is_rebuilt_although_a_socket_holds_its_old_namespace_open() {
    for healer in ["watch", "repair", "CHECK"] {
        let host = need!(Host::new());
        let old = launch_allocation(&host);
        let _watch = (healer == "watch").then(|| Background::watch(&host));
        let docker = Docker::listen(&host, "/var/run/docker.sock");
        let _held = old
            .container
            .enter(|| UnixListener::bind("/run/held"))
            .unwrap();
        old.container.destroy_without_waiting();
        let web = restart(&host, &old.attachment);
        assert_mentions(&refusal(&host, "why 8080"), &["FAIL"]);

        docker.describe(true, &web.container.path());
        match healer {
            "repair" => Diagnosis::of(&host).follow(&host, "error broken"),
            "CHECK" => host.check(&web.attachment).unwrap(),
            _ => {}
        }

        wait_to_heal(&host, &web);
        host.del(&web.attachment).unwrap();
        host.assert_clean();
    }
}

#[test]
fn watch_rebuilds_the_allocations_of_a_nomad_that_sends_no_arguments_also_after_a_reboot() {
    for reboots in [false, true] {
        let mut host = need!(Host::new());
        let attachment = Attachment::new(&Network::nomad(), ALLOCATION).port(8080, 80);
        let attachment = host.launch(attachment).kill();
        if reboots {
            host.reboot();
        }
        let web = restart(&host, &attachment);
        Docker::listen(&host, "/var/run/docker.sock").describe(true, &web.container.path());
        assert_eq!(listed(&host, "ls")[0]["state"], "cut-off");

        let _watch = Background::watch(&host);

        wait_to_heal(&host, &web);
    }
}

#[test]
fn without_watch_doctor_names_it_gc_spares_it_and_repair_rebuilds_it() {
    let host = need!(
        Host::options()
            .env("DOCKER_HOST", "unix:///run/other.sock")
            .start()
    );
    let web = restart(&host, &launch_allocation(&host).kill());
    Docker::listen(&host, "/run/other.sock").describe(true, &web.container.path());

    assert_eq!(listed(&host, "ls")[0]["state"], "cut-off");
    assert_eq!(holdfast(&host, "gc"), "released 0 attachments\n");
    let diagnosis = Diagnosis::of(&host);
    assert_mentions(
        &diagnosis.only("error broken").to_string(),
        &["Docker restarted"],
    );
    diagnosis.follow(&host, "error broken");
    host.assert_works(&web);
}

#[test]
fn an_allocation_whose_del_has_begun_is_not_rebuilt() {
    let host = need!(Host::new());
    let web = restart(&host, &launch_allocation(&host).kill());
    Docker::listen(&host, "/var/run/docker.sock").describe(true, &web.container.path());
    host.run(&host.call("portmap", Verb::Del, &web.attachment))
        .unwrap();
    let _watch = Background::watch(&host);
    holdfast(&host, "repair");
    assert!(web.container.link("eth0").is_none());
}

#[test]
fn a_docker_that_is_stuck_or_wrong_does_not_stop_the_healing() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 9090);
    launch_allocation(&host).kill();
    let stuck = host
        .enter(|| UnixListener::bind("/var/run/docker.sock"))
        .unwrap();
    let watch = Background::watch(&host);
    watch.wait_to_say("cannot ask Docker");
    host.flush_firewall();
    wait_to_heal(&host, &web);

    drop(stuck);
    host.sh("rm /var/run/docker.sock");
    let docker = Docker::listen(&host, "/var/run/docker.sock");
    docker.reply("200 OK", "not JSON");
    docker.wait_for_two_more_requests();
    assert_eq!(
        Diagnosis::of(&host).kinds(),
        ["warning docker", "warning dead"]
    );
    docker.describe(true, "/proc/self/ns/net");
    watch.wait_to_say("the host's own network namespace");
    host.flush_firewall();
    wait_to_heal(&host, &web);
}

#[test]
fn docker_is_asked_only_about_dead_allocations_with_plain_ids() {
    let host = need!(Host::new());
    let docker = Docker::listen(&host, "/var/run/docker.sock");
    let _live = host.launch(Attachment::nomad("live"));
    launch(&host, "not-nomads", 9090).kill();
    host.launch(Attachment::nomad("odd").arg("NOMAD_ALLOC_ID=x/../../info?"))
        .kill();
    assert_eq!(listed(&host, "ls --state dead").len(), 2);
    assert_eq!(docker.requests(), [""; 0]);
}
