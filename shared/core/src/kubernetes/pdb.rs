//! PodDisruptionBudgets, and the Deployments whose evictions they can block.

use super::{ObjectName, Owner, Pod, Selector};
use crate::Amount;

/// A PodDisruptionBudget.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pdb {
    pub name: ObjectName,
    pub version: String,
    /// Its selector. An absent one matches no pod; an empty one, every pod in the namespace.
    pub selector: Option<Selector>,
    pub min_available: Option<Amount>,
    pub max_unavailable: Option<Amount>,
    /// `unhealthyPodEvictionPolicy: AlwaysAllow`.
    pub always_allows_unready: bool,
    /// Its status describes its current spec (`observedGeneration`).
    pub observed: bool,
    pub expected: u32,
    pub healthy: u32,
    pub desired_healthy: u32,
    pub allowed: u32,
    /// Why its controller cannot count its pods. It then allows nothing, and the counts are out of date.
    pub sync_failure: Option<String>,
    /// The resource whose controller made it, and would undo an edit.
    pub owner: Option<Owner>,
}

impl Pdb {
    /// Whether it allows no disruption even with every pod healthy.
    pub fn never_allows(&self) -> bool {
        self.observed
            && self.allowed == 0
            && (self.sync_failure.is_some() || self.desired_healthy >= self.expected)
    }

    /// Whether it covers this pod alone, and the pod may have a role of its own, as a database's primary does.
    pub fn pins_a_role(&self, pod: &Pod) -> bool {
        self.expected == 1 && pod.owner.is_some() && pod.deployment().is_none()
    }

    pub fn covers(&self, pod: &Pod) -> bool {
        self.name.namespace == pod.name.namespace
            && self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Deployment {
    pub name: ObjectName,
    pub version: String,
    pub replicas: u32,
    /// Its strategy is `Recreate`, so two copies must not run.
    pub recreate: bool,
    /// It is paused, or some replica is not of the current revision.
    pub rolling_out: bool,
    /// The annotation [`Deployment::EXTRA_REPLICA_ANNOTATION`].
    pub extra_replica_note: Option<String>,
}

impl Deployment {
    /// The annotation that is written with an extra replica, so that the replica can be removed after any crash.
    pub const EXTRA_REPLICA_ANNOTATION: &str = "offramp/extra-replica";
}
