//! Waits for Rolls, and prints their progress.

use anyhow::Result;
use offramp_core::{
    Timestamp,
    roll::{Precedence, Roll, RollPhase, precedence},
};
use offramp_engine::Cluster;

use super::{
    command::RollCommand,
    output::{as_json, draw_all, has_ended, how_to_follow, report},
};
use crate::{
    connection::{
        Session, follow,
        sweeps::{self, CommandEffect},
    },
    exit::{Exit, Problem},
    terminal::Terminal,
    views::{roll::RollCommentary, unreadable::Unreadable},
};

/// Follows the Rolls, or says how to if the command is not to wait.
pub async fn as_asked(command: RollCommand<'_>, rolls: Vec<Roll>) -> Result<Exit> {
    let RollCommand { session, args, terminal, .. } = command;
    if args.no_wait || args.consent.dry_run {
        return report(args, &rolls, &how_to_follow(&rolls), terminal);
    }
    follow_to_end(session, rolls, terminal).await
}

/// Waits until these aborted Rolls have ended, as a pool's next Roll is refused until then. Returns all Rolls.
pub async fn until_aborted(command: RollCommand<'_>, aborted: &[&Roll]) -> Result<Vec<Roll>> {
    let RollCommand { session, terminal, .. } = command;
    let is_one = |roll: &&Roll| aborted.iter().any(|it| it.name == roll.name);
    let mut all = session.cluster.rolls().await?;
    if !aborted.is_empty() {
        sweeps::act_now(session, CommandEffect::StopsWork, terminal).await;
        terminal.note(terminal.notes().text("Waiting for the aborted roll to end."));
    }
    while !all.iter().filter(is_one).all(has_ended) {
        all = follow::next(terminal, async || session.cluster.rolls().await).await?;
    }
    for ended in all.iter().filter(is_one) {
        let news =
            format!("Roll {} has ended, and the old nodes that it had left are back in use.", ended.name);
        terminal.note(terminal.notes().text(news));
    }
    Ok(all)
}

async fn follow_to_end(session: &Session, mut rolls: Vec<Roll>, terminal: &Terminal) -> Result<Exit> {
    let mut commentary = RollCommentary::default();
    let mut page = terminal.page();
    page.text(format!("Ctrl-C only stops the output. {}", how_to_follow(&rolls))).gap();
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
