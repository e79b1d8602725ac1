//! etcd, the API server and the controllers, on a host that also switches the nodes' traffic.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Result, ensure};
use holdfast_integration::tools::Package;
use holdfast_integration::{Host, Missing, Plugins, Protocol, SCRATCH};
use serde_json::{Value, json};

use super::KUBERNETES;
use crate::rig::system::System;
use crate::rig::{DEADLINE, eventually};

pub const CONTROL_PLANE_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 254));
/// Where its host answers pods, as the world outside the cluster.
pub const OUTSIDE_PORT: u16 = 9000;
pub(super) const KUBECONFIG: &str = "/run/host/kubeconfig";

const OPENSSL: Package = Package::debian(&["openssl"], &["openssl"]);
const TOKEN: &str = "throwaway";

pub struct ControlPlane {
    system: System,
    pub host: Host,
}

impl ControlPlane {
    /// Returns while the API server is still starting, so that the nodes can boot meanwhile.
    pub(super) fn start() -> Result<Self, Missing> {
        let host = Host::options().plugins(Plugins::None).start()?;
        host.add_tool(&KUBERNETES.get()?);
        host.add_tool(&OPENSSL.get()?);
        host.write(KUBECONFIG, kubeconfig());
        host.write(
            format!("{SCRATCH}/tokens"),
            format!("{TOKEN},admin,admin,system:masters\n"),
        );
        // A bridge without a MAC of its own changes it as ports come and go.
        host.sh(&format!(
            "ip link add lan address 02:00:00:00:01:fe type bridge
             ip address add {CONTROL_PLANE_V4}/24 dev lan
             ip link set lan up
             openssl ecparam -name prime256v1 -genkey -noout -out {SCRATCH}/accounts.key"
        ));
        host.serve(OUTSIDE_PORT);

        let system = System::boot(&host)?;
        system.start(
            "etcd",
            "etcd --data-dir /var/lib/etcd --listen-client-urls http://127.0.0.1:2379 \
             --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380",
        );
        // The watch cache needs a newer etcd.
        system.start(
            "kube-apiserver",
            &format!(
                "kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir {SCRATCH}/certs \
                 --advertise-address {CONTROL_PLANE_V4} --token-auth-file {SCRATCH}/tokens \
                 --service-account-key-file {SCRATCH}/accounts.key \
                 --service-account-signing-key-file {SCRATCH}/accounts.key \
                 --service-account-issuer https://cluster.invalid \
                 --service-cluster-ip-range 10.96.0.0/16 \
                 --kubelet-preferred-address-types InternalIP \
                 --disable-admission-plugins ServiceAccount --watch-cache=false"
            ),
        );
        Ok(Self { system, host })
    }

    pub(super) fn wait_for_api(&self) {
        eventually("the API server", || {
            // Far cheaper than starting kubectl.
            self.host.connect(Protocol::Tcp, (CONTROL_PLANE_V4, 6443))?;
            self.try_kubectl("get --raw /readyz")
        });
    }

    pub(super) fn wait_for_nodes(&self) {
        self.start_component(
            "kube-controller-manager",
            "--controllers daemonset,endpointslice,garbagecollector,nodelifecycle \
             --feature-gates WatchListClient=false",
        );
        eventually("both nodes to register", || {
            let nodes = self.try_kubectl("get nodes --output name")?;
            ensure!(nodes.lines().count() == 2, "only {nodes:?}");
            Ok(())
        });
    }

    /// Only a pod that names no node needs it.
    pub fn start_scheduler(&self) {
        self.start_component("kube-scheduler", "");
    }

    fn start_component(&self, name: &str, options: &str) {
        let common = format!("--kubeconfig {KUBECONFIG} --leader-elect=false --secure-port 0");
        self.system
            .start(name, &format!("{name} {common} {options}"));
    }

    pub fn try_kubectl(&self, arguments: &str) -> Result<String> {
        self.system.try_sh(&format!(
            "HOME={SCRATCH} exec kubectl --kubeconfig {KUBECONFIG} {arguments}"
        ))
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        match self.try_kubectl(arguments) {
            Ok(printed) => printed,
            Err(error) => {
                let state = "get nodes,pods,events --all-namespaces --output wide";
                let state = self.try_kubectl(state).unwrap_or_default();
                panic!("{error:#}\n{state}")
            }
        }
    }

    /// For a command that waits for the cluster.
    #[track_caller]
    pub fn kubectl_patiently(&self, arguments: &str) -> String {
        let seconds = DEADLINE.as_secs();
        self.kubectl(&format!("{arguments} --timeout {seconds}s"))
    }

    #[track_caller]
    pub fn create(&self, objects: &[Value]) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        let file = format!("{SCRATCH}/objects.json");
        self.host.write(&file, list.to_string());
        self.kubectl(&format!("create --validate=false --filename {file}"));
    }
}

pub(super) fn kubeconfig() -> String {
    let server = format!("https://{CONTROL_PLANE_V4}:6443");
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": {"server": server, "insecure-skip-tls-verify": true}}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    });
    config.to_string()
}
