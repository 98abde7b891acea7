//! Work that starts, and harm that is told, with no sweep on the schedule.

use crate::scene::*;

#[tokio::test(start_paused = true)]
async fn a_notice_has_its_replacement_asked_for_within_two_seconds() {
    let notices: [Change<Scene>; 2] =
        [|scene| scene.schedule_retirement(DAY * 14), |scene| scene.advise_rebalance()];
    for notice in notices {
        let mut scene = Scene::running(web(2));
        scene.set_policy(json!({"rebalance": {"mode": "Act"}}));
        scene.next_sweep = None;
        notice(&mut scene);
        scene.run_for(seconds(2)).await;
        assert_eq!(scene.size().0, 4);
    }
}

#[tokio::test(start_paused = true)]
async fn a_freed_place_in_the_budget_is_taken_within_two_seconds_and_by_one_node() {
    let mut scene = Scene::of(workers(4));
    scene.set_policy(json!({"budget": {"nodes": 1}}));
    scene.next_sweep = None;
    let (ids, start) = (scene.ids.clone(), scene.now());
    scene.account.edit(|account| account.schedule_event(&ids, "instance-retirement", start + DAY * 14));
    scene.run_for(minutes(30)).await;
    let mut spans: Vec<_> = ids.iter().map(|id| scene.status_of(id)).collect();
    spans.sort_by_key(|status| status.started_at);
    for pair in spans.windows(2) {
        let (ended_at, started_at) = (pair[0].finished_at.unwrap(), pair[1].started_at.unwrap());
        assert!(started_at <= ended_at + seconds(2), "{started_at} is long after {ended_at}");
    }
    assert_eq!(scene.still_up(), 0);
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_lost_request_for_admission_is_made_good_by_the_sweep() {
    let mut scene = Scene::running(web(2));
    scene.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).calls(&["wake"]).lasting(seconds(20)));
    scene.schedule_retirement(DAY * 14);
    scene.finish().await;
    assert_eq!(scene.status().outcome, Some(Outcome::Drained));
}

#[tokio::test(start_paused = true)]
async fn harm_is_told_within_seconds_and_once() {
    let mut scene = Scene::pinned();
    scene.run_for(minutes(1)).await;
    scene.next_sweep = None;
    let pod = scene.pod_of("web").to_string();
    scene.interrupt(&scene.first);
    scene.run_until(minutes(3), |world| world.cluster.read(|cluster| !cluster.removals.is_empty())).await;
    scene.run_for(seconds(5)).await;
    let told = scene.notifications.clone();
    assert!(
        told.iter().any(|it| it.kind == NotificationKind::Forced && it.message.contains(&pod)),
        "{told:?}"
    );
    scene.next_sweep = Some(scene.now());
    scene.finish().await;
    assert_eq!(scene.told(NotificationKind::Forced).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_raise_right_after_a_decrement_waits_only_for_a_reading_that_shows_it() {
    for (staleness, longest_wait) in [(seconds(0), seconds(2)), (seconds(5), seconds(8))] {
        let mut scene = Scene::of(changed(workers(3), |group| group.hooks.clear()));
        scene.account.edit(|account| account.timings.shutdown = SignedDuration::from_millis(200));
        scene.set_policy(json!({"budget": {"nodes": 1}}));
        scene.inject(Rule::new(InjectedFault::Stale(staleness)).calls(&["groups"]));
        let (ids, start) = (scene.ids.clone(), scene.now());
        scene.account.edit(|account| account.schedule_event(&ids, "instance-retirement", start + DAY * 14));
        scene.finish().await;
        let (raises, decrements) =
            ([scene.calls("resize"), scene.calls("launch")].concat(), scene.calls("terminate_member"));
        for decrement in &decrements[..2] {
            let is_next = |raise: &offramp_simulation::Call| {
                (decrement.at..decrement.at + longest_wait).contains(&raise.at)
            };
            assert!(raises.iter().any(is_next), "{decrement:?}: {raises:?}");
        }
        assert_eq!((scene.size().0, scene.launches()), (3, 3));
    }
}

#[tokio::test(start_paused = true)]
async fn raises_between_other_retirements_decrements_do_not_wait() {
    let mut scene = Scene::of(workers(9).limited(0, 20));
    scene.account.edit(|account| account.timings.shutdown = SignedDuration::from_millis(200));
    scene.set_policy(json!({"budget": {"nodes": 3}}));
    scene.publish_and_roll();
    scene.finish().await;
    for id in &scene.ids {
        let status = scene.status_of(id);
        let raised = status.timeline.iter().find(|entry| entry.kind == EntryKind::CapacityRaised).unwrap();
        assert_near(raised.at, status.started_at.unwrap(), seconds(3));
    }
    assert_eq!((scene.size().0, scene.launches()), (9, 9));
}

#[tokio::test(start_paused = true)]
async fn a_new_node_goes_to_the_retirement_that_has_waited_longest() {
    let mut scene = Scene::of(changed(workers(30).limited(0, 60), |it| it.reuses_instances = true));
    scene.set_policy(json!({"budget": {"nodes": 5}}));
    scene.publish_and_roll();
    scene.finish().await;
    let when = |id, kind| scene.status_of(id).timeline.iter().find(|entry| entry.kind == kind).unwrap().at;
    let waits = scene
        .ids
        .iter()
        .map(|id| when(id, EntryKind::ReplacementReady).duration_since(when(id, EntryKind::CapacityRaised)));
    let mut waits: Vec<_> = waits.collect();
    waits.sort();
    assert!(waits[29] < waits[15] + seconds(20), "{waits:?}");
    assert_eq!((scene.size().0, scene.launches()), (30, 30));
}

#[tokio::test(start_paused = true)]
async fn a_hook_whose_event_is_late_gets_a_heartbeat_before_anything_is_evicted() {
    let mut scene = Scene::running(web(2));
    scene.next_sweep = None;
    scene.courier = Box::new(|_| vec![seconds(20)]);
    scene.scale_in();
    scene.run_for(seconds(25)).await;
    assert!(scene.calls("heartbeat")[0].at < scene.calls("change_node")[0].at);
}
