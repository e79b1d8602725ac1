//! A command over the whole host neither changes nor lists the rules once for each container. Each of
//! those costs as much as there are containers.

use holdfast_integration::*;

use crate::growth::{allocation, lean};
use crate::support::*;

/// More than share one change of the rules.
const CROWD: u16 = 70;

fn crowd(host: &Host, network: &Network) -> Vec<Workload> {
    let on_port = |number| {
        Attachment::nomad_on(network, &allocation(number)).port(9000 + number, SERVED_PORT)
    };
    let attachments = (0..CROWD).map(on_port);
    attachments.map(|one| host.launch_cached(one)).collect()
}

/// Runs a command that must say `parts`, and go over the shared rules only a few times.
#[track_caller]
fn assert_in_proportion(host: &Host, arguments: &str, parts: &[&str]) {
    let strace = "strace -qq -e sendto,vfork,clone,clone3 -o /run/trace";
    let said = host.sh(&format!("{strace} holdfast {arguments} || true"));
    assert_mentions(&said, parts);

    let trace = host.read("/run/trace");
    let count = |is_it: fn(&str) -> bool| trace.lines().filter(|call| is_it(call)).count();
    let commits = count(|call| call.contains("NFNL_MSG_BATCH_BEGIN"));
    let programs = count(|call| call.starts_with("clone") || call.starts_with("vfork"));
    let searches = count(|call| call.contains("NFT_MSG_GETRULE") && !call.contains("NLM_F_DUMP"));
    let crowd = usize::from(CROWD);
    assert!(trace.contains("NFT_MSG_"), "the trace shows no request");
    assert!(
        commits + programs < crowd / 2 && searches < 2 * crowd,
        "{arguments} made {commits} commits, ran {programs} programs and searched for {searches} rules"
    );
}

fn assert_each_command_is_in_proportion(backend: Backend) {
    let host = need!(traced(Host::options().backend(backend)));
    let crowd = crowd(&host, &ipv4().at_version("1.0.0"));
    let all = |verb| format!("{verb} {CROWD} attachments\n");
    let assert_all_work = || {
        for (port, one) in (9000..).zip(&crowd) {
            host.assert_reaches((LOCALHOST, port), &one.attachment.id);
        }
    };

    need!(host.put_reference_back());
    assert_in_proportion(&host, "hand-back", &[&all("handed back")]);
    host.assert_holdfast_has_left();
    assert_all_work();
    host.install_ours();
    assert_in_proportion(&host, "adopt", &[&all("adopted")]);
    assert_all_work();
    assert_in_proportion(&host, "doctor", &["checked: no problems"]);
    assert_in_proportion(&host, "metrics", &[&format!("live\"}} {CROWD}")]);

    for one in crowd {
        one.container.destroy_without_waiting();
    }
    wait_until("the veths to go", || {
        host.ip("link show master net").is_empty()
    });
    assert_in_proportion(&host, "gc", &[&all("released")]);
    host.assert_clean();
}

#[test]
fn each_command_is_in_proportion_on_iptables() {
    assert_each_command_is_in_proportion(Backend::IptablesNft);
}

#[test]
fn each_command_is_in_proportion_on_iptables_legacy() {
    assert_each_command_is_in_proportion(Backend::IptablesLegacy);
}

#[test]
fn each_command_is_in_proportion_on_nftables() {
    assert_each_command_is_in_proportion(Backend::Nftables);
}

#[test]
fn doctor_sees_the_one_lost_rule_among_many_and_all_whom_a_shared_one_fails() {
    let host = need!(traced(Host::options()));
    let _crowd = crowd(&host, &lean(ipv4()));
    // The oldest is examined last.
    host.sh("exec iptables -t nat -D CNI-HOSTPORT-DNAT 1");
    host.launch(Attachment::nomad_on(&lean(ipv4()), "renews-the-index"));
    let one = [&allocation(0)[..8], "is broken", "1 error"];
    assert_in_proportion(&host, "doctor", &one);

    host.sh("exec iptables -t nat -F OUTPUT");
    let all = format!("{CROWD} attachments are broken");
    assert_mentions(&refusal(&host, "doctor"), &[&all]);
}
