//! Volumes that linger, and the out-of-service taint.

use offramp_core::kubernetes::Volume;

use crate::scene::*;

fn with_database(detach_time: SignedDuration) -> Scene {
    let mut scene = Scene::of(workers(6));
    scene.put(Workload::stateful_set("shop", "db", 1).with(|db| db.volumes = true));
    scene.cluster.edit(|cluster| cluster.detach_time = detach_time);
    scene
}

#[tokio::test(start_paused = true)]
async fn continue_follows_the_detach_and_the_csi_pod_stays_until_then() {
    let mut scene = with_database(seconds(40));
    scene.add_workload(Workload::daemon_set("kube-system", "csi"), &[]);
    scene.scale_in();
    scene.finish().await;
    assert_near(scene.answer().1, scene.removals("db")[0].at + seconds(45), seconds(6));
    assert!(scene.removals("csi").iter().all(|removal| removal.at > scene.answer().1));
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_a_volume_has_a_limit_and_names_it() {
    let mut scene = with_database(minutes(60));
    scene.scale_in();
    scene.run_for(minutes(1)).await;
    let volume = scene.cluster.read(|cluster| cluster.volumes.values().next().unwrap().name.clone());
    assert!(scene.status().message.contains(&volume));
    scene.finish().await;
    assert_near(scene.answer().1, scene.removals("db")[0].at + seconds(125), seconds(6));
}

#[tokio::test(start_paused = true)]
async fn volumes_of_daemon_sets_and_released_claims_are_not_waited_for() {
    let mut scene = with_database(minutes(60));
    let volume = Volume { claim: shop("cache"), name: "cache".into(), ..Volume::default() };
    scene.cluster.edit(|cluster| cluster.volumes.insert(shop("cache"), volume));
    scene.add_workload(
        Workload::daemon_set("shop", "agent").with(|agent| agent.template.claims = vec!["cache".into()]),
        &[],
    );
    scene.scale_in();
    scene.run_for(seconds(3)).await;
    scene.cluster.edit(|cluster| cluster.volumes.retain(|claim, _| *claim == shop("cache")));
    scene.run_for(minutes(1)).await;
    assert_near(scene.answer().1, scene.removals("db")[0].at + seconds(5), seconds(2));
}

#[tokio::test(start_paused = true)]
async fn the_out_of_service_taint_comes_once_the_machine_is_off_and_goes_when_it_is_back() {
    let mut scene = with_database(seconds(10));
    let id = scene.first.clone();
    scene.edit_group(|group| group.group.suspended = vec!["HealthCheck".into(), "ReplaceUnhealthy".into()]);
    let is_tainted = |world: &World| {
        world.node(&id).is_some_and(|node| node.has_taint(node_changes::OUT_OF_SERVICE_TAINT))
    };
    scene.kill_kubelet(&id);
    assert!(!scene.run_until(minutes(30), is_tainted).await);

    scene.account.edit(|account| account.stop_instance(&id)).unwrap();
    assert!(scene.run_until(minutes(1), is_tainted).await);
    assert_eq!(scene.account.read(|account| account.machines[&id].instance.state), InstanceState::Stopped);
    scene.run_for(minutes(5)).await;
    scene.account.edit(|account| account.start_instance(&id)).unwrap();
    scene.run_for(minutes(2)).await;
    assert!(scene.is_unchanged(&id) && !is_tainted(&scene));
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_csi_pod_that_is_deleted_during_a_drain_comes_back() {
    for is_compatible in [false, true] {
        let mut scene = Scene::pinned();
        scene.set_policy(json!({"nthCompatibility": is_compatible}));
        scene.add_workload(Workload::daemon_set("kube-system", "csi"), &[]);
        let node = scene.node_name(&scene.first);
        let agent = |world: &World| {
            world.cluster.read(|cluster| cluster.pods_on(&node).find(|pod| pod.belongs_to_node()).cloned())
        };
        scene.scale_in();
        scene.run_for(minutes(1)).await;
        let old = agent(&scene).unwrap();
        scene.cluster.edit(|cluster| cluster.remove_pod(&old.name, seconds(1), Way::ByAnother));
        scene.run_for(minutes(1)).await;
        assert!(agent(&scene).is_some_and(|pod| pod.ready && pod.uid != old.uid));
        assert!(
            scene
                .node(&scene.first)
                .is_some_and(|node| node.unschedulable && node.has_taint(node_changes::RETIRING_TAINT))
        );
    }
}
