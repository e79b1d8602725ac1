//! With no back end named, NAT is in the reference's chains. Other programs read those, and put their
//! exemptions ahead of them at any time.

use holdfast_integration::*;

use crate::support::*;

/// The ways of writing an exemption.
#[derive(Clone, Copy, Debug)]
enum Form {
    Accept,
    Return,
    AcceptInOwnChain,
}

impl Form {
    const ALL: [Self; 3] = [Self::Accept, Self::Return, Self::AcceptInOwnChain];

    fn exempt(self, host: &Host, program: &str, chain: &str, matches: &str) {
        let nat = format!("{program} -t nat");
        host.sh(&match self {
            Self::Accept => format!("{nat} -I {chain} {matches} -j ACCEPT"),
            Self::Return => format!("{nat} -I {chain} {matches} -j RETURN"),
            Self::AcceptInOwnChain => format!(
                "{nat} -N EXEMPT; {nat} -A EXEMPT {matches} -j ACCEPT; {nat} -I {chain} -j EXEMPT"
            ),
        });
    }
}

fn for_each_flavour_and_form(test: impl Fn(&Host, Form)) {
    for flavour in Flavour::ALL {
        for form in Form::ALL {
            println!("{flavour:?}, {form:?}");
            test(&need!(Host::options().flavour(flavour).start()), form);
        }
    }
}

#[test]
fn a_peer_that_is_exempt_from_masquerade_sees_the_containers_address() {
    for_each_flavour_and_form(|host, form| {
        let peer = host.neighbour("ipsec", 1);
        peer.serve(80);
        let before = host.leftovers();
        let earlier = host.launch(Attachment::new(&dual_stack(), "earlier"));
        for (program, address) in [("iptables", peer.ipv4), ("ip6tables", peer.ipv6)] {
            form.exempt(host, program, "POSTROUTING", &format!("-d {address}"));
        }
        let later = host.launch(web_on(&dual_stack()));

        for one in [earlier, later] {
            let seen =
                [peer.ipv4, peer.ipv6].map(|to| one.container.assert_reaches((to, 80), "ipsec"));
            assert_eq!(seen, [one.result().ipv4(), one.result().ipv6()]);
            host.assert_works(&one);
            host.check_only(&one.attachment).unwrap();
            host.del(&one.attachment.bare()).unwrap();
        }
        assert_eq!(host.leftovers(), before);
    });
}

#[test]
fn an_exemption_of_one_family_holds_for_a_dual_stack_container() {
    let host = need!(Host::new());
    let peer = host.neighbour("ipsec", 1);
    peer.serve(80);
    Form::Accept.exempt(
        &host,
        "ip6tables",
        "POSTROUTING",
        &format!("-d {}", peer.ipv6),
    );

    let web = host.launch(web_on(&dual_stack()));

    let seen = [peer.ipv4, peer.ipv6].map(|to| web.container.assert_reaches((to, 80), "ipsec"));
    assert_eq!(seen, [peer.gateway, web.result().ipv6()]);
}

#[test]
fn a_client_that_is_exempt_in_prerouting_reaches_the_hosts_own_port() {
    for_each_flavour_and_form(|host, form| {
        host.serve(8080);
        let client = host.neighbour("client", 1);
        let web = host.launch(web_on(&ipv4()));

        form.exempt(host, "iptables", "PREROUTING", "-i client");

        client.assert_reaches((HOST_V4, 8080), "host");
        host.assert_works(&web);
    });
}

#[test]
fn an_address_that_is_exempt_in_output_leads_to_the_hosts_own_port() {
    for_each_flavour_and_form(|host, form| {
        host.serve(8080);
        let web = host.launch(web_on(&ipv4()));

        form.exempt(host, "iptables", "OUTPUT", "-d 127.0.0.53");

        host.assert_reaches(([127, 0, 0, 53], 8080), "host");
        host.assert_works(&web);
    });
}

#[test]
fn a_port_does_not_take_that_of_a_service_under_kube_proxys_ipvs_mode() {
    let host = need!(Host::new());
    host.serve(443);
    let web = host.launch(Attachment::new(&ipv4(), "web").port(443, SERVED_PORT));

    host.sh("ip link add kube-ipvs0 type veth peer name unused
             ip address add 10.96.0.1/32 dev kube-ipvs0
             iptables -t nat -N KUBE-SERVICES
             iptables -t nat -A KUBE-SERVICES -d 10.96.0.1 -j ACCEPT
             iptables -t nat -I PREROUTING -j KUBE-SERVICES
             iptables -t nat -I OUTPUT -j KUBE-SERVICES");

    host.assert_works(&web);
    for client in [&*host, host.outside()] {
        client.assert_reaches(([10, 96, 0, 1], 443), "host");
    }
}

/// That is how nerdctl finds a free one.
#[test]
fn a_published_port_is_listed_in_the_references_chain() {
    for flavour in Flavour::ALL {
        let host = need!(Host::options().flavour(flavour).start());

        let _web = host.launch(web_on(&ipv4()));

        let listing = host.sh("exec iptables -t nat -S CNI-HOSTPORT-DNAT");
        assert!(listing.contains("--dports 8080"), "{listing}");
    }
}

#[test]
fn a_host_whose_iptables_does_not_work_gets_nftables() {
    let without_modules = r#"[ "$1" = --version ] && echo 'iptables v1.8.9 (legacy)' || exit 3"#;
    for script in [without_modules, "exit 1"] {
        let host = need!(Host::new());
        host.write_script(&format!("{BIN_DIR}/iptables"), script);
        let web = web_on(&ipv4().without("firewall"));

        let web = host.launch(web);

        host.assert_works(&web);
        assert_eq!(host.iptables_rules(), [""; 0]);
    }
}
