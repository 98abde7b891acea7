//! `pause`, `resume` and `teardown`: the switches in the policy.

use anyhow::Result;
use jiff::Unit;
use offramp_core::{Period, SignedDuration, Timestamp, minutes, text::moment};
use offramp_engine::Cluster;
use serde_json::{Value, json};

use super::consent::Consent;
use crate::{
    connection::{Connection, FORBIDDEN, Session},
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

pub async fn set_paused(
    session: &Session,
    consent: &Consent,
    paused: bool,
    terminal: &Terminal,
) -> Result<Exit> {
    let name = &session.name;
    let needed = session.cluster.policy().await?.paused != paused;
    let sentence = match (paused, needed, consent.dry_run) {
        (true, false, _) => format!("Offramp is already paused in {name}."),
        (false, false, _) => format!("Offramp is not paused in {name}."),
        (true, _, true) => format!("This would pause Offramp in {name}."),
        (false, _, true) => format!("This would resume Offramp in {name}."),
        (true, ..) => format!(
            "Paused Offramp in {name}. It starts no replacement, repair or removal until `offramp resume`. \
             Those under way stop where they are, cordon and all; `offramp cancel NODE` undoes one. \
             Spot interruptions and lifecycle hooks are still handled."
        ),
        (false, ..) => format!("Resumed Offramp in {name}. The next sweep starts what has been waiting."),
    };
    switch(session, consent, terminal, json!({"paused": paused}), needed, &sentence).await
}

pub async fn teardown(args: TeardownArgs, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    session.require_installed().await?;
    let (name, now) = (&session.name, Timestamp::now().round(Unit::Second)?);
    if args.end {
        let needed = session.cluster.policy().await?.in_teardown(now);
        let sentence = match (needed, args.consent.dry_run) {
            (false, _) => format!("Teardown is not on in {name}."),
            (_, true) => format!("This would end teardown in {name}."),
            _ => format!("Ended teardown in {name}. Drains respect PDBs again."),
        };
        return switch(&session, &args.consent, terminal, json!({"teardownUntil": null}), needed, &sentence)
            .await;
    }
    let until = now + args.length.0;
    let change = json!({"teardownUntil": until});
    let draw = |page: &mut Page| draw_teardown(page, name, args.length, until);
    if !args.consent.agrees(
        terminal,
        &result(&session, &change),
        draw,
        &format!("Bypass every PDB in {name}?"),
    )? {
        return Ok(Exit::Fine);
    }
    let sentence =
        format!("Teardown is on until {}. `offramp teardown --end` ends it sooner.", moment(until));
    switch(&session, &args.consent, terminal, change, true, &sentence).await
}

/// Changes a switch in the policy. It does not ask first, since the change is easy to undo.
async fn switch(
    session: &Session,
    consent: &Consent,
    terminal: &Terminal,
    change: Value,
    needed: bool,
    sentence: &str,
) -> Result<Exit> {
    if needed && !consent.dry_run {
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
    Ok(Exit::Fine)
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
    page.hang("  - ", "Nothing is drained until its group lets the instance go.");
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
