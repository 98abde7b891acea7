//! Enters in the record what became of an action: at once if that is known, and else as later reads show it.

use jiff::SignedDuration;

use super::{
    calls::{Call, Sent},
    hooks,
    planner::{Flow, Planner, caught},
    requests::{DescribeGroup, SendHeartbeat, WriteOnce},
};
use crate::{
    CauseKind, InstanceId,
    aws::{Group, Launch, Members, notice::Destination},
    error::Api,
    record::{
        Cause, EntryKind, LaunchFallback, MaxSizeRaise, SHOWS_WITHIN, Surge, SurgeState,
        blocker::{Blocker, Reason},
        notification::names_a_fix,
    },
    seconds,
};

/// How long any read may still show a group as it was before a write.
pub(super) const READ_LAG: SignedDuration = seconds(6);

pub(super) fn take_effects(planner: &mut Planner<'_>) {
    if let Some((heartbeat, answer)) = planner.seen.just_answered::<SendHeartbeat>() {
        hooks::record_heartbeat(planner, &heartbeat.hook.name, heartbeat.at, answer.copied());
    }
    if let Some((WriteOnce { call }, Ok(sent))) = planner.seen.just_answered() {
        take_effect(planner, call, sent);
    }
}

pub(super) fn take_effect(planner: &mut Planner<'_>, call: &Call, sent: &Sent) {
    match sent {
        Sent::Applied => confirm(planner, call, true),
        Sent::Answered(Launch::Started(id)) => planner.change_surge(|surge| {
            surge.zonal_launch.iter_mut().for_each(|launch| launch.instance = Some(id.clone()));
        }),
        Sent::TooLate => confirm(planner, call, false),
        Sent::Answered(Launch::Failed(_)) | Sent::Outdated | Sent::NotSent(_) | Sent::Rejected(_) => {
            take_back(planner, call)
        }
        Sent::Unknown(_) => {}
    }
}

fn confirm(planner: &mut Planner<'_>, call: &Call, was_in_time: bool) {
    let (status, now) = (&mut planner.record.status, planner.now);
    match call {
        Call::ScaleUp { .. } | Call::Launch { .. } => confirm_scale_up(planner),
        Call::CreateNodeClaim { .. } => confirm_node_claim(planner),
        Call::ScaleDown { .. } => confirm_scale_down(planner),
        Call::LowerMaxSize { group, .. } => {
            status.change_surge(now, |surge| surge.max_size.state = MaxSizeRaise::None);
            planner.note(
                EntryKind::Undone,
                format!("lowered the maximum size of group {} to {} again", group.name, group.max - 1),
            );
        }
        Call::Terminate(_) | Call::TerminateBatch { .. } => {
            // Reads may lag from now on, however long the call took.
            status.termination.iter_mut().for_each(|call| call.at = now);
            status.set_blockers(vec![Blocker::new(Reason::InstanceLeaving)], now);
            confirm_termination(planner);
        }
        Call::Reboot => planner.note(EntryKind::Rebooted, "rebooted the instance"),
        Call::AddReplica { deployment, .. } => {
            status.drain.iter_mut().for_each(|drain| drain.advance(now));
            let message = format!(
                "gave Deployment {} an extra replica, so that its PDB allows an eviction",
                deployment.name
            );
            planner.note(EntryKind::Remedy, message);
        }
        Call::CompleteHook { hook, result, why, is_repeat } => {
            hooks::close_hook(
                planner,
                &hook.name,
                (was_in_time || *is_repeat).then_some((*result, why)),
                now,
            );
        }
    }
}

/// Removes the intent of a call that had no effect.
fn take_back(planner: &mut Planner<'_>, call: &Call) {
    let (status, now) = (&mut planner.record.status, planner.now);
    match call {
        // An instance has been launched, so only the group's size can tell how the surge stands.
        Call::ScaleUp { .. } if status.surge.as_ref().is_some_and(|it| it.launched().is_some()) => {}
        Call::ScaleUp { .. } | Call::Launch { .. } => status.forget_scale_up(now),
        Call::CreateNodeClaim { .. } => status.surge = None,
        Call::ScaleDown { .. } => take_back_scale_down(planner),
        Call::LowerMaxSize { .. } => {
            status.change_surge(now, |surge| surge.max_size.state = MaxSizeRaise::Raised)
        }
        Call::Terminate(_) | Call::TerminateBatch { .. } => status.termination = None,
        Call::Reboot => status.repair_step.iter_mut().for_each(|step| step.tried_at = None),
        // The Deployment's annotation and the hook's own state tell what became of these.
        Call::AddReplica { .. } | Call::CompleteHook { .. } => {}
    }
}

pub(super) fn confirm_scale_up(planner: &mut Planner<'_>) {
    let mut message = String::new();
    planner.change_surge(|surge| {
        surge.confirm();
        let (group, from, to) = (&surge.group, surge.desired_before, surge.desired_before + 1);
        let and_max = if surge.raises_max_size() { ", and its maximum size with it" } else { "" };
        message = match &surge.zonal_launch {
            _ if surge.state == SurgeState::RoomMade => {
                format!("raised the maximum size of group {group} to {to}")
            }
            Some(launch) => {
                format!("scaled group {group} up from {from} to {to}, launching into {}", launch.zone)
            }
            None => format!("scaled group {group} up from {from} to {to}{and_max}"),
        };
    });
    planner.note(EntryKind::CapacityRaised, message);
}

pub(super) fn confirm_node_claim(planner: &mut Planner<'_>) {
    let mut message = String::new();
    planner.change_surge(|surge| {
        surge.state = SurgeState::Launching;
        message = format!(
            "created NodeClaim {} in {}",
            surge.node_claim.as_deref().unwrap_or_default(),
            surge.pool()
        );
    });
    planner.note(EntryKind::CapacityRaised, message);
}

fn confirm_scale_down(planner: &mut Planner<'_>) {
    let mut message = String::new();
    planner.change_surge(|surge| {
        surge.release();
        let by = surge.released_by().map(|id| format!(" by terminating {id}")).unwrap_or_default();
        message = format!("scaled group {} back down by one{by}", surge.group);
    });
    planner.note(EntryKind::Undone, message);
}

/// Undoes the intent to scale down, so that `desired_before` is again the size without the surge.
fn take_back_scale_down(planner: &mut Planner<'_>) {
    planner.change_surge(|surge| {
        surge.stand_again();
        surge.desired_before = surge.desired_before.saturating_sub(1);
    });
}

fn confirm_termination(planner: &mut Planner<'_>) {
    let status = &mut planner.record.status;
    let Some(termination) = &mut status.termination else { return };
    termination.confirmed = true;
    let decrement = termination.decrement;
    if decrement {
        status.change_surge(planner.now, Surge::release);
    }
    status.terminating_at = Some(planner.now);
    let message = match (planner.seen.group(), decrement) {
        (Some(group), true) => {
            format!("terminating the instance, and scaling group {} down by one", group.name)
        }
        (Some(group), false) => format!("terminating the instance; group {} replaces it", group.name),
        (None, _) if planner.seen.leaves_by_node_deletion() && planner.status().node.is_some() => {
            "deleted the Node; Karpenter terminates the instance".to_owned()
        }
        (None, _) => "terminating the instance".to_owned(),
    };
    planner.note(EntryKind::Terminating, message);
}

/// Resolves each write whose outcome is unknown, as far as can be told yet.
pub(super) fn resolve_unknown_writes(planner: &mut Planner<'_>) -> Flow {
    resolve_termination(planner);
    reopen_if_node_remains(planner);
    let Some(surge) = planner.status().surge.clone().filter(Surge::has_unknown_write) else { return Ok(()) };
    // An involuntary drain must not wait for Auto Scaling.
    let request = DescribeGroup { name: surge.group.clone(), members: Members::With, not_before: None };
    match caught(planner.ask_within(planner.briefly(Api::Cloud), request))? {
        Ok(Some(group)) => resolve_resize(planner, &surge, group),
        Ok(None) => planner.change_surge(Surge::close),
        Err(_) => {}
    }
    Ok(())
}

/// Resolves an unconfirmed termination. If the instance is going, the call counts as applied: at worst the group keeps
/// one instance too many, where the opposite mistake would shrink it twice.
fn resolve_termination(planner: &mut Planner<'_>) {
    let (seen, status) = (planner.seen, planner.status());
    let unconfirmed = status.termination.as_ref().filter(|termination| !termination.confirmed);
    let Some(termination) = unconfirmed.filter(|_| seen.account().error().is_none()) else { return };
    // A new root volume and a return to the warm pool fire the terminate hook too.
    let is_on_the_way_out = |cause: &Cause| {
        cause.kind == CauseKind::TerminateHook
            && cause.hook.as_ref().is_some_and(|hook| hook.destination == Destination::Ec2)
    };
    let was_applied = match seen.lifecycle() {
        Some(state) => state.is_terminating() || status.causes.iter().any(is_on_the_way_out),
        None if seen.leaves_by_node_deletion() => {
            // Karpenter's finalizer keeps the Node until the instance is down.
            seen.is_up() != Some(true) || seen.known_node().is_some_and(|node| node.deleting)
        }
        None => seen.instance().is_none_or(|instance| !instance.state.is_up() || instance.group().is_some()),
    };
    if was_applied {
        confirm_termination(planner);
    } else if planner.now >= termination.at + SHOWS_WITHIN {
        planner.record.status.termination = None;
    }
}

/// Forgets the termination if a Node remains, as the deleted one was an earlier one. Karpenter ends an instance only
/// when its live Node is deleted.
fn reopen_if_node_remains(planner: &mut Planner<'_>) {
    let (seen, now, status) = (planner.seen, planner.now, &mut planner.record.status);
    let remains = seen.leaves_by_node_deletion()
        && seen.is_up() == Some(true)
        && seen.known_node().is_some_and(|node| !node.deleting);
    if remains && status.termination.take_if(|call| call.confirmed && now > call.at + seconds(10)).is_some() {
        status.terminating_at = None;
    }
}

/// Resolves a resize from the group as read. Any change after a decrease counts as ours, so that none is repeated.
fn resolve_resize(planner: &mut Planner<'_>, surge: &Surge, group: &Group) {
    let (now, is_overdue) = (planner.now, planner.now >= surge.changed_at + SHOWS_WITHIN);
    let (desired, max) = (surge.desired_before, surge.max_size.before);
    match &surge.state {
        SurgeState::Requested if surge.shows_in(group) => confirm_scale_up(planner),
        SurgeState::Requested if !is_overdue => {}
        SurgeState::Requested if group.desired == desired || desired >= max => {
            let status = &mut planner.record.status;
            status.launch_fallback =
                surge.launched().map(|_| LaunchFallback::AnyZone).or(status.launch_fallback);
            status.forget_scale_up(now);
        }
        SurgeState::Requested => {
            planner.change_surge(|surge| surge.state = SurgeState::Unconfirmed { replacement: None });
            let why = "the outcome of a scale-up is unknown, as someone else resized the group meanwhile, so it may keep one instance too many. Fix: check its desired capacity";
            planner.note(EntryKind::Warning, why);
        }
        SurgeState::Releasing { by, .. } => {
            // A read that lags may be from before the instance's launch.
            let is_going = |id: &InstanceId| match group.members.iter().find(|member| member.id == *id) {
                Some(member) => !member.lifecycle.is_capacity(),
                None => now >= surge.changed_at + READ_LAG,
            };
            if by.as_ref().map_or(group.desired != desired, is_going) {
                confirm_scale_down(planner);
            } else if is_overdue {
                take_back_scale_down(planner);
            }
        }
        _ if group.max != max => planner.change_surge(|surge| surge.max_size.state = MaxSizeRaise::None),
        _ if is_overdue => planner.change_surge(|surge| surge.max_size.state = MaxSizeRaise::Raised),
        _ => {}
    }
}

pub(super) fn abandon_surge(planner: &mut Planner<'_>, why: &str) {
    let Some(surge) = &planner.status().surge else { return };
    let fix = |what: &str| {
        if names_a_fix(why) { String::new() } else { format!(". Fix: {what} if it is not needed") }
    };
    if let Some(claim) = &surge.node_claim {
        planner
            .note(EntryKind::Warning, format!("NodeClaim {claim} stays, because {why}{}", fix("delete it")));
        return planner.change_surge(Surge::close);
    }
    let what = match (surge.is_standing(), surge.max_size.state) {
        (true, MaxSizeRaise::None) => "desired capacity stays",
        (true, _) => "desired capacity and maximum stay",
        (false, _) => "maximum stays",
    };
    planner.note(
        EntryKind::Warning,
        format!("group {}'s {what} one higher than before, because {why}{}", surge.group, fix("lower it")),
    );
    planner.change_surge(Surge::close);
}
