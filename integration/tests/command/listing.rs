//! `ls`, `show`, `log` and `metrics`.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

const ALLOCATION: &str = "3f9c2a71-5d0e-4b8a-9c16-7e2f0a4d8b35";

fn containers(host: &Host, filters: &str) -> Vec<String> {
    let name = |one: &Value| one["container"].as_str().unwrap().to_owned();
    listed(host, &format!("ls {filters}"))
        .iter()
        .map(name)
        .collect()
}

#[test]
fn ls_gives_each_attachment_as_a_row_and_as_json() {
    let host = need!(Host::new());
    let _web = host.launch(Attachment::nomad(ALLOCATION).port(8080, 80));

    let table = holdfast(&host, "ls");
    let rows: Vec<Vec<_>> = table
        .lines()
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert_eq!(rows.len(), 2, "{table}");
    assert_eq!(
        rows[1][..6],
        [
            "nomad",
            "3f9c2a71",
            "web",
            "172.26.64.2",
            "8080->80/tcp+udp",
            "live"
        ]
    );

    let mut listed = listed(&host, "ls");
    assert!(listed[0]["added"].take().as_str().unwrap().ends_with('Z'));
    let port = |protocol| json!({"protocol": protocol, "host_ip": null, "host_port": 8080, "container_port": 80, "displaced": false});
    let expected = json!({
        "network": "nomad",
        "container": ALLOCATION,
        "interface": "eth0",
        "state": "live",
        "workload": "web",
        "group": "g",
        "addresses": ["172.26.64.2"],
        "ports": [port("tcp"), port("udp")],
        "netns": format!("/var/run/netns/{ALLOCATION}"),
        "added": null,
    });
    assert_eq!(listed, [expected]);
}

#[test]
fn the_filters_of_ls_say_who_holds_a_port_or_an_address() {
    let host = need!(Host::new());
    let old = launch(&host, "old", 8080);
    let _new = launch(&host, "new", 8080);
    host.launch(Attachment::nomad("gone").port(9090, 80)).kill();

    assert_eq!(containers(&host, ""), ["gone", "new", "old"]);
    assert_eq!(
        containers(&host, &format!("--ip {}", old.result().ipv4())),
        ["old"]
    );
    assert_eq!(containers(&host, "--network nomad"), ["gone"]);
    assert_eq!(containers(&host, "--state dead"), ["gone"]);
    assert_eq!(containers(&host, "--port 80"), [""; 0]);
    let holders = listed(&host, "ls --port 8080");
    let displaced: Vec<_> = holders
        .iter()
        .map(|one| one["ports"][0]["displaced"].clone())
        .collect();
    assert_eq!(displaced, [true, false]);
}

#[test]
fn show_puts_wanted_beside_actual_and_tells_the_history() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::nomad(ALLOCATION).port(8080, 80));
    web.container.sh("ip route delete default");

    let (mac, veth) = (web.result().mac(), web.result().host_veth());
    let page = holdfast(&host, "show 3f");
    assert_mentions(
        &page,
        &[
            ALLOCATION,
            mac,
            veth,
            "172.26.64.2/20",
            "8080->80/tcp+udp",
            "as wanted",
            "missing",
        ],
    );

    let shown = &listed(&host, "show nomad/3f/eth0")[0];
    let parts = shown["parts"].as_array().unwrap().iter();
    let differing: Vec<_> = parts
        .filter(|part| part["differences"] != json!([]))
        .collect();
    assert_eq!(differing.len(), 1, "{shown:#}");
    assert_eq!(differing[0]["part"], "interface");
    assert_eq!(shown["history"][0]["action"], "add");
}

#[test]
fn an_id_that_fits_no_container_or_several_is_refused() {
    let host = need!(Host::new());
    let _both = [launch(&host, "web1", 8081), launch(&host, "web2", 8082)];
    let before = everything(&host);
    for command in ["show", "repair", "gc --force"] {
        assert_mentions(
            &refusal(&host, &format!("{command} web")),
            &["web1", "web2"],
        );
        assert_mentions(
            &refusal(&host, &format!("{command} db")),
            &["no attachment"],
        );
    }
    assert_eq!(everything(&host), before);
}

#[test]
fn the_log_outlives_an_attachment_and_can_be_followed() {
    let host = need!(Host::new());
    let follower = Background::start(&host, &["log", "--follow"]);
    let _other = launch(&host, "other", 9090);
    let web = launch(&host, "web", 8080);
    host.del(&web.attachment).unwrap();
    follower.wait_to_say("del       net/web/eth0");

    let events = holdfast(&host, "log web --json");
    let events: Vec<Value> = events
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(events.iter().all(|event| event["container"] == "web"));
    assert_eq!(events[0]["action"], "add");
    assert_eq!(events.last().unwrap()["action"], "del");
}

#[test]
fn metrics_count_states_range_use_drift_and_repairs() {
    let host = need!(Host::new());
    let _web = launch(&host, "web", 8080);
    launch(&host, "gone", 9090).kill();
    let range = |state| {
        let metrics = holdfast(&host, "metrics");
        let is_it =
            |line: &&str| line.starts_with("holdfast_range_leases{") && line.contains(state);
        metrics
            .lines()
            .find(is_it)
            .unwrap()
            .rsplit(' ')
            .next()
            .unwrap()
            .to_owned()
    };
    assert_eq!([range("live"), range("dead")], ["1", "1"]);

    host.flush_firewall();
    assert_mentions(
        &holdfast(&host, "metrics"),
        &[
            "holdfast_attachments{network=\"net\",state=\"live\"} 1\n",
            "holdfast_attachments{network=\"net\",state=\"dead\"} 1\n",
            "holdfast_drifted_attachments{network=\"net\"} 1\n",
            "holdfast_logged_events{action=\"repair\"} 0\n",
            "\"} 253\n",
        ],
    );
    holdfast(&host, "repair");
    assert_mentions(
        &holdfast(&host, "metrics"),
        &[
            "holdfast_drifted_attachments{network=\"net\"} 0\n",
            "holdfast_logged_events{action=\"repair\"} 1\n",
        ],
    );
}

on_each_backend!(commands_that_look_change_nothing);

fn commands_that_look_change_nothing(host: Host) {
    let look = || {
        let before = everything(&host);
        for command in [
            "ls",
            "show web",
            "log",
            "metrics",
            "repair --dry-run",
            "gc --dry-run",
            "gc --dry-run --force web",
        ] {
            let output = try_holdfast(&host, command);
            assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
        }
        Diagnosis::of(&host);
        assert_eq!(everything(&host), before);
    };
    let network = ipv4().inside_checkpoint();
    host.write(format!("{CONFIG_DIR}/net.conflist"), network.0.to_string());
    look();
    let _web = host.launch(Attachment::nomad_on(&network, "web").port(8080, 80));
    launch(&host, "gone", 9090).kill();
    look();
    host.flush_firewall();
    look();
}
