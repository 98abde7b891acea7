//! Raising a group's capacity by one, exactly once.
//!
//! Auto Scaling has no compare-and-swap and no idempotency token. So under the fleet Lease the intent is
//! stored, the group is read afresh and one write is sent. If its answer is lost, the group's size tells
//! whether it landed, and no other retirement changes that size until it has.

use jiff::SignedDuration;
use offramp_core::{
    blocker::{Blocker, Reason},
    policy::Rules,
    record::{Capacity, EntryKind, Lift, Phase, Raise},
    seconds,
};

use super::{Pass, Wait, turn::Turn};
use crate::{ApiErrorKind, Members, Resize, Result};

/// A call whose answer was lost has landed, and shows, within this time or never.
pub(super) const SETTLES_WITHIN: SignedDuration = seconds(45);

impl Pass<'_> {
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
            Some(capacity) if capacity.raise == Raise::Intended => Ok(Some(self.wait_for_lost_answer())),
            Some(capacity) => self.await_replacement(&capacity, rules).await,
        }
    }

    async fn raise(&mut self, turn: &Turn, name: &str) -> Result<Wait> {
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
        let lifted = turn.debtors().map(|(_, debt)| debt).filter(|other| other.lift != Lift::None);
        self.status_mut().capacity = Some(Capacity {
            group: group.name.clone(),
            raise: Raise::Intended,
            changed_at: self.now(),
            desired_before: group.desired,
            desired_unraised: Some(turn.desired_unraised(&group) + turn.raises_undone(&group)),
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
            turn.lease.write_ahead(&self.record).await?;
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
            Err(fault) if fault.kind == ApiErrorKind::Unknown => Err(fault),
            Err(fault) => {
                self.status_mut().capacity = None;
                match fault.kind {
                    ApiErrorKind::Refused => {
                        let fix = if needs_lift {
                            "; give the group a maximum above its desired capacity"
                        } else {
                            ""
                        };
                        Ok(self.give_up(&format!("the group's capacity could not be raised: {fault}{fix}")))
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

    pub(super) fn wait_for_lost_answer(&mut self) -> Wait {
        self.wait_for_in(Blocker::new(Reason::CapacityBusy).about("a call's answer was lost"), seconds(5))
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
}
