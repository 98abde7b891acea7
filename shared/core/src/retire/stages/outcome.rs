//! How an instance has left, as far as can be told.

use jiff::{SignedDuration, Timestamp};

use crate::{
    aws::InstanceState,
    kubernetes::{Node, node_changes::NodeChange},
    minutes,
    record::{Cause, Outcome, Status},
    retire::{
        calls::Store,
        cursor::Wait,
        observation::Observation,
        planner::{Flow, Planner},
    },
    seconds,
};

/// The least time in which an instance registers a Node and starts a pod.
const QUICKEST_JOIN: SignedDuration = seconds(40);
/// How long after a machine went down a first list of its pods proves nothing.
const LATE_FIRST_LOOK: SignedDuration = minutes(4);

pub(super) fn outcome_of_leaving(planner: &Planner<'_>, how: &str) -> (Outcome, String) {
    // One that was terminated on its way into the pool may have been serving until then.
    let is_terminated = planner.seen.instance().is_some_and(|it| it.state == InstanceState::Terminated);
    let is_pooled = planner
        .seen
        .lifecycle()
        .is_some_and(|it| it.is_pooled() && !(is_terminated && it.0.contains("Pending")));
    match (
        planner.status().departure(how, planner.seen.limits().drain.local_volumes, is_pooled),
        earlier_departure(planner.seen, planner.status()),
    ) {
        // A stopped instance's termination finds no pods, because they went when it stopped.
        ((Outcome::Drained, _), Some(earlier)) if earlier != Outcome::Drained => {
            (earlier, format!("{how}; it had gone down earlier without a clean drain, as the timeline says"))
        }
        ((Outcome::Drained, _), None) if !is_pooled && may_have_joined_unseen(planner) => {
            (Outcome::Undrained, format!("{how}; Offramp could not check whether it had joined the cluster"))
        }
        ((Outcome::Drained, _), None) if !is_pooled && may_have_emptied_unseen(planner) => {
            (Outcome::Undrained, format!("{how}; its pods were gone before they could be recorded"))
        }
        (departure, _) => departure,
    }
}

/// Returns the earliest time at which the machine may have gone down.
fn went_at(status: &Status, now: Timestamp) -> Timestamp {
    let ended_at = |cause: &Cause| match &cause.hook {
        Some(hook) => hook.settled_at,
        None => Some(cause.deadline.unwrap_or(cause.at)),
    };
    status.involuntary_causes().filter_map(ended_at).fold(now, Timestamp::min)
}

/// Whether another wake-up, which could store nothing, may have freed the pods before this one first listed them.
fn may_have_emptied_unseen(planner: &Planner<'_>) -> bool {
    let status = planner.status();
    let Some(drain) = status.drain.as_ref().filter(|drain| drain.pods == 0) else { return false };
    let was_freed = planner.seen.known_node().is_some_and(|it| NodeChange::OutOfService.is_ours_on(it));
    // With no pods to move, any that it saw were skipped, and they are what was freed.
    let skips_pods = status.has_seen_pods_since(drain.started_at);
    status.node.is_some()
        && status.termination.is_none()
        && ((was_freed && drain.claims.is_empty() && !skips_pods)
            || drain.started_at > went_at(planner.status(), planner.now) + LATE_FIRST_LOOK)
}

/// Whether the instance may have joined unobserved. A Node goes soon after its machine, so a late look proves nothing.
fn may_have_joined_unseen(planner: &Planner<'_>) -> bool {
    let (status, went_at) = (planner.status(), went_at(planner.status(), planner.now));
    let looks = [status.nodeless_at, status.drained_at()];
    let in_time = looks.into_iter().flatten().filter(|at| *at <= went_at + QUICKEST_JOIN);
    let nodeless_at = in_time.max().max(planner.seen.instance().map(|instance| instance.launched_at));
    status.node.is_none()
        && status.termination.is_none()
        && nodeless_at.is_none_or(|at| went_at > at + QUICKEST_JOIN)
}

/// Whether our taint has removed the node's pods, and no earlier attempt has accounted for them.
pub(super) fn was_freed(planner: &Planner<'_>, node: &Node) -> bool {
    NodeChange::OutOfService.is_ours_on(node) && earlier_departure(planner.seen, planner.status()).is_none()
}

/// Returns how the instance left in an earlier attempt, if it has not been started since.
fn earlier_departure(seen: &Observation, status: &Status) -> Option<Outcome> {
    let launched_at = seen.instance().map(|instance| instance.launched_at);
    let attempts = status.earlier_attempts.iter().filter(|attempt| attempt.finished_at >= launched_at);
    attempts.filter_map(|attempt| attempt.outcome).find(|outcome| outcome.left())
}

/// Records how the instance left. Is done if there is no surge, so that the cleanup needs no further reconcile.
pub(super) fn set_outcome(planner: &mut Planner<'_>) -> Flow {
    let has_stopped =
        planner.seen.instance().is_some_and(|instance| instance.state == InstanceState::Stopped);
    let (outcome, why) = outcome_of_leaving(
        planner,
        if has_stopped { "the instance stopped" } else { "the instance was terminated" },
    );
    planner.record.status.conclude(outcome, &why, planner.now);
    planner.store(Store::BestEffort)?;
    if planner.status().surge.is_none() && planner.seen.storage.is_ok() { Ok(()) } else { Wait::Again.end() }
}
