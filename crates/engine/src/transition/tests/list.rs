//! Random network lists, each with the record that it leads to and the objects that it should leave.

use std::net::IpAddr;

use cni::{AttachmentId, CniResult, Invocation, LinkName};
use fastrand::Rng;
use ipnetwork::IpNetwork;
use kernel::{Family, Mac, PortFlags, Route, RoutingRule, TokenBucket};
use model::{
    Address, Attribute, BridgePort, Direction, Edit, EgressLimit, FinalResult, Hold, Leases,
    LinkId, LinkKind, LinkSetting, Overrides, PolicyRouting, RateLimits, Record, Side, Stacked,
    Sysctl,
};
use netfilter::{
    Backend, ChainName, Forwarding, IngressPolicy, Mapping, MasqueradeMark, PortMappings, Protocol,
    Purpose, Snat,
};

use super::object::{DEFAULT_MTU, DEFAULT_SYSCTL, Object, STACKING, subnet_route};

pub const FIRST_STEP: &str = "interface";
const TABLE: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Wiring {
    Bridged,
    Routed,
    Stacked,
}

#[derive(Clone, Debug)]
pub struct List {
    wiring: Wiring,
    has_external_ipam: bool,
    addresses: Vec<IpNetwork>,
    routes: Vec<Route>,
    mtu: Option<u32>,
    hairpin: bool,
    masquerades: bool,
    filters_mac: bool,
    tuned_mtu: Option<u32>,
    promiscuous: bool,
    sysctls: Vec<(String, String)>,
    ingress: Option<TokenBucket>,
    egress: Option<TokenBucket>,
    routes_by_source: bool,
    has_firewall: bool,
    /// For each of two entries.
    ports: [Vec<u16>; 2],
    has_checkpoint: bool,
}

pub fn network(text: &str) -> IpNetwork {
    text.parse().unwrap()
}

pub fn empty_record() -> Record {
    Record::new(AttachmentId::new("net", "web", "eth0").unwrap())
}

fn bridge() -> LinkName {
    LinkName::new("br0").unwrap()
}

fn some_of<T>(rng: &mut Rng, all: impl IntoIterator<Item = T>) -> Vec<T> {
    all.into_iter().filter(|_| rng.bool()).collect()
}

/// One of the two, or neither.
fn one_of<T>(rng: &mut Rng, both: [T; 2]) -> Option<T> {
    both.into_iter().nth(rng.usize(0..4))
}

impl List {
    /// A container that lives keeps the kind of interface and of IPAM of its `former` list.
    pub fn random(rng: &mut Rng, former: Option<&Self>) -> Self {
        let any = (
            [Wiring::Bridged, Wiring::Routed, Wiring::Stacked][rng.usize(0..3)],
            rng.u8(0..4) == 0,
        );
        let (wiring, has_external_ipam) =
            former.map_or(any, |list| (list.wiring, list.has_external_ipam));
        let has_host_end = wiring != Wiring::Stacked;
        let first = ["10.1.0.2/24", "10.1.0.3/24", "10.2.0.2/24"][rng.usize(0..3)];
        let buckets = [TokenBucket::new(1000, 5000), TokenBucket::new(8000, 5000)];
        let destinations = ["0.0.0.0/0", "10.8.0.0/16", "10.9.0.0/16"];
        let values = |path: &str| ["1", "2"].map(|value| (path.to_string(), value.to_string()));
        Self {
            wiring,
            has_external_ipam,
            addresses: [first]
                .into_iter()
                .chain(some_of(rng, ["fd00::2/64"]))
                .map(network)
                .collect(),
            routes: some_of(rng, destinations.map(|one| Route::to(network(one), None))),
            mtu: one_of(rng, [1400, 9000]),
            hairpin: wiring == Wiring::Bridged && rng.bool(),
            masquerades: has_host_end && rng.bool(),
            filters_mac: wiring == Wiring::Bridged && rng.bool(),
            tuned_mtu: one_of(rng, [1300, 1350]),
            promiscuous: rng.bool(),
            sysctls: ["core/somaxconn", "ipv4/tcp_ecn"]
                .into_iter()
                .filter_map(|path| one_of(rng, values(path)))
                .collect(),
            ingress: one_of(rng, buckets).filter(|_| has_host_end),
            egress: one_of(rng, buckets).filter(|_| has_host_end),
            routes_by_source: rng.u8(0..3) == 0,
            has_firewall: rng.bool(),
            ports: [some_of(rng, [80, 443]), some_of(rng, [443, 8080])],
            has_checkpoint: rng.bool(),
        }
    }

    pub fn external_ipam(&self) -> Option<Edit> {
        let [plugin, search_path, args, input] = Default::default();
        (self.has_external_ipam).then_some(Edit::ExternalIpam(Invocation {
            plugin,
            search_path,
            args,
            input,
        }))
    }

    fn ips(&self) -> Vec<IpAddr> {
        self.addresses.iter().map(IpNetwork::ip).collect()
    }

    /// What the interface has in the main table, unless it is routed by source.
    fn main_routes(&self) -> Vec<Route> {
        let subnets = self.addresses.iter().copied().map(subnet_route);
        subnets.chain(self.routes.clone()).collect()
    }

    fn own_links(&self) -> Vec<LinkId> {
        match self.wiring {
            Wiring::Stacked => vec![LinkId::Container],
            _ => vec![LinkId::HostEnd, LinkId::Container],
        }
    }

    pub fn record(&self) -> Record {
        let mut record = empty_record();
        record.set_edits(FIRST_STEP, self.interface());
        let [first, second] = self.ports.each_ref().map(|ports| self.publish(ports));
        let later = [
            self.tune(),
            self.limit(),
            self.route_by_source(),
            first,
            second,
            self.forward(),
            self.finish(),
        ];
        for (place, edit) in later.into_iter().enumerate() {
            record.set_edits(&place.to_string(), Vec::from_iter(edit));
        }
        record
    }

    fn interface(&self) -> Vec<Edit> {
        let leases = Leases {
            directory: "leases".into(),
            sets: Vec::new(),
            addresses: self.ips(),
            sticky: None,
        };
        let mut edits = vec![self.external_ipam().unwrap_or(Edit::Lease(leases))];
        let (mac, shared) = (Mac::default(), LinkId::Shared(bridge()));
        let veth = LinkKind::Veth {
            name: "veth1".into(),
            mac: Some(mac),
            peer: LinkId::Container,
        };
        edits.extend(match self.wiring {
            Wiring::Bridged => {
                let flags = PortFlags {
                    hairpin: self.hairpin,
                    isolated: false,
                };
                vec![
                    Edit::Make(shared.clone(), LinkKind::Bridge { mac, mtu: None }),
                    Edit::Set(shared, Attribute::Up),
                    Edit::Make(LinkId::HostEnd, veth),
                    Edit::Set(
                        LinkId::HostEnd,
                        Attribute::PortOf(BridgePort {
                            bridge: bridge(),
                            flags,
                            vlans: None,
                        }),
                    ),
                ]
            }
            Wiring::Routed => {
                let routes = self
                    .ips()
                    .into_iter()
                    .map(|ip| Edit::Route(LinkId::HostEnd, Route::to(ip.into(), None)));
                [
                    Edit::Make(LinkId::HostEnd, veth),
                    Edit::IpForwarding(Family::V4),
                ]
                .into_iter()
                .chain(routes)
                .collect()
            }
            Wiring::Stacked => {
                let stacked = Stacked {
                    parent: bridge(),
                    parent_side: Side::Host,
                    stacking: STACKING,
                    broadcast_queue: None,
                };
                vec![Edit::Make(
                    LinkId::Container,
                    LinkKind::Standalone(model::Standalone::Stacked(stacked)),
                )]
            }
        });
        for id in self.own_links() {
            let hold = if id == LinkId::HostEnd {
                Hold::Always
            } else {
                Hold::AtFirst
            };
            edits.extend(
                self.mtu
                    .map(|mtu| Edit::Set(id.clone(), Attribute::Mtu(mtu, hold))),
            );
            edits.push(Edit::Set(id, Attribute::Up));
        }
        let address = |&network| {
            Edit::Address(
                LinkId::Container,
                Address {
                    network,
                    detects_duplicates: false,
                },
            )
        };
        edits.extend(self.addresses.iter().map(address));
        edits.extend(
            self.routes
                .iter()
                .map(|&route| Edit::Route(LinkId::Container, route)),
        );
        edits.extend(
            self.masquerades
                .then_some(Edit::Masquerade(Backend::Nftables)),
        );
        edits.extend(self.filters_mac.then_some(Edit::FilterSourceMac));
        edits
    }

    fn tune(&self) -> Option<Edit> {
        let own_mtu = LinkSetting::Mtu(self.mtu.unwrap_or(DEFAULT_MTU));
        let mtu = self.tuned_mtu.map(|mtu| (LinkSetting::Mtu(mtu), own_mtu));
        let promiscuous = (self.promiscuous).then_some((
            LinkSetting::Promiscuous(true),
            LinkSetting::Promiscuous(false),
        ));
        let (settings, replaced) = mtu.into_iter().chain(promiscuous).unzip();
        let sysctl = |(path, value)| Sysctl {
            path,
            value,
            replaced: Some(DEFAULT_SYSCTL.into()),
            kept_as: None,
        };
        let sysctls = self.sysctls.iter().cloned().map(sysctl).collect();
        let overrides = Overrides {
            settings,
            replaced,
            sysctls,
            ..Overrides::default()
        };
        (overrides != Overrides::default()).then_some(Edit::Override(overrides))
    }

    fn limit(&self) -> Option<Edit> {
        let egress = self.egress.map(|bucket| EgressLimit {
            bucket,
            ifb: "ifb1".into(),
            mac: Mac::default(),
        });
        let limits = RateLimits {
            ingress: self.ingress,
            egress,
        };
        (limits != RateLimits::default()).then_some(Edit::Limit(limits))
    }

    fn routing_rules(&self) -> Vec<RoutingRule> {
        self.ips()
            .into_iter()
            .map(|ip| RoutingRule::from(ip, TABLE))
            .collect()
    }

    fn route_by_source(&self) -> Option<Edit> {
        let moved = self.main_routes();
        let routes = moved.iter().map(|route| route.in_table(TABLE)).collect();
        (self.routes_by_source).then(|| {
            Edit::RouteByPolicy(PolicyRouting {
                rules: self.routing_rules(),
                routes,
                moved,
                vrf: None,
            })
        })
    }

    fn publish(&self, ports: &[u16]) -> Option<Edit> {
        let mapping = |&host_port| Mapping {
            protocol: Protocol::Tcp,
            host_ip: None,
            host_port,
            container_port: 80,
        };
        let ports = PortMappings {
            backend: Backend::Nftables,
            targets: self.addresses.clone(),
            mappings: ports.iter().map(mapping).collect(),
            snat: Snat::Hairpin,
            mark: MasqueradeMark::Bit(13),
            conditions_v4: Vec::new(),
            conditions_v6: Vec::new(),
        };
        (!ports.mappings.is_empty()).then_some(Edit::Publish(ports))
    }

    fn forward(&self) -> Option<Edit> {
        self.has_firewall.then(|| {
            Edit::Forward(Forwarding {
                addresses: self.ips(),
                zone: None,
                admin_chain: ChainName::default_admin(),
                passages: Vec::new(),
                bridge: None,
                policy: IngressPolicy::Open,
                admits_published: false,
            })
        })
    }

    fn finish(&self) -> Option<Edit> {
        let end = FinalResult {
            result: CniResult::default(),
            addresses: self.ips(),
            repair: true,
        };
        self.has_checkpoint.then_some(Edit::Finish(end))
    }

    /// Worked out from the list alone, so that neither the spec nor the diff vouches for itself.
    pub fn objects(&self) -> Vec<Object> {
        let (inside, shared) = (LinkId::Container, LinkId::Shared(bridge()));
        let mut all = vec![Object::Tag(self.own_links().remove(0))];
        for id in self.own_links() {
            let mtu = self.tuned_mtu.filter(|_| id == inside).or(self.mtu);
            all.extend(mtu.map(|mtu| Object::Mtu(id.clone(), mtu)));
            all.extend([Object::Link(id.clone()), Object::Up(id)]);
        }
        for &address in &self.addresses {
            let ip = address.ip();
            let to_it = Object::Route(LinkId::HostEnd, Route::to(ip.into(), None));
            let rule = |purpose| Object::Rule(purpose, ip.to_string());
            all.push(Object::Address(inside.clone(), address));
            all.push(if self.has_external_ipam {
                Object::Grant
            } else {
                Object::Lease(ip)
            });
            all.extend((self.wiring == Wiring::Routed).then_some(to_it));
            all.extend(self.masquerades.then(|| rule(Purpose::Masquerade)));
            all.extend(self.has_firewall.then(|| rule(Purpose::Forward)));
            all.extend(
                self.ports
                    .concat()
                    .iter()
                    .map(|port| Object::Rule(Purpose::Ports, format!("{port} {ip}"))),
            );
        }
        let place = |route: Route| {
            if self.routes_by_source {
                route.in_table(TABLE)
            } else {
                route
            }
        };
        all.extend(
            self.main_routes()
                .into_iter()
                .map(|route| Object::Route(inside.clone(), place(route))),
        );
        all.extend(
            self.sysctls
                .iter()
                .cloned()
                .map(|(path, value)| Object::Sysctl(path, value)),
        );
        all.extend(
            self.ingress
                .map(|bucket| Object::Limit(Direction::Ingress, bucket)),
        );
        all.extend(
            self.egress
                .map(|bucket| Object::Limit(Direction::Egress, bucket)),
        );
        let optional = [
            (
                self.wiring == Wiring::Bridged,
                vec![
                    Object::Link(shared.clone()),
                    Object::Up(shared),
                    Object::Port,
                ],
            ),
            (
                self.wiring == Wiring::Routed,
                vec![Object::IpForwarding(Family::V4)],
            ),
            (self.hairpin, vec![Object::Hairpin]),
            (
                self.filters_mac,
                vec![Object::Rule(Purpose::SourceFilter, String::new())],
            ),
            (self.promiscuous, vec![Object::Promiscuous]),
            (
                self.promiscuous || self.tuned_mtu.is_some(),
                vec![Object::Backup],
            ),
            (self.egress.is_some(), vec![Object::Ifb, Object::Redirect]),
            (
                self.routes_by_source,
                self.routing_rules()
                    .into_iter()
                    .map(Object::RoutingRule)
                    .collect(),
            ),
        ];
        all.extend(
            optional
                .into_iter()
                .filter(|(is_so, _)| *is_so)
                .flat_map(|(_, objects)| objects),
        );
        all
    }
}
