//! Ends a drained instance, in the way that suits its owner.

use super::{batch, capacity_lock, empty, local_volumes, release_surge};
use crate::{
    CauseKind,
    aws::{Lifecycle, Members},
    error::ApiError,
    pool::{Departure, PoolId},
    record::{
        Outcome, Surge, Termination,
        blocker::{Blocker, Reason},
    },
    retire::{
        calls::{Call, Sent, Store},
        cursor::Wait,
        observation::Observation,
        planner::{Flow, Planner, REQUEUE_AFTER},
        terms::{Moves, Terms},
    },
    seconds,
};

/// Returns how to end the instance, or `None` if it is in no group and is left running.
pub(in crate::retire) fn departure(seen: &Observation, shrinks: bool) -> Result<Option<Departure>, ApiError> {
    Ok(match seen.account().member.as_ref().map_err(Clone::clone)? {
        Some(_) => Some(Departure::Member { decrement: shrinks }),
        None if seen.leaves_by_node_deletion() && seen.node()?.is_some() => Some(Departure::DeleteNode),
        None if seen.instance().is_some_and(|it| it.group().is_none())
            && seen.rules()?.replace.terminate_ungrouped =>
        {
            Some(Departure::Instance)
        }
        None => None,
    })
}

/// Terminates an interrupted instance that has a replacement. If it were reclaimed, its group would launch a second.
pub(super) fn terminate_if_replaced(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let (seen, status) = (planner.seen, planner.status());
    let is_due = status.has_usable_surge()
        && status.termination.is_none()
        && seen.lifecycle().is_some_and(Lifecycle::in_service)
        && !status.has(CauseKind::TerminateHook)
        && seen.storage.is_ok();
    match is_due || planner.writes().next().is_some() {
        true if terms.changes_capacity => terminate(planner, terms),
        true => Wait::Again.end(),
        false => Ok(()),
    }
}

pub(super) fn terminate(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    match planner.writes().next() {
        Some((call @ Call::TerminateBatch { group, .. }, sent)) => {
            let own = batch::after_batch(planner, call, group, sent)?;
            return after_termination(planner, own);
        }
        Some((_, sent)) => return after_termination(planner, sent),
        None => {}
    }
    let (seen, status) = (planner.seen, planner.status());
    let (has_surge, is_empty) = (status.has_usable_surge(), terms.moves == Moves::NoPod);
    if status.surge.as_ref().is_some_and(Surge::has_unknown_write) {
        return capacity_lock::wait_for_unknown_write(planner);
    }
    // A back-out is admitted despite do-not-disrupt, but only to free pods, so the termination still waits.
    let mut serving = seen.pods.iter().filter(|pod| pod.is_up());
    if let Some(blocker) = serving.find_map(|pod| Blocker::by_annotation(pod, planner.now))
        && status.is_back_out()
        && terms.is_voluntary
    {
        return planner.wait_for(blocker);
    }
    local_volumes::back_out_for_local_volumes(planner)?;
    let member = seen.account().member.as_ref().map_err(Clone::clone)?;
    if is_empty {
        match member {
            Some(member) if !has_surge => return batch::terminate_batch(planner, &member.group),
            _ => empty::back_out_if_occupied(planner)?,
        }
    }
    if let Some(member) = member.as_ref().filter(|_| has_surge) {
        let lock = capacity_lock::lock(planner, &PoolId::of_group(&member.group))?;
        let Some(group) = capacity_lock::read_group(planner, &member.group, Members::With)? else {
            return Wait::Again.end();
        };
        if !group.has_in_service(planner.id()) {
            return Wait::Until(planner.now + seconds(2)).end();
        }
        let is_move = planner.status().is_move();
        if group.desired <= group.min && is_move {
            return planner.wait_for(Blocker::new(Reason::MinimumSize).about(&group.name));
        }
        if group.desired <= group.min {
            // Someone has taken the surge back, or raised the minimum to it.
            planner.change_surge(Surge::release);
            return Wait::Again.end();
        }
        // A read that lags behind another's surge looks the same at first.
        if !is_move
            && capacity_lock::was_lowered_by_another(planner.status(), lock, group)
            && let Some(group) =
                capacity_lock::read_current_group(planner, lock, &member.group, Members::With)?
            && capacity_lock::was_lowered_by_another(planner.status(), lock, group)
        {
            capacity_lock::accept_set_back(planner, group);
            return Wait::Again.end();
        }
    }
    // The Lease has a second account of a group's surge, which must learn that it is used.
    if let Some(pool) =
        planner.destination().filter(|it| has_surge && member.is_none() && it.group().is_some())
    {
        capacity_lock::lock(planner, &pool)?;
    }
    match departure(planner.seen, has_surge)? {
        Some(departure) => send_termination(planner, departure, has_surge),
        None if seen.node()?.is_none() => {
            planner.give_up("the instance has no node and is in no group, so it is left running")
        }
        None => planner.conclude(
            Outcome::LeftCordoned,
            "the node is drained; its instance is in no group, so it is left running",
        ),
    }
}

fn send_termination(planner: &mut Planner<'_>, departure: Departure, decrement: bool) -> Flow {
    let intent = Termination { at: planner.now, decrement, confirmed: false };
    planner.write_once(Call::Terminate(departure), |status| status.termination = Some(intent))?.check()
}

fn after_termination(planner: &mut Planner<'_>, sent: &Sent) -> Flow {
    sent.check()?;
    let sent_at = planner.status().terminating_at.unwrap_or(planner.now);
    // The lock is held, so `MaxSize` is lowered at once.
    let surge =
        planner.status().surge.as_ref().filter(|_| planner.holds_lock() && !planner.status().is_move());
    if let Some(name) = &surge.map(|surge| surge.group.clone()) {
        let lock = capacity_lock::lock(planner, &PoolId::of_group(name))?;
        if let Some(group) = capacity_lock::read_group(planner, name, Members::With)? {
            capacity_lock::await_resize(planner, group)?;
        }
        planner.store(Store::Required)?;
        match planner.writes().next_back() {
            Some((Call::LowerMaxSize { group, .. }, sent)) => {
                capacity_lock::after_resize(planner, group, sent)?
            }
            _ => release_surge::lower_max_size(planner, lock).map(drop)?,
        }
    }
    Wait::Until(sent_at + REQUEUE_AFTER).end()
}
