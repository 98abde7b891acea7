//! How soon each command takes effect, from the start of its process. One sweep runs first, and no other is scheduled.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use offramp_core::{InstanceId, record::blocker::Reason};
use offramp_sandbox::{
    Sandbox,
    sync::{PATIENCE, until},
    workloads::App,
};
use serde_json::json;

use super::{
    figures::{at_most, heading, show},
    roll::ROLLS,
};

const HOLD: &str = "hold.offramp/bench";
/// How often an effect is looked for. `until` looks ever more rarely, which would add to the figures.
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// The seconds that each command took, in the order of their first runs.
struct Waits<'a> {
    s: &'a Sandbox,
    rows: Vec<(&'static str, Vec<f64>)>,
}

impl Waits<'_> {
    async fn time(
        &mut self,
        row: &'static str,
        command: &str,
        has_effect: impl AsyncFn() -> Result<bool>,
    ) -> Result<()> {
        ensure!(!has_effect().await?, "{row}: it has happened already");
        let start = Instant::now();
        let effect = async {
            while !has_effect().await? {
                ensure!(start.elapsed() < PATIENCE, "{row}: nothing happened");
                tokio::time::sleep(LOOK_EVERY).await;
            }
            Ok(start.elapsed().as_secs_f64())
        };
        let (_, seconds) = tokio::try_join!(async { self.s.offramp(command).await?.exiting(0) }, effect)?;
        match self.rows.iter_mut().find(|(known, _)| *known == row) {
            Some((_, all)) => all.push(seconds),
            None => self.rows.push((row, vec![seconds])),
        }
        Ok(())
    }
}

async fn waits_for(s: &Sandbox, id: &InstanceId, reason: Reason) -> Result<bool> {
    Ok(s.retirement(id).await?.is_some_and(|status| status.blockers.iter().any(|it| it.reason == reason)))
}

async fn until_true(what: &str, look: impl AsyncFn() -> Result<bool>) -> Result<()> {
    until(what, async || Ok(look().await?.then_some(()))).await
}

/// Keeps the instance from being terminated, or lets it go.
async fn hold(s: &Sandbox, id: &InstanceId, step: Option<&str>) -> Result<()> {
    let patch = json!({"metadata": {"annotations": {HOLD: step}}});
    s.api.patch(&format!("/api/v1/nodes/{}", s.node_name(id)), patch).await.map(drop)
}

pub async fn run(s: &Sandbox, runs: usize) -> Result<()> {
    heading("commands: from the start of the process until its effect, with no scheduled sweep");
    let mut waits = Waits { s, rows: Vec::new() };
    s.set_policy(json!({"budget": {"nodes": "100%"}})).await?;
    for run in 0..runs {
        let group = format!("steered-{run}");
        s.set_policy(json!({"overrides": [{"groups": [group], "budget": {"nodes": 1}}]})).await?;
        let ids = s.add_attached_group(&group, 2).await?;
        s.deploy_on(&ids[0], App::new(&group), 1).await?;
        s.sweep().await?;
        steer_a_retirement(&mut waits, &group, &ids[0]).await?;
        steer_a_roll(&mut waits, &group, &ids).await?;
    }
    let medians = waits.rows.into_iter().map(|(row, seconds)| show(row, "s", seconds));
    at_most("seconds, for the slowest command", medians.fold(0.0, f64::max), 2.0);
    Ok(())
}

async fn steer_a_retirement(waits: &mut Waits<'_>, group: &str, id: &InstanceId) -> Result<()> {
    let s = waits.s;
    let (is_held, is_paused) =
        (async || waits_for(s, id, Reason::Held).await, async || waits_for(s, id, Reason::Paused).await);
    hold(s, id, Some("terminate")).await?;
    let has_grown = async || Ok(s.capacity(group).0 > 2);
    waits
        .time("retire, until the group is raised", &format!("retire {id} --yes --no-wait"), has_grown)
        .await?;
    until_true("the drain's end", is_held).await?;
    waits.time("pause, until a drain has stopped", "pause", is_paused).await?;
    waits.time("resume, until it goes on", "resume", async || Ok(!is_paused().await?)).await?;
    let is_uncordoned = async || Ok(s.node(id).await?["spec"]["unschedulable"] != true);
    waits.time("cancel, until the node is uncordoned", &format!("cancel {id}"), is_uncordoned).await?;
    hold(s, id, None).await?;
    until_true("the replacement to go", async || Ok(s.capacity(group).0 == 2)).await?;
    s.idle().await
}

async fn steer_a_roll(waits: &mut Waits<'_>, group: &str, ids: &[InstanceId]) -> Result<()> {
    let s = waits.s;
    let (has_grown, roll) =
        (async || Ok(s.capacity(group).0 > 2), |flags: &str| format!("roll {group} {flags}"));
    let is_in = async |phase: &str| {
        Ok(s.api
            .list(ROLLS)
            .await?
            .iter()
            .any(|it| it["spec"]["group"] == group && it["status"]["phase"] == phase))
    };
    s.account.edit(|account| account.publish_template_version(group));
    let start = roll("--stage 1,approve --yes --no-wait");
    waits.time("roll, until the group is raised", &start, has_grown).await?;
    until_true("the first stage's end", async || Ok(is_in("AwaitingApproval").await? && !has_grown().await?))
        .await?;

    let id = ids.iter().find(|id| s.is_running(id)).context("the first stage took both nodes")?;
    let is_paused = async || waits_for(s, id, Reason::Paused).await;
    hold(s, id, Some("drain")).await?;
    waits.time("roll --approve, until the group is raised", &roll("--approve"), has_grown).await?;
    until_true("the replacement", async || waits_for(s, id, Reason::Held).await).await?;
    waits.time("roll --pause, until its retirement waits", &roll("--pause"), is_paused).await?;
    waits
        .time("roll --resume, until it goes on", &roll("--resume"), async || Ok(!is_paused().await?))
        .await?;
    let is_undone = async || Ok(s.retirement(id).await?.is_some_and(|status| status.is_finished()));
    waits.time("roll --abort, until its retirement is undone", &roll("--abort --yes"), is_undone).await?;
    hold(s, id, None).await?;
    until_true("the roll's end", async || Ok(is_in("Aborted").await? && !has_grown().await?)).await?;
    s.idle().await?;

    let rollback = roll("--rollback --yes --no-wait");
    waits.time("roll --rollback, until the group is raised", &rollback, has_grown).await?;
    until_true("the way back", async || is_in("Succeeded").await).await?;
    s.idle().await
}
