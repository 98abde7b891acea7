//! `offramp roll`: plans a roll, asks the functions for it, and follows it.

pub mod plan;

use std::collections::BTreeSet;

use anyhow::Result;
use offramp_core::{
    Period, Timestamp, minutes,
    roll::{Roll, RollPhase, RollSpec},
    text::count,
};
use offramp_engine::Cluster;
use serde_json::json;

use super::consent::Consent;
use crate::{
    connection::{Connection, Session, follow, sweeps},
    exit::{Exit, Problem},
    terminal::{Page, Terminal},
    views::{
        roll::{Commentary, RollView},
        unreadable::Unreadable,
    },
};

/// How long a finished Roll stays. Nothing would create it again, as a GitOps sync would one of its own.
const KEPT_FOR: Period = Period(minutes(24 * 60));

#[derive(clap::Args)]
#[command(
    after_help = "The functions do the work: leaving changes nothing, and the same command follows on.\n\
                        Exits 0 once every instance is replaced after a clean drain, and 1 if a roll ends otherwise."
)]
pub struct Args {
    /// Auto Scaling groups
    #[arg(value_name = "GROUP", required = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    groups: Vec<String>,

    /// Replace every instance, outdated or not
    #[arg(long, conflicts_with = "control")]
    all: bool,

    /// Also replace instances older than this, such as 14d
    #[arg(long, value_name = "DURATION", conflicts_with_all = ["all", "control"])]
    older_than: Option<Period>,

    /// Start no further instance; those under way finish
    #[arg(long, group = "control")]
    pause: bool,

    /// Go on with a paused roll
    #[arg(long, group = "control")]
    resume: bool,

    /// End the roll, and undo what it did to instances that are still there
    #[arg(long, group = "control")]
    abort: bool,

    /// Return once it is requested
    #[arg(long)]
    no_wait: bool,

    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    session.require_installed().await?;
    sweeps::warn_of_silence(&session, terminal).await?;
    let mut open = session.cluster.rolls().await?;
    open.iter().filter_map(Unreadable::roll).for_each(|unreadable| terminal.warn(unreadable.warning()));
    open.retain(|roll| !roll.is_finished());
    open.sort_by_key(|roll| roll.created_at);
    let (mut rolls, mut without_roll) = (Vec::new(), Vec::new());
    for group in args.groups.iter().collect::<BTreeSet<_>>() {
        match open.iter().find(|roll| roll.spec.group == *group) {
            Some(roll) => rolls.push(roll.clone()),
            None => without_roll.push(group),
        }
    }

    if args.pause || args.resume || args.abort {
        if let Some(group) = without_roll.first() {
            return Err(
                Problem::failure(format!("no roll of {group} is under way"), "see `offramp status`").into()
            );
        }
        return control(&session, &args, rolls, terminal).await;
    }
    for roll in &rolls {
        reattach(&args, roll)?;
    }
    if !without_roll.is_empty() {
        let spec = |group: &&String| RollSpec {
            group: (*group).clone(),
            all: args.all,
            older_than: args.older_than,
            ttl_after_finished: Some(KEPT_FOR),
            ..RollSpec::default()
        };
        let plan = plan::make(&session, without_roll.iter().map(spec).collect(), terminal).await?;
        let wanted: Vec<_> = plan.groups.iter().filter(|group| group.has_work()).collect();
        if wanted.is_empty() && rolls.is_empty() {
            args.consent.report(terminal, &plan, |page| plan.draw(page))?;
            return Ok(Exit::Fine);
        }
        let question = format!("Roll {} in {}?", count(wanted.len(), "group"), session.name);
        if !wanted.is_empty() && !args.consent.agrees(terminal, &plan, |page| plan.draw(page), &question)? {
            return Ok(Exit::Fine);
        }
        for group in wanted {
            rolls.push(session.cluster.create_roll(&group.spec).await?);
        }
    }
    if args.no_wait || args.consent.dry_run {
        return report(&args, &rolls, "Follow it with `offramp roll GROUP` or `offramp status`.", terminal);
    }
    follow_to_end(&session, rolls, terminal).await
}

/// Following a narrower roll would report success for instances that it never replaces.
fn reattach(args: &Args, roll: &Roll) -> Result<(), Problem> {
    let (spec, group) = (&roll.spec, &roll.spec.group);
    let covers_age = args.older_than.is_none_or(|asked| spec.older_than.is_some_and(|age| age <= asked));
    if spec.all || (!args.all && covers_age) {
        return Ok(());
    }
    Err(Problem::failure(
        format!("a roll of {group} that replaces fewer instances is under way"),
        format!("follow it with `offramp roll {group}`, or end it with --abort, and then start yours"),
    ))
}

async fn control(session: &Session, args: &Args, mut rolls: Vec<Roll>, terminal: &Terminal) -> Result<Exit> {
    let (verb, news) = match (args.abort, args.pause) {
        (true, _) => {
            ("abort", "Aborting. The next sweep starts to undo what was done to the instances that are left.")
        }
        (_, true) => ("pause", "Paused. Instances under way finish, and no other starts until --resume."),
        _ => ("resume", "Resumed. Follow it with `offramp roll GROUP` or `offramp status`."),
    };
    if args.consent.dry_run {
        return report(args, &rolls, &format!("This would {verb} it."), terminal);
    }
    if args.abort {
        let draw = |page: &mut Page| draw_all(page, &rolls);
        args.consent.agrees(terminal, &json!({}), draw, &format!("Abort {}?", count(rolls.len(), "roll")))?;
    }
    for roll in &mut rolls {
        let (cluster, name) = (&session.cluster, &roll.name);
        *roll = if args.abort {
            cluster.abort_roll(name).await?
        } else {
            cluster.pause_roll(name, args.pause).await?
        };
    }
    report(args, &rolls, news, terminal)
}

fn report(args: &Args, rolls: &[Roll], news: &str, terminal: &Terminal) -> Result<Exit> {
    args.consent.report(terminal, &as_json(rolls), |page| {
        draw_all(page, rolls);
        page.gap().text(news);
    })?;
    Ok(Exit::Fine)
}

fn as_json(rolls: &[Roll]) -> serde_json::Value {
    json!({"rolls": rolls.iter().map(RollView::from).collect::<Vec<_>>()})
}

fn draw_all(page: &mut Page, rolls: &[Roll]) {
    rolls.iter().for_each(|roll| RollView::from(roll).draw(page.gap(), Timestamp::now()));
}

async fn follow_to_end(session: &Session, mut rolls: Vec<Roll>, terminal: &Terminal) -> Result<Exit> {
    let mut commentary = Commentary::default();
    let mut page = terminal.page();
    page.text("Following. Ctrl-C only stops that; the same command follows on.").gap();
    while !rolls.iter().all(Roll::is_finished) {
        rolls.iter().for_each(|roll| commentary.draw_news(&mut page, &roll.into(), Timestamp::now()));
        let news = std::mem::replace(&mut page, terminal.page());
        if !terminal.wants_json() {
            terminal.print(&news)?;
        }
        let latest = follow::next(terminal, async || session.cluster.rolls().await).await?;
        for roll in rolls.iter_mut().filter(|roll| !roll.is_finished()) {
            let deleted = || {
                Problem::failure(
                    format!("Roll {} was deleted", roll.name),
                    "run the command again for a new one",
                )
            };
            *roll = latest.iter().find(|other| other.name == roll.name).ok_or_else(deleted)?.clone();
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
