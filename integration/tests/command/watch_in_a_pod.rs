//! `watch` runs only where it can see the plugins' locks.

use holdfast_integration::*;

use crate::support::*;

const REFUSAL: &str = "the host's /run/holdfast is not mounted here";

/// `watch` with the host's network and journals, and a `/run` of its own but for these mounts.
fn in_a_pod<'a>(host: &'a Host, mounts: &[&str]) -> Background<'a> {
    let mut script = String::from("mount -t tmpfs tmpfs /run/pod;");
    for path in mounts.iter().chain(&[SCRATCH, "/run/netns"]) {
        let inside = path.replacen("/run", "/run/pod", 1);
        script += &format!("mkdir -p {path} {inside}; mount --rbind {path} {inside};");
    }
    script += "mount --rbind /run/pod /run; exec holdfast watch --interval 1";
    host.sh("exec mkdir -p /run/pod");
    let mut command = host.command("unshare");
    command.args(["--mount", "sh", "-ec", &script]);
    Background::of(host, "pod", command)
}

#[track_caller]
fn assert_heals(host: &Host, watch: Background, workload: &Workload) {
    watch.wait_to_say("watching");
    host.flush_firewall();
    wait_to_heal(host, workload);
}

#[test]
fn without_the_hosts_run_directory_it_refuses_to_start_and_with_it_it_heals() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    host.flush_firewall();
    let before = everything(&host);

    let said = in_a_pod(&host, &[]).wait_to_fail();

    assert_mentions(&said, &[REFUSAL]);
    assert!(!said.contains("watching"), "{said}");
    assert_eq!(everything(&host), before);
    assert_heals(&host, in_a_pod(&host, &["/run/holdfast"]), &web);
}

#[test]
fn one_that_started_before_the_boots_first_add_ends_with_that_add() {
    let mut host = need!(Host::new());
    for _boot in 0..2 {
        let pod = in_a_pod(&host, &[]);
        pod.wait_to_say("watching");
        let web = launch(&host, "web", 8080);
        assert_mentions(&pod.wait_to_fail(), &[REFUSAL]);
        host.assert_works(&web);
        drop(web);
        host.reboot();
    }
}

#[test]
fn a_mount_of_a_directory_that_has_been_deleted_ends_it() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    let pod = in_a_pod(&host, &["/run/holdfast"]);
    pod.wait_to_say("watching");
    // It may write there between the emptying and the removal.
    wait_until("the removal", || {
        host.try_sh("exec rm -r /run/holdfast").status.success()
    });
    assert_mentions(&pod.wait_to_fail(), &["/run/holdfast", "has been deleted"]);
    assert_heals(&host, in_a_pod(&host, &["/run/holdfast"]), &web);
}

#[test]
fn on_the_host_it_runs_when_new_after_a_reboot_and_without_its_directory() {
    let mut host = need!(Host::new());
    for _boot in 0..2 {
        let watch = Background::watch(&host);
        let web = launch(&host, "web", 8080);
        assert_heals(&host, watch, &web);

        host.sh("exec rm -r /run/holdfast");
        assert_heals(&host, Background::watch(&host), &web);
        drop(web);
        host.reboot();
    }
}
