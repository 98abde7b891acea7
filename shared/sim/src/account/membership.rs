//! An instance's place in its group, and the lifecycle actions that hold it.

use offramp_core::{
    InstanceId, Timestamp,
    aws::{HookResult, LaunchSource, notice::Destination},
};
use offramp_engine::HookCall;

use super::Hook;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Pending,
    LaunchWait,
    InService,
    Standby,
    /// Leaving the group's load balancers, which comes before the hooks.
    Leaving(Destination),
    LeaveWait(Destination),
    Proceeding(Destination),
    Retained,
    Warmed,
}

#[derive(Debug, Clone)]
pub struct Membership {
    pub group: String,
    pub stage: Stage,
    pub protected: bool,
    pub launch: Option<LaunchSource>,
    /// The lifecycle actions that hold it.
    pub actions: Vec<Action>,
    /// The group is launching a replacement, and then terminates this instance.
    pub superseded: bool,
    pub(super) from_warm_pool: bool,
}

/// One hook, holding one instance.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Action {
    pub instance: InstanceId,
    pub group: String,
    pub hook: Hook,
    pub token: String,
    pub destination: Destination,
    pub started_at: Timestamp,
    pub heartbeats: Vec<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Answered(HookResult, Timestamp),
    TimedOut(Timestamp),
    /// Ended by another hook's ABANDON, or because the instance was told to leave.
    CutShort(Timestamp),
}

impl Action {
    pub fn expires_at(&self) -> Timestamp {
        let renewed = self.heartbeats.last().copied().unwrap_or(self.started_at);
        (renewed + self.hook.heartbeat_timeout).min(self.started_at + self.hook.global_timeout())
    }

    pub fn is_named_by(&self, call: &HookCall) -> bool {
        self.group == call.group
            && self.hook.name == call.name
            && call.token.as_ref().map_or(self.instance == call.instance, |token| *token == self.token)
    }
}

impl Stage {
    pub fn word(self) -> &'static str {
        match self {
            Self::Pending => "Pending",
            Self::LaunchWait => "Pending:Wait",
            Self::InService => "InService",
            Self::Standby => "Standby",
            Self::Leaving(Destination::Ec2) => "Terminating",
            Self::LeaveWait(Destination::Ec2) => "Terminating:Wait",
            Self::Proceeding(Destination::Ec2) => "Terminating:Proceed",
            Self::Leaving(Destination::WarmPool) => "Warmed:Pending",
            Self::LeaveWait(Destination::WarmPool) => "Warmed:Pending:Wait",
            Self::Proceeding(Destination::WarmPool) => "Warmed:Pending:Proceed",
            Self::Leaving(Destination::Group) => "ReplacingRootVolume",
            Self::LeaveWait(Destination::Group) => "ReplacingRootVolume:Wait",
            Self::Proceeding(Destination::Group) => "ReplacingRootVolume:Proceed",
            Self::Retained => "Terminating:Retained",
            Self::Warmed => "Warmed:Stopped",
        }
    }

    /// Whether a member in this state counts toward the desired capacity.
    pub fn is_capacity(self) -> bool {
        match self {
            Self::Pending | Self::LaunchWait | Self::InService => true,
            Self::Leaving(to) | Self::LeaveWait(to) | Self::Proceeding(to) => to == Destination::Group,
            Self::Standby | Self::Retained | Self::Warmed => false,
        }
    }
}
