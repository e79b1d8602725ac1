//! A link that a foreign plugin has made lives and dies with its namespace.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

const ALLOCATION: &str = "3f9c2a71-5d0e-4b8a-9c16-7e2f0a4d8b35";

/// A host, and a macvlan network on its uplink that has so many addresses to give.
fn macvlan(addresses: u8) -> Result<(Host, Network), Missing> {
    let host = Host::new()?;
    host.install_reference(&["macvlan"])?;
    let ipam = json!({
        "type": "host-local",
        "subnet": "192.0.2.0/24",
        "rangeStart": "192.0.2.101",
        "rangeEnd": format!("192.0.2.{}", 100 + addresses),
    });
    let plugin = json!({"type": "macvlan", "master": "eth0", "ipam": ipam});
    Ok((
        host,
        Network::new("lan", "1.0.0", [plugin]).inside_checkpoint(),
    ))
}

#[track_caller]
fn assert_on_the_lan(host: &Host, workload: &Workload) {
    // The outside may remember the MAC of an address's last holder.
    host.outside().sh("exec ip neighbour flush dev eth0");
    let server = (workload.result().ipv4(), SERVED_PORT);
    host.outside()
        .assert_reaches(server, workload.container.name());
}

/// The kernel ends a namespace a moment after its last user has gone.
#[track_caller]
fn kill(host: &Host, workload: Workload) -> Attachment {
    let dead = workload.kill();
    wait_until("ls to call it dead", || {
        listed(host, &dead.id)["state"] == "dead"
    });
    dead
}

#[test]
fn gc_frees_a_macvlan_whose_namespace_has_died_and_no_other() {
    let (host, network) = need!(macvlan(2));
    let living = host.launch(Attachment::new(&network, "living"));
    let kept = host.leftovers();
    kill(&host, host.launch(Attachment::new(&network, "dead")));

    host.sh("exec holdfast gc");

    assert_eq!(host.leftovers(), kept);
    assert_on_the_lan(&host, &living);
}

#[test]
fn a_full_range_takes_the_address_of_a_dead_macvlan() {
    let (host, network) = need!(macvlan(1));
    for id in ["first", "second", "third"] {
        let workload = host.launch(Attachment::new(&network, id));
        assert_on_the_lan(&host, &workload);
        workload.kill();
    }
}

#[test]
fn a_macvlan_stays_dead_when_another_namespace_gets_its_path_and_its_id() {
    let (host, network) = need!(macvlan(2));
    let dead = kill(&host, host.launch(Attachment::new(&network, "dead")));
    let _successor = host.container("dead");
    host.attach(Attachment::new(&network, "successor").in_netns(&dead.netns));

    assert_eq!(listed(&host, "dead")["state"], "dead");
    host.sh("exec holdfast gc");
    assert_eq!(listed(&host, "successor")["state"], "live");
    host.node_at("successor", &dead.netns)
        .unwrap()
        .link("eth0")
        .expect("the successor's eth0");
}

#[test]
fn a_macvlan_lives_on_when_its_namespace_is_unmounted_and_its_link_renamed() {
    let (host, network) = need!(macvlan(1));
    let web = host.launch(Attachment::new(&network, "web"));
    web.container
        .sh("ip link set eth0 down; ip link set eth0 name renamed up");
    host.sh("ip netns delete web; holdfast gc");

    let _container = host.container("newcomer");
    let refused = host.add(&mut Attachment::new(&network, "newcomer"));
    refused.unwrap_err().assert_mentions(&["192.0.2."]);
    assert_eq!(listed(&host, "web")["state"], "live");
    assert_on_the_lan(&host, &web);
}

#[test]
fn watch_rebuilds_a_macvlan_where_docker_brings_it_back() {
    let (host, network) = need!(macvlan(2));
    let docker = Docker::listen(&host);
    let web = host.launch(Attachment::nomad_on(&network, ALLOCATION));
    let _watch = watch(&host);
    let attachment = web.kill();

    let container = host.container("restarted");
    container.serve(SERVED_PORT);
    docker.restart(ALLOCATION, &container);

    wait_until("watch to rebuild eth0", || {
        container.link("eth0").is_some() && !container.addresses("eth0").is_empty()
    });
    let web = Workload {
        attachment: attachment.in_netns(&container.path()),
        container,
    };
    wait_until("CHECK to pass", || host.check_only(&web.attachment).is_ok());
    assert_on_the_lan(&host, &web);
}

#[test]
fn a_repair_that_cannot_bring_a_link_back_leaves_its_attachment_dead() {
    let host = need!(Host::new());
    need!(host.install_reference(&["ptp"]));
    let ipam = json!({"type": "host-local", "subnet": "10.1.0.0/30"});
    let network = Network::new("net", "1.0.0", [json!({"type": "ptp", "ipam": ipam})]);
    let network = network.with_checkpoint();
    let web = host.launch(Attachment::new(&network, "web"));
    web.container.sh("exec ip link delete eth0");
    // With its death noted, repair places it again before it finds that it can do nothing.
    drop(watch(&host));
    refusal(&host, "repair web");

    kill(&host, web);
    host.launch(Attachment::new(&network, "successor"));
}

#[test]
fn a_foreign_veth_outside_checkpoint_is_dead_only_once_it_and_its_namespace_have_gone() {
    let host = need!(Host::new());
    need!(host.install_reference(&["ptp"]));
    let network = Network::routed("net", &[json!([{"subnet": "10.1.0.0/24"}])]);
    let [remade, unmounted] = [("remade", 8080), ("unmounted", 8081)]
        .map(|(id, port)| host.launch(Attachment::new(&network, id).port(port, SERVED_PORT)));
    let gc = || host.sh("exec holdfast gc");

    remade.container.sh("exec ip link delete eth0");
    host.sh("exec umount --lazy /run/netns/unmounted");
    assert_eq!(gc(), "released 0 attachments\n");

    remade.kill();
    assert!(gc().starts_with("released net/remade/eth0"));
    host.assert_works(&unmounted);
}
