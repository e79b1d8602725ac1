//! The last release's containers keep their traffic through the upgrade, and every verb after it.

use holdfast_integration::*;

use crate::scene::{Scene, dual_stack};

/// A chain's later plugins go first, so that no old plugin meets a newer record in an ADD. These
/// are the ones that the scene's lists have.
const ORDER_OF_INSTALLATION: [&str; 6] = [
    "checkpoint",
    "portmap",
    "firewall",
    "bridge",
    "host-local",
    "loopback",
];

/// Makes four tests of each named `fn(&Scene)`: for the last release's default and its iptables back
/// end, each with both flavours of iptables.
macro_rules! on_each_kind_of_host {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            on_each_kind_of_host!(@one $test, nftables, Nftables, Nft);
            on_each_kind_of_host!(@one $test, nftables_beside_iptables_legacy, Nftables, Legacy);
            on_each_kind_of_host!(@one $test, iptables_nft, IptablesNft, Nft);
            on_each_kind_of_host!(@one $test, iptables_legacy, IptablesLegacy, Legacy);
        }
    )+};
    (@one $test:ident, $name:ident, $backend:ident, $flavour:ident) => {
        #[test]
        fn $name() {
            use holdfast_integration::{Backend, Flavour, need};
            super::$test(&need!(super::Scene::start(Backend::$backend, Flavour::$flavour)));
        }
    };
}

on_each_kind_of_host!(
    containers_start_while_the_plugins_are_replaced_one_by_one,
    every_verb_works_after_the_upgrade,
    containers_whose_journals_were_lost_keep_their_traffic,
);

/// Starts a container with a port on each of the scene's networks, and asserts that both work.
fn launch_pair(host: &Host, number: u16) -> [Workload; 2] {
    let job = Attachment::nomad(&format!("job-{number}")).port(9000 + number, SERVED_PORT);
    let web =
        Attachment::new(&dual_stack(), &format!("web-{number}")).port(9100 + number, SERVED_PORT);
    [job, web].map(|attachment| {
        let workload = host.launch(attachment);
        host.assert_works(&workload);
        workload
    })
}

fn check_and_remove(host: &Host, workloads: &[Workload]) {
    for workload in workloads {
        host.assert_works(workload);
        host.check_only(&workload.attachment).unwrap();
        host.del(&workload.attachment).unwrap();
    }
}

fn containers_start_while_the_plugins_are_replaced_one_by_one(scene: &Scene) {
    let host = &scene.host;
    let mut newcomers = Vec::new();
    for (number, plugin) in (0..).zip(ORDER_OF_INSTALLATION) {
        scene.without_a_gap(&format!("ADD with the new {plugin}"), || {
            host.install_plugins(product::directory(), &[plugin]);
            newcomers.extend(launch_pair(host, number));
        });
    }
    scene.assert_all_pass_check();
    scene.without_a_gap("DEL of the newcomers", || {
        check_and_remove(host, &newcomers)
    });
    scene.assert_del_leaves_nothing();
}

fn every_verb_works_after_the_upgrade(scene: &Scene) {
    let host = &scene.host;
    let our_elements = host.leftovers().nftables;
    let veterans = launch_pair(host, 0);
    let rules = scene.rules();
    host.install_ours();

    scene.without_a_gap("CHECK and doctor", || {
        scene.assert_all_pass_check();
        assert_eq!(host.findings("error"), [""; 0]);
    });
    assert_eq!(scene.rules(), rules, "looking changed the rules");

    let newcomers = scene.without_a_gap("ADD", || launch_pair(host, 1));
    scene.without_a_gap("A repeated ADD of an old container", || {
        let again = host.attach(scene.web.attachment.clone());
        assert_eq!(again.added().addresses(), scene.web.result().addresses());
        host.attach(scene.job.attachment.clone());
    });
    scene.without_a_gap("Repair", || {
        host.check_and_repair(&scene.job.attachment).unwrap();
        host.sh("exec holdfast repair");
    });
    scene.without_a_gap("DEL", || {
        check_and_remove(host, &veterans);
        check_and_remove(host, &newcomers);
    });
    assert_eq!(host.leftovers().nftables, our_elements, "rules have moved");
    scene.assert_all_pass_check();
    assert_eq!(host.findings("error"), [""; 0]);
    scene.assert_del_leaves_nothing();
}

fn containers_whose_journals_were_lost_keep_their_traffic(scene: &Scene) {
    let host = &scene.host;
    host.sh(&format!("rm -r {STATE_DIR}"));
    host.install_ours();

    scene.without_a_gap("ADD, repair, gc and DEL of others", || {
        let newcomers = launch_pair(host, 0);
        host.sh("holdfast repair; holdfast gc");
        check_and_remove(host, &newcomers);
    });
    scene.assert_all_pass_check();
    scene.assert_del_leaves_nothing();
}
