//! An instance that has registered again under another name, and so has two Nodes.

use crate::scene::*;

/// Names that sort before and after the old Node's, which is the private DNS name.
const NAMES: [&str; 2] = ["a-worker", "z-worker"];

/// The live Node has this name and two pods. The old one is empty, and for a while still looks Ready.
fn registered_again(name: &str, old_looks_ready: bool) -> Scene {
    let mut scene = Scene::of(workers(3));
    let old = scene.node_name(&scene.first);
    scene.cluster.edit(|cluster| cluster.register_again(&scene.first, name));
    if old_looks_ready {
        scene.cluster.edit(|cluster| {
            cluster.revive_kubelet(&old);
            cluster
                .edit_node(&old, |node| node.conditions.iter_mut().for_each(|is| is.status = "True".into()));
        });
    }
    scene.put(web(2).with(|web| web.behaviour.stops_in = seconds(20)));
    assert_eq!(scene.cluster.read(|cluster| cluster.pods_on(name).count()), 2);
    scene
}

#[tokio::test(start_paused = true)]
async fn a_hook_is_held_until_the_live_node_is_drained() {
    for (name, old_looks_ready) in NAMES.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let mut scene = registered_again(name, old_looks_ready);
        scene.next_sweep = None;
        scene.scale_in();
        scene.run_for(minutes(5)).await;
        assert_eq!(scene.ways("web"), [Way::Evicted; 2], "{name} {old_looks_ready}");
        assert!(scene.answer().1 >= scene.removals("web")[1].at + seconds(20));
        let status = scene.status();
        assert_eq!((status.outcome, status.node.as_deref()), (Some(Outcome::Drained), Some(name)));
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn spot_and_requests_drain_the_live_node() {
    let causes: [Change<Scene>; 2] =
        [|scene| scene.interrupt(&scene.first), |scene| scene.request(&scene.first)];
    for (cause, old_looks_ready) in causes.into_iter().flat_map(|cause| [(cause, false), (cause, true)]) {
        let mut scene = registered_again(NAMES[0], old_looks_ready);
        cause(&mut scene);
        scene.finish().await;
        assert_eq!((scene.ways("web"), scene.is_up(&scene.first)), (vec![Way::Evicted; 2], false));
    }
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_registers_again_in_mid_drain_has_its_new_node_drained_too() {
    let mut scene = Scene::pinned();
    scene.scale_in();
    scene.run_for(minutes(1)).await;
    scene.cluster.edit(|cluster| cluster.register_again(&scene.first, NAMES[0]));
    scene.put(Workload::deployment("shop", "api", 2));
    scene.finish().await;
    assert_eq!(scene.ways("api"), [Way::Evicted; 2]);
}

#[tokio::test(start_paused = true)]
async fn an_instance_with_a_ready_node_is_not_repaired_and_a_dead_one_is() {
    for name in NAMES {
        let mut scene = registered_again(name, false);
        scene.set_policy(json!({"repair": {"mode": "Act"}}));
        scene.run_for(minutes(40)).await;
        assert_eq!((scene.is_up(&scene.first), scene.ways("web")), (true, vec![]), "{name}");
        assert_eq!(
            (scene.summary.as_ref().unwrap().unhealthy_nodes, scene.retirement(&scene.first)),
            (0, None)
        );
        scene.kill_kubelet(&scene.first);
        scene.run_for(minutes(20)).await;
        assert!(!scene.is_up(&scene.first), "{name}");
        scene.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_old_nodes_emptiness_does_not_remove_the_instance() {
    for (name, old_looks_ready) in NAMES.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let mut scene = registered_again(name, old_looks_ready);
        scene.set_policy(json!({"empty": {"mode": "Act", "after": "0s", "minAge": "0s"}}));
        scene.run_for(minutes(30)).await;
        assert_eq!(
            (scene.is_up(&scene.first), scene.still_up(), scene.ways("web")),
            (true, 1, vec![]),
            "{name}"
        );
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn the_old_node_takes_no_place_in_the_budget() {
    for name in NAMES {
        let mut scene = registered_again(name, false);
        scene.request(&scene.ids[1]);
        scene.run_for(minutes(10)).await;
        assert!(!scene.is_up(&scene.ids[1]), "{name}");
    }
}
