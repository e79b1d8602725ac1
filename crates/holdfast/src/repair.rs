//! `holdfast repair`

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use deadline::Backoff;
use engine::{Depth, Error, Host, Order};
use model::Difference;
use plugins::BUILTINS;

use crate::cli::Repair;
use crate::inventory::{Attachment, Inventory, Standing};
use crate::output::{self, BAD, DOUBTFUL, FAINT, GOOD, count, plain, styled};

/// What was repaired, or would be, and what stays wrong.
#[derive(Default)]
struct Outcome {
    repaired: Vec<String>,
    failures: Vec<String>,
    /// What is left to the container.
    changed: Vec<String>,
}

impl Outcome {
    fn failed(error: impl ToString) -> Self {
        Self {
            failures: vec![error.to_string()],
            ..Self::default()
        }
    }
}

pub fn run(options: &Repair) -> Result<ExitCode> {
    let host = &crate::open_host()?;
    let inventory = Inventory::take(host)?.with_warnings();
    let mut stale_rules = Ok(());
    if !options.dry_run {
        stale_rules = engine::remove_stale_rules(host, None, inventory.records())
            .and(engine::guard_idle_links(host));
    }
    let inventory = inventory.narrowed(options.id.as_ref())?;
    let running: Vec<_> = inventory.running().collect();
    if let (Some(_), [], [one, ..]) = (&options.id, &*running, &*inventory.attachments) {
        bail!(
            "{} is {}, so there is nothing to repair",
            one.id(),
            one.standing
        );
    }
    // Only a container that is named has its inside put back.
    let restores_inside = options.id.is_some();
    let (mut outcomes, verb) = if options.dry_run {
        inventory.compare_rules(host);
        (plan(host, &running, restores_inside), "would repair")
    } else {
        (repair(host, &running, restores_inside)?, "repaired")
    };

    for (attachment, outcome) in running.iter().zip(&mut outcomes) {
        match ops::obstacles(host, &attachment.record) {
            Ok(obstacles) => outcome.failures.extend(
                obstacles
                    .iter()
                    .filter(|one| one.is_in_the_way())
                    .map(ToString::to_string),
            ),
            Err(error) => outcome.failures.push(error.to_string()),
        }
    }

    let (mut text, mut repaired, mut failed, mut changed) = (String::new(), 0, 0, 0);
    for (attachment, outcome) in running.iter().zip(&outcomes) {
        let style = if options.dry_run { DOUBTFUL } else { GOOD };
        let lists = [
            (styled(style, verb), &outcome.repaired, &mut repaired),
            (styled(BAD, "cannot repair"), &outcome.failures, &mut failed),
            (
                styled(FAINT, "changed inside"),
                &outcome.changed,
                &mut changed,
            ),
        ];
        for (label, lines, tally) in lists.into_iter().filter(|list| !list.1.is_empty()) {
            *tally += 1;
            text += &format!(
                "{label} {}\n",
                plain(inventory.names.title(attachment.id()))
            );
            for line in lines {
                text += &format!("  {}\n", plain(line));
            }
        }
    }
    text += &format!(
        "{verb} {repaired} of {}",
        count(running.len(), "attachment")
    );
    if failed > 0 {
        text += &format!(", and failed on {failed}");
    }
    if changed > 0 && !restores_inside {
        text +=
            "\nWhat a container has changed inside is its own. `holdfast repair ID` undoes that.";
    }
    output::print(&(text + "\n"))?;
    stale_rules.context("cannot remove the rules of containers that have gone")?;
    Ok(output::exit_code(failed == 0))
}

fn plan(host: &Host, attachments: &[&Attachment], restores_inside: bool) -> Vec<Outcome> {
    let words = |all: Vec<Difference>| all.iter().map(ToString::to_string).collect();
    let outcome = |attachment: &&Attachment| match attachment.examine(host, Depth::Delegates) {
        Ok(found) => {
            let is_left = |one: &Difference| {
                one.is_inside() && !restores_inside && attachment.standing == Standing::Live
            };
            let (changed, repaired) = found.into_iter().flatten().partition(is_left);
            Outcome {
                repaired: words(repaired),
                changed: words(changed),
                failures: Vec::new(),
            }
        }
        Err(error) => Outcome::failed(error),
    };
    attachments.iter().map(outcome).collect()
}

/// One pass serves all. Only those that a call was at work on get another.
fn repair(host: &Host, attachments: &[&Attachment], restores_inside: bool) -> Result<Vec<Outcome>> {
    let order = |one: &&Attachment| Order {
        restores_inside,
        ..one.repair_order()
    };
    let orders = Vec::from_iter(attachments.iter().map(order));
    let mut backoff = Backoff::new(deadline::for_locks());
    let mut outcomes = Vec::new();
    for (order, mut repair) in
        orders
            .iter()
            .zip(engine::repair(host, &orders, Depth::Delegates, BUILTINS)?)
    {
        while matches!(repair, Err(Error::Contended(_))) && backoff.pause() {
            let again = engine::repair(
                host,
                std::slice::from_ref(order),
                Depth::Delegates,
                BUILTINS,
            )?;
            repair = again.into_iter().next().unwrap_or(repair);
        }
        outcomes.push(repair.map_or_else(Outcome::failed, |repair| Outcome {
            repaired: repair.repaired,
            failures: repair.remaining,
            changed: repair.changed,
        }));
    }
    Ok(outcomes)
}
