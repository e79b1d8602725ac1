//! Healing overrides nobody: what belongs to a container, a later plugin, a runtime or an operator.

mod addresses;
mod diagnosis;
mod inside;
mod ports;
mod rebuild;
mod records;

use holdfast_integration::daemons::Daemon;
use holdfast_integration::*;

use crate::support::*;

fn dual_stack() -> Network {
    Network::bridged("net", &["10.1.0.0/24", "fd00:1::/64"])
}

/// Has each of the healers mend a flush, and calls `verify` after each. Nomad's CHECK must pass.
#[track_caller]
fn after_each_healer(host: &Host, workload: &Workload, verify: impl Fn()) {
    let has_rules = || !host.leftovers().iptables.is_empty();
    let watch = Background::watch(host);
    host.flush_firewall();
    watch.wait_to_say("repaired");
    drop(watch);
    verify();

    host.flush_firewall();
    holdfast(host, "repair");
    assert!(has_rules());
    verify();

    host.flush_firewall();
    host.check(&workload.attachment).unwrap();
    assert!(has_rules());
    verify();
}

/// A process in the container's namespace.
fn task_in(container: &Node) -> Daemon {
    Daemon::start(container.command("sleep").arg("1000"))
}
