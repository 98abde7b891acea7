//! The short-lived copy of a group, in which the drill runs. Its owner's group is only read.

use std::{cmp::Reverse, collections::BTreeSet};

use anyhow::Result;
use aws_sdk_autoscaling::{
    primitives::DateTime,
    types::{AutoScalingGroup, LaunchTemplateSpecification, LifecycleHook, LifecycleHookSpecification, Tag},
};
use aws_sdk_ec2::types::{RequestLaunchTemplateData, ResponseLaunchTemplateData};
use base64::{Engine, prelude::BASE64_STANDARD};
use offramp_aws::call::AwsCall;
use offramp_core::{
    SignedDuration, Timestamp,
    aws::{Group, LaunchSource},
    minutes,
};
use offramp_engine::{Cloud, Members, Resize};

use super::{
    names::{DRILL_KEY, copy_name},
    template, user_data,
};
use crate::{connection::Site, exit::Problem};

/// One instance in each of two zones, as Offramp calls `LaunchInstances` only to keep zones level.
pub const SIZE: u32 = 2;
/// When the copy scales itself to zero, so that a drill that was killed stops costing money.
pub const EXPIRES_AFTER: SignedDuration = minutes(120);

pub struct GroupCopy {
    pub instance_type: String,
    /// One in each zone.
    pub subnets: Vec<String>,
    template: RequestLaunchTemplateData,
    tags: Vec<Tag>,
    hooks: Vec<LifecycleHookSpecification>,
    /// A service-linked role with a suffix, which may be the only one that can use the volumes' KMS key.
    role: Option<String>,
}

impl GroupCopy {
    /// Reads what the copy is made from, and fails if its nodes could not be kept apart.
    pub async fn of(site: &Site, group: &Group, hooks: &[LifecycleHook]) -> Result<Self> {
        let refuse = |why: &str| {
            Problem::failure(
                format!("{} cannot be drilled: {why}", group.name),
                "drill another group; one proves the installation",
            )
        };
        let Some(LaunchSource::Template { id, name, version }) = &group.launch else {
            return Err(refuse("it has no launch template to copy").into());
        };
        let data = template_data(site, id, name, version).await?;
        let theirs =
            data.user_data().and_then(|text| String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok());
        let tainted = theirs.as_deref().and_then(user_data::with_taint).ok_or_else(|| {
            refuse(
                "a taint cannot be added to its user data, so your pods could land on the test nodes. The drill \
                 needs uncompressed user data for nodeadm (Amazon Linux 2023) or Bottlerocket",
            )
        })?;
        let described = describe(site, &group.name).await?;
        let instance_type = instance_type(group, &described, &data)
            .ok_or_else(|| refuse("it names no instance type and has no instance to go by"))?;
        Ok(Self {
            subnets: subnets(site, &described).await?,
            template: template::copy_of(data, &instance_type, BASE64_STANDARD.encode(tainted)),
            instance_type,
            tags: tags(site, &described),
            hooks: hooks.iter().map(hook_like).collect(),
            role: described
                .service_linked_role_arn
                .filter(|arn| arn.contains("AWSServiceRoleForAutoScaling_")),
        })
    }

    /// Creates the copy at its maximum size, so that a replacement has to raise that. Nothing launches before it can expire.
    pub async fn create(&self, site: &Site) -> offramp_engine::Result<()> {
        let (name, scaling) = (copy_name(&site.name), site.account.autoscaling());
        let request = site.account.ec2().create_launch_template().launch_template_name(&name);
        let request = request.launch_template_data(self.template.clone());
        let created = AwsCall::once("ec2:CreateLaunchTemplate").send(|| request.clone().send()).await?;
        let id = created.launch_template.and_then(|template| template.launch_template_id);
        let request = scaling
            .create_auto_scaling_group()
            .auto_scaling_group_name(&name)
            .launch_template(
                LaunchTemplateSpecification::builder().set_launch_template_id(id).version("1").build(),
            )
            .min_size(0)
            .desired_capacity(0)
            .max_size(SIZE.cast_signed())
            .vpc_zone_identifier(self.subnets.join(","))
            .set_service_linked_role_arn(self.role.clone())
            .set_lifecycle_hook_specification_list(Some(self.hooks.clone()))
            .set_tags(Some(self.tags.clone()));
        AwsCall::once("autoscaling:CreateAutoScalingGroup").send(|| request.clone().send()).await?;
        let request = scaling
            .put_scheduled_update_group_action()
            .auto_scaling_group_name(&name)
            .scheduled_action_name("expire")
            .start_time(DateTime::from_secs((Timestamp::now() + EXPIRES_AFTER).as_second()))
            .desired_capacity(0)
            .max_size(0);
        AwsCall::patient("autoscaling:PutScheduledUpdateGroupAction").send(|| request.clone().send()).await?;
        site.cloud().resize(&name, Resize { desired: Some(SIZE), max: None }).await
    }
}

/// Returns the copy, if there is one. A group that only has its name is somebody else's.
pub async fn find(site: &Site) -> offramp_engine::Result<Option<Group>> {
    let mut found = site.cloud().groups(&[copy_name(&site.name)], Members::With).await?;
    Ok(found.pop().filter(|group| group.tags.get(DRILL_KEY) == Some(&site.name)))
}

/// Begins to delete the copy. Its hooks go first, as whatever failed the drill may keep them from being answered.
pub async fn delete_group(site: &Site, name: &str) -> offramp_engine::Result<()> {
    let scaling = site.account.autoscaling();
    for hook in site.account.hook_details(name).await? {
        let request = scaling.delete_lifecycle_hook().auto_scaling_group_name(name);
        let request = request.set_lifecycle_hook_name(hook.lifecycle_hook_name);
        // A hook that stays only delays the deletion by its timeout.
        let _ = AwsCall::patient("autoscaling:DeleteLifecycleHook").send(|| request.clone().send()).await;
    }
    let request = scaling.delete_auto_scaling_group().auto_scaling_group_name(name).force_delete(true);
    AwsCall::patient("autoscaling:DeleteAutoScalingGroup").send(|| request.clone().send()).await?;
    Ok(())
}

pub async fn delete_template(site: &Site) -> offramp_engine::Result<()> {
    let (ec2, name) = (site.account.ec2(), copy_name(&site.name));
    // Looking first spares a caller who could not create it the refusal to delete it.
    let request = ec2.describe_launch_templates().launch_template_names(&name);
    match AwsCall::patient("ec2:DescribeLaunchTemplates").send(|| request.clone().send()).await {
        Err(failure) if failure.is("InvalidLaunchTemplateName.NotFoundException") => {}
        found => {
            for template in found?.launch_templates.unwrap_or_default() {
                let request =
                    ec2.delete_launch_template().set_launch_template_id(template.launch_template_id);
                AwsCall::patient("ec2:DeleteLaunchTemplate").send(|| request.clone().send()).await?;
            }
        }
    }
    Ok(())
}

async fn template_data(
    site: &Site,
    id: &str,
    name: &str,
    version: &str,
) -> Result<ResponseLaunchTemplateData> {
    let request = site.account.ec2().describe_launch_template_versions();
    let request =
        if id.is_empty() { request.launch_template_name(name) } else { request.launch_template_id(id) };
    let request = request.versions(if version.is_empty() { "$Default" } else { version });
    let found = AwsCall::patient("ec2:DescribeLaunchTemplateVersions").send(|| request.clone().send()).await;
    let versions = found.map_err(|failure| failure.error)?.launch_template_versions.unwrap_or_default();
    versions.into_iter().find_map(|it| it.launch_template_data).ok_or_else(|| {
        Problem::failure(
            format!("launch template {name} has no version {version}"),
            "give the group one that exists",
        )
        .into()
    })
}

async fn describe(site: &Site, name: &str) -> Result<AutoScalingGroup> {
    let request = site.account.autoscaling().describe_auto_scaling_groups().auto_scaling_group_names(name);
    let found =
        AwsCall::patient("autoscaling:DescribeAutoScalingGroups").send(|| request.clone().send()).await;
    let group = found.map_err(|failure| failure.error)?.auto_scaling_groups.unwrap_or_default().pop();
    group.ok_or_else(|| {
        Problem::failure(format!("{name} has just been deleted"), "drill another group").into()
    })
}

/// Returns a type that the group runs on its main template and AMI. An override's own may be for another processor.
fn instance_type(
    group: &Group,
    described: &AutoScalingGroup,
    data: &ResponseLaunchTemplateData,
) -> Option<String> {
    let overrides =
        described.mixed_instances_policy().and_then(|it| it.launch_template()).map(|it| it.overrides());
    let plain = overrides
        .unwrap_or_default()
        .iter()
        .filter(|it| it.launch_template_specification.is_none() && it.image_id.is_none());
    let has_one_image = group.launch_overrides.is_empty() && group.image_overrides.is_empty();
    let running = group.members.iter().filter(|_| has_one_image).map(|member| member.instance_type.as_str());
    let mut types = plain
        .filter_map(|it| it.instance_type())
        .chain(data.instance_type().map(|it| it.as_str()))
        .chain(running);
    types.next().map(str::to_owned)
}

/// Returns the group's subnets with the most free addresses, each in a zone of its own.
async fn subnets(site: &Site, group: &AutoScalingGroup) -> Result<Vec<String>> {
    let ids =
        group.vpc_zone_identifier().unwrap_or_default().split(',').map(str::trim).filter(|id| !id.is_empty());
    let ids = Vec::from_iter(ids.map(str::to_owned));
    if ids.is_empty() {
        return Err(Problem::failure("the group names no subnet", "drill another group").into());
    }
    let request = site.account.ec2().describe_subnets().set_subnet_ids(Some(ids));
    let found = AwsCall::patient("ec2:DescribeSubnets").send(|| request.clone().send()).await;
    let mut subnets = found.map_err(|failure| failure.error)?.subnets.unwrap_or_default();
    subnets.sort_by_key(|subnet| Reverse(subnet.available_ip_address_count));
    let mut zones = BTreeSet::new();
    subnets.retain(|subnet| zones.insert(subnet.availability_zone.clone()));
    Ok(subnets.into_iter().filter_map(|subnet| subnet.subnet_id).take(SIZE as usize).collect())
}

fn tags(site: &Site, group: &AutoScalingGroup) -> Vec<Tag> {
    let tag = |key: &str, value: &str, propagates| {
        Tag::builder().key(key).value(value).propagate_at_launch(propagates).build()
    };
    let copied = group.tags().iter().filter_map(|it| {
        let key = it.key().filter(|key| template::is_copied(key) && *key != "Name")?;
        Some(tag(key, it.value().unwrap_or_default(), it.propagate_at_launch == Some(true)))
    });
    copied.chain([tag("Name", &copy_name(&site.name), true), tag(DRILL_KEY, &site.name, false)]).collect()
}

/// The copy has no notification target, so its events take the way through EventBridge alone.
fn hook_like(hook: &LifecycleHook) -> LifecycleHookSpecification {
    LifecycleHookSpecification::builder()
        .set_lifecycle_hook_name(hook.lifecycle_hook_name.clone())
        .set_lifecycle_transition(hook.lifecycle_transition.clone())
        .set_heartbeat_timeout(hook.heartbeat_timeout)
        .set_default_result(hook.default_result.clone())
        .build()
}
