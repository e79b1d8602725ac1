//! The .deb and the .rpm, installed, upgraded and removed under running containers.

use holdfast_integration::tools::{LAST_RELEASE, Package, workspace};
use holdfast_integration::*;

use super::managers::{Manager, Root, THEIRS};
use crate::support::*;

const LINTIAN: Package = Package::debian(&["lintian"], &[]);

fn launch_on(host: &Host, name: &str, port: u16) -> Workload {
    launch_cached(host, ipv4(), name, port)
}

fn assert_all_work_and_leave_nothing(host: &Host, workloads: &[Workload]) {
    workloads.iter().for_each(|one| host.assert_works(one));
    for workload in workloads {
        host.del(&workload.attachment).unwrap();
    }
    host.assert_clean();
}

fn removal_brings_back_the_references_latest_files(manager: Manager) {
    let root = need!(Root::new(manager));
    let host = &root.host;
    need!(root.install_theirs(1));
    let theirs = launch_on(host, "theirs", 8080);

    root.install_ours();
    root.assert_plugins_are_ours(&product::PLUGINS);
    assert_mentions(&holdfast(host, "adopt"), &["adopted 1 attachment"]);
    let ours = launch_on(host, "ours", 8081);

    need!(root.install_theirs(2));
    root.assert_plugins_are_ours(&product::PLUGINS);
    root.install_ours();
    root.assert_plugins_are_ours(&product::PLUGINS);
    assert_eq!(listed(host, "ls --state live").len(), 2);

    assert_mentions(&root.remove("holdfast"), &["handed back 2 attachments"]);
    root.assert_plugins_are_theirs();
    host.assert_holdfast_has_left();
    assert_all_work_and_leave_nothing(host, &[theirs, ours]);
}

fn removing_the_references_package_leaves_our_plugins(manager: Manager) {
    let root = need!(Root::new(manager));
    root.install_ours();
    need!(root.install_theirs(1));
    root.assert_plugins_are_ours(&product::PLUGINS);
    root.remove(THEIRS);
    root.assert_plugins_are_ours(&product::PLUGINS);
    root.host.assert_works(&launch_on(&root.host, "web", 8080));
}

fn with_no_former_files_the_plugins_go_only_once_no_container_needs_them(manager: Manager) {
    let root = need!(Root::new(manager));
    root.install_ours();
    let web = launch_on(&root.host, "web", 8080);

    assert_mentions(&root.remove("holdfast"), &["running containers need"]);
    assert_all_work_and_leave_nothing(&root.host, &[web]);

    root.install_ours();
    root.remove("holdfast");
    assert_eq!(root.host.sh(&format!("ls -A {PLUGIN_DIR}")), "");
    root.host.assert_holdfast_has_left();
}

macro_rules! with_each_manager {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn dpkg() {
                super::$test(super::Manager::Dpkg);
            }
            #[test]
            fn rpm() {
                super::$test(super::Manager::Rpm);
            }
        }
    )+};
}

with_each_manager!(
    removal_brings_back_the_references_latest_files,
    removing_the_references_package_leaves_our_plugins,
    with_no_former_files_the_plugins_go_only_once_no_container_needs_them,
);

/// Has the last release's own Makefile pack its programs.
fn install_last_releases_deb(host: &Host) -> Result<(), Missing> {
    let built = tools::last_release()?;
    let (built, checkout) = (built.display(), workspace().display());
    host.sh(&format!(
        "mkdir /run/last; cd /run/last
         git -C '{checkout}' archive {LAST_RELEASE} Cargo.toml LICENSE Makefile packaging | tar -x
         sed -i s/-z6/-z1/ Makefile
         make --assume-old=build deb CARGO=none BUILT='{built}' HOLDFAST='{built}/holdfast' DIST=dist
         dpkg --install dist/*.deb"
    ));
    Ok(())
}

#[test]
fn the_last_releases_deb_is_upgraded_with_no_moment_without_plugins() {
    let root = need!(Root::new(Manager::Dpkg));
    let host = &root.host;
    need!(root.install_theirs(1));
    need!(install_last_releases_deb(host));
    let first = launch_on(host, "first", 8080);

    host.sh(&format!("dpkg --unpack {DIST_DIR}/*.deb"));
    let between = launch_on(host, "between", 8081);
    host.sh("dpkg --configure holdfast");
    root.assert_plugins_are_ours(&product::PLUGINS);
    holdfast(host, "repair");
    assert_eq!(listed(host, "ls --state live").len(), 2);

    root.remove("holdfast");
    root.assert_plugins_are_theirs();
    assert_all_work_and_leave_nothing(host, &[first, between]);
}

#[test]
fn lintian_finds_no_error() {
    let Root { host, .. } = need!(Root::with(Manager::Dpkg, &[LINTIAN]));
    let report = host.sh(&format!(
        "exec lintian --allow-root --fail-on none --show-overrides {DIST_DIR}/*.deb"
    ));
    assert_mentions(&report, &["O: holdfast"]);
    assert!(!report.contains("E: holdfast"), "{report}");
}
