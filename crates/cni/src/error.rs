use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

/// An error code of the specification, or a delegate's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub u64);

impl Code {
    pub const INCOMPATIBLE_VERSION: Self = Self(1);
    pub const INVALID_ENVIRONMENT: Self = Self(4);
    pub const IO_FAILURE: Self = Self(5);
    pub const UNDECODABLE: Self = Self(6);
    pub const INVALID_CONFIG: Self = Self(7);
    pub const HOST_NAMESPACE: Self = Self(8);
    pub const TRY_AGAIN: Self = Self(11);
    pub const UNAVAILABLE: Self = Self(50);
    pub const OTHER: Self = Self(999);

    /// Messages quote callers and end up on terminals, so control characters are spelt out.
    pub fn because(self, reason: impl fmt::Display) -> Error {
        let mut message = String::new();
        for character in reason.to_string().chars() {
            if character.is_control() {
                message.extend(character.escape_default())
            } else {
                message.push(character)
            }
        }
        Error {
            code: self,
            message,
        }
    }
}

/// What the runtime is told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<kernel::Error> for Error {
    fn from(error: kernel::Error) -> Self {
        if error.timed_out() {
            Code::TRY_AGAIN
        } else {
            Code::OTHER
        }
        .because(error)
    }
}

/// A caller's value as an error quotes it: long ones are cut.
pub(crate) fn excerpt(text: &str) -> String {
    const LONGEST: usize = 120;
    let mut short: String = text.chars().take(LONGEST).collect();
    if short.len() < text.len() {
        short.push_str("...");
    }
    short
}
