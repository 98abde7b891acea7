//! Attaches a NodePool by its instances' tags. Offramp never writes a NodePool or its class, so the owner has the
//! class tag the future ones.

use std::collections::BTreeSet;

use anyhow::Result;
use offramp_cluster::KubeCluster;
use offramp_core::{
    aws::{
        Instance,
        ownership::{MANAGED_TAG, Scope, TagMatch},
    },
    kubernetes::{KARPENTER_POOL, NodePool},
    pool::{PoolId, PoolKind},
};
use offramp_engine::{Cloud, Cluster};

use super::plan::AttachPlan;
use crate::{
    connection::{Site, fleet},
    input::names::unknown_name,
};

pub struct NodePoolState {
    name: String,
    /// Absent if the cluster cannot be read, or has none of this name.
    pool: Option<NodePool>,
    /// Whether its class gives new instances the tag. Absent if that cannot be read.
    tags_launches: Option<bool>,
    pub instances: Vec<Instance>,
}

/// Returns the NodePools that have an instance with Offramp's tag.
pub async fn attached(site: &Site) -> Result<BTreeSet<String>> {
    let tag = TagMatch { key: MANAGED_TAG.into(), value: Some(site.name.clone()) };
    let instances = site.cloud().instances_tagged(&tag).await?;
    Ok(instances
        .iter()
        .filter(|it| fleet::exists(it))
        .filter_map(Instance::karpenter_pool)
        .map(Into::into)
        .collect())
}

impl NodePoolState {
    pub async fn read(site: &Site, cluster: &KubeCluster, name: &str) -> Result<Self> {
        let (scope, tag) =
            (Scope::of(&site.name), TagMatch { key: KARPENTER_POOL.into(), value: Some(name.into()) });
        let mut instances = site.cloud().instances_tagged(&tag).await?;
        // Other clusters have NodePools of the same name.
        instances.retain(|it| {
            let is_ours = scope.is_of_cluster(&it.tags) && scope.other_cluster(&it.tags).is_none();
            fleet::exists(it) && (is_ours || fleet::is_tagged(&it.tags, &scope))
        });
        let pools = cluster.node_pools().await;
        let pool = pools.iter().flatten().find(|pool| pool.name == name).cloned();
        if pool.is_none() && instances.is_empty() {
            let cause = match &pools {
                Err(error) => format!(
                    "{} has no instance of a NodePool {name}, and its NodePools cannot be read: {error}",
                    site.name
                ),
                Ok(_) => format!("{} has no NodePool {name}", site.name),
            };
            let known = pools.iter().flatten().map(|pool| PoolId::of_node_pool(&pool.name).argument());
            return Err(unknown_name(&cause, name, known, "see `kubectl get nodepools`").into());
        }
        let mut state = Self { name: name.into(), pool, tags_launches: None, instances };
        if let Some(class) = state.class() {
            let tag = cluster.node_class_tag(class, MANAGED_TAG).await;
            state.tags_launches = tag.ok().map(|value| value.as_ref() == Some(&site.name));
        }
        Ok(state)
    }

    fn class(&self) -> Option<&str> {
        Some(self.pool.as_ref()?.template.spec.node_class_ref.name.as_str()).filter(|name| !name.is_empty())
    }

    fn class_in_words(&self) -> String {
        self.class().map_or("its EC2NodeClass".to_owned(), |name| format!("EC2NodeClass {name}"))
    }

    fn empty_plan(&self) -> AttachPlan {
        AttachPlan { group: self.name.clone(), kind: PoolKind::NodePool, ..AttachPlan::default() }
    }

    pub fn attach(&self, scope: &Scope) -> AttachPlan {
        let (mut plan, id) = (self.empty_plan(), PoolId::of_node_pool(&self.name));
        if self.pool.as_ref().is_some_and(NodePool::is_of_auto_mode)
            || self.instances.iter().any(|it| it.operated_by_aws)
        {
            return AttachPlan { error: Some(id.auto_mode_refusal()), ..plan };
        }
        plan.tag(&self.instances, scope);
        if self.tags_launches == Some(true) {
            return plan;
        }
        let then = match self.pool.as_ref().is_some_and(NodePool::holds_drift) {
            true => format!("This one leaves them to `offramp roll {}`", id.argument()),
            false => "Karpenter replaces them at once, unless their NodePool first gets the budget \
                      `{nodes: \"0\", reasons: [Drifted]}`"
                .to_owned(),
        };
        plan.notes.push(format!(
            "new instances get the tag only from the lines below, in {}. Changing its tags drifts the nodes of every \
             NodePool that uses it. {then}",
            self.class_in_words()
        ));
        plan.node_class_lines =
            ["spec:".into(), "  tags:".into(), format!("    {MANAGED_TAG}: \"{}\"", scope.cluster)].into();
        plan
    }

    pub fn detach(&self, scope: &Scope) -> AttachPlan {
        let mut plan = self.empty_plan();
        plan.untag(&self.instances, scope);
        plan.notes.extend((self.tags_launches != Some(false)).then(|| {
            format!(
                "take {MANAGED_TAG} out of spec.tags in {}, which drifts its nodes",
                self.class_in_words()
            )
        }));
        plan
    }
}
