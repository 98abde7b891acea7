//! Acquires and releases the fleet Lease for changes to a group's capacity.

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    pool::PoolId,
    record::Record,
    retire::{RESERVE, Store, requests::Lock},
    seconds,
};

use super::Reconciler;
use crate::{
    ApiError, ApiErrorKind, Result,
    lease::{Held, Urgency},
};

/// The time needed for a guarded write and what follows it.
const TIME_FOR_A_WRITE: SignedDuration = seconds(20);
const PATIENCE: SignedDuration = seconds(10);

impl Reconciler<'_> {
    pub(super) fn lease(&self) -> Result<&Held> {
        self.lock.as_ref().ok_or_else(not_held)
    }

    pub(super) async fn lock_pool(&mut self, pool: &PoolId<'_>, only_at: Option<Timestamp>) -> Result<Lock> {
        let (engine, latest_start) = (self.engine, self.seen.until - RESERVE - TIME_FOR_A_WRITE);
        if engine.now() > latest_start {
            self.seen.until = self.seen.until.min(engine.now() + RESERVE + seconds(5));
            return Ok(Lock::NoTime);
        }
        if let Some(at) = only_at {
            engine.clock.sleep_until(at).await;
        }
        let patience = only_at.unwrap_or(latest_start.min(engine.now() + PATIENCE));
        let taken = engine.lease_and_records(patience, Urgency::Reconcile).await?;
        let Some((lease, mut others)) = taken else { return Ok(Lock::Busy) };
        let stand_ins = lease.surges().stand_ins(&others, engine.now());
        others.extend(stand_ins);
        others.retain(|other| other.instance != self.store.record.instance);
        self.lock = Some(lease);
        Ok(Lock::Held(others.into_iter().filter_map(|other| other.as_seen_from(pool)).collect()))
    }

    pub(super) async fn store_batch(&self, records: &[(Record, u32)]) -> Vec<Record> {
        let (engine, dialect) = (self.engine, self.seen.dialect());
        let store = |(record, last_entry): (Record, u32)| async move {
            let stored = engine.store_record(record).await?;
            let span = tracing::error_span!("reconcile", instance = %stored.instance);
            span.in_scope(|| engine.report(&stored, last_entry, None, dialect));
            Ok(stored)
        };
        engine.write_each(records.to_vec(), self.seen.until, store).await.into_iter().flatten().collect()
    }

    pub(super) async fn unlock(&mut self, store: bool, keep_lease: bool) -> Result<()> {
        let lease = self.lock.take().ok_or_else(not_held)?;
        let stored = if store { self.store.store(Store::Required, &mut self.seen).await } else { Ok(()) };
        // After a conflict, the record in memory may be out of date.
        let is_current = store && !stored.as_ref().is_err_and(|error| error.kind == ApiErrorKind::Conflict);
        if (is_current || lease.has_written_ahead()) && !lease.surges().awaits_restoring(&self.store.record) {
            lease.surges().note(&self.store.record);
        }
        if !keep_lease {
            lease.release(None).await;
        }
        stored
    }
}

fn not_held() -> ApiError {
    ApiError::cluster(ApiErrorKind::Busy, "the Lease fleet is not held")
}
