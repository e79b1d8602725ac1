//! The diff, for any spec and any drift, on a kernel that is only data.

use cni::LinkName;
use holdfast_model::*;
use ipnetwork::IpNetwork;
use kernel::{Family, Link, Mac, PortFlags, Route, Vlan, subnet_of};
use proptest::prelude::*;

const IFNAME: &str = "eth0";
const BRIDGE_INDEX: u32 = 7;

fn network(text: &str) -> IpNetwork {
    text.parse().unwrap_or(Family::V4.everything())
}

fn mac(last: u8) -> Mac {
    Mac([2, 0, 0, 0, 0, last])
}

fn ids() -> [LinkId; 3] {
    let bridge = LinkName::new("br0").map_or(LinkId::Loopback, LinkId::Shared);
    [bridge, LinkId::HostEnd, LinkId::Container]
}

/// A veth on a bridge, with any of the edits that plugins make to one.
fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let [bridge, outer, inner] = ids();
    let address = |text| Address {
        network: network(text),
        detects_duplicates: false,
    };
    let optional = vec![
        Edit::Set(bridge.clone(), Attribute::Promiscuous),
        Edit::Set(bridge.clone(), Attribute::FiltersVlans),
        Edit::Set(bridge.clone(), Attribute::IgnoresRouters),
        Edit::Set(
            bridge.clone(),
            Attribute::Exclusive(Exclusive {
                spared: Vec::new(),
                replaces: true,
            }),
        ),
        Edit::Address(bridge.clone(), address("10.1.0.1/24")),
        Edit::IpForwarding(Family::V4),
        Edit::Set(outer.clone(), Attribute::Mtu(1400, Hold::Always)),
        Edit::Set(inner.clone(), Attribute::Mtu(1400, Hold::AtFirst)),
        Edit::Set(inner.clone(), Attribute::Mac(mac(1), Hold::AtFirst)),
        Edit::Set(inner.clone(), Attribute::Mac(mac(2), Hold::Always)),
        Edit::Address(inner.clone(), address("10.1.0.2/24")),
        Edit::Address(inner.clone(), address("fd00::2/64")),
        Edit::Route(
            inner.clone(),
            Route::to(network("0.0.0.0/0"), Some([10, 1, 0, 1].into())),
        ),
    ];
    let count = optional.len();
    let vlans = any::<(bool, bool)>().prop_map(|(has_trunk, allows_others)| Vlans {
        native: Some(5),
        trunk: Vec::from_iter(has_trunk.then_some((4, 6))),
        allows_others,
    });
    let choices = (
        prop::sample::subsequence(optional, 0..=count),
        flags(),
        prop::option::of(vlans),
    );
    choices.prop_map(move |(chosen, flags, vlans)| {
        let veth = LinkKind::Veth {
            name: "veth1".into(),
            mac: Some(mac(9)),
            peer: inner.clone(),
        };
        let mut edits = vec![
            Edit::Make(
                bridge.clone(),
                LinkKind::Bridge {
                    mac: mac(8),
                    mtu: None,
                },
            ),
            Edit::Make(outer.clone(), veth),
        ];
        if let LinkId::Shared(bridge) = bridge.clone() {
            edits.push(Edit::Set(
                outer.clone(),
                Attribute::PortOf(BridgePort {
                    bridge,
                    flags,
                    vlans,
                }),
            ));
        }
        edits.extend(ids().map(|id| Edit::Set(id, Attribute::Up)));
        [edits, chosen].concat()
    })
}

fn flags() -> impl Strategy<Value = PortFlags> {
    any::<(bool, bool)>().prop_map(|(hairpin, isolated)| PortFlags { hairpin, isolated })
}

/// A link in any state, with some addresses that may have lost their routes.
fn drifted() -> impl Strategy<Value = Option<(Link, Vec<IpNetwork>)>> {
    let addresses = ["10.1.0.1/24", "10.1.0.2/24", "10.9.0.1/16", "fd00::2/64"].map(network);
    let state = (
        any::<[bool; 6]>(),
        1..4_u8,
        flags(),
        prop::sample::subsequence(addresses.to_vec(), 0..=4),
    );
    prop::option::weighted(
        0.8,
        state.prop_map(|(switches, last, port, addresses)| {
            let [
                up,
                promiscuous,
                filters_vlans,
                is_joined,
                is_renamed,
                is_small,
            ] = switches;
            let link = Link {
                name: if is_renamed { "other" } else { IFNAME }.into(),
                mac: mac(last),
                mtu: if is_small { 1400 } else { 1500 },
                master: is_joined.then_some(BRIDGE_INDEX),
                accept_ra: last.into(),
                up,
                promiscuous,
                filters_vlans,
                port,
                ..Link::default()
            };
            (link, addresses)
        }),
    )
}

fn hosts() -> impl Strategy<Value = Observed> {
    (drifted(), drifted(), drifted(), any::<bool>()).prop_map(|(bridge, outer, inner, forwards)| {
        let mut host = Observed::default();
        host.ip_forwarding.insert(Family::V4, forwards);
        let (outer, inner) = outer.zip(inner).unzip();
        for (id, state) in ids().into_iter().zip([bridge, outer, inner]) {
            host.links.insert(id.clone(), LinkState::Missing);
            if let Some((link, addresses)) = state {
                put(&mut host, &id, link);
                host.addresses
                    .insert(id, addresses.into_iter().map(assigned).collect());
            }
        }
        host
    })
}

fn assigned(network: IpNetwork) -> kernel::Address {
    kernel::Address {
        link: 0,
        network,
        has_subnet_route: true,
        lifetime: None,
    }
}

fn put(host: &mut Observed, id: &LinkId, mut link: Link) {
    if matches!(id, LinkId::Shared(_)) {
        link.kind = "bridge".into();
        link.index = BRIDGE_INDEX;
    }
    host.links.insert(id.clone(), Some(link).into());
    host.addresses.insert(id.clone(), Vec::new());
    host.routes.insert(id.clone(), Vec::new());
    host.vlans.insert(
        id.clone(),
        vec![Vlan {
            id: 1,
            native: true,
        }],
    );
}

/// Does what the difference's own words ask for, and no more.
fn correct(
    host: &mut Observed,
    Difference {
        resource, problem, ..
    }: &Difference,
) {
    let Some(id) = resource.link() else {
        host.ip_forwarding.insert(Family::V4, true);
        return;
    };
    let Some(LinkState::Present(link)) = host.links.get_mut(id) else {
        put(host, id, Link::default());
        if *id == LinkId::HostEnd {
            put(host, &LinkId::Container, Link::default());
        }
        return;
    };
    let addresses = host.addresses.entry(id.clone()).or_default();
    let routes = host.routes.entry(id.clone()).or_default();
    let vlans = host.vlans.entry(id.clone()).or_default();
    match problem.clone() {
        Problem::Renamed(_) => link.name = IFNAME.into(),
        Problem::NotAPortOf(_) => link.master = Some(BRIDGE_INDEX),
        Problem::Hairpin { wanted } => link.port.hairpin = wanted,
        Problem::Isolation { wanted } => link.port.isolated = wanted,
        Problem::ExtraVlans(extra) => vlans.retain(|vlan| !extra.contains(vlan)),
        Problem::MissingVlans(missing) => vlans.extend(missing),
        Problem::Mac { wanted, .. } => link.mac = wanted,
        Problem::Mtu { wanted, .. } => link.mtu = wanted,
        Problem::NotPromiscuous => link.promiscuous = true,
        Problem::NoVlanFiltering => link.filters_vlans = true,
        Problem::HeedsRouters => link.accept_ra = 0,
        Problem::Down => link.up = true,
        Problem::AddressInTheWay { other, .. } => addresses.retain(|one| one.network != other),
        Problem::AddressMissing(address) => {
            addresses.push(assigned(address.network));
            routes.push(Route::to(subnet_of(address.network), None));
        }
        Problem::SubnetRouteMissing(address) => routes.push(Route::to(subnet_of(address), None)),
        Problem::RouteMissing(route) => routes.push(route),
        // Anything else stays, and fails the test.
        _ => {}
    }
}

fn differences(edits: &[Edit], host: &Observed, mode: Mode) -> Vec<Difference> {
    let spec = Spec::of(edits);
    diff(
        &spec,
        &spec,
        host,
        &Scope::of(edits).build_order(&spec),
        IFNAME,
        mode,
    )
}

/// One walk in the engine's way. Returns all that it has corrected.
fn converge(edits: &[Edit], host: &mut Observed, mode: Mode) -> Vec<Difference> {
    let spec = Spec::of(edits);
    let mut corrected = Vec::new();
    for resource in Scope::of(edits).build_order(&spec) {
        'rounds: for _ in 0..4 {
            for difference in diff(
                &spec,
                &spec,
                host,
                std::slice::from_ref(&resource),
                IFNAME,
                mode,
            ) {
                correct(host, &difference);
                corrected.push(difference.clone());
                if difference.unsettles_link() {
                    continue 'rounds;
                }
            }
            break;
        }
    }
    corrected
}

proptest! {
    #[test]
    fn one_walk_leaves_no_difference(edits in edits(), mut host in hosts(), is_add: bool) {
        let mode = if is_add { Mode::Add } else { Mode::Repair };
        converge(&edits, &mut host, mode);
        prop_assert_eq!(differences(&edits, &host, mode), []);
        prop_assert_eq!(differences(&edits, &host, Mode::Check), []);
    }

    #[test]
    fn a_repair_removes_no_address_and_undoes_no_harmless_change(edits in edits(), mut host in hosts()) {
        for difference in converge(&edits, &mut host, Mode::Repair) {
            let is_harmless = match difference.problem {
                Problem::AddressInTheWay { .. } | Problem::Hairpin { wanted: false } => true,
                Problem::Mtu { .. } => difference.resource == Resource::Link(LinkId::Container),
                Problem::Mac { wanted, .. } => wanted == mac(1),
                _ => false,
            };
            prop_assert!(!is_harmless, "{difference}");
        }
    }

    #[test]
    fn check_reports_all_that_a_repair_would_correct_first(edits in edits(), host in hosts()) {
        let mut repairable = differences(&edits, &host, Mode::Repair);
        repairable.retain(|difference| !difference.is_routine());
        prop_assert_eq!(differences(&edits, &host, Mode::Check), repairable);
    }
}
