//! Debian's Podman with its CNI back end, as root, beside the plugins that Debian brings with it.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use holdfast_integration::tools::Package;
use holdfast_integration::{CNI_PATH, Host, Missing, Network, SETTINGS_FILE};

use super::machine::Machine;
use super::workload::{self, IMAGE, Task, wait_for_task};

/// Each package whose files are used is named, since the machine may have it installed.
const PODMAN: Package = Package::debian(
    &[
        "podman",
        "conmon",
        "runc",
        "containernetworking-plugins",
        "golang-github-containers-common",
    ],
    &["podman", "conmon", "runc"],
)
.never_from_path();

/// The default network, as the package has it.
const PACKAGED_LIST: &str = "etc/cni/net.d/87-podman-bridge.conflist";

/// What a host without systemd needs. With a profile, Podman would load it into the real kernel.
const CONTAINERS_CONF: &str = r#"
[containers]
apparmor_profile = "unconfined"
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
log_driver = "k8s-file"

[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"

[network]
network_backend = "cni"
"#;

const STORAGE_CONF: &str = r#"
[storage]
driver = "vfs"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"
"#;

const POLICY: &str = r#"{"default": [{"type": "insecureAcceptAnything"}]}"#;

pub struct Podman {
    pub machine: Machine,
    /// The root of the unpacked packages.
    packages: PathBuf,
}

impl Podman {
    /// With `/opt/cni/bin` first in its `cni_plugin_dirs`.
    pub fn new() -> Result<Self, Missing> {
        let podman = Self::as_packaged()?;
        podman.put_our_directory_first();
        Ok(podman)
    }

    /// With Podman's own search path. Debian's plugins are in `/usr/lib/cni`, and ours in `/opt/cni/bin`.
    pub fn as_packaged() -> Result<Self, Missing> {
        let packages = PODMAN.unpack()?;
        let list = fs::read(packages.join(PACKAGED_LIST)).expect("the package's list");
        let network = Network(serde_json::from_slice(&list).expect("a list in JSON"));
        let machine = Machine::new(Host::options(), &network)?;
        machine.host.add_tool(&PODMAN.get()?);
        let podman = Self { machine, packages };
        podman.install();
        podman.podman(&format!("load --input {}", workload::archive()));
        Ok(podman)
    }

    /// For this boot. When a container exits, conmon runs Podman with next to no environment, so
    /// its libraries and our settings have to be at their usual paths.
    fn install(&self) {
        let packages = self.packages.display();
        self.machine.system().sh(&format!(
            "for dir in /dev/shm /var/tmp /etc/containers /etc/holdfast; do
                 mkdir -p $dir
                 mount -t tmpfs tmpfs $dir
             done
             mount -t overlay -o lowerdir={packages}/usr/lib:{packages}/lib:/usr/lib overlay /usr/lib
             mount -t overlay -o lowerdir={packages}/usr/share:/usr/share overlay /usr/share
             ln -s {SETTINGS_FILE} /etc/holdfast/config.toml
             cd /etc/containers
             mkdir containers.conf.d
             echo '{CONTAINERS_CONF}' >containers.conf
             echo '{STORAGE_CONF}' >storage.conf
             echo '{POLICY}' >policy.json"
        ));
    }

    fn put_our_directory_first(&self) {
        let settings = r#"[network]
cni_plugin_dirs = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"]"#;
        self.machine.system().sh(&format!(
            "echo '{settings}' >/etc/containers/containers.conf.d/holdfast.conf"
        ));
    }

    /// Podman looks there first, unless it is told otherwise.
    pub fn install_ours_in_usr_local(&self) {
        self.machine.system().sh(&format!(
            "mount -t tmpfs tmpfs /usr/local
             holdfast install --from {CNI_PATH} --to /usr/local/libexec/cni"
        ));
    }

    /// Cuts the power, and comes back set up as by [`Self::new`].
    pub fn reboot(&mut self) {
        self.machine.reboot();
        self.install();
        self.put_our_directory_first();
    }

    #[track_caller]
    pub fn podman(&self, arguments: &str) -> String {
        let system = self.machine.system();
        system.sh(&format!("exec podman {arguments}"))
    }

    /// Runs `holdfast` where it can see Podman's settings and namespaces.
    #[track_caller]
    pub fn holdfast(&self, arguments: &str) -> String {
        let system = self.machine.system();
        system.sh(&format!("exec holdfast {arguments}"))
    }

    /// Starts the workload, and waits until it answers on the host's `port`.
    #[track_caller]
    pub fn run(&self, name: &str, port: u16, options: &str) -> Task {
        self.try_run(name, port, options).expect("podman run");
        wait_for_task(&self.machine.host, port)
    }

    pub fn try_run(&self, name: &str, port: u16, options: &str) -> Result<String> {
        self.machine.system().try_sh(&format!(
            "exec podman run --detach --pull never --name {name} --publish {port}:{} {options} {IMAGE}",
            workload::PORT
        ))
    }
}
