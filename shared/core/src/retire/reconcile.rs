//! One reconcile: the hooks, the choice of a route, its stages, and when the next reconcile is due.

use jiff::{SignedDuration, Timestamp};

use super::{
    calls::Store,
    causes,
    cursor::{Ended, Position, Wait},
    effects, hooks, limits,
    observation::{Caller, Observation},
    planner::{Flow, Halt, Plan, Planner, REQUEUE_AFTER, caught},
    requests::Unlock,
    route::Route,
    stages::{self, capacity_lock, cleanup, removals},
    terms::{Terms, repair_action},
};
use crate::{
    CauseKind,
    error::{Api, ApiErrorKind},
    minutes,
    policy::RepairAction,
    record::{Record, blocker::Reason},
    seconds,
};

/// The longest wait that is spent in the function rather than in the queue.
const LONGEST_SLEEP: SignedDuration = seconds(3);

/// When the next reconcile is due.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Requeue {
    pub at: Timestamp,
    /// It is worth waiting for in this invocation.
    pub in_process: bool,
}

pub fn plan(seen: &Observation, record: Record, now: Timestamp) -> Plan<Requeue> {
    let mut planner = Planner::new(seen, record, now);
    if let Position::Stage(route, _) = planner.cursor.at {
        let terms = Terms::of(route, seen, planner.status(), now);
        removals::record_removals(&mut planner, &seen.removals, terms);
    }
    effects::take_effects(&mut planner);
    let result = reconcile(&mut planner);
    planner.into_plan(result)
}

/// Runs the reconcile from its cursor. Hooks are handled before and after the route, however that ends.
fn reconcile(planner: &mut Planner<'_>) -> Flow<Requeue> {
    if let Some(error) = planner.seen.timed_out.as_ref().filter(|_| planner.cursor.is_on_route()) {
        let wait = limits::wait_out(planner, error);
        planner.cursor.at = Position::AnswerOverdueHooks(wait);
        planner.forget_answers();
    }
    loop {
        planner.cursor.at = match planner.cursor.at.clone() {
            Position::Review => {
                causes::review_causes(planner);
                Position::Heartbeat
            }
            Position::Heartbeat => hooks::send_heartbeats(planner).map(|()| Position::ChooseRoute)?,
            Position::ChooseRoute => match caught(choose_route(planner))? {
                Ok(route) => Position::Stage(route, 0),
                Err(error) => Position::AnswerOverdueHooks(limits::unless_conflict(planner, error)?),
            },
            Position::Stage(route, stage) => {
                let ended = match stages::run_stage(planner, route, stage) {
                    Ok(()) => Ok(None),
                    Err(Halt::Wait(wait)) => Ok(Some(wait)),
                    Err(Halt::Failed(error)) => Err(error),
                    Err(request) => return Err(request),
                };
                match unlock_after(planner, &ended) {
                    Some(unlock) => Position::Unlock { route, stage, ended, unlock },
                    None => after_stage(planner, route, stage, ended)?,
                }
            }
            Position::Unlock { route, stage, ended, unlock } => {
                let stored = caught(planner.act(unlock))?;
                after_stage(planner, route, stage, ended.and_then(|wait| stored.map(|()| wait)))?
            }
            Position::AnswerOverdueHooks(wait) => {
                Position::Store(if hooks::answer_overdue_hooks(planner)? { Wait::Again } else { wait })
            }
            Position::Store(wait) => {
                return planner.store(Store::BestEffort).map(|()| requeue(planner, wait));
            }
        };
        planner.forget_answers();
    }
}

fn after_stage(planner: &mut Planner<'_>, route: Route, stage: usize, ended: Ended) -> Flow<Position> {
    let result = match ended {
        Ok(None) if stage + 1 < route.stages().len() => return Ok(Position::Stage(route, stage + 1)),
        ended => ended.map(|wait| wait.unwrap_or(Wait::Again)),
    };
    let wait = match result {
        result if route.is_voluntary() => limits::limit_voluntary_wait(
            planner,
            result,
            Terms::of(route, planner.seen, planner.status(), planner.now),
        )?,
        Ok(wait) => wait,
        Err(error) => limits::unless_conflict(planner, error)?,
    };
    Ok(Position::AnswerOverdueHooks(cleanup::with_failing_undos(planner, wait)))
}

/// Returns how to unlock, if the lock is held. The Lease is kept while a write may still reach Auto Scaling.
fn unlock_after(planner: &Planner<'_>, ended: &Ended) -> Option<Unlock> {
    let error = ended.as_ref().err();
    let may_still_apply =
        error.is_some_and(|error| (error.api, error.kind) == (Api::Cloud, ApiErrorKind::Unknown));
    planner.holds_lock().then(|| Unlock {
        store: !capacity_lock::is_held_up(planner)
            && error.is_none_or(|error| error.kind != ApiErrorKind::Conflict),
        keep_lease: may_still_apply && planner.status().has_unknown_resize(),
    })
}

/// Returns how long to wait before storing again. The pause grows under a refusal, which lasts until a person acts:
/// with no stored token to end duplicate wake-ups, each one sent may be duplicated again.
fn pause_before_storing(planner: &Planner<'_>) -> SignedDuration {
    let is_refused = planner.seen.storage.as_ref().is_err_and(|error| error.kind == ApiErrorKind::Refused);
    let latest = planner.status().causes.iter().map(|cause| cause.at).max().filter(|_| is_refused);
    latest.map_or(REQUEUE_AFTER, |at| planner.now.duration_since(at).clamp(REQUEUE_AFTER, minutes(10)))
}

fn requeue(planner: &Planner<'_>, wait: Wait) -> Requeue {
    let (now, is_unstored) = (planner.now, planner.seen.storage.is_err());
    let due = match wait {
        // What could not be stored is lost at the next read, and would be done over and over.
        Wait::Again if is_unstored && planner.status().outcome().is_some() => {
            Some(now + pause_before_storing(planner))
        }
        Wait::Again if is_unstored && planner.seen.caller == Caller::Worker => Some(now + seconds(1)),
        Wait::Again => None,
        Wait::Until(at) => Some(at),
    };
    let at = due.map_or(now, |at| {
        at.min(hooks::next_hook_duty(planner.status(), planner.now))
            .max(now + SignedDuration::from_millis(200))
    });
    // Empty nodes that started together share their reads, and would not come back from the queue together.
    let is_soon = at <= now + LONGEST_SLEEP || planner.status().is_blocked_by(Reason::EmptyRecheck);
    Requeue { at, in_process: planner.seen.caller == Caller::Worker && is_soon }
}

fn choose_route(planner: &mut Planner<'_>) -> Flow<Route> {
    if planner.status().outcome().is_none() {
        planner.seen.node()?;
    }
    if planner.seen.storage.is_ok() && planner.seen.caller == Caller::Worker {
        effects::resolve_unknown_writes(planner)?;
    }
    let status = planner.status();
    Ok(match status.admitted_for().filter(|kind| status.has(*kind)) {
        _ if status.outcome().is_some() => Route::CleanUp,
        _ if causes::is_down(planner) => Route::InstanceDown,
        _ if causes::is_leaving(planner.seen, planner.status())
            && status.has_open_hook(CauseKind::TerminateHook) =>
        {
            Route::TerminateHook
        }
        _ if causes::is_leaving(planner.seen, planner.status()) => Route::Interruption,
        _ if status.has(CauseKind::LaunchHook) => Route::LaunchHook,
        None => Route::Withdrawn,
        Some(_) if planner.seen.caller == Caller::Intake => Route::LeaveToWorker,
        Some(kind) => {
            // Nothing voluntary is done on a partial view.
            planner.seen.storage.clone()?;
            planner.seen.rules()?;
            match kind {
                CauseKind::OtherDrain => Route::Assist,
                CauseKind::Empty => Route::RemoveEmpty,
                CauseKind::Repair if repair_action(planner.seen, status) == Some(RepairAction::Reboot) => {
                    Route::RepairByRebooting
                }
                CauseKind::Repair => Route::RepairByReplacing,
                CauseKind::Surplus => Route::ReturnReplacement,
                _ => Route::Replace,
            }
        }
    })
}
