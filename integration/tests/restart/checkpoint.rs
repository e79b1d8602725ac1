//! `checkpoint`, last in a chain and around one.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::{Identity, dual_stack, ipv4};

/// A host with the reference `ptp`, `tuning` and `bandwidth`, and a chain of them.
fn foreign_chain() -> Result<(Host, Attachment), Missing> {
    let host = Host::new()?;
    host.install_reference(&["ptp", "tuning", "bandwidth"])?;
    let ipam =
        json!({"type": "host-local", "subnet": "10.1.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]});
    let plugins = [
        json!({"type": "ptp", "ipMasq": true, "ipam": ipam}),
        json!({"type": "tuning", "sysctl": {"net.core.somaxconn": "77"}}),
        json!({"type": "portmap", "capabilities": {"portMappings": true}}),
        json!({"type": "bandwidth", "capabilities": {"bandwidth": true}}),
    ];
    let network = Network::new("net", "1.0.0", plugins).inside_checkpoint();
    let limit = json!({"egressRate": 8_000_000, "egressBurst": 800_000});
    Ok((
        host,
        Attachment::new(&network, "web")
            .port(8080, 80)
            .capability("bandwidth", limit),
    ))
}

#[track_caller]
fn assert_whole_chain_applied(host: &Host, web: &Workload) {
    host.assert_works(web);
    assert_eq!(web.container.sysctl("core/somaxconn"), "77");
    assert!(host.sh("tc qdisc show").contains("rate 8Mbit"));
    host.check(&web.attachment).unwrap();
}

#[test]
fn a_repeated_add_of_foreign_plugins_returns_the_recorded_result() {
    let (host, attachment) = need!(foreign_chain());
    let mut web = host.launch(attachment);
    let before = (web.result().clone(), host.leftovers());
    let again = host.add(&mut web.attachment).unwrap();
    assert_eq!((again, host.leftovers()), before);
    assert_whole_chain_applied(&host, &web);
}

#[test]
fn foreign_plugins_come_back_to_their_address() {
    let (mut host, attachment) = need!(foreign_chain());
    host.launch(Attachment::new(&attachment.network, "earlier"));
    let web = host.launch(attachment);
    let address = web.result().ipv4();

    let web = host.launch(web.kill());
    assert_eq!(web.result().ipv4(), address);
    assert_whole_chain_applied(&host, &web);

    host.reboot();
    let web = host.launch(web.attachment);
    assert_eq!(web.result().ipv4(), address);
    assert_whole_chain_applied(&host, &web);
}

#[test]
fn the_old_address_is_asked_of_a_foreign_ipam_too() {
    let (mut host, attachment) = need!(foreign_chain());
    need!(host.install_reference(&["host-local"]));
    let web = host.launch(attachment);
    let address = web.result().ipv4();
    host.reboot();
    assert_eq!(host.launch(web.attachment).result().ipv4(), address);
    assert_eq!(host.leases().len(), 1);
}

#[test]
fn a_repeated_add_rebuilds_what_foreign_plugins_have_lost() {
    let (host, attachment) = need!(foreign_chain());
    let mut web = host.launch(attachment);
    let address = web.result().ipv4();
    web.container.set_sysctl("core/somaxconn", "78");
    host.check(&web.attachment)
        .unwrap_err()
        .assert_mentions(&["somaxconn"]);

    assert_eq!(host.add(&mut web.attachment).unwrap().ipv4(), address);
    assert_whole_chain_applied(&host, &web);
}

#[test]
fn del_of_foreign_plugins_needs_only_the_identity() {
    let (host, attachment) = need!(foreign_chain());
    let web = host.launch(attachment);
    let mut bare = web.attachment.bare();
    bare.network = bare
        .network
        .set("checkpoint", "plugins", json!([{"type": "loopback"}]));
    for _ in 0..2 {
        host.del(&bare).unwrap();
        host.assert_clean();
    }
}

#[test]
fn our_own_plugins_work_inside_checkpoint() {
    let mut host = need!(Host::new());
    let network = dual_stack().inside_checkpoint();
    let before = host
        .launch(Attachment::nomad_on(&network, "web").port(8080, 80))
        .attachment;
    host.reboot();
    let web = host.launch(before.clone());
    assert_eq!(Identity::actual(&host, &web), Identity::promised(&before));

    host.flush_firewall();
    host.check(&web.attachment).unwrap();
    host.assert_works(&web);
    host.status(&network).unwrap();
    let another = Attachment::new(&network, "another");
    host.gc(&network, Some(&[&another])).unwrap();
    host.assert_clean();
}

/// Three delegates that log each call, keep its input, and fail while `/run/fail-<name>-<verb>`
/// exists.
fn recording_chain(host: &Host) -> Attachment {
    let plugins = ["one", "two", "three"].map(|name| {
        let script = format!(
            r#"cat > /run/input-{name}-$CNI_COMMAND
               echo "$CNI_COMMAND {name}" >> /run/calls
               if [ -e /run/fail-{name}-$CNI_COMMAND ]; then
                   echo '{{"code":117,"msg":"{name} is out of order"}}'; exit 1
               elif [ $CNI_COMMAND = ADD ]; then
                   echo '{{"cniVersion":"1.1.0","dns":{{"domain":"{name}"}}}}'
               fi"#
        );
        host.install_script(name, &script);
        json!({"type": name, "setting": "old", "capabilities": {"portMappings": name == "three"}})
    });
    host.container("web");
    Attachment::new(
        &Network::new("net", "1.1.0", plugins).inside_checkpoint(),
        "web",
    )
    .port(8080, 80)
}

fn take_calls(host: &Host) -> String {
    host.sh("touch /run/calls; cat /run/calls; rm /run/calls")
        .trim()
        .replace('\n', ", ")
}

fn input(host: &Host, name: &str, verb: &str) -> Value {
    serde_json::from_str(&host.read(format!("/run/input-{name}-{verb}"))).unwrap()
}

#[test]
fn delegates_are_called_as_a_runtime_would_call_them() {
    let host = need!(Host::new());
    let web = host.attach(recording_chain(&host));
    assert_eq!(take_calls(&host), "ADD one, ADD two, ADD three");
    assert_eq!(web.added().0["dns"]["domain"], "three");
    let [one, two, three] = ["one", "two", "three"].map(|name| input(&host, name, "ADD"));
    assert_eq!(
        (&one["name"], &one["cniVersion"]),
        (&json!("net"), &json!("1.1.0"))
    );
    assert_eq!(
        (one.get("prevResult"), two.get("runtimeConfig")),
        (None, None)
    );
    assert_eq!(two["prevResult"]["dns"]["domain"], "one");
    assert_eq!(three["runtimeConfig"], json!(web.capabilities));

    host.attach(web.clone());
    assert_eq!(take_calls(&host), "CHECK one, CHECK two, CHECK three");
    host.status(&web.network).unwrap();
    assert_eq!(take_calls(&host), "STATUS one, STATUS two, STATUS three");
}

#[test]
fn a_failed_add_is_undone_in_reverse() {
    let host = need!(Host::new());
    host.write("/run/fail-two-ADD", "");
    let error = host.add(&mut recording_chain(&host)).unwrap_err();
    assert_eq!(error.code, 117);
    error.assert_mentions(&["two is out of order"]);
    assert_eq!(take_calls(&host), "ADD one, ADD two, DEL two, DEL one");
    host.assert_clean();
}

#[test]
fn a_failing_delegate_leaves_nothing_of_the_foreign_plugins_before_it() {
    let (host, mut web) = need!(foreign_chain());
    host.install_script(
        "bandwidth",
        r#"[ $CNI_COMMAND = DEL ] || { echo '{"code":7,"msg":"no"}'; exit 1; }"#,
    );
    let container = host.container("web");
    assert_eq!(host.add(&mut web).unwrap_err().code, 7);
    host.assert_clean();
    assert_eq!(container.link("eth0"), None);
}

#[test]
fn del_replays_the_recorded_input_and_reaches_every_delegate_although_one_fails() {
    let host = need!(Host::new());
    let mut bare = host.attach(recording_chain(&host)).bare();
    bare.network = bare.network.set(
        "checkpoint",
        "plugins",
        json!([{"type": "one", "setting": "new"}]),
    );
    take_calls(&host);
    host.write("/run/fail-two-DEL", "");

    host.del(&bare)
        .unwrap_err()
        .assert_mentions(&["two is out of order"]);

    assert_eq!(take_calls(&host), "DEL three, DEL two, DEL one");
    assert_eq!(input(&host, "one", "DEL")["setting"], "old");
    let (add, del) = (input(&host, "three", "ADD"), input(&host, "three", "DEL"));
    assert_eq!(del["runtimeConfig"], add["runtimeConfig"]);
    assert_eq!(del["prevResult"]["dns"]["domain"], "three");

    host.sh("rm /run/fail-two-DEL");
    host.del(&bare).unwrap();
    assert!(take_calls(&host).contains("DEL two"));
    host.assert_clean();
}

#[test]
fn gc_sends_del_to_the_delegates_of_the_unlisted() {
    let host = need!(Host::new());
    let web = host.attach(recording_chain(&host));
    host.gc(&web.network, Some(&[&web])).unwrap();
    assert!(!take_calls(&host).contains("DEL"));

    let other = Attachment::new(&web.network, "other");
    host.gc(&web.network, Some(&[&other])).unwrap();
    assert!(take_calls(&host).contains("DEL three, DEL two, DEL one"));
    host.assert_clean();
}

#[test]
fn last_in_a_chain_it_passes_the_result_on_and_checks_it_against_its_record() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::new(&ipv4().with_checkpoint(), "web"));
    let run = |verb, attachment: &Attachment| host.run(&host.call("checkpoint", verb, attachment));
    assert_eq!(run(Verb::Add, &web.attachment).unwrap(), web.result().0);
    run(Verb::Check, &web.attachment).unwrap();

    let mut altered = web.attachment.clone();
    altered.result.as_mut().unwrap().0["ips"][0]["address"] = json!("10.1.0.99/24");
    run(Verb::Check, &altered)
        .unwrap_err()
        .assert_mentions(&["10.1.0.99"]);

    let other = host.container("other");
    run(Verb::Check, &web.attachment.in_netns(&other.path())).unwrap_err();
    let _same_path = web.container.replace();
    run(Verb::Check, &web.attachment).unwrap_err();
}

#[test]
fn with_no_chain_before_or_inside_it_add_is_refused() {
    let host = need!(Host::new());
    let _container = host.container("web");
    let network = Network::new("net", "1.1.0", []).with_checkpoint();
    let error = host.add(&mut Attachment::new(&network, "web")).unwrap_err();
    error.assert_mentions(&["prevResult"]);
    host.assert_clean();
}
