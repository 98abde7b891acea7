//! Instances that were launched for a node that then stayed.

use offramp_core::policy::Strategy;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_raise_that_is_handed_over_survives_a_failed_write_of_the_lease_and_the_deletion_of_its_new_record()
{
    let (mut sim, ids) = with(Simulation::default(), workers());
    refuse_evictions(&sim, true);
    let new = replacement_of(&mut sim, &ids[0]).await;
    sim.run_for(minutes(2)).await;
    // No sweep makes up for the write.
    sim.next_sweep = None;
    cancel(&sim, &ids[0]);
    assert!(sim.run_until(minutes(2), |world| world.retirement(&new).is_some()).await);
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).calls(&["store_lease"]).times(1));
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).calls(&["nodes", "rolls"]));
    sim.run_for(minutes(3)).await;
    assert!(sim.calls("store_lease").iter().any(|call| call.fault.is_some()));
    sim.cluster.edit(|cluster| cluster.remove_retirement(&new));
    refuse_evictions(&sim, false);
    sim.next_sweep = Some(sim.now());
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_replacement_that_a_restored_record_has_passed_over_is_still_taken_back() {
    let mut group = workers();
    group.zones.truncate(1);
    let (mut sim, ids) = with(Simulation::default(), group);
    refuse_evictions(&sim, true);
    sim.cluster.edit(|cluster| {
        (cluster.startup.taint, cluster.startup.takes) = (Some("agent-not-ready".into()), minutes(20));
    });
    let first = replacement_of(&mut sim, &ids[0]).await;
    sim.run_for(minutes(2)).await;
    // The second request is admitted before the raise is restored, and so starts later than its replacement.
    sim.cluster.edit(|cluster| (cluster.remove_retirement(&ids[0]), cluster.startup.taint = None));
    retire(&sim, &ids[0]);
    sim.inject(
        Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).calls(&["instances"]).about(&ids[0]).times(1),
    );
    sim.run_for(minutes(1)).await;
    sim.account
        .edit(|it| it.schedule_event(std::slice::from_ref(&first), "system-reboot", it.now() + minutes(50)));
    let has_another = |world: &World| {
        let replacement = world.retirement(&ids[0]).and_then(|it| it.status.capacity?.replacement);
        replacement.is_some_and(|id| id != first)
    };
    assert!(sim.run_until(minutes(10), has_another).await);
    cancel(&sim, &first);
    sim.run_for(minutes(2)).await;
    refuse_evictions(&sim, false);
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn an_unused_replacement_yields_the_last_healthy_target_to_the_node_that_needs_it() {
    let (mut sim, ids) =
        with(Simulation::default(), ScalingGroup::attached("workers", CLUSTER, 1).limited(1, 2));
    sim.add_load_balancer("web", seconds(5));
    sim.cluster.edit(|cluster| cluster.policy.rules.budget.nodes = Amount::Count(2));
    refuse_evictions(&sim, true);
    retire(&sim, &ids[0]);
    sim.run_for(minutes(3)).await;
    let new = sim.retirement(&ids[0]).unwrap().status.capacity.unwrap().replacement.unwrap();
    cancel(&sim, &ids[0]);
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).calls(&["targets"]));
    sim.run_for(minutes(2)).await;
    sim.cluster.edit(|cluster| cluster.policy.rules.replace.strategy = Strategy::DrainFirst);
    retire(&sim, &ids[0]);
    sim.run_for(minutes(2)).await;
    assert!([&ids[0], &new].iter().all(|id| sim.retirement(id).unwrap().status.is_active()));
    refuse_evictions(&sim, false);
    sim.clear_faults();
    sim.run_for(minutes(15)).await;
    sim.assert_safe();
    assert_eq!(sim.retirement(&ids[0]).unwrap().status.outcome, Some(Outcome::Drained));
}

#[tokio::test(start_paused = true)]
async fn an_unused_replacement_outlasts_a_refusal_that_is_longer_than_a_drain_may_stall() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.cluster.edit(|cluster| cluster.policy.rules.drain.give_up_after.0 = minutes(6));
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["terminate_member"]));
    leave_unused_replacement(&mut sim, &ids[0]).await;
    sim.run_for(minutes(15)).await;
    assert!(sim.calls("terminate_member").len() > 10);
    sim.clear_faults();
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_restored_record_knows_its_replacement_although_ec2s_clock_is_behind() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    refuse_evictions(&sim, true);
    let new = replacement_of(&mut sim, &ids[0]).await;
    sim.run_for(minutes(2)).await;
    let began_at = sim.retirement(&ids[0]).unwrap().status.started_at.unwrap();
    sim.account.edit(|it| it.machines.get_mut(&new).unwrap().instance.launched_at = began_at - seconds(3));
    sim.cluster.edit(|cluster| cluster.remove_retirement(&ids[0]));
    ends_at_its_old_size(sim).await;
}
