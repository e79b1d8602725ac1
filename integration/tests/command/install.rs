//! `holdfast install` and `holdfast uninstall`.

use holdfast_integration::*;

use crate::support::*;

const INSTALL: &str = "install --from /run/new --to /run/bin";
const UNINSTALL: &str = "uninstall --to /run/bin";
/// Every call with which the two change a directory.
const CHANGES: &str =
    "write,fchmod,fsync,mkdir,mkdirat,link,linkat,rename,renameat,renameat2,unlink,unlinkat,rmdir";

/// A host whose plugins are small files of every kind, and a release that is as small: the
/// installer knows a plugin by its first page.
fn host_with_small_files() -> Result<Host, Missing> {
    let host = Host::new()?;
    host.add_tool(&tools::STRACE.get()?);
    host.sh(&format!(
        "mkdir /run/new /run/bin
         for plugin in {}; do head -c 4096 {CNI_PATH}/$plugin > /run/new/$plugin; done
         cd /run/bin
         for plugin in bridge cni flannel; do echo their $plugin > $plugin; done
         chmod 700 bridge; ln cni loopback; ln -s cni portmap; ln -s /nowhere ptp",
        product::PLUGINS.join(" ")
    ));
    Ok(host)
}

fn listing(host: &Host) -> String {
    host.sh("cd /run/bin; find . -mindepth 1 -printf '%p %y %m %l\n' | sort; find . -type f | sort | xargs cksum")
}

fn assert_installed(host: &Host) {
    host.sh("cd /run/new; for plugin in *; do
               cmp $plugin /run/bin/$plugin; [ \"$(stat -c '%F %h %a' /run/bin/$plugin)\" = 'regular file 1 755' ]
             done");
}

#[test]
fn what_install_replaces_comes_back_as_it_was_however_often_each_is_run() {
    let host = need!(host_with_small_files());
    let before = listing(&host);

    let said = holdfast(&host, INSTALL);
    assert_mentions(&said, &["installed 19 plugins", "kept 4 former files"]);
    assert_installed(&host);
    assert_eq!(host.read("/run/bin/cni"), "their cni\n");
    assert_mentions(&holdfast(&host, INSTALL), &["up to date"]);

    host.sh("for plugin in /run/new/*; do echo another build >> $plugin; done");
    holdfast(&host, INSTALL);
    assert_installed(&host);

    let said = holdfast(&host, UNINSTALL);
    assert_mentions(&said, &["put back 4 former files and removed 15 plugins"]);
    assert_eq!(listing(&host), before);
    holdfast(&host, UNINSTALL);
    assert_eq!(listing(&host), before);
}

#[test]
fn the_file_that_another_installer_wrote_last_is_the_one_that_is_left() {
    let host = need!(host_with_small_files());
    holdfast(&host, INSTALL);
    host.sh("echo newer > /run/bin/bridge; rm /run/bin/portmap");
    holdfast(&host, INSTALL);
    assert_installed(&host);
    host.sh("echo newest > /run/bin/loopback");

    holdfast(&host, UNINSTALL);

    let left = host.sh("cd /run/bin; cat bridge loopback portmap cni; ls -A");
    let files = "bridge\ncni\nflannel\nloopback\nportmap\nptp\n";
    assert_eq!(
        left,
        format!("newer\nnewest\ntheir cni\ntheir cni\n{files}")
    );
}

#[test]
fn an_install_that_cannot_finish_changes_nothing() {
    let host = need!(host_with_small_files());
    for (obstacle, reason, undo) in [
        (
            "mv /run/new/static /run",
            "--from",
            "mv /run/static /run/new",
        ),
        (
            "mkdir /run/bin/static",
            "is a directory",
            "rmdir /run/bin/static",
        ),
        (
            "mv /run/bin /run/old; mkdir /run/bin; mount -t tmpfs -o size=40k tmpfs /run/bin; cp -a /run/old/. /run/bin",
            "No space left",
            "mount -o remount,size=1m /run/bin",
        ),
    ] {
        host.sh(obstacle);
        let before = listing(&host);
        assert_mentions(&refusal(&host, INSTALL), &[reason]);
        assert_eq!(listing(&host), before, "{obstacle}");
        host.sh(undo);
    }
    holdfast(&host, INSTALL);
}

/// The calls of `holdfast` that change the directory, with each descriptor's path.
fn trace(host: &Host, arguments: &str) -> Vec<String> {
    host.sh(&format!(
        "exec strace -qy -o /run/trace -e trace={CHANGES} holdfast {arguments}"
    ));
    host.read("/run/trace").lines().map(String::from).collect()
}

#[test]
fn later_plugins_go_first_and_nothing_is_replaced_before_it_is_safe_on_disk() {
    let host = need!(host_with_small_files());
    let calls = trace(&host, INSTALL);
    let after = |start: usize, call: &str, object: &str| {
        let is_it = |line: &String| line.starts_with(call) && line.contains(object);
        let found = calls[start..].iter().position(is_it);
        start + found.unwrap_or_else(|| panic!("no {call} of {object} in {calls:#?}"))
    };
    let replaced = |plugin| after(0, "rename", &format!("\"/run/bin/{plugin}\""));

    let order = ["checkpoint", "portmap", "tuning", "bridge", "host-local"];
    assert!(order.map(replaced).is_sorted());
    assert!(after(0, "fsync", "/.bridge.new>") < replaced("bridge"));
    let kept = after(0, "link", "/.before-holdfast/bridge");
    assert!(after(kept, "fsync", "/.before-holdfast>") < replaced("bridge"));
    assert!(after(replaced("bridge"), "fsync", "/run/bin>") < replaced("host-local"));
}

#[test]
fn a_kill_at_any_call_leaves_every_plugin_whole_and_loses_no_former_file() {
    let host = need!(host_with_small_files());
    let before = listing(&host);
    for (victim, start) in [(INSTALL, UNINSTALL), (UNINSTALL, INSTALL)] {
        holdfast(&host, start);
        let calls = trace(&host, victim);
        let names = Vec::from_iter(
            calls
                .iter()
                .filter_map(|line| Some(line.split_once('(')?.0)),
        );
        assert!(names.len() > 40, "{calls:#?}");
        for (index, name) in names.iter().enumerate() {
            let nth = names[..=index].iter().filter(|one| *one == name).count();
            host.sh(&format!(
                "holdfast {start}; cd /run/bin; status=0
                 strace -o /dev/null -e inject={name}:signal=KILL:when={nth} holdfast {victim} || status=$?
                 [ $status = 137 ]
                 for plugin in bridge loopback portmap; do
                   grep -q '^their ' $plugin || cmp $plugin /run/new/$plugin
                 done
                 holdfast {UNINSTALL}"
            ));
            assert_eq!(listing(&host), before, "{victim}: {name} {nth}");
        }
    }
}

pub fn install_in_cni_path(host: &Host) {
    host.set_env("CNI_PATH", CNI_PATH);
    let command = product::directory().join("holdfast");
    let command = command.display();
    host.sh(&format!(
        "ln -sf '{command}' {BIN_DIR}; exec holdfast install --to {CNI_PATH}"
    ));
}

#[test]
fn uninstall_hands_running_containers_to_the_former_plugins() {
    let host = need!(Host::options().plugins(Plugins::Reference).start());
    let theirs = launch_cached(&host, ipv4(), "theirs", 8080);
    install_in_cni_path(&host);
    holdfast(&host, "adopt");
    let ours = launch_cached(&host, ipv4(), "ours", 8081);

    let said = holdfast(&host, &format!("uninstall --to {CNI_PATH}"));

    assert_mentions(&said, &["handed back 2 attachments"]);
    host.assert_holdfast_has_left();
    for workload in [theirs, ours] {
        host.assert_works(&workload);
        host.del(&workload.attachment).unwrap();
    }
    host.assert_clean();
}

#[test]
fn checkpoint_stays_for_the_containers_whose_list_has_it() {
    let host = need!(Host::options().plugins(Plugins::Reference).start());
    install_in_cni_path(&host);
    let web = launch_cached(&host, ipv4().with_checkpoint(), "web", 8080);

    for _ in 0..2 {
        let said = holdfast(&host, &format!("uninstall --to {CNI_PATH}"));
        assert_mentions(&said, &["stay Holdfast's", "checkpoint"]);
    }

    host.assert_works(&web);
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn uninstall_does_not_leave_a_running_container_without_its_plugins() {
    let host = need!(Host::options().plugins(Plugins::None).start());
    need!(host.install_reference(&["portmap"]));
    install_in_cni_path(&host);
    let web = launch(&host, "web", 8080);
    let files = || host.sh(&format!("exec ls -AiR {CNI_PATH}"));
    let before = (everything(&host), files());
    let uninstall = format!("uninstall --to {CNI_PATH}");

    let said = refusal(&host, &uninstall);

    assert_mentions(&said, &["nothing was changed", "bridge", "host-local"]);
    assert_eq!((everything(&host), files()), before);
    holdfast(&host, &format!("{uninstall} --files-only"));
    assert_eq!(host.sh(&format!("exec ls -A {CNI_PATH}")), "portmap\n");
    assert_eq!(everything(&host), before.0);
    host.assert_works(&web);
}

#[test]
fn from_a_root_with_no_journals_uninstall_leaves_the_machines_rules_alone() {
    let host = need!(host_with_small_files());
    let web = launch(&host, "web", 8080);
    let before = everything(&host);
    holdfast(&host, INSTALL);

    host.sh(&format!(
        "exec unshare --mount sh -ec 'mount -t tmpfs tmpfs /var/lib; holdfast {UNINSTALL}'"
    ));

    assert_eq!(everything(&host), before);
    host.assert_works(&web);
}

#[test]
fn only_another_installer_can_hold_one_up_and_is_then_named() {
    let host = need!(host_with_small_files());
    let lock = |path: &str| {
        let file = host.enter(|| std::fs::File::open(path)).unwrap();
        file.lock().map(|()| file).unwrap()
    };
    let install = format!("HOLDFAST_TIMEOUT=1 timeout 20 holdfast {INSTALL} 2>&1");
    let _anyones = lock("/run/bin");
    host.sh(&install);
    assert_installed(&host);

    host.write("/run/bin/.holdfast.lock", "");
    let _installers = lock("/run/bin/.holdfast.lock");
    assert_mentions(
        &host.sh(&format!("! {install}")),
        &["another holdfast install"],
    );
}
