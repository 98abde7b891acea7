//! The groups and instances that have anything to do with one cluster.

use std::collections::BTreeMap;

use aws_sdk_autoscaling::types::LifecycleHook;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use offramp_core::{
    InstanceId, Labels,
    aws::{
        Group, Instance, InstanceState, Transition,
        ownership::{MANAGED_TAG, Scope, TagMatch},
    },
};
use offramp_engine::{Cloud, Result};

use super::site::Site;

pub const TERMINATING: &str = Transition::TERMINATING;
pub const LAUNCHING: &str = Transition::LAUNCHING;
/// How many groups are read at once. Auto Scaling throttles early, and the functions share its limit.
const GROUPS_AT_ONCE: usize = 3;

/// A group with all that attaching it touches.
#[derive(Debug, Clone, Default)]
pub struct GroupState {
    pub group: Group,
    pub hooks: Vec<LifecycleHook>,
    /// Its instances, including those of its warm pool.
    pub instances: Vec<Instance>,
}

impl GroupState {
    /// Whether an instance has its tags in its metadata. EC2 then refuses every tag key with a slash, also at a launch.
    pub fn has_tags_in_metadata(&self) -> bool {
        self.instances.iter().any(|instance| instance.tags_in_metadata)
    }

    pub fn hook(&self, name: &str) -> Option<&LifecycleHook> {
        self.hooks.iter().find(|hook| hook.lifecycle_hook_name() == Some(name))
    }

    pub fn tag_sets(&self) -> impl Iterator<Item = &Labels> {
        [&self.group.tags].into_iter().chain(self.instances.iter().map(|instance| &instance.tags))
    }

    /// Returns another cluster that the group's tags, or an instance's, name.
    pub fn other_cluster(&self, scope: &Scope) -> Option<&str> {
        self.tag_sets().find_map(|tags| scope.other_cluster(tags))
    }
}

pub fn is_tagged(tags: &Labels, scope: &Scope) -> bool {
    tags.get(MANAGED_TAG) == Some(&scope.cluster)
}

/// Returns the groups and instances that bear the cluster's or Offramp's tag, with `nodes` and their groups.
pub async fn survey(site: &Site, scope: &Scope, nodes: &[InstanceId]) -> Result<(Vec<Group>, Vec<Instance>)> {
    let (cloud, tags) = (site.cloud(), scope.cluster_tags());
    let tagged = try_join_all(tags.iter().map(|tag| cloud.instances_tagged(tag)));
    let (mut groups, tagged) = futures::try_join!(site.account.all_groups(), tagged)?;
    let mut found: BTreeMap<_, _> =
        tagged.into_iter().flatten().map(|found| (found.id.clone(), found)).collect();
    let untagged: Vec<_> = nodes.iter().filter(|id| !found.contains_key(id)).cloned().collect();
    found.extend(cloud.instances(&untagged).await?.into_iter().map(|found| (found.id.clone(), found)));
    let instances: Vec<_> = found.into_values().filter(exists).collect();
    groups.retain(|group| {
        tags.iter().any(|tag| tag.matches(&group.tags))
            || instances.iter().any(|instance| instance.group() == Some(&group.name))
    });
    groups.sort_by(|a, b| a.name.cmp(&b.name));
    Ok((groups, instances))
}

pub async fn states(site: &Site, groups: Vec<Group>) -> Result<Vec<GroupState>> {
    let cloud = site.cloud();
    let state = async |group: Group| {
        let members = TagMatch { key: Instance::GROUP_TAG.into(), value: Some(group.name.clone()) };
        let (hooks, mut instances) =
            futures::try_join!(site.account.hook_details(&group.name), cloud.instances_tagged(&members))?;
        instances.retain(exists);
        Ok(GroupState { group, hooks, instances })
    };
    stream::iter(groups).map(state).buffered(GROUPS_AT_ONCE).try_collect().await
}

/// Returns a warning if EKS repairs this group's nodes too, or may.
pub async fn second_repairer(site: &Site, group: &Group) -> Option<String> {
    let name = group.node_group()?;
    match site.account.node_group(&site.name, name).await {
        Ok(found) => found?.node_repair_config?.enabled?.then(|| {
            format!("EKS repairs the nodes of {name} too, and neither it nor Offramp counts the other's work")
        }),
        Err(error) => Some(format!("whether EKS repairs the nodes of {name} too is unknown: {error}")),
    }
}

pub fn exists(instance: &Instance) -> bool {
    !matches!(instance.state, InstanceState::ShuttingDown | InstanceState::Terminated)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub const OF_DEMO: (&str, &str) = ("kubernetes.io/cluster/demo", "owned");
    pub const MANAGED: (&str, &str) = (MANAGED_TAG, "demo");

    fn labels(tags: &[(&str, &str)]) -> Labels {
        tags.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    }

    pub fn instance(number: u64, tags: &[(&str, &str)]) -> Instance {
        Instance {
            id: InstanceId::numbered(number),
            state: InstanceState::Running,
            launched_at: jiff::Timestamp::UNIX_EPOCH,
            zone: "eu-west-1a".into(),
            private_dns_name: None,
            tags: labels(tags),
            image: None,
            operated_by_aws: false,
            tags_in_metadata: false,
        }
    }

    pub fn hook(name: &str, transition: &str, timeout: i32, default: &str) -> LifecycleHook {
        let hook = LifecycleHook::builder().lifecycle_hook_name(name).lifecycle_transition(transition);
        hook.heartbeat_timeout(timeout).default_result(default).build()
    }

    /// Returns the group `workers`, with one instance.
    pub fn workers(
        tags: &[(&str, &str)],
        instance_tags: &[(&str, &str)],
        hooks: &[LifecycleHook],
    ) -> GroupState {
        GroupState {
            group: Group { name: "workers".into(), tags: labels(tags), ..Group::default() },
            hooks: hooks.to_vec(),
            instances: vec![instance(1, &[instance_tags, &[(Instance::GROUP_TAG, "workers")]].concat())],
        }
    }
}
