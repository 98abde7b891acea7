//! Takes back a raise that no termination of ours has used up, and a lifted maximum.
//!
//! A group shrinks only by a named instance, or while it wants more instances than it has. Simply lowering
//! the desired capacity would let Auto Scaling pick any node to terminate.

use jiff::SignedDuration;
use offramp_core::{
    InstanceId,
    account::Group,
    blocker::{Blocker, Reason, Step},
    minutes,
    record::{Capacity, CauseKind, EntryKind, FailingCall, Lift, Outcome, Raise, Retirement},
    seconds,
};

use super::{
    Pass, Wait,
    claims::Claims,
    turn::{READ_LAG, Turn},
};
use crate::{ApiErrorKind, Members, Resize, Result};

/// How long to wait for a chance to give capacity back.
const PATIENCE: SignedDuration = minutes(30);
/// How long to wait for room to lower the maximum, which an autoscaler may have taken.
const PATIENCE_FOR_MAXIMUM: SignedDuration = minutes(10);

/// Lowering the desired capacity just as a launch lands would have the group scale in.
const LAUNCH_SHOWS_WITHIN: SignedDuration = seconds(30);

impl Pass<'_> {
    /// `None` once nothing is owed.
    pub(super) async fn give_capacity_back(&mut self) -> Result<Option<Wait>> {
        let has_sent = self.status().termination.as_ref().is_some_and(|termination| !termination.confirmed);
        let Some(capacity) = self.status().capacity.clone().filter(Capacity::is_owed) else {
            return Ok(None);
        };
        if capacity.is_in_doubt() || has_sent {
            return Ok(Some(self.wait_for_lost_answer()));
        }
        if (capacity.raise == Raise::Confirmed && self.status().outcome.is_none())
            || self.status().is_still_surplus()
        {
            return Ok(None);
        }
        let turn = match self.take_turn(&capacity.group).await? {
            Ok(turn) => turn,
            Err(wait) => return Ok(Some(wait)),
        };
        let given = match self.give_back(&turn, &capacity).await {
            // Credentials and permissions that are broken for a moment must not cost an instance for good.
            Err(fault) if fault.kind == ApiErrorKind::Refused => {
                let now = self.now();
                if now < self.status_mut().fail(FailingCall::ScaleDownGroup, now) {
                    Err(fault)
                } else {
                    self.write_off(&format!("the call was refused: {fault}"));
                    Ok(None)
                }
            }
            given => given,
        };
        let blocker = self.end_turn(turn, given).await?;
        Ok(blocker
            .map(|blocker| self.wait_for(blocker))
            .or(self.status().owes_capacity().then_some(Wait::Again)))
    }

    async fn give_back(&mut self, turn: &Turn, capacity: &Capacity) -> Result<Option<Blocker>> {
        let Some(group) = self
            .read_current_group(turn, &capacity.group, Members::With)
            .await?
            .filter(|group| !group.is_torn_down())
        else {
            self.change_capacity(|capacity| (capacity.raise, capacity.lift) = (Raise::Returned, Lift::None));
            return Ok(None);
        };
        let (obstacle, patience) = match capacity.raise {
            Raise::Confirmed => (self.return_raise(turn, &group, capacity).await?, PATIENCE),
            _ => (self.lower_maximum(turn).await?, PATIENCE_FOR_MAXIMUM),
        };
        let since = self
            .status()
            .this_attempt()
            .map(|entry| entry.at)
            .next()
            .map_or(capacity.changed_at, |at| at.max(capacity.changed_at));
        match obstacle {
            Some(obstacle) if self.now() >= since + patience => {
                self.write_off(obstacle);
                Ok(None)
            }
            obstacle => Ok(obstacle
                .map(|why| Blocker::new(Reason::CapacityBusy).about(why).then(Step::GoOn, since + patience))),
        }
    }

    pub(super) fn write_off(&mut self, why: &str) {
        let Some(Capacity { group, raise, lift, .. }) = self.status().capacity.clone() else { return };
        let what = match (raise, lift) {
            (Raise::Confirmed, Lift::None) => "desired capacity stays",
            (Raise::Confirmed, _) => "desired capacity and maximum stay",
            _ => "maximum stays",
        };
        self.note(
            EntryKind::Warning,
            format!("group {group}'s {what} one higher than before, because {why}"),
        );
        self.change_capacity(|capacity| (capacity.raise, capacity.lift) = (Raise::Returned, Lift::None));
    }

    /// Returns what is in the way, if anything is.
    async fn return_raise(
        &mut self,
        turn: &Turn,
        group: &Group,
        capacity: &Capacity,
    ) -> Result<Option<&'static str>> {
        if let Some(heir) = &capacity.handed_to {
            return self.hand_over(turn, heir, capacity).await.map(|()| None);
        }
        let has_left = self.status().outcome.is_some_and(Outcome::left);
        let counted: Vec<_> = group.members.iter().filter(|member| member.lifecycle.is_capacity()).collect();
        let unraised = turn.desired_unraised(group);
        let is_still_raised = capacity.desired_unraised.is_some_and(|before| unraised > before);
        let emptied = turn.emptied_since(self.status().started_at);
        // A scale-in that took the old instance and brought the group back to its size has undone our raise.
        let was_scaled_in = has_left
            && self.status().cause == Some(CauseKind::TerminateHook)
            && capacity.desired_unraised.is_some_and(|before| unraised + emptied <= before);
        if group.desired <= group.min || was_scaled_in {
            self.change_capacity(|capacity| capacity.raise = Raise::Returned);
            return Ok(None);
        }
        if has_left && counted.iter().any(|member| member.id == *self.id()) {
            if !self.is_down() {
                return Ok(Some("the group still counts the instance"));
            }
            return self.shrink(turn, group, Some(self.id().clone())).await.map(|()| None);
        }
        let mut new = self.new_members(group, capacity, true).await?;
        // If the old instance has left, its pods have moved to the replacement.
        let in_use = capacity.replacement.as_ref().filter(|_| has_left);
        let claims = Claims::against(capacity, in_use, &turn.others);
        new.retain(|(id, _)| !claims.is_claimed(id));
        if new.is_empty() && is_still_raised && group.desired as usize <= counted.len() {
            new.extend(self.youngest_unclaimed(turn, group, &claims).await?);
        }
        let has_candidates = !new.is_empty();
        new.retain(|(id, _)| claims.is_free(id));
        // Only we can use an instance that is older than the others' raises, so it goes first.
        let could_serve_another = |id: &InstanceId| {
            let theirs = turn
                .others
                .iter()
                .filter(|other| other.status.is_active())
                .filter_map(|other| other.status.capacity.as_ref());
            theirs.filter(|c| c.raise == Raise::Confirmed).any(|c| !c.known.contains(id))
        };
        new.sort_by_key(|(id, node)| {
            (could_serve_another(id), node.is_some(), capacity.replacement.as_ref() != Some(id))
        });
        let is_shared =
            turn.others.iter().any(|other| other.status.is_active() && other.status.owes_capacity());
        let has_own_spare = is_shared && new.first().is_some_and(|(id, _)| !could_serve_another(id));
        if group.desired as usize > counted.len() && !has_own_spare {
            if self.now() < capacity.changed_at + LAUNCH_SHOWS_WITHIN {
                return Ok(Some("its launch may be under way"));
            }
            return self.shrink(turn, group, None).await.map(|()| None);
        }
        if !has_left && self.status().admitted_for == Some(CauseKind::Surplus) {
            self.write_off("the unused replacement could not be retired");
            return Ok(None);
        }

        let is_waiting = |other: &&Retirement| {
            let waits = other
                .status
                .capacity
                .as_ref()
                .is_some_and(|c| c.raise == Raise::Confirmed && c.replacement.is_none());
            waits
                && other.status.holds_budget()
                && other.status.outcome.is_none()
                && other.status.admitted_for != Some(CauseKind::Surplus)
        };
        let is_busy = |id: &InstanceId| {
            turn.others.iter().any(|other| other.instance == *id && other.status.is_active())
        };
        match new.first() {
            // It may stay after all, or be replaced in its turn.
            None if has_candidates => return Ok(Some("the new instance is on its own way out")),
            // Whoever removed the new instance has shrunk the group by it.
            None => self.change_capacity(|capacity| capacity.raise = Raise::Returned),
            Some((id, _))
                if could_serve_another(id) && new.len() <= turn.others.iter().filter(is_waiting).count() =>
            {
                return Ok(Some("another retirement may need the new instance"));
            }
            Some((id, _)) if id == self.id() => self.become_surplus(),
            Some((id, None)) => {
                for instance in self.engine.cloud.instances(std::slice::from_ref(id)).await? {
                    if self.unproven_node(&instance).await?.is_some() {
                        return Ok(Some("the new instance may be a node that has no spec.providerID"));
                    }
                }
                self.shrink(turn, group, Some(id.clone())).await?;
            }
            Some((id, Some(_))) if is_busy(id) => return Ok(Some("the new instance is still joining")),
            Some((id, Some(_))) => {
                self.change_capacity(|capacity| capacity.handed_to = Some(id.clone()));
                self.commit().await?;
            }
        }
        Ok(None)
    }

    /// Lowers the desired capacity by one: with an instance that has no pods to lose, or with none at all.
    async fn shrink(&mut self, turn: &Turn, group: &Group, by: Option<InstanceId>) -> Result<()> {
        self.change_capacity(|c| {
            (c.raise, c.desired_before, c.handed_to) = (Raise::Returning, group.desired, by.clone())
        });
        let sent = async {
            self.commit().await.map_err(|fault| (fault, false))?;
            turn.lease.write_ahead(&self.record).await.map_err(|fault| (fault, false))?;
            let fresh = self.read_group(&group.name, Members::With).await.map_err(|fault| (fault, false))?;
            turn.lease.check().map_err(|fault| (fault, false))?;
            if !fresh.is_some_and(|fresh| fresh.desired == group.desired && fresh.members == group.members) {
                return Ok(false);
            }
            let cloud = &self.engine.cloud;
            let sent = match &by {
                Some(id) => cloud.terminate_member(id, true).await,
                None => {
                    cloud.resize(&group.name, Resize { desired: Some(group.desired - 1), max: None }).await
                }
            };
            sent.map(|()| true).map_err(|fault| (fault.clone(), fault.kind == ApiErrorKind::Unknown))
        };
        match sent.await {
            Ok(true) => {
                self.confirm_return();
                self.await_new_size(group).await;
                Ok(())
            }
            Err((fault, true)) => Err(fault),
            unsent => {
                self.shrink_failed();
                unsent.map(drop).map_err(|(fault, _)| fault)
            }
        }
    }

    /// The raise stands again, and `desired_before` is once more the size without it.
    fn shrink_failed(&mut self) {
        self.change_capacity(|capacity| {
            (capacity.raise, capacity.handed_to) = (Raise::Confirmed, None);
            capacity.desired_before = capacity.desired_before.saturating_sub(1);
        });
    }

    fn confirm_return(&mut self) {
        let mut message = String::new();
        self.change_capacity(|capacity| {
            capacity.raise = Raise::Returned;
            let by =
                capacity.handed_to.as_ref().map(|id| format!(" by terminating {id}")).unwrap_or_default();
            message = format!("lowered group {} by one again{by}", capacity.group);
        });
        self.note(EntryKind::Undone, message);
    }

    /// Returns what is in the way, if anything is.
    pub(super) async fn lower_maximum(&mut self, turn: &Turn) -> Result<Option<&'static str>> {
        let Some(capacity) = self.status().capacity.clone().filter(|capacity| capacity.lift == Lift::Lifted)
        else {
            return Ok(None);
        };
        let group = self.read_current_group(turn, &capacity.group, Members::Without).await?;
        let Some(group) = group.filter(|group| group.max > capacity.max_unlifted) else {
            if self.now() < capacity.changed_at + READ_LAG {
                return Ok(Some("the lift does not show yet"));
            }
            self.change_capacity(|capacity| capacity.lift = Lift::None);
            return Ok(None);
        };
        if group.desired >= group.max {
            return Ok(Some("the group now uses the room that was added"));
        }
        self.change_capacity(|capacity| (capacity.lift, capacity.max_before) = (Lift::Lowering, group.max));
        let stored = async {
            self.commit().await?;
            turn.lease.write_ahead(&self.record).await?;
            turn.lease.check()
        };
        if let Err(fault) = stored.await {
            self.change_capacity(|capacity| capacity.lift = Lift::Lifted);
            return Err(fault);
        }
        let lowered =
            self.engine.cloud.resize(&group.name, Resize { desired: None, max: Some(group.max - 1) }).await;
        match &lowered {
            Ok(()) => {
                self.change_capacity(|capacity| capacity.lift = Lift::None);
                self.note(
                    EntryKind::Undone,
                    format!("lowered group {}'s maximum to {} again", group.name, group.max - 1),
                );
                self.await_new_size(&group).await;
            }
            Err(fault) if fault.kind != ApiErrorKind::Unknown => {
                self.change_capacity(|capacity| capacity.lift = Lift::Lifted)
            }
            Err(_) => {}
        }
        lowered.map(|()| None)
    }

    /// Settles a shrink or a lowering whose answer was lost. Any change counts as ours, so none is repeated.
    pub(super) fn resolve_return(&mut self, capacity: &Capacity, group: &Group, has_settled: bool) {
        if capacity.raise == Raise::Returning {
            let has_landed = match &capacity.handed_to {
                Some(id) => {
                    !group.members.iter().any(|member| member.id == *id && member.lifecycle.is_capacity())
                }
                None => group.desired != capacity.desired_before,
            };
            if has_landed {
                self.confirm_return();
            } else if has_settled {
                self.shrink_failed();
            }
        } else if group.max != capacity.max_before {
            self.change_capacity(|capacity| capacity.lift = Lift::None);
        } else if has_settled {
            self.change_capacity(|capacity| capacity.lift = Lift::Lifted);
        }
    }
}
