//! Which notifications someone should look at.

use offramp_core::policy::pause::PauseSpec;

use crate::scene::*;

fn important(scene: &Scene) -> Vec<&Notification> {
    scene.notifications.iter().filter(|told| told.important).collect()
}

fn kinds(scene: &Scene) -> Vec<NotificationKind> {
    important(scene).iter().map(|told| told.kind).collect()
}

fn headlines(scene: &Scene) -> Vec<&str> {
    important(scene).iter().map(|told| told.headline.as_deref().unwrap_or(&told.message)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_clean_retirement_is_not_important_whatever_its_cause() {
    for (_, cause) in CAUSES {
        let mut scene = Scene::running(web(2));
        cause(&mut scene);
        scene.run_for(minutes(2)).await;
        scene.finish().await;
        assert_eq!((scene.told(NotificationKind::Finished).len(), kinds(&scene)), (1, vec![]));
        assert_eq!(scene.status().deadline, None);
    }
}

#[tokio::test(start_paused = true)]
async fn the_hook_after_offramps_own_termination_is_no_new_cause() {
    let mut scene = Scene::running(web(2));
    scene.request(&scene.first);
    scene.run_for(minutes(2)).await;
    scene.finish().await;
    assert_eq!((scene.answers(&scene.first).len(), scene.entries(EntryKind::CauseAdded).len()), (1, 1));
    assert!(scene.notifications.iter().all(|told| told.deadline.is_none()));
}

#[tokio::test(start_paused = true)]
async fn a_block_and_the_harm_that_ends_it_are_each_important_once() {
    let mut scene = Scene::pinned();
    scene.scale_in();
    scene.finish().await;
    assert_eq!(kinds(&scene), [NotificationKind::Blocked, NotificationKind::Forced]);
}

#[tokio::test(start_paused = true)]
async fn a_spot_notice_for_a_blocked_node_is_told_with_its_deadline() {
    let mut scene = Scene::pinned();
    scene.scale_in();
    scene.run_for(minutes(5) + seconds(50)).await;
    scene.interrupt(&scene.first);
    let deadline = scene.now() + minutes(2);
    scene.finish().await;
    let told = important(&scene)[1];
    assert_eq!((told.kind, told.cause), (NotificationKind::Blocked, Some(CauseKind::Spot)));
    assert_near(told.deadline.unwrap(), deadline, seconds(1));
}

#[tokio::test(start_paused = true)]
async fn the_repair_of_a_dead_node_is_important_once_and_asks_nothing_of_anyone() {
    let mut scene = Scene::running(web(2));
    scene.set_policy(json!({"repair": {"mode": "Act"}}));
    scene.kill_kubelet(&scene.first);
    scene.run_for(minutes(20)).await;
    scene.finish().await;
    assert_eq!(kinds(&scene), [NotificationKind::Finished]);
    assert!(!scene.was_told("Fix: "), "{:?}", scene.notifications);
}

#[tokio::test(start_paused = true)]
async fn a_bad_replacement_is_one_matter_with_a_roll_or_without() {
    let starts: [(Change<Scene>, _); 2] = [
        (|it| it.publish_and_roll(), NotificationKind::RollHalted),
        (|it| it.schedule_retirement(DAY * 14), NotificationKind::GaveUp),
    ];
    for (start, kind) in starts {
        let mut scene = Scene::of(workers(1));
        scene.put(web(3));
        scene.protect("web", 2);
        scene.spoil_image("CrashLoopBackOff");
        start(&mut scene);
        scene.run_for(minutes(30)).await;
        assert_eq!(kinds(&scene), [kind], "{:#?}", important(&scene));
    }
}

#[tokio::test(start_paused = true)]
async fn a_roll_tells_of_its_pause_and_of_each_way_in_which_it_ends() {
    let mut scene = Scene::of(workers(8));
    scene.publish_and_roll();
    let switches: [Change<RollSpec>; 3] =
        [|it| it.paused = true, |it| it.paused = false, |it| it.aborted = true];
    for switch in switches {
        scene.run_for(minutes(2)).await;
        scene.edit_roll("roll", switch);
    }
    scene.run_for(minutes(15)).await;
    for name in ["second", "third"] {
        scene.edit_roll(name, |_| {});
    }
    scene.run_for(minutes(90)).await;
    let expected = ["is paused", "has resumed", "was aborted", "was refused", "has succeeded"];
    assert_eq!(headlines(&scene), expected.map(|what| format!("the roll of {GROUP} {what}")));
}

#[tokio::test(start_paused = true)]
async fn each_switch_is_told_once_when_it_goes_on_and_once_when_it_goes_off() {
    let mut scene = Scene::of(workers(1));
    let until = Some(scene.now() + minutes(5));
    scene.set_policy(json!({"paused": true, "teardownUntil": until}));
    let spec =
        PauseSpec { by: Some("ana".into()), reason: Some("the sale".into()), until, ..PauseSpec::default() };
    scene.pause("freeze", spec);
    scene.run_for(minutes(2)).await;
    scene.inject(refusing("pauses").times(1));
    scene.run_for(minutes(6)).await;
    scene.set_policy(json!({"paused": false}));
    scene.run_for(minutes(3)).await;
    assert_eq!(
        headlines(&scene),
        [
            "Offramp is paused",
            "teardown is on",
            "Pause freeze has begun",
            "teardown is off",
            "Pause freeze has ended",
            "Offramp has resumed"
        ]
    );
    assert!(scene.was_told("Pause freeze by ana (the sale) holds new retirements in every group until"));
}
