//! `offramp roll`: plans a roll, asks the functions for it, and follows it.

mod args;
mod control;
mod output;
pub mod plan;
mod rollback;
pub mod schedule;

use std::collections::BTreeSet;

use anyhow::Result;
use offramp_core::{
    Period, Timestamp, minutes,
    roll::{Precedence, Roll, RollPhase, RollSpec, precedence},
    text::count,
};
use offramp_engine::Cluster;

pub use self::args::Args;
use self::output::{as_json, draw_all, has_ended, report};
use crate::{
    connection::{Session, follow, sweeps},
    exit::{Exit, Problem},
    terminal::Terminal,
    views::{roll::RollCommentary, unreadable::Unreadable},
};

/// How long a finished Roll is kept. Unlike one from a GitOps sync, it is not created again once deleted.
const KEPT_FOR: Period = Period(minutes(24 * 60));
/// How long a finished staged Roll is kept. After a weekend it must still say why it halted.
const STAGED_KEPT_FOR: Period = Period(minutes(7 * 24 * 60));

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    session.require_installed().await?;
    sweeps::warn_of_silence(&session, terminal).await?;
    let mut open = session.cluster.rolls().await?;
    open.iter().filter_map(Unreadable::roll).for_each(|unreadable| terminal.warn(unreadable.warning()));
    let mut seen = BTreeSet::new();
    let groups: Vec<_> = args.groups.iter().filter(|group| seen.insert(*group)).collect();
    open.sort_by_key(|roll| roll.created_at);
    if args.pause || args.resume || args.abort || args.approve {
        return control::run(&session, &args, &groups, &open, terminal).await;
    }
    if args.rollback {
        return rollback::run(&session, &args, &groups, &open, terminal).await;
    }
    open.retain(|roll| !has_ended(roll));
    let (mut rolls, mut without_roll) = (Vec::new(), Vec::new());
    for group in &groups {
        match open.iter().find(|roll| roll.spec.group == **group) {
            Some(roll) => rolls.push(roll.clone()),
            None => without_roll.push(*group),
        }
    }
    for roll in &rolls {
        reattach(&args, roll)?;
    }
    if !without_roll.is_empty() {
        let spec = |group: &&String| RollSpec {
            group: (*group).clone(),
            all: args.all,
            older_than: args.older_than,
            stages: args.stage.clone(),
            by_zone: args.by_zone,
            ttl_after_finished: Some(if args.stage.is_empty() && !args.in_order {
                KEPT_FOR
            } else {
                STAGED_KEPT_FOR
            }),
            ..RollSpec::default()
        };
        let mut plan = plan::make(&session, without_roll.iter().map(spec).collect(), terminal).await?;
        // Until the Rolls have names, `after` shows their groups.
        let mut before: Option<&String> = None;
        for group in groups.iter().filter(|_| args.in_order) {
            match plan.groups.iter_mut().find(|it| it.spec.group == **group) {
                Some(planned) if !planned.has_work() => continue,
                Some(planned) => planned.spec.after.extend(before.cloned()),
                None => {}
            }
            before = Some(*group);
        }
        let wanted: Vec<_> = plan.groups.iter().filter(|group| group.has_work()).collect();
        if wanted.is_empty() && rolls.is_empty() {
            args.consent.report(terminal, &plan, |page| plan.draw(page))?;
            return Ok(Exit::Fine);
        }
        let question = format!("Roll {} in {}?", count(wanted.len(), "group"), session.name);
        if !wanted.is_empty() && !args.consent.agrees(terminal, &plan, |page| plan.draw(page), &question)? {
            return Ok(Exit::Fine);
        }
        let user = session.cluster.user_name().await;
        for group in wanted {
            let earlier = rolls.iter().filter(|roll| group.spec.after.contains(&roll.spec.group));
            let spec = RollSpec {
                after: earlier.map(|roll| roll.name.clone()).collect(),
                requested_by: user.clone(),
                ..group.spec.clone()
            };
            rolls.push(session.cluster.create_roll(&spec).await?);
        }
    }
    if args.no_wait || args.consent.dry_run {
        return report(&args, &rolls, "Follow it with `offramp roll GROUP` or `offramp status`.", terminal);
    }
    follow_to_end(&session, rolls, terminal).await
}

/// Checks that the roll under way covers the request. Following a narrower one would report a false success.
fn reattach(args: &Args, roll: &Roll) -> Result<(), Problem> {
    let (spec, group) = (&roll.spec, &roll.spec.group);
    if (!args.stage.is_empty() && args.stage != spec.stages) || (args.by_zone && !spec.by_zone) {
        return Err(Problem::failure(
            format!("a roll of {group} with other stages is under way"),
            format!("follow it with `offramp roll {group}`, or end it with --abort, and then start yours"),
        ));
    }
    let covers_age = args.older_than.is_none_or(|asked| spec.older_than.is_some_and(|age| age <= asked));
    if spec.all || (!args.all && covers_age) {
        return Ok(());
    }
    Err(Problem::failure(
        format!("a roll of {group} that replaces fewer instances is under way"),
        format!("follow it with `offramp roll {group}`, or end it with --abort, and then start yours"),
    ))
}

async fn follow_to_end(session: &Session, mut rolls: Vec<Roll>, terminal: &Terminal) -> Result<Exit> {
    let mut commentary = RollCommentary::default();
    let mut page = terminal.page();
    page.text("Following. Ctrl-C only stops that; the same command follows on.").gap();
    let mut all = session.cluster.rolls().await?;
    // A roll whose predecessor has halted goes on only after a person has stepped in.
    let is_stuck = |roll: &Roll, all: &[Roll]| {
        roll.is_stalled()
            && roll.status.started_at.is_none()
            && matches!(precedence(roll, all), Precedence::Stalled(_))
    };
    while !rolls.iter().all(|roll| has_ended(roll) || is_stuck(roll, &all)) {
        rolls.iter().for_each(|roll| commentary.draw_news(&mut page, &roll.into(), Timestamp::now()));
        let news = std::mem::replace(&mut page, terminal.page());
        if !terminal.wants_json() {
            terminal.print(&news)?;
        }
        all = follow::next(terminal, async || session.cluster.rolls().await).await?;
        for roll in rolls.iter_mut().filter(|roll| !has_ended(roll)) {
            let deleted = || {
                Problem::failure(
                    format!("Roll {} was deleted", roll.name),
                    "run the command again for a new one",
                )
            };
            *roll = all.iter().find(|other| other.name == roll.name).ok_or_else(deleted)?.clone();
            if let Some(unreadable) = Unreadable::roll(roll) {
                return Err(Problem::from(unreadable).into());
            }
        }
    }
    terminal.show(&as_json(&rolls), |page| draw_all(page.line(""), &rolls))?;
    Ok(if rolls.iter().all(|roll| roll.status.phase == RollPhase::Succeeded) {
        Exit::Fine
    } else {
        Exit::Finding
    })
}
