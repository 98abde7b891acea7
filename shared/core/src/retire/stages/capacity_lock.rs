//! The right to change one group's capacity: the fleet Lease, and the group's other records as read under it.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use crate::{
    CauseKind, InstanceId,
    aws::{Group, Members},
    kubernetes::Node,
    pool::PoolId,
    record::{
        EntryKind, MaxSizeRaise, Record, Status, Surge, SurgeState, Termination,
        blocker::{Blocker, Reason},
    },
    retire::{
        calls::Sent,
        cursor::Wait,
        effects::READ_LAG,
        planner::{Flow, Planner},
        requests::{AwaitResize, DescribeGroup, FindNodesOf, Lock, TakeLock},
    },
    seconds,
};

/// How far the clock of the function that wrote may be behind.
const CLOCK_SKEW: SignedDuration = seconds(6);

#[derive(Clone, Copy)]
pub(super) struct CapacityLock<'a> {
    pub others: &'a [Record],
    /// This instance, if it is an unused replacement and so has taken another record's surge over.
    unused: Option<&'a InstanceId>,
}

impl<'a> CapacityLock<'a> {
    pub fn active(self) -> impl Iterator<Item = &'a Status> {
        self.others.iter().map(|other| &other.status).filter(|status| status.is_active())
    }

    /// Returns the other records' outstanding surges. One that is being transferred counts once.
    pub fn outstanding(self) -> impl Iterator<Item = (&'a Status, &'a Surge)> {
        let is_transferred = move |surge: &Surge| {
            let unused = self.others.iter().filter(|other| other.status.has(CauseKind::Surplus));
            unused.map(|other| &other.instance).chain(self.unused).any(|id| surge.released_by() == Some(id))
        };
        let all =
            self.others.iter().filter_map(|other| Some((&other.status, other.status.outstanding_surge()?)));
        all.filter(move |(_, surge)| !is_transferred(surge))
    }

    pub fn standing(self) -> impl Iterator<Item = (&'a Status, &'a Surge)> {
        self.outstanding().filter(|(_, surge)| surge.is_standing())
    }

    pub fn desired_without_surges(self, group: &Group) -> u32 {
        group.desired.saturating_sub(self.standing().count() as u32)
    }

    /// Returns how many others began to wait for any new node before this surge did.
    pub fn waiting_before(self, surge: &Surge) -> usize {
        let waiting = self.active().filter(|other| other.awaits_replacement());
        let surges = waiting.filter_map(|other| other.surge.as_ref());
        surges.filter(|other| other.launched().is_none() && other.changed_at < surge.changed_at).count()
    }

    /// Returns how many of the others' surges a scale-in has undone, while their instances still wait in its hook.
    pub fn surges_undone(self, group: &Group) -> u32 {
        let hooked = || self.standing().filter(|(status, _)| status.has(CauseKind::TerminateHook));
        let before = hooked().filter_map(|(_, surge)| surge.desired_without_surges).max().unwrap_or(0);
        before.saturating_sub(self.desired_without_surges(group)).min(hooked().count() as u32)
    }

    /// Whether `group` shows the record's last write, a termination with a decrement. Had anything else taken the
    /// instance out, the group would be a member short.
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

    /// Whether the group is no larger than before this retirement's surge. `undone` of the others' surges do not count.
    pub fn shows_taken_back(self, status: &Status, group: &Group, undone: u32) -> bool {
        let before = status.surge.as_ref().and_then(|surge| surge.desired_without_surges);
        before.is_some_and(|before| {
            self.desired_without_surges(group) + undone + self.emptied_during(status) <= before
        })
    }

    /// Returns how many empty or moved nodes have been taken off the desired capacity since this retirement started.
    fn emptied_during(self, status: &Status) -> u32 {
        let empty =
            self.others.iter().filter(|it| it.status.removes_empty_node() || it.status.move_to().is_some());
        let calls = empty.filter_map(|other| other.status.termination.as_ref());
        calls.filter(|call| call.decrement && call.confirmed && Some(call.at) > status.started_at()).count()
            as u32
    }
}

impl Lock {
    /// Whether the lock is held but unusable, because the outcome of another record's write is unknown.
    fn is_held_up(&self) -> bool {
        matches!(self, Self::Held(others) if others.iter().any(|other| other.status.has_unknown_resize()))
    }
}

/// Takes the lock and reads the group's other records. The lock is released when the stage ends.
pub(super) fn lock<'a>(planner: &mut Planner<'a>, pool: &PoolId<'_>) -> Flow<CapacityLock<'a>> {
    match planner.ask(TakeLock { pool: pool.clone().into_owned(), only_at: None })? {
        Lock::NoTime => Wait::Again.end(),
        Lock::Busy => planner.block(Blocker::new(Reason::CapacityBusy), seconds(4)).end(),
        lock if lock.is_held_up() => wait_for_others_write(planner),
        Lock::Held(others) => {
            let mut receivers = others.iter().filter_map(|other| other.status.surge.as_ref()?.released_by());
            let unused = receivers.find(|id| *id == planner.id() && planner.status().has(CauseKind::Surplus));
            Ok(CapacityLock { others, unused })
        }
    }
}

/// Whether this stage has the lock, and may not use it.
pub(in crate::retire) fn is_held_up(planner: &Planner<'_>) -> bool {
    planner.answered::<TakeLock>().any(|(_, lock)| lock.is_ok_and(Lock::is_held_up))
}

pub(super) fn wait_for_capacity<T>(
    planner: &mut Planner<'_>,
    why: &str,
    requeue_after: SignedDuration,
) -> Flow<T> {
    planner.block(Blocker::new(Reason::CapacityBusy).about(why), requeue_after).end()
}

fn wait_for_others_write<T>(planner: &mut Planner<'_>) -> Flow<T> {
    wait_for_capacity(planner, "another change to it is not yet confirmed", seconds(5))
}

pub(super) fn wait_for_unknown_write<T>(planner: &mut Planner<'_>) -> Flow<T> {
    wait_for_capacity(planner, "the outcome of a call is not known yet", seconds(5))
}

pub(super) fn read_group<'a>(planner: &Planner<'a>, name: &str, members: Members) -> Flow<Option<&'a Group>> {
    read_group_after(planner, name, members, None)
}

pub(super) fn read_group_after<'a>(
    planner: &Planner<'a>,
    name: &str,
    members: Members,
    not_before: Option<Timestamp>,
) -> Flow<Option<&'a Group>> {
    planner.ask(DescribeGroup { name: name.to_owned(), members, not_before }).map(Option::as_ref)
}

/// Reads the group for a write that sets a number. Reads are eventually consistent, so this waits until the answer
/// shows the last holder's change, or until every read must.
pub(super) fn read_current_group<'a>(
    planner: &Planner<'a>,
    lock: CapacityLock<'_>,
    name: &str,
    members: Members,
) -> Flow<Option<&'a Group>> {
    if let Some((_, group)) =
        planner.answered::<DescribeGroup>().find(|(it, _)| it.members == members && it.not_before.is_some())
    {
        return Ok(group?.as_ref());
    }
    let Some(group) = read_group(planner, name, members)? else { return Ok(None) };
    // A call that is not on record as confirmed may have been sent just now.
    let sent_at = |call: &Termination| if call.confirmed { call.at } else { planner.now };
    let surges =
        lock.standing().count() + planner.status().surge.iter().filter(|it| it.is_standing()).count();
    let adds_up =
        |surge: &Surge| surge.desired_without_surges.map(|it| it + surges as u32) == Some(group.desired);
    let unseen_write = |record @ Record { status, .. }: &Record| match &status.surge {
        _ if members == Members::With && lock.shows_decrement_of(record, group) => None,
        Some(surge) if surge.is_standing() && group.desired > surge.desired_before => None,
        // Later decrements can hide a raise. The number is right all the same if it is what the records add up to.
        Some(surge) if surge.is_standing() && adds_up(surge) => None,
        Some(surge) if surge.is_standing() => Some(surge.changed_at + CLOCK_SKEW),
        // Once the room has been given back, a maximum that shows it is out of date.
        Some(surge) if surge.has_unused_room() && group.max > surge.desired_before => None,
        Some(surge) => Some(surge.changed_at),
        None => status.termination.as_ref().filter(|call| call.decrement).map(sent_at),
    };
    let own = planner
        .status()
        .surge
        .as_ref()
        .is_some_and(|it| it.is_standing() || it.state == SurgeState::RoomMade)
        .then_some(&planner.record);
    // A record that has been queued again no longer says what its last attempt wrote.
    let forgotten_write = |Record { status, .. }: &Record| {
        status.earlier_attempts.last().filter(|attempt| attempt.admitted_for.is_some())?.finished_at
    };
    let forgotten = lock.others.iter().chain([&planner.record]).filter_map(forgotten_write);
    let latest = lock.others.iter().chain(own).filter_map(unseen_write).chain(forgotten).max();
    let Some(at) = latest.filter(|at| planner.now < *at + READ_LAG) else { return Ok(Some(group)) };
    read_group_after(planner, name, members, Some(at.min(planner.now) + READ_LAG))
}

pub(super) fn await_resize(planner: &Planner<'_>, old: &Group) -> Flow {
    planner.act(AwaitResize { group: Group { members: Vec::new(), ..old.clone() } })
}

/// Returns the members that came after the scale-up, each with its Node.
pub(super) fn new_members<'a>(
    planner: &Planner<'a>,
    group: &Group,
    surge: &Surge,
    may_list: bool,
) -> Flow<&'a Vec<(InstanceId, Option<Node>)>> {
    let earlier: BTreeSet<_> = surge.earlier_members.iter().chain([planner.id()]).collect();
    let new = group.counted_members().filter(|member| !earlier.contains(&member.id));
    planner.ask_once(FindNodesOf { instances: new.map(|member| member.id.clone()).collect(), may_list })
}

pub(super) fn after_resize(planner: &Planner<'_>, group: &Group, sent: &Sent) -> Flow {
    if *sent == Sent::Applied { await_resize(planner, group) } else { sent.check() }
}

/// Whether someone else has lowered the group to its size before the surge, or below. An unused replacement's record is
/// younger than its surge, and cannot tell.
pub(super) fn was_lowered_by_another(status: &Status, lock: CapacityLock<'_>, group: &Group) -> bool {
    status.admitted_for().is_some()
        && !status.returns_replacement()
        && lock.shows_taken_back(status, group, lock.surges_undone(group))
}

pub(super) fn accept_set_back(planner: &mut Planner<'_>, Group { name, desired, .. }: &Group) {
    let message =
        format!("someone else has scaled group {name} down to {desired}, so Offramp leaves its size alone");
    planner.note(EntryKind::Warning, message);
    planner.change_surge(Surge::release);
}
