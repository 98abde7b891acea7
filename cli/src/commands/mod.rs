//! The subcommands, and their dispatch.

#[cfg(feature = "aws")]
mod attach;
#[cfg(feature = "aws")]
mod cancel;
mod check;
#[cfg(feature = "aws")]
mod consent;
#[cfg(feature = "aws")]
mod doctor;
#[cfg(feature = "aws")]
mod drill;
#[cfg(feature = "aws")]
mod empty;
#[cfg(feature = "aws")]
mod explain;
#[cfg(feature = "aws")]
mod exporter;
#[cfg(feature = "aws")]
mod history;
mod manifest;
mod migrate_nth;
#[cfg(feature = "aws")]
mod pause;
mod replay;
#[cfg(feature = "aws")]
mod retire;
#[cfg(feature = "aws")]
mod roll;
#[cfg(feature = "aws")]
mod status;
#[cfg(feature = "aws")]
mod switches;
#[cfg(all(test, feature = "aws"))]
mod tests;

use anyhow::{Context, Result};
use clap::Subcommand;

#[cfg(feature = "aws")]
use crate::connection::{SiteArgs, with_fix};
use crate::{exit::Exit, terminal::Terminal};

#[derive(Subcommand)]
pub enum Command {
    /// Show what Offramp does with an AWS event, in a simulation
    Replay(replay::Args),

    /// Find what would block a drain, before there is one
    Check(check::Args),

    #[cfg(feature = "aws")]
    #[command(flatten)]
    Online(Online),

    /// Convert the settings of aws-node-termination-handler
    MigrateNth(migrate_nth::Args),

    /// Print the CRDs and RBAC roles that Offramp needs
    Manifest(manifest::Args),

    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// The commands that need a cluster or an AWS account.
#[cfg(feature = "aws")]
#[derive(Subcommand)]
pub enum Online {
    /// Show the nodes being retired, what holds them up, and each group
    Status(status::Args),
    /// Show what has happened to one node, and what it waits for
    Explain(explain::Args),
    /// Show which nodes were retired, and why a pod was stopped
    History(history::Args),
    /// List the empty nodes, and when each is removed or why it stays
    Empty(empty::Args),
    /// Replace the nodes that you name
    Retire(retire::Args),
    /// Stop retiring one node, and uncordon it
    Cancel(cancel::Args),
    /// Replace a group's outdated nodes, or move them to another group
    Roll(roll::Args),
    /// Stop all replacements, repairs and removals, or plan a freeze
    Pause(pause::Args),
    /// Go on after a pause
    Resume(pause::ResumeArgs),
    /// Let drains bypass PDBs for a while, to delete a cluster
    Teardown(switches::TeardownArgs),
    /// Tag groups and NodePools for Offramp, and add its lifecycle hook
    Attach(attach::AttachArgs),
    /// Take Offramp's tags and hooks off groups and NodePools
    Detach(attach::DetachArgs),
    /// Check the installation, and give the fix for each problem
    Doctor(SiteArgs),
    /// Prove that Offramp works in your account, on a temporary copy of a group
    Drill(drill::Args),
    /// Serve Prometheus metrics
    Exporter(exporter::Args),
}

/// Runs a subcommand. `definition` gives the whole command line, for completion scripts.
pub fn run(command: Command, definition: fn() -> clap::Command, terminal: &Terminal) -> Result<Exit> {
    match command {
        #[cfg(feature = "aws")]
        Command::Replay(args) if args.is_live() => block_on(replay::run_live(args, terminal)),
        Command::Replay(args) => replay::run(args, terminal),
        #[cfg(feature = "aws")]
        Command::Check(args) if args.is_live() => on_cluster(check::run_live(&args, terminal)),
        Command::Check(args) => check::run(&args, terminal),
        #[cfg(feature = "aws")]
        Command::Online(command) => match command {
            Online::Status(args) => on_cluster(status::run(args, terminal)),
            Online::Explain(args) => on_cluster(explain::run(args, terminal)),
            Online::History(args) => on_cluster(history::run(args, terminal)),
            Online::Exporter(args) => on_cluster(exporter::run(args, terminal)),
            Online::Empty(args) => on_cluster(empty::run(args, terminal)),
            Online::Retire(args) => on_cluster(retire::run(args, terminal)),
            Online::Cancel(args) => on_cluster(cancel::run(args, terminal)),
            Online::Roll(args) => on_cluster(roll::run(args, terminal)),
            Online::Pause(args) => on_cluster(pause::pause(args, terminal)),
            Online::Resume(args) => on_cluster(pause::resume(args, terminal)),
            Online::Teardown(args) => on_cluster(switches::teardown(args, terminal)),
            Online::Attach(args) => block_on(attach::attach(args, terminal)),
            Online::Detach(args) => block_on(attach::detach(args, terminal)),
            Online::Doctor(args) => block_on(doctor::run(args, terminal)),
            Online::Drill(args) => block_on(drill::run(args, terminal)),
        },
        Command::MigrateNth(args) => migrate_nth::run(&args, terminal),
        Command::Manifest(args) => manifest::run(&args, terminal),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut definition(), "offramp", &mut script);
            terminal.document(&String::from_utf8_lossy(&script))?;
            Ok(Exit::Fine)
        }
    }
}

/// Runs a command that uses a kubeconfig, and adds a fix to the API server's errors.
#[cfg(feature = "aws")]
fn on_cluster(command: impl Future<Output = Result<Exit>>) -> Result<Exit> {
    block_on(command).map_err(with_fix)
}

/// Runs a command that talks to the network, on the real clock.
fn block_on(command: impl Future<Output = Result<Exit>>) -> Result<Exit> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.context("cannot start the async runtime")?.block_on(command)
}
