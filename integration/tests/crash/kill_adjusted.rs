//! The kill sweep for the other kinds of interface, and for all that later plugins do to one.

use holdfast_integration::daemons::Daemon;
use holdfast_integration::dhcp::Dnsmasq;
use holdfast_integration::*;
use serde_json::{Value, json};

use crate::kill::{SEQUELS, Sequel};
use crate::scene::repairing;
use crate::sweep::{Axe, sweep_by_plainness};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Work {
    Add,
    Del,
    RepairIntoEmptyNamespace,
}

#[derive(Clone, Copy, Debug)]
enum List {
    Ptp,
    /// With no `sbr`.
    StaticInsideCheckpoint,
    Stacked(&'static str),
    /// With no adjustments, but for a VLAN, which is in a VRF.
    Standalone(&'static str),
    Leased,
}

#[derive(Debug)]
struct Case {
    list: List,
    work: Work,
    sequel: Sequel,
}

impl List {
    /// It has one address to give, so that a stranded one shows.
    fn attachment(self, id: &str) -> Attachment {
        let ptp = Network::routed("net", &[json!([{"subnet": "10.1.0.0/30"}])]);
        let fixed = json!([{"address": "10.1.0.2/24", "gateway": "10.1.0.1"}]);
        let network = match self {
            Self::Ptp => ptp.tuned().shaped().routed_by_source(),
            Self::StaticInsideCheckpoint => {
                let ptp = ptp.set("ptp", "ipam.type", "static");
                let ptp = ptp.set("ptp", "ipam.addresses", fixed);
                ptp.tuned().shaped().inside_checkpoint()
            }
            Self::Standalone("vlan") => Network::standalone("vlan", 1).in_vrf(),
            Self::Standalone(kind) => Network::standalone(kind, 1),
            Self::Leased => Network::leased(),
            Self::Stacked(driver) => Network::stacked("net", driver, 1)
                .tuned()
                .routed_by_source(),
        };
        Attachment::new(&network, id)
    }

    /// A host with all that it needs.
    fn host(self) -> Result<(Host, Option<(Dnsmasq, Daemon)>), Missing> {
        let host = Host::new()?;
        host.equip(&self.attachment("any").network);
        let start = || {
            Ok((
                Dnsmasq::start(
                    &host,
                    &[
                        "--dhcp-range=192.0.2.100,192.0.2.101,2m",
                        "--dhcp-sequential-ip",
                    ],
                )?,
                host.start_dhcp_daemon(&[]),
            ))
        };
        let daemons = matches!(self, Self::Leased).then(start).transpose()?;
        Ok((host, daemons))
    }
}

/// Without its MAC, which is chance.
fn outfit(host: &Host, container: &Container) -> Outfit {
    let mut outfit = host.outfit_of(container);
    outfit.retain(|fact| !fact.starts_with("/address"));
    outfit
}

#[track_caller]
fn assert_has_traffic(host: &Host, container: &Container, attachment: &Attachment) {
    let address = attachment.added().ipv4();
    let network = &attachment.network;
    if network.has("vrf") {
        container.serve(SERVED_PORT);
        // Only a socket that is bound to the VRF could answer a datagram.
        let answer = host.outside().tcp((address, SERVED_PORT)).unwrap();
        assert_eq!(answer.server, container.name());
    } else if !network.has("tap") && !network.has("dummy") {
        let answer = container.ask_from(address, Protocol::Tcp, host.outside_server(address));
        answer.expect("an answer from the outside");
    }
    host.check_only(attachment).unwrap();
}

fn run(
    host: &Host,
    work: Work,
    victim: &mut Attachment,
    mut launch: impl Launcher,
) -> Result<(), CniError> {
    match work {
        Work::Add => host.add_with(victim, launch).map(drop),
        Work::Del => host.del_with(victim, launch),
        Work::RepairIntoEmptyNamespace => {
            host.check_with(victim, |call: &Call| launch(&repairing(call)))
        }
    }
}

/// `expected` is what a container has when no call was killed.
fn trial(case: &Case, expected: &Outfit, axe: &mut Axe) {
    let (host, _daemons) = case.list.host().unwrap();
    let (mut container, mut victim) = (host.container("victim"), case.list.attachment("victim"));
    let host_has_device = victim.network.has("host-device");
    let untuned = container.sysctl("core/somaxconn");
    if case.work != Work::Add {
        victim = host.attach(victim);
    }
    if case.work == Work::RepairIntoEmptyNamespace {
        if host_has_device {
            host.take_interface(&container);
        }
        container = container.replace();
    }
    let outcome = run(&host, case.work, &mut victim, |call: &Call| {
        axe.launch(call)
    });
    axe.spared(outcome);

    let assert_device_is_back = || {
        if host_has_device {
            let link = host.link(DEVICE).expect("the device");
            assert_eq!(link["ifalias"], Value::Null);
        }
    };
    if case.sequel == Sequel::Abandon {
        if host_has_device && container.link(DEVICE).is_some() {
            container.sh("exec ip link set lan name eth0");
        }
        if host_has_device && container.link("eth0").is_some() {
            host.take_interface(&container);
        }
        container.destroy();
        let container = host.container("successor");
        let successor = host.attach(case.list.attachment("successor"));
        host.del(&victim).unwrap();
        assert_has_traffic(&host, &container, &successor);
        host.del(&successor).unwrap();
        assert_device_is_back();
        return host.assert_clean();
    }
    let next = match (case.sequel, case.work) {
        (Sequel::Reverse, Work::Del) => Work::Add,
        (Sequel::Reverse, _) => Work::Del,
        (_, same) => same,
    };
    run(&host, next, &mut victim, Call::output).unwrap();
    if next != Work::Del {
        assert_eq!(&outfit(&host, &container), expected);
        assert_has_traffic(&host, &container, &victim);
        host.del(&victim).unwrap();
    }
    host.assert_clean();
    assert!(
        container
            .ip("link show")
            .iter()
            .all(|link| link["link_type"] != "ether")
    );
    assert_device_is_back();
    // The first VRF of a namespace brings a rule that stays.
    let rules = container.sh("exec ip rule show");
    assert_eq!(
        rules
            .lines()
            .filter(|rule| !rule.contains("l3mdev"))
            .count(),
        3,
        "the kernel's own rules"
    );
    assert_eq!(container.sysctl("core/somaxconn"), untuned);
}

fn sweep_list(list: List) {
    let (host, _daemons) = need!(list.host());
    let victim = host.launch(list.attachment("victim"));
    let expected = outfit(&host, &victim.container);
    let mut cases = Vec::new();
    for work in [Work::Add, Work::Del, Work::RepairIntoEmptyNamespace] {
        cases.extend(SEQUELS.map(|sequel| Case { list, work, sequel }));
    }
    let is_plain =
        |case: &Case| case.work != Work::RepairIntoEmptyNamespace && case.sequel == Sequel::Retry;
    sweep_by_plainness(cases, is_plain, |case, axe| trial(case, &expected, axe));
}

#[test]
fn a_killed_call_on_an_adjusted_ptp_ends_right() {
    sweep_list(List::Ptp);
}

#[test]
fn a_killed_call_with_static_inside_checkpoint_ends_right() {
    sweep_list(List::StaticInsideCheckpoint);
}

#[test]
fn a_killed_call_on_a_macvlan_ends_right() {
    sweep_list(List::Stacked("macvlan"));
}

#[test]
fn a_killed_call_on_an_ipvlan_ends_right() {
    if need!(Host::new()).has_links("ipvlan") {
        sweep_list(List::Stacked("ipvlan"));
    }
}

#[test]
fn a_killed_call_on_a_hosts_device_ends_right() {
    sweep_list(List::Standalone("host-device"));
}

#[test]
fn a_killed_call_on_a_tap_ends_right() {
    sweep_list(List::Standalone("tap"));
}

#[test]
fn a_killed_call_with_dhcp_ends_right() {
    sweep_list(List::Leased);
}

#[test]
fn a_killed_call_on_a_dummy_or_on_a_vlan_in_a_vrf_ends_right() {
    let host = need!(Host::new());
    if ["dummy", "vlan", "vrf"].map(|kind| host.has_links(kind)) == [true; 3] {
        sweep_list(List::Standalone("dummy"));
        sweep_list(List::Standalone("vlan"));
    }
}
