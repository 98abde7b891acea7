//! Capacity that was given back twice, or never.

use offramp_core::{SignedDuration, record::Phase};

use super::*;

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
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["groups", "instances"]));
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
        sim.inject(Rule::new(InjectedFault::Stale(seconds(5))).chance(0.6));
        ids.iter().for_each(|id| retire(&sim, id));
        sim.run_for(seconds(80)).await;
        sim.assert_safe();
        assert_eq!(desired(&sim), 4, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_shrink_that_is_throttled_is_tried_again() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    replacement_of(&mut sim, &ids[0]).await;
    sim.inject(
        Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).calls(&["terminate_member", "resize"]).times(1),
    );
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

#[tokio::test(start_paused = true)]
async fn a_raise_that_was_handed_over_is_not_spent_by_its_first_owner_too() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let heir = leave_unused_replacement(&mut sim, &ids[0]).await;
    sim.run_for(seconds(1)).await;
    // As if a spot notice had been stored just ahead of the write that ends the hand-over.
    let mut record = sim.retirement(&ids[0]).unwrap();
    let debt = sim.retirement(&heir).unwrap().status.capacity.unwrap();
    record.status.edit(|status| status.add_cause(Cause::new(CauseKind::Spot, "", sim.now()), sim.now()));
    record.status.capacity = Some(Capacity { handed_to: Some(heir), ..debt });
    sim.cluster.store_retirement(&record).await.unwrap();
    refuse_evictions(&sim, false);
    sim.account.edit(|account| account.interrupt(&ids[0], Interruption::Spot));
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn an_unused_replacement_keeps_its_debt_through_an_attempt_that_ends_for_another_reason() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let new = leave_unused_replacement(&mut sim, &ids[0]).await;
    sim.add_workload(Workload::deployment("shop", "late", 1), &[&new]);
    assert!(sim.run_until(minutes(2), |world| world.node(&new).unwrap().unschedulable).await);
    // As a launch hook's event does that comes late.
    let mut record = sim.retirement(&new).unwrap();
    record.status.edit(|status| status.conclude(Outcome::Joined, "the node is Ready", sim.now()));
    sim.cluster.store_retirement(&record).await.unwrap();
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_lift_beside_that_of_a_waiting_unused_replacement_knows_the_true_maximum() {
    let (mut sim, ids) = with(Simulation::default(), workers().limited(1, 2));
    let new = leave_unused_replacement(&mut sim, &ids[0]).await;
    let (name, mark) = (sim.node(&new).unwrap().name, "offramp/do-not-disrupt");
    sim.cluster
        .edit(|c| c.edit_node(&name, |node| drop(node.annotations.insert(mark.into(), "true".into()))));
    retire(&sim, &ids[1]);
    assert!(sim.run_until(minutes(3), |world| desired(world) == 4).await);
    sim.cluster.edit(|c| c.edit_node(&name, |node| drop(node.annotations.remove(mark))));
    sim.run_for(minutes(3)).await;
    refuse_evictions(&sim, false);
    sim.settle().await;
    assert_eq!(sim.account.read(|account| account.groups["workers"].group.max), 2);
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_raise_is_taken_back_although_another_retirement_has_used_its_launch() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let first = replacement_of(&mut sim, &ids[0]).await;
    let schedule = |sim: &Simulation| {
        sim.account
            .edit(|a| a.schedule_event(std::slice::from_ref(&first), "system-reboot", a.now() + minutes(50)))
    };
    // Imminent maintenance retires the replacement too, before it has taken over.
    sim.run_for(seconds(12)).await;
    schedule(&sim);
    let has_another = |world: &World| {
        let capacity = world.retirement(&ids[0]).unwrap().status.capacity.unwrap();
        capacity.replacement.is_some_and(|id| id != first)
    };
    sim.inject(Rule::new(InjectedFault::Slow(seconds(3))).calls(&["retirement"]).about(&first));
    assert!(sim.run_until(minutes(5), has_another).await);
    cancel(&sim, &first);
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_raise_is_not_written_off_while_ec2_is_silent_about_the_old_instance() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    refuse_evictions(&sim, true);
    replacement_of(&mut sim, &ids[0]).await;
    sim.run_for(minutes(2)).await;
    sim.account.edit(|account| account.stop_instance(&ids[0])).unwrap();
    let has_ended = |world: &World| world.retirement(&ids[0]).unwrap().status.outcome.is_some();
    assert!(sim.run_until(minutes(1), has_ended).await);
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).calls(&["instances"]).about(&ids[0]));
    sim.run_for(seconds(10)).await;
    ends_at_its_old_size(sim).await;
}

fn has_warned(sim: &Simulation, id: &InstanceId, of: &str) -> bool {
    sim.retirement(id)
        .expect("it has a record")
        .status
        .timeline
        .iter()
        .any(|entry| entry.message.contains(of))
}

#[tokio::test(start_paused = true)]
async fn a_lasting_refusal_to_give_capacity_back_ends_with_a_warning() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.account.edit(|account| account.groups.get_mut("workers").unwrap().broken_image = true);
    replacement_of(&mut sim, &ids[0]).await;
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["terminate_member"]));
    cancel(&sim, &ids[0]);
    sim.run_for(minutes(29)).await;
    assert!(sim.retirement(&ids[0]).unwrap().status.is_active());
    sim.run_for(minutes(3)).await;
    assert!(sim.retirement(&ids[0]).unwrap().status.is_finished());
    assert!(has_warned(&sim, &ids[0], "stays one higher"));
}

#[tokio::test(start_paused = true)]
async fn reads_that_time_out_under_the_lease_do_not_keep_it_from_others() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let new = replacement_of(&mut sim, &ids[0]).await;
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["instances"]).about(&new));
    cancel(&sim, &ids[0]);
    sim.run_for(minutes(1)).await;
    let is_free =
        |world: &World| world.cluster.read(|cluster| cluster.lease("fleet").unwrap().holder.is_none());
    for _ in 0..6 {
        sim.run_for(seconds(7)).await;
        assert!(sim.run_until(seconds(1), is_free).await);
    }
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_replacement_whose_node_has_no_provider_id_is_not_terminated_as_if_it_had_none() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let new = replacement_of(&mut sim, &ids[0]).await;
    assert!(sim.run_until(minutes(2), |world| world.node(&new).is_some_and(|node| node.is_ready())).await);
    let name = sim.node(&new).unwrap().name;
    sim.cluster.edit(|cluster| cluster.edit_node(&name, |node| node.instance = None));
    cancel(&sim, &ids[0]);
    sim.run_for(seconds(25)).await;
    assert_eq!(sim.calls("terminate_member").len(), 0);
    assert!(sim.retirement(&ids[0]).unwrap().status.message.contains("providerID"));
}

#[tokio::test(start_paused = true)]
async fn a_managed_node_groups_maximum_is_left_alone_even_without_its_tag() {
    let (mut sim, ids) = with(Simulation::default(), workers().limited(1, 2));
    let name = sim.node(&ids[0]).unwrap().name;
    let label = (NODE_GROUP_LABEL.to_owned(), "workers".to_owned());
    sim.cluster.edit(|cluster| cluster.edit_node(&name, |node| node.labels.extend([label])));
    retire(&sim, &ids[0]);
    sim.settle().await;
    assert_eq!((sim.calls("resize").len(), sim.calls("terminate_member").len()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_new_root_volume_is_not_taken_for_a_termination_whose_answer_was_lost() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["terminate_member"]).times(1));
    retire(&sim, &ids[0]);
    let has_tried = |world: &World| world.retirement(&ids[0]).unwrap().status.termination.is_some();
    assert!(sim.run_until(minutes(5), has_tried).await);
    sim.run_for(seconds(5)).await;
    sim.account.edit(|account| account.send_away(&ids[0], Destination::Group, "a new root volume"));
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn overlapping_raises_end_right_whether_or_not_the_group_shrinks_as_it_takes_their_instances() {
    for decrement in [true, false] {
        let (mut sim, ids) = with(Simulation::default(), workers());
        sim.cluster.edit(|cluster| cluster.policy.rules.budget.nodes = Amount::Count(3));
        refuse_evictions(&sim, true);
        for id in &ids {
            retire(&sim, id);
            let is_draining = |world: &World| world.retirement(id).unwrap().status.drain.is_some();
            assert!(sim.run_until(minutes(4), is_draining).await);
            sim.account.edit(|account| account.terminate_member(id, decrement)).unwrap();
            sim.run_for(seconds(30)).await;
        }
        refuse_evictions(&sim, false);
        ends_at_its_old_size(sim).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_does_not_write_an_unused_replacement_off() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.cluster.edit(|cluster| cluster.policy.rules.drain.give_up_after.0 = minutes(6));
    let new = leave_unused_replacement(&mut sim, &ids[0]).await;
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["pods_on"]));
    sim.run_for(minutes(10)).await;
    sim.clear_faults();
    refuse_evictions(&sim, false);
    sim.run_for(minutes(10)).await;
    assert!(!sim.account.read(|account| account.machines[&new].instance.state.is_up()));
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_scale_up_whose_record_became_unreadable_is_given_back_although_the_group_has_grown_since() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.inject(Rule::new(InjectedFault::CrashAfter).calls(&["resize"]).times(1));
    retire(&sim, &ids[0]);
    assert!(sim.run_until(minutes(2), |world| desired(world) == 3).await);
    sim.cluster.edit(|cluster| cluster.damage_retirement(&ids[0], |it| it.unreadable = Some("junk".into())));
    sim.run_for(minutes(3)).await;
    sim.account.edit(|account| account.set_desired("workers", 4)).unwrap();
    sim.run_for(minutes(3)).await;
    sim.cluster.edit(|cluster| cluster.remove_retirement(&ids[0]));
    sim.settle().await;
    assert_eq!(desired(&sim), 3);
}

#[tokio::test(start_paused = true)]
async fn an_extra_replica_is_taken_back_although_the_lease_was_busy_and_the_record_is_deleted() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    let pinned = Workload::deployment("shop", "pinned", 1)
        .with(|it| (it.behaviour.starts_in, it.template.action) = (minutes(5), Some("Evict".into())));
    sim.add_workload(pinned, &[&ids[0]]);
    sim.add_pdb(pdb("shop", "pinned", Some(Amount::Count(1)), None));
    sim.cluster.edit(|cluster| cluster.policy.rules.remedies.extra_replica = true);
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["store_lease"]));
    sim.account.edit(|account| account.terminate_member(&ids[0], false)).unwrap();
    let name = ObjectName::new("shop", "pinned");
    let replicas = |world: &World| world.cluster.read(|cluster| cluster.deployment(&name).unwrap().replicas);
    assert!(sim.run_until(minutes(1), |world| replicas(world) == 2).await);
    sim.run_for(minutes(1)).await;
    sim.cluster.edit(|cluster| cluster.remove_retirement(&ids[0]));
    sim.settle().await;
    assert_eq!(replicas(&sim), 1);
}

#[tokio::test(start_paused = true)]
async fn two_raises_add_two_although_reads_are_stale_and_clocks_differ() {
    for seed in 0..20 {
        let (mut sim, ids) = with(Simulation::new(seed, Journal::default()), workers());
        let mut offsets = [-3, 3].into_iter().cycle();
        sim.batch_size = 1;
        sim.skew = Box::new(move |_| seconds(offsets.next().unwrap()));
        sim.inject(Rule::new(InjectedFault::Stale(seconds(5))).chance(0.6));
        ids.iter().for_each(|id| retire(&sim, id));
        sim.run_for(seconds(80)).await;
        sim.assert_safe();
        assert_eq!(desired(&sim), 4, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reading_from_before_a_launch_does_not_show_that_the_instance_was_terminated() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    replacement_of(&mut sim, &ids[0]).await;
    let unknown = InjectedFault::Fail(ApiErrorKind::Unknown);
    sim.inject(Rule::new(unknown).calls(&["terminate_member"]).times(1));
    cancel(&sim, &ids[0]);
    let is_sent =
        |world: &World| world.retirement(&ids[0]).unwrap().status.capacity.unwrap().raise == Raise::Returning;
    assert!(sim.run_until(seconds(40), is_sent).await);
    sim.run_for(seconds(1)).await;
    sim.inject(Rule::new(InjectedFault::Stale(seconds(30))).calls(&["groups"]).lasting(seconds(4)));
    sim.run_for(seconds(5)).await;
    ends_at_its_old_size(sim).await;
}

fn fail_launches(world: &World, why: Option<&str>) {
    world.account.edit(|account| {
        account.groups.get_mut("workers").expect("it exists").launch_failure = why.map(Into::into)
    });
}

fn announce_retirement(world: &World, id: &InstanceId, after: SignedDuration) {
    let (ids, at) = (std::slice::from_ref(id), world.now() + after);
    world.account.edit(|account| account.schedule_event(ids, "instance-retirement", at));
}

fn pin_a_pod_to(sim: &mut Simulation, name: &str, id: &InstanceId) {
    sim.add_workload(Workload::deployment("shop", name, 1), &[id]);
    forbid_evictions(sim, name);
}

#[tokio::test(start_paused = true)]
async fn a_raise_waits_to_see_the_decrement_of_a_record_that_is_queued_again() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.cluster.edit(|cluster| cluster.policy.rules.budget.nodes = Amount::Count(1));
    fail_launches(&sim, Some("InsufficientInstanceCapacity"));
    sim.inject(Rule::new(InjectedFault::Stale(seconds(4))).calls(&["groups"]));
    ids.iter().for_each(|id| announce_retirement(&sim, id, minutes(20_000)));
    assert!(!sim.run_until(minutes(35), |world| desired(world) > 3).await);
    sim.assert_safe();
    assert_eq!(desired(&sim), 2);
}

#[tokio::test(start_paused = true)]
async fn backing_out_does_not_call_off_the_launch_that_replaces_the_replacement() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    pin_a_pod_to(&mut sim, "pinned", &ids[0]);
    let new = replacement_of(&mut sim, &ids[0]).await;
    sim.run_for(minutes(3)).await;
    fail_launches(&sim, Some("InsufficientInstanceCapacity"));
    announce_retirement(&sim, &new, minutes(50));
    assert!(sim.run_until(minutes(1), |world| desired(world) == 4).await);
    cancel(&sim, &ids[0]);
    sim.run_for(minutes(2)).await;
    assert_eq!(desired(&sim), 4);
    fail_launches(&sim, None);
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_maximum_that_waits_for_an_unused_replacement_does_not_keep_it_out_of_the_budget() {
    let (mut sim, ids) = with(Simulation::default(), workers().limited(1, 2));
    pin_a_pod_to(&mut sim, "first", &ids[0]);
    pin_a_pod_to(&mut sim, "second", &ids[1]);
    replacement_of(&mut sim, &ids[0]).await;
    sim.run_for(minutes(2)).await;
    sim.account.edit(|account| account.terminate_member(&ids[0], true)).unwrap();
    retire(&sim, &ids[1]);
    assert!(sim.run_until(minutes(2), |world| desired(world) == 3).await);
    sim.run_for(minutes(2)).await;
    sim.cluster.edit(|cluster| cluster.policy.rules.budget.nodes = Amount::Count(1));
    cancel(&sim, &ids[1]);
    sim.run_for(minutes(120)).await;
    assert_eq!(sim.account.read(|account| account.groups["workers"].group.max), 2);
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_long_wait_for_the_capacity_lock_does_not_write_an_unused_replacement_off() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    sim.cluster.edit(|cluster| cluster.policy.rules.drain.give_up_after.0 = minutes(6));
    let new = leave_unused_replacement(&mut sim, &ids[0]).await;
    sim.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["pods_on"]));
    assert!(sim.run_until(minutes(2), |world| world.retirement(&new).unwrap().status.is_active()).await);
    sim.clear_faults();
    let lease_is_taken = InjectedFault::Fail(ApiErrorKind::Conflict);
    sim.inject(Rule::new(lease_is_taken).calls(&["store_lease"]).lasting(minutes(9)));
    sim.run_for(minutes(10)).await;
    refuse_evictions(&sim, false);
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_detached_again_as_a_sweep_undoes_its_deleted_retirement_is_put_back() {
    let mut sim = Simulation::default();
    let id = sim.add_group(workers()).remove(0);
    sim.add_workload(
        Workload::deployment("shop", "api", 1).with(|it| it.behaviour.starts_in = minutes(9)),
        &[&id],
    );
    sim.cluster.edit(|it| it.policy.rules.replace.strategy = offramp_core::policy::Strategy::DrainFirst);
    retire(&sim, &id);
    assert!(sim.run_until(minutes(5), |world| detached_pod(world).is_some()).await);
    let pod = detached_pod(&sim).unwrap();
    sim.cluster.edit(|cluster| cluster.remove_retirement(&id));
    assert!(sim.run_until(minutes(2), |world| !world.node(&id).unwrap().unschedulable).await);
    assert_eq!(detached_pod(&sim), None);
    // The last write of a worker that has yet to miss its record.
    sim.cluster.set_detached(&pod, pod.detached.as_ref()).await.unwrap();
    assert!(detached_pod(&sim).is_some());
    sim.settle().await;
    sim.assert_safe();
    assert_eq!(detached_pod(&sim), None);
}

#[tokio::test(start_paused = true)]
async fn a_raised_maximum_is_lowered_by_the_kept_node_that_uses_its_room() {
    let (mut sim, ids) = with(Simulation::default(), workers().limited(1, 2));
    pin_a_pod_to(&mut sim, "first", &ids[0]);
    sim.add_workload(Workload::deployment("shop", "api", 2), &[&ids[1], &ids[1]]);
    replacement_of(&mut sim, &ids[0]).await;
    sim.run_for(minutes(2)).await;
    sim.account.edit(|account| account.terminate_member(&ids[0], true)).unwrap();
    let stages = vec!["1,soak=90m".parse().unwrap()];
    sim.cluster.edit(|cluster| {
        cluster
            .edit_roll("roll", |spec| (spec.group, spec.all, spec.stages) = ("workers".into(), true, stages));
    });
    let is_kept = |world: &World| world.retirement(&ids[1]).is_some_and(|it| it.status.phase == Phase::Kept);
    assert!(sim.run_until(minutes(30), is_kept).await);
    sim.settle().await;
    assert_eq!(sim.account.read(|account| account.groups["workers"].group.max), 2);
    ends_at_its_old_size(sim).await;
}

#[tokio::test(start_paused = true)]
async fn the_raise_of_an_unreadable_record_is_not_taken_for_the_groups_own_size() {
    let (mut sim, ids) = with(Simulation::default(), workers());
    refuse_evictions(&sim, true);
    replacement_of(&mut sim, &ids[0]).await;
    sim.cluster
        .edit(|cluster| cluster.damage_retirement(&ids[0], |it| it.unreadable = Some("edited".into())));
    retire(&sim, &ids[1]);
    assert!(sim.run_until(minutes(3), |world| desired(world) == 4).await);
    sim.run_for(minutes(2)).await;
    // The unused replacement waits for the budget, so the restored raise stands while the other retirement ends.
    sim.cluster.edit(|cluster| {
        cluster.policy.rules.budget.nodes = Amount::Count(1);
        cluster.remove_retirement(&ids[0]);
    });
    sim.run_for(minutes(2)).await;
    refuse_evictions(&sim, false);
    ends_at_its_old_size(sim).await;
}
