//! The Retirement resource: the stored record of one instance's way out.

mod cause;
mod correction;
mod episode;
mod harm;
mod progress;
mod report;
mod surges;
mod timeline;

use std::fmt;

pub use cause::{Cause, CauseKind, ClosedCause, Hook, HookTerms};
pub(crate) use episode::URGENT_FOR;
use jiff::Timestamp;
pub use progress::{Capacity, Drain, Failing, FailingCall, Lift, Raise, RepairStep, Termination, Token};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use surges::{Surge, Surges};
pub use timeline::{Entry, EntryKind};

use crate::{InstanceId, blocker::Blocker, objects::ObjectName};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Retirement {
    /// Also the resource's name.
    pub instance: InstanceId,
    /// Its `resourceVersion`. Absent until it is first stored.
    pub version: Option<String>,
    /// Its `creationTimestamp`.
    pub created_at: Option<Timestamp>,
    pub spec: RetirementSpec,
    pub status: RetirementStatus,
    /// Why the stored status cannot be decoded. `status` is then empty, and must not be acted on or stored.
    pub unreadable: Option<String>,
}

/// What people ask for. Only the functions may write the status, so nobody else can claim a forced cause.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RetirementSpec {
    /// Set or change this to ask for the node's retirement.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requested_at: Option<Timestamp>,
    /// Why, for the timeline.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1000))]
    pub reason: Option<String>,
    /// Set or change this to cancel the chosen causes and undo what they did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cancelled_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RetirementStatus {
    pub phase: Phase,
    /// The most pressing of `causes`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<CauseKind>,
    /// The first blocker or the result, in a sentence.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// `Drained`, `Blocked` and `Finished`, for `kubectl wait`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Its Auto Scaling group, or its Karpenter NodePool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// The node's boot id when the episode began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot_id: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<Cause>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blockers: Vec<Blocker>,
    /// Since when something that needs a person has been in the way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked_since: Option<Timestamp>,
    /// The earliest forced deadline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Timestamp>,
    /// When work began: on admission, or on a forced cause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    /// The chosen cause for which a sweep admitted it. While set and unfinished, it holds a place in the budget.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admitted_for: Option<CauseKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Capacity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rung: Option<RepairStep>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drain: Option<Drain>,
    /// Deployments that may have an extra replica of ours.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub extra_replicas: Vec<ObjectName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub termination: Option<Termination>,
    /// Calls that keep failing. Each is tried for 30 minutes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failing: Vec<Failing>,
    /// The instance, or the replacement launched for it, never became a Ready node.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub join_failed: bool,
    /// How it ends. Decided first; `finishedAt` follows once everything is put back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    /// Why it ends that way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// The latest entries, earlier episodes' included.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub timeline: Vec<Entry>,
    /// The number of the last entry that was considered for a notification.
    pub notified: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub closed_causes: Vec<ClosedCause>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub earlier_episodes: Vec<Attempt>,
    /// The spec as it was last acted on.
    pub observed_spec: RetirementSpec,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<Token>,
    /// When a function last took it up. A sweep revives it if that is too long ago.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub looked_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Queued,
    Joining,
    Repairing,
    Replacing,
    Draining,
    Assisting,
    Terminating,
    Undoing,
    Finished,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Outcome {
    // The instance left: after a clean drain; after pods were stopped against their PDB or annotation, or
    // pods or local volumes were lost; with pods still running.
    Drained,
    Forced,
    Undrained,
    // Left running: it is in no group, its group retained it, or it could not be drained or terminated.
    LeftCordoned,
    // The launch hook's results.
    Joined,
    NeverJoined,
    // The instance stays: it outlived its notice; it became healthy; the cause was withdrawn; a limit was
    // reached; the cause was only to be reported.
    Survived,
    Recovered,
    Cancelled,
    GaveUp,
    Reported,
}

impl Outcome {
    /// The reason of the one `LeftCordoned` that is as the policy means it.
    pub const LEFT_UNGROUPED: &str =
        "the node is drained; its instance is in no group, so it is left running";

    /// The instance left service.
    pub fn left(self) -> bool {
        matches!(self, Self::Drained | Self::Forced | Self::Undrained)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// What the hourly limits and the brakes need to know of an episode.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub admitted_for: Option<CauseKind>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    /// The instance, or the replacement launched for it, never became a Ready node.
    #[serde(default)]
    pub join_failed: bool,
}

/// A standard Kubernetes condition.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Timestamp,
}

impl Retirement {
    pub fn new(instance: InstanceId) -> Self {
        Self {
            instance,
            version: None,
            created_at: None,
            spec: RetirementSpec::default(),
            status: RetirementStatus::default(),
            unreadable: None,
        }
    }
}

impl RetirementStatus {
    pub fn is_finished(&self) -> bool {
        self.finished_at.is_some()
    }

    /// Work has begun and is not over, so a chain of wake-ups carries it.
    pub fn is_active(&self) -> bool {
        self.started_at.is_some() && !self.is_finished()
    }

    pub fn cause_of(&self, kind: CauseKind) -> Option<&Cause> {
        self.causes.iter().find(|cause| cause.kind == kind)
    }

    pub fn has(&self, kind: CauseKind) -> bool {
        self.cause_of(kind).is_some()
    }

    pub fn is_interrupted(&self) -> bool {
        self.causes.iter().any(|cause| cause.kind.is_interruption())
    }

    /// Notes that a call has failed, and returns until when it is tried.
    pub fn fail(&mut self, call: FailingCall, now: Timestamp) -> Timestamp {
        let known = self.failing.iter().find(|failing| failing.call == call).map(|failing| failing.since);
        known.unwrap_or_else(|| self.failing.push_mut(Failing { call, since: now }).since)
            + crate::minutes(30)
    }

    pub fn stop_failing(&mut self, call: FailingCall) {
        self.failing.retain(|failing| failing.call != call);
    }

    pub fn is_involuntary(&self) -> bool {
        self.causes.iter().any(|cause| cause.kind.is_involuntary())
    }
}
