//! A Roll's replacements boot while other nodes drain.

use offramp_core::{policy::pause::PauseSpec, pool::PoolId};
use offramp_sim::account::Machine;

use crate::{
    node_claims::{POOL, claimed, edit_karpenter, held_pool},
    scene::*,
    upgrades::run_to_roll,
};

/// Each node has two pods, of Deployments that have ten.
fn rolled(size: u32, policy: serde_json::Value) -> Scene {
    let mut scene = Scene::of(workers(size).limited(size, size));
    let hosts = Vec::from_iter(scene.ids.iter().chain(&scene.ids).cloned());
    for (number, hosts) in hosts.chunks(10).enumerate() {
        let app = Workload::deployment("shop", &format!("web{number}"), hosts.len() as u32);
        scene.add_workload(app, &Vec::from_iter(hosts));
    }
    scene.set_policy(policy);
    scene.publish_and_roll();
    scene
}

#[derive(Debug, Default, PartialEq)]
struct Peaks {
    extra_instances: usize,
    /// Cordoned nodes that still have pods.
    draining: usize,
}

fn running(world: &World) -> usize {
    let runs = |it: &&Machine| {
        it.instance.state.is_up()
            && matches!(it.stage(), None | Some(Stage::Pending | Stage::LaunchWait | Stage::InService))
    };
    world.account.read(|account| account.machines.values().filter(runs).count())
}

async fn watch_to_the_end(scene: &mut Scene) -> Peaks {
    let (size, mut peaks) = (scene.ids.len(), Peaks::default());
    let ended = scene.run_until(minutes(300), |world| {
        peaks.extra_instances = peaks.extra_instances.max(running(world).saturating_sub(size));
        world.cluster.read(|cluster| {
            let has_pods = |node: &&Node| cluster.pods_on(&node.name).any(Pod::must_leave);
            let draining = cluster.nodes().filter(|node| node.unschedulable).filter(has_pods).count();
            peaks.draining = peaks.draining.max(draining);
            cluster.rolls().all(|roll| roll.is_finished())
        })
    });
    assert!(ended.await, "{:?}", scene.roll("roll").message);
    peaks
}

async fn run_to_launches(scene: &mut Scene, launches: usize) {
    let is_there = |world: &World| world.account.read(|account| account.groups[GROUP].launches >= launches);
    assert!(scene.run_until(minutes(30), is_there).await, "{} launches", scene.launches());
}

fn evictions(scene: &Scene) -> usize {
    scene.cluster.read(|cluster| cluster.removals.len())
}

#[tokio::test(start_paused = true)]
async fn the_budget_bounds_the_drains_and_the_policy_bounds_the_extra_instances() {
    for (replace, extra_instances) in [(json!({}), 8), (json!({"ahead": 1}), 3), (json!({"ahead": 0}), 2)] {
        let mut scene = rolled(10, json!({"budget": {"nodes": 2}, "replace": replace}));
        let peaks = watch_to_the_end(&mut scene).await;
        assert!(peaks.extra_instances == extra_instances && peaks.draining <= 2, "{peaks:?}");
        scene.finish().await;
        assert_eq!(
            (scene.roll("roll").phase, scene.launches(), scene.size(), evictions(&scene)),
            (RollPhase::Succeeded, 10, (10, 10), 20)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_boots_beside_the_canary_or_past_a_stage() {
    let mut scene = rolled(6, json!({}));
    scene.edit_roll("roll", |spec| spec.stages = vec!["3,approve".parse().unwrap()]);
    run_to_launches(&mut scene, 2).await;
    assert_eq!(scene.still_up(), 5);
    run_to_roll(&mut scene, "roll", RollPhase::AwaitingApproval).await;
    scene.run_for(minutes(30)).await;
    assert_eq!((scene.launches(), scene.size()), (3, (6, 6)));
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn an_abort_or_a_halt_gives_the_spare_nodes_back() {
    let abort: Change<Scene> = |scene| scene.edit_roll("roll", |spec| spec.aborted = true);
    let spoil: Change<Scene> = |scene| scene.spoil_image("CrashLoopBackOff");
    for (stop, phase) in [(abort, RollPhase::Aborted), (spoil, RollPhase::Halted)] {
        let mut scene = rolled(6, json!({}));
        run_to_launches(&mut scene, 5).await;
        stop(&mut scene);
        watch_to_the_end(&mut scene).await;
        scene.finish().await;
        assert_eq!((scene.roll("roll").phase, scene.size()), (phase, (6, 6)));
        assert!(
            scene.still_up() >= 4 && scene.ids.iter().all(|id| !scene.is_up(id) || scene.is_unchanged(id))
        );
        assert_eq!((scene.ready("web0"), scene.ready("web1")), (10, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_or_a_closed_window_drains_no_node_whose_replacement_has_booted_ahead() {
    let pause: Change<Scene> = |scene| scene.pause("freeze", PauseSpec::default());
    let close: Change<Scene> = |it| it.set_policy(json!({"windows": [{"start": "22:00", "duration": "1h"}]}));
    // A window lets the one that has its place go on.
    for (hold, still_up) in [(pause, 5), (close, 4)] {
        let mut scene = rolled(6, json!({}));
        run_to_launches(&mut scene, 5).await;
        hold(&mut scene);
        scene.run_for(minutes(50)).await;
        assert_eq!((scene.still_up(), scene.launches()), (still_up, 5));
        scene.run_for(minutes(40)).await;
        assert_eq!((scene.still_up(), scene.size()), (still_up, (6, 6)));
        scene.cluster.edit(|cluster| cluster.pauses.clear());
        scene.set_policy(json!({}));
        scene.finish().await;
        assert_eq!(scene.roll("roll").phase, RollPhase::Succeeded);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_template_takes_the_spare_nodes_back_and_is_tried_on_one_node() {
    let mut scene = rolled(6, json!({}));
    run_to_launches(&mut scene, 5).await;
    scene.account.edit(|account| account.publish_template_version(GROUP));
    scene.spoil_image("CrashLoopBackOff");
    watch_to_the_end(&mut scene).await;
    scene.finish().await;
    assert_eq!((scene.roll("roll").phase, scene.size()), (RollPhase::Halted, (6, 6)));
    assert!(scene.still_up() >= 4);
}

#[tokio::test(start_paused = true)]
async fn launches_ahead_that_fail_halt_no_roll() {
    let mut scene = rolled(6, json!({"replace": {"joinTimeout": "3m"}}));
    run_to_launches(&mut scene, 2).await;
    scene.edit_group(|group| group.launch_failure = Some("VcpuLimitExceeded".into()));
    scene.run_for(minutes(5)).await;
    scene.edit_group(|group| group.launch_failure = None);
    assert!(scene.ids.iter().any(|id| !scene.status_of(id).earlier_episodes.is_empty()));
    scene.finish().await;
    assert_eq!((scene.roll("roll").phase, scene.size()), (RollPhase::Succeeded, (6, 6)));
}

#[tokio::test(start_paused = true)]
async fn a_node_pool_boots_ahead_within_its_limits_and_no_node_is_drained_first() {
    for (limit, extra_instances) in [(100, 4), (10, 2)] {
        let mut scene = claimed(held_pool(), 8);
        edit_karpenter(&scene, |it| it.limits = [(POOL.into(), limit)].into());
        let spec = RollSpec { all: true, ..RollSpec::of(&PoolId::of_node_pool(POOL)) };
        scene.cluster.edit(|cluster| cluster.edit_roll("roll", |new| *new = spec));
        assert_eq!(watch_to_the_end(&mut scene).await, Peaks { extra_instances, draining: 1 });
        scene.finish().await;
        assert_eq!(scene.roll("roll").phase, RollPhase::Succeeded);
        assert!(scene.ids.iter().all(|id| scene.status_of(id).capacity.is_some()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_spare_node_waits_for_as_long_as_the_drains_before_it_take() {
    let mut scene = Scene::of(workers(5));
    let slow = plain(web(5)).with(|it| {
        (it.template.grace, it.behaviour.stops_in) = (minutes(45), minutes(40));
    });
    let ids = scene.ids.clone();
    scene.add_workload(slow, &Vec::from_iter(&ids));
    scene.publish_and_roll();
    watch_to_the_end(&mut scene).await;
    scene.finish().await;
    assert_eq!((scene.roll("roll").phase, scene.launches(), evictions(&scene)), (RollPhase::Succeeded, 5, 5));
}

#[tokio::test(start_paused = true)]
async fn what_boots_ahead_does_not_raise_a_budget_that_is_a_share_of_the_nodes() {
    let mut scene = rolled(6, json!({"budget": {"nodes": "25%"}}));
    assert_eq!(watch_to_the_end(&mut scene).await, Peaks { extra_instances: 4, draining: 1 });
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn karpenter_consolidates_none_of_a_rolls_replacements_before_the_roll_ends() {
    let mut scene = claimed(held_pool(), 8);
    scene.cluster.edit(|cluster| cluster.karpenter.consolidate_after = Some(seconds(1)));
    let spec = RollSpec { all: true, ..RollSpec::of(&PoolId::of_node_pool(POOL)) };
    scene.cluster.edit(|cluster| cluster.edit_roll("roll", |new| *new = spec));
    let old = scene.ids.clone();
    let has_ended = scene.run_until(minutes(60), |world| {
        world.cluster.read(|cluster| {
            let has_ended = cluster.rolls().all(|roll| roll.is_finished());
            let mut new =
                cluster.nodes().filter(|node| node.instance.as_ref().is_some_and(|id| !old.contains(id)));
            assert!(
                has_ended || new.all(|node| node.annotations.contains_key("karpenter.sh/do-not-disrupt"))
            );
            has_ended
        })
    });
    assert!(has_ended.await);
    scene.finish().await;
}
