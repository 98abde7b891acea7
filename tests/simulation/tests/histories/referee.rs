//! The referee itself: what it may rest on, and that each fault that it lists as known is real.

use std::{fs, path::Path};

use offramp_core::{Amount, InstanceId, minutes, policy::Policy, seconds};
use offramp_engine::ApiErrorKind;
use offramp_sim::{
    account::{Interruption, ScalingGroup},
    cluster::{Way, Workload, pdb},
    world::CLUSTER,
};
use offramp_simulation::{Check, InjectedFault, Rule, Simulation};
use serde_json::json;

/// The product's functions that decide what the referee checks. `rulebook.rs` has its own.
#[rustfmt::skip]
const PRODUCT_RULES: &[&str] = &[
    "rules_of", "rules_for", "treatment", "for_code", "in_teardown", "next_open", "next_for", "rounded_up",
    "rounded_down", "must_leave", "belongs_to_node", "is_serving", "is_terminating", "is_critical", "protected_by",
    "owns", "covers", "tolerates", "matches", "is_ready", "silent_since", "hard_taints", "is_torn_down", "node_group",
    "karpenter_pool", "rebalances_itself", "is_urgent", "is_voluntary", "is_stalled", "is_exposed",
    "max_surge", "serves_at", "settles_at", "has_settled", "verdict", "is_of_job", "lasting_claims", "is_back_out", "spec_of",
    "data_on_node",
];
const PRODUCT_MODULES: &[&str] =
    &["annotations::holds", "annotations::do_not_disrupt", "is_retiring", "retire::", "fleet::"];

#[cfg(test)]
fn sources(folder: &Path) -> Vec<(String, String)> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: &Path| vec![(path.display().to_string(), fs::read_to_string(path).unwrap())];
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { read(&path) }).collect()
}

#[test]
fn the_referee_calls_none_of_the_products_rules() {
    let methods = PRODUCT_RULES.iter().map(|name| format!(".{name}("));
    let paths =
        PRODUCT_RULES.iter().flat_map(|name| ["Pod", "Node", "Group"].map(|of| format!("{of}::{name}")));
    let calls: Vec<_> = methods.chain(paths).chain(PRODUCT_MODULES.iter().map(ToString::to_string)).collect();
    let sources = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/referee"));
    assert!(sources.len() > 10);
    for (path, source) in sources {
        // The summary is a stored form, and decides nothing.
        let source = source.replace("fleet::summary::", "");
        let call = calls.iter().find(|call| source.contains(*call));
        assert_eq!(call, None, "{path} would share the product's mistakes: put the rule in rulebook.rs");
    }
}

fn workers(size: u32) -> (Simulation, Vec<InstanceId>) {
    let mut sim = Simulation::default();
    let ids = sim.add_group(ScalingGroup::attached("workers", CLUSTER, size).limited(1, 9));
    (sim, ids)
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_cannot_read_the_rules_leaves_a_job_to_complete() {
    let (mut sim, ids) = workers(2);
    let policy =
        Policy::from_spec(&json!({"workloads": [{"name": "all", "action": "WaitForCompletion"}]})).unwrap();
    sim.cluster.edit(|cluster| cluster.policy = policy);
    sim.add_workload(Workload::job("shop", "batch", minutes(20)), &[&ids[0]]);
    sim.run_for(minutes(1)).await;
    sim.account.edit(|account| account.terminate_member(&ids[0], true)).unwrap();
    sim.run_for(minutes(2)).await;
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["policy"]).lasting(seconds(40)));
    sim.run_for(minutes(2)).await;
    sim.assert_safe();
    assert_eq!(sim.calls("evict"), []);
}

#[tokio::test(start_paused = true)]
async fn a_replica_on_a_node_that_someone_else_has_cordoned_is_not_the_one_that_stays() {
    let (mut sim, ids) = workers(2);
    sim.add_workload(Workload::deployment("shop", "web", 2), &[&ids[0], &ids[1]]);
    let (other, now) = (sim.node(&ids[1]).unwrap().name, sim.now());
    sim.cluster.edit(|cluster| {
        cluster.policy.rules.budget.nodes = Amount::Count(2);
        cluster.edit_node(&other, |node| node.unschedulable = true);
        cluster.edit_retirement(&ids[0], |spec| spec.requested_at = Some(now));
    });
    sim.run_for(minutes(10)).await;
    sim.assert_safe();
    assert_eq!(sim.coverage().of(Check::LastPodStays).judged, 1);
}

#[tokio::test(start_paused = true)]
async fn a_second_notice_gets_its_own_last_call_after_a_false_alarm() {
    let (mut sim, ids) = workers(2);
    sim.add_workload(Workload::stateful_set("shop", "db", 1), &[&ids[0]]);
    sim.add_pdb(pdb("shop", "db", Some(Amount::Count(1)), None));
    sim.inject(
        Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["delete_pod"]).lasting(minutes(2)),
    );
    sim.account.edit(|account| {
        let unharmed = account.machines[&ids[0]].clone();
        account.interrupt(&ids[0], Interruption::Spot);
        account.machines.insert(ids[0].clone(), unharmed);
    });
    sim.run_for(seconds(90)).await;
    sim.account.edit(|account| account.interrupt(&ids[0], Interruption::Spot));
    sim.run_for(minutes(3)).await;
    sim.assert_safe();
    assert!(sim.cluster.read(|cluster| cluster.removals.iter().any(|it| matches!(it.way, Way::Deleted(_)))));
}
