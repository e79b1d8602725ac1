//! One run of one plugin.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{fs, thread};

use serde_json::Value;

use super::CniError;
use crate::{CNI_PATH, Host};

/// The least that a pipe holds.
const PIPE_CAPACITY: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Add,
    Check,
    Del,
    Gc,
    Status,
    Version,
}

impl Verb {
    /// The value of `CNI_COMMAND`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Add => "ADD",
            Self::Check => "CHECK",
            Self::Del => "DEL",
            Self::Gc => "GC",
            Self::Status => "STATUS",
            Self::Version => "VERSION",
        }
    }
}

/// Starts each plugin of a chain in its own way: traced, timed or killed. It is called on a
/// thread inside the host. The usual one is [`Call::output`].
pub trait Launcher: FnMut(&Call) -> Output + Send {}

impl<F: FnMut(&Call) -> Output + Send> Launcher for F {}

/// All that a plugin is given.
#[derive(Clone, Debug)]
pub struct Call {
    pub plugin: String,
    pub env: BTreeMap<OsString, OsString>,
    pub stdin: Vec<u8>,
}

impl Call {
    pub fn with_env(mut self, key: &str, value: impl Into<OsString>) -> Self {
        self.env.insert(key.into(), value.into());
        self
    }

    pub fn without_env(mut self, key: &str) -> Self {
        self.env.remove(&OsString::from(key));
        self
    }

    pub fn with_stdin(mut self, stdin: impl Into<Vec<u8>>) -> Self {
        self.stdin = stdin.into();
        self
    }

    /// The input, which must be JSON.
    pub fn config(&self) -> Value {
        serde_json::from_slice(&self.stdin).expect("JSON input")
    }

    /// The plugin's path inside the host. No such path exists on the real machine.
    pub fn program(&self) -> PathBuf {
        Path::new(CNI_PATH).join(&self.plugin)
    }

    /// The plugin's command, with all three streams piped. Spawn it from inside the host.
    pub fn command(&self) -> Command {
        self.prepare(Command::new(self.program()))
    }

    /// Runs the plugin. Call it from inside the host, as a [`Launcher`] is.
    pub fn output(&self) -> Output {
        self.feed(self.command())
    }

    /// Runs the plugin as the last argument of `wrapper`, such as strace.
    pub fn output_under(&self, mut wrapper: Command) -> Output {
        wrapper.arg(self.program());
        self.feed(self.prepare(wrapper))
    }

    /// Runs it in a time namespace, where the host has been up `days` longer.
    pub fn output_days_later(&self, days: u64) -> Output {
        let mut unshare = Command::new("unshare");
        let offset = format!("--boottime={}", days * 24 * 3600);
        unshare.args(["--time", "--fork", &offset]);
        self.output_under(unshare)
    }

    fn prepare(&self, mut command: Command) -> Command {
        assert!(fs::exists(CNI_PATH).unwrap_or(false), "not inside a host");
        command.env_clear().envs(&self.env);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    fn feed(&self, mut command: Command) -> Output {
        let spawned = command.spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("running {}: {error}", self.plugin));
        let mut pipe = child.stdin.take().expect("a piped stdin");
        // A plugin may rightly refuse its input without reading all of it.
        let mut write = move || drop(pipe.write_all(&self.stdin));
        thread::scope(|scope| {
            if self.stdin.len() > PIPE_CAPACITY {
                scope.spawn(write);
            } else {
                write();
                drop(write);
            }
            child.wait_with_output().expect("waiting for a plugin")
        })
    }

    /// What the plugin said: `Null` if it succeeded in silence.
    pub fn interpret(&self, output: &Output) -> Result<Value, CniError> {
        let failure = || CniError::read(&self.plugin, output);
        if !output.status.success() {
            Err(failure())
        } else if output.stdout.is_empty() {
            Ok(Value::Null)
        } else {
            serde_json::from_slice(&output.stdout).map_err(|_| failure())
        }
    }
}

impl Host {
    /// A call that names no container, as GC, STATUS and VERSION are.
    pub fn plain_call(&self, plugin: &str, verb: Verb, config: &Value) -> Call {
        let call = Call {
            plugin: plugin.to_owned(),
            env: self.env(),
            stdin: config.to_string().into_bytes(),
        };
        call.with_env("CNI_COMMAND", verb.name())
            .with_env("CNI_PATH", CNI_PATH)
    }

    /// Runs one plugin, and returns exactly what it printed.
    pub fn output_of(&self, call: &Call) -> Output {
        self.enter(|| call.output())
    }

    /// Runs one plugin.
    pub fn run(&self, call: &Call) -> Result<Value, CniError> {
        call.interpret(&self.output_of(call))
    }
}
