//! Each way of installing Holdfast gives a host that works, with no checkout beside it.
//! The builds are unoptimised, to keep the tests quick.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use holdfast_integration::tools::{Package, workspace};
use holdfast_integration::*;
use tempfile::TempDir;

use crate::support::*;

const DPKG: Package = Package::debian(&["dpkg"], &["dpkg-deb"]);
const GIT: Package = Package::debian(&["git"], &["git"]);

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn make(target: &str, variable: &str, directory: &Path) {
    let settings = [
        "PROFILE=dev".into(),
        format!("CARGO={}", env!("CARGO")),
        format!("{variable}={}", directory.display()),
    ];
    run(Command::new("make")
        .current_dir(workspace())
        .arg(target)
        .args(settings));
}

fn files_under(directory: &Path) -> Vec<String> {
    let listing = run(Command::new("find")
        .args([".", "!", "-type", "d"])
        .current_dir(directory));
    let mut files: Vec<_> = listing.lines().map(|line| line[2..].to_owned()).collect();
    files.sort();
    files
}

fn file_ending(directory: &Path, ending: &str) -> PathBuf {
    let mut names = files_under(directory).into_iter();
    directory.join(names.find(|name| name.ends_with(ending)).expect(ending))
}

/// Nomad's chain, a flush, a repair and a DEL, on a host from which the checkout is hidden.
fn assert_runs_the_main_job(plugins: &Path, command: &Path) {
    let host = need!(Host::options().plugins(Plugins::None).start());
    host.install_plugins(plugins, &product::PLUGINS);
    // The harness's own tools are under `target`, which therefore stays.
    for part in ["conflist", "crates", "packaging", "plugins"].map(|part| workspace().join(part)) {
        host.sh(&format!("mount -t tmpfs tmpfs '{}'", part.display()));
    }
    let web = Attachment::nomad_on(&Network::nomad().with_checkpoint(), "web");
    let web = host.launch(web.port(8080, 80));
    host.assert_works(&web);
    host.flush_firewall();
    run(host.command(command).arg("repair"));
    host.assert_works(&web);
    host.check(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn make_install_replaces_each_plugin_whole_and_uninstall_undoes_it() {
    let root = TempDir::with_prefix("with space").unwrap();
    let (root, plugins) = (root.path(), root.path().join("opt/cni/bin"));
    fs::create_dir_all(&plugins).unwrap();
    for name in ["bridge", "vlan"] {
        fs::write(plugins.join(name), "the reference").unwrap();
    }
    let running = fs::File::open(plugins.join("bridge")).unwrap();

    make("install", "DESTDIR", root);
    assert_eq!(std::io::read_to_string(&running).unwrap(), "the reference");
    assert_eq!(running.metadata().unwrap().nlink(), 0);
    assert_eq!(
        files_under(&plugins),
        [&product::PLUGINS[..], &["vlan"]].concat()
    );
    assert_eq!(
        fs::metadata(plugins.join("bridge"))
            .unwrap()
            .permissions()
            .mode()
            & 0o7777,
        0o755
    );
    assert_eq!(
        files_under(&root.join("usr/local")),
        [
            "bin/holdfast",
            "lib/systemd/system/holdfast-watch.service",
            "share/bash-completion/completions/holdfast",
            "share/fish/vendor_completions.d/holdfast.fish",
            "share/holdfast/prometheus-alerts.yml",
            "share/man/man1/holdfast.1",
            "share/zsh/site-functions/_holdfast",
        ]
    );
    let unit = fs::read_to_string(file_ending(root, ".service")).unwrap();
    assert_mentions(
        &unit,
        &["\nExecStart=/usr/local/bin/holdfast watch $WATCH_OPTIONS\n"],
    );
    assert_runs_the_main_job(&plugins, &root.join("usr/local/bin/holdfast"));

    fs::remove_file(plugins.join("portmap")).unwrap();
    fs::write(plugins.join("portmap"), "the reference again").unwrap();
    make("uninstall", "DESTDIR", root);
    assert_eq!(
        files_under(root),
        ["opt/cni/bin/portmap", "opt/cni/bin/vlan"]
    );
}

#[test]
fn the_tarball_and_the_deb_match_their_checksums_and_run_the_main_job() {
    let dpkg = need!(DPKG.get());
    let [dist, from_tar, from_deb] = [(); 3].map(|()| TempDir::new().unwrap());
    let (dist, from_tar, from_deb) = (dist.path(), from_tar.path(), from_deb.path());
    make("dist", "DIST", dist);
    let verified = run(Command::new("sha256sum")
        .args(["--check", "SHA256SUMS"])
        .current_dir(dist));
    assert_mentions(&verified, &[".tgz: OK", ".deb: OK"]);

    run(Command::new("tar")
        .arg("-C")
        .arg(from_tar)
        .arg("-xzf")
        .arg(file_ending(dist, ".tgz")));
    assert_runs_the_main_job(from_tar, &from_tar.join("holdfast"));

    run(dpkg
        .command("dpkg-deb")
        .arg("--extract")
        .arg(file_ending(dist, ".deb"))
        .arg(from_deb));
    let unit = fs::read_to_string(file_ending(from_deb, ".service")).unwrap();
    assert_mentions(
        &unit,
        &["\nExecStart=/usr/bin/holdfast watch $WATCH_OPTIONS\n"],
    );
    assert_runs_the_main_job(
        &from_deb.join("opt/cni/bin"),
        &from_deb.join("usr/bin/holdfast"),
    );
}

/// Cargo would judge them by the files of an earlier checkout, and not build them again.
fn forget_our_crates(target: &Path) {
    let Ok(fingerprints) = fs::read_dir(target.join("debug/.fingerprint")) else {
        return;
    };
    for entry in fingerprints.map(Result::unwrap) {
        if entry.file_name().to_string_lossy().starts_with("holdfast") {
            fs::remove_dir_all(entry.path()).unwrap();
        }
    }
}

#[test]
fn cargo_install_from_a_git_url_runs_the_main_job() {
    let git = need!(GIT.get());
    // Kept between runs, so that cargo builds the dependencies only once.
    let kept = workspace().join("target/cargo-install");
    forget_our_crates(&kept);
    let repository = kept.join("holdfast.git");
    if repository.exists() {
        fs::remove_dir_all(&repository).unwrap();
    }
    run(git
        .command("git")
        .args(["init", "--quiet", "--bare"])
        .arg(&repository));
    for arguments in [
        "add Cargo.toml Cargo.lock crates integration plugins",
        "commit --quiet --message=Snapshot",
    ] {
        let mut git = git.command("git");
        for role in ["AUTHOR", "COMMITTER"] {
            let identity = [
                ("NAME", "Test"),
                ("EMAIL", "test@example.org"),
                ("DATE", "2000-01-01T00:00:00Z"),
            ];
            git.envs(identity.map(|(key, value)| (format!("GIT_{role}_{key}"), value)));
        }
        git.env("GIT_CONFIG_GLOBAL", "/dev/null")
            .env("GIT_DIR", &repository)
            .env("GIT_WORK_TREE", workspace());
        run(git.current_dir(workspace()).args(arguments.split(' ')));
    }

    let root = TempDir::new().unwrap();
    run(Command::new(env!("CARGO"))
        .current_dir(root.path())
        .args([
            "install",
            "--debug",
            "--locked",
            "--git",
            &format!("file://{}", repository.display()),
        ])
        .args(["holdfast-plugins", "holdfast"])
        .args([
            "--root".as_ref(),
            root.path(),
            "--target-dir".as_ref(),
            &kept,
        ]));
    let bin = root.path().join("bin");
    assert_runs_the_main_job(&bin, &bin.join("holdfast"));
}
