use aws_sdk_elasticloadbalancingv2::types::{TargetHealthDescription, TargetHealthStateEnum, TargetTypeEnum};
use offramp_core::aws::{Target, TargetState};
use offramp_engine::Result;

use crate::{Account, call::AwsCall};

const PAGE: i32 = 400;

pub async fn target_groups(account: &Account, vpc: &str) -> Result<Vec<String>> {
    let request = account.balancing().describe_target_groups().page_size(PAGE);
    let arns = AwsCall::patient("elasticloadbalancing:DescribeTargetGroups").pages(
        |marker| request.clone().set_marker(marker).send(),
        |page| {
            let ours = page.target_groups.into_iter().flatten().filter(|group| {
                group.vpc_id() == Some(vpc)
                    && matches!(group.target_type, None | Some(TargetTypeEnum::Instance))
            });
            (ours.filter_map(|group| group.target_group_arn).collect(), page.next_marker)
        },
    );
    Ok(arns.await?)
}

pub async fn targets(account: &Account, target_group: &str) -> Result<Vec<Target>> {
    let request = account.balancing().describe_target_health().target_group_arn(target_group);
    match AwsCall::repeatable("elasticloadbalancing:DescribeTargetHealth")
        .send(|| request.clone().send())
        .await
    {
        Err(failure) if failure.is("TargetGroupNotFound") => Ok(Vec::new()),
        answer => Ok(answer?.target_health_descriptions.into_iter().flatten().filter_map(target).collect()),
    }
}

/// Converts a target. Returns `None` for an address or a function, which a group's target groups may also hold.
fn target(found: TargetHealthDescription) -> Option<Target> {
    let state = match found.target_health.and_then(|health| health.state) {
        Some(TargetHealthStateEnum::Healthy) => TargetState::Healthy,
        Some(TargetHealthStateEnum::Draining | TargetHealthStateEnum::UnhealthyDraining) => {
            TargetState::Draining
        }
        Some(TargetHealthStateEnum::Unused) => TargetState::Unused,
        _ => TargetState::Unhealthy,
    };
    Some(Target { instance: found.target?.id?.parse().ok()?, state })
}
