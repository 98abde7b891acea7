//! Rolls that move every node from one pool to another.

use offramp_core::{aws::ownership::LAUNCH_HOOK, pool::PoolId};

use crate::{
    node_claims::{POOL, claimed, edit_karpenter, held_pool, images},
    scene::*,
    upgrades::run_to_roll,
};

const GREEN: &str = "green";
const APPS: &str = "nodepool/apps";

/// Both are named as on the command line.
fn start_move(scene: &Scene, name: &str, from: &str, to: &str, stages: &[&str]) {
    let spec = RollSpec {
        to: Some(PoolId::of_argument(to).into()),
        stages: stages.iter().map(|stage| stage.parse().unwrap()).collect(),
        ..RollSpec::of(&PoolId::of_argument(from))
    };
    scene.cluster.edit(|cluster| cluster.edit_roll(name, |new| *new = spec));
}

fn add_green(scene: &mut Scene, max: u32) {
    scene.add_group(ScalingGroup::managed_by_eks(GREEN, CLUSTER, 0).limited(0, max));
}

/// Two nodes with two pods of `web` each, and an empty managed node group.
fn pair_of(group: ScalingGroup) -> Scene {
    let mut scene = Scene::of(group.limited(0, 4));
    let ids = scene.ids.clone();
    scene.add_workload(web(4), &Vec::from_iter(ids.iter().chain(&ids)));
    add_green(&mut scene, 3);
    scene
}

fn moving(stages: &[&str]) -> Scene {
    let scene = pair_of(workers(2));
    start_move(&scene, "move", GROUP, GREEN, stages);
    scene
}

fn green(scene: &Scene) -> (u32, u32) {
    scene.account.read(|account| (account.groups[GREEN].group.desired, account.groups[GREEN].group.max))
}

#[tokio::test(start_paused = true)]
async fn a_managed_node_group_moves_to_an_empty_one_in_stages_and_back() {
    let mut scene = pair_of(ScalingGroup::managed_by_eks(GROUP, CLUSTER, 2));
    start_move(&scene, "move", GROUP, GREEN, &["1,soak=30m"]);
    run_to_roll(&mut scene, "move", RollPhase::Soaking).await;
    scene.run_for(minutes(28)).await;
    assert_eq!((scene.size(), green(&scene)), ((2, 4), (1, 3)));
    scene.finish().await;
    assert_eq!(
        (scene.roll("move").phase, scene.size(), green(&scene)),
        (RollPhase::Succeeded, (0, 4), (2, 3))
    );
    start_move(&scene, "back", GREEN, GROUP, &[]);
    scene.finish().await;
    assert_eq!(
        (scene.roll("back").phase, scene.size(), green(&scene)),
        (RollPhase::Succeeded, (2, 4), (0, 3))
    );
    assert_eq!(scene.ready("web"), 4);
}

#[tokio::test(start_paused = true)]
async fn a_group_moves_to_a_node_pool() {
    let mut scene = pair_of(workers(2));
    scene.add_claimed_pool(held_pool(), 0);
    start_move(&scene, "move", GROUP, APPS, &["1,soak=5m"]);
    scene.finish().await;
    assert_eq!((scene.roll("move").phase, scene.size()), (RollPhase::Succeeded, (0, 4)));
    assert_eq!((images(&scene).len(), scene.ready("web")), (2, 4));
}

#[tokio::test(start_paused = true)]
async fn a_node_pool_moves_to_a_group() {
    let mut scene = claimed(held_pool(), 2);
    add_green(&mut scene, 2);
    start_move(&scene, "move", APPS, GREEN, &["1,soak=5m"]);
    scene.finish().await;
    assert_eq!((scene.roll("move").phase, green(&scene)), (RollPhase::Succeeded, (2, 2)));
    assert_eq!((images(&scene).len(), scene.ready("web")), (0, 4));
}

#[tokio::test(start_paused = true)]
async fn a_bad_image_halts_a_move_and_leaves_both_groups_as_they_were() {
    let failures: [Change<Scene>; 2] = [
        |scene| scene.spoil_image("CrashLoopBackOff"),
        |scene| scene.cluster.edit(|cluster| cluster.startup.crashes_pods_after = Some(minutes(3))),
    ];
    for failure in failures {
        let mut scene = moving(&["1,soak=30m"]);
        failure(&mut scene);
        scene.finish().await;
        assert_eq!(
            (scene.roll("move").phase, scene.size(), green(&scene)),
            (RollPhase::Halted, (2, 4), (0, 3))
        );
        assert_eq!((scene.still_up(), scene.ready("web")), (2, 4));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_cannot_run_on_the_new_pool_halts_the_move_before_any_eviction() {
    let mut scene = pair_of(workers(2));
    scene.add_claimed_pool(held_pool(), 0);
    let taints = json!([{"key": "gpu", "effect": "NoSchedule"}]);
    scene
        .cluster
        .edit(|it| it.edit_pool_template(POOL, |it| drop(it.spec.rest.insert("taints".into(), taints))));
    start_move(&scene, "move", GROUP, APPS, &[]);
    scene.finish().await;
    let status = scene.roll("move");
    assert!(status.phase == RollPhase::Halted && status.message.contains("cannot run on"), "{status:?}");
    assert_eq!((scene.ways("web"), images(&scene).len(), scene.size()), (vec![], 0, (2, 4)));
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_is_interrupted_in_mid_move_counts_once() {
    for after in [0, 45, 75] {
        let mut scene = moving(&[]);
        assert!(
            scene.run_until(minutes(5), |world| world.account.read(|it| it.groups[GREEN].launches > 0)).await
        );
        scene.run_for(seconds(after)).await;
        scene.interrupt(&scene.first);
        scene.finish().await;
        assert_eq!((scene.size(), green(&scene), scene.ready("web")), ((0, 4), (2, 3), 4), "{after}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_is_scaled_in_in_mid_move_is_not_made_up_for() {
    let mut scene = moving(&[]);
    scene.run_to_new_node().await;
    scene.scale_in();
    scene.finish().await;
    assert_eq!(
        (scene.roll("move").phase, scene.size(), green(&scene)),
        (RollPhase::Succeeded, (0, 4), (1, 3))
    );
}

#[tokio::test(start_paused = true)]
async fn a_move_takes_in_what_the_old_group_launches_but_never_raises_the_new_ones_maximum() {
    for (desired, phase, sizes) in [(3, RollPhase::Succeeded, (0, 3)), (4, RollPhase::Incomplete, (1, 3))] {
        let mut scene = pair_of(workers(2));
        scene.account.edit(|account| account.groups.remove(GREEN));
        scene.add_group(ScalingGroup::attached(GREEN, CLUSTER, 0).limited(0, 3));
        start_move(&scene, "move", GROUP, GREEN, &["1,soak=10m"]);
        run_to_roll(&mut scene, "move", RollPhase::Soaking).await;
        scene.account.edit(|account| account.set_desired(GROUP, desired)).unwrap();
        scene.finish().await;
        assert_eq!(
            (scene.roll("move").phase, (scene.size().0, green(&scene).0), green(&scene).1),
            (phase, sizes, 3)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_move_stays_within_the_limits_of_the_new_node_pool() {
    let mut scene = pair_of(workers(2));
    scene.add_claimed_pool(held_pool(), 0);
    edit_karpenter(&scene, |it| it.limits = [(POOL.into(), 1)].into());
    start_move(&scene, "move", GROUP, APPS, &[]);
    scene.finish().await;
    assert_eq!(
        (scene.roll("move").phase, scene.size().0, images(&scene).len()),
        (RollPhase::Incomplete, 1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_move_out_of_a_static_pool_is_refused_since_it_would_never_end() {
    let mut scene = claimed(offramp_core::kubernetes::NodePool { replicas: Some(2), ..held_pool() }, 2);
    add_green(&mut scene, 9);
    start_move(&scene, "move", APPS, GREEN, &[]);
    scene.finish().await;
    let status = scene.roll("move");
    assert!(status.phase == RollPhase::Refused && status.message.contains("spec.replicas"), "{status:?}");
}

#[tokio::test(start_paused = true)]
async fn a_move_halts_if_the_new_group_is_deleted_before_or_in_its_soak() {
    for after in [seconds(40), minutes(10)] {
        let mut scene = moving(&["1,soak=30m"]);
        scene.run_for(after).await;
        scene.account.edit(|account| account.delete_group(GREEN));
        scene.finish().await;
        assert_eq!(
            (scene.roll("move").phase, scene.size(), scene.ready("web")),
            (RollPhase::Halted, (2, 4), 4)
        );
        assert!(scene.is_unchanged(&scene.first));
    }
}

#[tokio::test(start_paused = true)]
async fn a_move_takes_an_instance_again_that_comes_back_from_the_warm_pool() {
    let reusing = changed(workers(2), |group| group.reuses_instances = true);
    for group in [reusing.clone(), reusing.with_hook(Hook::new(LAUNCH_HOOK, Transition::Launch))] {
        let mut scene = pair_of(group);
        start_move(&scene, "move", GROUP, GREEN, &["1,soak=30m"]);
        run_to_roll(&mut scene, "move", RollPhase::Soaking).await;
        let first = scene.first.clone();
        scene.account.edit(|account| {
            account.machines.get_mut(&first).unwrap().membership.as_mut().unwrap().protected = true
        });
        for desired in [1, 2] {
            scene.account.edit(|account| account.set_desired(GROUP, desired)).unwrap();
            scene.run_for(minutes(8)).await;
        }
        assert!(scene.is_up(&scene.ids[1]));
        scene.finish().await;
        assert_eq!((scene.roll("move").phase, scene.size().0, green(&scene).0), (RollPhase::Succeeded, 0, 2));
    }
}

/// The old group's only instance dies before its turn, and the group takes ten minutes to notice.
async fn move_whose_instance_dies(stages: &[&str]) -> Scene {
    let mut scene = Scene::of(workers(1).limited(0, 3));
    scene.put(web(2));
    add_green(&mut scene, 3);
    scene.account.edit(|account| account.timings.health_check = minutes(10));
    start_move(&scene, "move", GROUP, GREEN, stages);
    scene.cluster.edit(|cluster| cluster.edit_roll("move", |spec| spec.paused = true));
    scene.run_for(minutes(2)).await;
    scene.account.edit(|account| account.terminate_instance(&scene.first)).unwrap();
    scene.run_for(minutes(3)).await;
    scene.cluster.edit(|cluster| cluster.edit_roll("move", |spec| spec.paused = false));
    scene.run_for(minutes(2)).await;
    scene
}

#[tokio::test(start_paused = true)]
async fn a_move_waits_for_the_launch_that_makes_up_for_its_last_instance() {
    let mut scene = move_whose_instance_dies(&[]).await;
    assert!(scene.roll("move").message.contains("waiting for group workers to launch"));
    scene.run_for(minutes(30)).await;
    scene.finish().await;
    assert_eq!((scene.size().0, green(&scene).0, scene.roll("move").total), (0, 1, 2));
}

#[tokio::test(start_paused = true)]
async fn newcomers_wait_for_an_approval_although_the_first_instance_left_by_itself() {
    let mut scene = move_whose_instance_dies(&["1,approve"]).await;
    scene.account.edit(|account| account.set_desired(GROUP, 3)).unwrap();
    scene.run_for(minutes(60)).await;
    assert_eq!((scene.roll("move").phase, green(&scene).0), (RollPhase::AwaitingApproval, 1));
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn an_aborted_move_has_not_succeeded_while_its_old_group_has_a_newcomer() {
    let mut scene = move_whose_instance_dies(&[]).await;
    scene.next_sweep = Some(scene.now() + minutes(15));
    scene.cluster.edit(|cluster| cluster.edit_roll("move", |spec| spec.aborted = true));
    scene.run_for(minutes(20)).await;
    scene.finish().await;
    assert_eq!(
        (scene.roll("move").phase, scene.roll("move").total, scene.size().0),
        (RollPhase::Aborted, 2, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_stage_that_loses_its_node_in_the_soak_takes_another_and_soaks_anew() {
    let mut scene = pair_of(workers(2));
    scene.add_claimed_pool(held_pool(), 0);
    start_move(&scene, "move", GROUP, APPS, &["1,soak=10m"]);
    run_to_roll(&mut scene, "move", RollPhase::Soaking).await;
    let kept = scene.ids.iter().find(|id| scene.is_cordoned(id)).unwrap().clone();
    scene.cluster.edit(|cluster| cluster.remove_retirement(&kept));
    scene.finish().await;
    assert_eq!((scene.roll("move").phase, scene.size().0, scene.ready("web")), (RollPhase::Succeeded, 0, 4));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_that_comes_after_the_termination_does_not_skip_the_approval() {
    let mut scene = moving(&["1,approve"]);
    assert!(
        scene
            .run_until(minutes(30), |world| world.account.read(|it| it.groups[GROUP].group.desired) == 1)
            .await
    );
    let gone = scene.ids.iter().find(|id| scene.is_cordoned(id)).unwrap().clone();
    scene.cancel(&gone);
    scene.run_for(minutes(20)).await;
    scene.assert_safe();
    assert_eq!((scene.roll("move").phase, scene.still_up()), (RollPhase::AwaitingApproval, 1));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_does_not_reopen_a_node_that_its_group_is_terminating() {
    let mut scene = pair_of(ScalingGroup::managed_by_eks(GROUP, CLUSTER, 2));
    scene.add_claimed_pool(held_pool(), 0);
    let refuse = |scene: &Scene, refusal: Option<Refusal>| {
        scene.cluster.edit(|it| it.edit_workload(&shop("web"), |web| web.behaviour.refusal = refusal));
    };
    refuse(&scene, Some(Refusal::Webhook("no".into())));
    start_move(&scene, "move", GROUP, APPS, &["1,approve"]);
    scene.run_to_phase(Phase::Draining).await;
    let new = scene.replacement();
    scene.scale_in();
    scene.run_for(minutes(3)).await;
    scene.cancel(&scene.first);
    scene.run_for(minutes(3)).await;
    refuse(&scene, None);
    scene.run_for(minutes(10)).await;
    scene.assert_safe();
    assert!(scene.status().outcome.is_some_and(Outcome::left) && scene.retirement(&new).is_none());
}

#[tokio::test(start_paused = true)]
async fn a_move_that_waits_for_room_lets_the_unused_replacement_go_that_has_it() {
    let mut scene = Scene::of(workers(1).limited(0, 1));
    scene.set_policy(json!({"budget": {"nodes": 2}}));
    scene.put(web(2));
    scene.add_load_balancer("web", seconds(30));
    add_green(&mut scene, 1);
    start_move(&scene, "move", GROUP, GREEN, &[]);
    let first = scene.first.clone();
    let has_replacement = |world: &World| {
        world
            .retirement(&first)
            .is_some_and(|it| it.status.capacity.is_some_and(|it| it.replacement.is_some()))
    };
    assert!(scene.run_until(minutes(5), has_replacement).await);
    // The Roll begins this instance anew while the first attempt's replacement is still there.
    scene.cluster.edit(|cluster| cluster.remove_retirement(&scene.first));
    scene.finish().await;
    assert_eq!((scene.roll("move").phase, scene.size().0, green(&scene)), (RollPhase::Succeeded, 0, (1, 1)));
}
