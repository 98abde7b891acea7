//! Kubernetes objects, reduced to the fields that Offramp uses.

pub mod annotations;
pub mod json;
pub mod node_changes;
pub mod rbac;
pub mod room;

mod karpenter;
mod neighbours;
mod node;
mod owner_spec;
mod pdb;
mod pod;
mod pod_index;
mod selector;
mod topology;
mod volume;
mod workload;

use std::fmt;

pub use karpenter::{
    ClaimRequirement, ClaimTemplate, KARPENTER_POOL, NodeClaim, NodeClaimSpec, NodeClass, NodeClassRef,
    NodePool, POOL_HASH, PoolBudget,
};
pub use neighbours::{Neighbours, PodsInDomain};
pub use node::{NODE_GROUP_LABEL, Node, NodeCondition, Taint, ZONE_LABEL, live_nodes};
pub use owner_spec::{OwnerSpec, UpdateStrategy};
pub use pdb::{Deployment, Pdb};
pub use pod::{
    ACTION_ANNOTATION, IGNORE_PDB_ANNOTATION, Owner, Placement, Pod, PodBrief, PodPhase, Toleration,
};
pub use pod_index::PodIndex;
use schemars::JsonSchema;
pub use selector::{Operator, Requirement, Selector};
use serde::{Deserialize, Serialize};
pub use topology::Topology;
pub use volume::{Host, Volume};
pub use workload::{Detached, WorkloadRef};

use crate::Timestamp;

/// The name of a namespaced object.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ObjectName {
    pub namespace: String,
    pub name: String,
}

impl ObjectName {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// Amounts by resource name, in thousandths of the resource's unit.
pub type Resources = std::collections::BTreeMap<String, i64>;

/// The API server's answer to an eviction.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Eviction {
    Accepted,
    /// 404, or another pod has its name.
    Gone,
    Refused(Refusal),
}

/// Why the API server did not take an eviction.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    /// 429 with the cause `DisruptionBudget`.
    Pdb,
    /// 500: more than one PDB selects the pod.
    SeveralPdbs,
    /// Any other 429: the request was not looked at.
    Throttled { retry_after: Option<crate::SignedDuration> },
    /// 403 with the cause `NamespaceTerminating`.
    NamespaceTerminating,
    /// 403 from RBAC.
    Forbidden(String),
    /// An admission webhook said no or failed, with any status.
    Webhook(String),
    /// No answer came within the call's time limit, as when an admission webhook hangs.
    Unanswered,
    /// Any other failure.
    Failed(String),
}

/// A Lease in Offramp's namespace, with room for a note from its last holder.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Lease {
    pub name: String,
    /// Its `resourceVersion`. Absent until it is first stored.
    pub version: Option<String>,
    pub holder: Option<String>,
    /// `renewTime` plus `leaseDurationSeconds`.
    pub until: Option<Timestamp>,
    /// The annotation `offramp/note`.
    pub note: Option<String>,
    /// The annotation `offramp/surges`.
    pub surges: Option<String>,
}

/// A Kubernetes Event.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub about: Subject,
    /// The part of the Event's name that tells it from others about the same object, so that writing it twice has no
    /// effect. It has only lower-case letters, digits and dashes.
    pub key: String,
    pub warning: bool,
    pub reason: String,
    pub message: String,
    pub at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Subject {
    Node { name: String, uid: String },
    Pod { name: ObjectName, uid: String },
}
