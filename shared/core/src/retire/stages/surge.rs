//! Scales the group up by one, exactly once, and finds the node that this brings.
//!
//! Auto Scaling has no compare-and-swap and no idempotency token. If the outcome of the call is unknown, the group's
//! size tells it, and no other retirement changes that size until it has.

use super::assignments::ReplacementAssignments;
use crate::{
    InstanceId,
    account::{Activity, Group, Members, Resize},
    blocker::{Blocker, Reason, Step},
    error::ApiErrorKind,
    marks::Mark,
    objects::{Node, Pod, Resources},
    policy::{Rules, Strategy},
    record::{CauseKind, EntryKind, Lift, MaxSize, Phase, Replacement, Surge, SurgeState},
    retire::{Action, Call, Flow, Need, NodePatch, Planner, Sent, Store, Target, Wait, caught},
    seconds,
};

impl<'a> Planner<'a> {
    pub(in crate::retire) fn needs_replacement(&self, rules: &Rules) -> bool {
        let (seen, status) = (self.seen, self.status());
        let is_dead = status.admitted_for() == Some(CauseKind::Repair)
            && !seen.known_node().is_some_and(Node::is_ready);
        let wants_one =
            rules.replace.strategy == Strategy::ReplaceFirst && seen.owner().can_surge() && !is_dead;
        let is_member = seen.group().is_some() && seen.lifecycle().is_some();
        is_member && !status.has(CauseKind::Surplus) && (status.surge.is_some() || wants_one)
    }

    /// Done once there is a Ready replacement, or none is needed.
    pub(in crate::retire) fn surge(&mut self) -> Flow {
        if let Some((Call::ScaleUp { group, size }, sent)) = self.writes().next() {
            return self.after_scale_up(group, *size, sent);
        }
        let (seen, surge) = (self.seen, self.status().surge.clone());
        let Some(group) = seen.group().filter(|_| self.needs_replacement(seen.limits())) else {
            return Ok(());
        };
        if self.status().drain.is_some() && surge.as_ref().is_some_and(|surge| surge.replacement().is_some())
        {
            return Ok(());
        }
        self.record.status.phase = Phase::Replacing;
        self.store(Store::Required)?;
        self.patch_own_node(NodePatch::adding([Mark::NoScaleDown, Mark::Next]))?;
        match surge {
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

    fn scale_up(&mut self, name: &str) -> Flow {
        let lock = self.lock(name)?;
        let Some(group) = self.read_current_group(lock, name, Members::With)? else {
            return Wait::Again.end();
        };
        if group.is_torn_down() || !group.owner().can_surge() {
            return Wait::Until(self.now + seconds(1)).end();
        }
        if group.members.iter().filter(|member| member.lifecycle.is_capacity()).count()
            > group.desired as usize
        {
            // A scale-up would only call a scale-in off, and launch nothing.
            return self.wait_for(
                Blocker::new(Reason::CapacityBusy).about("it has more instances than its desired capacity"),
            );
        }
        // Launches are interchangeable, so one that another retirement still waits for may serve this one.
        let waiting = lock.active().filter_map(|status| status.surge.as_ref());
        let waiting =
            waiting.filter(|other| other.replacement().is_none() && !other.earlier_members.is_empty());
        let earlier = waiting.map(|other| other.earlier_members.clone()).reduce(|mut earlier, other| {
            earlier.retain(|id| other.contains(id));
            earlier
        });
        let raised =
            lock.outstanding().map(|(_, other)| other.max_size).filter(|max| max.state != Lift::None);
        let surge = Surge {
            group: group.name.clone(),
            state: SurgeState::Requested,
            changed_at: self.now,
            desired_before: group.desired,
            desired_without_surges: Some(lock.desired_without_surges(group) + lock.surges_undone(group)),
            earlier_members: earlier
                .unwrap_or_else(|| group.members.iter().map(|member| member.id.clone()).collect()),
            max_size: MaxSize {
                state: Lift::None,
                original: raised.map(|max| max.original).fold(group.max, u32::min),
                before: group.max,
            },
        };
        let size = Resize {
            desired: Some(group.desired + 1),
            max: (group.desired >= group.max).then_some(group.desired + 1),
        };
        self.write_once(Call::ScaleUp { group: group.clone(), size }, |status| status.surge = Some(surge))?
            .check()
    }

    fn after_scale_up(&mut self, group: &Group, size: Resize, sent: &Sent) -> Flow {
        match sent {
            Sent::Outdated => Wait::Until(self.now + seconds(1)).end(),
            Sent::Rejected(error) if error.kind == ApiErrorKind::Refused => {
                let fix = if size.max.is_some() {
                    "; give the group a maximum above its desired capacity"
                } else {
                    ""
                };
                self.give_up(&format!("the group's capacity could not be raised: {error}{fix}"))
            }
            sent => {
                sent.check()?;
                self.await_resize(group)?;
                Wait::Again.end()
            }
        }
    }

    /// Keeps Cluster Autoscaler off the replacement, or looks for another if it is no longer fit.
    fn keep_replacement(&mut self, replacement: &Replacement) -> Flow {
        let (old, node) =
            (self.seen.node()?, self.read::<Option<Node>>(Need::NodeNamed(replacement.node.clone()))?);
        let is_fit = |node: &&Node| {
            node.instance.as_ref() == Some(&replacement.instance) && node.is_initialized_like(old)
        };
        if let Some(node) = node.as_ref().filter(is_fit) {
            return self.act(Action::PatchNode(
                Target::Node(Box::new(node.clone())),
                NodePatch::adding([Mark::NoScaleDown]),
            ));
        }
        self.restore_replacement_node()?;
        self.record.status.change_surge(self.now, |surge| surge.set_replacement(None));
        Wait::Again.end()
    }

    fn await_replacement(&mut self, surge: &Surge) -> Flow {
        let (old, now, timeout) = (self.seen.node()?, self.now, self.seen.limits().replace.join_timeout);
        let Some(group) = self.read_group(&surge.group, Members::With)? else { return Wait::Again.end() };
        let limit = surge.changed_at + timeout.0;
        let new =
            self.new_members(group, surge, self.seen.is_first_reconcile_this_minute(now) || now >= limit)?;
        let in_service = |id: &InstanceId| {
            group.members.iter().any(|member| member.id == *id && member.lifecycle.in_service())
        };
        let mut ready: Vec<_> = new.iter().filter_map(|(id, node)| Some((id, node.as_ref()?))).collect();
        ready.retain(|(id, node)| in_service(id) && node.is_initialized_like(old));
        let wanted = if ready.is_empty() { Resources::new() } else { self.extended_requests(old)? };
        let lacking = ready.iter().find_map(|(_, node)| node.lacks(&wanted));
        ready.retain(|(_, node)| node.lacks(&wanted).is_none());
        if !ready.is_empty() {
            let assignments = ReplacementAssignments::beside(surge, None, self.lock(&surge.group)?.others);
            if let Some((id, node)) = ready.into_iter().find(|(id, _)| assignments.is_free(id)) {
                let replacement = Replacement { instance: id.clone(), node: node.name.clone() };
                self.record.status.change_surge(now, |surge| surge.set_replacement(Some(replacement)));
                self.note(
                    EntryKind::ReplacementReady,
                    format!("the replacement {} ({id}) is Ready", node.name),
                );
                return Wait::Again.end();
            }
        }
        let state = match lacking {
            Some(resource) => format!("the new node does not offer {resource}"),
            None if new.is_empty() => "no instance has launched".to_owned(),
            None => "an instance has launched, but is no Ready, schedulable node".to_owned(),
        };
        if now < limit {
            let requeue_after = (now.duration_since(surge.changed_at) / 4).clamp(seconds(5), seconds(15));
            return self
                .block(
                    Blocker::new(Reason::ReplacementJoining).about(state).then(Step::GiveUp, limit),
                    requeue_after,
                )
                .end();
        }
        let activities = caught(self.read::<Vec<Activity>>(Need::Activities(surge.group.clone())))?;
        let mut recent = activities
            .into_iter()
            .flatten()
            .filter(|activity| activity.started_at + seconds(60) >= surge.changed_at);
        let because = recent
            .find_map(|activity| Some(format!(" ({})", activity.failure.as_ref()?)))
            .unwrap_or_default();
        self.record.status.join_failed = true;
        self.give_up(&format!("no replacement within {timeout}: {state}{because}"))
    }

    /// The most of each extended resource that one of the old node's pods asks for.
    fn extended_requests(&self, old: Option<&Node>) -> Flow<Resources> {
        let Some(node) = old.filter(|node| node.extended_resources().next().is_some()) else {
            return Ok(Resources::new());
        };
        let pods = self.read::<Vec<Pod>>(Need::PodsOn { node: node.name.clone(), in_a_hurry: false })?;
        let most = |name: &String| {
            let requests =
                pods.iter().filter(|pod| pod.must_leave()).filter_map(|pod| pod.placement.requests.get(name));
            Some((name.clone(), *requests.max()?))
        };
        Ok(node.extended_resources().filter_map(most).collect())
    }

    /// The members that came after the scale-up, each with its Node.
    pub(super) fn new_members(
        &self,
        group: &Group,
        surge: &Surge,
        may_list: bool,
    ) -> Flow<&'a Vec<(InstanceId, Option<Node>)>> {
        // `may_list` follows the clock, and one answer is enough.
        let asked = self.reads.iter().map(|(need, _)| need).find(|need| matches!(need, Need::NodesOf { .. }));
        let earlier: std::collections::BTreeSet<_> =
            surge.earlier_members.iter().chain([self.id()]).collect();
        let new = group
            .members
            .iter()
            .filter(|member| member.lifecycle.is_capacity() && !earlier.contains(&member.id));
        self.read(asked.cloned().unwrap_or_else(|| Need::NodesOf {
            instances: new.map(|member| member.id.clone()).collect(),
            may_list,
        }))
    }
}
