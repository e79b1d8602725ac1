//! `cargo install`, unoptimised to keep the test quick.

use std::fs;
use std::path::Path;
use std::process::Command;

use holdfast_integration::need;
use holdfast_integration::tools::{Package, workspace};
use tempfile::TempDir;

use super::{assert_runs_the_main_job, bare_host, run};

const GIT: Package = Package::debian(&["git"], &["git"]);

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
    let host = need!(bare_host());
    assert_runs_the_main_job(&host, &bin, &bin.join("holdfast"));
}
