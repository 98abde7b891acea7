use serde::Deserialize;

use super::{
    Metadata, NumberOrText, Wire, WireCondition, nullable,
    quantity::{Quantities, resources, thousandths},
    read_through,
};
use crate::{
    InstanceId,
    kubernetes::{Node, NodeCondition, NodePool, PoolBudget, Taint},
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
            allocatable: resources(status.allocatable, i64::MAX),
        })
    }
}

#[derive(Deserialize)]
struct WirePool {
    metadata: Metadata,
    #[serde(default)]
    spec: PoolSpec,
    #[serde(default, deserialize_with = "nullable")]
    status: PoolStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PoolSpec {
    disruption: Disruption,
    replicas: Option<u32>,
    #[serde(deserialize_with = "nullable")]
    limits: Quantities,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PoolStatus {
    #[serde(deserialize_with = "nullable")]
    resources: Quantities,
}

#[derive(Default, Deserialize)]
struct Disruption {
    budgets: Option<Vec<WireBudget>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireBudget {
    nodes: Option<NumberOrText>,
    #[serde(deserialize_with = "nullable")]
    reasons: Vec<String>,
    schedule: Option<String>,
    duration: Option<String>,
}

read_through!(WirePool => NodePool);

impl WirePool {
    fn read(self) -> Result<NodePool, String> {
        const KARPENTER_DEFAULT: &str = "10%";
        let budget = |budget: WireBudget| {
            let duration = budget.duration.and_then(|text| text.parse().ok());
            PoolBudget {
                nodes: budget.nodes.map_or_else(|| KARPENTER_DEFAULT.to_owned(), NumberOrText::into_text),
                reasons: budget.reasons,
                // Without a readable duration the budget always applies.
                schedule: budget.schedule.filter(|_| duration.is_some()),
                duration,
            }
        };
        let budgets = self.spec.disruption.budgets.unwrap_or_else(|| vec![WireBudget::default()]);
        let used = resources(self.status.resources, 0);
        let left = |(name, limit): (String, NumberOrText)| {
            let left = thousandths(&limit.into_text())?.saturating_sub(used.get(&name).copied().unwrap_or(0));
            Some((name, left.max(0)))
        };
        let headroom = self.spec.limits.into_iter().filter_map(left).collect();
        Ok(NodePool {
            headroom,
            name: self.metadata.name,
            budgets: budgets.into_iter().map(budget).collect(),
            replicas: self.spec.replicas,
        })
    }
}
