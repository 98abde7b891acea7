//! Many drains at once, and an API server that is slow to answer.

use crate::scene::*;

/// A batch of nodes with ten pods each, all interrupted at once.
fn interrupted(nodes: u32) -> Scene {
    let mut scene = Scene::of(workers(nodes).limited(1, nodes));
    for (index, id) in scene.ids.clone().iter().enumerate() {
        scene.add_workload(unpaced(Workload::deployment("shop", &format!("app{index}"), 10)), &[id]);
    }
    scene.trust_ready_pods();
    scene.ids.iter().for_each(|id| scene.interrupt(id));
    scene
}

fn told_of_evictions(scene: &Scene) -> usize {
    scene.cluster.read(|cluster| cluster.events.iter().filter(|event| event.reason == "Evicted").count())
}

#[tokio::test(start_paused = true)]
async fn the_nodes_of_a_batch_take_turns_at_a_bounded_number_of_evictions() {
    let mut scene = interrupted(10);
    scene.inject(Rule::new(InjectedFault::Slow(seconds(1))).calls(&["evict"]));
    scene.run_for(SignedDuration::from_millis(900)).await;
    assert_eq!(scene.calls("evict").len(), 12);
    scene.run_for(seconds(1)).await;
    let calls = scene.calls("evict");
    let has_begun = |index| calls.iter().any(|call| call.subject.starts_with(&format!("app{index}-")));
    assert!((0..10).all(has_begun), "{calls:?}");
    scene.run_for(seconds(10)).await;
    assert_eq!(scene.calls("evict").len(), 100, "each pod is evicted once");
}

#[tokio::test(start_paused = true)]
async fn evictions_that_are_in_flight_when_intake_runs_out_of_time_are_not_sent_again() {
    let mut scene = interrupted(10);
    scene.inject(Rule::new(InjectedFault::Slow(SignedDuration::from_millis(1_400))).calls(&["evict"]));
    scene.run_for(seconds(30)).await;
    assert_eq!(scene.calls("evict").len(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_has_its_process_to_itself_gets_more_evictions_at_once() {
    let mut scene = Scene::running(unpaced(web(40)));
    scene.trust_ready_pods();
    scene.inject(Rule::new(InjectedFault::Slow(seconds(1))).calls(&["evict"]));
    scene.scale_in();
    scene.run_for(SignedDuration::from_millis(900)).await;
    assert_eq!(scene.calls("evict").len(), 32);
}

#[tokio::test(start_paused = true)]
async fn evictions_that_hang_on_one_node_do_not_hold_up_another() {
    let mut scene = Scene::of(workers(2));
    let ids = scene.ids.clone();
    scene.add_workload(unpaced(Workload::deployment("shop", "guarded", 24)), &[&ids[0]]);
    scene.add_workload(unpaced(web(1)), &[&ids[1]]);
    scene.trust_ready_pods();
    scene.inject(Rule::new(InjectedFault::Slow(seconds(10))).calls(&["evict"]).times(12));
    scene.inject(Rule::new(InjectedFault::Slow(seconds(1))).calls(&["retirement"]).about(&ids[1]).times(1));
    ids.iter().for_each(|id| scene.interrupt(id));
    scene.run_for(seconds(3)).await;
    assert_eq!(scene.ways("web"), [Way::Evicted]);
}

#[tokio::test(start_paused = true)]
async fn only_a_storm_drops_its_routine_events() {
    for (nodes, is_storm) in [(4, false), (10, true)] {
        let mut scene = interrupted(nodes);
        scene.inject(Rule::new(InjectedFault::Slow(seconds(1))).calls(&["store_retirement"]));
        scene.run_for(seconds(12)).await;
        assert!(scene.calls("evict").len() >= 10 * nodes as usize);
        assert_eq!(told_of_evictions(&scene) == 0, is_storm);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_drain_learns_of_a_storm_from_the_other_nodes() {
    for (earlier, is_storm) in [(5, false), (25, true)] {
        let mut scene = Scene::of(workers(40).limited(1, 40));
        let ids = scene.ids.clone();
        let hosts = Vec::from_iter(&ids[28..]);
        scene.add_workload(Workload::deployment("shop", "web", 12), &hosts);
        scene.trust_ready_pods();
        ids[..earlier].iter().for_each(|id| scene.interrupt(id));
        scene.run_for(seconds(20)).await;
        scene.interrupt(hosts[0]);
        scene.run_for(seconds(5)).await;
        let peers = Vec::from_iter(hosts[1..].iter().map(|id| scene.node_name(id)));
        assert_eq!(scene.ways("web"), [Way::Evicted]);
        assert_eq!(scene.calls("node").iter().any(|call| peers.contains(&call.subject)), !is_storm);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_is_answered_without_delay_however_slow_the_api_server() {
    let mut scene = Scene::running(web(2));
    scene.inject(Rule::new(InjectedFault::Slow(seconds(1))).calls(&["store_retirement", "cached_pods_on"]));
    scene.scale_in();
    let name = scene.node_name(&scene.first);
    assert!(scene.run_until(minutes(2), |world| world.cluster.read(|c| c.pods_on(&name).count() == 0)).await);
    let stopped_at = scene.now();
    scene.run_for(minutes(1)).await;
    assert_near(scene.answer().1, stopped_at, seconds(4));
}

#[tokio::test(start_paused = true)]
async fn a_slow_look_at_the_workloads_is_waited_for_and_not_made_again() {
    let mut scene = Scene::running(web(4));
    scene.inject(Rule::new(InjectedFault::Slow(seconds(8))).calls(&["pods_of"]));
    scene.interrupt(&scene.first);
    scene.run_for(seconds(15)).await;
    assert!(!scene.ways("web").is_empty());
}

#[tokio::test(start_paused = true)]
async fn pods_that_have_no_time_left_go_without_a_look_at_their_replicas() {
    let mut scene = Scene::running(web(4));
    scene.courier = Box::new(|_| vec![seconds(75)]);
    scene.interrupt(&scene.first);
    scene.run_for(seconds(77)).await;
    assert_eq!((scene.ways("web").len(), scene.calls("pods_of").len()), (4, 0));
}
