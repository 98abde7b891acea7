//! What a node's pods would lose with it, and what they would not.

use crate::scene::*;

fn writing(kind: &str) -> Workload {
    Workload::new(kind, "shop", "web", 1).with(|it| it.template.host_paths = vec!["/mnt/ledger".into()])
}

/// A pod with a generic ephemeral volume on the node's own disk.
fn with_scratch_disk() -> Scene {
    let mut scene = Scene::running(web(1));
    let (pod, node) = (scene.pod_of("web"), scene.node_name(&scene.first));
    let claim = format!("{}-scratch", pod.name);
    scene.cluster.edit(|cluster| {
        cluster.edit_pod(&pod, |it| {
            (it.pod.claims, it.pod.ephemeral_claims) = (vec![claim.clone()], vec![claim.clone()])
        });
        cluster.add_local_volume(shop(&claim), &node);
    });
    scene.sync();
    scene
}

#[tokio::test(start_paused = true)]
async fn a_stateful_sets_directory_keeps_its_node_and_costs_no_launch() {
    let causes: [Change<Scene>; 3] = [
        |scene| scene.request(&scene.first),
        |scene| scene.schedule_retirement(DAY * 14),
        |scene| scene.publish_and_roll(),
    ];
    for cause in causes {
        let mut scene = Scene::of(workers(1));
        scene.put(writing("StatefulSet"));
        cause(&mut scene);
        scene.run_for(minutes(180)).await;
        assert_eq!((scene.ways("web"), scene.launches()), (vec![], 0));
        assert!(scene.was_told("the only copy of the data in shop/web-0:/mnt/ledger"));
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn a_directory_that_a_deadline_takes_is_named() {
    let causes: [Change<Scene>; 2] = [|scene| scene.scale_in(), |scene| scene.interrupt(&scene.first)];
    for cause in causes {
        let mut scene = Scene::running(writing("StatefulSet"));
        cause(&mut scene);
        scene.finish().await;
        scene.assert_harm(Outcome::Forced, &"shop/web-0:/mnt/ledger");
    }
}

#[tokio::test(start_paused = true)]
async fn a_deployments_directory_a_discarded_one_and_an_ephemeral_volume_hold_nothing() {
    let discarding = || {
        let scene = Scene::running(writing("StatefulSet"));
        scene.set_policy(json!({"drain": {"localVolumes": "Discard"}}));
        scene
    };
    let scenes: [fn() -> Scene; 3] =
        [|| Scene::running(writing("Deployment")), discarding, with_scratch_disk];
    let causes: [Change<Scene>; 2] = [|scene| scene.request(&scene.first), |scene| scene.scale_in()];
    for (mut scene, cause) in scenes
        .iter()
        .flat_map(|scene| causes.map(|cause| (scene, cause)))
        .map(|(scene, cause)| (scene(), cause))
    {
        cause(&mut scene);
        scene.finish().await;
        assert_eq!(scene.status().outcome, Some(Outcome::Drained));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_was_given_up_for_its_pods_gets_no_more_of_them_before_the_next_try() {
    let mut scene = Scene::running(Workload::job("shop", "report", minutes(90)).with(|job| job.retries = 0));
    scene.schedule_retirement(DAY * 14);
    scene.run_for(minutes(80)).await;
    assert_eq!(scene.told(NotificationKind::GaveUp).len(), 1);
    assert!(scene.node(&scene.first).unwrap().has_taint(node_changes::NEXT_TAINT));
    scene.run_for(minutes(60)).await;
    scene.finish().await;
    assert_eq!((scene.status().outcome, scene.ways("report")), (Some(Outcome::Drained), vec![]));
}
