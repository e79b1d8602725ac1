//! The processes of one boot: a PID namespace and a cgroup on a node's network.
//!
//! Its first process waits for the end of a pipe from the test. So however the test ends,
//! the kernel kills every daemon, shim and task.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::{fs, thread};

use anyhow::{Result, ensure};
use holdfast_integration::{CNI_PATH, Missing, Node, SCRATCH, is_real_root};
use nix::sys::signal::Signal;

use super::cgroup::Cgroup;
use super::eventually;

/// How much of each daemon's log a failed test prints.
const LOG_TAIL: usize = 40;

/// Gives the runtimes their usual paths, and keeps them from the real machine's files and
/// from the settings that no namespace covers.
const PRIVATE_FILES: &str = r#"
for dir in /proc/sys/fs /proc/sys/kernel /proc/sys/vm; do
    mount -o bind,ro $dir $dir
done
mount -o bind /run/system/boot_id /proc/sys/kernel/random/boot_id
for dir in etc opt; do
    mkdir /run/system/$dir /run/system/$dir.work
    mount -t overlay -o lowerdir=/$dir,upperdir=/run/system/$dir,workdir=/run/system/$dir.work overlay /$dir
done
for dir in /etc/cni /etc/containerd /etc/docker /opt/cni; do
    mkdir -p $dir
    mount -t tmpfs tmpfs $dir
done
rm -f /etc/resolv.conf
echo 'nameserver 127.0.0.1' >/etc/resolv.conf
ln -s "$PLUGINS" /opt/cni/bin
ln -s "$LISTS" /opt/cni/config
ln -s "$LISTS" /etc/cni/net.d
mount --make-rshared /
"#;

/// Where both Nomad and containerd find their configuration lists.
pub fn lists_dir() -> String {
    format!("{SCRATCH}/net.d")
}

pub struct System {
    node: Node,
    /// `unshare`, whose only child is the first process.
    launcher: Child,
    init_pid: u32,
    cgroup: Cgroup,
}

impl System {
    pub fn boot(node: &Node) -> Result<Self, Missing> {
        is_real_root()?;
        let mut cgroup = Cgroup::create()?;
        let node = node.node_at(node.name(), node.network_path());
        let node = node.expect("a second handle on the node");
        node.sh(&format!("mkdir -p /run/system/tmp {}", logs_dir(&node)));
        // The system's own /proc would show the real machine's.
        node.write(
            "/run/system/boot_id",
            node.read("/proc/sys/kernel/random/boot_id"),
        );

        // A shell that waits for one child reaps the orphans too.
        let init = format!(
            "{}{PRIVATE_FILES} (echo ready; exec cat); exit",
            cgroup.mount_script(),
        );
        let launch = format!(
            r#"{} exec unshare --cgroup --ipc --uts --pid --mount-proc --kill-child sh -ec "$0""#,
            cgroup.join_script()
        );
        let mut launcher = node
            .command("sh")
            .args(["-ec", &launch, &init])
            .envs([("PLUGINS", CNI_PATH), ("LISTS", &lists_dir())])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("running unshare");

        let mut greeting = String::new();
        let _ = BufReader::new(launcher.stdout.take().unwrap()).read_line(&mut greeting);
        if greeting != "ready\n" {
            let status = launcher.wait().expect("waiting for unshare");
            return Err(Missing::new("PID namespaces and overlay mounts", status));
        }
        cgroup.vacate_root().expect("moving into a leaf cgroup");
        Ok(Self {
            init_pid: only_child_of(launcher.id()),
            node,
            launcher,
            cgroup,
        })
    }

    /// Runs a shell script among the system's processes, and returns what it printed.
    pub fn try_sh(&self, script: &str) -> Result<String> {
        let enter = format!(r#"{} exec nsenter "$@""#, self.cgroup.join_script());
        let output = self
            .node
            .command("sh")
            .args(["-ec", &enter, "sh"])
            .args(["--target", &self.init_pid.to_string()])
            .args(["--cgroup", "--ipc", "--uts", "--pid", "--mount"])
            .args(["sh", "-ec", script])
            .env("TMPDIR", "/run/system/tmp")
            .output()?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|s| String::from_utf8_lossy(s));
        ensure!(output.status.success(), "`{script}`: {stdout}{stderr}");
        Ok(stdout.into_owned())
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        match self.try_sh(script) {
            Ok(printed) => printed,
            Err(error) => panic!("{error:#}"),
        }
    }

    /// The way from outside to one of the system's paths, such as a mount that a runtime made.
    pub fn path(&self, path: &str) -> String {
        format!("/proc/{}/root{path}", self.init_pid)
    }

    /// Starts a daemon, with a new log.
    pub fn start(&self, name: &str, command: &str) {
        let log = self.log_path(name);
        self.sh(&format!(
            "[ ! -e {log} ] || mv {log} {log}.old
             : >{log}
             setsid {command} >>{log} 2>&1 &
             echo $! >/run/system/{name}.pid"
        ));
    }

    /// Signals a daemon, and waits until it has gone. Its children are left alone.
    pub fn stop(&self, name: &str, signal: Signal) {
        self.sh(&format!(
            "kill -{} $(cat /run/system/{name}.pid)",
            signal as i32
        ));
        self.wait_for_exit(name);
    }

    pub fn wait_for_exit(&self, name: &str) {
        eventually(&format!("{name} to exit"), || {
            self.try_sh(&format!("! kill -0 $(cat /run/system/{name}.pid)"))
        });
    }

    /// What a daemon has printed since it last started.
    pub fn log(&self, name: &str) -> String {
        self.node.read(self.log_path(name))
    }

    #[track_caller]
    pub fn wait_for_log(&self, name: &str, words: &[&str]) {
        eventually(&format!("{words:?} from {name}"), || {
            let has_words = |line: &str| words.iter().all(|word| line.contains(word));
            ensure!(self.log(name).lines().any(has_words), "no such line");
            Ok(())
        });
    }

    fn log_path(&self, name: &str) -> String {
        format!("{}/{name}.log", logs_dir(&self.node))
    }

    fn print_logs(&self) {
        for path in self.node.files(logs_dir(&self.node)) {
            let log = self.node.read(&path);
            let is_chatter = |line: &&str| line.contains("[TRACE]") || line.contains("[DEBUG]");
            let lines: Vec<_> = log.lines().filter(|line| !is_chatter(line)).collect();
            let tail = &lines[lines.len().saturating_sub(LOG_TAIL)..];
            eprintln!("--- {}\n{}", path.display(), tail.join("\n"));
        }
    }
}

impl Drop for System {
    /// Like a power cut: no process gets to clean up.
    fn drop(&mut self) {
        if thread::panicking() {
            self.print_logs();
        }
        // This closes the pipe first.
        let _ = self.launcher.wait();
    }
}

fn logs_dir(node: &Node) -> String {
    format!("{SCRATCH}/logs/{}", node.name())
}

fn only_child_of(parent: u32) -> u32 {
    let is_child = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status"));
        status.is_ok_and(|status| status.contains(&format!("\nPPid:\t{parent}\n")))
    };
    let entries = fs::read_dir("/proc").expect("listing /proc").flatten();
    let mut pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.find(is_child).expect("the system's first process")
}
