//! A Roll of a group beside a tight loop, and of a NodePool beside Karpenter's own drift.
//!
//! No wait is scaled, since Offramp's and Karpenter's own pauses cannot be. The four run side by side instead.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use offramp_core::{InstanceId, seconds};
use offramp_sandbox::{
    Sandbox,
    identity::CLUSTER,
    karpenter::{NODE_CLAIMS, NODE_POOLS, node_pool},
    kubernetes::{ControlPlane, Controllers, READY_AFTER_MS},
    sync::until,
    traffic::Census,
    workloads::App,
};
use offramp_sim::account::ScalingGroup;
use serde_json::{Value, json};

use super::{
    figures::{at_least, at_most, heading, seconds_between, show},
    installed,
    profile::show_calls,
    roll_loop,
};

pub const ROLLS: &str = "/apis/offramp.internal/v1/rolls";
pub const POOL: &str = "rolled";
/// What the default policy gives 50 nodes.
pub const BUDGET: usize = 5;
/// The replicas of the Deployments that fill ten nodes.
const REPLICAS: [usize; 5] = [10, 4, 3, 2, 1];
const LIMIT: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Contender {
    Group,
    TightLoop,
    NodePool,
    Karpenter,
}

impl Contender {
    fn name(self) -> &'static str {
        match self {
            Self::Group => "Offramp, a group",
            Self::TightLoop => "tight loop",
            Self::NodePool => "Offramp, a NodePool",
            Self::Karpenter => "Karpenter's own drift",
        }
    }

    fn has_node_pool(self) -> bool {
        matches!(self, Self::NodePool | Self::Karpenter)
    }
}

struct Figures {
    nodes_an_hour: f64,
    moves_a_pod: f64,
    workloads_at_zero: f64,
}

pub fn roll_of(group: &str) -> Value {
    json!({"apiVersion": "offramp.internal/v1", "kind": "Roll", "metadata": {"name": group}, "spec": {"group": group}})
}

pub async fn run(shrink: usize) -> Result<()> {
    let nodes = (5 / shrink).max(1) * 10;
    heading(&format!(
        "roll: {nodes} nodes, budget {BUDGET}; nodes boot in 60 s, pods start in 10 s; waits scaled by 1"
    ));
    let contenders = [Contender::Group, Contender::TightLoop, Contender::NodePool, Contender::Karpenter];
    let figures = try_join_all(contenders.map(async |contender| {
        let s = &installed(Arc::new(ControlPlane::start(Controllers::On).await?)).await?;
        race(s, contender, nodes).await.inspect_err(|_| println!("{}", s.report()))
    }));
    if let [group, tight_loop, node_pool, karpenter] = &figures.await?[..] {
        at_least("times the tight loop's nodes an hour", group.nodes_an_hour / tight_loop.nodes_an_hour, 2.0);
        at_least("times Karpenter's nodes an hour", node_pool.nodes_an_hour / karpenter.nodes_an_hour, 1.0);
        at_most("workloads at zero", group.workloads_at_zero + node_pool.workloads_at_zero, 0.0);
        at_most("moves of each pod", group.moves_a_pod.max(node_pool.moves_a_pod), 1.1);
    }
    Ok(())
}

/// Returns the nodes, once they are outdated and each workload serves.
async fn set_up(s: &Sandbox, contender: Contender, nodes: usize) -> Result<Vec<InstanceId>> {
    let mut old = Vec::new();
    if contender.has_node_pool() {
        s.start_karpenter().await?;
        s.add_node_pool(node_pool(POOL), "ami-0a0a0a0a0a0a0a0a0").await?;
        s.install("--node-pools").await?;
    } else {
        let size = u32::try_from(nodes)?;
        old = s
            .add_group(match contender {
                Contender::Group => ScalingGroup::attached(POOL, CLUSTER, size),
                _ => ScalingGroup::plain(POOL, size)
                    .tagged(&format!("kubernetes.io/cluster/{CLUSTER}"), "owned"),
            })
            .await?;
    }
    let sizes = Vec::from_iter(REPLICAS.repeat(nodes / 10).into_iter().enumerate());
    for (number, replicas) in &sizes {
        let mut app = App::new(&format!("web{number}")).annotated(READY_AFTER_MS, "10000");
        let container = &mut app.template["spec"]["containers"][0];
        container["readinessProbe"] = json!({"tcpSocket": {"port": 80}});
        // Karpenter would pack the pods of a NodePool together. A group's old nodes have room, so a pod could hop.
        container["resources"] =
            json!({"requests": {"cpu": if contender.has_node_pool() { "25" } else { "1" }}});
        s.api.create(app.deployment(*replicas)).await?;
    }
    for (number, replicas) in sizes {
        s.ready_pods(&format!("web{number}"), replicas).await?;
    }
    if !contender.has_node_pool() {
        s.account.edit(|account| account.publish_template_version(POOL));
        return Ok(old);
    }
    s.select_image(POOL, "ami-0b0b0b0b0b0b0b0b0").await?;
    until("every node to have drifted", async || {
        let claims = s.api.list(NODE_CLAIMS).await?;
        let has_drifted = |claim: &Value| claim["status"]["conditions"].to_string().contains("AMIDrift");
        Ok(claims.iter().all(has_drifted).then_some(()))
    })
    .await?;
    Ok(s.launched_by(POOL).into_iter().filter(|id| s.is_running(id)).collect())
}

async fn race(s: &Sandbox, contender: Contender, nodes: usize) -> Result<Figures> {
    let is_offramp = matches!(contender, Contender::Group | Contender::NodePool);
    s.switch_intake(is_offramp);
    let budget = (nodes != BUDGET * 10).then(|| json!({"nodes": BUDGET}));
    s.set_policy(json!({"budget": budget, "drain": null})).await?;
    let old = set_up(s, contender, nodes).await?;
    s.account.edit(|it| it.timings.boot = seconds(60) - it.timings.pending - it.timings.reaction);
    // Pods that have only just started would have to settle before any other may go.
    tokio::time::sleep(roll_loop::SETTLED_AFTER).await;

    let census = Census::start(s.api.clone()).await?;
    let (start, calls, departures) = (Instant::now(), s.aws.calls().len(), s.kubelet.departures().len());
    match contender {
        Contender::TightLoop => roll_loop::replace_all(s, &old).await?,
        Contender::Karpenter => {
            let budgets = json!({"spec": {"disruption": {"budgets": [{"nodes": BUDGET.to_string()}]}}});
            s.api.patch(&format!("{NODE_POOLS}/{POOL}"), budgets).await?;
        }
        Contender::Group | Contender::NodePool => {
            let kind = if contender.has_node_pool() { "nodepool/" } else { "" };
            s.offramp(&format!("roll {kind}{POOL} --yes --no-wait")).await?.exiting(0)?;
            s.keep_sweeping(Duration::from_secs(60));
        }
    }
    while old.iter().any(|id| s.is_running(id)) {
        ensure!(start.elapsed() < LIMIT, "{} did not end within an hour", contender.name());
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    let (time, fewest) = (start.elapsed().as_secs_f64(), census.fewest_by_app());
    let moves = (s.kubelet.departures().len() - departures) as f64;
    let figures = Figures {
        nodes_an_hour: old.len() as f64 * 3600.0 / time,
        moves_a_pod: moves / (nodes * 2) as f64,
        workloads_at_zero: fewest.values().filter(|it| **it == 0).count() as f64,
    };
    println!("  {}: {} nodes in {time:.0} s", contender.name(), old.len());
    show("  nodes an hour", "", [figures.nodes_an_hour]);
    show("  moves of each pod", "", [figures.moves_a_pod]);
    for (index, replicas) in REPLICAS.into_iter().enumerate() {
        let alike =
            (index..fewest.len()).step_by(REPLICAS.len()).filter_map(|it| fewest.get(&format!("web{it}")));
        show(&format!("  fewest serving pods, of {replicas}"), "", alike.min().map(|it| *it as f64));
    }
    if is_offramp {
        show_calls(&s.aws.calls()[calls..]);
        show_stages(s, &old).await?;
    }
    Ok(figures)
}

/// How long a retirement took to each kind of timeline entry.
async fn show_stages(s: &Sandbox, ids: &[InstanceId]) -> Result<()> {
    let mut stages: Vec<(String, Vec<f64>)> = Vec::new();
    for id in ids {
        let Some(status) = s.retirement(id).await? else { continue };
        let Some(started_at) = status.started_at else { continue };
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
