//! What a sweep has to read besides the nodes, the instances and the records.

use std::collections::{BTreeMap, BTreeSet};

use super::{Inventory, Machine, Machines, Reach, other_drains::has_cordon};
use crate::{
    CauseKind, InstanceId,
    aws::{Group, InstanceStatus},
    kubernetes::annotations::RETIRE_ANNOTATION,
    policy::{LocalVolumes, Mode, signal::Signal},
    pool::{Pool, PoolId},
    record::Record,
    roll::Roll,
};

/// The optional reads of one sweep. Most are needed only for a machine that may be admitted.
#[derive(Debug)]
pub struct Needs<'a> {
    pub pods: bool,
    pub pending_pods: bool,
    pub node_pools: bool,
    pub volumes: bool,
    pub pauses: bool,
    pub zonal_shifts: bool,
    /// Whether to read the pods that hold up someone else's drain.
    pub held_pods: bool,
    pub gates: BTreeSet<Signal>,
    /// The groups to check for something else that is replacing their instances.
    pub groups: Vec<&'a Group>,
    /// The groups whose launch templates are needed: for a Roll, after a failed recovery, or to find drift.
    pub templates: Vec<&'a Group>,
    /// The NodePools whose NodeClaims are needed, for a Roll or after a failed recovery.
    pub claimed_pools: BTreeSet<String>,
    /// Those whose NodeClaims are needed only if they leave drift to Offramp.
    pub drifting_pools: BTreeSet<String>,
}

impl<'a> Needs<'a> {
    /// Whether to read EC2's instance statuses. They are read first, since they decide the rest.
    pub fn instance_statuses(machines: &Machines<'_>) -> bool {
        machines
            .values()
            .any(|it| it.rules.repair.mode != Mode::Ignore || it.rules.health.mode != Mode::Ignore)
    }

    pub fn of(
        reach: Reach,
        inventory: &'a Inventory,
        machines: &Machines<'a>,
        records: &[Record],
        rolls: &[Roll],
        statuses: Option<&BTreeMap<InstanceId, InstanceStatus>>,
    ) -> Self {
        let waiting = records.iter().filter(|record| !record.status.is_active());
        let waiting: BTreeMap<_, _> = waiting.map(|record| (&record.instance, record)).collect();
        let is_candidate = |machine: &&Machine<'a>| {
            let id = &machine.instance.id;
            waiting.get(id).is_some_and(|record| may_start_by(record, machine))
                || may_gain_a_cause(machine, rolls)
                || statuses.is_some_and(|statuses| statuses.contains_key(id))
        };
        let candidates: Vec<_> =
            machines.values().filter(|it| it.in_service()).filter(is_candidate).collect();
        let looks_for_empty =
            reach == Reach::Sweep && machines.values().any(|it| it.rules.empty.mode != Mode::Ignore);
        let at_work = rolls.iter().filter(|roll| roll.is_running() || roll.is_to_resume());
        let halted = rolls.iter().filter(|roll| roll.status.failed_image.is_some());
        let launching: BTreeSet<_> = (at_work.clone().chain(halted).map(Roll::destination))
            .chain(records.iter().filter_map(|record| record.status.failed_pool()))
            .collect();
        let minding =
            machines.values().filter(|it| reach == Reach::Sweep && it.rules.drift.mode != Mode::Ignore);
        let drifting: BTreeSet<_> = (minding.filter_map(Machine::pool))
            .filter(|pool| !matches!(pool, Pool::ManagedNodeGroup(..)))
            .map(Pool::id)
            .collect();
        let destinations = at_work.filter(|roll| roll.spec.to.is_some()).map(Roll::destination);
        let changing: BTreeSet<_> =
            candidates.iter().filter_map(|it| it.pool_id()).chain(destinations).collect();
        let groups_of = |pools: &BTreeSet<PoolId<'_>>| {
            Vec::from_iter(pools.iter().filter_map(|pool| inventory.groups.get(pool.group()?)))
        };
        let node_pools_of = |pools: &BTreeSet<PoolId<'_>>| {
            pools.iter().filter_map(|pool| pool.node_pool().map(str::to_owned)).collect()
        };
        Self {
            pods: looks_for_empty || candidates.iter().any(|machine| machine.is_ready()),
            pending_pods: looks_for_empty,
            node_pools: machines.values().any(|machine| machine.pool().and_then(Pool::node_pool).is_some()),
            volumes: candidates.iter().any(|it| it.rules.drain.local_volumes == LocalVolumes::Hold),
            pauses: !candidates.is_empty(),
            zonal_shifts: !candidates.is_empty() || has_cordon(machines),
            gates: candidates
                .iter()
                .flat_map(|it| &it.rules.gates)
                .filter_map(|gate| gate.signal())
                .collect(),
            held_pods: reach == Reach::Sweep,
            groups: groups_of(&changing),
            templates: groups_of(&(&launching | &drifting)),
            claimed_pools: node_pools_of(&launching),
            drifting_pools: node_pools_of(&drifting),
        }
    }
}

fn may_start_by(Record { spec, status, .. }: &Record, machine: &Machine<'_>) -> bool {
    let repairs = machine.rules.repair.mode == Mode::Act;
    let is_acted_on = |kind: CauseKind| kind.is_voluntary() && kind != CauseKind::Repair;
    let stands = !status.is_finished() || status.standing_causes().next().is_some();
    *spec != *status.observed_spec()
        || (stands && status.causes().iter().any(|cause| is_acted_on(cause.kind)))
        || (repairs && status.has(CauseKind::Repair))
}

/// Whether this sweep may give the machine a cause that is due at once.
fn may_gain_a_cause(machine: &Machine<'_>, rolls: &[Roll]) -> bool {
    let rules = &machine.rules;
    (rules.repair.mode == Mode::Act && !machine.is_ready())
        || (rules.empty.mode == Mode::Act && rules.empty.after.0.is_zero())
        || machine.pool_id().is_some_and(|pool| rolls.iter().any(|roll| roll.is_at_work_on(&pool)))
        || machine.node.is_some_and(|node| node.annotations.contains_key(RETIRE_ANNOTATION))
}
