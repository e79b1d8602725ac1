//! GC frees exactly what the runtime does not list.

use holdfast_integration::*;
use serde_json::json;

use crate::{dual_stack, ipv4};

on_each_backend!(
    gc_frees_the_unlisted_whether_dead_or_alive,
    gc_with_no_list_frees_only_the_dead,
);

fn gc_frees_the_unlisted_whether_dead_or_alive(host: Host) {
    let network = dual_stack().with_checkpoint();
    let launch = |id, port| host.launch(Attachment::new(&network, id).port(port, 80));
    let elsewhere = host.launch(Attachment::nomad("unlisted").port(9000, 80));
    let only_elsewhere = host.leftovers();
    let listed = launch("listed", 8081);
    let listed_dead = launch("listed-dead", 8082).kill();
    let kept = host.leftovers();
    let unlisted = launch("unlisted-live", 8083);
    launch("unlisted-dead", 8084).kill();
    let other_interface = Attachment::new(&network, "unlisted-live").ifname("eth1");

    let valid = [&listed.attachment, &listed_dead, &other_interface];
    host.gc(&network, Some(&valid)).unwrap();

    assert_eq!(host.leftovers(), kept);
    assert_eq!(unlisted.container.link("eth0"), None);
    host.assert_works(&listed);

    host.gc(&network, Some(&[&other_interface])).unwrap();
    assert_eq!(host.leftovers(), only_elsewhere);
    host.assert_works(&elsewhere);
}

fn gc_with_no_list_frees_only_the_dead(host: Host) {
    let network = dual_stack().with_checkpoint();
    let living = host.launch(Attachment::new(&network, "living").port(8080, 80));
    let kept = host.leftovers();
    host.launch(Attachment::new(&network, "dead").port(9090, 80))
        .kill();

    host.gc(&network, None).unwrap();

    assert_eq!(host.leftovers(), kept);
    host.assert_works(&living);
}

#[test]
fn gc_finds_an_unlisted_container_by_its_link_alone() {
    let host = need!(Host::new());
    let launch = |id| host.launch(Attachment::new(&ipv4(), id));
    let [listed, unlisted] = ["listed", "unlisted"].map(launch);
    let elsewhere = host.launch(Attachment::nomad("elsewhere"));
    host.sh("exec rm -r /var/lib/cni /run/cni");
    host.flush_firewall();
    let have_links =
        || [&listed, &unlisted, &elsewhere].map(|one| one.container.link("eth0").is_some());

    host.gc(&ipv4(), Some(&[])).unwrap();
    assert_eq!(have_links(), [true; 3]);

    host.gc(&ipv4(), Some(&[&listed.attachment])).unwrap();
    assert_eq!(have_links(), [true, false, true]);
}

#[test]
fn gc_reads_both_spellings_of_the_list() {
    let host = need!(Host::new());
    let network = ipv4()
        .without("loopback")
        .without("firewall")
        .without("portmap");
    let _container = host.container("web");
    for key in ["cni.dev/valid-attachments", "cni.dev/attachments"] {
        let web = host.attach(Attachment::new(&network, "web"));
        let gc = |list| {
            let mut config = host.call("bridge", Verb::Gc, &web.bare()).config();
            config[key] = list;
            host.run(&host.plain_call("bridge", Verb::Gc, &config))
                .unwrap();
        };
        gc(json!([{"containerID": "web", "ifname": "eth0"}]));
        host.check(&web).unwrap();
        gc(json!([{"containerID": "another", "ifname": "eth0"}]));
        host.assert_clean();
    }
}

#[test]
fn gc_frees_unlisted_leases_that_have_no_journal_and_keeps_the_directorys_other_files() {
    let host = need!(Host::new());
    let dir = "/var/lib/cni/networks/net";
    let web = host.launch(Attachment::new(&ipv4(), "web"));
    for (last, owner) in [(10, "listed"), (11, "unlisted"), (12, "unlisted\r\neth0")] {
        host.write(format!("{dir}/10.1.0.{last}"), owner);
    }

    let listed = Attachment::new(&ipv4(), "listed");
    host.gc(&ipv4(), Some(&[&web.attachment, &listed])).unwrap();

    let kept = host.sh(&format!("ls {dir}"));
    assert_eq!(kept, "10.1.0.10\n10.1.0.2\nlast_reserved_ip.0\nlock\n");
}

#[test]
fn status_passes_when_the_ranges_are_left_to_the_runtime() {
    let host = need!(Host::new());
    let network = ipv4()
        .set("bridge", "ipam", json!({"type": "host-local"}))
        .set("bridge", "capabilities.ipRanges", true);
    host.status(&network).unwrap();
}

#[test]
fn a_full_bridge_refuses_add_and_is_an_error_for_doctor_but_not_for_status() {
    let host = need!(Host::new());
    let (network, ports) = (ipv4(), 1023);
    host.launch(Attachment::new(&network, "web"));
    let add = |number| format!("link add a{number} master net type veth peer name b{number}\n");
    host.write("/run/ports", (2..ports).map(add).collect::<String>());
    host.sh("ip -batch /run/ports");
    assert_eq!(host.findings("error"), [""; 0]);

    host.sh(&format!("ip {}", add(ports)));
    host.status(&network).unwrap();
    assert_eq!(host.findings("error")[0]["kind"], "bridge");
    let (held, _container) = (host.leftovers(), host.container("late"));
    let error = host
        .add(&mut Attachment::new(&network, "late"))
        .unwrap_err();
    error.assert_mentions(&["full", "1023"]);
    assert_eq!(host.leftovers(), held);
}
