//! Each test runs its jobs side by side, in `bridge` and `cni/<name>` modes. Throughout, the
//! cluster asserts that no allocation fails, and that no CHECK or ADD of a restart does.

use std::net::IpAddr;

use anyhow::{Context, ensure};
use holdfast_integration::dhcp::Dnsmasq;
use holdfast_integration::{Backend, Host, Network, Plugins, need, wait_until};
use nix::sys::signal::Signal;

use crate::rig::job::{Driver, Job, Mode};
use crate::rig::machine::Machine;
use crate::rig::nomad::Cluster;
use crate::rig::workload::{self, Task, assert_silent};
use crate::rig::{docker, eventually};

fn example() -> Network {
    Network::example("nomad")
}

#[track_caller]
fn assert_each_succeeds(tasks: &[Task], earlier: &[Task]) {
    for (task, earlier) in tasks.iter().zip(earlier) {
        task.assert_succeeds(earlier);
    }
}

#[track_caller]
fn assert_stops_clean(cluster: &Cluster) {
    cluster.stop_jobs();
    // Nomad calls an allocation complete before it sends DEL.
    cluster.machine.wait_until_clean();
}

#[test]
fn a_static_port_answers_again_although_the_agent_was_killed_during_the_stop() {
    let jobs = Job::with_driver(Driver::RawExec);
    let cluster = need!(Cluster::new(Host::options(), example(), &jobs));
    let (host, system) = (&cluster.machine.host, cluster.machine.system());
    let before = cluster.run_jobs();
    cluster.restart_agent();

    host.write(workload::stop_blocker(), "");
    let abandoned = cluster.begin_stopping_jobs();
    cluster.stop_agent(Signal::SIGKILL);
    host.sh(&format!("rm {}", workload::stop_blocker()));
    cluster.start_agent();

    for (task, earlier) in cluster.run_jobs().iter().zip(&before) {
        assert_ne!(task.process, earlier.process);
        // No DEL came, and the old namespace is still mounted, so it keeps its address.
        assert_ne!(task.address, earlier.address);
    }
    cluster.stop_jobs();
    eventually("only the abandoned allocations to stay", || {
        let leftovers = host.leftovers();
        let counts = [
            leftovers.links.len(),
            leftovers.leases.len(),
            leftovers.journals.len(),
        ];
        ensure!(counts == [abandoned.len(); 3], "{leftovers:#?}");
        Ok(())
    });

    for allocation in abandoned {
        system.sh(&format!("ip netns delete {}", allocation.id));
    }
    wait_until("their links to go", || host.leftovers().links.is_empty());
    system.sh("holdfast gc");
    host.assert_clean();
}

#[test]
fn the_same_processes_answer_after_a_firewall_flush_and_an_agent_restart() {
    let cluster = need!(Cluster::new(Host::options(), example(), &Job::ALL));
    assert_agent_restarts_mend_flushes(&cluster);
}

#[test]
fn the_agents_environment_selects_the_iptables_back_end_which_mends_a_flush_too() {
    let options = Host::options().backend(Backend::IptablesLegacy);
    let cluster = need!(Cluster::new(options, example(), &Job::ALL));
    assert_agent_restarts_mend_flushes(&cluster);
    let tables = cluster.machine.host.sh("exec nft list tables");
    assert!(!tables.contains("holdfast"), "{tables}");
}

fn assert_agent_restarts_mend_flushes(cluster: &Cluster) {
    let host = &cluster.machine.host;
    let before = cluster.run_jobs();

    // Nomad loses an allocation that it has not saved, so the clean exit comes first.
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        cluster.reload_firewall();
        for job in Job::ALL {
            assert_silent(host, job.port);
        }
        cluster.stop_agent(signal);
        cluster.start_agent();
        assert_eq!(cluster.tasks(), before);
    }
    assert_stops_clean(cluster);
}

#[test]
fn an_agent_restart_brings_back_the_addresses_that_a_dockerd_restart_took() {
    let jobs = Job::with_driver(Driver::Docker);
    let cluster = need!(Cluster::new(Host::options(), example(), &jobs));
    let before = cluster.run_jobs();

    docker::restart(&cluster.machine);
    cluster.wait_for_restarted_tasks();
    for job in &jobs {
        assert_silent(&cluster.machine.host, job.port);
    }
    cluster.restart_agent();

    assert_each_succeeds(&cluster.tasks(), &before);
    assert_stops_clean(&cluster);
}

#[test]
fn allocations_come_back_to_their_addresses_after_a_reboot() {
    let mut cluster = need!(Cluster::new(Host::options(), example(), &Job::ALL));
    let before = cluster.run_jobs();
    // Nomad saves its allocations' networks only once a minute, and on a clean exit.
    cluster.restart_agent();

    cluster.reboot();

    let after = cluster.tasks();
    assert_each_succeeds(&after, &before);
    cluster.restart_agent();
    assert_eq!(cluster.tasks(), after);
    assert_stops_clean(&cluster);
}

#[test]
fn jobs_started_on_the_reference_plugins_survive_the_swap_and_stop_clean() {
    let network = example().without("checkpoint");
    let options = Host::options().plugins(Plugins::Reference);
    let cluster = need!(Cluster::new(options, network, &Job::ALL));
    let before = cluster.run_jobs();

    cluster.machine.host.install_ours();
    cluster.restart_agent();

    assert_eq!(cluster.tasks(), before);
    assert_stops_clean(&cluster);
}

#[test]
fn a_client_goes_to_holdfast_through_a_flush_and_back_with_its_tasks_answering() {
    // The example's own names would pass for leftovers of ours.
    let mut network = example()
        .without("checkpoint")
        .set("bridge", "bridge", "own0");
    network.0["name"] = "own".into();
    let options = Host::options().plugins(Plugins::Reference);
    let cluster = need!(Cluster::new(options, network, &Job::ALL));
    let (host, system) = (&cluster.machine.host, cluster.machine.system());
    let before = cluster.run_jobs();

    cluster.while_tasks_answer(&before, || {
        host.install_ours();
        cluster.machine.start_watch();
        system.wait_for_log("watch", &["watching"]);
        wait_until("all four to be adopted", || {
            system.log("watch").matches("adopted ").count() == 4
        });
    });
    cluster.reload_firewall();
    assert_eq!(cluster.tasks(), before);
    cluster.while_tasks_answer(&before, || {
        system.stop("watch", Signal::SIGTERM);
        host.put_reference_back().unwrap();
        system.sh("holdfast hand-back");
        host.assert_holdfast_has_left();
        // It sends the reference's CHECK for each.
        cluster.restart_agent();
    });

    assert_eq!(cluster.tasks(), before);
    cluster.stop_jobs();
    wait_until("the reference's DELs", || host.leases().is_empty());
    // This removes what `allowPublishedPorts` made.
    system.sh("holdfast hand-back");
    cluster.machine.wait_until_clean();
}

#[test]
fn why_names_dockers_policy_and_its_redirect_of_the_same_port() {
    let job = Job::new("docker-cni", Driver::Docker, Mode::Cni, 18083);
    let network = example().set("firewall", "allowPublishedPorts", false);
    let cluster = need!(Cluster::new(Host::options(), network, &[job]));
    let system = cluster.machine.system();
    cluster.run_jobs();
    let assert_mentions = |words: &str| {
        let report = system.sh("holdfast why docker-cni --json || true");
        assert!(report.contains(words), "no {words:?} in {report}");
    };
    assert_mentions("the answer goes back");

    system.sh("iptables -F CNI-ADMIN");
    assert_mentions("dropped by the policy of chain FORWARD");

    system.sh(&format!(
        "docker run --detach --publish 18083:80 {}",
        workload::PAUSE_IMAGE
    ));
    assert_mentions("in chain DOCKER, in table nat");
}

#[test]
fn watch_brings_back_the_addresses_after_a_dockerd_restart_alone() {
    let jobs = Job::with_driver(Driver::Docker);
    let cluster = need!(Cluster::new(Host::options(), example(), &jobs));
    cluster.machine.start_watch();
    let before = cluster.run_jobs();

    docker::restart(&cluster.machine);

    let after = cluster.tasks();
    assert_each_succeeds(&after, &before);
    cluster.restart_agent();
    assert_eq!(cluster.tasks(), after);
    assert_stops_clean(&cluster);
}

#[test]
fn watch_mends_a_firewall_flush_with_no_agent_restart() {
    let cluster = need!(Cluster::new(Host::options(), example(), &Job::ALL));
    cluster.machine.start_watch();
    let before = cluster.run_jobs();

    cluster.reload_firewall();

    assert_eq!(cluster.tasks(), before);
    assert_stops_clean(&cluster);
}

/// Runs a Docker task on `network`, which has `tuning`, through a restart of dockerd and a reboot.
fn assert_comes_through_unchanged(
    network: Network,
    direct_address: Option<IpAddr>,
    buckets: usize,
) {
    let job = Job::new("docker-cni", Driver::Docker, Mode::Cni, 18083);
    let mut cluster = need!(Cluster::new(Host::options(), network, &[job]));
    cluster.direct_address = direct_address;
    cluster.machine.start_watch();
    let limits = |cluster: &Cluster| {
        let queues = "tc qdisc show | grep -o 'rate .*' | sort; ip -o link show type ifb | grep -c bwp || true";
        cluster.machine.host.sh(queues)
    };
    let mut before = cluster.run_jobs();
    let first_limits = limits(&cluster);
    assert_eq!((before[0].mtu, before[0].somaxconn), (1400, 77));
    assert_eq!(first_limits.matches("rate").count(), buckets);

    let restart_dockerd = |cluster: &mut Cluster| docker::restart(&cluster.machine);
    let reboot = |cluster: &mut Cluster| {
        // Nomad saves its allocations' networks only once a minute, and on a clean exit.
        cluster.restart_agent();
        cluster.reboot();
        cluster.machine.start_watch();
    };
    for upheaval in [restart_dockerd, reboot] {
        upheaval(&mut cluster);
        let after = cluster.tasks();
        assert_each_succeeds(&after, &before);
        assert_eq!(limits(&cluster), first_limits);
        before = after;
    }
    assert_stops_clean(&cluster);
}

#[test]
fn a_macvlan_task_comes_through_a_dockerd_restart_and_a_reboot_unchanged() {
    let network = Network::stacked("lan", "macvlan", 9).tuned();
    assert_comes_through_unchanged(network, Some([192, 0, 2, 100].into()), 0);
}

#[test]
fn a_tuned_and_shaped_task_comes_through_a_dockerd_restart_and_a_reboot_unchanged() {
    let network = example().without("checkpoint").tuned().shaped();
    assert_comes_through_unchanged(network, None, 2);
}

#[test]
fn a_macvlan_task_keeps_its_dhcp_lease_through_a_daemon_restart_a_dockerd_restart_and_a_reboot() {
    let job = Job::new("docker-cni", Driver::Docker, Mode::Cni, 18083);
    let mut cluster = need!(Cluster::new(Host::options(), Network::leased(), &[job]));
    let server = need!(Dnsmasq::start(&cluster.machine.host, &[]));
    cluster.machine.start_dhcp_daemon();
    cluster.machine.start_watch();
    cluster.submit_jobs();
    let address = eventually("a lease", || server.leased().pop().context("none"));
    cluster.direct_address = Some(address);
    let before = cluster.tasks();

    cluster.machine.system().stop("dhcp", Signal::SIGKILL);
    cluster.machine.start_dhcp_daemon();
    server.wait_for_renewal(address);
    assert_eq!(cluster.tasks(), before);

    docker::restart(&cluster.machine);
    let after = cluster.tasks();
    assert_each_succeeds(&after, &before);
    server.wait_for_renewal(address);

    // Nomad saves its allocations' networks only once a minute, and on a clean exit.
    cluster.restart_agent();
    cluster.reboot_with(Machine::start_dhcp_daemon);
    assert_each_succeeds(&cluster.tasks(), &after);
    server.wait_for_renewal(address);

    assert_stops_clean(&cluster);
    wait_until("the release", || server.leased().is_empty());
}
