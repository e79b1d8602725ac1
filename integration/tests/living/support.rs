//! What the tests of this binary share.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Output, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use holdfast_integration::daemons::Daemon;
use holdfast_integration::*;
use serde_json::{Value, json};

pub const TRY_AGAIN_LATER: u64 = 11;

/// The whole chain on the bridge `net`, at a version that every reference release takes.
pub fn ipv4() -> Network {
    Network::bridged("net", &["10.1.0.0/24"]).at_version("1.0.0")
}

pub fn dual_stack() -> Network {
    Network::bridged("net", &["10.1.0.0/24", "fd00:1::/64"]).at_version("1.0.0")
}

/// Has 10.1.0.2 and no other address to give.
pub fn one_address() -> Network {
    Network::bridged("net", &["10.1.0.0/30"]).at_version("1.0.0")
}

/// A second network, on a bridge of its own.
pub fn elsewhere() -> Network {
    Network::bridged("other", &["10.2.0.0/24"]).at_version("1.0.0")
}

/// A container with its server published on 8080.
pub fn publishing(network: &Network, id: &str) -> Attachment {
    Attachment::new(network, id).port(8080, SERVED_PORT)
}

/// A launcher that waits a second at most for a lock.
pub fn impatient(call: &Call) -> Output {
    call.clone().with_env("HOLDFAST_TIMEOUT", "1").output()
}

/// The body of a plugin that sets nothing up, and passes on the result that it was given.
pub const PASS_THROUGH: &str = r#"input=$(cat)
    [ $CNI_COMMAND = ADD ] || exit 0
    result=${input#*\"prevResult\":}
    depth=0
    printf %s "$result" | sed 's/[{}]/&\n/g' | while IFS= read -r piece; do
        printf %s "$piece"
        case $piece in *{) depth=$((depth + 1));; *}) depth=$((depth - 1));; esac
        [ $depth != 0 ] || break
    done"#;

/// Shell commands that end a plugin with a CNI error.
pub fn failure(message: &str) -> String {
    format!(
        "{{ echo '{}'; exit 1; }}",
        json!({"code": 999, "msg": message})
    )
}

/// Puts shell commands in front of the program at `path`. They may exit in its place.
pub fn wrap(host: &Host, path: &str, commands: &str) {
    // iptables goes by the name under which it is run, so only the directory may change.
    let real = format!("{SCRATCH}/wrapped{path}");
    host.sh(&format!("mkdir -p $(dirname {real}); mv {path} {real}"));
    host.write_script(path, &format!("{commands}\nexec {real} \"$@\""));
}

/// Undoes [`wrap`].
pub fn unwrap(host: &Host, path: &str) {
    host.sh(&format!("exec mv {SCRATCH}/wrapped{path} {path}"));
}

/// Holds up each script that comes to it, until it is opened or dropped.
pub struct Gate(File);

impl Gate {
    /// The commands by which a script comes to the gate. Before there is one, they do nothing.
    pub const WAIT: &str =
        "{ [ ! -e /run/gate ] || { touch /run/gate.reached; flock /run/gate true; }; }";

    pub fn shut(host: &Host) -> Self {
        let file = host.enter(|| File::create("/run/gate")).unwrap();
        file.lock().unwrap();
        Self(file)
    }

    #[track_caller]
    pub fn wait_for_a_script(&self, host: &Host) {
        wait_until("a script to reach the gate", || {
            host.enter(|| fs::exists("/run/gate.reached").unwrap())
        });
    }

    pub fn open(&self) {
        self.0.unlock().unwrap();
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.open();
    }
}

/// What `holdfast ls` says of the container's one attachment.
#[track_caller]
pub fn listed(host: &Host, id: &str) -> Value {
    let all: Vec<Value> = serde_json::from_str(&host.sh("exec holdfast ls --json")).unwrap();
    let found = all.iter().find(|one| one["container"] == id);
    found
        .unwrap_or_else(|| panic!("no {id} in {all:#?}"))
        .clone()
}

/// Starts `holdfast watch`, and waits for its first look to end.
pub fn watch(host: &Host) -> Daemon {
    let mut command = host.command(format!("{BIN_DIR}/holdfast"));
    command.args(["watch", "--interval", "3600"]);
    let watch = Daemon::start(command.stdout(Stdio::null()).stderr(Stdio::null()));
    wait_until("watch to sleep", || {
        let waits_in = fs::read_to_string(format!("/proc/{}/wchan", watch.id()));
        waits_in.unwrap().contains("poll")
    });
    watch
}

/// A stand-in for Docker inside the host. It knows one allocation's pause container at most.
pub struct Docker(Arc<Mutex<Option<(String, String)>>>);

impl Docker {
    pub fn listen(host: &Host) -> Self {
        let listener = host.enter(|| UnixListener::bind("/run/docker.sock"));
        let docker = Self(Arc::default());
        let running = docker.0.clone();
        let answer = move |mut stream: UnixStream| {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: String = lines.take_while(|line| !line.is_empty()).collect();
            let (status, body) = Self::reply(&head, running.lock().unwrap().as_ref());
            // A client that has been killed takes no reply.
            let _ = stream.write_all(format!("HTTP/1.0 {status}\r\n\r\n{body}").as_bytes());
        };
        thread::spawn(move || listener.unwrap().incoming().flatten().for_each(answer));
        docker
    }

    fn reply(request: &str, running: Option<&(String, String)>) -> (&'static str, Value) {
        if request.contains("/containers/json") {
            let summary = |(name, _): &(String, String)| json!({"Id": name, "Names": [format!("/{name}")], "State": "running"});
            return ("200 OK", running.into_iter().map(summary).collect());
        }
        match running {
            Some((name, sandbox)) if request.contains(&format!("/containers/{name}/json")) => (
                "200 OK",
                json!({"State": {"Running": true}, "NetworkSettings": {"SandboxKey": sandbox}}),
            ),
            _ => ("404 Not Found", json!({})),
        }
    }

    pub fn restart(&self, allocation: &str, container: &Container) {
        *self.0.lock().unwrap() = Some((format!("nomad_init_{allocation}"), container.path()));
    }
}

/// The host, with strace on its `PATH`.
pub fn traced(options: HostOptions) -> Result<Host, Missing> {
    let host = options.start()?;
    host.add_tool(&tools::STRACE.get()?);
    Ok(host)
}
