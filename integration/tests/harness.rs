//! The harness itself, shown with the reference plugins so that it owes nothing to ours.

use holdfast_integration::*;

fn reference_host(flavour: Flavour) -> Result<Host, Missing> {
    let options = Host::options().plugins(Plugins::Reference);
    options.flavour(flavour).start()
}

#[test]
fn a_host_reaches_its_neighbour_and_has_no_other_link() {
    let host = need!(Host::options().plugins(Plugins::None).start());
    host.outside().serve(80);
    assert_eq!(host.assert_reaches((OUTSIDE_V4, 80), "outside"), HOST_V4);
    assert_eq!(host.assert_reaches((OUTSIDE_V6, 80), "outside"), HOST_V6);
    for node in [&*host, host.outside()] {
        let links = node.ip("link show up");
        let names: Vec<_> = links.iter().map(|link| &link["ifname"]).collect();
        assert_eq!(names, ["lo", "eth0"]);
    }
}

#[test]
fn a_reboot_keeps_var_lib_and_nothing_else() {
    for var_lib in [VarLib::Memory, VarLib::Disk] {
        let options = Host::options().plugins(Plugins::None).var_lib(var_lib);
        let mut host = need!(options.start());
        host.sh("touch /run/gone /var/lib/kept; ip link add gone type bridge");
        host.outside().serve(80);
        let boot_id = host.boot_id();

        host.reboot();

        assert_ne!(host.boot_id(), boot_id);
        host.sh("test -e /var/lib/kept; test ! -e /run/gone");
        assert_eq!(host.link("gone"), None);
        host.assert_reaches((OUTSIDE_V6, 80), "outside");
    }
}

#[test]
fn probes_and_leftovers_see_what_the_reference_plugins_do() {
    for flavour in Flavour::ALL {
        let host = need!(reference_host(flavour));
        let web = host.container("web");
        web.serve(80);
        let attachment = Attachment::nomad("web").port(8080, 80);
        let attachment = host.attach(attachment.mapping("sctp", "", 9090, 90));

        let outside = host.outside();
        assert_eq!(outside.assert_reaches((HOST_V4, 8080), "web"), OUTSIDE_V4);
        assert_eq!(
            outside.sctp((HOST_V4, 9090), &web).unwrap(),
            (OUTSIDE_V4, 90)
        );
        assert!(host.http_get((LOCALHOST, 8080)).unwrap().contains("web"));
        let held = host.leftovers();
        assert_eq!(held.links, [attachment.added().host_veth()]);
        assert_eq!(held.leases.len(), 1);
        let program = format!("iptables-{} ", flavour.name());
        assert!(held.iptables.iter().any(|rule| rule.starts_with(&program)));
        host.check(&attachment).unwrap();

        host.del(&attachment).unwrap();
        host.assert_clean();
        outside.assert_unreachable((HOST_V4, 8080));
    }
}

#[test]
fn a_destroyed_container_takes_its_veth_and_a_flush_takes_its_rules() {
    for flavour in Flavour::ALL {
        let host = need!(reference_host(flavour));
        let web = host.container("web");
        web.serve(80);
        host.attach(Attachment::nomad("web").port(8080, 80));
        host.assert_reaches((HOST_V4, 8080), "web");

        web.destroy();
        host.flush_firewall();

        let leftovers = host.leftovers();
        assert_eq!((leftovers.links, leftovers.iptables), (vec![], vec![]));
    }
}

#[test]
fn leftovers_include_set_and_map_elements() {
    let host = need!(Host::options().plugins(Plugins::None).start());
    host.sh(r#"nft 'table ip holdfast {
        set s { type ipv4_addr; elements = { 10.0.0.2 comment "a" }; }
        map m { type inet_service : ipv4_addr; elements = { 80 comment "b" : 10.0.0.2 }; }
    }'"#);
    assert_eq!(host.leftovers().nftables.len(), 2);
}
