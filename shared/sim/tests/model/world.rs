use offramp_core::{
    InstanceId,
    account::{InstanceState, TargetState},
    marks::EXCLUDE_LABEL,
    minutes,
    objects::NodePool,
    seconds,
};
use offramp_sim::{
    World,
    account::{Interruption, ScalingGroup},
    cluster::{Way, Workload},
};

fn without_offramp() -> World {
    let mut world = World::default();
    world.next_sweep = None;
    world.courier = Box::new(|_| Vec::new());
    world
}

/// Puts a pod on the instance, lets `leave` take the instance away, and says how the pod went.
async fn fate(mut world: World, id: &InstanceId, leave: impl FnOnce(&World)) -> Way {
    world.add_workload(Workload::deployment("shop", "web", 1), &[id]);
    leave(&world);
    world.run_for(minutes(5)).await;
    assert_eq!(world.account.read(|account| account.machines[id].instance.state), InstanceState::Terminated);
    world.cluster.read(|cluster| {
        assert!(cluster.node_of(id).is_none() && cluster.nodes().count() == 1, "{}", world.journal);
        assert!(cluster.pods().all(|pod| pod.ready), "{}", world.journal);
        cluster.removals[0].way
    })
}

#[tokio::test(start_paused = true)]
async fn pods_die_with_an_undrained_machine_and_start_on_its_replacement() {
    let mut world = without_offramp();
    let id = world.add_group(ScalingGroup::plain("workers", 1).tagged("eks:cluster-name", "demo")).remove(0);
    let reclaim = |world: &World| world.account.edit(|account| account.interrupt(&id, Interruption::Spot));
    assert_eq!(fate(world, &id, reclaim).await, Way::Killed);
}

#[tokio::test(start_paused = true)]
async fn eks_drains_its_own_nodes() {
    let mut world = without_offramp();
    let id = world.add_group(ScalingGroup::managed_by_eks("managed", "demo", 1)).remove(0);
    let terminate =
        |world: &World| world.account.edit(|account| account.terminate_member(&id, false)).unwrap();
    assert_eq!(fate(world, &id, terminate).await, Way::ByAnother);
}

#[tokio::test(start_paused = true)]
async fn karpenter_finishes_a_deleted_node() {
    let mut world = without_offramp();
    let id = world.add_node_pool(NodePool { name: "pool".into(), budgets: Vec::new() }, 1).remove(0);
    let delete = |world: &World| {
        let name = world.node(&id).unwrap().name;
        world.cluster.edit(|cluster| cluster.delete_node(&name));
    };
    assert_eq!(fate(world, &id, delete).await, Way::ByAnother);
}

#[tokio::test(start_paused = true)]
async fn an_excluded_node_leaves_the_load_balancer() {
    let mut world = without_offramp();
    let id = world.add_group(ScalingGroup::attached("workers", "demo", 1)).remove(0);
    let (arn, name) = (world.add_load_balancer("web", seconds(60)), world.node(&id).unwrap().name);
    world
        .cluster
        .edit(|c| c.edit_node(&name, |node| drop(node.labels.insert(EXCLUDE_LABEL.into(), "true".into()))));
    for state in [Some(TargetState::Healthy), Some(TargetState::Draining), None] {
        assert_eq!(world.account.read(|account| account.target_groups[&arn].state(&id)), state);
        world.run_for(seconds(40)).await;
    }
}
