//! `watch` and the foreign plugins inside `checkpoint`.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

#[test]
fn what_a_foreign_plugin_has_lost_comes_back_on_the_same_interface() {
    let host = need!(Host::new());
    need!(host.install_reference(&["tuning"]));
    let tuning = json!({"type": "tuning", "sysctl": {"net.core.somaxconn": "77"}});
    let network = ipv4().at_version("1.0.0").then(tuning).inside_checkpoint();
    let web = host.launch(Attachment::new(&network, "web").port(8080, SERVED_PORT));
    let index = || web.container.link("eth0").unwrap()["ifindex"].clone();
    let before = index();
    let watch = Background::start(&host, &["watch", "--interval", "1"]);

    web.container.set_sysctl("core/somaxconn", "78");

    watch.wait_to_say("repaired net/web/eth0");
    assert_eq!(web.container.sysctl("core/somaxconn"), "77");
    assert_eq!(index(), before);
    wait_to_heal(&host, &web);
}

#[test]
fn a_foreign_plugins_rules_come_back_after_a_flush_with_no_periodic_look() {
    let host = need!(Host::new());
    need!(host.install_reference(&["portmap"]));
    let network = ipv4().at_version("1.0.0").inside_checkpoint();
    let web = host.launch(Attachment::new(&network, "web").port(8080, SERVED_PORT));
    let _watch = Background::watch(&host);
    // The first may come in time for the look with which it starts.
    for _ in 0..2 {
        host.flush_firewall();
        wait_until("portmap's last rule", || {
            let rules = host.sh("exec iptables-save -t nat");
            rules.contains("-A CNI-HOSTPORT-DNAT -p udp")
        });
        wait_to_heal(&host, &web);
    }
}

/// A container with a plugin that notes each verb in `/run/calls`, and runs `check` for CHECK.
fn with_delegate(host: &Host, check: &str) -> Workload {
    let script = format!(
        r#"echo $CNI_COMMAND >> /run/calls
           input=$(cat)
           case $CNI_COMMAND in
           ADD) echo '{{"cniVersion": "1.1.0"}}' ;;
           CHECK) {check} ;;
           esac"#
    );
    host.install_script("delegate", &script);
    let network = ipv4().then(json!({"type": "delegate"})).inside_checkpoint();
    host.launch(Attachment::new(&network, "odd"))
}

fn calls(host: &Host, verb: &str) -> usize {
    host.read("/run/calls").matches(verb).count()
}

#[test]
fn a_plugin_that_fails_every_check_is_not_run_again_at_every_look() {
    let host = need!(Host::new());
    let _odd = with_delegate(
        &host,
        r#"echo '{"code": 999, "msg": "never content"}'; exit 1"#,
    );
    let watch = Background::start(&host, &["watch", "--interval", "1"]);
    watch.wait_to_say("cannot repair net/odd/eth0");

    let checks = calls(&host, "CHECK");
    wait_until("more looks", || calls(&host, "CHECK") >= checks + 2);

    assert_eq!(calls(&host, "DEL"), 1);
    assert_eq!(watch.output().matches("never content").count(), 1);
}

#[test]
fn a_plugin_that_hangs_holds_up_no_other_repair() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    let _odd = with_delegate(&host, "exec sleep 600");
    let _watch = Background::watch(&host);
    wait_until("its CHECK", || calls(&host, "CHECK") > 0);
    host.flush_firewall();
    wait_to_heal(&host, &web);
}
