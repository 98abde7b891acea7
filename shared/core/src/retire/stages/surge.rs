//! Gets a replacement before the drain, for which it scales a group up by one, exactly once.
//!
//! Auto Scaling has no compare-and-swap. If the outcome of a call is unknown, the group's size tells it, and no other
//! retirement changes that size until it has.

use jiff::{SignedDuration, Timestamp};

use super::{
    capacity_lock::{self, CapacityLock},
    node_claim, replacement, transfer, zones,
};
use crate::{
    aws::{Group, Launch, Members, Resize},
    error::ApiErrorKind,
    pool::{
        Arrival, Pool, PoolId,
        zones::{ReplacementZone, ZoneNeed},
    },
    record::{
        EntryKind, LaunchFallback, MaxSize, MaxSizeRaise, Status, Surge, SurgeState, ZonalLaunch,
        blocker::{Blocker, Reason},
    },
    retire::{
        calls::{Call, Sent},
        cursor::Wait,
        effects,
        planner::{Flow, Planner, REQUEUE_AFTER},
        terms::Terms,
    },
    seconds,
};

/// How long room that one retirement has made in a group is left to it.
const ROOM_KEPT_FOR: SignedDuration = seconds(60);
/// How long a launch has to show in the desired capacity, before that is set to match.
const LAUNCH_COUNTED_WITHIN: SignedDuration = seconds(2);

/// Is done once there is a Ready replacement, or none is needed.
pub(super) fn surge(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    match planner.writes().next_back() {
        Some((Call::ScaleUp { group, size }, sent)) => return after_scale_up(planner, group, *size, sent),
        Some((Call::Launch { group, zone, .. }, sent)) => return after_launch(planner, group, zone, sent),
        Some((Call::CreateNodeClaim { .. }, sent)) => return node_claim::after_creation(planner, sent),
        _ => {}
    }
    let Some(pool) = planner.destination() else { return Ok(()) };
    if pool.node_pool().is_some() {
        node_claim::check_limits(planner, &pool)?;
    }
    let (status, surge) = (planner.status(), planner.status().surge.clone());
    let has_replacement = surge.as_ref().is_some_and(|surge| surge.replacement().is_some());
    if !terms.replaces_first
        || (status.drain.is_some() && (has_replacement || (surge.is_none() && pool.node_pool().is_some())))
    {
        return Ok(());
    }
    if pool.node_pool().is_some() && surge.as_ref().is_none_or(|surge| surge.state == SurgeState::Requested) {
        return check_minimum(planner).and_then(|()| node_claim::claim_node(planner, &pool));
    }
    replacement::protect_old_node(planner)?;
    match surge.filter(|surge| surge.state != SurgeState::RoomMade) {
        None if planner.seen.group().is_some_and(|it| it.name == pool.name && it.suspends("Launch")) => {
            planner.wait_for(Blocker::new(Reason::GroupSuspended).about("Launch"))
        }
        None => check_minimum(planner).and_then(|()| scale_up(planner, &pool.name)),
        Some(surge) if surge.state == SurgeState::Requested => capacity_lock::wait_for_unknown_write(planner),
        Some(surge) => match (surge.replacement(), &surge.node_claim) {
            (Some(replacement), _) => replacement::keep_replacement(planner, replacement, pool.kind),
            (None, Some(name)) => node_claim::await_node(planner, &surge, name),
            (None, None) => replacement::await_replacement(planner, &surge),
        },
    }
}

/// Is done unless the instance is to move out of a group that cannot shrink.
fn check_minimum(planner: &mut Planner<'_>) -> Flow {
    match planner.seen.group().filter(|it| planner.status().move_to().is_some() && it.desired <= it.min) {
        Some(group) => planner.wait_for(Blocker::new(Reason::MinimumSize).about(&group.name)),
        None => Ok(()),
    }
}

fn scale_up(planner: &mut Planner<'_>, name: &str) -> Flow {
    let need = zones::zone_need(planner)?;
    let lock = capacity_lock::lock(planner, &PoolId::of_group(name))?;
    let Some(group) = capacity_lock::read_current_group(planner, lock, name, Members::With)? else {
        return planner.give_up(&format!("group {name} does not exist"));
    };
    // The sizes of the group that a node moves to stay its owner's.
    if planner.status().move_to().is_some() && (group.desired >= group.max || group.suspends("Launch")) {
        let why = format!("group {name} is at its maximum size, or its Launch process is suspended");
        return capacity_lock::wait_for_capacity(planner, &why, REQUEUE_AFTER);
    }
    if group.is_torn_down() || Pool::of_group(group).arrival() != Arrival::BySurge {
        return Wait::Until(planner.now + seconds(1)).end();
    }
    if group.counted_members().count() > group.desired as usize {
        // A scale-up would only call a scale-in off, and launch nothing.
        return capacity_lock::wait_for_capacity(
            planner,
            "it has more instances than its desired capacity",
            REQUEUE_AFTER,
        );
    }
    check_room(planner, lock, group)?;
    let zone = zone_to_launch_in(planner, lock, group, need)?;
    let (raised, mut surge) = (group.desired + 1, intended_surge(planner.status(), planner.now, lock, group));
    let (group, max) = (group.clone(), (group.desired >= group.max).then_some(raised));
    let client_token = format!("{}-{}", planner.id(), planner.now.as_millisecond());
    surge.zonal_launch = zone.clone().map(|zone| ZonalLaunch {
        zone,
        client_token: max.is_none().then(|| client_token.clone()),
        instance: None,
    });
    let call = match zone {
        Some(zone) if max.is_none() => Call::Launch { group, zone, client_token },
        zone => Call::ScaleUp { group, size: Resize { desired: zone.is_none().then_some(raised), max } },
    };
    planner.write_once(call, |status| status.surge = Some(surge))?.check()
}

/// Is done if this retirement may use the group's room. A raise of `MaxSize` is left to the record that made it.
fn check_room(planner: &mut Planner<'_>, lock: CapacityLock<'_>, group: &Group) -> Flow {
    if planner.status().surge.is_none() {
        let is_kept = |surge: &Surge| {
            surge.state == SurgeState::RoomMade && planner.now < surge.changed_at + ROOM_KEPT_FOR
        };
        let kept =
            lock.outstanding().filter(|(status, surge)| status.outcome().is_none() && is_kept(surge)).count();
        if kept > 0 && group.desired as usize + kept >= group.max as usize {
            return capacity_lock::wait_for_capacity(
                planner,
                "another retirement is about to launch",
                seconds(2),
            );
        }
    } else if group.desired >= group.max {
        if !transfer::transfer_max_size(planner, lock)? {
            if lock.standing().any(|(_, other)| other.max_size.state == MaxSizeRaise::None) {
                let why = "another retirement uses the raised maximum size";
                return capacity_lock::wait_for_capacity(planner, why, REQUEUE_AFTER);
            }
            effects::abandon_surge(planner, "the group now uses the raised maximum size");
        }
        planner.record.status.surge = None;
        return Wait::Again.end();
    }
    Ok(())
}

/// Returns the zone to launch into, or `None` if the group may choose.
fn zone_to_launch_in(
    planner: &mut Planner<'_>,
    lock: CapacityLock<'_>,
    group: &Group,
    need: ZoneNeed,
) -> Flow<Option<String>> {
    let fallback = planner.status().launch_fallback;
    let zone = planner.seen.instance().map(|instance| instance.zone.clone()).unwrap_or_default();
    let replaced =
        lock.others.iter().filter(|other| other.status.is_active() && other.status.has_usable_surge());
    let replaced: Vec<_> = replaced.map(|other| &other.instance).collect();
    let group = Group { can_launch_in_zone: group.can_launch_in_zone && fallback.is_none(), ..group.clone() };
    if planner.status().move_to().is_some() {
        let has_a_choice = group.can_launch_in_zone && group.zones.len() > 1 && group.zones.contains(&zone);
        return Ok((has_a_choice && need != ZoneNeed::None).then_some(zone));
    }
    match group.replacement_zone(planner.id(), need, &replaced) {
        ReplacementZone::Same => return Ok(Some(zone)),
        // A zone that has no capacity now may have none to refill it with.
        _ if fallback == Some(LaunchFallback::AnyZone) => {}
        ReplacementZone::AfterDrain => {
            let why = format!("no instance can be launched into {zone} by name, where a volume needs one");
            return replacement::drain_first(planner, &why);
        }
        ReplacementZone::Uncertain if fallback.is_none() => planner.note(
            EntryKind::Remedy,
            format!("LaunchInstances does not support the group, so the replacement may not go to {zone}"),
        ),
        ReplacementZone::Uncertain | ReplacementZone::Any => {}
    }
    Ok(None)
}

fn intended_surge(status: &Status, now: Timestamp, lock: CapacityLock<'_>, group: &Group) -> Surge {
    // Launches are interchangeable, so one that another retirement still waits for may serve this one.
    let waiting = lock.active().filter_map(|status| status.surge.as_ref());
    let waiting = waiting.filter(|other| {
        other.replacement().is_none()
            && !other.earlier_members.is_empty()
            && other.state != SurgeState::RoomMade
    });
    let earlier = waiting.map(|other| other.earlier_members.clone()).reduce(|mut earlier, other| {
        earlier.retain(|id| other.contains(id));
        earlier
    });
    let own = status.surge.as_ref().map(|surge| surge.max_size);
    let raised = lock.outstanding().map(|(_, other)| other.max_size).chain(own);
    Surge {
        group: group.name.clone(),
        node_claim: None,
        state: SurgeState::Requested,
        changed_at: now,
        desired_before: group.desired,
        desired_without_surges: Some(lock.desired_without_surges(group) + lock.surges_undone(group)),
        earlier_members: earlier
            .unwrap_or_else(|| group.members.iter().map(|member| member.id.clone()).collect()),
        max_size: MaxSize {
            state: own.map_or(MaxSizeRaise::None, |own| own.state),
            original: raised
                .filter(|max| max.state != MaxSizeRaise::None)
                .map(|max| max.original)
                .fold(group.max, u32::min),
            before: group.max,
        },
        zonal_launch: None,
    }
}

fn after_scale_up(planner: &mut Planner<'_>, group: &Group, size: Resize, sent: &Sent) -> Flow {
    match sent {
        Sent::Outdated => Wait::Until(planner.now + seconds(1)).end(),
        Sent::Rejected(error) if error.kind == ApiErrorKind::Refused && size.max.is_some() => {
            replacement::drain_first(
                planner,
                &format!(
                    "the group's maximum could not be raised: {error}. Fix: give it a maximum above its desired capacity"
                ),
            )
        }
        Sent::Rejected(error)
            if error.kind == ApiErrorKind::Refused
                && planner.status().surge.as_ref().is_none_or(|it| it.launched().is_none()) =>
        {
            planner.give_up(&format!("the group's capacity could not be raised: {error}"))
        }
        sent => {
            sent.check()?;
            capacity_lock::await_resize(planner, group)?;
            Wait::Again.end()
        }
    }
}

fn after_launch(planner: &mut Planner<'_>, group: &Group, zone: &str, sent: &Sent) -> Flow {
    let (fallback, why) = match sent {
        Sent::Answered(Launch::Started(_)) => return count_launch(planner, group),
        Sent::Answered(Launch::Failed(why)) => (LaunchFallback::AnyZone, why),
        Sent::Rejected(error) if error.kind == ApiErrorKind::Refused => {
            (LaunchFallback::WithoutLaunchInstances, &error.message)
        }
        sent => return sent.check().and(Wait::Until(planner.now + seconds(1)).end()),
    };
    planner.record.status.launch_fallback = Some(fallback);
    planner.note(
        EntryKind::Remedy,
        format!("could not launch into {zone}, so the group chooses the zone: {why}"),
    );
    Wait::Again.end()
}

/// Makes sure that a launch has raised the desired capacity, which AWS implies and does not promise. If it has not, the
/// group would terminate an instance of its own choice.
fn count_launch(planner: &mut Planner<'_>, before: &Group) -> Flow {
    let Some(surge) = planner.status().surge.clone() else { return Wait::Again.end() };
    for not_before in [None, Some(surge.changed_at + LAUNCH_COUNTED_WITHIN)] {
        match capacity_lock::read_group_after(planner, &before.name, Members::Without, not_before)? {
            Some(group) if group.desired == before.desired => {}
            Some(group) if surge.shows_in(group) => {
                effects::confirm_scale_up(planner);
                return Wait::Again.end();
            }
            _ => return capacity_lock::wait_for_unknown_write(planner),
        }
    }
    let size = Resize { desired: Some(before.desired + 1), max: None };
    planner.write_once(Call::ScaleUp { group: before.clone(), size }, |_| {})?.check()
}
