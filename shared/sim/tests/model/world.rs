use offramp_core::{
    InstanceId,
    aws::{InstanceState, TargetState},
    kubernetes::{NodePool, Refusal, node_changes::EXCLUDE_LABEL},
    minutes, seconds,
};
use offramp_engine::{Cluster, Eviction};
use offramp_sim::{
    World,
    account::{Interruption, ScalingGroup},
    cluster::{CALL_LIMIT, Startup, Way, Workload},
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
    let id = world.add_node_pool(NodePool { name: "pool".into(), ..NodePool::default() }, 1).remove(0);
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

#[tokio::test(start_paused = true)]
async fn a_local_volume_ties_its_pod_to_one_machine_and_is_lost_with_it() {
    let mut world = without_offramp();
    let id = world.add_group(ScalingGroup::attached("workers", "demo", 2)).remove(0);
    world.add_workload(Workload::local_stateful_set("shop", "db", 1), &[&id]);
    world.account.edit(|account| account.terminate_instance(&id)).unwrap();
    world.run_for(minutes(10)).await;
    world.cluster.read(|cluster| {
        let lost: Vec<_> = cluster.lost_volumes.iter().map(|it| (&*it.claim.name, &it.instance)).collect();
        assert_eq!(lost, [("data-db-0", &id)]);
        assert_eq!(cluster.pods().map(|pod| pod.node.clone()).collect::<Vec<_>>(), [None]);
    });
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_registers_again_keeps_both_nodes_until_it_is_terminated() {
    for name in ["a-host", "z-host"] {
        let mut world = without_offramp();
        let id = world.add_group(ScalingGroup::attached("workers", "demo", 1)).remove(0);
        world.register_again(&id, name);
        world.add_workload(Workload::deployment("shop", "web", 1), &[&id]);
        world.run_for(minutes(10)).await;
        let count = |world: &World| {
            world.cluster.read(|c| c.nodes().filter(|node| node.instance.as_ref() == Some(&id)).count())
        };
        assert_eq!((&*world.node(&id).unwrap().name, count(&world)), (name, 2));
        world.account.edit(|account| account.terminate_instance(&id)).unwrap();
        world.run_for(minutes(2)).await;
        assert_eq!((count(&world), world.cluster.read(|c| c.removals[0].way)), (0, Way::Killed));
    }
}

#[tokio::test(start_paused = true)]
async fn a_startup_taint_keeps_daemon_sets_away_until_it_is_lifted_and_devices_come_with_that() {
    let mut world = without_offramp();
    world.add_group(ScalingGroup::attached("workers", "demo", 0));
    world.add_workload(Workload::daemon_set("kube-system", "logs"), &[]);
    let resources = [("nvidia.com/gpu".into(), 1_000)].into();
    let startup =
        Startup { taint: Some("agent-not-ready".into()), resources, takes: minutes(3), ..Startup::default() };
    world.cluster.edit(|cluster| cluster.startup = startup);
    world.account.edit(|account| account.set_desired("workers", 1)).unwrap();
    for started in [false, true] {
        world.run_for(minutes(3)).await;
        world.cluster.read(|cluster| {
            let offers = cluster.nodes().next().unwrap().allocatable.contains_key("nvidia.com/gpu");
            assert_eq!((offers, cluster.pods().count()), (started, usize::from(started)));
        });
    }
}

#[tokio::test(start_paused = true)]
async fn each_run_of_a_cron_job_is_a_new_owner() {
    let mut world = without_offramp();
    world.add_group(ScalingGroup::attached("workers", "demo", 1));
    world
        .cluster
        .edit(|cluster| cluster.add_cron_job(Workload::job("shop", "tick", seconds(20)), minutes(1)));
    world.run_for(seconds(330)).await;
    let owners: Vec<_> =
        world.cluster.read(|c| c.pods().map(|pod| pod.owner.clone().unwrap().name).collect());
    assert_eq!(owners, ["tick-3", "tick-4", "tick-5", "tick-6"]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_webhook_delays_an_eviction_and_a_hanging_one_leaves_it_unanswered() {
    let hangs = Eviction::Refused(Refusal::Unanswered);
    for (takes, answer) in [(seconds(5), Eviction::Accepted), (minutes(1), hangs)] {
        let mut world = without_offramp();
        world.add_group(ScalingGroup::attached("workers", "demo", 1));
        let web = Workload::deployment("shop", "web", 1).with(|web| web.behaviour.eviction_takes = takes);
        world.add_workload(web, &[]);
        let (pod, start) = (world.cluster.read(|c| c.pods().next().cloned()).unwrap(), world.now());
        assert_eq!(world.cluster.evict(&pod).await, Ok(answer));
        assert_eq!(world.now().duration_since(start), takes.min(CALL_LIMIT));
    }
}
