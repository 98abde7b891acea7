//! A pass over one retirement: observe, plan, store the intent, act, and again, until there is something
//! to wait for. It then hands the retirement to the next wake-up.

mod capacity;
mod chosen;
mod claims;
mod cleanup;
mod drain;
mod empty;
mod forced;
mod give_back;
mod hooks;
mod local_volumes;
mod node;
mod observe;
mod repair;
mod replacement;
mod store;
mod surplus;
mod terminate;
mod turn;

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    InstanceId,
    blocker::{Blocker, Reason},
    minutes,
    notice::Notice,
    objects::{Event, Node, ObjectName},
    ownership::Ownership,
    policy::Policy,
    record::{CauseKind, Outcome, Retirement, RetirementStatus, Token},
    seconds,
    wake::WakeUp,
};

pub(crate) use self::empty::SharedTurns;
use self::observe::Account;
use crate::{Api, ApiError, ApiErrorKind, Engine, Result, removals::Removals};

/// How often a retirement that is waiting is looked at.
const LOOK_EVERY: SignedDuration = seconds(15);
/// A shorter wait is spent here rather than in the queue.
const WAIT_HERE_UP_TO: SignedDuration = seconds(3);
/// Kept back from each invocation for answering hooks, storing and the next wake-up.
const RESERVE: SignedDuration = seconds(5);
/// The least time in which a step is worth starting.
const SHORTEST_STEP: SignedDuration = seconds(8);
/// Several times what a write takes on an API server at ease.
const SLOW_ANSWER: SignedDuration = SignedDuration::from_millis(200);
const MAX_CONFLICTS: u32 = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// The first pass: one round, no waiting, and nothing that needs the fleet Lease.
    Hurried,
    Patient,
}

/// How a step ends.
#[derive(Debug)]
enum Wait {
    /// Something changed: look again at once.
    Again,
    Until(Timestamp),
}

pub(crate) struct Pass<'e> {
    pub engine: &'e Engine,
    pace: Pace,
    until: Timestamp,
    /// The wake-up that this pass serves. The first pass has none.
    token: Option<Token>,
    record: Retirement,
    /// The status as the API server last had it.
    stored: RetirementStatus,
    /// An error while the record cannot be read or written. Only forced work goes on then, from a copy.
    pub records: Result<()>,
    /// Notices that `record` has and the stored one may not.
    pub unstored: Vec<Notice>,
    /// The number of the last timeline entry that the observer has heard of.
    reported: u32,
    /// When the pass before this one took the retirement up.
    previous_look: Option<Timestamp>,
    pub group_hint: Option<String>,
    pub account: Account,
    policy: Result<Policy>,
    node: Result<Option<Node>>,
    events: Vec<Event>,
    removals: Removals<'e>,
    /// The claims that have been found not to be of local volumes.
    movable_claims: BTreeSet<ObjectName>,
    /// When a cordon last got no answer.
    slow_cordon: Option<(Timestamp, ApiError)>,
    /// The API server has been slow to answer, so what can wait does.
    is_strained: bool,
}

impl<'e> Pass<'e> {
    pub fn new(engine: &'e Engine, instance: InstanceId, pace: Pace, until: Timestamp) -> Self {
        let unread = ApiError::cluster(ApiErrorKind::Unknown, "not read yet");
        Self {
            engine,
            pace,
            until,
            token: None,
            record: Retirement::new(instance),
            stored: RetirementStatus::default(),
            records: Ok(()),
            unstored: Vec::new(),
            reported: 0,
            previous_look: None,
            group_hint: None,
            account: Account::unread(),
            policy: Err(unread.clone()),
            node: Err(unread),
            events: Vec::new(),
            removals: Removals::new(engine),
            movable_claims: BTreeSet::new(),
            slow_cordon: None,
            is_strained: false,
        }
    }

    /// Carries a retirement on from a wake-up, unless another wake-up already does.
    pub async fn resume(
        engine: &'e Engine,
        instance: InstanceId,
        token: Token,
        copy: Option<RetirementStatus>,
        unstored: Vec<Notice>,
        until: Timestamp,
    ) -> Result<()> {
        let mut pass = Self::new(engine, instance, Pace::Patient, until);
        pass.token = Some(token);
        pass.unstored = unstored;
        if let Some(copy) = copy {
            pass.reported = copy.last_entry();
            pass.record.status = copy;
        }
        pass.read_record_and_account().await;
        if pass.is_superseded() || !pass.status().is_active() {
            // Without a record or a copy there is nothing to go on, and a sweep will revive it.
            return Ok(());
        }
        pass.read_node().await;
        pass.run().await
    }

    pub async fn run_if_active(&mut self) -> Result<()> {
        if self.status().is_active() {
            return self.run().await;
        }
        self.flush_events().await;
        Ok(())
    }

    async fn run(&mut self) -> Result<()> {
        let mut conflicts = 0;
        let look_at = loop {
            let look_at = match self.step().await {
                Ok(Wait::Again) => self.now(),
                Ok(Wait::Until(at)) => {
                    at.min(self.next_hook_duty()).max(self.now() + SignedDuration::from_millis(200))
                }
                Err(_conflict) => {
                    conflicts += 1;
                    let _ = self.reload().await;
                    self.now()
                }
            };
            let has_time = look_at + SHORTEST_STEP + RESERVE < self.until && conflicts < MAX_CONFLICTS;
            let stays = match self.pace {
                Pace::Hurried => conflicts > 0 && look_at <= self.now() && !self.unstored.is_empty(),
                // A wave of empty nodes would not come back from the queue together.
                Pace::Patient => {
                    look_at <= self.now() + WAIT_HERE_UP_TO
                        || self.status().is_blocked_by(Reason::EmptyRecheck)
                }
            };
            if self.is_superseded() || !self.status().is_active() || !has_time || !stays {
                break look_at;
            }
            self.engine.clock.sleep_until(look_at).await;
            self.read_record_and_account().await;
            if self.is_superseded() || !self.status().is_active() {
                break look_at;
            }
            self.read_node().await;
        };
        let handed_on = self.hand_on(look_at).await;
        self.flush_events().await;
        handed_on
    }

    /// An API server under strain gets only the warnings now, since other nodes' evictions need it more.
    async fn flush_events(&mut self) {
        let mut events = std::mem::take(&mut self.events);
        if self.is_strained {
            let routine = events.extract_if(.., |event| !event.warning).collect();
            events.extend(self.engine.put_off_events(routine).await);
        }
        self.engine.write_events(events, self.until).await;
    }

    /// Takes the API server's pulse from a call that began at the given time and has just ended.
    fn note_latency(&mut self, since: Timestamp) {
        self.is_strained |= self.now() > since + SLOW_ANSWER;
    }

    /// One look. Hooks are looked after whatever else fails. The only error is a conflict.
    async fn step(&mut self) -> Result<Wait> {
        self.review();
        self.keep_hooks_alive().await;
        let time = self.until.duration_since(self.now()) - RESERVE;
        let advanced = self.engine.within(Api::Cluster, time, self.advance()).await;
        let wait = match advanced {
            Ok(wait) => wait,
            Err(fault) if fault.kind == ApiErrorKind::Conflict => return Err(fault),
            Err(fault) => self.wait_out(&fault),
        };
        let answered = self.answer_overdue_hooks().await?;
        self.save().await?;
        Ok(match if answered { Wait::Again } else { wait } {
            // What could not be stored is lost at the next read, and would be done over and over.
            Wait::Again if self.records.is_err() && self.status().outcome.is_some() => {
                Wait::Until(self.now() + self.pause_before_storing())
            }
            Wait::Again if self.records.is_err() && self.pace == Pace::Patient => {
                Wait::Until(self.now() + seconds(1))
            }
            wait => wait,
        })
    }

    /// A refusal lasts until a person acts. Meanwhile no stored token ends duplicate wake-ups, and each one that is
    /// sent may be duplicated again, so few are.
    fn pause_before_storing(&self) -> SignedDuration {
        let is_refused = self.records.as_ref().is_err_and(|fault| fault.kind == ApiErrorKind::Refused);
        let latest = self.status().causes.iter().map(|cause| cause.at).max().filter(|_| is_refused);
        latest.map_or(LOOK_EVERY, |at| self.now().duration_since(at).clamp(LOOK_EVERY, minutes(10)))
    }

    /// Brings the causes up to date with what was just observed.
    fn review(&mut self) {
        let now = self.now();
        self.record.observe_spec(now);
        let node = self.node.as_ref().ok().and_then(Option::as_ref);
        if let Ok(Some(instance)) = &self.account.instance {
            self.record.status.drop_overtaken_causes(instance, node, now);
        }
        if self.ownership() == Some(Ownership::Foreign) && self.instance().is_some_and(|i| i.state.is_up()) {
            let why = "the instance is not tagged as managed";
            self.status_mut().withdraw(|_| true, Outcome::Cancelled, why, now);
        }
    }

    async fn advance(&mut self) -> Result<Wait> {
        if self.status().outcome.is_none() {
            self.node()?;
        }
        if self.records.is_ok() && self.pace == Pace::Patient {
            self.resolve_doubts().await?;
        }
        let status = self.status();
        let is_admitted = status.admitted_for.is_some_and(|kind| status.has(kind));
        if status.outcome.is_some() {
            self.wind_up().await
        } else if self.is_down() {
            let wait = self.after_the_machine_went().await?;
            self.save().await?;
            // With no capacity to account for, the end needs no further look.
            if self.status().capacity.is_none() && self.records.is_ok() {
                self.wind_up().await
            } else {
                Ok(wait)
            }
        } else if self.is_going() {
            self.leave().await
        } else if status.has(CauseKind::LaunchHook) {
            self.gate_launch().await
        } else if is_admitted {
            self.carry_on_by_choice().await
        } else {
            self.conclude(Outcome::Cancelled, "its cause no longer applies")
        }
    }

    fn conclude(&mut self, outcome: Outcome, why: &str) -> Result<Wait> {
        self.status_mut().conclude(outcome, why);
        Ok(Wait::Again)
    }

    /// Waits for one thing, and looks again by its limit at the latest.
    fn wait_for(&mut self, blocker: Blocker) -> Wait {
        self.wait_for_in(blocker, LOOK_EVERY)
    }

    fn wait_for_in(&mut self, blocker: Blocker, look_in: SignedDuration) -> Wait {
        let now = self.now();
        let limit = blocker.next.map(|next| next.at).filter(|at| *at > now);
        self.status_mut().set_blockers(vec![blocker], now);
        Wait::Until(limit.map_or(now + look_in, |limit| limit.min(now + look_in)))
    }

    /// A failed call is only ever a reason to wait.
    fn wait_out(&mut self, fault: &ApiError) -> Wait {
        tracing::warn!(%fault, "a step failed and will be tried again");
        let (now, mut blocker) = (self.now(), blocker_for(fault));
        if let Some((step, at)) = self.next_limit() {
            blocker = blocker.then(step, at);
        }
        if fault.kind == ApiErrorKind::Busy && self.is_one_of_a_crowd() {
            return self.stand_back(blocker);
        }
        // Soon at first, and less often the longer it lasts.
        let lasted =
            self.status().blocked_since.map_or(SignedDuration::ZERO, |since| now.duration_since(since));
        let is_pressing =
            self.status().involuntary_deadline().is_some_and(|d| now < d.at && d.at < now + minutes(3));
        self.wait_for_in(blocker, lasted.clamp(seconds(2), if is_pressing { seconds(5) } else { LOOK_EVERY }))
    }

    /// Sends the next wake-up. The message that brought us here is acknowledged only after that.
    async fn hand_on(&mut self, look_at: Timestamp) -> Result<()> {
        let (now, status) = (self.now(), self.status());
        // While records cannot be kept, only hooks and fresh forced causes need a chain. A sweep revives the rest.
        let is_needed = self.records.is_ok()
            || status.open_hooks().next().is_some()
            || status.causes.iter().any(|cause| {
                cause.kind.is_involuntary() && cause.hook.is_none() && now < cause.at + minutes(60)
            });
        if self.is_superseded() || !status.is_active() || !is_needed {
            return Ok(());
        }
        let latest = [self.token.as_ref(), self.stored.token.as_ref()]
            .into_iter()
            .flatten()
            .max_by_key(|t| t.sequence);
        let wake_up = WakeUp::Pass {
            instance: self.id().clone(),
            token: self.engine.token_after(latest),
            copy: status.copy().map(Box::new),
            unstored: self.unstored.clone(),
        };
        self.engine
            .cloud
            .wake(&wake_up, seconds((look_at.duration_since(now).as_secs_f64().ceil() as i64).max(0)))
            .await
    }

    pub fn now(&self) -> Timestamp {
        self.engine.now()
    }

    fn id(&self) -> &InstanceId {
        &self.record.instance
    }

    pub fn status(&self) -> &RetirementStatus {
        &self.record.status
    }

    pub fn status_mut(&mut self) -> &mut RetirementStatus {
        &mut self.record.status
    }

    fn note(&mut self, kind: offramp_core::record::EntryKind, message: impl AsRef<str>) {
        let now = self.now();
        self.status_mut().note_once(kind, message, now);
    }

    /// For calls outside `advance`: a few of them in a row must leave time for the wake-up.
    pub async fn limited<T>(&self, api: Api, call: impl Future<Output = Result<T>>) -> Result<T> {
        let left = self.until.duration_since(self.now());
        self.engine.within(api, (left / 4).min(seconds(10)), call).await
    }
}

fn blocker_for(fault: &ApiError) -> Blocker {
    let reason = match (fault.kind, fault.api) {
        (ApiErrorKind::Refused, _) => Reason::CallRefused,
        (_, Api::Cluster) => Reason::ClusterUnreadable,
        (_, Api::Cloud) => Reason::CloudUnreadable,
    };
    Blocker::new(reason).about(&fault.message)
}
