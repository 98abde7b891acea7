//! `offramp drill`: proves an installation in its own account, on a short-lived copy of a group.

mod assumptions;
mod clean_up;
mod copy;
mod names;
mod plan;
mod report;
mod road;
mod scene;
mod template;
mod turn;
mod user_data;
mod workload;

use anyhow::{Context, Result};
use offramp_aws::preflight::Role;
use offramp_core::Period;
use serde_json::json;

use super::consent::Consent;
use crate::{
    connection::{SiteArgs, installation::Installation},
    exit::{Exit, Problem},
    terminal::Terminal,
};
use clean_up::remove_everything;
use plan::DrillPlan;
use report::{DrillReport, Proof};
use road::{Road, StopSignals};
use scene::Ground;

#[derive(clap::Args)]
pub struct Args {
    /// The Auto Scaling group or managed node group to copy. It is not changed
    #[arg(required_unless_present = "clean_up")]
    group: Option<String>,

    /// The test pods' image. Any that runs until it is stopped will do
    #[arg(long, default_value = "public.ecr.aws/eks-distro/kubernetes/pause:3.10")]
    image: String,

    /// How long to wait for each step
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    timeout: Period,

    /// Only remove what a drill that was killed has left
    #[arg(long, conflicts_with_all = ["group", "dry_run"])]
    clean_up: bool,

    #[command(flatten)]
    consent: Consent,

    #[command(flatten)]
    site: SiteArgs,
}

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let site = &args.site.open().await?;
    site.describe().await?;
    let installation = Installation::find(site).await?;
    let sweeper = installation.as_ref().and_then(|found| Some(found.function(Role::Sweeper)?.name.clone()));
    let ground = &Ground { site, cluster: site.cluster(), sweeper };
    let Some(group) = &args.group else { return only_clean_up(ground, terminal).await };
    let installation = installation.ok_or_else(|| {
        Problem::failure(
            format!("Offramp is not deployed for {}", site.name),
            "deploy the stack, then run `offramp doctor`",
        )
    })?;
    let plan = DrillPlan::new(ground, &installation, group).await?;
    let has_leftovers = turn::check(&ground.cluster).await?.is_some() || copy::find(site).await?.is_some();
    if !args.consent.agrees(terminal, &plan, |page| plan.draw(page), "Start the drill?")? {
        return Ok(Exit::Fine);
    }

    let mut road = Road::new(ground, &installation, terminal, StopSignals::catch()?, args.timeout.0);
    turn::take(&ground.cluster).await?;
    let drill = async {
        if has_leftovers {
            terminal.note(terminal.notes().text("Removing what an earlier drill left."));
        }
        remove_everything(ground)
            .await
            .context("cannot make sure that nothing is left of an earlier drill")?;
        let failure = road.travel(&plan.copy, &args.image).await.err();
        terminal.note(terminal.notes().text(
            "Removing the test pods and instances. This can take a few minutes, and Ctrl-C does not stop it.",
        ).gap());
        anyhow::Ok((failure, remove_everything(ground).await))
    };
    let ended = turn::keep(&ground.cluster, drill).await;
    let released = turn::release(&ground.cluster).await;
    let (failure, removed) = ended?;

    let (assumptions, left_behind) =
        (road.evidence.assumptions(), removed.and(released.map_err(Into::into)).err());
    let report = DrillReport {
        release: env!("CARGO_PKG_VERSION"),
        region: site.account.region().to_owned(),
        group: (&plan.group).into(),
        instance_type: plan.copy.instance_type.clone(),
        ok: failure.is_none()
            && left_behind.is_none()
            && assumptions.iter().all(|it| it.result != Proof::DidNotHold),
        hops: road.hops,
        failure,
        assumptions,
        left_behind: left_behind.map(|error| format!("{error:#}").into()),
    };
    terminal.show(&report, |page| report.draw(page))?;
    Ok(if report.ok { Exit::Fine } else { Exit::Finding })
}

async fn only_clean_up(ground: &Ground<'_>, terminal: &Terminal) -> Result<Exit> {
    turn::take(&ground.cluster).await?;
    let removed = turn::keep(&ground.cluster, remove_everything(ground)).await;
    turn::release(&ground.cluster).await?;
    removed?;
    terminal.show(&json!({"ok": true}), |page| {
        page.text("Nothing is left of any drill.");
    })?;
    Ok(Exit::Fine)
}
