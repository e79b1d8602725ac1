//! Whose address and MAC it is.

use std::thread;

use holdfast_integration::*;
use serde_json::json;

use super::task_in;
use crate::support::*;

fn with_static(network: Network, plugin: &str, address: &str, gateway: &str) -> Network {
    let addresses = json!([{"address": address, "gateway": gateway}]);
    network.set(
        plugin,
        "ipam",
        json!({"type": "static", "addresses": addresses}),
    )
}

fn fixed() -> Network {
    with_static(ipv4(), "bridge", "10.1.0.7/24", "10.1.0.1")
}

fn lan() -> Network {
    Network::stacked("lan", "macvlan", 9)
}

on_each_backend!(a_rolling_update_may_give_two_pods_one_static_address);

fn a_rolling_update_may_give_two_pods_one_static_address(host: Host) {
    host.drop_forwarding();
    let network = fixed().set("firewall", "allowPublishedPorts", true);
    let launch = |id| {
        host.launch(
            Attachment::new(&network, id)
                .scheduled()
                .port(8080, SERVED_PORT),
        )
    };
    let (old, new) = (launch("old"), launch("new"));
    let warnings = json!(host.findings("warning")).to_string();
    assert_mentions(&warnings, &["shared-address", "10.1.0.7"]);

    host.del(&old.attachment).unwrap();

    host.assert_works(&new);
    host.check(&new.attachment).unwrap();
    host.del(&new.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn a_rebuild_leaves_a_static_address_to_the_container_that_has_it_by_now() {
    let host = need!(Host::new());
    let network = with_static(lan(), "macvlan", "192.0.2.100/24", "192.0.2.2");
    let first = host.launch(Attachment::new(&network, "first"));
    first.container.sh("ip link delete eth0");
    let second = host.launch(Attachment::new(&network, "second"));

    assert_mentions(&refusal(&host, "repair"), &["192.0.2.100", "second"]);

    assert!(first.container.link("eth0").is_none());
    host.outside()
        .assert_reaches((second.result().ipv4(), SERVED_PORT), "second");
}

#[test]
fn each_pod_gets_its_address_back_when_all_start_at_once_after_a_reboot() {
    let mut host = need!(Host::new());
    let network = ipv4().set("bridge", "ipam.stickyBy", json!(["POD"]));
    let mut rounds = Vec::new();
    for round in 0..10 {
        let (host_now, network) = (&host, &network);
        rounds.push(thread::scope(|scope| {
            let start = |pod| {
                let attachment = Attachment::new(network, &format!("pod{pod}-{round}"));
                let attachment = attachment.arg(&format!("IgnoreUnknown=1;POD={pod}"));
                let container = host_now.container(&attachment.id);
                scope.spawn(move || (host_now.attach(attachment).added().ipv4(), container).0)
            };
            [0, 1, 2, 3, 4, 5, 6, 7]
                .map(start)
                .map(|add| add.join().unwrap())
        }));
        host.reboot();
    }
    rounds.dedup();
    assert_eq!(rounds.len(), 1, "{rounds:?}");
}

/// The race of the test above, held open.
#[test]
fn a_sweep_does_not_forget_an_address_that_is_just_being_remembered() {
    let host = need!(Host::new());
    let strace = need!(tools::STRACE.get());
    host.add_tool(&strace);
    let network = ipv4().set("bridge", "ipam.stickyBy", json!(["POD"]));
    let pod = |id| Attachment::new(&network, id).arg("IgnoreUnknown=1;POD=db");
    let old = host.launch(pod("old"));
    let other = host.launch(Attachment::new(&network, "other"));
    let slowly = |call: &Call| {
        let mut slow = std::process::Command::new(strace.program("strace"));
        slow.args([
            "-qq",
            "-o",
            "/dev/null",
            "-e",
            "inject=write:delay_enter=200ms",
        ]);
        call.output_under(slow)
    };

    thread::scope(|scope| {
        let del = scope.spawn(|| host.del_with(&old.attachment, slowly).unwrap());
        while !del.is_finished() {
            // Each ADD then sweeps, as the first of a boot does.
            host.sh("exec rm /run/holdfast/sweep*");
            host.attach(other.attachment.clone());
        }
    });

    assert_eq!(host.launch(pod("new")).result().ipv4(), old.result().ipv4());
}

#[test]
fn two_clones_of_a_disk_give_one_container_two_macs() {
    for network in [lan(), lan().inside_checkpoint()] {
        let mut host = need!(Host::new());
        let mut mac_on = |machine: &str| {
            host.reboot();
            host.detach_etc();
            host.write("/etc/machine-id", machine);
            host.launch(Attachment::new(&network, "web"))
                .result()
                .mac()
                .to_owned()
        };
        let original = mac_on("1111");
        assert_eq!(mac_on("1111"), original);
        assert_ne!(mac_on("2222"), original);
    }
}

#[test]
fn a_mac_that_is_no_longer_asked_for_is_free_for_another_after_a_reboot() {
    const ASKING: &str = "IgnoreUnknown=1;MAC=02:00:00:00:00:77";
    let mut host = need!(Host::new());
    host.launch(Attachment::new(&lan(), "first").arg(ASKING));
    host.reboot();

    let first = host.launch(Attachment::new(&lan(), "first"));
    let second = host.launch(Attachment::new(&lan(), "second").arg(ASKING));

    assert!(ASKING.ends_with(second.result().mac()));
    assert_ne!(first.result().mac(), second.result().mac());
}

/// An allocation whose agent was killed during its stop: the namespace stays mounted, with nothing in it.
fn abandon(host: &Host, attachment: Attachment) {
    drop(host.launch(attachment));
}

#[test]
fn gc_frees_the_abandoned_when_asked_and_a_full_range_says_so() {
    let host = need!(Host::new());
    let network = Network::bridged("net", &["10.1.0.0/29"]);
    let idle = host.container("idle");
    let _task = task_in(&idle);
    host.attach(Attachment::nomad_on(&network, "idle"));
    for id in ["a", "b", "c", "d"] {
        abandon(&host, Attachment::nomad_on(&network, id));
    }
    let _next = host.container("next");
    let mut next = Attachment::nomad_on(&network, "next");
    let error = host.add(&mut next).unwrap_err();
    error.assert_mentions(&["net/a/eth0", "holdfast gc --abandoned"]);
    assert!(!error.mentions("idle"), "{error}");
    assert_eq!(holdfast(&host, "gc"), "released 0 attachments\n");

    assert_mentions(
        &holdfast(&host, "gc --abandoned"),
        &["released 4 attachments"],
    );

    host.add(&mut next).unwrap();
    assert!(idle.link("eth0").is_some());
}

#[test]
fn a_fixed_address_goes_from_an_abandoned_allocation_to_its_own_jobs_next() {
    let leased = ipv4().set("bridge", "args.cni.ips", json!(["10.1.0.7"]));
    for network in [&leased, &fixed()] {
        let host = need!(Host::new());
        let bystander = host.container("bystander");
        let _task = task_in(&bystander);
        abandon(&host, Attachment::nomad_on(network, "old"));
        if *network == leased {
            let mut stranger = Attachment::nomad_on(network, "bystander");
            stranger.args = stranger.args.replace("JOB_ID=web", "JOB_ID=other");
            host.add(&mut stranger)
                .unwrap_err()
                .assert_mentions(&["10.1.0.7", "--abandoned"]);
        }

        let new = host.launch(Attachment::nomad_on(network, "new"));

        host.assert_works(&new);
        assert_eq!(host.leftovers().links, [new.result().host_veth()]);
    }
}

#[test]
fn a_container_whose_processes_are_out_of_sight_is_not_abandoned() {
    let host = need!(Host::new());
    let container = host.container("web");
    let _task = task_in(&container);
    host.attach(Attachment::new(&ipv4(), "web"));

    let said = host.sh(&without_host_pid("holdfast gc --abandoned"));

    assert_eq!(said, "released 0 attachments\n");
    assert!(container.link("eth0").is_some());
}
