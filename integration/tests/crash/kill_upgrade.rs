//! The kill sweep for the first call after an upgrade.

use holdfast_integration::{
    Backend, Call, CniError, HOST_V4, Host, Launcher, Plugins, Protocol, need, tools,
};

use crate::scene::{Chain, Job, assert_no_rule_twice, forward_only_by_rule, serve_outside};
use crate::sweep::{Axe, SAMPLE, sweep};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Work {
    AddOfANewcomer,
    RepeatedAdd,
    Del,
}

#[derive(Debug)]
struct Case {
    work: Work,
    backend: Backend,
    chain: Chain,
}

fn run(host: &Host, work: Work, job: &mut Job, launch: impl Launcher) -> Result<(), CniError> {
    match work {
        Work::AddOfANewcomer | Work::RepeatedAdd => {
            host.add_with(&mut job.attachment, launch).map(drop)
        }
        Work::Del => host.del_with(&job.attachment, launch),
    }
}

fn trial(case: &Case, axe: &mut Axe) {
    let options = Host::options().backend(case.backend);
    let host = options.plugins(Plugins::None).start().unwrap();
    host.install_last_release().unwrap();
    match case.backend {
        // That was its default.
        Backend::Nftables => host.unset_env("HOLDFAST_BACKEND"),
        _ => host.set_env("HOLDFAST_BACKEND", "iptables"),
    }
    serve_outside(&host);
    forward_only_by_rule(&host);
    let network = case.chain.network(2);
    let bystander = Job::new(&network, "bystander", 9000).start(&host);
    let held = host.outside().connect(Protocol::Tcp, (HOST_V4, 9000));
    let mut victim = Job::new(&network, "victim", 8080).place(&host);
    if case.work != Work::AddOfANewcomer {
        victim.add(&host);
    }
    let identity = (case.work == Work::RepeatedAdd).then(|| victim.job.identity());
    host.install_ours();

    let outcome = run(&host, case.work, &mut victim.job, |call: &Call| {
        axe.launch(call)
    });
    axe.spared(outcome);
    bystander.assert_well(&host);
    if case.work == Work::RepeatedAdd {
        // Looked at now, since a retry would write a lost journal anew.
        let listing = host.sh("exec holdfast ls --port 8080 --json");
        assert!(listing.contains("victim"), "the record is lost: {listing}");
        victim.assert_well(&host);
    }

    run(&host, case.work, &mut victim.job, Call::output).expect("the retry");
    held.unwrap()
        .ask()
        .expect("the bystander's open connection");
    assert!(identity.is_none_or(|before| before == victim.job.identity()));
    assert_no_rule_twice(&host);

    // The command has only the journals to go by, so this shows that they are whole.
    host.flush_firewall();
    forward_only_by_rule(&host);
    host.sh("exec holdfast repair");
    let mut running = vec![bystander];
    if case.work != Work::Del {
        running.push(victim);
    }
    for guest in &running {
        guest.assert_has_traffic(&host);
        guest.job.del(&host);
    }
    host.assert_clean();
}

#[test]
fn a_killed_first_call_after_an_upgrade_ends_right() {
    need!(Host::new());
    need!(tools::last_release());
    let on_nftables = Chain::ALL.map(|chain| (Backend::Nftables, chain));
    let on_iptables = [Backend::IptablesNft, Backend::IptablesLegacy].map(|one| (one, Chain::Last));
    let mut cases = Vec::new();
    for (backend, chain) in on_nftables.into_iter().chain(on_iptables) {
        let works = [Work::AddOfANewcomer, Work::RepeatedAdd, Work::Del];
        cases.extend(works.map(|work| Case {
            work,
            backend,
            chain,
        }));
    }
    sweep(&cases, SAMPLE, trial);
}
