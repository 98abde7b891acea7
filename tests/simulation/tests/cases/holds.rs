//! `hold.offramp/NAME`.

use crate::scene::*;

const KEY: &str = "hold.offramp/shards";

fn held(step: &str) -> Scene {
    let scene = Scene::running(plain(web(1)));
    scene.edit_node(&scene.first, |node| drop(node.annotations.insert(KEY.into(), step.into())));
    scene
}

#[tokio::test(start_paused = true)]
async fn a_hold_is_a_named_blocker_before_its_step_until_it_is_removed() {
    let causes: [Change<Scene>; 2] = [|scene| scene.request(&scene.first), |scene| scene.scale_in()];
    for cause in causes {
        for (step, evictions) in [("drain", 0), ("Terminate", 1), ("yes", 0)] {
            let mut scene = held(step);
            cause(&mut scene);
            scene.run_for(minutes(20)).await;
            let blocker = scene.status().blockers.remove(0);
            assert!(blocker.problem().contains(KEY) && blocker.next.is_some(), "{blocker}");
            assert_eq!((scene.ways("web").len(), scene.is_up(&scene.first)), (evictions, true));
            scene.edit_node(&scene.first, |node| drop(node.annotations.remove(KEY)));
            scene.finish().await;
            assert_eq!(scene.status().outcome, Some(Outcome::Drained));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_voluntary_retirement_gives_up_on_a_hold_that_stays() {
    for step in ["drain", "terminate"] {
        let mut scene = held(step);
        scene.request(&scene.first);
        scene.finish().await;
        assert!(scene.told(NotificationKind::GaveUp)[0].contains(KEY));
        assert!(scene.is_unchanged(&scene.first) && scene.size().0 == 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hold_leaves_half_of_a_deadline_to_the_drain() {
    let causes: [(Change<Scene>, _); 3] = [
        (|scene| scene.interrupt(&scene.first), minutes(1)),
        (|scene| scene.scale_in(), minutes(30)),
        (|scene| scene.schedule_retirement(minutes(50)), minutes(20)),
    ];
    for (cause, held_for) in causes {
        let mut scene = held("drain");
        cause(&mut scene);
        scene.finish().await;
        assert_near(scene.removals("web")[0].at, START + held_for, seconds(3));
        assert!(scene.was_told("can wait no longer"));
        assert_eq!(scene.status().outcome, Some(Outcome::Drained));
    }
}

#[tokio::test(start_paused = true)]
async fn pods_keep_their_pace_after_a_long_hold_on_a_node_that_cannot_be_cordoned() {
    let mut scene = Scene::running(web(2));
    scene.edit_node(&scene.first, |node| drop(node.annotations.insert(KEY.into(), "drain".into())));
    scene.inject(refusing("change_node").lasting(minutes(17)));
    scene.scale_in();
    scene.run_for(minutes(15)).await;
    scene.edit_node(&scene.first, |node| drop(node.annotations.remove(KEY)));
    assert_eq!(scene.fewest_ready("web").await, 1);
}
