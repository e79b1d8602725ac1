//! Attachments that between them fill every part of a record. Each has a journal of its name in
//! `integration/fixtures/journal/format-1`, so none of them may change.

use serde_json::{Value, json};

use crate::daemons::{Firewalld, USUAL_SOCKET};
use crate::skip::notice;
use crate::{
    Attachment, Backend, HOST_V4, HOST_V6, Host, HostOptions, Missing, Network, SERVED_PORT,
    Workload,
};

/// Every subject publishes this port on every address.
pub const PORT: u16 = 8080;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Nomad,
    CheckpointLast,
    CheckpointAround,
    Iptables,
    IptablesLegacy,
    MarkChain,
    Firewalld,
    Vlans,
    DelegatedIpam,
    /// In its fixture, two other containers have each taken some of its ports.
    DisplacedPorts,
    /// The reference's `ptp`, with no `checkpoint`.
    ForeignInterface,
    /// `ptp`, `tuning` and `bandwidth` inside `checkpoint`.
    WrappedForeign,
    /// `tuning` inside a `checkpoint` that follows our plugins.
    WrappedTail,
}

impl Subject {
    /// The name of its fixture.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nomad => "nomad",
            Self::CheckpointLast => "checkpoint-last",
            Self::CheckpointAround => "checkpoint-around",
            Self::Iptables => "iptables",
            Self::IptablesLegacy => "iptables-legacy",
            Self::MarkChain => "mark-chain",
            Self::Firewalld => "firewalld",
            Self::Vlans => "vlans",
            Self::DelegatedIpam => "delegated-ipam",
            Self::DisplacedPorts => "displaced-ports",
            Self::ForeignInterface => "foreign-interface",
            Self::WrappedForeign => "wrapped-foreign",
            Self::WrappedTail => "wrapped-tail",
        }
    }

    pub fn host_options(self) -> HostOptions {
        match self {
            Self::IptablesLegacy => Host::options().backend(Backend::IptablesLegacy),
            _ => Host::options(),
        }
    }

    /// Gives the host what the subject needs, as its boot would.
    pub fn prepare(self, host: &Host) -> Result<Option<Firewalld<'_>>, Missing> {
        match self {
            Self::Firewalld => return Firewalld::start(host, USUAL_SOCKET).map(Some),
            Self::IptablesLegacy => host.add_nomad_admin_rule(),
            Self::Vlans => {
                // With br_netfilter, NAT is decided as a packet crosses the bridge, before routing.
                host.try_sh("echo 0 > /proc/sys/net/bridge/bridge-nf-call-iptables");
            }
            Self::MarkChain => {
                host.sh("iptables -t nat -N KUBE-MARK-MASQ
                         iptables -t nat -A KUBE-MARK-MASQ -j MARK --or-mark 0x4000");
            }
            Self::DelegatedIpam => host.install_reference(&["static"])?,
            Self::ForeignInterface | Self::WrappedForeign | Self::WrappedTail => {
                host.install_reference(&["ptp", "tuning", "bandwidth"])?;
            }
            _ => {}
        }
        Ok(None)
    }

    /// Whether this kernel can attach it. If not, tells a person that less was tested.
    pub fn suits_the_kernel(self, host: &Host) -> bool {
        let probe = "ip link add probe type bridge vlan_filtering 1; ip link delete probe";
        if self != Self::Vlans || host.try_sh(probe).status.success() {
            return true;
        }
        notice("this kernel cannot filter VLANs, so only the refusal was tested");
        false
    }

    /// The container `web`.
    pub fn attachment(self) -> Attachment {
        let network = self.network();
        let web = Attachment::new(&network, "web");
        let web = match self {
            Self::Nomad | Self::IptablesLegacy => Attachment::nomad_on(&network, "web"),
            Self::CheckpointLast => web
                .arg("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=web")
                .mapping("sctp", &HOST_V4.to_string(), 9000, 90),
            Self::DisplacedPorts => web
                .port(8081, SERVED_PORT)
                .port_on(HOST_V4, 8082, SERVED_PORT)
                .port_on(HOST_V6, 8082, SERVED_PORT),
            Self::WrappedForeign => {
                let limit = json!({"egressRate": 8_000_000, "egressBurst": 800_000});
                web.capability("bandwidth", limit)
            }
            _ => web,
        };
        web.port(PORT, SERVED_PORT)
    }

    /// Whether the MAC is Holdfast's to keep, and not another plugin's to choose.
    pub fn keeps_its_mac(self) -> bool {
        self != Self::ForeignInterface
    }

    /// Asserts that the outside reaches the published port in each of the workload's families.
    #[track_caller]
    pub fn assert_published(host: &Host, web: &Workload) {
        let addresses = web.result().addresses();
        assert!(!addresses.is_empty(), "no address");
        for address in addresses {
            let front = if address.is_ipv4() { HOST_V4 } else { HOST_V6 };
            host.outside().assert_reaches((front, PORT), "web");
        }
    }

    fn network(self) -> Network {
        let ipv4 = |name| Network::bridged(name, &["10.1.0.0/24"]);
        let dual_stack = |name| Network::bridged(name, &["10.1.0.0/24", "fd00::/64"]);
        let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        let tuning = json!({"type": "tuning", "sysctl": {"net.core.somaxconn": "77"}});
        match self {
            Self::Nomad | Self::IptablesLegacy => Network::nomad(),
            Self::CheckpointLast => elaborate(dual_stack("elaborate")),
            Self::CheckpointAround => Network::bridged("tight", &[])
                .set("bridge", "ipam.ranges", nine_of_each_family())
                .set("firewall", "iptablesAdminChainName", "NOMAD-ADMIN")
                .inside_checkpoint(),
            Self::Iptables => ipv4("classic")
                .set("bridge", "ipMasqBackend", "iptables")
                .set("portmap", "markMasqBit", 5)
                .set("portmap", "masqAll", true)
                .set("portmap", "conditionsV4", json!(["!", "-s", "10.9.0.0/16"])),
            Self::MarkChain => {
                ipv4("marked").set("portmap", "externalSetMarkChain", "KUBE-MARK-MASQ")
            }
            Self::Firewalld => dual_stack("zoned")
                .set("firewall", "backend", "firewalld")
                .set("firewall", "firewalldZone", "internal"),
            Self::Vlans => {
                let trunk = json!([{"id": 15}, {"minID": 20, "maxID": 22}]);
                ipv4("tagged")
                    .set("bridge", "vlan", 10)
                    .set("bridge", "vlanTrunk", trunk)
                    .set("bridge", "preserveDefaultVlan", true)
            }
            Self::DelegatedIpam => ipv4("fixed")
                .at_version("1.0.0")
                .set("bridge", "ipam", static_ipam())
                .set("bridge", "promiscMode", true)
                .set("bridge", "portIsolation", true)
                .set("firewall", "ingressPolicy", "isolated")
                .set("portmap", "snat", false),
            Self::DisplacedPorts => {
                let v4 = json!(["ip", "saddr", "!=", "10.9.0.0/16"]);
                let v6 = json!(["ip6", "saddr", "!=", "fd00:9::/64"]);
                dual_stack("contested")
                    .set("portmap", "conditionsV4", v4)
                    .set("portmap", "conditionsV6", v6)
            }
            Self::ForeignInterface => Network::new("routed", "1.0.0", [ptp(), portmap]),
            Self::WrappedForeign => {
                let bandwidth = json!({"type": "bandwidth", "capabilities": {"bandwidth": true}});
                Network::new("wrapped", "1.0.0", [ptp(), tuning, portmap, bandwidth])
                    .inside_checkpoint()
            }
            Self::WrappedTail => ipv4("tuned")
                .at_version("1.0.0")
                .then(json!({"type": "checkpoint", "plugins": [tuning]})),
        }
    }
}

fn elaborate(network: Network) -> Network {
    let dns = json!({"nameservers": ["10.1.0.1"], "search": ["example.org"]});
    let routes = json!([{"dst": "10.2.0.0/16", "gw": "10.1.0.9", "priority": 7}]);
    network
        .set("bridge", "mtu", 1400)
        .set("bridge", "hairpinMode", true)
        .set("bridge", "macspoofchk", true)
        .set("bridge", "dns", dns)
        .set("bridge", "ipam.routes", routes)
        .set("bridge", "ipam.stickyBy", json!(["K8S_POD_NAME"]))
        .set("firewall", "ingressPolicy", "same-bridge")
        .then(json!({"type": "checkpoint", "repair": true}))
}

fn nine_of_each_family() -> Value {
    json!([
        [{"subnet": "172.26.64.0/20", "rangeStart": "172.26.64.2", "rangeEnd": "172.26.64.10"}],
        [{"subnet": "fd00::/64", "rangeStart": "fd00::2", "rangeEnd": "fd00::a"}],
    ])
}

fn static_ipam() -> Value {
    json!({
        "type": "static",
        "addresses": [{"address": "10.1.0.7/24", "gateway": "10.1.0.254"}, {"address": "fd00::7/64"}],
        "routes": [{"dst": "198.51.100.0/24"}],
        "dns": {"nameservers": ["10.1.0.53"], "domain": "example.org", "options": ["ndots:2"]},
    })
}

fn ptp() -> Value {
    let routes = json!([{"dst": "0.0.0.0/0"}]);
    let ipam = json!({"type": "host-local", "subnet": "10.1.0.0/24", "routes": routes});
    json!({"type": "ptp", "ipMasq": true, "ipam": ipam})
}

/// Makes a module for each [`Subject`], with a test of each named `fn(Subject)`.
#[macro_export]
macro_rules! for_each_subject {
    ($($test:ident),+ $(,)?) => {
        $crate::for_each_subject!(@all ($($test)+)
            nomad Nomad, checkpoint_last CheckpointLast, checkpoint_around CheckpointAround,
            iptables Iptables, iptables_legacy IptablesLegacy, mark_chain MarkChain,
            firewalld Firewalld, vlans Vlans, delegated_ipam DelegatedIpam,
            displaced_ports DisplacedPorts, foreign_interface ForeignInterface,
            wrapped_foreign WrappedForeign, wrapped_tail WrappedTail);
    };
    (@all $tests:tt $($module:ident $subject:ident),+) => {
        $($crate::for_each_subject!(@one $module $subject $tests);)+
    };
    (@one $module:ident $subject:ident ($($test:ident)+)) => {
        mod $module {$(
            #[test]
            fn $test() {
                super::$test($crate::subjects::Subject::$subject);
            }
        )+}
    };
}
