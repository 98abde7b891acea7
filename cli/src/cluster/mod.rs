//! Commands that need a kubeconfig.

mod cancel;
mod connection;
mod consent;
mod empty;
mod explain;
mod follow;
mod harm;
mod live_check;
mod record_view;
mod retire;
mod roll;
mod status;
mod switches;
#[cfg(test)]
mod tests;
mod unreadable;

use anyhow::Result;
pub use connection::Connection;
use offramp_engine::{Api, ApiError, ApiErrorKind};

use crate::{
    exit::{Exit, Problem},
    terminal::Terminal,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each retirement and roll, and what holds it up
    Status(status::Args),
    /// Show one node's timeline: what it waits for, or why it stays
    Explain(explain::Args),
    /// List the empty nodes, and when each goes or why it stays
    Empty(empty::Args),
    /// Replace one node
    Retire(retire::Args),
    /// Call off a node's retirement and undo what it did
    Cancel(cancel::Args),
    /// Replace the outdated instances of Auto Scaling groups
    Roll(roll::Args),
    /// Hold all chosen work, even in mid-drain; spot interruptions and hooks go on
    Pause(switches::PauseArgs),
    /// Let chosen work go on
    Resume(switches::PauseArgs),
    /// Let drains bypass PDBs for a while, to delete a cluster
    Teardown(switches::TeardownArgs),
}

pub async fn run(command: Command, terminal: &Terminal) -> Result<Exit> {
    let result = match command {
        Command::Status(args) => status::run(args, terminal).await,
        Command::Explain(args) => explain::run(args, terminal).await,
        Command::Empty(args) => empty::run(args, terminal).await,
        Command::Retire(args) => retire::run(args, terminal).await,
        Command::Cancel(args) => cancel::run(args, terminal).await,
        Command::Roll(args) => roll::run(args, terminal).await,
        Command::Pause(args) => switches::set_paused(args, true, terminal).await,
        Command::Resume(args) => switches::set_paused(args, false, terminal).await,
        Command::Teardown(args) => switches::teardown(args, terminal).await,
    };
    result.map_err(with_fix)
}

pub async fn check(args: &crate::check::Args, terminal: &Terminal) -> Result<Exit> {
    live_check::run(args, terminal).await.map_err(with_fix)
}

fn with_fix(error: anyhow::Error) -> anyhow::Error {
    let Some(fault) = error.downcast_ref::<ApiError>().filter(|fault| fault.api == Api::Cluster) else {
        return error;
    };
    let says = |text| fault.message.contains(text);
    let fix = match fault.kind {
        ApiErrorKind::Refused if says("(401)") => "renew your credentials, for example with `aws sso login`",
        ApiErrorKind::Refused if says("(403)") && says("retirementpolicies") && !says("GET ") => {
            "ask for a role that may create and patch retirementpolicies"
        }
        ApiErrorKind::Refused if says("(403)") => {
            "ask for the ClusterRole offramp-viewer, or offramp-requester to retire and roll"
        }
        ApiErrorKind::Refused => return error,
        ApiErrorKind::Unknown => "check that `kubectl get nodes` works, or choose another --context",
        ApiErrorKind::Busy | ApiErrorKind::Conflict => "try again",
    };
    Problem::failure(format!("{error:#}"), fix).into()
}
