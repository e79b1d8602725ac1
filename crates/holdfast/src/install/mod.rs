//! `holdfast install`

mod directory;
pub mod uninstall;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kernel::Release;

use self::directory::{Directory, Occupant};
use crate::cli::Install;
use crate::output::{self, count, plain};

/// The only plugin that the reference does not have.
const CHECKPOINT: &str = plugins::checkpoint::DEFINITION.name;

/// A chain's later plugins come first, so that no old plugin follows a new one in an ADD.
fn names() -> impl DoubleEndedIterator<Item = &'static str> {
    plugins::ALL.iter().rev().map(|one| one.name)
}

pub fn run(options: &Install) -> Result<()> {
    let source = options.from.clone().map_or_else(own_directory, Ok)?;
    for name in names() {
        require_this_release(&source.join(name))?;
    }
    let directory = Directory::create(&options.to)?;

    // All are written before any is put in place, so that a full disk changes nothing.
    let mut drafts = Vec::new();
    for name in names() {
        let occupant = directory.occupant(name)?;
        let program = directory::read(&source.join(name))?;
        if !directory.has(name, &program)? {
            drafts.push((name, occupant, directory.draft(name, &program)?));
        }
    }
    let installed = drafts.len();
    let mut kept = 0;
    for (name, occupant, draft) in drafts {
        if occupant == Occupant::Foreign {
            directory.keep_as_former(name)?;
            kept += 1;
        }
        directory.put(name, draft)?;
    }

    let place = plain(options.to.display());
    let mut text = match installed {
        0 => format!("the plugins in {place} are up to date\n"),
        _ => format!("installed {} in {place}\n", count(installed, "plugin")),
    };
    if kept > 0 {
        let formers = plain(directory.former("").display());
        text += &format!("kept {} in {formers}\n", count(kept, "former file"));
    }
    output::print(&text).map(drop)
}

fn own_directory() -> Result<PathBuf> {
    let mut path = env::current_exe().context("cannot find this program's own file")?;
    path.pop();
    Ok(path)
}

/// The order, and what is kept, are right only for the plugins that this program was built with.
fn require_this_release(file: &Path) -> Result<()> {
    ensure!(
        file.is_file() && Release::of(file)? == Release::This,
        "{file:?} is missing, or not from this release of Holdfast: name the plugins' directory with --from"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use model::Part;

    use super::*;

    #[test]
    fn every_plugin_is_installed_before_those_that_make_its_interface() {
        let place = |name| names().position(|one| one == name).unwrap();
        let makers = || (plugins::BUILTINS.iter()).filter(|one| one.part == Part::Interface);
        let leading = [Part::Interface, Part::Leases, Part::Loopback];
        for later in (plugins::BUILTINS.iter()).filter(|one| !leading.contains(&one.part)) {
            for maker in makers() {
                assert!(place(later.name) < place(maker.name), "{}", later.name);
            }
        }
    }
}
