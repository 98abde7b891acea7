//! The right to change one group's capacity: the fleet Lease, and the group's other records as read under it.

use jiff::{SignedDuration, Timestamp};

use crate::{
    account::{Group, Members},
    blocker::{Blocker, Reason},
    record::{CauseKind, MaxSizeRaise, Record, Status, Surge, SurgeState, Termination},
    retire::{Action, Flow, Lock, Need, Planner, Wait, planner::value},
    seconds,
};

/// How long any read may still show a group as it was before a write.
pub(in crate::retire) const READ_LAG: SignedDuration = seconds(6);
/// How far the clock of the function that wrote may be behind.
const CLOCK_SKEW: SignedDuration = seconds(6);

#[derive(Clone, Copy)]
pub(super) struct CapacityLock<'a> {
    pub others: &'a [Record],
}

impl<'a> CapacityLock<'a> {
    pub fn active(self) -> impl Iterator<Item = &'a Status> {
        self.others.iter().map(|other| &other.status).filter(|status| status.is_active())
    }

    /// The other records' outstanding surges. One that is being transferred counts once.
    pub fn outstanding(self) -> impl Iterator<Item = (&'a Status, &'a Surge)> {
        let is_transferred = move |surge: &Surge| {
            self.others.iter().any(|other| {
                surge.released_by() == Some(&other.instance) && other.status.has(CauseKind::Surplus)
            })
        };
        let all =
            self.others.iter().filter_map(|other| Some((&other.status, other.status.outstanding_surge()?)));
        all.filter(move |(_, surge)| !is_transferred(surge))
    }

    fn standing(self) -> impl Iterator<Item = (&'a Status, &'a Surge)> {
        self.outstanding().filter(|(_, surge)| surge.is_standing())
    }

    pub fn desired_without_surges(self, group: &Group) -> u32 {
        group.desired.saturating_sub(self.standing().count() as u32)
    }

    /// How many others began to wait for any new node before this surge did.
    pub fn waiting_before(self, surge: &Surge) -> usize {
        let waiting = self.active().filter(|other| other.awaits_replacement());
        let surges = waiting.filter_map(|other| other.surge.as_ref());
        surges.filter(|other| other.launched().is_none() && other.changed_at < surge.changed_at).count()
    }

    /// How many of those surges a scale-in has undone, while their instances still wait in its hook.
    pub fn surges_undone(self, group: &Group) -> u32 {
        let hooked = || self.standing().filter(|(status, _)| status.has(CauseKind::TerminateHook));
        let before = hooked().filter_map(|(_, surge)| surge.desired_without_surges).max().unwrap_or(0);
        before.saturating_sub(self.desired_without_surges(group)).min(hooked().count() as u32)
    }

    /// The record's last write was to terminate its instance with a decrement, and this reading is from after it.
    /// Had anything else taken the instance out, the group would be a member short.
    fn shows_decrement_of(self, Record { instance, status, .. }: &Record, group: &Group) -> bool {
        let is_last_write = status.termination.as_ref().is_some_and(|call| call.decrement && call.confirmed)
            && status.surge.as_ref().is_none_or(|it| {
                matches!(it.state, SurgeState::Released { .. }) && it.max_size.state == MaxSizeRaise::None
            });
        let launching = self.standing().filter(|(_, surge)| surge.replacement().is_none()).count();
        is_last_write
            && group.counted_members().all(|member| member.id != *instance)
            && group.counted_members().count() + launching >= group.desired as usize
    }

    /// The group is no larger than it was before this retirement's surge. `undone` of the others' surges do not count.
    pub fn shows_taken_back(self, status: &Status, group: &Group, undone: u32) -> bool {
        let before = status.surge.as_ref().and_then(|surge| surge.desired_without_surges);
        before.is_some_and(|before| {
            self.desired_without_surges(group) + undone + self.emptied_during(status) <= before
        })
    }

    /// How many empty nodes have been taken off the desired capacity since this retirement started.
    fn emptied_during(self, status: &Status) -> u32 {
        let empty = self.others.iter().filter(|other| other.status.admitted_for() == Some(CauseKind::Empty));
        let calls = empty.filter_map(|other| other.status.termination.as_ref());
        calls.filter(|call| call.decrement && call.confirmed && Some(call.at) > status.started_at()).count()
            as u32
    }
}

impl Lock {
    /// It is in hand, but another record's unknown write keeps it from being used.
    fn is_held_up(&self) -> bool {
        matches!(self, Self::Held(others) if others.iter().any(|other| other.status.holds_up_its_group()))
    }
}

impl<'a> Planner<'a> {
    /// The lock is released when the stage ends.
    pub(super) fn lock(&mut self, group: &str) -> Flow<CapacityLock<'a>> {
        self.take_lock(group, true)
    }

    pub(super) fn take_lock(&mut self, group: &str, with_records: bool) -> Flow<CapacityLock<'a>> {
        if !self.is_worker() {
            return Wait::Again.end();
        }
        match self.read::<Lock>(Need::Lock { group: group.to_owned(), with_records })? {
            Lock::NoTime => Wait::Again.end(),
            Lock::Busy => self.block(Blocker::new(Reason::CapacityBusy), seconds(4)).end(),
            lock if lock.is_held_up() => self.wait_for_others_write(),
            Lock::Held(others) => Ok(CapacityLock { others }),
        }
    }

    /// For the lock that this stage has asked for.
    pub(in crate::retire) fn is_held_up(&self) -> bool {
        self.reads.iter().any(|(_, answer)| value(answer).is_ok_and(Lock::is_held_up))
    }

    pub(super) fn wait_for_capacity<T>(&mut self, why: &str, requeue_after: SignedDuration) -> Flow<T> {
        self.block(Blocker::new(Reason::CapacityBusy).about(why), requeue_after).end()
    }

    pub(super) fn wait_for_others_write<T>(&mut self) -> Flow<T> {
        self.wait_for_capacity("another change to it is not yet confirmed", seconds(5))
    }

    pub(super) fn wait_for_unknown_write<T>(&mut self) -> Flow<T> {
        self.wait_for_capacity("the outcome of a call is not known yet", seconds(5))
    }

    pub(super) fn read_group(&self, name: &str, members: Members) -> Flow<Option<&'a Group>> {
        self.read_group_after(name, members, None)
    }

    pub(super) fn read_group_after(
        &self,
        name: &str,
        members: Members,
        not_before: Option<Timestamp>,
    ) -> Flow<Option<&'a Group>> {
        self.read(Need::Group { name: name.to_owned(), members, not_before, in_a_hurry: false })
            .map(Option::as_ref)
    }

    /// For a write that sets a number. One read that showed the last holder's change does not make the next one
    /// show it, so this waits until the answer does, or until all must.
    pub(super) fn read_current_group(
        &self,
        lock: CapacityLock<'_>,
        name: &str,
        members: Members,
    ) -> Flow<Option<&'a Group>> {
        let is_delayed = |need: &&Need| matches!(need, Need::Group { members: asked, not_before: Some(_), .. } if *asked == members);
        if let Some(need) = self.reads.iter().map(|(need, _)| need).find(is_delayed) {
            return self.read::<Option<Group>>(need.clone()).map(Option::as_ref);
        }
        let Some(group) = self.read_group(name, members)? else { return Ok(None) };
        // A call that is not on record as confirmed may have been sent just now.
        let sent_at = |call: &Termination| if call.confirmed { call.at } else { self.now };
        let own_surges = self.status().surge.iter().filter(|surge| surge.is_standing()).count() as u32;
        let without_surges = lock.desired_without_surges(group).saturating_sub(own_surges);
        let unseen_write = |record @ Record { status, .. }: &Record| match &status.surge {
            _ if members == Members::With && lock.shows_decrement_of(record, group) => None,
            Some(surge) if surge.is_standing() && group.desired > surge.desired_before => None,
            // Later decrements can hide a raise. The number is right all the same if it is what the records add up to.
            Some(surge) if surge.is_standing() && surge.desired_without_surges == Some(without_surges) => {
                None
            }
            Some(surge) if surge.is_standing() => Some(surge.changed_at + CLOCK_SKEW),
            // Once the room has been given back, a maximum that shows it is out of date.
            Some(surge) if surge.has_unused_room() && group.max > surge.desired_before => None,
            Some(surge) => Some(surge.changed_at),
            None => status.termination.as_ref().filter(|call| call.decrement).map(sent_at),
        };
        let own = self
            .status()
            .surge
            .as_ref()
            .is_some_and(|it| it.is_standing() || it.state == SurgeState::RoomMade)
            .then_some(&self.record);
        // A record that has been queued again no longer says what its last attempt wrote.
        let forgotten_write = |Record { status, .. }: &Record| {
            status.earlier_attempts.last().filter(|attempt| attempt.admitted_for.is_some())?.finished_at
        };
        let forgotten = lock.others.iter().chain([&self.record]).filter_map(forgotten_write);
        let latest = lock.others.iter().chain(own).filter_map(unseen_write).chain(forgotten).max();
        let Some(at) = latest.filter(|at| self.now < *at + READ_LAG) else { return Ok(Some(group)) };
        self.read_group_after(name, members, Some(at.min(self.now) + READ_LAG))
    }

    pub(super) fn await_resize(&self, old: &Group) -> Flow {
        self.act(Action::AwaitResize(Box::new(Group { members: Vec::new(), ..old.clone() })))
    }
}
