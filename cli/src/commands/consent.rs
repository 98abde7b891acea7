//! How a command that changes something shows its plan and asks.

use anyhow::Result;
use serde::Serialize;

use crate::terminal::{Line, Page, Terminal, Tone};

#[derive(clap::Args)]
pub struct Consent {
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,

    /// Show what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl Consent {
    /// Shows the plan and asks whether to go ahead. Returns `false` in a dry run, and an error if the answer is no.
    pub fn agrees(
        &self,
        terminal: &Terminal,
        plan: &impl Serialize,
        draw: impl FnOnce(&mut Page),
        question: &str,
    ) -> Result<bool> {
        if self.dry_run {
            self.report(terminal, plan, draw)?;
            return Ok(false);
        }
        // Under `-o json`, standard output is kept for the result.
        let mut page = if terminal.wants_json() { terminal.notes() } else { terminal.page() };
        draw(&mut page);
        if !terminal.wants_json() {
            terminal.print(page.gap())?;
        } else if !self.yes {
            terminal.note(page.gap());
        }
        terminal.confirm(question, self.yes)?;
        Ok(true)
    }

    /// Shows what was done, or in a dry run what would be.
    pub fn report(
        &self,
        terminal: &Terminal,
        result: &impl Serialize,
        draw: impl FnOnce(&mut Page),
    ) -> Result<()> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Marked<T> {
            dry_run: bool,
            #[serde(flatten)]
            result: T,
        }
        terminal.show(&Marked { dry_run: self.dry_run, result }, |page| {
            draw(page);
            if self.dry_run {
                page.gap().text(Line::toned(Tone::Faint, "This was a dry run: nothing was changed."));
            }
        })
    }
}
