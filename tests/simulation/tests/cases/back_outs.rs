//! Backing out always works, and fast.

use offramp_core::policy::pause::PauseSpec;

use crate::scene::*;

/// One node, whose replacement will crash its pods.
fn doomed(workload: Workload) -> Scene {
    let mut scene = Scene::of(workers(1));
    scene.put(workload);
    scene.spoil_image("CrashLoopBackOff");
    scene
}

fn database(replicas: u32) -> Workload {
    Workload::new("StatefulSet", "shop", "web", replicas)
}

async fn run_to_crash_loop(scene: &mut Scene) {
    let crashes =
        |world: &World| world.cluster.read(|it| it.pods().any(|pod| pod.failure_reason().is_some()));
    assert!(scene.run_until(minutes(20), crashes).await);
}

async fn assert_back_in_two_minutes(scene: &mut Scene, replicas: usize) {
    let home = Some(scene.node_name(&scene.first));
    let is_back = |world: &World| {
        let is_home = |pod: &&Pod| pod.is_up() && pod.node == home && pod.labels["app"] == "web";
        world.cluster.read(|cluster| cluster.pods().filter(is_home).count() == replicas)
    };
    assert!(scene.run_until(minutes(2), is_back).await);
}

#[tokio::test(start_paused = true)]
async fn no_pause_gate_hold_or_budget_delays_a_back_out() {
    let obstacles: [Change<Scene>; 6] = [
        |_| {},
        |scene| scene.set_policy(json!({"paused": true})),
        |scene| scene.pause("incident", PauseSpec::default()),
        |scene| scene.set_policy(json!({"gates": [{"name": "errors", "cloudWatchAlarm": "missing"}]})),
        |scene| scene.set_policy(json!({"budget": {"nodes": 0}})),
        |scene| scene.annotate(&scene.first, "hold.offramp/backup"),
    ];
    for obstacle in obstacles {
        for replicas in [1, 3] {
            let mut scene = doomed(database(replicas));
            scene.request(&scene.first);
            scene.run_to_first_removal().await;
            obstacle(&mut scene);
            run_to_crash_loop(&mut scene).await;
            assert_back_in_two_minutes(&mut scene, replicas as usize).await;
            scene.finish().await;
            assert_eq!((scene.status().outcome, scene.size()), (Some(Outcome::GaveUp), (1, 2)));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_that_protects_a_pod_strands_it_on_the_bad_node() {
    let protections: [Change<Scene>; 5] = [
        |scene| scene.protect("web", 3),
        |scene| {
            scene.protect("web", 1);
            scene.add_pdb(offramp_core::kubernetes::Pdb {
                name: shop("too"),
                ..pdb("shop", "web", None, None)
            });
        },
        |scene| {
            let protect =
                |web: &mut Workload| web.template.do_not_disrupt = Some("offramp/do-not-disrupt".into());
            scene.cluster.edit(|cluster| cluster.edit_workload(&shop("web"), protect));
        },
        |scene| {
            let wait = |web: &mut Workload| web.template.action = Some("WaitForCompletion".into());
            scene.cluster.edit(|cluster| cluster.edit_workload(&shop("web"), wait));
        },
        |scene| {
            let critical = |web: &mut Workload| web.template.priority = 2_000_000_000;
            scene.cluster.edit(|cluster| cluster.edit_workload(&shop("web"), critical));
        },
    ];
    for protect in protections {
        let mut scene = doomed(database(3));
        scene.request(&scene.first);
        scene.run_to_first_removal().await;
        protect(&mut scene);
        run_to_crash_loop(&mut scene).await;
        assert_back_in_two_minutes(&mut scene, 3).await;
        scene.finish().await;
        assert_eq!(scene.size(), (1, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancel_frees_the_failing_pods_too_and_spares_one_that_serves_and_is_protected() {
    let mut scene = doomed(database(3));
    scene.spoil_image("ImagePullBackOff");
    scene.request(&scene.first);
    scene.run_to_first_removal().await;
    scene.protect("web", 3);
    run_to_crash_loop(&mut scene).await;
    let bad = scene.replacement();
    // As an agent would, it runs where other pods do not.
    let agent = Workload::daemon_set("shop", "agent")
        .with(|it| it.template.do_not_disrupt = Some("offramp/do-not-disrupt".into()));
    scene.add_workload(agent, &[]);
    scene.cancel(&scene.first);
    assert_back_in_two_minutes(&mut scene, 3).await;
    scene.run_for(minutes(10)).await;
    assert!(scene.is_up(&bad), "it went although its agent asks it to stay");
}

#[tokio::test(start_paused = true)]
async fn a_group_that_someone_has_set_back_is_not_lowered_again() {
    let endings: [Change<Scene>; 2] = [|_| {}, |scene| scene.cancel(&scene.first)];
    for end in endings {
        let mut scene = Scene::of(workers(3).limited(1, 6));
        scene.put(web(3).with(|web| web.behaviour.starts_in = minutes(2)));
        scene.request(&scene.first);
        scene.run_to_first_removal().await;
        let spared = [scene.first.clone(), scene.replacement()];
        scene.account.edit(|account| {
            for id in &spared {
                account.machines.get_mut(id).unwrap().membership.as_mut().unwrap().protected = true;
            }
            account.set_desired(GROUP, 3).unwrap();
        });
        scene.run_for(seconds(30)).await;
        end(&mut scene);
        scene.finish().await;
        assert_eq!((scene.size(), scene.ready("web")), ((3, 6), 3));
        assert!(scene.was_told("someone else has scaled group workers down to 3"));
    }
}

#[tokio::test(start_paused = true)]
async fn people_hear_once_of_a_pod_that_may_not_be_put_back() {
    let mut scene = doomed(web(1));
    scene.request(&scene.first);
    scene.inject(refusing("set_detached").skip(1));
    scene.run_for(minutes(30)).await;
    let told = scene.told(NotificationKind::Finding);
    assert_eq!(
        told.iter().filter(|it| it.contains("putting it back in its ReplicaSet was refused")).count(),
        1
    );
    scene.finish().await;
    assert_eq!((scene.ready("web"), scene.is_unchanged(&scene.first)), (1, true));
}
