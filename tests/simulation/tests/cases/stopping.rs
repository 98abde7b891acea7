//! Stop means stop: what has evicted nothing evicts nothing, and a failed image is not launched again.

use offramp_core::policy::pause::PauseSpec;

use crate::scene::*;

fn set_alarm(scene: &mut Scene, state: &str) {
    scene.account.edit(|account| account.alarms.insert("5xx".into(), state.into()));
}

/// A roll has launched its first replacement, and no sweep will come.
async fn booting(workload: Workload) -> Scene {
    let mut scene = Scene::of(workers(1));
    scene.put(workload);
    scene.set_policy(json!({"gates": [{"name": "errors", "cloudWatchAlarm": "5xx"}]}));
    set_alarm(&mut scene, "OK");
    scene.publish_and_roll();
    scene.run_to(&scene.first.clone(), minutes(5), |it| it.is_blocked_by(Reason::ReplacementJoining)).await;
    scene.next_sweep = None;
    scene
}

/// Each with the blocker that it gives, and the way to lift it.
fn switches() -> [(Reason, Change<Scene>, Change<Scene>); 4] {
    [
        (
            Reason::HeldByPause,
            |scene| scene.pause("incident", PauseSpec { groups: vec![GROUP.into()], ..PauseSpec::default() }),
            |scene| scene.cluster.edit(|cluster| cluster.pauses.clear()),
        ),
        (Reason::GateClosed, |scene| set_alarm(scene, "ALARM"), |scene| set_alarm(scene, "OK")),
        (Reason::GateClosed, |scene| scene.inject(refusing("alarm_states")), |scene| scene.clear_faults()),
        (
            Reason::Paused,
            |scene| scene.edit_roll("roll", |spec| spec.paused = true),
            |scene| scene.edit_roll("roll", |spec| spec.paused = false),
        ),
    ]
}

#[tokio::test(start_paused = true)]
async fn an_abort_a_halt_a_deleted_roll_or_a_cancel_needs_no_sweep_to_give_the_replacement_back() {
    let stops: [Change<Scene>; 4] = [
        |scene| scene.edit_roll("roll", |spec| spec.aborted = true),
        |scene| {
            scene
                .cluster
                .edit(|cluster| cluster.damage_roll("roll", |roll| roll.status.halted = Some("bad".into())))
        },
        |scene| scene.cluster.edit(|cluster| cluster.remove_roll("roll")),
        |scene| scene.cancel(&scene.first),
    ];
    for stop in stops {
        let mut scene = booting(web(3)).await;
        stop(&mut scene);
        scene.run_to(&scene.first.clone(), seconds(20), |it| it.outcome == Some(Outcome::Cancelled)).await;
        scene.run_for(minutes(10)).await;
        assert!(scene.is_unchanged(&scene.first));
        assert_eq!((scene.ways("web"), scene.size()), (vec![], (1, 2)));
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_or_a_closed_gate_keeps_the_replacement_and_every_pod_until_it_is_lifted() {
    for (reason, stop, lift) in switches() {
        let mut scene = booting(web(3)).await;
        stop(&mut scene);
        scene.run_for(minutes(20)).await;
        assert_eq!((scene.reasons(&scene.first), scene.ways("web")), (vec![reason], vec![]));
        assert!(!scene.is_cordoned(&scene.first));
        lift(&mut scene);
        scene.next_sweep = Some(scene.now());
        scene.finish().await;
        assert_eq!((scene.roll("roll").phase, scene.launches()), (RollPhase::Succeeded, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_that_lasts_gives_the_replacement_back_and_costs_the_roll_nothing() {
    for (reason, stop, lift) in switches() {
        let mut scene = booting(web(3)).await;
        stop(&mut scene);
        scene.next_sweep = Some(scene.now());
        scene.run_for(minutes(90)).await;
        assert_eq!(
            (scene.reasons(&scene.first), scene.ways("web"), scene.size()),
            (vec![reason], vec![], (1, 2))
        );
        lift(&mut scene);
        scene.finish().await;
        assert_eq!(scene.roll("roll").phase, RollPhase::Succeeded);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_a_cordoned_node_until_its_first_eviction_and_not_after() {
    for (reason, stop, _) in switches() {
        let mut scene = booting(web(1).with(|web| web.behaviour.starts_in = minutes(1))).await;
        scene.run_to_phase(Phase::Draining).await;
        stop(&mut scene);
        scene.run_for(minutes(20)).await;
        assert_eq!((scene.reasons(&scene.first), scene.ways("web")), (vec![reason], vec![]));

        let mut scene = booting(web(3)).await;
        scene.run_to_first_removal().await;
        stop(&mut scene);
        scene.run_for(minutes(20)).await;
        assert_eq!(scene.status().outcome, Some(Outcome::Drained));
    }
}

/// Two nodes with a service each. The first has failed to recover, and the second has a Health notice since.
async fn after_a_failed_recovery(strategy: &str) -> Scene {
    let mut scene = Scene::of(workers(2));
    let (first, second) = (scene.first.clone(), scene.ids[1].clone());
    scene.set_policy(json!({"replace": {"strategy": strategy}}));
    scene.put(web(1));
    scene.add_workload(Workload::deployment("shop", "api", 1), &[&second]);
    scene.edit_node(&second, |node| node.unschedulable = true);
    scene.spoil_image("CrashLoopBackOff");
    scene.request(&first);
    scene.run_to(&first, minutes(30), RetirementStatus::is_finished).await;
    scene.edit_node(&second, |node| node.unschedulable = false);
    scene.account.edit(|it| {
        it.schedule_event(std::slice::from_ref(&second), "instance-retirement", it.now() + DAY * 3)
    });
    scene.run_for(DAY + minutes(120)).await;
    assert_eq!(
        (scene.reasons(&second), scene.launches(), scene.ways("api")),
        (vec![Reason::ImageFailed], 1, vec![])
    );
    scene
}

#[tokio::test(start_paused = true)]
async fn a_failed_image_is_not_launched_again_until_it_changes_or_a_person_resumes() {
    let ways_on: [Change<Scene>; 4] = [
        |scene| scene.account.edit(|account| account.publish_template_version(GROUP)),
        |scene| scene.account.edit(|account| account.publish_image(GROUP, "ami-0c")),
        |scene| scene.request(&scene.first),
        |scene| scene.edit_roll("again", |spec| spec.all = true),
    ];
    for go_on in ways_on {
        let mut scene = after_a_failed_recovery("ReplaceFirst").await;
        assert!(
            scene.was_told(&format!("try again with `offramp retire {}`", scene.node_name(&scene.first)))
        );
        scene.cluster.edit(|cluster| cluster.startup.fails_pods = None);
        go_on(&mut scene);
        scene.finish().await;
        assert!(!scene.is_up(&scene.ids[1]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_image_holds_also_once_its_node_has_gone_but_not_into_the_last_hour() {
    let mut scene = after_a_failed_recovery("DrainFirst").await;
    assert!(scene.was_told(&format!("try again with `kubectl delete retirement {}`", scene.first)));
    scene.run_for(DAY * 2 - minutes(130)).await;
    assert!(!scene.is_up(&scene.ids[1]));
}

#[tokio::test(start_paused = true)]
async fn a_repair_does_not_go_on_without_a_recent_word_on_the_circuit_breakers() {
    let mut scene = Scene::running(web(2));
    scene.set_policy(json!({"repair": {"mode": "Act"}}));
    scene.annotate(&scene.first, "hold.offramp/backup");
    scene.kill_kubelet(&scene.first);
    scene.run_to(&scene.first.clone(), minutes(60), |it| it.is_blocked_by(Reason::Held)).await;
    scene.next_sweep = None;
    scene.run_for(minutes(5)).await;
    scene.edit_node(&scene.first, |node| node.annotations.retain(|key, _| !key.starts_with("hold")));
    scene.run_for(minutes(15)).await;
    assert_eq!((scene.reasons(&scene.first), scene.is_up(&scene.first)), (vec![Reason::Brake], true));
    scene.next_sweep = Some(scene.now());
    scene.finish().await;
    assert!(!scene.is_up(&scene.first));
}
