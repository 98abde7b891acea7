//! The calls that must not be sent twice, and what becomes of one.

use crate::{
    InstanceId,
    aws::{Group, HookCall, HookResult, Launch, Members, Resize},
    error::ApiError,
    kubernetes::Deployment,
    pool::Departure,
};

/// A call that must not be sent twice. Each `group` is as it was read when the call was decided on.
#[derive(Debug, Clone, PartialEq)]
pub enum Call {
    ScaleUp {
        group: Group,
        size: Resize,
    },
    /// `LaunchInstances`, which raises the desired capacity.
    Launch {
        group: Group,
        zone: String,
        client_token: String,
    },
    /// Lowers the desired capacity by terminating `by`. Without one, the group wants more instances than it has.
    ScaleDown {
        group: Group,
        size: Resize,
        by: Option<InstanceId>,
    },
    LowerMaxSize {
        group: Group,
        size: Resize,
    },
    /// A repeat would do no harm, but the claim must be on record before it exists.
    CreateNodeClaim {
        manifest: serde_json::Value,
    },
    Terminate(Departure),
    /// Terminates this instance and `others`, and lowers the group by as many.
    TerminateBatch {
        group: String,
        others: Vec<InstanceId>,
    },
    Reboot,
    AddReplica {
        deployment: Deployment,
        replicas: u32,
        note: String,
        /// It is noted on the fleet Lease first. An involuntary drain goes on if that fails.
        needs_backup: bool,
    },
    CompleteHook {
        hook: HookCall,
        result: HookResult,
        why: String,
        is_repeat: bool,
    },
}

impl Call {
    pub fn store(&self) -> Store {
        match self {
            Self::CompleteHook { .. } => Store::BestEffort,
            Self::ScaleUp { .. }
            | Self::Launch { .. }
            | Self::CreateNodeClaim { .. }
            | Self::ScaleDown { .. }
            | Self::LowerMaxSize { .. } => Store::Required,
            Self::Terminate(_) | Self::TerminateBatch { .. } | Self::Reboot | Self::AddReplica { .. } => {
                Store::Always
            }
        }
    }

    /// Returns the group that is to be read again between storing the intent and sending the call.
    pub fn group_to_read_again(&self) -> Option<(&str, Members)> {
        match self {
            Self::ScaleUp { group, .. } | Self::Launch { group, .. } => Some((&group.name, Members::Without)),
            Self::ScaleDown { group, .. } => Some((&group.name, Members::With)),
            _ => None,
        }
    }

    /// Whether both are one and the same try, planned at different times.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::CompleteHook { hook, .. }, Self::CompleteHook { hook: other, .. }) => hook == other,
            _ => self == other,
        }
    }

    /// Whether the call is still right for the group as it is now.
    pub fn fits(&self, fresh: &Group) -> bool {
        match self {
            Self::ScaleUp { group, .. } | Self::Launch { group, .. } => {
                (fresh.desired, fresh.max) == (group.desired, group.max)
            }
            Self::ScaleDown { group, .. } => fresh.desired == group.desired && fresh.members == group.members,
            _ => true,
        }
    }
}

/// What became of a [`Call`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Sent {
    Applied,
    Answered(Launch),
    /// The lifecycle action was no longer waiting.
    TooLate,
    /// The group changed before the call was sent.
    Outdated,
    /// The intent could not be stored, or a check before the call failed.
    NotSent(ApiError),
    Rejected(ApiError),
    /// It may have been applied. The intent stays, and later reads resolve it.
    Unknown(ApiError),
}

impl Sent {
    pub fn error(&self) -> Option<&ApiError> {
        match self {
            Self::Applied | Self::Answered(_) | Self::TooLate | Self::Outdated => None,
            Self::NotSent(error) | Self::Rejected(error) | Self::Unknown(error) => Some(error),
        }
    }
}

/// How strictly the record must be stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Store {
    /// Involuntary work goes on without a record, so only a conflict is an error.
    BestEffort,
    Required,
    /// Writes even if nothing has changed: a conflict reveals a cancellation or a new cause since the last read.
    Always,
}
