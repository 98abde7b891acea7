//! Random worlds. They are small and their limits short, so that things collide and a history stays cheap.

use std::collections::BTreeMap;

use fastrand::Rng;
use offramp_core::{
    InstanceId, Period,
    account::HookResult,
    minutes,
    notice::Transition,
    objects::{NodePool, PoolBudget, Refusal},
    ownership::{LAUNCH_HOOK, MANAGED_TAG, TERMINATE_HOOK},
    policy::{Amount, ConditionPreset, LocalVolumes, Mode, Override, Policy, RepairAction, Strategy},
    seconds,
};
use offramp_sim::{
    World,
    account::{Hook, ScalingGroup, ZONES},
    cluster::{Startup, Workload, pdb},
    labels,
    world::CLUSTER,
};
use serde_json::{Map, json};

pub(super) const WORKERS: &str = "workers";
pub(super) const SHOP: &str = "shop";
pub(super) const BAD_CONDITION: &str = "KernelDeadlock";

/// A host name that sorts before or after the usual ones.
pub(super) fn another_name(id: &InstanceId, random: &mut Rng) -> String {
    format!("{}-{id}", if random.bool() { "a" } else { "z" })
}

fn one_in(random: &mut Rng, count: u8) -> bool {
    random.u8(..count) == 0
}

/// Returns the instance to which most will happen.
pub(super) fn build(world: &mut World, random: &mut Rng) -> InstanceId {
    let policy = policy(random);
    world
        .cluster
        .edit(|cluster| (cluster.policy, cluster.detach_time) = (policy, seconds(random.i64(1..60))));
    world.account.edit(|account| account.reuses_addresses = random.bool());
    (world.concurrency, world.batch_size) = (random.usize(2..=5), [1, 10][random.usize(..2)]);
    world.next_sweep = Some(world.now() + seconds(random.i64(0..60)));

    let group = workers(world, random);
    let workers = world.add_group(group);
    let others = neighbours(world, random);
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
    workloads(world, &focus, random);
    workload_rules(world, random);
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

fn workers(world: &World, random: &mut Rng) -> ScalingGroup {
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

fn workloads(world: &mut World, focus: &InstanceId, random: &mut Rng) {
    let (one, none) = (Some(Amount::Count(1)), None);
    let mut add = |random: &mut Rng, workload: Workload, budget: Option<(Option<Amount>, Option<Amount>)>| {
        let name = workload.owner.name.clone();
        let workload = workload.with(|workload| {
            workload.behaviour.starts_in = seconds(random.i64(1..30));
            workload.behaviour.stops_in = seconds(random.i64(1..45));
        });
        let on_focus = if one_in(random, 3) { workload.scale.replicas.max(1) } else { 1 };
        world.add_workload(workload, &vec![focus; on_focus as usize]);
        budget.into_iter().for_each(|(min, max)| world.add_pdb(pdb(SHOP, &name, min, max)));
    };
    let deployment = |name, replicas| Workload::deployment(SHOP, name, replicas);
    let (replicas, guarded) = (random.u32(1..=4), !one_in(random, 3));
    add(random, deployment("web", replicas), guarded.then_some((none, one)));
    if random.bool() {
        add(random, Workload::daemon_set("kube-system", "agent"), None);
    }
    let mut added = BTreeMap::new();
    for _ in 0..random.usize(..4) {
        let (workload, budget) = match random.u8(..19) {
            0..3 => (deployment("pinned", 1), Some((one, none))),
            3 => (deployment("crashing", 2).with(|it| it.behaviour.crashing = true), Some((one, none))),
            4 => (Workload::stateful_set(SHOP, "db", 2), Some((none, one))),
            5 => (deployment("slow", 1).with(|it| it.template.grace = minutes(3)), None),
            6 => (deployment("dns", 2).with(|it| it.template.priority = 2_000_000_000), Some((none, one))),
            7 => (deployment("stubborn", 1).tolerating_all(), None),
            9 => (deployment("clinging", 2).tolerating_all(), Some((one, none))),
            10 | 11 => (
                Workload::local_stateful_set(SHOP, "cache", random.u32(1..=2)),
                random.bool().then_some((none, one)),
            ),
            12 => (
                deployment("vetted", 2).with(|it| it.behaviour.eviction_takes = seconds(random.i64(1..10))),
                None,
            ),
            13 | 14 => {
                let hanging = deployment("hanging", 1).with(|it| {
                    it.behaviour.eviction_takes = seconds(30);
                    it.behaviour.deletion_takes = seconds(if one_in(random, 3) { 30 } else { 0 });
                });
                (hanging, None)
            }
            16 => (Workload::job(SHOP, "batch", minutes(random.i64(1..15))), None),
            17 => (Workload::new("PodSet", SHOP, "broker", 3).with(|it| it.has_scale = random.bool()), None),
            18 => (deployment("legacy", 1).with(|it| it.scale.recreate = true), None),
            8 => (
                deployment("guarded", 1)
                    .with(|it| it.behaviour.refusal = Some(Refusal::Webhook("no".into()))),
                None,
            ),
            _ => {
                let job = Workload::new("Job", SHOP, "report", 1).with(|job| {
                    job.template.do_not_disrupt = Some("offramp/do-not-disrupt".into());
                    job.behaviour.runs_for = Some(minutes(random.i64(1..10)));
                });
                (job, None)
            }
        };
        // A second workload of one name would take over the first one's pods.
        if !std::mem::replace(added.entry(workload.owner.name.clone()).or_default(), true) {
            add(random, workload, budget);
        }
    }
    if one_in(random, 10) {
        let job = Workload::job(SHOP, "tick", seconds(random.i64(15..90)));
        let job = if random.bool() { job.tolerating_all() } else { job };
        world.cluster.edit(|cluster| cluster.add_cron_job(job, seconds(random.i64(30..120))));
    }
}

/// A third of the worlds have some.
fn workload_rules(world: &World, random: &mut Rng) {
    if !one_in(random, 3) {
        return;
    }
    let rules = [
        (&["web", "pinned", "legacy", "db", "stubborn"][..], json!({"action": "StartNewFirst"})),
        (&["batch", "tick"], json!({"action": "WaitForCompletion", "maxWait": "8m"})),
        (&["slow", "guarded", "stubborn"], json!({"action": "Skip"})),
        (&["web", "dns", "db"], json!({"order": random.i32(-1..=1)})),
        (&["pinned", "crashing"], json!({"lastCall": random.bool()})),
    ];
    let mut chosen = Vec::new();
    for (index, (apps, mut rule)) in rules.into_iter().enumerate().filter(|_| random.bool()) {
        rule["name"] = json!(format!("rule-{index}"));
        rule["selector"] = json!({"matchExpressions": [{"key": "app", "operator": "In", "values": apps}]});
        chosen.push(rule);
    }
    let workloads = Policy::from_spec(&json!({"workloads": chosen})).map(|policy| policy.rules.workloads);
    world.cluster.edit(|cluster| cluster.policy.rules.workloads = workloads.expect("the rules are valid"));
}
