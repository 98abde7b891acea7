//! Stages, order, gates, Pauses, drift and zonal shifts.

use offramp_core::{Period, aws::ZonalShift, policy::pause::PauseSpec, roll::RollSpec};

use crate::scene::*;

pub fn staged(size: u32, stages: &[&str]) -> Scene {
    let mut scene = Scene::of(workers(size).limited(size, size + 4));
    scene.set_policy(json!({"budget": {"nodes": 3}}));
    scene.put(web(2));
    scene.publish_and_roll();
    scene.edit_roll("roll", |spec| spec.stages = stages.iter().map(|stage| stage.parse().unwrap()).collect());
    scene
}

pub async fn run_to_roll(scene: &mut Scene, name: &str, phase: RollPhase) {
    let is_there = |world: &World| {
        world.cluster.read(|it| it.rolls().any(|roll| roll.name == name && roll.status.phase == phase))
    };
    assert!(scene.run_until(minutes(120), is_there).await, "{:?}", scene.roll(name));
}

fn rolls(scene: &Scene) -> Vec<RollPhase> {
    scene.cluster.read(|cluster| cluster.rolls().map(|roll| roll.status.phase).collect())
}

#[tokio::test(start_paused = true)]
async fn stages_soak_and_wait_for_their_approval() {
    let mut scene = staged(6, &["1,soak=30m", "50%,approve"]);
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    scene.run_for(minutes(28)).await;
    assert_eq!(scene.launches(), 1);
    run_to_roll(&mut scene, "roll", RollPhase::AwaitingApproval).await;
    scene.edit_roll("roll", |spec| spec.approved = Some(1));
    scene.run_for(minutes(60)).await;
    assert_eq!((scene.launches(), scene.told(NotificationKind::ApprovalDue).len()), (3, 1));
    scene.edit_roll("roll", |spec| spec.approved = Some(2));
    scene.finish().await;
    let status = scene.roll("roll");
    assert_eq!(
        (status.phase, scene.still_up(), scene.told(NotificationKind::StageFinished).len()),
        (RollPhase::Succeeded, 0, 2)
    );
    let holding: Vec<_> =
        status.conditions.iter().filter(|it| it.status == "True").map(|it| it.kind.as_str()).collect();
    assert_eq!((holding, status.observed_generation), (vec!["Finished", "Succeeded", "Ready"], Some(4)));
}

#[tokio::test(start_paused = true)]
async fn a_canary_that_goes_unready_halts_the_roll_until_it_is_resumed() {
    let mut scene = staged(3, &["1,soak=30m,keep-old=false"]);
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    let canary = scene.replacement();
    let name = scene.node_name(&canary);
    scene.kill_kubelet(&canary);
    run_to_roll(&mut scene, "roll", RollPhase::Halted).await;
    scene.run_for(minutes(60)).await;
    let told = scene.told(NotificationKind::RollHalted);
    for words in [
        &format!("the new node {name} is not Ready"),
        &format!("still running: {name}"),
        "set the group to launch template workers version 1",
    ] {
        assert!(told.len() == 1 && told[0].contains(words), "{told:?}");
    }
    assert_eq!((scene.launches(), scene.still_up()), (1, 2));

    scene.cluster.edit(|cluster| cluster.revive_kubelet(&name));
    scene.edit_roll("roll", |spec| spec.resumes = Some(1));
    scene.run_for(minutes(25)).await;
    // The pods have left the first canary, so the soak needs a second.
    assert_eq!((scene.roll("roll").phase, scene.launches()), (RollPhase::Soaking, 2));
    scene.finish().await;
    assert_eq!((scene.roll("roll").phase, scene.launches()), (RollPhase::Succeeded, 3));
}

#[tokio::test(start_paused = true)]
async fn a_workload_that_stops_being_ready_on_the_canary_halts_the_roll() {
    let mut scene = staged(3, &["1,soak=30m"]);
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    let canary = scene.replacement();
    scene.add_workload(
        Workload::deployment("shop", "broken", 1).with(|it| it.behaviour.crashing = true),
        &[&canary],
    );
    scene.add_workload(Workload::deployment("shop", "api", 1), &[&canary]);
    scene.run_for(minutes(15)).await;
    assert_eq!(scene.roll("roll").phase, RollPhase::Soaking);
    let pod = scene.pod_of("api");
    scene.cluster.edit(|cluster| cluster.edit_pod(&pod, |it| it.behaviour.crashing = true));
    scene.run_for(minutes(10)).await;
    let status = scene.roll("roll");
    assert!(
        status.phase == RollPhase::Halted
            && status.message.contains("Deployment shop/api has stopped being Ready"),
        "{status:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_bad_release_during_a_soak_is_not_held_against_the_image() {
    for fails_on_old_node in [false, true] {
        let mut scene = staged(3, &["1,soak=30m"]);
        run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
        let (canary, old) = (scene.replacement(), scene.ids[2].clone());
        scene.add_workload(Workload::deployment("shop", "api", 3), &[&canary, &canary, &old]);
        scene.run_for(minutes(3)).await;
        let on = |id| {
            let is_there = |pod: &&Pod| pod.labels["app"] == "api" && pod.node == Some(scene.node_name(id));
            scene
                .cluster
                .read(|it| it.pods().cloned().collect::<Vec<_>>())
                .iter()
                .find(is_there)
                .unwrap()
                .name
                .clone()
        };
        if fails_on_old_node {
            for pod in [on(&canary), on(&old)] {
                scene.cluster.edit(|cluster| cluster.edit_pod(&pod, |it| it.behaviour.crashing = true));
            }
        } else {
            scene.ids[1..].iter().for_each(|id| scene.edit_node(id, |node| node.unschedulable = true));
            let broken = Behaviour { crashing: true, ..Behaviour::default() };
            scene.cluster.edit(|cluster| cluster.roll_out(&shop("api"), broken));
        }
        scene.run_for(minutes(15)).await;
        assert!(scene.cluster.read(|it| it.pods().any(|pod| pod.failure_reason().is_some())));
        assert_eq!(scene.roll("roll").phase, RollPhase::Soaking);
    }
}

#[tokio::test(start_paused = true)]
async fn the_next_roll_takes_a_halted_ones_nodes_first() {
    let mut scene = staged(4, &["1,soak=30m,keep-old=false"]);
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    let canary = scene.replacement();
    let name = scene.node_name(&canary);
    scene.kill_kubelet(&canary);
    run_to_roll(&mut scene, "roll", RollPhase::Halted).await;
    scene.cluster.edit(|cluster| cluster.revive_kubelet(&name));
    scene.set_policy(json!({}));
    scene.account.edit(|account| account.publish_template_version("workers"));
    scene.edit_roll("fixed", |_| {});
    let is_gone =
        |world: &World| world.account.read(|account| !account.machines[&canary].instance.state.is_up());
    assert!(scene.run_until(minutes(30), is_gone).await);
    assert_eq!(scene.still_up(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_roll_by_zone_finishes_one_before_the_next() {
    let mut scene = staged(6, &[]);
    scene.edit_roll("roll", |spec| spec.by_zone = true);
    scene.finish().await;
    let spans = |zone: &str| {
        let ids =
            scene.ids.iter().filter(|id| scene.account.read(|it| it.machines[*id].instance.zone == zone));
        ids.map(|id| scene.status_of(id))
            .flat_map(|it| [it.started_at.unwrap(), it.finished_at.unwrap()])
            .collect::<Vec<_>>()
    };
    let [a, b, c] = ["eu-west-1a", "eu-west-1b", "eu-west-1c"].map(spans);
    assert!(a.iter().max() <= b.iter().min() && b.iter().max() <= c.iter().min(), "{a:?} {b:?} {c:?}");
    assert_eq!((scene.roll("roll").phase, a.len()), (RollPhase::Succeeded, 4));
}

#[tokio::test(start_paused = true)]
async fn a_roll_waits_for_another_and_says_once_that_it_is_missing() {
    let mut scene = Scene::of(workers(2));
    scene.add_group(ScalingGroup::attached("system", CLUSTER, 1));
    scene.publish_and_roll();
    scene.edit_roll("roll", |spec| spec.after = vec!["system".into()]);
    scene.run_for(minutes(10)).await;
    let told = scene.told(NotificationKind::Finding);
    assert_eq!(
        told.iter().filter(|told| told.contains("roll system, which does not exist")).count(),
        1,
        "{told:?}"
    );
    let first = RollSpec {
        group: "system".into(),
        all: true,
        ttl_after_finished: Some(Period(seconds(0))),
        ..RollSpec::default()
    };
    scene.cluster.edit(|cluster| cluster.edit_roll("system", |spec| *spec = first));
    run_to_roll(&mut scene, "system", RollPhase::Succeeded).await;
    assert_eq!(scene.launches(), 0);
    scene.finish().await;
    assert_eq!(scene.roll("roll").phase, RollPhase::Succeeded);
}

#[tokio::test(start_paused = true)]
async fn a_gate_that_is_closed_or_unreadable_says_why_and_holds_no_interruption() {
    let mut scene = Scene::of(workers(3));
    scene.put(web(2));
    scene.set_policy(json!({"gates": [
        {"name": "errors", "cloudWatchAlarm": "5xx"},
        {"name": "alerts", "prometheus": {"query": "ALERTS", "url": "http://prometheus"}},
    ]}));
    let chosen = scene.ids[1].clone();
    scene.request(&chosen);
    scene.interrupt(&scene.first);
    scene.run_for(minutes(10)).await;
    let problems =
        |scene: &Scene| scene.status_of(&chosen).blockers.iter().map(|it| it.problem()).collect::<Vec<_>>();
    assert_eq!(
        problems(&scene),
        [
            "gate errors is closed: it cannot be read: CloudWatch has no alarm called 5xx",
            "gate alerts is closed: it cannot be read: http://prometheus does not answer",
        ]
    );
    assert_eq!(scene.status().outcome, Some(Outcome::Drained));
    scene.account.edit(|account| {
        account.alarms.insert("5xx".into(), "OK".into());
        account.series.insert("ALERTS".into(), vec!["ALERTS{}".into()]);
    });
    scene.run_for(minutes(10)).await;
    assert_eq!(problems(&scene), ["gate alerts is closed: its query returns ALERTS{}"]);
    scene.account.edit(|account| account.series.insert("ALERTS".into(), vec![]));
    scene.finish().await;
    assert!(!scene.is_up(&chosen));
}

#[tokio::test(start_paused = true)]
async fn each_pause_holds_by_itself_within_its_time_and_its_groups() {
    let mut scene = Scene::of(workers(2));
    let now = scene.now();
    for (name, spec) in [
        ("incident", PauseSpec::default()),
        ("freeze", PauseSpec { until: Some(now + minutes(30)), ..PauseSpec::default() }),
        ("holidays", PauseSpec { from: Some(now + minutes(600)), ..PauseSpec::default() }),
        ("gpu", PauseSpec { groups: vec!["gpu".into()], ..PauseSpec::default() }),
        ("rolls", PauseSpec { causes: vec![CauseKind::Roll], ..PauseSpec::default() }),
    ] {
        scene.pause(name, spec);
    }
    scene.request(&scene.first);
    scene.run_for(minutes(10)).await;
    assert_eq!(scene.status().blockers[0].problem(), "held by Pause incident");
    scene.cluster.edit(|cluster| cluster.pauses.remove("incident"));
    scene.run_for(minutes(19)).await;
    assert_eq!(
        (scene.status().blockers[0].problem().as_str(), scene.launches()),
        ("held by Pause freeze", 0)
    );
    scene.run_for(minutes(10)).await;
    assert_eq!(scene.status().outcome, Some(Outcome::Drained));
}

#[tokio::test(start_paused = true)]
async fn drift_is_reported_once_and_acted_on_only_on_request() {
    let mut scene = Scene::of(workers(2));
    scene.run_for(minutes(2)).await;
    scene.account.edit(|account| account.publish_image("workers", "ami-0b"));
    scene.run_for(minutes(60)).await;
    let told = scene.told(NotificationKind::Finding);
    assert!(
        told.len() == 1 && told[0].contains("2 outdated instances") && told[0].contains("uses ami-0b"),
        "{told:?}"
    );
    assert_eq!(scene.launches(), 0);
    scene.set_policy(json!({"drift": {"mode": "Act"}}));
    scene.run_for(minutes(180)).await;
    assert_eq!((rolls(&scene), scene.still_up(), scene.launches()), (vec![RollPhase::Succeeded], 0, 2));
}

#[tokio::test(start_paused = true)]
async fn drift_does_not_try_a_halted_target_again_but_does_try_the_next() {
    let mut scene = Scene::of(workers(3));
    scene.set_policy(json!({"drift": {"mode": "Act", "stages": [{"upTo": 1, "soak": "10m"}]}}));
    scene.edit_group(|group| group.broken_image = true);
    scene.account.edit(|account| account.publish_image("workers", "ami-0b"));
    scene.run_for(minutes(26 * 60)).await;
    assert_eq!((rolls(&scene), scene.still_up(), scene.launches()), (vec![RollPhase::Halted], 3, 1));
    scene.edit_group(|group| group.broken_image = false);
    scene.account.edit(|account| account.publish_image("workers", "ami-0c"));
    scene.run_for(minutes(120)).await;
    assert_eq!((rolls(&scene), scene.still_up()), (vec![RollPhase::Succeeded], 0));
}

#[tokio::test(start_paused = true)]
async fn old_instances_are_rolled_at_their_maximum_age() {
    let mut scene = Scene::of(workers(2));
    scene.set_policy(json!({"drift": {"mode": "Act", "maxAge": "25h"}}));
    scene.run_for(minutes(55)).await;
    assert_eq!(scene.launches(), 0);
    scene.run_for(minutes(120)).await;
    assert_eq!((rolls(&scene), scene.still_up(), scene.launches()), (vec![RollPhase::Succeeded], 0, 2));
}

#[tokio::test(start_paused = true)]
async fn an_outdated_instance_from_the_warm_pool_halts_the_roll() {
    let mut scene = Scene::of(changed(workers(3), |group| group.reuses_instances = true));
    scene.account.edit(|account| account.set_desired("workers", 2)).unwrap();
    scene.run_for(minutes(10)).await;
    scene.publish_and_roll();
    scene.finish().await;
    let status = scene.roll("roll");
    assert!(status.phase == RollPhase::Halted && status.message.contains("is outdated itself"), "{status:?}");
}

#[tokio::test(start_paused = true)]
async fn a_zonal_shift_holds_chosen_work_and_its_cordons_are_no_drain() {
    for by_taint in [false, true] {
        let mut scene = Scene::pinned();
        scene.set_policy(json!({"remedies": {"extraReplica": true, "assistOtherDrains": true}}));
        let taint = offramp_core::kubernetes::Taint {
            key: "eks-arc-zonal-shift/impaired-zone".into(),
            effect: "NoSchedule".into(),
            ..Default::default()
        };
        scene.edit_node(&scene.first, |node| {
            node.unschedulable = true;
            node.taints.extend(by_taint.then_some(taint));
        });
        let shift = ZonalShift { group: None, away_from: "euw1-az1".into() };
        scene.account.edit(|account| account.zonal_shifts.extend((!by_taint).then_some(shift)));
        let other = scene.ids[1].clone();
        scene.request(&other);
        scene.run_for(minutes(30)).await;
        assert_eq!(scene.reasons(&other), [Reason::ZonalShift]);
        assert_eq!(
            scene.cluster.read(|cluster| (cluster.retirements().count(), cluster.removals.len())),
            (1, 0)
        );
        scene.account.edit(|account| account.zonal_shifts.clear());
        scene.edit_node(&scene.first, |node| (node.unschedulable, node.taints) = (false, vec![]));
        scene.run_for(minutes(20)).await;
        assert!(!scene.is_up(&other));
    }
}
