//! Each release of iptables encodes a rule in its own way. `make test-all` runs whole suites with each.

use holdfast_integration::*;

use crate::support::*;

fn on_each_debian(plugins: Plugins, test: impl Fn(&Host)) {
    for (debian, version) in Debian::ALL.into_iter().zip(["v1.8.7", "v1.8", "v1.8.11"]) {
        let host = need!(
            Host::options()
                .debian(debian)
                .plugins(plugins.clone())
                .start()
        );
        let banner = host.sh("exec iptables --version");
        assert!(banner.contains(version), "{debian:?} has {banner}");
        test(&host);
    }
}

#[test]
fn a_port_with_conditions_works() {
    on_each_debian(Plugins::Ours, |host| {
        let gated = Gated::launch(host);
        gated.assert_works(host);
        host.check_only(&gated.web.attachment).unwrap();
    });
}

#[test]
fn the_references_container_passes_check_and_its_dead_one_shadows_nobody() {
    on_each_debian(Plugins::Reference, |host| {
        let launch = |id, port| host.launch(Attachment::new(&ipv4(), id).port(port, SERVED_PORT));
        let healthy = launch("healthy", 8080);
        launch("dead", 8081).kill();
        host.install_ours();

        host.check_only(&healthy.attachment).unwrap();
        host.assert_works(&launch("successor", 8081));
    });
}
