//! What the functions may do in the cluster. The manifest grants this list, and the preflight checks it.

use crate::API_GROUP;

/// The Kubernetes group that the functions' access entry names.
pub const GROUP: &str = "offramp";
/// The verbs that change nothing, and all that shadow mode has.
pub const READ: &[&str] = &["get", "list", "watch"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grant {
    pub api_group: &'static str,
    /// The resource, with its subresource if any: `pods/eviction`.
    pub resource: &'static str,
    pub verbs: &'static [&'static str],
}

pub const fn grant(api_group: &'static str, resource: &'static str, verbs: &'static [&'static str]) -> Grant {
    Grant { api_group, resource, verbs }
}

pub const CLUSTER_WIDE: &[Grant] = &[
    grant("", "nodes", &["get", "list", "patch", "delete"]),
    grant("", "pods", &["list", "watch", "delete"]),
    grant("", "pods/eviction", &["create"]),
    grant("", "events", &["create"]),
    grant("", "persistentvolumeclaims", &["get"]),
    grant("", "persistentvolumes", &["get", "list"]),
    grant("*", "*/scale", &["get"]),
    grant("policy", "poddisruptionbudgets", &["list", "watch"]),
    grant("storage.k8s.io", "volumeattachments", &["list"]),
    grant("karpenter.sh", "nodepools", &["list"]),
    grant(API_GROUP, "retirementpolicies", &["get"]),
    grant(API_GROUP, "retirements", &["get", "list", "create", "delete"]),
    grant(API_GROUP, "retirements/status", &["update"]),
    grant(API_GROUP, "pastretirements", &["create", "deletecollection"]),
    grant(API_GROUP, "pauses", &["list"]),
    grant(API_GROUP, "rolls", &["list", "create", "delete"]),
    grant(API_GROUP, "rolls/status", &["update"]),
];

/// The cluster-wide grants to read pods' owners whole. Without these a drain knows only their sizes.
pub const OWNERS: &[Grant] = &[
    grant("apps", "deployments", &["get"]),
    grant("apps", "replicasets", &["get"]),
    grant("apps", "statefulsets", &["get"]),
    grant("batch", "jobs", &["get"]),
    grant("argoproj.io", "rollouts", &["get"]),
    grant("apps.kruise.io", "clonesets", &["get"]),
    grant("apps.kruise.io", "statefulsets", &["get"]),
    grant("core.strimzi.io", "strimzipodsets", &["get"]),
];

/// The grants in Offramp's own namespace.
pub const IN_NAMESPACE: &[Grant] = &[grant("coordination.k8s.io", "leases", &["get", "create", "patch"])];

/// The grants that only `remedies.extraReplica` needs.
pub const EXTRA_REPLICA: &[Grant] =
    &[grant("apps", "deployments", &["patch"]), grant("autoscaling", "horizontalpodautoscalers", &["list"])];

/// The grants for starting a Deployment's new pod before the old one stops.
pub const START_NEW_FIRST: &[Grant] = &[grant("", "pods", &["patch"])];

/// The grants for rolling a Karpenter NodePool, and for getting a replacement from one before a drain.
pub const NODE_POOLS: &[Grant] = &[
    grant("karpenter.sh", "nodeclaims", &["get", "list", "create", "delete"]),
    grant("karpenter.k8s.aws", "ec2nodeclasses", &["get"]),
];
