//! The `offramp` command.

// Parts of these serve only the commands behind a feature.
#![cfg_attr(not(feature = "aws"), allow(dead_code, unused_imports))]

#[cfg(feature = "aws")]
mod account;
mod check;
#[cfg(feature = "aws")]
mod cluster;
mod exit;
#[cfg(test)]
mod golden;
mod input;
mod instances;
mod manifest;
mod migrate_nth;
mod names;
mod replay;
mod snapshot;
mod terminal;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};

use exit::Exit;
use terminal::{Format, Terminal};

/// Take EC2 nodes out of an EKS cluster without hurting what runs on them
#[derive(Parser)]
#[command(name = "offramp", version, max_term_width = 100)]
#[command(after_help = "Exit status: 0 fine, 1 a finding or a failure, 2 misuse or unusable input.")]
struct Cli {
    /// How to print the result
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text", display_order = 900)]
    output: Format,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show what Offramp does with events, on a simulated cluster
    Replay(replay::Args),

    /// Find what would block a drain, before there is one
    Check(check::Args),

    #[cfg(feature = "aws")]
    #[command(flatten)]
    Cluster(cluster::Command),

    #[cfg(feature = "aws")]
    #[command(flatten)]
    Account(account::Command),

    /// Turn aws-node-termination-handler's settings into a policy and stack parameters
    MigrateNth(migrate_nth::Args),

    /// Print the resources and roles that Offramp needs in a cluster
    Manifest(manifest::Args),

    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let terminal = Terminal::new(cli.output);
    match run(cli.command, &terminal) {
        Ok(exit) => exit.into(),
        Err(error) => exit::report(&error, &terminal),
    }
}

fn run(command: Command, terminal: &Terminal) -> Result<Exit> {
    match command {
        Command::Replay(args) => replay::run(args, terminal),
        Command::Check(args) => check::run(&args, terminal),
        #[cfg(feature = "aws")]
        Command::Cluster(command) => block_on(cluster::run(command, terminal)),
        #[cfg(feature = "aws")]
        Command::Account(command) => block_on(account::run(command, terminal)),
        Command::MigrateNth(args) => migrate_nth::run(&args, terminal),
        Command::Manifest(args) => manifest::run(&args, terminal),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "offramp", &mut script);
            terminal.document(&String::from_utf8_lossy(&script))?;
            Ok(Exit::Fine)
        }
    }
}

/// Runs a command that talks to the network, on the real clock.
fn block_on(command: impl Future<Output = Result<Exit>>) -> Result<Exit> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.context("cannot start the async runtime")?.block_on(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_commands_or_flags_clash() {
        Cli::command().debug_assert();
    }
}
