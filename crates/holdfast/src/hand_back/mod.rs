//! `holdfast hand-back`

mod reference;

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;
use std::process::ExitCode;

use anstyle::Style;
use anyhow::{Result, bail};
use cni::Invocation;
use cni::cache::CachedCall;
use dhcp::{Keys, Leases, Renewer};
use engine::Host;
use model::{BackendKind, Record};
use netfilter::HostPort;
use ops::{Departure, Fate, Run};

use self::reference::Reference;
use crate::adopt::cache::Cache;
use crate::adopt::paragraph;
use crate::cli::{Handover, Places};
use crate::inventory::Inventory;
use crate::output::{self, BAD, DOUBTFUL, GOOD, count, plain, styled};
use crate::summary::list;

pub use self::reference::plugins_needed_by;

/// So many links are named.
const SHOWN: usize = 4;

struct Words {
    style: Style,
    hand_back: &'static str,
    release: &'static str,
    forget: &'static str,
    remove: &'static str,
}

impl Words {
    fn of(run: Run) -> Self {
        match run {
            Run::Real => Self {
                style: GOOD,
                hand_back: "handed back",
                release: "released",
                forget: "forgot",
                remove: "removed",
            },
            Run::Dry => Self {
                style: DOUBTFUL,
                hand_back: "would hand back",
                release: "would release",
                forget: "would forget",
                remove: "would remove",
            },
        }
    }
}

/// What has come of the attachments so far.
#[derive(Default)]
pub struct Progress {
    handed: Vec<Record>,
    /// A paragraph for each that has been dealt with, and for each that could not be.
    done: String,
    failures: Vec<String>,
}

/// Hands running containers back while Holdfast's plugins are still installed, if `places` has the
/// reference's. Holdfast's DEL knows the reference's rules, but not the other way round, so in this
/// order a container can stop at any moment. Whatever fails is left to [`finish`].
pub fn begin(places: &Places) -> Result<Progress> {
    let (host, mut progress) = (&crate::open_host()?, Progress::default());
    let inventory = Inventory::take(host)?;
    let reference = Reference::find(&inventory, &places.cni_path)?;
    if reference.lacking.is_empty() {
        progress.go_through(host, &inventory, &reference, places, Run::Real)?;
        progress.failures.clear();
    }
    Ok(progress)
}

pub fn run(options: &Handover) -> Result<ExitCode> {
    let run = if options.dry_run { Run::Dry } else { Run::Real };
    finish(Progress::default(), &options.places, run)
}

pub fn finish(mut progress: Progress, places: &Places, run: Run) -> Result<ExitCode> {
    let host = &crate::open_host()?;
    let inventory = Inventory::take(host)?.with_warnings();
    let reference = Reference::find(&inventory, &places.cni_path)?;
    if !reference.lacking.is_empty() {
        // Ours would go on making rules, and take the containers over again at their next CHECK.
        let names = reference.lacking.join(", ");
        output::warn(format_args!("still Holdfast's, or missing: {names}"));
        let remedy = format!(
            "first put the reference's files back in {}",
            first_of(&places.cni_path)
        );
        if run == Run::Real {
            bail!(remedy);
        }
        output::warn(remedy);
    }
    progress.go_through(host, &inventory, &reference, places, run)?;

    let (
        words,
        Progress {
            handed,
            done,
            failures,
        },
    ) = (Words::of(run), progress);
    output::print(&(done + &failures.concat()))?;
    let tally = format!("{} {}", words.hand_back, count(handed.len(), "attachment"));
    if !failures.is_empty() {
        let rest = "Holdfast's tables stay: see to those, and run this again";
        output::print(&format!(
            "{tally}, and failed on {}\n{rest}\n",
            failures.len()
        ))?;
        return Ok(ExitCode::FAILURE);
    }
    output::print(&format!("{tally}\n"))?;
    let exposed = ops::leave_host(host, run)?;
    output::print(&closing(&words, &exposed, &handed))?;
    output::print(&renewals(host, run)?)?;
    Ok(ExitCode::SUCCESS)
}

impl Progress {
    fn go_through(
        &mut self,
        host: &Host,
        inventory: &Inventory,
        reference: &Reference,
        places: &Places,
        run: Run,
    ) -> Result<()> {
        let (words, cache) = (Words::of(run), Cache::read(places)?);
        let calls = BTreeMap::from_iter(cache.calls.iter().map(|call| (&call.target.id, call)));
        let attachments =
            BTreeMap::from_iter(inventory.attachments.iter().map(|one| (one.id(), one)));
        let mut plans = Vec::new();
        for id in ops::hand_back_order(host, inventory.records())? {
            match attachments.get(&id) {
                Some(attachment) if attachment.new_sandbox.is_some() => {
                    let why = "Docker has restarted it without its interface: use holdfast repair";
                    self.fail(&inventory.names.title(&id), why.into());
                }
                Some(one) => plans.push((&one.record, calls.get(&id).copied())),
                None => {}
            }
        }
        let departures = Vec::from_iter(plans.iter().map(|&(record, call)| Departure {
            id: &record.id,
            call,
            backends: reference.backends(record, &inputs_of(record, call)),
        }));
        let fates = ops::hand_back(host, &departures, run);
        for (((record, _), departure), fate) in zip(zip(plans, &departures), fates) {
            let title = inventory.names.title(&record.id);
            let (word, notes) = match fate {
                Ok(Fate::HandedBack(omitted)) => {
                    self.handed.push(record.clone());
                    (words.hand_back, notes_on(record, departure, &omitted))
                }
                Ok(Fate::Released) => (words.release, vec!["it is dead".into()]),
                Ok(Fate::Forgotten) => {
                    let why = "the reference plugins have removed or replaced it";
                    (words.forget, vec![why.into()])
                }
                Err(error) => {
                    self.fail(&title, format!("{:#}", anyhow::Error::from(error)));
                    continue;
                }
            };
            self.done += &paragraph(&styled(words.style, word), &title, &notes);
        }
        Ok(())
    }

    fn fail(&mut self, title: &str, why: String) {
        let label = styled(BAD, "cannot hand back");
        self.failures.push(paragraph(&label, title, &[why]));
    }
}

pub fn uses_checkpoint(record: &Record) -> bool {
    record.final_result().is_some()
}

fn first_of(search_path: &str) -> &str {
    search_path.split(':').next().unwrap_or_default()
}

/// What its plugins were given, as far as that is known.
fn inputs_of<'a>(record: &'a Record, call: Option<&'a CachedCall>) -> Vec<&'a Invocation> {
    let wrapped = record.chains.iter().flat_map(|chain| &chain.calls);
    let cached = call.into_iter().flat_map(|call| &call.plugins);
    wrapped.map(|call| &call.configured).chain(cached).collect()
}

/// What the operator should know of a running one.
fn notes_on(record: &Record, departure: &Departure, omitted: &BTreeSet<HostPort>) -> Vec<String> {
    let backends = departure.backends;
    let mut notes = Vec::new();
    let kinds = [
        record
            .spec()
            .masquerade
            .map(|_| ("masquerade", backends.masquerade)),
        record.ports().first().map(|_| ("ports", backends.ports)),
    ];
    let place = |(what, kind)| match kind {
        BackendKind::Iptables => format!("{what} in iptables"),
        BackendKind::Nftables => format!("{what} in nftables"),
    };
    let places = Vec::from_iter(kinds.into_iter().flatten().map(place)).join(", ");
    if !places.is_empty() {
        let doubt = match inputs_of(record, departure.call).is_empty() {
            true => " (assumed: its list is not cached)",
            false => "",
        };
        notes.push(places + doubt);
    }
    if !omitted.is_empty() {
        let ports = list(&Vec::from_iter(omitted));
        notes.push(format!("its CHECK will fail: another has {ports}"));
    }
    notes
}

/// Hands the DHCP leases back, and says who renews them.
fn renewals(host: &Host, run: Run) -> Result<String> {
    let leases = Leases::below(host.state_directory());
    let renewers = match run {
        Run::Real => dhcp::hand_back(&leases)?,
        Run::Dry => dhcp::survey(&leases)?
            .iter()
            .map(|(lease, _)| Ok(dhcp::renewer_at(&Keys::socket(&lease.call.config()?))))
            .collect::<Result<_>>()?,
    };
    let again =
        "Once the reference's daemon runs, run holdfast hand-back again to give them to that";
    let line = |(renewer, words): (Renewer, &str)| {
        let number = renewers.iter().filter(|&&one| one == renewer).count();
        let leases = count(number, "DHCP lease");
        let text = match renewer {
            Renewer::Reference => format!("{words} {leases}"),
            _ => format!("{words} {leases}. {again}"),
        };
        (number > 0).then(|| output::labelled(&styled(DOUBTFUL, "note: "), output::PLAIN, &text))
    };
    let all = [
        (
            Renewer::Reference,
            "until it restarts, the reference's dhcp daemon renews",
        ),
        (
            Renewer::Ours,
            "until it stops, Holdfast's dhcp daemon renews",
        ),
        (Renewer::Nobody, "no dhcp daemon runs, so nothing renews"),
    ];
    Ok(all.into_iter().filter_map(line).collect())
}

fn closing(words: &Words, exposed: &[String], handed: &[Record]) -> String {
    let mut text = format!("{} Holdfast's tables, chains and link tags\n", words.remove);
    let note = styled(DOUBTFUL, "note:");
    if !exposed.is_empty() {
        let links = plain(output::at_most(SHOWN, exposed).join(", "));
        text += &format!(
            "{note} as under the reference, containers can reach the host's 127.0.0.0/8\n      \
             through {links}\n"
        );
    }
    if (handed.iter()).any(|one| one.forwarding().is_some_and(|it| it.admits_published)) {
        text += &format!(
            "{note} the reference has no allowPublishedPorts: these containers keep its\n      \
             rules, and once they have gone, another hand-back removes those\n"
        );
    }
    if handed.iter().any(uses_checkpoint) {
        text += &format!(
            "{note} the reference has no checkpoint: take it out of your lists, and keep\n      \
             its file until these containers have gone\n"
        );
    }
    text
}
