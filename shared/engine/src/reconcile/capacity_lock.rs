//! Acquires and releases the fleet Lease for changes to a group's capacity.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    InstanceId,
    record::Record,
    retire::{Caller, Lock, RESERVE, Room, Store},
    seconds,
};
use tokio::sync::Mutex;

use super::{Reconciler, terminations::Terminations};
use crate::{
    ApiError, ApiErrorKind, Engine, Members, Result,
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
    /// How far each group is above its minimum, less the places that have been taken.
    room: Mutex<BTreeMap<String, u32>>,
    terminations: Terminations,
}

/// One node's share of its group's room.
pub(super) struct Place {
    group: String,
    taken_at: Timestamp,
    /// The group may have shrunk by this node.
    is_used: bool,
}

impl CapacityLock {
    /// `None` unless the lock is shared.
    pub async fn terminate_together(&mut self, engine: &Engine, instance: &InstanceId) -> Option<Result<()>> {
        let Self::Shared(shared, Some(place)) = self else { return None };
        let not_after = (place.taken_at + STALE_AFTER).min(engine.now() + shared.lease.time_left());
        let result = shared.terminations.terminate(engine, &place.group, instance, not_after).await;
        place.is_used = result.as_ref().err().is_none_or(|error| error.kind == ApiErrorKind::Unknown);
        Some(result)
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
                    room: Mutex::default(),
                    terminations: Terminations::default(),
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
        let mut rooms = shared.room.lock().await;
        let room = match rooms.get(group) {
            _ if self.engine.now() > asked_at + STALE_AFTER => return Ok(Room::Stale),
            Some(room) => *room,
            None => self
                .read_group(group, Members::Without)
                .await?
                .map_or(0, |group| group.desired.saturating_sub(group.min)),
        };
        rooms.insert(group.to_owned(), room.saturating_sub(1));
        drop(rooms);
        let place = (room > 0).then(|| Place { group: group.to_owned(), taken_at: asked_at, is_used: false });
        self.lock = Some(CapacityLock::Shared(shared, place));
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
                if let Some(place) = place.filter(|place| !place.is_used) {
                    *shared.room.lock().await.entry(place.group).or_default() += 1;
                }
                if let Some(SharedLock { lease, terminations, .. }) = Arc::into_inner(shared)
                    && !terminations.has_unknown_outcome().await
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
