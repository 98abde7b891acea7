//! Dead and unhealthy nodes, and the brakes.

use offramp_core::fleet::summary::CircuitBreakerKind;

use crate::scene::*;

fn repairing(group: ScalingGroup) -> Scene {
    let scene = Scene::of(group);
    scene.set_policy(json!({"repair": {"mode": "Act"}}));
    scene
}

fn brakes(scene: &Scene) -> Vec<CircuitBreakerKind> {
    scene.summary.iter().flat_map(|summary| &summary.brakes).map(|brake| brake.kind).collect()
}

#[tokio::test(start_paused = true)]
async fn by_default_a_dead_node_is_only_reported_with_the_command_that_acts() {
    let mut scene = Scene::of(workers(3));
    scene.kill_kubelet(&scene.first);
    scene.run_for(minutes(60)).await;
    let finding = format!(
        "the policy only reports this: repair (NotReady; the kubelet has stopped reporting). Fix: run `offramp retire {}`",
        scene.node_name(&scene.first)
    );
    assert_eq!((scene.told(NotificationKind::Finding), scene.still_up()), (vec![finding], 3));
    assert_eq!(scene.summary.as_ref().unwrap().unrepaired_nodes, 1);
}

#[tokio::test(start_paused = true)]
async fn one_dead_node_is_replaced_however_small_its_group() {
    for size in [1, 3] {
        let mut scene = repairing(workers(size).limited(size, size));
        scene.put(web(1));
        scene.kill_kubelet(&scene.first);
        scene.run_for(minutes(10)).await;
        assert!(scene.is_up(&scene.first));
        scene.run_for(minutes(6)).await;
        assert!(!scene.is_up(&scene.first));
        assert_near(
            scene.calls("terminate_member")[0].at,
            scene.entries(EntryKind::Cordoned)[0].0 + minutes(2),
            seconds(5),
        );
        scene.finish().await;
        assert_eq!((scene.calls("resize"), scene.size(), scene.launches()), (vec![], (size, size), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn two_dead_nodes_do_not_use_up_the_budget_that_they_need() {
    let mut scene = repairing(workers(12));
    scene.ids[..2].iter().for_each(|id| scene.kill_kubelet(id));
    scene.run_for(minutes(30)).await;
    assert_eq!(scene.still_up(), 10);
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_mass_or_zonal_failure_only_alarms() {
    let mut scene = repairing(workers(100));
    scene.ids[..40].iter().for_each(|id| scene.kill_kubelet(id));
    scene.run_for(minutes(40)).await;
    assert_eq!((scene.still_up(), brakes(&scene)), (100, vec![CircuitBreakerKind::TooManyUnhealthy; 2]));
    assert_eq!(scene.told(NotificationKind::Brake).len(), 2);

    let mut scene = repairing(changed(workers(2), |group| group.zones = vec!["eu-west-1a".into()]));
    scene.add_group(changed(ScalingGroup::attached("b", CLUSTER, 20), |group| {
        group.zones = vec!["eu-west-1b".into()]
    }));
    scene.set_policy(json!({"repair": {"mode": "Act", "maxUnhealthy": 5}}));
    scene.ids.iter().for_each(|id| scene.kill_kubelet(id));
    scene.run_for(minutes(40)).await;
    assert_eq!((scene.still_up(), brakes(&scene)), (2, vec![CircuitBreakerKind::ZoneUnhealthy]));
}

#[tokio::test(start_paused = true)]
async fn repairs_are_limited_per_hour() {
    let mut scene = Scene::of(workers(30));
    scene.set_policy(json!({"repair": {"mode": "Act", "maxPerHour": 2}}));
    scene.ids[..3].iter().for_each(|id| scene.kill_kubelet(id));
    scene.run_for(minutes(60)).await;
    assert_eq!((scene.still_up(), brakes(&scene)), (28, vec![CircuitBreakerKind::HourlyLimit]));
    scene.run_for(minutes(20)).await;
    assert_eq!((scene.still_up(), brakes(&scene)), (27, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_recovers_just_in_time_is_spared() {
    let mut scene = repairing(workers(3));
    scene.put(web(1));
    scene.protect("web", 1);
    let name = scene.node_name(&scene.first);
    scene.kill_kubelet(&scene.first);
    scene.run_to_phase(Phase::Draining).await;
    scene.run_for(seconds(118)).await;
    scene.cluster.edit(|cluster| {
        cluster.start_kubelet(&name);
        cluster.set_condition(&name, "Ready", "True");
    });
    scene.finish().await;
    assert_eq!((scene.status().outcome, scene.still_up()), (Some(Outcome::Recovered), 3));
    assert!(scene.is_unchanged(&scene.first));
}

#[tokio::test(start_paused = true)]
async fn a_group_scaled_from_zero_stops_repairing_after_three_failed_joins_and_keeps_its_size() {
    let mut scene = repairing(changed(workers(0), |group| group.broken_image = true));
    scene.account.edit(|account| account.set_desired(GROUP, 1)).unwrap();
    let has_shrunk = |world: &World| world.account.read(|account| account.groups[GROUP].group.desired < 1);
    assert!(!scene.run_until(minutes(180), has_shrunk).await);
    assert_eq!((scene.launches(), brakes(&scene)), (4, vec![CircuitBreakerKind::FailedJoins]));
    assert_eq!(scene.told(NotificationKind::Brake).len(), 1);
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn an_instance_whose_node_was_deleted_is_replaced_after_a_grace_period() {
    let mut scene = repairing(workers(3));
    let name = scene.node_name(&scene.first);
    scene.account.edit(|account| account.machines.get_mut(&scene.first).unwrap().joins = false);
    scene.cluster.edit(|cluster| cluster.remove_node(&name));
    scene.run_for(minutes(15)).await;
    assert_eq!(scene.still_up(), 3);
    scene.run_for(minutes(3)).await;
    assert_eq!(scene.still_up(), 2);
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn standby_and_warm_pool_instances_are_left_alone() {
    let mut scene = repairing(workers(12));
    for (id, stage) in scene.ids.iter().zip([Stage::Standby, Stage::Warmed]) {
        scene.kill_kubelet(id);
        scene.account.edit(|account| account.set_stage(id, stage));
    }
    scene.run_for(minutes(60)).await;
    assert_eq!(scene.calls("terminate_member"), []);
}

#[tokio::test(start_paused = true)]
async fn the_ladder_notifies_then_reboots_then_replaces() {
    let mut scene = Scene::of(workers(3));
    scene.set_policy(json!({"repair": {
        "mode": "Act", "actions": ["Notify", "Reboot", "Replace"], "presets": ["NodeProblemDetector"],
    }}));
    scene.put(web(1));
    let name = scene.node_name(&scene.first);
    scene.cluster.edit(|cluster| cluster.set_condition(&name, "KernelDeadlock", "True"));
    scene.run_for(minutes(25)).await;
    scene.cluster.edit(|cluster| cluster.set_condition(&name, "KernelDeadlock", "True"));
    scene.finish().await;

    assert_near(scene.entries(EntryKind::Finding)[0].0, START + minutes(10), minutes(2));
    let reboots = scene.calls("reboot");
    assert!(reboots.len() == 1 && scene.removals("web")[0].at < reboots[0].at);
    assert!(scene.calls("terminate_member")[0].at > reboots[0].at + minutes(10));
}

#[tokio::test(start_paused = true)]
async fn a_reboot_that_heals_the_node_ends_the_repair() {
    let mut scene = Scene::of(workers(3));
    scene.set_policy(json!({"repair": {"mode": "Act", "actions": ["Reboot", "Replace"]}}));
    scene.kill_kubelet(&scene.first);
    scene.run_for(minutes(40)).await;
    assert_eq!(
        (scene.status().outcome, scene.calls("reboot").len(), scene.still_up()),
        (Some(Outcome::Recovered), 1, 3)
    );
}

#[tokio::test(start_paused = true)]
async fn failed_status_checks_are_repaired_with_a_replacement_first() {
    let mut scene = repairing(workers(3));
    scene.put(web(1));
    scene
        .account
        .edit(|account| account.machines.get_mut(&scene.first).unwrap().impaired_since = Some(START));
    scene.run_for(minutes(20)).await;
    assert!(
        scene.entries(EntryKind::ReplacementReady)[0].0 <= scene.removals("web")[0].at
            && !scene.is_up(&scene.first)
    );
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_brake_that_trips_after_admission_stops_a_dead_node_from_being_written_off() {
    let mut scene = Scene::pinned();
    scene
        .cluster
        .edit(|cluster| cluster.edit_roll(GROUP, |spec| (spec.group, spec.all) = (GROUP.into(), true)));
    scene.run_to_phase(Phase::Draining).await;
    scene.ids.iter().for_each(|id| scene.kill_kubelet(id));
    scene.run_for(minutes(30)).await;
    assert_eq!((scene.reasons(&scene.first), scene.calls("terminate_member")), (vec![Reason::Brake], vec![]));
}

#[tokio::test(start_paused = true)]
async fn instances_that_start_again_from_a_warm_pool_trip_no_brake() {
    let mut scene = Scene::of(changed(workers(4), |group| group.reuses_instances = true));
    scene.account.edit(|account| account.timings.boot = minutes(4));
    for desired in [1, 4] {
        scene.account.edit(|account| account.set_desired(GROUP, desired)).unwrap();
        scene.finish().await;
        scene.run_for(minutes(10)).await;
    }
    assert_eq!(scene.told(NotificationKind::Brake), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_listed_condition_has_its_own_toleration_and_beats_a_preset() {
    let mut scene = Scene::of(workers(20));
    scene.set_policy(json!({"repair": {
        "presets": ["EksNodeMonitoringAgent"], "conditions": [{"type": "StorageReady", "status": "False", "after": "50m"}],
    }}));
    for (id, condition) in scene.ids.iter().zip(["StorageReady", "KernelReady"]) {
        let name = scene.node_name(id);
        scene.cluster.edit(|cluster| cluster.set_condition(&name, condition, "False"));
    }
    scene.run_for(minutes(29)).await;
    assert_eq!(scene.reasons(&scene.ids[1]), [Reason::NotDue], "EKS waits 30 minutes");
    scene.run_for(minutes(20)).await;
    assert_eq!(
        (scene.reasons(&scene.first), scene.reasons(&scene.ids[1])),
        (vec![Reason::NotDue], vec![Reason::ReportOnly])
    );
    scene.run_for(minutes(2)).await;
    assert_eq!(scene.reasons(&scene.first), [Reason::ReportOnly]);
}

/// A Ready node with a bad condition, whose repair has begun to drain it.
async fn draining_for_a_deadlock(min_available: u32) -> (Scene, InstanceId) {
    let mut scene = Scene::running(plain(web(2)).with(|web| web.behaviour.starts_in = minutes(1)));
    scene.protect("web", min_available);
    scene.set_policy(json!({
        "repair": {"mode": "Act", "presets": ["NodeProblemDetector"]}, "drain": {"giveUpAfter": "10m"},
    }));
    scene.set_condition("KernelDeadlock", "True");
    scene.run_to_phase(Phase::Draining).await;
    scene.run_for(seconds(10)).await;
    let replacement = scene.replacement();
    (scene, replacement)
}

#[tokio::test(start_paused = true)]
async fn a_condition_that_clears_or_restarts_once_pods_have_left_does_not_end_the_repair() {
    for statuses in [&["False"][..], &["False", "True"]] {
        let (mut scene, replacement) = draining_for_a_deadlock(1).await;
        assert_eq!(scene.ways("web"), [Way::Evicted]);
        statuses.iter().for_each(|status| scene.set_condition("KernelDeadlock", status));
        scene.run_for(minutes(8)).await;
        assert_eq!((scene.is_up(&scene.first), scene.is_up(&replacement)), (false, true), "{statuses:?}");
        scene.finish().await;
        assert_eq!((scene.size(), scene.status().outcome), ((3, 6), Some(Outcome::Drained)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_condition_that_clears_before_any_eviction_ends_the_repair() {
    let (mut scene, replacement) = draining_for_a_deadlock(2).await;
    scene.set_condition("KernelDeadlock", "False");
    scene.finish().await;
    assert!(scene.is_unchanged(&scene.first) && !scene.is_up(&replacement));
    assert_eq!((scene.ways("web"), scene.status().outcome), (vec![], Some(Outcome::Recovered)));
}

#[tokio::test(start_paused = true)]
async fn a_repair_whose_drain_stalls_keeps_the_cordon_and_the_replacement_and_says_so() {
    let (mut scene, replacement) = draining_for_a_deadlock(2).await;
    let id = scene.first.clone();
    let is_reopened = |world: &World| !world.node(&id).unwrap().unschedulable;
    assert!(!scene.run_until(minutes(180), is_reopened).await);
    assert_eq!((scene.is_up(&replacement), scene.launches(), scene.ways("web")), (true, 1, vec![]));
    assert!(scene.notifications.iter().any(|told| told.outcome == Some(Outcome::LeftCordoned)));
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_node_that_flaps_between_false_and_unknown_is_repaired() {
    let mut scene = repairing(workers(3));
    for status in ["False", "Unknown"].repeat(3) {
        if scene.is_up(&scene.first) {
            scene.set_condition("Ready", status);
        }
        scene.run_for(minutes(3)).await;
    }
    assert_eq!((scene.is_up(&scene.first), scene.launches()), (false, 1));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_ready_in_between_starts_its_toleration_afresh() {
    let mut scene = repairing(workers(3));
    for _ in 0..4 {
        scene.set_condition("Ready", "False");
        scene.run_for(minutes(7)).await;
        scene.set_condition("Ready", "True");
        scene.run_for(minutes(2)).await;
    }
    scene.finish().await;
    assert!(scene.is_unchanged(&scene.first) && scene.launches() == 0);
    assert_eq!(scene.notifications, []);
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_can_never_end_does_not_keep_a_dead_node_from_repair() {
    let mut scene = repairing(workers(10));
    scene.put(plain(web(1)));
    scene.protect("web", 1);
    scene.request(&scene.first);
    scene.run_to_phase(Phase::Draining).await;
    let (dead, waiting) = (scene.ids[1].clone(), scene.ids[2].clone());
    scene.kill_kubelet(&dead);
    scene.request(&waiting);
    scene.run_for(minutes(16)).await;
    assert_eq!((scene.is_up(&dead), scene.is_cordoned(&waiting)), (false, false));
    assert_eq!(scene.status().phase, Phase::Draining);
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_reboot_is_sent_whichever_write_of_the_record_fails() {
    for fault in [InjectedFault::Fail(ApiErrorKind::Busy), InjectedFault::Timeout] {
        for write in 0..8 {
            let mut scene = Scene::of(workers(3));
            scene.set_policy(json!({"repair": {"mode": "Act", "actions": ["Reboot", "Replace"]}}));
            scene.inject(Rule::new(fault).calls(&["store_retirement"]).skip(write).times(1));
            scene.kill_kubelet(&scene.first);
            scene.run_for(minutes(40)).await;
            assert_eq!((scene.calls("reboot").len(), scene.still_up()), (1, 3), "{fault:?} {write}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_in_no_group_that_a_reboot_does_not_heal_stays_cordoned() {
    let mut scene = Scene::of(workers(3));
    let tags = offramp_sim::labels(&[("offramp/managed", CLUSTER), ("eks:cluster-name", CLUSTER)]);
    scene.first = InstanceId::numbered(77);
    let id = scene.first.clone();
    scene.account.edit(|account| account.add_instance(&id, "eu-west-1a", tags).joins = true);
    scene.put(web(1));
    scene.set_policy(json!({"repair": {
        "mode": "Act", "actions": ["Reboot", "Replace"], "presets": ["NodeProblemDetector"],
    }}));
    scene.set_condition("KernelDeadlock", "True");
    scene.run_for(minutes(90)).await;
    assert_eq!((scene.status().outcome, scene.calls("reboot").len()), (Some(Outcome::LeftCordoned), 1));
    assert!(scene.is_cordoned(&id));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_dead_node_of_a_managed_node_group_does_not_wait_out_the_hook_of_eks() {
    let mut scene = Scene::of(ScalingGroup::managed_by_eks(GROUP, CLUSTER, 3));
    scene.put(web(1));
    scene.set_policy(json!({"repair": {"mode": "Act"}}));
    scene.kill_kubelet(&scene.first);
    scene.run_to(&scene.first.clone(), minutes(60), |status| status.termination.is_some()).await;
    scene.run_for(minutes(2)).await;
    assert!(!scene.is_up(&scene.first));
    scene.finish().await;
    assert_eq!((scene.size().0, scene.launches()), (3, 1));
}
