//! Raising a group's capacity by one, exactly once, and finding the node that this brings.
//!
//! Auto Scaling has no compare-and-swap and no idempotency token. So under the fleet Lease the intent is
//! stored, the group is read afresh and one write is sent. If its answer is lost, the group's size tells
//! whether it landed, and no other retirement changes that size until it has.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use offramp_core::{
    InstanceId,
    account::Group,
    blocker::{Blocker, Reason, Step},
    marks::Mark,
    objects::Node,
    policy::Rules,
    record::{Capacity, EntryKind, Lift, Phase, Raise, Retirement},
    seconds,
};

use super::{Pace, Pass, RESERVE, Wait, claims::Claims, node::change_marks, observe::usual_node_names};
use crate::{FaultKind, Members, Resize, Result, lease::Held};

/// A call whose answer was lost has landed, and shows, within this time or never.
pub(super) const SETTLES_WITHIN: SignedDuration = seconds(45);
/// How long any read may still show a group as it was before a write.
pub(super) const READ_LAG: SignedDuration = seconds(6);
/// Time enough for a guarded write and what follows it.
const TIME_FOR_A_WRITE: SignedDuration = seconds(20);

/// The right to change one group's capacity.
pub(super) struct Turn<'e> {
    pub lease: Held<'e>,
    /// The group's other records, read under the Lease.
    pub others: Vec<Retirement>,
}

impl<'e> Pass<'e> {
    /// `Err` says how to wait for it.
    pub(super) async fn take_turn(&mut self, group: &str) -> Result<Result<Turn<'e>, Wait>> {
        let latest_start = self.until - RESERVE - TIME_FOR_A_WRITE;
        if self.pace == Pace::Hurried || self.now() > latest_start {
            self.until = self.until.min(self.now() + RESERVE + seconds(5));
            return Ok(Err(Wait::Again));
        }
        let Some(lease) = self.engine.take_fleet_lease(latest_start.min(self.now() + seconds(10))).await?
        else {
            return Ok(Err(self.wait_for_in(Blocker::new(Reason::CapacityBusy), seconds(4))));
        };
        let others = self.engine.cluster.retirements().await.map(|mut records| {
            records.retain(|record| {
                record.instance != *self.id() && record.status.group.as_deref() == Some(group)
            });
            records
        });
        let is_in_doubt = |other: &Retirement| {
            other.status.is_active() && other.status.capacity.as_ref().is_some_and(Capacity::is_in_doubt)
        };
        match others {
            Ok(others) if !others.iter().any(is_in_doubt) => Ok(Ok(Turn { lease, others })),
            others => {
                lease.release(None).await;
                others?;
                let busy =
                    Blocker::new(Reason::CapacityBusy).about("another change to it is not yet confirmed");
                Ok(Err(self.wait_for_in(busy, seconds(5))))
            }
        }
    }

    /// Gives the Lease back, unless a write may still be on its way.
    pub(super) async fn end_turn<T>(&mut self, turn: Turn<'_>, result: Result<T>) -> Result<T> {
        let stored = match &result {
            Err(fault) if fault.kind == FaultKind::Conflict => Ok(()),
            _ => self.commit().await,
        };
        if !result
            .as_ref()
            .is_err_and(|fault| fault.kind == FaultKind::Unknown && fault.api == crate::Api::Cloud)
        {
            turn.lease.release(None).await;
        }
        result.and_then(|value| stored.map(|()| value))
    }

    pub(super) async fn read_group(&self, name: &str, members: Members) -> Result<Option<Group>> {
        Ok(self.engine.cloud.groups(&[name.to_owned()], members).await?.pop())
    }

    /// For a write that sets a number. One read that showed the last holder's change does not make the next one
    /// show it, so this waits until the answer does, or until all must.
    pub(super) async fn read_current_group(
        &self,
        turn: &Turn<'_>,
        name: &str,
        members: Members,
    ) -> Result<Option<Group>> {
        let Some(group) = self.read_group(name, members).await? else { return Ok(None) };
        let unseen_write = |Retirement { status, .. }: &Retirement| match &status.capacity {
            Some(c) if c.raise == Raise::Confirmed && group.desired > c.desired_before => None,
            Some(capacity) => Some(capacity.changed_at),
            None => status.termination.as_ref().filter(|call| call.decrement).map(|call| call.at),
        };
        let has_raised = self.status().capacity.as_ref().is_some_and(|own| own.raise == Raise::Confirmed);
        let writers = turn.others.iter().chain(has_raised.then_some(&self.record));
        match writers.filter_map(unseen_write).max().filter(|at| self.now() < *at + READ_LAG) {
            Some(at) => {
                self.engine.clock.sleep_until(at.min(self.now()) + READ_LAG).await;
                self.read_group(name, members).await
            }
            None => Ok(Some(group)),
        }
    }

    /// Holds on until reads show our write, so that whoever has the Lease next does not work from the old size.
    pub(super) async fn await_new_size(&self, old: &Group) {
        for pause in [0, 1, 2, 4] {
            self.engine.clock.sleep_until(self.now() + seconds(pause)).await;
            let read = self.read_group(&old.name, Members::Without).await;
            if read.is_ok_and(|group| {
                group.is_none_or(|group| (group.desired, group.max) != (old.desired, old.max))
            }) {
                return;
            }
        }
    }

    pub(super) fn change_capacity(&mut self, change: impl FnOnce(&mut Capacity)) {
        let now = self.now();
        if let Some(capacity) = &mut self.status_mut().capacity {
            change(capacity);
            capacity.changed_at = now;
        }
    }

    /// `None` once there is a Ready replacement.
    pub(super) async fn get_replacement(&mut self, rules: &Rules) -> Result<Option<Wait>> {
        let Some(name) = self.group().map(|group| group.name.clone()) else { return Ok(None) };
        let capacity = self.status().capacity.clone();
        if self.status().drain.is_some()
            && capacity.as_ref().is_some_and(|capacity| capacity.replacement.is_some())
        {
            return Ok(None);
        }
        self.status_mut().phase = Phase::Replacing;
        self.commit().await?;
        self.keep_from_scale_down().await?;
        match capacity {
            None if self.group().is_some_and(|group| group.suspends("Launch")) => {
                Ok(Some(self.wait_for(Blocker::new(Reason::GroupSuspended).about("Launch"))))
            }
            None => {
                let turn = match self.take_turn(&name).await? {
                    Ok(turn) => turn,
                    Err(wait) => return Ok(Some(wait)),
                };
                let raised = self.raise(&turn, &name).await;
                self.end_turn(turn, raised).await.map(Some)
            }
            Some(capacity) if capacity.raise == Raise::Intended => Ok(Some(self.wait_for_in(
                Blocker::new(Reason::CapacityBusy).about("a call's answer was lost"),
                seconds(5),
            ))),
            Some(capacity) => self.await_replacement(&capacity, rules).await,
        }
    }

    async fn raise(&mut self, turn: &Turn<'_>, name: &str) -> Result<Wait> {
        let Some(group) = self.read_current_group(turn, name, Members::With).await? else {
            return Ok(Wait::Again);
        };
        let needs_lift = group.desired >= group.max;
        if group.is_torn_down() || !group.can_add_one() {
            return Ok(Wait::Until(self.now() + seconds(1)));
        }
        if group.members.iter().filter(|member| member.lifecycle.is_capacity()).count()
            > group.desired as usize
        {
            // A raise would only call a scale-in off, and launch nothing.
            let why = "it has more instances than its desired capacity";
            return Ok(self.wait_for(Blocker::new(Reason::CapacityBusy).about(why)));
        }
        let under_way = || {
            turn.others
                .iter()
                .filter(|other| other.status.is_active())
                .filter_map(|o| o.status.capacity.as_ref())
        };
        // Launches are interchangeable, so one that another retirement still waits for may serve this one.
        let waiting = under_way().filter(|c| c.replacement.is_none() && !c.known.is_empty());
        let known = waiting.map(|other| other.known.clone()).reduce(|mut known, other| {
            known.retain(|id| other.contains(id));
            known
        });
        let lifted = under_way().filter(|other| other.lift != Lift::None);
        self.status_mut().capacity = Some(Capacity {
            group: group.name.clone(),
            raise: Raise::Intended,
            changed_at: self.now(),
            desired_before: group.desired,
            max_before: group.max,
            max_unlifted: lifted.map(|other| other.max_unlifted).fold(group.max, u32::min),
            lift: Lift::None,
            known: known.unwrap_or_else(|| group.members.iter().map(|member| member.id.clone()).collect()),
            replacement: None,
            replacement_node: None,
            handed_to: None,
        });
        let ready_to_write = async {
            self.commit().await?;
            let fresh = self.read_group(name, Members::Without).await?;
            turn.lease.check()?;
            Ok(fresh.is_some_and(|fresh| (fresh.desired, fresh.max) == (group.desired, group.max)))
        };
        let ready_to_write: Result<bool> = ready_to_write.await;
        if ready_to_write != Ok(true) {
            self.status_mut().capacity = None;
            return ready_to_write.map(|_| Wait::Until(self.now() + seconds(1)));
        }
        let size = Resize { desired: Some(group.desired + 1), max: needs_lift.then_some(group.desired + 1) };
        match self.engine.cloud.resize(name, size).await {
            Ok(()) => {
                self.confirm_raise(needs_lift);
                self.await_new_size(&group).await;
                Ok(Wait::Again)
            }
            Err(fault) if fault.kind == FaultKind::Unknown => Err(fault),
            Err(fault) => {
                self.status_mut().capacity = None;
                match fault.kind {
                    FaultKind::Refused => {
                        Ok(self.give_up(&format!("the group's capacity could not be raised: {fault}")))
                    }
                    _ => Err(fault),
                }
            }
        }
    }

    fn confirm_raise(&mut self, lifted: bool) {
        let mut message = String::new();
        self.change_capacity(|capacity| {
            (capacity.raise, capacity.lift) =
                (Raise::Confirmed, if lifted { Lift::Lifted } else { Lift::None });
            let and_max = if lifted { ", and its maximum with it" } else { "" };
            message = format!(
                "raised group {} from {} to {}{and_max}",
                capacity.group,
                capacity.desired_before,
                capacity.desired_before + 1
            );
        });
        self.note(EntryKind::CapacityRaised, message);
    }

    /// Settles each write whose answer was lost, as far as can be told yet.
    pub(super) async fn resolve_doubts(&mut self) -> Result<()> {
        self.resolve_termination();
        let Some(capacity) = self.status().capacity.clone().filter(Capacity::is_in_doubt) else {
            return Ok(());
        };
        // A forced drain must not wait for Auto Scaling.
        let read = self.limited(crate::Api::Cloud, self.read_group(&capacity.group, Members::With)).await;
        let Ok(group) = read else { return Ok(()) };
        let Some(group) = group else {
            self.change_capacity(|capacity| (capacity.raise, capacity.lift) = (Raise::Returned, Lift::None));
            return Ok(());
        };
        let has_settled = self.now() >= capacity.changed_at + SETTLES_WITHIN;
        if capacity.raise != Raise::Intended {
            self.resolve_return(&capacity, &group, has_settled);
            return Ok(());
        }
        let lifted =
            capacity.desired_before >= capacity.max_before && group.max == capacity.desired_before + 1;
        if lifted
            || (group.desired == capacity.desired_before + 1 && capacity.desired_before < capacity.max_before)
        {
            self.confirm_raise(lifted);
        } else if has_settled
            && (group.desired == capacity.desired_before || capacity.desired_before >= capacity.max_before)
        {
            self.status_mut().capacity = None;
        } else if has_settled {
            self.change_capacity(|capacity| capacity.raise = Raise::Unconfirmed);
            let doubt = "the answer to a raise was lost while someone else resized the group, so it may keep one instance more";
            self.note(EntryKind::Warning, doubt);
        }
        Ok(())
    }

    async fn await_replacement(&mut self, capacity: &Capacity, rules: &Rules) -> Result<Option<Wait>> {
        let old = self.node()?.cloned();
        if let Some(name) = &capacity.replacement_node {
            let node = self.engine.cluster.node(name).await?;
            match node
                .filter(|node| node.instance == capacity.replacement && node.can_stand_in_for(old.as_ref()))
            {
                Some(node) => {
                    change_marks(&*self.engine.cluster, node, |marks| marks.extend([Mark::NoScaleDown]))
                        .await?;
                    return Ok(None);
                }
                None => {
                    self.unmark_replacement().await?;
                    self.change_capacity(|capacity| {
                        (capacity.replacement, capacity.replacement_node) = (None, None)
                    });
                    return Ok(Some(Wait::Again));
                }
            }
        }
        let Some(group) = self.read_group(&capacity.group, Members::With).await? else {
            return Ok(Some(Wait::Again));
        };
        let limit = capacity.changed_at + rules.replace.join_timeout.0;
        let may_list = self.is_first_look_this_minute() || self.now() >= limit;
        let mut ready = self.new_members(&group, capacity, may_list).await?;
        let has_launched = !ready.is_empty();
        ready.retain(|(id, node)| {
            let in_service =
                group.members.iter().any(|member| member.id == *id && member.lifecycle.in_service());
            in_service && node.as_ref().is_some_and(|node| node.can_stand_in_for(old.as_ref()))
        });
        if !ready.is_empty() {
            let turn = match self.take_turn(&capacity.group).await? {
                Ok(turn) => turn,
                Err(wait) => return Ok(Some(wait)),
            };
            let claims = Claims::against(capacity, None, &turn.others);
            let free = ready
                .into_iter()
                .find(|(id, _)| claims.is_free(id))
                .and_then(|(id, node)| Some((id, node?.name)));
            if let Some((id, name)) = &free {
                self.change_capacity(|c| {
                    (c.replacement, c.replacement_node) = (Some(id.clone()), Some(name.clone()))
                });
                self.note(EntryKind::ReplacementReady, format!("the replacement {name} ({id}) is Ready"));
            }
            if self.end_turn(turn, Ok(free.is_some())).await? {
                return Ok(Some(Wait::Again));
            }
        }
        let state = if has_launched {
            "an instance has launched, but is no Ready, schedulable node"
        } else {
            "no instance has launched"
        };
        if self.now() < limit {
            return Ok(Some(self.wait_for_in(
                Blocker::new(Reason::ReplacementJoining).about(state).then(Step::GiveUp, limit),
                seconds(5).max(self.now().duration_since(capacity.changed_at) / 4).min(seconds(15)),
            )));
        }
        let activities = self.engine.cloud.activities(&capacity.group).await.unwrap_or_default();
        let failure = activities
            .into_iter()
            .filter(|a| a.started_at + seconds(60) >= capacity.changed_at)
            .find_map(|a| a.failure);
        let because = failure.map(|failure| format!(" ({failure})")).unwrap_or_default();
        self.status_mut().join_failed = true;
        Ok(Some(
            self.give_up(&format!("no replacement within {}: {state}{because}", rules.replace.join_timeout)),
        ))
    }

    /// The members that came after the raise, each with its node. Without `may_list`, a node that has an
    /// unusual name is missed.
    pub(super) async fn new_members(
        &self,
        group: &Group,
        capacity: &Capacity,
        may_list: bool,
    ) -> Result<Vec<(InstanceId, Option<Node>)>> {
        let known: BTreeSet<_> = capacity.known.iter().chain([self.id()]).collect();
        let new = group
            .members
            .iter()
            .filter(|member| member.lifecycle.is_capacity() && !known.contains(&member.id));
        let ids: Vec<_> = new.map(|member| member.id.clone()).collect();
        let instances = self.engine.cloud.instances(&ids).await?;
        let mut members = Vec::new();
        for id in ids {
            let names = usual_node_names(&id, instances.iter().find(|instance| instance.id == id));
            let node = self.node_by_name(&id, &names).await?;
            members.push((id, node));
        }
        if may_list && members.iter().any(|(_, node)| node.is_none()) {
            let nodes = self.engine.cluster.nodes(None).await?;
            for (id, node) in &mut members {
                *node = nodes.iter().find(|node| node.instance.as_ref() == Some(id)).cloned();
            }
        }
        Ok(members)
    }
}
