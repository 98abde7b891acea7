//! `--pause`, `--resume`, `--approve` and `--abort`.

use std::collections::BTreeSet;

use anyhow::Result;
use offramp_core::{
    roll::{Roll, RollPhase},
    text::{count, some_of},
};
use serde_json::{Value, json};

use super::{
    args::Args,
    command::RollCommand,
    names::NamedPool,
    output::{draw_all, has_ended, how_to_follow, report},
};
use crate::{
    connection::sweeps::{self, CommandEffect},
    exit::{Exit, Problem},
    terminal::Page,
};

/// Pauses, resumes, approves or aborts each pool's roll, or every roll.
pub(super) async fn run(command: RollCommand<'_>) -> Result<Exit> {
    let RollCommand { session, args, pools, to, all, terminal } = command;
    let find = |pool: &NamedPool| {
        let is_its =
            |roll: &&Roll| pool.is_changed_by(roll) && to.is_none_or(|to| to.is_destination_of(roll));
        let mut its = all.iter().filter(is_its);
        let halted =
            its.clone().next_back().filter(|roll| args.resume && roll.status.phase == RollPhase::Halted);
        its.find(|roll| !has_ended(roll)).or(halted).cloned()
    };
    let missing =
        |what: String| Problem::failure(format!("no roll {what}is under way"), "see `offramp status`");
    let mut rolls = Vec::new();
    for pool in pools {
        let into = to.map(|to| format!("to {} ", to.id.argument())).unwrap_or_default();
        rolls.push(find(pool).ok_or_else(|| missing(format!("of {} {into}", pool.id.argument())))?);
    }
    if args.all_groups {
        let readable = all.iter().filter(|roll| roll.unreadable.is_none());
        rolls.extend(readable.filter_map(|roll| find(&NamedPool::of(roll.pool()))));
    }
    let mut seen = BTreeSet::new();
    rolls.retain(|roll| seen.insert(roll.name.clone()));
    if rolls.is_empty() {
        return Err(missing(String::new()).into());
    }
    if args.approve {
        rolls.retain(|roll| roll.status.phase == RollPhase::AwaitingApproval);
        if rolls.is_empty() {
            return Err(Problem::failure("no stage awaits approval", "see `offramp status`").into());
        }
    }
    let resumed = format!("Resumed. {}", how_to_follow(&rolls));
    let mut by_eks = rolls.iter().filter(|roll| roll.is_running() && roll.status.update.is_some()).peekable();
    let is_all_by_eks = by_eks.clone().count() == rolls.len();
    if (args.abort || args.pause) && by_eks.peek().is_some() {
        let groups = some_of(by_eks.map(|roll| &roll.spec.group));
        terminal.warn(format!("EKS cannot be stopped, so its update of {groups} goes on"));
    }
    let (verb, news) = match args {
        Args { abort: true, .. } if is_all_by_eks => {
            ("abort", "Aborted. No Roll that comes after it will begin.")
        }
        Args { pause: true, .. } if is_all_by_eks => ("pause", "Paused, which does not hold EKS's update."),
        Args { abort: true, .. } => (
            "abort",
            "Aborting. Offramp uncordons the old nodes that are left, and removes their replacements.",
        ),
        Args { pause: true, .. } => {
            ("pause", "Paused. Drains that have evicted a pod finish, and the rest waits for --resume.")
        }
        Args { approve: true, .. } => ("approve", "Approved."),
        _ => ("resume", resumed.as_str()),
    };
    if args.consent.dry_run {
        return report(args, &rolls, &format!("This would {verb} it."), terminal);
    }
    if args.abort {
        let draw = |page: &mut Page| draw_all(page, &rolls);
        args.consent.agrees(terminal, &json!({}), draw, &format!("Abort {}?", count(rolls.len(), "roll")))?;
    }
    let user = session.cluster.user_name().await;
    for roll in &mut rolls {
        *roll = session.cluster.change_roll(&roll.name, change(args, roll, user.as_deref())).await?;
    }
    let exit = report(args, &rolls, news, terminal)?;
    let stops = (args.pause || args.abort) && !is_all_by_eks;
    sweeps::act_now(
        session,
        if stops { CommandEffect::StopsWork } else { CommandEffect::NeedsSweep },
        terminal,
    )
    .await;
    Ok(exit)
}

fn change(args: &Args, roll: &Roll, user: Option<&str>) -> Value {
    match args {
        Args { abort: true, .. } => json!({"aborted": true}),
        Args { approve: true, .. } => {
            let number = roll.stage().map(|(number, _)| number);
            json!({"approved": number, "approvedBy": number.map_or(json!({}), |it| json!({it.to_string(): user}))})
        }
        Args { resume: true, .. } if roll.status.halted.is_some() => {
            json!({"paused": false, "resumes": roll.status.resumes.unwrap_or(0).saturating_add(1)})
        }
        _ => json!({"paused": args.pause}),
    }
}
