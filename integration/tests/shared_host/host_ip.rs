//! A `hostIP` mapping keeps its address against a live wildcard, whichever back ends the two use.

use std::net::IpAddr;

use holdfast_integration::*;

use crate::support::*;

const PORT: u16 = 8080;
const OTHER_ADDRESSES: [&str; 2] = ["192.0.2.9", "2001:db8::9"];

/// A host with a second address in each family.
fn host_with(flavour: Flavour) -> Result<Host, Missing> {
    let host = Host::options().flavour(flavour).start()?;
    let [v4, v6] = OTHER_ADDRESSES;
    host.sh(&format!(
        "ip address add {v4}/24 dev eth0; ip address add {v6}/64 dev eth0 nodad"
    ));
    Ok(host)
}

fn wildcard(backend: &str) -> Attachment {
    let network = dual_stack().set("portmap", "backend", backend);
    Attachment::new(&network, "wide").port(PORT, SERVED_PORT)
}

fn on_one_address(backend: &str) -> Attachment {
    let network = dual_stack().set("portmap", "backend", backend);
    Attachment::new(&network, "narrow")
        .port_on(HOST_V4, PORT, SERVED_PORT)
        .port_on(HOST_V6, PORT, SERVED_PORT)
}

/// `first` answers on the host's first addresses, and the wildcard on the others.
#[track_caller]
fn assert_answers(host: &Host, first: &str) {
    for client in [host.outside(), host] {
        for address in [HOST_V4, HOST_V6] {
            client.assert_reaches((address, PORT), first);
        }
        for address in OTHER_ADDRESSES {
            client.assert_reaches((address.parse::<IpAddr>().unwrap(), PORT), "wide");
        }
    }
}

#[track_caller]
fn assert_shared(host: &Host, workloads: [&Workload; 2]) {
    assert_answers(host, "narrow");
    for workload in workloads {
        host.check_only(&workload.attachment).unwrap();
    }
}

/// Tries both orders of ADD, and both of DEL.
fn assert_each_keeps_its_share(wide_backend: &str, narrow_backend: &str) {
    for flavour in Flavour::ALL {
        let host = need!(host_with(flavour));
        let wide = host.launch(wildcard(wide_backend));
        let narrow = host.launch(on_one_address(narrow_backend));
        assert_shared(&host, [&wide, &narrow]);

        host.del(&wide.kill()).unwrap();
        host.check_only(&narrow.attachment).unwrap();
        assert_no_bypass(&host);
        let wide = host.launch(wildcard(wide_backend));
        assert_shared(&host, [&wide, &narrow]);

        host.del(&narrow.attachment.bare()).unwrap();
        assert_answers(&host, "wide");
        host.check_only(&wide.attachment).unwrap();
        host.del(&wide.attachment).unwrap();
        assert_no_bypass(&host);
        host.assert_clean();
    }
}

#[track_caller]
fn assert_no_bypass(host: &Host) {
    let mut rules = host.iptables_rules();
    rules.retain(|rule| rule.contains("-g HOLDFAST-"));
    assert_eq!(rules, [""; 0]);
}

#[test]
fn an_address_on_nftables_is_kept_from_a_wildcard_on_iptables() {
    assert_each_keeps_its_share("iptables", "nftables");
}

#[test]
fn an_address_on_iptables_is_kept_from_a_wildcard_on_nftables() {
    assert_each_keeps_its_share("nftables", "iptables");
}

#[test]
fn an_address_is_kept_from_a_wildcard_of_the_reference() {
    let host = need!(host_with(Flavour::Nft));
    need!(host.install_reference(&["bridge", "firewall", "host-local", "portmap"]));
    let wide = host.launch(wildcard("iptables"));
    host.install_ours();
    let narrow = host.launch(on_one_address("nftables"));
    assert_shared(&host, [&wide, &narrow]);
}

#[test]
fn check_notices_when_the_wildcard_has_the_address_again() {
    let host = need!(host_with(Flavour::Nft));
    let wide = host.launch(wildcard("iptables"));
    let narrow = host.launch(on_one_address("nftables"));
    host.sh("for protocol in tcp udp; do iptables -t nat -D CNI-HOSTPORT-DNAT 1; done");
    host.outside().assert_reaches((HOST_V4, PORT), "wide");

    host.check_only(&wide.attachment).unwrap();
    host.check_only(&narrow.attachment).unwrap_err();
    host.check_and_repair(&narrow.attachment).unwrap();
    assert_shared(&host, [&wide, &narrow]);
}

#[test]
fn an_old_saved_ruleset_keeps_no_address_from_the_wildcard() {
    let host = need!(host_with(Flavour::Nft));
    let wide = host.launch(wildcard("iptables"));
    let narrow = host.launch(on_one_address("nftables"));
    host.sh("iptables-save -t nat > /run/saved");
    host.del(&narrow.attachment).unwrap();
    host.sh("iptables-restore < /run/saved");

    host.check_only(&wide.attachment).unwrap_err();
    host.check_and_repair(&wide.attachment).unwrap();
    assert_answers(&host, "wide");
}
