//! Rules and settings of the operator's that keep a sound attachment's traffic from flowing.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use engine::Host;
use kernel::program::quoted;
use kernel::sysctl::Setting;
use kernel::{Family, subnet_of};
use model::Record;
use netfilter::{FilterRules, Flavour, SavedFilter, SavedRule};

use super::{Finding, Severity};
use crate::inventory::Inventory;

pub(super) fn check(host: &Host, inventory: &Inventory) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for family in Family::BOTH {
        let records: Vec<_> = (inventory.running().map(|one| &one.record))
            .filter(|record| {
                record
                    .addresses()
                    .into_iter()
                    .any(|address| family.has(address))
            })
            .collect();
        findings.extend(mixed_flavours(host, family)?);
        if records.is_empty() {
            continue;
        }
        findings.extend(forwarding_off(host, family, &records)?);
        for flavour in Flavour::BOTH {
            let Some(saved) = host.netfilter()?.saved_filter(flavour, family)? else {
                continue;
            };
            let command = match Flavour::of_host()? == Some(flavour) {
                true => family.pick("iptables", "ip6tables").into(),
                false => command(flavour, family),
            };
            match saved {
                SavedFilter::Incompatible(notice) => {
                    findings.push(unlisted_filter(&command, family, notice))
                }
                SavedFilter::Listed(rules) => {
                    let filter = Filter {
                        command,
                        flavour,
                        family,
                        rules,
                    };
                    findings.extend(filter.drops_behind_the_jump(&records));
                    findings.extend(filter.shut_out(&records));
                }
            }
        }
    }
    Ok(findings)
}

fn mixed_flavours(host: &Host, family: Family) -> Result<Option<Finding>> {
    let Some(usual) = Flavour::of_host()? else {
        return Ok(None);
    };
    let other = if usual == Flavour::Nft {
        Flavour::Legacy
    } else {
        Flavour::Nft
    };
    let filters = host.netfilter()?.filters_forwarding(other, family)?;
    Ok(filters.then(|| Finding {
        severity: Severity::Warning,
        kind: "mixed-iptables",
        summary: format!("`iptables` is {usual}, but {other} also filters forwarded {family} traffic"),
        details: Vec::new(),
        cause: "some program uses the other flavour; a packet must pass both, and `iptables -S` shows only one",
        fix: format!("see `{} -S FORWARD`, and move its rules to one flavour", command(other, family)),
    }))
}

/// Where a plugin of ours makes the host the gateway, this is a difference of the attachment's own.
fn forwarding_off(host: &Host, family: Family, records: &[&Record]) -> Result<Option<Finding>> {
    let is_gateway = |record: &Record| record.spec().ip_forwarding.contains(&family);
    let is_needed = records
        .iter()
        .any(|record| !record.ports().is_empty() && !is_gateway(record));
    let setting = Setting::forwarding(family);
    Ok(
        (is_needed && !host.socket.forwards(family)?).then(|| Finding {
            severity: Severity::Error,
            kind: "forwarding",
            summary: format!("published {family} ports cannot be reached from other hosts"),
            details: vec![format!("{setting} is off")],
            cause: "a sysctl was reset, as by `sysctl --system` or a network manager",
            fix: format!(
                "sysctl -w net.{}=1",
                family.pick("ipv4.ip_forward", "ipv6.conf.all.forwarding")
            ),
        }),
    )
}

fn command(flavour: Flavour, family: Family) -> String {
    flavour
        .to_string()
        .replace("iptables", family.pick("iptables", "ip6tables"))
}

fn unlisted_filter(command: &str, family: Family, notice: String) -> Finding {
    Finding {
        severity: Severity::Warning,
        kind: "unchecked",
        summary: format!("cannot look for drops in the filter table of {command}"),
        details: vec![notice],
        cause: "another program has put native nftables rules there; the plugins work beside them",
        fix: format!(
            "read it with `nft list table {} filter`",
            family.pick("ip", "ip6")
        ),
    }
}

/// The `filter` table of one flavour and family.
struct Filter {
    command: String,
    flavour: Flavour,
    family: Family,
    rules: FilterRules,
}

impl Filter {
    /// The containers' own traffic is accepted in `CNI-FORWARD`, and never comes back to FORWARD.
    fn drops_behind_the_jump(&self, records: &[&Record]) -> Option<Finding> {
        let names_container = |rule: &SavedRule, record: &Record| {
            let bridge = record.spec().way_to_host().cloned();
            let has_source = |address| {
                rule.source()
                    .is_some_and(|sources| sources.contains(address))
            };
            rule.input()
                .zip(bridge)
                .is_some_and(|(pattern, link)| names(pattern, &link))
                || record.addresses().into_iter().any(has_source)
        };
        let admitted = records.iter().filter_map(|record| {
            let forwarding = record.forwarding().filter(|one| one.zone.is_none())?;
            Some((record, &*forwarding.admin_chain))
        });
        let behind = self.rules.behind_the_plugins_jump();
        let (mut details, mut chains) = (Vec::new(), BTreeSet::new());
        for rule in behind.filter(|rule| rule.refuses()) {
            if let Some((_, chain)) = admitted
                .clone()
                .find(|(record, _)| names_container(rule, record))
            {
                details.push(format!("{} {rule}", self.command));
                chains.insert(chain);
            }
        }
        (!details.is_empty()).then(|| Finding {
            severity: Severity::Warning,
            kind: "drop-behind-jump",
            summary: "a rule that drops containers' traffic does not see it".into(),
            details,
            cause: "it lies behind the jump to CNI-FORWARD, which accepts that traffic; ADD puts a \
                    missing jump first",
            fix: format!(
                "move the rule to the admin chain, {}",
                Vec::from_iter(chains).join(" or ")
            ),
        })
    }

    /// `firewall` admits what a container sends and the replies. New connections to it need a rule
    /// of the operator's.
    fn shut_out(&self, records: &[&Record]) -> Option<Finding> {
        if !self.rules.forward_refuses_the_rest() {
            return None;
        }
        let (accepts, mut fixes) = (self.accepts_for_new_connections(), BTreeSet::new());
        for record in records {
            let forwarding = record.forwarding();
            let passages = forwarding
                .iter()
                .flat_map(|forwarding| &forwarding.passages);
            // firewalld has rules of its own, and a recorded accept that is missing is a
            // difference.
            if forwarding
                .is_some_and(|forwarding| forwarding.zone.is_some() || forwarding.admits_published)
                || passages
                    .filter(|one| one.flavour == self.flavour)
                    .any(|one| !one.admin_accepts.is_empty())
            {
                continue;
            }
            let chain = forwarding.map_or("FORWARD", |forwarding| &forwarding.admin_chain);
            let spec = record.spec();
            let bridge = spec.bridge().map(|name| &**name);
            let targets = spec.ports.iter().flat_map(|ports| &ports.targets);
            for &target in targets.filter(|target| self.family.has(target.ip())) {
                if !accepts
                    .iter()
                    .any(|&rule| admits(rule, target.ip(), bridge))
                {
                    fixes.insert((subnet_of(target), chain));
                }
            }
        }
        let program = &self.command;
        let commands: Vec<_> = (fixes.iter())
            .map(|(subnet, chain)| {
                let chain = quoted(chain);
                format!("{program} -I {chain} -d {subnet} -m conntrack --ctstate DNAT -j ACCEPT")
            })
            .collect();
        (!fixes.is_empty()).then(|| Finding {
            severity: Severity::Warning,
            kind: super::drops::KIND,
            summary: format!("{program} drops connections from other hosts to published ports"),
            details: fixes.iter().map(|(subnet, _)| format!("no rule accepts new connections to {subnet}")).collect(),
            cause: "FORWARD drops by default, as Docker makes it, and the firewall plugin admits only outbound traffic and replies",
            fix: commands.join("; "),
        })
    }

    /// The accepts that FORWARD can lead to, without those for replies and the plugins' own.
    fn accepts_for_new_connections(&self) -> Vec<&SavedRule> {
        let (mut seen, mut pending, mut accepts) = (BTreeSet::new(), vec!["FORWARD"], Vec::new());
        while let Some(chain) = pending.pop() {
            for rule in self.rules.rules(chain) {
                let takes_new = (rule.states())
                    .is_none_or(|states| states.contains(&"NEW") || states.contains(&"DNAT"));
                if rule.accepts() && takes_new && !rule.is_the_plugins() {
                    accepts.push(rule);
                }
                pending.extend(rule.next_chain().filter(|&next| seen.insert(next)));
            }
        }
        accepts
    }
}

/// Whether the value of `-i` or `-o` matches a link.
fn names(pattern: &str, link: &str) -> bool {
    match pattern.strip_suffix('+') {
        Some(start) => link.starts_with(start),
        None => pattern == link,
    }
}

/// Whether an accept is plausibly meant for traffic to this container. One that
/// names only where traffic comes in, as Docker's do, is for that link's own containers.
fn admits(rule: &SavedRule, address: IpAddr, bridge: Option<&str>) -> bool {
    let leaves_by_bridge =
        (rule.output().zip(bridge)).is_none_or(|(pattern, link)| names(pattern, link));
    let has_destination = (rule.destination()).is_none_or(|network| network.contains(address));
    let is_outbound = rule.input().is_some()
        && rule.output().is_none()
        && rule.destination().is_none()
        && rule.states().is_none();
    has_destination && leaves_by_bridge && !is_outbound
}
