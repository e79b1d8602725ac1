//! `make install`, and the archives of `make dist`.

use std::fs::File;
use std::path::Path;

use holdfast_integration::tools::{CrossToolchain, RPM};
use holdfast_integration::*;
use serde_json::Value;

use super::{assert_runs_the_main_job, bare_host};
use crate::support::*;

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn files_under(host: &Host, directory: &Path) -> Vec<String> {
    let files = host.files(directory).into_iter();
    let name = |file: &Path| file.strip_prefix(directory).unwrap().display().to_string();
    files.map(|file| name(&file)).collect()
}

#[test]
fn make_install_replaces_each_plugin_whole_and_uninstall_undoes_it() {
    let host = need!(bare_host());
    let root = Path::new("/run/with space");
    let (plugins, staged) = (root.join("opt/cni/bin"), "DESTDIR=/run/with space");
    for name in ["bridge", "weave-net"] {
        host.write(plugins.join(name), "the reference");
    }
    let running = host.enter(|| File::open(plugins.join("bridge"))).unwrap();

    host.make(&["install", staged]);
    assert_eq!(std::io::read_to_string(&running).unwrap(), "the reference");
    assert_eq!(
        files_under(&host, &plugins),
        [
            &[".before-holdfast/bridge"],
            &product::PLUGINS[..],
            &["weave-net"]
        ]
        .concat()
    );
    assert_eq!(
        files_under(&host, &root.join("usr/local")),
        [
            "bin/holdfast",
            "lib/systemd/system/holdfast-dhcp.service",
            "lib/systemd/system/holdfast-dhcp.socket",
            "lib/systemd/system/holdfast-watch.service",
            "share/bash-completion/completions/holdfast",
            "share/fish/vendor_completions.d/holdfast.fish",
            "share/holdfast/prometheus-alerts.yml",
            "share/man/man1/holdfast.1",
            "share/zsh/site-functions/_holdfast",
        ]
    );
    assert_mentions(
        &host.read(root.join("usr/local/lib/systemd/system/holdfast-watch.service")),
        &["\nExecStart=/usr/local/bin/holdfast watch $WATCH_OPTIONS\n"],
    );
    assert_runs_the_main_job(&host, &plugins, &root.join("usr/local/bin/holdfast"));

    let bystander = launch(&host, "bystander", 8081);
    host.write(plugins.join("portmap"), "the reference again");
    host.make(&["uninstall", staged]);
    assert_eq!(
        files_under(&host, root),
        ["bridge", "portmap", "weave-net"].map(|name| format!("opt/cni/bin/{name}"))
    );
    assert_eq!(host.read(plugins.join("bridge")), "the reference");
    host.assert_works(&bystander);
}

/// Runs `make dist`, and unpacks the tarball to `/run/tarball`. All four files must have the same
/// programs, and name the processor as `[Debian and OCI do, rpm does]`.
fn assert_dist_is_whole(host: &Host, arguments: &[&str], [arch, machine]: [&str; 2]) {
    host.make(&[&["dist"], arguments].concat());
    let files = [
        format!("holdfast-{VERSION}-1.{machine}.rpm"),
        format!("holdfast-image-{arch}-v{VERSION}.tar"),
        format!("holdfast-linux-{arch}-v{VERSION}.tgz"),
        format!("holdfast_{VERSION}_{arch}.deb"),
    ];
    let sh = |script: &str| host.sh(&format!("cd {DIST_DIR}; {script}"));
    let verified = sh("sha256sum --check SHA256SUMS | LC_ALL=C sort");
    assert_eq!(verified, files.join(": OK\n") + ": OK\n");
    let [rpm, image, tarball, deb] = files;
    sh(&format!(
        "mkdir /run/tarball /run/image /run/deb /run/rpm
         tar -C /run/tarball -xzf {tarball}; tar -C /run/image -xf {image}
         dpkg-deb --extract {deb} /run/deb; rpm2archive -n - < {rpm} | tar -C /run/rpm -x"
    ));
    assert_eq!(
        sh(&format!("dpkg-deb --field {deb} Architecture")).trim(),
        arch
    );
    assert_eq!(sh(&format!("rpm -qp --qf %{{ARCH}} {rpm}")), machine);

    let json = |path: &str| serde_json::from_str::<Value>(&host.read(path)).unwrap();
    let blob = |descriptor: &Value| {
        let digest = descriptor["digest"].as_str().unwrap();
        let digest = digest.strip_prefix("sha256:").unwrap();
        let path = format!("/run/image/blobs/sha256/{digest}");
        let found = sh(&format!("echo $(sha256sum < {path}) $(wc -c < {path})"));
        assert_eq!(found, format!("{digest} - {}\n", descriptor["size"]));
        path
    };
    let manifest = json(&blob(&json("/run/image/index.json")["manifests"][0]));
    assert_eq!(json(&blob(&manifest["config"]))["architecture"], arch);
    sh(&format!(
        "tar -C /run/image -xzf {}",
        blob(&manifest["layers"][0])
    ));
    sh(
        "for dir in /run/image/bin /run/deb/usr/libexec/holdfast /run/rpm/usr/libexec/holdfast; do
          diff --exclude LICENSE.holdfast $dir /run/tarball
        done",
    );
}

#[test]
fn dist_builds_four_files_with_checksums_and_the_tarball_runs_the_main_job() {
    let host = need!(bare_host());
    need!(host.detach_root(&[RPM]));
    assert_dist_is_whole(
        &host,
        &[],
        [product::architecture(), std::env::consts::ARCH],
    );

    let unpacked = Path::new("/run/tarball");
    host.sh(
        "/run/tarball/holdfast install; diff -x holdfast -x LICENSE.* /run/tarball /opt/cni/bin",
    );
    assert_runs_the_main_job(&host, unpacked, &unpacked.join("holdfast"));
}

#[test]
fn dist_builds_the_same_for_arm64() {
    const ARM64: u16 = 183;
    let built = need!(CrossToolchain::get()).product().unwrap();
    let host = need!(bare_host());
    need!(host.detach_root(&[RPM]));
    let built = format!("BUILT={}", built.display());
    assert_dist_is_whole(&host, &["ARCH=arm64", &built], ["arm64", "aarch64"]);
    for program in product::PLUGINS.into_iter().chain(["holdfast"]) {
        let machine = host.sh(&format!("exec od -An -tu2 -j18 -N2 /run/tarball/{program}"));
        assert_eq!(machine.trim().parse(), Ok(ARM64), "{program}");
    }
}
