//! The kill sweep for the IPAM plugins as programs of their own, as a foreign plugin runs them.

use holdfast_integration::{Attachment, Call, Host, Network, Verb, need};
use serde_json::json;

use crate::sweep::{Axe, EVERY_POINT, sweep};

const ADDRESS: &str = "10.1.0.2";

#[derive(Debug)]
struct Case {
    plugin: &'static str,
    killed: Verb,
    next: Verb,
}

/// It has one address to give, so that a stranded one shows.
fn attachment(plugin: &str, id: &str) -> Attachment {
    let ipam = match plugin {
        "static" => json!({"type": plugin, "addresses": [{"address": format!("{ADDRESS}/30")}]}),
        _ => json!({"type": plugin, "subnet": "10.1.0.0/30"}),
    };
    let network = Network::new("net", "1.1.0", [json!({"type": plugin, "ipam": ipam})]);
    Attachment::new(&network, id)
}

#[track_caller]
fn assert_gets_the_address(host: &Host, attachment: &mut Attachment) {
    assert_eq!(host.add(attachment).unwrap().ipv4().to_string(), ADDRESS);
    host.check_only(attachment).unwrap();
}

fn trial(case: &Case, axe: &mut Axe) {
    let host = Host::new().unwrap();
    let _containers = ["victim", "successor"].map(|id| host.container(id));
    let mut victim = attachment(case.plugin, "victim");
    let launch = |call: &Call| axe.launch(call);
    let outcome = if case.killed == Verb::Add {
        host.add_with(&mut victim, launch).map(drop)
    } else {
        assert_gets_the_address(&host, &mut victim);
        host.del_with(&victim, launch)
    };
    axe.spared(outcome);

    if case.next == Verb::Add {
        assert_gets_the_address(&host, &mut victim);
    }
    host.del(&victim).unwrap();
    host.assert_clean();
    assert_gets_the_address(&host, &mut attachment(case.plugin, "successor"));
}

#[test]
fn a_killed_ipam_plugin_ends_right() {
    need!(Host::new());
    let mut cases = Vec::new();
    // The DEL of `static` changes nothing, and so has no point.
    for (plugin, killed) in [
        ("host-local", Verb::Add),
        ("host-local", Verb::Del),
        ("static", Verb::Add),
    ] {
        cases.extend([Verb::Add, Verb::Del].map(|next| Case {
            plugin,
            killed,
            next,
        }));
    }
    sweep(&cases, EVERY_POINT, trial);
}
