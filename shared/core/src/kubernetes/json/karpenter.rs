use serde::Deserialize;

use super::{
    Metadata, NumberOrText, Unused, Wire, nullable,
    quantity::{Quantities, resources, thousandths},
    read_through,
};
use crate::{
    InstanceId,
    kubernetes::{
        ClaimTemplate, KARPENTER_POOL, NodeClaim, NodeClaimSpec, NodeClass, NodePool, POOL_HASH, PoolBudget,
    },
};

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
    template: WireTemplate,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireTemplate {
    #[serde(deserialize_with = "nullable")]
    metadata: Metadata,
    spec: NodeClaimSpec,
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

fn hashes(annotations: crate::Labels) -> crate::Labels {
    annotations.into_iter().filter(|(key, _)| key.starts_with(POOL_HASH)).collect()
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
        let WireTemplate { metadata: Metadata { labels, annotations, .. }, spec } = self.spec.template;
        Ok(NodePool {
            uid: self.metadata.uid,
            hashes: hashes(self.metadata.annotations),
            template: ClaimTemplate { labels, annotations, spec },
            headroom,
            name: self.metadata.name,
            budgets: budgets.into_iter().map(budget).collect(),
            replicas: self.spec.replicas,
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ClaimStatus {
    #[serde(rename = "providerID")]
    provider_id: Option<String>,
    #[serde(rename = "imageID")]
    image_id: Option<String>,
    node_name: Option<String>,
    #[serde(deserialize_with = "nullable")]
    conditions: Vec<ClaimCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimCondition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: String,
    message: String,
}

read_through!(Wire<Unused, ClaimStatus> => NodeClaim);

impl Wire<Unused, ClaimStatus> {
    fn read(self) -> Result<NodeClaim, String> {
        let Self { mut metadata, status, .. } = self;
        let condition = |kind: &str| status.conditions.iter().find(|condition| condition.kind == kind);
        let holding = |kind| condition(kind).filter(|condition| condition.status == "True");
        let next_step =
            ["Launched", "Registered", "Initialized"].into_iter().find(|kind| holding(kind).is_none());
        let progress = |step: &str| {
            let message = condition(step).map(|it| it.message.as_str()).filter(|it| !it.is_empty());
            format!(
                "it is not {}{}",
                step.to_lowercase(),
                message.map(|it| format!(" ({it})")).unwrap_or_default()
            )
        };
        Ok(NodeClaim {
            pool: metadata.labels.remove(KARPENTER_POOL),
            deleting: metadata.deletion_timestamp.is_some(),
            name: metadata.name,
            uid: metadata.uid,
            hashes: hashes(metadata.annotations),
            instance: status.provider_id.as_deref().and_then(InstanceId::from_provider_id),
            initialized: holding("Initialized").is_some(),
            drift: holding("Drifted").map(|condition| condition.reason.clone()),
            progress: next_step.map(progress),
            node: status.node_name.filter(|name| !name.is_empty()),
            image: status.image_id.filter(|id| !id.is_empty()),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClassStatus {
    #[serde(deserialize_with = "nullable")]
    amis: Vec<Ami>,
}

#[derive(Deserialize)]
struct Ami {
    id: String,
}

read_through!(Wire<Unused, ClassStatus> => NodeClass);

impl Wire<Unused, ClassStatus> {
    fn read(mut self) -> Result<NodeClass, String> {
        let images = std::collections::BTreeSet::from_iter(self.status.amis.into_iter().map(|ami| ami.id));
        let hash = self.metadata.annotations.remove("karpenter.k8s.aws/ec2nodeclass-hash");
        Ok(NodeClass { hash, images: Vec::from_iter(images) })
    }
}
