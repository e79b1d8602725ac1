//! Foreign rules in FORWARD itself are not read. Work is counted, never timed.

use std::fs;
use std::process::Command;

use holdfast_integration::*;

use crate::support::*;

const FOREIGN_RULES: u16 = 20_000;

fn traced_host() -> Result<Host, Missing> {
    let host = Host::new()?;
    host.add_tool(&tools::STRACE.get()?);
    Ok(host)
}

fn fill_forward(host: &Host) {
    let mut rules = "*filter\n".to_owned();
    for port in 1..=FOREIGN_RULES {
        rules += &format!("-A FORWARD -d 10.96.0.1 -p tcp --dport {port} -j DROP\n");
        // In a user namespace, a socket's buffer cannot grow to hold a larger batch.
        if port % 250 == 0 {
            rules += "COMMIT\n*filter\n";
        }
    }
    host.write("/run/rules", rules + "COMMIT\n");
    host.sh("exec iptables-restore --noflush /run/rules");
}

/// The bytes that the plugins read from the kernel to add a container.
fn bytes_to_add(host: &Host, network: &Network, id: &str) -> usize {
    let _container = host.container(id);
    let (mut attachment, mut bytes) = (Attachment::new(network, id), 0);
    let traced = |call: &Call| {
        let mut strace = Command::new(format!("{BIN_DIR}/strace"));
        strace.args(["-fzqq", "-o", "/run/trace", "--seccomp-bpf"]);
        strace.args(["-e", "verbose=none", "-e", "trace=recvfrom,recvmsg"]);
        let output = call.output_under(strace);
        let trace = fs::read_to_string("/run/trace").unwrap();
        let returned = |line: &str| line.rsplit_once("= ")?.1.parse::<usize>().ok();
        bytes += trace.lines().filter_map(returned).sum::<usize>();
        output
    };
    host.add_with(&mut attachment, traced).unwrap();
    host.check_only(&attachment).unwrap();
    host.del(&attachment).unwrap();
    bytes
}

/// Each step is done to a plain host and to a crowded one, and is followed by an ADD.
#[test]
fn add_reads_none_of_twenty_thousand_rules_in_forward() {
    let network = ipv4().set("firewall", "ingressPolicy", "same-bridge");
    let [plain, crowded] = [need!(traced_host()), need!(traced_host())];
    fill_forward(&crowded);
    let steps = [
        ": the first ADD makes the shared rules",
        ": the second finds them",
        "iptables -A FORWARD -d 10.96.0.2 -j DROP",
        "iptables -A CNI-FORWARD -s 10.96.0.4 -j ACCEPT",
        "iptables -D FORWARD 2",
        "iptables -D FORWARD 1; iptables -D FORWARD 1",
        "iptables -I FORWARD -d 10.96.0.3 -j DROP",
    ];
    let mut growth = Vec::new();
    for (number, step) in steps.iter().enumerate() {
        let [few, many] = [&plain, &crowded].map(|host| {
            host.sh(step);
            bytes_to_add(host, &network, &format!("web{number}"))
        });
        if many > few * 3 {
            growth.push(format!("after `{step}`: {many} bytes, against {few}"));
        }
    }
    assert!(growth.is_empty(), "{growth:#?}");

    let first_rules = crowded.sh("iptables -S FORWARD | sed -n 2,4p");
    let targets: Vec<_> = (first_rules.lines())
        .filter_map(|rule| rule.rsplit(' ').next())
        .collect();
    assert_eq!(targets, ["DROP", "CNI-ISOLATION-STAGE-1", "CNI-FORWARD"]);
}

/// Without the index, only a listing can find the jump. Each change interrupts one.
#[test]
fn without_its_index_add_lists_forward_once_however_often_the_rules_change() {
    let host = need!(traced_host());
    fill_forward(&host);
    let usual = bytes_to_add(&host, &ipv4(), "first");
    host.sh("rm -r /run/holdfast");
    let one_listing = bytes_to_add(&host, &ipv4(), "quiet");

    host.sh("rm -r /run/holdfast");
    let changes = "add table ip churn\ndelete table ip churn\n".repeat(50_000);
    host.write("/run/changes", changes);
    let _churn = Background::start(
        host.command("sh")
            .args(["-c", "exec nft -i < /run/changes > /dev/null"]),
    );
    let mut bytes = vec![bytes_to_add(&host, &ipv4(), "busy")];
    bytes.push(bytes_to_add(&host, &ipv4(), "next"));
    assert!(
        bytes[0] < one_listing * 3 / 2 && bytes[1] < usual * 3,
        "{bytes:?}, against {one_listing} and {usual}"
    );
}
