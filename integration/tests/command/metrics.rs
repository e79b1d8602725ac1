//! The counters and the other metrics, the ways in which `watch` hands them out, and the alert rules.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use holdfast_integration::tools::{Package, workspace};
use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

const PROMTOOL: Package = Package::debian(&["prometheus"], &["promtool"]);
const RULES: &str = "packaging/prometheus-alerts.yml";
const RULE_TESTS: &str = "integration/fixtures/prometheus/alerts-test.yml";
const LAST_LOOK: &str = "holdfast_watch_last_look_timestamp_seconds";
/// On the throwaway host's own loopback.
const ADDRESS: &str = "127.0.0.1:9810";

fn sample(metrics: &str, series: &str) -> Option<u64> {
    let mut samples = metrics.lines().filter_map(|line| line.rsplit_once(' '));
    let (_, value) = samples.find(|&(name, _)| name == series)?;
    Some(value.parse().unwrap())
}

/// ADDs, failures, repairs and reclaims.
fn counts(host: &Host) -> [u64; 4] {
    let metrics = holdfast(host, "metrics");
    ["adds", "failures", "repairs", "reclaims"]
        .map(|name| sample(&metrics, &format!("holdfast_{name}_total")).unwrap())
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn fail_an_add(host: &Host, network: Network, name: &str) {
    let _container = host.container(name);
    let mut attachment = Attachment::new(&network, name).port(7000, SERVED_PORT);
    host.add(&mut attachment).unwrap_err();
    host.del(&attachment).unwrap();
}

fn with_a_missing_chain() -> Network {
    ipv4().set("portmap", "externalSetMarkChain", "NO-SUCH-CHAIN")
}

#[test]
fn a_runtimes_add_counts_once_however_its_list_is_made() {
    let host = need!(Host::new());
    need!(host.install_reference(&["ptp", "tuning"]));
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    let wrapped = |plugins| json!({"type": "checkpoint", "plugins": plugins});
    let ptp = |subnet| json!({"type": "ptp", "ipam": {"type": "host-local", "subnet": subnet}});
    let tuning = json!({"type": "tuning"});
    let list = |name, plugins: &[_]| Network::new(name, "1.0.0", plugins.to_vec());
    let networks = [
        Network::nomad(),
        Network::nomad().with_checkpoint(),
        Network::nomad().inside_checkpoint(),
        ipv4().at_version("1.0.0").then(wrapped(json!([tuning]))),
        list("foreign", &[ptp("10.2.0.0/24"), portmap.clone()]),
        list("around", &[wrapped(json!([ptp("10.3.0.0/24")])), portmap]),
    ];
    let mut adds = 0;
    for (network, port) in networks.iter().zip(8000..) {
        let attachment = Attachment::new(network, &format!("c{port}")).port(port, SERVED_PORT);
        let mut workload = host.launch(attachment);
        adds += 1;
        assert_eq!(counts(&host)[0], adds, "{network:?}");
        // The reference's `ptp` takes no second ADD.
        if network.name() != "foreign" {
            host.add(&mut workload.attachment).unwrap();
            adds += 1;
        }
        host.del(&workload.attachment).unwrap();
        assert_eq!(counts(&host), [adds, 0, 0, 0], "{network:?}");
    }
}

#[test]
fn a_failure_beneath_checkpoint_counts_once() {
    let host = need!(Host::new());
    host.install_script("relay", &format!("exec {CNI_PATH}/portmap"));
    let relayed = with_a_missing_chain().set("portmap", "type", "relay");
    fail_an_add(&host, relayed.inside_checkpoint(), "web");
    assert_eq!(holdfast(&host, "log").matches(" fail ").count(), 1);
    assert_eq!(counts(&host), [0, 1, 0, 0]);
}

#[test]
fn the_counters_outlast_the_log_and_start_afresh_with_a_boot() {
    let mut host = need!(Host::new());
    assert_eq!(counts(&host), [0; 4]);
    let web = launch(&host, "web", 8080);
    launch(&host, "gone", 9090).kill();
    holdfast(&host, "gc");
    assert_eq!(counts(&host), [2, 0, 0, 1]);
    host.flush_firewall();
    holdfast(&host, "repair");
    assert_eq!(counts(&host), [2, 0, 1, 1]);
    fail_an_add(&host, with_a_missing_chain().inside_checkpoint(), "bad");
    assert_eq!(counts(&host), [2, 1, 1, 1]);

    for name in ["one", "two"] {
        // The next event rotates the log.
        host.write(format!("{STATE_DIR}/events.log"), " ".repeat((1 << 20) - 1));
        launch(&host, name, 9090);
    }
    assert!(!holdfast(&host, "log").contains("gone"));
    assert_eq!(counts(&host), [4, 1, 1, 1]);

    drop(web);
    host.reboot();
    assert_eq!(counts(&host), [0; 4]);
}

#[test]
fn findings_conntrack_and_the_version_are_the_hosts_own() {
    let host = need!(Host::new());
    let both = [launch(&host, "web", 8080), launch(&host, "db", 8081)];
    host.assert_works(&both[0]);
    let metrics = holdfast(&host, "metrics");
    assert!(!metrics.contains("severity=\"error\""), "{metrics}");
    assert!(sample(&metrics, "holdfast_conntrack_entries").unwrap() > 0);
    assert_eq!(
        sample(&metrics, "holdfast_conntrack_entries_limit"),
        host.sysctl("netfilter/nf_conntrack_max").parse().ok()
    );
    let version = holdfast(&host, "--version").replace("holdfast ", "");
    let build = format!("holdfast_build_info{{version=\"{}\"}}", version.trim());
    assert_eq!(sample(&metrics, &build), Some(1));

    for workload in &both {
        workload.container.sh("exec ip link delete eth0");
    }
    let broken = "holdfast_findings{kind=\"broken\",severity=\"error\"}";
    assert_eq!(sample(&holdfast(&host, "metrics"), broken), Some(2));
}

#[test]
fn watch_listens_nowhere_unless_asked_and_tells_when_it_last_looked() {
    let host = need!(Host::new());
    let last_look = || sample(&holdfast(&host, "metrics"), LAST_LOOK);
    assert_eq!(last_look(), None);
    let start = now();
    let _watch = Background::start(&host, &["watch", "--interval", "1"]);
    let first = wait_for("a look", last_look);
    assert!((start..=now()).contains(&first));
    wait_until("a later look", || last_look() > Some(first));
    assert_eq!(host.sh("exec ss --no-header --listening --tcp"), "");
}

#[test]
fn watch_replaces_the_textfile_whole_and_follows_no_link() {
    let host = need!(Host::new());
    let (file, other) = (
        format!("{SCRATCH}/holdfast.prom"),
        format!("{SCRATCH}/other"),
    );
    host.write(&other, "another's");
    host.sh(&format!("exec ln -s {other} {file}.draft"));
    let _watch = Background::start(&host, &["watch", "--metrics-file", &file]);
    let first = wait_for("the file", || host.enter(|| File::open(&file).ok()));

    let _web = launch(&host, "web", 8080);

    let adds = |text: &str| sample(text, "holdfast_adds_total");
    wait_until("the ADD to show", || adds(&host.read(&file)) == Some(1));
    assert_eq!(adds(&io::read_to_string(&first).unwrap()), Some(0));
    assert_eq!(first.metadata().unwrap().mode() & 0o777, 0o644);
    assert_eq!(host.read(&other), "another's");
}

fn connect(host: &Host) -> io::Result<TcpStream> {
    let stream = host.enter(|| TcpStream::connect(ADDRESS))?;
    // Shorter than the server's patience with an idle client.
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    Ok(stream)
}

fn scrape(host: &Host) -> Option<String> {
    let mut stream = connect(host).ok()?;
    let request = b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n";
    stream.write_all(request).ok()?;
    let response = io::read_to_string(stream).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    head.starts_with("HTTP/1.1 200").then(|| body.into())
}

#[test]
fn idle_and_garbled_clients_hold_up_neither_healing_nor_a_scrape() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    let watch = Background::start(&host, &["watch", "--metrics-listen", ADDRESS]);
    wait_for("the metrics", || scrape(&host));
    let openings: [&[u8]; 4] = [b"", b"GET /metr", b"\xff\0\n\n", &[b'x'; 20_000]];
    let open = |opening: &&[u8]| {
        let mut stream = connect(&host).unwrap();
        // The server may hang up on the longest.
        let _ = stream.write_all(opening);
        stream
    };
    let mut clients = Vec::from_iter(openings.iter().cycle().take(200).map(open));

    assert_eq!(clients[0].read(&mut [0]).unwrap(), 0, "the oldest stays");
    wait_for("a scrape", || scrape(&host));
    let threads = watch.status("Threads:");
    assert!(threads < 25, "{threads} threads");
    host.flush_firewall();
    wait_to_heal(&host, &web);
    wait_until("the repair to show", || {
        scrape(&host).and_then(|text| sample(&text, "holdfast_repairs_total")) > Some(0)
    });
}

#[test]
fn metrics_that_cannot_be_handed_out_are_reported_once_and_healing_goes_on() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    let occupant = host.enter(|| TcpListener::bind(ADDRESS)).unwrap();
    let file = format!("{SCRATCH}/later/holdfast.prom");
    let options = ["--metrics-listen", ADDRESS, "--metrics-file", &file];
    let watch = Background::start(
        &host,
        &[&["watch", "--interval", "1"], &options[..]].concat(),
    );
    let complaints = ["cannot serve the metrics", "cannot write the metrics"];
    complaints.iter().for_each(|text| watch.wait_to_say(text));
    host.flush_firewall();
    wait_to_heal(&host, &web);

    drop(occupant);
    host.sh(&format!("exec mkdir {SCRATCH}/later"));

    wait_for("a scrape", || scrape(&host));
    wait_until("the file", || host.enter(|| fs::exists(&file)).unwrap());
    assert_eq!(
        complaints.map(|text| watch.output().matches(text).count()),
        [1; 2]
    );
}

#[track_caller]
fn assert_passes(promtool: &mut Command) {
    let output = promtool.current_dir(workspace()).output().unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&said)
    );
}

#[test]
fn promtool_accepts_the_rules_and_sees_each_alert_fire() {
    let tool = need!(PROMTOOL.get());
    assert_passes(tool.command("promtool").args(["check", "rules", RULES]));
    assert_passes(tool.command("promtool").args(["test", "rules", RULE_TESTS]));

    let [rules, tests] = [RULES, RULE_TESTS].map(|file| fs::read_to_string(workspace().join(file)));
    let (rules, tests) = (rules.unwrap(), tests.unwrap());
    for (_, alert) in rules
        .lines()
        .filter_map(|line| line.split_once("- alert: "))
    {
        assert_mentions(&tests, &[&format!("alertname: {alert}\n")]);
    }
}

#[test]
fn promtool_accepts_the_metrics_and_they_are_those_of_the_rules_and_the_docs() {
    let tool = need!(PROMTOOL.get());
    let host = need!(Host::new());
    let _web = launch(&host, "web", 8080);
    launch(&host, "gone", 9090).kill();
    let _watch = Background::start(
        &host,
        &["watch", "--interval=1", "--metrics-listen", ADDRESS],
    );
    // While `watch` notes the death, that attachment is busy.
    let dead = "holdfast_findings{kind=\"dead\",severity=\"warning\"} 1";
    let metrics = wait_for("the metrics", || {
        scrape(&host).filter(|text| text.contains(dead))
    });

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, &metrics).unwrap();
    let input = Stdio::from(file.reopen().unwrap());
    assert_passes(
        tool.command("promtool")
            .args(["check", "metrics"])
            .stdin(input),
    );

    let names_in = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let names = words.filter(|word| word.starts_with("holdfast_"));
        names.map(String::from).collect()
    };
    let named_by = |file| names_in(&fs::read_to_string(workspace().join(file)).unwrap());
    // This host has no DHCP lease. The suite `dhcp` reads that metric's samples.
    let is_of_dhcp = |line: &str| line == "# TYPE holdfast_dhcp_leases gauge";
    let samples = (metrics.lines()).filter(|line| !line.starts_with('#') || is_of_dhcp(line));
    let printed = names_in(&Vec::from_iter(samples).join("\n"));
    assert!(!named_by(RULES).is_empty());
    assert_eq!(&named_by(RULES) - &printed, BTreeSet::new(), "{metrics}");
    assert_eq!(named_by("docs/monitoring.md"), printed);
}
