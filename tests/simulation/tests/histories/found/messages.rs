//! Messages that were lost or came at a bad time.

use offramp_core::aws::{HookResult, ownership::TERMINATE_HOOK};
use offramp_engine::HookCall;
use offramp_sim::cluster::pdb;

use super::*;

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
async fn a_record_that_can_be_read_but_not_written_makes_no_pass_spin() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.account.edit(|account| account.stop_instance(&ids[0])).unwrap();
    sim.run_for(seconds(10)).await;
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["store_retirement"]));
    sim.run_for(minutes(3)).await;
    let tries = sim.calls("store_retirement").len();
    assert!(tries < 200, "{tries} writes were tried");
    sim.settle().await;
    sim.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_lost_hook_is_recovered_although_the_machine_went_down_on_its_way_to_a_warm_pool() {
    let (mut sim, _) = with(Simulation::default(), workers());
    sim.courier = Box::new(|_| Vec::new());
    sim.next_sweep = Some(sim.now() + minutes(2));
    sim.account.edit(|account| {
        account.groups.get_mut("workers").unwrap().reuses_instances = true;
        account.set_desired("workers", 1).unwrap();
    });
    sim.run_for(seconds(30)).await;
    let held = sim.account.read(|account| account.actions().next().unwrap().instance.clone());
    sim.account.edit(|account| account.stop_instance(&held)).unwrap();
    sim.settle().await;
    assert!(matches!(sim.account.read(|account| account.ended_actions[0].1), Ending::Answered(..)));
}

#[tokio::test(start_paused = true)]
async fn a_spot_notice_waits_for_ec2_to_list_a_new_instance() {
    let (mut sim, _) = with(Simulation::default(), workers());
    sim.inject(Rule::new(InjectedFault::Stale(seconds(20))).lasting(seconds(15)));
    sim.run_for(seconds(1)).await;
    sim.account.edit(|account| account.set_desired("workers", 3)).unwrap();
    let newest = |world: &World| world.account.read(|account| account.machines.keys().nth(2).cloned());
    assert!(sim.run_until(seconds(10), |world| newest(world).is_some()).await);
    let new = newest(&sim).unwrap();
    sim.account.edit(|account| account.interrupt(&new, Interruption::Spot));
    sim.run_for(seconds(30)).await;
    assert!(sim.retirement(&new).unwrap().status.has(CauseKind::Spot));
}

#[tokio::test(start_paused = true)]
async fn an_interruption_that_ran_its_course_during_an_outage_is_not_reported_as_drained() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).api(Api::Cluster));
    sim.account.edit(|account| account.interrupt(&ids[0], Interruption::Spot));
    sim.run_for(minutes(4)).await;
    assert!(sim.node(&ids[0]).is_none());
    sim.settle().await;
    assert_eq!(sim.retirement(&ids[0]).unwrap().status.outcome, Some(Outcome::Undrained));
}

#[tokio::test(start_paused = true)]
async fn a_lost_hook_whose_heartbeats_are_denied_does_not_gather_wake_ups() {
    let mut group = workers();
    group.hooks[0].heartbeat_timeout = minutes(60);
    let (mut sim, _) = with(Simulation::default(), group);
    sim.courier = Box::new(|_| Vec::new());
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["heartbeat"]));
    sim.account.edit(|account| account.set_desired("workers", 1)).unwrap();
    sim.run_for(minutes(20)).await;
    assert!(sim.account.read(|account| account.wake_queue.messages.len()) <= 2);
    sim.settle().await;
    assert!(matches!(sim.account.read(|account| account.ended_actions[0].1), Ending::Answered(..)));
}

#[tokio::test(start_paused = true)]
async fn a_drain_ends_when_its_hook_was_answered_elsewhere_and_the_instance_is_back() {
    let hook = Hook { heartbeat_timeout: minutes(60), ..Hook::new(TERMINATE_HOOK, Transition::Terminate) };
    let (mut sim, ids) = with(Simulation::default(), workers().with_hook(hook));
    sim.add_pdb(pdb("shop", "web", Some(Amount::Count(2)), None));
    sim.account.edit(|account| account.send_away(&ids[0], Destination::Group, "a new root volume"));
    sim.run_for(minutes(1)).await;
    let call = HookCall {
        instance: ids[0].clone(),
        group: "workers".into(),
        name: TERMINATE_HOOK.into(),
        token: None,
    };
    sim.account.edit(|account| account.complete(&call, HookResult::Continue));
    sim.run_for(minutes(3)).await;
    assert!(!sim.node(&ids[0]).unwrap().unschedulable);
    sim.settle().await;
    sim.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_is_back_from_its_hook_is_not_drained_by_a_late_wake_up() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["find_node", "node"]));
    sim.account.edit(|account| account.send_away(&ids[0], Destination::Group, "a new root volume"));
    sim.run_for(minutes(1)).await;
    let (group, name) = ("workers".into(), TERMINATE_HOOK.into());
    let call = HookCall { instance: ids[0].clone(), group, name, token: None };
    sim.account.edit(|account| account.complete(&call, HookResult::Continue));
    let is_over = |cause: &Cause| cause.open_hook().is_none();
    let knows = |world: &World| world.retirement(&ids[0]).unwrap().status.causes.iter().all(is_over);
    assert!(sim.run_until(minutes(5), knows).await);
    sim.settle().await;
    assert_eq!((sim.calls("change_node"), sim.calls("evict")), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_notice_that_cannot_be_judged_is_tried_ever_more_rarely() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["instances"]));
    sim.next_sweep = None;
    sim.account.edit(|account| account.timings.health_check = minutes(600));
    sim.account.edit(|account| account.stop_instance(&ids[0])).unwrap();
    sim.run_for(minutes(60)).await;
    let before = sim.calls("wake").len();
    sim.run_for(minutes(10)).await;
    let sent = sim.calls("wake").len() - before;
    assert!((1..10).contains(&sent), "{sent} wake-ups in ten minutes");
}

#[tokio::test(start_paused = true)]
async fn a_roll_ends_although_a_record_could_not_be_stored_when_its_instance_was_set_aside() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let name = sim.node(&ids[0]).unwrap().name;
    sim.cluster.edit(|cluster| {
        cluster.policy.rules.drain.give_up_after.0 = minutes(10);
        cluster.add_local_volume(ObjectName::new("shop", "data"), &name);
        cluster.edit_roll("all", |spec| (spec.group, spec.all) = ("workers".into(), true));
    });
    sim.run_for(minutes(8)).await;
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["store_retirement"]));
    let is_set_aside =
        |world: &World| world.cluster.read(|cluster| cluster.rolls().all(|roll| roll.status.set_aside == 1));
    assert!(sim.run_until(minutes(10), is_set_aside).await);
    sim.run_for(seconds(30)).await;
    assert!(sim.retirement(&ids[0]).unwrap().status.has(CauseKind::Roll));
    sim.settle().await;
    sim.assert_safe();
    assert!(sim.cluster.read(|cluster| cluster.rolls().all(|roll| roll.is_finished())));
}

#[tokio::test(start_paused = true)]
async fn a_notice_that_outlasts_an_outage_takes_over_from_a_wake_up_that_did_not() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    forbid_evictions(&mut sim, "web");
    replacement_of(&mut sim, &ids[0]).await;
    sim.run_for(minutes(4)).await;
    sim.next_sweep = None;
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).api(Api::Cluster).lasting(seconds(100)));
    sim.run_for(seconds(90)).await;
    sim.account.edit(|account| account.interrupt(&ids[0], Interruption::Spot));
    sim.run_for(seconds(119)).await;
    assert_eq!(sim.calls("delete_pod").len(), 1, "last call has stopped the pod that the PDB holds");
}

#[tokio::test(start_paused = true)]
async fn a_notice_that_a_crashed_intake_has_stored_is_carried_on_by_a_copy_that_cannot_read_it() {
    let mut sim = Simulation::default();
    let id = sim.add_group(workers()).remove(0);
    sim.add_workload(Workload::stateful_set("shop", "db", 3), &[&id; 3]);
    // An earlier attempt leaves its token in the record.
    retire(&sim, &id);
    sim.run_for(seconds(70)).await;
    cancel(&sim, &id);
    sim.run_for(minutes(15)).await;
    sim.inject(Rule::new(InjectedFault::CrashBefore).calls(&["change_node"]).times(1));
    sim.account.edit(|account| account.interrupt(&id, Interruption::Spot));
    sim.run_for(seconds(25)).await;
    sim.inject(Rule::new(InjectedFault::Timeout).calls(&["retirement"]).times(1));
    sim.run_for(minutes(3)).await;
    sim.assert_safe();
    let told = sim
        .cluster
        .read(|it| it.removals.iter().filter(|it| it.way == offramp_sim::cluster::Way::Evicted).count());
    assert_eq!(told, 3);
}

#[tokio::test(start_paused = true)]
async fn an_admission_asks_ever_more_rarely_for_the_lease_of_a_sweep_that_has_crashed() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.inject(Rule::new(InjectedFault::CrashAfter).calls(&["store_lease"]).about("sweep").times(1));
    sim.next_sweep = Some(sim.now());
    sim.run_for(seconds(1)).await;
    sim.account.edit(|it| it.schedule_event(&ids[..1], "system-reboot", it.now() + minutes(50)));
    sim.run_for(seconds(20)).await;
    let reads = sim.calls("lease").len();
    assert!((20..60).contains(&reads), "{reads}");
}
