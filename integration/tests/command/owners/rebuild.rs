//! A rebuild replays the whole list, and no packet passes until all of it has succeeded.

use std::fs::File;
use std::thread;

use holdfast_integration::*;
use serde_json::json;

use super::{dual_stack, task_in};
use crate::support::*;

/// A task, and the sidecar that every TCP connection to it must meet.
struct Meshed {
    task: Workload,
    _sidecar: Node,
}

impl Meshed {
    fn beside(host: &Host, task: Workload) -> Self {
        let sidecar = host.node_at("sidecar", task.container.path()).unwrap();
        sidecar.serve(SIDECAR_PORT);
        Self {
            task,
            _sidecar: sidecar,
        }
    }

    fn launch(host: &Host, network: &Network) -> Self {
        host.install_mesh_plugin();
        let task = Attachment::nomad_on(network, "web").port(8080, SERVED_PORT);
        let task = host.launch(task.with_sidecar());
        host.cache(&task.attachment);
        let meshed = Self::beside(host, task);
        meshed.assert_works(host);
        meshed
    }

    /// As after a restart of dockerd. Nomad's CHECK does not have the arguments of its ADD.
    fn restart(self, host: &Host) -> Self {
        let Self { task, _sidecar } = self;
        drop(_sidecar);
        let mut attachment = task.kill();
        attachment.args = Attachment::nomad("web").args;
        let container = host.container("web");
        container.serve(SERVED_PORT);
        Self::beside(
            host,
            Workload {
                container,
                attachment,
            },
        )
    }

    #[track_caller]
    fn assert_works(&self, host: &Host) {
        assert_eq!(
            host.outside().tcp((HOST_V4, 8080)).unwrap().server,
            "sidecar"
        );
        assert_eq!(host.outside().udp((HOST_V4, 8080)).unwrap().server, "web");
    }

    #[track_caller]
    fn assert_cut_off(&self, host: &Host) {
        host.outside().assert_unreachable((HOST_V4, 8080));
        for address in self.task.result().addresses() {
            host.assert_unreachable((address, SERVED_PORT));
            self.task
                .container
                .assert_unreachable(host.outside_server(address));
        }
    }
}

fn lists() -> [Network; 3] {
    [
        Network::nomad().in_mesh(),
        dual_stack().in_mesh().with_checkpoint(),
        dual_stack().in_mesh().inside_checkpoint(),
    ]
}

#[test]
fn a_task_in_a_new_namespace_is_back_inside_its_mesh() {
    for network in lists() {
        let host = &need!(Host::new());
        let web = Meshed::launch(host, &network).restart(host);

        host.check(&web.task.attachment).unwrap();

        web.assert_works(host);
        assert_healthy(host);
        assert!(
            !web.task
                .container
                .sh("nft list tables")
                .contains("holdfast")
        );
    }
}

#[test]
fn a_deleted_link_comes_back_although_the_redirects_have_outlasted_it() {
    for network in lists() {
        let host = &need!(Host::new());
        let web = Meshed::launch(host, &network);
        web.task.container.sh("ip link delete eth0");

        holdfast(host, "repair");

        web.assert_works(host);
    }
}

#[test]
fn no_packet_passes_while_a_plugin_is_at_work_or_after_it_was_killed() {
    for network in lists() {
        let host = &need!(Host::new());
        let web = Meshed::launch(host, &network).restart(host);
        let (started, go) = (format!("{SCRATCH}/started"), format!("{SCRATCH}/go"));
        let hook = format!(
            "touch {started}; until [ -e {go} ]; do sleep 0.05; done; kill -9 $PPID; exit 1"
        );
        host.write(Host::mesh_hook(), hook);

        thread::scope(|scope| {
            let check = scope.spawn(|| host.check(&web.task.attachment));
            wait_until("the plugin", || {
                check.is_finished() || host.enter(|| File::open(&started).is_ok())
            });
            let verdict =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| web.assert_cut_off(host)));
            host.write(&go, "");
            verdict.unwrap();
            check.join().unwrap().unwrap_err();
        });
        web.assert_cut_off(host);
        assert_mentions(
            &Diagnosis::of(host).only("error broken").to_string(),
            &["unfinished"],
        );

        host.write(Host::mesh_hook(), "");
        let _watch = Background::watch(host);
        wait_until("the rebuild", || {
            host.check_only(&web.task.attachment).is_ok()
        });
        web.assert_works(host);
    }
}

#[test]
fn a_plugin_that_fails_leaves_the_task_without_a_network_and_is_named() {
    for network in lists() {
        let host = &need!(Host::new());
        let web = Meshed::launch(host, &network).restart(host);
        host.write(
            Host::mesh_hook(),
            r#"echo '{"code": 999, "msg": "no mesh today"}'; exit 1"#,
        );

        host.check(&web.task.attachment)
            .unwrap_err()
            .assert_mentions(&[MESH_PLUGIN, "no mesh today"]);

        web.assert_cut_off(host);
        assert_mentions(
            &Diagnosis::of(host).only("error broken").to_string(),
            &[MESH_PLUGIN],
        );
        assert_mentions(&refusal(host, "why 8080"), &["no packet passes"]);
        assert_mentions(&refusal(host, "repair"), &["no mesh today"]);
        host.check_only(&web.task.attachment).unwrap_err();

        // The namespace may get another interface of this name.
        host.del(&web.task.attachment).unwrap();
        host.assert_clean();
        assert!(
            !web.task
                .container
                .sh("nft list tables")
                .contains("holdfast")
        );
    }
}

#[test]
fn a_rebuild_goes_on_from_the_plugin_that_failed() {
    let host = &need!(Host::new());
    let broken = format!("{SCRATCH}/broken");
    host.install_script(
        "last",
        &format!(
            "[ ! -e {broken} ] || exit 1; [ $CNI_COMMAND != ADD ] || exec {CNI_PATH}/loopback"
        ),
    );
    let web = Meshed::launch(
        host,
        &Network::nomad().in_mesh().then(json!({"type": "last"})),
    )
    .restart(host);
    host.write(&broken, "");
    host.check(&web.task.attachment).unwrap_err();

    host.sh(&format!("rm {broken}"));
    holdfast(host, "repair");

    web.assert_works(host);
}

#[test]
fn a_cache_that_cannot_be_read_opens_nothing() {
    let host = &need!(Host::new());
    let web = Meshed::launch(host, &Network::nomad().in_mesh()).restart(host);
    host.write(web.task.attachment.cache_path(), "");

    host.check(&web.task.attachment)
        .unwrap_err()
        .assert_mentions(&[CACHE_DIR]);

    web.assert_cut_off(host);
}

#[test]
fn nomads_add_fails_where_its_tasks_would_stay_behind_without_a_network() {
    for tasks_run in [true, false] {
        let host = need!(Host::options().env("HOLDFAST_REPAIR", "never").start());
        let attachment = host.launch(Attachment::nomad("web")).kill();
        let second = host.container("second");
        let _task = tasks_run.then(|| task_in(&second));
        host.check(&attachment.in_netns(&second.path()))
            .unwrap_err();

        let third = host.container("third");
        let added = host.add(&mut attachment.in_netns(&third.path()));

        assert_eq!(
            added.is_err_and(|error| error.mentions("would have no network")),
            tasks_run
        );
        assert_eq!(third.link("eth0").is_none(), tasks_run);
        host.del(&attachment).unwrap();
        assert!(!host.sh("ls /run/holdfast").contains("failed-"));
    }
}

#[test]
fn an_add_that_could_not_be_undone_is_never_completed() {
    for network in [ipv4(), ipv4().inside_checkpoint()] {
        let host = need!(Host::new());
        launch(&host, "first", 8081);
        let container = host.container("web");
        let stuck = stop_holding_the_rules(&host);
        let impatient = |call: &Call| call.clone().with_env("HOLDFAST_TIMEOUT", "1").output();
        let mut web = Attachment::new(&network, "web").port(8080, SERVED_PORT);
        let error = host.add_with(&mut web, impatient).unwrap_err();
        let holder = format!("process {} (", stuck.id());
        error.assert_mentions(&[&holder, "stopped"]);
        let errors = json!(host.findings("error")).to_string();
        assert_mentions(&errors, &["\"lock\"", &holder]);
        drop(stuck);

        holdfast(&host, "repair");

        assert!(container.link("eth0").is_none());
        host.del(&web).unwrap();
    }
}

/// A repair that is stopped in the middle of a change of the rules, which it makes through a program.
fn stop_holding_the_rules(host: &Host) -> daemons::Daemon {
    let conditions = json!(["-s", "192.0.2.0/24"]);
    let gated =
        Network::bridged("gated", &["10.9.0.0/24"]).set("portmap", "conditionsV4", conditions);
    host.launch(Attachment::new(&gated, "gated").port(8089, SERVED_PORT));
    host.sh("iptables -t nat -F CNI-HOSTPORT-DNAT");
    for name in ["iptables-restore", "iptables-nft-restore"] {
        host.write_script(&format!("{SCRATCH}/trap/{name}"), "kill -STOP $PPID");
    }
    let path = format!(
        "{SCRATCH}/trap:{}",
        host.env()[std::ffi::OsStr::new("PATH")].display()
    );
    let repair = daemons::Daemon::start(
        host.command(format!("{BIN_DIR}/holdfast"))
            .arg("repair")
            .env("PATH", path),
    );
    let status = format!("/proc/{}/status", repair.id());
    wait_until("the repair to stop", || {
        std::fs::read_to_string(&status)
            .unwrap()
            .contains("stopped")
    });
    repair
}

#[test]
fn firewalld_is_asked_with_the_rules_unlocked() {
    let host = need!(Host::new());
    let firewalld = need!(daemons::Firewalld::start(&host, daemons::USUAL_SOCKET));
    let zoned = Network::bridged("zoned", &["10.9.0.0/24"]).set("firewall", "backend", "firewalld");
    let container = host.container("zoned");
    let signal = |name| host.sh(&format!("kill -{name} {}", firewalld.process()));
    signal("STOP");

    thread::scope(|scope| {
        let slow = scope.spawn(|| host.attach(Attachment::new(&zoned, "zoned")));
        wait_until("its bridge's ADD", || {
            container.link("eth0").is_some()
                && host.read(&host.journals()[0]).contains("plugin.firewall")
        });
        let _other = host.container("other");
        let impatient = |call: &Call| call.clone().with_env("HOLDFAST_TIMEOUT", "2").output();
        let added = host.add_with(&mut Attachment::new(&ipv4(), "other"), impatient);
        signal("CONT");
        slow.join().unwrap();
        added.unwrap();
    });
    assert_eq!(firewalld.sources("trusted"), ["10.9.0.2/32"]);
}

#[test]
fn an_add_inside_checkpoint_outlasts_flushes() {
    let host = need!(Host::new());
    let mut web =
        host.launch(Attachment::new(&ipv4().inside_checkpoint(), "web").port(8080, SERVED_PORT));

    thread::scope(|scope| {
        let adds =
            scope.spawn(|| (0..60).try_for_each(|_| host.add(&mut web.attachment).map(drop)));
        while !adds.is_finished() {
            host.flush_firewall();
        }
        adds.join().unwrap().unwrap();
    });

    host.add(&mut web.attachment).unwrap();
    host.assert_works(&web);
}
