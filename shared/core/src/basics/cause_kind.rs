//! The reasons for which an instance leaves.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

/// Listed from the most pressing to the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[derive(Display, VariantArray)]
pub enum CauseKind {
    #[strum(to_string = "spot interruption")]
    Spot,
    #[strum(to_string = "capacity reservation interruption")]
    CapacityReservation,
    #[strum(to_string = "scale-in or instance refresh")]
    TerminateHook,
    #[strum(to_string = "instance stop or termination")]
    InstanceDown,
    #[strum(to_string = "unused replacement")]
    Surplus,
    #[strum(to_string = "repair")]
    Repair,
    #[strum(to_string = "manual request")]
    Manual,
    #[strum(to_string = "AWS Health notice")]
    Health,
    #[strum(to_string = "rebalance recommendation")]
    Rebalance,
    #[strum(to_string = "roll")]
    Roll,
    #[strum(to_string = "empty node")]
    Empty,
    #[strum(to_string = "instance launch")]
    LaunchHook,
    #[strum(to_string = "someone else's drain")]
    OtherDrain,
}

impl CauseKind {
    /// Whether the cause waits in the queue for a sweep to admit it.
    pub fn queues(self) -> bool {
        self.is_voluntary() || self == Self::OtherDrain
    }

    /// Whether the instance goes down whatever Offramp does.
    pub fn is_involuntary(self) -> bool {
        self <= Self::InstanceDown
    }

    /// Whether AWS takes the instance at a deadline that no hook can extend.
    pub fn is_interruption(self) -> bool {
        matches!(self, Self::Spot | Self::CapacityReservation)
    }

    /// Whether Offramp chose it, and so may wait or back out. False for a launch hook and for another party's drain.
    pub fn is_voluntary(self) -> bool {
        (Self::Surplus..=Self::Empty).contains(&self)
    }

    /// Returns the causes that a window, a gate or a Pause can hold: every voluntary one but `Surplus`.
    pub fn holdable() -> impl Iterator<Item = Self> {
        Self::VARIANTS.iter().copied().filter(|kind| kind.is_voluntary() && *kind != Self::Surplus)
    }
}
