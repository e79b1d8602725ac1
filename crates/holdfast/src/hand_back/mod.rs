//! `holdfast hand-back`

mod reference;

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Result, bail};
use engine::{CachedCall, Fate, Host, Run};
use model::{BackendKind, Record};

use self::reference::Reference;
pub use self::reference::plugins_needed_by;
use crate::adopt::cache::Cache;
use crate::adopt::paragraph;
use crate::cli::Handover;
use crate::inventory::{Attachment, Inventory};
use crate::output::{self, BAD, DOUBTFUL, GOOD, count, plain, styled};
use crate::summary::list;

/// So many links are named.
const SHOWN: usize = 4;

struct Words {
    hand_back: &'static str,
    release: &'static str,
    forget: &'static str,
    remove: &'static str,
}

const DONE: Words = Words {
    hand_back: "handed back",
    release: "released",
    forget: "forgot",
    remove: "removed",
};
const PLANNED: Words = Words {
    hand_back: "would hand back",
    release: "would release",
    forget: "would forget",
    remove: "would remove",
};

pub fn run(options: &Handover) -> Result<ExitCode> {
    let host = &crate::open_host()?;
    let inventory = Inventory::take(host)?.with_warnings();
    let running = Vec::from_iter(inventory.running().map(|one| &one.record));
    let reference = Reference::find(&running, &options.cni_path)?;
    let (run, style, words) = if options.dry_run {
        (Run::Dry, DOUBTFUL, PLANNED)
    } else {
        (Run::Real, GOOD, DONE)
    };
    if !reference.lacking.is_empty() {
        // Ours would go on making rules, and take the containers over again at their next CHECK.
        let names = reference.lacking.join(", ");
        output::warn(format_args!("still Holdfast's, or missing: {names}"));
        let remedy = format!(
            "first put the reference's files back in {}",
            first_of(&options.cni_path)
        );
        if run == Run::Real {
            bail!(remedy);
        }
        output::warn(remedy);
    }
    let cache = Cache::read(&options.cache, &options.cni_path)?;
    let calls = BTreeMap::from_iter(cache.calls.iter().map(|call| (&call.target.id, call)));
    let attachments = BTreeMap::from_iter(inventory.attachments.iter().map(|one| (one.id(), one)));

    let (mut handed, mut failed) = (Vec::new(), 0);
    for id in engine::hand_back_order(host, inventory.records())? {
        let Some(attachment) = attachments.get(&id) else {
            continue;
        };
        let call = calls.get(&id).copied();
        let (label, notes) = match hand_back(host, attachment, call, &reference, run) {
            Ok((Fate::HandedBack(_), notes)) => {
                handed.push(&attachment.record);
                (styled(style, words.hand_back), notes)
            }
            Ok((Fate::Released, _)) => (styled(style, words.release), vec!["it is dead".into()]),
            Ok((Fate::Forgotten, _)) => {
                let why = "the reference plugins have removed or replaced it";
                (styled(style, words.forget), vec![why.into()])
            }
            Err(error) => {
                failed += 1;
                (styled(BAD, "cannot hand back"), vec![format!("{error:#}")])
            }
        };
        output::print(&paragraph(&label, &inventory.names.title(&id), &notes))?;
    }

    let tally = format!("{} {}", words.hand_back, count(handed.len(), "attachment"));
    if failed > 0 {
        let rest = "Holdfast's tables stay: see to those, and run this again";
        output::print(&format!("{tally}, and failed on {failed}\n{rest}\n"))?;
        return Ok(ExitCode::FAILURE);
    }
    output::print(&format!("{tally}\n"))?;
    let exposed = engine::leave_host(host, run)?;
    output::print(&closing(&words, &exposed, &handed))?;
    Ok(ExitCode::SUCCESS)
}

pub fn uses_checkpoint(record: &Record) -> bool {
    record.final_result().is_some()
}

fn first_of(search_path: &str) -> &str {
    search_path.split(':').next().unwrap_or_default()
}

/// Returns also what the operator should know of a running one.
fn hand_back(
    host: &Host,
    attachment: &Attachment,
    call: Option<&CachedCall>,
    reference: &Reference,
    run: Run,
) -> Result<(Fate, Vec<String>)> {
    if attachment.new_sandbox.is_some() {
        bail!("Docker has restarted it without its interface: use holdfast repair");
    }
    let record = &attachment.record;
    let wrapped = record.chains.iter().flat_map(|chain| &chain.calls);
    let mut inputs = Vec::from_iter(wrapped.map(|call| &call.configured));
    inputs.extend(call.iter().flat_map(|call| &call.plugins));
    let backends = reference.backends(record, &inputs);
    let fate = engine::hand_back(host, &record.id, call, backends, run)?;

    let mut notes = Vec::new();
    let kinds = [
        record
            .spec()
            .masquerade
            .map(|_| ("masquerade", backends.masquerade)),
        record.ports().map(|_| ("ports", backends.ports)),
    ];
    let place = |(what, kind)| match kind {
        BackendKind::Iptables => format!("{what} in iptables"),
        BackendKind::Nftables => format!("{what} in nftables"),
    };
    let places = Vec::from_iter(kinds.into_iter().flatten().map(place)).join(", ");
    if !places.is_empty() {
        let doubt = match inputs.is_empty() {
            true => " (assumed: its list is not cached)",
            false => "",
        };
        notes.push(places + doubt);
    }
    if let Fate::HandedBack(omitted) = &fate
        && !omitted.is_empty()
    {
        let ports = list(&Vec::from_iter(omitted));
        notes.push(format!("its CHECK will fail: another has {ports}"));
    }
    Ok((fate, notes))
}

fn closing(words: &Words, exposed: &[String], handed: &[&Record]) -> String {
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
    if handed.iter().copied().any(uses_checkpoint) {
        text += &format!(
            "{note} the reference has no checkpoint: take it out of your lists, and keep\n      \
             its file until these containers have gone\n"
        );
    }
    text
}
