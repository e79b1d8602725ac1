//! `macvlan` and `ipvlan`.

use std::process::Stdio;

use holdfast_integration::daemons::Daemon;
use holdfast_integration::*;
use serde_json::json;

use crate::lists::*;

/// Makes a test for each driver of each named `fn(Host, &str)`.
macro_rules! for_each_driver {
    ($($test:ident),+ $(,)?) => {
        for_each_driver!(@one macvlan Macvlan $($test)+);
        for_each_driver!(@one ipvlan Ipvlan $($test)+);
    };
    (@one $driver:ident $list:ident $($test:ident)+) => {
        mod $driver {$(
            #[test]
            fn $test() {
                let host = holdfast_integration::need!(holdfast_integration::Host::new());
                if crate::lists::List::$list.suits(&host) {
                    super::$test(host, stringify!($driver));
                }
            }
        )+}
    };
}

for_each_driver!(
    watch_brings_it_back_on_a_parent_that_was_made_anew,
    the_dead_give_up_their_address_and_the_living_do_not,
    no_address_is_given_twice_although_every_file_is_lost,
    it_comes_straight_back_in_a_new_namespace,
    every_mode_is_set_and_a_live_link_keeps_its_own,
    the_parent_may_be_in_the_container_or_have_no_carrier,
    a_foreign_ipam_plugin_gives_it_both_families,
);

fn watch_brings_it_back_on_a_parent_that_was_made_anew(host: Host, driver: &str) {
    let make_parent = || {
        host.sh(
            "ip link add lan address 02:00:00:00:bb:01 up type veth peer name far
                 ip address add 198.51.100.1/24 dev far
                 ip link set far up",
        );
        // The kernel takes up to a second to act on a carrier.
        wait_until("the parent's carrier", || {
            host.link("lan").unwrap()["operstate"] == "UP"
        });
    };
    make_parent();
    let ipam = json!({"type": "host-local", "subnet": "198.51.100.0/24"});
    let network = Network::stacked("net", driver, 1)
        .tuned()
        .routed_by_source();
    let web = host.launch(web_on(
        &network
            .set(driver, "master", "lan")
            .set(driver, "ipam", ipam),
    ));
    let outfit = host.outfit_of(&web.container);

    host.sh("exec ip link delete lan");
    let complaint = host.check_and_repair(&web.attachment).unwrap_err();
    complaint.assert_mentions(&["parent", "lan", "missing"]);
    let mut watch = host.command(format!("{BIN_DIR}/holdfast"));
    let _watch = Daemon::start(watch.arg("watch").stderr(Stdio::null()));
    make_parent();

    wait_until("watch to rebuild it", || {
        host.check_only(&web.attachment).is_ok()
    });
    // It may be rebuilt before the parent has a carrier, which the kernel takes up to a second to pass on.
    wait_until("its carrier", || {
        let flags = web.container.link("eth0").unwrap()["flags"].to_string();
        !flags.contains("NO-CARRIER")
    });
    host.assert_outfit(&web.container, &outfit);
    host.assert_reaches((web.result().ipv4(), SERVED_PORT), "web");
}

fn the_dead_give_up_their_address_and_the_living_do_not(host: Host, driver: &str) {
    let network = Network::stacked("net", driver, 1);
    let web = host.launch(web_on(&network));
    let container = host.container("next");
    container.serve(SERVED_PORT);
    let mut next = Attachment::new(&network, "next");
    host.add(&mut next)
        .unwrap_err()
        .assert_mentions(&["no IP addresses available"]);
    assert_has_traffic(&host, &web);

    let dead = web.kill();
    let attachment = host.attach(next);
    host.del(&dead).unwrap();
    assert_has_traffic(
        &host,
        &Workload {
            container,
            attachment,
        },
    );
}

fn no_address_is_given_twice_although_every_file_is_lost(host: Host, driver: &str) {
    let network = Network::stacked("net", driver, 3);
    let [first, second] = ["first", "second"].map(|id| host.launch(Attachment::new(&network, id)));
    host.sh("exec rm -r /var/lib/cni");

    let third = host.launch(Attachment::new(&network, "third"));
    let again = host.attach(second.attachment.clone());

    assert_eq!(again.added().addresses(), second.result().addresses());
    for workload in [first, second, third] {
        assert_has_traffic(&host, &workload);
    }
}

/// The old link keeps its MAC and its address until the kernel has finished with its namespace.
fn it_comes_straight_back_in_a_new_namespace(host: Host, driver: &str) {
    let mut web = host.launch(web_on(&Network::stacked("net", driver, 1)));
    let first = web.result().clone();
    for _ in 0..5 {
        web.container.destroy_without_waiting();
        web = host.launch(web.attachment);
        assert_eq!(web.result(), &first);
        assert_has_traffic(&host, &web);
    }
}

fn every_mode_is_set_and_a_live_link_keeps_its_own(host: Host, driver: &str) {
    let modes: &[&str] = match driver {
        "macvlan" => &["private", "vepa", "passthru", "bridge"],
        _ => &["l3", "l3s", "l2"],
    };
    let in_mode =
        |mode: &str| web_on(&Network::stacked("net", driver, 9).set(driver, "mode", mode));
    let parent = host.link("eth0").unwrap()["address"].take();
    for (mode, other) in modes.iter().zip(modes.iter().cycle().skip(1)) {
        let web = host.launch(in_mode(mode));
        host.add(&mut in_mode(other))
            .unwrap_err()
            .assert_mentions(&[mode, "DEL"]);
        let link = web.container.link("eth0").unwrap();
        assert_eq!(link["linkinfo"]["info_data"]["mode"], *mode);
        assert_eq!(link["address"], web.result().mac());
        host.check_only(&web.attachment).unwrap();
        host.del(&web.attachment).unwrap();
        assert_gone(&host, &web.container);
        web.container.destroy();
    }
    assert_eq!(host.link("eth0").unwrap()["address"], parent);
}

fn the_parent_may_be_in_the_container_or_have_no_carrier(host: Host, driver: &str) {
    let container = host.container("web");
    container.sh("exec ip link add lan up type veth peer name unplugged");
    let network = Network::stacked("net", driver, 9)
        .set(driver, "master", "lan")
        .set(driver, "linkInContainer", true)
        .set(
            driver,
            "ipam",
            json!({"type": "host-local", "subnet": "fd00:1::/64"}),
        );
    let attachment = host.attach(web_on(&network));
    assert_eq!(container.link("eth0").unwrap()["link"], "lan");
    container.sh("exec ip link delete eth0");
    host.check_and_repair(&attachment).unwrap();
    assert_eq!(container.addresses("eth0"), attachment.added().addresses());
    host.del(&attachment).unwrap();
    assert!(container.link("eth0").is_none() && container.link("lan").is_some());
}

fn a_foreign_ipam_plugin_gives_it_both_families(host: Host, driver: &str) {
    need!(host.install_foreign_ipam());
    let addresses = json!([{"address": "192.0.2.77/24"}, {"address": "2001:db8::77/64"}]);
    let ipam = json!({"type": FOREIGN_IPAM, "addresses": addresses});
    // The default route leads to the parent, unless ipvlan takes it from an earlier plugin's result.
    let network = Network::stacked("net", driver, 1).without("loopback");
    let network = network.set(driver, "master", "");
    let web = host.launch(web_on(&network.set(driver, "ipam", ipam)));
    assert_has_traffic(&host, &web);
    let index = index_of_eth0(&web);
    assert_eq!(host.attach(web.attachment.clone()).added(), web.result());
    assert_eq!(index_of_eth0(&web), index);
    host.del(&web.attachment).unwrap();
    assert_gone(&host, &web.container);
}

#[test]
fn an_ipv6_address_that_a_neighbour_has_is_refused() {
    let host = need!(Host::new());
    let ipam = json!({"type": "static", "addresses": [{"address": format!("{OUTSIDE_V6}/64")}]});
    let network = macvlan().set("macvlan", "ipam", ipam);
    assert_refused(&host, &network, &[&OUTSIDE_V6.to_string(), "another host"]);
}

#[test]
fn bad_keys_are_refused_with_their_values() {
    let host = need!(Host::new());
    for (key, value) in [
        ("master", json!("eth9")),
        ("mode", json!("l2")),
        ("mtu", json!(9000)),
        ("mac", json!("01:00:00:00:00:01")),
        ("bcqueuelen", json!(-1)),
    ] {
        let words = format!("{key} is {value}");
        assert_refused(&host, &macvlan().set("macvlan", key, value), &[&words]);
    }
}
