//! Hands what is to be given back to the retirement that can do so: a surge to its unused replacement, and a raised
//! `MaxSize` to the retirement that uses the room.

use super::capacity_lock::CapacityLock;
use crate::{
    CauseKind, InstanceId,
    record::{Cause, EntryKind, MaxSizeRaise, Outcome, Record, Status, Surge, SurgeState},
    retire::{
        planner::{Flow, Planner},
        requests::{GetRecord, StoreOtherRecord},
    },
};

/// What is in the way of giving a surge back, if anything is.
pub(super) type Obstacle = Option<&'static str>;

pub(super) fn is_busy(planner: &Planner<'_>, id: &InstanceId) -> Flow<bool> {
    Ok(planner.ask(GetRecord { instance: id.clone() })?.as_ref().is_some_and(|it| it.status.is_active()))
}

pub(super) fn begin_transfer(planner: &mut Planner<'_>, to: &InstanceId) {
    planner.change_surge(|surge| {
        surge.state = SurgeState::Transferring { to: to.clone(), replacement: surge.replacement().cloned() };
    });
}

/// Whether the node stays, and what was moved from it has failed, has yet to settle, or was on trial in a soak.
pub(super) fn has_unsettled_pods(status: &Status) -> bool {
    let recovery = &status.recovery;
    status.outcome().is_some_and(Outcome::stays)
        && (recovery.failure.is_some()
            || recovery.kept
            || (!recovery.workloads.is_empty() && recovery.settled_at.is_none()))
}

/// Hands the surge to a new retirement of the replacement, which has joined and may have pods by now.
pub(super) fn transfer_surge(planner: &mut Planner<'_>, to: &InstanceId, surge: &Surge) -> Flow {
    let prefix = if has_unsettled_pods(planner.status()) { Cause::BACK_OUT } else { "" };
    let (now, key) = (planner.now, format!("{prefix}{}/{}", planner.id(), surge.changed_at.as_millisecond()));
    let cause =
        Cause::new(CauseKind::Surplus, key, now).with_detail(&format!("launched for {}", planner.id()));
    let mut record =
        planner.ask(GetRecord { instance: to.clone() })?.clone().unwrap_or_else(|| Record::blank(to.clone()));
    let status = &mut record.status;
    if !status.causes.iter().any(|known| known.is_same(&cause))
        && status.closed(cause.kind, &cause.key).is_none()
    {
        if status.is_active() || status.outstanding_surge().is_some() {
            planner.change_surge(Surge::stand_again);
            return Ok(());
        }
        status.add_cause(cause, now);
        (status.group, status.surge) =
            (Some(surge.group.clone()), Some(Surge { state: SurgeState::Launching, ..surge.clone() }));
        status.group_kind = surge.pool().kind;
        status.summarise(now);
    }
    // Also when an earlier try has stored the record, since the Lease must have it before this surge is closed.
    planner.ask_once(StoreOtherRecord { record })?;
    planner.change_surge(Surge::close);
    planner.note(EntryKind::Undone, format!("the unused replacement {to} will be drained and terminated"));
    Ok(())
}

/// Hands a raised `MaxSize` to another member's retirement whose surge uses the room, and returns whether there is one.
/// To wait for the room instead could hold up that very retirement.
pub(super) fn transfer_max_size(planner: &mut Planner<'_>, lock: CapacityLock<'_>) -> Flow<bool> {
    let Some(own) = &planner.status().surge else { return Ok(false) };
    let uses_room = |Record { status, .. }: &&Record| {
        status.pool() == Some(own.pool())
            && status.termination.is_none()
            && status
                .outstanding_surge()
                .is_some_and(|it| it.is_usable() && it.max_size.state == MaxSizeRaise::None)
    };
    let Some(mut record) = lock.others.iter().find(uses_room).cloned() else { return Ok(false) };
    if let Some(surge) = &mut record.status.surge {
        surge.max_size = own.max_size;
    }
    let message = format!(
        "the retirement of {} uses group {}'s raised maximum size, and will lower it",
        record.instance, own.group
    );
    planner.ask_once(StoreOtherRecord { record })?;
    planner.change_surge(|surge| surge.max_size.state = MaxSizeRaise::None);
    planner.note(EntryKind::Undone, message);
    Ok(true)
}
