//! A bad setting stops new containers, says so, and spares those that run.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

on_each_backend!(running_allocations_are_checked_repaired_and_removed_despite_a_bad_setting);

fn running_allocations_are_checked_repaired_and_removed_despite_a_bad_setting(host: Host) {
    let usual = host.env();
    for (variable, value) in BAD_SETTINGS {
        let job = host.launch(Attachment::nomad("job").port(8080, SERVED_PORT));
        host.set_env(variable, value);

        host.check(&job.attachment).expect(variable);
        host.flush_firewall();
        host.check(&job.attachment).expect(variable);
        host.assert_works(&job);
        host.flush_firewall();
        host.sh("exec holdfast repair");
        host.assert_works(&job);
        host.del(&job.attachment).expect(variable);
        host.assert_clean();

        job.kill();
        host.unset_env(variable);
        usual
            .iter()
            .for_each(|(key, value)| host.set_env(key, value));
    }
}

#[test]
fn a_chain_inside_checkpoint_is_run_again_despite_a_bad_setting() {
    let host = need!(Host::new());
    need!(host.install_reference(&["ptp"]));
    let network = Network::new(
        "net",
        "1.0.0",
        [
            json!({"type": "ptp", "ipam": {"type": "host-local", "subnet": SUBNET_V4}}),
            json!({"type": "portmap", "capabilities": {"portMappings": true}}),
        ],
    );
    let web = host.launch(web_on(&network.inside_checkpoint()));
    host.set_env("HOLDFAST_BACKEND", "iptable");
    web.container.sh("exec ip link delete eth0");

    host.check_and_repair(&web.attachment).unwrap();

    host.assert_reaches((LOCALHOST, 8080), "web");
}

#[test]
fn a_new_add_fails_with_the_bad_setting_and_is_logged() {
    for (variable, value) in BAD_SETTINGS {
        let host = need!(Host::options().env(variable, value).start());
        let _container = host.container("job");

        let refusal = host.add(&mut Attachment::nomad("job")).expect_err(variable);

        refusal.assert_mentions(&[variable, value]);
        host.assert_clean();
        let log = host.sh("exec holdfast log");
        let tells = |line: &str| line.contains("job") && line.contains(variable);
        assert!(log.lines().any(tells), "no {variable} in the log:\n{log}");
    }
}

#[test]
fn doctor_calls_a_bad_setting_an_error_and_no_container_broken() {
    for (variable, value) in BAD_SETTINGS {
        let host = need!(Host::new());
        let _job = host.launch(Attachment::nomad("job"));
        host.set_env(variable, value);

        let errors = host.findings("error");

        let kinds: Vec<_> = errors.iter().map(|error| &error["kind"]).collect();
        assert_eq!(kinds, ["unavailable"], "{errors:#?}");
        assert!(errors[0].to_string().contains(variable), "{errors:#?}");
    }
}
