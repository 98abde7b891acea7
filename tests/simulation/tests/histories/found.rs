//! Faults that seeded histories have found, each told by hand, since a seed's history changes with the engine.

use offramp_core::{
    InstanceId, minutes,
    notice::Transition,
    objects::{ObjectName, Refusal},
    ownership::LAUNCH_HOOK,
    policy::Amount,
    record::{Outcome, Raise},
    seconds,
};
use offramp_engine::FaultKind;
use offramp_sim::{
    Journal, World,
    account::{Ending, Hook, Interruption, ScalingGroup},
    cluster::Workload,
    world::CLUSTER,
};
use offramp_simulation::{Mishap, Rule, Simulation};

fn workers() -> ScalingGroup {
    ScalingGroup::attached("workers", CLUSTER, 2).limited(1, 6)
}

fn with(mut sim: Simulation, group: ScalingGroup) -> (Simulation, Vec<InstanceId>) {
    let ids = sim.add_group(group);
    sim.add_workload(Workload::deployment("shop", "web", 2), &[]);
    sim.cluster.edit(|cluster| cluster.policy.rules.budget.nodes = Amount::Count(2));
    (sim, ids)
}

fn retire(world: &World, id: &InstanceId) {
    let now = world.now();
    world.cluster.edit(|cluster| cluster.edit_retirement(id, |spec| spec.requested_at = Some(now)));
}

fn cancel(world: &World, id: &InstanceId) {
    let now = world.now();
    world.cluster.edit(|cluster| cluster.edit_retirement(id, |spec| spec.cancelled_at = Some(now)));
}

fn desired(world: &World) -> u32 {
    world.account.read(|account| account.groups["workers"].group.desired)
}

/// Asks for the retirement, and returns the instance that is launched for it.
async fn replacement_of(sim: &mut Simulation, id: &InstanceId) -> InstanceId {
    retire(sim, id);
    let newest = |world: &World| world.account.read(|account| account.machines.keys().nth(2).cloned());
    assert!(sim.run_until(minutes(2), |world| newest(world).is_some()).await);
    newest(sim).expect("an instance was launched")
}

async fn ends_at_its_old_size(mut sim: Simulation) {
    sim.settle().await;
    sim.assert_safe();
    assert_eq!(desired(&sim), 2);
}

#[tokio::test(start_paused = true)]
async fn a_lost_hook_on_the_way_to_a_warm_pool_is_recovered() {
    let (mut sim, _) = with(Simulation::default(), workers());
    sim.courier = Box::new(|_| Vec::new());
    sim.account.edit(|account| {
        account.groups.get_mut("workers").unwrap().reuses_instances = true;
        account.set_desired("workers", 1).unwrap();
    });
    sim.settle().await;
    assert!(matches!(sim.account.read(|account| account.ended_actions[0].1), Ending::Answered(..)));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_cancelled_before_any_sweep_still_ends() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    retire(&sim, &ids[0]);
    sim.run_for(seconds(5)).await;
    cancel(&sim, &ids[0]);
    sim.run_for(minutes(1)).await;
    let status = sim.retirement(&ids[0]).unwrap().status;
    assert_eq!((status.is_finished(), status.outcome), (true, Some(Outcome::Cancelled)));
}

#[tokio::test(start_paused = true)]
async fn retiring_a_replacement_too_costs_no_instance() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let new = replacement_of(&mut sim, &ids[0]).await;
    retire(&sim, &new);
    sim.run_for(minutes(15)).await;
    assert!(
        [&ids[0], &new].iter().all(|id| sim.retirement(id).unwrap().status.outcome == Some(Outcome::Drained))
    );
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_raise_is_taken_back_although_its_instance_is_being_reclaimed() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let new = replacement_of(&mut sim, &ids[0]).await;
    sim.account.edit(|account| account.interrupt(&new, Interruption::Spot));
    sim.run_for(seconds(20)).await;
    cancel(&sim, &ids[0]);
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_brief_refusal_does_not_write_a_raise_off() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    replacement_of(&mut sim, &ids[0]).await;
    sim.inject(Rule::new(Mishap::Fail(FaultKind::Refused)).calls(&["groups", "instances"]));
    cancel(&sim, &ids[0]);
    sim.run_for(minutes(3)).await;
    assert_eq!(sim.retirement(&ids[0]).unwrap().status.capacity.unwrap().raise, Raise::Confirmed);
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn an_unused_replacement_that_is_still_in_its_launch_hook_is_taken_back() {
    let (mut sim, ids) =
        with(Simulation::default(), workers().with_hook(Hook::new(LAUNCH_HOOK, Transition::Launch)));
    sim.courier = Box::new(|_| Vec::new());
    let new = replacement_of(&mut sim, &ids[0]).await;
    sim.next_sweep = Some(sim.now() + minutes(3));
    assert!(sim.run_until(minutes(2), |world| world.node(&new).is_some()).await);
    cancel(&sim, &ids[0]);
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn nothing_is_raised_while_a_scale_in_is_pending() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.account.edit(|account| {
        account.groups.get_mut("workers").unwrap().group.suspended.push("Terminate".into());
        account.set_desired("workers", 1).unwrap();
    });
    retire(&sim, &ids[0]);
    sim.run_for(minutes(5)).await;
    assert!(sim.retirement(&ids[0]).unwrap().status.is_active());
    assert_eq!(desired(&sim), 1);
}

#[tokio::test(start_paused = true)]
async fn two_raises_add_two_although_reads_are_stale() {
    for seed in 0..20 {
        let (mut sim, ids) = with(Simulation::new(seed, Journal::default()), workers());
        sim.inject(Rule::new(Mishap::Stale(seconds(5))).chance(0.6));
        ids.iter().for_each(|id| retire(&sim, id));
        sim.run_for(seconds(80)).await;
        sim.assert_safe();
        assert_eq!(desired(&sim), 4, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_that_can_be_read_but_not_written_makes_no_pass_spin() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.account.edit(|account| account.stop_instance(&ids[0])).unwrap();
    sim.run_for(seconds(10)).await;
    sim.inject(Rule::new(Mishap::Fail(FaultKind::Refused)).calls(&["store_retirement"]));
    sim.run_for(minutes(3)).await;
    let tries = sim.calls("store_retirement").len();
    assert!(tries < 200, "{tries} writes were tried");
    sim.settle().await;
    sim.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_shrink_that_is_throttled_is_tried_again() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    replacement_of(&mut sim, &ids[0]).await;
    sim.inject(Rule::new(Mishap::Fail(FaultKind::Busy)).calls(&["terminate_member", "resize"]).times(1));
    sim.account.edit(|account| {
        account.groups.get_mut("workers").unwrap().broken_image = true;
        account.terminate_member(&ids[0], false).unwrap();
    });
    sim.run_for(minutes(10)).await;
    assert_eq!(sim.calls("terminate_member").len(), 2);
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_retirement_does_not_take_back_anothers_launch() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.cluster.edit(|cluster| {
        cluster.edit_workload(&ObjectName::new("shop", "web"), |web| {
            web.behaviour.refusal = Some(Refusal::Webhook("no".into()));
        });
    });
    let first = replacement_of(&mut sim, &ids[0]).await;
    sim.run_for(minutes(2)).await;
    retire(&sim, &ids[1]);
    assert!(
        sim.run_until(minutes(2), |world| world.account.read(|account| account.machines.len() == 4)).await
    );
    cancel(&sim, &ids[0]);
    sim.run_for(seconds(30)).await;
    assert_eq!(sim.retirement(&ids[0]).unwrap().status.capacity.unwrap().handed_to, Some(first));
    sim.assert_safe();
}
