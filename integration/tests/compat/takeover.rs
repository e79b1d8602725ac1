//! Our plugins copied over the reference's on a running host, and theirs copied back.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

const LEASES: &str = "/var/lib/cni/networks/net";

/// A host of the reference plugins, on one of their back ends.
struct Theirs {
    host: Host,
    backend: Backend,
    network: Network,
}

impl Theirs {
    fn start(backend: Backend) -> Result<Self, Missing> {
        let (flavour, network) = match backend {
            Backend::Nftables => (Flavour::Nft, reference::with_nftables(dual_network())),
            Backend::IptablesNft => (Flavour::Nft, dual_network()),
            Backend::IptablesLegacy => (Flavour::Legacy, dual_network()),
        };
        let host = reference::host(flavour)?;
        // Without this, each IPv6 address of theirs is unusable for a second or two.
        host.set_sysctl("ipv6/conf/default/accept_dad", "0");
        host.outside().serve(80);
        Ok(Self {
            host,
            backend,
            network,
        })
    }

    fn container(&self, id: &str, port: u16) -> Running {
        match self.backend {
            Backend::Nftables => reference::start_on_nftables(&self.host, &self.network, id, port),
            _ => (self.host).start(Attachment::new(&self.network, id).port(port, 80)),
        }
    }

    fn swap(self) -> (Host, Network) {
        self.host.install_ours();
        (self.host, self.network)
    }
}

macro_rules! from_each_backend {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            from_each_backend!(@one $test, nftables, Nftables);
            from_each_backend!(@one $test, iptables_nft, IptablesNft);
            from_each_backend!(@one $test, iptables_legacy, IptablesLegacy);
        }
    )+};
    (@one $test:ident, $name:ident, $backend:ident) => {
        #[test]
        fn $name() {
            use super::*;
            $test(need!(Theirs::start(Backend::$backend)));
        }
    };
}

from_each_backend!(
    their_containers_pass_check_and_del_leaves_nothing,
    del_needs_only_the_identity_of_their_container,
    their_container_is_repaired_after_a_flush,
    check_notices_each_of_their_rules_gone,
    a_repeated_add_adopts_their_container,
    their_stale_rule_does_not_shadow_a_new_container,
    gc_removes_their_unlisted_containers,
);

#[track_caller]
fn assert_works(host: &Host, running: &Running, port: u16) {
    for (inside, outside) in [(HOST_V4, OUTSIDE_V4), (HOST_V6, OUTSIDE_V6)] {
        let client = host
            .outside()
            .assert_reaches((inside, port), running.name());
        assert_eq!(client, outside);
        assert_eq!(running.assert_reaches((outside, 80), "outside"), inside);
    }
    host.assert_reaches((LOCALHOST, port), running.name());
}

fn their_containers_pass_check_and_del_leaves_nothing(theirs: Theirs) {
    let (a, b) = (theirs.container("a", 8080), theirs.container("b", 8081));
    let (host, network) = theirs.swap();
    let held = host.outside().connect(Protocol::Tcp, (HOST_V4, 8081));
    let before = host.leftovers();
    host.check(&a.attachment).unwrap();
    assert_eq!(host.leftovers(), before, "CHECK changed something");

    let new = host.start(Attachment::new(&network, "new").port(8082, 80));
    new.assert_reaches((a.ipv4(), 80), "a");
    host.del(&a.attachment).unwrap();
    host.outside().assert_unreachable((HOST_V4, 8080));

    host.repair(&b.attachment).unwrap();
    assert_eq!(held.unwrap().ask().unwrap().server, "b");
    assert_works(&host, &b, 8081);
    assert_works(&host, &new, 8082);
    host.del(&b.attachment).unwrap();
    host.assert_removes(&[&new]);
}

fn del_needs_only_the_identity_of_their_container(theirs: Theirs) {
    let dead = theirs.container("dead", 8080).kill();
    let live = theirs.container("live", 8081);
    let (host, _) = theirs.swap();
    host.del(&dead.bare()).unwrap();
    assert_works(&host, &live, 8081);
    host.del(
        &live
            .attachment
            .without_prev_result()
            .without_runtime_config(),
    )
    .unwrap();
    host.assert_clean();
}

fn their_container_is_repaired_after_a_flush(theirs: Theirs) {
    let web = theirs.container("web", 8080);
    let (host, _) = theirs.swap();
    host.assert_mends(&web, "missing", || host.flush_firewall());
    assert_works(&host, &web, 8080);
    host.assert_restores(&web, "10.1.0.2", "ip -4 address flush eth0");
    assert_works(&host, &web, 8080);
    host.assert_removes(&[&web]);
}

fn check_notices_each_of_their_rules_gone(theirs: Theirs) {
    let flushes = match theirs.backend {
        Backend::Nftables => [
            "nft flush chain ip6 cni_hostport hostports",
            "nft flush chain inet cni_plugins_masquerade masq_checks",
        ],
        _ => [
            "ip6tables -t nat -F CNI-HOSTPORT-DNAT",
            "iptables -t nat -F POSTROUTING",
        ],
    };
    // A repair makes the container ours, so each flush needs a host of its own.
    for flush in flushes.into_iter().chain(["iptables -F CNI-FORWARD"]) {
        let theirs = need!(Theirs::start(theirs.backend));
        let web = theirs.container("web", 8080);
        let (host, _) = theirs.swap();
        host.assert_mends(&web, "missing", || drop(host.sh(flush)));
        assert_works(&host, &web, 8080);
        host.assert_removes(&[&web]);
    }
}

fn a_repeated_add_adopts_their_container(theirs: Theirs) {
    let web = theirs.container("web", 8080);
    let (host, _) = theirs.swap();
    let held = host.outside().connect(Protocol::Tcp, (HOST_V4, 8080));
    let again = host.attach(web.attachment.clone());
    for key in ["interfaces", "ips", "routes"] {
        assert_eq!(again.added().0[key], web.attachment.added().0[key]);
    }
    assert_eq!(held.unwrap().ask().unwrap().server, "web");
    assert_works(&host, &web, 8080);
    host.assert_removes(&[&web]);
}

fn their_stale_rule_does_not_shadow_a_new_container(theirs: Theirs) {
    let gone = theirs.container("gone", 8080).kill();
    // Its namespace stays mounted, and nothing serves in it.
    let lingering = theirs.container("lingering", 8081).attachment;
    let bystander = theirs.container("bystander", 8082);
    let (host, network) = theirs.swap();

    let web = host.start(
        Attachment::new(&network, "web")
            .port(8080, 80)
            .port(8081, 80),
    );
    assert_works(&host, &web, 8080);
    assert_works(&host, &web, 8081);
    assert_works(&host, &bystander, 8082);

    // The loser's repair does not take the port back, and late DELs disturb nothing.
    let _ = host.repair(&lingering);
    assert_works(&host, &web, 8081);
    for late in [&gone, &lingering, &bystander.attachment] {
        host.del(late).unwrap();
    }
    host.check(&web.attachment).unwrap();
    host.assert_removes(&[&web]);
}

fn gc_removes_their_unlisted_containers(theirs: Theirs) {
    let kept = theirs.container("kept", 8080);
    let only_kept = theirs.host.leftovers();
    theirs.container("gone", 8081).kill();
    let (host, network) = theirs.swap();
    let network = network.at_version("1.1.0");
    host.gc(&network, Some(&[&kept.attachment])).unwrap();
    assert_eq!(host.leftovers(), only_kept);
    assert_works(&host, &kept, 8080);
}

#[test]
fn their_spoof_check_is_checked_and_removed() {
    let host = need!(reference::host(Flavour::Nft));
    let network = ipv4_network().set("bridge", "macspoofchk", true);
    let [a, b] = ["a", "b"].map(|id| host.start_on(&network, id));
    host.install_ours();
    host.check(&a.attachment).unwrap();
    host.del(&a.attachment).unwrap();
    host.check(&b.attachment).unwrap();
    host.del(&b.kill().bare()).unwrap();
    host.assert_clean();
    assert!(!host.sh("nft list ruleset").contains("cni-br-iface"));
}

#[test]
fn their_container_comes_back_after_a_reboot_with_its_address() {
    let mut host = need!(reference::host(Flavour::Nft));
    host.start_on(&ipv4_network(), "first");
    let address = host.start_web(&ipv4_network()).ipv4();
    host.install_ours();
    host.reboot();
    let web = host.start_web(&ipv4_network());
    assert_eq!(web.ipv4(), address);
    host.outside().assert_reaches((HOST_V4, 8080), "web");
}

/// 10.1.0.2 to 10.1.0.4.
fn three_addresses() -> Network {
    let ranges = json!([[{"subnet": SUBNET_V4, "rangeEnd": "10.1.0.4"}]]);
    ipv4_network().set("bridge", "ipam.ranges", ranges)
}

#[test]
fn each_side_respects_the_others_leases() {
    let host = need!(reference::host(Flavour::Nft));
    let network = three_addresses();
    let first = host.start_on(&network, "first");
    host.install_ours();
    host.sh(&format!("rm {LEASES}/last_reserved_ip.0"));
    let second = host.start_on(&network, "second");
    need!(host.install_reference(&reference::REPLACED));
    host.sh(&format!("rm {LEASES}/last_reserved_ip.0"));
    let third = host.start_on(&network, "third");
    let addresses = [&first, &second, &third].map(|running| running.ipv4());
    assert_eq!(addresses, ["10.1.0.2", "10.1.0.3", "10.1.0.4"].map(ip));

    host.install_ours();
    host.assert_refuses(Attachment::new(&network, "fourth"), &["10.1.0."]);
}

#[test]
fn their_empty_leases_are_recovered_unless_a_link_uses_the_address() {
    let host = need!(reference::host(Flavour::Nft));
    let network = three_addresses();
    let live = host.start_on(&network, "live");
    host.write(format!("{LEASES}/10.1.0.2"), "");
    host.write(format!("{LEASES}/10.1.0.3"), "");
    host.write(format!("{LEASES}/10.1.0.4"), [0; 10]);
    host.install_ours();

    let new = ["a", "b"].map(|id| host.start_on(&network, id));
    assert!(new.iter().all(|running| running.ipv4() != live.ipv4()));
    host.assert_refuses(Attachment::new(&network, "c"), &["10.1.0."]);
    host.assert_reaches((live.ipv4(), 80), "live");
}

#[test]
fn a_lease_of_the_oldest_format_is_respected_and_released() {
    let host = need!(Host::new());
    host.write(format!("{LEASES}/10.1.0.2"), "ancient");
    let web = host.start_web(&ipv4_network());
    assert_eq!(web.ipv4(), ip("10.1.0.3"));
    host.del(&Attachment::new(&ipv4_network(), "ancient").bare())
        .unwrap();
    host.assert_removes(&[&web]);
}

#[test]
fn by_default_the_reference_can_take_our_containers_back() {
    for backend in [Backend::IptablesNft, Backend::IptablesLegacy] {
        let host = need!(Host::options().backend(backend).start());
        let web = host.start_web(&dual_network());
        need!(host.install_reference(&reference::REPLACED));
        host.check(&web.attachment).unwrap();
        host.del(&web.attachment).unwrap();

        let mut left = host.leftovers();
        left.journals.clear();
        left.iptables.retain(|r| !r.contains("HOLDFAST-OWNERS"));
        assert!(left.is_empty(), "{left:#?}");
    }
}

#[test]
fn after_moving_back_our_rules_shadow_no_container_of_theirs() {
    let host = need!(Host::on_nftables());
    let old = host.start_web(&ipv4_network());
    need!(host.install_reference(&reference::REPLACED));
    host.outside().assert_reaches((HOST_V4, 8080), "web");
    // Their bridge removes the link and the lease, and may then trip over its absent chain.
    (host
        .del(&old.attachment)
        .or_else(|_| host.del(&old.attachment)))
    .unwrap();
    assert!(host.leases().is_empty());

    let _new = host.start(Attachment::new(&ipv4_network(), "new").port(8080, 80));
    host.outside().assert_reaches((HOST_V4, 8080), "new");
    host.assert_reaches((LOCALHOST, 8080), "new");
}
