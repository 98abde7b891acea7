//! Karpenter's NodePools, NodeClaims and node classes.

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Node, Resources};
use crate::{InstanceId, Labels};

/// The key of the node label, and of the instance tag, that names a Karpenter NodePool.
pub const KARPENTER_POOL: &str = "karpenter.sh/nodepool";
/// The annotation of a NodePool and its NodeClaims that changes with the pool's template.
pub const POOL_HASH: &str = "karpenter.sh/nodepool-hash";
const POOL_HASH_VERSION: &str = "karpenter.sh/nodepool-hash-version";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodePool {
    pub name: String,
    pub uid: String,
    pub budgets: Vec<PoolBudget>,
    /// The fixed number of nodes that a static pool keeps, whatever the pods need.
    pub replicas: Option<u32>,
    /// For each of its `limits`, how much is left.
    pub headroom: Resources,
    /// The annotation [`POOL_HASH`], and the one with its version.
    pub hashes: Labels,
    pub template: ClaimTemplate,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PoolBudget {
    /// A count or a percentage, as written.
    pub nodes: String,
    /// The reasons that it applies to, such as `Empty`, `Drifted` or `Unhealthy`. None means all.
    pub reasons: Vec<String>,
    /// A cron line in UTC. With `duration`, it says when the budget applies.
    pub schedule: Option<String>,
    pub duration: Option<SignedDuration>,
}

/// A NodePool's `spec.template`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClaimTemplate {
    pub labels: Labels,
    pub annotations: Labels,
    pub spec: NodeClaimSpec,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct NodeClaimSpec {
    pub node_class_ref: NodeClassRef,
    pub requirements: Vec<ClaimRequirement>,
    /// The taints, `expireAfter` and whatever else a release of Karpenter has. They are copied as they are.
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeClassRef {
    pub group: String,
    pub kind: String,
    pub name: String,
}

/// A requirement without its `minValues`, which is about the choice that a whole pool offers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClaimRequirement {
    pub key: String,
    pub operator: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeClaim {
    pub name: String,
    pub uid: String,
    pub pool: Option<String>,
    pub deleting: bool,
    pub instance: Option<InstanceId>,
    /// Its Node's name, once that has registered.
    pub node: Option<String>,
    pub image: Option<String>,
    /// The pool's [`NodePool::hashes`] when it was made.
    pub hashes: Labels,
    /// Its Node is Ready, has lost its startup taints and offers the resources that were requested.
    pub initialized: bool,
    /// The reason of its condition `Drifted`, if that is true.
    pub drift: Option<String>,
    /// What Karpenter says of the first step of its launch that is not done.
    pub progress: Option<String>,
}

/// An EC2NodeClass, as far as it says what is launched.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeClass {
    pub hash: Option<String>,
    /// The AMIs that it resolves to now, sorted.
    pub images: Vec<String>,
}

impl NodePool {
    pub fn is_of_auto_mode(&self) -> bool {
        self.template.spec.node_class_ref.group == "eks.amazonaws.com"
    }

    /// Returns why Karpenter would not launch this many more nodes like this one while this one exists.
    pub fn why_no_launch_beside(&self, node: &Node, count: usize) -> Option<String> {
        let is_short = |(name, left): &(&String, &i64)| {
            // Amounts are in thousandths, and no node lists the resource `nodes`.
            let each =
                node.allocatable.get(*name).copied().unwrap_or(if *name == "nodes" { 1_000 } else { 1 });
            **left < each.saturating_mul(count as i64)
        };
        match (self.replicas, self.headroom.iter().find(is_short)) {
            (Some(_), _) => Some(format!("NodePool {} has a fixed number of nodes", self.name)),
            (None, short) => Some(format!("NodePool {} is at its limit of {}", self.name, short?.0)),
        }
    }
}

impl NodePool {
    /// Whether the claim is of an earlier template. Hashes of different versions cannot be compared.
    pub(crate) fn has_changed_since(&self, claim: &NodeClaim) -> bool {
        self.hashes.get(POOL_HASH_VERSION) == claim.hashes.get(POOL_HASH_VERSION)
            && self
                .hashes
                .get(POOL_HASH)
                .zip(claim.hashes.get(POOL_HASH))
                .is_some_and(|(now, then)| now != then)
    }
}
