//! Scales the group up by one, exactly once.
//!
//! Auto Scaling has no compare-and-swap. If the outcome of a call is unknown, the group's size tells it, and no other
//! retirement changes that size until it has.

use jiff::SignedDuration;

use super::capacity_lock::CapacityLock;
use crate::{
    account::{Group, Launch, Members, Resize},
    blocker::{Blocker, Reason},
    error::ApiErrorKind,
    node_changes::NodeChange,
    objects::{Node, NodePool},
    policy::{Rules, Strategy},
    pool::{Arrival, Pool},
    record::{CauseKind, EntryKind, LaunchFallback, MaxSize, MaxSizeRaise, Surge, SurgeState, ZonalLaunch},
    retire::{Call, Flow, Need, NodePatch, Planner, REQUEUE_AFTER, Sent, Store, Wait},
    seconds,
    zones::{ReplacementZone, ZoneNeed},
};

/// How long room that one retirement has made in a group is left to it.
const ROOM_KEPT_FOR: SignedDuration = seconds(60);
/// How long a launch has to show in the desired capacity, before that is set to match.
const LAUNCH_COUNTED_WITHIN: SignedDuration = seconds(2);

impl Planner<'_> {
    pub(in crate::retire) fn needs_replacement(&self, rules: &Rules) -> bool {
        let (seen, status) = (self.seen, self.status());
        let is_dead = status.admitted_for() == Some(CauseKind::Repair)
            && !seen.known_node().is_some_and(Node::is_ready);
        let wants_one = rules.replace.strategy == Strategy::ReplaceFirst
            && seen.arrival() == Some(Arrival::BySurge)
            && !is_dead;
        let is_member = seen.group().is_some() && seen.lifecycle().is_some();
        is_member
            && !status.has(CauseKind::Surplus)
            && status.launch_fallback != Some(LaunchFallback::DrainFirst)
            && (status.surge.is_some() || wants_one)
    }

    /// Done once there is a Ready replacement, or none is needed.
    pub(in crate::retire) fn surge(&mut self) -> Flow {
        match self.writes().next_back() {
            Some((Call::ScaleUp { group, size }, sent)) => return self.after_scale_up(group, *size, sent),
            Some((Call::Launch { group, zone, .. }, sent)) => return self.after_launch(group, zone, sent),
            _ => {}
        }
        self.check_node_pool()?;
        let (seen, surge) = (self.seen, self.status().surge.clone());
        let Some(group) = seen.group().filter(|_| self.needs_replacement(seen.limits())) else {
            return Ok(());
        };
        if self.status().drain.is_some() && surge.as_ref().is_some_and(|surge| surge.replacement().is_some())
        {
            return Ok(());
        }
        self.store(Store::Required)?;
        self.patch_own_node(NodePatch::adding([NodeChange::NoScaleDown, NodeChange::Next]))?;
        match surge.filter(|surge| surge.state != SurgeState::RoomMade) {
            None if group.suspends("Launch") => {
                self.wait_for(Blocker::new(Reason::GroupSuspended).about("Launch"))
            }
            None => self.scale_up(&group.name),
            Some(surge) if surge.state == SurgeState::Requested => self.wait_for_unknown_write(),
            Some(surge) => match surge.replacement() {
                Some(replacement) => self.keep_replacement(replacement),
                None => self.await_replacement(&surge),
            },
        }
    }

    /// A full NodePool launches only once a node is being deleted, so its pods cannot be waited for before that.
    fn check_node_pool(&mut self) -> Flow {
        let is_decided = self.status().drain.is_some() || self.status().launch_fallback.is_some();
        let in_pool = self.seen.pool().and_then(Pool::node_pool).zip(self.seen.known_node());
        let Some((name, node)) = in_pool.filter(|_| !is_decided) else { return Ok(()) };
        let pool = self.read::<Vec<NodePool>>(Need::NodePools)?.iter().find(|pool| pool.name == name);
        pool.and_then(|pool| pool.why_no_launch_beside(node)).map_or(Ok(()), |why| self.drain_first(&why))
    }

    fn scale_up(&mut self, name: &str) -> Flow {
        let need = self.zone_need()?;
        let lock = self.lock(name)?;
        let Some(group) = self.read_current_group(lock, name, Members::With)? else {
            return Wait::Again.end();
        };
        if group.is_torn_down() || Pool::of_group(group).arrival() != Arrival::BySurge {
            return Wait::Until(self.now + seconds(1)).end();
        }
        if group.counted_members().count() > group.desired as usize {
            // A scale-up would only call a scale-in off, and launch nothing.
            return self.wait_for_capacity("it has more instances than its desired capacity", REQUEUE_AFTER);
        }
        self.check_room(lock, group)?;
        let zone = self.zone_to_launch_in(lock, group, need)?;
        let (raised, mut surge) = (group.desired + 1, self.intended_surge(lock, group));
        let (group, max) = (group.clone(), (group.desired >= group.max).then_some(raised));
        let client_token = format!("{}-{}", self.id(), self.now.as_millisecond());
        surge.zonal_launch = zone.clone().map(|zone| ZonalLaunch {
            zone,
            client_token: max.is_none().then(|| client_token.clone()),
            instance: None,
        });
        let call = match zone {
            Some(zone) if max.is_none() => Call::Launch { group, zone, client_token },
            zone => Call::ScaleUp { group, size: Resize { desired: zone.is_none().then_some(raised), max } },
        };
        self.write_once(call, |status| status.surge = Some(surge))?.check()
    }

    /// One record accounts for one raise of `MaxSize`, so the room that it makes is left to it.
    fn check_room(&mut self, lock: CapacityLock<'_>, group: &Group) -> Flow {
        if self.status().surge.is_none() {
            let is_kept = |surge: &Surge| {
                surge.state == SurgeState::RoomMade && self.now < surge.changed_at + ROOM_KEPT_FOR
            };
            let kept = lock
                .outstanding()
                .filter(|(status, surge)| status.outcome().is_none() && is_kept(surge))
                .count();
            if kept > 0 && group.desired as usize + kept >= group.max as usize {
                return self.wait_for_capacity("another retirement is about to launch", seconds(2));
            }
        } else if group.desired >= group.max {
            if lock
                .outstanding()
                .any(|(_, other)| other.is_standing() && other.max_size.state == MaxSizeRaise::None)
            {
                return self
                    .wait_for_capacity("another retirement uses the room that was added", REQUEUE_AFTER);
            }
            self.abandon_surge("the group now uses the room that was added");
            self.record.status.surge = None;
            return Wait::Again.end();
        }
        Ok(())
    }

    /// `None`: the group may choose.
    fn zone_to_launch_in(
        &mut self,
        lock: CapacityLock<'_>,
        group: &Group,
        need: ZoneNeed,
    ) -> Flow<Option<String>> {
        let fallback = self.status().launch_fallback;
        let zone = self.seen.instance().map(|instance| instance.zone.clone()).unwrap_or_default();
        let replaced =
            lock.others.iter().filter(|other| other.status.is_active() && other.status.has_usable_surge());
        let replaced: Vec<_> = replaced.map(|other| &other.instance).collect();
        let group =
            Group { can_launch_in_zone: group.can_launch_in_zone && fallback.is_none(), ..group.clone() };
        match group.replacement_zone(self.id(), need, &replaced) {
            ReplacementZone::Same => return Ok(Some(zone)),
            // A zone that has no capacity now may have none to refill it with.
            _ if fallback == Some(LaunchFallback::AnyZone) => {}
            ReplacementZone::AfterDrain => {
                let why =
                    format!("no instance can be launched into {zone} by name, where a volume needs one");
                return self.drain_first(&why);
            }
            ReplacementZone::Uncertain if fallback.is_none() => self.note(
                EntryKind::Remedy,
                format!(
                    "LaunchInstances does not support the group, so the replacement may not go to {zone}"
                ),
            ),
            ReplacementZone::Uncertain | ReplacementZone::Any => {}
        }
        Ok(None)
    }

    fn drain_first<T>(&mut self, why: &str) -> Flow<T> {
        self.record.status.launch_fallback = Some(LaunchFallback::DrainFirst);
        self.note(
            EntryKind::Warning,
            format!("the node is drained before its replacement is launched, because {why}"),
        );
        Wait::Again.end()
    }

    fn intended_surge(&self, lock: CapacityLock<'_>, group: &Group) -> Surge {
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
        let own = self.status().surge.as_ref().map(|surge| surge.max_size);
        let raised = lock.outstanding().map(|(_, other)| other.max_size).chain(own);
        Surge {
            group: group.name.clone(),
            state: SurgeState::Requested,
            changed_at: self.now,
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

    fn after_scale_up(&mut self, group: &Group, size: Resize, sent: &Sent) -> Flow {
        match sent {
            Sent::Outdated => Wait::Until(self.now + seconds(1)).end(),
            Sent::Rejected(error) if error.kind == ApiErrorKind::Refused && size.max.is_some() => self.drain_first(
                &format!("the group's maximum could not be raised: {error}. Fix: give it a maximum above its desired capacity"),
            ),
            Sent::Rejected(error) if error.kind == ApiErrorKind::Refused && self.status().surge.as_ref().is_none_or(|it| it.launched().is_none()) => {
                self.give_up(&format!("the group's capacity could not be raised: {error}"))
            }
            sent => {
                sent.check()?;
                self.await_resize(group)?;
                Wait::Again.end()
            }
        }
    }

    fn after_launch(&mut self, group: &Group, zone: &str, sent: &Sent) -> Flow {
        let (fallback, why) = match sent {
            Sent::Answered(Launch::Started(_)) => return self.count_launch(group),
            Sent::Answered(Launch::Failed(why)) => (LaunchFallback::AnyZone, why),
            Sent::Rejected(error) if error.kind == ApiErrorKind::Refused => {
                (LaunchFallback::WithoutLaunchInstances, &error.message)
            }
            sent => return sent.check().and(Wait::Until(self.now + seconds(1)).end()),
        };
        self.record.status.launch_fallback = Some(fallback);
        self.note(
            EntryKind::Remedy,
            format!("could not launch into {zone}, so the group chooses the zone: {why}"),
        );
        Wait::Again.end()
    }

    /// AWS implies that a launch raises the desired capacity, and does not promise it. If it has not, the group
    /// would terminate an instance of its own choice.
    fn count_launch(&mut self, before: &Group) -> Flow {
        let Some(surge) = self.status().surge.clone() else { return Wait::Again.end() };
        for not_before in [None, Some(surge.changed_at + LAUNCH_COUNTED_WITHIN)] {
            match self.read_group_after(&before.name, Members::Without, not_before)? {
                Some(group) if group.desired == before.desired => {}
                Some(group) if surge.shows_in(group) => {
                    self.confirm_scale_up();
                    return Wait::Again.end();
                }
                _ => return self.wait_for_unknown_write(),
            }
        }
        let size = Resize { desired: Some(before.desired + 1), max: None };
        self.write_once(Call::ScaleUp { group: before.clone(), size }, |_| {})?.check()
    }
}
