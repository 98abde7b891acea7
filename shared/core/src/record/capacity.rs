//! What a retirement's status says of its group's capacity.

use jiff::Timestamp;

use super::{MaxSizeRaise, Record, Status, Surge, SurgeState};
use crate::{
    CauseKind,
    pool::{PoolId, PoolRef},
};

impl Record {
    /// Returns what bears on this pool's size, or `None` if nothing does. A move has a part in two pools.
    pub fn as_seen_from(mut self, pool: &PoolId<'_>) -> Option<Self> {
        let status = &mut self.status;
        let is_member = status.pool().as_ref() == Some(pool);
        status.surge.take_if(|surge| surge.pool() != *pool);
        status.termination.take_if(|_| !is_member);
        (is_member || status.surge.is_some()).then_some(self)
    }
}

impl Status {
    /// Returns the other pool that the replacement is to come from, if a Roll moves the node.
    pub(crate) fn move_to(&self) -> Option<PoolId<'_>> {
        Some(self.admitting_roll()?.to.as_ref()?.id())
    }

    /// Whether its surge is in another pool than its instance.
    pub(crate) fn is_move(&self) -> bool {
        self.surge.as_ref().is_some_and(|surge| self.pool().is_some_and(|own| own != surge.pool()))
    }

    /// Returns the pool whose image has failed, if one has.
    pub(crate) fn failed_pool(&self) -> Option<PoolId<'_>> {
        self.failed_image.as_ref()?.pool.as_ref().map(PoolRef::id).or(self.pool())
    }

    pub(crate) fn change_surge(&mut self, now: Timestamp, change: impl FnOnce(&mut Surge)) {
        if let Some(surge) = &mut self.surge {
            change(surge);
            surge.changed_at = now;
        }
    }

    /// Records that the scale-up was not applied. A raised `MaxSize` stays on record, to be used or lowered again.
    pub(crate) fn forget_scale_up(&mut self, now: Timestamp) {
        self.surge.take_if(|surge| surge.max_size.state == MaxSizeRaise::None);
        self.change_surge(now, |surge| (surge.state, surge.zonal_launch) = (SurgeState::RoomMade, None));
    }

    /// Returns the surge by which the group is still larger, or may be, because of this record.
    pub(crate) fn outstanding_surge(&self) -> Option<&Surge> {
        self.surge.as_ref().filter(|surge| {
            surge.is_outstanding() && (!self.is_finished() || self.is_still_unused_replacement())
        })
    }

    pub(crate) fn has_usable_surge(&self) -> bool {
        self.surge.as_ref().is_some_and(Surge::is_usable)
    }

    pub(crate) fn awaits_replacement(&self) -> bool {
        self.surge.as_ref().is_some_and(|surge| surge.is_standing() && surge.replacement().is_none())
            && self.is_under_way()
            && self.outcome().is_none()
            && !self.returns_replacement()
    }

    /// Whether the attempt has ended with a `Surplus` cause still standing. The surge is then kept for the next one.
    pub(crate) fn is_still_unused_replacement(&self) -> bool {
        self.standing_causes().any(|cause| cause.kind == CauseKind::Surplus)
    }

    /// Whether one of its writes to the group has an unknown outcome, which another retirement's write would hide.
    pub fn has_unknown_resize(&self) -> bool {
        let may_have_scaled_down =
            self.termination.as_ref().is_some_and(|call| call.decrement && !call.confirmed);
        self.is_active()
            && (may_have_scaled_down || self.surge.as_ref().is_some_and(Surge::has_unknown_write))
    }
}
