//! `holdfast uninstall`

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use ops::Run;

use super::directory::{Directory, Occupant, Program};
use super::{CHECKPOINT, names};
use crate::cli::{Places, Uninstall};
use crate::hand_back;
use crate::inventory::Inventory;
use crate::output::{self, DOUBTFUL, PLAIN, count, plain, styled};

/// What becomes of one plugin's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Restored,
    Removed,
    /// Holdfast's stays.
    Pinned,
    /// Another installer has replaced Holdfast's since.
    Foreign,
    Absent,
}

impl Fate {
    fn of(directory: &Directory, name: &str) -> Result<Self> {
        Ok(match directory.occupant(name)? {
            Occupant::Foreign => Self::Foreign,
            _ if directory.has_former(name)? => Self::Restored,
            Occupant::Nothing => Self::Absent,
            Occupant::Holdfast if directory.is_pinned(name)? => Self::Pinned,
            Occupant::Holdfast => Self::Removed,
        })
    }
}

pub fn run(options: &Uninstall) -> Result<ExitCode> {
    let directory = Directory::open(&options.to)?;
    if options.files_only || !has_journals()? {
        return put_files_back(&directory, options).map(|()| ExitCode::SUCCESS);
    }
    provide_for_running_containers(&directory)?;
    let places = |cni_path| Places {
        cni_path,
        ..Places::usual()
    };
    let (formers, installed) = (directory.former(""), options.to.display());
    let progress = hand_back::begin(&places(format!("{}:{installed}", formers.display())))?;

    let programs = Vec::from_iter(names().map(|name| directory.open_program(name)));
    put_files_back(&directory, options)?;
    // What a call that is under way sets up has to be handed back too.
    let have_ended =
        || Ok::<_, anyhow::Error>(!programs.iter().flatten().any(Program::runs_though_replaced));
    if !deadline::poll(deadline::for_locks(), have_ended)? {
        output::warn(
            "one of Holdfast's plugins still runs: run holdfast hand-back once it has ended",
        );
    }
    hand_back::finish(progress, &places(installed.to_string()), Run::Real)
}

/// A chroot has none, and the rules that can be seen from it belong to the machine around it.
fn has_journals() -> Result<bool> {
    let host = crate::open_host()?;
    let path = host.state_directory();
    (path.try_exists()).with_context(|| format!("cannot look at {path:?}"))
}

/// Each must be left with the plugins that its DEL needs, and with all of them or none Holdfast's.
fn provide_for_running_containers(directory: &Directory) -> Result<()> {
    let inventory = Inventory::take(&crate::open_host()?)?;
    let records = || inventory.running().map(|one| &one.record);
    let mut lacking = Vec::new();
    for name in hand_back::plugins_needed_by(records()) {
        if !matches!(Fate::of(directory, name)?, Fate::Restored | Fate::Foreign) {
            lacking.push(name);
        }
    }
    ensure!(
        lacking.is_empty(),
        "nothing was changed: running containers need {}, and there is no former file to put back. \
         Stop them, or copy the reference's files to {:?}",
        lacking.join(", "),
        directory.former(""),
    );
    if records().any(hand_back::uses_checkpoint) {
        directory.pin(CHECKPOINT)?;
    }
    Ok(())
}

fn put_files_back(directory: &Directory, options: &Uninstall) -> Result<()> {
    let (mut restored, mut removed, mut pinned) = (0, 0, Vec::new());
    // Each state on the way is one that installing passes through.
    for name in names().rev() {
        directory.discard_draft(name)?;
        match Fate::of(directory, name)? {
            Fate::Restored => {
                directory.restore(name)?;
                restored += 1;
            }
            Fate::Removed => {
                directory.remove(name)?;
                removed += 1;
            }
            Fate::Pinned => {
                pinned.push(name);
                continue;
            }
            Fate::Foreign | Fate::Absent => {}
        }
        directory.forget(name)?;
    }

    let mut text = format!(
        "put back {} and removed {} in {}\n",
        count(restored, "former file"),
        count(removed, "plugin"),
        plain(options.to.display())
    );
    if !pinned.is_empty() {
        let note = format!(
            "these stay Holdfast's, since nothing was kept that could take their place: {}",
            pinned.join(", ")
        );
        text += &output::labelled(&styled(DOUBTFUL, "note: "), PLAIN, &note);
    }
    output::print(&text).map(drop)
}
