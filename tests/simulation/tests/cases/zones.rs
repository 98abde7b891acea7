//! A replacement goes where the old node's volumes and the group's balance need it.

use crate::scene::*;

/// One node in each zone, of which the last has a database with a zonal volume.
fn with_database(group: ScalingGroup) -> Scene {
    let mut scene = Scene::of(group);
    scene.first = scene.ids[2].clone();
    scene.put(Workload::stateful_set("shop", "db", 1));
    scene
}

fn zone_sizes(world: &World) -> Vec<usize> {
    let group =
        world.account.read(|account| account.describe_group(GROUP, offramp_engine::Members::With)).unwrap();
    group.zone_sizes(&[]).into_values().collect()
}

async fn assert_replaced_in_its_zone(scene: &mut Scene) {
    let size = scene.size();
    scene.request(&scene.first);
    scene.run_to_phase(Phase::Finished).await;
    scene.finish().await;
    assert_eq!((scene.status().outcome, scene.ready("db")), (Some(Outcome::Drained), 1));
    assert_eq!((zone_sizes(scene), scene.size(), scene.launches()), (vec![1, 1, 1], size, 1));
}

#[tokio::test(start_paused = true)]
async fn a_zones_only_node_is_replaced_first_whether_or_not_a_launch_counts_itself() {
    for (max, is_uncounted) in [(6, false), (3, false), (6, true), (3, true)] {
        let mut scene =
            with_database(changed(workers(3).limited(3, max), |it| it.launch_is_uncounted = is_uncounted));
        assert_replaced_in_its_zone(&mut scene).await;
        assert!(scene.entries(EntryKind::ReplacementReady)[0].0 < scene.removals("db")[0].at);
    }
}

#[tokio::test(start_paused = true)]
async fn a_launch_whose_answer_is_lost_is_not_made_again() {
    for fault in [InjectedFault::LostReply, InjectedFault::CrashAfter, InjectedFault::CrashBefore] {
        let mut scene = with_database(workers(3).limited(3, 3));
        scene.inject(Rule::new(fault).calls(&["launch"]).times(1));
        assert_replaced_in_its_zone(&mut scene).await;
    }
}

#[tokio::test(start_paused = true)]
async fn without_launch_instances_a_zones_only_node_is_drained_first() {
    let obstacles: [Change<Scene>; 4] = [
        |scene| scene.inject(refusing("launch")),
        |scene| scene.edit_group(|group| group.reuses_instances = true),
        |scene| scene.inject(refusing("resize")),
        |scene| scene.set_policy(json!({"replace": {"strategy": "DrainFirst"}})),
    ];
    for obstacle in obstacles {
        let mut scene = with_database(workers(3).limited(3, 3));
        obstacle(&mut scene);
        assert_replaced_in_its_zone(&mut scene).await;
        assert_eq!(scene.entries(EntryKind::ReplacementReady), []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_zone_with_no_capacity_costs_its_only_node_nothing() {
    let mut scene = with_database(changed(workers(3), |group| group.full_zones = vec!["eu-west-1c".into()]));
    scene.request(&scene.first);
    scene.finish().await;
    assert!(scene.entries(EntryKind::Remedy)[0].1.contains("InsufficientInstanceCapacity"));
    assert_eq!((scene.status().outcome, scene.ways("db")), (Some(Outcome::GaveUp), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_roll_leaves_auto_scaling_nothing_to_rebalance() {
    for (budget, max) in [(1, 12), (3, 6), (5, 12)] {
        let mut scene = Scene::of(workers(6).limited(6, max));
        scene.set_policy(json!({"budget": {"nodes": budget}}));
        scene.publish_and_roll();
        scene.finish().await;
        assert_eq!((scene.roll("roll").phase, zone_sizes(&scene)), (RollPhase::Succeeded, vec![2, 2, 2]));
        assert_eq!((scene.size(), scene.launches()), ((6, max), 6));
    }
}

#[tokio::test(start_paused = true)]
async fn a_fixed_size_group_whose_maximum_cannot_be_raised_is_drained_first_with_a_warning() {
    let mut scene = Scene::of(changed(workers(2).limited(2, 2), |group| group.zones.truncate(1)));
    scene.put(web(2));
    scene.inject(refusing("resize"));
    scene.request(&scene.first);
    assert_eq!(scene.fewest_ready("web").await, 1);
    scene.finish().await;
    assert!(scene.was_told("maximum could not be raised"));
    assert_eq!((scene.status().outcome, scene.size()), (Some(Outcome::Drained), (2, 2)));
}

#[tokio::test(start_paused = true)]
async fn a_launch_whose_answer_is_lost_is_asked_about_with_its_token() {
    let mut scene = with_database(changed(workers(3), |group| group.launch_is_uncounted = true));
    scene.inject(Rule::new(InjectedFault::LostReply).calls(&["launch"]).times(1));
    assert_replaced_in_its_zone(&mut scene).await;
    assert_eq!((scene.calls("launch").len(), scene.still_up()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn a_group_that_fills_its_reservations_first_is_not_trusted_to_refill_a_zone() {
    let mut scene = with_database(changed(workers(3), |it| it.group.fills_reservations_first = true));
    scene.set_policy(json!({"replace": {"strategy": "DrainFirst"}}));
    scene.request(&scene.first);
    scene.run_for(minutes(5)).await;
    assert_eq!((scene.reasons(&scene.first), scene.ready("db")), (vec![Reason::NoNodeInZone], 1));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_device_that_no_node_lists_strands_no_pod() {
    let mut scene = Scene::of(workers(6));
    scene.put(Workload::stateful_set("shop", "db", 1));
    let pod = scene.pod_of("db");
    scene.cluster.edit(|cluster| {
        cluster.edit_pod(&pod, |it| _ = it.pod.placement.requests.insert("example.com/gpu".into(), 1))
    });
    scene.request(&scene.first);
    scene.finish().await;
    assert_eq!((scene.status().outcome, scene.ready("db")), (Some(Outcome::Drained), 1));
}
