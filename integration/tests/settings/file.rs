//! The settings file changes a list from outside, for the containers that come after it.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

const SMALL_MTU: &str = "[networks.nomad.bridge]\nmtu = 1400\n";

/// Of the container's end and of the host's.
fn mtus(host: &Host, workload: &Workload) -> [u64; 2] {
    let inside = workload.container.link("eth0");
    let outside = host.link(workload.result().host_veth());
    [inside, outside].map(|link| link.unwrap()["mtu"].as_u64().unwrap())
}

fn uses_our_tables(host: &Host) -> bool {
    host.sh("exec nft list tables").contains("holdfast")
}

#[test]
fn nomads_built_in_list_gets_the_keys_of_the_file_in_etc() {
    let host = need!(Host::new());
    host.unset_env("HOLDFAST_CONFIG");
    host.detach_etc();
    host.write(
        "/etc/holdfast/config.toml",
        "\u{feff}Backend = \"iptables\"\r\n\
         [networks.nomad.bridge]\r\nMTU = 1400\r\nhairpinmode = true\r\n\
         [networks.nomad.host-local]\r\nranges = [[{subnet = \"10.7.0.0/24\"}]]\r\n\
         [networks.\"*\".firewall]\r\nallowPublishedPorts = true\r\n",
    );
    host.drop_forwarding();

    let job = host.launch(Attachment::nomad("job").port(8080, SERVED_PORT));

    assert_eq!(mtus(&host, &job), [1400; 2]);
    assert_eq!(job.result().ipv4().to_string(), "10.7.0.2");
    assert!(!uses_our_tables(&host));
    host.assert_works(&job);
    job.container.assert_reaches((HOST_V4, 8080), "job");
    host.check_only(&job.attachment).unwrap();
    host.del(&job.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn plugins_inside_checkpoint_get_their_keys() {
    let host = need!(Host::new());
    host.write(
        SETTINGS_FILE,
        "networks.net.bridge.mtu = 1400\nnetworks.net.checkpoint.repair = true",
    );

    let web = host.launch(web_on(&dual_stack().inside_checkpoint()));

    assert_eq!(mtus(&host, &web), [1400; 2]);
    host.flush_firewall();
    host.check(&web.attachment).unwrap();
    host.assert_works(&web);
}

#[test]
fn our_ipam_plugins_get_their_keys_beneath_a_foreign_plugin() {
    let host = need!(Host::new());
    need!(host.install_reference(&["bridge"]));
    host.write(
        SETTINGS_FILE,
        "networks.net.host-local.ranges = [[{subnet = '10.7.0.0/24'}]]
         networks.net.static.addresses = [{address = '10.7.0.99/24'}]",
    );
    for (ipam, expected) in [("host-local", "10.7.0.2"), ("static", "10.7.0.99")] {
        let bridge = json!({"type": "bridge", "bridge": "net", "ipam": {"type": ipam}});
        let network = Network::new("net", "1.0.0", [bridge]);

        let web = host.launch(Attachment::new(&network, ipam));

        assert_eq!(web.result().ipv4().to_string(), expected);
        host.check(&web.attachment).unwrap();
        host.del(&web.attachment).unwrap();
        host.assert_clean();
    }
}

#[test]
fn the_plugins_and_the_command_agree_on_the_state_directory() {
    let host = need!(Host::new());
    host.write(SETTINGS_FILE, "state_dir = '/var/lib/elsewhere'");

    let _web = host.launch(web_on(&dual_stack()));

    assert!(host.journals().is_empty() && !host.files("/var/lib/elsewhere").is_empty());
    assert!(host.sh("exec holdfast ls").contains("web"));
}

#[test]
fn running_containers_keep_what_their_add_gave_them() {
    let host = need!(Host::new());
    let before = host.launch(Attachment::nomad("before").port(8080, SERVED_PORT));
    host.write(SETTINGS_FILE, SMALL_MTU);
    let after = host.launch(Attachment::nomad("after").port(8081, SERVED_PORT));

    for file in [
        SMALL_MTU,
        "",
        "[networks.nomad.bridge]\nbridge = 'other'\nmtu = 1300",
    ] {
        host.write(SETTINGS_FILE, file);
        for (job, mtu) in [(&before, 1500), (&after, 1400)] {
            host.check_only(&job.attachment).expect(file);
            job.container.sh("exec ip link delete eth0");
            host.check(&job.attachment).expect(file);
            assert_eq!(mtus(&host, job), [mtu; 2], "{file}");
            host.assert_works(job);
        }
    }
    for job in [before, after] {
        host.del(&job.attachment).unwrap();
    }
    host.assert_clean();
}

/// Keys that would each cut a container off, or leak its lease, if it were wrongly held to them.
const ELSEWHERE: &str = "[networks.nomad.bridge]
    mtu = 1400
    bridge = 'other'
    ipam.dataDir = '/var/lib/cni/networks/other'";

#[test]
fn a_container_of_the_reference_is_not_held_to_keys_that_it_never_had() {
    let host = need!(Host::options().plugins(Plugins::Reference).start());
    let [checked, deleted] = [("checked", 8080), ("deleted", 8081)]
        .map(|(id, port)| host.launch(Attachment::nomad(id).port(port, SERVED_PORT)));
    host.install_ours();

    for file in [ELSEWHERE, SMALL_MTU] {
        host.write(SETTINGS_FILE, file);
        host.check_only(&checked.attachment).expect(file);
    }
    host.check_and_repair(&checked.attachment).unwrap();

    assert_eq!(mtus(&host, &checked), [1500; 2]);
    host.assert_works(&checked);
    host.write(SETTINGS_FILE, ELSEWHERE);
    for job in [checked, deleted] {
        host.del(&job.attachment).unwrap();
    }
    host.assert_clean();
}

#[test]
fn a_container_that_has_lost_its_journal_keeps_the_keys_that_it_had() {
    let host = need!(Host::new());
    let file = format!("{ELSEWHERE}\n[networks.nomad.firewall]\nallowPublishedPorts = true");
    host.write(SETTINGS_FILE, file);
    let job = host.launch(Attachment::nomad("job").port(8080, SERVED_PORT));
    lose_the_journal(&host);
    host.flush_firewall();
    host.drop_forwarding();

    host.check(&job.attachment).unwrap();

    assert_eq!(mtus(&host, &job), [1400; 2]);
    host.assert_works(&job);
    lose_the_journal(&host);
    host.del(&job.attachment).unwrap();
    host.assert_clean();
}
