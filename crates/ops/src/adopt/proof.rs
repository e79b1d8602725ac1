//! Whether a cached call is about the container that its path leads to today. Caches outlive
//! containers and boots, and paths such as `/proc/PID/ns/net` are reused.

use cni::cache::CachedCall;
use engine::attachment::ends;
use engine::{Host, Result};
use kernel::Namespace;

/// How an interface compares with a result. Each is `None` where the result does not say.
#[derive(Clone, Copy)]
struct Likeness {
    /// Whether the result lists the other end of its veth.
    host_end: Option<bool>,
    mac: Option<bool>,
    addresses: Option<bool>,
}

impl Likeness {
    /// A container may change its own MAC or its addresses, and a later one may get both.
    fn is_proof(self) -> bool {
        let inside = [self.mac, self.addresses];
        match self.host_end {
            Some(is_listed) => is_listed && inside.contains(&Some(true)),
            None => inside.contains(&Some(true)) && !inside.contains(&Some(false)),
        }
    }
}

/// The container's namespace, if the call's interface is still in it.
pub(crate) fn namespace_of(host: &Host, call: &CachedCall) -> Result<Option<Namespace>> {
    let (id, result) = (&call.target.id, &call.result);
    let Some(namespace) = call.target.find_namespace()?.filter(|one| !one.is_home()) else {
        return Ok(None);
    };
    let Some(inner) = namespace.route_socket().link_named(&id.ifname)? else {
        return Ok(None);
    };
    if ends::is_anothers(host, &namespace, &id.ifname, &id.key())? {
        return Ok(None);
    }

    let (given, present) = (
        result.addresses_of(&id.ifname),
        ends::addresses_inside(&namespace, &id.ifname)?,
    );
    let mut likeness = Likeness {
        host_end: None,
        mac: (result.inside(&id.ifname)).and_then(|one| Some(one.ethernet()? == inner.mac)),
        addresses: (!given.is_empty()).then(|| given.iter().all(|one| present.contains(one))),
    };
    if result.interfaces.iter().any(|one| one.sandbox.is_none()) {
        let outer = ends::outer_end(host, &namespace, &id.ifname)?;
        likeness.host_end = outer.map(|link| result.has_outside(&link.name));
    }
    Ok(likeness.is_proof().then_some(namespace))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_proof([host_end, mac, addresses]: [Option<bool>; 3]) -> bool {
        let likeness = Likeness {
            host_end,
            mac,
            addresses,
        };
        likeness.is_proof()
    }

    const SAME: Option<bool> = Some(true);
    const OTHER: Option<bool> = Some(false);

    #[test]
    fn a_later_container_with_the_same_mac_or_address_is_another() {
        assert!(!is_proof([OTHER, SAME, SAME]));
        assert!(!is_proof([None, OTHER, SAME]));
        // Every ipvlan has its parent's MAC.
        assert!(!is_proof([None, SAME, OTHER]));
        // Some plugins name a veth after its pod.
        assert!(!is_proof([SAME, OTHER, OTHER]));
        assert!(!is_proof([None, None, None]));
    }

    #[test]
    fn a_container_that_has_changed_one_thing_is_known_by_its_veth() {
        assert!(is_proof([SAME, OTHER, SAME]));
        assert!(is_proof([SAME, SAME, OTHER]));
        assert!(is_proof([None, SAME, SAME]));
        assert!(is_proof([None, None, SAME]));
    }
}
