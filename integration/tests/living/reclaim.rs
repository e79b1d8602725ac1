//! Reclaim takes only from the dead, frees an address last, and says what it could not do.

use std::thread;

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

on_each_backend!(
    an_address_waits_for_its_rules_when_gc_times_out,
    an_address_waits_for_its_rules_when_a_newcomer_times_out,
    an_address_waits_for_its_rules_when_del_times_out,
);

/// Our plugins, and then `checkpoint` around a plugin that runs `on_del` for each DEL of `web`.
fn with_a_delegate(host: &Host, on_del: &str) -> Network {
    let script =
        format!("[ $CNI_COMMAND-$CNI_CONTAINERID != DEL-web ] || {on_del}\n{PASS_THROUGH}");
    host.install_script("delegate", &script);
    ipv4()
        .at_version("1.1.0")
        .then(json!({"type": "checkpoint", "plugins": [{"type": "delegate"}]}))
}

/// Kills `web`, and brings it back while `reclaim` stands at the gate. A plugin that has to wait
/// for the reclaim gives up, and is run again once that has ended.
fn assert_survives_its_return(host: &Host, web: Workload, reclaim: impl FnOnce() + Send) {
    let mut attachment = web.kill();
    let container = thread::scope(|scope| {
        let gate = Gate::shut(host);
        let mut reclaim = Some(scope.spawn(reclaim));
        gate.wait_for_a_script(host);
        let mut let_it_end = || {
            gate.open();
            if let Some(reclaim) = reclaim.take() {
                reclaim.join().unwrap();
            }
        };

        let container = host.container("web");
        container.serve(SERVED_PORT);
        let launch = |call: &Call| {
            let output = impatient(call);
            match call.interpret(&output) {
                Err(error) if error.code == TRY_AGAIN_LATER => {
                    let_it_end();
                    call.output()
                }
                _ => output,
            }
        };
        host.add_with(&mut attachment, launch).unwrap();
        let_it_end();
        container
    });

    assert!(
        container.link("eth0").is_some(),
        "ADD succeeded, and eth0 is gone"
    );
    let web = Workload {
        container,
        attachment,
    };
    host.assert_works(&web);
    host.check_only(&web.attachment).unwrap();
    assert_eq!(listed(host, "web")["state"], "live");
}

#[test]
fn a_container_that_returns_during_gc_keeps_everything() {
    let host = need!(Host::new());
    let web = host.launch(publishing(&with_a_delegate(&host, Gate::WAIT), "web"));
    assert_survives_its_return(&host, web, || drop(host.sh("exec holdfast gc")));
}

#[test]
fn a_container_that_returns_during_the_runtimes_gc_keeps_everything() {
    let host = need!(Host::new());
    let network = with_a_delegate(&host, Gate::WAIT);
    let web = host.launch(publishing(&network, "web"));
    assert_survives_its_return(&host, web, || host.gc(&network, None).unwrap());
}

#[test]
fn a_container_that_returns_while_another_takes_its_address_keeps_a_network() {
    let host = need!(Host::new());
    let network = with_a_delegate(&host, Gate::WAIT);
    let web = host.launch(publishing(&network, "web"));
    let address = web.result().ipv4();
    let asker = Attachment::new(&network, "asker").arg(&format!("IgnoreUnknown=1;IP={address}"));
    let mut newcomer = None;
    assert_survives_its_return(&host, web, || newcomer = Some(host.launch(asker)));
    host.assert_works(&newcomer.unwrap());
}

#[test]
fn a_container_that_returns_while_gc_calls_its_ipam_keeps_everything() {
    let host = need!(Host::new());
    need!(host.install_foreign_ipam());
    let on_del = format!("[ $CNI_COMMAND != DEL ] || {}", Gate::WAIT);
    wrap(&host, &format!("{CNI_PATH}/{FOREIGN_IPAM}"), &on_del);
    let ipam = json!({"type": FOREIGN_IPAM, "addresses": [{"address": "10.1.0.7/24"}]});
    let web = host.launch(publishing(&ipv4().set("bridge", "ipam", ipam), "web"));
    assert_survives_its_return(&host, web, || drop(host.sh("exec holdfast gc")));
}

fn restore_program(host: &Host) -> String {
    format!("{BIN_DIR}/iptables-{}-restore", host.flavour().name())
}

/// Does `work` while another network's ADD holds the host's rules: it stands in the program that
/// loads its conditions.
fn while_the_rules_are_held(host: &Host, work: impl FnOnce()) {
    let (program, conditions) = if host.uses_iptables() {
        (restore_program(host), json!(["!", "-s", "10.9.0.0/16"]))
    } else {
        (
            format!("{BIN_DIR}/nft"),
            json!(["ip", "saddr", "!=", "10.9.0.0/16"]),
        )
    };
    let network = elsewhere().set("portmap", "conditionsV4", conditions);
    let holder = host.launch(Attachment::new(&network, "holder"));
    let call = host.call(
        "portmap",
        Verb::Add,
        &holder.attachment.clone().port(9000, SERVED_PORT),
    );
    // A run that only translates the conditions, or tries them out, may come before the lock.
    let commands = format!(
        r#"case " $* " in
             *" --check "* | *" -c "* | *" --test "*) ;;
             *) [ "$CNI_CONTAINERID" != holder ] || {};;
           esac"#,
        Gate::WAIT
    );
    wrap(host, &program, &commands);
    thread::scope(|scope| {
        let gate = Gate::shut(host);
        scope.spawn(|| host.run(&call).unwrap());
        gate.wait_for_a_script(host);
        work();
    });
}

fn dead_holder_of_the_only_address(host: &Host) -> Attachment {
    host.launch(publishing(&one_address(), "dead")).kill()
}

#[track_caller]
fn assert_the_next_holder_has_no_port(host: &Host, next: &Workload) {
    host.assert_reaches((next.result().ipv4(), SERVED_PORT), "next");
    host.outside().assert_unreachable((HOST_V4, 8080));
}

fn an_address_waits_for_its_rules_when_gc_times_out(host: Host) {
    dead_holder_of_the_only_address(&host);
    while_the_rules_are_held(&host, || {
        let output = host.try_sh("HOLDFAST_TIMEOUT=1 exec holdfast gc");
        assert_eq!(output.status.code(), Some(1), "{output:?}");
    });
    let next = host.launch(Attachment::new(&one_address(), "next"));
    assert_the_next_holder_has_no_port(&host, &next);
}

fn an_address_waits_for_its_rules_when_a_newcomer_times_out(host: Host) {
    dead_holder_of_the_only_address(&host);
    let container = host.container("next");
    container.serve(SERVED_PORT);
    let mut next = Attachment::new(&one_address(), "next");
    while_the_rules_are_held(&host, || {
        host.add_with(&mut next, impatient).unwrap_err();
    });
    let next = Workload {
        container,
        attachment: host.attach(next),
    };
    assert_the_next_holder_has_no_port(&host, &next);
}

fn an_address_waits_for_its_rules_when_del_times_out(host: Host) {
    let dead = dead_holder_of_the_only_address(&host);
    while_the_rules_are_held(&host, || {
        let call = host.call("bridge", Verb::Del, &dead);
        let error = host
            .run(&call.with_env("HOLDFAST_TIMEOUT", "1"))
            .unwrap_err();
        assert_eq!(error.code, TRY_AGAIN_LATER, "{error}");
    });
    let next = host.launch(Attachment::new(&one_address(), "next"));
    assert_the_next_holder_has_no_port(&host, &next);
}

#[test]
fn an_address_waits_for_rules_that_iptables_failed_to_remove() {
    let host = need!(Host::options().backend(Backend::IptablesLegacy).start());
    dead_holder_of_the_only_address(&host);
    wrap(
        &host,
        &restore_program(&host),
        "echo out of order >&2; exit 1",
    );
    refusal(&host, "gc");
    unwrap(&host, &restore_program(&host));
    let next = host.launch(Attachment::new(&one_address(), "next"));
    assert_the_next_holder_has_no_port(&host, &next);
}

/// Kills a container whose delegate fails each DEL, and looks at the log after `reclaim`.
fn assert_failure_is_logged(reclaim: impl FnOnce(&Host, &Attachment)) {
    let host = need!(Host::new());
    let network = with_a_delegate(&host, &failure("the switch is out of reach"));
    let dead = host.launch(publishing(&network, "web")).kill();

    reclaim(&host, &dead);

    let log = host.sh("exec holdfast log web --json");
    let mut events = log
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let tells_of_it = |event: Value| {
        let detail = event["detail"].as_str().unwrap();
        detail.contains("the switch is out of reach")
            && (event["action"] == "fail" || detail.contains("fail"))
    };
    assert!(events.any(tells_of_it), "no failure in:\n{log}");
}

#[test]
fn a_delegates_del_that_fails_during_gc_is_logged_as_failed() {
    assert_failure_is_logged(|host, _| {
        let printed = refusal(host, "gc");
        assert!(printed.contains("the switch is out of reach"), "{printed}");
    });
}

#[test]
fn a_delegates_del_that_fails_for_a_newcomer_is_logged_and_does_not_block_it() {
    assert_failure_is_logged(|host, dead| {
        let request = format!("IgnoreUnknown=1;IP={}", dead.added().ipv4());
        host.assert_works(&host.launch(publishing(&dead.network, "next").arg(&request)));
    });
}
