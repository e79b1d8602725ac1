use std::{fmt, io};

pub type Result<T> = std::result::Result<T, Error>;

/// A failed request: what was asked, the error number, and the kernel's own words.
#[derive(Debug)]
pub struct Error {
    action: String,
    cause: io::Error,
    explanation: Option<String>,
}

impl Error {
    pub(crate) fn refused(errno: i32, explanation: Option<String>) -> Self {
        Self {
            explanation,
            ..io::Error::from_raw_os_error(errno).into()
        }
    }

    /// Whether the kernel answered with one of these error numbers.
    pub fn is(&self, errnos: &[i32]) -> bool {
        self.cause
            .raw_os_error()
            .is_some_and(|errno| errnos.contains(&errno))
    }

    pub fn timed_out(&self) -> bool {
        self.cause.kind() == io::ErrorKind::TimedOut
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}: {}", self.action, self.cause)?;
        match &self.explanation {
            Some(explanation) => write!(f, ": {explanation}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self {
            action: "reach the kernel".into(),
            cause,
            explanation: None,
        }
    }
}

impl From<nix::Error> for Error {
    fn from(errno: nix::Error) -> Self {
        io::Error::from(errno).into()
    }
}

/// Says what a failed call was for, and which failures are none.
pub trait During<T>: Sized {
    /// Names the action, as in "cannot `action`".
    fn during(self, action: impl FnOnce() -> String) -> Result<T>;

    /// Turns the given error numbers into `None`.
    fn unless(self, errnos: &[i32]) -> Result<Option<T>>;

    /// For a change that is already made if it fails with one of these numbers.
    fn or_done(self, errnos: &[i32]) -> Result<()> {
        self.unless(errnos).map(drop)
    }
}

impl<T, E: Into<Error>> During<T> for std::result::Result<T, E> {
    fn during(self, action: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|error| Error {
            action: action(),
            ..error.into()
        })
    }

    fn unless(self, errnos: &[i32]) -> Result<Option<T>> {
        match self.map_err(Into::into) {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.is(errnos) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
