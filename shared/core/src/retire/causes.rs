//! Brings a retirement's causes up to date with what has been observed, and tells whether its instance is going.

use jiff::SignedDuration;

use super::{
    observation::Observation,
    planner::{Planner, REQUEUE_AFTER},
};
use crate::{
    CauseKind,
    aws::{Lifecycle, ownership::Ownership},
    kubernetes::{Node, node_changes::NodeChange},
    minutes,
    record::{Drain, Outcome, Status},
    seconds,
};

/// How long the pods of a node that has come back need to be Ready again.
const STEADY_AFTER: SignedDuration = seconds(30);

/// Brings the causes up to date with what was just observed.
pub(super) fn review_causes(planner: &mut Planner<'_>) {
    let (seen, now) = (planner.seen, planner.now);
    planner.record.observe_spec(now);
    review_readiness(planner);
    let status = &mut planner.record.status;
    if status.node.is_none() && seen.node() == Ok(None) && seen.is_up() == Some(true) {
        status.nodeless_at.take_if(|at| now >= *at + REQUEUE_AFTER);
        status.nodeless_at.get_or_insert(now);
    }
    let has_new_name =
        seen.known_node().zip(status.node.as_ref()).is_some_and(|(node, known)| node.name != *known);
    // A kubelet that registers under another name kills the pods that are bound to the old one.
    let may_have_pods = |drain: &&mut Drain| drain.remaining > 0 || drain.drained_at.is_none();
    if let Some(drain) = status.drain.as_mut().filter(|_| has_new_name).filter(may_have_pods) {
        (drain.node_changed, drain.cut_short) = (true, true);
        drain.lose(drain.remaining_pods.clone());
    }
    // The cordon stayed on the old Node, so the new one's pods are no latecomers.
    if has_new_name && seen.known_node().is_some_and(Node::is_ready) {
        status.drain.iter_mut().for_each(|drain| drain.left_schedulable = true);
    }
    // Whoever freed the pods may not have been able to store that, and their absence would look like a drain.
    if seen.known_node().is_some_and(|node| NodeChange::OutOfService.is_ours_on(node)) {
        status.drain.iter_mut().filter(|drain| drain.remaining > 0).for_each(Drain::lose_remaining);
    }
    if let Some(instance) = seen.instance() {
        planner.record.status.drop_overtaken_causes(instance, seen.known_node(), now);
    }
    if seen.ownership() == Some(Ownership::Foreign) && seen.is_up() == Some(true) {
        planner.record.status.withdraw(
            |_| true,
            Outcome::Cancelled,
            "the instance is not tagged as managed",
            now,
        );
    }
}

fn review_readiness(planner: &mut Planner<'_>) {
    let (Some(node), now) = (planner.seen.known_node(), planner.now) else { return };
    let since = &mut planner.record.status.unready_since;
    match Node::unready_since(node) {
        Some(at) => *since = since.or(Some(at.min(now))),
        None => {
            let ready_since = node.condition("Ready").and_then(|ready| ready.since);
            since.take_if(|_| {
                ready_since.is_none_or(|at| !(at - STEADY_AFTER..at + STEADY_AFTER).contains(&now))
            });
        }
    }
}

/// Whether the instance is down, or unknown to AWS for longer than a new instance can be.
pub(super) fn is_down(planner: &Planner<'_>) -> bool {
    let account = planner.seen.account();
    let is_forgotten = matches!((&account.instance, &account.member), (Ok(None), Ok(None)))
        && planner.status().started_at().is_some_and(|at| planner.now > at + minutes(2));
    planner.seen.is_confirmed_down() || is_forgotten
}

/// Whether the instance will leave whatever Offramp does.
pub(super) fn is_leaving(seen: &Observation, status: &Status) -> bool {
    let is_back = status.has_open_hook(CauseKind::LaunchHook) && status.has_only_ended_hooks();
    let is_taken_by_others = seen.lifecycle().is_some_and(Lifecycle::is_terminating)
        || seen.is_up() == Some(false)
        || (status.terminating_at.is_some() && seen.account().error().is_some());
    (status.is_involuntary() && !is_back)
        || status.termination.as_ref().is_some_and(|termination| termination.confirmed)
        || (is_taken_by_others && status.admitted_for().is_some())
}

/// Whether the node that the pods may need is launched only after this instance is terminated.
pub(super) fn goes_before_its_replacement(seen: &Observation, status: &Status) -> bool {
    let surge = status.surge.as_ref();
    (seen.lifecycle().is_some() || status.launch_fallback.is_some())
        && !surge.is_some_and(|it| it.is_usable() || it.replacement().is_some())
}
