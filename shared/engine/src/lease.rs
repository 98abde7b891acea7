//! Leases. The API server neither expires nor enforces one: exclusion comes from the conflict on writing it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    fleet::summary::FLEET_LEASE,
    kubernetes::Lease,
    record::{Record, SurgeBackups},
    seconds,
};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::OwnedMutexGuard;

use crate::{ApiError, ApiErrorKind, Clock, Cluster, Engine, Result};

const LEASE_LENGTH: SignedDuration = seconds(40);
/// How long before the Lease expires the last guarded write may start, so that it has succeeded or failed by then.
const WRITE_MARGIN: SignedDuration = seconds(20);
/// An upper bound on the difference between the functions' clocks.
pub(crate) const CLOCK_SKEW: SignedDuration = seconds(10);

/// Who wants the fleet Lease. A sweep comes once a minute, so it must not lose to reconciles that try again soon.
#[derive(Clone, Copy)]
pub(crate) enum Urgency {
    Reconcile,
    Sweep,
}

/// A held Lease. Dropping it leaves the Lease to expire, which is right while a write may still be in flight.
pub(crate) struct Held {
    cluster: Arc<dyn Cluster>,
    clock: Clock,
    /// The Lease as last stored.
    lease: Mutex<Lease>,
    /// The surge backups as they are to be stored.
    surges: Mutex<SurgeBackups>,
    has_written_ahead: AtomicBool,
    writable_until: Timestamp,
    _place_in_line: Option<OwnedMutexGuard<()>>,
}

impl Engine {
    /// Reads a Lease. One that does not exist comes back blank, and storing it creates it.
    pub(crate) async fn read_lease(&self, name: &str) -> Result<Lease> {
        let stored = self.cluster.lease(name).await?;
        Ok(stored.unwrap_or_else(|| Lease { name: name.to_owned(), ..Lease::default() }))
    }

    /// Takes the Lease as it was just read, unless someone holds it or is quicker.
    pub(crate) async fn take_lease(&self, lease: Lease) -> Result<Option<Held>> {
        let now = self.now();
        if lease.holder.is_some() && lease.until.is_some_and(|until| now < until) {
            if lease.until > Some(now + LEASE_LENGTH + CLOCK_SKEW) {
                // Its holder may be at work, so it gets one more term from now.
                tracing::warn!(
                    lease = lease.name,
                    "the Lease is dated in the future, and is taken over in 40 seconds"
                );
                let redated =
                    self.cluster.store_lease(&Lease { until: Some(now + LEASE_LENGTH), ..lease }).await;
                return redated.map(|_| None).or_else(|error| {
                    if error.kind == ApiErrorKind::Conflict { Ok(None) } else { Err(error) }
                });
            }
            return Ok(None);
        }
        let wanted = Lease { holder: Some(self.identity.clone()), until: Some(now + LEASE_LENGTH), ..lease };
        match self.cluster.store_lease(&wanted).await {
            Ok(lease) => Ok(Some(Held {
                cluster: self.cluster.clone(),
                clock: self.clock,
                surges: SurgeBackups::decode(lease.surges.as_deref()).into(),
                lease: lease.into(),
                has_written_ahead: false.into(),
                writable_until: now + LEASE_LENGTH - WRITE_MARGIN,
                _place_in_line: None,
            })),
            Err(error) if error.kind == ApiErrorKind::Conflict => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Tries for the fleet Lease until the given time, and reads the records under it.
    pub(crate) async fn lease_and_records(
        &self,
        patience: Timestamp,
        urgency: Urgency,
    ) -> Result<Option<(Held, Vec<Record>)>> {
        let Some(lease) = self.take_fleet_lease(patience, urgency).await? else { return Ok(None) };
        match self.records().await {
            Ok(mut records) => {
                self.restore_deleted_records(&lease, &mut records).await;
                Ok(Some((lease, records)))
            }
            Err(error) => {
                lease.release(None).await;
                Err(error)
            }
        }
    }

    async fn take_fleet_lease(&self, patience: Timestamp, urgency: Urgency) -> Result<Option<Held>> {
        let Ok(place) =
            tokio::time::timeout(self.clock.time_until(patience), self.fleet_line.clone().lock_owned()).await
        else {
            return Ok(None);
        };
        let held = self.await_lease(FLEET_LEASE, patience, urgency).await?;
        Ok(held.map(|held| Held { _place_in_line: Some(place), ..held }))
    }

    pub(crate) async fn await_lease(
        &self,
        name: &str,
        patience: Timestamp,
        urgency: Urgency,
    ) -> Result<Option<Held>> {
        // Processes that collide once should not collide again.
        let jitter = self.identity.bytes().fold(0, |sum, byte| (sum * 31 + i64::from(byte)) % 50);
        let shortest = SignedDuration::from_millis(50 + jitter);
        let (mut pause, mut version, mut changed_at) = (shortest, None, self.now());
        loop {
            let lease = self.read_lease(name).await?;
            if lease.version != version {
                (version, changed_at) = (lease.version.clone(), self.now());
            }
            let held = self.take_lease(lease).await?;
            if held.is_some() || self.now() + pause > patience {
                return Ok(held);
            }
            self.clock.sleep_until(self.now() + pause).await;
            let longer = match urgency {
                Urgency::Reconcile => pause * 3 / 2,
                // A holder that keeps it for long has probably crashed.
                Urgency::Sweep => self.now().duration_since(changed_at) / 8,
            };
            pause = longer.clamp(shortest, seconds(1));
        }
    }
}

impl Held {
    pub fn note(&self) -> Option<String> {
        self.lease.lock().note.clone()
    }

    /// Returns the surge backups to edit. Changes are stored with the release, or by `store_surges`.
    pub fn surges(&self) -> MutexGuard<'_, SurgeBackups> {
        self.surges.lock()
    }

    pub async fn store_surges(&self) -> Result<()> {
        let (lease, surges) = (self.lease.lock().clone(), self.surges().encode());
        if lease.surges != surges {
            let stored = self.cluster.store_lease(&Lease { surges, ..lease }).await;
            // A conflict here is not the Retirement's, which callers would read again.
            *self.lease.lock() = stored.map_err(|error| ApiError { kind: ApiErrorKind::Busy, ..error })?;
        }
        Ok(())
    }

    /// Stores the record's intent on the Lease too, so that it outlives the record's deletion.
    pub async fn write_ahead(&self, record: &Record) -> Result<()> {
        if self.surges().awaits_restoring(record) {
            return Err(ApiError::cluster(
                ApiErrorKind::Busy,
                "the instance's earlier Retirement has yet to be restored",
            ));
        }
        self.surges().note(record);
        self.has_written_ahead.store(true, Ordering::Relaxed);
        self.store_surges().await
    }

    pub fn has_written_ahead(&self) -> bool {
        self.has_written_ahead.load(Ordering::Relaxed)
    }

    pub fn time_left(&self) -> SignedDuration {
        self.writable_until.duration_since(self.clock.now())
    }

    /// Fails if the Lease is about to expire. Call this just before each write that the Lease guards.
    pub fn check(&self) -> Result<()> {
        if self.time_left().is_positive() {
            Ok(())
        } else {
            Err(ApiError::cluster(
                ApiErrorKind::Busy,
                format!("the Lease {} is about to run out", self.lease.lock().name),
            ))
        }
    }

    /// Releases the Lease with this note, and returns whether that was stored. If not, it expires by itself.
    pub async fn release(self, note: Option<String>) -> bool {
        let (lease, surges) = (self.lease.lock().clone(), self.surges().encode());
        let released = Lease { holder: None, until: None, note: note.or(lease.note), surges, ..lease };
        let stored = self.cluster.store_lease(&released).await;
        stored
            .inspect_err(
                |error| tracing::warn!(fault = %error, lease = released.name, "could not release a Lease"),
            )
            .is_ok()
    }
}
