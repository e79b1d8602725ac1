//! The chains that are measured.

use std::fmt;

use holdfast_integration::Network;
use serde_json::json;

use crate::contender::Contender;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum List {
    Nomad,
    /// The reference has no `checkpoint`, and runs the same plugins without.
    NomadInCheckpoint,
    Kind,
    /// What k3s's flannel hands on, for a pod with bandwidth annotations.
    K3s,
    /// With IPv6 beside IPv4.
    NomadDualStack,
    /// With the nftables back end.
    NomadOnNftables,
    Bridge,
    Macvlan,
    HostDevice,
    Tap,
    /// A macvlan with its address from dnsmasq.
    Dhcp,
}

impl List {
    pub fn network(self, contender: Contender) -> Network {
        let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        let ipam = |directory, destination| {
            json!({
                "type": "host-local",
                "dataDir": directory,
                "ranges": [[{"subnet": "10.244.0.0/20"}]],
                "routes": [{"dst": destination}],
            })
        };
        // kind's own list is of a version that has no CHECK.
        let network = match self {
            Self::Nomad | Self::NomadInCheckpoint => Network::nomad(),
            Self::NomadDualStack => {
                let mut ipam = Network::nomad().plugins()[1]["ipam"].clone();
                ipam["ranges"] = json!([ipam["ranges"][0], [{"subnet": "fd00:a110:c8::/80"}]]);
                Network::nomad().set("bridge", "ipam", ipam)
            }
            Self::NomadOnNftables => return Self::Nomad.network(Contender::ReferenceNftables),
            Self::Bridge => {
                let ipam = ipam("/var/lib/cni/networks", "0.0.0.0/0");
                let bridge = json!({"type": "bridge", "isGateway": true, "ipam": ipam});
                return Network::new("alone", "1.0.0", [bridge]);
            }
            Self::Macvlan => return Network::stacked("lan", "macvlan", 100),
            Self::HostDevice => return Network::standalone("host-device", 100),
            Self::Tap => return Network::standalone("tap", 100),
            Self::Dhcp => return Network::leased(),
            Self::Kind => {
                let ipam = ipam("/run/cni-ipam-state", "0.0.0.0/0");
                let ptp = json!({"type": "ptp", "mtu": 1500, "ipam": ipam});
                Network::new("kindnet", "1.0.0", [ptp, portmap])
            }
            Self::K3s => {
                let bridge = json!({
                    "type": "bridge",
                    "isDefaultGateway": true,
                    "forceAddress": true,
                    "hairpinMode": true,
                    "mtu": 1450,
                    "ipam": ipam("/var/lib/cni/networks", "10.244.0.0/16"),
                });
                Network::new("cbr0", "1.0.0", [bridge, portmap]).shaped()
            }
        };
        match (contender, self) {
            (Contender::Holdfast | Contender::Baseline, Self::NomadInCheckpoint) => {
                network.inside_checkpoint()
            }
            (Contender::ReferenceNftables, Self::Nomad | Self::NomadInCheckpoint) => network
                .set("bridge", "ipMasqBackend", "nftables")
                .set("portmap", "backend", "nftables"),
            (Contender::ReferenceNftables, _) => network.set("portmap", "backend", "nftables"),
            _ => network,
        }
    }
}

impl fmt::Display for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nomad => "Nomad's chain",
            Self::NomadInCheckpoint => "Nomad's chain inside `checkpoint`",
            Self::Kind => "kind's chain",
            Self::K3s => "k3s's chain",
            Self::NomadDualStack => "Nomad's chain on dual stack",
            Self::NomadOnNftables => "Nomad's chain on the nftables back end",
            Self::Bridge => "bridge alone",
            Self::Macvlan => "macvlan",
            Self::HostDevice => "host-device",
            Self::Tap => "tap",
            Self::Dhcp => "macvlan with dhcp",
        })
    }
}
