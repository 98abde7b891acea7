//! A single replica gets its successor first, and is moved plainly where that cannot work.

use offramp_core::kubernetes::{Neighbours, PodsInDomain, Selector, ZONE_LABEL};

use crate::scene::*;

fn detached(scene: &Scene) -> usize {
    scene.cluster.read(|cluster| cluster.pods().filter(|pod| pod.detached.is_some()).count())
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_min_available_pins_is_moved_with_none_down_and_no_pdb_bypassed() {
    for (cause, begin) in CAUSES {
        for replicas in [1, 2] {
            let mut scene = Scene::running(web(replicas));
            scene.protect("web", replicas);
            begin(&mut scene);
            assert_eq!(scene.fewest_ready("web").await, replicas as usize, "{cause}");
            scene.finish().await;
            assert_eq!(scene.ways("web"), vec![Way::Evicted; replicas as usize], "{cause}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_pdb_that_allows_no_disruption_at_all_stays_a_blocker() {
    let mut scene = Scene::running(web(1));
    scene.add_pdb(pdb("shop", "web", None, Some(Amount::Count(0))));
    scene.scale_in();
    scene.run_for(minutes(5)).await;
    assert_eq!((scene.reasons(&scene.first), detached(&scene)), (vec![Reason::PdbNeverAllows], 0));
}

#[tokio::test(start_paused = true)]
async fn where_no_successor_can_come_the_pod_is_put_back_and_moved_plainly() {
    let obstacles: [(Change<Scene>, &str); 2] = [
        (
            |scene| scene.cluster.edit(|it| it.edit_workload(&shop("web"), |web| web.quota = Some(1))),
            "exceeded quota",
        ),
        (|scene| scene.inject(refusing("set_detached")), "may not start a new pod"),
    ];
    for (cause, begin) in CAUSES {
        for (obstacle, why) in obstacles {
            let mut scene = Scene::running(web(1));
            obstacle(&mut scene);
            begin(&mut scene);
            scene.run_to_phase(Phase::Draining).await;
            scene.run_for(seconds(45)).await;
            assert_eq!((scene.ways("web"), scene.ready("web")), (vec![Way::Evicted], 1), "{cause}: {why}");
            scene.finish().await;
            assert_eq!(scene.status().outcome, Some(Outcome::Drained));
            assert!(
                scene.entries(EntryKind::Warning).iter().any(|(_, it)| it.contains(why)),
                "{cause}: {why}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_would_fill_its_successors_zone_is_never_taken_from_its_replica_set() {
    let mut scene = Scene::of(workers(3));
    let selector = Selector::of(&offramp_sim::labels(&[("app", "web")]));
    let apart_from = vec![PodsInDomain { selector, topology_key: ZONE_LABEL.into() }];
    let neighbours = Neighbours { apart_from, ..Neighbours::default() };
    let zone = scene.node(&scene.first).unwrap().zone().unwrap().to_owned();
    scene
        .ids
        .iter()
        .for_each(|id| scene.edit_node(id, |node| _ = node.labels.insert(ZONE_LABEL.into(), zone.clone())));
    scene.put(web(1).with(|web| web.template.placement.neighbours = Some(neighbours.into())));
    scene.scale_in();
    scene.run_for(seconds(30)).await;
    assert_eq!(
        (scene.calls("set_detached"), scene.ways("web"), scene.ready("web")),
        (vec![], vec![Way::Evicted], 1)
    );
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_spot_notice_takes_the_old_pod_in_time_although_its_successor_is_slow() {
    let mut scene = Scene::running(web(1).with(|web| web.behaviour.starts_in = minutes(5)));
    scene.interrupt(&scene.first);
    scene.finish().await;
    assert_eq!((scene.ways("web"), scene.status().outcome), (vec![Way::Evicted], Some(Outcome::Drained)));
    assert_near(scene.removals("web")[0].at, START + seconds(70), seconds(3));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_retirement_leaves_one_replica_in_its_replica_set() {
    let mut scene = Scene::running(web(1).with(|web| web.behaviour.starts_in = minutes(5)));
    scene.request(&scene.first);
    scene.run_to_phase(Phase::Draining).await;
    scene.run_for(seconds(10)).await;
    assert_eq!(detached(&scene), 1);
    scene.cancel(&scene.first);
    assert_eq!(scene.fewest_ready("web").await, 1);
    assert_eq!(detached(&scene), 0);
    scene.finish().await;
}
