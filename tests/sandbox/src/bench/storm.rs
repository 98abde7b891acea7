//! Many spot notices at once, beside drains that are blocked.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use offramp_core::InstanceId;
use offramp_sandbox::{
    Sandbox,
    kubernetes::{ControlPlane, Controllers},
    workloads::App,
};
use serde_json::json;

use super::{
    drainers::{Drainer, Notice, Race, Run},
    drains::{calm_down, fill, show_memory},
    figures::{at_least, at_most, heading, seconds_between, show},
    installed,
    profile::Meter,
};

struct Round {
    floor: Run,
    offramp: Run,
    all_evicting_after: f64,
}

pub async fn storms(nth: Option<&Path>, runs: usize, shrink: usize) -> Result<()> {
    let (nodes, blocked) = (200 / shrink, 50 / shrink);
    heading(&format!(
        "storm: {nodes} spot notices at once, 10 pods each, while {blocked} drains are blocked"
    ));
    let mut rounds = Vec::new();
    for _ in 0..runs {
        // A storm's wake-ups and deferred Events would load the next round, its floor included.
        let s = &installed(Arc::new(ControlPlane::start(Controllers::On).await?)).await?;
        rounds.push(round(s, nodes, blocked).await.inspect_err(|_| println!("{}", s.report()))?);
    }
    let of_each = |figure: fn(&Round) -> f64| rounds.iter().map(figure);
    let begun =
        show("Offramp, every node cordoned and evicting", "s", of_each(|round| round.all_evicting_after));
    let drained = show("Offramp, all drained", "s", of_each(|round| round.offramp.seconds));
    let fastest = show("tight loop, all drained", "s", of_each(|round| round.floor.seconds));
    show("Offramp", "requests", of_each(|round| round.offramp.requests.len() as f64));
    show("tight loop", "requests", of_each(|round| round.floor.requests.len() as f64));
    at_most("seconds until all are evicting", begun, 10.0);
    at_most("times the floor", drained / fastest, 1.3);
    // NTH is spared the blocked drains, each of which would keep one of its workers.
    for drainer in Drainer::offramp_and_floor(nth).into_iter().filter(|it| matches!(it, Drainer::Nth(..))) {
        let s = &installed(Arc::new(ControlPlane::start(Controllers::On).await?)).await?;
        let (race, ids) = (Race::new(s, Notice::Spot)?, fill(s, &App::new("spot"), nodes, 10).await?);
        let _running = race.ready(drainer).await?;
        let run = race.run(drainer, &ids, nodes * 10).await?;
        show(
            drainer.name(),
            &format!("s, with {} of {} pods left", run.pods_left, nodes * 10),
            [run.seconds],
        );
        if drainer.is_tuned_nth() {
            at_least("times faster than tuned NTH", run.seconds / drained, 1.0);
        }
    }
    Ok(())
}

async fn round(s: &Sandbox, nodes: usize, blocked: usize) -> Result<Round> {
    let (race, pinned) = (Race::new(s, Notice::Spot)?, App::new("pinned"));
    let held = fill(s, &pinned, blocked, 1).await?;
    s.add_pdb(pinned.pdb(json!({"minAvailable": blocked})), blocked).await?;
    Race::new(s, Notice::TerminateHook)?.start(Drainer::Offramp, &held).await?;
    for id in &held {
        s.retirement_where(id, "a blocker", |status| status.blocked_since.is_some()).await?;
    }

    let measure = async |drainer, name: &str| {
        let ids = fill(s, &App::new(name), nodes, 10).await?;
        calm_down().await;
        let meter = Meter::start(s);
        let run = race.run(drainer, &ids, nodes * 10).await?;
        ensure!(run.pods_left == 0, "{name} left {} pods", run.pods_left);
        meter.show(s, &format!("{name} in {:.1} s", run.seconds), &run.requests);
        anyhow::Ok((run, ids))
    };
    let (floor, _) = measure(Drainer::TightLoop, "floor").await?;
    let (offramp, ids) = measure(Drainer::Offramp, "spot").await?;
    show_memory(s);
    ensure!(
        s.events.dead_letters().is_empty() && s.wake_ups.dead_letters().is_empty(),
        "a message was dead-lettered"
    );
    Ok(Round { all_evicting_after: all_evicting_after(&offramp, &ids)?, floor, offramp })
}

/// A node is cordoned before its first eviction, so this covers both.
fn all_evicting_after(run: &Run, ids: &[InstanceId]) -> Result<f64> {
    let mut first = BTreeMap::new();
    for request in run.requests.iter().filter(|request| request.code() != 429) {
        if let Some((instance, _)) = request.evicts().and_then(|pod| pod.rsplit_once('-')) {
            first.entry(instance).or_insert(request.at);
        }
    }
    let times: Option<Vec<_>> = ids.iter().map(|id| first.get(id.as_str())).collect();
    let latest = times.and_then(|times| times.into_iter().max()).context("a node had no eviction")?;
    Ok(seconds_between(run.started_at, *latest))
}
