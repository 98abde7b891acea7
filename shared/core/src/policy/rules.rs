//! The part of the policy that can differ from group to group.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Gate, Window, WorkloadRule};
use crate::{Amount, Period, minutes, policy::RollStage, pool::Arrival, seconds};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Rules {
    /// How many nodes may be out at once by Offramp's choice.
    pub budget: Budget,
    /// Maintenance windows. A cause that any window lists starts only inside one that lists it.
    pub windows: Vec<Window>,
    /// Alarms and queries. A cause starts only while every gate that lists it is open.
    #[schemars(length(max = 20))]
    pub gates: Vec<Gate>,
    /// Limits of a drain.
    pub drain: DrainRules,
    /// How to move particular pods. The first rule that selects a pod applies, and wins over its annotation
    /// `offramp/action`.
    #[schemars(length(max = 100))]
    pub workloads: Vec<WorkloadRule>,
    /// Ways past a PDB that blocks a drain. None of them edits or deletes a PDB.
    pub remedies: Remedies,
    /// Waits for load balancers in which the instance is a target.
    pub traffic: TrafficRules,
    /// How a node that Offramp chose to retire is replaced.
    pub replace: ReplaceRules,
    /// Scheduled maintenance and degraded hardware.
    pub health: HealthRules,
    /// Spot rebalance recommendations.
    pub rebalance: RebalanceRules,
    /// Nodes that are not Ready, never joined or otherwise unhealthy.
    pub repair: RepairRules,
    /// Nodes that hold only DaemonSet, mirror and finished pods.
    pub empty: EmptyRules,
    /// Instances that differ from what their Auto Scaling group would launch now, or are too old.
    pub drift: DriftRules,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct DriftRules {
    /// `Act` starts a Roll of the group.
    pub mode: Mode,
    /// An instance that is older than this counts as outdated.
    pub max_age: Option<Period>,
    /// The stages of the Roll that `Act` starts.
    #[schemars(length(max = 20))]
    pub stages: Vec<RollStage>,
    /// An SSM parameter, such as `/amis/production`, that gets the AMI's id when that Roll has succeeded.
    #[schemars(length(max = 1_011), regex(pattern = "^(/[A-Za-z0-9_.-]+)+$"))]
    pub promote_to: Option<String>,
}

impl Default for DriftRules {
    fn default() -> Self {
        Self { mode: Mode::Report, max_age: None, stages: Vec::new(), promote_to: None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    Ignore,
    Report,
    Act,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Budget {
    /// A count or a percentage, applied to the cluster and to each group. Never less than one node.
    pub nodes: Amount,
    /// An upper limit on `nodes`.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub max_nodes: u32,
}

impl Default for Budget {
    fn default() -> Self {
        Self { nodes: Amount::Percent(10), max_nodes: 10 }
    }
}

impl Budget {
    pub fn of(&self, nodes: usize) -> usize {
        self.nodes.rounded_down(nodes).min(self.max_nodes as usize).max(1)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct DrainRules {
    /// How long a terminate hook is held, counted from when it is first seen. The hook's own limit applies if sooner.
    pub hook_deadline: Period,
    /// A voluntary retirement backs out after this long without progress.
    pub give_up_after: Period,
    /// How long to wait for the pods of a node whose kubelet is dead.
    pub dead_node_timeout: Period,
    /// How long to wait for the evicted pods' volumes to detach.
    pub volume_timeout: Period,
    /// A pause after the last pod has left, for log and metric agents to flush.
    pub flush_delay: Period,
    /// `Hold` keeps a node that has the only copy of a bound volume from being retired by choice. `Discard` lets it go.
    pub local_volumes: LocalVolumes,
    /// How long moved workloads have to serve again. `0s`: a voluntary retirement does not wait for that.
    pub recovery_timeout: Period,
    /// How long a moved pod must serve before it is trusted. `0s` leaves only its owner's `minReadySeconds`.
    pub settle_time: Period,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum LocalVolumes {
    Hold,
    Discard,
}

impl Default for DrainRules {
    fn default() -> Self {
        Self {
            hook_deadline: Period(minutes(60)),
            give_up_after: Period(minutes(60)),
            dead_node_timeout: Period(minutes(2)),
            volume_timeout: Period(minutes(2)),
            flush_delay: Period(seconds(0)),
            local_volumes: LocalVolumes::Hold,
            recovery_timeout: Period(minutes(10)),
            settle_time: Period(seconds(30)),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Remedies {
    /// Just before a forced deadline, gracefully delete the pods that are still held.
    pub last_call: bool,
    /// Give a Deployment that its PDB pins an extra replica, evict, and take the replica back.
    /// Needs the RBAC from `offramp manifest --extra-replica`.
    pub extra_replica: bool,
    /// Gracefully delete unready pods that a PDB has held for this long. Unset: never.
    pub delete_unready_after: Option<Period>,
    /// Also use `extraReplica` and `deleteUnreadyAfter` on nodes that someone else has cordoned.
    pub assist_other_drains: bool,
}

impl Default for Remedies {
    fn default() -> Self {
        Self { last_call: true, extra_replica: false, delete_unready_after: None, assist_other_drains: false }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct TrafficRules {
    /// How long to wait for new traffic to stop before evicting. A near deadline shortens it.
    pub stop_timeout: Period,
    /// How long to wait for deregistration before the instance goes, counted from its exclusion.
    pub deregister_timeout: Period,
}

impl Default for TrafficRules {
    fn default() -> Self {
        Self { stop_timeout: Period(minutes(2)), deregister_timeout: Period(minutes(10)) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ReplaceRules {
    /// `ReplaceFirst` drains once a new node is Ready. `DrainFirst` lets the group replace it afterwards.
    pub strategy: Strategy,
    /// How long a new instance has to become a Ready node: for replacements, the launch hook and repair.
    pub join_timeout: Period,
    /// Terminate a drained instance that is in no group. Otherwise it is left running and cordoned.
    pub terminate_ungrouped: bool,
    /// How many replacements a Roll may run beyond its budget, booting ahead or while moved pods settle. Unset: three
    /// times the budget.
    #[schemars(range(max = 1_000_000))]
    pub ahead: Option<u32>,
}

impl ReplaceRules {
    /// Whether a pool whose nodes arrive in this way gets the new one before the old one is drained.
    pub fn adds_first(&self, arrival: Arrival) -> bool {
        self.strategy == Strategy::ReplaceFirst && arrival != Arrival::AfterDeparture
    }

    /// Returns how many replacements a Roll may run beyond this budget.
    pub fn ahead(&self, budget: usize) -> usize {
        self.ahead.map_or(budget * 3, |count| count as usize)
    }
}

impl Default for ReplaceRules {
    fn default() -> Self {
        Self {
            strategy: Strategy::ReplaceFirst,
            join_timeout: Period(minutes(15)),
            terminate_ungrouped: false,
            ahead: None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Strategy {
    ReplaceFirst,
    DrainFirst,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct HealthRules {
    /// What to do about a notice.
    pub mode: Mode,
    /// Start this long before the maintenance window. Unset: as soon as the notice arrives.
    pub before: Option<Period>,
    /// Other timing for some event codes. A `*_PLANNED_LIFECYCLE_EVENT` is only reported unless it is listed here.
    pub events: Vec<HealthTiming>,
}

impl Default for HealthRules {
    fn default() -> Self {
        Self { mode: Mode::Act, before: None, events: Vec::new() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HealthTiming {
    /// An AWS Health event code, such as `AWS_EC2_INSTANCE_REBOOT_MAINTENANCE_SCHEDULED`.
    pub code: String,
    /// Replaces `health.mode`.
    pub mode: Option<Mode>,
    /// Replaces `health.before`.
    pub before: Option<Period>,
}

impl HealthRules {
    pub fn for_code(&self, code: &str) -> (Mode, Option<Period>) {
        let timing = self.events.iter().rfind(|timing| timing.code == code);
        // These announce the end of a version or type, which a replacement would share.
        let is_incurable = timing.is_none() && code.ends_with("_PLANNED_LIFECYCLE_EVENT");
        let usual = if is_incurable { self.mode.min(Mode::Report) } else { self.mode };
        (timing.and_then(|t| t.mode).unwrap_or(usual), timing.and_then(|t| t.before).or(self.before))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RebalanceRules {
    /// What to do about a recommendation.
    pub mode: Mode,
    /// Replacements per group and hour. Further recommendations are only reported.
    #[schemars(range(max = 1_000_000))]
    pub max_per_hour: u32,
}

impl Default for RebalanceRules {
    fn default() -> Self {
        Self { mode: Mode::Act, max_per_hour: 5 }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RepairRules {
    /// What to do about an unhealthy node.
    pub mode: Mode,
    /// How long a node may be not Ready or fail EC2's status checks, and how long each action has to work.
    pub after: Period,
    /// What to try, in order, until the node is healthy or gone.
    #[schemars(length(min = 1))]
    pub actions: Vec<RepairAction>,
    /// Further node conditions that count as unhealthy.
    pub conditions: Vec<ConditionRule>,
    /// Ready-made lists of such conditions. `EksNodeMonitoringAgent` waits as EKS does: 30m, or 10m for accelerators.
    pub presets: Vec<ConditionPreset>,
    /// Repair stops when more of a group or of the cluster is unhealthy. A single node never stops it.
    pub max_unhealthy: Amount,
    /// Repairs per hour, in the cluster and in each group.
    #[schemars(range(max = 1_000_000))]
    pub max_per_hour: u32,
}

impl Default for RepairRules {
    fn default() -> Self {
        Self {
            mode: Mode::Report,
            after: Period(minutes(10)),
            actions: vec![RepairAction::Replace],
            conditions: Vec::new(),
            presets: Vec::new(),
            max_unhealthy: Amount::Percent(20),
            max_per_hour: 10,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RepairAction {
    Notify,
    Reboot,
    Replace,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConditionRule {
    /// The condition's type, such as `KernelDeadlock`.
    #[serde(rename = "type")]
    pub kind: String,
    /// The status that means unhealthy: `"True"`, `"False"` or `"Unknown"`.
    #[schemars(regex(pattern = "^(True|False|Unknown)$"))]
    pub status: String,
    /// Only these reasons, such as `NvidiaXID79Error`. A rule that lists the reason wins over those that list none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reasons: Vec<String>,
    /// How long it is tolerated. Unset: `repair.after`.
    pub after: Option<Period>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionPreset {
    NodeProblemDetector,
    EksNodeMonitoringAgent,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct EmptyRules {
    /// What to do about an empty node. With `Ignore`, sweeps do not look for any.
    pub mode: Mode,
    /// How long a node must have been empty.
    pub after: Period,
    /// Younger nodes stay.
    pub min_age: Period,
    /// How many start on their way out in one sweep, up to 512. Empty nodes do not use the budget.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub max_per_sweep: u32,
}

impl Default for EmptyRules {
    fn default() -> Self {
        Self {
            mode: Mode::Ignore,
            after: Period(minutes(10)),
            min_age: Period(minutes(15)),
            max_per_sweep: 100,
        }
    }
}
