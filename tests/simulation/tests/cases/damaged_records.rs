//! Retirements, Rolls and Leases that a hand edit or a restore has made absurd or unreadable.

use offramp_core::{
    fleet::summary::FLEET_LEASE,
    kubernetes::NodeCondition,
    record::{Retirement, Token},
    roll::Roll,
};

use crate::scene::*;

const UNDECODABLE: &str = "status.finishedAt is out of range";

fn at(time: &str) -> Timestamp {
    time.parse().unwrap()
}

fn far_future() -> Timestamp {
    at("9999-12-30T00:00:00Z")
}

/// Annotates a node of another group, and checks that it is replaced and that sweeps go on.
async fn assert_other_work_goes_on(scene: &mut Scene, what: &str) {
    let other = scene.add_group(ScalingGroup::attached("other", CLUSTER, 2)).remove(0);
    scene.annotate(&other, "offramp/retire");
    scene.run_for(minutes(15)).await;
    assert!(!scene.is_up(&other), "{what}");
    assert!(scene.summary.as_ref().unwrap().swept_at >= scene.now() - minutes(2), "{what}");
}

fn damage(scene: &Scene, change: impl FnOnce(&mut Retirement)) {
    scene.cluster.edit(|cluster| cluster.damage_retirement(&scene.first, change));
}

fn make_unreadable(scene: &Scene) {
    damage(scene, |record| record.unreadable = Some(UNDECODABLE.into()));
}

#[tokio::test(start_paused = true)]
async fn a_record_that_finished_in_the_far_future_is_reported_and_cleared_like_any_other() {
    let mut scene = Scene::of(workers(3));
    damage(&scene, |Retirement { status, .. }| {
        (status.phase, status.outcome) = (Phase::Finished, Some(Outcome::Cancelled));
        status.finished_at = Some(far_future());
    });
    assert_other_work_goes_on(&mut scene, "finishedAt").await;
    assert!(scene.is_unchanged(&scene.first));
    assert!(scene.notifications.iter().any(|told| told.instance.as_ref() == Some(&scene.first)));
    scene.run_for(DAY).await;
    assert_eq!(scene.retirement(&scene.first), None);
}

/// Sets every date in a status.
fn redate(status: &mut RetirementStatus, date: Timestamp) {
    fn visit(value: &mut serde_json::Value, date: Timestamp) {
        match value {
            serde_json::Value::String(text) if text.parse::<Timestamp>().is_ok() => *text = date.to_string(),
            serde_json::Value::Array(items) => items.iter_mut().for_each(|item| visit(item, date)),
            serde_json::Value::Object(fields) => fields.values_mut().for_each(|field| visit(field, date)),
            _ => {}
        }
    }
    let mut value = json!(status);
    visit(&mut value, date);
    *status = serde_json::from_value(value).unwrap();
}

const DAMAGES: [(&str, Change<RetirementStatus>); 4] = [
    ("the last dates", |status| redate(status, far_future())),
    ("future dates", |status| redate(status, at("2099-01-01T00:00:00Z"))),
    ("the first dates", |status| redate(status, at("0001-01-01T00:00:00Z"))),
    ("the greatest counts", |status| {
        status.notified = u32::MAX;
        status.token = Some(Token { sequence: u64::MAX, id: "edited".into() });
        let drain = status.drain.as_mut().unwrap();
        (drain.pods, drain.remaining, drain.forced) = (u32::MAX, u32::MAX, u32::MAX);
    }),
];

#[tokio::test(start_paused = true)]
async fn a_choice_whose_record_is_made_absurd_in_mid_drain_still_ends_and_puts_all_back() {
    for (what, damaged) in DAMAGES {
        let mut scene = Scene::pinned();
        scene.set_policy(json!({"drain": {"giveUpAfter": "10m"}}));
        scene.request(&scene.first);
        scene.run_to_phase(Phase::Draining).await;
        scene.run_for(minutes(1)).await;
        damage(&scene, |record| damaged(&mut record.status));
        scene.run_for(minutes(30)).await;
        assert!(scene.is_unchanged(&scene.first), "{what}");
        assert_eq!((scene.size(), scene.ways("web")), ((3, 6), vec![]), "{what}");
        assert_other_work_goes_on(&mut scene, what).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_whose_record_is_made_absurd_in_mid_drain_is_still_answered() {
    for (what, damaged) in DAMAGES {
        let mut scene = Scene::pinned();
        scene.set_policy(json!({"drain": {"hookDeadline": "10m"}}));
        scene.scale_in();
        scene.run_for(minutes(1)).await;
        damage(&scene, |record| damaged(&mut record.status));
        scene.run_for(minutes(20)).await;
        assert_eq!((scene.is_up(&scene.first), scene.answers(&scene.first).len()), (false, 1), "{what}");
        assert!(matches!(scene.ways("web")[0], Way::Deleted(_)), "{what}");
        assert!(scene.status().is_finished(), "{what}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_with_an_absurd_date_is_carried_out() {
    for date in [far_future(), at("0001-01-01T00:00:00Z")] {
        let mut scene = Scene::running(web(1));
        damage(&scene, |record| record.spec.requested_at = Some(date));
        scene.finish().await;
        assert_eq!((scene.is_up(&scene.first), scene.ways("web")), (false, vec![Way::Evicted]));
    }
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_record_is_named_once_and_holds_up_only_its_own_instance() {
    let mut scene = Scene::running(web(1));
    make_unreadable(&scene);
    scene.annotate(&scene.first, "offramp/retire");
    assert_other_work_goes_on(&mut scene, "unreadable").await;
    assert_eq!((scene.is_unchanged(&scene.first), scene.launches()), (true, 0));
    assert!(scene.retirement(&scene.first).unwrap().unreadable.is_some(), "it was overwritten");
    let names_it = |text: &&String| text.contains(scene.first.as_str());
    assert_eq!(scene.summary.as_ref().unwrap().unreadable.iter().filter(names_it).count(), 1);
    assert_eq!(scene.told(NotificationKind::Finding).iter().filter(names_it).count(), 1);

    scene.cluster.edit(|cluster| cluster.remove_retirement(&scene.first));
    scene.finish().await;
    assert!(!scene.is_up(&scene.first) && scene.summary.as_ref().unwrap().unreadable.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_record_stops_no_forced_drain() {
    let causes: [Change<Scene>; 2] = [|scene| scene.scale_in(), |scene| scene.interrupt(&scene.first)];
    for cause in causes {
        let mut scene = Scene::running(web(2));
        scene.protect("web", 1);
        make_unreadable(&scene);
        cause(&mut scene);
        scene.run_for(minutes(4)).await;
        assert_eq!((scene.ways("web"), scene.is_up(&scene.first)), (vec![Way::Evicted; 2], false));
        // The wake-ups carry the outcome for an hour, in case the record is put right.
        let sent = scene.calls("wake").len();
        scene.run_for(minutes(75)).await;
        assert!(scene.is_idle() && scene.calls("wake").len() < sent + 40);
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn deleting_a_record_that_became_unreadable_in_mid_drain_gives_the_capacity_back() {
    let mut scene = Scene::pinned();
    scene.request(&scene.first);
    scene.run_to_phase(Phase::Draining).await;
    make_unreadable(&scene);
    scene.run_for(minutes(30)).await;
    assert_eq!((scene.ways("web"), scene.launches()), (vec![], 1));
    scene.cluster.edit(|cluster| cluster.remove_retirement(&scene.first));
    scene.run_for(minutes(20)).await;
    assert!(scene.size() == (3, 6) && scene.is_unchanged(&scene.first));
}

#[tokio::test(start_paused = true)]
async fn an_absurd_or_unreadable_roll_holds_up_nothing_else() {
    let damages: [(&str, Change<Roll>); 4] = [
        ("finished in the far future", |roll| {
            (roll.status.phase, roll.status.finished_at) = (RollPhase::Succeeded, Some(far_future()));
            roll.spec.ttl_after_finished = "1d".parse().ok();
        }),
        ("begun in the far future", |roll| {
            (roll.status.phase, roll.status.started_at) = (RollPhase::Running, Some(far_future()));
        }),
        ("the greatest counts", |Roll { status, .. }| {
            (status.phase, status.started_at) = (RollPhase::Running, Some(START));
            (status.total, status.replaced, status.set_aside) = (0, u32::MAX, u32::MAX);
        }),
        ("unreadable", |roll| roll.unreadable = Some(UNDECODABLE.into())),
    ];
    for (what, damaged) in damages {
        let mut scene = Scene::of(workers(3));
        scene.edit_roll("edited", |_| {});
        scene.cluster.edit(|cluster| cluster.damage_roll("edited", damaged));
        assert_other_work_goes_on(&mut scene, what).await;
        assert_eq!(scene.still_up(), 3, "{what}");
        if what == "unreadable" {
            assert!(scene.cluster.read(|cluster| cluster.rolls().all(|roll| roll.unreadable.is_some())));
            assert!(
                scene.summary.as_ref().unwrap().unreadable[0].contains("edited") && scene.was_told("edited")
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_nobody_renews_is_taken_over_whatever_its_date() {
    for until in [Some(at("2099-01-01T00:00:00Z")), Some(far_future()), Some(START + minutes(120)), None] {
        let mut scene = Scene::running(web(1));
        scene.cluster.edit(|cluster| {
            cluster.damage_lease(FLEET_LEASE, |lease| {
                (lease.holder, lease.until) = (Some("gone".into()), until)
            });
        });
        scene.annotate(&scene.first, "offramp/retire");
        scene.run_for(minutes(3)).await;
        assert_eq!(scene.launches(), 1, "{until:?}");
        scene.finish().await;
        assert_eq!((scene.is_up(&scene.first), scene.size()), (false, (3, 6)));
    }
}

#[tokio::test(start_paused = true)]
async fn nonsense_in_the_leases_notes_stops_nothing_and_shrinks_nothing() {
    for text in ["", "{", "[1]", r#"{"sweptAt": "9999-12-30T00:00:00Z", "budgetUsed": 18446744073709551615}"#]
    {
        let mut scene = Scene::of(workers(3));
        scene.cluster.edit(|cluster| {
            cluster.damage_lease(FLEET_LEASE, |lease| {
                (lease.note, lease.surges) = (Some(text.into()), Some(text.into()))
            });
        });
        assert_other_work_goes_on(&mut scene, text).await;
        assert_eq!((scene.size(), scene.still_up()), ((3, 6), 3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_or_pod_with_absurd_dates_holds_up_nothing_else() {
    // Decoding turns any later date of a Kubernetes object into this one.
    let latest = Timestamp::constant(100_000_000_000, 0);
    let mut scene = Scene::running(web(1));
    scene.edit_node(&scene.ids[1], |node| node.created_at = latest);
    scene.edit_node(&scene.ids[2], |node| {
        node.conditions.push(NodeCondition {
            reason: None,
            kind: "KernelDeadlock".into(),
            status: "True".into(),
            since: Some(latest),
        });
    });
    scene.set_policy(json!({
        "repair": {"mode": "Act", "presets": ["NodeProblemDetector"]}, "empty": {"mode": "Report"}, "budget": {"nodes": 3},
    }));
    scene.start_pod("odd", "odd", |pod| (pod.created_at, pod.ready_changed_at) = (latest, Some(latest)));
    scene.scale_in();
    assert_other_work_goes_on(&mut scene, "dates").await;
    assert_eq!((scene.ways("odd"), scene.answer().0), (vec![Way::Evicted], HookResult::Continue));
}
