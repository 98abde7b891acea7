//! The surge: the one instance by which a retirement has scaled a group or NodePool up, to take over from the old one.

use jiff::{SignedDuration, Timestamp};

use super::{MaxSizeRaise, ZonalLaunch};
use crate::{InstanceId, aws::Group, pool::PoolId, seconds};

/// The time within which a call of unknown outcome shows in the group, if it was applied at all.
pub(crate) const SHOWS_WITHIN: SignedDuration = seconds(45);
/// How much older than its retirement a replacement may seem. EC2 gives whole seconds, by another clock.
pub(crate) const LAUNCH_TIME_ERROR: SignedDuration = seconds(5);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Surge {
    /// The group, or the NodePool of `node_claim`.
    pub group: String,
    /// With a NodeClaim, only `state` and `changed_at` mean anything else.
    pub node_claim: Option<String>,
    pub state: SurgeState,
    /// When any of this last changed.
    pub changed_at: Timestamp,
    /// The desired capacity just before the latest write. It is only compared, and never written back.
    pub desired_before: u32,
    /// The desired capacity without any surge, when this one began. If that has fallen, someone else has scaled in.
    pub desired_without_surges: Option<u32>,
    /// Members that were there before, and so are no replacement.
    pub earlier_members: Vec<InstanceId>,
    pub max_size: MaxSize,
    pub zonal_launch: Option<ZonalLaunch>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum SurgeState {
    /// Only `MaxSize` has been raised, since `LaunchInstances` cannot do that itself.
    RoomMade,
    /// The scale-up may have been sent, and its outcome is unknown.
    Requested,
    /// Someone else resized the group while the outcome was unknown, so nothing is scaled down for this surge.
    Unconfirmed {
        replacement: Option<Replacement>,
    },
    Launching,
    Ready(Replacement),
    /// An unused replacement is getting a retirement of its own, which takes the surge over.
    Transferring {
        to: InstanceId,
        replacement: Option<Replacement>,
    },
    /// A scale-down may have been sent, and its outcome is unknown. `by` is the instance that it terminates.
    Releasing {
        by: Option<InstanceId>,
        replacement: Option<Replacement>,
    },
    Released {
        by: Option<InstanceId>,
        replacement: Option<Replacement>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Replacement {
    pub instance: InstanceId,
    pub node: String,
}

/// What has been done to the group's `MaxSize`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct MaxSize {
    pub state: MaxSizeRaise,
    /// Its value without any surge, below which it is never lowered.
    pub original: u32,
    /// Its value just before the latest write.
    pub before: u32,
}

impl SurgeState {
    pub fn standing(replacement: Option<Replacement>) -> Self {
        replacement.map_or(Self::Launching, Self::Ready)
    }
}

impl Surge {
    /// Returns the intent to create a NodeClaim.
    pub fn of_node_claim(pool: &str, name: &str, now: Timestamp) -> Self {
        Self {
            group: pool.to_owned(),
            node_claim: Some(name.to_owned()),
            state: SurgeState::Requested,
            changed_at: now,
            desired_before: 0,
            desired_without_surges: None,
            earlier_members: Vec::new(),
            max_size: MaxSize { state: MaxSizeRaise::None, original: 0, before: 0 },
            zonal_launch: None,
        }
    }

    pub fn pool(&self) -> PoolId<'_> {
        if self.node_claim.is_some() {
            PoolId::of_node_pool(&self.group)
        } else {
            PoolId::of_group(&self.group)
        }
    }

    pub fn replacement(&self) -> Option<&Replacement> {
        match &self.state {
            SurgeState::RoomMade | SurgeState::Requested | SurgeState::Launching => None,
            SurgeState::Ready(replacement) => Some(replacement),
            SurgeState::Unconfirmed { replacement }
            | SurgeState::Transferring { replacement, .. }
            | SurgeState::Releasing { replacement, .. }
            | SurgeState::Released { replacement, .. } => replacement.as_ref(),
        }
    }

    pub fn set_replacement(&mut self, new: Option<Replacement>) {
        match &mut self.state {
            SurgeState::RoomMade | SurgeState::Requested => {}
            SurgeState::Launching | SurgeState::Ready(_) => self.state = SurgeState::standing(new),
            SurgeState::Unconfirmed { replacement }
            | SurgeState::Transferring { replacement, .. }
            | SurgeState::Releasing { replacement, .. }
            | SurgeState::Released { replacement, .. } => *replacement = new,
        }
    }

    /// Returns the instance whose termination releases the surge, if not the one that was to be replaced.
    pub fn released_by(&self) -> Option<&InstanceId> {
        match &self.state {
            SurgeState::Transferring { to, .. } => Some(to),
            SurgeState::Releasing { by, .. } | SurgeState::Released { by, .. } => by.as_ref(),
            _ => None,
        }
    }

    /// Whether the group is known to be one instance larger.
    pub fn is_standing(&self) -> bool {
        self.is_usable() || matches!(self.state, SurgeState::Transferring { .. })
    }

    /// Whether the old instance may be terminated with a decrement that releases this surge.
    pub fn is_usable(&self) -> bool {
        matches!(self.state, SurgeState::Launching | SurgeState::Ready(_))
    }

    /// Whether `MaxSize` is raised, and nothing has been launched into the room.
    pub fn has_unused_room(&self) -> bool {
        self.state == SurgeState::RoomMade && self.max_size.state == MaxSizeRaise::Raised
    }

    pub fn is_released(&self) -> bool {
        matches!(self.state, SurgeState::Released { .. })
    }

    /// Whether the group's desired capacity or `MaxSize` is still raised, or may be.
    pub fn is_outstanding(&self) -> bool {
        !matches!(
            self.state,
            SurgeState::RoomMade | SurgeState::Released { .. } | SurgeState::Unconfirmed { .. }
        ) || self.max_size.state != MaxSizeRaise::None
    }

    /// Whether a write was sent whose outcome only the group's size can tell. No other may change that size yet.
    pub fn has_unknown_write(&self) -> bool {
        (matches!(self.state, SurgeState::Requested | SurgeState::Releasing { .. })
            && self.node_claim.is_none())
            || self.max_size.state == MaxSizeRaise::Lowering
    }

    /// Whether the scale-up also raises `MaxSize`, because the group had no room. Valid while it is `Requested`.
    pub fn raises_max_size(&self) -> bool {
        self.desired_before >= self.max_size.before
    }

    /// Whether the group has the size that the scale-up asked for.
    pub fn shows_in(&self, group: &Group) -> bool {
        self.desired_before.saturating_add(1)
            == if self.raises_max_size() { group.max } else { group.desired }
    }

    /// Records that the scale-up was applied.
    pub fn confirm(&mut self) {
        let only_made_room = self.zonal_launch.as_ref().is_some_and(|launch| launch.client_token.is_none());
        self.state = if only_made_room { SurgeState::RoomMade } else { SurgeState::Launching };
        if self.raises_max_size() {
            self.max_size.state = MaxSizeRaise::Raised;
        }
    }

    /// Returns the instance that `LaunchInstances` launched.
    pub fn launched(&self) -> Option<&InstanceId> {
        self.zonal_launch.as_ref()?.instance.as_ref()
    }

    /// Records that the scale-down is done, or is not needed.
    pub fn release(&mut self) {
        self.state = SurgeState::Released {
            by: self.released_by().cloned(),
            replacement: self.replacement().cloned(),
        };
    }

    /// Records that nothing more is to be undone, `MaxSize` included.
    pub fn close(&mut self) {
        self.release();
        self.max_size.state = MaxSizeRaise::None;
    }

    /// Goes back to `Launching` or `Ready`, after a transfer or a scale-down that did not happen.
    pub fn stand_again(&mut self) {
        self.state = SurgeState::standing(self.replacement().cloned());
    }
}
