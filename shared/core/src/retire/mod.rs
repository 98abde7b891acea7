//! The planner for one retirement.
//!
//! [`plan`] is given what has been observed, the record and the time. It returns the record as it is to be, and the
//! one thing to do next: a read, an action, or to requeue. The engine does that, adds the result to the observation
//! and asks again. One such series is a *reconcile*. [`route`] has the stages that a reconcile goes through.
//!
//! A stage is asked again after each read or action, and finds their results. So whatever it changes in the record
//! before it is done must be safe to repeat.

mod accept;
mod effects;
mod forecast;
mod hooks;
mod node_pods;
mod observation;
mod planner;
mod requests;
pub mod route;
mod sending;
mod stages;
mod terms;
#[cfg(test)]
pub(crate) mod tests;

pub use accept::{Verdict, accept};
pub use forecast::{Forecast, HoldForecast, Holds, Remedy, forecast, forecast_hold};
use jiff::{SignedDuration, Timestamp};
pub use node_pods::{Cache, NodePods};
pub use observation::{Account, Caller, NodeLookup, Observation};
pub use requests::{Action, Call, Fact, LocalClaims, Lock, Need, NodePatch, Sent, Store, Target};
pub use sending::Sending;

use self::{
    planner::{Flow, Halt, Planner, Scratch, Wait, caught},
    route::Route,
    terms::{DrainTerms, Moves},
};
use crate::{
    error::{Api, ApiError, ApiErrorKind},
    minutes,
    objects::Event,
    record::Record,
    seconds,
};

/// Kept back from each invocation for answering hooks, storing and the next wake-up.
pub const RESERVE: SignedDuration = seconds(5);
/// How often a retirement that is waiting is reconciled.
const REQUEUE_AFTER: SignedDuration = seconds(15);
/// A shorter wait is spent in the function rather than in the queue.
const LONGEST_SLEEP: SignedDuration = seconds(3);

#[derive(Debug)]
pub struct Plan<T = Requeue> {
    pub record: Record,
    pub next: Next<T>,
    /// Events about pods. Those about the Node come from the timeline.
    pub events: Vec<Event>,
    /// For [`Observation::follow`].
    pub cursor: Cursor,
}

#[derive(Debug, PartialEq)]
pub enum Next<T> {
    Read(Need),
    Act(Action),
    Done(T),
    /// For [`plan`] this is always a conflict, after which the record is to be read again.
    Failed(ApiError),
}

/// When the next reconcile is due.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Requeue {
    pub at: Timestamp,
    /// It is worth waiting for in this invocation.
    pub in_process: bool,
}

/// How far a reconcile has come.
#[derive(Debug, Clone, Default)]
pub struct Cursor {
    step: Step,
    /// Counts the steps taken. Results belong to the step that asked for them.
    moves: u32,
    scratch: Scratch,
}

#[derive(Debug, Clone, Default)]
enum Step {
    #[default]
    Review,
    Heartbeat,
    ChooseRoute,
    Stage(Route, usize),
    /// The stage has ended in this way, and still holds the capacity lock.
    Unlock {
        route: Route,
        stage: usize,
        ended: Ended,
        unlock: Action,
    },
    AnswerOverdueHooks(Wait),
    Store(Wait),
}

/// How a stage ended. `Ok(None)`: it is done, and the next one follows.
type Ended = Result<Option<Wait>, ApiError>;

impl Cursor {
    /// Whether the next request is part of the route, which must leave [`RESERVE`] for the hooks.
    pub fn is_on_route(&self) -> bool {
        matches!(self.step, Step::ChooseRoute | Step::Stage(..) | Step::Unlock { .. })
    }
}

pub fn plan(seen: &Observation, record: Record, now: Timestamp) -> Plan {
    let mut planner = Planner::new(seen, record, now);
    planner.take_effects();
    let result = planner.reconcile();
    planner.into_plan(result)
}

impl Planner<'_> {
    /// Hooks are looked after before and after the route, whatever becomes of it.
    fn reconcile(&mut self) -> Flow<Requeue> {
        if let Some(error) = self.seen.timed_out.as_ref().filter(|_| self.cursor.is_on_route()) {
            let wait = self.wait_out(error);
            self.move_to(Step::AnswerOverdueHooks(wait));
        }
        loop {
            let next = match self.cursor.step.clone() {
                Step::Review => {
                    self.review_causes();
                    Step::Heartbeat
                }
                Step::Heartbeat => self.send_heartbeats().map(|()| Step::ChooseRoute)?,
                Step::ChooseRoute => match caught(self.choose_route())? {
                    Ok(route) => Step::Stage(route, 0),
                    Err(error) => Step::AnswerOverdueHooks(self.unless_conflict(error)?),
                },
                Step::Stage(route, stage) => {
                    let ended = match self.run_stage(route, stage) {
                        Ok(()) => Ok(None),
                        Err(Halt::Wait(wait)) => Ok(Some(wait)),
                        Err(Halt::Failed(error)) => Err(error),
                        Err(request) => return Err(request),
                    };
                    match self.unlock_after(&ended) {
                        Some(unlock) => Step::Unlock { route, stage, ended, unlock },
                        None => self.after_stage(route, stage, ended)?,
                    }
                }
                Step::Unlock { route, stage, ended, unlock } => {
                    let stored = caught(self.act(unlock))?;
                    self.after_stage(route, stage, ended.and_then(|wait| stored.map(|()| wait)))?
                }
                Step::AnswerOverdueHooks(wait) => {
                    Step::Store(if self.answer_overdue_hooks()? { Wait::Again } else { wait })
                }
                Step::Store(wait) => return self.store(Store::BestEffort).map(|()| self.requeue(wait)),
            };
            self.move_to(next);
        }
    }

    fn after_stage(&mut self, route: Route, stage: usize, ended: Ended) -> Flow<Step> {
        let result = match ended {
            Ok(None) if stage + 1 < route.stages().len() => return Ok(Step::Stage(route, stage + 1)),
            ended => ended.map(|wait| wait.unwrap_or(Wait::Again)),
        };
        let wait = match result {
            result if route.is_voluntary() => self.limit_voluntary_wait(result)?,
            Ok(wait) => wait,
            Err(error) => self.unless_conflict(error)?,
        };
        Ok(Step::AnswerOverdueHooks(self.with_failing_undos(wait)))
    }

    /// The Lease is kept while a write may still reach Auto Scaling. A read that timed out is no reason to.
    fn unlock_after(&self, ended: &Ended) -> Option<Action> {
        let error = ended.as_ref().err();
        let may_still_apply =
            error.is_some_and(|error| (error.api, error.kind) == (Api::Cloud, ApiErrorKind::Unknown));
        self.holds_lock().then(|| Action::Unlock {
            store: !self.is_held_up() && error.is_none_or(|error| error.kind != ApiErrorKind::Conflict),
            keep_lease: may_still_apply && self.status().holds_up_its_group(),
        })
    }

    /// A refusal lasts until a person acts. Meanwhile no stored token ends duplicate wake-ups, and each one that is
    /// sent may be duplicated again, so few are.
    fn pause_before_storing(&self) -> SignedDuration {
        let is_refused = self.seen.storage.as_ref().is_err_and(|error| error.kind == ApiErrorKind::Refused);
        let latest = self.status().causes.iter().map(|cause| cause.at).max().filter(|_| is_refused);
        latest.map_or(REQUEUE_AFTER, |at| self.now.duration_since(at).clamp(REQUEUE_AFTER, minutes(10)))
    }

    fn requeue(&self, wait: Wait) -> Requeue {
        let (now, is_unstored) = (self.now, self.seen.storage.is_err());
        let due = match wait {
            // What could not be stored is lost at the next read, and would be done over and over.
            Wait::Again if is_unstored && self.status().outcome().is_some() => {
                Some(now + self.pause_before_storing())
            }
            Wait::Again if is_unstored && self.is_worker() => Some(now + seconds(1)),
            Wait::Again => None,
            Wait::Until(at) => Some(at),
        };
        let at =
            due.map_or(now, |at| at.min(self.next_hook_duty()).max(now + SignedDuration::from_millis(200)));
        let is_soon = at <= now + LONGEST_SLEEP;
        Requeue { at, in_process: self.is_worker() && is_soon }
    }
}
