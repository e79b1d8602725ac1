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
    #[error(
        "the journal {path:?} has format {format}, and this release reads up to {}: \
         install the newer Holdfast that wrote it",
        crate::FORMAT
    )]
    NewerFormat { path: PathBuf, format: u64 },
    #[error(
        "another process holds the lock on {what}: try again, or look for a stuck plugin ({cause})"
    )]
    Busy { what: String, cause: io::Error },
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
