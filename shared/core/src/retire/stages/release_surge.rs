//! Releases a surge that no termination of ours has used, and lowers a raised `MaxSize`.
//!
//! A group shrinks only by a named instance, or while it wants more instances than it has. Simply lowering the
//! desired capacity would let Auto Scaling pick any node to terminate.

use jiff::SignedDuration;

use super::{
    assignments::ReplacementAssignments,
    capacity_lock::{self, CapacityLock},
    node_claim,
    transfer::{Obstacle, begin_transfer, has_unsettled_pods, transfer_max_size, transfer_surge},
};
use crate::{
    CauseKind, InstanceId,
    aws::{Group, Members, Resize},
    error::ApiErrorKind,
    minutes,
    record::{
        Cause, FailingCall, LAUNCH_TIME_ERROR, MaxSizeRaise, Outcome, Surge, SurgeState,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
        calls::Call,
        causes,
        cursor::Wait,
        effects::{self, READ_LAG},
        planner::{Flow, Planner, caught},
        requests::{DescribeInstances, FindNodeOf, FindUnprovenNode},
        terms::Terms,
    },
    seconds,
};

/// How long to wait for a chance to scale down.
const PATIENCE: SignedDuration = minutes(30);
/// How long to wait for room to lower `MaxSize`, which an autoscaler may have taken.
const PATIENCE_FOR_MAX_SIZE: SignedDuration = minutes(10);
/// How long a launch may take to show. Lowering the desired capacity meanwhile could make the group scale in.
const LAUNCH_SHOWS_WITHIN: SignedDuration = seconds(30);

/// Releases the surge of a leaving instance, but only after our own call to terminate it.
pub(super) fn release_used_surge(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let is_due =
        planner.status().termination.is_some() && terms.changes_capacity && planner.seen.storage.is_ok();
    if is_due { release_surge(planner, terms) } else { Ok(()) }
}

/// Is done once nothing is outstanding.
pub(super) fn release_surge(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let status = planner.status();
    let Some(surge) = status.surge.clone().filter(|surge| surge.is_outstanding() || planner.holds_lock())
    else {
        return Ok(());
    };
    if !planner.holds_lock() {
        if surge.has_unknown_write()
            || status.termination.as_ref().is_some_and(|termination| !termination.confirmed)
        {
            return capacity_lock::wait_for_unknown_write(planner);
        }
        if (surge.is_standing() && status.outcome().is_none()) || status.is_still_unused_replacement() {
            return Ok(());
        }
    }
    if !terms.changes_capacity {
        return Wait::Again.end();
    }
    let lock = capacity_lock::lock(planner, &surge.pool())?;
    let call = if surge.is_standing() { FailingCall::ScaleDownGroup } else { FailingCall::LowerMaxSize };
    match caught(release_under(planner, lock, &surge))? {
        Err(error)
            if error.kind != ApiErrorKind::Refused
                || planner.now < planner.record.status.fail(call, planner.now) =>
        {
            return Err(error.into());
        }
        Err(error) => effects::abandon_surge(planner, &format!("the call was refused: {error}")),
        Ok(Some(obstacle)) => {
            let status = planner.status();
            let ended_at = status.state.ending().and_then(|ending| ending.at).max(status.terminating_at);
            // The room comes free when a surge that could not take the raise over is released.
            let has_surges = surge.is_standing() || lock.standing().next().is_some();
            let limit = surge.changed_at.max(ended_at.unwrap_or_default())
                + if has_surges { PATIENCE } else { PATIENCE_FOR_MAX_SIZE };
            if planner.now < limit {
                return planner
                    .wait_for(Blocker::new(Reason::CapacityBusy).about(obstacle).then(Step::GoOn, limit));
            }
            effects::abandon_surge(planner, obstacle);
        }
        Ok(None) => {}
    }
    if planner.status().outstanding_surge().is_some() { Wait::Again.end() } else { Ok(()) }
}

fn release_under(planner: &mut Planner<'_>, lock: CapacityLock<'_>, surge: &Surge) -> Flow<Obstacle> {
    if let Some(name) = &surge.node_claim {
        return node_claim::give_back(planner, surge, name);
    }
    if let Some((Call::ScaleDown { group, .. } | Call::LowerMaxSize { group, .. }, sent)) =
        planner.writes().next()
    {
        return capacity_lock::after_resize(planner, group, sent).map(|()| None);
    }
    let Some(group) = capacity_lock::read_current_group(planner, lock, &surge.group, Members::With)?
        .filter(|group| !group.is_torn_down())
    else {
        planner.change_surge(Surge::close);
        return Ok(None);
    };
    match &surge.state {
        SurgeState::Transferring { to, .. } => transfer_surge(planner, to, surge).map(|()| None),
        SurgeState::Launching | SurgeState::Ready(_) => scale_down(planner, lock, group, surge),
        _ => lower_max_size(planner, lock),
    }
}

fn scale_down(
    planner: &mut Planner<'_>,
    lock: CapacityLock<'_>,
    group: &Group,
    surge: &Surge,
) -> Flow<Obstacle> {
    let (status, now) = (planner.status(), planner.now);
    let has_left = status.outcome().is_some_and(Outcome::left);
    // Nothing else takes the place of a NodePool's node. A group makes its own loss up, so then this surge is spare.
    if has_left && status.is_move() && status.pool().is_some_and(|pool| pool.node_pool().is_some()) {
        planner.change_surge(Surge::release);
        return Ok(None);
    }
    let has_left = has_left && !status.is_move();
    let counted: Vec<_> = group.counted_members().collect();
    let without_others = lock.desired_without_surges(group);
    // A scale-in that took the old instance and brought the group back to its size has undone the surge.
    let was_scaled_in =
        has_left && status.cause == Some(CauseKind::TerminateHook) && lock.shows_taken_back(status, group, 0);
    if group.desired <= group.min && surge.replacement().is_none() && now < surge.changed_at + READ_LAG {
        return Ok(Some("the raised desired capacity does not show yet"));
    }
    if group.desired <= group.min || was_scaled_in {
        planner.change_surge(Surge::release);
        return Ok(None);
    }
    let own = surge.replacement().map(|replacement| &replacement.instance);
    let bad_node = own.filter(|id| has_unsettled_pods(planner.status()) && group.has_in_service(id));
    // A node on which pods have failed goes even so, and none like it is launched in its place.
    let may_stay = own.is_some() && !has_left && status.recovery.failure.is_none() && !status.recovery.kept;
    if may_stay && capacity_lock::was_lowered_by_another(planner.status(), lock, group) {
        capacity_lock::accept_set_back(planner, group);
        return Ok(None);
    }
    if has_left && counted.iter().any(|member| member.id == *planner.id()) {
        return if causes::is_down(planner) {
            shrink(planner, group, Some(planner.id().clone()))
        } else {
            Ok(Some("the group still counts the instance"))
        };
    }
    // If the old instance has left, its pods have moved to the replacement.
    let assignments = ReplacementAssignments::beside(surge, own.filter(|_| has_left), lock.others);
    let mut new: Vec<_> = capacity_lock::new_members(planner, group, surge, true)?
        .iter()
        .map(|(id, node)| (id, node.is_some()))
        .collect();
    new.retain(|(id, _)| !assignments.is_assigned(id));
    let is_still_larger = surge.desired_without_surges.is_some_and(|before| without_others > before);
    let youngest;
    if new.is_empty() && is_still_larger && group.desired as usize <= counted.len() {
        youngest = youngest_unassigned(planner, lock, group, &assignments)?;
        new.extend(youngest.as_ref().map(|(id, has_node)| (id, *has_node)));
    }
    let has_candidates = !new.is_empty();
    let awaits_successor = |id: &InstanceId| {
        lock.others.iter().any(|other| other.instance == *id && other.status.awaits_replacement())
    };
    if new.iter().any(|(id, _)| awaits_successor(id)) && !new.iter().any(|(id, _)| assignments.is_free(id)) {
        // The launch that has yet to come is for that one.
        return Ok(Some("the new instance is itself being replaced"));
    }
    new.retain(|(id, _)| assignments.is_free(id));
    // No other retirement is served by a node on which pods fail.
    let is_busy = |id: &InstanceId| lock.others.iter().any(|it| it.instance == *id && it.status.is_active());
    if let Some(id) = bad_node.filter(|id| new.iter().any(|(new, _)| new == id) && !is_busy(id)) {
        begin_transfer(planner, id);
        return Ok(None);
    }
    // Only we can use an instance that is older than the others' surges, so it goes first.
    let could_serve_another = |id: &InstanceId| {
        lock.active()
            .filter_map(|other| other.surge.as_ref())
            .any(|other| other.is_standing() && !other.earlier_members.contains(id))
    };
    new.sort_by_key(|(id, has_node)| (could_serve_another(id), *has_node, own != Some(*id)));
    let is_shared = lock.active().any(|other| other.outstanding_surge().is_some());
    let has_own_spare = is_shared && new.first().is_some_and(|(id, _)| !could_serve_another(id));
    if group.desired as usize > counted.len() && !has_own_spare {
        return if now < surge.changed_at + LAUNCH_SHOWS_WITHIN {
            Ok(Some("its launch may be under way"))
        } else {
            shrink(planner, group, None)
        };
    }
    if !has_left && status.returns_replacement() {
        effects::abandon_surge(planner, "the unused replacement could not be retired");
        return Ok(None);
    }
    match new.first() {
        // It may stay after all, or be replaced in its turn.
        None if has_candidates => return Ok(Some("the new instance is being terminated anyway")),
        // Whoever removed the new instance has shrunk the group by it.
        None => planner.change_surge(Surge::release),
        Some((id, _))
            if could_serve_another(id)
                && new.len() <= lock.active().filter(|other| other.awaits_replacement()).count() =>
        {
            return Ok(Some("another retirement may need the new instance"));
        }
        Some((id, _)) if *id == planner.id() => become_unused_replacement(planner),
        Some((id, false)) if *planner.ask(FindUnprovenNode { instance: (*id).clone() })? => {
            return Ok(Some("the new instance may be a node that has no spec.providerID"));
        }
        Some((id, false)) => return shrink(planner, group, Some((*id).clone())),
        Some((id, true)) if is_busy(id) => return Ok(Some("the new instance is still joining")),
        Some((id, true)) => begin_transfer(planner, id),
    }
    Ok(None)
}

/// Lowers the desired capacity by one: with an instance that has no pods to lose, or with none at all.
fn shrink(planner: &mut Planner<'_>, group: &Group, by: Option<InstanceId>) -> Flow<Obstacle> {
    let (now, size) = (planner.now, Resize { desired: Some(group.desired - 1), max: None });
    let call = Call::ScaleDown { group: group.clone(), size, by: by.clone() };
    let intend = |surge: &mut Surge| {
        surge.state = SurgeState::Releasing { by, replacement: surge.replacement().cloned() };
        surge.desired_before = group.desired;
    };
    planner.write_once(call, |status| status.change_surge(now, intend)).map(|_| None)
}

pub(super) fn lower_max_size(planner: &mut Planner<'_>, lock: CapacityLock<'_>) -> Flow<Obstacle> {
    let Some(surge) =
        planner.status().surge.as_ref().filter(|surge| surge.max_size.state == MaxSizeRaise::Raised)
    else {
        return Ok(None);
    };
    let now = planner.now;
    let Some(group) = capacity_lock::read_current_group(planner, lock, &surge.group, Members::Without)?
        .filter(|group| group.max > surge.max_size.original)
    else {
        if now < surge.changed_at + READ_LAG {
            return Ok(Some("the raised maximum does not show yet"));
        }
        planner.change_surge(|surge| surge.max_size.state = MaxSizeRaise::None);
        return Ok(None);
    };
    if group.desired >= group.max {
        return Ok(
            (!transfer_max_size(planner, lock)?).then_some("the group now uses the raised maximum size")
        );
    }
    let call =
        Call::LowerMaxSize { group: group.clone(), size: Resize { desired: None, max: Some(group.max - 1) } };
    let intend = |surge: &mut Surge| {
        (surge.max_size.state, surge.max_size.before) = (MaxSizeRaise::Lowering, group.max)
    };
    planner.write_once(call, |status| status.change_surge(now, intend)).map(|_| None)
}

/// Returns the youngest unassigned instance, and whether it has a Node. It is left over when another retirement has
/// used our launch.
fn youngest_unassigned(
    planner: &Planner<'_>,
    lock: CapacityLock<'_>,
    group: &Group,
    assignments: &ReplacementAssignments<'_>,
) -> Flow<Option<(InstanceId, bool)>> {
    let attempts = lock.others.iter().chain([&planner.record]).flat_map(|record| record.status.attempts());
    let first_surge = attempts
        .filter(|attempt| attempt.admitted_for.is_some())
        .filter_map(|attempt| attempt.started_at)
        .min();
    let unassigned = group.counted_members().filter(|member| !assignments.is_assigned(&member.id));
    let instances =
        planner.ask(DescribeInstances { ids: unassigned.map(|member| member.id.clone()).collect() })?;
    // A record that was deleted and made again has a later start than its surge.
    let surges = || lock.others.iter().filter_map(|other| other.status.surge.as_ref());
    let came_after =
        |surge: &Surge, id| !surge.earlier_members.is_empty() && !surge.earlier_members.contains(id);
    let new = instances.iter().filter(|instance| {
        first_surge.is_some_and(|at| instance.launched_at + LAUNCH_TIME_ERROR >= at)
            || surges().any(|surge| came_after(surge, &instance.id))
    });
    let Some(youngest) = new.max_by_key(|instance| (assignments.is_free(&instance.id), instance.launched_at))
    else {
        return Ok(None);
    };
    Ok(Some((youngest.id.clone(), planner.ask(FindNodeOf { instance: youngest.clone() })?.is_some())))
}

/// Marks this instance as surplus. The surge outlives this attempt, and the next releases it by terminating it.
fn become_unused_replacement(planner: &mut Planner<'_>) {
    let cause = Cause::new(CauseKind::Surplus, planner.now.as_millisecond().to_string(), planner.now);
    planner.record.status.add_cause(cause.with_detail("launched for another instance"), planner.now);
    planner.change_surge(|surge| surge.set_replacement(None));
}
