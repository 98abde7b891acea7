//! `--rollback`: the way back from a pool's last Roll, which depends on what that Roll was.

use anyhow::{Context, Result};
use offramp_core::roll::{Roll, RollSpec};
use serde_json::json;

use super::{command::RollCommand, follow, names::NamedPool, output::has_ended, plan, revert, start};
use crate::{
    exit::{Exit, Problem},
    terminal::{Line, Page, Tone},
    views::roll::subject,
};

pub async fn run(command: RollCommand<'_>) -> Result<Exit> {
    let RollCommand { pools, to, all, .. } = command;
    let mut groups = Vec::new();
    for pool in pools {
        let counts = |roll: &&Roll| {
            pool.is_changed_by(roll)
                && to.is_none_or(|to| to.is_changed_by(roll))
                && (!roll.status.instances.is_empty() || !has_ended(roll))
        };
        let last = all.iter().rfind(counts);
        let name = pool.id.argument();
        match (last.filter(|roll| roll.spec.to.is_some()), to) {
            (Some(_), _) if pools.len() > 1 => {
                let fix = format!("run `offramp roll {name} --rollback` by itself");
                return Err(Problem::misuse(format!("the last roll of {name} was a move"), fix).into());
            }
            (Some(last), _) if pool.is_source_of(last) => {
                return move_back(command, last).await;
            }
            (Some(last), _) => return Err(has_moved_here(&name, last).into()),
            (None, Some(to)) => {
                let fix = format!("run `offramp roll {} --to {name}`", to.id.argument());
                return Err(Problem::failure(format!("no Roll says that {name} has moved there"), fix).into());
            }
            (None, None) if last.is_some_and(|roll| roll.status.update.is_some()) => {
                let fix = format!(
                    "move its nodes to a group with the earlier release: `offramp roll {name} --to OTHER`"
                );
                return Err(Problem::failure(format!("EKS's update of {name} cannot be undone"), fix).into());
            }
            (None, None) => groups.push(pool.id.group().ok_or_else(|| by_its_owner(pool, all))?),
        }
    }
    revert::run(command, &groups).await
}

/// A move into a pool may be the way back already or the one to undo, and only a person knows which.
fn has_moved_here(name: &str, last: &Roll) -> Problem {
    let (from, command) = (last.spec.pool().argument(), last.command());
    let follow = if has_ended(last) { String::new() } else { format!("follow it with `{command}`, or ") };
    Problem::failure(
        format!("the last roll of {name} moves the nodes of {from} to it, so nothing was changed"),
        format!("{follow}undo it with `{command} --rollback`"),
    )
}

fn by_its_owner(pool: &NamedPool, all: &[Roll]) -> Problem {
    let name = pool.id.argument();
    let is_open = all.iter().any(|roll| pool.is_changed_by(roll) && !has_ended(roll));
    let abort = if is_open { format!("run `offramp roll {name} --abort`, then ") } else { String::new() };
    Problem::failure(
        format!("{} has to be set back by hand, as Offramp never writes a NodePool or its class", pool.id),
        format!(
            "{abort}revert the change of the NodePool or its EC2NodeClass, such as spec.amiSelectorTerms, where you \
             define it. The new nodes have then drifted, and `offramp roll {name}` replaces them"
        ),
    )
}

async fn move_back(command: RollCommand<'_>, last: &Roll) -> Result<Exit> {
    let RollCommand { session, args, terminal, .. } = command;
    let from = last.spec.to.as_ref().map_or(last.destination(), |to| to.id());
    let spec = RollSpec { to: Some(last.spec.pool().into()), ..start::spec_of(args, &from) };
    if has_ended(last) {
        let plan = plan::make(session, vec![spec], terminal).await?;
        plan.require_no_refusal()?;
        return start::carry_out(command, &plan, Vec::new()).await;
    }
    // The abort changes the sizes of both pools, so the way back is planned after it.
    let title = subject(&from, spec.to.as_ref());
    let draw = |page: &mut Page| {
        page.text(Line::toned(Tone::Strong, &title));
        page.hang("  ", format!("This aborts the roll {}, which undoes what is under way.", last.name));
        page.hang("  ", format!("A Roll then moves every node of {from} to {}.", last.spec.pool()));
    };
    let intent = json!({"cluster": session.name, "aborts": last.name, "groups": [spec]});
    if !args.consent.agrees(terminal, &intent, draw, &format!("Move {title} in {}?", session.name))? {
        return Ok(Exit::Fine);
    }
    session.cluster.change_roll(&last.name, json!({"aborted": true})).await?;
    follow::until_aborted(command, &[last]).await?;
    let (plan, mut rolls) = (plan::make(session, vec![spec], terminal).await?, Vec::new());
    plan.require_no_refusal().context("the roll is aborted, and its nodes cannot move back yet")?;
    start::create(command, &plan, &mut rolls).await?;
    if rolls.is_empty() {
        args.consent.report(terminal, &plan, |page| plan.draw(page))?;
        return Ok(Exit::Fine);
    }
    follow::as_asked(command, rolls).await
}
