//! All that the command prints or asks. A command builds a [`Page`] and hands it to the [`Terminal`].

mod line;
mod page;
pub mod words;

use std::{
    io::{self, IsTerminal, Write},
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result};
use offramp_core::text::{escape_controls, printable};
use serde::Serialize;
use terminal_size::{Width, terminal_size_of};

use crate::exit::Problem;
pub use line::{Line, Tone};
pub use page::Page;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Standard output and standard error. Colour goes only to a terminal, and not under `NO_COLOR`.
pub struct Terminal {
    format: Format,
    closed: AtomicBool,
}

impl Terminal {
    pub fn new(format: Format) -> Self {
        Self { format, closed: AtomicBool::new(false) }
    }

    pub fn wants_json(&self) -> bool {
        self.format == Format::Json
    }

    /// Whether a person is watching standard output.
    pub fn is_interactive(&self) -> bool {
        io::stdout().is_terminal()
    }

    /// Whether the reader of a pipe has left. Printing then does nothing, so that a change is never cut
    /// short and the exit status holds. A command that only watches should stop.
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// Returns an empty page for [`Self::print`].
    pub fn page(&self) -> Page {
        Page::new(columns(terminal_size_of(io::stdout())).unwrap_or(80))
    }

    /// Returns an empty page for [`Self::note`]. In a log each note stays on one line, for searching.
    pub fn notes(&self) -> Page {
        Page::new(columns(terminal_size_of(io::stderr())).unwrap_or(usize::MAX))
    }

    pub fn print(&self, page: &Page) -> Result<()> {
        self.write(anstream::stdout().lock(), &page.styled())
    }

    /// Prints the page in place of the last one, or below it in a pipe.
    pub fn redraw(&self, page: &Page) -> Result<()> {
        self.write(io::stdout().lock(), if self.is_interactive() { "\x1b[H\x1b[2J" } else { "\n" })?;
        self.print(page)
    }

    /// Prints the value under `-o json`, and otherwise the page that `draw` fills.
    pub fn show(&self, value: &impl Serialize, draw: impl FnOnce(&mut Page)) -> Result<()> {
        if self.wants_json() {
            return self.json(value);
        }
        let mut page = self.page();
        draw(&mut page);
        self.print(&page)
    }

    pub fn json(&self, value: &impl Serialize) -> Result<()> {
        let json = serde_json::to_string_pretty(value).context("cannot write the result as JSON")?;
        self.write(io::stdout().lock(), &(escape_controls(&json) + "\n"))
    }

    /// Prints text meant for another program, such as YAML or a script, exactly as it is.
    pub fn document(&self, text: &str) -> Result<()> {
        self.write(io::stdout().lock(), text)
    }

    /// Prints beside the result, on standard error.
    pub fn note(&self, page: &Page) {
        // There is nowhere left to report a failure of standard error.
        let _ = anstream::stderr().write_all(page.styled().as_bytes());
    }

    pub fn warn(&self, text: impl Into<Line>) {
        self.note(self.notes().hang(Line::toned(Tone::Warning, "warning: "), text));
    }

    /// Asks a yes-or-no question, unless `--yes` answered it. Anything but a yes is an error.
    pub fn confirm(&self, question: &str, yes: bool) -> Result<()> {
        if yes {
            return Ok(());
        }
        if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
            let cause = format!("nothing was changed, as there is no terminal to ask on: {question}");
            return Err(Problem::misuse(cause, "add --yes to go ahead").into());
        }
        write!(io::stderr(), "{} [y/N] ", printable(question)).context("cannot ask for confirmation")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer).context("cannot read the answer")?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Problem::failure("nothing was changed", "answer y, or add --yes, to go ahead").into()),
        }
    }

    fn write(&self, mut out: impl Write, text: &str) -> Result<()> {
        match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                self.closed.store(true, Ordering::Relaxed);
                Ok(())
            }
            result => result.context("cannot write to standard output"),
        }
    }
}

/// Returns `COLUMNS`, or else the terminal's width, clamped to a readable range.
fn columns<Height>(size: Option<(Width, Height)>) -> Option<usize> {
    let asked = std::env::var("COLUMNS").ok().and_then(|columns| columns.parse().ok());
    asked.or(size.map(|(Width(width), _)| width.into())).map(|width: usize| width.clamp(40, 160))
}
