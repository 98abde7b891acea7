//! Capacity around a chosen retirement, and who owns the node.

use offramp_core::kubernetes::{NODE_GROUP_LABEL, NodePool, PoolBudget};

use crate::scene::*;

#[tokio::test(start_paused = true)]
async fn a_group_at_its_maximum_is_lifted_and_lowered_again() {
    let mut scene = Scene::of(workers(2).limited(2, 2));
    scene.put(web(1));
    scene.request(&scene.first);
    scene.run_to_phase(Phase::Draining).await;
    assert_eq!(scene.size(), (3, 3));
    let replacement = scene.status().capacity.unwrap().replacement.unwrap();
    let is_kept =
        |id| scene.node(id).unwrap().annotations.contains_key(node_changes::NO_SCALE_DOWN_ANNOTATION);
    assert!(is_kept(&replacement) && is_kept(&scene.first));
    scene.finish().await;
    assert_eq!((scene.size(), scene.launches(), scene.status().outcome), ((2, 2), 1, Some(Outcome::Drained)));
}

#[tokio::test(start_paused = true)]
async fn aws_is_not_polled_for_a_replacement_that_has_had_no_time_to_boot() {
    let mut scene = Scene::running(web(1));
    scene.account.edit(|account| account.timings.boot = seconds(12));
    scene.request(&scene.first);
    let new = scene.run_to_new_node().await;
    assert!(scene.run_until(minutes(1), |world| world.node(&new).is_some_and(|node| node.is_ready())).await);
    let ready_at = scene.now();
    scene.finish().await;
    let raised_at = scene.entries(EntryKind::CapacityRaised)[0].0;
    let booting = raised_at + seconds(1)..raised_at + seconds(9);
    let looks =
        scene.all_calls().into_iter().filter(|call| call.name == "groups" && booting.contains(&call.at));
    assert_eq!(looks.count(), 0);
    assert_near(scene.entries(EntryKind::ReplacementReady)[0].0, ready_at, seconds(4));
}

#[tokio::test(start_paused = true)]
async fn a_slow_replacement_is_checked_seldom_until_its_node_registers_and_then_seen_ready_soon() {
    let mut scene = Scene::running(web(1));
    scene.cluster.edit(|cluster| {
        (cluster.startup.taint, cluster.startup.takes) = (Some("cni/not-ready".into()), seconds(15));
    });
    scene.request(&scene.first);
    let new = scene.run_to_new_node().await;
    let registered_at = scene.now();
    let takes_pods = |node: Node| node.is_initialized_like(None);
    assert!(scene.run_until(minutes(1), |world| world.node(&new).is_some_and(takes_pods)).await);
    let ready_at = scene.now();
    scene.finish().await;
    let booting = scene.entries(EntryKind::CapacityRaised)[0].0 + seconds(1)..registered_at;
    assert_near(booting.end, booting.start + seconds(44), seconds(2));
    let checks =
        scene.all_calls().into_iter().filter(|call| call.name == "members" && booting.contains(&call.at));
    assert_eq!(checks.count(), 7);
    assert_near(scene.entries(EntryKind::ReplacementReady)[0].0, ready_at, seconds(7));
}

#[tokio::test(start_paused = true)]
async fn with_no_replacement_nothing_is_evicted_and_the_reason_is_given() {
    let faults: [(Change<ScalingGroup>, &str); 2] = [
        (|group| group.broken_image = true, "not become a Ready, schedulable node"),
        (
            |group| group.launch_failure = Some("InsufficientInstanceCapacity".into()),
            "InsufficientInstanceCapacity",
        ),
    ];
    for (fault, words) in faults {
        let mut scene = Scene::of(workers(2).limited(2, 2));
        scene.put(web(1));
        scene.edit_group(fault);
        scene.request(&scene.first);
        scene.finish().await;
        assert_eq!(
            (scene.status().outcome, scene.ways("web"), scene.size()),
            (Some(Outcome::GaveUp), vec![], (2, 2))
        );
        assert!(scene.status().message.contains(words), "{}", scene.status().message);
        assert!(scene.is_unchanged(&scene.first) && scene.still_up() == 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_is_not_evicted_from_the_only_node_of_its_volumes_zone() {
    let mut scene = Scene::of(workers(3));
    scene.put(Workload::stateful_set("shop", "db", 1).with(|db| db.volumes = true));
    scene.edit_group(|group| drop(group.zones.remove(0)));
    scene.request(&scene.first);
    scene.run_for(minutes(10)).await;
    assert_eq!(scene.reasons(&scene.first), [Reason::NoNodeInZone]);
    scene.finish().await;
    assert_eq!((scene.status().outcome, scene.ways("db")), (Some(Outcome::GaveUp), vec![]));
}

#[tokio::test(start_paused = true)]
async fn the_policy_can_drain_first() {
    let mut scene = Scene::running(web(1));
    scene.set_policy(json!({"replace": {"strategy": "DrainFirst"}}));
    scene.request(&scene.first);
    scene.finish().await;
    assert_eq!((scene.calls("resize"), scene.launches(), scene.ways("web")), (vec![], 1, vec![Way::Evicted]));
}

#[tokio::test(start_paused = true)]
async fn a_spot_reclaim_in_mid_replacement_leaks_no_capacity() {
    for is_pinned in [false, true] {
        let mut scene = Scene::of(workers(2).limited(2, 2));
        scene.put(web(1));
        scene.protect("web", u32::from(is_pinned));
        scene.set_policy(json!({"remedies": {"lastCall": false}}));
        scene.request(&scene.first);
        scene.run_to(&scene.first.clone(), minutes(5), |status| status.capacity.is_some()).await;
        scene.run_for(seconds(5)).await;
        scene.interrupt(&scene.first);
        scene.finish().await;
        assert_eq!(scene.size(), (2, 2));
        assert_eq!(scene.cluster.read(|cluster| cluster.nodes().count()), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn cancelling_undoes_the_cordon_and_the_capacity() {
    let mut scene = Scene::pinned();
    scene.request(&scene.first);
    scene.run_to_phase(Phase::Draining).await;
    scene.cancel(&scene.first);
    scene.finish().await;
    assert_eq!(
        (scene.status().outcome, scene.size(), scene.still_up()),
        (Some(Outcome::Cancelled), (3, 6), 3)
    );
    assert!(scene.is_unchanged(&scene.first));
}

#[tokio::test(start_paused = true)]
async fn an_annotation_requests_a_retirement() {
    let mut scene = Scene::running(web(1));
    scene.annotate(&scene.first, "offramp/retire");
    scene.finish().await;
    assert_eq!((scene.status().cause, scene.is_up(&scene.first)), (Some(CauseKind::Manual), false));
}

#[tokio::test(start_paused = true)]
async fn a_pause_stops_chosen_work_while_hooks_go_on() {
    let mut scene = Scene::running(web(1));
    scene.set_policy(json!({"paused": true}));
    let waiting = scene.ids[1].clone();
    scene.request(&waiting);
    scene.scale_in();
    scene.run_for(minutes(30)).await;
    assert_eq!((scene.answer().0, scene.reasons(&waiting)), (HookResult::Continue, vec![Reason::Paused]));
    scene.set_policy(json!({}));
    scene.finish().await;
    assert!(!scene.is_up(&waiting));
}

#[tokio::test(start_paused = true)]
async fn planned_work_waits_for_its_window() {
    let mut scene = Scene::of(workers(2));
    scene.set_policy(
        json!({"windows": [{"days": ["Mon"], "start": "12:00", "duration": "1h", "causes": ["Manual"]}]}),
    );
    scene.request(&scene.first);
    scene.run_for(minutes(119)).await;
    assert_eq!(scene.reasons(&scene.first), [Reason::OutsideWindow]);
    scene.run_for(minutes(10)).await;
    assert!(!scene.is_up(&scene.first));
}

#[tokio::test(start_paused = true)]
async fn a_managed_node_group_keeps_its_maximum_and_nothing_is_replaced_twice() {
    for (max, raises) in [(4, 1), (2, 0)] {
        let mut scene = Scene::of(ScalingGroup::managed_by_eks(GROUP, CLUSTER, 2).limited(1, max));
        scene.put(web(1));
        scene.edit_group(|group| group.updating = true);
        scene.request(&scene.first);
        scene.run_for(minutes(10)).await;
        assert_eq!(scene.reasons(&scene.first), [Reason::GroupUpdating]);

        scene.edit_group(|group| group.updating = false);
        scene.finish().await;
        assert_eq!((scene.calls("resize").len(), scene.launches(), scene.size()), (raises, 1, (2, max)));
        assert_eq!((scene.calls("complete"), scene.ways("web")), (vec![], vec![Way::Evicted]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_karpenter_node_is_deleted_within_its_pools_budget() {
    let mut scene = Scene::of(workers(1));
    let budget = |nodes: &str| vec![PoolBudget { nodes: nodes.into(), ..PoolBudget::default() }];
    scene.first = scene
        .add_node_pool(NodePool { name: "pool".into(), budgets: budget("0"), ..NodePool::default() }, 2)
        .remove(0);
    scene.put(web(1));
    scene.schedule_retirement(DAY * 14);
    scene.run_for(minutes(10)).await;
    assert_eq!(scene.reasons(&scene.first), [Reason::PoolBudget]);

    scene.cluster.edit(|cluster| cluster.node_pools[0].budgets = budget("1"));
    scene.finish().await;
    assert_eq!((scene.calls("delete_node").len(), scene.calls("terminate_instance")), (1, vec![]));
    assert_eq!((scene.is_up(&scene.first), scene.status().outcome), (false, Some(Outcome::Drained)));
}

#[tokio::test(start_paused = true)]
async fn a_group_with_weights_drains_first_and_keeps_its_capacity() {
    let mut scene = Scene::of(changed(workers(2), |group| group.group.weighted = true));
    scene.put(web(1));
    scene.request(&scene.first);
    scene.finish().await;
    assert_eq!(
        (scene.calls("resize"), scene.size(), scene.ways("web")),
        (vec![], (2, 4), vec![Way::Evicted])
    );
}

#[tokio::test(start_paused = true)]
async fn a_scale_in_that_undoes_our_raise_is_not_followed_by_another_decrement() {
    let mut scene = Scene::running(web(1));
    scene.request(&scene.first);
    scene.run_to(&scene.first.clone(), minutes(5), |status| status.capacity.is_some()).await;
    scene.run_for(seconds(20)).await;
    scene.scale_in();
    scene.run_for(minutes(30)).await;
    assert_eq!(scene.size(), (3, 6));
}

#[tokio::test(start_paused = true)]
async fn a_replacement_counts_only_once_it_offers_the_gpus_that_the_pods_need() {
    const GPU: &str = "nvidia.com/gpu";
    for is_requested in [true, false] {
        let mut scene = Scene::of(workers(1));
        scene.edit_node(&scene.first, |node| node.allocatable.extend([(GPU.into(), 1_000)]));
        let requests = is_requested.then(|| (GPU.to_owned(), 1_000));
        scene.put(web(1).with(|web| web.template.placement.requests.extend(requests)));
        scene.request(&scene.first);
        let replacement = scene.run_to_new_node().await;
        scene.edit_node(&replacement, |node| node.allocatable.retain(|resource, _| resource != GPU));
        scene.run_for(minutes(5)).await;
        assert_eq!(scene.ways("web").is_empty(), is_requested);
        scene.edit_node(&replacement, |node| node.allocatable.extend([(GPU.into(), 1_000)]));
        scene.finish().await;
        assert_eq!((scene.ways("web"), scene.is_up(&scene.first)), (vec![Way::Evicted], false));
    }
}

/// A managed node group that only its Nodes' label gives away.
fn known_by_its_label(size: u32) -> Scene {
    let mut group = ScalingGroup::managed_by_eks(GROUP, CLUSTER, size).limited(1, size);
    group.group.tags.remove("eks:nodegroup-name");
    let scene = Scene::of(group);
    for id in &scene.ids {
        scene.edit_node(id, |node| node.labels.extend([(NODE_GROUP_LABEL.into(), GROUP.into())]));
    }
    scene
}

#[tokio::test(start_paused = true)]
async fn a_managed_node_group_without_its_tag_still_waits_for_its_update() {
    let mut scene = known_by_its_label(2);
    scene.edit_group(|group| group.updating = true);
    scene.request(&scene.first);
    scene.run_for(minutes(10)).await;
    assert!(scene.is_up(&scene.first) && !scene.is_cordoned(&scene.first));
    assert_eq!(scene.reasons(&scene.first), [Reason::GroupUpdating]);
    scene.edit_group(|group| group.updating = false);
    scene.finish().await;
    assert_eq!((scene.is_up(&scene.first), scene.size(), scene.calls("resize")), (false, (2, 2), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_managed_node_group_without_its_tag_is_not_rolled() {
    let mut scene = known_by_its_label(2);
    scene.publish_and_roll();
    scene.run_for(minutes(20)).await;
    assert_eq!((scene.still_up(), scene.roll("roll").phase), (2, RollPhase::Refused));
}

#[tokio::test(start_paused = true)]
async fn a_live_node_waits_in_anothers_hook_and_says_so() {
    let mut scene = Scene::of(ScalingGroup::managed_by_eks(GROUP, CLUSTER, 3));
    scene.start_pod("agent", "agent", |pod| pod.action = Some("Skip".into()));
    scene.protect("agent", 1);
    scene.request(&scene.first);
    scene.run_to_phase(Phase::Terminating).await;
    scene.run_for(minutes(2)).await;
    assert!(scene.is_up(&scene.first) && scene.status().message.contains("hook that is not Offramp's"));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_group_that_an_aws_service_operates_is_left_alone() {
    let mut scene = Scene::of(changed(workers(3), |it| it.group.operator = Some("ecs.amazonaws.com".into())));
    scene.request(&scene.first);
    scene.publish_and_roll();
    scene.run_for(minutes(10)).await;
    assert!(scene.status().message.contains("ecs.amazonaws.com"), "{}", scene.status().message);
    assert_eq!((scene.roll("roll").phase, scene.launches()), (RollPhase::Refused, 0));
    assert!(scene.is_unchanged(&scene.first));
}
