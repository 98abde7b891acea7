//! Records that are deleted while their retirement is under way.

use crate::scene::*;

fn delete_record(scene: &Scene) {
    scene.cluster.edit(|cluster| cluster.remove_retirement(&scene.first));
}

#[tokio::test(start_paused = true)]
async fn a_record_that_vanishes_at_any_time_leaks_no_capacity_and_no_cordon() {
    for max in [3, 6] {
        for after in [31, 33, 40, 60, 90, 120, 180, 300] {
            let mut scene = Scene::of(workers(3).limited(3, max));
            scene.put(plain(web(1)));
            scene.protect("web", 1);
            scene.request(&scene.first);
            scene.run_for(seconds(after)).await;
            delete_record(&scene);
            scene.run_for(minutes(20)).await;
            assert_eq!((scene.size(), scene.still_up(), scene.ways("web")), ((3, max), 3, vec![]), "{after}");
            assert!(scene.is_unchanged(&scene.first), "{after}");
            scene.finish().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn requesting_and_deleting_over_and_over_does_not_grow_the_group() {
    for pause in [seconds(0), seconds(20), minutes(3)] {
        let mut scene = Scene::pinned();
        let has_grown = |world: &World| world.account.read(|account| account.groups[GROUP].group.desired > 4);
        for _ in 0..3 {
            scene.request(&scene.first);
            assert!(!scene.run_until(minutes(8), has_grown).await, "{pause:#}");
            delete_record(&scene);
            scene.run_for(pause).await;
        }
        scene.run_for(minutes(20)).await;
        assert_eq!(scene.size(), (3, 6), "{pause:#}");
        scene.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn capacity_comes_back_when_the_record_of_the_unused_replacement_vanishes_too() {
    let mut scene = Scene::pinned();
    scene.request(&scene.first);
    scene.run_to_phase(Phase::Draining).await;
    let replacement = scene.replacement();
    scene.cancel(&scene.first);
    scene.run_to(&replacement, minutes(5), |status| status.has(CauseKind::Surplus)).await;
    delete_record(&scene);
    scene.cluster.edit(|cluster| cluster.remove_retirement(&replacement));
    scene.run_for(minutes(20)).await;
    assert_eq!((scene.size(), scene.still_up()), ((3, 6), 3));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_record_that_vanishes_after_its_termination_costs_no_second_decrement() {
    let mut scene = Scene::running(web(1));
    scene.request(&scene.first);
    scene.run_to_first_removal().await;
    let has_shrunk = |world: &World| world.account.read(|account| account.groups[GROUP].group.desired == 3);
    assert!(scene.run_until(minutes(5), has_shrunk).await);
    delete_record(&scene);
    scene.run_for(minutes(20)).await;
    assert_eq!((scene.size(), scene.still_up(), scene.launches()), ((3, 6), 2, 1));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_hook_whose_record_vanishes_is_still_drained_and_answered() {
    let mut scene = Scene::running(web(3).with(|web| web.behaviour.starts_in = minutes(1)));
    scene.protect("web", 2);
    scene.scale_in();
    scene.run_for(seconds(30)).await;
    delete_record(&scene);
    scene.finish().await;
    assert_eq!((scene.ways("web"), scene.answer().0), (vec![Way::Evicted; 3], HookResult::Continue));
}
