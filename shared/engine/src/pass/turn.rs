//! Taking turns to change a group's capacity, under the fleet Lease.

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    account::Group,
    blocker::{Blocker, Reason},
    record::{Capacity, CauseKind, Raise, Retirement, RetirementStatus, Termination},
    seconds,
};

use super::{Pace, Pass, RESERVE, Wait};
use crate::{
    Api, ApiErrorKind, Members, Result,
    lease::{Held, Urgency},
};

/// How long any read may still show a group as it was before a write.
pub(super) const READ_LAG: SignedDuration = seconds(6);
/// Time enough for a guarded write and what follows it.
const TIME_FOR_A_WRITE: SignedDuration = seconds(20);

/// The right to change one group's capacity.
pub(super) struct Turn {
    pub lease: Held,
    /// The group's other records, read under the Lease.
    pub others: Vec<Retirement>,
}

impl Turn {
    /// The other records that have added to the group and not yet taken it back.
    pub fn debtors(&self) -> impl Iterator<Item = (&RetirementStatus, &Capacity)> {
        let heir_has_it = |debt: &Capacity| {
            let heir = self.others.iter().find(|other| debt.handed_to.as_ref() == Some(&other.instance));
            heir.is_some_and(|heir| heir.status.has(CauseKind::Surplus))
        };
        let owing = self.others.iter().map(|other| &other.status).filter(|status| status.owes_capacity());
        owing
            .filter_map(|status| Some((status, status.capacity.as_ref()?)))
            .filter(move |(_, debt)| !heir_has_it(debt))
    }

    fn raises(&self) -> impl Iterator<Item = (&RetirementStatus, &Capacity)> {
        self.debtors().filter(|(_, debt)| debt.raise == Raise::Confirmed)
    }

    /// The desired capacity without the other records' raises.
    pub fn desired_unraised(&self, group: &Group) -> u32 {
        group.desired.saturating_sub(self.raises().count() as u32)
    }

    /// How many of those raises a scale-in has undone, while their instances still wait in its hook.
    pub fn raises_undone(&self, group: &Group) -> u32 {
        let hooked = || self.raises().filter(|(status, _)| status.has(CauseKind::TerminateHook));
        let before = hooked().filter_map(|(_, debt)| debt.desired_unraised).max().unwrap_or(0);
        before.saturating_sub(self.desired_unraised(group)).min(hooked().count() as u32)
    }

    /// How many empty nodes have been taken off the desired capacity since then.
    pub fn emptied_since(&self, since: Option<Timestamp>) -> u32 {
        let empty = self.others.iter().filter(|other| other.status.admitted_for == Some(CauseKind::Empty));
        let calls = empty.filter_map(|other| other.status.termination.as_ref());
        calls.filter(|call| call.decrement && call.confirmed && Some(call.at) > since).count() as u32
    }
}

/// The fate of one of this record's writes is open, and others' writes would blur the evidence or miscount it.
pub(super) fn holds_up_its_group(Retirement { status, .. }: &Retirement) -> bool {
    let may_have_spent = status.termination.as_ref().is_some_and(|call| call.decrement && !call.confirmed);
    status.is_active() && status.capacity.as_ref().is_some_and(|debt| debt.is_in_doubt() || may_have_spent)
}

impl Pass<'_> {
    /// Until when to try for the Lease. `None`: it is left to the next wake-up.
    pub(super) fn patience_for_turn(&mut self) -> Option<Timestamp> {
        let latest_start = self.until - RESERVE - TIME_FOR_A_WRITE;
        if self.pace == Pace::Hurried || self.now() > latest_start {
            self.until = self.until.min(self.now() + RESERVE + seconds(5));
            return None;
        }
        Some(latest_start.min(self.now() + seconds(10)))
    }

    pub(super) fn wait_for_others_write(&mut self) -> Wait {
        let busy = Blocker::new(Reason::CapacityBusy).about("another change to it is not yet confirmed");
        self.wait_for_in(busy, seconds(5))
    }

    /// `Err` says how to wait for it.
    pub(super) async fn take_turn(&mut self, group: &str) -> Result<Result<Turn, Wait>> {
        let Some(patience) = self.patience_for_turn() else { return Ok(Err(Wait::Again)) };
        let Some((lease, mut others)) = self.engine.lease_and_records(patience, Urgency::Pass).await? else {
            return Ok(Err(self.wait_for_in(Blocker::new(Reason::CapacityBusy), seconds(4))));
        };
        others
            .retain(|record| record.instance != *self.id() && record.status.group.as_deref() == Some(group));
        if others.iter().any(holds_up_its_group) {
            lease.release(None).await;
            return Ok(Err(self.wait_for_others_write()));
        }
        Ok(Ok(Turn { lease, others }))
    }

    /// Gives the Lease back, unless a write may still be on its way.
    pub(super) async fn end_turn<T>(&mut self, turn: Turn, result: Result<T>) -> Result<T> {
        let stored = match &result {
            Err(fault) if fault.kind == ApiErrorKind::Conflict => Ok(()),
            _ => self.commit().await,
        };
        // After a conflict, the record in hand may be out of date.
        let is_current = ![result.as_ref().err(), stored.as_ref().err()]
            .into_iter()
            .flatten()
            .any(|f| f.kind == ApiErrorKind::Conflict);
        if (is_current || turn.lease.has_written_ahead())
            && !turn.lease.surges().awaits_restoring(&self.record)
        {
            turn.lease.surges().note(&self.record);
        }
        // A read that timed out leaves no intent open, and must not cost everyone the Lease.
        if !(may_still_land(&result) && holds_up_its_group(&self.record)) {
            turn.lease.release(None).await;
        }
        result.and_then(|value| stored.map(|()| value))
    }

    pub(super) async fn read_group(&self, name: &str, members: Members) -> Result<Option<Group>> {
        let mut group = self.engine.cloud.groups(&[name.to_owned()], members).await?.pop();
        if let Some((group, node)) = group.as_mut().zip(self.node().ok().flatten()) {
            group.learn_node_group(node);
        }
        Ok(group)
    }

    /// For a write that sets a number. One read that showed the last holder's change does not make the next one
    /// show it, so this waits until the answer does, or until all must.
    pub(super) async fn read_current_group(
        &self,
        turn: &Turn,
        name: &str,
        members: Members,
    ) -> Result<Option<Group>> {
        let Some(group) = self.read_group(name, members).await? else { return Ok(None) };
        // A call that is not on record as confirmed may have been sent just now.
        let sent_at = |call: &Termination| if call.confirmed { call.at } else { self.now() };
        let unseen_write = |Retirement { status, .. }: &Retirement| match &status.capacity {
            Some(c) if c.raise == Raise::Confirmed && group.desired > c.desired_before => None,
            Some(capacity) => Some(capacity.changed_at),
            None => status.termination.as_ref().filter(|call| call.decrement).map(sent_at),
        };
        let has_raised = self.status().capacity.as_ref().is_some_and(|own| own.raise == Raise::Confirmed);
        let writers = turn.others.iter().chain(has_raised.then_some(&self.record));
        match writers.filter_map(unseen_write).max().filter(|at| self.now() < *at + READ_LAG) {
            Some(at) => {
                self.engine.clock.sleep_until(at.min(self.now()) + READ_LAG).await;
                self.read_group(name, members).await
            }
            None => Ok(Some(group)),
        }
    }

    /// Holds on until reads show our write, so that whoever has the Lease next does not work from the old size.
    pub(super) async fn await_new_size(&self, old: &Group) {
        for pause in [0, 1, 2, 4] {
            self.engine.clock.sleep_until(self.now() + seconds(pause)).await;
            let read = self.read_group(&old.name, Members::Without).await;
            if read.is_ok_and(|group| {
                group.is_none_or(|group| (group.desired, group.max) != (old.desired, old.max))
            }) {
                return;
            }
        }
    }
}

pub(super) fn may_still_land<T>(result: &Result<T>) -> bool {
    result.as_ref().is_err_and(|fault| fault.kind == ApiErrorKind::Unknown && fault.api == Api::Cloud)
}
