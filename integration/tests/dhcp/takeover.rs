//! From the reference's daemon to ours, and back.

use holdfast_integration::daemons::Daemon;
use holdfast_integration::dhcp::{Dnsmasq, SOCKET};
use holdfast_integration::*;

use crate::scripted::{Mood, Scripted};
use crate::support::*;

/// The installed plugin is ours afterwards.
fn start_their_daemon(host: &Host) -> Result<Daemon, Missing> {
    host.install_reference(&["dhcp"])?;
    // It does not replace the socket of one that was killed.
    host.sh(&format!("exec rm -f {SOCKET}"));
    let daemon = host.start_dhcp_daemon(&[]);
    host.install_ours();
    Ok(daemon)
}

#[test]
fn it_takes_over_the_containers_that_the_references_daemon_has_served() {
    let host = need!(Host::new());
    let server = need!(Dnsmasq::start(&host, &[]));
    let theirs = need!(start_their_daemon(&host));
    // Our journal knows the first, the runtime's cache the second, and only its CHECK the third.
    let on_lan = |id| Attachment::new(&Network::leased(), id);
    let recorded = host.launch(on_lan("recorded"));
    need!(host.put_reference_back());
    let (cached, checked) = (
        host.launch_cached(on_lan("cached")),
        host.launch(on_lan("checked")),
    );
    drop(theirs);
    host.install_ours();
    assert_mentions(
        &host.findings("error")[0].to_string(),
        &["nothing renews", "lan/recorded/eth0"],
    );

    let _ours = host.start_dhcp_daemon(&[]);
    host.check_only(&checked.attachment).unwrap();
    for one in [recorded, cached, checked] {
        wait_until("the server's word", || lifetime(&one).is_some());
        assert_on_the_lan(&host, &one);
        host.del(&one.attachment).unwrap();
    }
    wait_until("the releases", || server.leased().is_empty());
    assert!(!server.log().contains("DHCPNAK"));
    host.assert_clean();
}

#[test]
fn with_the_references_daemon_a_container_is_added_again_and_rebuilt() {
    let host = need!(Host::new());
    let (_server, _daemon) = (
        need!(Dnsmasq::start(&host, &[])),
        need!(start_their_daemon(&host)),
    );
    let web = host.launch(web());
    assert_eq!(host.attach(web.attachment.clone()).added(), web.result());
    web.container.sh("exec ip link delete eth0");
    host.sh("exec holdfast repair");
    assert_on_the_lan(&host, &web);
    assert_eq!(host.findings("error"), [""; 0]);
}

/// That daemon takes a link down once its lease has run out.
#[test]
fn a_link_that_was_taken_down_on_an_expired_lease_stays_down_until_there_is_one() {
    let host = need!(Host::new());
    let (server, theirs) = (
        Scripted::start(&host, Mood::Helpful),
        need!(start_their_daemon(&host)),
    );
    let web = host.launch(web());
    drop(theirs);
    server.be(Mood::Silent);
    web.container.sh("exec ip link set eth0 down");

    let _ours = host.start_dhcp_daemon(&["-resendtimeout=1s"]);
    host.sh("exec holdfast repair");
    assert_mentions(&refusal(&host, "repair web"), &["no DHCP server answers"]);
    assert_eq!(web.container.link("eth0").unwrap()["operstate"], "DOWN");
    server.be(Mood::Helpful);
    host.sh("exec holdfast repair web");
    assert_on_the_lan(&host, &web);
}

#[test]
fn hand_back_says_who_renews_and_gives_the_leases_to_the_references_daemon() {
    let (host, _server, ours) = need!(lan());
    let web = host.launch_cached(web());
    wait_until("a lifetime", || lifetime(&web).is_some());
    let hand_back = |words| {
        need!(host.put_reference_back());
        assert_mentions(
            &host.sh("exec holdfast hand-back").replace("\n     ", ""),
            &[words],
        );
        assert_eq!(lifetime(&web), None);
        assert_on_the_lan(&host, &web);
    };
    hand_back("Holdfast's dhcp daemon renews 1 DHCP lease");
    drop(ours);
    hand_back("nothing renews 1 DHCP lease");
    let _theirs = need!(start_their_daemon(&host));
    hand_back("the reference's dhcp daemon renews 1 DHCP lease");
    host.assert_holdfast_has_left();
    host.del(&web.attachment).unwrap();
}
