//! A Roll goes by what its new nodes show, and undoes itself when they fail.

use offramp_core::kubernetes::node_changes::NO_SCALE_DOWN_ANNOTATION;

use crate::{
    scene::*,
    upgrades::{run_to_roll, staged},
};

fn crash_on_new_nodes(scene: &Scene, after: SignedDuration) {
    scene.cluster.edit(|cluster| cluster.startup.crashes_pods_after = Some(after));
}

fn set_alarm(scene: &Scene, state: &str) {
    scene.account.edit(|account| account.alarms.insert("5xx".into(), state.into()));
}

fn add_gate(scene: &Scene, halts_rolls: bool) {
    let gate = json!({"name": "errors", "cloudWatchAlarm": "5xx", "haltsRolls": halts_rolls});
    scene.set_policy(json!({"budget": {"nodes": 3}, "gates": [gate]}));
    set_alarm(scene, "OK");
}

fn is_tainted(scene: &Scene, id: &InstanceId) -> bool {
    scene.node(id).is_some_and(|node| node.has_taint("offramp/failed-image"))
}

#[tokio::test(start_paused = true)]
async fn a_roll_with_no_stages_begins_with_one_node_and_watches_it_to_the_end() {
    let mut scene = staged(8, &[]);
    crash_on_new_nodes(&scene, minutes(3));
    scene.run_to_phase(Phase::Terminating).await;
    assert_eq!(scene.launches(), 1);
    scene.edit_roll("roll", |spec| spec.paused = true);
    scene.run_for(minutes(60)).await;
    let status = scene.roll("roll");
    assert!(
        status.phase == RollPhase::Halted && status.message.contains("Deployment shop/web"),
        "{status:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn pods_that_fail_in_the_soak_go_back_to_the_kept_node_after_a_crash_at_any_write() {
    let mut writes = usize::MAX;
    for write in (0..).map(|it: usize| it.checked_sub(1)) {
        let mut scene = Scene::of(workers(1).limited(1, 1));
        scene.put(web(2));
        scene.publish_and_roll();
        scene.edit_roll("roll", |spec| spec.stages = vec!["1,soak=30m".parse().unwrap()]);
        crash_on_new_nodes(&scene, minutes(3));
        let crash = Rule::new(InjectedFault::CrashAfter).writes().except(&["record_event", "store_lease"]);
        match write {
            Some(write) if write >= writes => break,
            Some(write) => scene.inject(crash.skip(write).times(1)),
            None => {}
        }
        run_to_roll(&mut scene, "roll", RollPhase::Halted).await;
        writes = writes.min(scene.writes().iter().filter(|name| **name != "record_event").count());
        scene.finish().await;
        assert_eq!((scene.size(), scene.launches(), scene.ready("web")), ((1, 1), 1, 2), "{write:?}");
        assert!(scene.is_unchanged(&scene.first), "{write:?}");
        let told = scene.told(NotificationKind::RollHalted);
        assert!(write.is_some() || (told.len() == 1 && told[0].contains("Version=1")), "{told:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn kept_nodes_are_safe_from_autoscalers_and_use_no_budget_even_across_zones() {
    let mut scene = staged(6, &["50%,soak=2h", "100%,soak=10m,keep-old"]);
    scene.edit_roll("roll", |spec| spec.by_zone = true);
    scene.set_policy(json!({"budget": {"nodes": 1}, "repair": {"mode": "Act"}}));
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    let (kept, others): (Vec<_>, Vec<_>) = scene.ids.iter().cloned().partition(|id| scene.is_cordoned(id));
    assert_eq!((kept.len(), scene.size().0), (3, 9));
    assert!(kept.iter().all(|id| scene.node(id).unwrap().annotations.contains_key(NO_SCALE_DOWN_ANNOTATION)));
    scene.kill_kubelet(&others[0]);
    scene.run_for(minutes(90)).await;
    assert_eq!((scene.is_up(&others[0]), scene.still_up()), (false, 5));

    let is_in_second_soak = |world: &World| {
        world
            .cluster
            .read(|it| it.rolls().any(|it| it.status.stages_done == Some(1) && it.status.soak.is_some()))
    };
    assert!(scene.run_until(minutes(120), is_in_second_soak).await);
    assert!(kept.iter().all(|id| !scene.is_up(id)) && scene.still_up() == 2);
    scene.finish().await;
    assert_eq!((scene.still_up(), scene.size()), (0, (6, 10)));
}

#[tokio::test(start_paused = true)]
async fn a_soak_does_not_end_while_a_moved_workloads_pod_is_unready() {
    let mut scene = staged(3, &["1,soak=5m"]);
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    let slow = Behaviour { starts_in: minutes(9), ..Behaviour::default() };
    let mut pod =
        scene.cluster.read(|it| it.pods().find(|pod| pod.name.namespace == "shop").cloned()).unwrap();
    (pod.name.name, pod.uid, pod.created_at) = ("web-slow".into(), "slow".into(), scene.now());
    (pod.ready, pod.ready_changed_at, pod.phase) = (false, None, PodPhase::Pending);
    scene.cluster.edit(|cluster| {
        cluster.edit_workload(&shop("web"), |it| it.scale.replicas = 3);
        cluster.add_pod(pod, slow);
    });
    scene.run_for(minutes(8)).await;
    assert!(scene.roll("roll").message.contains("once each new node's pods are seen Ready"));
    assert_eq!((scene.launches(), scene.still_up()), (1, 3));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_scale_in_is_no_canary() {
    let mut scene = staged(4, &["1,soak=30m"]);
    scene.edit_group(|group| group.group.min = 1);
    scene.edit_roll("roll", |spec| spec.paused = true);
    scene.run_for(minutes(2)).await;
    scene.scale_in();
    scene.run_for(minutes(40)).await;
    scene.edit_roll("roll", |spec| spec.paused = false);
    scene.run_for(minutes(25)).await;
    assert_eq!((scene.roll("roll").phase, scene.launches()), (RollPhase::Soaking, 1));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_canary_or_a_changed_target_starts_the_stage_again() {
    let changes: [Change<Scene>; 2] = [
        |scene| scene.interrupt(&scene.replacement()),
        |scene| scene.account.edit(|account| account.publish_template_version(GROUP)),
    ];
    for change in changes {
        let mut scene = staged(5, &["1,soak=30m"]);
        run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
        scene.run_for(minutes(20)).await;
        change(&mut scene);
        scene.run_for(minutes(30)).await;
        assert_eq!((scene.roll("roll").phase, scene.still_up()), (RollPhase::Soaking, 5));
        scene.finish().await;
        assert_eq!((scene.roll("roll").phase, scene.size()), (RollPhase::Succeeded, (5, 9)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_soak_looks_at_every_new_node() {
    let mut scene = Scene::of(workers(2).limited(2, 200));
    scene.put(web(2));
    scene.publish_and_roll();
    scene.edit_roll("roll", |spec| spec.stages = vec!["1,soak=0s".parse().unwrap()]);
    scene.run_for(seconds(40)).await;
    scene.account.edit(|account| account.set_desired(GROUP, 125)).unwrap();
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    let before = scene.calls("cached_pods_on").len();
    let has_passed =
        |world: &World| world.cluster.read(|it| it.rolls().any(|it| it.status.stages_done.is_some()));
    assert!(scene.run_until(minutes(10), has_passed).await);
    let read = std::collections::BTreeSet::from_iter(
        scene.calls("cached_pods_on").split_off(before.saturating_sub(40)).into_iter().map(|it| it.subject),
    );
    assert!(read.len() >= 123, "{}", read.len());
}

#[tokio::test(start_paused = true)]
async fn a_soak_stands_still_behind_a_closed_gate_and_an_unreadable_one_fails_no_roll() {
    for (halts_rolls, state) in [(false, "ALARM"), (true, "INSUFFICIENT_DATA")] {
        let mut scene = staged(2, &["1,soak=30m"]);
        add_gate(&scene, halts_rolls);
        run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
        scene.run_for(minutes(10)).await;
        set_alarm(&scene, state);
        scene.run_for(minutes(60)).await;
        assert!(scene.roll("roll").message.contains("is on hold: gate errors is closed"));
        set_alarm(&scene, "OK");
        scene.run_for(minutes(18)).await;
        assert_eq!((scene.roll("roll").phase, scene.still_up()), (RollPhase::Soaking, 2));
        scene.run_for(minutes(15)).await;
        assert_eq!(scene.roll("roll").phase, RollPhase::Succeeded);
    }
}

#[tokio::test(start_paused = true)]
async fn a_gate_fails_only_a_roll_that_has_begun_and_its_image_is_contained_until_it_changes() {
    let mut scene = staged(3, &["1,soak=30m,keep-old=false"]);
    add_gate(&scene, true);
    set_alarm(&scene, "ALARM");
    scene.run_for(minutes(10)).await;
    set_alarm(&scene, "OK");
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    set_alarm(&scene, "ALARM");
    run_to_roll(&mut scene, "roll", RollPhase::Halted).await;
    set_alarm(&scene, "OK");
    let (canary, old) = (scene.replacement(), scene.ids[1].clone());
    scene.request(&old);
    scene.account.edit(|account| account.set_desired(GROUP, 4)).unwrap();
    scene.run_for(minutes(10)).await;
    let tainted =
        scene.cluster.read(|it| it.nodes().filter(|it| it.has_taint("offramp/failed-image")).count());
    assert_eq!(
        (tainted, is_tainted(&scene, &old), scene.reasons(&old)),
        (2, false, vec![Reason::ImageFailed])
    );
    assert!(scene.status_of(&old).blockers[0].to_string().contains("offramp roll workers --resume"));

    scene.account.edit(|account| account.publish_template_version(GROUP));
    scene.finish().await;
    assert_eq!((is_tainted(&scene, &canary), scene.is_up(&old)), (false, false));
}

#[tokio::test(start_paused = true)]
async fn only_a_roll_that_succeeds_promotes_its_image_and_a_refusal_is_told_once() {
    let promoted = |scene: &Scene| scene.account.read(|it| it.parameters.get("/amis/next").cloned());
    let mut scene = Scene::running(web(2));
    scene.set_policy(
        json!({"drift": {"mode": "Act", "stages": [{"upTo": 1, "soak": "10m"}], "promoteTo": "/amis/next"}}),
    );
    crash_on_new_nodes(&scene, minutes(4));
    scene.account.edit(|account| account.publish_image(GROUP, "ami-0b"));
    scene.run_for(minutes(90)).await;
    assert_eq!((promoted(&scene), scene.still_up()), (None, 3));

    scene.cluster.edit(|cluster| cluster.startup.crashes_pods_after = None);
    scene.inject(refusing("put_image_parameter").times(5));
    scene.inject(Rule::new(InjectedFault::CrashAfter).calls(&["put_image_parameter"]).times(1));
    scene.account.edit(|account| account.publish_image(GROUP, "ami-0c"));
    scene.run_for(minutes(90)).await;
    scene.finish().await;
    assert_eq!(promoted(&scene).as_deref(), Some("ami-0c"));
    let told = scene.told(NotificationKind::Finding);
    assert_eq!(told.iter().filter(|it| it.contains("PromoteParameters")).count(), 1, "{told:?}");
}

#[tokio::test(start_paused = true)]
async fn neither_a_sick_replica_nor_another_node_with_the_same_image_excuses_the_canary() {
    for has_same_image in [false, true] {
        let mut scene = staged(4, &["1,soak=30m"]);
        let other = scene.add_group(ScalingGroup::attached("other", CLUSTER, 1)).remove(0);
        run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
        let (canary, old) = (scene.replacement(), scene.ids.clone());
        let mut on = vec![&canary, if has_same_image { &other } else { &old[1] }];
        on.extend(old[2..].iter().filter(|_| !has_same_image));
        scene.add_workload(Workload::deployment("shop", "api", on.len() as u32), &on);
        scene.run_for(minutes(3)).await;
        let sick = Vec::from_iter(on[..2].iter().map(|id| Some(scene.node_name(id))));
        scene.cluster.edit(|cluster| {
            let pods = cluster.pods().filter(|pod| pod.labels["app"] == "api" && sick.contains(&pod.node));
            for pod in Vec::from_iter(pods.map(|pod| pod.name.clone())) {
                cluster.edit_pod(&pod, |it| it.behaviour.crashing = true);
            }
        });
        scene.run_for(minutes(15)).await;
        assert_eq!((scene.roll("roll").phase, scene.still_up()), (RollPhase::Halted, 4), "{has_same_image}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_release_that_replaces_every_pod_at_once_and_never_starts_halts_no_roll() {
    let mut scene = Scene::of(workers(1));
    scene.put(unpaced(web(2)));
    scene.publish_and_roll();
    scene.edit_roll("roll", |spec| spec.stages = vec!["1,soak=30m".parse().unwrap()]);
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    scene.cluster.edit(|it| it.roll_out(&shop("web"), Behaviour { crashing: true, ..Behaviour::default() }));
    scene.cluster.edit(|cluster| {
        let earlier = cluster.pods_in("shop").filter(|pod| pod.ready).map(|pod| pod.name.clone());
        Vec::from_iter(earlier).iter().for_each(|pod| cluster.remove_pod(pod, seconds(1), Way::Killed));
    });
    scene.run_for(minutes(15)).await;
    assert_eq!((scene.ready("web"), scene.roll("roll").phase), (0, RollPhase::Soaking));
}

#[tokio::test(start_paused = true)]
async fn a_kept_node_stays_if_the_only_canary_is_scaled_away() {
    let mut scene = staged(1, &["1,soak=30m"]);
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    let canary = scene.replacement();
    scene.account.edit(|account| account.terminate_member(&canary, true)).unwrap();
    scene.finish().await;
    assert_eq!((scene.roll("roll").phase, scene.size().0, scene.ready("web")), (RollPhase::Halted, 1, 2));
    assert!(scene.is_unchanged(&scene.first));
}

#[tokio::test(start_paused = true)]
async fn a_failure_of_the_version_in_between_is_not_held_against_the_present_one() {
    let mut scene = staged(3, &["1,soak=30m,keep-old=false"]);
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    scene.edit_roll("roll", |spec| spec.paused = true);
    scene.account.edit(|account| account.publish_template_version(GROUP));
    scene.kill_kubelet(&scene.replacement());
    run_to_roll(&mut scene, "roll", RollPhase::Halted).await;
    assert_eq!(scene.roll("roll").failed_image, None);
}

#[tokio::test(start_paused = true)]
async fn an_overtaken_promotion_is_never_written() {
    let mut scene = Scene::of(workers(1));
    scene.inject(refusing("put_image_parameter").lasting(minutes(40)));
    for (name, image, ttl) in [("first", "ami-0b", None), ("second", "ami-0c", "1h".parse().ok())] {
        scene.account.edit(|account| account.publish_image(GROUP, image));
        scene.edit_roll(name, |spec| {
            (spec.promote_to, spec.ttl_after_finished) = (Some("/amis/next".into()), ttl)
        });
        scene.run_for(minutes(15)).await;
    }
    scene.run_for(minutes(90)).await;
    assert_eq!(scene.cluster.read(|cluster| cluster.rolls().count()), 1);
    assert_eq!(scene.account.read(|account| account.parameters["/amis/next"].clone()), "ami-0c");
}

#[tokio::test(start_paused = true)]
async fn the_canary_counts_though_its_launch_time_is_before_the_start_of_its_roll() {
    let mut scene = staged(3, &["1,soak=30m"]);
    scene.skew = Box::new(|_| seconds(2));
    scene.run_for(seconds(31)).await;
    let canary = scene.account.read(|account| account.machines.values().last().unwrap().instance.clone());
    assert!(!scene.ids.contains(&canary.id) && Some(canary.launched_at) < scene.roll("roll").started_at);
    scene.run_for(minutes(20)).await;
    assert_eq!((scene.roll("roll").soak.unwrap().nodes, scene.launches()), (vec![canary.id], 1));
    scene.finish().await;
}

/// Three old nodes with one pod on the first, and an empty node of the new version from before the Roll.
async fn with_a_node_ahead_of_the_roll() -> (Scene, InstanceId) {
    let mut scene = Scene::of(workers(3).limited(3, 8));
    scene.put(web(1));
    scene.account.edit(|account| account.publish_template_version(GROUP));
    scene.account.edit(|account| account.set_desired(GROUP, 4)).unwrap();
    let early = scene.run_to_new_node().await;
    let old = scene.ids.clone();
    scene.add_workload(Workload::deployment("shop", "api", 2), &[&old[1], &old[2]]);
    scene.run_for(minutes(5)).await;
    (scene, early)
}

fn roll_with_a_soak(scene: &Scene) {
    scene.edit_roll("roll", |spec| spec.stages = vec!["1,soak=30m".parse().unwrap()]);
}

fn node_of(scene: &Scene, app: &str) -> Option<String> {
    scene
        .cluster
        .read(|it| it.pods_in("shop").find(|pod| pod.ready && pod.labels["app"] == app)?.node.clone())
}

#[tokio::test(start_paused = true)]
async fn pods_that_move_to_an_up_to_date_node_from_before_the_roll_are_soaked_and_watched_there() {
    let (mut scene, early) = with_a_node_ahead_of_the_roll().await;
    roll_with_a_soak(&scene);
    scene.run_for(minutes(20)).await;
    assert_eq!(node_of(&scene, "web"), Some(scene.node_name(&early)));
    assert_eq!((scene.roll("roll").phase, scene.launches()), (RollPhase::Soaking, 2));
    let pod = scene.pod_of("web");
    scene.cluster.edit(|cluster| cluster.edit_pod(&pod, |it| it.behaviour.crashing = true));
    scene.run_for(minutes(8)).await;
    assert!(scene.roll("roll").halted.unwrap().contains(&scene.node_name(&early)));
}

#[tokio::test(start_paused = true)]
async fn neither_a_node_from_before_the_roll_nor_a_pod_that_it_had_then_halts_it() {
    for node_dies in [false, true] {
        let (mut scene, early) = with_a_node_ahead_of_the_roll().await;
        scene.add_workload(Workload::deployment("shop", "cart", 1), &[&early]);
        scene.run_for(minutes(1)).await;
        roll_with_a_soak(&scene);
        run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
        assert!(scene.roll("roll").soak.unwrap().nodes.contains(&early));
        let pod = scene.pod_of("cart");
        match node_dies {
            true => scene.kill_kubelet(&early),
            false => scene.cluster.edit(|it| it.edit_pod(&pod, |it| it.behaviour.crashing = true)),
        }
        scene.run_for(minutes(20)).await;
        assert_eq!((scene.ready("cart"), scene.roll("roll").halted), (usize::from(node_dies), None));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_from_before_the_roll_does_not_end_the_wait_for_its_first_launch() {
    let (mut scene, early) = with_a_node_ahead_of_the_roll().await;
    scene.set_policy(json!({"budget": {"nodes": 3}, "replace": {"strategy": "DrainFirst"}}));
    scene.edit_group(|group| group.broken_image = true);
    scene.edit_roll("roll", |_| {});
    run_to_roll(&mut scene, "roll", RollPhase::Halted).await;
    assert_eq!((node_of(&scene, "web"), scene.still_up()), (Some(scene.node_name(&early)), 2));
}

#[tokio::test(start_paused = true)]
async fn a_slow_sweep_that_saw_the_canary_empty_starts_no_second_one() {
    let mut scene = Scene::of(workers(3).limited(3, 8));
    scene.trust_ready_pods();
    let quick = Behaviour { starts_in: seconds(1), stops_in: seconds(1), ..Behaviour::default() };
    scene.put(plain(unpaced(web(1))).with(|it| it.behaviour = quick));
    let others = scene.ids.clone();
    scene.add_workload(Workload::deployment("shop", "api", 2), &[&others[1], &others[2]]);
    scene.publish_and_roll();
    roll_with_a_soak(&scene);
    let canary = scene.run_to_new_node().await;
    assert!(scene.run_until(minutes(2), |world| world.node(&canary).unwrap().is_ready()).await);
    let (began_at, slow) = (scene.now(), seconds(20));
    scene.inject(Rule::new(InjectedFault::Slow(slow)).calls(&["survey_pods"]).times(1));
    scene.next_sweep = Some(began_at);
    scene.run_for(minutes(10)).await;
    let settled_at = scene.status().recovery.unwrap().settled_at.unwrap();
    assert!(settled_at < began_at + slow, "{began_at} {settled_at}");
    assert_eq!((scene.roll("roll").phase, scene.launches()), (RollPhase::Soaking, 1));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_moved_pod_that_the_kubelet_ends_in_the_soak_halts_the_roll_though_its_successor_is_ready() {
    let mut scene = Scene::of(workers(1).limited(1, 2));
    scene.put(web(1));
    scene.publish_and_roll();
    roll_with_a_soak(&scene);
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    scene.run_for(minutes(5)).await;
    let (pod, now) = (scene.pod_of("web"), scene.now());
    scene.cluster.edit(|cluster| {
        cluster.edit_pod(&pod, |it| {
            (it.pod.phase, it.pod.ready, it.pod.finished_at) = (PodPhase::Failed, false, Some(now));
        });
    });
    scene.next_sweep = Some(now + seconds(50));
    scene.run_for(seconds(49)).await;
    assert_eq!((scene.ready("web"), scene.roll("roll").halted), (1, None));
    scene.finish().await;
    let status = scene.roll("roll");
    assert_eq!(status.phase, RollPhase::Halted);
    assert!(
        status.message.contains(&format!("pod {} was ended by the kubelet", pod.name)),
        "{}",
        status.message
    );
    assert_eq!((node_of(&scene, "web"), scene.size().0), (Some(scene.node_name(&scene.first)), 1));
}
