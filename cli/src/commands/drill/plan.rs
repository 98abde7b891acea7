//! Whether a drill can run, and what it would do.

use std::collections::BTreeSet;

use anyhow::Result;
use aws_sdk_autoscaling::types::LifecycleHook;
use offramp_core::{
    CauseKind, NAMESPACE, Timestamp,
    aws::ownership::{Ownership, TERMINATE_HOOK},
    kubernetes::Pod,
    text,
};
use offramp_engine::Cluster;
use serde::Serialize;

use super::{
    copy::{self, EXPIRES_AFTER, GroupCopy},
    names::{DRILL_KEY, copy_name, taint},
    scene::Ground,
    workload::REPLICAS,
};
use crate::{
    commands::attach::HEARTBEAT_TIMEOUT,
    connection::{
        fleet::{self, GroupState, TERMINATING},
        installation::Installation,
        known_pools,
        sweeps::{last_sweep, silence},
    },
    exit::Problem,
    terminal::{Page, words::duration},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DrillPlan {
    pub group: String,
    copy_name: String,
    instance_type: String,
    /// The workloads whose new pods the taint would not keep away.
    tolerant_workloads: BTreeSet<String>,
    #[serde(skip)]
    pub copy: GroupCopy,
}

impl DrillPlan {
    /// Fails with the reason if a drill could not be safe, or could not pass.
    pub async fn new(ground: &Ground<'_>, installation: &Installation, name: &str) -> Result<Self> {
        let site = ground.site;
        let group = known_pools::group_at(site, name).await?;
        let state = fleet::states(site, vec![group]).await?.pop().unwrap_or_default();
        check_switches(ground, installation, &state).await?;
        let copy = GroupCopy::of(site, &state.group, &hooks(installation, &state)?).await?;
        Ok(Self {
            tolerant_workloads: tolerant_workloads(ground, &state).await?,
            group: state.group.name,
            copy_name: copy_name(&site.name),
            instance_type: copy.instance_type.clone(),
            copy,
        })
    }

    pub fn draw(&self, page: &mut Page) {
        let Self { group, copy_name, instance_type, .. } = self;
        page.heading(format!(
            "The drill tests Offramp on a temporary copy of {group}. It does not change {group} or its nodes."
        ))
        .gap();
        let steps = [
            format!(
                "It creates the launch template and Auto Scaling group {copy_name}, with {} On-Demand {instance_type} \
                 instances. Their nodes have the taint {DRILL_KEY} from the start.",
                copy::SIZE
            ),
            format!("It runs {REPLICAS} test pods on them under a PDB, in the namespace {NAMESPACE}."),
            "Offramp replaces one node, which launches a third instance. Meanwhile that counts against the policy's budget.".into(),
            "The drill has Auto Scaling terminate a second node, as in a scale-in. Offramp gets the lifecycle hook's event, drains the node and answers.".into(),
            format!(
                "It removes all of this, also after Ctrl-C. If it is killed, the copy scales to zero after {}.",
                duration(EXPIRES_AFTER)
            ),
        ];
        for (number, step) in (1..).zip(steps) {
            page.hang(format!("{number}. "), step);
        }
        if !self.tolerant_workloads.is_empty() {
            page.gap().text(format!(
                "These tolerate every taint: {}. If one starts a pod on a test node, the drill stops and Offramp drains that node.",
                text::some_of(&self.tolerant_workloads)
            ));
        }
    }
}

async fn check_switches(ground: &Ground<'_>, installation: &Installation, state: &GroupState) -> Result<()> {
    let (cluster, now, name) = (&ground.cluster, Timestamp::now(), &ground.site.name);
    let refuse = |cause: &str, fix: &str| Err(Problem::failure(cause, fix).into());
    if installation.shadow {
        return refuse(
            "Offramp is in shadow mode, so it would neither replace nor drain a node",
            "deploy the stack with Shadow=false first",
        );
    }
    if let Some(silence) = silence(last_sweep(cluster).await?.as_ref(), now) {
        return refuse(&silence, "run the drill once the doctor passes");
    }
    let policy = cluster.policy().await?;
    if policy.is_paused(now) {
        return refuse(
            "Offramp is paused, so it would replace no node",
            "run the drill after `offramp resume`",
        );
    }
    if policy.in_teardown(now) {
        return refuse(
            "teardown is on, so drains ignore PDBs",
            "run the drill after `offramp teardown --end`",
        );
    }
    // Whoever has frozen the group does not expect a copy of it either.
    let copy = copy_name(name);
    let names =
        Vec::from_iter([state.group.name.as_str(), &copy].into_iter().chain(state.group.node_group()));
    if let Some(pause) =
        cluster.pauses().await?.iter().find(|pause| pause.holds(CauseKind::Manual, &names, now))
    {
        return refuse(&format!("the Pause {} is in force", pause.name), "run the drill when it has ended");
    }
    Ok(())
}

/// Returns the hooks of the copy: those of the group that Offramp answers.
fn hooks(installation: &Installation, state: &GroupState) -> Result<Vec<LifecycleHook>, Problem> {
    let (scope, group) = (&installation.scope, &state.group);
    let attach = format!(
        "run `offramp attach --cluster {} {}`",
        scope.cluster,
        shlex::try_quote(&group.name).unwrap_or_default()
    );
    if scope.judge(state.instances.first(), Some(group)) == Ownership::Foreign {
        return Err(Problem::failure(
            format!("{} is not attached to Offramp in {}", group.name, scope.cluster),
            attach,
        ));
    }
    let mut hooks = state.hooks.clone();
    hooks.retain(|hook| hook.lifecycle_hook_name().is_some_and(|name| scope.owns_hook(name)));
    if hooks.iter().all(|hook| hook.lifecycle_transition() != Some(TERMINATING)) {
        // EKS drains a managed node group's scale-ins, so it needs no hook. Its copy is a plain group, which does.
        if group.node_group().is_none() || !scope.owns_hook(TERMINATE_HOOK) {
            let cause = format!(
                "{} has no termination lifecycle hook that Offramp answers, so a scale-in is not drained",
                group.name
            );
            return Err(Problem::failure(cause, attach));
        }
        let hook =
            LifecycleHook::builder().lifecycle_hook_name(TERMINATE_HOOK).lifecycle_transition(TERMINATING);
        hooks.push(hook.heartbeat_timeout(HEARTBEAT_TIMEOUT).default_result("CONTINUE").build());
    }
    Ok(hooks)
}

/// Returns the workloads that could start a pod on a test node, and fails if such a pod is waiting for a node now.
async fn tolerant_workloads(ground: &Ground<'_>, state: &GroupState) -> Result<BTreeSet<String>> {
    let sibling = match state.instances.first() {
        Some(it) => ground.cluster.find_node(&it.id, it.private_dns_name.as_slice()).await?,
        None => None,
    };
    let could_land = |pod: &Pod| {
        pod.must_leave()
            && !pod.labels.contains_key(DRILL_KEY)
            && pod.placement.tolerates(&taint())
            && sibling.as_ref().is_none_or(|node| pod.placement.selects(node))
    };
    let pods = Vec::from_iter(ground.cluster.all_pods().await?.into_iter().filter(could_land));
    if let Some(pod) = pods.iter().find(|pod| pod.node.is_none()) {
        let cause = format!(
            "pod {} waits for a node and tolerates every taint, so it could land on a test node",
            pod.name
        );
        return Err(Problem::failure(cause, "run the drill when that pod has a node").into());
    }
    let workload = |pod: &Pod| match &pod.owner {
        Some(owner) => format!("{} {}/{}", owner.kind, pod.name.namespace, owner.name),
        None => format!("Pod {}", pod.name),
    };
    Ok(pods.iter().map(workload).collect())
}
