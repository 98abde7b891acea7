//! A voluntary retirement is done when what it evicted is serving again.

use crate::scene::*;

fn slow(replicas: u32) -> Workload {
    web(replicas).with(|web| web.behaviour.starts_in = minutes(2))
}

/// One node, so that its pods have only the replacement to go to.
fn alone(workload: Workload) -> Scene {
    let mut scene = Scene::of(workers(1));
    scene.put(workload);
    scene
}

#[tokio::test(start_paused = true)]
async fn the_instance_stays_until_a_workload_of_any_kind_is_ready_again() {
    let operator = |has_scale| Workload::new("PodSet", "shop", "web", 3).with(|it| it.has_scale = has_scale);
    for workload in [web(3), Workload::new("StatefulSet", "shop", "web", 3), operator(true), operator(false)]
    {
        let mut scene = Scene::running(workload.with(|it| it.behaviour.starts_in = minutes(2)));
        scene.request(&scene.first);
        scene
            .run_to(&scene.first.clone(), minutes(20), |it| it.is_blocked_by(Reason::WorkloadRecovering))
            .await;
        assert!(scene.ready("web") < 3 && scene.is_up(&scene.first));
        scene.run_to_phase(Phase::Terminating).await;
        assert_eq!(scene.ready("web"), 3);
        scene.finish().await;
        assert_eq!(scene.status().outcome, Some(Outcome::Drained));
    }
}

#[tokio::test(start_paused = true)]
async fn it_backs_out_and_says_why_when_a_workload_does_not_come_back() {
    let pinned: Change<Scene> = |scene| {
        let selector = [("kubernetes.io/hostname".into(), scene.node_name(&scene.first))].into();
        scene
            .cluster
            .edit(|c| c.edit_workload(&shop("web"), |web| web.template.placement.node_selector = selector));
    };
    let faults = [
        (pinned, "cannot be scheduled: no node is available"),
        (|scene| scene.spoil_image("CrashLoopBackOff"), "is in CrashLoopBackOff on"),
        (|scene| scene.spoil_image("ImagePullBackOff"), "is in ImagePullBackOff on"),
    ];
    for ((fault, why), replicas) in faults.into_iter().zip([1, 5, 1]) {
        let mut scene = alone(web(replicas));
        fault(&mut scene);
        scene.request(&scene.first);
        assert_eq!(scene.fewest_ready("web").await, (replicas as usize - 1).max(1));
        scene.finish().await;
        let told = scene.told(NotificationKind::GaveUp);
        assert!(told[0].contains("shop/web") && told[0].contains(why), "{told:?}");
        assert!(scene.is_unchanged(&scene.first));
        assert_eq!((scene.ready("web"), scene.size()), (replicas as usize, (1, 2)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_roll_onto_a_bad_image_halts_at_its_first_node_with_or_without_a_pdb() {
    for min_available in [None, Some(4)] {
        let mut scene = Scene::of(workers(3));
        scene.add_workload(web(5), &[]);
        min_available.into_iter().for_each(|count| scene.protect("web", count));
        scene.spoil_image("CrashLoopBackOff");
        scene.publish_and_roll();
        assert!(scene.fewest_ready("web").await >= 3);
        scene.finish().await;
        let roll = scene.roll("roll");
        assert!(
            roll.phase == RollPhase::Halted && roll.message.contains("shop/web did not recover"),
            "{roll:?}"
        );
        assert_eq!((scene.still_up(), scene.launches(), scene.ready("web")), (3, 1, 5));
    }
}

#[tokio::test(start_paused = true)]
async fn where_the_instance_goes_first_the_wait_comes_afterwards_and_holds_the_budget() {
    let mut scene = Scene::of(workers(2));
    scene.set_policy(json!({"replace": {"strategy": "DrainFirst"}}));
    scene.put(plain(web(1)).with(|web| web.behaviour.starts_in = minutes(15)));
    scene.publish_and_roll();
    scene.run_for(minutes(4)).await;
    scene.request(&scene.ids[1]);
    scene.run_for(minutes(4)).await;
    assert_eq!(
        (scene.is_up(&scene.first), scene.reasons(&scene.first)),
        (false, vec![Reason::WorkloadRecovering])
    );
    assert_eq!(scene.reasons(&scene.ids[1]), [Reason::BudgetFull]);
    scene.finish().await;
    scene.assert_harm(Outcome::Unrecovered, &"Deployment shop/web");
    assert_eq!((scene.roll("roll").phase, scene.still_up()), (RollPhase::Halted, 1));
}

#[tokio::test(start_paused = true)]
async fn jobs_and_workloads_that_were_broken_or_are_changed_meanwhile_hold_nothing() {
    let changes: [Change<Scene>; 2] = [
        |scene| scene.cluster.edit(|c| c.edit_workload(&shop("web"), |web| web.scale.replicas = 0)),
        |scene| {
            let broken = Behaviour { crashing: true, ..Behaviour::default() };
            scene.cluster.edit(|cluster| {
                let is_waiting = |pod: &&Pod| !pod.ready && pod.name.name.starts_with("web");
                let waiting = cluster.pods().find(is_waiting).unwrap().name.clone();
                cluster.roll_out(&shop("web"), broken);
                cluster.remove_pod(&waiting, seconds(0), Way::ByAnother);
            });
        },
    ];
    for change in changes {
        let mut scene = Scene::of(workers(3));
        let ids = scene.ids.clone();
        scene.add_workload(web(2).with(|web| web.behaviour.starts_in = DAY), &[&ids[0], &ids[1]]);
        scene.put(Workload::job("shop", "report", DAY).with(|job| job.behaviour.starts_in = DAY));
        scene.put(Workload::deployment("shop", "broken", 2).with(|it| it.behaviour.crashing = true));
        scene.request(&scene.first);
        scene
            .run_to(&scene.first.clone(), minutes(20), |it| it.is_blocked_by(Reason::WorkloadRecovering))
            .await;
        assert_eq!(scene.reasons(&scene.first).len(), 1);
        change(&mut scene);
        scene.run_to(&scene.first.clone(), minutes(1), |it| it.termination.is_some()).await;
        scene.finish().await;
        assert_eq!(scene.status().outcome, Some(Outcome::Drained));
    }
}

#[tokio::test(start_paused = true)]
async fn replicas_on_several_retiring_nodes_go_one_at_a_time() {
    let mut scene = Scene::of(workers(3));
    scene.set_policy(json!({"budget": {"nodes": 3}}));
    let ids = scene.ids.clone();
    scene.add_workload(slow(3), &Vec::from_iter(&ids));
    scene.publish_and_roll();
    let mut fewest = usize::MAX;
    let watch = |world: &World| {
        fewest = fewest.min(world.cluster.read(|cluster| cluster.ready_replicas(&shop("web"))));
        false
    };
    scene.run_until(minutes(30), watch).await;
    scene.finish().await;
    assert_eq!((fewest, scene.roll("roll").phase), (2, RollPhase::Succeeded));
}

#[tokio::test(start_paused = true)]
async fn without_the_wait_the_pace_still_holds() {
    let mut scene = Scene::running(slow(5));
    scene.set_policy(json!({"drain": {"recoveryTimeout": "0s"}}));
    scene.request(&scene.first);
    assert_eq!(scene.fewest_ready("web").await, 4);
    assert_eq!((scene.ready("web"), scene.status().outcome), (4, Some(Outcome::Drained)));
}

#[tokio::test(start_paused = true)]
async fn a_deadline_or_near_maintenance_keeps_the_pace_for_as_long_as_there_is_time() {
    let causes: [(Change<Scene>, _); 3] = [
        (|scene| scene.scale_in(), 4),
        (|scene| scene.interrupt(&scene.first), 0),
        (|scene| scene.schedule_retirement(minutes(50)), 4),
    ];
    for (cause, fewest) in causes {
        let mut scene = Scene::running(slow(5));
        cause(&mut scene);
        assert_eq!(scene.fewest_ready("web").await, fewest);
        assert_eq!(scene.status().outcome, Some(Outcome::Drained));
    }
}

#[tokio::test(start_paused = true)]
async fn a_role_that_may_not_read_scales_still_paces_the_drain() {
    let mut scene = Scene::running(slow(3).with(|web| web.has_scale = false));
    scene.request(&scene.first);
    assert_eq!(scene.fewest_ready("web").await, 2);
    assert_eq!((scene.ready("web"), scene.status().outcome), (3, Some(Outcome::Drained)));
}

#[tokio::test(start_paused = true)]
async fn a_new_node_counts_only_when_its_daemon_set_pods_are_ready() {
    let launch_hook = Hook::new("offramp-launch", Transition::Launch);
    for (group, is_hooked) in [(workers(1), false), (workers(1).with_hook(launch_hook), true)] {
        let mut scene = Scene::of(group);
        let agent =
            Workload::daemon_set("kube-system", "agent").with(|it| it.behaviour.starts_in = minutes(3));
        scene.add_workload(agent, &[]);
        scene.request(&scene.first);
        let new = scene.run_to_new_node().await;
        let joined_at = scene.now();
        scene.finish().await;
        assert_near(scene.entries(EntryKind::ReplacementReady)[0].0, joined_at + minutes(3), seconds(25));
        assert!(!is_hooked || scene.answers(&new)[0].1 >= joined_at + minutes(3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_daemon_set_that_is_broken_everywhere_holds_no_replacement_and_abandons_no_launch() {
    let mut scene = Scene::of(workers(1).with_hook(Hook::new("offramp-launch", Transition::Launch)));
    scene.add_workload(
        Workload::daemon_set("kube-system", "agent").with(|it| it.behaviour.crashing = true),
        &[],
    );
    scene.request(&scene.first);
    scene.finish().await;
    assert_eq!((scene.status().outcome, scene.launches()), (Some(Outcome::Drained), 1));
}
