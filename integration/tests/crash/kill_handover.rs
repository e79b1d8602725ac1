//! The kill sweep for `holdfast adopt` and `holdfast hand-back`.

use holdfast_integration::*;
use serde_json::json;

use crate::sweep::{Axe, SAMPLE, sweep};

/// What comes between the kill and the next run.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Meanwhile {
    Nothing,
    /// The runtime's DEL of the first container.
    Del,
    /// As from a `watch` that was left running.
    Repair,
}

#[derive(Debug)]
struct Case {
    backend: Backend,
    is_stacked: bool,
    meanwhile: Meanwhile,
}

const fn case(backend: Backend, is_stacked: bool, meanwhile: Meanwhile) -> Case {
    Case {
        backend,
        is_stacked,
        meanwhile,
    }
}

const CASES: [Case; 7] = [
    case(Backend::IptablesNft, false, Meanwhile::Repair),
    case(Backend::IptablesNft, false, Meanwhile::Del),
    case(Backend::Nftables, false, Meanwhile::Nothing),
    case(Backend::Nftables, false, Meanwhile::Repair),
    case(Backend::IptablesLegacy, false, Meanwhile::Nothing),
    case(Backend::IptablesNft, true, Meanwhile::Nothing),
    case(Backend::IptablesNft, true, Meanwhile::Repair),
];

impl Case {
    /// On a bridge, the first two want one port. The third shares a change of the rules with one of them.
    fn launch(&self, host: &Host) -> Vec<Workload> {
        let network = match self.is_stacked {
            true => Network::stacked("net", "macvlan", 9),
            false => Network::bridged("net", &["10.1.0.0/24"]).at_version("1.0.0"),
        };
        let on_port = |(id, port)| {
            Attachment::new(&network, id)
                .scheduled()
                .port(port, SERVED_PORT)
        };
        let all = [("first", 8080), ("second", 8080), ("third", 8081)];
        Vec::from(all.map(|one| host.launch_cached(on_port(one))))
    }

    #[track_caller]
    fn assert_traffic(&self, host: &Host, workloads: &[Workload], holder: &str) {
        for one in workloads {
            let server = host.outside_server(HOST_V4);
            one.container.assert_reaches(server, "outside");
        }
        if !self.is_stacked {
            host.outside().assert_reaches((HOST_V4, 8080), holder);
            host.outside().assert_reaches((HOST_V4, 8081), "third");
        }
    }

    /// Kills the command, and runs it again. `holder` has the port at first.
    fn run_twice(
        &self,
        host: &Host,
        command: &str,
        workloads: &mut Vec<Workload>,
        mut holder: &str,
        axe: &mut Axe,
    ) {
        // The tracer starts plugins.
        host.install_script("command", &format!("exec holdfast {command} >&2"));
        let call = host.plain_call("command", Verb::Version, &json!({}));
        let output = host.enter(|| axe.launch(&call));
        axe.spared(call.interpret(&output).map(drop));
        self.assert_traffic(host, workloads, holder);
        match self.meanwhile {
            Meanwhile::Nothing => {}
            Meanwhile::Del => {
                let first = workloads.remove(0);
                host.del(&first.attachment).unwrap();
                first.kill();
                holder = "second";
            }
            Meanwhile::Repair => drop(host.try_sh("exec holdfast repair")),
        }
        host.sh(&format!("exec holdfast {command}"));
        self.assert_traffic(host, workloads, holder);
    }
}

fn adopt(case: &Case, axe: &mut Axe) {
    let options = Host::options().backend(case.backend);
    let host = options.plugins(Plugins::Reference).start().unwrap();
    let mut workloads = case.launch(&host);
    host.install_ours();
    case.run_twice(&host, "adopt", &mut workloads, "first", axe);

    assert_eq!(host.journals().len(), workloads.len());
    assert_eq!(host.findings("error"), [""; 0]);
    for one in &workloads {
        let links = host.sh("exec ip link show") + &one.container.sh("exec ip link show");
        let tag = format!("-{}\n", one.result().ipv4());
        assert!(links.contains(&tag), "no tag in {links}");
    }
    host.flush_firewall();
    host.sh("exec holdfast repair");
    case.assert_traffic(&host, &workloads, &workloads[0].attachment.id);
    for one in &workloads {
        host.del(&one.attachment.bare()).unwrap();
    }
    host.assert_clean();
}

fn hand_back(case: &Case, axe: &mut Axe) {
    let host = Host::options().backend(case.backend).start().unwrap();
    let mut workloads = case.launch(&host);
    host.put_reference_back().unwrap();
    case.run_twice(&host, "hand-back", &mut workloads, "second", axe);

    host.assert_holdfast_has_left();
    assert_eq!(host.leases().len(), workloads.len());
    for one in &workloads {
        assert!(!one.container.sh("exec ip link show").contains("holdfast"));
        host.check(&one.attachment).unwrap();
        host.del(&one.attachment).unwrap();
    }
    host.assert_clean();
}

#[test]
fn a_killed_adopt_leaves_traffic_flowing_and_the_next_one_ends_right() {
    need!(Host::options().plugins(Plugins::Reference).start());
    sweep(&CASES, SAMPLE, adopt);
}

#[test]
fn a_killed_hand_back_leaves_traffic_flowing_and_the_next_one_ends_right() {
    need!(Host::options().plugins(Plugins::Reference).start());
    sweep(&CASES, SAMPLE, hand_back);
}
