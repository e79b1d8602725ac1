//! `why`, `doctor` and `ls` name the cause itself, and a remedy that works under the container's runtime.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

/// Without the line breaks of a narrow terminal.
fn why(host: &Host, arguments: &str) -> String {
    refusal(host, &format!("why {arguments} --json"))
}

#[test]
fn why_names_hairpin_mode_and_nomads_setting_for_it() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::nomad("web").port(8080, SERVED_PORT));
    host.set_sysctl("bridge/bridge-nf-call-iptables", "1");
    web.container.assert_unreachable((HOST_V4, 8080));

    let report = why(&host, &format!("web --outbound {HOST_V4}:8080"));

    assert_mentions(
        &report,
        &[
            "hairpin mode is off",
            "bridge_network_hairpin_mode",
            "nomad alloc stop web",
        ],
    );
}

#[test]
fn why_and_doctor_name_the_rule_and_the_table_of_a_blackhole() {
    let host = need!(Host::new());
    let _web = launch(&host, "web", 8080);
    host.sh(
        "ip route add blackhole default table 77; ip route add unreachable default table 78
         ip rule add to 10.1.0.0/24 lookup 77 priority 500; ip rule add fwmark 1 lookup 78 priority 400",
    );
    let words = ["rule 500", "table 77", "blackhole 0.0.0.0/0"];

    assert_mentions(&why(&host, "8080"), &words);
    assert_mentions(
        &Diagnosis::of(&host).only("error route").to_string(),
        &words,
    );
}

#[test]
fn doctor_names_a_host_ip_that_has_left_the_host() {
    let host = need!(Host::new());
    host.sh("ip address add 192.0.2.50/24 dev eth0");
    let _web = host.launch(Attachment::nomad("web").port_on("192.0.2.50", 8080, SERVED_PORT));
    assert_healthy(&host);

    host.sh("ip address delete 192.0.2.50/24 dev eth0");

    assert_mentions(
        &Diagnosis::of(&host).only("warning host-ip").to_string(),
        &["192.0.2.50", "8080"],
    );
    assert_mentions(&why(&host, "192.0.2.50:8080"), &["nomad alloc stop web"]);
}

#[test]
fn doctor_names_a_lost_route_to_a_foreign_plugins_pod() {
    let host = need!(Host::new());
    need!(host.install_reference(&["ptp", "host-local"]));
    let network = Network::routed("net", &[json!([{"subnet": "10.1.0.0/24"}])]);
    let web = host.launch(Attachment::new(&network, "web").port(8080, SERVED_PORT));
    assert_healthy(&host);

    host.sh(&format!("ip route delete {}", web.result().ipv4()));

    let diagnosis = Diagnosis::of(&host);
    let fix = diagnosis.only("error route")["fix"].as_str().unwrap();
    host.sh(fix.split_once(": ").unwrap().1);
    host.assert_works(&web);
}

#[test]
fn ls_tells_a_jobs_groups_apart() {
    let host = need!(Host::new());
    host.launch(Attachment::nomad("one"));
    assert_mentions(&holdfast(&host, "ls"), &[" web "]);

    let mut other = Attachment::nomad("two");
    other.args = other.args.replace("GROUP_NAME=g", "GROUP_NAME=cache");
    host.launch(other);

    assert_mentions(&holdfast(&host, "ls"), &[" web.g ", " web.cache "]);
    assert_eq!(listed(&host, "ls")[0]["group"], "cache");
}
