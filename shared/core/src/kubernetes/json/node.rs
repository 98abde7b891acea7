use serde::Deserialize;

use super::{
    Wire, WireCondition, nullable,
    quantity::{Quantities, resources},
    read_through,
};
use crate::{
    InstanceId,
    kubernetes::{Node, NodeCondition, Taint},
};

/// The prefixes of the annotations that are kept, since a sweep holds every node. Writes send only what differs.
const ANNOTATIONS_IN_USE: [&str; 4] =
    ["offramp/", "hold.offramp/", "karpenter.sh/do-not-", "cluster-autoscaler.kubernetes.io/"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireNodeSpec {
    #[serde(rename = "providerID")]
    provider_id: Option<String>,
    unschedulable: bool,
    #[serde(deserialize_with = "nullable")]
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireNodeStatus {
    #[serde(deserialize_with = "nullable")]
    conditions: Vec<WireCondition>,
    #[serde(deserialize_with = "nullable")]
    allocatable: Quantities,
    node_info: NodeInfo,
}

#[derive(Default, Deserialize)]
struct NodeInfo {
    #[serde(rename = "bootID")]
    boot_id: Option<String>,
    #[serde(rename = "kubeletVersion")]
    kubelet_version: Option<String>,
}

read_through!(Wire<WireNodeSpec, WireNodeStatus> => Node);

impl Wire<WireNodeSpec, WireNodeStatus> {
    fn read(self) -> Result<Node, String> {
        let Self { metadata, spec, status } = self;
        let in_use =
            |(key, _): &(String, String)| ANNOTATIONS_IN_USE.iter().any(|start| key.starts_with(start));
        let condition = |condition: &WireCondition| NodeCondition {
            kind: condition.kind.clone(),
            status: condition.status.clone(),
            reason: condition.reason.clone().filter(|reason| !reason.is_empty()),
            since: condition.last_transition_time.0,
        };
        Ok(Node {
            name: metadata.name,
            uid: metadata.uid,
            version: metadata.resource_version,
            instance: spec.provider_id.as_deref().and_then(InstanceId::from_provider_id),
            created_at: metadata.creation_timestamp.0.unwrap_or_default(),
            deleting: metadata.deletion_timestamp.is_some(),
            labels: metadata.labels,
            annotations: metadata.annotations.into_iter().filter(in_use).collect(),
            unschedulable: spec.unschedulable,
            taints: spec.taints,
            conditions: status.conditions.iter().map(condition).collect(),
            boot_id: status.node_info.boot_id.filter(|id| !id.is_empty()),
            kubelet_version: status.node_info.kubelet_version.filter(|version| !version.is_empty()),
            allocatable: resources(status.allocatable, i64::MAX),
        })
    }
}
