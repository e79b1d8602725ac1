//! The first release marked packets, guarded localhost on every link, and never removed a chain.
//! The first call that changes any rule undoes all of that, for the whole host.

use std::net::UdpSocket;
use std::thread;

use holdfast_integration::tools::Release;
use holdfast_integration::*;
use serde_json::json;

use crate::on_each_kind_of_host;
use crate::scene::{JOB_PORT, Scene, dual_stack};

/// The mark bit, as iptables and nft print it, and the chain that a departed /32 container left.
const RELICS: [&str; 4] = ["0x1000/", "0x00001000", "0xffffefff", "hairpin_10.9.0.2_32"];

/// Where the host serves itself alone.
const PRIVATE_PORT: u16 = 631;
const LOCAL_PORT: u16 = 8084;

on_each_kind_of_host!(
    the_first_add_converts_the_host,
    the_first_del_converts_the_host,
    the_first_repair_converts_the_host,
    a_host_whose_journals_were_lost_is_converted,
    a_ruleset_saved_before_the_upgrade_is_converted_again,
);

/// The scene, with the parties that the first release wronged.
struct OldHost {
    vpn_peer: Neighbour,
    /// Reaches the host's 127.0.0.1 by a link with its own `route_localnet`, as in WSL2.
    windows: Neighbour,
    /// Has a port on 127.0.0.1.
    local: Workload,
    scene: Scene,
}

impl OldHost {
    fn start(options: HostOptions) -> Result<Self, Missing> {
        let scene = Scene::start(options, Release::FIRST)?;
        let host = &scene.host;
        run_a_container_with_a_32_bit_prefix(host)?;
        host.serve_on((LOCALHOST, PRIVATE_PORT));
        let local =
            Attachment::new(&dual_stack(), "local").port_on(LOCALHOST, LOCAL_PORT, SERVED_PORT);
        Ok(Self {
            local: host.launch(local),
            vpn_peer: connect_vpn_peer(host),
            windows: connect_windows(host),
            scene,
        })
    }

    fn add_a_newcomer(&self, id: &str) -> Workload {
        let launch = || self.scene.host.launch(Attachment::new(&dual_stack(), id));
        self.scene.without_a_gap("ADD", launch)
    }

    #[track_caller]
    fn assert_converted(&self) {
        let (host, rules) = (&self.scene.host, self.scene.rules());
        for relic in RELICS {
            assert!(!rules.contains(relic), "{relic} is still in:\n{rules}");
        }

        let seen = self
            .vpn_peer
            .assert_reaches(host.outside_server(HOST_V4), "outside");
        assert_eq!(seen, HOST_V4, "the VPN's mark did not survive");
        self.windows
            .assert_reaches((LOCALHOST, PRIVATE_PORT), "host");
        for workload in [&self.scene.job, &self.scene.web] {
            workload
                .container
                .route_localhost_via(workload.result().gateways()[0]);
            workload
                .container
                .assert_unreachable((LOCALHOST, PRIVATE_PORT));
        }

        host.assert_reaches((LOCALHOST, LOCAL_PORT), "local");
        self.windows.assert_unreachable((LOCALHOST, LOCAL_PORT));
        host.check_only(&self.local.attachment).unwrap();

        self.scene.assert_traffic_flows();
        self.scene.assert_all_pass_check();
    }

    #[track_caller]
    fn assert_del_leaves_nothing(&self) {
        self.scene.host.del(&self.local.attachment).unwrap();
        self.scene.assert_del_leaves_nothing();
    }
}

fn run_a_container_with_a_32_bit_prefix(host: &Host) -> Result<(), Missing> {
    host.install_reference(&["static"])?;
    host.sh("ip link add pods up type bridge; ip route add 10.9.0.0/24 dev pods");
    let ipam = json!({"type": "static", "addresses": [{"address": "10.9.0.2/32"}]});
    let network = Network::bridged("pods", &[])
        .at_version("1.0.0")
        .set("bridge", "isDefaultGateway", false)
        .set("bridge", "ipam", ipam);
    let pod = host.launch(Attachment::new(&network, "pod").port(7000, SERVED_PORT));
    host.del(&pod.attachment).unwrap();
    Ok(())
}

/// The peer's packets are masqueraded by a mark that includes the first release's bit, and not
/// the bit on which portmap's iptables rules would masquerade them anyway.
fn connect_vpn_peer(host: &Host) -> Neighbour {
    let peer = host.neighbour("vpn", 2);
    host.sh("iptables -A FORWARD -i vpn -j ACCEPT; iptables -A FORWARD -o vpn -j ACCEPT");
    host.load_nftables(
        "table ip vpn {
            chain classify { type filter hook prerouting priority mangle; iif vpn meta mark set 0x19d21; }
            chain translate { type nat hook postrouting priority srcnat; meta mark 0x19d21 masquerade; }
        }",
    );
    peer
}

fn connect_windows(host: &Host) -> Neighbour {
    let windows = host.neighbour("loopback0", 3);
    host.set_sysctl("ipv4/conf/loopback0/route_localnet", "1");
    windows.route_localhost_via(windows.gateway);
    windows
}

/// Saves the firewall as such a host's boot scripts would, and returns the script that loads it.
fn save_ruleset(host: &Host) -> String {
    // With the flush in the same transaction, connection tracking never stops.
    host.sh("{ echo flush ruleset; nft list ruleset; } > /run/nftables");
    host.sh("iptables-save > /run/v4; ip6tables-save > /run/v6");
    let nftables = "nft --file /run/nftables";
    let iptables = "iptables-restore /run/v4; ip6tables-restore /run/v6";
    match host.flavour() {
        Flavour::Nft if host.is_set_to_iptables() => iptables.to_owned(),
        Flavour::Nft => nftables.to_owned(),
        Flavour::Legacy => format!("{nftables}; {iptables}"),
    }
}

#[test]
fn an_uplink_on_which_the_first_release_set_route_localnet_stays_guarded() {
    let old = need!(OldHost::start(Host::options()));
    let host = &old.scene.host;
    host.set_sysctl("ipv4/conf/eth0/route_localnet", "1");
    host.outside().route_localhost_via(HOST_V4);
    host.install_ours();

    old.add_a_newcomer("newcomer");

    old.assert_converted();
    host.outside().assert_unreachable((LOCALHOST, PRIVATE_PORT));
}

#[test]
fn a_port_that_an_old_portmap_publishes_on_a_converted_host_is_noticed_and_mended() {
    let old = need!(OldHost::start(Host::options()));
    let host = &old.scene.host;
    host.install_ours();
    old.add_a_newcomer("newcomer");
    need!(host.install_release(Release::FIRST));
    let late = host.launch(Attachment::new(&dual_stack(), "late").port(9000, SERVED_PORT));
    host.install_ours();

    host.check_only(&late.attachment).unwrap_err();
    old.scene
        .without_a_gap("Repair", || host.sh("exec holdfast repair"));

    host.assert_works(&late);
    old.assert_converted();
}

#[test]
fn an_old_portmap_refuses_a_new_bridges_record_and_del_leaves_nothing() {
    let host = need!(Host::new());
    host.install_plugins(&need!(Release::FIRST.binaries()), &["portmap"]);
    let _container = host.container("web");
    let mut web = Attachment::new(&dual_stack(), "web").port(9000, SERVED_PORT);

    let refusal = host.add(&mut web).unwrap_err();

    assert_eq!((&*refusal.plugin, refusal.code), ("portmap", 5));
    host.del(&web).unwrap();
    host.assert_clean();
}

fn the_first_add_converts_the_host(options: HostOptions) {
    let old = need!(OldHost::start(options));
    let host = &old.scene.host;
    host.install_ours();

    let newcomer = old.add_a_newcomer("newcomer");

    old.assert_converted();
    host.del(&newcomer.attachment).unwrap();
    old.assert_del_leaves_nothing();
}

fn the_first_del_converts_the_host(options: HostOptions) {
    let old = need!(OldHost::start(options));
    let host = &old.scene.host;
    let leaving = host.launch(Attachment::nomad("leaving"));
    host.install_ours();

    old.scene
        .without_a_gap("DEL", || host.del(&leaving.attachment).unwrap());

    old.assert_converted();
    old.assert_del_leaves_nothing();
}

fn the_first_repair_converts_the_host(options: HostOptions) {
    let old = need!(OldHost::start(options));
    let host = &old.scene.host;
    // An admin chain of its own gives it a rule to lose that nobody else needs.
    let network = dual_stack().set("firewall", "iptablesAdminChainName", "OWN-ADMIN");
    let damaged = host.launch(Attachment::new(&network, "damaged"));
    host.sh("iptables -D CNI-FORWARD -m comment --comment 'CNI firewall plugin admin overrides' -j OWN-ADMIN");
    host.install_ours();

    old.scene
        .without_a_gap("Repair", || host.sh("exec holdfast repair"));

    old.assert_converted();
    host.check_only(&damaged.attachment).unwrap();
    host.del(&damaged.attachment).unwrap();
    old.assert_del_leaves_nothing();
}

fn a_host_whose_journals_were_lost_is_converted(options: HostOptions) {
    let old = need!(OldHost::start(options));
    old.scene.host.sh(&format!("rm -r {STATE_DIR}"));
    old.scene.host.install_ours();

    old.add_a_newcomer("newcomer");

    old.assert_converted();
}

fn a_ruleset_saved_before_the_upgrade_is_converted_again(options: HostOptions) {
    let old = need!(OldHost::start(options));
    let host = &old.scene.host;
    let load_saved_ruleset = save_ruleset(host);
    host.install_ours();
    let first = old.add_a_newcomer("first");
    host.del(&first.attachment).unwrap();

    host.sh(&load_saved_ruleset);
    let second = old.add_a_newcomer("second");

    old.assert_converted();
    host.del(&second.attachment).unwrap();
    old.assert_del_leaves_nothing();
}

/// The kernel takes a packet through the rules as they were when it came, but through the maps as
/// they are now. A long chain keeps nearly every packet between the two.
#[test]
fn a_packet_in_the_middle_of_the_old_rules_still_finds_its_port() {
    let scene = need!(Scene::start(HostOptions::default(), Release::FIRST));
    let host = &scene.host;
    let counters = "add rule ip holdfast slow counter\n".repeat(20_000);
    let jump = "insert rule ip holdfast published_ports jump slow";
    host.write(
        "/run/slow.nft",
        format!("add chain ip holdfast slow\n{counters}{jump}\n"),
    );
    host.sh("exec nft --file /run/slow.nft");
    host.install_ours();
    let refused = || host.sh("nstat --ignore --noupdate --zeros UdpNoPorts | awk '{print $2}'");
    let before = refused();

    thread::scope(|scope| {
        let conversion = scope.spawn(|| host.sh("exec holdfast repair"));
        host.outside().enter(|| {
            while !conversion.is_finished() {
                let new_flow = UdpSocket::bind("0.0.0.0:0").unwrap();
                new_flow.send_to(b"?", (HOST_V4, JOB_PORT)).unwrap();
            }
        });
    });

    assert_eq!(refused(), before, "datagrams reached the host itself");
    let rules = scene.rules();
    assert!(!rules.contains("map ports "), "{rules}");
}
