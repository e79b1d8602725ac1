//! A node: containerd, kubelet and kube-proxy on a throwaway host.

use std::net::{IpAddr, Ipv4Addr};

use holdfast_integration::{
    BIN_DIR, Flavour, Host, Missing, Network, Plugins, SCRATCH, SETTINGS_FILE, tools,
};
use serde_json::json;

use super::control_plane::{KUBECONFIG, kubeconfig};
use super::{CONTROL_PLANE_V4, ControlPlane, KUBERNETES};
use crate::rig::machine::Machine;
use crate::rig::system::{System, lists_dir};
use crate::rig::workload::{self, PAUSE_IMAGE};

/// Holds each node's [`KubeNode::pod_range`].
pub const CLUSTER_RANGE: &str = "10.244.0.0/16";

/// No namespace covers these, and kubelet insists on them. So it is shown files that have its values.
const MACHINE_SYSCTLS: [(&str, u32); 6] = [
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/keys/root_maxbytes", 25_000_000),
];

pub struct KubeNode {
    pub machine: Machine,
    pub number: u8,
    proxy_mode: &'static str,
}

impl KubeNode {
    pub(super) fn new(
        number: u8,
        proxy_mode: &'static str,
        iptables: Flavour,
    ) -> Result<Self, Missing> {
        let options = Host::options().plugins(Plugins::Reference);
        let machine = Machine::without_network(options.flavour(iptables))?;
        let host = &machine.host;
        host.add_tool(&tools::CONTAINERD.get()?);
        host.add_tool(&KUBERNETES.get()?);
        host.write(KUBECONFIG, kubeconfig());
        host.write(format!("{SCRATCH}/containerd.toml"), containerd_settings());
        host.write(format!("{SCRATCH}/kubelet.json"), kubelet_settings());
        Ok(Self {
            machine,
            number,
            proxy_mode,
        })
    }

    pub fn host(&self) -> &Host {
        &self.machine.host
    }

    pub fn system(&self) -> &System {
        self.machine.system()
    }

    pub fn name(&self) -> String {
        format!("node{}", self.number)
    }

    pub fn address(&self) -> IpAddr {
        address_of(self.number)
    }

    pub fn pod_range(&self) -> String {
        pod_range_of(self.number)
    }

    pub fn write_list(&self, network: &Network) {
        let list = format!("{}/10-pods.conflist", lists_dir());
        self.host().write(list, network.0.to_string());
    }

    /// Loads an archive that has `image`, as `docs/kubernetes.md` says to.
    pub fn import(&self, archive: &str, image: &str) {
        let system = self.system();
        system.sh(&format!("exec ctr -n k8s.io images import {archive}"));
        // CRI learns of images by events, and would try to pull one that it has yet to hear of.
        system.wait_for_log("containerd", &["ImageUpdate event", image]);
    }

    pub(super) fn boot(&self, control: &ControlPlane) {
        self.connect(control);
        self.shield_the_real_machine();
        self.use_the_usual_paths();

        let (system, name, address) = (self.system(), self.name(), self.address());
        let containerd = format!("containerd --config {SCRATCH}/containerd.toml");
        system.start("containerd", &containerd);
        system.wait_for_log("containerd", &["successfully booted"]);
        self.import(&workload::archive(), PAUSE_IMAGE);

        control.wait_for_api();
        let common = format!("--kubeconfig {KUBECONFIG} --hostname-override {name}");
        system.start(
            "kubelet",
            &format!("kubelet {common} --config {SCRATCH}/kubelet.json --node-ip {address}"),
        );
        // The zeros keep it from conntrack's settings, some of which are the whole machine's.
        system.start(
            "kube-proxy",
            &format!(
                "kube-proxy {common} --proxy-mode {} --cluster-cidr {CLUSTER_RANGE} \
                 --bind-address {address} --oom-score-adj 0 --conntrack-max-per-core 0 \
                 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0",
                self.proxy_mode
            ),
        );
    }

    pub(super) fn power_cycle(&mut self, control: &ControlPlane) {
        // A reboot expects to find the cable where the harness had put it.
        let (name, outside) = (self.name(), self.host().outside().network_path());
        control.host.sh(&format!(
            "exec ip link set {name} down netns {} name eth0",
            outside.display()
        ));
        self.machine.reboot();
    }

    /// Moves the far end of the host's cable to the control plane's bridge.
    fn connect(&self, control: &ControlPlane) {
        let (host, name, number) = (self.host(), self.name(), self.number);
        host.outside().sh(&format!(
            "exec ip link set eth0 down netns {} name {name}",
            control.host.network_path().display()
        ));
        control
            .host
            .sh(&format!("exec ip link set {name} master lan up"));
        let other = 3 - number;
        host.sh(&format!(
            "ip address flush dev eth0
             ip link set eth0 address 02:00:00:00:01:{number:02x}
             ip address add {}/24 dev eth0
             ip route add default via {CONTROL_PLANE_V4}
             ip route add {} via {}",
            self.address(),
            pod_range_of(other),
            address_of(other),
        ));
        host.set_sysctl("ipv4/ip_forward", "1");
        host.set_sysctl("bridge/bridge-nf-call-iptables", "1");
    }

    /// A [`System`] has already made the rest of `/proc/sys` read-only, but for `net`.
    fn shield_the_real_machine(&self) {
        let mut script = String::from(
            "mount -o remount,bind,ro /sys
             mount -t tmpfs tmpfs /var/log\n",
        );
        for (name, value) in MACHINE_SYSCTLS {
            let file = format!("/run/system/{}", name.replace('/', "."));
            script += &format!("echo {value} >{file}; mount -o bind,ro {file} /proc/sys/{name}\n");
        }
        self.system().sh(&script);
    }

    /// A pod has none of the harness's variables, and must find iptables and the settings anyway.
    fn use_the_usual_paths(&self) {
        let host = self.host();
        let needed = host.sh("export -p | grep -E ' (LD_LIBRARY_PATH|XTABLES_LIBDIR)=' || true");
        host.write_script(
            "/run/system/sbin/wrapper",
            &format!(r#"{needed}exec {BIN_DIR}/"${{0##*/}}" "$@""#),
        );
        self.system().sh(&format!(
            "cd {BIN_DIR}
             for name in nft ip*tables*; do ln -s wrapper /run/system/sbin/$name; done
             mount -o bind /run/system/sbin /usr/local/sbin
             touch {SETTINGS_FILE}
             mkdir -p /etc/holdfast
             ln -sf {SETTINGS_FILE} /etc/holdfast/config.toml"
        ));
    }
}

fn address_of(number: u8) -> IpAddr {
    Ipv4Addr::new(198, 18, 0, number).into()
}

fn pod_range_of(number: u8) -> String {
    format!("10.244.{number}.0/24")
}

fn containerd_settings() -> String {
    format!(
        r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni.bin_dir = "/opt/cni/bin"
cni.conf_dir = "/etc/cni/net.d"
"#
    )
}

fn kubelet_settings() -> String {
    let settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        // It only reads the machine's sysctls, and leaves its cgroups and disks alone.
        "protectKernelDefaults": true,
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "failCgroupV1": false,
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "localStorageCapacityIsolation": false,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        // So that it soon says when it has a network.
        "nodeStatusUpdateFrequency": "2s",
    });
    settings.to_string()
}
