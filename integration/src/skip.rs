//! What a test does when this machine lacks something that it needs.

use std::fmt;
use std::io::Write;

/// A program, privilege or kernel feature that cannot be had here.
#[derive(Clone, Debug)]
pub struct Missing {
    what: String,
    why: String,
}

impl Missing {
    pub fn new(what: impl fmt::Display, why: impl fmt::Display) -> Self {
        Self {
            what: what.to_string(),
            why: why.to_string(),
        }
    }

    /// Tells a person that the running test is skipped, or fails it when `CI=true`.
    pub fn skip(&self) {
        assert!(
            !std::env::var("CI").is_ok_and(|ci| ci == "true"),
            "{self} (CI=true allows no skips)"
        );
        let thread = std::thread::current();
        let line = format!("SKIPPED {}: {self}\n", thread.name().unwrap_or("a test"));
        // libtest captures `eprintln!`, but not the stream itself.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

/// Tells a person that the running test does its whole work only on another kernel.
pub(crate) fn notice(why: &str) {
    let thread = std::thread::current();
    let line = format!(
        "NOTICE {}: {why}: run `make test-vm`\n",
        thread.name().unwrap_or("a test")
    );
    // libtest captures `eprintln!`, but not the stream itself.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "needs {}: {}", self.what, self.why)
    }
}

impl std::error::Error for Missing {}

/// Unwraps a `Result<T, Missing>`, or [skips](Missing::skip) the rest of the test.
#[macro_export]
macro_rules! need {
    ($wanted:expr) => {
        match $wanted {
            Ok(found) => found,
            Err(missing) => return $crate::Missing::skip(&missing),
        }
    };
}
