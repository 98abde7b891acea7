//! What EKS says of a cluster, and how to sign in to it.

mod connector;
mod token;

use aws_sdk_eks::types::{Cluster, Nodegroup};
pub use connector::EksConnector;
use offramp_engine::{ApiError, ApiErrorKind, Result};

use crate::{Account, call::AwsCall};

pub(crate) const DESCRIBE_CLUSTER: AwsCall = AwsCall::repeatable("eks:DescribeCluster");
pub(crate) const DESCRIBE_NODE_GROUP: AwsCall = AwsCall::repeatable("eks:DescribeNodegroup");
const NOT_FOUND: &str = "ResourceNotFoundException";

impl Account {
    /// Describes a cluster. Returns `None` only if EKS says that there is no such cluster.
    pub async fn cluster(&self, name: &str) -> Result<Option<Cluster>> {
        let request = self.eks().describe_cluster().name(name);
        match DESCRIBE_CLUSTER.send(|| request.clone().send()).await {
            Err(failure) if failure.is(NOT_FOUND) => Ok(None),
            answer => answer?.cluster.map(Some).ok_or_else(|| DESCRIBE_CLUSTER.lacks("cluster")),
        }
    }

    pub async fn node_group(&self, cluster: &str, name: &str) -> Result<Option<Nodegroup>> {
        let request = self.eks().describe_nodegroup().cluster_name(cluster).nodegroup_name(name);
        match DESCRIBE_NODE_GROUP.send(|| request.clone().send()).await {
            Err(failure) if failure.is(NOT_FOUND) => Ok(None),
            answer => answer?.nodegroup.map(Some).ok_or_else(|| DESCRIBE_NODE_GROUP.lacks("node group")),
        }
    }
}

pub(crate) fn no_such_cluster(account: &Account, name: &str) -> ApiError {
    ApiError::cloud(
        ApiErrorKind::Refused,
        format!("EKS has no cluster named {name:?} in {}", account.region()),
    )
}
