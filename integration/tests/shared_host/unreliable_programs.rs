//! Other programs get pipes, and their exit status of 0 proves nothing.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

/// What SELinux does to a confined program: a stream that it may not use becomes `/dev/null`.
const ONLY_PIPES: &str = "[ -p /proc/self/fd/0 ] || exec < /dev/null
                          [ -p /proc/self/fd/1 ] || exec > /dev/null";

/// Succeeds at nothing while the file `/run/broken` exists.
const IDLE_WHILE_BROKEN: &str = "if [ -e /run/broken ]; then cat > /dev/null; exit 0; fi";

on_each_backend!(rules_reach_programs_that_may_use_only_pipes);

/// Wraps `iptables-save` or `iptables-restore`, under each of its names.
fn wrap_iptables(host: &Host, job: &str, commands: &str) {
    for family in ["iptables", "ip6tables"] {
        for flavour in ["", "-nft", "-legacy"] {
            wrap(
                host,
                &format!("{BIN_DIR}/{family}{flavour}-{job}"),
                commands,
            );
        }
    }
}

fn rules_reach_programs_that_may_use_only_pipes(host: Host) {
    wrap_iptables(&host, "save", ONLY_PIPES);
    wrap_iptables(&host, "restore", ONLY_PIPES);
    wrap(&host, &format!("{BIN_DIR}/nft"), ONLY_PIPES);

    let gated = Gated::launch(&host);

    gated.assert_works(&host);
    assert_noticed_and_mended(&host, &gated.web, "a flush", || host.flush_firewall());
    host.del(&gated.web.attachment).unwrap();
    host.sh("exec ip link delete excluded");
    host.assert_clean();
}

#[test]
fn a_delegate_that_may_use_only_pipes_is_heard() {
    let ipam = json!({"type": FOREIGN_IPAM, "addresses": [{"address": "10.1.0.9/24", "gateway": "10.1.0.1"}]});
    let with_ipam = ipv4().set("bridge", "ipam", ipam);
    let with_tuning = ipv4()
        .then(json!({"type": "tuning", "mtu": 1400}))
        .inside_checkpoint();
    for (delegate, network) in [(FOREIGN_IPAM, with_ipam), ("tuning", with_tuning)] {
        let host = need!(Host::new());
        need!(host.install_foreign_ipam());
        need!(host.install_reference(&["tuning"]));
        wrap(&host, &format!("{CNI_PATH}/{delegate}"), ONLY_PIPES);

        let web = host.launch(web_on(&network));

        host.assert_works(&web);
        host.del(&web.attachment).unwrap();
        host.assert_clean();
    }
}

fn legacy_host_with_unreliable(job: &str) -> Result<Host, Missing> {
    let host = Host::options().backend(Backend::IptablesLegacy).start()?;
    wrap_iptables(&host, job, IDLE_WHILE_BROKEN);
    Ok(host)
}

#[track_caller]
fn assert_add_fails_with_an_idle(job: &str) {
    let host = need!(legacy_host_with_unreliable(job));
    let _container = host.container("web");
    let mut web = web_on(&ipv4());
    host.write("/run/broken", "");

    host.add(&mut web).unwrap_err().assert_mentions(&["tables"]);

    host.sh("rm /run/broken");
    host.del(&web).unwrap();
    host.assert_clean();
}

#[track_caller]
fn assert_del_fails_with_an_idle(job: &str) {
    let host = need!(legacy_host_with_unreliable(job));
    let web = host.launch(web_on(&ipv4()));
    host.write("/run/broken", "");

    host.del(&web.attachment)
        .unwrap_err()
        .assert_mentions(&["tables"]);

    host.sh("rm /run/broken");
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn add_fails_when_the_save_program_prints_nothing() {
    assert_add_fails_with_an_idle("save");
}

#[test]
fn add_fails_when_the_restore_program_does_nothing() {
    assert_add_fails_with_an_idle("restore");
}

#[test]
fn del_fails_when_the_save_program_prints_nothing() {
    assert_del_fails_with_an_idle("save");
}

#[test]
fn del_fails_when_the_restore_program_does_nothing() {
    assert_del_fails_with_an_idle("restore");
}

#[test]
fn add_fails_when_nft_does_nothing_with_a_ports_conditions() {
    let host = need!(Host::on_nftables());
    let excluded = host.neighbour("excluded", 1);
    let _container = host.container("web");
    let mut web = web_on(&host.excluding(&excluded, ipv4()));
    wrap(&host, &format!("{BIN_DIR}/nft"), IDLE_WHILE_BROKEN);
    host.write("/run/broken", "");

    host.add(&mut web).unwrap_err().assert_mentions(&["nft"]);
}
