//! Running containers that differ from their journals. Those that one thing has broken are one finding.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use engine::{Depth, Host};
use model::{Difference, LinkId, Part, Problem, Resource, summarise};

use super::{Finding, Severity};
use crate::inventory::{Attachment, Inventory, Standing};
use crate::output::{at_most, count};

pub(super) const KIND: &str = "broken";
const NAMED: usize = 5;

/// What the differences themselves show. One thing often takes others with it, so the first that fits
/// is the cause.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    PauseRestarted,
    Rebuilding,
    /// By its name.
    SharedLink(String),
    InterfaceGone,
    AddressTwice,
    Sysctl,
    Rules,
    Interface,
    Adjustment,
    Leases,
    Delegate,
    Unknown,
}

impl Cause {
    fn of(attachment: &Attachment, found: &[Difference], twice: &HashSet<IpAddr>) -> Self {
        if attachment.new_sandbox.is_some() {
            return Self::PauseRestarted;
        }
        let cut_off = (attachment.standing == Standing::CutOff).then_some(Self::InterfaceGone);
        let is_shared = (attachment.record.addresses().iter()).any(|one| twice.contains(one));
        let twice = is_shared.then_some(Self::AddressTwice);
        let causes = found.iter().map(Self::shown_by).chain(cut_off).chain(twice);
        causes.min().unwrap_or(Self::Unknown)
    }

    fn shown_by(difference: &Difference) -> Self {
        match (&difference.resource, difference.resource.link()) {
            _ if matches!(difference.problem, Problem::Rebuilding(_)) => Self::Rebuilding,
            _ if difference.is_a_sysctl() => Self::Sysctl,
            (_, Some(LinkId::Shared(name) | LinkId::PeerOf(name))) => {
                Self::SharedLink(name.to_string())
            }
            _ if matches!(difference.problem, Problem::Rule(_)) => Self::Rules,
            (Resource::Leases, _) => Self::Leases,
            (Resource::Delegate, _) => Self::Delegate,
            (resource, _) if resource.part().is_an_adjustment() => Self::Adjustment,
            (Resource::Rules(_), _) => Self::Unknown,
            (resource, _) if resource.part() == Part::Interface => Self::Interface,
            _ => Self::Unknown,
        }
    }

    /// Whether it is one thing on the host, however many containers it breaks.
    fn is_shared(&self) -> bool {
        matches!(self, Self::SharedLink(_) | Self::Sysctl | Self::Rules)
    }

    fn words(&self) -> &'static str {
        match self {
            Self::PauseRestarted => {
                "Docker restarted the allocation's pause container, and calls no plugin when it does"
            }
            Self::Rebuilding => {
                "its interface was made again, and a plugin of its list has failed or has yet to run"
            }
            Self::SharedLink(_) => {
                "the bridge was deleted, taken down or changed, or given to another subnet"
            }
            Self::InterfaceGone => "its interface was deleted, or the link that it stood on",
            Self::AddressTwice => {
                "a container on another network has the same address: their subnets overlap"
            }
            Self::Sysctl => "a sysctl was reset, as by `sysctl --system` or a network manager",
            Self::Rules => "the firewall was flushed, reloaded or edited",
            Self::Interface => "a link, address or route was changed after ADD",
            Self::Adjustment => "a setting, rate limit or routing rule was changed after ADD",
            Self::Leases => "lease files were removed or overwritten",
            Self::Delegate => "something that another plugin set up has changed",
            Self::Unknown => "not known",
        }
    }
}

/// The addresses that running containers have on more than one network.
fn addresses_used_twice(inventory: &Inventory) -> HashSet<IpAddr> {
    let (mut networks, mut twice) = (HashMap::new(), HashSet::new());
    for attachment in inventory.running() {
        let network = &attachment.id().network;
        for address in attachment.record.addresses() {
            if *networks.entry(address).or_insert(network) != network {
                twice.insert(address);
            }
        }
    }
    twice
}

#[derive(Default)]
struct Victims<'a> {
    attachments: Vec<&'a Attachment>,
    details: Vec<String>,
    seen: HashSet<String>,
    /// Whether any has changes inside, which a repair by name would undo.
    have_changes: bool,
}

pub(super) fn check(host: &Host, inventory: &Inventory) -> Vec<Finding> {
    let mut by_cause: BTreeMap<_, Victims> = BTreeMap::new();
    let (mut all_changes, twice) = (Vec::new(), addresses_used_twice(inventory));
    inventory.compare_rules(host);
    for (place, attachment) in inventory.running().enumerate() {
        let mut found = attachment
            .examine(host, Depth::Delegates)
            .map(Option::unwrap_or_default);
        let is_whole = attachment.standing == Standing::Live && attachment.record.rebuild.is_none();
        let changes = found
            .iter_mut()
            .filter(|_| is_whole)
            .flat_map(|all| all.extract_if(.., |one| one.is_inside()));
        let changes = Vec::from_iter(changes);
        if !changes.is_empty() {
            all_changes.push(format!(
                "{}: {}",
                inventory.names.full_title(attachment.id()),
                summarise(&changes, "; ")
            ));
        }
        let (cause, details) = match found {
            Ok(found) if found.is_empty() => continue,
            Ok(found) => (
                Cause::of(attachment, &found, &twice),
                found.iter().map(ToString::to_string).collect(),
            ),
            Err(error) => (Cause::Unknown, vec![format!("{error:#}")]),
        };
        let alone = (!cause.is_shared()).then_some(place);
        let victims = by_cause.entry((alone, cause)).or_default();
        victims.attachments.push(attachment);
        victims.have_changes |= !changes.is_empty();
        for detail in details {
            if victims.seen.insert(detail.clone()) {
                victims.details.push(detail);
            }
        }
    }
    let finding = |((_, cause), victims)| finding(&cause, victims, inventory);
    by_cause
        .into_iter()
        .map(finding)
        .chain(changed(all_changes))
        .collect()
}

fn changed(details: Vec<String>) -> Option<Finding> {
    (!details.is_empty()).then(|| Finding {
        severity: Severity::Note,
        kind: "changed",
        summary: format!("{} changed inside since ADD", count(details.len(), "container")),
        details,
        cause: "a VPN, a sandbox, a virtual machine or a later plugin does that on purpose, so no healing undoes it",
        fix: "none, unless it was a mistake: `holdfast repair ID` then puts back what ADD set up".into(),
    })
}

fn finding(cause: &Cause, victims: Victims, inventory: &Inventory) -> Finding {
    let names = &inventory.names;
    let (summary, repair) = match &*victims.attachments {
        [one] => (
            format!("{} is broken", names.full_title(one.id())),
            match victims.have_changes {
                true => "holdfast repair".into(),
                false => format!("holdfast repair {}", names.argument(one.id())),
            },
        ),
        all => {
            let titles = Vec::from_iter(all.iter().map(|one| names.title(one.id())));
            let titles = at_most(NAMED, &titles).join(", ");
            let summary = format!("{} attachments are broken: {titles}", all.len());
            (summary, "holdfast repair".into())
        }
    };
    Finding {
        severity: Severity::Error,
        kind: KIND,
        summary,
        details: victims.details,
        cause: cause.words(),
        fix: match cause {
            Cause::AddressTwice => {
                let advice = victims
                    .attachments
                    .first()
                    .map(|one| one.record.how_to_replace());
                format!(
                    "give one network another subnet, and {}",
                    advice.unwrap_or_default()
                )
            }
            _ => repair,
        },
    }
}
