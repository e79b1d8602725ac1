//! The files of a live container stay, and those of a deleted one go.

use std::process::Command;

use holdfast_integration::*;

use crate::support::*;

fn leasing_in(directory: &str) -> Attachment {
    publishing(
        &dual_stack().set("bridge", "ipam.dataDir", directory),
        "web",
    )
}

#[test]
fn a_repeated_add_keeps_the_lease_however_its_directory_is_spelt() {
    let host = need!(Host::new());
    host.sh("ln -s /run/cni /run/link");
    let mut web = host.launch(leasing_in("/var/run/cni"));
    let (addresses, leases) = (web.result().addresses(), host.leases());

    for spelling in [
        "/run/cni",
        "/run/link",
        "/run/netns/../cni/",
        "/var/run/cni",
    ] {
        web.attachment = host.attach(leasing_in(spelling));
        assert_eq!(host.leases(), leases, "with {spelling}");
        assert_eq!(web.result().addresses(), addresses, "with {spelling}");
        host.check_only(&web.attachment).unwrap();
    }

    host.assert_works(&web);
    host.del(&leasing_in("/run/link")).unwrap();
    host.assert_clean();
}

#[test]
fn a_repeated_add_keeps_the_lease_in_a_directory_that_is_mounted_twice() {
    let host = need!(Host::new());
    let _web = host.launch(leasing_in("/run/cni"));
    let leases = host.leases();
    host.sh("mkdir /run/again; mount --bind /run/cni /run/again");

    let web = host.attach(leasing_in("/run/again"));

    assert_eq!(host.leases(), leases);
    host.check_only(&web).unwrap();
}

#[test]
fn a_dead_container_keeps_its_address_from_a_list_that_spells_the_directory_otherwise() {
    let mut host = need!(Host::new());
    let web = host.launch(leasing_in("/var/run/cni")).attachment;
    host.reboot();

    let other = host.launch(Attachment::new(&leasing_in("/run/cni").network, "other"));

    assert_ne!(other.result().ipv4(), web.added().ipv4());
}

fn empty_every_file(host: &Host) {
    for file in host.files("/var/lib/cni") {
        host.write(file, "");
    }
}

#[test]
fn del_removes_a_lease_although_every_file_was_emptied() {
    for told in [Attachment::clone, Attachment::bare] {
        let host = need!(Host::new());
        let web = host.launch(publishing(&dual_stack(), "web"));
        empty_every_file(&host);

        host.del(&told(&web.attachment)).unwrap();

        host.assert_clean();
    }
}

#[test]
fn del_removes_the_emptied_lease_of_a_dead_container() {
    let host = need!(Host::new());
    let dead = host.launch(publishing(&dual_stack(), "web")).kill();
    empty_every_file(&host);

    host.del(&dead).unwrap();

    host.assert_clean();
}

#[test]
fn del_leaves_the_emptied_lease_of_another_container() {
    let host = need!(Host::new());
    let other = host.launch(Attachment::new(&dual_stack(), "other"));
    let leases = host.leases();
    let web = host.launch(publishing(&dual_stack(), "web"));
    empty_every_file(&host);

    host.del(&web.attachment).unwrap();

    assert_eq!(host.leases(), leases);
    host.assert_works(&other);
}

/// Kills each plugin's DEL before each file that it removes, and then runs DEL again.
fn assert_no_kill_leaves_a_file(network: &Network) {
    let host = need!(traced(Host::options()));
    let _container = host.container("web");
    host.del(&host.attach(publishing(network, "web"))).unwrap();
    let usual_files = host.files("/run/holdfast");

    let mut kills = 0;
    for plugin in network.plugins() {
        for number in 1.. {
            let web = host.attach(publishing(network, "web"));
            let launch = |call: &Call| {
                if plugin["type"] != call.plugin {
                    return call.output();
                }
                let mut strace = Command::new(format!("{BIN_DIR}/strace"));
                strace.args(["-o", "/dev/null", "-e"]);
                strace.arg(format!(
                    "inject=/^unlink:error=EINTR:signal=KILL:when={number}"
                ));
                call.output_under(strace)
            };
            let Err(error) = host.del_with(&web, launch) else {
                break;
            };
            assert_eq!(error.code, 0, "not a kill: {error}");
            kills += 1;

            host.del(&web).unwrap();

            let when = format!("{} was killed at removal {number}", plugin["type"]);
            assert_eq!(host.files("/run/holdfast"), usual_files, "{when}");
            assert_eq!((host.journals(), host.leases()), (vec![], vec![]), "{when}");
        }
    }
    assert!(kills >= 2, "DEL removes a lease and a journal at least");
    host.assert_clean();
}

#[test]
fn a_del_that_is_killed_late_and_run_again_leaves_no_file() {
    assert_no_kill_leaves_a_file(&one_address());
}

#[test]
fn a_del_that_is_killed_late_inside_checkpoint_and_run_again_leaves_no_file() {
    assert_no_kill_leaves_a_file(&one_address().inside_checkpoint());
}

#[test]
fn gc_leaves_no_file_of_a_del_that_stopped_halfway() {
    let host = need!(Host::new());
    let earlier = host.launch(publishing(&one_address(), "earlier")).kill();
    host.del(&earlier).unwrap();
    host.sh("exec holdfast gc");
    let usual_files = host.files("/run/holdfast");
    let dead = host.launch(publishing(&one_address(), "web")).kill();
    host.run(&host.call("portmap", Verb::Del, &dead)).unwrap();

    host.sh("exec holdfast gc");

    let mut files = host.files("/run/holdfast");
    // The host's first reclaim starts a counter.
    files.retain(|file| !file.to_string_lossy().contains("/count-reclaims-"));
    assert_eq!(files, usual_files);
    host.assert_clean();
}
