use cni::Code;
use model::{Difference, summarise};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cni(#[from] cni::Error),
    #[error(transparent)]
    Kernel(#[from] kernel::Error),
    #[error(transparent)]
    Journal(#[from] journal::Error),
    #[error(transparent)]
    Lease(#[from] ipam::Error),
    #[error(transparent)]
    Netfilter(#[from] netfilter::Error),
    /// The host is in a state that we must not change.
    #[error("{0}")]
    Refused(String),
    /// Another call is at work on an attachment that this one must change.
    #[error("{0} is busy with another call: try again")]
    Contended(String),
    #[error("{}", summarise(.0, "; "))]
    Differences(Vec<Difference>),
    #[error("{}", summarise(.0, "; "))]
    Several(Vec<Error>),
}

impl Error {
    fn code(&self) -> Code {
        match self {
            Self::Cni(error) => error.code,
            Self::Kernel(error) if error.timed_out() => Code::TRY_AGAIN,
            Self::Lease(error) if error.timed_out() => Code::TRY_AGAIN,
            Self::Netfilter(error) if error.timed_out() => Code::TRY_AGAIN,
            Self::Journal(journal::Error::Busy { .. }) | Self::Contended(_) => Code::TRY_AGAIN,
            Self::Journal(_) | Self::Lease(_) => Code::IO_FAILURE,
            Self::Several(errors) => errors.first().map_or(Code::OTHER, Self::code),
            Self::Kernel(_) | Self::Netfilter(_) | Self::Refused(_) | Self::Differences(_) => {
                Code::OTHER
            }
        }
    }

    /// This error, and any that came of undoing the work that it ended.
    pub(crate) fn after_undoing(self, undone: Result<()>) -> Self {
        match undone {
            Ok(()) => self,
            Err(second) => Self::Several(vec![self, second]),
        }
    }

    /// Whether all that is wrong is that others hold some of the attachment's ports.
    pub(crate) fn is_a_waiting_claim(&self) -> bool {
        matches!(self, Self::Differences(all) if all.iter().all(Difference::is_a_waiting_claim))
    }

    /// Takes out the differences that are inside the container, and returns the rest.
    pub(crate) fn without_changes(self, changes: &mut Vec<Difference>) -> Result<()> {
        match self {
            Self::Differences(mut all) => {
                changes.extend(all.extract_if(.., |one| one.is_inside()));
                if all.is_empty() {
                    Ok(())
                } else {
                    Err(Self::Differences(all))
                }
            }
            Self::Several(all) => Failures(
                all.into_iter()
                    .filter_map(|one| one.without_changes(changes).err())
                    .collect(),
            )
            .into_result(),
            other => Err(other),
        }
    }

    pub(crate) fn is_of_the_disk(&self) -> bool {
        matches!(self, Self::Journal(_) | Self::Lease(_)) && self.code() == Code::IO_FAILURE
    }
}

impl From<Error> for cni::Error {
    fn from(error: Error) -> Self {
        error.code().because(error)
    }
}

/// The failures of work that goes on past them.
#[derive(Default)]
pub struct Failures(pub Vec<Error>);

impl Failures {
    pub fn keep<T>(&mut self, outcome: std::result::Result<T, impl Into<Error>>) -> Option<T> {
        outcome.map_err(|error| self.0.push(error.into())).ok()
    }

    pub fn into_result(mut self) -> Result<()> {
        match self.0.len() {
            0 | 1 => self.0.pop().map_or(Ok(()), Err),
            _ => Err(Error::Several(self.0)),
        }
    }
}

/// For work that must not fail the call: its error goes to standard error.
pub(crate) fn best_effort<T>(outcome: std::result::Result<T, impl std::fmt::Display>) -> Option<T> {
    outcome.map_err(cni::warn).ok()
}

/// Lets a full or read-only disk pass with a warning, and no other error.
pub(crate) fn despite_the_disk<T: Default>(outcome: Result<T>) -> Result<T> {
    match outcome {
        Err(error) if error.is_of_the_disk() => {
            cni::warn(error);
            Ok(T::default())
        }
        other => other,
    }
}
