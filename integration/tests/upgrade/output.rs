//! Scripts and dashboards go on working. The last release's command and this one's look at the same
//! host, and whatever the old one says in `--json` or a metric, the new one says too.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use holdfast_integration::*;
use serde_json::Value;

use crate::scene::dual_stack;

const CONTAINERS: [&str; 7] = [
    "job",
    "pod",
    "web",
    "displaced",
    "usurper",
    "broken",
    "dead",
];

/// Members that are for people to read. Their words may change, but not whether there are any.
const PROSE: [&str; 6] = [
    "wanted",
    "differences",
    "summary",
    "details",
    "cause",
    "fix",
];

/// A host with attachments in every state that lasts, and an event of every kind in its log.
struct OldHost {
    workloads: Vec<Workload>,
    old_command: PathBuf,
    host: Host,
}

impl OldHost {
    fn start() -> Result<Self, Missing> {
        let (binaries, host) = (tools::last_release()?, Host::new()?);
        let old_command = binaries.join("holdfast");
        host.install_release(&binaries);
        let on_net = |id| Attachment::new(&dual_stack(), id);

        let mended = host.launch(on_net("mended"));
        mended.container.sh("exec ip route delete default");
        host.check_and_repair(&mended.attachment).unwrap();
        mended.kill();
        host.sh(&format!("exec {} gc", old_command.display()));
        let _container = host.container("failed");
        let bad = dual_stack().set("portmap", "externalSetMarkChain", "NO-SUCH-CHAIN");
        let mut failed = Attachment::new(&bad, "failed").port(7000, SERVED_PORT);
        host.add(&mut failed).unwrap_err();
        host.del(&failed).unwrap();

        let pod = on_net("pod")
            .arg("IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=db")
            .mapping("sctp", &HOST_V4.to_string(), 9000, 90);
        let wrapped = Network::bridged("wrapped", &["10.2.0.0/24"]).inside_checkpoint();
        let attachments = [
            Attachment::nomad("job").port(8081, SERVED_PORT),
            pod,
            Attachment::new(&wrapped, "web").port(8080, SERVED_PORT),
            Attachment::nomad_on(&dual_stack(), "displaced")
                .port(8082, SERVED_PORT)
                .port(8083, SERVED_PORT),
            Attachment::nomad_on(&dual_stack(), "usurper").port(8082, SERVED_PORT),
        ];
        let mut workloads = Vec::from(attachments.map(|attachment| host.launch(attachment)));
        let broken = host.launch(Attachment::nomad("broken"));
        unplug(&host, &broken);
        workloads.push(broken);
        host.launch(on_net("dead").port(8084, SERVED_PORT)).kill();
        host.write(
            format!("{STATE_DIR}/attachments/{:032}.jsonl", 0),
            "damaged\n",
        );
        Ok(Self {
            workloads,
            old_command,
            host,
        })
    }
}

fn unplug(host: &Host, workload: &Workload) {
    let veth = workload.result().host_veth();
    host.sh(&format!("exec ip link set {veth} nomaster"));
}

/// All that one release's command says of a host, in the forms that programs read.
struct Report {
    json: BTreeMap<String, Value>,
    /// Each sample's value by its name and labels, and each metric's type.
    metrics: BTreeMap<String, String>,
}

impl Report {
    fn by(command: &Path, host: &Host) -> Self {
        let run = |arguments: &str| {
            let output = host.try_sh(&format!("exec {} {arguments}", command.display()));
            assert!(!output.stdout.is_empty(), "{arguments}: {output:?}");
            String::from_utf8(output.stdout).unwrap()
        };
        let doctor = format!("doctor --config {SCRATCH} --cni-path {CNI_PATH}");
        let queries = ["ls", "ls --state dead", "ls --port 8082", &doctor].map(String::from);
        let shows = CONTAINERS.map(|id| format!("show {id}"));
        let mut json = BTreeMap::new();
        for query in queries.into_iter().chain(shows) {
            let text = run(&format!("{query} --json"));
            json.insert(query, serde_json::from_str(&text).unwrap());
        }
        let event = |line| serde_json::from_str::<Value>(line).unwrap();
        let log = run("log --json");
        json.insert("log".to_owned(), log.lines().map(event).collect());

        let metrics = run("metrics");
        let lines = metrics.lines().filter(|line| !line.starts_with("# HELP"));
        let lines = lines.filter(|line| !line.starts_with("holdfast_build_info{"));
        let samples = lines.map(|line| line.rsplit_once(' ').unwrap());
        let metrics = samples
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        Self { json, metrics }
    }

    /// Leaves out the times, the events, the counts, and the damaged journal, which a boot may clear away.
    fn forget_the_past(&mut self) {
        self.json.remove("log");
        for list in self.json.values_mut().filter_map(Value::as_array_mut) {
            list.retain(|one| one["kind"] != "damaged-journal");
            for one in list.iter_mut().filter_map(Value::as_object_mut) {
                one.remove("added");
                one.remove("history");
            }
        }
        let is_past = |name: &str| {
            ["event", "damaged", "_total", "conntrack_entries"]
                .iter()
                .any(|word| name.contains(word))
        };
        self.metrics.retain(|name, _| !is_past(name));
    }

    #[track_caller]
    fn assert_is_kept_by(&self, new: &Self) {
        let mut losses = Vec::new();
        for (query, old) in &self.json {
            let new = &new.json[query];
            if query.starts_with("doctor") {
                compare_findings(old, new, &mut losses);
            } else {
                compare(query, old, new, &mut losses);
            }
        }
        for (sample, old) in &self.metrics {
            let new = new.metrics.get(sample);
            if new != Some(old) {
                losses.push(format!("{sample} was {old}, and is {new:?}"));
            }
        }
        assert!(losses.is_empty(), "{losses:#?}");
    }
}

/// Notes what `old` says and `new` does not. An object may have gained members.
fn compare(path: &str, old: &Value, new: &Value, losses: &mut Vec<String>) {
    let is_prose = PROSE.iter().any(|key| path.ends_with(&format!(".{key}")));
    match (old, new) {
        (Value::String(_), Value::String(_)) if is_prose => {}
        (Value::Array(old), Value::Array(new))
            if is_prose && old.is_empty() == new.is_empty() && new.iter().all(Value::is_string) => {
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                compare(&format!("{path}[{index}]"), old, new, losses);
            }
        }
        (Value::Object(old), Value::Object(new)) => {
            for (key, old) in old {
                match new.get(key) {
                    Some(new) => compare(&format!("{path}.{key}"), old, new, losses),
                    None => losses.push(format!("{path}.{key} has gone")),
                }
            }
        }
        _ if old == new => {}
        _ => losses.push(format!("{path} was {old}, and is {new}")),
    }
}

/// A later `doctor` may find more, and in another order.
fn compare_findings(old: &Value, new: &Value, losses: &mut Vec<String>) {
    for old in old.as_array().unwrap() {
        // The harness serves from threads, so this one is a guess that a release may do better.
        if old["kind"] == "no-process" {
            continue;
        }
        let path = format!("doctor's {}", old["kind"]);
        let mut findings = new.as_array().unwrap().iter();
        match findings.find(|new| new["kind"] == old["kind"]) {
            Some(new) => compare(&path, old, new, losses),
            None => losses.push(format!("{path} has gone")),
        }
    }
}

fn this_command() -> PathBuf {
    product::directory().join("holdfast")
}

#[test]
fn json_and_metrics_say_the_same_after_the_upgrade() {
    let old = need!(OldHost::start());
    let before = Report::by(&old.old_command, &old.host);
    for action in ["add", "del", "fail", "repair", "displace", "reclaim"] {
        let sample = format!("holdfast_logged_events{{action=\"{action}\"}}");
        assert_ne!(
            before.metrics[&sample], "0",
            "the host has no {action} event"
        );
    }

    old.host.install_ours();

    before.assert_is_kept_by(&Report::by(&this_command(), &old.host));
}

#[test]
fn json_and_metrics_say_the_same_after_the_upgrade_and_a_reboot() {
    let mut old = need!(OldHost::start());
    old.workloads.clear();
    old.host.reboot();
    let before = Report::by(&old.old_command, &old.host);

    old.host.install_ours();

    before.assert_is_kept_by(&Report::by(&this_command(), &old.host));
}

/// By then every journal that is listed has been written by this release.
#[test]
fn json_and_metrics_say_the_same_of_containers_that_have_come_back() {
    let mut old = need!(OldHost::start());
    let mut before = Report::by(&old.old_command, &old.host);
    old.host.install_ours();
    old.host.reboot();

    let relaunch = |workload: &Workload| old.host.launch(workload.attachment.clone());
    let back: Vec<_> = old.workloads.iter().map(relaunch).collect();
    let broken = back.iter().find(|one| one.attachment.id == "broken");
    unplug(&old.host, broken.unwrap());
    let dead = Attachment::new(&dual_stack(), "dead").port(8084, SERVED_PORT);
    old.host.launch(dead).kill();

    before.forget_the_past();
    before.assert_is_kept_by(&Report::by(&this_command(), &old.host));
}
