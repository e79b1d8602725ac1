use std::collections::BTreeSet;
use std::thread;

use holdfast_integration::*;
use serde_json::json;

use crate::lists::*;

#[test]
fn each_of_two_networks_answers_by_its_own_interface() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&bridge()));
    let lan = Network::stacked("lan", "macvlan", 1).routed_by_source();
    let second = host.attach(Attachment::new(&lan, "web").ifname("eth1"));

    // Without `sbr`, the outside would be on the link of eth1, and its routes would win.
    host.assert_works(&web);
    let address = second.added().ipv4();
    host.outside().assert_reaches((address, SERVED_PORT), "web");
    host.check_only(&second).unwrap();
    host.del(&second).unwrap();
    host.assert_works(&web);
}

#[test]
fn each_loss_is_named_and_mended() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&ptp().routed_by_source()));
    for (script, words) in [
        ("ip rule delete table 100", "from 10.1.0.2 lookup 100"),
        ("ip -6 rule delete table 101", "from fd00:1::2 lookup 101"),
        (
            "ip route delete default table 100",
            "0.0.0.0/0 via 10.1.0.1 in table 100",
        ),
        ("ip address flush eth0 scope global", "10.1.0.2"),
    ] {
        assert_restores(&host, &web, &[words], || drop(web.container.sh(script)));
    }
}

#[test]
fn a_route_that_is_later_put_in_the_main_table_stays() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&bridge().routed_by_source()));
    (web.container).sh("ip route add 10.1.0.0/24 dev eth0; ip route add default via 10.1.0.1");
    web.container.sh("exec ip rule delete table 100");
    host.sh("exec holdfast repair web");
    host.check_only(&web.attachment).unwrap();
    host.assert_works(&web);
}

#[test]
fn with_a_table_named_the_routes_are_ipams() {
    let host = need!(Host::new());
    let routes = json!([{"dst": "0.0.0.0/0", "table": 5000}]);
    let network = (bridge().set("bridge", "isDefaultGateway", false))
        .set("bridge", "isGateway", true)
        .set("bridge", "ipam.routes", routes)
        .then(json!({"type": "sbr", "table": 5000}));
    let web = host.launch(web_on(&network));
    assert_restores(&host, &web, &["lookup 5000"], || {
        web.container.sh("exec ip rule delete table 5000");
    });
    assert_eq!(web.container.ip("route show").len(), 1, "the subnet's");
    host.del(&web.attachment).unwrap();
    assert_gone(&host, &web.container);
}

#[test]
fn networks_that_are_attached_at_once_get_tables_of_their_own() {
    const COUNT: usize = 6;
    let host = need!(Host::new());
    let container = host.container("web");
    let attach = |number: usize| {
        let range = json!([{"subnet": format!("10.{number}.0.0/24")}]);
        let network = Network::routed(&format!("net{number}"), &[range]);
        let web = Attachment::new(&network, "web").ifname(&format!("eth{number}"));
        let mut web = host.attach(web);
        web.network = network.routed_by_source();
        web
    };
    let calls = (0..COUNT).map(|number| host.call("sbr", Verb::Add, &attach(number)));
    let calls = Vec::from_iter(calls);
    thread::scope(|scope| {
        for call in &calls {
            scope.spawn(|| host.run(call).unwrap());
        }
    });
    let rules = container.ip("rule show");
    let own = rules.iter().filter(|rule| rule["src"] != "all");
    let tables = BTreeSet::from_iter(own.map(|rule| rule["table"].to_string()));
    assert_eq!(tables.len(), COUNT, "{rules:?}");
}

#[test]
fn a_listed_gateway_gives_the_table_its_default_route() {
    let host = need!(Host::new());
    let listing = |gateways| bridge().then(json!({"type": "sbr", "gateways": gateways}));
    let web = host.launch(web_on(&listing(json!(["10.1.0.9"]))));

    let defaults = web.container.ip("route show table 100 default");
    assert_eq!(
        Vec::from_iter(defaults.iter().map(|route| &route["gateway"])),
        ["10.1.0.9"]
    );
    host.check_only(&web.attachment).unwrap();
    host.del(&web.kill()).unwrap();
    assert_refused(
        &host,
        &listing(json!(["10.1.0.8", "10.1.0.9"])),
        &["gateways", "each family"],
    );
}

#[test]
fn with_source_hints_a_socket_that_is_not_bound_reaches_the_subnet() {
    for network in [bridge(), ptp()] {
        let host = need!(Host::new());
        let network = network.then(json!({"type": "sbr", "addSourceHints": true}));
        let web = host.launch(web_on(&network));
        let other = host.launch(Attachment::new(&network, "other"));

        for address in other.result().addresses() {
            web.container
                .assert_reaches((address, SERVED_PORT), "other");
        }
        assert!(web.container.ip("route show default").is_empty());
        assert_restores(&host, &web, &["10.1.0.0/24"], || {
            web.container.sh("exec ip route delete 10.1.0.0/24");
        });
        assert_mends(&host, &web, &["missing"], || {
            web.container.sh("exec ip link delete eth0");
        });
    }
}
