//! Whether the cluster's settings let the functions connect. This needs no deployment.

use aws_sdk_eks::types::{AuthenticationMode, Cluster, VpcConfigResponse};
use offramp_aws::preflight::Check;

use crate::connection::installation::Installation;

pub fn judge(cluster: &Cluster, installation: Option<&Installation>) -> Vec<Check> {
    let in_vpc = installation.is_some_and(|found| found.functions.iter().all(|function| function.in_vpc));
    let endpoint = cluster.resources_vpc_config().map(|vpc| endpoint(vpc, in_vpc));
    [access_entries(cluster)].into_iter().chain(endpoint).collect()
}

fn access_entries(cluster: &Cluster) -> Check {
    const NAME: &str = "access-entries";
    match cluster.access_config().and_then(|access| access.authentication_mode()) {
        None | Some(AuthenticationMode::ConfigMap) => Check::failed(
            NAME,
            "the cluster authenticates only through the aws-auth ConfigMap, and Offramp needs EKS access entries",
            format!(
                "run `aws eks update-cluster-config --name {} --access-config \
                 authenticationMode=API_AND_CONFIG_MAP`; aws-auth keeps working, but this cannot be undone",
                cluster.name().unwrap_or_default()
            ),
        ),
        Some(mode) => Check::passed(NAME, format!("the authentication mode is {mode}")),
    }
}

fn endpoint(vpc: &VpcConfigResponse, in_vpc: bool) -> Check {
    const NAME: &str = "endpoint";
    let ranges = vpc.public_access_cidrs();
    let limit = match vpc.endpoint_public_access {
        false => "private",
        true if ranges.is_empty() || ranges.iter().any(|range| range == "0.0.0.0/0") => {
            return Check::passed(NAME, "the cluster's API endpoint is public");
        }
        true => "restricted by address",
    };
    if in_vpc {
        return Check::passed(
            NAME,
            format!("the cluster's API endpoint is {limit}, and the functions are in a VPC"),
        );
    }
    let mut fix = format!(
        "deploy with SubnetIds set to private subnets of {} and SecurityGroupIds={}",
        vpc.vpc_id().unwrap_or("the cluster's VPC"),
        vpc.cluster_security_group_id().unwrap_or("the cluster's security group"),
    );
    if !vpc.endpoint_private_access {
        fix += ", and switch on the private endpoint or allow those subnets' NAT address";
    }
    Check::failed(
        NAME,
        format!("the cluster's API endpoint is {limit}, so Lambda functions outside a VPC cannot reach it"),
        fix,
    )
}

#[cfg(test)]
mod tests {
    use aws_sdk_eks::types::AccessConfigResponse;
    use offramp_aws::preflight::CheckStatus::Failed;

    use super::*;
    use crate::{commands::doctor::checks::assert_findings, connection::installation::tests::installation};

    fn cluster(mode: AuthenticationMode, public_to: Option<&str>) -> Cluster {
        let vpc = VpcConfigResponse::builder().cluster_security_group_id("sg-1");
        let vpc =
            vpc.endpoint_public_access(public_to.is_some()).endpoint_private_access(public_to.is_none());
        let vpc = vpc.public_access_cidrs(public_to.unwrap_or("0.0.0.0/0")).build();
        let access = AccessConfigResponse::builder().authentication_mode(mode).build();
        Cluster::builder().name("demo").access_config(access).resources_vpc_config(vpc).build()
    }

    #[test]
    fn what_would_stop_a_deployment_is_found_before_it() {
        let open = Some("0.0.0.0/0");
        assert_findings(&judge(&cluster(AuthenticationMode::Api, open), None), &[]);
        assert_findings(
            &judge(&cluster(AuthenticationMode::ConfigMap, open), None),
            &[(Failed, "--name demo")],
        );
        assert_findings(
            &judge(&cluster(AuthenticationMode::Api, None), None),
            &[(Failed, "SecurityGroupIds=sg-1")],
        );
        let restricted = cluster(AuthenticationMode::Api, Some("192.0.2.0/24"));
        assert_findings(&judge(&restricted, None), &[(Failed, "NAT address")]);
    }

    #[test]
    fn a_private_endpoint_is_fine_once_every_function_is_in_a_vpc() {
        let (private, mut found) = (cluster(AuthenticationMode::Api, None), installation(&[]));
        found.functions.iter_mut().skip(1).for_each(|function| function.in_vpc = true);
        assert_findings(&judge(&private, Some(&found)), &[(Failed, "private")]);
        found.functions[0].in_vpc = true;
        assert_findings(&judge(&private, Some(&found)), &[]);
    }
}
