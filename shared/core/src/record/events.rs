//! The Kubernetes Events that report on a retirement.

use jiff::Timestamp;

use crate::{
    CauseKind,
    kubernetes::{Event, Node, Pod, Subject},
    record::{Entry, EntryKind, Outcome, blocker::Blocker},
};

/// Whose Event reasons to use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Offramp,
    Nth,
}

impl Dialect {
    pub fn of(policy: &crate::policy::Policy) -> Self {
        if policy.nth_compatibility { Self::Nth } else { Self::Offramp }
    }

    pub fn on_node(self, node: &Node, entry: &Entry) -> Option<Event> {
        let reason = nth_reason(entry).filter(|_| self == Self::Nth).map(str::to_owned).or_else(|| {
            match entry.kind {
                // Another entry says the same at the same moment.
                EntryKind::Evicting => None,
                EntryKind::Started if entry.cause.is_some_and(CauseKind::is_involuntary) => None,
                kind => Some(format!("Retirement{kind:?}")),
            }
        })?;
        let went_badly = entry.outcome.is_some_and(|outcome| {
            outcome.is_harmful() || matches!(outcome, Outcome::GaveUp | Outcome::NeverJoined)
        });
        Some(Event {
            about: Subject::Node { name: node.name.clone(), uid: node.uid.clone() },
            key: format!("{}-{}", entry.at.as_second(), entry.number),
            warning: went_badly
                || matches!(
                    entry.kind,
                    EntryKind::Blocked | EntryKind::Forced | EntryKind::Finding | EntryKind::Warning
                ),
            reason,
            message: entry.message.clone(),
            at: entry.at,
        })
    }

    pub fn evicted(self, pod: &Pod, node: &Node, at: Timestamp) -> Event {
        let reason = if self == Self::Nth { "PodEviction" } else { "Evicted" };
        on_pod(
            pod,
            "evicted",
            false,
            reason,
            format!("Offramp evicted the pod to drain node {}", node.name),
            at,
        )
    }
}

pub fn deleted(pod: &Pod, message: String, at: Timestamp) -> Event {
    on_pod(pod, "deleted", true, "DeletedPastPdb", message, at)
}

pub fn held(pod: &Pod, blocker: &Blocker, at: Timestamp) -> Event {
    on_pod(pod, &format!("{:?}", blocker.reason).to_lowercase(), true, "BlocksDrain", blocker.to_string(), at)
}

fn on_pod(pod: &Pod, key: &str, warning: bool, reason: &str, message: String, at: Timestamp) -> Event {
    let about = Subject::Pod { name: pod.name.clone(), uid: pod.uid.clone() };
    Event { about, key: key.to_owned(), warning, reason: reason.to_owned(), message, at }
}

fn nth_reason(entry: &Entry) -> Option<&'static str> {
    Some(match (entry.kind, entry.cause?) {
        (EntryKind::CauseAdded, CauseKind::Spot) => "SpotInterruption",
        (EntryKind::CauseAdded, CauseKind::Rebalance) => "RebalanceRecommendation",
        (EntryKind::CauseAdded, CauseKind::Health) => "ScheduledEvent",
        (EntryKind::CauseAdded, CauseKind::InstanceDown) => "StateChange",
        (EntryKind::CauseAdded, CauseKind::TerminateHook) => "ASGLifecycle",
        (EntryKind::Cordoned, _) => "PreDrain",
        (EntryKind::Drained, _) => "CordonAndDrain",
        (EntryKind::Blocked, _) => "CordonAndDrainError",
        (EntryKind::HookAnswered, _) => "PostDrain",
        (EntryKind::Undone, _) => "CancelDrain",
        _ => return None,
    })
}
