//! Checks what may stop a retirement: its roll, Pauses and gates. It reads them itself, and waits for no sweep.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{pods, recovery, verdicts};
use crate::{
    pool::Pool,
    record::{
        Cause, Outcome, Status,
        blocker::{Blocker, Reason},
    },
    retire::{
        cursor::{OwnerSpecs, Wait},
        planner::{Flow, Halt, Planner, REQUEUE_AFTER},
        requests::{ListPauses, ListRolls, ReadGates},
        terms::{Moves, Terms},
    },
    roll,
};

/// Whether the retirement may still be held. Once a drain has begun to evict, finishing it does less harm.
fn can_be_held(status: &Status, now: Timestamp) -> bool {
    !status.is_urgent(now)
        && status.drain.as_ref().is_none_or(|drain| drain.first_eviction_at.is_none() && drain.forced == 0)
}

pub(super) fn check_roll(planner: &mut Planner<'_>) -> Flow {
    let Some(cause) = planner.status().admitting_roll().cloned() else { return Ok(()) };
    let why = match planner.ask(ListRolls)?.iter().find(|roll| roll.name == cause.key) {
        None => "its Roll has ended or was deleted",
        Some(roll) if roll.spec.aborted => "the roll was aborted",
        // The sweep that halted it may have ended before it withdrew the causes.
        Some(roll) if roll.status.halted.is_some() && !roll.is_to_resume() => "the roll was halted",
        Some(roll) => {
            return roll
                .pause()
                .filter(|_| can_be_held(planner.status(), planner.now))
                .map_or(Ok(()), |it| planner.wait_for(it));
        }
    };
    planner.record.status.withdraw(|it: &Cause| it.is_same(&cause), Outcome::Cancelled, why, planner.now);
    Wait::Again.end()
}

/// Is done unless a Pause or a closed gate holds it. Its replacement stays meanwhile, since most gates soon open.
pub(super) fn check_switches(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let Some(kind) = terms.held_as.filter(|_| can_be_held(planner.status(), planner.now)) else {
        return Ok(());
    };
    let (rules, names) =
        (planner.seen.rules()?, Pool::names_of(planner.seen.instance(), planner.seen.group()));
    if let Some(pause) = Blocker::by_pauses(planner.ask(ListPauses)?, kind, &names, planner.now) {
        return planner.wait_for(pause);
    }
    let signals: BTreeSet<_> = rules.gates_for(kind).filter_map(|gate| gate.signal()).collect();
    // Empty nodes go by the hundred, seconds after a sweep has read the gates, and evict nothing.
    if signals.is_empty() || terms.moves == Moves::NoPod {
        return Ok(());
    }
    let states = planner.ask(ReadGates { signals })?;
    let goes_back = match planner.status().admitting_roll() {
        Some(cause) => roll::goes_back(cause, planner.ask(ListRolls)?),
        None => false,
    };
    let Some(closed) = rules.closed_gates(kind, goes_back, states).filter(|it| !it.is_empty()) else {
        return Ok(());
    };
    planner.record.status.set_blockers(closed, planner.now);
    Wait::Until(planner.now + REQUEUE_AFTER).end()
}

/// Backs out of a held retirement if its moved pods fail, since it does not reach the stages that would see that.
pub(super) fn back_out_while_held(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let is_held =
        planner.status().blockers.iter().any(|it| it.reason.is_a_stop() || it.reason == Reason::Held);
    if !is_held || !terms.may_back_out || planner.status().recovery.workloads.is_empty() {
        return Ok(());
    }
    match look_at_moved_pods(planner, terms) {
        Err(Halt::Wait(Wait::Until(_)) | Halt::Failed(_)) => Ok(()),
        flow => flow,
    }
}

fn look_at_moved_pods(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let Some(node) = planner.seen.known_node().filter(|_| !planner.status().is_drained()) else {
        return recovery::await_recovery(planner, terms);
    };
    let (leaving, mut recovery) = (pods::pods_to_move(planner, node)?, planner.status().recovery.clone());
    let owners = verdicts::read_owners(planner, &[], OwnerSpecs::new())?;
    let all = verdicts::read_replicas(
        planner,
        recovery.workloads.iter().map(|it| it.workload.clone()).collect(),
        &owners,
    )?;
    recovery::track_recovery(planner, &mut recovery, &leaving, all, &owners, terms)
}
