//! Jobs and pods by name, in the commands and in the log.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

fn allocation(job: &str, id: &str, port: u16) -> Attachment {
    let attachment = Attachment::nomad(id).arg(&format!("NOMAD_JOB_ID={job}"));
    attachment.port(port, SERVED_PORT)
}

fn pod(namespace: &str, name: &str, id: &str) -> Attachment {
    let args = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name}");
    Attachment::new(&ipv4(), id).arg(&args)
}

fn members(objects: &[Value], key: &str) -> Vec<Value> {
    let mut values = Vec::from_iter(objects.iter().map(|one| one[key].clone()));
    values.dedup();
    values
}

fn logged(host: &Host, arguments: &str) -> Vec<Value> {
    let lines = holdfast(host, &format!("log {arguments} --json"));
    let event = |line| serde_json::from_str(line).unwrap();
    lines.lines().map(event).collect()
}

#[test]
fn show_and_repair_take_every_container_of_a_job_and_no_other() {
    let host = need!(Host::new());
    let jobs = [
        ("api", "a1", 8081),
        ("api", "a2", 8082),
        ("mail", "api0", 8083),
    ];
    let all = jobs.map(|(job, id, port)| host.launch(allocation(job, id, port)));
    assert_eq!(
        members(&listed(&host, "show api"), "container"),
        ["a2", "a1"]
    );
    for workload in &all {
        workload.container.sh("exec ip route delete default");
    }

    assert_mentions(&holdfast(&host, "repair api"), &["repaired 2 of 2"]);

    let is_sound = all
        .each_ref()
        .map(|one| !one.container.ip("route show default").is_empty());
    assert_eq!(is_sound, [true, true, false]);
}

#[test]
fn a_pod_needs_its_namespace_only_where_its_name_is_in_several() {
    let host = need!(Host::new());
    let _first = host.launch(pod("shop", "cache-0", "p1"));
    assert_eq!(members(&listed(&host, "show cache-0"), "container"), ["p1"]);
    let _second = host.launch(pod("ops", "cache-0", "p2"));
    assert_mentions(
        &refusal(&host, "show cache-0"),
        &["ops/cache-0, shop/cache-0"],
    );
    assert_eq!(
        members(&listed(&host, "show ops/cache-0"), "container"),
        ["p2"]
    );
}

#[test]
fn gc_releases_a_jobs_dead_and_cuts_off_no_more_than_one_named_container() {
    let host = need!(Host::new());
    let (one, two) = (allocation("api", "a1", 8081), allocation("api", "a2", 8082));
    let (one, two) = (host.launch(one), host.launch(two));
    host.launch(allocation("api", "a3", 8083)).kill();
    host.launch(allocation("mail", "m1", 8084)).kill();
    let present = || members(&listed(&host, "ls"), "container");

    assert_mentions(&refusal(&host, "gc --force api"), &["a1, a2, a3"]);
    assert_eq!(present(), ["m1", "a3", "a2", "a1"]);
    holdfast(&host, "gc api");
    assert_eq!(present(), ["m1", "a2", "a1"]);
    assert_mentions(&refusal(&host, "gc api"), &["is not dead"]);
    host.assert_works(&one);

    host.del(&two.attachment).unwrap();
    holdfast(&host, "gc --force api");
    assert_eq!(present(), ["m1"]);
}

#[test]
fn every_event_names_the_job_also_once_its_containers_have_gone() {
    let host = need!(Host::new());
    let _other = host.launch(allocation("mail", "api0", 9090));
    let old = host.launch(allocation("api", "a1", 8080));
    let wrapped = Attachment::nomad_on(&ipv4().inside_checkpoint(), "a2");
    let new = host.launch(wrapped.arg("NOMAD_JOB_ID=api").port(8080, SERVED_PORT));
    host.del(&new.attachment).unwrap();
    host.del(&old.attachment).unwrap();
    host.launch(allocation("api", "a3", 8080)).kill();
    holdfast(&host, "gc");
    let _container = host.container("a4");
    let bad = |call: &Call| call.clone().with_env("HOLDFAST_BACKEND", "none").output();
    host.add_with(&mut allocation("api", "a4", 8080), bad)
        .unwrap_err();

    // As written, with nothing filled in from other lines.
    let lines = host.read(format!("{STATE_DIR}/events.log"));
    assert!(
        lines.lines().all(|line| line.contains("\"workload\"")),
        "{lines}"
    );
    let events = logged(&host, "api");
    assert_eq!(members(&events, "workload"), ["api"]);
    for action in ["add", "displace", "repair", "del", "reclaim", "fail"] {
        assert!(
            members(&events, "action").contains(&json!(action)),
            "{action}"
        );
    }
    assert_mentions(
        &holdfast(&host, "log a3"),
        &["reclaim   nomad/a3/eth0 (api)  released"],
    );
}

#[test]
fn lines_without_a_workload_are_read_and_cut_by_since() {
    let host = need!(Host::new());
    let line = |unix_seconds: u64, container| {
        let event = json!({"unix_seconds": unix_seconds, "action": "add", "network": "nomad",
            "container": container, "ifname": "eth0", "detail": "old"});
        format!("{event}\n")
    };
    let path = format!("{STATE_DIR}/events.log");
    host.write(&path, line(86_399, "gone") + &line(86_400, "a1"));
    assert_eq!(members(&logged(&host, ""), "workload"), [json!(null)]);
    assert_eq!(members(&logged(&host, "a1"), "container"), ["a1"]);

    let _new = launch(&host, "new", 9090);
    assert_eq!(
        members(&logged(&host, "--since 1970-01-02"), "container"),
        ["a1", "new"]
    );
    assert_eq!(members(&logged(&host, "--since 1h"), "container"), ["new"]);
}
