//! A cluster as production has it: objects of real size, the default policy, and functions on their share of a core.
//! No controller runs, so a pod that leaves gets no successor.

use std::{sync::Arc, time::Instant};

use anyhow::{Context, Result};
use offramp_core::InstanceId;
use offramp_sandbox::{
    Sandbox,
    identity::CLUSTER,
    kubernetes::{ControlPlane, Controllers},
    lambda::CoreShare,
};
use offramp_sim::account::ScalingGroup;
use serde_json::json;

use super::{copies::create_alike, create_all, installed, objects};

const GROUP_SIZE: usize = 25;
const NAMESPACES: usize = 100;
/// Each node has one pod of a Deployment of each of these sizes. The last has a PDB.
const REPLICAS: [usize; 8] = [2, 2, 4, 4, 4, 10, 20, 4];
const DAEMON_SETS: [&str; 2] = ["aws-node", "kube-proxy"];
/// The pods of a node that a drain moves.
pub const PODS_TO_MOVE: usize = REPLICAS.len();
const PODS_A_NODE: usize = PODS_TO_MOVE + DAEMON_SETS.len();

/// Returns the shares of intake, the worker and the sweeper, by the stack's default sizes.
pub fn core_shares() -> Result<[CoreShare; 3]> {
    let stack = include_str!("../../../../infra/stack.yaml");
    let template = include_str!("../../../../infra/sam/template.yaml");
    let share = |text: &str, name: &str, field: &str| {
        let value = text.split_once(&format!("\n  {name}:\n")).and_then(|(_, rest)| rest.split_once(field));
        let memory = value.and_then(|(_, rest)| rest.lines().next()?.trim().parse().ok());
        CoreShare::bought_by(memory.with_context(|| format!("infra/ has no {field} for {name}"))?)
    };
    Ok([
        share(stack, "Intake", "memoryMb:")?,
        share(stack, "Worker", "memoryMb:")?,
        share(template, "SweeperMemory", "Default:")?,
    ])
}

/// Returns a cluster of about this many nodes. The first half of them has half of each Deployment.
pub async fn start(nodes: usize) -> Result<(Sandbox, Vec<InstanceId>)> {
    let (began, nodes) = (Instant::now(), nodes.next_multiple_of(20));
    let s = installed(Arc::new(ControlPlane::start(Controllers::Off).await?)).await?;
    s.set_policy(json!({"drain": null})).await?;
    s.use_real_sizes();
    for (function, share) in s.functions().into_iter().zip(core_shares()?) {
        function.limit_to(share);
    }

    let group = |(number, first): (usize, usize)| {
        ScalingGroup::attached(&format!("group-{number}"), CLUSTER, GROUP_SIZE.min(nodes - first) as u32)
    };
    let groups = (1..).zip((0..nodes).step_by(GROUP_SIZE)).map(group);
    let ids: Vec<_> = s.account.edit(|account| groups.flat_map(|group| account.add_group(group)).collect());
    s.nodes_settled().await?;
    let (pod, deployment) = add_workloads(&s, &Vec::from_iter(ids.iter().map(|id| s.node_name(id)))).await?;
    let [node, pod, deployment, instance] =
        [s.node(&ids[0]).await?.to_string().len(), pod, deployment, s.aws.size_of_instance(&ids[0])]
            .map(|bytes| bytes as f64 / 1000.0);
    println!(
        "    {nodes} nodes and {} pods, loaded in {} s. In kB: Node {node:.1}, pod {pod:.1}, Deployment \
         {deployment:.1}, instance {instance:.1}",
        nodes * PODS_A_NODE,
        began.elapsed().as_secs()
    );
    Ok((s, ids))
}

/// Returns the sizes of a pod and of a Deployment.
async fn add_workloads(s: &Sandbox, nodes: &[String]) -> Result<(usize, usize)> {
    let namespace = |number: usize| format!("team-{:03}", number % NAMESPACES);
    let object =
        |number| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace(number)}});
    create_all(s, (0..NAMESPACES).map(object)).await?;
    let suffix = |index: usize| format!("n{index:04}");
    for name in DAEMON_SETS {
        let pods = nodes.iter().enumerate().map(|(index, node)| [suffix(index), node.clone()]);
        create_alike(s, pods, |[suffix, node]| objects::pod("DaemonSet", "kube-system", name, suffix, node))
            .await?;
    }
    let (mut earlier, mut sizes) = (0, (0, 0));
    for (kind, replicas) in REPLICAS.into_iter().enumerate() {
        let count = nodes.len() / replicas;
        let app = |index: usize| [namespace(earlier + index), format!("app-{:05}", earlier + index)];
        let apps = || (0..count).map(app);
        sizes.1 =
            create_alike(s, apps(), |[namespace, app]| objects::deployment(namespace, app, replicas)).await?;
        if kind + 1 == REPLICAS.len() {
            create_alike(s, apps(), |[namespace, app]| objects::pdb(namespace, app, replicas)).await?;
        }
        // Each run of `count` nodes has one pod of each Deployment. The shift gives a node's pods different peers.
        let pod = |(index, node): (usize, &String)| {
            let [namespace, app] = app((index + kind * (index / count)) % count);
            [namespace, app, suffix(index), node.clone()]
        };
        sizes.0 = create_alike(s, nodes.iter().enumerate().map(pod), |[namespace, app, suffix, node]| {
            objects::pod("ReplicaSet", namespace, app, suffix, node)
        })
        .await?;
        earlier += count;
    }
    Ok(sizes)
}
