//! The kill sweep for a repair that has tracked UDP flows to clear once its rules are in place.

use holdfast_integration::*;
use serde_json::json;

use crate::sweep::{Axe, EVERY_POINT, sweep};

fn repair(backend: &Backend, axe: &mut Axe) {
    let host = Host::options().backend(*backend).start().unwrap();
    let network = Network::bridged("net", &["10.1.0.0/24"]).without("firewall");
    let web = host.launch(Attachment::new(&network, "web"));
    host.flush_firewall();
    // Without a rule that needs it, no flow is tracked.
    host.sh("exec iptables -A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT");
    let server = host.outside_server(HOST_V4);
    let flow = web.container.connect(Protocol::Udp, server).unwrap();
    assert_eq!(flow.ask().unwrap().peer, web.result().ipv4());

    // The tracer starts plugins.
    host.install_script("command", "exec holdfast repair >&2");
    let call = host.plain_call("command", Verb::Version, &json!({}));
    let output = host.enter(|| axe.launch(&call));
    axe.spared(call.interpret(&output).map(drop));
    // `watch` too repairs only where it sees a difference.
    host.sh("holdfast doctor || holdfast repair");

    assert_eq!(flow.ask().unwrap().peer, HOST_V4);
    host.check_only(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn after_a_killed_repair_the_next_masquerades_the_flows_that_began_without() {
    need!(Host::new());
    sweep(&[Backend::IptablesNft], EVERY_POINT, repair);
}
