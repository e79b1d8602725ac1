//! The reference plugins take over what the iptables back end wrote.

use holdfast_integration::*;

use crate::support::*;

#[test]
fn the_references_check_passes_for_a_dual_stack_container_with_a_port_in_one_family() {
    for backend in [Backend::IptablesNft, Backend::IptablesLegacy] {
        for (host_ip, reached_at) in [
            ("192.0.2.1", HOST_V4),
            ("0.0.0.0", HOST_V4),
            ("2001:db8::1", HOST_V6),
        ] {
            let host = need!(Host::options().backend(backend).start());
            let web = Attachment::new(&dual_stack(), "web").port_on(host_ip, 8080, SERVED_PORT);
            let web = host.launch(web);

            need!(host.install_reference(&[
                "bridge",
                "firewall",
                "host-local",
                "loopback",
                "portmap"
            ]));

            host.check(&web.attachment).expect(host_ip);
            host.outside().assert_reaches((reached_at, 8080), "web");
            host.del(&web.attachment).expect(host_ip);
        }
    }
}

#[test]
fn iptables_takes_every_kind_of_rule_that_was_sent_over_netlink_for_its_own() {
    let host = need!(Host::options().backend(Backend::IptablesNft).start());
    let network = dual_stack().set("firewall", "ingressPolicy", "isolated");
    let web = web_on(&network)
        .mapping("sctp", "", 9000, 90)
        .port_on(LOCALHOST, 8081, SERVED_PORT)
        .port_on(HOST_V6, 8082, SERVED_PORT);
    let web = host.launch(web);

    for program in ["iptables", "ip6tables"] {
        host.sh(&format!(
            "{program}-save > /run/saved
             grep -q 'sctp.*DNAT' /run/saved
             sed '/^:/d; s/^-A/-C/' /run/saved | {program}-restore --noflush"
        ));
    }
    for program in ["iptables", "ip6tables"] {
        host.sh(&format!(
            "{program}-save > /run/saved; {program}-restore /run/saved"
        ));
    }
    host.check_only(&web.attachment).unwrap();
}
