//! Sweeps that have nothing to change.

use offramp_core::fleet::summary::{FLEET_LEASE, FleetSummary};

use crate::scene::*;

/// Between two sweeps, with the Leases created.
async fn idle() -> Scene {
    let mut scene = Scene::running(web(2));
    scene.run_for(seconds(150)).await;
    scene
}

async fn next_sweep(scene: &mut Scene) {
    scene.run_for(minutes(1)).await;
}

fn stored_summary(scene: &Scene) -> FleetSummary {
    let note = scene.cluster.read(|cluster| cluster.lease(FLEET_LEASE).unwrap().note.clone());
    FleetSummary::from_note(note.as_deref()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn an_idle_sweep_writes_no_lease_that_another_has_taken_meanwhile() {
    for name in ["sweep", FLEET_LEASE] {
        let mut scene = idle().await;
        let swept_at = scene.next_sweep.unwrap();
        let until_sweep = swept_at.duration_since(scene.now());
        scene.run_for(until_sweep - seconds(1)).await;
        let held = (Some("another".to_owned()), Some(swept_at + seconds(30)));
        scene.cluster.edit(|it| it.damage_lease(name, |lease| (lease.holder, lease.until) = held.clone()));
        let taken = scene.cluster.read(|cluster| cluster.lease(name).cloned());
        scene.run_for(seconds(29)).await;
        assert_eq!(scene.cluster.read(|cluster| cluster.lease(name).cloned()), taken);
        assert!(scene.summary.as_ref().unwrap().swept_at >= swept_at, "the sweep did not go ahead");
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_sweep_carries_on_from_the_summary_that_another_process_has_stored_meanwhile() {
    let mut scene = idle().await;
    let mut summary = stored_summary(&scene);
    summary.totals.as_mut().unwrap().pods_forced = 7;
    let note = serde_json::to_string(&summary).ok();
    scene.cluster.edit(|it| it.damage_lease(FLEET_LEASE, |lease| lease.note = note.clone()));
    next_sweep(&mut scene).await;
    assert!(stored_summary(&scene).swept_at > summary.swept_at);
    assert_eq!(stored_summary(&scene).totals.unwrap().pods_forced, 7);
}

#[tokio::test(start_paused = true)]
async fn deleted_leases_are_made_again_by_the_next_sweep() {
    let mut scene = idle().await;
    scene.cluster.edit(|cluster| ["sweep", FLEET_LEASE].map(|name| cluster.remove_lease(name)));
    next_sweep(&mut scene).await;
    assert_eq!(stored_summary(&scene).nodes, 3);
    assert!(scene.cluster.read(|cluster| cluster.lease("sweep").is_some_and(|lease| lease.holder.is_none())));
}

#[tokio::test(start_paused = true)]
async fn drift_that_an_idle_sweep_finds_is_told_once_even_if_writes_fail() {
    for failures in [0, 3] {
        let mut scene = idle().await;
        scene.run_for(minutes(3)).await;
        scene.account.edit(|account| account.publish_template_version(GROUP));
        let failing = Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).calls(&["store_lease"]);
        scene.inject(failing.about(FLEET_LEASE).times(failures));
        scene.run_for(minutes(12)).await;
        assert_eq!(scene.told(NotificationKind::Finding).len(), 1, "{:?}", scene.notifications);
    }
}

#[tokio::test(start_paused = true)]
async fn templates_that_one_sweep_gives_up_on_are_read_by_the_next() {
    let mut scene = Scene::running(web(2));
    scene.account.edit(|account| account.publish_template_version(GROUP));
    scene.inject(Rule::new(InjectedFault::Slow(seconds(10))).calls(&["launch_templates"]).times(1));
    scene.run_for(seconds(150)).await;
    assert_eq!(stored_summary(&scene).drift.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn status_checks_are_read_once_a_sweep_and_only_while_the_policy_needs_them() {
    let mut scene = idle().await;
    for (mode, expected) in [("Report", [1, 1]), ("Ignore", [0, 0]), ("Report", [1, 1])] {
        scene.set_policy(json!({"repair": {"mode": mode}, "health": {"mode": mode}}));
        for expected in expected {
            let earlier = scene.all_calls().len();
            scene.run_for(minutes(1)).await;
            let calls = scene.all_calls().into_iter().skip(earlier);
            assert_eq!(calls.filter(|call| call.name == "instance_statuses").count(), expected, "{mode}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn status_checks_that_stay_unread_are_named_in_the_summary_until_they_are_read() {
    let mut scene = idle().await;
    scene.inject(refusing("instance_statuses").times(5));
    for (after, expected) in [(2, 0), (3, 1), (2, 0)] {
        scene.run_for(minutes(after)).await;
        let warnings = stored_summary(&scene).status_check_warnings;
        assert_eq!(warnings.iter().filter(|it| it.contains("have gone unread since")).count(), expected);
    }
}
