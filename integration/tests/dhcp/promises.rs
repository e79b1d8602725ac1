//! A container keeps its lease, whatever restarts.

use holdfast_integration::dhcp::Dnsmasq;
use holdfast_integration::*;
use serde_json::json;

use crate::scripted::{ADDRESS, Mood, RELEASE, Scripted};
use crate::support::*;

#[test]
fn renewal_goes_on_after_the_daemon_is_killed() {
    let (host, server, daemon) = need!(lan());
    let web = host.launch(web());
    drop(daemon);
    assert_mentions(
        &wait_for_state(&host, "unattended"),
        &["nothing renews 1 DHCP lease", "holdfast-dhcp"],
    );
    host.check_only(&web.attachment).unwrap();

    let _daemon = host.start_dhcp_daemon(&[]);
    server.wait_for_renewal(web.result().ipv4());
    assert_eq!(wait_for_state(&host, "bound"), "");
    assert_on_the_lan(&host, &web);
}

#[test]
fn a_restarted_daemon_renews_no_lease_before_its_time() {
    let host = need!(Host::new());
    let server = need!(Dnsmasq::start(&host, &["--dhcp-option=option:T1,60"]));
    let daemon = host.start_dhcp_daemon(&[]);
    let web = host.launch(web());
    drop(daemon);
    web.container.sh(&format!(
        "exec ip address change {}/24 dev eth0",
        web.result().ipv4()
    ));
    let _daemon = host.start_dhcp_daemon(&[]);
    wait_until("its look at the link", || lifetime(&web).is_some());
    assert_eq!(host.attach(web.attachment.clone()).added(), web.result());
    assert_eq!(server.log().matches("DHCPREQUEST").count(), 1);
}

#[test]
fn renewal_goes_on_although_the_journals_are_lost_or_cannot_be_written() {
    let (host, server, _daemon) = need!(lan());
    let web = host.launch(web());
    host.sh(&format!("rm -r {STATE_DIR}; mount -o remount,ro /var/lib"));
    for _ in 0..2 {
        server.wait_for_renewal(web.result().ipv4());
    }
    host.del(&web.attachment).unwrap();
    wait_until("the release", || server.leased().is_empty());
}

/// A server that has lost its leases gives an address only to the client that asks for it.
#[test]
fn after_a_rebuild_or_a_reboot_it_asks_for_its_old_address() {
    let mut host = need!(Host::new());
    let mut server = need!(Dnsmasq::start(
        &host,
        &["--dhcp-range=192.0.2.137,192.0.2.137,2m"]
    ));
    let mut daemon = host.start_dhcp_daemon(&[]);
    let mut web = host.launch(web());
    let address = web.result().ipv4();
    for upheaval in ["rebuild", "reboot and CHECK", "reboot and ADD"] {
        drop((server, daemon));
        server = need!(Dnsmasq::start(&host, &["--dhcp-sequential-ip"]));
        if upheaval == "rebuild" {
            web.container.sh("exec ip link delete eth0");
        } else {
            host.reboot();
            web.container = host.container("web");
            web.container.serve(SERVED_PORT);
        }
        daemon = host.start_dhcp_daemon(&[]);
        match upheaval {
            "rebuild" => drop(host.sh("exec holdfast repair")),
            "reboot and CHECK" => host.check_and_repair(&web.attachment).unwrap(),
            _ => web.attachment = host.attach(web.attachment),
        }
        assert_mentions(&server.log(), &[&format!("DHCPACK(eth0) {address}")]);
        assert_eq!(
            web.container.addresses("eth0"),
            [address],
            "after a {upheaval}"
        );
        assert_on_the_lan(&host, &web);
    }
    server.wait_for_renewal(address);
}

#[test]
fn a_rebuild_needs_no_server_while_the_lease_lasts() {
    let (host, server, _daemon) = need!(lan());
    let web = host.launch(web());
    drop(server);
    web.container.sh("exec ip link delete eth0");
    host.sh("exec holdfast repair");
    assert_on_the_lan(&host, &web);
}

#[test]
fn a_guest_that_has_been_handed_the_address_stays_on_the_lan() {
    let (host, server, _daemon) = need!(lan());
    // The host's link becomes a port of the bridge, which puts the container on the LAN.
    host.sh("ip link add lan up type bridge; ip link set eth0 master lan");
    let bridge = json!({"type": "bridge", "bridge": "lan", "ipam": {"type": "dhcp"}});
    let web = host.launch(Attachment::new(
        &Network::new("lan", "1.0.0", [bridge]),
        "web",
    ));
    let (address, guest) = (web.result().ipv4(), host.guest_in(&web));
    for _ in 0..2 {
        server.wait_for_renewal(address);
    }
    assert_eq!(wait_for_state(&host, "bound"), "");
    assert!(web.container.addresses("eth0-nic").is_empty());
    host.outside()
        .assert_reaches((address, SERVED_PORT), guest.name());
}

#[test]
fn del_releases_the_lease_from_its_address_with_or_without_a_daemon() {
    for has_daemon in [true, false] {
        let host = need!(Host::new());
        let (server, daemon) = (
            Scripted::start(&host, Mood::Helpful),
            host.start_dhcp_daemon(&[]),
        );
        let web = host.launch(web());
        let _daemon = has_daemon.then_some(daemon);
        host.del(&web.attachment.bare()).unwrap();
        let sender = wait_for("the release", || {
            server
                .heard()
                .into_iter()
                .find(|&(kind, _)| kind == RELEASE)
        })
        .1;
        assert_eq!(sender, ADDRESS);
        host.assert_clean();
    }
}

#[test]
fn another_projects_interface_plugin_gets_a_lease_that_is_renewed_and_collected() {
    let (host, server, _daemon) = need!(lan());
    need!(host.install_reference(&["macvlan"]));
    let web = host.launch(web());
    server.wait_for_renewal(web.result().ipv4());
    assert_on_the_lan(&host, &web);

    let gc = host.plain_call(
        "dhcp",
        Verb::Gc,
        &json!({"cniVersion": "1.1.0", "name": "lan"}),
    );
    host.run(&gc).unwrap();
    assert_eq!(host.journals().len(), 1);
    web.kill();
    host.run(&gc).unwrap();
    host.assert_clean();
}

#[test]
fn the_settings_file_has_its_keys() {
    let (host, server, _daemon) = need!(lan());
    host.write(
        SETTINGS_FILE,
        "[networks.lan.dhcp]\npriority = 7\nprovide = [{option = 'host-name', value = 'named'}]",
    );
    let web = host.launch(web());
    assert_eq!(web.container.ip("route show default")[0]["metric"], 7);
    assert_eq!(
        wait_for("the server's file", || server.leases().pop())[3],
        "named"
    );
}
