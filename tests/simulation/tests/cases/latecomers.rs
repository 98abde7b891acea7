//! Pods that come to a node after its cordon.

use crate::scene::*;

/// Two replicas that tolerate everything and always land on the first node.
fn homing() -> Scene {
    let mut scene = Scene::of(workers(3));
    let home = offramp_sim::labels(&[("home", "here")]);
    scene.edit_node(&scene.first, |node| node.labels.extend(home.clone()));
    scene.put(web(2).with(|web| {
        web.template.placement.tolerations = vec![Toleration::default()];
        web.template.placement.node_selector = home;
    }));
    scene
}

/// Starts a pod of a new Job on the first node every five seconds, as a CronJob might.
async fn run_jobs(scene: &mut Scene, count: u32) {
    for serial in 0..count {
        let name = format!("cron-{serial}");
        scene.start_pod("cron", &name, |pod| {
            (pod.owner, pod.grace) = (Some(Owner { kind: "Job".into(), name: name.clone() }), seconds(2));
            pod.placement.tolerations = vec![Toleration::default()];
        });
        scene.run_for(seconds(5)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_choice_never_terminates_under_pods_that_keep_returning() {
    for min_available in [Some(1), None] {
        let mut scene = homing();
        min_available.into_iter().for_each(|count| scene.protect("web", count));
        // The other node has room when the drain begins, and then no longer suits.
        scene.edit_node(&scene.ids[1], |node| _ = node.labels.insert("home".into(), "here".into()));
        scene.request(&scene.first);
        scene.run_to_phase(Phase::Draining).await;
        scene.edit_node(&scene.ids[1], |node| _ = node.labels.remove("home"));
        scene
            .run_to(&scene.first.clone(), minutes(20), |it| it.is_blocked_by(Reason::PodsKeepReturning))
            .await;
        scene.finish().await;
        assert!(scene.is_up(&scene.first) && scene.is_unchanged(&scene.first) && scene.size() == (3, 6));
        assert!(scene.ways("web").len() <= 8 && scene.ways("web").iter().all(|way| *way == Way::Evicted));
        assert_eq!(scene.status().outcome, Some(Outcome::GaveUp));
        assert!(scene.status().message.contains("web"), "{}", scene.status().message);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_is_held_for_returning_pods_that_a_pdb_covers_and_they_get_last_call() {
    let mut scene = homing();
    scene.protect("web", 1);
    scene.set_policy(json!({"drain": {"hookDeadline": "10m"}}));
    scene.scale_in();
    scene.run_for(minutes(8)).await;
    assert_eq!(scene.answers(&scene.first), []);
    let waiting: Vec<_> = scene.cluster.read(|cluster| cluster.pods().map(|pod| pod.uid.clone()).collect());
    scene.finish().await;
    for uid in waiting {
        let removal = scene.removals("web").into_iter().find(|removal| removal.pod.uid == uid).unwrap();
        assert!(removal.way != Way::Killed && removal.at < scene.answer().1, "{removal:?}");
    }
    assert!(matches!(scene.status().outcome, Some(Outcome::Forced | Outcome::Undrained)));
    assert!(scene.was_told("shop/web-"));
}

#[tokio::test(start_paused = true)]
async fn a_hook_is_released_under_returning_pods_with_no_pdb_and_they_are_named() {
    let mut scene = homing();
    scene.scale_in();
    let is_released = |world: &World| world.account.read(|account| !account.ended_actions.is_empty());
    assert!(scene.run_until(minutes(3), is_released).await);
    let left = scene.pod_of("web");
    scene.finish().await;
    assert_eq!(scene.answer().0, HookResult::Continue);
    scene.assert_harm(Outcome::Undrained, &left);
}

#[tokio::test(start_paused = true)]
async fn passing_jobs_are_no_progress_for_a_stuck_drain() {
    let mut scene = Scene::pinned();
    scene.set_policy(json!({"drain": {"giveUpAfter": "2m"}}));
    scene.request(&scene.first);
    scene.run_to_phase(Phase::Draining).await;
    scene.run_for(seconds(2)).await;
    run_jobs(&mut scene, 36).await;
    assert!(scene.is_up(&scene.first) && !scene.is_cordoned(&scene.first));
    assert_eq!((scene.ways("web"), scene.status().outcome), (vec![], Some(Outcome::GaveUp)));
    scene.finish().await;
    assert_eq!(scene.size(), (3, 6));
}

#[tokio::test(start_paused = true)]
async fn passing_jobs_do_not_hide_the_progress_of_a_slow_drain() {
    let mut scene = Scene::running(web(4).with(|web| web.behaviour.starts_in = seconds(90)));
    scene.protect("web", 3);
    scene.set_policy(json!({"drain": {"giveUpAfter": "2m"}}));
    scene.request(&scene.first);
    scene.run_to_first_removal().await;
    run_jobs(&mut scene, 48).await;
    scene.finish().await;
    assert_eq!((scene.is_up(&scene.first), scene.ways("web")), (false, vec![Way::Evicted; 4]));
    assert_eq!(scene.status().outcome, Some(Outcome::Drained));
}
