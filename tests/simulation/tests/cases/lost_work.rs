//! Pods that nothing would run again.

use crate::scene::*;

fn last_try(runs_for: SignedDuration) -> Workload {
    Workload::job("shop", "backup", runs_for).with(|job| job.retries = 0)
}

fn with_bare_pod() -> Scene {
    let scene = Scene::of(workers(3));
    scene.start_pod("debug", "debug", |pod| pod.action = None);
    scene
}

const CHOICES: [Change<Scene>; 3] = [
    |scene| scene.request(&scene.first),
    |scene| scene.schedule_retirement(DAY * 14),
    |scene| scene.advise_rebalance(),
];

#[tokio::test(start_paused = true)]
async fn a_choice_gives_up_on_a_bare_pod_before_it_launches_anything() {
    for choice in CHOICES {
        let mut scene = with_bare_pod();
        choice(&mut scene);
        scene.run_for(minutes(20)).await;
        assert_eq!((scene.ways("debug"), scene.launches(), scene.is_up(&scene.first)), (vec![], 0, true));
        assert!(scene.was_told("shop/debug") && scene.was_told("it has no controller"));
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_on_its_last_try_is_left_to_finish_by_choice_and_under_a_hook() {
    for cause in CHOICES.into_iter().chain([CAUSES[0].1]) {
        let mut scene = Scene::running(last_try(minutes(15)));
        cause(&mut scene);
        scene.finish().await;
        assert!(!scene.ways("backup").contains(&Way::Evicted), "{:?}", scene.ways("backup"));
        assert_eq!((scene.is_up(&scene.first), scene.status().outcome), (false, Some(Outcome::Drained)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_that_has_a_retry_to_spare_is_not_waited_for() {
    let mut scene = Scene::running(last_try(DAY).with(|job| job.retries = 1));
    scene.scale_in();
    scene.run_for(minutes(1)).await;
    assert_eq!((scene.ways("backup"), scene.answer().0), (vec![Way::Evicted], HookResult::Continue));
}

#[tokio::test(start_paused = true)]
async fn a_deadline_that_takes_such_a_pod_makes_the_outcome_forced_and_names_it() {
    for (_, cause) in &CAUSES[..2] {
        for (mut scene, app) in [(with_bare_pod(), "debug"), (Scene::running(last_try(DAY)), "backup")] {
            let pod = scene.pod_of(app);
            cause(&mut scene);
            scene.finish().await;
            assert_eq!(scene.ways(app), [Way::Evicted]);
            scene.assert_harm(Outcome::Forced, &pod);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn such_pods_that_go_together_share_one_entry() {
    let mut scene = Scene::of(workers(3));
    (0..5).for_each(|index| scene.start_pod("debug", &format!("debug-{index}"), |pod| pod.action = None));
    scene.interrupt(&scene.first);
    scene.finish().await;
    let [(_, message)] = &scene.entries(EntryKind::Forced)[..] else {
        panic!("{:?}", scene.status().timeline)
    };
    assert!(message.ends_with("and 2 more although each will not be run again"), "{message}");
}

#[tokio::test(start_paused = true)]
async fn a_hook_evicts_nothing_while_it_cannot_read_the_rules() {
    for call in ["policy", "instances", "groups", "owner"] {
        let mut scene = Scene::running(Workload::job("shop", "report", minutes(20)));
        let rule = json!({"name": "jobs", "selector": {"matchLabels": {"app": "report"}}, "action": "WaitForCompletion"});
        let overrides = json!([{"groups": [GROUP], "workloads": [rule]}]);
        scene.set_policy(json!({"overrides": overrides}));
        scene.scale_in();
        scene.run_for(minutes(1)).await;
        scene
            .inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&[call]).lasting(minutes(3)));
        scene.finish().await;
        assert!(!scene.ways("report").contains(&Way::Evicted), "{call}");
    }
}

#[tokio::test(start_paused = true)]
async fn pods_that_a_shutdown_of_the_machine_stops_are_not_called_moved() {
    let mut scene = Scene::pinned();
    let (pod, node) = (scene.pod_of("web"), scene.node_name(&scene.first));
    scene.scale_in();
    scene.run_for(minutes(1)).await;
    scene.cluster.edit(|cluster| cluster.shut_down_gracefully(&node));
    scene.finish().await;
    scene.assert_harm(Outcome::Undrained, &pod);
}
