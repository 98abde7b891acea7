//! What a record keeps of one pod.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    CauseKind,
    basics::time::whole_second,
    kubernetes::{ObjectName, Owner},
    record::blocker::Reason,
};

/// A pod that was on the node during a drain.
#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodEntry {
    #[serde(flatten)]
    pub pod: ObjectName,
    pub uid: String,
    pub owner: Option<Owner>,
    /// The retirement's most pressing cause when the pod was stopped.
    pub cause: Option<CauseKind>,
    /// When the drain first saw it.
    pub seen_at: Timestamp,
    /// What last kept it on the node.
    pub held_by: Option<Reason>,
    /// Absent while it is still there.
    pub how: Option<PodEnd>,
    pub ended_at: Option<Timestamp>,
    /// When its workload had as many Ready pods as before. Only a voluntary retirement waits to see that.
    pub ready_again_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PodEnd {
    Evicted,
    DeletedPastPdb,
    // It completed, something else stopped it, or the answer to its eviction was lost.
    Left,
    // It went down with the machine.
    Lost,
    // The retirement ended without it.
    Stayed,
}

impl PodEntry {
    /// Whether this is the pod's current entry. A pod that has stayed gets another entry in the next attempt.
    pub(super) fn is_of(&self, uid: &str) -> bool {
        self.uid == uid && self.how != Some(PodEnd::Stayed)
    }

    pub(super) fn end(&mut self, how: PodEnd, cause: Option<CauseKind>, now: Timestamp) {
        self.how = Some(how);
        if self.ended_at.is_none() {
            (self.ended_at, self.cause) = (Some(whole_second(now)), cause.or(self.cause));
        }
    }
}
