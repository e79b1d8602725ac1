//! What `holdfast adopt` takes, and what it leaves alone.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::thread;

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

#[test]
fn a_dry_run_changes_nothing_and_neither_does_a_second_run() {
    let host = need!(reference_host());
    let old = host.launch_cached(on_port(&network(), "old", 8080));
    // Older releases of libcni do not cache the path.
    let mut entry = old.attachment.cache_entry();
    entry.as_object_mut().unwrap().remove("netns");
    host.write(old.attachment.cache_path(), entry.to_string());
    host.install_ours();
    let new = host.launch_cached(on_port(&network(), "new", 8081));

    let before = everything(&host);
    let said = holdfast(&host, "adopt --dry-run", 0);
    assert_mentions(&said, &["would adopt net/old/eth0", "1 with a journal"]);
    assert_eq!(everything(&host), before);

    assert_mentions(&holdfast(&host, "adopt", 0), &["adopted 1 attachment"]);
    let journals = format!("cat {STATE_DIR}/attachments/*");
    let before = (everything(&host), host.sh(&journals));
    assert_mentions(
        &holdfast(&host, "adopt", 0),
        &["adopted 0", "2 with a journal"],
    );
    assert_eq!((everything(&host), host.sh(&journals)), before);
    assert_mentions(&holdfast(&host, "log old", 0), &["adopt", "10.1.0.2"]);

    host.flush_firewall();
    holdfast(&host, "repair", 0);
    host.assert_works(&old);
    host.assert_works(&new);
}

#[test]
fn stale_and_malformed_entries_do_no_harm() {
    let host = need!(reference_host());
    let fixed = json!({"type": "static", "addresses": [{"address": "10.1.0.7/24"}]});
    let fixed = network().set("bridge", "ipam", fixed);
    let same_mac = |one: Attachment| one.arg("IgnoreUnknown=1;MAC=02:00:00:00:00:07");
    let dead = host.launch_cached(on_port(&network(), "dead", 8081)).kill();
    // Its successor has its address, its MAC and its path.
    let earlier = host.launch_cached(same_mac(on_port(&fixed, "earlier", 8082)));
    host.del(&earlier.attachment).unwrap();
    let earlier = earlier.kill();
    let later = host.launch(same_mac(on_port(&fixed, "later", 8080)));
    host.cache(&earlier.in_netns(&later.attachment.netns));
    let mut own_namespace = dead.in_netns("/proc/self/ns/net");
    own_namespace.id = "host".into();
    host.cache(&own_namespace);
    host.write(format!("{CACHE_DIR}/empty"), "");
    host.write(format!("{CACHE_DIR}/bare"), dead.added().0.to_string());
    host.write(
        format!("{CACHE_DIR}/copy"),
        later.attachment.cache_entry().to_string(),
    );
    host.sh(&format!(
        "mkfifo {CACHE_DIR}/pipe; mkdir {CACHE_DIR}/directory"
    ));
    host.install_ours();

    let before = everything(&host);
    let said = holdfast(&host, "adopt", 0);
    assert_mentions(&said, &["adopted 0", "3 whose container has gone"]);
    assert_eq!(said.matches("cannot use").count(), 5);
    assert_eq!(everything(&host), before);
    host.outside().assert_reaches((HOST_V4, 8080), "later");
}

#[test]
fn a_container_that_differs_from_its_list_is_left_as_it_is_but_lost_rules_come_back() {
    let host = need!(reference_host());
    let [changed, plain, vpn] = [("changed", 8080), ("plain", 8081), ("vpn", 8082)]
        .map(|(id, port)| host.launch_cached(on_port(&network(), id, port)));
    let veth = changed.result().host_veth();
    host.sh(&format!("exec ip link set {veth} nomaster"));
    vpn.container
        .sh("exec ip route replace default via 10.1.0.9");
    let outfit = host.outfit_of(&vpn.container);
    host.flush_firewall();
    host.install_ours();

    let said = holdfast(&host, "adopt", 1);
    assert_mentions(
        &said,
        &[
            "cannot adopt net/changed/eth0",
            "adopted net/vpn/eth0",
            "repaired its rules",
        ],
    );
    assert!(host.link(veth).unwrap()["master"].is_null());
    host.assert_outfit(&vpn.container, &outfit);
    assert_eq!(host.journals().len(), 2);
    host.assert_works(&plain);
}

#[test]
fn a_foreign_plugin_is_never_run_and_ours_beside_it_are_adopted() {
    let host = need!(reference_host());
    let ptp = Network::routed("net", &[json!([{"subnet": "10.1.0.0/24"}])]);
    let web = host.launch_cached(on_port(&ptp, "web", 8080));
    host.install_ours();
    need!(host.put_reference_back());
    assert_mentions(
        &holdfast(&host, "adopt", 0),
        &["adopted 0", "no installed plugin"],
    );

    host.install_ours();
    host.install_script("ptp", "touch /run/was-run; exit 1");
    assert_mentions(&holdfast(&host, "adopt", 0), &["adopted 1"]);
    host.sh("test ! -e /run/was-run");
    host.sh("exec iptables -t nat -F CNI-HOSTPORT-DNAT");
    holdfast(&host, "repair", 0);
    host.assert_works(&web);
    need!(host.install_reference(&["ptp", "host-local"]));
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn in_the_middle_of_a_foreign_interfaces_del_its_ports_are_not_put_back() {
    let host = need!(reference_host());
    let ptp = Network::routed("net", &[json!([{"subnet": "10.1.0.0/24"}])]);
    let web = host.launch_cached(on_port(&ptp, "web", 8080));
    host.install_ours();
    need!(host.install_reference(&["ptp", "host-local"]));
    host.run(&host.call("portmap", Verb::Del, &web.attachment))
        .unwrap();
    holdfast(&host, "adopt", 1);
    host.run(&host.call("ptp", Verb::Del, &web.attachment))
        .unwrap();
    host.assert_clean();
}

#[test]
fn a_port_that_two_containers_have_stays_with_the_one_that_gets_its_packets() {
    for [older, newer] in [["a", "b"], ["b", "a"]] {
        let host = need!(reference_host());
        let [first, _second] =
            [older, newer].map(|id| host.launch_cached(on_port(&network(), id, 8080)));
        host.install_ours();
        holdfast(&host, "adopt", 0);
        holdfast(&host, "repair", 0);
        host.outside().assert_reaches((HOST_V4, 8080), older);
        host.del(&first.attachment).unwrap();
        host.outside().assert_reaches((HOST_V4, 8080), newer);
    }
}

#[test]
fn after_a_flush_such_a_port_goes_to_the_newer() {
    let host = need!(reference_host());
    let [older, _newer] = ["b", "a"].map(|id| host.launch_cached(on_port(&network(), id, 8080)));
    host.sh(&format!(
        "touch -d yesterday {}",
        older.attachment.cache_path()
    ));
    host.flush_firewall();
    host.install_ours();
    holdfast(&host, "adopt", 0);
    host.outside().assert_reaches((HOST_V4, 8080), "a");
}

#[test]
fn watch_adopts_when_it_starts_but_only_if_the_plugins_are_ours() {
    let host = need!(reference_host());
    let web = host.launch_cached(on_port(&network(), "web", 8080));
    host.install_ours();
    need!(host.put_reference_back());
    drop(Watch::start(&host));
    host.assert_holdfast_has_left();

    host.install_ours();
    host.sh("rm /run/watch.log");
    let _watch = Watch::start(&host);
    wait_until("watch to adopt it", || {
        host.read("/run/watch.log").contains("adopted net/web/eth0")
    });
    host.flush_firewall();
    wait_until("the flush to be mended", || {
        host.check_only(&web.attachment).is_ok()
    });
    host.assert_works(&web);
}

#[test]
fn watch_heals_while_it_is_still_adopting() {
    let host = need!(reference_host());
    let theirs = host.launch_cached(on_port(&network(), "web", 8080));
    host.install_ours();
    let other = Network::bridged("other", &["10.2.0.0/24"]);
    let ours = host.launch(on_port(&other, "ours", 9090));
    // Adoption waits for this call, which waits for the leases.
    let leases = host
        .enter(|| File::open("/var/lib/cni/networks/net/lock"))
        .unwrap();
    leases.lock().unwrap();
    let inode = format!(":{} ", leases.metadata().unwrap().ino());
    let is_waiting = |line: &str| line.contains("-> FLOCK") && line.contains(&inode);
    thread::scope(|scope| {
        let call = scope.spawn(|| host.attach(theirs.attachment.clone()));
        wait_until("the call to wait", || {
            host.read("/proc/locks").lines().any(is_waiting)
        });

        let _watch = Watch::start(&host);
        host.sh("exec iptables -t nat -F PREROUTING");
        wait_until("the rule to be back", || {
            host.check_only(&ours.attachment).is_ok()
        });

        assert!(!call.is_finished());
        leases.unlock().unwrap();
    });
}

#[test]
fn a_container_from_before_the_settings_file_is_adopted_as_its_list_has_it() {
    let host = need!(reference_host());
    let web = host.launch_cached(on_port(&network(), "web", 8080));
    let outfit = host.outfit_of(&web.container);
    host.install_ours();
    host.write(SETTINGS_FILE, "networks.net.bridge.mtu = 1400");

    holdfast(&host, "adopt", 0);

    web.container.sh("exec ip link delete eth0");
    holdfast(&host, "repair", 0);
    host.assert_outfit(&web.container, &outfit);
}

#[test]
fn the_calls_that_multus_has_cached_are_adopted() {
    let host = need!(reference_host());
    let web = host.launch_cached(on_port(&network(), "web", 8080));
    host.sh(&format!(
        "mkdir /var/lib/cni/multus; mv {CACHE_DIR} /var/lib/cni/multus"
    ));
    host.install_ours();

    let _watch = Watch::start(&host);

    wait_until("its journal", || host.journals().len() == 1);
    host.assert_works(&web);
}

#[test]
fn a_plugin_in_the_folder_beside_the_list_is_adopted_too() {
    let host = need!(reference_host());
    let web = host.launch_cached(on_port(&network(), "web", 8080));
    let mut cached = web.attachment.clone();
    cached.network = network().without("portmap");
    host.cache(&cached);
    host.detach_etc();
    let portmap = network().plugins().last().unwrap().to_string();
    host.write("/etc/cni/net.d/net/10-portmap.conf", portmap);
    host.install_ours();

    holdfast(&host, "adopt", 0);

    host.flush_firewall();
    holdfast(&host, "repair", 0);
    host.assert_works(&web);
}
