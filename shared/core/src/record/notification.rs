//! What people are told. Its JSON form is what webhooks and SNS subscribers receive.

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    CauseKind, InstanceId,
    record::{Outcome, blocker::Blocker},
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Notification {
    pub kind: NotificationKind,
    pub at: Timestamp,
    pub message: String,
    /// The instance that it is about. Absent if it is about a roll, a group or the cluster.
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
    StageFinished,
    ApprovalDue,
    RollHalted,
}

impl Notification {
    /// Returns a notification that is about no single instance.
    pub fn of_fleet(kind: NotificationKind, message: String, at: Timestamp) -> Self {
        let (instance, node, group, cause, deadline, outcome, blockers) = Default::default();
        Self { kind, at, message, instance, node, group, cause, deadline, outcome, blockers }
    }
}
