//! The `offramp` command.
//!
//! `commands` reads through `input` and `connection`, and prints through `views` and `terminal`. Only this file uses
//! `commands`, and no modules import each other in a circle: `tests/cli/layers.rs` checks both.

// Parts of these serve only the commands behind a feature.
#![cfg_attr(not(feature = "aws"), allow(dead_code, unused_imports))]

mod check;
mod commands;
#[cfg(feature = "aws")]
mod connection;
mod exit;
#[cfg(test)]
mod golden;
mod help;
mod input;
mod manifest;
mod terminal;
mod views;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use commands::Command;
use exit::Problem;
use terminal::{Format, Line, Terminal, Tone};

/// Take EC2 nodes out of an EKS cluster without hurting what runs on them
#[derive(Parser)]
#[command(name = "offramp", version, max_term_width = 100)]
#[command(after_help = "`offramp COMMAND --help` describes a command.\n\
                        Exit status: 0 fine, 1 a failure or a problem found, 2 wrong arguments or input.")]
struct Cli {
    /// How to print the result
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text", display_order = 900)]
    output: Format,

    #[command(subcommand)]
    command: Command,
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let matches = help::with_sections(Cli::command()).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let terminal = Terminal::new(cli.output);
    commands::run(cli.command, Cli::command, &terminal)
        .map_or_else(|error| report(&error, &terminal), ExitCode::from)
}

/// Prints an error to standard error and gives its exit status.
fn report(error: &anyhow::Error, terminal: &Terminal) -> ExitCode {
    let problem = error.downcast_ref::<Problem>().or_else(|| error.chain().find_map(|e| e.downcast_ref()));
    let mut page = terminal.notes();
    page.hang(Line::toned(Tone::Bad, "error: "), format!("{error:#}"));
    if let Some(problem) = problem {
        page.hang(Line::toned(Tone::Strong, "  fix: "), &problem.fix);
    }
    terminal.note(&page);
    ExitCode::from(problem.map_or(1, |problem| problem.status))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_commands_or_flags_clash() {
        Cli::command().debug_assert();
    }

    #[test]
    fn the_help_lists_every_command_once() {
        let help = help::with_sections(Cli::command()).render_help().to_string();
        for command in Cli::command().get_subcommands() {
            let start = format!("  {} ", command.get_name());
            assert_eq!(
                help.lines().filter(|line| line.starts_with(&start)).count(),
                1,
                "{start} in:\n{help}"
            );
        }
    }
}
