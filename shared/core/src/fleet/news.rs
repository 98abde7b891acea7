//! What people are told when a Roll's status or the fleet's summary changes.

use jiff::Timestamp;

use crate::{
    CauseKind,
    fleet::summary::{CircuitBreaker, CircuitBreakerKind, FleetSummary, GroupDrift, Switches},
    kubernetes::Detached,
    record::notification::{Notification, NotificationKind, names_a_fix},
    roll::{Roll, RollPhase},
    text::moment,
};

/// Returns the notifications to send once `after` has been stored in place of `before`.
pub fn roll_news(before: &Roll, after: &Roll, now: Timestamp) -> Vec<Notification> {
    let (group, message) = (after.spec.pool().name.into_owned(), &after.status.message);
    let subject = match &after.spec.to {
        Some(to) => format!("the move of {group} to {}", to.id().name),
        None if after.status.goes_back => format!("the rollback of {group}"),
        None => format!("the roll of {group}"),
    };
    let notification = |kind, what: &str, message: &str| {
        let (headline, message) = (format!("{subject} {what}"), format!("roll {}: {message}", after.name));
        Notification {
            group: Some(group.clone()),
            cause: Some(CauseKind::Roll),
            ..Notification::of_fleet(kind, &headline, &message, now)
        }
    };
    let change = change_of(before, after).map(|(kind, what)| notification(kind, what, message));
    let stage = after.status.stages_done.filter(|_| after.status.stages_done > before.status.stages_done);
    let stage = stage.map(|number| {
        // They do not count as replaced yet.
        let has_kept_nodes = after.status.instances.iter().any(|it| it.kept_in == Some(number));
        let message = if has_kept_nodes { "its old nodes can now be terminated" } else { message };
        let (what, message) =
            (format!("has finished stage {number}"), format!("stage {number} is over; {message}"));
        Notification {
            important: change.is_none(),
            ..notification(NotificationKind::StageFinished, &what, &message)
        }
    });
    stage.into_iter().chain(change).collect()
}

/// Returns the kind of notification that this change needs, if any, and its headline's last words.
fn change_of(before: &Roll, after: &Roll) -> Option<(NotificationKind, &'static str)> {
    use NotificationKind::{ApprovalDue, Finding, RollFinished, RollHalted, Switch};
    let is_refused = |roll: &Roll| roll.status.promotion.as_ref().is_some_and(|it| it.refusal.is_some());
    Some(match (before.status.phase, after.status.phase) {
        _ if is_refused(after) && !is_refused(before) => (Finding, "cannot promote its AMI"),
        (_, RollPhase::Pending) if after.is_stalled() && !before.is_stalled() => (Finding, "cannot start"),
        (before, after) if before == after => return None,
        (_, RollPhase::AwaitingApproval) => (ApprovalDue, "needs your approval"),
        (_, RollPhase::Halted) => (RollHalted, "has halted"),
        (_, RollPhase::Succeeded) => (RollFinished, "has succeeded"),
        (_, RollPhase::Incomplete) => (RollFinished, "has ended incomplete"),
        (_, RollPhase::Aborted) => (RollFinished, "was aborted"),
        (_, RollPhase::Refused) => (RollFinished, "was refused"),
        (_, RollPhase::Paused) => (Switch, "is paused"),
        (RollPhase::Paused, RollPhase::Running | RollPhase::Soaking) => (Switch, "has resumed"),
        _ => return None,
    })
}

/// Returns a notification for each switch that has changed, and each circuit breaker, unreadable object, detached pod
/// and drift that is new.
pub fn fleet_news(summary: &FleetSummary, last: &FleetSummary, rolls: &[Roll]) -> Vec<Notification> {
    let now = summary.swept_at;
    let finding = |headline: &str, message: &str| {
        Notification::of_fleet(NotificationKind::Finding, headline, message, now)
    };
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
    let unreadable = summary.unreadable.iter().filter(|it| !last.unreadable.contains(it));
    let unreadable = unreadable.map(|message| finding("a Retirement or Roll cannot be read", message));
    let drifted = summary.drift.iter().filter(|it| !is_known(it)).map(|it| Notification {
        group: Some(it.group.clone()),
        important: names_a_fix(&it.message),
        ..finding(&format!("{} has outdated nodes", it.group), &it.message)
    });
    let detached = summary.left_detached.iter().filter(|(node, _)| !last.left_detached.contains_key(*node));
    let detached = detached.map(|(node, why)| {
        let message = format!(
            "a pod on {node} has no owner, because putting it back in its ReplicaSet was refused: {why}. Fix: allow \
             that to the Kubernetes group `offramp`, or delete the pod that is annotated {}",
            Detached::ANNOTATION
        );
        finding("a pod is left without its ReplicaSet", &message)
    });
    let switched = switch_news(&summary.switches, &last.switches, now);
    breakers.chain(unreadable).chain(detached).chain(drifted).chain(switched).collect()
}

fn switch_news(present: &Switches, last: &Switches, now: Timestamp) -> Vec<Notification> {
    let mut news = Vec::new();
    let mut tell = |headline: &str, message: &str| {
        news.push(Notification::of_fleet(NotificationKind::Switch, headline, message, now))
    };
    match (last.paused, present.paused) {
        (false, true) => tell(
            "Offramp is paused",
            format!(
                "Rolls, repairs and requested retirements have stopped where they are. Spot interruptions and scale-ins \
                 are still drained. To go on, run `offramp resume`. {}",
                present.pause_note
            )
            .trim_end_matches(['.', ' ']),
        ),
        (true, false) => tell("Offramp has resumed", "Rolls, repairs and requested retirements can go on"),
        _ => {}
    }
    if present.teardown && (!last.teardown || present.teardown_until > last.teardown_until) {
        let when = present
            .teardown_until
            .map_or("While the cluster is being deleted".into(), |at| format!("Until {}", moment(at)));
        tell(
            "teardown is on",
            &format!("{when}, drains delete pods despite their PDBs, and Offramp replaces no node"),
        );
    } else if last.teardown && !present.teardown {
        tell("teardown is off", "Drains respect PDBs again, and Offramp can replace nodes");
    }
    for (name, message) in present.pauses.iter().filter(|(name, _)| !last.pauses.contains_key(*name)) {
        tell(&format!("Pause {name} has begun"), message);
    }
    for name in last.pauses.keys().filter(|name| !present.pauses.contains_key(*name)) {
        tell(
            &format!("Pause {name} has ended"),
            &format!("The retirements that only Pause {name} held can start"),
        );
    }
    news
}

fn tripped(breaker: &CircuitBreaker, at: Timestamp) -> Notification {
    let message = format!(
        "repair has stopped: {}. Fix: find what the nodes have in common; `offramp retire NODE` still replaces one",
        breaker.message
    );
    Notification {
        group: breaker.scope.clone().filter(|_| breaker.kind != CircuitBreakerKind::ZoneUnhealthy),
        cause: Some(CauseKind::Repair),
        ..Notification::of_fleet(
            NotificationKind::Brake,
            "a circuit breaker has stopped repairs",
            &message,
            at,
        )
    }
}
