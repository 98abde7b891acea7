//! The Pause resource: one person's reason why voluntary retirements must not begin to evict.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::CauseKind;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pause {
    pub name: String,
    pub spec: PauseSpec,
    /// Why its spec cannot be decoded. `spec` is then empty, so the Pause holds everything.
    pub unreadable: Option<String>,
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PauseSpec {
    /// Why nothing may start.
    #[schemars(length(max = 300))]
    pub reason: Option<String>,
    /// Whom to ask about it. `offramp pause NAME` enters the caller's Kubernetes user.
    #[schemars(length(max = 300))]
    pub by: Option<String>,
    /// When it begins. Unset: at once.
    pub from: Option<Timestamp>,
    /// When it ends. Unset: when the Pause is deleted.
    pub until: Option<Timestamp>,
    /// Auto Scaling groups, managed node groups or Karpenter NodePools, by name. Empty: all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<String>,
    /// The voluntary causes that wait. Empty: all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<CauseKind>,
}

impl Pause {
    pub fn has_ended(&self, now: Timestamp) -> bool {
        self.spec.until.is_some_and(|until| now >= until)
    }

    pub(crate) fn is_in_force(&self, now: Timestamp) -> bool {
        self.spec.from.is_none_or(|from| from <= now) && !self.has_ended(now)
    }

    /// Whether the Pause holds this cause now. `names` are the names of the instance's group.
    pub fn holds(&self, cause: CauseKind, names: &[&str], now: Timestamp) -> bool {
        let PauseSpec { groups, causes, .. } = &self.spec;
        self.is_in_force(now)
            && (groups.is_empty() || groups.iter().any(|group| names.contains(&group.as_str())))
            && (causes.is_empty() || causes.contains(&cause))
    }
}

impl std::fmt::Display for Pause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.name)?;
        self.spec.by.iter().try_for_each(|by| write!(f, " by {by}"))?;
        self.unreadable.iter().chain(&self.spec.reason).try_for_each(|why| write!(f, " ({why})"))
    }
}
