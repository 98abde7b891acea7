//! Load balancers in which the instance is a target.

use offramp_core::aws::TargetState;

use crate::scene::*;

fn state(world: &World, arn: &str, id: &InstanceId) -> Option<TargetState> {
    world.account.read(|account| account.target_groups[arn].state(id))
}

#[tokio::test(start_paused = true)]
async fn continue_waits_until_the_target_has_finished_draining() {
    let mut scene = Scene::running(web(2));
    let (arn, id) = (scene.add_load_balancer("web", minutes(5)), scene.first.clone());
    scene.scale_in();
    scene.run_for(minutes(3)).await;
    assert!(scene.node(&id).unwrap().labels.contains_key(node_changes::EXCLUDE_LABEL));
    assert_eq!(
        (scene.reasons(&id), scene.ways("web")),
        (vec![Reason::TargetDraining], vec![Way::Evicted; 2])
    );
    scene.run_until(minutes(10), |world| state(world, &arn, &id).is_none()).await;
    let deregistered_at = scene.now();
    scene.finish().await;
    assert_near(scene.answer().1, deregistered_at, seconds(12));
}

#[tokio::test(start_paused = true)]
async fn the_target_is_taken_out_even_if_the_drain_fails() {
    let mut scene = Scene::pinned();
    let arn = scene.add_load_balancer("web", minutes(5));
    scene.set_policy(json!({"remedies": {"lastCall": false}}));
    scene.scale_in();
    scene.run_for(minutes(50)).await;
    assert_eq!((state(&scene, &arn, &scene.first), scene.answers(&scene.first)), (None, vec![]));
}

#[tokio::test(start_paused = true)]
async fn no_pod_is_evicted_while_new_traffic_still_comes() {
    let mut scene = Scene::running(web(2));
    let (arn, id) = (scene.add_load_balancer("web", minutes(5)), scene.first.clone());
    scene.request(&id);
    scene.run_until(minutes(30), |world| world.cluster.read(|cluster| !cluster.removals.is_empty())).await;
    assert_eq!(state(&scene, &arn, &id), Some(TargetState::Draining));
    scene.finish().await;
    assert_near(
        scene.removals("web")[0].at,
        scene.entries(EntryKind::Cordoned)[0].0 + minutes(2),
        seconds(3),
    );
}

#[tokio::test(start_paused = true)]
async fn a_spot_notice_shortens_the_wait_for_traffic_that_does_not_stop() {
    let mut scene = Scene::running(plain(web(1)));
    scene.account.edit(|account| {
        let arn = account.add_target_group("by-hand", minutes(5));
        account.target_groups.get_mut(&arn).unwrap().add_healthy(&scene.first);
    });
    scene.interrupt(&scene.first);
    scene.finish().await;
    assert_near(scene.removals("web")[0].at, START + seconds(15), seconds(2));
}

#[tokio::test(start_paused = true)]
async fn a_roll_never_takes_out_the_last_healthy_target() {
    let mut scene = Scene::of(workers(2));
    let arn = scene.add_load_balancer("web", seconds(30));
    scene.account.edit(|account| account.target_groups.get_mut(&arn).unwrap().healthy_after = minutes(20));
    scene
        .cluster
        .edit(|cluster| cluster.edit_roll(GROUP, |spec| (spec.group, spec.all) = (GROUP.into(), true)));
    let is_wrong = |world: &World| {
        let healthy = world
            .account
            .read(|a| a.target_groups[&arn].targets().iter().any(|t| t.state == TargetState::Healthy));
        !healthy
            || world.cluster.read(|cluster| cluster.nodes().filter(|node| node.unschedulable).count()) > 1
    };
    assert!(!scene.run_until(minutes(60), is_wrong).await);
    assert!(scene.told(NotificationKind::Blocked)[0].contains("last healthy target"));
    assert_eq!(scene.still_up(), 0);
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn calls_do_not_grow_as_nodes_times_target_groups() {
    let mut calls = Vec::new();
    for leaving in [2, 20] {
        let mut scene = Scene::of(workers(24));
        scene.batch_size = 1;
        scene.concurrency = 20;
        scene.add_load_balancer("web", seconds(60));
        scene.account.edit(|account| {
            (1..500).for_each(|n| drop(account.add_target_group(&format!("other-{n}"), minutes(5))))
        });
        for id in &scene.ids[..leaving] {
            scene.account.edit(|account| account.terminate_member(id, true)).unwrap();
        }
        scene.finish().await;
        calls.push(scene.calls("targets").len());
    }
    assert!(calls[1] <= calls[0] + 1_000 && calls[1] <= 500 * 6, "{calls:?}");
}

#[tokio::test(start_paused = true)]
async fn where_only_a_node_with_a_pod_is_healthy_the_successor_comes_before_the_exclusion() {
    for replicas in [1, 3] {
        let mut scene = Scene::of(workers(1));
        scene.put(web(replicas));
        let (arn, old) = (scene.add_load_balancer("web", seconds(30)), scene.first.clone());
        scene.account.edit(|account| account.target_groups.get_mut(&arn).unwrap().healthy_after = DAY);
        scene.request(&old);
        let new = scene.run_to_new_node().await;
        scene.run_for(minutes(5)).await;
        assert_eq!((scene.ready("web"), scene.ways("web")), (replicas as usize + 1, vec![]));
        assert_eq!(state(&scene, &arn, &old), Some(TargetState::Healthy));
        assert!(scene.reasons(&old).contains(&Reason::LastHealthyTarget));

        scene.account.edit(|account| account.target_groups.get_mut(&arn).unwrap().add_healthy(&new));
        scene.run_to_first_removal().await;
        assert_ne!(state(&scene, &arn, &old), Some(TargetState::Healthy));
        scene.finish().await;
        assert_eq!((scene.status().outcome, scene.ready("web")), (Some(Outcome::Drained), replicas as usize));
    }
}
