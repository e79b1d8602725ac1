//! Consul Connect under real Nomad, Consul and Docker. One request covers it all: from outside to a static
//! port, the dashboard, its sidecar, the host port of the api's sidecar, and the api.

use anyhow::ensure;
use holdfast_integration::{HOST_V4, Host, Missing, Network, need};

use crate::rig::job::{Driver, Job, Mode};
use crate::rig::machine::Machine;
use crate::rig::nomad::{Cluster, Extras};
use crate::rig::workload::{self, Task};
use crate::rig::{consul, docker, eventually};

const PORT: u16 = 18090;
const CONSUL: Extras = Extras {
    is_old: false,
    has_consul: true,
    has_acls: false,
};

fn start(extras: Extras, is_transparent: bool) -> Result<Cluster, Missing> {
    let jobs = [
        Job::new("api", Driver::Docker, Mode::Api { is_transparent }, 0),
        Job::new("dashboard", Driver::Docker, Mode::Dashboard, PORT),
    ];
    let cluster = Cluster::with(extras, Host::options(), Network::example("nomad"), &jobs)?;
    cluster.submit_jobs();
    Ok(cluster)
}

fn ask(cluster: &Cluster) -> anyhow::Result<Task> {
    workload::task_at(cluster.machine.host.outside(), HOST_V4, PORT)
}

/// The api's task, once it answers through the mesh.
#[track_caller]
fn api(cluster: &Cluster) -> Task {
    eventually("the api to answer through the mesh", || {
        cluster.require_running()?;
        ask(cluster)
    })
}

/// That shows the mesh to be in the request's way.
#[track_caller]
fn assert_an_intention_stops_it(cluster: &Cluster, api_task: &Task) {
    let intend = |action| {
        cluster.server.sh(&consul::command(&format!(
            "intention create -replace -{action} dashboard api"
        )))
    };
    intend("deny");
    eventually("the intention to hold", || {
        ensure!(ask(cluster).is_err(), "it still answers");
        Ok(())
    });
    intend("allow");
    assert_eq!(api(cluster), *api_task);
}

fn answers_in_clear(cluster: &Cluster, api: &Task) -> bool {
    workload::task_at(&cluster.machine.host, api.address, workload::PORT).is_ok()
}

fn assert_stops_clean(cluster: &Cluster) {
    cluster.stop_jobs();
    cluster.machine.wait_until_clean();
}

#[test]
fn the_mesh_outlasts_an_agent_restart_a_new_job_a_rotated_token_and_a_flush() {
    let cluster = need!(start(
        Extras {
            has_acls: true,
            ..CONSUL
        },
        false
    ));
    let first = api(&cluster);
    assert!(
        answers_in_clear(&cluster, &first),
        "only a transparent proxy stops that"
    );

    let [old_token, secret] = consul::new_token(&cluster.server);
    cluster.write_settings(&secret);
    cluster.restart_agent();
    assert_eq!(api(&cluster), first);
    assert_stops_clean(&cluster);
    cluster.submit_jobs();
    let second = api(&cluster);
    assert_ne!(second.process, first.process);

    let [_, secret] = consul::new_token(&cluster.server);
    cluster.write_settings(&secret);
    cluster.server.sh(&consul::command(&format!(
        "acl token delete -id {old_token}"
    )));
    cluster.restart_agent();
    assert_eq!(api(&cluster), second);

    cluster.reload_firewall();
    assert!(ask(&cluster).is_err());
    cluster.restart_agent();
    assert_eq!(api(&cluster), second);
    assert_an_intention_stops_it(&cluster, &second);
    assert_stops_clean(&cluster);
}

/// Under `watch`, or else with an agent restart to send CHECK.
fn assert_outlasts_a_dockerd_restart_and_a_reboot(
    extras: Extras,
    is_transparent: bool,
    is_watched: bool,
) {
    let mut cluster = need!(start(extras, is_transparent));
    let watch = |machine: &Machine| {
        if is_watched {
            machine.start_watch();
        }
    };
    watch(&cluster.machine);
    let mut before = api(&cluster);
    // Nomad saves its allocations' networks only once a minute, and on a clean exit.
    cluster.restart_agent();
    for reboots in [false, true] {
        assert_eq!(answers_in_clear(&cluster, &before), !is_transparent);
        if reboots {
            cluster.reboot_with(watch);
        } else {
            docker::restart(&cluster.machine);
            if !is_watched {
                cluster.restart_agent();
            }
        }
        let after = api(&cluster);
        after.assert_succeeds(&before);
        before = after;
    }
    assert_eq!(answers_in_clear(&cluster, &before), !is_transparent);
    cluster.machine.system().sh("holdfast doctor");
    assert_an_intention_stops_it(&cluster, &before);
    assert_stops_clean(&cluster);
}

#[test]
fn the_mesh_outlasts_a_dockerd_restart_and_a_reboot() {
    assert_outlasts_a_dockerd_restart_and_a_reboot(CONSUL, false, false);
}

#[test]
fn a_transparent_proxy_task_comes_back_inside_the_mesh() {
    assert_outlasts_a_dockerd_restart_and_a_reboot(CONSUL, true, false);
}

#[test]
fn under_watch_a_transparent_proxy_task_comes_back_inside_the_mesh() {
    assert_outlasts_a_dockerd_restart_and_a_reboot(CONSUL, true, true);
}

#[test]
fn under_watch_the_mesh_comes_back_on_a_nomad_that_sends_no_check() {
    assert_outlasts_a_dockerd_restart_and_a_reboot(
        Extras {
            is_old: true,
            ..CONSUL
        },
        false,
        true,
    );
}
