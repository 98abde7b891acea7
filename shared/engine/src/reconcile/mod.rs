//! Reconciles one retirement: asks the planner, does the one thing that it says, and asks again. When there is
//! something to wait for, it requeues the retirement.

mod answer;
mod capacity_lock;
mod nodes;
mod observe;
mod pod_watch;
mod removals;
mod store;
pub(crate) mod workloads;
mod write_once;

use futures::FutureExt;
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    InstanceId,
    aws::notice::Notice,
    record::{Record, Status, Token},
    retire::{self, Acceptance, Caller, Move, Observation, Plan, RESERVE, Requeue, requests::TimeLimit},
    seconds,
};

use self::{pod_watch::PodWatch, removals::Removals, store::RecordStore};
use crate::{Api, ApiErrorKind, Engine, Result, lease::Held};

/// The least time in which a reconcile is worth starting.
const SHORTEST_RECONCILE: SignedDuration = seconds(8);
const MAX_CONFLICTS: u32 = 8;
/// The seconds before each try to read the record of a wake-up.
const READS_AFTER: [i64; 3] = [0, 5, 5];

pub(crate) struct Reconciler<'e> {
    engine: &'e Engine,
    seen: Observation,
    store: RecordStore<'e>,
    pod_watch: PodWatch,
    removals: Removals<'e>,
    lock: Option<Held>,
    /// The group that the current notice names.
    hook_group: Option<String>,
}

impl<'e> Reconciler<'e> {
    fn new(store: RecordStore<'e>, engine: &'e Engine, caller: Caller, until: Timestamp) -> Self {
        let seen = Observation::new(engine.scope.clone(), caller, until);
        Self {
            engine,
            seen,
            store,
            pod_watch: PodWatch::default(),
            removals: Removals::new(engine),
            lock: None,
            hook_group: None,
        }
    }

    pub fn for_intake(engine: &'e Engine, instance: InstanceId, until: Timestamp) -> Self {
        Self::new(RecordStore::new(engine, instance), engine, Caller::Intake, until)
    }

    /// Carries a retirement on from a wake-up, unless another wake-up already does.
    pub async fn resume(
        engine: &'e Engine,
        instance: InstanceId,
        token: Token,
        copy: Option<Status>,
        unstored: Vec<Notice>,
        until: Timestamp,
    ) -> Result<()> {
        let store = RecordStore::new(engine, instance).with_wake_up(token, copy, unstored);
        let mut reconciler = Self::new(store, engine, Caller::Worker, until);
        // Without a record or a copy there is nothing to go on. A sweep revives it, but may be too late for a deadline.
        for pause in READS_AFTER.map(seconds) {
            engine.clock.sleep_until(engine.now() + pause).await;
            if reconciler.observe().await {
                return reconciler.run().await;
            }
            let may_pass = reconciler.seen.storage.as_ref().is_err_and(|it| it.kind != ApiErrorKind::Refused);
            if !may_pass || engine.now() + SHORTEST_RECONCILE * 2 + RESERVE > until {
                break;
            }
        }
        Ok(())
    }

    /// Judges a notice, and adds its cause if it is taken. An error means that it cannot be judged or stored yet.
    pub async fn accept(&mut self, notice: &Notice) -> Result<Acceptance> {
        let verdict =
            self.follow_plans(|seen, record, now| retire::accept(seen, record, notice, now)).await?;
        if let Acceptance::Take(cause) = &verdict
            && !self.store.add(notice, cause, &mut self.seen).await?
        {
            return Ok(Acceptance::Ignore("it is a late copy of a notice that has been dealt with".into()));
        }
        Ok(verdict)
    }

    pub async fn run(&mut self) -> Result<()> {
        let due = self.reconcile().await;
        let requeued = self.store.requeue(due, &self.seen).await;
        self.store.ask_sweeper().await;
        let mut events = std::mem::take(&mut self.store.events);
        // Other nodes' evictions need the API server more.
        events.retain(|event| event.warning || !self.seen.is_in_a_storm);
        self.engine.write_events(events, self.seen.until).await;
        requeued
    }

    /// Reconciles for as long as that is worth it in this invocation, and returns when the next reconcile is due.
    async fn reconcile(&mut self) -> Timestamp {
        let mut conflicts = 0;
        let mut requeue_at = self.engine.now();
        while self.store.has_work() {
            self.seen.begin_reconcile();
            self.seen.is_in_a_storm |=
                self.removals.is_in_a_storm() && self.store.record.status.is_involuntary();
            let requeue = match self.follow_plans(retire::plan).await {
                Ok(requeue) => requeue,
                Err(_conflict) => {
                    conflicts += 1;
                    let _ = self.store.reload(&mut self.seen).await;
                    Requeue { at: self.engine.now(), in_process: self.seen.caller == Caller::Worker }
                }
            };
            requeue_at = requeue.at;
            let has_time =
                requeue.at + SHORTEST_RECONCILE + RESERVE < self.seen.until && conflicts < MAX_CONFLICTS;
            let lost_a_notice =
                conflicts > 0 && requeue.at <= self.engine.now() && self.store.has_unstored_notices();
            if !(self.store.has_work() && has_time && (requeue.in_process || lost_a_notice)) {
                break;
            }
            futures::join!(self.engine.clock.sleep_until(requeue.at), self.store.ask_sweeper());
            self.observe().await;
        }
        requeue_at
    }

    /// Makes the reads that every reconcile starts from. Returns whether there is work.
    async fn observe(&mut self) -> bool {
        self.read_record_and_account().await;
        if self.store.has_work() {
            self.read_node().await;
        }
        self.store.has_work()
    }

    /// Answers the planner's requests until it is done.
    async fn follow_plans<T>(
        &mut self,
        planner: impl Fn(&Observation, Record, Timestamp) -> Plan<T>,
    ) -> Result<T> {
        let engine = self.engine;
        loop {
            let Plan { record, next, events, cursor } = planner(&self.seen, self.store.lend(), engine.now());
            self.store.record = record;
            self.store.events.extend(events);
            let time_left = self.seen.until.duration_since(engine.now());
            let limit = if cursor.is_on_route() { time_left - RESERVE } else { SignedDuration::MAX };
            self.seen.follow(cursor);
            if self.store.record.status.outcome().is_some() {
                // An eviction that is still in flight must not land on a node that is back in service.
                self.removals.drop_calls_in_flight(&mut self.seen);
            }
            let (request, own_limit) = match next {
                Move::Done(done) => return Ok(done),
                Move::Failed(error) => return Err(error),
                Move::Ask(request, limit) => (request, limit),
            };
            let answer = match own_limit {
                Some(TimeLimit { api, time }) => {
                    engine.within(api, time, self.answer(&request)).left_future()
                }
                None => self.answer(&request).right_future(),
            };
            match logged(engine.within(Api::Cluster, limit, answer.map(Ok)).await) {
                Ok(answer) => self.seen.note_answer(request, logged(answer)),
                // The Lease runs out by itself, as a write may still be on its way.
                Err(timed_out) => (self.seen.timed_out, self.lock) = (Some(timed_out), None),
            }
        }
    }

    fn briefly<T>(&self, api: Api, call: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
        self.engine.briefly(api, self.seen.until, call)
    }
}

fn logged<T>(answer: Result<T>) -> Result<T> {
    if let Some(error) = answer.as_ref().err().filter(|error| error.kind != ApiErrorKind::Conflict) {
        tracing::warn!(fault = %error, "a call failed");
    }
    answer
}
