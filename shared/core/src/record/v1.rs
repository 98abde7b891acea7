//! A Retirement's status as `offramp.internal/v1` stores it. Its doc comments become the CRD's descriptions.
//! Planners work on [`Status`](super::Status) instead.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Attempt, BudgetPlace, Cause, ClosedCause, Condition, Drain, Entry, FailedImage, Failing, LaunchFallback,
    Outcome, Phase, PodEntry, Recovery, RepairStep, RetirementSpec, Termination, Token, ZonalLaunch,
};
use crate::{
    CauseKind, InstanceId,
    kubernetes::ObjectName,
    pool::PoolKind,
    record::blocker::{Blocker, Reason},
};

#[skip_serializing_none]
#[serde_with::apply(Vec => #[serde(skip_serializing_if = "Vec::is_empty")])]
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RetirementStatus {
    pub phase: Phase,
    /// The most pressing of `causes`.
    pub cause: Option<CauseKind>,
    /// The first blocker or the result, in a sentence.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// `Drained`, `Blocked` and `Finished`, for `kubectl wait`.
    pub conditions: Vec<Condition>,
    pub node: Option<String>,
    /// Its Auto Scaling group, or its Karpenter NodePool.
    pub group: Option<String>,
    /// Which of the two `group` is. Absent: an Auto Scaling group.
    pub group_kind: Option<PoolKind>,
    /// The node's boot id when the attempt began.
    pub boot_id: Option<String>,
    pub causes: Vec<Cause>,
    pub blockers: Vec<Blocker>,
    /// Since when something that needs a person has been in the way.
    pub blocked_since: Option<Timestamp>,
    /// The earliest forced deadline.
    pub deadline: Option<Timestamp>,
    /// When work began: on admission, or on an involuntary cause.
    pub started_at: Option<Timestamp>,
    /// The voluntary cause for which a sweep admitted it. While set and unfinished, it holds a place in the budget.
    pub admitted_for: Option<CauseKind>,
    /// Set while it holds none all the same: `Awaited` while its replacement boots ahead, and `PassedOn` once the
    /// moved pods serve.
    pub budget_place: Option<BudgetPlace>,
    pub capacity: Option<Capacity>,
    pub rung: Option<RepairStep>,
    pub drain: Option<Drain>,
    pub recovery: Option<Recovery>,
    pub failed_image: Option<FailedImage>,
    pub launch_fallback: Option<LaunchFallback>,
    /// When its turn came, and it stayed in the queue for pods to complete.
    pub completion_wait_since: Option<Timestamp>,
    /// Deployments that may have an extra replica of ours.
    pub extra_replicas: Vec<ObjectName>,
    pub termination: Option<Termination>,
    /// Since when the instance has been on its way down, by Offramp's call or someone else's.
    pub terminating_at: Option<Timestamp>,
    /// Calls that keep failing. Each is tried for 30 minutes.
    pub failing: Vec<Failing>,
    /// The instance, or the replacement launched for it, never became a Ready node.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub join_failed: bool,
    /// When the instance was last seen running without a Node.
    pub nodeless_at: Option<Timestamp>,
    /// Since when the Node has not been steadily Ready. Its condition's own time restarts whenever it flaps.
    pub unready_since: Option<Timestamp>,
    /// How it ends. Decided first; `finishedAt` follows once everything is put back.
    pub outcome: Option<Outcome>,
    /// When the outcome was decided.
    pub outcome_at: Option<Timestamp>,
    /// Why it ends that way.
    pub outcome_reason: Option<String>,
    pub finished_at: Option<Timestamp>,
    /// The latest entries, earlier attempts' included.
    pub timeline: Vec<Entry>,
    /// What became of the latest pods, earlier attempts' included.
    pub pods: Vec<PodEntry>,
    /// The number of the last entry that was considered for a notification.
    pub notified: u32,
    pub closed_causes: Vec<ClosedCause>,
    pub earlier_episodes: Vec<Attempt>,
    /// The spec as it was last acted on.
    pub observed_spec: RetirementSpec,
    pub token: Option<Token>,
    /// When a function last took it up. A sweep revives it if that is too long ago.
    pub looked_at: Option<Timestamp>,
}

/// The instance that was added to a group to take over from this one.
#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Capacity {
    /// The Auto Scaling group, or the NodePool if there is a `nodeClaim`.
    pub group: String,
    /// The NodeClaim that was created for the replacement.
    pub node_claim: Option<String>,
    pub raise: Raise,
    /// When any of this last changed.
    pub changed_at: Timestamp,
    /// The desired capacity just before the latest write. It is evidence, and never written back.
    pub desired_before: u32,
    /// The desired capacity without any raise of ours, when this one was made. If that has fallen, someone
    /// else has shrunk the group.
    pub desired_unraised: Option<u32>,
    /// The maximum just before the latest write to it.
    pub max_before: u32,
    /// The maximum without any raise of ours, below which it is never lowered.
    pub max_unlifted: u32,
    pub lift: MaxSizeRaise,
    /// Members that were there before, and so are no replacement.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub known: Vec<InstanceId>,
    pub replacement: Option<InstanceId>,
    pub replacement_node: Option<String>,
    /// The instance by whose termination the capacity is given back, if not the one that was to be replaced.
    pub handed_to: Option<InstanceId>,
    pub zonal_launch: Option<ZonalLaunch>,
}

/// The fate of one raise of the desired capacity.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Raise {
    // Only the maximum has been raised so far.
    Pending,
    Intended,
    Confirmed,
    Unconfirmed,
    Returning,
    Returned,
}

/// How far one raise of the group's maximum has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MaxSizeRaise {
    None,
    #[serde(rename = "Lifted")]
    Raised,
    Lowering,
}

impl RetirementStatus {
    pub fn is_finished(&self) -> bool {
        self.finished_at.is_some()
    }

    /// Whether work has begun and is not over, so that a chain of wake-ups drives it.
    pub fn is_active(&self) -> bool {
        self.started_at.is_some() && !self.is_finished()
    }

    pub fn cause_of(&self, kind: CauseKind) -> Option<&Cause> {
        self.causes.iter().find(|cause| cause.kind == kind)
    }

    pub fn has(&self, kind: CauseKind) -> bool {
        self.cause_of(kind).is_some()
    }

    pub fn is_blocked_by(&self, reason: Reason) -> bool {
        self.blockers.iter().any(|blocker| blocker.reason == reason)
    }

    pub fn last_entry(&self) -> u32 {
        self.timeline.last().map_or(self.notified, |entry| entry.number)
    }
}
