//! `offramp cancel`.

use anyhow::Result;
use offramp_core::{
    CauseKind,
    record::{Outcome, RetirementStatus},
};
use serde_json::json;

use super::consent::Consent;
use crate::{
    connection::{
        Connection, request_time,
        sweeps::{self, CommandEffect},
    },
    exit::{Exit, Problem},
    terminal::{Line, Terminal},
    views::record::has_new_request,
};

#[derive(clap::Args)]
pub struct Args {
    /// A node's name, the part of it before the first dot, or an instance id
    #[arg(value_name = "NODE|INSTANCE")]
    target: String,

    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    let target = session.readable_target(&args.target).await?;
    session.require_known(&target).await?;
    let (name, dry_run) = (target.name(), args.consent.dry_run);
    let open = target.record.as_ref().filter(|record| {
        has_new_request(record)
            || !record.status.is_finished()
            || record.status.outcome == Some(Outcome::LeftCordoned)
    });
    if let Some(record) = open {
        if let Some(why) = too_late(&record.status) {
            return Err(Problem::failure(
                format!("{name} cannot be kept: {why}"),
                format!("see `offramp explain {name}`"),
            )
            .into());
        }
        if !dry_run {
            sweeps::warn_of_silence(&session, terminal).await?;
            session.cluster.cancel_retirement(&record.instance, request_time()?).await?;
        }
    }
    let result =
        json!({"instance": target.instance, "node": target.node_name(), "cancelled": open.is_some()});
    args.consent.report(terminal, &result, |page| {
        page.text(match (open, dry_run) {
            (None, _) => Line::from(format!("{name} is not being retired.")),
            (_, true) => format!("This would cancel the retirement of {name}.").into(),
            _ => format!(
                "Cancelling the retirement of {name}. Offramp uncordons it, unless its instance is terminated first. \
                 It drains and removes any replacement, so pods that went there move once more."
            )
            .into(),
        });
    })?;
    if open.is_some() && !dry_run {
        sweeps::act_now(&session, CommandEffect::NeedsSweep, terminal).await;
    }
    Ok(Exit::Fine)
}

pub fn too_late(status: &RetirementStatus) -> Option<String> {
    if status.is_finished() {
        return None;
    }
    let involuntary = status.causes.iter().find(|cause| cause.kind.is_involuntary());
    let terminating =
        status.termination.as_ref().map(|_| "its instance is already being terminated".to_owned());
    let unused = "it was launched to replace a node that has stayed, so its group has one instance too many";
    terminating
        .or(involuntary.map(|cause| format!("its instance goes whatever Offramp does ({cause})")))
        .or(status.has(CauseKind::Surplus).then(|| unused.to_owned()))
}
