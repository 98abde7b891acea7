//! What a sweep saw. It is the note on the fleet Lease, where `offramp status` reads it.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    CauseKind, minutes,
    policy::Mode,
    pool::{PoolId, PoolKind},
    record::{Entry, EntryKind, Outcome, Record},
};

/// The time within which a sweep has read any timeline entry. It exceeds a worker's run plus a sweep's.
const STORED_WITHIN: SignedDuration = minutes(2);
const TRIM_EVERY: SignedDuration = minutes(60);

/// The most groups that each list of the summary has, since its Lease has limited room.
pub(super) const GROUPS_LISTED: usize = 300;

/// The Lease that is held to admit voluntary retirements and to change a group's capacity.
pub const FLEET_LEASE: &str = "fleet";

#[skip_serializing_none]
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
    /// The drains that have been blocked for 15 minutes or more.
    pub stuck_drains: usize,
    pub unhealthy_nodes: usize,
    /// The nodes that have been due for repair for 30 minutes and are not being repaired.
    pub unrepaired_nodes: usize,
    pub empty_nodes: usize,
    pub brakes: Vec<CircuitBreaker>,
    /// The Retirements and Rolls that cannot be decoded, each with the reason and the fix.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unreadable: Vec<String>,
    /// By node, why its pods may not be put back in their ReplicaSets.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub left_detached: BTreeMap<String, String>,
    /// Since when EC2's status checks and scheduled events could not be read.
    pub status_checks_unread_since: Option<Timestamp>,
    /// Warnings that status checks have long gone unread, or that a node fails a check which starts no repair.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub status_check_warnings: Vec<String>,
    /// The groups and NodePools that launch an image which has failed, each with the reason and the fix.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failed_images: Vec<String>,
    /// The groups that have outdated instances.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub drift: Vec<GroupDrift>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupSummary>,
    /// The names of the groups and NodePools that have no instance, as commands take them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub empty_groups: Vec<String>,
    pub sweep_queue: Option<SweepQueue>,
    #[serde(skip_serializing_if = "Switches::are_off")]
    pub switches: Switches,
    pub totals: Option<Totals>,
    /// When PastRetirements are next expired. Absent while there have been none.
    pub history_trim_at: Option<Timestamp>,
}

impl FleetSummary {
    /// Decodes the Lease's note. `None` if there is none, or it cannot be decoded.
    pub fn from_note(note: Option<&str>) -> Option<Self> {
        serde_json::from_str(note?).ok()
    }

    /// Returns every name of the listed groups and NodePools, as commands take them.
    pub fn pool_names(&self) -> impl Iterator<Item = String> {
        let listed = self.groups.iter().flat_map(|group| [group.pool().argument(), group.argument()]);
        listed.chain(self.empty_groups.iter().cloned())
    }

    /// Whether no group was left out for lack of room.
    pub fn lists_every_group(&self) -> bool {
        self.groups.len().max(self.empty_groups.len()) < GROUPS_LISTED
    }

    /// Adds what only earlier sweeps know. Returns whether PastRetirements are to be expired now.
    pub(crate) fn follow(&mut self, last: Option<&Self>, records: &[Record], has_archive: bool) -> bool {
        let now = self.swept_at;
        for group in &mut self.groups {
            let drift =
                self.drift.iter().find(|drift| (&drift.group, drift.kind) == (&group.name, group.kind));
            group.outdated = drift.map_or(group.outdated, |drift| drift.outdated);
        }
        let mut totals =
            last.and_then(|last| last.totals.clone()).filter(|it| it.until <= now).unwrap_or_default();
        let until = now - STORED_WITHIN;
        totals.count(records.iter().flat_map(|record| record.status.entries_after(0)), until);
        self.totals = Some(totals);
        let due_at = last.and_then(|last| last.history_trim_at).or(has_archive.then_some(now));
        let is_due = due_at.is_some_and(|at| at <= now || at > now + TRIM_EVERY * 2);
        self.history_trim_at = if is_due { Some(now + TRIM_EVERY) } else { due_at };
        is_due
    }
}

/// What people have switched on, so that the next sweep can report a change.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Switches {
    pub paused: bool,
    /// Who has paused Offramp, why and until when.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub pause_note: String,
    pub teardown: bool,
    /// The policy's `teardownUntil`, while that is ahead.
    pub teardown_until: Option<Timestamp>,
    /// The Pauses in force, by name, each with what it holds, for whom and until when.
    pub pauses: BTreeMap<String, String>,
}

impl Switches {
    fn are_off(&self) -> bool {
        *self == Self::default()
    }
}

/// Where a command can ask for a sweep. With this, it needs no permission but to send there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SweepQueue {
    pub url: String,
    pub region: String,
}

/// An Auto Scaling group or Karpenter NodePool.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GroupSummary {
    pub name: String,
    #[serde(skip_serializing_if = "PoolKind::is_default")]
    pub kind: PoolKind,
    /// The managed node group that it backs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_group: Option<String>,
    pub size: usize,
    /// How many of its nodes have each kubelet version. The rarest of many count as `other`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub kubelets: BTreeMap<String, usize>,
    /// The same for AMIs.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub images: BTreeMap<String, usize>,
    pub outdated: usize,
    pub unhealthy: usize,
    /// Its `repair.mode`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repair: Option<Mode>,
    pub budget: usize,
    pub budget_used: usize,
    /// The worst thing that keeps one of its nodes in the queue, or blocks a drain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_by: Option<String>,
}

/// Running counts, which outlast the records and so never fall.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Totals {
    /// The time up to which timeline entries are counted.
    pub until: Timestamp,
    pub retirements: Vec<Total>,
    pub pods_forced: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Total {
    pub cause: Option<CauseKind>,
    pub outcome: Outcome,
    pub count: u64,
}

impl Totals {
    pub fn count<'a>(&mut self, entries: impl Iterator<Item = &'a Entry>, until: Timestamp) {
        for entry in entries.filter(|entry| self.until < entry.at && entry.at <= until) {
            let forced = (entry.kind == EntryKind::Forced).then(|| entry.pods.unwrap_or(1));
            self.pods_forced = self.pods_forced.saturating_add(forced.unwrap_or(0).into());
            let Some(outcome) = entry.outcome else { continue };
            match self.retirements.iter_mut().find(|it| (it.cause, it.outcome) == (entry.cause, outcome)) {
                Some(total) => total.count = total.count.saturating_add(1),
                None => self.retirements.push(Total { cause: entry.cause, outcome, count: 1 }),
            }
        }
        self.until = self.until.max(until);
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupDrift {
    pub group: String,
    #[serde(default, skip_serializing_if = "PoolKind::is_default")]
    pub kind: PoolKind,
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
    #[serde(default, skip_serializing_if = "PoolKind::is_default")]
    pub scope_kind: PoolKind,
    pub message: String,
}

impl GroupSummary {
    pub fn pool(&self) -> PoolId<'_> {
        PoolId { name: self.name.as_str().into(), kind: self.kind }
    }

    /// Returns the name by which people know it, as commands take it.
    pub fn argument(&self) -> String {
        self.node_group.clone().unwrap_or_else(|| self.pool().argument())
    }
}

impl GroupDrift {
    pub fn pool(&self) -> PoolId<'_> {
        PoolId { name: self.group.as_str().into(), kind: self.kind }
    }
}

impl CircuitBreaker {
    /// Returns a circuit breaker for a pool or, with none, for the whole cluster.
    pub(crate) fn on(pool: Option<&PoolId<'_>>, kind: CircuitBreakerKind, message: String) -> Self {
        let (scope, scope_kind) = pool.map(|pool| (pool.name.to_string(), pool.kind)).unzip();
        Self { kind, scope, scope_kind: scope_kind.unwrap_or_default(), message }
    }

    /// Whether it says that a node of this zone and group is caught in a wider failure.
    pub fn stops(&self, zone: &str, pool: Option<PoolId<'_>>) -> bool {
        match (self.kind, self.scope.as_deref()) {
            (CircuitBreakerKind::ZoneUnhealthy, scope) => scope == Some(zone),
            (CircuitBreakerKind::TooManyUnhealthy, scope) => {
                scope.is_none_or(|name| pool == Some(PoolId { name: name.into(), kind: self.scope_kind }))
            }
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
