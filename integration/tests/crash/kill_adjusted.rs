//! The kill sweep for the other kinds of interface, and for all that later plugins do to one.

use holdfast_integration::*;
use serde_json::json;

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
            Self::Stacked(driver) => Network::stacked("net", driver, 1)
                .tuned()
                .routed_by_source(),
        };
        Attachment::new(&network, id)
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
    let answer = container.ask_from(address, Protocol::Tcp, host.outside_server(address));
    answer.expect("an answer from the outside");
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
    let host = Host::new().unwrap();
    let (mut container, mut victim) = (host.container("victim"), case.list.attachment("victim"));
    let untuned = container.sysctl("core/somaxconn");
    if case.work != Work::Add {
        victim = host.attach(victim);
    }
    if case.work == Work::RepairIntoEmptyNamespace {
        container = container.replace();
    }
    let outcome = run(&host, case.work, &mut victim, |call: &Call| {
        axe.launch(call)
    });
    axe.spared(outcome);

    if case.sequel == Sequel::Abandon {
        container.destroy();
        let container = host.container("successor");
        let successor = host.attach(case.list.attachment("successor"));
        host.del(&victim).unwrap();
        assert_has_traffic(&host, &container, &successor);
        host.del(&successor).unwrap();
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
    assert_eq!(container.ip("rule show").len(), 3, "the kernel's own rules");
    assert_eq!(container.sysctl("core/somaxconn"), untuned);
}

fn sweep_list(list: List) {
    let host = need!(Host::new());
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
