//! A place on the test network: a host, its neighbour or a container.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::{env, fs};

use serde_json::Value;

use crate::namespace::Namespaces;
use crate::probe::Server;

/// The environment of a host's programs, shared by all of its nodes.
pub(crate) type Environment = Arc<Mutex<BTreeMap<OsString, OsString>>>;

/// A network namespace, with its host's files and programs. Its servers stop when it is dropped.
pub struct Node {
    name: String,
    pub(crate) namespaces: Namespaces,
    pub(crate) environment: Environment,
    pub(crate) servers: Mutex<Vec<Server>>,
}

impl Node {
    pub(crate) fn new(name: &str, namespaces: Namespaces, environment: Environment) -> Self {
        Self {
            name: name.to_owned(),
            namespaces,
            environment,
            servers: Mutex::default(),
        }
    }

    /// What this node's servers answer with.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A path by which programs can open the network namespace while this value lives.
    pub fn network_path(&self) -> PathBuf {
        self.namespaces.network_path()
    }

    /// Another network namespace among this node's files, such as one that a runtime made.
    pub fn node_at(&self, name: &str, path: impl AsRef<Path>) -> std::io::Result<Node> {
        let namespaces = self.namespaces.with_network_at(path.as_ref())?;
        Ok(Node::new(name, namespaces, self.environment.clone()))
    }

    /// Runs `work` on a thread inside this node, where plain `std::fs`, `std::net` and
    /// `Command` see it. For `/proc/net`, read `/proc/thread-self/net`.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.namespaces.enter(work)
    }

    /// The whole environment that programs get here.
    pub fn env(&self) -> BTreeMap<OsString, OsString> {
        self.environment.lock().unwrap().clone()
    }

    /// A command that starts inside this node, in `/`, whichever thread spawns it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.env()).stdin(Stdio::null());
        self.namespaces.confine(&mut command);
        command
    }

    /// Runs a shell script that may fail. It stops at the first command that does.
    pub fn try_sh(&self, script: &str) -> Output {
        // Started from inside, it needs no copy of this process, as a `command` does.
        let mut shell = Command::new("/bin/sh");
        shell.args(["-ec", script]).env_clear().envs(self.env());
        self.enter(|| shell.output()).expect("running /bin/sh")
    }

    /// Runs a shell script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.printed(script, &self.try_sh(script))
    }

    /// Likewise for one program and its plain arguments, which need no shell.
    #[track_caller]
    pub fn run_tool(&self, line: &str) -> String {
        let (environment, mut words) = (self.env(), line.split_whitespace());
        let name = words.next().expect("a program");
        let output = self.enter(|| {
            let mut files =
                env::split_paths(&environment[OsStr::new("PATH")]).map(|dir| dir.join(name));
            let program = files.find(|file| file.exists()).unwrap_or(name.into());
            Command::new(program)
                .args(words)
                .env_clear()
                .envs(&environment)
                .output()
        });
        self.printed(
            line,
            &output.unwrap_or_else(|error| panic!("running {name}: {error}")),
        )
    }

    #[track_caller]
    fn printed(&self, script: &str, output: &Output) -> String {
        let complaint = String::from_utf8_lossy(&output.stderr);
        let name = &self.name;
        assert!(output.status.success(), "`{script}` in {name}: {complaint}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// The objects that `ip -json -details <arguments>` lists.
    #[track_caller]
    pub fn ip(&self, arguments: &str) -> Vec<Value> {
        let listing = self.run_tool(&format!("ip -json -details {arguments}"));
        let mut objects: Vec<Value> = serde_json::from_str(&listing).expect("JSON from ip");
        // Some versions print `{}` for each object that a filter leaves out.
        objects.retain(|object| object.as_object().is_some_and(|keys| !keys.is_empty()));
        objects
    }

    /// What `ip` knows of the link with this name or alternative name.
    pub fn link(&self, name: &str) -> Option<Value> {
        self.ip("link show").into_iter().find(|link| {
            let mut altnames = link["altnames"].as_array().into_iter().flatten();
            link["ifname"] == name || altnames.any(|altname| altname == name)
        })
    }

    /// A link's addresses, without the link-local ones.
    #[track_caller]
    pub fn addresses(&self, link: &str) -> Vec<IpAddr> {
        let links = self.ip(&format!("address show dev {link} scope global"));
        let entries = links.iter().filter_map(|l| l["addr_info"].as_array());
        let parse = |entry: &Value| entry["local"].as_str()?.parse().ok();
        entries.flatten().filter_map(parse).collect()
    }

    #[track_caller]
    pub fn read(&self, path: impl AsRef<Path>) -> String {
        let path = path.as_ref();
        match self.enter(|| fs::read(path)) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) => panic!("reading {}: {error}", path.display()),
        }
    }

    /// Writes a file, making its directory if need be.
    #[track_caller]
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let (path, content) = (path.as_ref(), content.as_ref());
        let written = self.enter(|| {
            path.parent().map(fs::create_dir_all).transpose()?;
            fs::write(path, content)
        });
        if let Err(error) = written {
            panic!("writing {}: {error}", path.display());
        }
    }

    /// The regular files under `dir` at any depth, sorted. None if it does not exist.
    pub fn files(&self, dir: impl AsRef<Path>) -> Vec<PathBuf> {
        let mut pending = vec![dir.as_ref().to_owned()];
        let mut files = Vec::new();
        self.enter(|| {
            while let Some(dir) = pending.pop() {
                for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
                    match entry.file_type() {
                        Ok(kind) if kind.is_dir() => pending.push(entry.path()),
                        Ok(kind) if kind.is_file() => files.push(entry.path()),
                        _ => {}
                    }
                }
            }
        });
        files.sort();
        files
    }

    /// The value of a setting such as `ipv4/ip_forward`, under `/proc/sys/net`.
    #[track_caller]
    pub fn sysctl(&self, name: &str) -> String {
        self.read(format!("/proc/sys/net/{name}")).trim().to_owned()
    }

    #[track_caller]
    pub fn set_sysctl(&self, name: &str, value: &str) {
        self.write(format!("/proc/sys/net/{name}"), value);
    }
}
