//! `pause`, `resume` and `teardown`: the switches in the policy.

use anyhow::Result;
use jiff::Unit;
use offramp_core::{Period, SignedDuration, Timestamp, minutes, text::moment};
use offramp_engine::Cluster;
use serde_json::{Value, json};

use super::consent::Consent;
use crate::{
    connection::{
        Connection, FORBIDDEN, Session,
        sweeps::{self, CommandEffect},
    },
    exit::{Exit, Problem},
    terminal::{Line, Page, Terminal, Tone},
};

const LONGEST_TEARDOWN: SignedDuration = minutes(24 * 60);

#[derive(clap::Args)]
pub struct TeardownArgs {
    /// How long it lasts, up to 24h
    #[arg(long = "for", value_name = "DURATION", default_value = "2h", value_parser = length)]
    length: Period,

    /// End it now
    #[arg(long, conflicts_with = "length")]
    end: bool,

    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    connection: Connection,
}

fn length(text: &str) -> Result<Period, String> {
    let period: Period = text.parse()?;
    let sensible = period.0.is_positive() && period.0 <= LONGEST_TEARDOWN;
    sensible
        .then_some(period)
        .ok_or_else(|| "give a time from 1s to 24h; running it again extends it".to_owned())
}

/// Stops all voluntary work, for good or until a time. It never shortens a pause that is on.
pub async fn pause(
    session: &Session,
    consent: &Consent,
    until: Option<Timestamp>,
    note: &str,
    terminal: &Terminal,
) -> Result<Exit> {
    let (name, policy) = (&session.name, session.cluster.policy().await?);
    let needed = !policy.paused && (until.is_none() || until > policy.paused_until);
    let end = until.map_or("`offramp resume`".to_owned(), moment);
    let sentence = match (needed, consent.dry_run) {
        (false, _) => format!("Offramp is already paused in {name}."),
        (_, true) => format!("This would pause Offramp in {name} until {end}."),
        _ => format!(
            "Paused Offramp in {name} until {end}. Replacements, repairs and removals stop where they are, and their \
             nodes stay cordoned; `offramp cancel NODE` undoes one. Offramp still drains nodes for spot interruptions \
             and scale-ins."
        ),
    };
    let change = until.map_or(json!({"paused": true}), |until| json!({"pausedUntil": until}));
    if switch(session, consent, terminal, change, needed, &sentence).await? {
        // Written apart, so that nothing about the note can keep the pause from being stored.
        if let Err(error) = session.cluster.change_policy(json!({"pauseNote": note})).await {
            terminal.warn(format!("your name and reason were not recorded: {error}"));
        }
        sweeps::act_now(session, CommandEffect::StopsWork, terminal).await;
    }
    Ok(Exit::Fine)
}

pub async fn resume(session: &Session, consent: &Consent, terminal: &Terminal) -> Result<()> {
    let (name, needed) = (&session.name, session.cluster.policy().await?.is_paused(Timestamp::now()));
    let sentence = match (needed, consent.dry_run) {
        (false, _) => format!("Offramp as a whole is not paused in {name}."),
        (_, true) => format!("This would resume Offramp in {name}."),
        _ => format!("Resumed Offramp in {name}."),
    };
    let change = json!({"paused": false, "pausedUntil": null, "pauseNote": null});
    if switch(session, consent, terminal, change, needed, &sentence).await? {
        sweeps::act_now(session, CommandEffect::NeedsSweep, terminal).await;
    }
    Ok(())
}

pub async fn teardown(args: TeardownArgs, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    session.require_installed().await?;
    let (name, now) = (&session.name, Timestamp::now().round(Unit::Second)?);
    let (change, needed, sentence) = if args.end {
        let needed = session.cluster.policy().await?.in_teardown(now);
        let sentence = match (needed, args.consent.dry_run) {
            (false, _) => format!("Teardown is not on in {name}."),
            (_, true) => format!("This would end teardown in {name}."),
            _ => format!("Ended teardown in {name}. Drains respect PDBs again."),
        };
        (json!({"teardownUntil": null}), needed, sentence)
    } else {
        let until = now + args.length.0;
        let change = json!({"teardownUntil": until});
        let draw = |page: &mut Page| draw_teardown(page, name, args.length, until);
        let question = format!("Bypass every PDB in {name}?");
        if !args.consent.agrees(terminal, &result(&session, &change), draw, &question)? {
            return Ok(Exit::Fine);
        }
        (
            change,
            true,
            format!("Teardown is on until {}. `offramp teardown --end` ends it sooner.", moment(until)),
        )
    };
    if switch(&session, &args.consent, terminal, change, needed, &sentence).await? {
        sweeps::act_now(&session, CommandEffect::NeedsSweep, terminal).await;
    }
    Ok(Exit::Fine)
}

/// Changes a switch in the policy, and returns whether it did. It does not ask first, since the change is easy to undo.
async fn switch(
    session: &Session,
    consent: &Consent,
    terminal: &Terminal,
    change: Value,
    needed: bool,
    sentence: &str,
) -> Result<bool> {
    let is_to_change = needed && !consent.dry_run;
    if is_to_change {
        session.cluster.change_policy(change.clone()).await.map_err(|error| match error.status {
            FORBIDDEN => {
                Problem::failure(error.message, "ask for a role that may create and patch retirementpolicies")
                    .into()
            }
            _ => anyhow::Error::from(error),
        })?;
    }
    consent.report(terminal, &result(session, &change), |page| {
        page.text(sentence);
    })?;
    Ok(is_to_change)
}

fn result(session: &Session, change: &Value) -> Value {
    let mut result = change.clone();
    result["cluster"] = json!(session.name);
    result
}

fn draw_teardown(page: &mut Page, cluster: &str, length: Period, until: Timestamp) {
    page.heading(format!("Teardown of {cluster}, for {length} (until {})", moment(until)));
    page.hang(
        "  - ",
        Line::toned(Tone::Warning, "Drains delete pods gracefully, past their PDBs. Services can go down."),
    );
    page.hang("  - ", "No replacement, repair or roll starts.");
    page.hang("  - ", "A node is drained only when its group terminates it.");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_teardown_cannot_be_left_on_for_days() {
        assert_eq!(length("24h"), Ok(Period(LONGEST_TEARDOWN)));
        for text in ["0s", "25h", "forever"] {
            assert!(length(text).is_err(), "{text}");
        }
    }
}
