//! Rules and settings of the operator's that keep a sound attachment's traffic from flowing.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::process::Command;

use anyhow::{Result, ensure};
use attachment::{Host, Record};
use ipnetwork::IpNetwork;
use kernel::sysctl::Setting;
use kernel::{Family, program, subnet_of};
use netfilter::Flavour;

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
            if let Some(rules) = Saved::read(flavour, family)? {
                findings.extend(rules.unlisted_filter());
                findings.extend(rules.drops_behind_the_jump(&records));
                findings.extend(rules.shut_out(&records));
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

/// Where `bridge` is the gateway, this is a difference of the attachment's own.
fn forwarding_off(host: &Host, family: Family, records: &[&Record]) -> Result<Option<Finding>> {
    let is_gateway = |record: &Record| {
        record
            .interface
            .as_ref()
            .is_some_and(|one| one.settings.gateway)
    };
    let is_needed = records
        .iter()
        .any(|record| record.ports.is_some() && !is_gateway(record));
    let setting = Setting::forwarding(family);
    Ok(
        (is_needed && !host.route_socket().forwards(family)?).then(|| Finding {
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

pub(super) fn command(flavour: Flavour, family: Family) -> String {
    flavour
        .to_string()
        .replace("iptables", family.pick("iptables", "ip6tables"))
}

/// What one `iptables-save` prints.
struct Saved {
    command: String,
    flavour: Flavour,
    family: Family,
    text: String,
}

/// A line of it, such as `-A FORWARD -d 10.1.0.0/24 -j ACCEPT`.
#[derive(Clone, Copy)]
struct Rule<'a>(&'a str);

impl<'a> Rule<'a> {
    /// The value of an option that is not negated.
    fn value(self, option: &str) -> Option<&'a str> {
        let (before, after) = self.0.split_once(&format!(" {option} "))?;
        after.split(' ').next().filter(|_| !before.ends_with(" !"))
    }

    fn target(self) -> &'a str {
        self.value("-j").or(self.value("-g")).unwrap_or_default()
    }

    /// Whether its `-s` or `-d` lets it apply to `address`.
    fn may_match(self, option: &str, address: IpAddr) -> bool {
        let network = self
            .value(option)
            .and_then(|text| text.parse::<IpNetwork>().ok());
        network.is_none_or(|network| network.contains(address))
    }
}

impl Saved {
    /// `None` if that flavour is not installed.
    fn read(flavour: Flavour, family: Family) -> Result<Option<Self>> {
        let mut name = command(flavour, family);
        if Flavour::of_host()? == Some(flavour) {
            name = family.pick("iptables", "ip6tables").into();
        } else if flavour == Flavour::Legacy && !has_legacy_tables(family)? {
            return Ok(None);
        }
        let Some(path) = program::find(&format!("{name}-save")) else {
            return Ok(None);
        };
        // Naming a table would make iptables-legacy create it.
        let output = program::run(&mut Command::new(path), &[])?;
        ensure!(
            output.status.success(),
            "{name}-save failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(Some(Self {
            command: name,
            flavour,
            family,
            text: String::from_utf8_lossy(&output.stdout).into_owned(),
        }))
    }

    fn lines(&self, table: &str) -> impl Iterator<Item = &str> {
        let lines = self.text.lines();
        let table = lines.skip_while(move |line| line.strip_prefix('*') != Some(table));
        table.take_while(|&line| line != "COMMIT")
    }

    fn rules(&self, table: &str, chain: &str) -> impl Iterator<Item = Rule<'_>> {
        let start = format!("-A {chain} ");
        self.lines(table)
            .filter(move |line| line.starts_with(&start))
            .map(Rule)
    }

    /// The containers' own traffic is accepted in `CNI-FORWARD`, and never comes back to FORWARD.
    fn drops_behind_the_jump(&self, records: &[&Record]) -> Option<Finding> {
        let names_container = |rule: Rule, record: &Record| {
            let bridge = record
                .interface
                .as_ref()
                .map(|one| one.settings.gateway_link());
            let sources = rule
                .value("-s")
                .and_then(|text| text.parse::<IpNetwork>().ok());
            let has_source = |address| sources.is_some_and(|sources| sources.contains(address));
            rule.value("-i")
                .zip(bridge)
                .is_some_and(|(pattern, link)| names(pattern, &link))
                || record.addresses().into_iter().any(has_source)
        };
        let admitted = records.iter().filter_map(|record| {
            let admission = record
                .forwarding
                .as_ref()
                .filter(|one| one.zone.is_none())?;
            Some((record, &*admission.admin_chain))
        });
        let behind = self
            .rules("filter", "FORWARD")
            .skip_while(|rule| rule.target() != "CNI-FORWARD");
        let (mut details, mut chains) = (Vec::new(), BTreeSet::new());
        for rule in behind.filter(|rule| ["DROP", "REJECT"].contains(&rule.target())) {
            if let Some((_, chain)) = admitted
                .clone()
                .find(|(record, _)| names_container(rule, record))
            {
                details.push(format!("{} {}", self.command, rule.0));
                chains.insert(chain);
            }
        }
        (!details.is_empty()).then(|| Finding {
            severity: Severity::Warning,
            kind: "drop-behind-jump",
            summary: "a rule that drops containers' traffic does not see it".into(),
            details,
            cause: "it lies behind the jump to CNI-FORWARD, which accepts that traffic; ADD and \
                    repair put a missing jump first",
            fix: format!(
                "move the rule to the admin chain, {}",
                Vec::from_iter(chains).join(" or ")
            ),
        })
    }

    /// Where `iptables-save` meets a native rule, it leaves the table out and still exits with 0.
    fn unlisted_filter(&self) -> Option<Finding> {
        let notice = |line: &&str| line.starts_with("# Table `filter' is incompatible");
        self.text.lines().find(notice).map(|line| Finding {
            severity: Severity::Warning,
            kind: "unchecked",
            summary: format!(
                "cannot look for drops in the filter table of {}",
                self.command
            ),
            details: vec![line.trim_start_matches("# ").into()],
            cause: "another program has put native nftables rules there; the plugins work beside \
                    them",
            fix: format!(
                "read it with `nft list table {} filter`",
                self.family.pick("ip", "ip6")
            ),
        })
    }

    /// `firewall` admits what a container sends and the replies. New connections to it need a rule
    /// of the operator's.
    fn shut_out(&self, records: &[&Record]) -> Option<Finding> {
        let refuses_the_rest = |rule: Rule| {
            rule.0.starts_with("-A FORWARD -j ") && ["DROP", "REJECT"].contains(&rule.target())
        };
        let drops = self
            .lines("filter")
            .any(|line| line.starts_with(":FORWARD DROP"))
            || self.rules("filter", "FORWARD").any(refuses_the_rest);
        if !drops {
            return None;
        }
        let (accepts, mut fixes) = (self.accepts_for_new_connections(), BTreeSet::new());
        for record in records {
            let admission = record.forwarding.as_ref();
            let passages = admission.iter().flat_map(|admission| &admission.passages);
            // firewalld has rules of its own, and a recorded accept that is missing is a
            // difference.
            if admission.is_some_and(|admission| admission.zone.is_some())
                || passages
                    .filter(|one| one.flavour == self.flavour)
                    .any(|one| !one.admin_accepts.is_empty())
            {
                continue;
            }
            let chain = admission.map_or("FORWARD", |admission| &admission.admin_chain);
            let bridge = record.interface.as_ref().map(|one| &*one.settings.bridge);
            let targets = record.ports.iter().flat_map(|ports| &ports.targets);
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
                format!("{program} -I {chain} -d {subnet} -m conntrack --ctstate DNAT -j ACCEPT")
            })
            .collect();
        (!fixes.is_empty()).then(|| Finding {
            severity: Severity::Warning,
            kind: "forward-drop",
            summary: format!("{program} drops connections from other hosts to published ports"),
            details: fixes.iter().map(|(subnet, _)| format!("no rule accepts new connections to {subnet}")).collect(),
            cause: "FORWARD drops by default, as Docker makes it, and the firewall plugin admits only outbound traffic and replies",
            fix: commands.join("; "),
        })
    }

    /// The accepts that FORWARD can lead to, without those for replies and the plugins' own.
    fn accepts_for_new_connections(&self) -> Vec<Rule<'_>> {
        let (mut seen, mut pending, mut accepts) = (BTreeSet::new(), vec!["FORWARD"], Vec::new());
        while let Some(chain) = pending.pop() {
            for rule in self.rules("filter", chain) {
                let states = rule.value("--ctstate").or(rule.value("--state"));
                let takes_new =
                    states.is_none_or(|states| states.contains("NEW") || states.contains("DNAT"));
                match rule.target() {
                    "ACCEPT" if takes_new && chain != "CNI-FORWARD" => accepts.push(rule),
                    target if seen.insert(target) => pending.push(target),
                    _ => {}
                }
            }
        }
        accepts
    }
}

fn has_legacy_tables(family: Family) -> Result<bool> {
    Ok(kernel::legacy_table(family, "filter")?.is_some()
        || kernel::legacy_table(family, "nat")?.is_some())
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
fn admits(rule: Rule, address: IpAddr, bridge: Option<&str>) -> bool {
    let leaves_by_bridge = rule
        .value("-o")
        .zip(bridge)
        .is_none_or(|(pattern, link)| names(pattern, link));
    let is_outbound = rule.value("-i").is_some()
        && ["-o", "-d", "--ctstate"]
            .iter()
            .all(|option| rule.value(option).is_none());
    rule.may_match("-d", address) && leaves_by_bridge && !is_outbound
}
