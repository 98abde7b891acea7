//! Karpenter's nodes, where Offramp may create no NodeClaim.

use offramp_core::kubernetes::NodePool;

use crate::scene::*;

const MARK: &str = "karpenter.sh/do-not-disrupt";

fn in_pool(pool: NodePool, size: usize) -> Scene {
    let mut scene = Scene::of(workers(0));
    scene.ids = scene.add_node_pool(NodePool { name: "pool".into(), ..pool }, size);
    scene.first = scene.ids[0].clone();
    scene.put(web(1).with(|web| web.behaviour.starts_in = minutes(2)));
    scene.request(&scene.first);
    scene
}

fn full_pools() -> [NodePool; 2] {
    [
        NodePool { replicas: Some(1), ..NodePool::default() },
        NodePool { headroom: [("cpu".into(), 0)].into(), ..NodePool::default() },
    ]
}

#[tokio::test(start_paused = true)]
async fn karpenter_is_kept_off_a_node_for_as_long_as_it_may_be_needed_again() {
    for is_cancelled in [false, true] {
        let mut scene = in_pool(NodePool::default(), 2);
        scene.run_to_first_removal().await;
        assert_eq!(scene.node(&scene.first).unwrap().annotations[MARK], "true");
        if is_cancelled {
            scene.cancel(&scene.first);
        }
        scene.finish().await;
        assert_eq!(scene.is_up(&scene.first), is_cancelled);
        assert!(scene.node(&scene.first).is_none_or(|node| !node.annotations.contains_key(MARK)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_pool_loses_no_pod_that_has_nowhere_to_go() {
    for pool in full_pools() {
        let mut scene = in_pool(pool, 1);
        scene.run_for(minutes(30)).await;
        assert_eq!((scene.reasons(&scene.first), scene.ways("web")), (vec![Reason::NoRoom], vec![]));
        assert!(scene.was_told("NodePool pool"));
    }
}

#[tokio::test(start_paused = true)]
async fn under_drain_first_a_full_pools_node_is_deleted_before_its_pods_are_waited_for() {
    for pool in full_pools() {
        let mut scene = in_pool(pool, 1);
        scene.set_policy(json!({"replace": {"strategy": "DrainFirst"}}));
        scene.run_to_phase(Phase::Terminating).await;
        assert_eq!((scene.ready("web"), scene.calls("delete_node").len()), (0, 1));
        assert!(scene.now() < START + minutes(5));
    }
}

#[tokio::test(start_paused = true)]
async fn a_skipped_pod_that_holds_up_karpenters_own_drain_is_named_and_not_waited_for_for_ever() {
    let mut scene = in_pool(NodePool::default(), 2);
    scene.start_pod("agent", "agent", |pod| pod.action = Some("Skip".into()));
    scene.protect("agent", 1);
    scene.run_to_phase(Phase::Terminating).await;
    scene.run_for(minutes(1)).await;
    assert!(scene.status().message.contains("skipped pod shop/agent"), "{}", scene.status().message);
    scene.run_to(&scene.first.clone(), minutes(35), RetirementStatus::is_finished).await;
}

#[tokio::test(start_paused = true)]
async fn a_group_and_a_node_pool_of_one_name_share_no_budget() {
    let mut scene = Scene::pinned();
    let in_pool = scene.add_node_pool(NodePool { name: GROUP.into(), ..NodePool::default() }, 2);
    scene.set_policy(
        json!({"budget": {"nodes": 4}, "overrides": [{"groups": [GROUP], "budget": {"nodes": 1}}]}),
    );
    scene.ids[..2].iter().for_each(|id| scene.request(id));
    scene.run_for(minutes(3)).await;
    scene.request(&in_pool[0]);
    scene.run_for(minutes(3)).await;
    assert_eq!((scene.reasons(&scene.ids[1]), scene.is_up(&in_pool[0])), (vec![Reason::BudgetFull], false));
}
