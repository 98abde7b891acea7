//! Single writes that are refused while everything else works: a cordon, a termination, an undo.

use crate::scene::*;

fn with_three_young_pods(scene: &Scene) {
    (0..3).for_each(|serial| scene.start_pod("young", &format!("young-{serial}"), |_| {}));
}

#[tokio::test(start_paused = true)]
async fn pods_younger_than_a_late_spot_notice_are_evicted_though_the_cordon_is_refused() {
    let mut scene = Scene::of(workers(3));
    scene.inject(refusing("change_node"));
    scene.courier = Box::new(|_| vec![minutes(1)]);
    scene.interrupt(&scene.first);
    scene.run_for(seconds(30)).await;
    with_three_young_pods(&scene);
    scene.run_for(minutes(3)).await;
    assert_eq!(scene.ways("young"), [Way::Evicted; 3]);
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_hook_drains_a_node_that_cannot_be_cordoned_and_holds_it_to_the_deadline() {
    for fault in [
        InjectedFault::Fail(ApiErrorKind::Refused),
        InjectedFault::Fail(ApiErrorKind::Unknown),
        InjectedFault::Timeout,
    ] {
        let mut scene = Scene::of(workers(3));
        with_three_young_pods(&scene);
        scene.inject(Rule::new(fault).calls(&["change_node"]));
        scene.set_policy(json!({"drain": {"hookDeadline": "55s"}}));
        scene.scale_in();
        scene.run_for(minutes(3)).await;
        assert_eq!(scene.ways("young"), [Way::Evicted; 3], "{fault:?}");
        assert_eq!(scene.answer().0, HookResult::Continue, "{fault:?}");
        assert_near(scene.answer().1, START + seconds(55), seconds(30));
        scene.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_lands_on_an_uncordoned_node_in_mid_drain_is_told_to_stop_in_time() {
    let causes: [Change<Scene>; 2] = [|scene| scene.interrupt(&scene.first), |scene| scene.scale_in()];
    for cause in causes {
        let mut scene = Scene::of(workers(3));
        with_three_young_pods(&scene);
        scene.inject(refusing("change_node"));
        scene.set_policy(json!({"drain": {"hookDeadline": "2m"}}));
        cause(&mut scene);
        scene.run_for(seconds(30)).await;
        scene.start_pod("late", "late", |_| {});
        scene.run_for(minutes(3)).await;
        assert!(
            matches!(scene.ways("late")[..], [Way::Evicted | Way::Deleted(_)]),
            "{:?}",
            scene.ways("late")
        );
        scene.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_choice_evicts_nothing_from_a_node_that_cannot_be_cordoned() {
    let mut scene = Scene::running(web(2));
    scene.inject(refusing("change_node").about(scene.node_name(&scene.first)));
    scene.request(&scene.first);
    scene.run_for(minutes(110)).await;
    assert_eq!((scene.ways("web"), scene.is_up(&scene.first), scene.size()), (vec![], true, (3, 6)));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_refused_termination_keeps_the_node_drained_and_is_tried_again() {
    let mut scene = Scene::running(web(3));
    scene.inject(refusing("terminate_member").about(&scene.first).lasting(minutes(15)));
    scene.request(&scene.first);
    scene.run_to_first_removal().await;
    let replacement = scene.replacement();
    scene.run_for(minutes(8)).await;
    assert!(scene.is_cordoned(&scene.first) && scene.is_up(&replacement));
    assert_eq!(scene.reasons(&scene.first), [Reason::CallRefused]);
    scene.run_for(minutes(10)).await;
    assert_eq!((scene.is_up(&scene.first), scene.is_up(&replacement), scene.size()), (false, true, (3, 6)));
    scene.finish().await;
    assert_eq!((scene.ways("web"), scene.status().outcome), (vec![Way::Evicted; 3], Some(Outcome::Drained)));
}

#[tokio::test(start_paused = true)]
async fn a_termination_that_is_refused_for_good_leaves_the_node_cordoned_and_its_replacement_running() {
    let mut scene = Scene::running(web(3));
    scene.inject(refusing("terminate_member").about(&scene.first));
    scene.request(&scene.first);
    scene.run_to_first_removal().await;
    let replacement = scene.replacement();
    scene.run_for(minutes(120)).await;
    assert!(scene.is_cordoned(&scene.first) && scene.is_up(&replacement));
    assert_eq!((scene.ways("web"), scene.size()), (vec![Way::Evicted; 3], (4, 6)));
    assert!(scene.is_idle() && scene.status().outcome == Some(Outcome::LeftCordoned));
    assert!(scene.notifications.iter().any(|told| told.outcome == Some(Outcome::LeftCordoned)));
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn refused_terminations_do_not_make_a_roll_drain_the_whole_group() {
    for strategy in ["ReplaceFirst", "DrainFirst"] {
        let mut scene = Scene::running(web(3));
        scene.set_policy(json!({"replace": {"strategy": strategy}}));
        scene.inject(refusing("terminate_member"));
        scene.publish_and_roll();
        scene.run_for(minutes(180)).await;
        assert_eq!(scene.ids.iter().filter(|id| scene.is_cordoned(id)).count(), 1, "{strategy}");
        assert!(scene.launches() <= 1, "{strategy}");
        assert_eq!(scene.roll("roll").phase, RollPhase::Halted, "{strategy}");
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_node_that_may_not_be_terminated_is_put_back_in_service() {
    let mut scene = Scene::of(workers(1));
    scene.set_policy(json!({"empty": {"mode": "Act"}}));
    scene.inject(refusing("terminate_member"));
    scene.run_for(minutes(75)).await;
    assert!(scene.is_unchanged(&scene.first));
    assert!((1..=250).contains(&scene.calls("terminate_member").len()), "one try every 15 s");
    assert!(scene.notifications.iter().any(|told| told.kind == NotificationKind::GaveUp));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_cannot_be_uncordoned_keeps_neither_the_capacity_nor_the_budget() {
    // While the node stays cordoned it uses the budget, in which the unused replacement needs a place too.
    for (fault, budget, back_after) in [
        (InjectedFault::Fail(ApiErrorKind::Refused), 1, 35),
        (InjectedFault::Fail(ApiErrorKind::Unknown), 2, 10),
    ] {
        let mut scene = Scene::pinned();
        scene.set_policy(json!({"budget": {"nodes": budget}}));
        scene.request(&scene.first);
        scene.run_to_phase(Phase::Draining).await;
        scene.run_for(seconds(5)).await;
        scene.inject(Rule::new(fault).calls(&["change_node"]).about(scene.node_name(&scene.first)));
        scene.cancel(&scene.first);
        scene.run_for(minutes(back_after)).await;
        assert_eq!(scene.size(), (3, 6), "{fault:?}");
        scene.run_for(minutes(35 - back_after)).await;
        assert!(scene.status().is_finished() && !scene.entries(EntryKind::Warning).is_empty(), "{fault:?}");
        scene.finish().await;
        assert!(scene.is_unchanged(&scene.first));
    }
}

#[tokio::test(start_paused = true)]
async fn a_replacement_whose_node_cannot_be_patched_does_not_keep_the_old_one_cordoned() {
    let mut scene = Scene::pinned();
    scene.request(&scene.first);
    scene.run_to_phase(Phase::Draining).await;
    scene.inject(refusing("change_node").about(scene.node_name(&scene.replacement())));
    scene.cancel(&scene.first);
    scene.run_for(minutes(3)).await;
    assert!(scene.is_unchanged(&scene.first));
    scene.run_for(minutes(35)).await;
    assert!(scene.status().is_finished());
    scene.finish().await;
    assert_eq!(scene.size(), (3, 6));
}

fn with_extra_replica() -> Scene {
    let scene = Scene::pinned();
    scene.set_policy(json!({"remedies": {"extraReplica": true}}));
    scene
}

fn replicas(scene: &Scene) -> (u32, bool) {
    scene
        .cluster
        .read(|c| c.deployment(&shop("web")).map(|web| (web.replicas, web.extra_replica_note.is_some())))
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_refused_scale_down_of_an_extra_replica_is_tried_again_and_holds_no_hook() {
    let mut scene = with_extra_replica();
    scene.inject(refusing("scale_deployment").skip(1).lasting(minutes(10)));
    scene.scale_in();
    scene.run_for(minutes(5)).await;
    assert_eq!((scene.answer().0, replicas(&scene)), (HookResult::Continue, (2, true)));
    scene.run_for(minutes(10)).await;
    assert_eq!(replicas(&scene), (1, false));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_extra_replica_that_can_never_be_taken_back_is_named_and_its_retirement_ends() {
    let mut scene = with_extra_replica();
    scene.inject(refusing("scale_deployment").skip(1));
    scene.scale_in();
    scene.run_for(minutes(45)).await;
    assert!(scene.is_idle() && scene.status().is_finished());
    assert!(scene.entries(EntryKind::Warning).iter().any(|(_, warning)| warning.contains("shop/web")));
}
