//! `--pause`, `--resume`, `--approve` and `--abort`.

use anyhow::Result;
use offramp_core::{
    roll::{Roll, RollPhase},
    text::count,
};
use serde_json::{Value, json};

use super::{
    args::Args,
    output::{draw_all, has_ended, report},
};
use crate::{
    connection::Session,
    exit::{Exit, Problem},
    terminal::{Page, Terminal},
};

/// Pauses, resumes, approves or aborts each group's roll. `all` must be sorted oldest first.
pub(super) async fn run(
    session: &Session,
    args: &Args,
    groups: &[&String],
    all: &[Roll],
    terminal: &Terminal,
) -> Result<Exit> {
    let find = |group: &&String| {
        let mut its = all.iter().filter(|roll| roll.spec.group == **group);
        let halted =
            its.clone().next_back().filter(|roll| args.resume && roll.status.phase == RollPhase::Halted);
        let missing = || Problem::failure(format!("no roll of {group} is under way"), "see `offramp status`");
        its.find(|roll| !has_ended(roll)).or(halted).cloned().ok_or_else(missing)
    };
    let mut rolls = groups.iter().map(find).collect::<Result<Vec<_>, _>>()?;
    if args.approve {
        rolls.retain(|roll| roll.status.phase == RollPhase::AwaitingApproval);
        if rolls.is_empty() {
            return Err(Problem::failure("no stage awaits approval", "see `offramp status`").into());
        }
    }
    let (verb, news) = match args {
        Args { abort: true, .. } => {
            ("abort", "Aborting. The next sweep starts to undo what was done to the instances that are left.")
        }
        Args { pause: true, .. } => {
            ("pause", "Paused. Instances under way finish, and no other starts until --resume.")
        }
        Args { approve: true, .. } => ("approve", "Approved. The next sweep goes on."),
        _ => ("resume", "Resumed. Follow it with `offramp roll GROUP` or `offramp status`."),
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
    report(args, &rolls, news, terminal)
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
