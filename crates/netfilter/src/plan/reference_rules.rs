//! Rules in the tables of the reference plugins' nftables back end, such that their CHECK and DEL
//! find them. They are given to `nft`, which that back end needs too.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use cni::AttachmentId;
use ipnetwork::IpNetwork;
use kernel::{Family, Mac, subnet_of};

use super::reference::{MASQUERADE, SPOOF_CHECK, masquerade_hashes, port_table, spoof_chain};
use crate::nft::Table;
use crate::nft::layout::multicast;
use crate::{Error, HostPort, Owner, Plan, PortMappings, Protocol, Purpose, Result, Snat, program};

const POSTROUTING: &str = "{ type nat hook postrouting priority 100; }";

/// One attachment's rules of one purpose.
pub struct ReferenceRules {
    purpose: Purpose,
    /// Each comes before those that jump to it.
    chains: Vec<Chain>,
    /// The commands for the rules by which the reference knows the attachment.
    own: Vec<String>,
}

/// A chain that is made where it is missing, and given its rules where it has none.
struct Chain {
    table: Table,
    name: String,
    hook: String,
    rules: Vec<String>,
}

fn word_for(family: Family) -> &'static str {
    family.pick("ip", "ip6")
}

impl ReferenceRules {
    fn new(purpose: Purpose) -> Self {
        Self {
            purpose,
            chains: Vec::new(),
            own: Vec::new(),
        }
    }

    fn chain(&mut self, table: Table, name: &str, hook: &str, rules: &[&str]) {
        (self.chains).retain(|known| (known.table, &*known.name) != (table, name));
        self.chains.push(Chain {
            table,
            name: name.into(),
            hook: hook.into(),
            rules: rules.iter().map(|&rule| rule.into()).collect(),
        });
    }

    pub fn masquerade(id: &AttachmentId, addresses: &[IpNetwork], excluded: &[IpNetwork]) -> Self {
        const LONGEST_COMMENT: usize = 128;
        let mut rules = Self::new(Purpose::Masquerade);
        let [v4, v6] =
            Family::BOTH.map(|one| format!("{} daddr {} return", word_for(one), multicast(one)));
        rules.chain(MASQUERADE, "masq_checks", "", &[]);
        let entry = [&v4, &v6, "goto masq_checks"];
        rules.chain(MASQUERADE, "postrouting", POSTROUTING, &entry);

        let (network, ifname, container) = (&id.network, &id.ifname, &id.container);
        let hashes = masquerade_hashes(id);
        let mut comment =
            format!("{hashes}, net: {network}, if: {ifname}, id: {container}").replace('"', "");
        comment.truncate(comment.floor_char_boundary(LONGEST_COMMENT));
        for &address in addresses {
            let (source, subnet) = (address.ip(), subnet_of(address));
            let family = Family::of(source);
            let ip = word_for(family);
            let spared = excluded.iter().filter(|one| family.has(one.ip()));
            let beyond = |subnet| format!("{ip} daddr != {subnet} ");
            let beyond = String::from_iter([&subnet].into_iter().chain(spared).map(beyond));
            rules.own.push(format!(
                "add rule {MASQUERADE} masq_checks {ip} saddr {source} {beyond}masquerade \
                 comment \"{comment}\""
            ));
        }
        rules
    }

    /// Publishes every port but the `omitted`. The `contested` go behind the others' rules for them.
    pub fn ports(
        id: &AttachmentId,
        all: &[PortMappings],
        omitted: &HashSet<HostPort>,
        contested: &HashSet<HostPort>,
    ) -> Self {
        let mut rules = Self::new(Purpose::Ports);
        let comment = format!("comment \"{}\"", id.container);
        let targets = (all.iter()).flat_map(|one| one.targets.iter().map(move |&to| (one, to)));
        for (mappings, target) in targets {
            let family = Family::of(target.ip());
            let (table, ip) = (port_table(family), word_for(family));
            rules.port_chains(table);
            let mut routes = Vec::from_iter(mappings.routes_to(target.ip()));
            routes.retain(|(port, _)| !omitted.contains(port));
            // The reference puts conditions in its shared chains, where they would bind every container.
            let conditions = mappings.conditions(family).join(" ");
            for (port, to) in &routes {
                let (mut verb, mut destination) = ("add", String::new());
                if !port.is_wildcard() {
                    destination = format!("{ip} daddr {} ", port.address);
                    // Ahead of any wildcard, as it was.
                    if !contested.contains(port) {
                        verb = "insert";
                    }
                }
                let (protocol, number) = (port.protocol, port.port);
                rules.own.push(format!(
                    "{verb} rule {table} hostports {conditions} {destination}{protocol} dport \
                     {number} dnat to {to} {comment}"
                ));
            }
            for test in masqueraded(mappings.snat, target, &routes) {
                let address = target.ip();
                rules.own.push(format!(
                    "add rule {table} masquerading {test} {ip} daddr {address} masquerade {comment}"
                ));
            }
        }
        rules
    }

    fn port_chains(&mut self, table: Table) {
        self.chain(table, "hostports", "", &[]);
        self.chain(table, "hostip_hostports", "", &[]);
        let both = ["jump hostip_hostports", "jump hostports"];
        self.chain(table, "hostports_all", "", &both);
        for name in ["prerouting", "output"] {
            let hook = format!("{{ type nat hook {name} priority -100; }}");
            let entry = ["fib daddr type local jump hostports_all"];
            self.chain(table, name, &hook, &entry);
        }
        self.chain(table, "masquerading", POSTROUTING, &[]);
    }

    /// `None` if a name has characters that `nft` would not read as part of it.
    pub fn source_filter(id: &AttachmentId, port: &str, mac: Mac) -> Option<Self> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        if !id.ifname.chars().chain(port.chars()).all(is_plain) {
            return None;
        }
        let mut rules = Self::new(Purpose::SourceFilter);
        let comment = format!("comment \"macspoofchk-{}-{}\"", id.container, id.ifname);
        let (entry, check) = (spoof_chain(id), spoof_chain(id) + "-mac");
        let pass = format!("ether saddr {mac} return {comment}");
        rules.chain(
            SPOOF_CHECK,
            &check,
            "",
            &[&pass, &format!("drop {comment}")],
        );
        let jump = format!("jump {check} {comment}");
        rules.chain(SPOOF_CHECK, &entry, "", &[&jump]);
        let hook = "{ type filter hook prerouting priority -300; }";
        rules.chain(SPOOF_CHECK, "PREROUTING", hook, &[]);
        rules.own.push(format!(
            "add rule {SPOOF_CHECK} PREROUTING iifname \"{port}\" jump {entry} {comment}"
        ));
        Some(rules)
    }
}

/// The tests for the packets to `target` that get the host's address. The reference has only those for
/// the container itself and for localhost. The rest keep every client that reaches a port today.
fn masqueraded(snat: Snat, target: IpNetwork, routes: &[(HostPort, SocketAddr)]) -> Vec<String> {
    let family = Family::of(target.ip());
    let from = |source: &dyn std::fmt::Display| format!("{} saddr {source}", word_for(family));
    let clients = match snat {
        Snat::Never => return Vec::new(),
        Snat::Hairpin => from(&subnet_of(target)),
        Snat::Always => String::new(),
    };
    let mut tests = vec![from(&target.ip())];
    if family == Family::V4 {
        tests.push(from(&IpAddr::V4(Ipv4Addr::LOCALHOST)));
    }
    for (_, protocol) in Protocol::NAMES {
        let ports = routes.iter().filter(|(port, _)| port.protocol == protocol);
        let numbers = Vec::from_iter(ports.map(|(port, _)| port.port.to_string())).join(", ");
        if !numbers.is_empty() {
            tests.push(format!(
                "{clients} ct status dnat meta l4proto {protocol} ct original proto-dst \
                 {{ {numbers} }}"
            ));
        }
    }
    tests
}

impl Plan<'_> {
    /// Plans for `owner` to have `rules`. Those that it has already keep their place.
    pub fn want_reference(&mut self, owner: &Owner, rules: &ReferenceRules) -> Result<()> {
        for chain in &rules.chains {
            let (table, name) = (chain.table, &chain.name);
            if !self.reference_chains.insert((table, name.clone())) {
                continue;
            }
            if self.nft.head(table, name)?.is_none() {
                self.reference_script.extend([
                    format!("add table {table}"),
                    format!("add chain {table} {name} {}", chain.hook),
                ]);
            }
            if self.nft.rules(table, name)?.is_empty() {
                let add = |rule| format!("add rule {table} {name} {rule}");
                self.reference_script.extend(chain.rules.iter().map(add));
            }
        }
        let present = self.reference_rules(owner, rules.purpose)?;
        if present.len() != rules.own.len() {
            for (table, chain, listed) in present {
                let handle = listed.handle;
                let deletion = format!("delete rule {table} {chain} handle {handle}");
                self.reference_script.push(deletion);
            }
            self.reference_script.extend_from_slice(&rules.own);
        }
        Ok(())
    }

    /// Plans to remove the rules that `written` have taken the place of. Fails if those are not there.
    pub fn release_for_reference(&mut self, owner: &Owner, written: &ReferenceRules) -> Result<()> {
        self.want_reference(owner, written)?;
        if !self.reference_script.is_empty() {
            return Err(program::had_no_effect(&nft()?));
        }
        self.release_shares(owner, written.purpose, None, None)
    }
}

fn nft() -> Result<std::path::PathBuf> {
    let missing = || Error::NoProgram("nft, which the reference's nftables rules need".into());
    program::find("nft").ok_or_else(missing)
}

/// Runs the commands as one transaction.
pub(crate) fn load(script: &[String]) -> Result<()> {
    if script.is_empty() {
        return Ok(());
    }
    program::run(&nft()?, &["-f", "-"], &(script.join("\n") + "\n")).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(container: &str, ifname: &str) -> AttachmentId {
        AttachmentId::new("net", container, ifname).unwrap()
    }

    #[test]
    fn no_interface_name_becomes_a_command() {
        let mac = Mac([2, 0, 0, 0, 0, 1]);
        assert!(ReferenceRules::source_filter(&id("web", "eth0"), "veth1", mac).is_some());
        assert!(ReferenceRules::source_filter(&id("web", "a;b"), "veth1", mac).is_none());
        assert!(ReferenceRules::source_filter(&id("web", "eth0"), "a\"b", mac).is_none());

        let long = id(&"a".repeat(200), "é\";é");
        let rules = ReferenceRules::masquerade(&long, &["10.1.0.2/24".parse().unwrap()], &[]);
        let pieces = Vec::from_iter(rules.own[0].split('"').map(str::len));
        assert!(matches!(pieces[..], [_, 128, 0]), "{pieces:?}");
    }
}
