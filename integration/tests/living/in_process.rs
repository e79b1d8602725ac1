//! `checkpoint` runs this release's plugins in its own process, and any other file as a program.

use holdfast_integration::*;

use crate::support::*;

fn wrapped(id: &str, port: u16) -> Attachment {
    Attachment::new(&dual_stack().inside_checkpoint(), id).port(port, SERVED_PORT)
}

/// The plugins that were executed, by path, each once.
fn plugins_run(trace: &Trace) -> Vec<&str> {
    let paths = trace
        .calls_to(&["execve"])
        .filter_map(|call| call.split('"').nth(1));
    let is_a_plugin = |path: &&str| product::PLUGINS.iter().any(|name| path.ends_with(name));
    let mut paths: Vec<_> = paths.filter(is_a_plugin).collect();
    paths.sort_unstable();
    paths.dedup();
    paths
}

/// Takes a container through ADD, CHECK and DEL, and asserts which plugins each executes.
#[track_caller]
fn assert_each_verb_runs(host: &Host, expected: &[&str]) {
    let expected: Vec<_> = expected
        .iter()
        .map(|name| format!("{CNI_PATH}/{name}"))
        .collect();
    let container = host.container("web");
    container.serve(SERVED_PORT);
    let mut web = Workload {
        container,
        attachment: wrapped("web", 8080),
    };
    let [mut add, mut check, mut del] = <[Trace; 3]>::default();

    host.add_with(&mut web.attachment, add.with_children())
        .unwrap();
    assert_eq!(plugins_run(&add), expected, "ADD");
    host.assert_works(&web);
    host.check_with(&web.attachment, check.with_children())
        .unwrap();
    assert_eq!(plugins_run(&check), expected, "CHECK");
    host.del_with(&web.attachment, del.with_children()).unwrap();
    assert_eq!(plugins_run(&del), expected, "DEL");
    host.assert_clean();
}

#[test]
fn checkpoint_executes_none_of_this_releases_plugins() {
    assert_each_verb_runs(&need!(traced(Host::options())), &["checkpoint"]);
}

#[test]
fn checkpoint_knows_this_releases_plugins_as_files_of_their_own() {
    let host = need!(traced(Host::options()));
    host.sh(&format!(
        "cd {CNI_PATH}; for plugin in *; do cp $plugin copy; mv copy $plugin; done"
    ));
    assert_each_verb_runs(&host, &["checkpoint"]);
}

#[test]
fn checkpoint_executes_the_references_plugin_of_the_same_name() {
    let host = need!(traced(Host::options()));
    need!(host.install_reference(&["firewall"]));
    assert_each_verb_runs(&host, &["checkpoint", "firewall"]);
}

#[test]
fn checkpoint_executes_an_operators_script_around_one_of_ours() {
    let host = need!(Host::new());
    wrap(
        &host,
        &format!("{CNI_PATH}/portmap"),
        "echo $CNI_COMMAND >> /run/calls",
    );

    let web = host.launch(wrapped("web", 8080));
    host.assert_works(&web);
    host.check_only(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();

    assert_eq!(host.read("/run/calls"), "ADD\nCHECK\nDEL\n");
    host.assert_clean();
}

#[test]
fn checkpoint_goes_by_the_first_file_on_cni_path() {
    let host = need!(Host::new());
    let script = format!("touch /run/was-run\n{PASS_THROUGH}");
    host.write_script("/run/theirs/firewall", &script);
    let was_run = |id, path: String| {
        let _container = host.container(id);
        let launch = |call: &Call| call.clone().with_env("CNI_PATH", &path).output();
        host.add_with(&mut wrapped(id, 8080), launch).unwrap();
        host.try_sh("exec rm /run/was-run").status.success()
    };
    assert!(was_run("theirs", format!("/run/theirs:{CNI_PATH}")));
    assert!(!was_run("ours", format!("{CNI_PATH}:/run/theirs")));
}

#[test]
fn checkpoint_does_not_stand_in_for_a_plugin_that_is_not_installed() {
    let host = need!(Host::new());
    host.sh(&format!("exec rm {CNI_PATH}/portmap"));
    let _container = host.container("web");

    let error = host.add(&mut wrapped("web", 8080)).unwrap_err();

    error.assert_mentions(&["portmap"]);
    host.assert_clean();
}

#[test]
fn our_plugins_inside_checkpoint_share_one_sync_and_one_nftables_batch() {
    let host = need!(traced(Host::options()));
    host.launch(wrapped("first", 7000));
    let _container = host.container("web");
    let mut add = Trace::default();

    host.add_with(&mut wrapped("web", 8080), add.with_children())
        .unwrap();

    let syncs: Vec<_> = add.calls_to(&["fsync", "fdatasync"]).collect();
    assert_eq!(syncs.len(), 2, "the journal and its directory: {syncs:#?}");
    let sent = add.calls_to(&["sendto", "sendmsg"]);
    assert_eq!(
        sent.filter(|call| call.contains("NFNL_MSG_BATCH_BEGIN"))
            .count(),
        1
    );
}
