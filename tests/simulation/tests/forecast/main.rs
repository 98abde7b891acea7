//! What `offramp retire` and `explain` predict, against what the engine then does.

mod histories;

use std::collections::BTreeMap;

use fastrand::Rng;
use offramp_core::{
    CauseKind, InstanceId, Labels,
    aws::ownership::MANAGED_TAG,
    fleet::Inventory,
    kubernetes::NodePool,
    minutes,
    policy::{Policy, Strategy},
    pool::Departure,
    retire::{Forecast, forecast},
    seconds,
};
use offramp_engine::{Cloud, Members};
use offramp_sim::{
    Journal, World,
    account::{ScalingGroup, ZONES},
    cluster::Workload,
    labels,
    world::{CLUSTER, block_on},
};
use offramp_simulation::Simulation;
use serde_json::json;

const NAME: &str = "target";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Group,
    ManagedNodeGroup,
    Karpenter,
    Nobody,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Override {
    None,
    ByName,
    ByTag,
}

/// An override reverses the settings that the forecast depends on.
#[cfg(test)]
fn policy(selector: Override, random: &mut Rng) -> Policy {
    let replace = |surges: bool, terminates: bool| {
        let strategy = if surges { Strategy::ReplaceFirst } else { Strategy::DrainFirst };
        json!({"strategy": strategy, "terminateUngrouped": terminates})
    };
    let (surges, terminates) = (random.bool(), random.bool());
    let overrides = match selector {
        Override::None => json!([]),
        Override::ByName => json!([{"groups": [NAME], "replace": replace(!surges, !terminates)}]),
        Override::ByTag => json!([{"tags": {"team": "data"}, "replace": replace(!surges, !terminates)}]),
    };
    Policy::from_spec(&json!({"replace": replace(surges, terminates), "overrides": overrides})).unwrap()
}

/// Returns the instance to retire.
fn build(world: &mut World, owner: Owner, has_room: bool, random: &mut Rng) -> InstanceId {
    world.add_group(ScalingGroup::attached("spare", CLUSTER, 1));
    let max = 2 + u32::from(has_room);
    let id = match owner {
        Owner::Group => world
            .add_group(ScalingGroup::attached(NAME, CLUSTER, 2).limited(1, max).tagged("team", "data"))
            .remove(0),
        Owner::ManagedNodeGroup => world
            .add_group(ScalingGroup::managed_by_eks(NAME, CLUSTER, 2).limited(1, max).tagged("team", "data"))
            .remove(0),
        Owner::Karpenter => {
            world.add_node_pool(NodePool { name: NAME.into(), ..NodePool::default() }, 2).remove(0)
        }
        Owner::Nobody => world.account.edit(|account| {
            let tags: Labels =
                labels(&[(MANAGED_TAG, CLUSTER), ("aws:eks:cluster-name", CLUSTER), ("team", "data")]);
            let id = account.unused_id();
            account.add_instance(&id, ZONES[0], tags).joins = true;
            id
        }),
    };
    world.sync();
    world.add_workload(Workload::deployment("shop", "web", random.u32(1..=3)), &[&id]);
    id
}

async fn inventory(world: &World) -> Inventory {
    let (ids, names): (Vec<_>, Vec<_>) =
        world.account.read(|it| (it.machines.keys().cloned().collect(), it.groups.keys().cloned().collect()));
    let (instances, groups) =
        (world.account.instances(&ids).await, world.account.groups(&names, Members::With).await);
    let mut inventory = Inventory {
        instances: instances.into_iter().flatten().map(|it| (it.id.clone(), it)).collect(),
        groups: groups.into_iter().flatten().map(|it| (it.name.clone(), it)).collect(),
        nodes: Vec::new(),
    };
    inventory.set_nodes(world.cluster.read(|cluster| cluster.nodes().cloned().collect()));
    inventory
}

async fn predict(world: &World, id: &InstanceId) -> Forecast {
    let policy = world.cluster.read(|cluster| cluster.policy.clone());
    forecast(&inventory(world).await.machines(&world.scope, &policy)[id], CauseKind::Manual, world.now())
}

/// By the calls in a journal.
fn departure_of(journal: &str, id: &InstanceId, node: Option<&str>) -> Option<Departure> {
    let calls = [
        (format!("terminate_member {id} decrement=true"), Departure::Member { decrement: true }),
        (format!("terminate_member {id} decrement=false"), Departure::Member { decrement: false }),
        (format!("delete_node {}", node.unwrap_or("-")), Departure::DeleteNode),
        (format!("terminate_instance {id}"), Departure::Instance),
    ];
    calls.into_iter().find_map(|(call, departure)| journal.contains(&call).then_some(departure))
}

/// Returns the forecast, and what then happened as far as one retirement shows it.
#[cfg(test)]
async fn retire(seed: u64, owner: Owner, selector: Override, has_room: bool) -> (Forecast, Forecast) {
    let (mut simulation, mut random) = (Simulation::new(seed, Journal::recording()), Rng::with_seed(seed));
    let policy = policy(selector, &mut random);
    simulation.cluster.edit(|cluster| cluster.policy = policy);
    let id = build(&mut simulation, owner, has_room, &mut random);
    simulation.run_for(seconds(random.i64(1..60))).await;
    let (predicted, now, node) =
        (predict(&simulation, &id).await, simulation.now(), simulation.node(&id).unwrap());
    simulation.cluster.edit(|cluster| cluster.edit_retirement(&id, |spec| spec.requested_at = Some(now)));
    let has_ended = |world: &World| world.retirement(&id).is_some_and(|record| record.status.is_finished());
    assert!(simulation.run_until(minutes(30), has_ended).await, "seed {seed} did not end");
    simulation.assert_safe();
    let called = |name| !simulation.calls(name).is_empty();
    let happened = Forecast {
        surges: called("resize") || called("launch"),
        depends_on_room: false,
        drains: called("evict"),
        departure: departure_of(&simulation.journal.to_string(), &id, Some(&node.name)),
    };
    (predicted, happened)
}

/// The same world twice, with its group at its maximum and below it, shows whether the surge depends on room.
#[cfg(test)]
fn compare(seed: u64, owner: Owner, selector: Override) -> [Forecast; 2] {
    let runs = [false, true].map(|has_room| block_on(retire(seed, owner, selector, has_room)).unwrap());
    let depends_on_room = runs[0].1.surges != runs[1].1.surges;
    runs.map(|(predicted, happened)| {
        assert_eq!(
            Forecast { depends_on_room, ..happened },
            predicted,
            "seed {seed}, {owner:?}, {selector:?}"
        );
        predicted
    })
}

#[test]
fn an_undisturbed_retirement_goes_as_forecast() {
    let (mut seeds, mut compared) = (0.., BTreeMap::<_, Vec<_>>::new());
    for owner in [Owner::Group, Owner::ManagedNodeGroup, Owner::Karpenter, Owner::Nobody] {
        for selector in [Override::None, Override::ByName, Override::ByTag] {
            for seed in seeds.by_ref().take(6) {
                compared.entry(owner).or_default().extend(compare(seed, owner, selector));
            }
        }
    }
    assert!(compared[&Owner::ManagedNodeGroup].iter().any(|forecast| forecast.depends_on_room));
    for (owner, departure) in [
        (Owner::Group, Some(Departure::Member { decrement: true })),
        (Owner::Group, Some(Departure::Member { decrement: false })),
        (Owner::ManagedNodeGroup, Some(Departure::Member { decrement: true })),
        (Owner::ManagedNodeGroup, Some(Departure::Member { decrement: false })),
        (Owner::Karpenter, Some(Departure::DeleteNode)),
        (Owner::Nobody, Some(Departure::Instance)),
        (Owner::Nobody, None),
    ] {
        let times = compared[&owner].iter().filter(|forecast| forecast.departure == departure).count();
        assert!(times >= 4, "{owner:?} ended with {departure:?} only {times} times");
    }
}
