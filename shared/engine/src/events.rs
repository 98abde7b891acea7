//! Kubernetes Events. They are for people, so a failure to write one stops nothing.

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    blocker::Blocker,
    objects::{Event, Node, Pod, Subject},
    record::{CauseKind, Entry, EntryKind, Outcome},
    seconds,
    wake::WakeUp,
};

use crate::Engine;

const PARALLEL_WRITES: usize = 4;
const PUT_OFF_FOR: SignedDuration = seconds(30);
/// Well within the size of an SQS message.
const EVENTS_A_MESSAGE: usize = 50;

/// Whose Event reasons to use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    Offramp,
    Nth,
}

impl Dialect {
    pub fn of(policy: &offramp_core::policy::Policy) -> Self {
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
        let went_badly = matches!(
            entry.outcome,
            Some(Outcome::Forced | Outcome::Undrained | Outcome::GaveUp | Outcome::NeverJoined)
        );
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

pub(crate) fn deleted(pod: &Pod, message: String, at: Timestamp) -> Event {
    on_pod(pod, "deleted", true, "DeletedPastPdb", message, at)
}

pub(crate) fn held(pod: &Pod, blocker: &Blocker, at: Timestamp) -> Event {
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

impl Engine {
    /// Passes Events on to be written later, and returns those that it could not.
    pub(crate) async fn put_off_events(&self, events: Vec<Event>) -> Vec<Event> {
        let mut kept = Vec::new();
        for events in events.chunks(EVENTS_A_MESSAGE) {
            if self.cloud.wake(&WakeUp::Events { events: events.to_vec() }, PUT_OFF_FOR).await.is_err() {
                kept.extend_from_slice(events);
            }
        }
        kept
    }

    pub(crate) async fn write_events(&self, events: Vec<Event>, until: Timestamp) {
        let writes = stream::iter(events).for_each_concurrent(PARALLEL_WRITES, |event| async move {
            if let Err(fault) = self.cluster.record_event(&event).await {
                tracing::warn!(%fault, reason = event.reason, "could not write an Event");
            }
        });
        if tokio::time::timeout(self.clock.time_until(until), writes).await.is_err() {
            tracing::warn!("ran out of time to write Events");
        }
    }
}
