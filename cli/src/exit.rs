//! How a command ends: its exit status, and errors that name a cause and a fix.

use std::process::ExitCode;

use crate::terminal::{Line, Terminal, Tone};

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
    status: u8,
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

/// Prints an error to standard error and gives its exit status.
pub fn report(error: &anyhow::Error, terminal: &Terminal) -> ExitCode {
    let problem = error.downcast_ref::<Problem>().or_else(|| error.chain().find_map(|e| e.downcast_ref()));
    let mut page = terminal.notes();
    page.hang(Line::toned(Tone::Bad, "error: "), format!("{error:#}"));
    if let Some(problem) = problem {
        page.hang(Line::toned(Tone::Strong, "  fix: "), &problem.fix);
    }
    terminal.note(&page);
    ExitCode::from(problem.map_or(1, |problem| problem.status))
}
