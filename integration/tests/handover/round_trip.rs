//! From the reference to Holdfast and back, on each kind of host and list.

use holdfast_integration::*;
use serde_json::json;

use crate::prober::{Probe, while_probing};
use crate::support::*;

fn dual_stack() -> Network {
    Network::bridged("net", &["10.1.0.0/24", "fd00:1::/64"])
        .at_version("1.0.0")
        .set("bridge", "hairpinMode", true)
}

/// One container starts on the reference and two on Holdfast, behind a FORWARD that drops.
fn there_and_back(options: HostOptions) {
    let host = need!(options.plugins(Plugins::Reference).start());
    host.set_sysctl("ipv6/conf/default/accept_dad", "0");
    host.drop_forwarding();
    host.add_nomad_admin_rule();
    for program in ["iptables", "ip6tables"] {
        host.sh(&format!(
            "{program} -N CNI-ADMIN; {program} -A CNI-ADMIN -o net -j ACCEPT"
        ));
    }
    let (outside, excluded) = (host.outside(), host.neighbour("excluded", 1));
    let job = host.launch_cached(Attachment::nomad("job").port(8080, SERVED_PORT));
    let inbound = outside.connect(Protocol::Tcp, (HOST_V4, 8080)).unwrap();
    let mut probes = vec![
        Probe::Reaches(outside, (HOST_V4, 8080).into(), "job"),
        Probe::Reaches(&host, (LOCALHOST, 8080).into(), "job"),
        Probe::IsMasqueraded(&job.container, host.outside_server(HOST_V4)),
        Probe::StaysOpen(&inbound),
    ];
    host.install_ours();
    let said = while_probing(&probes, || holdfast(&host, "adopt", 0));
    assert_eq!(said, "adopted nomad/job/eth0\nadopted 1 attachment\n");

    let web = on_port(&dual_stack(), "web", 8081).port_on(HOST_V4, 8082, SERVED_PORT);
    let web = host.launch_cached(web);
    let shut = json!(["!", "-s", excluded.ipv4]);
    let gated = dual_stack().set("portmap", "conditionsV4", shut);
    let gated = host.launch_cached(on_port(&gated, "gated", 8083));
    let outbound = web
        .container
        .connect(Protocol::Tcp, host.outside_server(HOST_V6));
    let outbound = outbound.unwrap();
    for address in [HOST_V4, HOST_V6] {
        probes.extend([
            Probe::Reaches(outside, (address, 8081).into(), "web"),
            Probe::Reaches(&web.container, (address, 8081).into(), "web"),
            Probe::IsMasqueraded(&web.container, host.outside_server(address)),
        ]);
    }
    probes.extend([
        Probe::Reaches(&host, (LOCALHOST, 8081).into(), "web"),
        Probe::Reaches(outside, (HOST_V4, 8082).into(), "web"),
        Probe::Reaches(outside, (HOST_V4, 8083).into(), "gated"),
        Probe::IsRefused(&excluded, (HOST_V4, 8083).into()),
        Probe::StaysOpen(&outbound),
    ]);
    need!(host.put_reference_back());
    let said = while_probing(&probes, || holdfast(&host, "hand-back", 0));
    assert_mentions(&said, &["handed back 3 attachments", "through net, nomad"]);
    host.assert_holdfast_has_left();
    for one in [&job, &web, &gated] {
        host.check(&one.attachment).unwrap();
        host.del(&one.attachment).unwrap();
    }
    let mut left = host.leftovers();
    left.links.retain(|link| link.starts_with("veth"));
    assert!(left.is_empty(), "{left:#?}");
}

#[test]
fn traffic_has_no_gap_on_nftables() {
    there_and_back(Host::options().backend(Backend::Nftables));
}

#[test]
fn traffic_has_no_gap_on_nftables_beside_iptables_legacy() {
    there_and_back(
        Host::options()
            .backend(Backend::Nftables)
            .flavour(Flavour::Legacy),
    );
}

#[test]
fn traffic_has_no_gap_on_iptables_nft() {
    there_and_back(Host::options().backend(Backend::IptablesNft));
}

#[test]
fn traffic_has_no_gap_on_iptables_legacy() {
    there_and_back(Host::options().backend(Backend::IptablesLegacy));
}

fn other_lists() -> [Network; 4] {
    let ptp = Network::routed("net", &[json!([{"subnet": "10.1.0.0/24"}])]);
    [
        ptp.clone().tuned().shaped(),
        ptp.routed_by_source(),
        Network::stacked("net", "macvlan", 9).tuned(),
        network().set("bridge", "macspoofchk", true),
    ]
}

#[track_caller]
fn assert_has(host: &Host, web: &Workload, outfit: &Outfit) {
    host.assert_outfit(&web.container, outfit);
    let (address, server) = (web.result().ipv4(), host.outside_server(HOST_V4));
    web.container
        .ask_from(address, Protocol::Tcp, server)
        .unwrap();
}

#[test]
fn a_container_on_any_list_is_unchanged_by_adoption_and_can_then_be_rebuilt() {
    for network in other_lists() {
        let host = need!(reference_host());
        let web = host.launch_cached(on_port(&network, "web", 8080));
        let outfit = host.outfit_of(&web.container);
        host.install_ours();
        holdfast(&host, "adopt", 0);
        assert_has(&host, &web, &outfit);

        host.flush_firewall();
        web.container.sh("exec ip link delete eth0");
        holdfast(&host, "repair", 0);
        assert_has(&host, &web, &outfit);
        host.del(&web.attachment).unwrap();
        host.assert_clean();
    }
}

#[test]
fn a_container_on_any_list_is_unchanged_by_hand_back_and_can_be_adopted_again() {
    for network in other_lists() {
        let host = need!(Host::new());
        let web = host.launch_cached(on_port(&network, "web", 8080));
        let outfit = host.outfit_of(&web.container);
        for _ in 0..2 {
            need!(host.put_reference_back());
            holdfast(&host, "hand-back", 0);
            host.assert_holdfast_has_left();
            assert!(!web.container.sh("exec ip link show").contains("holdfast"));
            assert_has(&host, &web, &outfit);
            // Nothing that is left may show it to be dead.
            assert_mentions(&holdfast(&host, "gc", 0), &["released 0"]);
            host.install_ours();
            assert_mentions(&holdfast(&host, "adopt", 0), &["adopted 1"]);
        }
        need!(host.put_reference_back());
        holdfast(&host, "hand-back", 0);
        // The reference's own CHECK fails over the routes that `sbr` has moved.
        if !network.0.to_string().contains("sbr") {
            host.check(&web.attachment).unwrap();
        }
        host.del(&web.attachment).unwrap();
        host.assert_clean();
    }
}
