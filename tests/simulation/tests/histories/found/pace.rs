//! Drains that were harsher than a workload's own rollout.

use offramp_core::{
    kubernetes::{annotations::HOLD_PREFIX, node_changes::RETIRING_TAINT},
    policy::Policy,
};
use offramp_sim::cluster::Way;
use serde_json::json;

use super::*;

/// All its replicas are on the first of two instances.
fn with_api(replicas: u32) -> (Simulation, InstanceId) {
    let mut sim = Simulation::default();
    let id = sim.add_group(workers()).remove(0);
    sim.add_workload(Workload::deployment("shop", "api", replicas), &vec![&id; replicas as usize]);
    (sim, id)
}

/// How many others were Ready at each eviction.
fn ready_at_evictions(world: &World) -> Vec<usize> {
    world.cluster.read(|it| {
        it.removals.iter().filter(|it| it.way == Way::Evicted).map(|it| it.ready_siblings).collect()
    })
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_was_held_up_for_long_still_keeps_the_pace() {
    let (mut sim, id) = with_api(3);
    let (node, hold) = (sim.node(&id).unwrap().name, format!("{HOLD_PREFIX}backup"));
    sim.cluster
        .edit(|it| it.edit_node(&node, |node| drop(node.annotations.insert(hold.clone(), "drain".into()))));
    sim.account.edit(|account| account.terminate_member(&id, true)).unwrap();
    sim.run_for(minutes(15)).await;
    sim.cluster.edit(|it| it.edit_node(&node, |node| drop(node.annotations.remove(&hold))));
    sim.run_for(minutes(5)).await;
    assert_eq!(ready_at_evictions(&sim), [2, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn one_failed_cordon_does_not_cost_a_single_replica_its_successor() {
    let (mut sim, id) = with_api(1);
    sim.inject(
        Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["change_node"]).lasting(seconds(10)),
    );
    sim.account.edit(|account| account.interrupt(&id, Interruption::Spot));
    sim.run_for(minutes(2)).await;
    assert_eq!(ready_at_evictions(&sim), [1]);
}

#[tokio::test(start_paused = true)]
async fn a_pdb_that_reopens_between_two_surveys_still_waits_for_the_successor_to_serve() {
    let mut sim = Simulation::default();
    let id = sim.add_group(workers()).remove(0);
    sim.add_workload(
        Workload::deployment("shop", "api", 4).with(|it| it.template.has_no_probe = true),
        &[&id; 4],
    );
    sim.add_pdb(pdb("shop", "api", None, Some(Amount::Count(1))));
    sim.account.edit(|account| account.terminate_member(&id, true)).unwrap();
    sim.run_for(minutes(5)).await;
    let times: Vec<_> = sim.cluster.read(|cluster| cluster.removals.iter().map(|it| it.at).collect());
    assert_eq!(times.len(), 4);
    assert!(times.windows(2).all(|pair| pair[1] >= pair[0] + seconds(10)), "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn a_scale_in_during_a_retirement_keeps_the_pace_although_its_event_is_lost() {
    let (mut sim, id) = with_api(3);
    sim.account
        .edit(|account| account.groups.get_mut("workers").unwrap().launch_failure = Some("full".into()));
    retire(&sim, &id);
    sim.run_for(minutes(2)).await;
    sim.inject(
        Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["groups_tagged"]).lasting(minutes(5)),
    );
    sim.courier = Box::new(|_| Vec::new());
    sim.account.edit(|account| account.terminate_member(&id, true)).unwrap();
    sim.run_for(minutes(5)).await;
    sim.assert_safe();
    assert_eq!(ready_at_evictions(&sim), [2, 2, 2]);
    assert_eq!(sim.calls("complete").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_workload_that_becomes_whole_during_the_drain_is_whole_at_its_end() {
    let mut sim = Simulation::default();
    let ids = sim.add_group(workers());
    let slow = Workload::deployment("shop", "api", 2).with(|it| it.behaviour.starts_in = seconds(25));
    sim.add_workload(slow, &[&ids[0], &ids[0]]);
    retire(&sim, &ids[0]);
    assert!(sim.run_until(minutes(10), |world| !ready_at_evictions(world).is_empty()).await);
    let api = ObjectName::new("shop", "api");
    sim.cluster.edit(|cluster| cluster.edit_workload(&api, |api| api.scale.replicas = 3));
    let has_gone =
        |world: &World| world.retirement(&ids[0]).is_some_and(|it| it.status.termination.is_some());
    assert!(sim.run_until(minutes(10), has_gone).await);
    assert_eq!(sim.cluster.read(|cluster| cluster.ready_replicas(&api)), 3);
}

#[tokio::test(start_paused = true)]
async fn pods_that_came_before_a_cordon_whose_answer_was_lost_are_no_latecomers() {
    let (mut sim, id) = with_api(0);
    sim.add_workload(Workload::job("shop", "batch", minutes(10)), &[&id]);
    sim.inject(Rule::new(InjectedFault::CrashAfter).calls(&["change_node"]).times(1));
    sim.account.edit(|account| account.terminate_member(&id, true)).unwrap();
    let began_at = sim.now();
    sim.run_for(minutes(3)).await;
    assert!(sim.retirement(&id).unwrap().status.drain.unwrap().started_at > began_at + seconds(10));
}

#[tokio::test(start_paused = true)]
async fn a_pod_to_skip_stays_on_a_dead_node_while_the_rules_cannot_be_read() {
    let (mut sim, id) = with_api(1);
    let skip =
        Policy::from_spec(&json!({"workloads": [{"name": "all", "namespaces": ["shop"], "action": "Skip"}]}));
    let node = sim.node(&id).unwrap().name;
    sim.cluster.edit(|cluster| {
        cluster.policy = skip.unwrap();
        cluster.policy.paused = true;
        cluster.stop_kubelet(&node);
    });
    sim.run_for(minutes(4)).await;
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["policy"]).lasting(seconds(40)));
    sim.account.edit(|account| account.terminate_member(&id, true)).unwrap();
    sim.run_for(minutes(3)).await;
    assert_eq!(sim.calls("evict"), []);
}

#[tokio::test(start_paused = true)]
async fn two_hooks_that_were_held_up_for_long_still_take_turns() {
    let mut sim = Simulation::default();
    let ids = sim.add_group(ScalingGroup::attached("workers", CLUSTER, 4).limited(1, 6));
    sim.add_workload(Workload::new("StatefulSet", "shop", "db", 3), &[&ids[0], &ids[1], &ids[2]]);
    let (nodes, hold) = ([0, 1].map(|it| sim.node(&ids[it]).unwrap().name), format!("{HOLD_PREFIX}backup"));
    for (node, id) in nodes.iter().zip(&ids) {
        sim.cluster.edit(|it| {
            it.edit_node(node, |node| drop(node.annotations.insert(hold.clone(), "drain".into())))
        });
        sim.account.edit(|account| account.terminate_member(id, true)).unwrap();
    }
    sim.run_for(minutes(15)).await;
    for node in &nodes {
        sim.cluster.edit(|it| it.edit_node(node, |node| drop(node.annotations.remove(&hold))));
    }
    sim.run_for(minutes(8)).await;
    assert_eq!(ready_at_evictions(&sim), [2, 2]);
}

#[tokio::test(start_paused = true)]
async fn drains_take_turns_although_one_or_both_of_their_nodes_cannot_be_marked() {
    for unmarked in [&[0][..], &[1], &[0, 1]] {
        let mut sim = Simulation::default();
        let ids = sim.add_group(ScalingGroup::attached("workers", CLUSTER, 4).limited(1, 6));
        let db = Workload::new("StatefulSet", "shop", "db", 3).with(|it| it.behaviour.starts_in = minutes(2));
        sim.add_workload(db, &[&ids[0], &ids[1], &ids[2]]);
        for &index in unmarked {
            let fails = Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["change_node"]);
            sim.inject(fails.about(sim.node(&ids[index]).unwrap().name));
        }
        ids[..2].iter().for_each(|id| sim.account.edit(|account| account.interrupt(id, Interruption::Spot)));
        sim.run_for(seconds(20)).await;
        assert!(unmarked.iter().all(|&index| !sim.node(&ids[index]).unwrap().unschedulable));
        assert_eq!(ready_at_evictions(&sim), [2], "{unmarked:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_marks_come_after_its_cordon_keeps_to_the_rank_that_others_see() {
    let mut sim = Simulation::default();
    let ids = sim.add_group(workers());
    let api = Workload::deployment("shop", "api", 2).with(|it| it.behaviour.eviction_takes = seconds(9));
    sim.add_workload(api, &[&ids[0], &ids[1]]);
    let node = sim.node(&ids[0]).unwrap().name;
    let refusal =
        || Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["change_node"]).about(&node);
    sim.inject(refusal().times(1));
    sim.inject(refusal().skip(1).lasting(seconds(6)));
    ids.iter().for_each(|id| sim.account.edit(|account| account.interrupt(id, Interruption::Spot)));
    sim.run_for(seconds(5)).await;
    assert!(
        sim.node(&ids[0])
            .is_some_and(|node| node.unschedulable && node.taints.iter().all(|it| it.key != RETIRING_TAINT))
    );
    sim.run_for(seconds(35)).await;
    assert!(sim.node(&ids[0]).unwrap().has_taint(RETIRING_TAINT));
    assert_eq!(ready_at_evictions(&sim), [1]);
}

#[tokio::test(start_paused = true)]
async fn a_workload_that_becomes_whole_beside_a_detached_pod_is_whole_at_the_drains_end() {
    let mut sim = Simulation::default();
    let ids = sim.add_group(workers());
    let api = Workload::deployment("shop", "api", 2).with(|it| it.behaviour.starts_in = seconds(25));
    sim.add_workload(api, &[&ids[0], &ids[1]]);
    let other = sim.node(&ids[1]).unwrap().name;
    sim.cluster.edit(|cluster| {
        cluster.policy.rules.budget.nodes = Amount::Count(2);
        cluster.stop_kubelet(&other);
    });
    retire(&sim, &ids[0]);
    assert!(sim.run_until(minutes(4), |world| detached_pod(world).is_some()).await);
    sim.cluster.edit(|cluster| cluster.start_kubelet(&other));
    let detached_at = sim.now();
    let has_gone =
        |world: &World| world.retirement(&ids[0]).is_some_and(|it| it.status.termination.is_some());
    assert!(sim.run_until(minutes(10), has_gone).await);
    assert!(sim.now() >= detached_at + seconds(25 + 30));
}

#[tokio::test(start_paused = true)]
async fn a_scale_in_during_a_retirement_keeps_the_pace_while_aws_cannot_say_whether_a_hook_holds_it() {
    let mut sim = Simulation::default();
    let id = sim.add_group(workers()).remove(0);
    let db = Workload::new("StatefulSet", "shop", "db", 3).with(|it| it.behaviour.starts_in = seconds(40));
    sim.add_workload(db, &[&id; 3]);
    sim.account
        .edit(|account| account.groups.get_mut("workers").unwrap().launch_failure = Some("full".into()));
    retire(&sim, &id);
    sim.run_for(minutes(2)).await;
    sim.inject(failing(&["groups_tagged", "hooks"]).lasting(minutes(2)));
    sim.courier = Box::new(|_| Vec::new());
    sim.account.edit(|account| account.terminate_member(&id, true)).unwrap();
    assert!(sim.run_until(minutes(1), |world| !ready_at_evictions(world).is_empty()).await);
    sim.inject(failing(&["members"]).lasting(seconds(30)));
    sim.run_for(seconds(30)).await;
    assert!(!sim.retirement(&id).unwrap().status.has(CauseKind::TerminateHook));
    sim.run_for(minutes(8)).await;
    sim.assert_safe();
    assert_eq!(ready_at_evictions(&sim), [2, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn an_interrupted_node_waits_for_another_drains_slow_eviction_to_show() {
    let mut sim = Simulation::default();
    let ids = sim.add_group(ScalingGroup::attached("workers", CLUSTER, 3).limited(1, 6));
    let api = Workload::deployment("shop", "api", 2)
        .with(|it| (it.behaviour.eviction_takes, it.behaviour.starts_in) = (seconds(9), seconds(20)));
    sim.add_workload(api, &[&ids[0], &ids[1]]);
    sim.account.edit(|account| account.terminate_member(&ids[0], true)).unwrap();
    sim.run_for(seconds(2)).await;
    sim.account.edit(|account| account.interrupt(&ids[1], Interruption::Spot));
    sim.run_for(minutes(2)).await;
    sim.assert_safe();
    assert!(matches!(ready_at_evictions(&sim)[..], [(1..), (1..)]), "{:?}", ready_at_evictions(&sim));
}

#[tokio::test(start_paused = true)]
async fn pods_of_a_node_that_has_registered_again_keep_their_pace_although_its_cordon_is_not_recorded() {
    let (mut sim, id) = with_api(0);
    sim.add_workload(Workload::job("shop", "batch", minutes(10)).with(|it| it.retries = 0), &[&id]);
    sim.account.edit(|account| account.terminate_member(&id, true)).unwrap();
    sim.run_for(minutes(2)).await;
    sim.inject(failing(&["find_node"]).lasting(seconds(70)));
    sim.run_for(seconds(20)).await;
    sim.register_again(&id, "z-second");
    let db = Workload::new("StatefulSet", "shop", "db", 3).with(|it| it.behaviour.starts_in = seconds(40));
    sim.add_workload(db, &[&id; 3]);
    let db = sim.cluster.read(|it| Vec::from_iter(it.pods_on("z-second").map(|pod| pod.name.clone())));
    let now = sim.now();
    db.iter().for_each(|pod| sim.cluster.edit(|it| it.edit_pod(pod, |it| it.pod.created_at = now)));
    sim.inject(failing(&["store_retirement"]).lasting(seconds(100)));
    sim.run_for(minutes(8)).await;
    assert_eq!(ready_at_evictions(&sim), [2, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_to_skip_is_not_evicted_because_aws_is_slow_to_say_which_rules_apply() {
    for slow_reads in 1..=2 {
        let mut sim = Simulation::default();
        let id = sim.add_group(workers()).remove(0);
        sim.add_workload(
            Workload::deployment("shop", "api", 1).with(|it| it.template.grace = minutes(5)),
            &[&id],
        );
        let policy = json!({
            "workloads": [{"name": "all", "namespaces": ["shop"], "action": "Skip"}],
            "overrides": [{"groups": ["other"], "drain": {"localVolumes": "Discard"}}],
        });
        sim.cluster.edit(|cluster| cluster.policy = Policy::from_spec(&policy).unwrap());
        sim.next_sweep = None;
        sim.inject(Rule::new(InjectedFault::Slow(seconds(3))).calls(&["groups"]).times(slow_reads));
        sim.account.edit(|account| account.interrupt(&id, Interruption::Spot));
        sim.run_for(minutes(2)).await;
        assert_eq!(sim.calls("evict"), [], "{slow_reads}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_the_cached_list_lacks_still_goes_before_those_of_a_higher_order() {
    let (mut sim, id) = with_api(2);
    let policy = json!({"workloads": [{"name": "first", "namespaces": ["early"], "order": -1}]});
    sim.cluster.edit(|cluster| cluster.policy = Policy::from_spec(&policy).unwrap());
    // A drain that fails at once has the cache filled.
    sim.inject(Rule::new(InjectedFault::Stale(minutes(1))).calls(&["cached_pods_on"]).skip(1));
    sim.inject(failing(&["pods_of"]).lasting(seconds(40)));
    sim.account.edit(|account| account.terminate_member(&id, true)).unwrap();
    sim.run_for(seconds(25)).await;
    sim.add_workload(Workload::new("StatefulSet", "early", "db", 1), &[&id]);
    sim.run_for(minutes(5)).await;
    assert_eq!(sim.cluster.read(|cluster| cluster.removals[0].pod.name.namespace.clone()), "early");
}
