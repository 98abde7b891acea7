//! The workloads of a random world, and the policy's rules for them.

use std::collections::BTreeMap;

use fastrand::Rng;
use offramp_core::{
    Amount, InstanceId,
    kubernetes::{ObjectName, Pod, PodPhase, Refusal, UpdateStrategy},
    minutes,
    policy::Policy,
    seconds,
};
use offramp_sim::{
    World,
    cluster::{Behaviour, Workload, pdb},
};
use serde_json::json;

use super::stage::{SHOP, one_in};

/// Most keep Kubernetes's defaults.
fn vary_rollout(workload: &mut Workload, random: &mut Rng) {
    let rolling = |max_unavailable, max_surge| UpdateStrategy::RollingUpdate { max_unavailable, max_surge };
    match random.u8(..9) {
        0 => workload.strategy = rolling(Amount::Count(0), Amount::Count(1)),
        1 => workload.strategy = rolling(Amount::Percent(50), Amount::Percent(50)),
        2 => workload.strategy = rolling(Amount::Count(1), Amount::Count(0)),
        3 => workload.quota = Some(workload.scale.replicas as usize),
        _ => {}
    }
    if one_in(random, 6) {
        workload.min_ready = seconds(random.i64(5..40));
    }
    workload.template.has_no_probe = one_in(random, 5);
}

/// It has no controller, and may run to completion.
fn add_bare_pod(world: &World, on: &InstanceId, random: &mut Rng) {
    let runs_for = random.bool().then(|| minutes(random.i64(1..10)));
    let pod = Pod {
        name: ObjectName::new(SHOP, "bare"),
        node: world.node(on).map(|node| node.name),
        phase: PodPhase::Running,
        ready: true,
        runs_to_completion: runs_for.is_some(),
        created_at: world.now() - minutes(60),
        grace: seconds(30),
        ..Pod::default()
    };
    if pod.node.is_some() {
        world.cluster.edit(|cluster| cluster.add_pod(pod, Behaviour { runs_for, ..Behaviour::default() }));
    }
}

pub(super) fn add(world: &mut World, focus: &InstanceId, random: &mut Rng) {
    let (one, none) = (Some(Amount::Count(1)), None);
    let mut add = |random: &mut Rng, workload: Workload, budget: Option<(Option<Amount>, Option<Amount>)>| {
        let name = workload.owner.name.clone();
        let workload = workload.with(|workload| {
            workload.behaviour.starts_in = seconds(random.i64(1..30));
            workload.behaviour.stops_in = seconds(random.i64(1..45));
            if workload.owner.kind == "Deployment" {
                vary_rollout(workload, random);
            }
        });
        let on_focus = if one_in(random, 3) { workload.scale.replicas.max(1) } else { 1 };
        world.add_workload(workload, &vec![focus; on_focus as usize]);
        budget.into_iter().for_each(|(min, max)| world.add_pdb(pdb(SHOP, &name, min, max)));
    };
    let deployment = |name, replicas| Workload::deployment(SHOP, name, replicas);
    let (replicas, guarded) = (if one_in(random, 10) { 8 } else { random.u32(1..=4) }, random.bool());
    add(random, deployment("web", replicas), guarded.then_some((none, one)));
    if random.bool() {
        add(random, Workload::daemon_set("kube-system", "agent"), None);
    }
    let mut added = BTreeMap::new();
    for _ in 0..random.usize(..4) {
        let (workload, budget) = match random.u8(..24) {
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
            16 | 19 => (
                Workload::job(SHOP, "batch", minutes(random.i64(1..15)))
                    .with(|it| it.retries = [0, 1, 6][random.usize(..3)]),
                None,
            ),
            20 | 21 => (deployment("single", 1), None),
            22 | 23 => {
                (Workload::stateful_set(SHOP, "quorum", 3).with(|it| it.volumes = random.bool()), None)
            }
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
    // Nothing else holds its pod back, so it shows whether the webhook does.
    if added.contains_key("hanging") {
        add(random, Workload::job(SHOP, "errand", minutes(20)), None);
    }
    if one_in(random, 12) {
        add_bare_pod(world, focus, random);
    }
    if one_in(random, 10) {
        let job = Workload::job(SHOP, "tick", seconds(random.i64(15..90)));
        let job = if random.bool() { job.tolerating_all() } else { job };
        world.cluster.edit(|cluster| cluster.add_cron_job(job, seconds(random.i64(30..120))));
    }
}

/// A third of the worlds have some.
pub(super) fn add_rules(world: &World, random: &mut Rng) {
    if !one_in(random, 3) {
        return;
    }
    let rules = [
        (&["web", "pinned", "legacy", "db", "stubborn"][..], json!({"action": "StartNewFirst"})),
        (&["batch", "tick"], json!({"action": "WaitForCompletion", "maxWait": "8m"})),
        (&["slow", "guarded", "stubborn"], json!({"action": "Skip"})),
        (&["single", "batch"], json!({"action": "Evict"})),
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
