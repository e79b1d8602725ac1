//! Running the command.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command};

use holdfast_integration::*;
use serde_json::Value;

/// Where `doctor` is told to look, so that it never reads the real machine's.
pub const CONFIG_DIR: &str = SCRATCH;

pub fn ipv4() -> Network {
    Network::bridged("net", &["10.1.0.0/24"])
}

pub fn launch(host: &Host, name: &str, port: u16) -> Workload {
    host.launch(Attachment::new(&ipv4(), name).port(port, SERVED_PORT))
}

/// On a list that the packaged reference plugins can read too.
pub fn launch_cached(host: &Host, network: Network, name: &str, port: u16) -> Workload {
    let attachment = Attachment::new(&network.at_version("1.0.0"), name);
    host.launch_cached(attachment.port(port, SERVED_PORT))
}

/// What a run that must succeed printed.
#[track_caller]
pub fn holdfast(host: &Host, arguments: &str) -> String {
    let output = try_holdfast(host, arguments);
    assert!(output.status.success(), "holdfast {arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn listed(host: &Host, arguments: &str) -> Vec<Value> {
    serde_json::from_str(&holdfast(host, &format!("{arguments} --json"))).unwrap()
}

/// What `doctor` found.
#[derive(Debug)]
pub struct Diagnosis(Vec<Value>);

impl Diagnosis {
    /// Also checks that the exit status says whether there is an error.
    #[track_caller]
    pub fn of(host: &Host) -> Self {
        let output = try_holdfast(
            host,
            &format!("doctor --json --config {CONFIG_DIR} --cni-path {CNI_PATH}"),
        );
        let findings = serde_json::from_slice(&output.stdout);
        let mut findings: Vec<Value> = findings.unwrap_or_else(|_| panic!("{output:?}"));
        let has_error = findings.iter().any(|one| one["severity"] == "error");
        assert_eq!(
            output.status.code(),
            Some(has_error.into()),
            "{findings:#?}"
        );
        // The harness serves from threads, so its containers have no process.
        findings.retain(|finding| finding["kind"] != "no-process");
        Self(findings)
    }

    /// Such as `["error broken", "warning dead"]`.
    pub fn kinds(&self) -> Vec<String> {
        let word = |finding: &Value, key: &str| finding[key].as_str().unwrap().to_owned();
        let kind = |finding| format!("{} {}", word(finding, "severity"), word(finding, "kind"));
        self.0.iter().map(kind).collect()
    }

    /// The one finding, which must be of this severity and kind.
    #[track_caller]
    pub fn only(&self, kind: &str) -> &Value {
        assert_eq!(self.kinds(), [kind], "{self:#?}");
        &self.0[0]
    }

    /// Runs the command that the one finding suggests: its fix, up to any condition.
    #[track_caller]
    pub fn follow(&self, host: &Host, kind: &str) {
        let fix = self.only(kind)["fix"].as_str().unwrap();
        host.sh(fix.split(", ").next().unwrap());
    }
}

#[track_caller]
pub fn assert_healthy(host: &Host) {
    let diagnosis = Diagnosis::of(host);
    assert!(diagnosis.0.is_empty(), "{diagnosis:#?}");
}

/// The files, links and rules of a host, to show that a command has changed none.
pub fn everything(host: &Host) -> (Leftovers, Vec<String>, Vec<(PathBuf, String)>) {
    let files = ["/var/lib", "/run/holdfast", "/run/cni"].map(|dir| host.files(dir));
    let contents = |path: PathBuf| (path.clone(), host.read(path));
    (
        host.leftovers(),
        host.iptables_rules(),
        files.concat().into_iter().map(contents).collect(),
    )
}

/// A run of the command that goes on until it is dropped, and then is killed.
pub struct Background<'a> {
    host: &'a Host,
    child: Child,
    log: String,
}

impl<'a> Background<'a> {
    pub fn start(host: &'a Host, arguments: &[&str]) -> Self {
        let mut command = host.command(format!("{BIN_DIR}/holdfast"));
        command.args(arguments);
        Self::of(host, arguments[0], command)
    }

    /// For a `command` that becomes `holdfast`.
    pub fn of(host: &'a Host, name: &str, mut command: Command) -> Self {
        let log = format!("{SCRATCH}/{name}.log");
        let file = host.enter(|| File::create(&log)).unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file);
        let child = command.spawn().unwrap();
        Self { host, child, log }
    }

    /// `watch`, with its periodic look too far off to do the work of the events.
    pub fn watch(host: &'a Host) -> Self {
        let watch = Self::start(host, &["watch", "--interval", "3600"]);
        watch.wait_to_say("watching");
        watch.wait_to_sleep();
        watch
    }

    pub fn output(&self) -> String {
        self.host.read(&self.log)
    }

    #[track_caller]
    pub fn wait_to_say(&self, text: &str) {
        wait_until(text, || self.output().contains(text));
    }

    /// Until it waits for events.
    #[track_caller]
    pub fn wait_to_sleep(&self) {
        wait_until("watch to sleep", || {
            self.proc_file("wchan").contains("poll")
        });
    }

    /// Until it exits with 1. Returns what it printed.
    #[track_caller]
    pub fn wait_to_fail(mut self) -> String {
        let status = wait_for("holdfast to end", || self.child.try_wait().unwrap());
        assert_eq!(status.code(), Some(1));
        self.output()
    }

    /// A number in the process's `status` file.
    pub fn status(&self, field: &str) -> u64 {
        let status = self.proc_file("status");
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        let mut words = line.unwrap().split_whitespace();
        words.next().unwrap().parse().unwrap()
    }

    pub fn proc_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.child.id())).unwrap()
    }
}

impl Drop for Background<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.output());
        }
        self.child
            .kill()
            .and_then(|()| self.child.wait())
            .expect("ending holdfast");
    }
}

/// Waits for a CHECK that mends nothing itself to pass, and then asserts that the workload works.
#[track_caller]
pub fn wait_to_heal(host: &Host, workload: &Workload) {
    let check = |call: &Call| call.clone().with_env("HOLDFAST_REPAIR", "never").output();
    wait_until("the repair", || {
        host.check_with(&workload.attachment, check).is_ok()
    });
    host.assert_works(workload);
}

/// A script that runs `command` where the host's processes are out of sight.
pub fn without_host_pid(command: &str) -> String {
    // A new /proc would show the machine's boot, and not this host's.
    const BOOT: &str = "/proc/sys/kernel/random/boot_id";
    format!(
        "cat {BOOT} > /run/boot; exec unshare --pid --fork --mount-proc sh -ec 'mount --bind /run/boot {BOOT}; {command}'"
    )
}
