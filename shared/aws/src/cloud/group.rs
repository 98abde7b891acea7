//! Reads Auto Scaling groups.

use aws_sdk_autoscaling::{
    operation::describe_auto_scaling_groups::builders::DescribeAutoScalingGroupsFluentBuilder as Request,
    types::{self, Filter, LaunchTemplateSpecification, RetentionAction},
};
use offramp_core::{
    InstanceId,
    aws::{CLASSIC_PREFIX, Group, LaunchSource, Lifecycle, Member, ownership::TagMatch},
};
use offramp_engine::{Members, Result};

use super::{in_batches, non_empty, oddities, tag_filter};
use crate::{Account, call::AwsCall};

const ACTION: &str = "autoscaling:DescribeAutoScalingGroups";
const NAMES_IN_A_CALL: usize = 50;
const PAGE: i32 = 100;

impl Account {
    pub(crate) async fn groups_named(&self, names: &[String], members: Members) -> Result<Vec<Group>> {
        let call = match members {
            Members::With => AwsCall::patient(ACTION),
            Members::Without => AwsCall::repeatable(ACTION),
        };
        let request = self.autoscaling().describe_auto_scaling_groups();
        in_batches(names, NAMES_IN_A_CALL, |names| {
            let asked_for = names.len();
            self.describe(call, request.clone().set_auto_scaling_group_names(Some(names)), members, asked_for)
        })
        .await
    }

    pub(crate) async fn groups_tagged(&self, tag: &TagMatch) -> Result<Vec<Group>> {
        let (name, value) = tag_filter(tag);
        let filter = Filter::builder().name(name).values(value).build();
        let request = self.autoscaling().describe_auto_scaling_groups().filters(filter);
        let mut found = self.describe(AwsCall::patient(ACTION), request, Members::With, 0).await?;
        found.retain(|group| tag.matches(&group.tags));
        Ok(found)
    }

    /// Returns every group of the region, with its members.
    pub async fn all_groups(&self) -> Result<Vec<Group>> {
        let request = self.autoscaling().describe_auto_scaling_groups();
        self.describe(AwsCall::patient(ACTION), request, Members::With, 0).await
    }

    async fn describe(
        &self,
        call: AwsCall,
        request: Request,
        members: Members,
        asked_for: usize,
    ) -> Result<Vec<Group>> {
        let request =
            request.max_records(PAGE).set_include_instances((members == Members::Without).then_some(false));
        let found = call.pages(
            |token| request.clone().set_next_token(token).send(),
            |page| {
                let groups = page.auto_scaling_groups.into_iter().flatten();
                (groups.map(|found| self.checked(call, found, members)).collect(), page.next_token)
            },
        );
        oddities::identified(call, found.await?, asked_for)
    }

    /// Converts a group. One with invalid sizes or members reads as one that neither launches nor terminates, which
    /// holds its voluntary retirements and leaves its hooks and notices to be handled.
    fn checked(&self, call: AwsCall, found: types::AutoScalingGroup, members: Members) -> Option<Group> {
        let Some(name) = non_empty(found.auto_scaling_group_name.clone()) else {
            oddities::report(call, found.auto_scaling_group_arn().unwrap_or_default(), "group name");
            return None;
        };
        let (sizes, listed) = (sizes(&found), found.instances().len());
        self.unsized_groups.set(&name, sizes.is_none());
        // A maximum of 0 would mean teardown.
        let stand_in = [u32::try_from(listed).unwrap_or(1).max(1); 3];
        let [min, desired, max] = oddities::or_else(sizes, stand_in, call, &name, "size");
        let mut group = Group { min, desired, max, ..group(call, name, found, members) };
        if sizes.is_none() || (members == Members::With && group.members.len() < listed) {
            group.weighted = true;
            group.suspended.extend(["Launch", "Terminate"].map(str::to_owned));
        }
        Some(group)
    }
}

/// Returns the minimum, the desired capacity and the maximum, if they are valid.
fn sizes(found: &types::AutoScalingGroup) -> Option<[u32; 3]> {
    let size = |size: Option<i32>| u32::try_from(size?).ok();
    let [min, desired, max] = [size(found.min_size)?, size(found.desired_capacity)?, size(found.max_size)?];
    // The SDK reads a missing number as 0.
    (min <= max && (max > 0 || desired == 0)).then_some([min, desired, max])
}

fn supports_launch_instances(found: &types::AutoScalingGroup) -> bool {
    let mixes_markets =
        |shares: &types::InstancesDistribution| match shares.on_demand_percentage_above_base_capacity {
            None | Some(100) => false,
            Some(percent) => percent > 0 || shares.on_demand_base_capacity.is_some_and(|base| base > 0),
        };
    let shares = found.mixed_instances_policy().and_then(|mixed| mixed.instances_distribution());
    found.launch_configuration_name().is_none_or(str::is_empty)
        && found.warm_pool_configuration.is_none()
        && !shares.is_some_and(mixes_markets)
}

/// Converts a group, except for its sizes.
fn group(call: AwsCall, name: String, found: types::AutoScalingGroup, members: Members) -> Group {
    let can_launch_in_zone = supports_launch_instances(&found);
    let has_mixed_policy = found.mixed_instances_policy.is_some();
    let (mixed_template, overrides) =
        match found.mixed_instances_policy.and_then(|mixed| mixed.launch_template) {
            Some(mixed) => (mixed.launch_template_specification, mixed.overrides.unwrap_or_default()),
            None => (None, Vec::new()),
        };
    let weighted = overrides
        .iter()
        .any(|changed| changed.weighted_capacity.as_deref().is_some_and(|weight| weight != "1"))
        || found.desired_capacity_type.is_some_and(|unit| !matches!(unit.as_str(), "" | "units"));
    let image_overrides = overrides
        .iter()
        .filter_map(|it| Some((it.instance_type.clone(), non_empty(it.image_id.clone())?)))
        .collect();
    let launch_overrides = overrides.into_iter().filter_map(|changed| {
        Some((changed.instance_type, launch_source(changed.launch_template_specification, None)?))
    });
    let traffic_sources = found.traffic_sources.into_iter().flatten().filter_map(|source| source.identifier);
    let mut target_groups = found.target_group_arns.unwrap_or_default();
    target_groups.extend(traffic_sources.filter(|arn| arn.contains(":elasticloadbalancing:")));
    target_groups.extend(
        found.load_balancer_names.into_iter().flatten().map(|name| format!("{CLASSIC_PREFIX}{name}")),
    );
    target_groups.sort();
    target_groups.dedup();
    let on_abandon =
        found.instance_lifecycle_policy.and_then(|p| p.retention_triggers?.terminate_hook_abandon);
    let tags = found.tags.into_iter().flatten();
    let instances = found.instances.filter(|_| members == Members::With).unwrap_or_default();
    Group {
        tags: tags.filter_map(|tag| Some((tag.key?, tag.value.unwrap_or_default()))).collect(),
        deleting: found.status.is_some_and(|status| status.to_ascii_lowercase().contains("delet")),
        capacity_rebalancing: found.capacity_rebalance.unwrap_or(false),
        weighted,
        retains_on_abandon: on_abandon == Some(RetentionAction::Retain),
        suspended: found.suspended_processes.into_iter().flatten().filter_map(|p| p.process_name).collect(),
        target_groups,
        zones: found.availability_zones.unwrap_or_default(),
        fills_reservations_first: found
            .availability_zone_distribution
            .and_then(|it| it.capacity_distribution_strategy)
            == Some(types::CapacityDistributionStrategy::ReservationsThenBalanced),
        operator: found.operator.and_then(|it| non_empty(it.principal)),
        can_launch_in_zone,
        has_mixed_policy,
        image_overrides,
        has_warm_pool: found.warm_pool_configuration.is_some(),
        zonal_shift_enabled: found.availability_zone_impairment_policy.and_then(|it| it.zonal_shift_enabled)
            == Some(true),
        launch: launch_source(mixed_template.or(found.launch_template), found.launch_configuration_name),
        launch_overrides: launch_overrides.collect(),
        members: instances.into_iter().filter_map(|found| member(call, &name, found)).collect(),
        name,
        ..Group::default()
    }
}

/// Converts a lifecycle state. A missing one reads as `Unknown`, which is neither in service nor leaving.
pub(super) fn lifecycle(call: AwsCall, id: &InstanceId, state: Option<String>) -> Lifecycle {
    Lifecycle(oddities::or_else(non_empty(state), "Unknown".to_owned(), call, id.as_str(), "lifecycle state"))
}

fn member(call: AwsCall, group: &str, found: types::Instance) -> Option<Member> {
    let id = oddities::instance_id(call, found.instance_id.as_deref())?;
    Some(Member {
        lifecycle: lifecycle(call, &id, found.lifecycle_state.map(|state| state.as_str().to_owned())),
        id,
        group: group.to_owned(),
        protected_from_scale_in: found.protected_from_scale_in.unwrap_or(false),
        instance_type: found.instance_type.unwrap_or_default(),
        zone: found.availability_zone.unwrap_or_default(),
        launch: launch_source(found.launch_template, found.launch_configuration_name),
    })
}

pub(super) fn launch_source(
    template: Option<LaunchTemplateSpecification>,
    configuration: Option<String>,
) -> Option<LaunchSource> {
    let template = template.map(|template| {
        let version = non_empty(template.version).unwrap_or_else(|| "$Default".to_owned());
        (
            template.launch_template_id.unwrap_or_default(),
            template.launch_template_name.unwrap_or_default(),
            version,
        )
    });
    match template.filter(|(id, name, _)| !id.is_empty() || !name.is_empty()) {
        Some((id, name, version)) => Some(LaunchSource::Template { id, name, version }),
        None => non_empty(configuration).map(LaunchSource::Configuration),
    }
}
