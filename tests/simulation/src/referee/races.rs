//! The capacity race. Auto Scaling cannot say whose write did what, so a write of another party's that comes near one
//! of ours leaves the group's books in doubt: by as many instances as it changed, and until that work has ended.

use std::collections::BTreeMap;

use offramp_core::{
    CauseKind, InstanceId, SignedDuration, Timestamp, minutes,
    record::{MaxSizeRaise, Raise, Retirement},
};
use offramp_sim::account::Stage;

use super::{FRESH, Referee, Truth, admissions::SWEEP};

/// After the last failure, the engine has learnt the fate of a write within this.
const LEARNT_WITHIN: SignedDuration = minutes(1);
/// By then a sweep has restored a record that was lost in the race.
const DOUBT_LASTS: SignedDuration = minutes(10);

#[derive(Default)]
pub(super) struct Doubt {
    /// By how many instances the engine may be wrong about what it has added.
    pub instances: i64,
    raced_at: Option<Timestamp>,
    /// A record was unreadable at the last look.
    awaits_record: bool,
    /// When others have resized the group, and by how much.
    resizes: Vec<(Timestamp, i64)>,
    /// When the engine stored that it is about to change the size for each instance, until it stores the result.
    open_writes: BTreeMap<InstanceId, Timestamp>,
}

impl Doubt {
    fn add(&mut self, instances: i64, now: Timestamp) {
        (self.instances, self.raced_at) = (self.instances + instances, Some(now));
    }

    /// Returns how much of others' changes a write at this moment may undo unknowingly.
    pub fn overwrite(&mut self, now: Timestamp) -> i64 {
        let unseen = self.resizes.iter().filter(|(at, _)| now <= *at + FRESH).map(|(_, by)| by).sum();
        if unseen > 0 {
            self.add(unseen, now);
        }
        unseen
    }
}

impl Referee {
    pub fn has_raced(&self) -> bool {
        self.capacity.books.values().any(|book| book.doubt.raced_at.is_some())
    }

    /// The write is on its way, or a failure or a lost record has kept the engine from learning its fate.
    fn is_in_doubt(&self, id: &InstanceId, opened_at: Timestamp) -> bool {
        self.now <= opened_at + FRESH
            || (self.has_failed_since(id, opened_at) && self.was_set_back_since(id, self.now - LEARNT_WITHIN))
            || self.awaits_restore(id)
            || self.record_lost_at(id).is_some_and(|at| at >= opened_at && self.now < at + DOUBT_LASTS)
    }

    pub(super) fn note_anothers_resize(&mut self, group: &str, by: i64) {
        let Some(book) = self.capacity.books.get(group) else { return };
        let is_race = book.doubt.open_writes.iter().any(|(id, at)| self.is_in_doubt(id, *at));
        let doubt = &mut self.capacity.books.entry(group.into()).or_default().doubt;
        doubt.resizes.push((self.now, by));
        if is_race {
            doubt.add(1, self.now);
        }
    }

    pub(super) fn note_open_writes(
        &mut self,
        Retirement { instance: id, status, .. }: &Retirement,
        truth: &Truth,
    ) {
        let Some(capacity) = &status.capacity else { return };
        let is_open = matches!(capacity.raise, Raise::Intended | Raise::Returning)
            || capacity.lift == MaxSizeRaise::Lowering
            || status.termination.as_ref().is_some_and(|call| call.decrement && !call.confirmed);
        let doubt = &mut self.capacity.books.entry(capacity.group.clone()).or_default().doubt;
        if is_open {
            doubt.open_writes.entry(id.clone()).or_insert(self.now);
            return;
        }
        let Some(opened_at) = doubt.open_writes.remove(id) else { return };
        // Another party's raise came between the reading and an intent that could not be withdrawn.
        let is_mistaken = doubt.resizes.iter().any(|(at, _)| (opened_at - FRESH..=opened_at).contains(at))
            && !self.capacity.raised_for.contains(&(id.clone(), status.started_at));
        // Something else took the instance while the fate of our own call was unknown.
        let meant = status.termination.as_ref().map(|_| id).or(capacity.handed_to.as_ref());
        let was_taken = meant.is_some_and(|meant| {
            truth.account.machines.get(meant).is_none_or(|it| !it.stage().is_some_and(Stage::is_capacity))
                && !self.capacity.terminated.iter().any(|(ended, _)| ended == meant)
        });
        // In a move, the call that failed is about a member of the other group.
        let has_failed = meant.into_iter().chain([id]).any(|it| self.has_failed_since(it, opened_at - FRESH));
        if (is_mistaken || was_taken) && has_failed {
            self.capacity.books.entry(capacity.group.clone()).or_default().doubt.add(1, self.now);
        }
    }

    /// Once no retirement has a part in the group's size, what a race has left becomes the size that is judged.
    pub(super) fn end_doubts(&mut self, truth: &Truth) {
        // An unreadable record that is deleted comes back with the next sweep.
        let is_any_unreadable = truth.cluster.retirements().any(|record| record.unreadable.is_some());
        let has_a_part = |record: &Retirement, group: &String| {
            let status = &record.status;
            status.capacity.as_ref().is_some_and(|it| it.group == *group)
                && (!status.is_finished() || status.has(CauseKind::Surplus))
        };
        for (name, book) in self.capacity.books.iter_mut().filter(|(_, book)| book.doubt.instances > 0) {
            if std::mem::replace(&mut book.doubt.awaits_record, is_any_unreadable) || is_any_unreadable {
                book.doubt.raced_at = book.doubt.raced_at.max(Some(self.now - DOUBT_LASTS + SWEEP * 2));
            }
            if book.doubt.raced_at < Some(self.now - DOUBT_LASTS)
                && !truth.cluster.retirements().any(|record| has_a_part(record, name))
            {
                let doubt = std::mem::take(&mut book.doubt.instances);
                book.raised += (-book.raised).clamp(0, doubt);
                book.taken_back += (book.raised - book.taken_back).clamp(0, doubt);
                book.lifted -= book.lifted.clamp(-doubt, doubt);
            }
        }
    }
}
