use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Resources;
use crate::{InstanceId, Labels};

pub const NODE_GROUP_LABEL: &str = "eks.amazonaws.com/nodegroup";
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub uid: String,
    /// Its `resourceVersion`.
    pub version: String,
    /// The instance in `spec.providerID`, the only thing that ties a node to an instance.
    pub instance: Option<InstanceId>,
    pub created_at: Timestamp,
    pub deleting: bool,
    pub labels: Labels,
    pub annotations: Labels,
    pub unschedulable: bool,
    pub taints: Vec<Taint>,
    pub conditions: Vec<NodeCondition>,
    pub boot_id: Option<String>,
    pub kubelet_version: Option<String>,
    pub allocatable: Resources,
}

/// A node's taint. Taints are written back as a whole list, so every field is kept.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
    pub value: Option<String>,
    pub effect: String,
    pub time_added: Option<String>,
}

impl Taint {
    /// The key of the taint that Kubernetes gives a cordoned node.
    pub const UNSCHEDULABLE: &str = "node.kubernetes.io/unschedulable";
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeCondition {
    pub kind: String,
    /// `True`, `False` or `Unknown`.
    pub status: String,
    pub reason: Option<String>,
    pub since: Option<Timestamp>,
}

impl Node {
    pub fn condition(&self, kind: &str) -> Option<&NodeCondition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }

    pub fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status == "True")
    }

    /// Returns a sort key that is greatest for the Node that an instance's kubelet serves. An instance has several
    /// Nodes when it has registered again under another name.
    pub fn liveness(&self) -> (bool, bool, Timestamp, &str) {
        (self.is_ready(), self.silent_since().is_none(), self.created_at, &self.name)
    }

    pub fn unready_since(&self) -> Option<Timestamp> {
        let since = self.condition("Ready").and_then(|ready| ready.since);
        (!self.is_ready()).then(|| since.unwrap_or(self.created_at))
    }

    /// Returns since when `Ready` has been `Unknown`: the kubelet does not report, and confirms no pod's termination.
    pub fn silent_since(&self) -> Option<Timestamp> {
        self.condition("Ready").filter(|ready| ready.status == "Unknown").and(self.unready_since())
    }

    pub fn zone(&self) -> Option<&str> {
        self.labels.get(ZONE_LABEL).map(String::as_str)
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    /// Whether Karpenter is disrupting the node, and will delete it once its replacement is up.
    pub fn is_disrupted_by_karpenter(&self) -> bool {
        self.has_taint("karpenter.sh/disrupted") || self.has_taint("karpenter.sh/disruption")
    }

    /// Returns the taints that keep new pods away.
    pub fn hard_taints(&self) -> impl Iterator<Item = &Taint> {
        self.taints.iter().filter(|taint| taint.effect != "PreferNoSchedule")
    }

    /// Whether the node is Ready, uncordoned and has no hard taint that `other` lacks, so that `other`'s pods can move
    /// here. A startup, node-condition or drain taint disqualifies it even if `other` has that too.
    pub fn is_initialized_like(&self, other: Option<&Node>) -> bool {
        let transient = |key: &str| {
            key.contains("node.kubernetes.io/")
                || key.starts_with("node.cloudprovider.kubernetes.io/")
                || key.starts_with("offramp/")
                || key.contains("not-ready")
                || key == "karpenter.sh/unregistered"
                || key.starts_with("startup-taint.cluster-autoscaler.kubernetes.io/")
                || key.starts_with("ignore-taint.cluster-autoscaler.kubernetes.io/")
        };
        let shared =
            |taint: &Taint| !transient(&taint.key) && other.is_none_or(|other| other.has_taint(&taint.key));
        // The cordon's own taint follows `unschedulable` with a lag.
        let mut taints = self.hard_taints().filter(|taint| taint.key != Taint::UNSCHEDULABLE);
        self.is_ready() && !self.unschedulable && !self.deleting && taints.all(shared)
    }

    /// Returns its extended resources, such as GPUs, which a device plugin adds some time after the node is Ready.
    pub fn extended_resources(&self) -> impl Iterator<Item = &String> {
        self.allocatable.keys().filter(|name| name.contains('/') && !name.contains("kubernetes.io/"))
    }

    /// Returns the first resource of which the node has less allocatable than is wanted.
    pub fn lacks<'a>(&self, wanted: &'a Resources) -> Option<&'a str> {
        let is_short =
            |(name, amount): &(&String, &i64)| self.allocatable.get(*name).is_none_or(|has| has < amount);
        wanted.iter().find(is_short).map(|(name, _)| name.as_str())
    }

    /// Whether Offramp leaves the node alone: it has no EC2 instance, or is an Auto Mode, Fargate or hybrid node.
    pub fn is_out_of_scope(&self) -> bool {
        let compute = self.labels.get("eks.amazonaws.com/compute-type");
        self.instance.is_none()
            || compute.is_some_and(|kind| matches!(kind.as_str(), "auto" | "fargate" | "hybrid"))
    }
}

/// Returns the Node that each instance's kubelet serves. An instance has several if it registered under another name.
pub fn live_nodes<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> BTreeMap<&'a InstanceId, &'a Node> {
    let mut live = BTreeMap::<_, &Node>::new();
    for node in nodes {
        let Some(instance) = &node.instance else { continue };
        let keep_livelier = |known: &mut &'a Node| {
            if node.liveness() > known.liveness() {
                *known = node;
            }
        };
        live.entry(instance).and_modify(keep_livelier).or_insert(node);
    }
    live
}
