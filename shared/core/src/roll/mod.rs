//! The Roll resource: replacing the outdated instances of one group.

mod outdated;

use jiff::Timestamp;
pub use outdated::{outdated, refusal, target};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{InstanceId, Period, record::Condition};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Roll {
    pub name: String,
    /// Its `resourceVersion`. Absent until it is first stored.
    pub version: Option<String>,
    pub created_at: Timestamp,
    pub spec: RollSpec,
    pub status: RollStatus,
    /// Why its spec or status cannot be decoded. Both are then empty, and must not be acted on or stored.
    pub unreadable: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RollSpec {
    /// The Auto Scaling group. Its instances that differ from its launch template or configuration are replaced.
    #[schemars(length(min = 1, max = 255))]
    pub group: String,
    /// Replace every instance, outdated or not.
    #[serde(default)]
    pub all: bool,
    /// Also replace instances that are older than this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub older_than: Option<Period>,
    /// Start no further instance. Those under way finish.
    #[serde(default)]
    pub paused: bool,
    /// End the roll, and undo what it did to the instances that are still there.
    #[serde(default)]
    pub aborted: bool,
    /// Delete the Roll this long after it has finished. Unset: it stays, so that a GitOps sync never runs it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl_after_finished: Option<Period>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RollStatus {
    pub phase: RollPhase,
    /// What it waits for, or its result.
    pub message: String,
    /// `Finished` and `Succeeded`, for `kubectl wait`.
    pub conditions: Vec<Condition>,
    /// What the group launched from when the roll began.
    pub target: String,
    /// Set if the group's launch settings changed after that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changed_target: Option<String>,
    /// Why it is stopping, once replacements have failed to join.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub halted: Option<String>,
    pub total: u32,
    pub replaced: u32,
    pub set_aside: u32,
    /// Chosen once, when the roll begins.
    pub instances: Vec<RollInstance>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RollPhase {
    #[default]
    Pending,
    Running,
    Paused,
    // Aborted or halted, and still undoing.
    Stopping,
    Succeeded,
    // Over, with instances set aside or replaced without a clean drain.
    Incomplete,
    Halted,
    Aborted,
    Refused,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RollInstance {
    pub id: InstanceId,
    /// Why it is outdated.
    pub reason: String,
    pub state: RollState,
    /// Why it was set aside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocker: Option<String>,
    /// What happened to its pods or volumes, if it left without a clean drain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub harm: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RollState {
    Waiting,
    Retiring,
    Replaced,
    SetAside,
}

impl Roll {
    pub fn is_running(&self) -> bool {
        self.status.started_at.is_some() && !self.is_finished()
    }

    pub fn set_phase(&mut self, phase: RollPhase, message: String, now: Timestamp) {
        let status = &mut self.status;
        let is_over = !matches!(
            phase,
            RollPhase::Pending | RollPhase::Running | RollPhase::Paused | RollPhase::Stopping
        );
        let (reason, result) = (format!("{phase:?}"), if is_over { message.as_str() } else { "" });
        Condition::set(&mut status.conditions, "Finished", is_over, &reason, result, now);
        Condition::set(
            &mut status.conditions,
            "Succeeded",
            phase == RollPhase::Succeeded,
            &reason,
            result,
            now,
        );
        (status.phase, status.message, status.finished_at) = (phase, message, is_over.then_some(now));
    }

    pub fn is_finished(&self) -> bool {
        self.status.finished_at.is_some()
    }
}
