//! Writes a sweep's plan. Each write is conditional, and whatever fails is planned again a minute later.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use offramp_core::{
    InstanceId,
    fleet::{Fleet, FleetPlan, roll_news},
    kubernetes::Event,
    record::{Record, events::Dialect, notification::Notification},
    roll::Roll,
};

use crate::{ApiErrorKind, Engine, Result, lease::Held};

const PARALLEL_WRITES: usize = 12;
/// The most routine Events that a sweep writes, since its notifications wait for its end.
const EVENTS_A_SWEEP: usize = 100;

pub(super) struct Writer<'a> {
    engine: &'a Engine,
    fleet: &'a Fleet<'a>,
    /// The records as last read or stored.
    records: BTreeMap<InstanceId, Record>,
    events: Vec<Event>,
    roll_news: Vec<Notification>,
    /// The latest time at which a write may start.
    until: Timestamp,
}

impl<'a> Writer<'a> {
    pub fn new(engine: &'a Engine, fleet: &'a Fleet<'a>, records: Vec<Record>, until: Timestamp) -> Self {
        let records = records.into_iter().map(|record| (record.instance.clone(), record)).collect();
        Self { engine, fleet, records, events: Vec::new(), roll_news: Vec::new(), until }
    }

    /// Writes the plan, and returns whether the note was stored on the Lease. Without the Lease, nothing is admitted.
    pub async fn write(
        &mut self,
        plan: FleetPlan,
        rolls: &[Roll],
        lease: Option<Held>,
        note: Option<String>,
    ) -> bool {
        let cluster = &self.engine.cluster;
        let mut is_noted = false;
        if let Some(lease) = lease {
            let may_still_land =
                self.store_records(plan.admitted, self.engine.now() + lease.time_left()).await;
            // The next holder must count an admission that is still on its way.
            let has_note = note.is_some();
            is_noted = !may_still_land && lease.release(note).await && has_note;
        }
        // The rolls come first: a record forgets why it gave up once its next attempt begins.
        let stored = self
            .each(plan.changed_rolls, self.until, |roll| async move { cluster.store_roll(&roll).await })
            .await;
        for after in stored.iter().flatten() {
            let before = rolls.iter().filter(|before| before.name == after.name);
            self.roll_news.extend(before.flat_map(|before| roll_news(before, after, self.fleet.now)));
        }
        self.store_records(plan.changed, self.until).await;
        self.each(plan.nodes, self.until, |(from, to)| async move { cluster.change_node(&from, &to).await })
            .await;
        let expired = plan.expired.into_iter().map(|record| (record, false));
        let expired: Vec<_> = expired.chain(plan.archived.into_iter().map(|record| (record, true))).collect();
        expired.iter().for_each(|(record, _)| _ = self.records.remove(&record.instance));
        let expire = |(record, is_archived): (Record, bool)| async move {
            let retirement = record.convert();
            if is_archived {
                cluster.archive_retirement(&retirement).await?;
            }
            cluster.delete_retirement(&retirement).await
        };
        self.each(expired, self.until, expire).await;
        self.each(plan.expired_rolls, self.until, |roll| async move { cluster.delete_roll(&roll).await })
            .await;
        let new_rolls = if is_noted { plan.new_rolls } else { Vec::new() };
        self.each(new_rolls, self.until, |spec| async move { cluster.create_roll(&spec).await }).await;
        is_noted
    }

    async fn each<I, T, F>(&self, items: Vec<I>, until: Timestamp, write: impl Fn(I) -> F) -> Vec<Result<T>>
    where
        F: Future<Output = Result<T>>,
    {
        self.engine.write_each(items, until.min(self.until), write).await
    }

    /// Stores the records and wakes each that has work. Returns whether the outcome of any write is unknown.
    async fn store_records(&mut self, records: Vec<Record>, until: Timestamp) -> bool {
        let engine = self.engine;
        let results =
            self.each(records, until, |record| async move { engine.store_record(record).await }).await;
        let has_unknown_outcome = results
            .iter()
            .any(|result| result.as_ref().is_err_and(|error| error.kind == ApiErrorKind::Unknown));
        let stored: Vec<_> = results.into_iter().flatten().collect();
        for record in &stored {
            let reported = self.records.get(&record.instance).map_or(0, |before| before.status.last_entry());
            let node = self.fleet.machines.get(&record.instance).and_then(|machine| machine.node);
            let span = tracing::error_span!("sweep", instance = %record.instance);
            self.events.extend(
                span.in_scope(|| engine.report(record, reported, node, Dialect::of(self.fleet.policy))),
            );
        }
        engine.wake_records(stored.iter().filter(|record| record.status.is_active())).await;
        self.records.extend(stored.into_iter().map(|record| (record.instance.clone(), record)));
        has_unknown_outcome
    }

    pub fn take_roll_news(&mut self) -> Vec<Notification> {
        std::mem::take(&mut self.roll_news)
    }

    pub async fn claim_notifications(&mut self) -> Vec<Notification> {
        let records = std::mem::take(&mut self.records).into_values().collect();
        self.engine.claim_notifications(records, self.until).await
    }

    pub async fn finish(mut self) {
        let mut routine = 0..EVENTS_A_SWEEP;
        self.events.retain(|event| event.warning || routine.next().is_some());
        self.engine.write_events(self.events, self.until).await;
    }
}

impl Engine {
    /// Writes the items in parallel, and starts no write after `until`.
    pub(crate) async fn write_each<I, T, F>(
        &self,
        items: Vec<I>,
        until: Timestamp,
        write: impl Fn(I) -> F,
    ) -> Vec<Result<T>>
    where
        F: Future<Output = Result<T>>,
    {
        let in_time = stream::iter(items).take_while(|_| std::future::ready(self.now() < until));
        let results: Vec<_> = in_time.map(write).buffer_unordered(PARALLEL_WRITES).collect().await;
        let mut errors = results
            .iter()
            .filter_map(|result| result.as_ref().err())
            .filter(|f| f.kind != ApiErrorKind::Conflict);
        if let Some(error) = errors.next() {
            tracing::warn!(fault = %error, more = errors.count(), "a write of the sweep failed");
        }
        results
    }

    /// Claims and returns the unsent notifications. The claim is stored first, so that none is sent twice.
    pub(super) async fn claim_notifications(
        &self,
        mut records: Vec<Record>,
        until: Timestamp,
    ) -> Vec<Notification> {
        records.retain(|record| !record.untold().is_empty());
        let claim = |mut record: Record| async move {
            // A busy drain writes its record every few seconds.
            for _ in 0..3 {
                let notifications = record.untold();
                record.status.mark_notified();
                match self.store_record(record.clone()).await {
                    Err(error) if error.kind == ApiErrorKind::Conflict => {}
                    stored => return stored.map(|_| notifications),
                }
                let Some(fresh) = self.record(&record.instance).await? else { break };
                record = fresh;
            }
            Ok(Vec::new())
        };
        self.write_each(records, until, claim).await.into_iter().flatten().flatten().collect()
    }
}
