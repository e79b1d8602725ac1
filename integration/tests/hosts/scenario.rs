//! What a seed means: a host, and what happens on it. Nothing here touches the kernel.

use std::fmt;

use holdfast_integration::{Debian, Flavour};

use crate::addresses::{Bystander, Family, HOST_PORTS};
use crate::networks::{Port, Settings, Workload};
use crate::owners::Habit;
use crate::parts::Part;
use crate::random::Random;

pub struct Scenario {
    pub debian: Debian,
    pub flavour: Flavour,
    /// Whether `HOLDFAST_BACKEND=nftables` is set.
    pub nftables_backend: bool,
    pub parts: Vec<Part>,
    pub networks: Vec<Settings>,
    pub steps: Vec<Step>,
    /// What its first containers do with their networks, where healing is tried.
    pub habits: [Habit; 3],
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Add(Workload),
    Del(Workload),
    Reload(Reload),
    /// Another program adds a rule to the `nat` table, while containers run.
    Nat(LateRule),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reload {
    /// Every rule is flushed, and the host's own are loaded again.
    Everything,
    /// `iptables-restore` loads the host's own iptables rules.
    Iptables,
    /// `nft flush ruleset`, and then the host's own nftables rules, as `nftables.service` does.
    Nftables,
    /// Every rule is saved, flushed and restored.
    Saved,
}

impl Reload {
    pub const ALL: [Self; 4] = [
        Self::Everything,
        Self::Iptables,
        Self::Nftables,
        Self::Saved,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LateRule {
    /// Traffic to the outside keeps its source, as when a tunnel comes up.
    ExemptFromMasquerade,
    /// Traffic from the outside keeps its destination.
    ExemptFromPorts,
    /// Every host port leads to the host's own server, ahead of the plugins' rules.
    DnatAhead,
    /// The same behind them, so that it gets only the ports that no container has.
    DnatBehind,
}

impl LateRule {
    pub const ALL: [Self; 4] = [
        Self::ExemptFromMasquerade,
        Self::ExemptFromPorts,
        Self::DnatAhead,
        Self::DnatBehind,
    ];
}

impl Scenario {
    pub fn from_seed(seed: u64) -> Self {
        let random = &mut Random::new(seed);
        let networks = Settings::draw(random);
        let (flavour, nftables_backend) = (random.pick(&Flavour::ALL), random.percent(25));
        let mut parts = Part::draw(random, seed);
        let mut steps = draw_steps(random, &networks);
        if nftables_backend {
            // Rules in iptables' `nat` table do not reach into another table.
            parts.retain(|part| !part.is_an_exemption());
        } else {
            let after_an_add = 1 + random.below(steps.len());
            steps.insert(after_an_add, Step::Nat(random.pick(&LateRule::ALL)));
        }
        Self {
            debian: random.pick(&Debian::ALL),
            flavour,
            nftables_backend,
            parts,
            networks,
            steps,
            habits: [(); 3].map(|()| random.pick(&Habit::ALL)),
        }
    }

    pub fn has(&self, part: Part) -> bool {
        self.parts.contains(&part)
    }

    /// The host has IPv6 if one of its networks has.
    pub fn families(&self) -> &'static [Family] {
        Family::list(self.networks.iter().any(|network| network.dual_stack))
    }

    pub fn bystanders(&self) -> Vec<Bystander> {
        let mut all: Vec<_> = self.parts.iter().filter_map(|p| p.bystander()).collect();
        all.dedup_by_key(|bystander| bystander.name);
        all
    }
}

fn draw_steps(random: &mut Random, networks: &[Settings]) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut living: Vec<Workload> = Vec::new();
    for index in 1..=3 + random.below(4) {
        let add_chance = [100, 65, 35, 0][living.len()];
        steps.push(if random.percent(add_chance) {
            let workload = draw_workload(random, format!("c{index}"), networks, &living);
            living.push(workload.clone());
            Step::Add(workload)
        } else if random.percent(40) {
            Step::Del(living.remove(random.below(living.len())))
        } else {
            Step::Reload(random.pick(&Reload::ALL))
        });
    }
    steps
}

/// It takes the lowest free address and any free port, so it meets whatever a DEL left behind.
fn draw_workload(
    random: &mut Random,
    name: String,
    networks: &[Settings],
    living: &[Workload],
) -> Workload {
    let network = random.pick(networks);
    let is_taken = |n| living.iter().any(|w| w.network == network && w.number == n);
    let mut free_ports = HOST_PORTS.to_vec();
    free_ports.retain(|&port| !living.iter().any(|workload| workload.publishes(port)));
    let port = random.pick(&free_ports);
    Workload {
        name,
        network,
        number: (2..u8::MAX).find(|&number| !is_taken(number)).unwrap(),
        port: random.percent(75).then(|| Port::draw(random, port)),
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Add(workload) => write!(f, "ADD {workload}"),
            Self::Del(workload) => write!(f, "DEL {}", workload.name),
            Self::Reload(reload) => write!(f, "reload {reload:?}"),
            Self::Nat(rule) => write!(f, "another program adds {rule:?}"),
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backend = match self.nftables_backend {
            true => "HOLDFAST_BACKEND=nftables",
            false => "the default back end",
        };
        writeln!(
            f,
            "  iptables-{} of Debian {:?}, {backend}",
            self.flavour.name(),
            self.debian
        )?;
        writeln!(f, "  parts {:?}", self.parts)?;
        writeln!(f, "  habits {:?}", self.habits)?;
        for network in &self.networks {
            writeln!(f, "  network {network}")?;
        }
        for (number, step) in (1..).zip(&self.steps) {
            writeln!(f, "  step {number}: {step}")?;
        }
        Ok(())
    }
}
