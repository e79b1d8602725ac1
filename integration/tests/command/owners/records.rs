//! A record speaks only for its own boot, and no change of the settings reaches a running container.

use holdfast_integration::*;

use crate::support::*;

#[test]
fn the_last_boots_journals_do_not_rule_containers_that_started_without_them() {
    let mut host = need!(Host::new());
    let network = ipv4().set("bridge", "ipam.dataDir", "/run/cni");
    host.launch(Attachment::new(&network, "web").port(8080, SERVED_PORT));
    host.launch(Attachment::new(&network, "db").port(8081, SERVED_PORT));
    host.reboot();
    host.sh("mount -t tmpfs tmpfs /var/lib/cni");
    let db = host.launch(Attachment::new(&network, "db").port(8082, SERVED_PORT));
    let web = host.launch(Attachment::new(&network, "web").port_on(LOCALHOST, 8080, SERVED_PORT));
    host.sh("umount /var/lib/cni");

    holdfast(&host, "repair");
    for workload in [&db, &web] {
        host.check_and_repair(&workload.attachment).unwrap();
    }

    host.outside().assert_unreachable((HOST_V4, 8080));
    host.assert_reaches((LOCALHOST, 8080), "web");
    host.assert_works(&db);
    for workload in [db, web] {
        host.del(&workload.attachment).unwrap();
    }
    host.assert_clean();
}

#[test]
fn another_ipam_in_the_settings_fails_no_running_containers_check() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    host.install_script(
        "other",
        "echo '{\"code\": 999, \"msg\": \"never heard of it\"}'; exit 1",
    );

    host.write(
        SETTINGS_FILE,
        "[networks.net.bridge]\nipam.type = \"other\"\n",
    );

    host.check(&web.attachment).unwrap();
}

#[test]
fn another_state_dir_is_used_only_once_the_running_containers_have_gone() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    let _watch = Background::watch(&host);

    host.write(SETTINGS_FILE, "state_dir = \"/var/lib/elsewhere\"\n");
    host.flush_firewall();

    wait_to_heal(&host, &web);
    Diagnosis::of(&host).only("note state-dir");
    host.del(&web.attachment).unwrap();
    host.assert_clean();
    launch(&host, "next", 8080);
    assert_eq!(host.files("/var/lib/elsewhere/attachments").len(), 1);
}
