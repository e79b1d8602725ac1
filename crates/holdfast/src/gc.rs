//! `holdfast gc`

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use cni::LinkName;
use engine::{Host, Leftover, Links};
use ipam::LeaseDirectory;
use kernel::Occupants;
use model::{GcScope, Liveness, Wiring};

use crate::cli::Gc;
use crate::inventory::{Attachment, Inventory, Standing};
use crate::output::{self, BAD, DOUBTFUL, GOOD, count, plain, styled};
use crate::summary::list;

/// host-local's default, and the one in Nomad's built-in list.
const DATA_DIRECTORIES: [&str; 2] = ["/var/lib/cni/networks", "/var/run/cni"];

/// An attachment that has left a journal, a lease or a rule.
pub struct Trace<'a> {
    pub leftover: Leftover,
    pub journaled: Option<&'a Attachment>,
}

impl Trace<'_> {
    fn id(&self) -> Option<&cni::AttachmentId> {
        self.leftover.id.as_ref()
    }

    pub fn is_dead(&self) -> bool {
        self.leftover.liveness == Liveness::Dead
            && self
                .journaled
                .is_none_or(|one| one.standing == Standing::Dead)
    }

    pub fn title(&self, inventory: &Inventory) -> String {
        match &self.leftover.id {
            Some(id) => inventory.names.title(id),
            None => format!("the remains of attachment {}", self.leftover.key),
        }
    }

    fn addresses(&self) -> Result<Vec<IpAddr>> {
        match (
            self.journaled,
            &self.leftover.id,
            &self.leftover.lease_directory,
        ) {
            (Some(attachment), ..) => Ok(attachment.record.addresses()),
            (None, Some(id), Some(directory)) => {
                let leases = LeaseDirectory::new(directory).leases()?.into_iter();
                Ok(leases
                    .filter(|lease| lease.is_held_by(id))
                    .map(|lease| lease.address)
                    .collect())
            }
            _ => Ok(Vec::new()),
        }
    }

    /// A veth of the reference plugins is found by its wiring, and must go with its lease.
    fn wiring(&self, host: &Host, addresses: &[IpAddr]) -> Result<Option<Wiring>> {
        if self.journaled.is_some() || self.is_dead() {
            return Ok(None);
        }
        let links = engine::unmanaged_addresses(host)?.unwrap_or_default();
        let Some(link) = addresses.iter().find_map(|address| links.get(address)) else {
            return Ok(None);
        };
        let Some(master) = link.master else {
            return Ok(Some(Wiring::Routed));
        };
        let bridge = host.socket.link_at(master)?;
        Ok((bridge.and_then(|bridge| LinkName::new(&bridge.name))).map(Wiring::Bridge))
    }
}

pub fn traces<'a>(host: &Host, inventory: &'a Inventory) -> Result<Vec<Trace<'a>>> {
    let defaults = default_directories()?.into_iter();
    let mut directories = BTreeMap::from_iter(defaults.map(|path| (path, Links::Any)));
    for record in inventory.records() {
        if let Some(leases) = record.leases() {
            let links = directories
                .entry(leases.directory.clone())
                .or_insert(Links::Any);
            // Only where containers have veths does the lack of one show that another program's lease is stale.
            if record.host_end().is_some() {
                *links = Links::Veths;
            }
        }
    }
    let journaled: BTreeMap<_, _> = (inventory.attachments.iter())
        .map(|one| (one.id().key(), one))
        .collect();
    let trace = |leftover: Leftover| Trace {
        journaled: journaled.get(&leftover.key).copied(),
        leftover,
    };
    Ok(engine::leftovers(host, None, &directories)?
        .into_iter()
        .map(trace)
        .collect())
}

fn default_directories() -> Result<BTreeSet<PathBuf>> {
    let mut directories = BTreeSet::new();
    for parent in DATA_DIRECTORIES {
        let paths = match fs::read_dir(parent) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            listing => listing.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
        };
        let paths: Vec<_> = paths.with_context(|| format!("cannot list {parent}"))?;
        directories.extend(paths.into_iter().filter(|path| path.is_dir()));
    }
    Ok(directories)
}

pub fn run(options: &Gc) -> Result<ExitCode> {
    let host = crate::open_host()?;
    let inventory = Inventory::take(&host)?.with_warnings();
    let mut doomed = traces(&host, &inventory)?;
    let (mut abandoned, occupants) = (BTreeSet::new(), Occupants::default());
    for record in inventory.records().filter(|_| options.abandoned) {
        if engine::is_abandoned_among(&host, record, &occupants)? {
            abandoned.insert(record.id.key());
        }
    }
    let may_go = |trace: &Trace| trace.is_dead() || abandoned.contains(&trace.leftover.key);
    match &options.id {
        Some(selector) if options.force => {
            selector.narrow_to_one(&mut doomed, &inventory.names, Trace::id)?;
        }
        Some(selector) => {
            selector.narrow(&mut doomed, &inventory.names, Trace::id)?;
            crate::name::prefer_containers(&mut doomed, Trace::id, may_go);
        }
        None => doomed.retain(may_go),
    }
    if let Some(live) = doomed.iter().find(|trace| !may_go(trace) && !options.force) {
        bail!(
            "{} is not dead: add --force to cut its container off",
            live.title(&inventory)
        );
    }

    let (style, verb) = if options.dry_run {
        (DOUBTFUL, "would release")
    } else {
        (GOOD, "released")
    };
    if !options.dry_run {
        // One batch serves all the dead. What it has to leave is tried again below.
        let dead = doomed.iter().filter(|trace| trace.is_dead());
        let records = dead.filter_map(|trace| Some(&trace.journaled?.record));
        engine::remove_stale_rules_of(&host, records).unwrap_or_else(output::warn);
    }
    let (mut text, mut released) = (String::new(), 0);
    for trace in &doomed {
        let title = plain(trace.title(&inventory));
        text += &match release(&host, trace, options) {
            Ok(addresses) => {
                released += 1;
                let held = if addresses.is_empty() {
                    String::new()
                } else {
                    format!(": {}", list(&addresses))
                };
                format!("{} {title}{held}\n", styled(style, verb))
            }
            Err(error) => format!(
                "{} {title}: {}\n",
                styled(BAD, "cannot release"),
                plain(error)
            ),
        };
    }
    output::print(&format!("{text}{verb} {}\n", count(released, "attachment")))?;
    if !options.dry_run {
        ops::tidy_run_directory(&host)?;
    }
    Ok(output::exit_code(released == doomed.len()))
}

/// Returns the addresses that it held.
fn release(host: &Host, trace: &Trace, options: &Gc) -> Result<Vec<IpAddr>> {
    let addresses = trace.addresses()?;
    let (reach, reason) = match trace.is_dead() {
        _ if options.force => (GcScope::Live, "holdfast gc was forced"),
        true => (GcScope::Dead, "holdfast gc found it dead"),
        false => (
            GcScope::Abandoned,
            "holdfast gc found nothing running in its namespace",
        ),
    };
    let wiring = trace.wiring(host, &addresses)?;
    if !options.dry_run && !engine::release(host, &trace.leftover, reach, wiring.as_ref(), reason)?
    {
        bail!("a call is at work on it, or has just brought it back");
    }
    Ok(addresses)
}
