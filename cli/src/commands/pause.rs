//! `pause` and `resume`: with a name they make and remove a Pause, and without one they set the policy's switch.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Unit;
use offramp_core::{
    CauseKind, Period, Timestamp,
    policy::pause::{Pause, PauseSpec},
    text::{clip, moment, user},
};
use offramp_engine::{ApiErrorKind, Cluster};
use serde_json::json;

use super::{consent::Consent, switches};
use crate::{
    connection::{
        Connection, Session, known_pools,
        sweeps::{self, CommandEffect},
    },
    exit::{Exit, Problem},
    input::names::{bare_pool_name, new_object_name, unknown_name},
    terminal::Terminal,
    views::pause::PauseView,
};

#[derive(clap::Args)]
#[command(after_help = "Stop everything now, even drains that are half done:
  offramp pause --reason 'checkout is down'
  offramp resume

Or give a NAME to plan a freeze, in which drains that have evicted a pod still finish:
  offramp pause sale --from 2027-11-26T00:00Z --for 4d --group web
  offramp resume sale

Either way, Offramp still drains nodes for spot interruptions and scale-ins.")]
pub struct Args {
    /// Plan a freeze of this name, as a Pause resource. Without a name, everything stops now
    #[arg(value_parser = new_object_name)]
    name: Option<String>,
    /// Why; `offramp status` shows it with your name
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// End it by itself at this time, such as 2027-12-23T17:00+01:00
    #[arg(long, value_name = "TIME")]
    until: Option<Timestamp>,
    /// End it by itself after this long, such as 4h
    #[arg(long = "for", value_name = "DURATION", conflicts_with = "until")]
    length: Option<Period>,
    /// Begin the freeze at this time; needs a NAME
    #[arg(long, value_name = "TIME", requires = "name")]
    from: Option<Timestamp>,
    /// Freeze only this group or NodePool; may be repeated, and needs a NAME
    #[arg(long, requires = "name", value_parser = bare_pool_name)]
    group: Vec<String>,
    /// Freeze only retirements for this cause; may be repeated, and needs a NAME
    #[arg(long, requires = "name", ignore_case = true, value_parser = causes())]
    cause: Vec<CauseKind>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
pub struct ResumeArgs {
    /// End the freeze of this name. Without a name, it undoes a plain `offramp pause`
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
    let now = Timestamp::now().round(Unit::Second)?;
    let from = args.from.unwrap_or(now);
    let until = args.until.or(args.length.map(|length| from.checked_add(length.0)).transpose()?);
    if until.is_some_and(|until| until <= from.max(now)) {
        return Err(Problem::failure("this pause would be over before it begins", "give a later end").into());
    }
    let by = session.cluster.user_name().await;
    let reason = args.reason.map(|reason| clip(&reason, 300));
    let Some(name) = args.name else {
        let why = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
        let note = format!("by {} at {}{why}", clip(user(by.as_deref()), 300), moment(now));
        return switches::pause(&session, &args.consent, until, &note, terminal).await;
    };
    for group in &args.group {
        known_pools::require_bare_name(&session, group).await?;
    }
    let spec = PauseSpec { reason, by, from: args.from, until, groups: args.group, causes: args.cause };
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
            "Drains that have evicted a pod finish; `offramp pause` with no name stops those too. Offramp still drains \
             nodes for spot interruptions and scale-ins."
        });
    })?;
    if !args.consent.dry_run && from <= now {
        sweeps::act_now(&session, CommandEffect::StopsWork, terminal).await;
    }
    Ok(Exit::Fine)
}

pub async fn resume(args: ResumeArgs, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    session.require_installed().await?;
    match &args.name {
        None => switches::resume(&session, &args.consent, terminal).await?,
        Some(name) => remove(&session, name, &args.consent, terminal).await?,
    }
    other_pauses(&session, args.name.as_deref()).await.into_iter().for_each(|it| terminal.warn(it));
    Ok(Exit::Fine)
}

async fn remove(session: &Session, name: &str, consent: &Consent, terminal: &Terminal) -> Result<()> {
    let names = Vec::from_iter(session.cluster.pauses().await?.into_iter().map(|pause| pause.name));
    if !names.iter().any(|known| known == name) {
        let fix = "see `offramp status`. For a paused roll, run `offramp roll GROUP --resume`";
        return Err(unknown_name(&format!("there is no Pause called {name}"), name, names, fix).into());
    }
    if !consent.dry_run {
        session.cluster.delete_pause(name).await?;
    }
    let did = if consent.dry_run { "This would remove" } else { "Removed" };
    consent.report(terminal, &json!({"cluster": session.name, "removed": name}), |page| {
        page.text(format!("{did} the Pause {name}."));
    })?;
    if !consent.dry_run {
        sweeps::act_now(session, CommandEffect::NeedsSweep, terminal).await;
    }
    Ok(())
}

/// Names each pause but the one that was lifted, with the command that lifts it, as far as the caller can read them.
async fn other_pauses(session: &Session, lifted: Option<&str>) -> Vec<String> {
    let (cluster, now) = (&session.cluster, Timestamp::now());
    let (policy, pauses, rolls) = futures::join!(cluster.policy(), cluster.pauses(), cluster.rolls());
    let whole = (lifted.is_some() && policy.is_ok_and(|policy| policy.is_paused(now)))
        .then(|| "Offramp as a whole is still paused; `offramp resume` ends that".to_owned());
    let pauses = pauses.iter().flatten().filter(|it| Some(&*it.name) != lifted && !it.has_ended(now));
    let pauses =
        pauses.map(|Pause { name, .. }| format!("the Pause {name} stays; `offramp resume {name}` ends it"));
    let rolls = rolls.iter().flatten().filter(|roll| roll.spec.paused && !roll.is_finished());
    let rolls = rolls
        .map(|it| format!("the roll {} is still paused; `{} --resume` ends that", it.name, it.command()));
    whole.into_iter().chain(pauses).chain(rolls).collect()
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
