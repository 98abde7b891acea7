//! With no policy, no drain is harsher than the workload's own rolling update.

use offramp_core::kubernetes::UpdateStrategy;
use offramp_sim::Actor;

use crate::scene::*;

fn stateful(replicas: u32) -> Workload {
    Workload::new("StatefulSet", "shop", "web", replicas)
}

/// The fewest Ready pods that `web` has in this time.
async fn fewest_within(scene: &mut Scene, time: SignedDuration) -> usize {
    let mut fewest = usize::MAX;
    let watch = |world: &World| {
        fewest = fewest.min(world.cluster.read(|cluster| cluster.ready_replicas(&shop("web"))));
        false
    };
    scene.run_until(time, watch).await;
    fewest
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_workload_keeps_what_its_own_rollout_would_under_every_cause() {
    let halves =
        UpdateStrategy::RollingUpdate { max_unavailable: Amount::Percent(50), max_surge: Amount::Count(0) };
    for (cause, begin) in CAUSES {
        for (workload, expected) in [
            (web(1), 1),
            (web(3), 2),
            (web(3).with(|web| web.template.has_no_probe = true), 2),
            (web(8), 6),
            (web(4).with(|web| web.strategy = halves), 2),
            (stateful(3), 2),
            (Workload::new("CloneSet", "shop", "web", 8), 6),
        ] {
            let what = format!("{cause}: {} of {}", workload.owner.kind, workload.scale.replicas);
            let mut scene = Scene::running(workload.with(|it| it.behaviour.starts_in = seconds(5)));
            begin(&mut scene);
            assert_eq!(scene.fewest_ready("web").await, expected, "{what}");
            scene.finish().await;
            assert_eq!(scene.status().outcome, Some(Outcome::Drained), "{what}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nodes_that_leave_together_share_the_workloads_allowance() {
    for workload in [web(3), stateful(3)] {
        for is_spot in [false, true] {
            let mut scene = Scene::of(workers(5).limited(1, 6));
            let ids = scene.ids[..3].to_vec();
            scene.add_workload(
                workload.clone().with(|it| it.behaviour.starts_in = seconds(5)),
                &Vec::from_iter(&ids),
            );
            for id in &ids {
                match is_spot {
                    true => scene.interrupt(id),
                    false => scene.account.edit(|account| account.terminate_member(id, true)).unwrap(),
                }
            }
            assert_eq!(fewest_within(&mut scene, minutes(5)).await, 2, "{} {is_spot}", workload.owner.kind);
            assert_eq!(scene.still_up(), 2);
            scene.finish().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_on_a_node_that_someone_else_is_emptying_is_not_the_one_that_stays() {
    let marks: [Change<Node>; 4] = [
        |node| node.unschedulable = true,
        |node| {
            let ready = node.conditions[0].clone();
            node.conditions.push_mut(ready).kind = "MaintenanceInProgress".into();
        },
        |node| {
            node.taints.push(Taint {
                key: "ToBeDeletedByClusterAutoscaler".into(),
                effect: "NoSchedule".into(),
                ..Taint::default()
            })
        },
        |node| {
            node.taints.push(Taint {
                key: "karpenter.sh/disrupted".into(),
                effect: "NoSchedule".into(),
                ..Taint::default()
            })
        },
    ];
    for mark in marks {
        let mut scene = Scene::of(workers(3));
        let ids = scene.ids.clone();
        scene.add_workload(web(2), &[&ids[0], &ids[1]]);
        scene.edit_node(&ids[1], mark);
        scene.scale_in();
        scene.run_for(seconds(3)).await;
        let theirs = scene.node_name(&ids[1]);
        scene.cluster.edit(|cluster| cluster.drain_by(&theirs, Actor::Outside));
        assert!(fewest_within(&mut scene, minutes(3)).await >= 1);
        assert!(!scene.is_up(&scene.first));
    }
}

#[tokio::test(start_paused = true)]
async fn the_next_pod_waits_out_min_ready_seconds_with_or_without_a_pdb() {
    for has_pdb in [false, true] {
        let mut scene = Scene::running(web(3).with(|web| web.min_ready = seconds(60)));
        has_pdb.then(|| scene.protect("web", 2));
        scene.scale_in();
        scene.finish().await;
        let removals = scene.removals("web");
        assert_eq!(removals.len(), 3);
        removals.windows(2).for_each(|pair| assert_near(pair[1].at, pair[0].at + seconds(70), seconds(8)));
    }
}

#[tokio::test(start_paused = true)]
async fn pods_that_crash_soon_after_they_are_ready_keep_the_old_node_and_its_last_pod() {
    for crashes_after in [3, 12, 20] {
        for (replicas, has_no_probe, has_pdb) in [(1, true, false), (3, true, false), (3, false, true)] {
            let what = format!("{crashes_after} s, {replicas} replicas, no probe: {has_no_probe}");
            let mut scene = Scene::of(workers(1));
            scene.put(web(replicas).with(|web| {
                (web.template.has_no_probe, web.behaviour.starts_in) = (has_no_probe, seconds(1))
            }));
            has_pdb.then(|| scene.protect("web", 2));
            scene.cluster.edit(|cluster| cluster.startup.crashes_pods_after = Some(seconds(crashes_after)));
            let (old, has_ended) =
                (scene.node_name(&scene.first), |it: &RetirementStatus| it.outcome.is_some());
            let originals: Vec<_> =
                scene.cluster.read(|it| it.pods_on(&old).map(|pod| pod.name.clone()).collect());
            scene.request(&scene.first);
            scene.run_to(&scene.first.clone(), minutes(8), has_ended).await;
            let status = scene.status();
            assert_eq!(status.outcome, Some(Outcome::GaveUp), "{what}");
            assert!(status.outcome_reason.unwrap().to_lowercase().contains("crash"), "{what}");
            let is_up = |name| scene.cluster.read(|it| it.pod(name).is_some_and(Pod::is_up));
            assert!(originals.iter().any(is_up), "{what}");
            scene.finish().await;
            assert_eq!((scene.is_up(&scene.first), scene.ready("web")), (true, replicas as usize), "{what}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_has_to_stop_first_waits_until_others_have_proved_the_new_node() {
    let mut scene = Scene::of(workers(1));
    scene.put(web(1));
    scene.put(Workload::new("StatefulSet", "shop", "db", 1));
    scene.spoil_image("CrashLoopBackOff");
    scene.request(&scene.first);
    scene.finish().await;
    assert_eq!((scene.ways("db"), scene.status().outcome), (vec![], Some(Outcome::GaveUp)));
}

#[tokio::test(start_paused = true)]
async fn a_short_spell_of_not_ready_on_the_old_node_drops_no_protection() {
    for unready_for in [5, 20, 50] {
        let mut scene = Scene::running(web(2).with(|web| web.behaviour.starts_in = minutes(4)));
        scene.request(&scene.first);
        scene.run_to_first_removal().await;
        let here = scene.node_name(&scene.first);
        scene.cluster.edit(|cluster| {
            let last = cluster.pods_on(&here).find(|pod| pod.is_up()).unwrap().name.clone();
            cluster.edit_pod(&last, |it| it.behaviour.starts_in = seconds(1));
        });
        scene.set_condition("Ready", "False");
        scene.run_for(seconds(unready_for)).await;
        scene.set_condition("Ready", "True");
        scene.run_for(minutes(2)).await;
        assert_eq!((scene.ways("web").len(), scene.is_up(&scene.first)), (1, true), "{unready_for}");
        scene.finish().await;
        assert_eq!(scene.status().outcome, Some(Outcome::Drained));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_does_not_wait_for_successors_that_have_nowhere_to_go() {
    let mut scene = Scene::of(workers(2).limited(0, 2));
    let ids = scene.ids.clone();
    scene.add_workload(web(4), &[&ids[0], &ids[0], &ids[1], &ids[1]]);
    scene.put(Workload::deployment("shop", "api", 1));
    ids.iter().for_each(|id| scene.account.edit(|account| account.terminate_member(id, true)).unwrap());
    scene.run_for(minutes(2)).await;
    assert_eq!(scene.still_up(), 0);
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn nothing_is_evicted_by_choice_that_no_node_has_room_for() {
    let mut scene = Scene::of(workers(2));
    let set_by_hand = offramp_sim::labels(&[("licensed", "true")]);
    scene.edit_node(&scene.first, |node| node.labels.extend(set_by_hand.clone()));
    scene.put(stateful(1).with(|it| it.template.placement.node_selector = set_by_hand));
    scene.request(&scene.first);
    scene.finish().await;
    assert_eq!((scene.ways("web"), scene.status().outcome), (vec![], Some(Outcome::GaveUp)));
    assert!(scene.was_told("shop/web-0") && scene.is_unchanged(&scene.first) && scene.size().0 == 2);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_selects_this_very_node_costs_no_launch_and_no_outage() {
    let mut scene = Scene::of(workers(2));
    let home = offramp_sim::labels(&[("kubernetes.io/hostname", &scene.node_name(&scene.first))]);
    scene.put(web(1).with(|web| web.template.placement.node_selector = home));
    scene.request(&scene.first);
    scene.finish().await;
    assert_eq!(
        (scene.ways("web"), scene.launches(), scene.status().outcome),
        (vec![], 0, Some(Outcome::GaveUp))
    );
    assert!(scene.was_told("it selects this very node"));
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_stops_waiting_for_a_successor_names_the_workload() {
    for can_move in [true, false] {
        let mut scene = Scene::of(workers(2));
        let home = offramp_sim::labels(&[("kubernetes.io/hostname", &scene.node_name(&scene.first))]);
        scene.put(if can_move {
            web(3)
        } else {
            web(3).with(|web| web.template.placement.node_selector = home)
        });
        scene.scale_in();
        scene.finish().await;
        let warnings = scene.entries(EntryKind::Warning);
        let names_it =
            |(_, message): &(_, String)| message.contains("no new pod of Deployment shop/web is Ready");
        assert_eq!(warnings.iter().any(names_it), !can_move, "{warnings:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_scale_in_that_is_seen_before_its_hooks_event_drops_no_protection() {
    let mut scene = Scene::running(web(3).with(|web| web.behaviour.starts_in = minutes(2)));
    scene.request(&scene.first);
    scene.run_to_first_removal().await;
    scene.courier = Box::new(|_| vec![seconds(14)]);
    scene.scale_in();
    assert_eq!(scene.fewest_ready("web").await, 2);
}
