//! With no back end named, what the operator exempts in iptables' `nat` table stays exempt.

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
        form.exempt(
            host,
            "iptables",
            "POSTROUTING",
            &format!("-d {}", peer.ipv4),
        );
        form.exempt(
            host,
            "ip6tables",
            "POSTROUTING",
            &format!("-d {}", peer.ipv6),
        );
        let before = host.leftovers();

        let web = host.launch(web_on(&dual_stack()));

        let seen = [peer.ipv4, peer.ipv6].map(|to| web.container.assert_reaches((to, 80), "ipsec"));
        assert_eq!(seen, [web.result().ipv4(), web.result().ipv6()]);
        host.assert_works(&web);
        host.check_only(&web.attachment).unwrap();
        host.del(&web.attachment.bare()).unwrap();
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
        form.exempt(host, "iptables", "PREROUTING", "-i client");

        let web = host.launch(web_on(&ipv4()));

        client.assert_reaches((HOST_V4, 8080), "host");
        host.assert_works(&web);
    });
}

#[test]
fn an_address_that_is_exempt_in_output_leads_to_the_hosts_own_port() {
    for_each_flavour_and_form(|host, form| {
        host.serve(8080);
        form.exempt(host, "iptables", "OUTPUT", "-d 127.0.0.53");

        let web = host.launch(web_on(&ipv4()));

        host.assert_reaches(([127, 0, 0, 53], 8080), "host");
        host.assert_works(&web);
    });
}

#[test]
fn a_port_does_not_take_that_of_a_service_under_kube_proxys_ipvs_mode() {
    let host = need!(Host::new());
    host.serve(443);
    host.sh("ip link add kube-ipvs0 type veth peer name unused
             ip address add 10.96.0.1/32 dev kube-ipvs0
             iptables -t nat -N KUBE-SERVICES
             iptables -t nat -A KUBE-SERVICES -d 10.96.0.1 -j ACCEPT
             iptables -t nat -I PREROUTING -j KUBE-SERVICES
             iptables -t nat -I OUTPUT -j KUBE-SERVICES");

    let web = host.launch(Attachment::new(&ipv4(), "web").port(443, SERVED_PORT));

    host.assert_works(&web);
    for client in [&*host, host.outside()] {
        client.assert_reaches(([10, 96, 0, 1], 443), "host");
    }
}

#[test]
fn a_return_from_another_programs_chain_is_no_exemption() {
    for flavour in Flavour::ALL {
        let host = need!(Host::options().flavour(flavour).start());
        host.sh("iptables -t nat -N DOCKER
                 iptables -t nat -A DOCKER -i docker0 -j RETURN
                 iptables -t nat -A PREROUTING -j DOCKER
                 iptables -t nat -N KUBE-POSTROUTING
                 iptables -t nat -A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
                 iptables -t nat -A POSTROUTING -j KUBE-POSTROUTING");
        let before = host.sh("exec iptables -t nat -S");

        let web = host.launch(web_on(&ipv4()));

        host.assert_works(&web);
        assert_eq!(host.sh("exec iptables -t nat -S"), before);
    }
}
