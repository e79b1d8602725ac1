//! Lets a container's traffic through the host's forwarding rules.

mod config;
#[cfg(test)]
mod tests;

use cni::{Code, Config, LinkName, Result};
use ipnetwork::IpNetwork;
use kernel::{Family, subnet_of};
use model::{Definition, Edit, Facts, Hints, NOMAD_ALLOCATION, Need, Part, Plugin};
use netfilter::{Flavour, Forwarding, IngressPolicy, Passage};

use self::config::Firewall;

pub const DEFINITION: Definition = Definition {
    name: "firewall",
    part: Part::Forwarding,
    read: |config, _| Ok(Box::new(config::read(config)?)),
    hints,
};

pub const KEYS: &[&str] = &[
    "allowPublishedPorts",
    "backend",
    "firewalldZone",
    "ingressPolicy",
    "iptablesAdminChainName",
];

const NOMAD_ADMIN_CHAIN: &str = "NOMAD-ADMIN";

fn hints(config: &Config) -> Hints {
    let firewall = config::read(config).ok();
    let may_use_firewalld = |firewall: &Firewall| firewall.use_firewalld != Some(false);
    Hints {
        zone: firewall
            .filter(may_use_firewalld)
            .map(|firewall| firewall.zone),
        ..Hints::of(config)
    }
}

impl Plugin for Firewall {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let previous = facts.require_previous()?;
        let bridge = previous
            .interfaces
            .first()
            .and_then(|first| LinkName::new(&first.name));
        let has_policy = self.policy != IngressPolicy::Open;
        if has_policy && bridge.is_none() {
            return Err(Code::OTHER.because(
                "ingressPolicy needs a bridge as the first interface of prevResult: put firewall \
                 after bridge",
            ));
        }
        // Before a zone is recorded, which DEL could then neither see nor leave out.
        self.needs()
            .iter()
            .try_for_each(|need| facts.host.require(need))?;
        let uses_firewalld = self
            .use_firewalld
            .map_or_else(|| facts.host.firewalld_answers(), Ok)?;

        let mut networks = Vec::from_iter(previous.ips.iter().map(|ip| ip.address));
        networks.retain(|network| !network.ip().is_loopback());
        let mut passages = Vec::new();
        if has_policy || !uses_firewalld {
            let families = Vec::from_iter(networks.iter().map(|one| Family::of(one.ip())));
            for flavour in facts.host.iptables_flavours(&families)? {
                let admin_accepts = match &bridge {
                    Some(bridge) if !uses_firewalld => {
                        self.admin_accepts(facts, flavour, bridge, &networks)?
                    }
                    _ => Vec::new(),
                };
                passages.push(Passage {
                    flavour,
                    admin_accepts,
                });
            }
        }
        let mut addresses = Vec::from_iter(networks.iter().map(IpNetwork::ip));
        addresses.sort_unstable();
        addresses.dedup();
        Ok(vec![Edit::Forward(Forwarding {
            addresses,
            zone: uses_firewalld.then(|| self.zone.clone()),
            admin_chain: self.admin_chain.clone(),
            passages,
            bridge,
            policy: self.policy,
            // firewalld's zone decides that by itself.
            admits_published: self.allows_published_ports && !uses_firewalld,
        })])
    }

    fn needs(&self) -> Vec<Need> {
        let needs = [
            (self.use_firewalld == Some(true)).then_some(Need::Firewalld),
            (self.policy != IngressPolicy::Open).then_some(Need::Iptables("ingressPolicy")),
        ];
        needs.into_iter().flatten().collect()
    }
}

impl Firewall {
    /// The subnets for which Nomad has, or had, an accept rule in the admin chain. It writes that rule
    /// only at ADD, so after a flush it is ours to put back.
    fn admin_accepts(
        &self,
        facts: &Facts,
        flavour: Flavour,
        bridge: &str,
        networks: &[IpNetwork],
    ) -> Result<Vec<IpNetwork>> {
        let chain = &*self.admin_chain;
        if chain != NOMAD_ADMIN_CHAIN && facts.target.args.get(NOMAD_ALLOCATION).is_none() {
            return Ok(Vec::new());
        }
        let recorded = facts
            .spec
            .forwarding
            .iter()
            .filter(|old| old.admin_chain == self.admin_chain);
        let passages = recorded
            .flat_map(|old| &old.passages)
            .filter(|old| old.flavour == flavour);
        let seen = Vec::from_iter(passages.flat_map(|old| &old.admin_accepts));
        let mut accepted = Vec::new();
        for subnet in networks.iter().copied().map(subnet_of) {
            if seen.contains(&&subnet)
                || facts.host.chain_accepts(flavour, chain, bridge, subnet)?
            {
                accepted.push(subnet);
            }
        }
        Ok(accepted)
    }
}
