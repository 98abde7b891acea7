//! Builds a world that fits the events, and applies each event to it at its time.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    Amount, InstanceId, SignedDuration, Timestamp,
    aws::{
        InstanceState, Transition,
        notice::{Destination, HookNotice, Notice, NoticeKind},
        ownership::{EKS_HOOKS, MANAGED_TAG, TERMINATE_HOOK},
    },
    kubernetes::{KARPENTER_POOL, Node, NodePool, ObjectName, PoolBudget, WorkloadRef, live_nodes},
    minutes,
};
use offramp_sim::{
    Journal, World,
    account::{AccountState, Action, Hook, Machine, ScalingGroup, Stage, ZONES},
    cluster::{Workload, pdb},
    labels,
};

use super::{
    assumptions::is_overdue,
    script::{Script, USUAL_GROUP},
};
use crate::{check::groups, input::snapshot::Snapshot};

pub fn build(script: &Script, snapshot: Option<Snapshot>, has_bad_image: bool) -> World {
    let mut world = World::new(script.start, Journal::recording());
    let hooks: BTreeSet<_> = script.hooks().map(|(_, hook)| hook.name.as_str()).collect();
    world.scope.hooks.extend(hooks.into_iter().filter(|name| !EKS_HOOKS.contains(name)).map(Into::into));
    match snapshot {
        Some(snapshot) => import(&mut world, script, snapshot),
        None => invent(&mut world, script, has_bad_image),
    }
    world
        .cluster
        .edit(|cluster| cluster.startup.fails_pods = has_bad_image.then(|| "CrashLoopBackOff".into()));
    world.sync();
    world
}

/// Builds a sample cluster: each instance runs a small shop, and its group has spare nodes for the pods to move to.
fn invent(world: &mut World, script: &Script, uses_new_nodes: bool) {
    let mut running = Vec::new();
    let mut groups = BTreeMap::<&str, Vec<InstanceId>>::new();
    for id in script.instances() {
        let members = groups.entry(group_named_for(script, id).unwrap_or(USUAL_GROUP)).or_default();
        let first = script.notices().find(|notice| notice.instance == *id).map(|notice| &notice.kind);
        if !matches!(first, Some(NoticeKind::Hook(HookNotice { transition: Transition::Launch, .. }))) {
            members.push(id.clone());
            running.push(id);
        }
    }
    let mut spares = Vec::new();
    world.account.edit(|account| {
        for (name, members) in &groups {
            account.add_group_of(group(script, name, &world.scope.cluster, members.len() + 2), members);
        }
        for (name, members) in &groups {
            for zone in ZONES.iter().cycle().skip(1).take(2 + members.len() / 10) {
                let id = account.unused_id();
                account.add_member(name, &id, zone);
                spares.push(id);
            }
        }
    });
    world.add_workload(Workload::daemon_set("kube-system", "aws-node"), &[]);
    // Pods that moved to the next instance to be retired would mix up the instances' timelines.
    let spare_label = labels(if uses_new_nodes { &[] } else { &[("spare", "true")] });
    for node in spares.iter().filter_map(|id| world.node(id)) {
        world
            .cluster
            .edit(|cluster| cluster.edit_node(&node.name, |node| node.labels.extend(spare_label.clone())));
    }
    let deployment = |namespace: &str, name, replicas| {
        Workload::deployment(namespace, name, replicas)
            .with(|it| it.template.placement.node_selector = spare_label.clone())
    };
    for (index, (id, spare)) in running.iter().zip(spares.iter().cycle()).enumerate() {
        let namespace = if running.len() == 1 { "shop".to_owned() } else { format!("shop-{}", index + 1) };
        world.add_workload(deployment(&namespace, "web", 3), &[id, id, spare]);
        world.add_workload(deployment(&namespace, "mailer", 1), &[id]);
        world.add_pdb(pdb(&namespace, "web", None, Some(Amount::Count(1))));
    }
}

/// Builds the world from a snapshot, with groups taken from the nodes' labels. Karpenter's nodes are in no group, and
/// every other set of nodes becomes an attached Auto Scaling group.
fn import(world: &mut World, script: &Script, mut snapshot: Snapshot) {
    // No controller runs here to remove a finalizer, so only those stay that have kept a pod past its time already.
    let now = snapshot.latest_change();
    snapshot.pods.iter_mut().filter(|pod| !is_overdue(pod, now)).for_each(|pod| pod.finalizers.clear());
    rewind(&mut snapshot, script.start);
    let label = |node: &Node| groups::names(node).next().map(str::to_owned);
    let live = live_nodes(snapshot.nodes.iter().filter(|node| !node.is_out_of_scope()));
    let zone = |node: &Node| node.zone().unwrap_or(ZONES[0]).to_owned();
    let (of_karpenter, in_groups): (Vec<_>, Vec<_>) = live.into_iter().partition(|(id, node)| {
        node.labels.contains_key(KARPENTER_POOL) && group_named_for(script, id).is_none()
    });
    let pools: BTreeSet<_> = of_karpenter.iter().map(|(_, node)| &node.labels[KARPENTER_POOL]).collect();
    // A dump has no NodePools, so each gets Karpenter's default budget.
    let budgets = vec![PoolBudget { nodes: "10%".into(), ..PoolBudget::default() }];
    let pools = pools.into_iter().map(|name| NodePool {
        name: name.clone(),
        budgets: budgets.clone(),
        ..NodePool::default()
    });
    world.cluster.edit(|cluster| cluster.node_pools.extend(pools));
    for (id, node) in of_karpenter {
        let cluster = &world.scope.cluster;
        let tags = labels(&[
            (KARPENTER_POOL, &node.labels[KARPENTER_POOL]),
            (MANAGED_TAG, cluster),
            ("eks:eks-cluster-name", cluster),
        ]);
        world.account.edit(|account| _ = account.add_instance(id, &zone(node), tags));
    }
    let on_ec2 = || in_groups.iter().copied();
    let renamed: BTreeMap<_, _> =
        on_ec2().filter_map(|(id, node)| Some((label(node), group_named_for(script, id)?))).collect();
    let mut groups = BTreeMap::<String, BTreeMap<_, _>>::new();
    for (id, node) in on_ec2() {
        let name = group_named_for(script, id).or(renamed.get(&label(node)).copied()).map(Into::into);
        groups.entry(name.or(label(node)).unwrap_or(USUAL_GROUP.into())).or_default().insert(id, node);
    }
    world.account.edit(|account| {
        for (name, members) in &groups {
            let mut group = group(script, name, &world.scope.cluster, members.len());
            group.zones =
                members.values().map(|node| zone(node)).collect::<BTreeSet<_>>().into_iter().collect();
            account.add_group_of(group, &[]);
            members.iter().for_each(|(id, node)| account.add_member(name, id, &zone(node)));
        }
    });
    world.cluster.edit(|cluster| {
        cluster.policy = snapshot.policy.unwrap_or_default();
        cluster.volumes = snapshot.volumes.into_iter().map(|volume| (volume.claim.clone(), volume)).collect();
        cluster.import(snapshot.nodes, snapshot.pods, snapshot.pdbs);
        for dumped in &snapshot.deployments {
            cluster.import_deployment(dumped, snapshot.autoscaled.contains(&dumped.name));
        }
        for ((ObjectName { namespace, name }, kind), dumped) in snapshot.owners.known {
            cluster.import_owner(
                &WorkloadRef { namespace, kind, name, api_version: String::new() },
                &dumped.spec,
                dumped.node_name,
            );
        }
    });
}

/// Moves a snapshot that is newer than the events back to just before them.
fn rewind(snapshot: &mut Snapshot, start: Timestamp) {
    let lead = snapshot.latest_change().duration_since(start - minutes(1)).max(SignedDuration::ZERO);
    let back = |time: &mut Timestamp| *time = time.checked_sub(lead).unwrap_or_default();
    for node in &mut snapshot.nodes {
        back(&mut node.created_at);
        node.conditions.iter_mut().flat_map(|condition| &mut condition.since).for_each(back);
    }
    for pod in &mut snapshot.pods {
        back(&mut pod.created_at);
        [
            &mut pod.ready_changed_at,
            &mut pod.restarted_at,
            &mut pod.stops_by,
            &mut pod.finished_at,
            &mut pod.protected_until,
        ]
        .into_iter()
        .flatten()
        .for_each(back);
    }
}

fn group_named_for<'a>(script: &'a Script, id: &InstanceId) -> Option<&'a str> {
    script.hooks().find(|(instance, _)| *instance == id).map(|(_, hook)| hook.group.as_str())
}

/// Returns a group with the hooks that the events name, or else with Offramp's own terminate hook.
fn group(script: &Script, name: &str, cluster: &str, size: usize) -> ScalingGroup {
    let mut group = ScalingGroup::attached(name, cluster, u32::try_from(size).unwrap_or(1));
    let hooks: Vec<_> = script.hooks().map(|(_, hook)| hook).filter(|hook| hook.group == name).collect();
    if hooks.iter().any(|hook| hook.transition == Transition::Terminate) {
        group.hooks.retain(|hook| hook.name != TERMINATE_HOOK);
    }
    hooks.into_iter().fold(group, |group, hook| group.with_hook(Hook::new(&hook.name, hook.transition)))
}

/// Does to the account what the notice says has happened.
pub fn enact(account: &mut AccountState, notice: &Notice) {
    let id = &notice.instance;
    match &notice.kind {
        NoticeKind::Spot { deadline } | NoticeKind::CapacityReservation { deadline } => {
            let hibernates = *deadline == notice.at;
            let end = if hibernates { InstanceState::Stopping } else { InstanceState::ShuttingDown };
            if let Some(machine) = account.machines.get_mut(id).filter(|m| m.instance.state.is_up()) {
                machine.reclaim.get_or_insert((*deadline, end));
            }
        }
        NoticeKind::StateChange { state } => {
            let is_news =
                |was: InstanceState| was.is_up() || (was != InstanceState::Terminated && state.is_down());
            if account.machines.get(id).is_some_and(|machine| is_news(machine.instance.state)) {
                account.set_state(id, *state);
            }
        }
        NoticeKind::Hook(hook) => hold(account, id, hook),
        NoticeKind::Rebalance | NoticeKind::Health { .. } => {}
    }
}

fn hold(account: &mut AccountState, id: &InstanceId, hook: &HookNotice) {
    let is_this = |action: &Action| {
        action.instance == *id
            && action.hook.name == hook.name
            && hook.token.iter().all(|t| *t == action.token)
    };
    if account.actions().any(is_this) || account.ended_actions.iter().any(|(action, _)| is_this(action)) {
        return;
    }
    let is_new = hook.transition == Transition::Launch && !account.machines.contains_key(id);
    if is_new {
        account.add_member(&hook.group, id, ZONES[0]);
    }
    let counts = |account: &AccountState| {
        account.machines.get(id).and_then(Machine::stage).is_some_and(Stage::is_capacity)
    };
    let (now, counted) = (account.now(), counts(account));
    account.hold(id, Hook::new(&hook.name, hook.transition), hook.token.clone(), hook.destination);
    if let Some(machine) = account.machines.get_mut(id).filter(|_| hook.transition == Transition::Launch) {
        if is_new || !counted {
            (machine.instance.state, machine.instance.launched_at) = (InstanceState::Running, now);
            (machine.booted, machine.changed_at) = (false, now);
        }
        machine.joins = hook.destination != Destination::WarmPool;
        if let Some(membership) = machine.membership.as_mut().filter(|_| !machine.joins) {
            membership.stage = Stage::LeaveWait(Destination::WarmPool);
        }
    }
    // The group itself made this change, so its desired capacity follows.
    let change = i32::from(counts(account)) - i32::from(counted);
    if let Some(scaling) = account.groups.get_mut(&hook.group) {
        scaling.group.desired = scaling.group.desired.saturating_add_signed(change);
    }
}
