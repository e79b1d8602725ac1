//! What becomes of a lease that cannot be had, or kept.

use std::process::Stdio;

use holdfast_integration::daemons::Daemon;
use holdfast_integration::dhcp::Dnsmasq;
use holdfast_integration::*;

use crate::scripted::{Mood, Scripted};
use crate::support::*;

const IMPATIENT: [&str; 4] = [
    "-resendtimeout=1s",
    "-timeout=1s",
    "-resendmax=1s",
    "-broadcast",
];

#[track_caller]
fn assert_refused(host: &Host, words: &[&str]) {
    let container = host.container("web");
    host.add(&mut web()).unwrap_err().assert_mentions(words);
    assert_eq!(container.link("eth0"), None);
    host.assert_clean();
    container.destroy();
}

#[test]
fn add_fails_with_the_reason_and_leaves_nothing() {
    let host = need!(Host::new());
    let server = Scripted::start(&host, Mood::Silent);
    assert_refused(
        &host,
        &[
            "nothing would renew the lease",
            "systemctl enable --now holdfast-dhcp",
        ],
    );
    let _daemon = host.start_dhcp_daemon(&IMPATIENT);
    assert_refused(&host, &["no DHCP server answers"]);
    server.be(Mood::Garbled);
    assert_refused(
        &host,
        &["the answer of the DHCP server 192.0.2.2 has no message type"],
    );
}

#[test]
fn an_add_that_gives_up_before_the_daemon_is_not_completed_later() {
    let host = need!(Host::new());
    let (_server, _daemon) = (
        Scripted::start(&host, Mood::Silent),
        host.start_dhcp_daemon(&[]),
    );
    host.set_env("HOLDFAST_TIMEOUT", "3");
    assert_refused(&host, &["has had no answer in 2 s"]);
}

/// Neither `watch`, a repair nor an ADD may put the address back.
fn assert_stays_off(host: &Host, web: &Workload) {
    let mut watch = host.command(format!("{BIN_DIR}/holdfast"));
    let _watch = Daemon::start(watch.arg("watch").stderr(Stdio::null()));
    wait_until("watch's look", || {
        host.sh("exec holdfast metrics")
            .contains("\nholdfast_watch_last_look")
    });
    host.check_and_repair(&web.attachment).unwrap_err();
    assert!(!try_holdfast(host, "repair web").status.success());
    assert!(web.container.addresses("eth0").is_empty());
}

#[test]
fn an_expired_address_stays_off_the_link_until_there_is_a_lease() {
    for (mood, why) in [
        (Mood::Silent, "no DHCP server answers"),
        (Mood::Garbled, "has no message type"),
    ] {
        let host = need!(Host::new());
        let (server, _daemon) = (
            Scripted::start(&host, Mood::Helpful),
            host.start_dhcp_daemon(&IMPATIENT),
        );
        let web = host.launch(Attachment::new(
            &Network::leased().routed_by_source(),
            "web",
        ));
        let routes = || web.container.sh("exec ip -4 route show table 100");
        let before = routes();
        server.be(mood);
        assert_mentions(&wait_for_state(&host, "lost"), &["dhcp-lost", why]);
        assert_stays_off(&host, &web);
        host.add(&mut web.attachment.clone())
            .unwrap_err()
            .assert_mentions(&[why]);
        assert!(web.container.addresses("eth0").is_empty());

        server.be(Mood::Helpful);
        assert_eq!(wait_for_state(&host, "bound"), "");
        assert_eq!(routes(), before);
        host.outside()
            .assert_reaches((web.result().ipv4(), SERVED_PORT), "web");
        host.check_only(&web.attachment).unwrap();
    }
}

#[test]
fn a_rebuild_that_waits_for_a_lease_delays_no_other_healing() {
    let host = need!(Host::new());
    let (server, _daemon) = (
        Scripted::start(&host, Mood::Helpful),
        host.start_dhcp_daemon(&["-timeout=1s", "-resendmax=1s"]),
    );
    let web = host.launch(web());
    let other =
        host.launch(Attachment::nomad_on(&Network::nomad(), "other").port(8080, SERVED_PORT));
    server.be(Mood::Silent);
    wait_for_state(&host, "lost");
    web.container.sh("exec ip link delete eth0");
    let mut watch = host.command(format!("{BIN_DIR}/holdfast"));
    let _watch = Daemon::start(watch.arg("watch").stderr(Stdio::null()));
    wait_until("the rebuild to begin", || {
        web.container.link("eth0").is_some()
    });

    // An ADD would wait for longer than a test does.
    host.flush_firewall();
    wait_until("the other's port", || {
        host.outside()
            .ask_briefly(Protocol::Tcp, (HOST_V4, 8080))
            .is_ok()
    });
    host.assert_works(&other);
    assert!(web.container.addresses("eth0").is_empty());

    server.be(Mood::Helpful);
    let address = (web.result().ipv4(), SERVED_PORT);
    wait_until("the rebuild to end", || {
        host.outside().ask_briefly(Protocol::Tcp, address).is_ok()
    });
    assert_on_the_lan(&host, &web);
}

#[test]
fn it_expires_also_while_no_daemon_runs_and_the_next_one_gets_it_back() {
    let host = need!(Host::new());
    let (server, daemon) = (
        Scripted::start(&host, Mood::Helpful),
        host.start_dhcp_daemon(&[]),
    );
    let web = host.launch(web());
    wait_until("a renewal", || {
        server.heard().len() > 2 && lifetime(&web).is_some()
    });
    drop(daemon);
    wait_until("the kernel to remove it", || {
        web.container.addresses("eth0").is_empty()
    });
    assert_stays_off(&host, &web);
    let _daemon = host.start_dhcp_daemon(&[]);
    assert_eq!(wait_for_state(&host, "bound"), "");
    assert_on_the_lan(&host, &web);
}
#[test]
fn a_server_that_is_away_is_a_warning_while_the_lease_lasts() {
    let host = need!(Host::new());
    let (server, _daemon) = (
        need!(Dnsmasq::start(&host, &[])),
        host.start_dhcp_daemon(&IMPATIENT),
    );
    let web = host.launch(web());
    drop(server);
    assert_mentions(
        &wait_for_state(&host, "failing"),
        &["\"warning\"", "no DHCP server answers"],
    );
    host.check_only(&web.attachment).unwrap();
    assert_on_the_lan(&host, &web);
}

#[test]
fn a_refused_address_goes_at_once_and_only_an_add_takes_another() {
    let host = need!(Host::new());
    let (server, _daemon) = (
        need!(Dnsmasq::start(&host, &[])),
        host.start_dhcp_daemon(&IMPATIENT),
    );
    let mut web = host.launch(web());
    drop(server);
    let server = need!(Dnsmasq::start(
        &host,
        &["--dhcp-range=192.0.2.200,192.0.2.200,2m"]
    ));
    let changed = format!("offers 192.0.2.200 in place of {}", web.result().ipv4());
    wait_until("the other offer", || {
        wait_for_state(&host, "lost").contains(&changed)
    });
    assert_mentions(&server.log(), &["DHCPNAK"]);
    assert_stays_off(&host, &web);

    web.container.sh("exec ip link delete eth0");
    assert_mentions(&refusal(&host, "repair"), &[&changed]);
    assert!(web.container.addresses("eth0").is_empty() && server.leased().is_empty());

    web.attachment = host.attach(web.attachment);
    assert_eq!(web.container.addresses("eth0"), [web.result().ipv4()]);
    assert_eq!(wait_for_state(&host, "bound"), "");
    assert_on_the_lan(&host, &web);
}
