//! `workloads[]` and the annotation `offramp/action`.

use crate::scene::*;

fn rule(app: &str, mut rest: serde_json::Value) -> serde_json::Value {
    (rest["name"], rest["selector"]) = (json!(app), json!({"matchLabels": {"app": app}}));
    rest
}

fn asking(action: &str, workload: Workload) -> Workload {
    workload.with(|it| it.template.action = Some(action.into()))
}

fn has_detached_pod(world: &World) -> bool {
    world.cluster.read(|cluster| cluster.pods().any(|pod| pod.detached.is_some()))
}

#[tokio::test(start_paused = true)]
async fn a_lower_order_is_gone_before_the_next_starts_unless_a_deadline_is_near() {
    for (is_spot, expected) in [(false, 80), (true, 50)] {
        let slow = unpaced(web(1))
            .with(|web| (web.behaviour.stops_in, web.template.grace) = (seconds(80), seconds(90)));
        let mut scene = Scene::running(slow);
        scene.put(unpaced(Workload::deployment("shop", "db", 1)));
        scene.set_policy(json!({"workloads": [rule("db", json!({"order": 1}))]}));
        if is_spot {
            scene.interrupt(&scene.first)
        } else {
            scene.request(&scene.first)
        }
        scene.finish().await;
        assert_near(scene.removals("db")[0].at, scene.removals("web")[0].at + seconds(expected), seconds(5));
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_is_waited_for_in_the_queue_while_other_nodes_use_the_budget() {
    let mut scene = Scene::running(Workload::job("shop", "report", minutes(150)));
    scene.set_policy(
        json!({"workloads": [rule("report", json!({"action": "WaitForCompletion", "maxWait": "3h"}))]}),
    );
    scene.publish_and_roll();
    scene.run_for(minutes(140)).await;
    assert_eq!((scene.still_up(), scene.reasons(&scene.first)), (1, vec![Reason::PodCompleting]));
    scene.finish().await;
    assert_eq!((scene.ways("report"), scene.roll("roll").phase), (vec![], RollPhase::Succeeded));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_outlasts_max_wait_is_evicted_with_a_warning() {
    let mut scene = Scene::running(Workload::job("shop", "report", DAY));
    scene.set_policy(
        json!({"workloads": [rule("report", json!({"action": "WaitForCompletion", "maxWait": "20m"}))]}),
    );
    scene.request(&scene.first);
    scene.finish().await;
    assert_near(scene.removals("report")[0].at, START + minutes(20), minutes(4));
    assert!(scene.was_told("has not completed within maxWait"));
    assert_eq!(scene.status().outcome, Some(Outcome::Drained));
}

#[tokio::test(start_paused = true)]
async fn a_hook_waits_for_a_job_and_a_spot_notice_cuts_it_short() {
    let job = || asking("WaitForCompletion", Workload::job("shop", "report", minutes(20)));
    let mut scene = Scene::running(job());
    scene.scale_in();
    scene.finish().await;
    assert_eq!((scene.ways("report"), scene.status().outcome), (vec![], Some(Outcome::Drained)));

    let mut scene = Scene::running(job());
    let pod = scene.pod_of("report");
    scene.interrupt(&scene.first);
    scene.finish().await;
    assert_eq!(scene.ways("report"), [Way::Evicted]);
    scene.assert_harm(Outcome::Forced, &pod);
}

#[tokio::test(start_paused = true)]
async fn a_skipped_pod_goes_with_its_machine_and_is_named() {
    let causes: [Change<Scene>; 2] =
        [|scene| scene.request(&scene.first), |scene| scene.interrupt(&scene.first)];
    for cause in causes {
        let mut scene = Scene::running(asking("Skip", web(1)));
        scene.protect("web", 1);
        let pod = scene.pod_of("web");
        cause(&mut scene);
        scene.finish().await;
        assert_eq!((scene.ways("web")[0], scene.status().outcome), (Way::Killed, Some(Outcome::Drained)));
        assert!(scene.entries(EntryKind::Drained)[0].1.ends_with(&format!("skipped: {pod}")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rule_exempts_its_pods_from_last_call() {
    let mut scene = Scene::pinned();
    scene.put(Workload::deployment("shop", "db", 1));
    scene.protect("db", 1);
    scene.set_policy(json!({"workloads": [rule("db", json!({"action": "Evict", "lastCall": false}))]}));
    scene.interrupt(&scene.first);
    scene.finish().await;
    assert_eq!((scene.ways("web")[0], scene.ways("db")[0]), (Way::Deleted(seconds(30)), Way::Killed));
}

#[tokio::test(start_paused = true)]
async fn a_pinned_replica_under_an_autoscaler_has_its_successor_ready_first_whatever_the_cause() {
    let causes: [Change<Scene>; 3] = [
        |scene| scene.request(&scene.first),
        |scene| scene.scale_in(),
        |scene| scene.interrupt(&scene.first),
    ];
    for cause in causes {
        let mut scene = Scene::running(asking("StartNewFirst", web(1)).with(|web| web.autoscaled = true));
        scene.add_pdb(pdb("shop", "web", None, Some(Amount::Count(0))));
        cause(&mut scene);
        assert_eq!(scene.fewest_ready("web").await, 1);
        scene.finish().await;
        assert_eq!((scene.ways("web"), scene.calls("scale_deployment")), (vec![Way::Evicted], vec![]));
        assert_eq!(scene.status().outcome, Some(Outcome::Drained));
    }
}

#[tokio::test(start_paused = true)]
async fn no_second_copy_is_started_where_that_is_unsafe() {
    let workloads = [
        (web(1).with(|web| web.scale.recreate = true), "Recreate"),
        (web(1).with(|web| web.template.claims = vec!["data".into()]), "single-writer"),
        (Workload::new("StatefulSet", "shop", "web", 1), "only a Deployment"),
    ];
    for (workload, why) in workloads {
        let mut scene = Scene::running(asking("StartNewFirst", workload));
        scene.request(&scene.first);
        scene.finish().await;
        assert!(scene.was_told("cannot start a new pod first") && scene.was_told(why), "{why}");
        assert_eq!((scene.calls("set_detached"), scene.status().outcome), (vec![], Some(Outcome::Drained)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_detached_pod_is_put_back_after_a_failure_and_after_its_record_is_lost() {
    let ends: [Change<Scene>; 2] = [
        |_| {},
        |scene| {
            scene.kill_processes();
            scene.cluster.edit(|cluster| cluster.remove_retirement(&scene.first));
        },
    ];
    for end in ends {
        let mut scene = Scene::of(workers(1));
        scene.put(asking("StartNewFirst", web(1)));
        let pod = scene.pod_of("web");
        scene.spoil_image("CrashLoopBackOff");
        scene.request(&scene.first);
        assert!(scene.run_until(minutes(10), has_detached_pod).await);
        end(&mut scene);
        scene.finish().await;
        assert!(!has_detached_pod(&scene) && scene.is_unchanged(&scene.first));
        assert_eq!((scene.pod_of("web"), scene.ready("web")), (pod, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn without_its_permissions_start_new_first_holds_a_voluntary_drain_and_names_the_fix() {
    for has_scale in [false, true] {
        let mut scene = Scene::running(asking("StartNewFirst", web(1).with(|web| web.has_scale = has_scale)));
        scene.inject(refusing("set_detached"));
        scene.request(&scene.first);
        scene.run_for(minutes(10)).await;
        assert_eq!(
            (scene.ways("web"), scene.reasons(&scene.first)),
            (vec![], vec![Reason::StartNewFirstRefused])
        );
        assert!(scene.was_told("offramp manifest"));
        scene.interrupt(&scene.first);
        scene.run_for(seconds(10)).await;
        assert_eq!(scene.ways("web"), [Way::Evicted]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_extra_replica_that_gitops_takes_back_is_reported_once_and_not_fought() {
    let mut scene = Scene::running(plain(web(1)).with(|web| web.behaviour.starts_in = minutes(1)));
    scene.protect("web", 1);
    scene.set_policy(json!({"remedies": {"extraReplica": true}}));
    scene.scale_in();
    scene.run_for(seconds(10)).await;
    scene.cluster.edit(|cluster| cluster.edit_workload(&shop("web"), |web| web.scale.replicas = 1));
    scene.run_for(minutes(10)).await;
    let told = scene.told(NotificationKind::Finding);
    assert!(matches!(&told[..], [once] if once.contains("ignoreDifferences")), "{told:?}");
    assert_eq!(scene.calls("scale_deployment").len(), 1);
}
