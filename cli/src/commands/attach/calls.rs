//! Carries out a plan's changes. Each can be repeated.

use std::collections::BTreeSet;

use aws_sdk_autoscaling::types::{Filter, Tag};
use offramp_aws::call::AwsCall;
use offramp_cluster::KubeCluster;
use offramp_core::{InstanceId, aws::ownership::MANAGED_TAG};
use offramp_engine::Result;

use super::plan::{DEFAULT_RESULT, GroupChange, HEARTBEAT_TIMEOUT};
use crate::connection::Site;

const INSTANCES_IN_A_CALL: usize = 200;

/// Returns the groups that pass Offramp's tag on to new instances.
pub async fn propagating_groups(site: &Site) -> Result<BTreeSet<String>> {
    let filter = Filter::builder().name("key").values(MANAGED_TAG).build();
    let request = site.account.autoscaling().describe_tags().filters(filter);
    let tags = AwsCall::patient("autoscaling:DescribeTags")
        .pages(
            |token| request.clone().set_next_token(token).send(),
            |page| (page.tags.unwrap_or_default(), page.next_token),
        )
        .await?;
    let ours = tags
        .into_iter()
        .filter(|tag| tag.key() == Some(MANAGED_TAG) && tag.propagate_at_launch == Some(true));
    Ok(ours.filter_map(|tag| tag.resource_id).collect())
}

pub async fn apply(site: &Site, cluster: &KubeCluster, group: &str, change: &GroupChange) -> Result<()> {
    let (autoscaling, ec2) = (site.account.autoscaling(), site.account.ec2());
    let group_tag = Tag::builder()
        .resource_type("auto-scaling-group")
        .resource_id(group)
        .propagate_at_launch(*change != GroupChange::TagGroupOnly);
    let group_tag = group_tag.key(MANAGED_TAG).value(&site.name).build();
    let instance_tag = aws_sdk_ec2::types::Tag::builder().key(MANAGED_TAG).value(&site.name).build();
    match change {
        GroupChange::TagGroup | GroupChange::TagGroupOnly => {
            let request = autoscaling.create_or_update_tags().tags(group_tag);
            AwsCall::patient("autoscaling:CreateOrUpdateTags").send(|| request.clone().send()).await?;
        }
        GroupChange::UntagGroup => {
            let request = autoscaling.delete_tags().tags(group_tag);
            AwsCall::patient("autoscaling:DeleteTags").send(|| request.clone().send()).await?;
        }
        GroupChange::TagInstances { instances } => {
            for ids in batches(instances) {
                let request = ec2.create_tags().set_resources(Some(ids)).tags(instance_tag.clone());
                AwsCall::patient("ec2:CreateTags").send(|| request.clone().send()).await?;
            }
        }
        GroupChange::UntagInstances { instances } => {
            for ids in batches(instances) {
                let request = ec2.delete_tags().set_resources(Some(ids)).tags(instance_tag.clone());
                AwsCall::patient("ec2:DeleteTags").send(|| request.clone().send()).await?;
            }
        }
        GroupChange::PutHook { hook, transition } => {
            let request = autoscaling
                .put_lifecycle_hook()
                .auto_scaling_group_name(group)
                .lifecycle_hook_name(*hook)
                .lifecycle_transition(*transition)
                .heartbeat_timeout(HEARTBEAT_TIMEOUT)
                .default_result(DEFAULT_RESULT);
            AwsCall::patient("autoscaling:PutLifecycleHook").send(|| request.clone().send()).await?;
        }
        GroupChange::DeleteHook { hook } => {
            let request =
                autoscaling.delete_lifecycle_hook().auto_scaling_group_name(group).lifecycle_hook_name(*hook);
            AwsCall::patient("autoscaling:DeleteLifecycleHook").send(|| request.clone().send()).await?;
        }
        GroupChange::SwitchRepairOn | GroupChange::RemoveRepairOverride => {
            cluster.switch_repair(group, *change == GroupChange::SwitchRepairOn).await?;
        }
    }
    Ok(())
}

fn batches(instances: &[InstanceId]) -> impl Iterator<Item = Vec<String>> {
    instances.chunks(INSTANCES_IN_A_CALL).map(|ids| ids.iter().map(ToString::to_string).collect())
}
