//! Evictions and deletions that get no answer, as behind an admission webhook that hangs.

use crate::scene::*;

/// One pod whose eviction hangs, and eight quick replicas that may go one at a time.
fn hanging() -> Scene {
    let mut scene = Scene::running(
        plain(Workload::deployment("shop", "audited", 1))
            .with(|app| app.behaviour.eviction_takes = seconds(30)),
    );
    scene.put(web(8).with(|web| web.behaviour.starts_in = SignedDuration::from_millis(500)));
    scene.add_pdb(pdb("shop", "web", None, Some(Amount::Count(1))));
    scene.trust_ready_pods();
    scene
}

#[tokio::test(start_paused = true)]
async fn a_hanging_eviction_does_not_slow_its_neighbours() {
    let causes: [Change<Scene>; 3] = [
        |scene| scene.interrupt(&scene.first),
        |scene| scene.scale_in(),
        |scene| scene.request(&scene.first),
    ];
    for cause in causes {
        let mut scene = hanging();
        cause(&mut scene);
        scene.run_to_first_removal().await;
        scene.run_for(seconds(10)).await;
        assert_eq!(scene.ways("web"), [Way::Evicted; 8]);
        scene.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_whose_eviction_hangs_gets_its_last_call_in_time() {
    for delay in [0, 40, 70, 100] {
        let mut scene = hanging();
        scene.courier = Box::new(move |_| vec![seconds(delay)]);
        scene.interrupt(&scene.first);
        scene.run_for(minutes(3)).await;
        let removal = scene.removals("audited").remove(0);
        assert!(
            matches!(removal.way, Way::Deleted(grace) if removal.at + grace <= START + minutes(2)),
            "{delay}: {removal:?}"
        );
        scene.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_hanging_eviction_is_named_and_a_choice_gives_up_on_it() {
    let mut scene = hanging();
    scene.set_policy(json!({"drain": {"giveUpAfter": "10m"}}));
    scene.request(&scene.first);
    scene.run_to_first_removal().await;
    scene.run_for(minutes(5)).await;
    scene.run_to(&scene.first.clone(), minutes(1), |it| it.is_blocked_by(Reason::EvictionUnanswered)).await;
    assert_eq!(scene.reasons(&scene.first).len(), 1);
    scene.run_for(minutes(15)).await;
    assert!(scene.is_unchanged(&scene.first) && scene.ways("audited").is_empty());
    assert!(scene.status().outcome == Some(Outcome::GaveUp) && scene.was_told("shop/audited-"));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_hanging_deletion_costs_no_other_pod_its_last_call() {
    let mut scene = hanging();
    scene
        .cluster
        .edit(|c| c.edit_workload(&shop("audited"), |app| app.behaviour.deletion_takes = seconds(30)));
    scene.put(plain(Workload::deployment("shop", "api", 3)).with(|api| api.template.grace = seconds(25)));
    scene.protect("api", 3);
    let pod = scene.pod_of("audited");
    scene.interrupt(&scene.first);
    scene.run_for(minutes(3)).await;
    assert_eq!(scene.ways("api"), [Way::Deleted(seconds(25)); 3]);
    assert_eq!(scene.ways("audited"), [Way::Killed]);
    scene.finish().await;
    scene.assert_harm(Outcome::Undrained, &pod);
}

#[tokio::test(start_paused = true)]
async fn a_slow_webhook_that_allows_in_the_end_gives_a_clean_drain() {
    let mut scene = Scene::running(web(3).with(|web| web.behaviour.eviction_takes = seconds(8)));
    scene.scale_in();
    scene.run_for(minutes(2)).await;
    assert_eq!((scene.ways("web"), scene.answer().0), (vec![Way::Evicted; 3], HookResult::Continue));
    scene.finish().await;
    assert_eq!(scene.status().outcome, Some(Outcome::Drained));
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_turns_ready_while_its_eviction_is_in_flight_outlasts_no_other() {
    let mut scene = Scene::of(workers(1));
    scene.set_policy(json!({"replace": {"strategy": "DrainFirst"}}));
    scene.put(
        web(2).with(|it| (it.behaviour.starts_in, it.behaviour.eviction_takes) = (seconds(4), seconds(9))),
    );
    scene.run_for(seconds(10)).await;
    let pod = scene.pod_of("web");
    scene.cluster.edit(|cluster| cluster.remove_pod(&pod, seconds(0), Way::Evicted));
    scene.schedule_retirement(DAY * 14);
    for _ in 0..60 {
        scene.run_for(seconds(1)).await;
        assert!(scene.ready("web") >= 1);
    }
    assert_eq!(scene.ways("web").len(), 2);
}
