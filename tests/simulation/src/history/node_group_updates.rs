//! A managed node group that a Roll has EKS update, in a storm and as a story.

use fastrand::Rng;
use offramp_core::{
    Amount, InstanceId,
    kubernetes::ObjectName,
    minutes,
    roll::{Roll, RollPhase},
    seconds,
};
use offramp_sim::{
    World,
    account::ScalingGroup,
    cluster::{Workload, pdb},
    world::CLUSTER,
};

use super::stage::{SHOP, one_in, short_limits};
use crate::Simulation;

const NODE_GROUP: &str = "general";
const ROLL: &str = "update";

/// Adds the group, one version behind the cluster, with replicas that a PDB pins.
fn add_group(world: &mut World, size: u32, replicas: u32) -> Vec<InstanceId> {
    world.scope.node_group_updates = true;
    let ids = world.add_group(ScalingGroup::managed_by_eks(NODE_GROUP, CLUSTER, size));
    let on = Vec::from_iter(ids.iter().cycle().take(replicas as usize));
    world.add_workload(Workload::deployment(SHOP, "ledger", replicas), &on);
    world.add_pdb(pdb(SHOP, "ledger", Some(Amount::Count(replicas)), None));
    world.account.edit(|account| account.upgrade_cluster("1.34"));
    ids
}

fn ask_for_roll(world: &World) {
    world.cluster.edit(|cluster| cluster.edit_roll(ROLL, |spec| spec.group = NODE_GROUP.into()));
}

/// The storm then strikes its instances and its Roll like any others.
pub(super) fn set_up(world: &mut World, random: &mut Rng) {
    add_group(world, random.u32(1..=3), random.u32(1..=3));
    world.account.edit(|account| {
        (account.eks.patience, account.eks.pause) =
            (minutes(random.i64(3..=15)), seconds(random.i64(5..=60)));
        account.eks.keeps_failed_versions = random.bool();
    });
    ask_for_roll(world);
    if one_in(random, 8) {
        world.cluster.edit(|cluster| cluster.edit_roll(ROLL, |spec| spec.paused = true));
    }
}

/// People give up on an update that its check still holds.
pub(super) async fn clear_up(simulation: &mut Simulation) {
    simulation.run_for(minutes(3)).await;
    let is_managed =
        |roll: &Roll| simulation.account.read(|it| it.behind_node_group(&roll.spec.group).is_some());
    let rolls = simulation.cluster.read(|cluster| Vec::from_iter(cluster.rolls().cloned()));
    for roll in rolls.iter().filter(|roll| is_managed(roll) && roll.spec.to.is_none() && !roll.is_finished())
    {
        if roll.status.update.as_ref().is_none_or(|update| update.id.is_none()) {
            simulation.cluster.edit(|cluster| cluster.edit_roll(&roll.name, |spec| spec.aborted = true));
        }
    }
}

/// Whatever the fault, EKS starts one update, and the Roll succeeds with the replica serving throughout.
pub(super) async fn tell(mut simulation: Simulation) -> Simulation {
    simulation.cluster.edit(|cluster| cluster.policy = short_limits());
    add_group(&mut simulation, 2, 1);
    ask_for_roll(&simulation);
    let mut fewest = 1;
    let ended = |world: &World| {
        let ledger = ObjectName::new(SHOP, "ledger");
        fewest = fewest.min(world.cluster.read(|cluster| cluster.ready_replicas(&ledger)));
        world.cluster.read(|cluster| cluster.rolls().all(Roll::is_finished)) && world.is_idle()
    };
    simulation.run_until(minutes(60), ended).await;
    let phase = simulation.cluster.read(|cluster| cluster.rolls().next().map(|roll| roll.status.phase));
    let end = (phase, simulation.account.read(|account| account.eks.updates.len()), fewest);
    simulation.require_end(
        (end != (Some(RollPhase::Succeeded), 1, 1))
            .then(|| format!("the phase, updates and replicas are {end:?}")),
    );
    simulation
}
