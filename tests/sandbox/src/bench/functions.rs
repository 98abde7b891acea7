//! What the functions cost.

use std::time::{Duration, Instant};

use anyhow::Result;
use offramp_sandbox::{Sandbox, kubernetes::STOP_AFTER_MS, programs, sync::until, workloads::App};
use serde_json::json;

use super::{
    drains::fill,
    figures::{MIB, at_most, heading, show},
    profile::show_calls,
};

const LOOKS: usize = 3;

pub async fn start(s: &Sandbox, runs: usize) -> Result<()> {
    heading("start: from a process's start until it asks for work");
    if programs::package_folder("intake").is_none() {
        println!("    The zips are left out: make package, and set OFFRAMP_FUNCTIONS_DIR=target/lambda");
    }
    for function in s.functions() {
        for _ in 0..runs {
            function.go_cold();
            function.invoke(&json!({"Records": []})).await?;
        }
        let starts = function.usage().starts.into_iter().map(|start| start.as_secs_f64() * 1000.0);
        at_most("milliseconds", show(&function.name(), "ms", starts), 50.0);
        at_most("binary, MiB", function.program.metadata()?.len() as f64 / MIB, 25.0);
        if let Some(package) = programs::package_folder(function.principal.name()) {
            at_most("zip, MiB", package.join("bootstrap.zip").metadata()?.len() as f64 / MIB, 10.0);
        }
    }
    Ok(())
}

/// The opening is measured whole. The rest of the hour is worked out from the next few looks.
pub async fn blocked_hour(s: &Sandbox) -> Result<()> {
    heading("blocked: billed time of a drain that is blocked for an hour");
    let id = &s.add_attached_group("workers", 2).await?[0];
    let app = s.deploy_on(id, App::new("pinned").plainly_evicted(), 1).await?;
    s.add_pdb(app.pdb(json!({"minAvailable": 1})), 1).await?;

    let start = Instant::now();
    s.account.edit(|account| account.terminate_member(id, true))?;
    let after = async |invocations: usize| {
        until("the worker", async || Ok((s.worker.usage().invocations >= invocations).then_some(()))).await?;
        anyhow::Ok((start.elapsed(), s.intake.usage().billed + s.worker.usage().billed))
    };
    let (opened, opening) = after(1).await?;
    let (ended, billed) = after(1 + LOOKS).await?;
    let share = (billed - opening).div_duration_f64(ended - opened);
    let hour = opening + Duration::from_secs(3600).saturating_sub(opened).mul_f64(share);
    show("the opening watch", "s", [opening.as_secs_f64()]);
    show("each later look", "ms", [(billed - opening).as_secs_f64() * 1000.0 / LOOKS as f64]);
    show("between looks", "s", [(ended - opened).as_secs_f64() / LOOKS as f64]);
    at_most("seconds billed in an hour", hour.as_secs_f64(), 180.0);
    Ok(())
}

/// The quantities of the cost in docs/development/benchmarks.md.
pub async fn cost(s: &Sandbox) -> Result<()> {
    let ids = fill(s, &App::new("typical").annotated(STOP_AFTER_MS, "5000"), 50, 20).await?;
    // The first starts the process, and reads what later ones have cached.
    s.sweep().await?;
    heading("cost: a quiet sweep of 50 nodes and 1,000 pods");
    metered(s, async || s.sweep().await.map(drop)).await?;
    heading("cost: a scale-in of a node with 20 pods that take 5 s to stop");
    metered(s, async || {
        s.account.edit(|account| account.terminate_member(&ids[0], true))?;
        s.outcome(&ids[0]).await?;
        s.idle().await
    })
    .await
}

async fn metered(s: &Sandbox, work: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    let usage = || s.functions().map(|function| function.usage());
    let (before, calls, events) = (usage(), s.aws.calls().len(), s.events.sent());
    work().await?;
    for ((function, before), after) in s.functions().iter().zip(before).zip(usage()) {
        let what = format!("{}, invocations: {}", function.name(), after.invocations - before.invocations);
        show(&what, "s billed", [(after.billed - before.billed).as_secs_f64()]);
    }
    show("events", "messages", [(s.events.sent() - events) as f64]);
    show_calls(&s.aws.calls()[calls..]);
    Ok(())
}
