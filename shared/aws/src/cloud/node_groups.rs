//! Managed node groups, what they could be updated to, and EKS's updates of them.

use aws_sdk_eks::types::{
    ClusterStatus, ErrorDetail, LaunchTemplateSpecification, Nodegroup, NodegroupStatus, UpdateStatus,
};
use http::{Request, header::CONTENT_TYPE};
use offramp_core::{
    aws::{LaunchTemplate, NodeGroup, UpdateRequest, UpdateState},
    text::some_of,
};
use offramp_engine::{ApiError, ApiErrorKind, Result};
use serde_json::{Value, json};

use super::{AwsCloud, signals, signed};
use crate::{
    call::AwsCall,
    eks::{DESCRIBE_CLUSTER, DESCRIBE_NODE_GROUP, no_such_cluster},
};

const DESCRIBE_UPDATE: AwsCall = AwsCall::repeatable("eks:DescribeUpdate");
/// A repeat is left to the next sweep, which first looks at the gates again.
const UPDATE: AwsCall = AwsCall::once("eks:UpdateNodegroupVersion");

pub(super) fn is_busy(node_group: &Nodegroup) -> bool {
    use NodegroupStatus::{Creating, Deleting, Updating};
    matches!(node_group.status, Some(Creating | Updating | Deleting))
}

impl AwsCloud {
    pub(super) async fn read_node_group(&self, name: &str) -> Result<Option<NodeGroup>> {
        let (account, cluster) = (&self.account, &self.cluster);
        let (found, described) =
            futures::try_join!(account.node_group(cluster, name), account.cluster(cluster))?;
        let Some(found) = found else { return Ok(None) };
        let cluster = described.ok_or_else(|| no_such_cluster(account, cluster))?;
        let mut node_group = NodeGroup {
            name: name.to_owned(),
            is_busy: is_busy(&found),
            template: self.read_template(found.launch_template()).await?,
            ami_type: found.ami_type.ok_or_else(|| DESCRIBE_NODE_GROUP.lacks("AMI type"))?.as_str().into(),
            version: found.version.ok_or_else(|| DESCRIBE_NODE_GROUP.lacks("version"))?,
            release: found.release_version.unwrap_or_default(),
            cluster_is_updating: cluster.status == Some(ClusterStatus::Updating),
            cluster_version: cluster.version.ok_or_else(|| DESCRIBE_CLUSTER.lacks("version"))?,
            recommended_release: None,
        };
        if let Some(parameter) = node_group.release_parameter() {
            let value = self.public_parameter(&parameter).await?;
            node_group.recommended_release = value.and_then(|value| node_group.release_in(&value));
        }
        Ok(Some(node_group))
    }

    async fn read_template(
        &self,
        used: Option<&LaunchTemplateSpecification>,
    ) -> Result<Option<(LaunchTemplate, u64)>> {
        let Some(used) = used else { return Ok(None) };
        let (id, name) = (used.id().unwrap_or_default(), used.name().unwrap_or_default());
        let template = self.templates.versions_of(id, name).await?.ok_or_else(|| {
            ApiError::cloud(
                ApiErrorKind::Refused,
                format!("the node group's launch template {id} is deleted"),
            )
        })?;
        let version = template.number_of(used.version().unwrap_or_default());
        Ok(Some((template, version.ok_or_else(|| DESCRIBE_NODE_GROUP.lacks("template version"))?)))
    }

    /// Returns the parameter's value, or `None` if it does not exist.
    async fn public_parameter(&self, name: &str) -> Result<Option<String>> {
        let request = Request::post(signed::endpoint(&self.account, "SSM", "ssm") + "/")
            .header(CONTENT_TYPE, "application/x-amz-json-1.1")
            .header("x-amz-target", "AmazonSSM.GetParameters")
            .body(json!({"Names": [name]}).to_string());
        let answer: Value = signals::read(&self.account, "ssm:GetParameters", "ssm", request).await?;
        Ok(answer["Parameters"][0]["Value"].as_str().map(Into::into))
    }

    pub(super) async fn update_node_group(&self, asked: &UpdateRequest) -> Result<String> {
        let UpdateRequest { node_group, to, client_token } = asked;
        let template = to.launch_template_id.as_ref().zip(to.launch_template_version).map(|(id, version)| {
            LaunchTemplateSpecification::builder().id(id).version(version.to_string()).build()
        });
        let request = (self.account.eks().update_nodegroup_version())
            .cluster_name(&self.cluster)
            .nodegroup_name(node_group)
            .set_version(to.version.clone())
            .set_release_version(to.release_version.clone())
            .set_launch_template(template)
            .client_request_token(client_token)
            .force(false);
        match UPDATE.send(|| request.clone().send()).await {
            Err(failure) if failure.is("ResourceInUseException") => {
                Err(ApiError { kind: ApiErrorKind::Busy, ..failure.error })
            }
            answer => answer?.update.and_then(|update| update.id).ok_or_else(|| UPDATE.lacks("update id")),
        }
    }

    pub(super) async fn describe_update(&self, node_group: &str, id: &str) -> Result<UpdateState> {
        let request =
            self.account.eks().describe_update().name(&self.cluster).nodegroup_name(node_group).update_id(id);
        let update = DESCRIBE_UPDATE.send(|| request.clone().send()).await?.update;
        let update = update.ok_or_else(|| DESCRIBE_UPDATE.lacks("update"))?;
        Ok(match update.status {
            Some(UpdateStatus::Successful) => UpdateState::Successful,
            Some(UpdateStatus::Failed | UpdateStatus::Cancelled) => {
                UpdateState::Failed(update.errors().iter().map(describe_error).collect())
            }
            _ => UpdateState::InProgress,
        })
    }
}

fn describe_error(error: &ErrorDetail) -> String {
    let code = error.error_code().map_or("Unknown", |code| code.as_str());
    let resources = some_of(error.resource_ids());
    let resources = if resources.is_empty() { resources } else { format!(" ({resources})") };
    format!("{code}: {}{resources}", error.error_message().unwrap_or_default())
}
