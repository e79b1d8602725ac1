//! `holdfast adopt`

pub mod cache;

use std::process::ExitCode;

use anyhow::Result;
use engine::Error;
use ops::{Adopted, Run};
use plugins::BUILTINS;

use self::cache::Cache;
use crate::cli::{Handover, Places};
use crate::name::Names;
use crate::output::{self, BAD, DOUBTFUL, GOOD, count, plain, styled};

/// So many of one attachment's differences are shown.
const SHOWN: usize = 5;

/// Each cached call's attachment, by its title, and what came of it.
type Outcomes = Vec<(String, engine::Result<Adopted>)>;

/// The newest go first. Of two reference rules for one port the older gets the packets, so that one
/// stays where it is until the other has been dealt with.
fn adopt_all(cache: &Cache, run: Run) -> Result<Outcomes> {
    let host = crate::open_host()?;
    let names = Names::of_ids(cache.calls.iter().map(|call| &call.target.id));
    let titles = cache.calls.iter().map(|call| names.title(&call.target.id));
    Ok(titles
        .zip(ops::adopt(&host, &cache.calls, BUILTINS, run))
        .collect())
}

/// For `watch`, which goes on whatever comes of it. It says only what it has done or failed to do.
pub fn quietly() {
    let cache = Cache::read(&Places::usual());
    match cache.and_then(|cache| adopt_all(&cache, Run::Real)) {
        Err(error) => output::warn(format_args!("cannot adopt: {error:#}")),
        Ok(outcomes) => outcomes.iter().for_each(|(title, outcome)| match outcome {
            Ok(Adopted::Now(_)) => output::warn(format_args!("adopted {title}")),
            Ok(Adopted::Before | Adopted::Gone | Adopted::Foreign) => {}
            Err(error) => output::warn(format_args!("cannot adopt {title}: {error}")),
        }),
    }
}

pub fn run(options: &Handover) -> Result<ExitCode> {
    let cache = Cache::read(&options.places)?;
    cache.unreadable.iter().for_each(output::warn);
    let (run, style, verb, repairs) = if options.dry_run {
        (Run::Dry, DOUBTFUL, "would adopt", "would repair")
    } else {
        (Run::Real, GOOD, "adopted", "repaired")
    };

    let mut text = String::new();
    let [mut adopted, mut failed, mut known, mut gone, mut foreign] = [0; 5];
    for (title, outcome) in adopt_all(&cache, run)? {
        match outcome {
            Ok(Adopted::Now(faults)) => {
                adopted += 1;
                let repaired = format!("{repairs} its rules");
                let notes = Vec::from_iter((!faults.is_empty()).then_some(repaired));
                text += &paragraph(&styled(style, verb), &title, &notes);
            }
            Ok(Adopted::Before) => known += 1,
            Ok(Adopted::Gone) => gone += 1,
            Ok(Adopted::Foreign) => foreign += 1,
            Err(error) => {
                failed += 1;
                text += &paragraph(&styled(BAD, "cannot adopt"), &title, &reasons(&error));
            }
        }
    }
    text += &format!("{verb} {}", count(adopted, "attachment"));
    if failed > 0 {
        text += &format!(", and failed on {failed}");
    }
    text += "\n";
    let passed_over = [
        (known, "with a journal"),
        (gone, "whose container has gone"),
        (
            foreign,
            "for which no installed plugin of Holdfast's has anything to record",
        ),
    ];
    for (number, why) in passed_over.into_iter().filter(|&(number, _)| number > 0) {
        text += &format!("  passed over {number} {why}\n");
    }
    if cache.calls.is_empty() {
        let caches = Vec::from_iter(options.places.cache.iter().map(|one| plain(one.display())));
        text += &format!("  no calls are cached in {}\n", caches.join(" or "));
    }
    output::print(&text)?;
    Ok(output::exit_code(failed == 0))
}

fn reasons(error: &Error) -> Vec<String> {
    let Error::Differences(differences) = error else {
        return vec![error.to_string()];
    };
    let all = Vec::from_iter(differences.iter().map(ToString::to_string));
    let mut lines = output::at_most(SHOWN, &all);
    lines.push(
        "it differs from its list: undo that, or have its runtime remove it and start it anew"
            .into(),
    );
    lines
}

/// What happened to one attachment, with a line for each note.
pub fn paragraph(label: &str, title: &str, notes: &[String]) -> String {
    let notes = notes.iter().map(|note| format!("  {}\n", plain(note)));
    format!("{label} {}\n{}", plain(title), String::from_iter(notes))
}
