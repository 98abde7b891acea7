//! The ways past a PDB, and what happens without them.

use crate::scene::*;

fn replicas(scene: &Scene) -> (u32, Option<String>) {
    scene.cluster.read(|cluster| {
        cluster.deployment(&shop("web")).map(|web| (web.replicas, web.extra_replica_note.clone())).unwrap()
    })
}

fn crash_looping() -> Scene {
    let mut scene = Scene::running(web(2).with(|web| web.behaviour.crashing = true));
    scene.protect("web", 1);
    scene
}

#[tokio::test(start_paused = true)]
async fn a_pinned_replica_is_reported_at_once_and_nothing_is_edited() {
    let mut scene = Scene::pinned();
    scene.scale_in();
    scene.run_for(seconds(3)).await;
    assert_eq!(scene.reasons(&scene.first), [Reason::PdbNeverAllows]);
    scene.run_for(minutes(30)).await;
    assert_eq!((scene.calls("scale_deployment"), scene.ways("web")), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn an_extra_replica_frees_a_pinned_pod_and_is_taken_back_even_after_a_crash() {
    for crash in [
        None,
        Some((InjectedFault::CrashAfter, 0)),
        Some((InjectedFault::LostReply, 0)),
        Some((InjectedFault::CrashBefore, 1)),
    ] {
        let mut scene = Scene::pinned();
        scene.set_policy(json!({"remedies": {"extraReplica": true}}));
        if let Some((fault, skip)) = crash {
            scene.inject(Rule::new(fault).calls(&["scale_deployment"]).skip(skip).times(1));
        }
        scene.scale_in();
        let has_ready_pod =
            |world: &World| world.cluster.read(|c| c.pods().any(|pod| pod.ready && !pod.is_terminating()));
        assert!(!scene.run_until(minutes(10), |world| !has_ready_pod(world)).await);
        scene.finish().await;
        assert_eq!((scene.ways("web")[0], replicas(&scene)), (Way::Evicted, (1, None)));
        assert_eq!(scene.status().outcome, Some(Outcome::Drained));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_an_extra_replica_frees_raises_no_warning() {
    let mut scene = Scene::pinned();
    scene.set_policy(json!({"remedies": {"extraReplica": true}}));
    scene.scale_in();
    scene.finish().await;
    let warnings: Vec<_> = scene.cluster.read(|cluster| {
        cluster.events.iter().filter(|event| event.warning).map(|event| event.message.clone()).collect()
    });
    assert_eq!(warnings, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn an_extra_replica_is_refused_where_it_is_unsafe() {
    let variants: [(Change<Workload>, &str); 3] = [
        (|web| web.autoscaled = true, "HorizontalPodAutoscaler"),
        (|web| web.scale.recreate = true, "Recreate"),
        (|web| web.template.claims = vec!["data".into()], "single-writer"),
    ];
    for (variant, word) in variants {
        let mut scene = Scene::running(plain(web(1)).with(variant));
        let volume = offramp_core::kubernetes::Volume {
            claim: shop("data"),
            name: "pv".into(),
            zones: vec![],
            single_writer: true,
            ..Default::default()
        };
        scene.cluster.edit(|cluster| cluster.volumes.insert(shop("data"), volume));
        scene.protect("web", 1);
        scene.set_policy(json!({"remedies": {"extraReplica": true}}));
        scene.scale_in();
        scene.run_for(minutes(5)).await;
        assert_eq!(scene.calls("scale_deployment"), []);
        assert!(scene.entries(EntryKind::Remedy)[0].1.contains(word));
        let fix = scene.status().blockers[0].fix().unwrap();
        assert!(fix.contains("what stopped the extra replica") && !fix.contains("set remedies"), "{fix}");
        assert_eq!(scene.reasons(&scene.first), [Reason::PdbNeverAllows]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_looping_app_is_named_with_the_setting_that_frees_it() {
    let mut scene = crash_looping();
    scene.scale_in();
    scene.run_for(minutes(20)).await;
    assert_eq!(
        (scene.reasons(&scene.first), scene.ways("web")),
        (vec![Reason::PdbHeldByUnreadyPods; 2], vec![])
    );
    assert!(scene.status().blockers[0].to_string().contains("unhealthyPodEvictionPolicy: AlwaysAllow"));
}

#[tokio::test(start_paused = true)]
async fn deleting_unready_pods_is_delayed_and_spares_ready_ones() {
    let mut scene = crash_looping();
    scene.put(plain(Workload::deployment("shop", "api", 1)));
    scene.protect("api", 1);
    scene.set_policy(json!({"remedies": {"deleteUnreadyAfter": "5m"}}));
    scene.scale_in();
    scene.run_for(minutes(20)).await;
    assert_eq!((scene.ways("web"), scene.ways("api")), (vec![Way::Deleted(seconds(30)); 2], vec![]));
    assert_near(scene.removals("web")[0].at, START + minutes(5), seconds(5));
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn an_unschedulable_replacement_is_told_from_a_slow_one() {
    let mut scene = Scene::of(workers(1));
    scene.put(web(2));
    scene.protect("web", 1);
    scene.scale_in();
    scene.run_for(minutes(2)).await;
    assert_eq!(scene.reasons(&scene.first), [Reason::ReplacementUnschedulable]);
}

#[tokio::test(start_paused = true)]
async fn a_dead_node_gets_a_short_deadline_and_its_pods_are_not_forced_while_it_runs() {
    let mut scene = Scene::running(Workload::stateful_set("shop", "db", 2));
    scene.protect("db", 2);
    scene.kill_kubelet(&scene.first);
    scene.run_for(minutes(1)).await;
    scene.scale_in();
    scene.finish().await;
    assert_near(scene.answer().1, START + minutes(3), seconds(10));
    assert_eq!((scene.calls("delete_pod"), scene.status().outcome), (vec![], Some(Outcome::Forced)));
    assert!(
        scene.entries(EntryKind::OutOfService).iter().all(|(at, _)| *at >= scene.answer().1 + seconds(20))
    );
}

#[tokio::test(start_paused = true)]
async fn last_call_fits_a_late_spot_notice_and_a_hook_does_not_extend_it() {
    for last_call in [true, false] {
        let mut scene = Scene::running(
            plain(web(1))
                .with(|web| (web.template.grace, web.behaviour.stops_in) = (seconds(60), seconds(60))),
        );
        scene.protect("web", 1);
        scene.set_policy(json!({"remedies": {"lastCall": last_call}}));
        scene.courier = Box::new(|_| vec![seconds(30)]);
        scene.interrupt(&scene.first);
        scene.scale_in();
        scene.finish().await;

        let removal = scene.removals("web").remove(0);
        match removal.way {
            Way::Deleted(grace) if last_call => {
                assert!(
                    removal.at >= START + seconds(60)
                        && removal.at + grace < START + seconds(120)
                        && grace > seconds(50)
                );
                assert_eq!(
                    (scene.told(NotificationKind::Forced).len(), scene.status().outcome),
                    (1, Some(Outcome::Forced))
                );
            }
            way => assert_eq!(
                (way, last_call, scene.status().outcome),
                (Way::Killed, false, Some(Outcome::Undrained))
            ),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_blocked_choice_gives_up_undoes_its_changes_and_says_why() {
    let mut scene = Scene::pinned();
    scene.set_policy(json!({"drain": {"giveUpAfter": "10m"}}));
    scene.request(&scene.first);
    scene.finish().await;
    let status = scene.status();
    assert_eq!(status.outcome, Some(Outcome::GaveUp));
    assert!(status.message.starts_with("no progress for 10m: pod shop/web-"), "{}", status.message);
    assert!(scene.is_unchanged(&scene.first) && scene.size() == (3, 6) && scene.still_up() == 3);
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_makes_progress_is_not_given_up() {
    let mut scene = Scene::running(web(6).with(|web| web.behaviour.starts_in = minutes(4)));
    scene.protect("web", 5);
    scene.set_policy(json!({"drain": {"giveUpAfter": "5m"}}));
    scene.request(&scene.first);
    scene.finish().await;
    assert_eq!(scene.status().outcome, Some(Outcome::Drained));
}

#[tokio::test(start_paused = true)]
async fn someone_elses_stuck_drain_is_reported_and_assisted_only_if_the_policy_says_so() {
    let mut scene = Scene::pinned();
    scene.set_policy(json!({"remedies": {"extraReplica": true}}));
    let name = scene.node_name(&scene.first);
    scene.cluster.edit(|cluster| cluster.edit_node(&name, |node| node.unschedulable = true));
    scene.run_for(minutes(10)).await;
    assert_eq!((scene.reasons(&scene.first), scene.ways("web")), (vec![Reason::PdbNeverAllows], vec![]));
    assert_eq!(scene.told(NotificationKind::Blocked).len(), 1);

    scene.set_policy(json!({"remedies": {"extraReplica": true, "assistOtherDrains": true}}));
    scene.finish().await;
    assert_eq!((scene.ways("web")[0], replicas(&scene)), (Way::Evicted, (1, None)));
    assert!(scene.node(&scene.first).unwrap().unschedulable && scene.is_up(&scene.first));
    assert_eq!(scene.calls("change_node"), []);
}

#[tokio::test(start_paused = true)]
async fn an_extra_replica_is_taken_back_though_its_record_is_deleted_at_once() {
    let mut scene = Scene::pinned();
    scene.set_policy(json!({"remedies": {"extraReplica": true}}));
    scene.request(&scene.first);
    let is_raised = |world: &World| {
        world.cluster.read(|cluster| cluster.deployment(&shop("web")).is_some_and(|web| web.replicas == 2))
    };
    assert!(scene.run_until(minutes(10), is_raised).await);
    scene.cluster.edit(|cluster| cluster.remove_retirement(&scene.first));
    scene.run_for(minutes(5)).await;
    scene.finish().await;
    assert_eq!(replicas(&scene), (1, None));
}

#[tokio::test(start_paused = true)]
async fn an_extra_replica_is_taken_back_even_if_intake_looks_before_it_has_landed() {
    let mut scene = Scene::pinned();
    scene.set_policy(json!({"remedies": {"extraReplica": true}}));
    scene.inject(Rule::new(InjectedFault::Slow(seconds(3))).calls(&["scale_deployment"]).times(1));
    scene.scale_in();
    scene.run_to(&scene.first.clone(), minutes(1), |status| !status.extra_replicas.is_empty()).await;
    // The node is empty by the time that intake gets the notice.
    let pod = scene.pod_of("web");
    let pod = scene.cluster.read(|cluster| cluster.pod(&pod).cloned()).unwrap();
    offramp_engine::Cluster::delete_pod(&*scene.cluster, &pod, SignedDuration::ZERO).await.unwrap();
    scene.interrupt(&scene.first);
    scene.run_for(minutes(10)).await;
    assert_eq!((scene.calls("scale_deployment").len(), replicas(&scene)), (2, (1, None)));
}
