//! Acquires and releases the fleet Lease for changes to a group's capacity.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    record::Record,
    retire::{Caller, Lock, RESERVE, Room, Sent, Store},
    seconds,
};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::Reconciler;
use crate::{
    ApiError, ApiErrorKind, Members, Result,
    lease::{Held, Urgency},
};

/// Time enough for a guarded write and what follows it.
const TIME_FOR_A_WRITE: SignedDuration = seconds(20);
/// Nobody joins a shared lock after this, so that other processes get the Lease too.
const OPEN_FOR: SignedDuration = seconds(1);
/// A node that has waited this long behind the others of its shared lock starts over.
const STALE_AFTER: SignedDuration = seconds(4);

pub(super) enum CapacityLock {
    Own(Box<Held>),
    /// With the node's place, once it has come.
    Shared(Arc<SharedLock>, Option<Place>),
}

/// The shared lock that this process has, if any. The mutex is held while one is being acquired.
#[derive(Default)]
pub(crate) struct SharedLocks(Mutex<Weak<SharedLock>>);

pub(super) struct SharedLock {
    lease: Held,
    open_until: Timestamp,
    /// The records whose groups must not change size yet.
    holding_up: Vec<Record>,
    /// Locked for each termination: Auto Scaling refuses a change to a group while another is pending.
    tally: Arc<Mutex<Tally>>,
}

#[derive(Default)]
struct Tally {
    /// How far each group is above its minimum.
    room: BTreeMap<String, u32>,
    has_unknown_write: bool,
}

pub(super) struct Place {
    tally: OwnedMutexGuard<Tally>,
    group: String,
    room: u32,
}

impl CapacityLock {
    /// In case the reconcile is cut off in the middle of the call.
    pub fn before_write(&mut self) {
        if let Self::Shared(_, Some(place)) = self {
            place.tally.has_unknown_write = true;
        }
    }

    pub fn after_write(&mut self, sent: &Sent) {
        if let Self::Shared(_, Some(Place { tally, group, room })) = self {
            tally.has_unknown_write = matches!(sent, Sent::Unknown(_));
            tally.room.insert(
                group.clone(),
                room.saturating_sub(u32::from(matches!(sent, Sent::Applied | Sent::Unknown(_)))),
            );
        }
    }
}

impl Reconciler<'_> {
    pub(super) fn lease(&self) -> Result<&Held> {
        match &self.lock {
            Some(CapacityLock::Own(lease)) => Ok(lease),
            Some(CapacityLock::Shared(shared, _)) => Ok(&shared.lease),
            None => Err(not_held()),
        }
    }

    /// Until when to try for the Lease. `None`: it is left to the next wake-up, which is sent soon.
    fn patience(&mut self) -> Option<Timestamp> {
        let (now, latest_start) = (self.engine.now(), self.seen.until - RESERVE - TIME_FOR_A_WRITE);
        if self.seen.caller == Caller::Intake || now > latest_start {
            self.seen.until = self.seen.until.min(now + RESERVE + seconds(5));
            return None;
        }
        Some(latest_start.min(now + seconds(10)))
    }

    pub(super) async fn lock_group(&mut self, group: &str) -> Result<Lock> {
        let Some(patience) = self.patience() else { return Ok(Lock::NoTime) };
        let Some((lease, mut others)) = self.engine.lease_and_records(patience, Urgency::Reconcile).await?
        else {
            return Ok(Lock::Busy);
        };
        others.retain(|other| {
            other.instance != self.store.record.instance && other.status.group() == Some(group)
        });
        self.lock = Some(CapacityLock::Own(Box::new(lease)));
        Ok(Lock::Held(others))
    }

    pub(super) async fn join_shared_lock(&mut self) -> Result<Lock> {
        let Some(patience) = self.patience() else { return Ok(Lock::NoTime) };
        let engine = self.engine;
        let line = tokio::time::timeout(engine.clock.time_until(patience), engine.shared_locks.0.lock());
        let Ok(mut current) = line.await else { return Ok(Lock::Busy) };
        let shared = match current.upgrade().filter(|shared| engine.now() < shared.open_until) {
            Some(shared) => shared,
            None => {
                let Some((lease, mut holding_up)) =
                    engine.lease_and_records(patience, Urgency::Reconcile).await?
                else {
                    return Ok(Lock::Busy);
                };
                holding_up.retain(|record| record.status.holds_up_its_group());
                Arc::new(SharedLock {
                    lease,
                    open_until: engine.now() + OPEN_FOR,
                    holding_up,
                    tally: Arc::default(),
                })
            }
        };
        *current = Arc::downgrade(&shared);
        let holding_up = shared.holding_up.clone();
        self.lock = Some(CapacityLock::Shared(shared, None));
        Ok(Lock::Held(holding_up))
    }

    pub(super) async fn await_room(&mut self, group: &str) -> Result<Room> {
        let Some(CapacityLock::Shared(shared, _)) = &self.lock else { return Err(not_held()) };
        let (shared, asked_at) = (shared.clone(), self.engine.now());
        let tally = shared.tally.clone().lock_owned().await;
        let room = match tally.room.get(group) {
            _ if tally.has_unknown_write => return Ok(Room::UnknownWrite),
            _ if self.engine.now() > asked_at + STALE_AFTER => return Ok(Room::Stale),
            Some(room) => *room,
            None => self
                .read_group(group, Members::Without)
                .await?
                .map_or(0, |group| group.desired.saturating_sub(group.min)),
        };
        self.lock = Some(CapacityLock::Shared(shared, Some(Place { tally, group: group.to_owned(), room })));
        Ok(Room::AboveMinimum(room))
    }

    pub(super) async fn unlock(&mut self, store: bool, keep_lease: bool) -> Result<()> {
        match self.lock.take().ok_or_else(not_held)? {
            CapacityLock::Own(lease) => {
                let stored =
                    if store { self.store.store(Store::Required, &mut self.seen).await } else { Ok(()) };
                // After a conflict, the record in hand may be out of date.
                let is_current =
                    store && !stored.as_ref().is_err_and(|error| error.kind == ApiErrorKind::Conflict);
                if (is_current || lease.has_written_ahead())
                    && !lease.surges().awaits_restoring(&self.store.record)
                {
                    lease.surges().note(&self.store.record);
                }
                if !keep_lease {
                    lease.release(None).await;
                }
                stored
            }
            CapacityLock::Shared(shared, place) => {
                drop(place);
                if let Some(SharedLock { lease, tally, .. }) = Arc::into_inner(shared)
                    && !tally.lock().await.has_unknown_write
                {
                    lease.release(None).await;
                }
                Ok(())
            }
        }
    }
}

fn not_held() -> ApiError {
    ApiError::cluster(ApiErrorKind::Busy, "the Lease fleet is not held")
}
