//! `offramp roll`: plans a roll, asks the functions for it, and follows it.

mod all_groups;
mod args;
mod command;
mod control;
mod follow;
mod moves;
mod names;
mod output;
pub mod plan;
mod revert;
mod rollback;
pub mod schedule;
mod start;
mod update;

use std::collections::BTreeSet;

use anyhow::Result;
use offramp_engine::Cluster;

pub use self::args::Args;
use self::{command::RollCommand, names::NamedPool, output::has_ended};
use crate::{
    connection::{known_pools, sweeps},
    exit::{Exit, Problem},
    terminal::Terminal,
    views::unreadable::Unreadable,
};

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    if args.to.is_some() && args.groups.len() > 1 {
        return Err(Problem::misuse("--to takes the nodes of one group", "move one group at a time").into());
    }
    let session = args.connection.open().await?;
    session.require_installed().await?;
    sweeps::warn_of_silence(&session, terminal).await?;
    let mut rolls = session.cluster.rolls().await?;
    rolls.iter().filter_map(Unreadable::roll).for_each(|unreadable| terminal.warn(unreadable.warning()));
    rolls.sort_by_key(|roll| roll.created_at);
    let (mut seen, mut pools) = (BTreeSet::new(), Vec::new());
    for id in args.groups.iter().filter(|id| seen.insert(*id)) {
        pools.push(NamedPool::find(&session, id, &rolls).await);
    }
    let to = match &args.to {
        Some(id) => Some(NamedPool::find(&session, id, &rolls).await),
        None => None,
    };
    let is_steering = args.pause || args.resume || args.abort || args.approve;
    for pool in pools.iter().chain(&to) {
        // A Roll can outlive its group.
        let mut its = rolls.iter().filter(|roll| pool.is_changed_by(roll));
        if !its.any(|roll| !has_ended(roll) || (is_steering && roll.status.started_at.is_some())) {
            known_pools::require(&session, &pool.id).await?;
        }
    }
    let command =
        RollCommand { session: &session, args: &args, pools: &pools, to: to.as_ref(), all: &rolls, terminal };
    if is_steering {
        control::run(command).await
    } else if args.rollback {
        rollback::run(command).await
    } else if args.all_groups {
        all_groups::run(command).await
    } else {
        start::run(command).await
    }
}
