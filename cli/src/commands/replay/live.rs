//! `offramp replay --live`: intake's first reconcile, run here against a real cluster and account.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use offramp_core::{
    InstanceId,
    aws::{
        notice::{self, Notice, Parsed},
        ownership::Scope,
    },
    seconds,
};
use offramp_engine::{Clock, Cloud, Cluster, Disposition, Engine, Parts, Rehearsal, Shadow};
use serde::Serialize;
use serde_json::json;

use crate::{
    connection::{Credentials, Site, installation::Installation},
    exit::{Exit, Problem},
    input::{events::InputEvent, names::cluster_name},
    terminal::{Line, Page, Terminal, Tone},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Against a real cluster")]
#[group(id = "live-options", requires = "live", args = ["yes", "cluster", "wake_queue_url", "region", "profile"])]
pub struct Args {
    /// Plan against your own cluster and account, changing nothing without --yes
    #[arg(long, requires = "cluster", conflicts_with_all = ["list", "policy", "snapshot"])]
    pub live: bool,
    /// Carry the plan out, and hand the rest to the deployed worker
    #[arg(short, long)]
    yes: bool,
    /// The EKS cluster
    #[arg(long, value_name = "NAME", value_parser = cluster_name)]
    cluster: Option<String>,
    /// The stack's wake queue [default: found through the deployed functions]
    #[arg(long, value_name = "URL")]
    wake_queue_url: Option<String>,
    #[command(flatten)]
    credentials: Credentials,
}

/// What came, or would come, of one notice or of an event that holds none.
#[derive(Default, Serialize)]
struct LiveReport {
    event: String,
    instance: Option<InstanceId>,
    result: Taken,
    reason: Option<String>,
    steps: Vec<String>,
    /// The writes that only `--yes` lets through.
    withheld: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Taken {
    #[serde(rename = "taken")]
    Yes,
    Deferred,
    #[default]
    Ignored,
    Failed,
}

pub async fn run(args: Args, events: Vec<InputEvent>, terminal: &Terminal) -> Result<Exit> {
    // Every event is read before any is acted on.
    let parsed = events.iter().map(|event| {
        notice::parse(&event.body, Timestamp::now()).map_err(|error| {
            Problem::misuse(format!("{}: {error}", event.label), "correct the event, or leave it out")
        })
    });
    let parsed = parsed.collect::<Result<Vec<_>, _>>()?;
    let site = Site::open(args.cluster.unwrap_or_default(), args.credentials).await?;
    site.describe().await?;
    let found = Installation::find(&site).await.unwrap_or_else(|error| {
        terminal
            .warn(format!("using the default tag and hook names, as the stack's could not be read: {error}"));
        None
    });
    let scope = found.as_ref().map_or_else(|| Scope::of(&site.name), |found| found.scope.clone());
    let mut cloud = site.cloud();
    if args.yes {
        cloud = cloud.with_wake_queue(&wake_queue(args.wake_queue_url, found)?);
    }
    let live = Live { cluster: Arc::new(site.cluster()), cloud: Arc::new(cloud), scope, acts: args.yes };
    let mut reports = Vec::new();
    for (event, parsed) in events.into_iter().zip(parsed) {
        let reason = match parsed {
            Parsed::Notices(notices) => {
                for notice in notices {
                    reports.push(LiveReport { event: event.label.clone(), ..live.take(notice).await });
                }
                continue;
            }
            Parsed::Canary => "a canary".to_owned(),
            Parsed::Irrelevant(reason) => reason,
        };
        reports.push(LiveReport { event: event.label, reason: Some(reason), ..LiveReport::default() });
    }
    let result = json!({"cluster": site.name, "dryRun": !args.yes, "notices": reports});
    terminal.show(&result, |page| draw(page, &reports, args.yes))?;
    let is_fine = reports.iter().all(|report| matches!(report.result, Taken::Yes | Taken::Ignored));
    Ok(if is_fine { Exit::Fine } else { Exit::Finding })
}

/// Returns the URL of the worker's queue. Without a worker, a node would stay cordoned and its hook would expire.
fn wake_queue(given: Option<String>, found: Option<Installation>) -> Result<String, Problem> {
    if found.as_ref().is_some_and(|found| found.shadow) {
        let cause = "nothing was changed: Offramp runs in shadow mode, so no worker would finish the work";
        return Err(Problem::failure(cause, "leave out --yes, or deploy with Shadow=false"));
    }
    given.or(found.map(|found| found.wake_queue_url)).ok_or_else(|| {
        let cause = "nothing was changed: no worker was found that would finish the work";
        Problem::failure(cause, "deploy Offramp for this cluster, or give --wake-queue-url")
    })
}

struct Live {
    cluster: Arc<dyn Cluster>,
    cloud: Arc<dyn Cloud>,
    scope: Scope,
    acts: bool,
}

impl Live {
    async fn take(&self, notice: Notice) -> LiveReport {
        let (mut cluster, mut cloud) = (self.cluster.clone(), self.cloud.clone());
        let shadow = (!self.acts).then(|| Shadow::over(cluster.clone(), cloud.clone()));
        if let Some(shadow) = &shadow {
            (cluster, cloud) = (shadow.clone(), shadow.clone());
        }
        let (steps, now, instance) =
            (Arc::new(Rehearsal::default()), Timestamp::now(), Some(notice.instance.clone()));
        let identity = format!("cli-{:x}-{:x}", std::process::id(), now.as_nanosecond());
        let (observer, scope) = (steps.clone(), self.scope.clone());
        let engine = Engine::new(Parts { cluster, cloud, observer, scope, clock: Clock::System, identity });
        let (result, reason) = match engine.take_notice(notice, now + seconds(30)).await {
            Ok(Disposition::Taken) => (Taken::Yes, None),
            Ok(Disposition::Deferred(reason)) => (Taken::Deferred, Some(reason)),
            Ok(Disposition::Ignored(reason) | Disposition::Unprotected(reason)) => {
                (Taken::Ignored, Some(reason))
            }
            Err(error) => (Taken::Failed, Some(error.message)),
        };
        let steps = steps.steps();
        let withheld = shadow.map(|shadow| shadow.withheld()).unwrap_or_default();
        LiveReport { event: String::new(), instance, result, reason, steps, withheld }
    }
}

fn draw(page: &mut Page, reports: &[LiveReport], acted: bool) {
    let label = |tone, word: &str| Line::toned(tone, format!("  {word:<10}"));
    for report in reports {
        page.heading(
            report.instance.as_ref().map_or(report.event.clone(), |id| format!("{id} ({})", report.event)),
        );
        if let Some(reason) = &report.reason {
            let heading = match report.result {
                Taken::Ignored => label(Tone::Faint, "ignored"),
                Taken::Deferred => label(Tone::Bad, "deferred"),
                Taken::Yes | Taken::Failed => label(Tone::Bad, "failed"),
            };
            page.hang(heading, reason);
        }
        for step in report.steps.iter().filter(|_| acted) {
            page.hang(label(Tone::Good, "done"), step);
        }
        for write in &report.withheld {
            page.hang(label(Tone::Accent, "would"), write);
        }
    }
    let has_work = reports.iter().any(|report| matches!(report.result, Taken::Yes | Taken::Deferred));
    page.gap().text(match (acted, has_work) {
        (true, true) => "The functions carry on from here. Follow them with `offramp status --watch`.",
        (false, true) => "Nothing was changed. Add --yes to go ahead.",
        (_, false) => "Nothing was taken up.",
    });
}
