//! Groups and clusters that are being taken down.

use offramp_core::aws::ClusterState;
use offramp_engine::Resize;

use crate::scene::*;

#[tokio::test(start_paused = true)]
async fn a_desired_capacity_of_zero_is_no_teardown() {
    let mut scene = Scene::pinned();
    scene.account.edit(|account| account.set_desired(GROUP, 0)).unwrap();
    scene.run_for(minutes(45)).await;
    assert_eq!((scene.ways("web"), scene.answers(&scene.first)), (vec![], vec![]));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn groups_deleted_one_after_another_keep_pdbs_while_pods_can_move_and_then_let_go() {
    let mut scene = Scene::running(web(8).with(|web| web.behaviour.starts_in = minutes(2)));
    scene.protect("web", 7);
    let last = scene.add_group(ScalingGroup::attached("last", CLUSTER, 1)).remove(0);
    scene.account.edit(|account| account.delete_group(GROUP));
    scene.finish().await;
    assert!(scene.ways("web").len() >= 8 && scene.ways("web").iter().all(|way| *way == Way::Evicted));

    let deleted_at = scene.now();
    scene.account.edit(|account| account.delete_group("last"));
    scene.finish().await;
    assert_eq!(scene.answers(&last)[0].0, HookResult::Continue);
    assert_near(scene.answers(&last)[0].1, deleted_at + minutes(4), minutes(2));
    assert!(!scene.ways("web").contains(&Way::Killed));
}

#[tokio::test(start_paused = true)]
async fn hooks_are_released_in_minutes_even_if_our_access_went_first() {
    let mut scene = Scene::pinned();
    scene.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).api(Api::Cluster));
    scene.account.edit(|account| account.resize(GROUP, Resize { desired: Some(0), max: Some(0) })).unwrap();
    scene.run_for(minutes(10)).await;
    assert_eq!((scene.answer().0, scene.still_up()), (HookResult::Continue, 0));
    assert_near(scene.answer().1, START + minutes(5), seconds(30));
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_node_is_still_drained_if_only_our_resources_are_gone() {
    let mut scene = Scene::running(web(2));
    let ours = ["retirement", "retirements", "store_retirement", "rolls", "lease", "store_lease"];
    scene.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&ours));
    scene.scale_in();
    scene.run_for(minutes(2)).await;
    assert_eq!((scene.answer().0, scene.ways("web")), (HookResult::Continue, vec![Way::Evicted; 2]));
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn teardown_by_policy_or_by_eks_deletes_past_pdbs_and_stops_chosen_work() {
    for by_policy in [true, false] {
        let mut scene = Scene::pinned();
        match by_policy {
            true => scene.set_policy(json!({"teardownUntil": START + minutes(60)})),
            false => scene.account.edit(|account| account.cluster_state = ClusterState::Deleting),
        }
        scene.request(&scene.ids[1]);
        scene.scale_in();
        scene.run_for(minutes(5)).await;
        assert_eq!(
            (scene.ways("web"), scene.answer().0),
            (vec![Way::Deleted(seconds(30))], HookResult::Continue)
        );
        assert_eq!(scene.reasons(&scene.ids[1]), [Reason::Teardown]);
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn a_teardown_that_has_run_out_bypasses_nothing() {
    let mut scene = Scene::pinned();
    scene.set_policy(json!({"teardownUntil": START - seconds(1)}));
    scene.scale_in();
    scene.run_for(minutes(20)).await;
    assert_eq!(scene.ways("web"), []);
}

#[tokio::test(start_paused = true)]
async fn nodes_that_take_turns_under_one_pdb_are_not_cut_short() {
    let mut scene = Scene::of(workers(12));
    let ids = scene.ids.clone();
    scene.add_workload(
        web(12).with(|web| web.behaviour.starts_in = minutes(1)),
        &ids.iter().collect::<Vec<_>>(),
    );
    scene.protect("web", 11);
    scene.add_group(ScalingGroup::attached("green", CLUSTER, 3));
    scene.account.edit(|account| account.delete_group(GROUP));
    scene.finish().await;
    assert!(scene.ways("web").iter().all(|way| *way == Way::Evicted), "{:?}", scene.ways("web"));
}
