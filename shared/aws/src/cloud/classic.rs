//! Classic Load Balancers, which a `LoadBalancer` Service gets without the AWS Load Balancer Controller.

use aws_sdk_elasticloadbalancing::types::InstanceState;
use offramp_core::aws::{CLASSIC_PREFIX, Target, TargetState};
use offramp_engine::Result;

use crate::{Account, call::AwsCall};

const PAGE: i32 = 400;

pub async fn load_balancers(account: &Account, vpc: &str) -> Result<Vec<String>> {
    let request = account.classic_balancing().describe_load_balancers().page_size(PAGE);
    let names = AwsCall::patient("elasticloadbalancing:DescribeLoadBalancers").pages(
        |marker| request.clone().set_marker(marker).send(),
        |page| {
            let ours =
                page.load_balancer_descriptions.into_iter().flatten().filter(|it| it.vpc_id() == Some(vpc));
            (
                ours.filter_map(|it| Some(format!("{CLASSIC_PREFIX}{}", it.load_balancer_name?))).collect(),
                page.next_marker,
            )
        },
    );
    match names.await {
        // A role that was copied from an earlier stack must go on working for target groups.
        Err(failure) if failure.is("AccessDenied") => {
            tracing::warn!(fault = %failure.error, "no drain waits for a Classic Load Balancer; update the role");
            Ok(Vec::new())
        }
        names => Ok(names?),
    }
}

pub async fn targets(account: &Account, name: &str) -> Result<Vec<Target>> {
    let request = account.classic_balancing().describe_instance_health().load_balancer_name(name);
    match AwsCall::repeatable("elasticloadbalancing:DescribeInstanceHealth")
        .send(|| request.clone().send())
        .await
    {
        Err(failure) if failure.is("LoadBalancerNotFound") => Ok(Vec::new()),
        answer => Ok(answer?.instance_states.into_iter().flatten().filter_map(target).collect()),
    }
}

/// Converts an instance's state. While its connections drain it is still `InService`, and only the description differs.
fn target(found: InstanceState) -> Option<Target> {
    let description = found.description().unwrap_or_default();
    let state = match found.state() {
        _ if description.contains("deregistration currently in progress") => TargetState::Draining,
        _ if description.contains("not currently registered") => TargetState::Unused,
        Some("InService") => TargetState::Healthy,
        _ => TargetState::Unhealthy,
    };
    Some(Target { instance: found.instance_id?.parse().ok()?, state })
}
