//! Random worlds. They are small and their limits short, so that things collide and a history stays cheap.

use fastrand::Rng;
use offramp_core::{
    Amount, InstanceId, Period,
    aws::{
        HookResult, Transition,
        ownership::{LAUNCH_HOOK, MANAGED_TAG, TERMINATE_HOOK},
    },
    kubernetes::{NodePool, PoolBudget},
    minutes,
    policy::{ConditionPreset, LocalVolumes, Mode, Override, Policy, RepairAction, Strategy},
    seconds,
};
use offramp_sim::{
    World,
    account::{Hook, ScalingGroup, ZONES},
    cluster::Startup,
    labels,
    world::CLUSTER,
};
use serde_json::{Map, json};

use super::{
    pools::{self, Plot},
    workloads,
};

pub(super) const WORKERS: &str = "workers";
pub(super) const SHOP: &str = "shop";
pub(super) const BAD_CONDITION: &str = "KernelDeadlock";

/// A host name that sorts before or after the usual ones.
pub(super) fn another_name(id: &InstanceId, random: &mut Rng) -> String {
    format!("{}-{id}", if random.bool() { "a" } else { "z" })
}

pub(super) fn one_in(random: &mut Rng, count: u8) -> bool {
    random.u8(..count) == 0
}

/// Returns the instance to which most will happen.
pub(super) fn build(world: &mut World, plot: Option<Plot>, random: &mut Rng) -> InstanceId {
    let policy = policy(random);
    world
        .cluster
        .edit(|cluster| (cluster.policy, cluster.detach_time) = (policy, seconds(random.i64(1..60))));
    world.account.edit(|account| account.reuses_addresses = random.bool());
    (world.concurrency, world.batch_size) = (random.usize(2..=5), [1, 10][random.usize(..2)]);
    world.next_sweep = Some(world.now() + seconds(random.i64(0..60)));

    let (workers, others) = match plot {
        Some(plot) => (pools::add(world, plot, random), Vec::new()),
        None => {
            let group = workers(world, random);
            (world.add_group(group), neighbours(world, random))
        }
    };
    let focus = match others.first() {
        Some(other) if random.bool() => other.clone(),
        _ => workers[0].clone(),
    };
    if one_in(random, 4) {
        world.add_load_balancer("web", seconds(random.i64(5..120)));
    }
    if one_in(random, 8) {
        world.register_again(&focus, &another_name(&focus, random));
    }
    if one_in(random, 8) {
        let startup = Startup {
            taint: Some("agent-not-ready".into()),
            takes: seconds(random.i64(20..150)),
            ..Startup::default()
        };
        world.cluster.edit(|cluster| cluster.startup = startup);
    }
    workloads::add(world, &focus, random);
    workloads::add_rules(world, random);
    focus
}

pub(super) fn short_limits() -> Policy {
    let mut policy = Policy::default();
    let rules = &mut policy.rules;
    (rules.drain.hook_deadline, rules.drain.give_up_after) = (Period(minutes(8)), Period(minutes(6)));
    (rules.replace.join_timeout, rules.repair.after) = (Period(minutes(4)), Period(minutes(2)));
    rules.drain.recovery_timeout = Period(minutes(3));
    (rules.empty.after, rules.empty.min_age) = (Period(minutes(2)), Period(minutes(3)));
    policy
}

fn policy(random: &mut Rng) -> Policy {
    let mut policy = short_limits();
    policy.nth_compatibility = one_in(random, 8);
    let rules = &mut policy.rules;
    rules.budget.nodes = [Amount::Percent(10), Amount::Count(2), Amount::Count(3)][random.usize(..3)];
    rules.remedies.last_call = !one_in(random, 4);
    rules.remedies.extra_replica = random.bool();
    rules.remedies.delete_unready_after = one_in(random, 3).then_some(Period(minutes(2)));
    rules.remedies.assist_other_drains = random.bool();
    rules.replace.terminate_ungrouped = random.bool();
    rules.drain.flush_delay = Period(seconds(if one_in(random, 6) { 20 } else { 0 }));
    if one_in(random, 8) {
        rules.drain.settle_time = Period(seconds(0));
    }
    rules.repair.presets = vec![ConditionPreset::NodeProblemDetector];
    if one_in(random, 4) {
        rules.drain.local_volumes = LocalVolumes::Discard;
    }
    if one_in(random, 5) {
        rules.replace.strategy = Strategy::DrainFirst;
    }
    if !one_in(random, 3) {
        rules.repair.mode = Mode::Act;
    }
    if one_in(random, 3) {
        rules.repair.actions = vec![RepairAction::Reboot, RepairAction::Replace];
    }
    if one_in(random, 4) {
        rules.empty.mode = Mode::Act;
    }
    if one_in(random, 6) {
        let changes = Map::from_iter([("budget".to_owned(), json!({"nodes": 1}))]);
        policy.overrides.push(Override { groups: vec![WORKERS.into()], tags: Default::default(), changes });
    }
    policy
}

pub(super) fn workers(world: &World, random: &mut Rng) -> ScalingGroup {
    let size = random.u32(1..=4);
    let (min, max) = (if one_in(random, 3) { size } else { 1 }, size + random.u32(0..3));
    let heartbeat_timeout = minutes([5, 5, 30][random.usize(..3)]);
    let default_result = if random.bool() { HookResult::Continue } else { HookResult::Abandon };
    let hook = |name, transition| Hook { heartbeat_timeout, default_result, ..Hook::new(name, transition) };
    let mut group = ScalingGroup::attached(WORKERS, CLUSTER, size).limited(min, max);
    group.hooks.clear();
    if !one_in(random, 8) {
        group.hooks.push(hook(TERMINATE_HOOK, Transition::Terminate));
    }
    if one_in(random, 3) {
        group.hooks.push(hook(LAUNCH_HOOK, Transition::Launch));
    }
    if one_in(random, 6) {
        group
            .hooks
            .push(Hook { answered_after: Some(seconds(90)), ..Hook::new("backup", Transition::Terminate) });
    }
    if one_in(random, 8) {
        let arn = world.account.edit(|account| account.add_target_group("attached", seconds(30)));
        group.group.target_groups.push(arn);
    }
    group.zones.truncate(random.usize(1..=3));
    group.reuses_instances = one_in(random, 8);
    group.launch_is_uncounted = one_in(random, 12);
    group.full_zones.extend(one_in(random, 10).then(|| ZONES[0].to_owned()));
    group.group.retains_on_abandon = one_in(random, 10);
    group.group.capacity_rebalancing = one_in(random, 6);
    group
}

/// What else is in the cluster or the account.
fn neighbours(world: &mut World, random: &mut Rng) -> Vec<InstanceId> {
    match random.u8(..9) {
        0 => world.add_group(ScalingGroup::attached("second", CLUSTER, 2)),
        1 => {
            world.add_group(ScalingGroup::managed_by_eks("managed", CLUSTER, 2).limited(1, random.u32(2..4)))
        }
        2 => {
            let budgets = vec![PoolBudget { nodes: "1".into(), ..PoolBudget::default() }];
            world.add_node_pool(NodePool { name: "pool".into(), budgets, ..NodePool::default() }, 2)
        }
        3 => {
            let tags = labels(&[(MANAGED_TAG, CLUSTER), ("aws:eks:cluster-name", CLUSTER)]);
            let id = world.account.edit(|account| account.unused_id());
            world.account.edit(|account| account.add_instance(&id, ZONES[0], tags).joins = true);
            vec![id]
        }
        4 => world.add_group(ScalingGroup::attached("elsewhere", "another-cluster", 2)),
        5 => world.add_group(ScalingGroup::plain("untagged", 2).tagged("aws:eks:cluster-name", CLUSTER)),
        _ => Vec::new(),
    }
}
