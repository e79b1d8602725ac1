//! containerd, through `ctr` and through the interface that a kubelet uses.

use holdfast_integration::{Host, Missing, Network, SCRATCH, tools};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::machine::Machine;
use super::workload::{self, IMAGE};

const DAEMON: &str = "containerd";
const CTR: &str = "ctr --namespace k8s.io";

pub struct Containerd {
    pub machine: Machine,
}

impl Containerd {
    pub fn new(network: &Network) -> Result<Self, Missing> {
        let machine = Machine::new(Host::options(), network)?;
        let host = &machine.host;
        host.add_tool(&tools::CONTAINERD.get()?);
        host.add_tool(&tools::GRPCURL.get()?);
        host.write(format!("{SCRATCH}/cri.proto"), include_str!("cri.proto"));
        // With the workload as its image, a pod's sandbox needs no container inside.
        let settings = format!(
            r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
containerd.snapshotter = "native"
cni.bin_dir = "/opt/cni/bin"
cni.conf_dir = "/etc/cni/net.d"
"#
        );
        host.write(format!("{SCRATCH}/containerd.toml"), settings);

        let containerd = Self { machine };
        containerd.start();
        let archive = workload::archive();
        containerd.ctr(&format!("images import --snapshotter native {archive}"));
        // CRI learns of images by events, and would try to pull one that it has yet to hear of.
        let system = containerd.machine.system();
        system.wait_for_log(DAEMON, &["ImageUpdate event", IMAGE]);
        Ok(containerd)
    }

    fn start(&self) {
        let system = self.machine.system();
        system.start(
            DAEMON,
            &format!("containerd --config {SCRATCH}/containerd.toml"),
        );
        system.wait_for_log(DAEMON, &["Start streaming server"]);
        system.wait_for_log(DAEMON, &["successfully booted"]);
    }

    /// Containers keep running meanwhile.
    pub fn restart(&self) {
        self.machine.system().stop(DAEMON, Signal::SIGTERM);
        self.start();
    }

    pub fn reboot(&mut self) {
        self.machine.reboot();
        self.start();
    }

    pub fn ctr(&self, arguments: &str) -> String {
        self.machine.system().sh(&format!("exec {CTR} {arguments}"))
    }

    /// Starts `ctr run --cni`, which stays until its container exits and then sends DEL.
    pub fn run_container(&self, name: &str) {
        let run = format!("{CTR} run --snapshotter native --null-io --rm --cni {IMAGE} {name}");
        self.machine.system().start(name, &run);
    }

    /// Ends a container's process, and waits for its `ctr run` to finish.
    pub fn end_container(&self, name: &str) {
        self.ctr(&format!("tasks kill {name}"));
        self.machine.system().wait_for_exit(name);
    }

    /// Starts a pod's sandbox with a host port, and returns its ID.
    pub fn run_pod(&self, name: &str, attempt: u32, port: u16) -> String {
        let config = json!({
            "metadata": {"name": name, "uid": name, "namespace": "default", "attempt": attempt},
            "ports": [{"container": workload::PORT, "host": port}],
        });
        let sandbox = self.cri("RunPodSandbox", &json!({"config": config}));
        sandbox["id"].as_str().expect("a sandbox ID").to_owned()
    }

    /// Each of the two calls sends DEL.
    pub fn remove_pod(&self, id: &str) {
        for method in ["StopPodSandbox", "RemovePodSandbox"] {
            self.cri(method, &json!({"id": id}));
        }
    }

    fn cri(&self, method: &str, request: &Value) -> Value {
        let response = self.machine.system().sh(&format!(
            "exec grpcurl -plaintext -import-path {SCRATCH} -proto cri.proto -d '{request}' \
             unix:///run/containerd/containerd.sock runtime.v1.RuntimeService/{method}"
        ));
        serde_json::from_str(&response).expect("JSON from grpcurl")
    }
}
