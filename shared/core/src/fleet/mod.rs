//! The planner for the fleet. From one look at everything it finds causes, steps rolls, admits voluntary
//! retirements and tidies up. Planning twice on unchanged input changes nothing the second time.

mod admission;
mod budget;
mod census;
mod circuit_breakers;
mod drift;
mod empty;
mod failed_images;
mod findings;
mod groups;
mod lost_hooks;
mod machine;
mod needs;
mod news;
pub mod other_drains;
mod preview;
pub mod repair;
mod roll_stages;
mod roll_start;
mod roll_watch;
mod rolls;
mod status_checks;
pub mod summary;
mod switches;
#[cfg(test)]
mod tests;
mod tidy;
pub mod traffic;
mod update_check;
mod update_progress;
mod update_start;
mod zone_turns;

use std::collections::{BTreeMap, BTreeSet};

pub use census::PodCensus;
pub use empty::with_start_delays;
use jiff::{SignedDuration, Timestamp};
pub use lost_hooks::lost_hooks;
pub use machine::{Inventory, Machine, Machines};
pub use needs::Needs;
pub use news::{fleet_news, roll_news};
pub use preview::{Preview, Prospect};
pub use roll_start::RollStart;
use roll_watch::new_machines;
pub use roll_watch::{NewNodePods, drop_earlier_pods, is_in_doubt, nodes_to_watch};
pub use tidy::with_pods_left_detached;
pub use update_check::{UpdateCheck, UpdateOutlook};
pub use update_start::{UpdateSwitches, UpdateWish, Updates};

use crate::{
    CauseKind, InstanceId,
    aws::{InstanceStatus, LaunchTemplate, ZonalShift},
    error::{ApiError, ApiErrorKind},
    fleet::summary::FleetSummary,
    kubernetes::{Node, NodePool, ObjectName, Pod, Volume},
    minutes,
    policy::{
        History, Policy,
        pause::Pause,
        signal::{GateState, Signal},
    },
    pool::{ClaimedPool, Launcher, PoolId},
    record::{Record, Status, blocker::Blocker},
    roll::{Roll, RollSpec},
    text,
};

const QUEUED_A_SWEEP: usize = 250;
/// The most objects of one kind that the summary names, since its Lease has limited room.
const NAMED: usize = 20;
const STUCK_AFTER: SignedDuration = minutes(15);
const UNREPAIRED_AFTER: SignedDuration = minutes(30);

/// How much one run of the sweeper does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Sweep,
    /// Only what it takes to step the rolls and start queued retirements.
    Admission,
}

pub struct Fleet<'a> {
    pub now: Timestamp,
    pub policy: &'a Policy,
    /// EKS reports the cluster as deleting, or the policy says so.
    pub teardown: bool,
    pub inventory: &'a Inventory,
    pub machines: &'a Machines<'a>,
    pub readings: &'a Readings,
}

/// What a sweep reads only when some feature needs it. `None` is "not read", and proves nothing.
#[derive(Debug, Default)]
pub struct Readings {
    pub instance_statuses: Option<BTreeMap<InstanceId, InstanceStatus>>,
    pub pods: Option<PodCensus>,
    pub pending_pods: Option<Vec<Pod>>,
    pub pools: Option<Vec<NodePool>>,
    /// The pinned volumes, or why they could not be read.
    pub volumes: Option<Result<PinnedVolumes, String>>,
    /// The pods that hold up someone else's drain, by node.
    pub held_pods: Option<BTreeMap<String, Vec<Blocker>>>,
    /// What else, if anything, is replacing the instances of each group that was asked about.
    pub other_work: BTreeMap<String, Option<&'static str>>,
    /// The launch templates by group: read afresh for those being rolled, and recently for the others.
    pub launch_templates: BTreeMap<String, Vec<LaunchTemplate>>,
    /// By name, the NodePools that are being rolled or may have drifted.
    pub claimed_pools: BTreeMap<String, ClaimedPool>,
    /// By roll, the pods on its new nodes.
    pub pods_on_new_nodes: BTreeMap<String, NewNodePods>,
    pub pauses: Option<Result<Vec<Pause>, String>>,
    pub gates: BTreeMap<Signal, GateState>,
    pub zonal_shifts: Option<Result<Vec<ZonalShift>, String>>,
    /// By node, whether this sweep has put its detached pods back.
    pub reattached: BTreeMap<String, Result<(), ApiError>>,
}

/// The bound volumes that may exist on one machine only.
#[derive(Debug, Default)]
pub struct PinnedVolumes {
    pub volumes: Vec<Volume>,
    /// By node, the claims of pods in those volumes' namespaces.
    pub claims: BTreeMap<String, BTreeSet<ObjectName>>,
}

impl PinnedVolumes {
    /// Adds these pods' claims, and drops their ephemeral volumes.
    pub fn add_claims_of(&mut self, pods: &[Pod]) {
        let ephemeral: BTreeSet<_> = pods.iter().flat_map(Pod::ephemeral_claim_names).collect();
        self.volumes.retain(|volume| !ephemeral.contains(&volume.claim));
        for pod in pods.iter().filter(|pod| !pod.belongs_to_node()) {
            self.claims.entry(pod.node.clone().unwrap_or_default()).or_default().extend(pod.claim_names());
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct FleetPlan {
    /// Records that start work. They must be stored while the Lease is held.
    pub admitted: Vec<Record>,
    pub changed: Vec<Record>,
    pub expired: Vec<Record>,
    /// Expired records that become PastRetirements.
    pub archived: Vec<Record>,
    pub changed_rolls: Vec<Roll>,
    pub expired_rolls: Vec<Roll>,
    pub new_rolls: Vec<RollSpec>,
    /// Nodes as they are, and as they should be.
    pub nodes: Vec<(Node, Node)>,
    pub summary: FleetSummary,
}

/// The records while they are being planned.
#[derive(Default)]
struct Records {
    all: BTreeMap<InstanceId, Record>,
    admitted: BTreeSet<InstanceId>,
    expired: BTreeSet<InstanceId>,
    /// The instances whose records cannot be decoded. They are not in `all`, and are left alone.
    unreadable: BTreeSet<InstanceId>,
}

impl Records {
    fn status(&self, id: &InstanceId) -> Option<&Status> {
        self.all.get(id).map(|record| &record.status)
    }

    /// Leaves new queued Roll records beyond `QUEUED_A_SWEEP` to a later sweep. A Roll can queue thousands at once.
    fn put_off_new_ones(&mut self) {
        let mut queued = 0;
        self.all.retain(|id, Record { version, status, .. }| {
            let can_wait = version.is_none()
                && !self.admitted.contains(id)
                && status.causes.iter().all(|it| it.kind == CauseKind::Roll);
            queued += usize::from(can_wait && !status.causes.is_empty());
            !can_wait || queued <= QUEUED_A_SWEEP
        });
    }

    /// Returns the instance's status, from a blank record if it has none. One that gains no cause is not stored.
    fn status_mut(&mut self, id: &InstanceId) -> &mut Status {
        &mut self.all.entry(id.clone()).or_insert_with(|| Record::blank(id.clone())).status
    }
}

impl Fleet<'_> {
    pub fn plan(&self, stored: &[Record], stored_rolls: &[Roll]) -> FleetPlan {
        let (unreadable, readable): (Vec<_>, Vec<_>) =
            stored.iter().partition(|record| record.unreadable.is_some());
        let mut records = Records {
            all: readable.into_iter().map(|record| (record.instance.clone(), record.clone())).collect(),
            unreadable: unreadable.into_iter().map(|record| record.instance.clone()).collect(),
            ..Records::default()
        };
        let mut rolls = stored_rolls.to_vec();

        records.all.values_mut().for_each(|record| record.observe_spec(self.now));
        self.step_rolls(&mut rolls, &mut records);
        self.review_failed_images(&mut records, &mut rolls);
        self.find_causes(&mut records, &rolls);
        let mut summary = self.admit(&mut records, &rolls);
        self.expire(&mut records);
        self.count(&records, &mut summary);
        summary.unreadable = name_unreadable(stored, stored_rolls);
        summary.left_detached = self.name_refused_returns();
        let failures = records.failed_images(&rolls);
        summary.failed_images = self.name_failed_images(&failures, &rolls);

        let new_rolls = self.find_drift(&rolls, &mut summary);

        summary.groups = self.groups(&records);
        summary.empty_groups = self.empty_groups();
        records.put_off_new_ones();
        let nodes = self.node_changes(&records, &failures, &rolls);
        let mut plan = FleetPlan { nodes, new_rolls, summary, ..FleetPlan::default() };
        let stored: BTreeMap<_, _> = stored.iter().map(|record| (&record.instance, record)).collect();
        for (id, mut record) in records.all {
            let before = stored.get(&id).map(|record| &record.status);
            if records.expired.contains(&id) {
                if self.is_to_archive(&record.status) { &mut plan.archived } else { &mut plan.expired }
                    .extend(before.map(|_| record));
            } else if before.map_or(!record.status.is_blank(), |before| *before != record.status) {
                let machine = self.machines.get(&id);
                record.status.identify(machine.map(|m| m.instance), machine.and_then(|m| m.node));
                record.status.summarise(self.now);
                if records.admitted.contains(&id) { &mut plan.admitted } else { &mut plan.changed }
                    .push(record);
            }
        }
        for (roll, before) in rolls.into_iter().zip(stored_rolls) {
            if self.has_expired(&roll, stored_rolls) {
                plan.expired_rolls.push(roll);
            } else if roll != *before {
                plan.changed_rolls.push(roll);
            }
        }
        plan
    }

    /// Adds to the plan's summary what only earlier sweeps know. Returns whether PastRetirements are to be expired now.
    pub fn follow(&self, plan: &mut FleetPlan, last: Option<&FleetSummary>, records: &[Record]) -> bool {
        self.keep_unread_drift(&mut plan.summary, last);
        self.report_status_checks(&mut plan.summary, last);
        plan.summary.switches = self.switches(last);
        let has_archive =
            !plan.archived.is_empty() || self.policy.history.keep_for > History::default().keep_for;
        plan.summary.follow(last, records, has_archive)
    }

    /// Returns the pool with what it launches, if this sweep has read that.
    fn launcher(&self, pool: &PoolId<'_>) -> Option<Launcher<'_>> {
        let Some(name) = pool.group() else {
            return self.readings.claimed_pools.get(&*pool.name).map(Launcher::NodePool);
        };
        Some(Launcher::Group(self.inventory.groups.get(name)?, self.readings.launch_templates.get(name)?))
    }

    fn name_refused_returns(&self) -> BTreeMap<String, String> {
        let refusal = |(node, result): (&String, &Result<(), ApiError>)| {
            let error = result.as_ref().err().filter(|error| error.kind == ApiErrorKind::Refused)?;
            Some((node.clone(), text::printable(&text::clip(&error.message, 300))))
        };
        self.readings.reattached.iter().filter_map(refusal).take(NAMED).collect()
    }

    fn count(&self, records: &Records, summary: &mut FleetSummary) {
        let live = records.all.values().filter(|record| !records.expired.contains(&record.instance));
        for status in live.map(|record| &record.status).filter(|s| !s.is_finished() && !s.causes.is_empty()) {
            let is_drain = status.is_active() || status.has(CauseKind::OtherDrain);
            let blocked_since = status.blocked_since.filter(|_| is_drain);
            let due_at = status.cause_of(CauseKind::Repair).and_then(|cause| cause.deadline);
            let is_unrepaired =
                !status.is_active() && due_at.is_some_and(|at| self.now >= at + UNREPAIRED_AFTER);
            summary.active_retirements += usize::from(status.is_active());
            summary.queued_retirements += usize::from(!status.is_active());
            summary.blocked_drains += usize::from(blocked_since.is_some());
            summary.stuck_drains +=
                usize::from(blocked_since.is_some_and(|since| self.now >= since + STUCK_AFTER));
            summary.unrepaired_nodes += usize::from(is_unrepaired);
            summary.empty_nodes += usize::from(status.has(CauseKind::Empty));
        }
    }
}

fn name_unreadable(records: &[Record], rolls: &[Roll]) -> Vec<String> {
    let records = records.iter().map(|record| ("retirement", record.instance.as_str(), &record.unreadable));
    let rolls = rolls.iter().map(|roll| ("roll", roll.name.as_str(), &roll.unreadable));
    let sentence = |(kind, name, why): (&str, &str, &Option<String>)| {
        let why = text::printable(&text::clip(why.as_ref()?, 300));
        Some(format!(
            "{kind} {name} cannot be read, and is left alone: {why}. Fix: correct it, or run `kubectl delete {kind} {name}`"
        ))
    };
    records.chain(rolls).filter_map(sentence).take(NAMED).collect()
}
