use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Outcome;
use crate::CauseKind;

/// One thing that happened to a retirement. Logs, Events, metrics and notifications all come from these.
#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// Counts up over the life of the record.
    pub number: u32,
    pub at: Timestamp,
    pub kind: EntryKind,
    pub message: String,
    /// How many pods it concerns, for `Evicting` and `Forced`.
    pub pods: Option<u32>,
    /// The cause that it is about, or else the retirement's most pressing one at the time.
    pub cause: Option<CauseKind>,
    /// For `Finished`.
    pub outcome: Option<Outcome>,
}

impl Entry {
    /// Formats the message of a `Finished` entry, the only place where an earlier attempt's reason is kept.
    pub(super) fn ending_message(outcome: Outcome, reason: &str) -> String {
        format!("{outcome}: {reason}")
    }

    /// Returns the reason from a message that [`Self::ending_message`] formatted.
    pub fn ending_reason(&self) -> Option<&str> {
        self.message.strip_prefix(&Self::ending_message(self.outcome?, ""))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum EntryKind {
    CauseAdded,
    CauseEnded,
    Finding,
    Waiting,
    Started,
    CapacityRaised,
    ReplacementReady,
    Rebooted,
    Cordoned,
    Evicting,
    Blocked,
    Remedy,
    Forced,
    Drained,
    WorkloadsReady,
    HookAnswered,
    Terminating,
    OutOfService,
    Undone,
    Warning,
    Finished,
}
