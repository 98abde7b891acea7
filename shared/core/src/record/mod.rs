//! The Retirement resource: the stored record of one instance's retirement.

mod attempt;
mod backup;
pub mod blocker;
mod budget;
mod capacity;
mod cause;
mod cause_set;
mod convert;
mod copy;
mod correction;
pub mod events;
mod harm;
pub mod hook;
pub mod intake;
mod json;
mod news;
pub mod notification;
mod past;
mod phase;
mod pod_entry;
mod pods;
mod progress;
mod report;
mod status;
mod surge;
mod timeline;
mod v1;
pub mod wake;

pub use backup::{SurgeBackup, SurgeBackups};
pub use cause::{Cause, ClosedCause, Hook, HookTerms};
pub(crate) use cause::{STATE_LAG, URGENT_FOR};
use jiff::Timestamp;
pub use past::PastRetirement;
pub use pod_entry::{PodEnd, PodEntry};
pub use progress::{
    BudgetPlace, Drain, EvictedWorkload, FailedImage, Failing, FailingCall, LaunchFallback, Recovery,
    RepairStep, Termination, Token, ZonalLaunch,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;
pub use status::Status;
pub(crate) use status::{Ending, Start, State};
use strum::Display;
pub(crate) use surge::{LAUNCH_TIME_ERROR, MaxSize, Replacement, SHOWS_WITHIN, Surge, SurgeState};
pub use timeline::{Entry, EntryKind};
pub use v1::{Capacity, MaxSizeRaise, Raise, RetirementStatus};

use crate::{CauseKind, InstanceId};

/// A Retirement as the planners work on it. The engine converts it when it reads or stores one.
pub type Record = Retirement<Status>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Retirement<S = RetirementStatus> {
    /// The instance's id, which is also the resource's name.
    pub instance: InstanceId,
    /// Its `resourceVersion`. Absent until it is first stored.
    pub version: Option<String>,
    /// Its `creationTimestamp`.
    pub created_at: Option<Timestamp>,
    pub spec: RetirementSpec,
    pub status: S,
    /// Why the stored status cannot be decoded. `status` is then empty, and must not be acted on or stored.
    pub unreadable: Option<String>,
}

/// What people ask for. Only the functions may write the status, so nobody else can claim an involuntary cause.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RetirementSpec {
    /// Set or change this to ask for the node's retirement.
    pub requested_at: Option<Timestamp>,
    /// Who set `requestedAt`. The admission policy refuses any name but the caller's.
    pub requested_by: Option<Requester>,
    /// Why, for the timeline.
    #[schemars(length(max = 1000))]
    pub reason: Option<String>,
    /// Set or change this to cancel the voluntary causes and undo what they did.
    pub cancelled_at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Requester {
    /// As `kubectl auth whoami` gives it.
    #[schemars(length(min = 1, max = 512))]
    pub user: String,
    /// The `requestedAt` that this user set. A request with another time has no name.
    pub at: Timestamp,
}

impl RetirementSpec {
    /// Returns who made the present request, if known.
    pub fn requester(&self) -> Option<&str> {
        self.requested_by.as_ref().filter(|by| Some(by.at) == self.requested_at).map(|by| by.user.as_str())
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display)]
pub enum Phase {
    #[default]
    Queued,
    Joining,
    Repairing,
    Replacing,
    Draining,
    // Drained, and staying through a Roll's soak.
    Kept,
    Assisting,
    Terminating,
    Undoing,
    Finished,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, Display)]
pub enum Outcome {
    // The instance left: after a clean drain; after pods were stopped against their PDB or annotation, or
    // pods or local volumes were lost; with pods still running; after a clean drain, from which a workload
    // did not recover.
    Drained,
    Forced,
    Undrained,
    Unrecovered,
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
    /// Whether the instance left service.
    pub fn left(self) -> bool {
        matches!(self, Self::Drained | Self::Forced | Self::Undrained | Self::Unrecovered)
    }

    /// Whether the instance left, and pods, data or a workload came to harm.
    pub fn is_harmful(self) -> bool {
        self.left() && self != Self::Drained
    }
}

/// What the hourly limits and the circuit breakers need to know of an attempt.
#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    pub admitted_for: Option<CauseKind>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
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
        let (version, created_at, spec, status, unreadable) = Default::default();
        Self { instance, version, created_at, spec, status, unreadable }
    }
}

impl Record {
    /// Returns an empty record for an instance that has none stored.
    pub fn blank(instance: InstanceId) -> Self {
        Retirement::new(instance).convert()
    }
}

impl<S> Retirement<S> {
    /// Converts between the stored form and the planners'.
    pub fn convert<T: From<S>>(self) -> Retirement<T> {
        let Self { instance, version, created_at, spec, status, unreadable } = self;
        Retirement { instance, version, created_at, spec, status: status.into(), unreadable }
    }
}
