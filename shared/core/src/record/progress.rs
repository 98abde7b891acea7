//! What a retirement has done so far. Each intent is stored before the call that carries it out.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    InstanceId,
    kubernetes::{ObjectName, WorkloadRef},
};

#[skip_serializing_none]
#[serde_with::apply(bool => #[serde(default, skip_serializing_if = "std::ops::Not::not")])]
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Drain {
    /// When the node was cordoned and taken out of the load balancers.
    pub started_at: Timestamp,
    /// When a pod was last evicted or left.
    pub progress_at: Timestamp,
    /// The pods that have had to leave.
    #[serde(default)]
    pub pods: u32,
    /// Those still there.
    #[serde(default)]
    pub remaining: u32,
    /// The first few of those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub remaining_pods: Vec<ObjectName>,
    /// How many of those came after the cordon. Their going is no progress.
    pub latecomers: Option<u32>,
    /// How many were deleted past their PDB.
    #[serde(default)]
    pub forced: u32,
    /// The pods that were deleted past their PDB.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<ObjectName>")]
    pub deleted_pods: BTreeSet<ObjectName>,
    /// The pods that were to be deleted past their PDB, and were evicted after all.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<ObjectName>")]
    pub spared_pods: BTreeSet<ObjectName>,
    /// The pods that were stopped although they are annotated do-not-disrupt, were waited for to complete, or
    /// would not be run again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<ObjectName>")]
    pub disrupted_pods: BTreeSet<ObjectName>,
    /// The pods that were still on the machine when it went or was let go.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<ObjectName>")]
    pub lost_pods: BTreeSet<ObjectName>,
    /// The claims whose volumes exist only on this machine. Absent until that could be read.
    pub local_volumes: Option<Vec<ObjectName>>,
    pub first_eviction_at: Option<Timestamp>,
    /// When evictions were last asked for under PDBs that never allow one, for an operator's webhook to see.
    pub asked_at: Option<Timestamp>,
    /// When a fresh read showed that the last pod had left.
    pub drained_at: Option<Timestamp>,
    /// The machine went, or its hook was released, while pods were still there.
    pub cut_short: bool,
    /// The instance registered as another Node while pods were still on the first.
    pub node_changed: bool,
    /// The machine shut down, and its kubelet stopped pods that had not been evicted.
    pub shut_down: bool,
    /// The node is not known to be cordoned, so pods may come to it.
    pub left_schedulable: bool,
    /// Last call has begun. What leaves after that is no progress, so it cannot put a deadline off.
    pub last_call: bool,
    /// Its kubelet was dead, so its pods could not be waited for.
    pub dead_node: bool,
    /// No load balancer has the instance as a target, or none any more.
    pub deregistered: bool,
    /// Claims of the pods that had to leave, whose volumes are waited for.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<ObjectName>")]
    pub claims: BTreeSet<ObjectName>,
    /// Those of `claims` that go with their pod.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<ObjectName>")]
    pub ephemeral_claims: BTreeSet<ObjectName>,
    /// The directories of the node that StatefulSets' pods wrote to, each named `POD:PATH`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<ObjectName>")]
    pub host_paths: BTreeSet<ObjectName>,
    /// In teardown, the versions of the PDBs that were making progress at the last look.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pdb_versions: Vec<String>,
    /// Evictions of pods that came after the cordon, by owner.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub returns: BTreeMap<String, u32>,
    /// The Deployments for which a new pod could not be started first, so that their pods move the plain way.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<ObjectName>")]
    pub without_overlap: BTreeSet<ObjectName>,
}

/// The workloads that a drain moves, which a voluntary retirement waits to see serving again.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Recovery {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub workloads: Vec<EvictedWorkload>,
    /// When the wait began, if the instance had to go first.
    pub waiting_since: Option<Timestamp>,
    /// When they were last seen to have settled, all at the same time.
    pub settled_at: Option<Timestamp>,
    /// Which workload did not recover in time, and why.
    pub failure: Option<String>,
    /// The drained node stays through a Roll's soak, so that the pods can come back to it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub kept: bool,
}

/// A recovery has failed, so nothing voluntary launches the same into the group until that changes or a person resumes.
#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailedImage {
    pub at: Timestamp,
    /// Which workload did not recover, and why.
    pub why: String,
    /// The instance that was launched for the pods.
    pub replacement: Option<InstanceId>,
    /// What the group launched then. A sweep fills it in.
    pub launch: Option<String>,
    /// The group or NodePool that launched it, if not the old instance's own.
    pub pool: Option<crate::pool::PoolRef>,
}

/// A workload as it was before its pods were evicted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EvictedWorkload {
    #[serde(flatten)]
    pub workload: WorkloadRef,
    /// How many of its pods were Ready.
    pub ready: u32,
    /// How many of those were on this node.
    pub on_node: u32,
    /// The template revisions of those. A pod of another is part of a rollout.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revisions: Vec<String>,
}

/// A replacement that is launched into the old node's zone.
#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ZonalLaunch {
    pub zone: String,
    /// Absent while only the group's maximum is being raised to make room.
    pub client_token: Option<String>,
    pub instance: Option<InstanceId>,
}

/// Why a Roll's retirement that is under way holds no place in the budget.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum BudgetPlace {
    // Its replacement boots ahead; its node is drained, and the moved pods serve.
    Awaited,
    PassedOn,
}

/// What is done instead, after a way to launch the replacement has failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum LaunchFallback {
    // `LaunchInstances` was refused; it launched nothing; no replacement can come before the drain.
    WithoutLaunchInstances,
    AnyZone,
    DrainFirst,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Termination {
    pub at: Timestamp,
    pub decrement: bool,
    pub confirmed: bool,
}

/// A call that has failed each time since then.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Failing {
    pub call: FailingCall,
    pub since: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FailingCall {
    Terminate,
    ScaleDownGroup,
    ScaleDownDeployment,
    RestoreNode,
    RestoreReplacementNode,
    LowerMaxSize,
}

/// The step of `repair.actions` that is being tried.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RepairStep {
    pub index: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tried_at: Option<Timestamp>,
}

/// Names the one wake-up that may carry a retirement on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Token {
    pub sequence: u64,
    pub id: String,
}

impl Token {
    /// Whether this token may replace the stored one: it is later or the same. With equal numbers, the stored wins.
    pub fn may_follow(&self, stored: Option<&Self>) -> bool {
        stored.is_none_or(|stored| self.sequence > stored.sequence || self == stored)
    }
}
