//! How a command ends: its exit status, and errors that name a cause and a fix.

use std::process::ExitCode;

/// The result of a command that ran to its end.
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
    /// Returns an error with exit status 1: the command was right but did not succeed.
    pub fn failure(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into(), status: 1 }
    }

    /// Returns an error with exit status 2: the arguments or the input cannot be used.
    pub fn misuse(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into(), status: 2 }
    }
}
