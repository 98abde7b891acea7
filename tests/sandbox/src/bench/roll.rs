//! A roll of one group, beside a tight loop that does the same.

use std::{
    collections::BTreeSet,
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use offramp_core::{InstanceId, Timestamp, aws::InstanceState, seconds};
use offramp_sandbox::{
    Sandbox,
    identity::CLUSTER,
    kubernetes::READY_AFTER_MS,
    sync::{lock, until},
    workloads::{App, DEPLOYMENTS, PODS, is_ready},
};
use offramp_sim::account::ScalingGroup;
use serde_json::{Value, json};

use super::{
    drainers::{Drainer, Notice, Race},
    figures::{at_most, heading, seconds_between, show},
    profile::show_calls,
};

pub const ROLLS: &str = "/apis/offramp.internal/v1/rolls";
const BUDGET: usize = 5;
const PODS_A_NODE: usize = 2;
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

pub fn roll_of(group: &str) -> Value {
    json!({"apiVersion": "offramp.internal/v1", "kind": "Roll", "metadata": {"name": group}, "spec": {"group": group}})
}

async fn with_workload(s: &Sandbox, group: ScalingGroup) -> Result<Vec<InstanceId>> {
    let name = group.group.name.clone();
    let ids = s.add_group(group).await?;
    let app = App::new(&name).only_in(&name).annotated(READY_AFTER_MS, "1000");
    s.api.create(app.deployment(ids.len() * PODS_A_NODE)).await?;
    s.ready_pods(&name, ids.len() * PODS_A_NODE).await?;
    Ok(ids)
}

fn is_terminated(s: &Sandbox, id: &InstanceId) -> bool {
    s.account.read(|account| account.machines[id].instance.state == InstanceState::Terminated)
}

pub async fn run(s: &Sandbox, shrink: usize) -> Result<()> {
    let nodes = (50 / shrink).max(BUDGET) as u32;
    heading(&format!("roll: {nodes} nodes, budget {BUDGET}, nodes Ready after 10 s, pods after 1 s"));
    s.account.edit(|account| {
        account.timings.boot = seconds(10) - account.timings.pending - account.timings.reaction
    });
    let unmanaged =
        ScalingGroup::plain("floor", nodes).tagged(&format!("kubernetes.io/cluster/{CLUSTER}"), "owned");
    let floor = tight_loop(s, &with_workload(s, unmanaged.limited(0, nodes * 2)).await?).await?;
    s.api.delete(DEPLOYMENTS).await?;

    let old =
        with_workload(s, ScalingGroup::attached("rolled", CLUSTER, nodes).limited(0, nodes * 2)).await?;
    s.set_policy(json!({"budget": {"nodes": BUDGET}})).await?;
    s.account.edit(|account| account.publish_template_version("rolled"));
    s.api.create(roll_of("rolled")).await?;
    let (start, calls) = (Instant::now(), s.aws.calls().len());
    let is_done = || old.iter().all(|id| is_terminated(s, id));
    for sweep in 1..=20 {
        s.sweep().await?;
        until("the next sweep", async || {
            Ok((is_done() || start.elapsed() >= SWEEP_INTERVAL * sweep).then_some(()))
        })
        .await?;
        if is_done() {
            break;
        }
    }
    ensure!(is_done(), "the roll did not end");
    let offramp = show("Offramp, from the Roll's first sweep", "s", [start.elapsed().as_secs_f64()]);
    show("tight loop", "s", [floor]);
    show_calls(&s.aws.calls()[calls..]);
    show_stages(s, &old).await?;
    at_most("times the floor", offramp / floor, 1.15);
    Ok(())
}

/// How long a retirement took to each kind of timeline entry.
async fn show_stages(s: &Sandbox, ids: &[InstanceId]) -> Result<()> {
    let mut stages: Vec<(String, Vec<f64>)> = Vec::new();
    for id in ids {
        let Some(status) = s.retirement(id).await? else { continue };
        let started_at = status.started_at.unwrap_or(Timestamp::MAX);
        for entry in status.timeline.iter().filter(|entry| entry.at > started_at) {
            let (kind, after) = (format!("  until {:?}", entry.kind), seconds_between(started_at, entry.at));
            match stages.iter_mut().find(|(known, _)| *known == kind) {
                Some((_, times)) => times.push(after),
                None => stages.push((kind, vec![after])),
            }
        }
    }
    for (kind, times) in stages {
        show(&kind, "s", times);
    }
    Ok(())
}

/// Launches, drains, waits until all pods are Ready again, and terminates.
async fn tight_loop(s: &Sandbox, old: &[InstanceId]) -> Result<f64> {
    let (race, start) = (Race::new(s, Notice::TerminateHook)?, Instant::now());
    let taken = Mutex::new(BTreeSet::from_iter(old.iter().cloned()));
    let ready_pods = async || {
        let pods = s.api.list(&format!("{PODS}?resourceVersion=0")).await?;
        anyhow::Ok(
            pods.iter().filter(|pod| is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null()).count(),
        )
    };
    let replace = async |id: &InstanceId| {
        s.account.edit(|account| account.set_desired("floor", account.groups["floor"].group.desired + 1))?;
        until("a new node", async || {
            let mut taken = lock(&taken);
            let is_new = |id: &InstanceId| !taken.contains(id);
            let new = s.account.read(|it| {
                it.members_of("floor").filter(|it| it.booted).map(|it| it.instance.id.clone()).find(is_new)
            });
            Ok(new.map(|id| taken.insert(id)))
        })
        .await?;
        s.nodes_settled().await?;
        race.start(Drainer::TightLoop, std::slice::from_ref(id)).await?;
        let has_recovered = async || {
            Ok((s.pods_on(id).await?.is_empty() && ready_pods().await? >= old.len() * PODS_A_NODE)
                .then_some(()))
        };
        until("the pods to be Ready again", has_recovered).await?;
        s.account.edit(|account| account.terminate_member(id, true))?;
        until("the instance's end", async || Ok(is_terminated(s, id).then_some(()))).await
    };
    // A Roll begins with one node.
    replace(&old[0]).await?;
    stream::iter(&old[1..]).map(Ok).try_for_each_concurrent(BUDGET, replace).await?;
    Ok(start.elapsed().as_secs_f64())
}
