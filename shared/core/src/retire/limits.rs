//! The limits on waits. A failed call causes a wait, and a voluntary retirement gives up when one lasts too long.

use jiff::Timestamp;

use super::{
    cursor::Wait,
    effects,
    observation::Observation,
    planner::{Flow, Planner, REQUEUE_AFTER},
    terms::{Moves, Terms},
};
use crate::{
    error::{ApiError, ApiErrorKind},
    minutes,
    record::{
        Cause, FailingCall, Outcome, Status,
        blocker::{Blocker, Reason, Step},
    },
    seconds,
};

/// Records a failed call as the blocker, and returns when to try again.
pub(super) fn wait_out(planner: &mut Planner<'_>, error: &ApiError) -> Wait {
    let mut blocker = Blocker::by_error(error);
    if let Some((step, at)) = next_limit(planner.status()) {
        blocker = blocker.then(step, at);
    }
    let is_pressing =
        planner.deadline().is_some_and(|d| planner.now < d.at && d.at < planner.now + minutes(3));
    let pause = planner.retry_after(if is_pressing { seconds(5) } else { REQUEUE_AFTER });
    if error.kind == ApiErrorKind::Busy {
        planner.wait_for_turn(blocker, pause)
    } else {
        planner.block(blocker, pause)
    }
}

pub(super) fn unless_conflict(planner: &mut Planner<'_>, error: ApiError) -> Flow<Wait> {
    if error.kind == ApiErrorKind::Conflict { Err(error.into()) } else { Ok(wait_out(planner, &error)) }
}

/// Returns the deadline that ends the present wait if nothing else does.
fn next_limit(status: &Status) -> Option<(Step, Timestamp)> {
    let limit = |cause: &Cause| match cause.deadline? {
        at if cause.kind.is_interruption() => Some((Step::InstanceGoes, at)),
        at => cause.open_hook().map(|_| (Step::AnswerHook, at)),
    };
    status.causes.iter().filter_map(limit).min_by_key(|(_, at)| *at)
}

/// Returns when the retirement gives up, counting from this node's last progress.
pub(super) fn gives_up_at(seen: &Observation, status: &Status) -> Option<Timestamp> {
    let rules = seen.rules().ok()?;
    let progress = [
        status.started_at(),
        status.surge.as_ref().filter(|surge| surge.replacement().is_some()).map(|surge| surge.changed_at),
        status.repair_step.as_ref().and_then(|step| step.tried_at).map(|at| at + rules.repair.after.0),
        status.drain.as_ref().map(|drain| drain.progress_at),
    ];
    Some(progress.into_iter().flatten().max()? + rules.drain.give_up_after.0)
}

/// Whether the node is drained and is to stay so. Backing out would move its pods again, to retire its replacement.
fn stays_drained(status: &Status, terms: Terms) -> bool {
    status.is_drained()
        && status.outcome().is_none()
        && status.termination.is_none()
        && terms.moves == Moves::AllPods
        && !terms.cleans_up
}

/// Gives a voluntary route's wait its limit, and ends the retirement once that has passed.
pub(super) fn limit_voluntary_wait(
    planner: &mut Planner<'_>,
    ended: Result<Wait, ApiError>,
    terms: Terms,
) -> Flow<Wait> {
    let wait = match ended {
        Err(error) if error.kind == ApiErrorKind::Refused && stays_drained(planner.status(), terms) => {
            return Ok(retry_refused(planner, &error));
        }
        Err(error) => unless_conflict(planner, error)?,
        Ok(wait) => wait,
    };
    let (status, now) = (planner.status(), planner.now);
    let is_held_back = status.blockers.iter().any(|it| it.reason.is_a_stop() || it.reason == Reason::Held);
    let is_stuck = status.outcome().is_none()
        && status.termination.is_none()
        && (is_held_back || !status.awaits_place())
        && !status.blockers.iter().any(|blocker| blocker.reason.limits_itself())
        && (is_held_back || !stays_drained(planner.status(), terms));
    let keeps_cordon = status.drain.is_some() && terms.repairs_working_node;
    let Some((blocker, mut limit)) = status
        .blockers
        .first()
        .cloned()
        .zip(gives_up_at(planner.seen, planner.status()))
        .filter(|_| is_stuck)
    else {
        return Ok(wait);
    };
    // Giving up leaves the group one instance larger, so a refusal gets the time that any other undo gives it.
    if terms.cleans_up && blocker.reason == Reason::CallRefused {
        limit = limit.max(planner.record.status.fail(FailingCall::Terminate, now));
    }
    if now >= limit {
        let why = format!(
            "no progress for {}: {}",
            planner.seen.limits().drain.give_up_after,
            Blocker { next: None, ..blocker.clone() }
        );
        match blocker.reason {
            // A pause is no fault of this node's, so its causes go back to the queue.
            Reason::Paused | Reason::HeldByPause | Reason::GateClosed => {
                planner.record.status.conclude(Outcome::Cancelled, &why, now)
            }
            _ if planner.status().is_ahead() => planner.record.status.conclude(Outcome::Cancelled, &why, now),
            // `GaveUp` would leave the group one instance larger.
            reason
                if terms.cleans_up
                    && (reason.is_outage()
                        || matches!(reason, Reason::Brake | Reason::CapacityBusy | Reason::DoNotDisrupt)) =>
            {
                planner.record.status.conclude(Outcome::Cancelled, &why, now)
            }
            _ if keeps_cordon => {
                leave_cordoned(planner, &format!("the unhealthy node could not be drained; {why}"))
            }
            _ => planner.record.status.give_up(&why, now),
        }
        return Ok(Wait::Again);
    }
    let step = if keeps_cordon { Step::LeaveCordoned } else { Step::GiveUp };
    for blocker in &mut planner.record.status.blockers {
        if blocker.next.is_none_or(|next| next.at > limit || next.step == Step::GiveUp) {
            *blocker = blocker.clone().then(step, limit);
        }
    }
    Ok(if let Wait::Until(at) = wait { Wait::Until(at.min(limit)) } else { wait })
}

fn retry_refused(planner: &mut Planner<'_>, error: &ApiError) -> Wait {
    let limit = planner.record.status.fail(FailingCall::Terminate, planner.now);
    if planner.now < limit {
        return planner.block(
            Blocker::by_error(error).then(Step::LeaveCordoned, limit),
            planner.retry_after(REQUEUE_AFTER),
        );
    }
    leave_cordoned(planner, &format!("the node is drained, but a call to remove it was refused: {error}"));
    Wait::Again
}

/// Ends the retirement as `LeftCordoned`. The replacement runs the node's pods, so it stays.
fn leave_cordoned(planner: &mut Planner<'_>, why: &str) {
    if planner.status().has_usable_surge() {
        let command = match planner.seen.known_node().filter(|_| planner.seen.leaves_by_node_deletion()) {
            Some(node) => format!("kubectl delete node {}", node.name),
            None => format!(
                "aws autoscaling terminate-instance-in-auto-scaling-group --should-decrement-desired-capacity \
                 --instance-id {}",
                planner.id()
            ),
        };
        let fix = format!("when you no longer need it, run `{command}`");
        effects::abandon_surge(planner, &format!("the old instance is left running. Fix: {fix}"));
    }
    planner.record.status.conclude(Outcome::LeftCordoned, why, planner.now);
}
