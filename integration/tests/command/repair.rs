//! `doctor` names each breakage that CHECK knows, and `repair` mends it.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

on_each_backend!(
    doctor_names_each_broken_link_and_repair_mends_it,
    doctor_names_each_lost_rule_and_repair_mends_it,
    repair_after_a_flush_serves_all_and_keeps_open_connections,
    repair_gives_a_port_that_two_journals_claim_to_the_newer,
);

fn assert_named_and_mended(host: &Host, web: &Workload, breakages: Vec<Breakage>) {
    assert!(!breakages.is_empty());
    assert_healthy(host);
    let held = host.leftovers();
    for breakage in breakages {
        println!("{}", breakage.script);
        breakage.apply(host, web);
        let diagnosis = Diagnosis::of(host);
        let kind = if breakage.is_the_containers() {
            "note changed"
        } else {
            "error broken"
        };
        let details = diagnosis.only(kind)["details"].to_string();
        assert_mentions(&details.to_lowercase(), &[&breakage.mention]);

        if breakage.is_the_containers() {
            holdfast(host, &format!("repair {}", web.attachment.id));
        } else {
            diagnosis.follow(host, kind);
        }
        host.check(&web.attachment).unwrap();
        host.assert_works(web);
        assert_eq!(host.leftovers(), held);
    }
    assert_healthy(host);
}

fn doctor_names_each_broken_link_and_repair_mends_it(host: Host) {
    let web = host.launch(Breakage::subject());
    assert_named_and_mended(&host, &web, Breakage::of_links(&web));
}

fn doctor_names_each_lost_rule_and_repair_mends_it(host: Host) {
    let web = host.launch(Breakage::subject());
    assert_named_and_mended(&host, &web, Breakage::of_rules(&host));
}

fn repair_after_a_flush_serves_all_and_keeps_open_connections(host: Host) {
    let workloads = [launch(&host, "a", 8081), launch(&host, "b", 8082)];
    launch(&host, "gone", 9090).kill();
    let connection = host
        .outside()
        .connect(Protocol::Tcp, (HOST_V4, 8081))
        .unwrap();
    connection.ask().unwrap();
    host.flush_firewall();

    assert_mentions(
        &holdfast(&host, "repair --dry-run"),
        &["would repair net/a/eth0", "8081", "would repair 2 of 2"],
    );
    assert_mentions(
        &holdfast(&host, "repair"),
        &["repaired net/b/eth0", "repaired 2 of 2"],
    );
    assert_eq!(connection.ask().unwrap().server, "a");
    workloads.iter().for_each(|one| host.assert_works(one));
    assert!(!format!("{:?}", host.leftovers()).contains("9090"));
    assert_eq!(holdfast(&host, "repair"), "repaired 0 of 2 attachments\n");
}

fn pod(host: &Host, id: &str) -> Workload {
    host.launch(
        Attachment::new(&ipv4(), id)
            .scheduled()
            .port(8080, SERVED_PORT),
    )
}

fn repair_gives_a_port_that_two_journals_claim_to_the_newer(host: Host) {
    let (_old, other) = (pod(&host, "old"), launch(&host, "other", 8081));
    // With the rules gone, the newer ADD cannot see that it displaces anyone.
    host.flush_firewall();
    let new = pod(&host, "new");
    host.flush_firewall();

    holdfast(&host, "repair");
    host.assert_works(&new);
    host.assert_works(&other);
    assert_mentions(&holdfast(&host, "log"), &["displace", "8080"]);
}

#[test]
fn repair_of_one_leaves_the_others() {
    let host = need!(Host::new());
    let (a, _b) = (launch(&host, "a", 8081), launch(&host, "b", 8082));
    host.flush_firewall();
    holdfast(&host, "repair a");
    host.assert_works(&a);
    host.outside().assert_unreachable((HOST_V4, 8082));
}

#[test]
fn repair_gives_no_port_back_to_a_displaced_container() {
    let host = need!(Host::new());
    let (_old, new) = (pod(&host, "old"), pod(&host, "new"));
    host.flush_firewall();
    holdfast(&host, "repair old");
    holdfast(&host, "repair");
    host.assert_works(&new);
}

#[test]
fn repair_revives_neither_the_dead_nor_the_half_deleted() {
    let host = need!(Host::new());
    launch(&host, "gone", 9090).kill();
    let web = launch(&host, "web", 8080);
    host.run(&host.call("portmap", Verb::Del, &web.attachment))
        .unwrap();
    host.flush_firewall();

    let before = everything(&host);
    holdfast(&host, "repair");
    assert_mentions(&refusal(&host, "repair gone"), &["dead"]);
    assert_mentions(&refusal(&host, "repair web"), &["deleting"]);
    assert_eq!(everything(&host), before);
}

#[test]
fn what_cannot_be_mended_is_reported_and_the_rest_is_mended() {
    let host = need!(Host::new());
    let (fine, stuck) = (launch(&host, "fine", 8081), launch(&host, "stuck", 8082));
    stuck
        .container
        .sh("ip link delete eth0; ip link add eth0 type bridge");
    host.flush_firewall();
    assert_mentions(
        &refusal(&host, "repair"),
        &["cannot repair net/stuck/eth0", "already exists"],
    );
    host.assert_works(&fine);
}

#[test]
fn a_foreign_plugin_inside_checkpoint_is_diagnosed_and_repaired_too() {
    let host = need!(Host::new());
    need!(host.install_reference(&["tuning"]));
    let tuning = json!({"type": "tuning", "sysctl": {"net.core.somaxconn": "77"}});
    let network = ipv4().at_version("1.0.0").then(tuning).inside_checkpoint();
    let web = host.launch(Attachment::new(&network, "web").port(8080, 80));
    web.container.set_sysctl("core/somaxconn", "1");

    let diagnosis = Diagnosis::of(&host);
    assert_mentions(&diagnosis.only("error broken").to_string(), &["tuning"]);
    diagnosis.follow(&host, "error broken");
    assert_eq!(web.container.sysctl("core/somaxconn"), "77");
    host.assert_works(&web);
}
