//! SIGKILL before each change that a verb makes. Whatever the runtime does next ends right.

use holdfast_integration::{
    Attachment, Backend, Call, CniError, Connection, HOST_V4, Host, Launcher, Leftovers, Network,
    Protocol, need,
};

use crate::scene::{
    Chain, Guest, Job, assert_no_address_twice, assert_no_rule_twice, forward_only_by_rule,
    repairing, serve_outside,
};
use crate::sweep::{Aim, Axe, is_full, sweep_by_plainness};

/// The victim's, and also that of whoever came before it and comes after.
const PORT: u16 = 8080;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Work {
    Add,
    Del,
    RepairAfterFlush,
    RepairIntoEmptyNamespace,
    /// An ADD that needs the address and the port of a dead container.
    Reclaim,
    /// A GC whose list lacks one live container and one dead one.
    Gc,
}

/// What follows the kill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sequel {
    Retry,
    /// DEL, or ADD if it was a DEL that was killed.
    Reverse,
    /// The container dies, and its DEL comes only after its successor has started.
    Abandon,
}

pub const SEQUELS: [Sequel; 3] = [Sequel::Retry, Sequel::Reverse, Sequel::Abandon];

#[derive(Clone, Copy, Debug)]
struct Case {
    work: Work,
    backend: Backend,
    chain: Chain,
    /// A busy host has two other containers and drops what no rule forwards.
    is_busy: bool,
    sequel: Sequel,
}

/// A host on which there is one address for the victim and its successor to share.
struct Stage {
    host: Host,
    network: Network,
    bystanders: Vec<(Guest, Connection)>,
    /// What the bystanders hold.
    baseline: Leftovers,
    /// The dead whose DEL has not come.
    departed: Vec<Job>,
}

impl Stage {
    fn set(case: &Case) -> Self {
        let host = Host::options().backend(case.backend).start().unwrap();
        serve_outside(&host);
        let bystanders = if case.is_busy { 2 } else { 0 };
        let network = case
            .chain
            .network(bystanders + 1 + u8::from(case.work == Work::Gc));
        let mut stage = Self {
            host,
            network,
            bystanders: Vec::new(),
            baseline: Leftovers::default(),
            departed: Vec::new(),
        };
        if case.is_busy {
            forward_only_by_rule(&stage.host);
            for port in (9000..).take(bystanders.into()) {
                let job = Job::new(&stage.network, &format!("bystander-{port}"), port);
                let guest = job.start(&stage.host);
                let held = stage.host.outside().connect(Protocol::Tcp, (HOST_V4, port));
                stage.bystanders.push((guest, held.unwrap()));
            }
            stage.baseline = stage.host.leftovers();
        }
        stage
    }

    /// Brings the host to where `work` is due, and returns its subject.
    fn prepare(&mut self, case: &Case) -> Guest {
        let host = &self.host;
        let victim = Job::new(&self.network, "victim", PORT);
        if let Work::Reclaim | Work::Gc = case.work {
            let dead = Job::new(&self.network, "dead", PORT).start(host).die();
            self.departed.push(dead);
        }
        match case.work {
            Work::Add | Work::Reclaim => victim.place(host),
            Work::Del | Work::Gc => victim.start(host),
            Work::RepairIntoEmptyNamespace => victim.start(host).die().place(host),
            Work::RepairAfterFlush => {
                let victim = victim.start(host);
                host.flush_firewall();
                if case.is_busy {
                    forward_only_by_rule(host);
                }
                for (bystander, _) in &self.bystanders {
                    bystander.repair(host);
                }
                victim
            }
        }
    }

    fn run(&self, work: Work, job: &mut Job, mut launch: impl Launcher) -> Result<(), CniError> {
        let (host, attachment) = (&self.host, &mut job.attachment);
        match work {
            Work::Add | Work::Reclaim => host.add_with(attachment, launch).map(drop),
            Work::Del => host.del_with(attachment, launch),
            Work::RepairAfterFlush | Work::RepairIntoEmptyNamespace => {
                host.check_with(attachment, |call: &Call| launch(&repairing(call)))
            }
            Work::Gc => {
                // An empty list would spare the victim, which lives.
                let stranger = Attachment::new(&self.network, "stranger");
                let bystanders = self.bystanders.iter().map(|(b, _)| &b.job.attachment);
                let listed = bystanders.chain([&stranger]);
                host.gc_with(&self.network, Some(&listed.collect::<Vec<_>>()), launch)
            }
        }
    }

    fn assert_bystanders_have_traffic(&self) {
        for (bystander, held) in &self.bystanders {
            bystander.assert_has_traffic(&self.host);
            held.ask().expect("a bystander's open connection");
        }
    }

    fn assert_attached_once(&self, guest: &Guest) {
        guest.assert_well(&self.host);
        let guests = self.bystanders.iter().map(|(guest, _)| guest);
        assert_no_address_twice(guests.chain([guest]));
        let veths = self.host.ip("link show type veth");
        let ports = veths.iter().filter(|veth| veth["ifname"] != "eth0");
        assert_eq!(ports.count(), self.bystanders.len() + 1, "veths");
    }

    fn assert_only_bystanders_remain(&self) {
        assert_eq!(self.host.leftovers(), self.baseline, "left behind");
    }
}

fn trial(case: &Case, axe: &mut Axe) {
    // The main case has the kills in between, on which the back end has no bearing.
    if case.backend != Backend::IptablesNft && !is_full() {
        axe.aim = Aim::AroundRules;
    }
    let mut stage = Stage::set(case);
    let mut victim = stage.prepare(case);
    let outcome = stage.run(case.work, &mut victim.job, |call: &Call| axe.launch(call));
    axe.spared(outcome);
    stage.assert_bystanders_have_traffic();

    match (case.sequel, case.work) {
        (Sequel::Abandon, _) => stage.departed.push(victim.die()),
        (Sequel::Retry, work) => {
            let retried = stage.run(work, &mut victim.job, Call::output);
            retried.unwrap_or_else(|error| panic!("the retry: {error}"));
            if let Work::Del | Work::Gc = work {
                stage.departed.clear();
            } else {
                stage.assert_attached_once(&victim);
                victim.job.del(&stage.host);
            }
        }
        (Sequel::Reverse, Work::Del) => {
            victim.add(&stage.host);
            stage.assert_attached_once(&victim);
            victim.job.del(&stage.host);
        }
        (Sequel::Reverse, _) => victim.job.del(&stage.host),
    }
    // Looked at now, since the successor might tidy up what DEL missed.
    if stage.departed.is_empty() {
        stage.assert_only_bystanders_remain();
    }

    let successor = Job::new(&stage.network, "successor", PORT).start(&stage.host);
    if !stage.departed.is_empty() {
        successor.assert_has_traffic(&stage.host);
        for job in &stage.departed {
            job.del(&stage.host);
        }
    }
    successor.assert_well(&stage.host);
    assert_no_rule_twice(&stage.host);
    if !stage.departed.is_empty() {
        successor.job.del(&stage.host);
        stage.assert_only_bystanders_remain();
    }
    stage.assert_bystanders_have_traffic();
}

/// Every combination of chain, sequel and host. Nomad's list is of a version that has no GC.
fn cases(work: Work, backend: Backend) -> Vec<Case> {
    let mut cases = Vec::new();
    for chain in Chain::ALL {
        for sequel in SEQUELS {
            cases.extend([false, true].map(|is_busy| Case {
                work,
                backend,
                chain,
                is_busy,
                sequel,
            }));
        }
    }
    cases.retain(|case| (case.work, case.chain) != (Work::Gc, Chain::Nomad));
    cases
}

impl Case {
    /// A retry on a fresh host, and for the chain with the most steps also the opposite verb.
    fn is_plain(&self) -> bool {
        let has_plain_sequel = match self.sequel {
            Sequel::Retry => true,
            Sequel::Reverse => self.chain == Chain::Last,
            Sequel::Abandon => false,
        };
        let is_plain_work = matches!(self.work, Work::Add | Work::Del);
        is_plain_work && self.backend == Backend::IptablesNft && !self.is_busy && has_plain_sequel
    }
}

fn sweep_over(work: Work, backend: Backend) {
    need!(Host::new());
    sweep_by_plainness(cases(work, backend), Case::is_plain, trial);
}

#[test]
fn a_killed_add_ends_right() {
    sweep_over(Work::Add, Backend::IptablesNft);
}

#[test]
fn a_killed_del_ends_right() {
    sweep_over(Work::Del, Backend::IptablesNft);
}

#[test]
fn a_killed_repair_after_a_flush_ends_right() {
    sweep_over(Work::RepairAfterFlush, Backend::IptablesNft);
}

#[test]
fn a_killed_repair_into_an_empty_namespace_ends_right() {
    sweep_over(Work::RepairIntoEmptyNamespace, Backend::IptablesNft);
}

#[test]
fn a_killed_reclaim_ends_right() {
    sweep_over(Work::Reclaim, Backend::IptablesNft);
}

#[test]
fn a_killed_gc_ends_right() {
    sweep_over(Work::Gc, Backend::IptablesNft);
}

#[test]
fn a_killed_add_or_del_ends_right_on_nftables() {
    sweep_over(Work::Add, Backend::Nftables);
    sweep_over(Work::Del, Backend::Nftables);
}

#[test]
fn a_killed_add_or_del_ends_right_on_iptables_legacy() {
    sweep_over(Work::Add, Backend::IptablesLegacy);
    sweep_over(Work::Del, Backend::IptablesLegacy);
}
