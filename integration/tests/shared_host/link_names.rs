//! Other programs see the alternative names on our links.

use std::net::Ipv4Addr;

use holdfast_integration::daemons::Daemon;
use holdfast_integration::tools::Package;
use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

const SYSTEMD: Package = Package::debian(&["systemd", "libsystemd-shared"], &[]);

/// It takes every Ethernet link whose name does not say that it is another program's.
fn start_networkd(host: &Host) -> Result<Daemon, Missing> {
    is_real_root()?;
    let root = SYSTEMD.unpack()?;
    host.detach_etc();
    host.write(
        "/run/systemd/network/10-wired.network",
        "[Match]\nType=ether bridge\nName=!veth* net* eth0\n[Network]\nAddress=198.18.0.1/24\nConfigureWithoutCarrier=yes\n",
    );
    // With /sys read-only it does not wait for udev.
    let script = format!(
        "grep -q ^systemd-network: /etc/passwd || echo systemd-network:x:998:998::/:/bin/false >> /etc/passwd
         rm -rf /etc/systemd/network; mount -o remount,bind,ro /sys
         cd '{}'; libraries=$(echo $PWD/usr/lib/*-linux-gnu)
         LD_LIBRARY_PATH=$libraries:$libraries/systemd exec lib/systemd/systemd-networkd",
        root.display()
    );
    let mut command = host.command("unshare");
    Ok(Daemon::start(
        command
            .args(["--mount", "sh", "-ec", &script])
            .stderr(std::process::Stdio::null()),
    ))
}

#[test]
fn systemd_networkd_leaves_our_links_alone() {
    let host = need!(Host::new());
    let before = host.launch(web_on(&ipv4()));
    let _networkd = need!(start_networkd(&host));
    let after = host.launch(Attachment::new(&ipv4(), "after").port(8081, SERVED_PORT));

    // It deals with links in the order in which they came.
    host.sh("exec ip link add lan0 type veth peer name veth-lan0");
    wait_until("networkd to take a link", || {
        !host.addresses("lan0").is_empty()
    });

    assert_eq!(host.addresses("net"), before.result().gateways());
    for workload in [before, after] {
        let veth = host.link(workload.result().host_veth()).unwrap();
        assert_eq!(veth["master"], "net");
        host.assert_works(&workload);
    }
}

fn ranges_of(subnets: impl Iterator<Item = String>) -> Network {
    let subnets = Vec::from_iter(subnets);
    let subnets = Vec::from_iter(subnets.iter().map(String::as_str));
    Network::bridged("net", &subnets).at_version("1.0.0")
}

fn fifty_ranges() -> Network {
    ranges_of((0..50).map(|number| format!("10.1.{number}.0/30")))
}

/// The C library cannot list a link whose names outgrow a page, nor any after it.
#[track_caller]
fn assert_links_can_be_listed(node: &Node) {
    for link in node.ip("link show") {
        let names = link["altnames"].as_array().into_iter().flatten();
        let bytes: usize = names.map(|name| name.to_string().len()).sum();
        assert!(bytes < 1024, "{link}");
    }
    node.sh("exec timeout 10 hostname -I");
}

#[test]
fn a_container_with_many_addresses_keeps_no_program_from_listing_links() {
    let long =
        (0..32).map(|number| format!("fd11:2222:3333:4444:5555:6666:77{number:02}:8880/124"));
    for network in [fifty_ranges(), ranges_of(long)] {
        let host = need!(Host::new());
        let web = host.launch(Attachment::new(&network, "web"));

        assert_links_can_be_listed(&host);
        let last = *web.result().addresses().last().unwrap();
        host.assert_reaches((last, SERVED_PORT), "web");
        host.check_only(&web.attachment).unwrap();
        host.del(&web.attachment).unwrap();
        host.assert_clean();
    }
}

#[test]
fn an_address_that_has_no_name_goes_to_no_other_when_every_file_is_lost() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::new(&fifty_ranges(), "web"));
    host.sh("exec rm -r /var/lib/cni /run/holdfast");

    let _other = host.container("other");
    let mut other = Attachment::new(&ranges_of(["10.1.49.0/30".into()].into_iter()), "other");
    host.add(&mut other)
        .unwrap_err()
        .assert_mentions(&["no IP addresses"]);

    let again = host.attach(web.attachment.clone());
    assert_eq!(again.added().addresses(), web.result().addresses());
}

fn fixed(count: u32) -> Value {
    let address = |number: u32| {
        let address = Ipv4Addr::from(0x0a01_0002 + number);
        json!({"address": format!("{address}/16"), "gateway": "10.1.0.1"})
    };
    json!({"type": "static", "addresses": Vec::from_iter((0..count).map(address))})
}

#[test]
fn a_container_may_have_two_thousand_static_addresses_and_then_fewer() {
    let stacked = Network::stacked("net", "macvlan", 1);
    for (network, plugin) in [(ipv4(), "bridge"), (stacked, "macvlan")] {
        let host = need!(Host::new());
        let with =
            |count| Attachment::new(&network.clone().set(plugin, "ipam", fixed(count)), "web");
        let web = host.launch(with(2000));
        assert_eq!(web.container.addresses("eth0").len(), 2000);
        assert_links_can_be_listed(&host);
        assert_links_can_be_listed(&web.container);
        host.check_only(&web.attachment).unwrap();

        let fewer = host.attach(with(20));

        assert_eq!(web.container.addresses("eth0"), fewer.added().addresses());
        host.del(&fewer).unwrap();
        host.assert_clean();
    }
}
