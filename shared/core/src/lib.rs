//! What Offramp knows and decides. Nothing here does I/O, reads a clock or uses an SDK.
//!
//! Each folder is a layer, and uses only those above it in this list:
//!
//! | Layer | Holds |
//! |---|---|
//! | `basics` | Ids, durations, amounts, errors and the kinds of cause |
//! | [`kubernetes`] | Nodes, pods, volumes and their owners, and Offramp's marks on them |
//! | [`aws`] | Instances, groups, hooks and notices |
//! | [`pool`] | What differs between plain groups, managed node groups and NodePools |
//! | [`policy`] | What people set: the RetirementPolicy, its gates, and Pauses |
//! | [`record`] | The Retirement, with its causes, blockers and timeline |
//! | [`drain`] | Which pod goes when |
//! | [`roll`] | The Roll |
//! | [`fleet`] | The planner of a sweep |
//! | [`retire`] | The planner of one retirement |

pub mod aws;
mod basics;
pub mod drain;
pub mod fleet;
pub mod kubernetes;
pub mod policy;
pub mod pool;
pub mod record;
pub mod retire;
pub mod roll;

pub use basics::{
    amount::Amount,
    cause_kind::CauseKind,
    error,
    instance_id::{InstanceId, InvalidInstanceId},
    text,
    time::{Period, minutes, seconds},
};
pub use jiff::{SignedDuration, Timestamp};

/// Labels, annotations or tags.
pub type Labels = std::collections::BTreeMap<String, String>;

/// The API group of the custom resources.
pub const API_GROUP: &str = "offramp.internal";
/// Counts the releases that have added fields or enum values to the resources. Each definition lists it as a
/// category, which API discovery shows to any caller.
pub const SCHEMA_REVISION: u32 = 3;
pub const SCHEMA_CATEGORY: &str = "offramp-schema-";
/// The version of the custom resources.
pub const API_VERSION: &str = "v1";
/// The namespace that holds the Leases.
pub const NAMESPACE: &str = "offramp";
