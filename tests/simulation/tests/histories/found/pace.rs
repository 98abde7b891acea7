//! Drains that were harsher than a workload's own rollout.

use offramp_core::annotations::HOLD_PREFIX;
use offramp_sim::cluster::Way;

use super::*;

/// All its replicas are on the first of two instances.
fn with_api(replicas: u32) -> (Simulation, InstanceId) {
    let mut sim = Simulation::default();
    let id = sim.add_group(workers()).remove(0);
    sim.add_workload(Workload::deployment("shop", "api", replicas), &vec![&id; replicas as usize]);
    (sim, id)
}

/// How many others were Ready at each eviction.
fn ready_at_evictions(world: &World) -> Vec<usize> {
    world.cluster.read(|it| {
        it.removals.iter().filter(|it| it.way == Way::Evicted).map(|it| it.ready_siblings).collect()
    })
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_was_held_up_for_long_still_keeps_the_pace() {
    let (mut sim, id) = with_api(3);
    let (node, hold) = (sim.node(&id).unwrap().name, format!("{HOLD_PREFIX}backup"));
    sim.cluster
        .edit(|it| it.edit_node(&node, |node| drop(node.annotations.insert(hold.clone(), "drain".into()))));
    sim.account.edit(|account| account.terminate_member(&id, true)).unwrap();
    sim.run_for(minutes(15)).await;
    sim.cluster.edit(|it| it.edit_node(&node, |node| drop(node.annotations.remove(&hold))));
    sim.run_for(minutes(5)).await;
    assert_eq!(ready_at_evictions(&sim), [2, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn one_failed_cordon_does_not_cost_a_single_replica_its_successor() {
    let (mut sim, id) = with_api(1);
    sim.inject(
        Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["change_node"]).lasting(seconds(10)),
    );
    sim.account.edit(|account| account.interrupt(&id, Interruption::Spot));
    sim.run_for(minutes(2)).await;
    assert_eq!(ready_at_evictions(&sim), [1]);
}

#[tokio::test(start_paused = true)]
async fn a_pdb_that_reopens_between_two_surveys_still_waits_for_the_successor_to_serve() {
    let mut sim = Simulation::default();
    let id = sim.add_group(workers()).remove(0);
    sim.add_workload(
        Workload::deployment("shop", "api", 4).with(|it| it.template.has_no_probe = true),
        &[&id; 4],
    );
    sim.add_pdb(pdb("shop", "api", None, Some(Amount::Count(1))));
    sim.account.edit(|account| account.terminate_member(&id, true)).unwrap();
    sim.run_for(minutes(5)).await;
    let times: Vec<_> = sim.cluster.read(|cluster| cluster.removals.iter().map(|it| it.at).collect());
    assert_eq!(times.len(), 4);
    assert!(times.windows(2).all(|pair| pair[1] >= pair[0] + seconds(10)), "{times:?}");
}
