//! What Offramp knows and decides. Nothing here does I/O, reads a clock or uses an SDK.

pub mod account;
pub mod annotations;
pub mod blocker;
pub mod diagnosis;
pub mod drain;
pub mod error;
pub mod events;
pub mod fleet;
pub mod gate;
pub mod hook;
pub mod intake;
pub mod node_changes;
pub mod notice;
pub mod notification;
pub mod objects;
pub mod ownership;
pub mod pause;
pub mod policy;
pub mod pool;
pub mod rbac;
pub mod record;
pub mod repair;
pub mod replicas;
pub mod retire;
pub mod roll;
pub mod room;
pub mod summary;
pub mod text;
pub mod traffic;
pub mod wake;
pub mod zones;

mod instance_id;
mod time;

pub use instance_id::{InstanceId, InvalidInstanceId};
pub use jiff::{SignedDuration, Timestamp};
pub use time::{Period, minutes, seconds};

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
