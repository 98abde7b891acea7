//! How a command ends: its exit status, and errors that name a cause and a fix.

use std::process::ExitCode;

/// The end of a command that ran its course.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Fine,
    /// It found, and has printed, something that needs attention.
    Finding,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        match exit {
            Exit::Fine => Self::SUCCESS,
            Exit::Finding => Self::FAILURE,
        }
    }
}

/// An error with its fix. It may sit anywhere in an `anyhow` chain.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Problem {
    pub cause: String,
    pub fix: String,
    pub status: u8,
}

impl Problem {
    /// The command was right but did not succeed: exit 1.
    pub fn failure(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into(), status: 1 }
    }

    /// The arguments or the input cannot be used: exit 2.
    pub fn misuse(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into(), status: 2 }
    }
}
