//! Where the journals are. A change of `state_dir` in the settings file waits until no attachment is left
//! in the former directory, or for a reboot: the running containers would lose their records.

use std::path::PathBuf;

use cni::digest;
use settings::{Settings, Source};

use crate::Host;
use crate::error::best_effort;
use crate::host::notes;

/// `None` if a variable names the directory, since that is for one program to say.
fn note_path(settings: &Settings) -> Option<PathBuf> {
    let mut chosen = settings.chosen.iter().filter(|one| one.key == "state_dir");
    let is_variable = chosen.any(|one| matches!(one.source, Source::Variable(_)));
    let file = digest(settings.file.as_os_str().as_encoded_bytes(), 16);
    (!is_variable).then(|| notes::run_directory().join(format!("state-{file}")))
}

/// The directory to use, and whether this boot's note names it.
pub(crate) fn choose(settings: &Settings) -> (PathBuf, bool) {
    let configured = settings.state_directory.clone();
    // Whoever may not read it cannot read the journals either, and is told so over those.
    let noted = note_path(settings).and_then(|path| notes::read_if_there(&path).ok().flatten());
    let is_in_use = |former: &PathBuf| {
        notes::list(&former.join("attachments")).is_ok_and(|all| !all.is_empty())
    };
    match noted.map(PathBuf::from) {
        Some(noted) if noted == configured || is_in_use(&noted) => (noted, true),
        _ => (configured, false),
    }
}

/// For an ADD.
pub(crate) fn note(host: &Host) {
    if let Some(path) = note_path(&host.settings).filter(|_| !host.is_state_noted) {
        // A reader of half a line finds no journals there, and goes by the settings.
        best_effort(notes::write(&path, &host.store.root().to_string_lossy()));
    }
}
