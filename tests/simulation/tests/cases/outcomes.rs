//! What a record, a notification and a Roll say when pods were harmed, and when none was.

use crate::scene::*;

fn with_long_job(policy: serde_json::Value) -> (Scene, ObjectName) {
    let scene = Scene::running(marked_job(minutes(90)));
    scene.set_policy(policy);
    let pod = scene.pod_of("report");
    (scene, pod)
}

#[tokio::test(start_paused = true)]
async fn a_clean_drain_says_so_and_names_no_pod() {
    let mut scene = Scene::running(web(3));
    scene.put(marked_job(minutes(5)));
    scene.protect("web", 2);
    scene.scale_in();
    scene.finish().await;
    assert_eq!((scene.ways("web"), scene.ways("report")), (vec![Way::Evicted; 3], vec![]));
    let status = scene.status();
    assert_eq!(status.outcome, Some(Outcome::Drained));
    assert!(status.conditions.iter().any(|is| is.kind == "Drained" && is.status == "True"));
    let drain = status.drain.unwrap();
    assert!(drain.deleted_pods.is_empty() && drain.disrupted_pods.is_empty() && drain.lost_pods.is_empty());
}

/// A spot notice whose last call has been refused its deletion, and whose PDB has just gone.
async fn freed_after_a_refused_deletion() -> Scene {
    let mut scene = Scene::pinned();
    scene.inject(refusing("delete_pod"));
    scene.interrupt(&scene.first);
    while scene.calls("delete_pod").is_empty() && scene.now() < START + minutes(2) {
        scene.run_for(seconds(1)).await;
    }
    assert_eq!(scene.status().drain.unwrap().forced, 1);
    scene.cluster.edit(|cluster| cluster.delete_pdb(&shop("web")));
    scene
}

#[tokio::test(start_paused = true)]
async fn a_refused_deletion_is_no_harm_once_the_pod_is_evicted() {
    let mut scene = freed_after_a_refused_deletion().await;
    scene.run_for(seconds(20)).await;
    let drain = scene.status().drain.unwrap();
    assert_eq!((scene.ways("web"), drain.forced, drain.spared_pods.len()), (vec![Way::Evicted], 0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_pod_with_no_time_is_evicted_although_its_deletion_cannot_be_checked() {
    let mut scene = freed_after_a_refused_deletion().await;
    scene.inject(refusing("pods_on"));
    scene.run_for(seconds(20)).await;
    assert_eq!((scene.ways("web"), scene.status().drain.unwrap().forced), (vec![Way::Evicted], 1));
}

#[tokio::test(start_paused = true)]
async fn a_marked_job_that_is_stopped_for_a_hooks_deadline_is_no_clean_drain() {
    let (mut scene, pod) = with_long_job(json!({"drain": {"hookDeadline": "30s"}}));
    scene.scale_in();
    scene.run_for(minutes(5)).await;
    assert!(matches!(scene.ways("report")[..], [Way::Evicted | Way::Deleted(_)]));
    scene.assert_harm(Outcome::Forced, &pod);
    assert_eq!(scene.status().drain.unwrap().disrupted_pods, [pod].into());
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn without_last_call_a_marked_job_runs_until_the_hook_is_abandoned() {
    let (mut scene, pod) =
        with_long_job(json!({"drain": {"hookDeadline": "30s"}, "remedies": {"lastCall": false}}));
    scene.scale_in();
    scene.finish().await;
    assert_eq!((scene.ways("report")[0], scene.answer().0), (Way::Killed, HookResult::Abandon));
    scene.assert_harm(Outcome::Undrained, &pod);
}

#[tokio::test(start_paused = true)]
async fn a_marked_job_that_yields_to_spot_or_urgent_maintenance_is_named() {
    let causes: [Change<Scene>; 2] =
        [|scene| scene.interrupt(&scene.first), |scene| scene.schedule_retirement(minutes(30))];
    for cause in causes {
        let (mut scene, pod) = with_long_job(json!({}));
        cause(&mut scene);
        scene.finish().await;
        assert_eq!(scene.ways("report")[0], Way::Evicted);
        scene.assert_harm(Outcome::Forced, &pod);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_deleted_past_its_pdb_is_named_whatever_happens_to_that_call() {
    for fault in [None, Some(InjectedFault::LostReply), Some(InjectedFault::CrashAfter)] {
        let mut scene = Scene::pinned();
        scene.set_policy(json!({"drain": {"hookDeadline": "5m"}}));
        fault.into_iter().for_each(|fault| scene.inject(Rule::new(fault).calls(&["delete_pod"]).times(1)));
        let pod = scene.pod_of("web");
        scene.scale_in();
        scene.run_for(minutes(10)).await;
        scene.finish().await;
        assert!(matches!(scene.ways("web")[..], [Way::Deleted(_)]), "{fault:?}");
        scene.assert_harm(Outcome::Forced, &pod);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_dies_with_its_machine_is_named() {
    let causes: [Change<Scene>; 3] = [
        |scene| scene.scale_in(),
        |scene| scene.interrupt(&scene.first),
        |scene| scene.account.edit(|account| account.terminate_instance(&scene.first)).unwrap(),
    ];
    for cause in causes {
        let mut scene = Scene::pinned();
        scene.set_policy(json!({"remedies": {"lastCall": false}}));
        let pod = scene.pod_of("web");
        cause(&mut scene);
        scene.finish().await;
        assert_eq!(scene.ways("web"), [Way::Killed]);
        scene.assert_harm(Outcome::Undrained, &pod);
        assert_eq!(scene.status().drain.unwrap().lost_pods, [pod].into());
    }
}

#[tokio::test(start_paused = true)]
async fn an_evicted_pod_that_is_still_stopping_at_the_reclaim_is_no_clean_drain() {
    let slow = web(1).with(|web| (web.template.grace, web.behaviour.stops_in) = (minutes(10), minutes(10)));
    let mut scene = Scene::running(slow);
    let pod = scene.pod_of("web");
    scene.interrupt(&scene.first);
    scene.finish().await;
    assert_eq!(scene.ways("web"), [Way::Evicted, Way::Killed]);
    scene.assert_harm(Outcome::Undrained, &pod);
}

#[tokio::test(start_paused = true)]
async fn the_pods_of_a_dead_kubelet_are_named() {
    let mut scene = Scene::running(web(1));
    let pod = scene.pod_of("web");
    scene.set_policy(json!({"repair": {"mode": "Act"}}));
    scene.kill_kubelet(&scene.first);
    scene.run_for(minutes(20)).await;
    scene.finish().await;
    assert_eq!(scene.ways("web").last(), Some(&Way::Killed));
    scene.assert_harm(Outcome::Forced, &pod);
}

#[tokio::test(start_paused = true)]
async fn an_unready_pod_that_the_remedy_deletes_is_named() {
    let mut scene = Scene::running(web(1).with(|web| web.behaviour.crashing = true));
    let pod = scene.pod_of("web");
    scene.protect("web", 1);
    scene.set_policy(json!({"remedies": {"deleteUnreadyAfter": "5m"}}));
    scene.request(&scene.first);
    scene.finish().await;
    assert_eq!(scene.ways("web"), [Way::Deleted(seconds(30))]);
    scene.assert_harm(Outcome::Forced, &pod);
}

#[tokio::test(start_paused = true)]
async fn a_roll_whose_instance_left_with_harm_does_not_succeed() {
    for last_call in [true, false] {
        let mut scene = Scene::pinned();
        let pod = scene.pod_of("web").to_string();
        scene.set_policy(json!({"remedies": {"lastCall": last_call}}));
        scene.publish_and_roll();
        scene.run_to_phase(Phase::Draining).await;
        scene.interrupt(&scene.first);
        scene.finish().await;
        assert_eq!((scene.still_up(), scene.size()), (0, (3, 6)));
        assert_ne!(scene.ways("web")[0], Way::Evicted);

        let roll = scene.roll("roll");
        assert_eq!(roll.phase, RollPhase::Incomplete, "{}", roll.message);
        assert!(!roll.conditions.iter().any(|is| is.kind == "Succeeded" && is.status == "True"));
        let harmed: Vec<_> = roll.instances.iter().filter(|instance| instance.harm.is_some()).collect();
        assert!(harmed.len() == 1 && harmed[0].harm.as_ref().unwrap().contains(&pod), "{harmed:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_has_finished_is_not_called_lost_because_a_cache_still_shows_it_running() {
    let job = Workload::new("Job", "shop", "report", 1).with(|job| {
        (job.retries, job.behaviour.runs_for) = (0, Some(minutes(5)));
    });
    let mut scene = Scene::running(job);
    scene.scale_in();
    scene.run_for(minutes(2)).await;
    scene.inject(Rule::new(InjectedFault::Stale(seconds(5))).calls(&["cached_pods_on"]));
    scene.run_for(minutes(70)).await;
    scene.finish().await;
    assert_eq!(scene.status().outcome, Some(Outcome::Drained), "{}", scene.status().message);
}
