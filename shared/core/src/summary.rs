//! What a sweep saw. It is the note on the fleet Lease, where `offramp status` reads it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Held to admit voluntary retirements and to change a group's capacity.
pub const FLEET_LEASE: &str = "fleet";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct FleetSummary {
    pub swept_at: Timestamp,
    /// Managed instances that are in service.
    pub nodes: usize,
    pub budget: usize,
    pub budget_used: usize,
    pub active_retirements: usize,
    pub queued_retirements: usize,
    pub blocked_drains: usize,
    /// Blocked for 15 minutes or more.
    pub stuck_drains: usize,
    pub unhealthy_nodes: usize,
    /// Due for repair for 30 minutes and not being repaired.
    pub unrepaired_nodes: usize,
    pub empty_nodes: usize,
    pub brakes: Vec<CircuitBreaker>,
    /// The Retirements and Rolls that cannot be decoded, each with the reason and the fix.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unreadable: Vec<String>,
    /// The groups that have outdated instances.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub drift: Vec<GroupDrift>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupDrift {
    pub group: String,
    pub outdated: usize,
    /// What it would launch now.
    pub target: String,
    /// Why the oldest is outdated, and what happens next.
    pub message: String,
}

/// A reason why repair has stopped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CircuitBreaker {
    pub kind: CircuitBreakerKind,
    /// The group or zone. Absent: the whole cluster.
    pub scope: Option<String>,
    pub message: String,
}

impl CircuitBreaker {
    /// Whether it says that a node of this zone and group is caught in a wider failure.
    pub fn stops(&self, zone: &str, group: Option<&str>) -> bool {
        match (self.kind, self.scope.as_deref()) {
            (CircuitBreakerKind::ZoneUnhealthy, scope) => scope == Some(zone),
            (CircuitBreakerKind::TooManyUnhealthy, scope) => scope.is_none() || scope == group,
            (CircuitBreakerKind::HourlyLimit | CircuitBreakerKind::FailedJoins, _) => false,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum CircuitBreakerKind {
    TooManyUnhealthy,
    ZoneUnhealthy,
    HourlyLimit,
    FailedJoins,
}
