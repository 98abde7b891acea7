use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ObjectName, Owner, Pod, Selector};
use crate::Amount;

/// A controller that keeps pods running, such as a Deployment, a StatefulSet or an operator's resource.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadRef {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    pub api_version: String,
}

impl WorkloadRef {
    /// It has a ReplicaSet for each revision.
    pub fn has_replica_sets(&self) -> bool {
        matches!(self.kind.as_str(), "Deployment" | "Rollout")
    }

    pub fn owns(&self, pod: &Pod) -> bool {
        pod.name.namespace == self.namespace
            && pod.owner.as_ref().is_some_and(|owner| {
                // Records of schema revision 2 name a Rollout's ReplicaSet.
                let replica_set = || pod.revision().map(|hash| format!("{}-{hash}", owner.name));
                (owner.kind == self.kind && owner.name == self.name)
                    || (self.kind == "ReplicaSet" && replica_set().as_ref() == Some(&self.name))
            })
    }
}

impl fmt::Display for WorkloadRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}

/// What a pod was taken from, so that its ReplicaSet would start another while it still serves. It is written on
/// the pod in the patch that removes the hash, and is all that it takes to put the pod back.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Detached {
    pub deployment: String,
    /// Its label [`Detached::HASH_LABEL`].
    pub hash: String,
    pub replica_set_uid: String,
    /// How many of the Deployment's pods were Ready.
    pub ready_before: u32,
}

impl Detached {
    pub const ANNOTATION: &str = "offramp/detached";
    pub const HASH_LABEL: &str = "pod-template-hash";
    /// Argo CD may take a pod that has its tracking label and no owner for one to prune.
    pub const ARGO_ANNOTATIONS: [(&str, &str); 2] = [
        ("argocd.argoproj.io/sync-options", "Prune=false"),
        ("argocd.argoproj.io/compare-options", "IgnoreExtraneous"),
    ];
}

impl fmt::Display for Detached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}/{}", self.deployment, self.hash, self.replica_set_uid, self.ready_before)
    }
}

impl FromStr for Detached {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [deployment, hash, uid, ready] = text.split('/').collect::<Vec<_>>()[..] else { return Err(()) };
        Ok(Self {
            deployment: deployment.into(),
            hash: hash.into(),
            replica_set_uid: uid.into(),
            ready_before: ready.parse().map_err(drop)?,
        })
    }
}

/// A PodDisruptionBudget.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pdb {
    pub name: ObjectName,
    pub version: String,
    /// An absent selector matches no pod; an empty one, every pod in the namespace.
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
    /// It stays closed even with every pod healthy.
    pub fn never_allows(&self) -> bool {
        self.observed
            && self.allowed == 0
            && (self.sync_failure.is_some() || self.desired_healthy >= self.expected)
    }

    /// It covers this pod alone, of an owner whose pods can differ, as a database's primary does.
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
    /// Written together with an extra replica, so that the replica can be taken back after any crash.
    pub const EXTRA_REPLICA_ANNOTATION: &str = "offramp/extra-replica";
}
