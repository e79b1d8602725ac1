use std::io;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {path:?}: {cause}")]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    /// Its checksums are right, and yet this release cannot read it.
    #[error("the journal {path:?} has a newer format ({why}): install the Holdfast that wrote it")]
    NewerFormat { path: PathBuf, why: String },
    #[error(
        "{} holds the lock on {what}: try again, or end it if it is stuck ({cause})",
        holder.as_deref().unwrap_or("another process")
    )]
    Busy {
        what: String,
        holder: Option<String>,
        cause: io::Error,
    },
}

impl Error {
    /// For `map_err`: says what failed, as in "cannot `action` `path`".
    pub fn on(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io {
            action,
            path: path.into(),
            cause,
        }
    }
}
