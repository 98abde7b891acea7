//! What people are told. Its JSON form is what webhooks and SNS subscribers receive.

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    InstanceId,
    blocker::Blocker,
    record::{CauseKind, Outcome},
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Notification {
    pub kind: NotificationKind,
    pub at: Timestamp,
    pub message: String,
    /// Absent for a circuit breaker.
    pub instance: Option<InstanceId>,
    pub node: Option<String>,
    pub group: Option<String>,
    pub cause: Option<CauseKind>,
    pub deadline: Option<Timestamp>,
    pub outcome: Option<Outcome>,
    pub blockers: Vec<Blocker>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum NotificationKind {
    Started,
    Blocked,
    Forced,
    Finished,
    GaveUp,
    Finding,
    Brake,
}
