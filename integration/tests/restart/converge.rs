//! ADD ends in the same state however often, and after whatever, it is sent.

use holdfast_integration::*;
use serde_json::json;

use crate::{Identity, dual_stack, ipv4, one_address};

on_each_backend!(
    a_repeated_add_changes_nothing,
    add_rebuilds_a_dead_attachment_in_a_new_namespace,
    containers_keep_their_identity_over_reboots_in_any_order,
    nomads_tasks_keep_their_identity_although_the_leases_were_on_tmpfs,
    add_retried_after_a_later_plugin_failed_converges,
    a_repeated_add_replaces_the_mappings,
    rules_restored_after_a_reboot_do_not_outlive_their_owner,
);

fn a_repeated_add_changes_nothing(host: Host) {
    let network = dual_stack().with_checkpoint();
    let mut web = host.launch(Attachment::new(&network, "web").port(8080, 80));
    let connection = host
        .outside()
        .connect(Protocol::Tcp, (HOST_V4, 8080))
        .unwrap();
    let state = |web: &Workload| {
        (
            web.result().clone(),
            host.leftovers(),
            host.iptables_rules(),
        )
    };
    let before = state(&web);

    for _ in 0..3 {
        host.add(&mut web.attachment).unwrap();
    }

    assert_eq!(state(&web), before);
    assert_eq!(connection.ask().unwrap().server, "web");
    host.assert_works(&web);
}

fn add_rebuilds_a_dead_attachment_in_a_new_namespace(host: Host) {
    let network = dual_stack().with_checkpoint();
    let first = host.launch(Attachment::new(&network, "web").port(8080, 80));
    host.assert_works(&first);
    let before = host.leftovers();
    let _emptied = first.container.replace();
    host.check(&first.attachment).unwrap_err();

    let container = host.container("elsewhere");
    let attachment = host.attach(first.attachment.in_netns(&container.path()));
    container.serve(SERVED_PORT);
    let second = Workload {
        container,
        attachment,
    };

    assert_eq!(
        Identity::actual(&host, &second),
        Identity::promised(&first.attachment)
    );
    assert_eq!(host.leftovers(), before);
    host.assert_works(&second);
    host.check(&second.attachment).unwrap();
}

fn survives_reboots(mut host: Host, attachment_of: impl Fn(&str) -> Attachment) {
    let names = [("a", 8081), ("b", 8082), ("c", 8083)];
    let attachments =
        names.map(|(id, port)| host.launch(attachment_of(id).port(port, 80)).attachment);

    for (order, newcomer) in [([2, 1, 0], "new1"), ([1, 2, 0], "new2")] {
        host.reboot();
        let newcomer = host.launch(attachment_of(newcomer));
        for before in order.map(|index| &attachments[index]) {
            let back = host.launch(before.clone());
            assert_eq!(Identity::actual(&host, &back), Identity::promised(before));
            assert_eq!(
                Identity::promised(&back.attachment),
                Identity::promised(before)
            );
            host.assert_works(&back);
        }
        host.assert_works(&newcomer);
        host.del(&newcomer.attachment).unwrap();
    }
    for attachment in &attachments {
        host.del(attachment).unwrap();
    }
    host.assert_clean();
}

fn containers_keep_their_identity_over_reboots_in_any_order(host: Host) {
    survives_reboots(host, |id| {
        Attachment::new(&dual_stack().with_checkpoint(), id)
    });
}

fn nomads_tasks_keep_their_identity_although_the_leases_were_on_tmpfs(host: Host) {
    survives_reboots(host, Attachment::nomad);
}

fn add_retried_after_a_later_plugin_failed_converges(host: Host) {
    host.install_script(
        "portmap",
        r#"echo '{"code":999,"msg":"lost a race"}'; exit 1"#,
    );
    let container = host.container("web");
    container.serve(SERVED_PORT);
    let mut attachment = Attachment::nomad("web").port(8080, 80);
    assert_eq!(host.add(&mut attachment).unwrap_err().plugin, "portmap");

    host.install_ours();
    let attachment = host.attach(attachment);

    let web = Workload {
        container,
        attachment,
    };
    host.assert_works(&web);
    let held = host.leftovers();
    assert_eq!(
        (held.links.len(), held.leases.len(), held.journals.len()),
        (1, 1, 1)
    );
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

fn a_repeated_add_replaces_the_mappings(host: Host) {
    let mut web = host.launch(Attachment::new(&ipv4(), "web").port(8080, 80));
    web.attachment = host.attach(web.attachment.without_runtime_config().port(9090, 80));
    host.assert_works(&web);
    host.outside().assert_unreachable((HOST_V4, 8080));

    web.attachment = host.attach(web.attachment.without_runtime_config());
    host.outside().assert_unreachable((HOST_V4, 9090));
    host.check(&web.attachment).unwrap();
}

fn rules_restored_after_a_reboot_do_not_outlive_their_owner(mut host: Host) {
    let old = host.launch(
        Attachment::new(&one_address(), "old")
            .port(8080, 80)
            .port(8081, 80),
    );
    host.sh("iptables-save > /var/lib/iptables; nft list table ip holdfast > /var/lib/nft || true");
    drop(old);
    host.reboot();
    host.sh("iptables-restore < /var/lib/iptables; nft -f /var/lib/nft");

    let new = host.launch(Attachment::new(&one_address(), "new").port(8080, 80));

    host.assert_works(&new);
    host.outside().assert_unreachable((HOST_V4, 8081));
    host.del(&new.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn an_eth0_that_is_not_ours_is_refused_and_left_alone() {
    let host = need!(Host::new());
    let fresh = host.container("fresh");
    let known = host.launch(Attachment::new(&ipv4(), "known"));
    let reused = known.container.replace();

    for container in [&fresh, &reused] {
        container.sh("ip link add eth0 type veth peer name other");
        let before = (container.link("eth0"), host.leases());
        let error = host
            .add(&mut Attachment::new(&ipv4(), container.name()))
            .unwrap_err();
        error.assert_mentions(&["eth0"]);
        assert_eq!((container.link("eth0"), host.leases()), before);
    }
}

#[test]
fn another_attachments_eth0_is_refused() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::new(&ipv4(), "web"));
    let mut intruder = Attachment::new(&ipv4(), "intruder").in_netns(&web.container.path());
    host.add(&mut intruder)
        .unwrap_err()
        .assert_mentions(&["eth0"]);
    host.del(&intruder).unwrap();
    host.assert_works(&web);
    host.check(&web.attachment).unwrap();
}

#[test]
fn add_does_not_move_a_live_attachment() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::nomad("web").port(8080, 80));
    let other = host.container("other");

    let error = host
        .add(&mut web.attachment.in_netns(&other.path()))
        .unwrap_err();

    error.assert_mentions(&[&web.container.path()]);
    assert_eq!(other.link("eth0"), None);
    host.assert_works(&web);
}

#[test]
fn add_waits_for_a_namespace_that_is_still_dying() {
    let host = need!(Host::new());
    let mut web = host.launch(Attachment::nomad("web").port(8080, 80));
    let identity = Identity::promised(&web.attachment);
    for _ in 0..5 {
        web.container.destroy_without_waiting();
        web = host.launch(web.attachment);
        assert_eq!(Identity::actual(&host, &web), identity);
        host.assert_works(&web);
    }
}

#[test]
fn a_failed_add_takes_back_what_it_added() {
    let host = need!(Host::new());
    let container = host.container("web");
    let unreachable_gateway = json!([{"dst": "10.9.0.0/16", "gw": "10.8.0.1"}]);
    let network = dual_stack().set("bridge", "ipam.routes", unreachable_gateway);

    let error = host.add(&mut Attachment::new(&network, "web")).unwrap_err();

    error.assert_mentions(&["10.9.0.0/16"]);
    host.assert_clean();
    assert_eq!(container.link("eth0"), None);
}

#[test]
fn del_after_a_reboot_forgets_the_attachment() {
    let mut host = need!(Host::new());
    let web = host.launch(Attachment::new(&dual_stack().with_checkpoint(), "web").port(8080, 80));
    host.reboot();
    host.del(&web.attachment.bare()).unwrap();
    host.assert_clean();
}

#[test]
fn add_follows_a_configuration_that_has_changed() {
    for reboots in [false, true] {
        let mut host = need!(Host::new());
        let mut web = host.launch(Attachment::new(&dual_stack(), "web").port(8080, 80));
        web.attachment.network =
            Network::bridged("net", &["10.2.0.0/24"]).set("bridge", "bridge", "moved");
        if reboots {
            host.reboot();
            web = host.launch(web.attachment);
        } else {
            host.add(&mut web.attachment).unwrap();
        }

        assert_eq!(web.result().ipv4().to_string(), "10.2.0.2");
        assert_eq!(web.container.addresses("eth0"), web.result().addresses());
        assert_eq!(host.leases().len(), 1);
        host.assert_works(&web);
        host.del(&web.attachment).unwrap();
        host.assert_clean();
    }
}

#[test]
fn a_late_del_spares_the_container_that_now_has_its_namespace_path() {
    let host = need!(Host::new());
    let old = host.launch(Attachment::nomad("old").port(8080, 80)).kill();
    let container = host.container("old");
    container.serve(SERVED_PORT);
    let attachment = host.attach(Attachment::nomad("new").in_netns(&old.netns).port(8080, 80));
    let new = Workload {
        container,
        attachment,
    };

    host.del(&old).unwrap();

    host.set_env("HOLDFAST_REPAIR", "never");
    host.check(&new.attachment).unwrap();
    host.assert_works(&new);
}
