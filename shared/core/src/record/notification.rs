//! What people are told. Its JSON form is what webhooks and SNS subscribers receive.

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    CauseKind, InstanceId,
    record::{Outcome, blocker::Blocker},
    text::printable,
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
    /// Whether someone should look, and no other notification says the same. By default, chat gets only these.
    pub important: bool,
    /// What happened, in a few words. Absent if it is about an instance, whose other fields say that.
    #[serde(skip)]
    pub headline: Option<String>,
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
    RollFinished,
    Switch,
}

impl Notification {
    /// Returns an important notification that is about no single instance.
    pub fn of_fleet(kind: NotificationKind, headline: &str, message: &str, at: Timestamp) -> Self {
        let (instance, node, group, cause, deadline, outcome, blockers) = Default::default();
        let (important, headline, message) = (true, Some(printable(headline)), printable(message));
        Self {
            kind,
            at,
            message,
            instance,
            node,
            group,
            cause,
            deadline,
            outcome,
            blockers,
            important,
            headline,
        }
    }
}

/// Whether the message tells a person what to do. A warning or a finding that does not is only for the record.
pub(crate) fn names_a_fix(message: &str) -> bool {
    message.contains("Fix: ")
}
