//! Notices: parsed events, each about one instance.

mod parse;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    InstanceId,
    aws::{InstanceState, Transition},
};
pub use parse::{Malformed, Parsed, parse};

/// A parsed event about one instance. Wake-ups carry notices whole, so this is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Notice {
    pub instance: InstanceId,
    /// When the event happened, which may be hours before it arrives.
    pub at: Timestamp,
    #[serde(flatten)]
    pub kind: NoticeKind,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all_fields = "camelCase")]
pub enum NoticeKind {
    /// A Spot interruption. Its deadline is two minutes after the event, or at once for hibernation.
    Spot {
        deadline: Timestamp,
    },
    CapacityReservation {
        deadline: Timestamp,
    },
    Rebalance,
    /// A change to stopping, stopped, shutting-down or terminated.
    StateChange {
        state: InstanceState,
    },
    Health {
        /// The event's ARN, which its pages and updates share.
        event: String,
        /// Such as `AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED`.
        code: String,
        /// When the maintenance window opens.
        starts_at: Option<Timestamp>,
        /// The event is closed, or this instance's part in it is resolved.
        closed: bool,
    },
    Hook(HookNotice),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HookNotice {
    pub transition: Transition,
    pub group: String,
    pub name: String,
    /// The lifecycle action's token. Absent if the event was lost and a sweep found the instance waiting.
    pub token: Option<String>,
    pub destination: Destination,
}

/// Where an instance goes after its hook. Older events name none: a launch then goes to the group, a
/// termination to EC2.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Destination {
    /// It is terminated.
    Ec2,
    /// It enters service, or returns to it after a root volume swap.
    Group,
    WarmPool,
}
