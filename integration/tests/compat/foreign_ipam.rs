//! Our interface plugins over the reference's `static` and `dhcp`.

use std::process::Stdio;

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

#[test]
fn static_addresses_routes_and_dns_are_applied_and_repaired() {
    let host = need!(Host::new());
    need!(host.install_foreign_ipam());
    host.outside().serve(80);
    let ipam = json!({
        "type": FOREIGN_IPAM,
        "addresses": [{"address": "10.1.0.7/24", "gateway": "10.1.0.254"}, {"address": "fd00:1::7/64"}],
        "routes": [{"dst": "198.51.100.0/24"}],
        "dns": {"nameservers": ["10.1.0.53"]},
    });
    let web = host.start_web(&ipv4_network().set("bridge", "ipam", ipam));
    let result = web.attachment.added();
    assert_eq!(result.gateways(), ["10.1.0.254", "fd00:1::1"].map(ip));
    assert_eq!(result.0["dns"]["nameservers"], json!(["10.1.0.53"]));

    host.assert_mends(&web, web.veth(), || drop(web.sh("ip link delete eth0")));
    assert_eq!(web.addresses("eth0"), ["10.1.0.7", "fd00:1::7"].map(ip));
    assert_eq!(web.ip("route show 198.51.100.0/24").len(), 1);
    assert_eq!(web.assert_reaches((OUTSIDE_V6, 80), "outside"), HOST_V6);
    host.outside().assert_reaches((HOST_V4, 8080), "web");
    host.assert_removes(&[&web]);
}

#[test]
fn static_gets_the_runtimes_capability_and_arguments() {
    let host = need!(Host::new());
    need!(host.install_foreign_ipam());
    let settings = json!({"ipam": {"type": FOREIGN_IPAM}, "capabilities.ips": true});
    let network = ipv4_network().with("bridge", settings);
    let a = host.start(Attachment::new(&network, "a").capability("ips", json!(["10.1.0.7/24"])));
    let b = Attachment::new(&network, "b").arg("IgnoreUnknown=1;IP=10.1.0.8/24;GATEWAY=10.1.0.1");
    let b = host.start(b);
    assert_eq!(a.assert_reaches((ip("10.1.0.8"), 80), "b"), ip("10.1.0.7"));
    host.assert_removes(&[&a, &b]);
}

#[test]
fn an_ipams_failure_keeps_its_code_and_leaves_no_link() {
    let host = need!(Host::new());
    let script = r#"[ $CNI_COMMAND = DEL ] && exit
                    echo '{"code": 11, "msg": "the pool is busy"}'; exit 1"#;
    host.install_script("busy", script);
    let network = ipv4_network().set("bridge", "ipam.type", "busy");
    let web = host.container("web");
    let failure = host.add(&mut Attachment::new(&network, "web")).unwrap_err();
    assert_eq!(failure.code, 11);
    failure.assert_mentions(&["the pool is busy"]);
    assert_eq!(web.link("eth0"), None);
    host.assert_clean();

    let status = host.status(&network.at_version("1.1.0")).unwrap_err();
    status.assert_mentions(&["the pool is busy"]);
}

/// A DHCP server with one address to give, and the daemon that asks it for the plugin.
fn start_dhcp(host: &Host) -> Result<[Daemon; 2], Missing> {
    host.install_reference(&["dhcp"])?;
    let busybox = tools::BUSYBOX.get()?;
    host.sh("ip link add net address 02:00:00:00:bb:01 up type bridge
             ip address add 10.1.0.1/24 dev net
             touch /run/udhcpd.leases");
    let configuration = "interface net\nstart 10.1.0.50\nend 10.1.0.50\nmax_leases 1\n\
        lease_file /run/udhcpd.leases\npidfile /run/udhcpd.pid\n\
        option subnet 255.255.255.0\noption router 10.1.0.1\n";
    host.write("/run/udhcpd.conf", configuration);
    let mut server = host.command(busybox.program("busybox"));
    server.args(["udhcpd", "-f", "-a", "1", "/run/udhcpd.conf"]);
    let mut client = host.command(format!("{CNI_PATH}/dhcp"));
    client.arg("daemon");
    let daemons = [server, client].map(|mut c| Daemon::start(c.stderr(Stdio::null())));
    wait_until("both DHCP daemons", || {
        let ready = "test -S /run/cni/dhcp.sock; grep -q :0043 /proc/self/net/udp";
        host.try_sh(ready).status.success()
    });
    Ok(daemons)
}

#[test]
fn a_dhcp_lease_is_taken_over_the_new_link_and_released_over_it() {
    let host = need!(Host::new());
    let _daemons = need!(start_dhcp(&host));
    let network = ipv4_network().set("bridge", "ipam", json!({"type": "dhcp"}));
    let web = host.start_web(&network);
    assert_eq!(web.ipv4(), ip("10.1.0.50"));
    host.assert_restores(&web, "10.1.0.50", "ip address flush eth0");
    host.outside().assert_reaches((HOST_V4, 8080), "web");

    host.sh("nft 'table bridge witness { counter releases {}; chain in {
        type filter hook prerouting priority 0; udp dport 67 counter name releases; }; }'");
    host.del(&web.attachment).unwrap();
    host.assert_clean();
    let releases = host.sh("nft list counter bridge witness releases");
    assert!(!releases.contains("packets 0"), "no release was sent");
}

#[test]
fn a_macvlan_gets_a_dhcp_lease_and_keeps_it_through_a_repeat_and_a_repair() {
    let host = need!(Host::new());
    let _daemons = need!(start_dhcp(&host));
    host.sh("ip link add lan.far master net up type veth peer name lan.0; ip link set lan.0 up");
    let network = Network::stacked("net", "macvlan", 1).with(
        "macvlan",
        json!({"master": "lan.0", "ipam": {"type": "dhcp"}}),
    );
    let web = host.start_on(&network, "web");
    assert_eq!(web.ipv4(), ip("10.1.0.50"));
    assert_eq!(
        host.attach(web.attachment.clone()).added(),
        web.attachment.added()
    );
    host.assert_mends(&web, "eth0", || drop(web.sh("ip link delete eth0")));
    host.assert_reaches((web.ipv4(), 80), "web");
    host.assert_removes(&[&web]);
    assert_eq!(web.link("eth0"), None);
}
