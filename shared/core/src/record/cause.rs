use std::fmt;

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    CauseKind, Period,
    aws::{HookResult, notice::Destination},
    minutes,
    pool::PoolRef,
};

/// How long before its maintenance window a Health cause overrides do-not-disrupt and windows.
pub(crate) const URGENT_FOR: SignedDuration = minutes(60);
/// How long EC2 may still say `running` after it has announced another state.
pub(crate) const STATE_LAG: SignedDuration = minutes(1);

/// A reason for an instance to leave.
#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Cause {
    pub kind: CauseKind,
    /// Tells causes of one kind apart: a hook's name, a Health event, a Roll's name, a fault.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// When it arose.
    pub at: Timestamp,
    /// When the instance goes, when a hook gets its answer, or when a maintenance window opens.
    pub deadline: Option<Timestamp>,
    /// A Health event's code, a person's reason, or what is wrong with the node.
    pub detail: Option<String>,
    /// Who made a manual request, if known.
    pub by: Option<String>,
    pub hook: Option<Hook>,
    /// Where the replacement comes from, if a Roll moves the node to another group or NodePool.
    pub to: Option<PoolRef>,
}

/// A lifecycle action that waits for Offramp.
#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    pub group: String,
    pub token: Option<String>,
    pub destination: Destination,
    /// When Offramp first saw it waiting. The time for a drain counts from then.
    pub seen_at: Option<Timestamp>,
    /// Absent until the hook could be described.
    pub terms: Option<HookTerms>,
    pub heartbeat_at: Option<Timestamp>,
    /// Stored before it is sent.
    pub result: Option<HookResult>,
    /// When Auto Scaling took the answer, or said that it no longer waits.
    pub settled_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HookTerms {
    pub heartbeat_timeout: Period,
    /// The longest that heartbeats can hold the instance.
    pub global_timeout: Period,
    /// ABANDON keeps the instance running.
    pub retains: bool,
    /// Another party has a hook on the same transition, which ABANDON would cut short.
    pub shared: bool,
}

impl Cause {
    pub fn new(kind: CauseKind, key: impl Into<String>, at: Timestamp) -> Self {
        Self { kind, key: key.into(), at, deadline: None, detail: None, by: None, hook: None, to: None }
    }

    #[must_use]
    pub fn with_detail(self, detail: &str) -> Self {
        Self { detail: Some(crate::text::clip(detail, 200)), ..self }
    }

    /// Returns its hook, if that still waits for an answer.
    pub fn open_hook(&self) -> Option<&Hook> {
        self.hook.as_ref().filter(|hook| hook.settled_at.is_none())
    }

    /// Whether the two are one cause. Interruptions with different deadlines are not: either may be a false alarm.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.kind, &self.key) == (other.kind, &other.key)
            && (self.deadline == other.deadline || !self.kind.is_interruption())
    }

    /// The key prefix of an unused replacement's cause, if pods that were moved there have not settled.
    pub(crate) const BACK_OUT: &str = "back-out:";

    /// Returns the instance that an unused replacement was launched for.
    pub(crate) fn launched_for(&self) -> Option<crate::InstanceId> {
        let (id, _) = self.key.split_once('/').filter(|_| self.kind == CauseKind::Surplus)?;
        id.trim_start_matches(Self::BACK_OUT).parse().ok()
    }

    /// Whether it removes a replacement whose pods have not settled. Pods may be down until then, so it skips waits.
    pub fn is_back_out(&self) -> bool {
        self.kind == CauseKind::Surplus && self.key.starts_with(Self::BACK_OUT)
    }

    /// Whether it is EKS's drain in an update that a Roll has started. The key is then the Roll's name.
    pub(crate) fn is_own_update(&self) -> bool {
        self.kind == CauseKind::OtherDrain && !self.key.is_empty()
    }

    /// Merges another copy of this cause into it. Returns `false` if the other is a new lifecycle action instead.
    pub(super) fn merge(&mut self, other: &Self) -> bool {
        match (&mut self.hook, &other.hook) {
            (Some(known), Some(new)) => {
                let is_same_action = match (&known.token, &new.token) {
                    (Some(known), Some(new)) => known == new,
                    // An action that began after this one was found is the next, whether or not its end was seen.
                    (None, Some(_)) if other.at > self.at + STATE_LAG => false,
                    _ => known.settled_at.is_none(),
                };
                if is_same_action && known.token.is_none() && new.token.is_some() {
                    (known.token, known.destination) = (new.token.clone(), new.destination);
                    self.at = self.at.min(other.at);
                }
                return is_same_action;
            }
            // Maintenance can be rescheduled, so the latest notice wins.
            _ if self.kind == CauseKind::Health => {
                if other.at > self.at && other.deadline != self.deadline {
                    (self.at, self.deadline) = (other.at, other.deadline);
                }
            }
            _ => self.at = self.at.min(other.at),
        }
        true
    }

    /// Returns the start of a Health cause's maintenance window, if that was announced ahead of time.
    pub(crate) fn window_opens_at(&self) -> Option<Timestamp> {
        self.deadline.filter(|opens| self.kind == CauseKind::Health && *opens > self.at)
    }

    /// Whether its maintenance window opens within the hour, or has opened.
    pub fn is_urgent(&self, now: Timestamp) -> bool {
        self.window_opens_at().is_some_and(|opens| now >= opens - URGENT_FOR)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            // A lifecycle action does not say why the group terminates the instance.
            CauseKind::TerminateHook => {
                f.write_str("termination by Auto Scaling, such as a scale-in or an instance refresh")
            }
            CauseKind::Roll => write!(f, "{} {}", self.kind, self.key),
            CauseKind::Manual => write!(f, "{} by {}", self.kind, crate::text::user(self.by.as_deref())),
            kind => write!(f, "{kind}"),
        }?;
        self.detail.as_ref().map_or(Ok(()), |detail| write!(f, " ({detail})"))
    }
}

/// A cause that has ended, kept so that a late copy of its notice changes nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClosedCause {
    pub kind: CauseKind,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
    pub closed_at: Timestamp,
    /// Sweeps do not raise it again before this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_at: Option<Timestamp>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seconds;

    fn hook_at(second: i64, token: Option<&str>) -> Cause {
        let hook = Hook {
            group: "workers".into(),
            token: token.map(Into::into),
            destination: Destination::Ec2,
            seen_at: None,
            terms: None,
            heartbeat_at: None,
            result: None,
            settled_at: None,
        };
        let at = Timestamp::UNIX_EPOCH + seconds(second);
        Cause { hook: Some(hook), ..Cause::new(CauseKind::TerminateHook, "drain", at) }
    }

    #[test]
    fn a_hook_that_a_sweep_found_does_not_lend_its_deadline_to_a_later_one() {
        let is_merged = |second| hook_at(100, None).merge(&hook_at(second, Some("token")));
        assert_eq!([0, 105, 600].map(is_merged), [true, true, false]);
    }
}
