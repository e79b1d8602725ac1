//! A lock holder or a delegate that never finishes costs others a bounded wait and code 11.
//! Nothing here is ever released, so a wait without a bound would hang the test.

use std::fs::File;

use holdfast_integration::{Call, CniError, Host, Missing, SCRATCH, need, wait_until};
use serde_json::json;

use crate::scene::{Chain, Guest, Job};
use crate::tracer::{Syncs, Syscall, Verdict, trace};

const TRY_AGAIN_LATER: u64 = 11;

fn impatient(call: &Call) -> std::process::Output {
    call.clone().with_env("HOLDFAST_TIMEOUT", "1").output()
}

#[track_caller]
fn assert_gave_up<T: std::fmt::Debug>(outcome: Result<T, CniError>) {
    let error = outcome.unwrap_err();
    assert_eq!(error.code, TRY_AGAIN_LATER, "{error}");
}

/// Runs the guest's ADD, which stands still before its first `change` while `meanwhile` runs.
fn with_add_stuck(host: &Host, guest: &mut Guest, change: &str, meanwhile: impl FnOnce() + Send) {
    let mut meanwhile = Some(meanwhile);
    let mut observer = |syscall: &Syscall| {
        let is_due = syscall.change().is_some_and(|seen| seen.contains(change));
        if let Some(meanwhile) = meanwhile.take_if(|_| is_due) {
            meanwhile();
        }
        Verdict::Run
    };
    let launch = |call: &Call| trace(call, Syncs::Honoured, &mut observer);
    host.add_with(&mut guest.job.attachment, launch).unwrap();
    assert!(meanwhile.is_none(), "ADD never came to {change}");
    guest.assert_published(host);
}

#[test]
fn a_stuck_add_makes_other_calls_for_its_attachment_give_up() {
    for chain in [Chain::Nomad, Chain::Around] {
        let host = need!(Host::new());
        let mut web = Job::new(&chain.network(1), "web", 8080).place(&host);
        let mut twin = web.job.attachment.clone();
        with_add_stuck(&host, &mut web, "RTM_NEWROUTE", || {
            assert_gave_up(host.add_with(&mut twin, impatient));
            assert_gave_up(host.del_with(&twin, impatient));
        });
        web.job.del(&host);
        host.assert_clean();
    }
}

#[test]
fn a_stuck_add_keeps_its_address_from_a_rival() {
    let host = need!(Host::new());
    let network = Chain::Nomad.network(1);
    let mut web = Job::new(&network, "web", 8080).place(&host);
    let mut rival = Job::new(&network, "rival", 8081).place(&host);
    with_add_stuck(&host, &mut web, "RTM_NEWROUTE", || {
        let refusal = host.add_with(&mut rival.job.attachment, impatient);
        assert_ne!(refusal.unwrap_err().code, 0, "a crash");
    });
}

#[test]
fn a_stuck_holder_of_the_shared_rules_makes_others_give_up() {
    let host = need!(Host::new());
    let network = Chain::Nomad.network(2);
    let mut web = Job::new(&network, "web", 8080).place(&host);
    let mut other = Job::new(&network, "other", 8081).place(&host);
    with_add_stuck(&host, &mut web, "nftables", || {
        assert_gave_up(host.add_with(&mut other.job.attachment, impatient));
    });
    other.add(&host);
    other.assert_published(&host);
}

#[test]
fn a_stuck_holder_of_a_range_makes_add_give_up_with_nothing_left() {
    let host = need!(Host::new());
    let mut web = Job::new(&Chain::Nomad.network(1), "web", 8080).place(&host);
    let path = "/run/cni/nomad/lock";
    host.write(path, "");
    let lock = host.enter(|| File::open(path)).unwrap();
    lock.lock().unwrap();

    assert_gave_up(host.add_with(&mut web.job.attachment, impatient));
    lock.unlock().unwrap();
    host.assert_clean();
    web.add(&host);
    web.assert_published(&host);
}

/// A host with the plugin `stuck`, whose ADD starts a program that never ends.
fn host_with_a_stuck_plugin() -> Result<Host, Missing> {
    let host = Host::new()?;
    let script = format!(
        "[ $CNI_COMMAND = ADD ] || exit 0
         sleep 3600 &
         echo $! > {SCRATCH}/sleeper
         wait"
    );
    host.install_script("stuck", &script);
    Ok(host)
}

#[test]
fn a_stuck_delegate_is_ended_with_its_children_and_nothing_is_left() {
    let network = Chain::Nomad.network(1);
    let as_ipam = network.clone().set("bridge", "ipam.type", "stuck");
    let in_checkpoint = network.then(json!({"type": "stuck"})).inside_checkpoint();
    for network in [as_ipam, in_checkpoint] {
        let host = need!(host_with_a_stuck_plugin());
        let mut web = Job::new(&network, "web", 8080).place(&host);
        // The limit also holds for the delegates that are not stuck, on however slow a machine.
        let launch = |call: &Call| call.clone().with_env("HOLDFAST_TIMEOUT", "3").output();
        let error = host.add_with(&mut web.job.attachment, launch).unwrap_err();

        assert_eq!(error.code, TRY_AGAIN_LATER, "{error}");
        error.assert_mentions(&["stuck"]);
        host.assert_clean();
        let sleeper = host.read(format!("{SCRATCH}/sleeper"));
        // A process that has ended, reaped or not, has no command line.
        let command_line = format!("/proc/{}/cmdline", sleeper.trim());
        wait_until("the delegate's child to end", || {
            std::fs::read(&command_line).unwrap_or_default().is_empty()
        });
    }
}
