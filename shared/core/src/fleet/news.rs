//! What people are told when a Roll's status or the fleet's summary changes.

use jiff::Timestamp;

use crate::{
    CauseKind,
    fleet::summary::{CircuitBreaker, CircuitBreakerKind, FleetSummary, GroupDrift},
    kubernetes::Detached,
    record::notification::{Notification, NotificationKind},
    roll::{Roll, RollPhase},
    text::printable,
};

/// Returns the notifications to send once `after` has been stored in place of `before`.
pub fn roll_news(before: &Roll, after: &Roll, now: Timestamp) -> Vec<Notification> {
    let has_become = |phase| before.status.phase != phase && after.status.phase == phase;
    let has_stalled = after.status.phase == RollPhase::Pending && after.is_stalled() && !before.is_stalled();
    let finished = after.status.stages_done.filter(|_| after.status.stages_done > before.status.stages_done);
    let is_refused = |roll: &Roll| roll.status.promotion.as_ref().is_some_and(|it| it.refusal.is_some());
    let message = &after.status.message;
    let news = [
        finished
            .map(|number| (NotificationKind::StageFinished, format!("stage {number} is over; {message}"))),
        has_become(RollPhase::AwaitingApproval).then(|| (NotificationKind::ApprovalDue, message.clone())),
        has_become(RollPhase::Halted).then(|| (NotificationKind::RollHalted, message.clone())),
        (has_stalled || (is_refused(after) && !is_refused(before)))
            .then(|| (NotificationKind::Finding, message.clone())),
    ];
    let notification = |(kind, message)| Notification {
        group: Some(after.spec.pool().name.into_owned()),
        cause: Some(CauseKind::Roll),
        ..Notification::of_fleet(kind, printable(&format!("roll {}: {message}", after.name)), now)
    };
    news.into_iter().flatten().map(notification).collect()
}

/// Returns a notification for each circuit breaker, unreadable object, detached pod and drift that is new.
pub fn fleet_news(summary: &FleetSummary, last: &FleetSummary, rolls: &[Roll]) -> Vec<Notification> {
    let now = summary.swept_at;
    let finding = |message: &String| Notification::of_fleet(NotificationKind::Finding, message.clone(), now);
    let was_on = |new: &CircuitBreaker| {
        last.brakes
            .iter()
            .any(|old| (old.kind, &old.scope, old.scope_kind) == (new.kind, &new.scope, new.scope_kind))
    };
    let is_known = |new: &GroupDrift| {
        rolls.iter().any(|roll| !roll.is_finished() && roll.concerns(&new.pool()))
            || last.drift.iter().any(|old| (&old.group, &old.target) == (&new.group, &new.target))
    };
    let breakers = summary.brakes.iter().filter(|it| !was_on(it)).map(|it| tripped(it, now));
    let unreadable = summary.unreadable.iter().filter(|it| !last.unreadable.contains(it)).map(finding);
    let drifted = summary.drift.iter().filter(|it| !is_known(it));
    let drifted = drifted.map(|it| Notification { group: Some(it.group.clone()), ..finding(&it.message) });
    let detached = summary.left_detached.iter().filter(|(node, _)| !last.left_detached.contains_key(*node));
    let detached = detached.map(|(node, why)| {
        finding(&format!(
            "a pod on {node} has no owner, because putting it back in its ReplicaSet was refused: {why}. Fix: allow \
             that to the Kubernetes group `offramp`, or delete the pod that is annotated {}",
            Detached::ANNOTATION
        ))
    });
    breakers.chain(unreadable).chain(detached).chain(drifted).collect()
}

fn tripped(breaker: &CircuitBreaker, at: Timestamp) -> Notification {
    let message = format!("repair has stopped: {}", printable(&breaker.message));
    Notification {
        group: breaker.scope.clone().filter(|_| breaker.kind != CircuitBreakerKind::ZoneUnhealthy),
        cause: Some(CauseKind::Repair),
        ..Notification::of_fleet(NotificationKind::Brake, message, at)
    }
}
