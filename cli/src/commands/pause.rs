//! `pause` and `resume`: with a name they make and remove a Pause, and without one they set the policy's switch.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Unit;
use offramp_core::{
    CauseKind, Period, Timestamp,
    policy::pause::{Pause, PauseSpec},
    text::some_of,
};
use offramp_engine::{ApiErrorKind, Cluster};
use serde_json::json;

use super::{consent::Consent, switches::set_paused};
use crate::{
    connection::Connection,
    exit::{Exit, Problem},
    terminal::Terminal,
    views::pause::PauseView,
};

#[derive(clap::Args)]
#[command(
    after_help = "With a NAME, a retirement that has evicted nothing waits, and one that has finishes.\n\
                        Without one, everything stops where it is, even in mid-drain."
)]
pub struct Args {
    /// Make a Pause of this name, which only `offramp resume NAME` or its end lifts
    name: Option<String>,
    /// Why
    #[arg(long, requires = "name")]
    reason: Option<String>,
    /// When it begins, such as 2027-12-23T17:00+01:00
    #[arg(long, value_name = "TIME", requires = "name")]
    from: Option<Timestamp>,
    /// When it ends
    #[arg(long, value_name = "TIME", requires = "name")]
    until: Option<Timestamp>,
    /// How long it lasts, such as 4h
    #[arg(long = "for", value_name = "DURATION", requires = "name", conflicts_with = "until")]
    length: Option<Period>,
    /// Only this group or NodePool; may be repeated
    #[arg(long, requires = "name", value_parser = crate::input::names::bare_pool_name)]
    group: Vec<String>,
    /// Only this cause; may be repeated
    #[arg(long, requires = "name", ignore_case = true, value_parser = causes())]
    cause: Vec<CauseKind>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
pub struct ResumeArgs {
    /// Remove the Pause of this name
    name: Option<String>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    connection: Connection,
}

fn causes() -> impl TypedValueParser<Value = CauseKind> {
    let name_of = |kind: CauseKind| format!("{kind:?}");
    let names = PossibleValuesParser::new(CauseKind::holdable().map(|kind| &*name_of(kind).leak()));
    names.try_map(move |name| {
        CauseKind::holdable().find(|kind| name_of(*kind).eq_ignore_ascii_case(&name)).ok_or(name)
    })
}

pub async fn pause(args: Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    session.require_installed().await?;
    let Some(name) = args.name else { return set_paused(&session, &args.consent, true, terminal).await };
    let now = Timestamp::now().round(Unit::Second)?;
    let from = args.from.unwrap_or(now);
    let until = args.until.or(args.length.map(|length| from.checked_add(length.0)).transpose()?);
    if until.is_some_and(|until| until <= from.max(now)) {
        return Err(Problem::failure("this Pause would be over before it begins", "give a later end").into());
    }
    let by = session.cluster.user_name().await;
    let spec =
        PauseSpec { reason: args.reason, by, from: args.from, until, groups: args.group, causes: args.cause };
    if !args.consent.dry_run {
        session.cluster.create_pause(&name, &spec).await.map_err(|error| match error.kind {
            ApiErrorKind::Conflict => Problem::failure(
                format!("there is a Pause called {name} already"),
                format!("choose another name, or first run `offramp resume {name}`"),
            )
            .into(),
            _ => anyhow::Error::from(error),
        })?;
    }
    let view = PauseView::from(&Pause { name, spec, unreadable: None });
    args.consent.report(terminal, &json!({"cluster": session.name, "pause": view}), |page| {
        view.draw(page, now);
        page.gap().text(if args.consent.dry_run {
            "This would make that Pause."
        } else {
            "Retirements that have evicted a pod finish, and the others wait. Spot interruptions and lifecycle hooks are still handled."
        });
    })?;
    Ok(Exit::Fine)
}

pub async fn resume(args: ResumeArgs, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    session.require_installed().await?;
    let (now, pauses) = (Timestamp::now(), session.cluster.pauses().await);
    let others =
        pauses.iter().flatten().filter(|it| Some(&it.name) != args.name.as_ref() && !it.has_ended(now));
    let others = some_of(others.map(|pause| &pause.name));
    let exit = match &args.name {
        None => set_paused(&session, &args.consent, false, terminal).await?,
        Some(name) if !pauses?.iter().any(|pause| pause.name == *name) => {
            return Err(
                Problem::failure(format!("there is no Pause called {name}"), "see `offramp status`").into()
            );
        }
        Some(name) => {
            if !args.consent.dry_run {
                session.cluster.delete_pause(name).await?;
            }
            let did = if args.consent.dry_run { "This would remove" } else { "Removed" };
            args.consent.report(terminal, &json!({"cluster": session.name, "removed": name}), |page| {
                page.text(format!("{did} the Pause {name}."));
            })?;
            Exit::Fine
        }
    };
    if !others.is_empty() {
        terminal.warn(format!("other Pauses stay: {others}"));
    }
    Ok(exit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_may_be_typed_in_any_case_and_must_be_one_that_can_wait() {
        let command = <Args as clap::Args>::augment_args(clap::Command::new("pause"));
        let parse = |cause: &str| {
            let matches = command.clone().try_get_matches_from(["pause", "freeze", "--cause", cause]).ok()?;
            matches.get_one::<CauseKind>("cause").copied()
        };
        assert_eq!(parse("health"), Some(CauseKind::Health));
        assert_eq!(parse("EMPTY"), Some(CauseKind::Empty));
        assert_eq!((parse("Surplus"), parse("Spot")), (None, None));
    }
}
