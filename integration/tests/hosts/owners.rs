//! Healing overrides nobody. On two like hosts, containers rearrange their networks, a foreign plugin adds
//! rules inside, and the operator drops some traffic. One host is then damaged and healed, again and again,
//! and must pass and stop the same packets as the other.

use std::process::Stdio;

use holdfast_integration::daemons::Daemon;
use holdfast_integration::{BIN_DIR, Call, Host, Plugins, wait_until};

use crate::addresses::INTERNET;
use crate::compare;
use crate::networks::Workload;
use crate::run::Totals;
use crate::scenario::{Reload, Scenario, Step};
use crate::state::State;
use crate::testbed::Testbed;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Habit {
    /// Its default routes led into a tunnel, which has dropped.
    Vpn,
    TurnsIpv6Off,
    HandsItsLinkToAGuest,
    /// A foreign plugin redirects its inbound TCP.
    Meshed,
}

impl Habit {
    pub const ALL: [Self; 4] = [
        Self::Vpn,
        Self::TurnsIpv6Off,
        Self::HandsItsLinkToAGuest,
        Self::Meshed,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Healer {
    Watch,
    Repair,
    Check,
}

/// The steps that start its first containers.
pub fn adds(scenario: &Scenario) -> impl Iterator<Item = (&Step, &Workload)> {
    let steps = scenario
        .steps
        .iter()
        .filter(|step| !matches!(step, Step::Nat(_)));
    steps.map_while(|step| match step {
        Step::Add(workload) => Some((step, workload)),
        _ => None,
    })
}

pub fn run(scenario: &Scenario, totals: &mut Totals) -> Result<(), String> {
    let [mut untouched, mut healed] = [(); 2].map(|()| Testbed::start(scenario, Plugins::Ours));
    let mut state = State::new(scenario);
    let containers = Vec::from_iter(adds(scenario).zip(scenario.habits));
    for &((step, workload), habit) in &containers {
        for testbed in [&mut untouched, &mut healed] {
            testbed
                .add_with(workload, habit)
                .map_err(|error| error.to_string())?;
        }
        state.take(step);
    }
    load_the_operators_drop(untouched.host(), scenario);

    let mut faults = Vec::new();
    for healer in [Healer::Watch, Healer::Repair, Healer::Check] {
        healed
            .take(&Step::Reload(Reload::Everything))
            .map_err(|error| error.to_string())?;
        load_the_operators_drop(healed.host(), scenario);
        let meshed = containers
            .iter()
            .filter(|(_, habit)| *habit == Habit::Meshed);
        let meshed = Vec::from_iter(meshed.map(|((_, workload), _)| *workload));
        for workload in &meshed {
            // Only a runtime can say where a new namespace is.
            healed.take_interface(workload, healer == Healer::Check);
        }
        heal(&healed, healer);
        meshed
            .iter()
            .for_each(|workload| healed.route_localhost(workload));

        totals.steps += 1;
        let differences =
            compare::differences([&mut untouched, &mut healed], &state, |_, _| None, totals);
        faults.extend(
            differences
                .iter()
                .map(|one| format!("\n    after {healer:?}: {one}")),
        );
    }
    if faults.is_empty() {
        return Ok(());
    }
    Err(format!(
        "against a host that needed no healing:{}",
        faults.concat()
    ))
}

/// The first network's containers may not reach the Internet.
fn load_the_operators_drop(host: &Host, scenario: &Scenario) {
    let network = scenario.networks[0];
    for &family in network.families() {
        let (from, to) = (network.subnet.prefix(family), INTERNET.neighbour(family));
        host.sh(&format!(
            "exec {} -I FORWARD -s {from} -d {to} -j DROP",
            family.iptables()
        ));
    }
}

fn heal(testbed: &Testbed, healer: Healer) {
    let host = testbed.host();
    // Nomad's CHECK goes on past what a container has changed.
    let check = |repair: &str| {
        let as_nomad = |call: &Call| {
            (call.clone().with_env("HOLDFAST_REPAIR", repair))
                .with_env("CNI_ARGS", "IgnoreUnknown=1;NOMAD_ALLOC_ID=a")
                .output()
        };
        (testbed.attachments()).try_for_each(|one| host.check_with(one, as_nomad))
    };
    match healer {
        Healer::Repair => drop(host.try_sh("exec holdfast repair")),
        Healer::Watch => {
            let mut watch = host.command(format!("{BIN_DIR}/holdfast"));
            let _watch = Daemon::start(watch.arg("watch").stderr(Stdio::null()));
            wait_until("watch to heal", || check("never").is_ok());
        }
        Healer::Check => check("always").unwrap(),
    }
}
