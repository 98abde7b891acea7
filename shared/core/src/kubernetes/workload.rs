use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
    /// Whether it has a ReplicaSet for each revision.
    pub fn has_replica_sets(&self) -> bool {
        matches!(self.kind.as_str(), "Deployment" | "Rollout")
    }
}

impl fmt::Display for WorkloadRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}

/// The ReplicaSet from which a pod was detached, so that another would start while it still serves. It is written on
/// the pod in the patch that removes the hash, and holds all that is needed to put the pod back.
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
    /// The annotations that keep Argo CD from pruning a pod that has its tracking label and no owner.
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
