//! The rest of the host is left alone: on random hosts, Holdfast passes and stops the same
//! packets as the reference plugins.
//!
//! A seed gives a [`scenario`]: the [`parts`] of a host, its [`networks`] and a few steps. Two
//! [`testbed`]s take those steps, one with each set of plugins. After every step both send the
//! same [`probes`], and the answers may differ only as [`allowed`] says.
//!
//! `HOLDFAST_HOSTS` is the number of seeds, and `HOLDFAST_SEED` is the first.

mod addresses;
mod allowed;
mod client;
mod compare;
mod networks;
mod owners;
mod parts;
mod probes;
mod random;
mod rules;
mod run;
mod scenario;
mod state;
mod testbed;
mod why;

use std::collections::BTreeSet;
use std::ops::Range;
use std::{env, fs};

use holdfast_integration::{Debian, Flavour, Host, Plugins, need, tools};

use parts::Part;
use scenario::{LateRule, Reload, Scenario, Step};

const DEFAULT_HOSTS: u64 = 24;

fn seeds() -> Range<u64> {
    let number = |name| {
        let parsed = env::var(name).ok()?.parse();
        Some(parsed.unwrap_or_else(|error| panic!("{name}: {error}")))
    };
    let first = number("HOLDFAST_SEED").unwrap_or(0);
    first..first + number("HOLDFAST_HOSTS").unwrap_or(DEFAULT_HOSTS)
}

#[test]
fn random_hosts_pass_the_same_packets_as_under_the_reference() {
    need!(Host::options().plugins(Plugins::Reference).start());
    need!(Host::new());
    need!(testbed::has_br_netfilter());

    let report = run::all(seeds(), compare::run);
    assert!(report.failures.is_empty(), "{}", report.failing_seeds());

    // Hosts on which nothing works would agree too. One host alone may be that closed.
    let totals = report.totals;
    if totals.hosts >= DEFAULT_HOSTS {
        let percent = 100 * totals.answered / totals.probes;
        assert!((20..=80).contains(&percent), "{percent}% were answered");
    }
}

#[test]
fn healing_overrides_no_owner_on_random_hosts() {
    need!(Host::new());
    need!(testbed::has_br_netfilter());

    let report = run::all(seeds(), owners::run);
    assert!(report.failures.is_empty(), "{}", report.failing_seeds());
}

#[test]
fn the_default_seeds_have_every_part_and_every_kind_of_step() {
    let scenarios: Vec<_> = (0..DEFAULT_HOSTS).map(Scenario::from_seed).collect();
    let parts: BTreeSet<_> = scenarios.iter().flat_map(|s| s.parts.clone()).collect();
    assert_eq!(parts, BTreeSet::from_iter(Part::all()));
    for debian in Debian::ALL {
        let is_on_it = |one: &Scenario| {
            (one.debian, one.flavour, one.nftables_backend) == (debian, Flavour::Nft, false)
        };
        assert!(scenarios.iter().any(is_on_it), "no {debian:?}");
    }
    let habits = scenarios
        .iter()
        .flat_map(|one| one.habits.iter().take(owners::adds(one).count()));
    assert_eq!(
        BTreeSet::from_iter(habits.copied()),
        owners::Habit::ALL.into()
    );
    let (reloads, rules) = (Reload::ALL.map(Step::Reload), LateRule::ALL.map(Step::Nat));
    for wanted in reloads.iter().chain(&rules) {
        let mut steps = scenarios.iter().flat_map(|scenario| &scenario.steps);
        assert!(steps.any(|step| step == wanted), "no step {wanted}");
    }
}

#[test]
fn every_allowed_difference_is_in_the_migration_page() {
    let page = fs::read_to_string(tools::workspace().join("docs/migration.md")).unwrap();
    for allowed::Allowed { topic, .. } in allowed::ALL {
        assert!(page.contains(&format!("\n| {topic} |")), "no row {topic:?}");
    }
}
