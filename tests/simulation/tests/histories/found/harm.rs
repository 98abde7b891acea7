use offramp_core::{
    kubernetes::{
        Node, NodePool,
        node_changes::{self, NodeChange, OUT_OF_SERVICE_TAINT},
    },
    record::blocker::Reason,
};

use super::*;

fn outcome(world: &World, id: &InstanceId) -> Option<Outcome> {
    world.retirement(id).and_then(|record| record.status.outcome)
}

#[tokio::test(start_paused = true)]
async fn terminating_a_stopped_instance_does_not_turn_its_lost_pods_into_a_clean_drain() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.account.edit(|account| account.timings.health_check = minutes(3));
    sim.account.edit(|account| account.stop_instance(&ids[0])).unwrap();
    sim.run_for(seconds(25)).await;
    // The roll's cause begins a second attempt, which the termination ends.
    sim.cluster
        .edit(|cluster| cluster.edit_roll("all", |spec| (spec.group, spec.all) = ("workers".into(), true)));
    sim.settle().await;
    sim.assert_safe();
    assert!(!sim.retirement(&ids[0]).unwrap().status.earlier_episodes.is_empty());
    assert_eq!(outcome(&sim, &ids[0]), Some(Outcome::Undrained));
}

#[tokio::test(start_paused = true)]
async fn pods_that_were_freed_while_no_record_could_be_stored_are_no_clean_drain() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let id = &ids[0];
    sim.account.edit(|account| account.timings.health_check = minutes(10));
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["store_retirement"]));
    sim.account.edit(|account| account.stop_instance(id)).unwrap();
    let is_tainted = |node: Node| node.has_taint(OUT_OF_SERVICE_TAINT);
    assert!(sim.run_until(minutes(2), |world| world.node(id).is_some_and(is_tainted)).await);
    // The wake-ups' copies are the only other account of those pods.
    sim.run_for(minutes(1)).await;
    sim.kill_processes();
    sim.account.edit(|account| account.wake_queue.messages.clear());
    sim.clear_faults();
    sim.run_for(minutes(15)).await;
    sim.assert_safe();
    assert_eq!(outcome(&sim, id), Some(Outcome::Undrained));
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_returns_from_a_root_volume_swap_names_the_pods_that_last_call_stopped() {
    let group = workers().with_hook(Hook::new(LAUNCH_HOOK, Transition::Launch));
    let (mut sim, ids) = with(Simulation::default(), group);
    forbid_evictions(&mut sim, "web");
    sim.cluster.edit(|cluster| cluster.policy.rules.drain.hook_deadline.0 = minutes(3));
    sim.account.edit(|account| account.send_away(&ids[0], Destination::Group, "a new root volume"));
    sim.settle().await;
    sim.assert_safe();
    let pod = sim.cluster.read(|cluster| cluster.removals[0].pod.name.to_string());
    assert!(sim.retirement(&ids[0]).unwrap().status.outcome_reason.unwrap().contains(&pod));
}

#[tokio::test(start_paused = true)]
async fn pods_that_a_drain_still_waited_for_are_no_clean_drain_when_they_were_freed_unrecorded() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let id = &ids[0];
    forbid_evictions(&mut sim, "web");
    sim.account.edit(|account| account.timings.health_check = minutes(10));
    sim.account.edit(|account| account.interrupt(id, Interruption::SpotStop));
    sim.run_for(seconds(20)).await;
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["store_retirement"]));
    sim.account.edit(|account| account.stop_instance(id)).unwrap();
    let is_tainted = |node: Node| node.has_taint(OUT_OF_SERVICE_TAINT);
    assert!(sim.run_until(minutes(2), |world| world.node(id).is_some_and(is_tainted)).await);
    sim.kill_processes();
    sim.account.edit(|account| account.wake_queue.messages.clear());
    sim.clear_faults();
    sim.run_for(minutes(15)).await;
    sim.assert_safe();
    assert_eq!(outcome(&sim, id), Some(Outcome::Undrained));
}

/// Its one local volume names a Node that the instance had before, under an unusual name.
fn with_a_volume_on_an_earlier_node() -> (Simulation, InstanceId) {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.register_again(&ids[0], "a-first");
    sim.cluster.edit(|cluster| cluster.add_local_volume(ObjectName::new("shop", "data"), "a-first"));
    sim.register_again(&ids[0], "z-second");
    (sim, ids[0].clone())
}

#[tokio::test(start_paused = true)]
async fn a_volume_of_an_instances_earlier_node_holds_a_voluntary_retirement() {
    let (mut sim, id) = with_a_volume_on_an_earlier_node();
    retire(&sim, &id);
    sim.run_for(minutes(15)).await;
    assert!(sim.retirement(&id).unwrap().status.is_blocked_by(Reason::LocalVolume));
    assert_eq!((sim.calls("resize"), sim.calls("terminate_member")), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_volume_of_an_instances_earlier_node_is_named_when_it_is_lost() {
    let (mut sim, id) = with_a_volume_on_an_earlier_node();
    sim.run_for(minutes(10)).await;
    sim.account.edit(|account| account.interrupt(&id, Interruption::Spot));
    sim.settle().await;
    assert_eq!(outcome(&sim, &id), Some(Outcome::Forced));
    assert!(sim.retirement(&id).unwrap().status.outcome_reason.unwrap().contains("shop/data"));
}

#[tokio::test(start_paused = true)]
async fn karpenters_instance_still_goes_if_it_had_another_node_than_the_one_that_was_deleted() {
    let (mut sim, _) = with(Simulation::default(), workers());
    let id = sim.add_node_pool(NodePool { name: "pool".into(), ..NodePool::default() }, 1).remove(0);
    sim.inject(Rule::new(InjectedFault::Slow(seconds(2))).calls(&["delete_node"]).times(1));
    retire(&sim, &id);
    let is_sent = |world: &World| world.retirement(&id).unwrap().status.termination.is_some();
    assert!(sim.run_until(minutes(5), is_sent).await);
    sim.register_again(&id, "z-second");
    sim.settle().await;
    sim.assert_safe();
    assert!(!sim.account.read(|account| account.machines[&id].instance.state.is_up()));
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_joined_and_went_while_the_cluster_could_not_be_read_is_no_clean_drain() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.account.edit(|account| account.set_desired("workers", 3)).unwrap();
    sim.run_for(seconds(20)).await;
    let id =
        sim.account.read(|account| account.machines.keys().find(|id| !ids.contains(id)).cloned()).unwrap();
    sim.account.edit(|account| account.interrupt(&id, Interruption::Spot));
    sim.run_for(seconds(5)).await;
    assert!(sim.node(&id).is_none() && sim.retirement(&id).is_some());
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).api(Api::Cluster).lasting(minutes(4)));
    sim.run_for(minutes(15)).await;
    assert_eq!(outcome(&sim, &id), Some(Outcome::Undrained));
}

#[tokio::test(start_paused = true)]
async fn a_lost_volume_is_named_although_nodes_cannot_be_listed() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.register_again(&ids[0], "a-name");
    sim.cluster.edit(|cluster| cluster.add_local_volume(ObjectName::new("shop", "data"), "a-name"));
    sim.run_for(minutes(10)).await;
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["nodes"]));
    sim.account.edit(|account| account.interrupt(&ids[0], Interruption::Spot));
    sim.run_for(minutes(5)).await;
    assert!(sim.retirement(&ids[0]).unwrap().status.outcome_reason.unwrap().contains("shop/data"));
}

#[tokio::test(start_paused = true)]
async fn an_earlier_empty_node_does_not_stand_in_for_one_that_was_deleted_before_its_pods_were_listed() {
    let mut sim = Simulation::default();
    let id = &sim.add_group(workers())[0];
    sim.register_again(id, "a-second");
    sim.add_workload(Workload::deployment("shop", "api", 1), &[id]);
    sim.inject(Rule::new(InjectedFault::CrashBefore).calls(&["change_node"]).times(1));
    sim.account.edit(|account| account.stop_instance(id)).unwrap();
    sim.run_for(seconds(2)).await;
    sim.cluster.edit(|cluster| cluster.delete_node("a-second"));
    assert!(sim.run_until(minutes(5), |world| outcome(world, id).is_some()).await);
    assert_eq!(outcome(&sim, id), Some(Outcome::Undrained));
}

fn with_a_warm_pool() -> (Simulation, InstanceId) {
    let mut group = workers();
    group.reuses_instances = true;
    let (sim, ids) = with(Simulation::default(), group);
    (sim, ids[0].clone())
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_is_terminated_as_its_group_pools_it_names_its_lost_volume() {
    let (mut sim, id) = with_a_warm_pool();
    sim.account.edit(|account| account.groups.get_mut("workers").unwrap().hooks.clear());
    let hanging =
        Workload::local_stateful_set("shop", "cache", 1).with(|it| it.behaviour.eviction_takes = seconds(30));
    sim.add_workload(hanging, &[&id]);
    sim.account.edit(|account| account.terminate_instance(&id)).unwrap();
    sim.run_for(seconds(1)).await;
    sim.account.edit(|account| account.send_away(&id, Destination::WarmPool, "scale-in"));
    assert!(sim.run_until(minutes(5), |world| outcome(world, &id).is_some()).await);
    let reason = sim.retirement(&id).unwrap().status.outcome_reason.unwrap();
    assert!(reason.contains("was terminated") && reason.contains("shop/data-cache-0"), "{reason}");
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_is_terminated_unseen_on_its_way_into_the_warm_pool_is_no_clean_drain() {
    let (mut sim, id) = with_a_warm_pool();
    sim.account.edit(|account| account.timings.health_check = minutes(10));
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).api(Api::Cluster).lasting(minutes(2)));
    sim.account.edit(|account| account.send_away(&id, Destination::WarmPool, "scale-in"));
    sim.run_for(seconds(5)).await;
    sim.account.edit(|account| account.terminate_instance(&id)).unwrap();
    assert!(sim.run_until(minutes(10), |world| outcome(world, &id).is_some()).await);
    assert_eq!(outcome(&sim, &id), Some(Outcome::Undrained));
}

#[tokio::test(start_paused = true)]
async fn a_roll_is_not_blamed_for_what_an_instance_lost_while_the_roll_had_yet_to_begin() {
    let (mut sim, id) = with_a_warm_pool();
    let roll = |sim: &Simulation, name, after: &[&str]| {
        let after = after.iter().map(ToString::to_string).collect();
        sim.cluster.edit(|it| {
            it.edit_roll(name, |spec| (spec.group, spec.all, spec.after) = ("workers".into(), true, after))
        });
    };
    roll(&sim, "later", &["first"]);
    sim.account.edit(|account| account.timings.health_check = minutes(30));
    sim.run_for(minutes(2)).await;
    sim.account.edit(|account| account.stop_instance(&id)).unwrap();
    sim.run_for(minutes(2)).await;
    assert_eq!(outcome(&sim, &id), Some(Outcome::Undrained));
    sim.account.edit(|account| account.start_instance(&id)).unwrap();
    sim.run_for(minutes(5)).await;
    roll(&sim, "later", &[]);
    sim.settle().await;
    sim.assert_safe();
    let phase = sim.cluster.read(|cluster| cluster.rolls().next().unwrap().status.phase);
    assert_eq!(phase, offramp_core::roll::RollPhase::Succeeded);
}

#[tokio::test(start_paused = true)]
async fn a_last_call_for_a_pod_that_has_left_by_itself_is_no_harm() {
    let mut sim = Simulation::default();
    let id = sim.add_group(workers()).remove(0);
    sim.add_workload(Workload::stateful_set("shop", "db", 1), &[&id]);
    forbid_evictions(&mut sim, "db");
    sim.inject(Rule::new(InjectedFault::Slow(seconds(1) / 2)).calls(&["delete_pod"]));
    let pod = ObjectName::new("shop", "db-0");
    sim.account.edit(|account| account.interrupt(&id, Interruption::Spot));
    let is_called =
        |world: &World| world.retirement(&id).and_then(|it| it.status.drain).is_some_and(|it| it.last_call);
    assert!(sim.run_until(minutes(2), is_called).await);
    sim.cluster.edit(|cluster| cluster.remove_pod(&pod, seconds(0), offramp_sim::cluster::Way::ByAnother));
    sim.run_for(minutes(3)).await;
    assert_eq!(sim.calls("delete_pod").len(), 1);
    assert_eq!(sim.retirement(&id).unwrap().status.outcome, Some(Outcome::Drained));
}

/// Its drain waits for a pod that a PDB holds.
async fn with_a_held_drain() -> (Simulation, InstanceId) {
    let (mut sim, ids) = with(Simulation::default(), workers());
    forbid_evictions(&mut sim, "web");
    sim.account.edit(|account| account.timings.health_check = minutes(10));
    sim.account.edit(|account| account.interrupt(&ids[0], Interruption::SpotStop));
    sim.run_for(seconds(20)).await;
    (sim, ids[0].clone())
}

/// Does what a function does that finds the machine off and can store nothing.
#[allow(clippy::unwrap_used)]
fn free_pods(sim: &Simulation, id: &InstanceId) {
    let node = sim.node(id).unwrap();
    let mut marks = node_changes::ours(&node);
    marks.insert(NodeChange::OutOfService);
    let freed = node_changes::with_changes(&node, &marks).unwrap();
    sim.cluster.edit(|cluster| cluster.edit_node(&node.name, |node| *node = freed));
}

#[tokio::test(start_paused = true)]
async fn pods_that_were_freed_unrecorded_are_no_clean_drain_to_a_worker_that_cannot_ask_ec2() {
    let (mut sim, id) = with_a_held_drain().await;
    sim.inject(failing(&["instances"]).lasting(minutes(2)));
    sim.inject(failing(&["retirement", "pods_on", "cached_pods_on"]).lasting(seconds(50)));
    sim.kill_processes();
    sim.account.edit(|account| account.stop_instance(&id)).unwrap();
    sim.run_for(seconds(48)).await;
    free_pods(&sim, &id);
    sim.run_for(seconds(70)).await;
    assert!(sim.retirement(&id).unwrap().status.drain.unwrap().drained_at.is_some());
    sim.run_for(minutes(3)).await;
    assert_eq!(outcome(&sim, &id), Some(Outcome::Undrained));
}

#[tokio::test(start_paused = true)]
async fn pods_that_are_freed_between_the_reads_of_the_node_and_of_its_pods_are_no_clean_drain() {
    let (mut sim, id) = with_a_held_drain().await;
    sim.inject(failing(&["pods_on", "cached_pods_on"]).lasting(seconds(19)));
    sim.inject(Rule::new(InjectedFault::Slow(seconds(2))).calls(&["pods_on"]));
    sim.kill_processes();
    sim.account.edit(|account| account.stop_instance(&id)).unwrap();
    sim.run_for(seconds(21)).await;
    assert!(!sim.is_idle() && sim.retirement(&id).unwrap().status.drain.unwrap().is_clean());
    let node = sim.node(&id).unwrap().name;
    sim.cluster.edit(|cluster| cluster.set_condition(&node, "Ready", "Unknown"));
    free_pods(&sim, &id);
    assert!(sim.run_until(minutes(3), |world| outcome(world, &id).is_some()).await);
    assert_eq!(outcome(&sim, &id), Some(Outcome::Undrained));
}

#[tokio::test(start_paused = true)]
async fn pods_are_named_whose_node_was_deleted_before_they_were_listed() {
    let mut sim = Simulation::default();
    let id = &sim.add_group(workers())[0];
    sim.add_workload(Workload::stateful_set("shop", "db", 1), &[id]);
    sim.inject(Rule::new(InjectedFault::CrashAfter).calls(&["change_node"]).times(1));
    sim.account.edit(|account| account.terminate_instance(id)).unwrap();
    sim.run_for(seconds(2)).await;
    assert_eq!(sim.retirement(id).unwrap().status.drain.unwrap().pods, 0);
    let node = sim.node(id).unwrap().name;
    sim.cluster.edit(|cluster| cluster.delete_node(&node));
    assert!(sim.run_until(minutes(5), |world| outcome(world, id).is_some()).await);
    assert!(sim.retirement(id).unwrap().status.outcome_reason.unwrap().contains("shop/db-0"));
}

#[tokio::test(start_paused = true)]
async fn a_cached_list_of_a_dead_node_does_not_lose_pods_that_left_long_ago() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let id = &ids[0];
    sim.inject(Rule::new(InjectedFault::Stale(seconds(5))).calls(&["cached_pods_on"]).skip(1));
    sim.account.edit(|account| account.timings.health_check = minutes(2));
    sim.account.edit(|account| account.interrupt(id, Interruption::SpotStop));
    assert!(sim.run_until(minutes(4), |world| outcome(world, id) == Some(Outcome::Drained)).await);
    sim.inject(failing(&["instances"]).lasting(minutes(3)));
    sim.run_for(minutes(10)).await;
    assert_eq!(sim.retirement(id).unwrap().status.earlier_episodes.len(), 1);
    assert_eq!(outcome(&sim, id), Some(Outcome::Drained));
}

#[tokio::test(start_paused = true)]
async fn pods_that_a_kubelet_stops_on_its_return_are_not_lost_whatever_ec2_says() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let (id, node) = (&ids[0], sim.node(&ids[0]).unwrap().name);
    sim.cluster.edit(|cluster| cluster.stop_kubelet(&node));
    sim.run_for(minutes(1)).await;
    sim.account.edit(|account| account.interrupt(id, Interruption::Spot));
    sim.run_for(seconds(10)).await;
    assert!(!sim.retirement(id).unwrap().status.drain.unwrap().lost_pods.is_empty());
    sim.inject(failing(&["instances"]).lasting(seconds(110)));
    sim.cluster.edit(|cluster| cluster.start_kubelet(&node));
    assert!(sim.run_until(minutes(5), |world| outcome(world, id).is_some()).await);
    assert_eq!(outcome(&sim, id), Some(Outcome::Drained));
}

#[tokio::test(start_paused = true)]
async fn a_stale_list_of_a_pod_whose_eviction_spent_its_jobs_last_retry_leads_to_no_harm() {
    let mut sim = Simulation::default();
    let id = sim.add_group(workers()).remove(0);
    let mut job = Workload::job("shop", "batch", minutes(20)).with(|it| it.retries = 1);
    job.template.grace = seconds(110);
    sim.add_workload(job, &[&id]);
    sim.inject(Rule::new(InjectedFault::Stale(seconds(5))).calls(&["cached_pods_on"]).skip(1));
    sim.account.edit(|account| account.interrupt(&id, Interruption::Spot));
    assert!(sim.run_until(minutes(5), |world| outcome(world, &id).is_some()).await);
    assert_eq!((sim.calls("evict").len(), outcome(&sim, &id)), (1, Some(Outcome::Drained)));
}

#[tokio::test(start_paused = true)]
async fn a_last_call_that_is_not_sent_because_its_record_had_changed_is_no_harm() {
    let mut sim = Simulation::default();
    let id = sim.add_group(workers()).remove(0);
    sim.add_workload(Workload::stateful_set("shop", "db", 1), &[&id]);
    forbid_evictions(&mut sim, "db");
    sim.account.edit(|account| account.interrupt(&id, Interruption::Spot));
    sim.run_for(seconds(79)).await;
    sim.inject(Rule::new(InjectedFault::Slow(seconds(2))).calls(&["store_retirement"]));
    sim.run_for(seconds(2)).await;
    retire(&sim, &id);
    let pod = ObjectName::new("shop", "db-0");
    sim.cluster.edit(|cluster| cluster.remove_pod(&pod, seconds(0), offramp_sim::cluster::Way::ByAnother));
    sim.run_for(minutes(3)).await;
    assert_eq!(sim.calls("delete_pod"), []);
    assert_eq!(outcome(&sim, &id), Some(Outcome::Drained));
}

fn reason(world: &World, id: &InstanceId) -> String {
    world.retirement(id).and_then(|record| record.status.outcome_reason).unwrap_or_default()
}

#[tokio::test(start_paused = true)]
async fn pods_are_not_freed_before_a_second_try_to_record_their_names() {
    let mut sim = Simulation::default();
    let id = &sim.add_group(workers())[0];
    sim.add_workload(Workload::stateful_set("shop", "db", 1), &[id]);
    sim.account.edit(|account| account.timings.health_check = minutes(10));
    sim.next_sweep = None;
    sim.inject(failing(&["retirement"]).lasting(seconds(61)));
    sim.inject(failing(&["find_node", "node"]).lasting(seconds(50)));
    sim.account.edit(|account| account.stop_instance(id)).unwrap();
    let listed_at = |sim: &Simulation| sim.calls("pods_on").first().map(|call| call.at);
    while listed_at(&sim).is_none() {
        sim.run_for(seconds(1) / 10).await;
    }
    sim.clear_faults();
    let is_tainted = |node: Node| node.has_taint(OUT_OF_SERVICE_TAINT);
    assert!(sim.run_until(seconds(5), |world| world.node(id).is_some_and(is_tainted)).await);
    let drain = sim.retirement(id).and_then(|record| record.status.drain).unwrap();
    assert_eq!(drain.lost_pods, [ObjectName::new("shop", "db-0")].into());
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_begins_on_a_node_whose_pods_were_freed_is_not_clean_once_the_node_has_gone() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let (id, node) = (&ids[0], sim.node(&ids[0]).unwrap().name);
    sim.account.edit(|account| account.groups.get_mut("workers").unwrap().hooks.clear());
    sim.account.edit(|account| account.timings.health_check = minutes(10));
    sim.next_sweep = None;
    sim.account.edit(|account| account.stop_instance(id)).unwrap();
    sim.inject(failing(&["retirement"]).lasting(seconds(100)));
    sim.cluster.edit(|cluster| cluster.set_condition(&node, "Ready", "Unknown"));
    free_pods(&sim, id);
    sim.run_for(seconds(10)).await;
    assert_eq!((sim.cluster.read(|cluster| cluster.pods_on(&node).count()), sim.calls("evict")), (0, vec![]));
    sim.cluster.edit(|cluster| cluster.remove_node(&node));
    assert!(sim.run_until(minutes(5), |world| outcome(world, id).is_some()).await);
    assert_eq!(outcome(&sim, id), Some(Outcome::Undrained));
}

#[tokio::test(start_paused = true)]
async fn a_job_is_not_called_lost_because_it_was_slow_to_be_read() {
    let mut sim = Simulation::default();
    let id = sim.add_group(workers()).remove(0);
    let mut job = Workload::job("shop", "batch", minutes(20)).with(|it| it.retries = 3);
    job.template.grace = seconds(105);
    sim.add_workload(job, &[&id]);
    sim.inject(Rule::new(InjectedFault::Slow(seconds(4))).calls(&["owner"]).times(1));
    sim.account.edit(|account| account.interrupt(&id, Interruption::Spot));
    assert!(sim.run_until(minutes(5), |world| outcome(world, &id).is_some()).await);
    assert_eq!(outcome(&sim, &id), Some(Outcome::Drained));
}

#[tokio::test(start_paused = true)]
async fn a_teardown_deletes_no_pod_that_only_a_stale_list_still_shows() {
    let mut sim = Simulation::default();
    let id = sim.add_group(workers()).remove(0);
    sim.add_workload(Workload::stateful_set("shop", "db", 1), &[&id]);
    forbid_evictions(&mut sim, "db");
    sim.account.edit(|account| account.terminate_member(&id, true)).unwrap();
    sim.run_for(seconds(50)).await;
    sim.inject(Rule::new(InjectedFault::Stale(minutes(1))).calls(&["cached_pods_on"]));
    let (pod, until) = (ObjectName::new("shop", "db-0"), sim.now() + minutes(30));
    sim.cluster.edit(|cluster| {
        cluster.remove_pod(&pod, seconds(0), offramp_sim::cluster::Way::ByAnother);
        cluster.policy.teardown_until = Some(until);
    });
    assert!(sim.run_until(minutes(5), |world| outcome(world, &id).is_some()).await);
    assert_eq!((sim.calls("delete_pod"), outcome(&sim, &id)), (vec![], Some(Outcome::Drained)));
}

#[tokio::test(start_paused = true)]
async fn a_repeated_wake_up_does_not_bring_back_losses_that_a_returning_kubelet_has_disproved() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let (id, node) = (&ids[0], sim.node(&ids[0]).unwrap().name);
    sim.cluster.edit(|cluster| cluster.stop_kubelet(&node));
    sim.inject(failing(&["complete"]).lasting(minutes(6)));
    sim.account.edit(|account| account.terminate_member(id, true)).unwrap();
    sim.run_for(minutes(4)).await;
    assert!(sim.retirement(id).unwrap().status.drain.unwrap().dead_node);
    // The worker dies, so its wake-up comes again with the copy that it had.
    sim.cluster.edit(|cluster| cluster.start_kubelet(&node));
    sim.inject(Rule::new(InjectedFault::CrashBefore).calls(&["wake"]).lasting(minutes(2)));
    assert!(sim.run_until(minutes(10), |world| outcome(world, id).is_some()).await);
    assert_eq!(outcome(&sim, id), Some(Outcome::Drained));
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_stopped_while_ec2_could_not_be_asked_is_not_said_to_have_a_dead_kubelet() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.inject(failing(&["instances"]).lasting(minutes(5)));
    sim.account.edit(|account| account.stop_instance(&ids[0])).unwrap();
    assert!(sim.run_until(minutes(10), |world| outcome(world, &ids[0]).is_some()).await);
    assert!(sim.retirement(&ids[0]).unwrap().status.drain.unwrap().dead_node);
    assert_eq!(outcome(&sim, &ids[0]), Some(Outcome::Undrained), "{}", reason(&sim, &ids[0]));
}

#[tokio::test(start_paused = true)]
async fn a_roll_tells_of_pods_that_an_instance_lost_before_it_was_started_again_and_drained() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.cluster.edit(|cluster| cluster.policy.rules.budget.nodes = Amount::Count(1));
    sim.account.edit(|account| account.timings.health_check = minutes(30));
    sim.cluster
        .edit(|cluster| cluster.edit_roll("all", |spec| (spec.group, spec.all) = ("workers".into(), true)));
    let is_waiting =
        |world: &World, id| world.retirement(id).is_some_and(|it| it.status.started_at.is_none());
    assert!(sim.run_until(minutes(3), |world| ids.iter().all(|id| world.retirement(id).is_some())).await);
    sim.run_for(seconds(5)).await;
    let id = ids.iter().find(|id| is_waiting(&sim, id)).unwrap();
    // No sweep sees the first attempt's outcome.
    sim.inject(failing(&["rolls"]).lasting(minutes(8)));
    sim.account.edit(|account| account.stop_instance(id)).unwrap();
    sim.run_for(minutes(1)).await;
    assert_eq!(outcome(&sim, id), Some(Outcome::Undrained));
    sim.account.edit(|account| account.start_instance(id)).unwrap();
    let restored = node_changes::with_changes(&sim.node(id).unwrap(), &[].into()).unwrap();
    sim.cluster.edit(|cluster| cluster.edit_node(&restored.name.clone(), |node| *node = restored));
    sim.run_for(minutes(3)).await;
    sim.account.edit(|account| account.terminate_member(id, false)).unwrap();
    sim.settle().await;
    sim.assert_safe();
    assert_eq!(outcome(&sim, id), Some(Outcome::Drained));
    let phase = sim.cluster.read(|cluster| cluster.rolls().next().unwrap().status.phase);
    assert_eq!(phase, offramp_core::roll::RollPhase::Incomplete);
}
