//! Pod networks as distributions set them up: a list, and the work of the agent beside it.

use holdfast_integration::Network;
use serde_json::{Value, json};

use crate::rig::kubernetes::{CLUSTER_RANGE, KubeNode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodNetwork {
    /// A dual-stack bridge that masquerades, as containerd's own script writes it.
    Containerd,
    /// ptp, with its leases in `/run`: here in `/run/cni`, where the harness looks for leftovers.
    Kind,
    /// flannel, which runs bridge and host-local.
    K3s,
    /// A foreign plugin that routes a /32 to each pod, and has its address from host-local.
    Calico,
}

/// Like flannel's plugin, it saves what it gave to bridge, and gives the same at DEL.
const FLANNEL: &str = r#"saved=/var/lib/cni/flannel/$CNI_CONTAINERID
case $CNI_COMMAND in
ADD) mkdir -p ${saved%/*}; cp /run/host/delegate.json $saved; exec $CNI_PATH/bridge <$saved ;;
DEL) [ ! -e $saved ] || { $CNI_PATH/bridge <$saved && rm $saved; } ;;
esac"#;

/// Calico's agent, too, turns `route_localnet` on for each pod's link.
const CALICO: &str = r#"set -e
link=cali$(printf %.11s $CNI_CONTAINERID)
if [ $CNI_COMMAND = DEL ]; then
    [ ! -e /sys/class/net/$link ] || ip link delete $link
    exec $CNI_PATH/host-local
fi
lease=$($CNI_PATH/host-local) || { echo "$lease"; exit 1; }
address=$(echo "$lease" | grep -o '10\.244\.[0-9.]*/' | tr -d /)
ip link add $link address ee:ee:ee:ee:ee:ee up type veth peer name $CNI_IFNAME netns $CNI_NETNS
nsenter --net=$CNI_NETNS ip -batch - <<END
address add $address/32 dev $CNI_IFNAME
link set $CNI_IFNAME up
neighbour add 169.254.1.1 lladdr ee:ee:ee:ee:ee:ee dev $CNI_IFNAME
route add 169.254.1.1 dev $CNI_IFNAME
route add default via 169.254.1.1
END
ip route add $address dev $link
echo 1 >/proc/sys/net/ipv4/conf/$link/route_localnet
echo '{"cniVersion": "0.3.1", "ips": [{"version": "4", "address": "'$address'/32"}],
  "interfaces": [{"name": "'$link'"}, {"name": "'$CNI_IFNAME'", "sandbox": "'$CNI_NETNS'"}]}'"#;

impl PodNetwork {
    pub fn install(self, node: &KubeNode) {
        let host = node.host();
        match self {
            Self::K3s => {
                host.write(
                    "/run/host/delegate.json",
                    flannel_delegate(node).to_string(),
                );
                host.install_script("flannel", FLANNEL);
            }
            Self::Calico => host.install_script("calico", CALICO),
            Self::Containerd | Self::Kind => {}
        }
        self.run_agent(node);
        node.write_list(&self.list(node));
    }

    /// Masquerades what leaves the cluster, as the network's agent would after each boot or flush.
    pub fn run_agent(self, node: &KubeNode) {
        if self != Self::Containerd {
            node.host().sh(&format!(
                "iptables -t nat -N AGENT
                 iptables -t nat -A AGENT -d {CLUSTER_RANGE} -j RETURN
                 iptables -t nat -A AGENT -j MASQUERADE
                 iptables -t nat -A POSTROUTING -s {} -j AGENT",
                node.pod_range()
            ));
        }
    }

    pub fn has_foreign_plugin(self) -> bool {
        matches!(self, Self::K3s | Self::Calico)
    }

    /// Whether a pod keeps its address on the way to another node's pod.
    pub fn routes_between_nodes(self) -> bool {
        self != Self::Containerd
    }

    /// Whether a pod can reach itself through its Service.
    pub fn has_hairpin(self) -> bool {
        self != Self::Containerd
    }

    /// containerd's and kind's get `bandwidth` too, which an operator adds for the annotations.
    pub fn list(self, node: &KubeNode) -> Network {
        let range = json!([{"subnet": node.pod_range()}]);
        let (name, version, first) = match self {
            Self::Containerd => {
                let ipv6 = json!([{"subnet": format!("2001:db8:244:{}::/64", node.number)}]);
                let bridge = json!({
                    "type": "bridge",
                    "bridge": "cni0",
                    "isGateway": true,
                    "ipMasq": true,
                    "promiscMode": true,
                    "ipam": {
                        "type": "host-local",
                        "ranges": [range, ipv6],
                        "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
                    },
                });
                ("containerd-net", "1.0.0", bridge)
            }
            Self::Kind => {
                let ipam = json!({
                    "type": "host-local",
                    "dataDir": "/run/cni/ipam-state",
                    "ranges": [range],
                    "routes": [{"dst": "0.0.0.0/0"}],
                });
                let ptp = json!({"type": "ptp", "ipMasq": false, "mtu": 1500, "ipam": ipam});
                ("kindnet", "0.3.1", ptp)
            }
            Self::K3s => ("cbr0", "1.0.0", json!({"type": "flannel"})),
            Self::Calico => {
                let ipam = json!({"type": "host-local", "subnet": node.pod_range()});
                let calico = json!({"type": "calico", "ipam": ipam});
                ("k8s-pod-network", "0.3.1", calico)
            }
        };
        let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        let bandwidth = json!({"type": "bandwidth", "capabilities": {"bandwidth": true}});
        Network::new(name, version, [first, portmap, bandwidth])
    }
}

fn flannel_delegate(node: &KubeNode) -> Value {
    json!({
        "cniVersion": "1.0.0",
        "name": "cbr0",
        "type": "bridge",
        "isGateway": true,
        "isDefaultGateway": true,
        "forceAddress": true,
        "hairpinMode": true,
        "ipMasq": false,
        "mtu": 1450,
        "ipam": {
            "type": "host-local",
            "ranges": [[{"subnet": node.pod_range()}]],
            "routes": [{"dst": CLUSTER_RANGE}],
        },
    })
}
