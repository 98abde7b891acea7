//! Faults that seeded histories have found, each told by hand, since a seed's history changes with the engine.

mod capacity;
mod harm;
mod messages;
mod pace;
mod seeds;
mod unused_replacements;

use offramp_core::{
    Amount, CauseKind, InstanceId,
    aws::{Transition, notice::Destination, ownership::LAUNCH_HOOK},
    kubernetes::{NODE_GROUP_LABEL, ObjectName, Pod, Refusal},
    minutes,
    record::{Capacity, Cause, Outcome, Raise},
    seconds,
};
use offramp_engine::{Api, ApiErrorKind, Cluster};
use offramp_sim::{
    Journal, World,
    account::{Ending, Hook, Interruption, ScalingGroup},
    cluster::{Workload, pdb},
    world::CLUSTER,
};
use offramp_simulation::{InjectedFault, Rule, Simulation};

fn workers() -> ScalingGroup {
    ScalingGroup::attached("workers", CLUSTER, 2).limited(1, 6)
}

fn with(mut sim: Simulation, group: ScalingGroup) -> (Simulation, Vec<InstanceId>) {
    let ids = sim.add_group(group);
    sim.add_workload(Workload::deployment("shop", "web", 2), &[]);
    sim.cluster.edit(|cluster| cluster.policy.rules.budget.nodes = Amount::Count(2));
    (sim, ids)
}

fn retire(world: &World, id: &InstanceId) {
    let now = world.now();
    world.cluster.edit(|cluster| cluster.edit_retirement(id, |spec| spec.requested_at = Some(now)));
}

fn cancel(world: &World, id: &InstanceId) {
    let now = world.now();
    world.cluster.edit(|cluster| cluster.edit_retirement(id, |spec| spec.cancelled_at = Some(now)));
}

fn desired(world: &World) -> u32 {
    world.account.read(|account| account.groups["workers"].group.desired)
}

fn detached_pod(world: &World) -> Option<Pod> {
    world.cluster.read(|cluster| cluster.pods().find(|pod| pod.detached.is_some()).cloned())
}

/// Asks for the retirement, and returns the instance that is launched for it.
async fn replacement_of(sim: &mut Simulation, id: &InstanceId) -> InstanceId {
    retire(sim, id);
    let newest = |world: &World| world.account.read(|account| account.machines.keys().nth(2).cloned());
    assert!(sim.run_until(minutes(2), |world| newest(world).is_some()).await);
    newest(sim).expect("an instance was launched")
}

async fn ends_at_its_old_size(mut sim: Simulation) {
    sim.settle().await;
    sim.assert_safe();
    assert_eq!(desired(&sim), 2);
}

fn refuse_evictions(sim: &Simulation, refuses: bool) {
    let (web, refusal) = (ObjectName::new("shop", "web"), refuses.then(|| Refusal::Webhook("no".into())));
    sim.cluster.edit(|cluster| cluster.edit_workload(&web, |web| web.behaviour.refusal = refusal));
}

/// Cancels a retirement whose replacement has joined, and returns that replacement.
async fn leave_unused_replacement(sim: &mut Simulation, id: &InstanceId) -> InstanceId {
    refuse_evictions(sim, true);
    let new = replacement_of(sim, id).await;
    sim.run_for(minutes(2)).await;
    cancel(sim, id);
    let is_surplus =
        |world: &World| world.retirement(&new).is_some_and(|record| record.status.has(CauseKind::Surplus));
    assert!(sim.run_until(minutes(2), is_surplus).await);
    new
}

/// A PDB that no successor opens.
fn forbid_evictions(sim: &mut Simulation, name: &str) {
    sim.add_pdb(pdb("shop", name, None, Some(Amount::Count(0))));
}

fn failing(calls: &[&'static str]) -> Rule {
    Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(calls)
}
