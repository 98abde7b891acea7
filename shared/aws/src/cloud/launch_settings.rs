//! Changes what a group launches: the parameter that names its AMI, or its launch template version.

use aws_sdk_autoscaling::types::LaunchTemplateSpecification;
use http::{Request, header::CONTENT_TYPE};
use offramp_core::pool::Revert;
use offramp_engine::Result;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{signals, signed};
use crate::{Account, call::AwsCall};

impl Account {
    pub(crate) async fn put_image_parameter(&self, name: &str, image: &str) -> Result<()> {
        let body = json!({"Name": name, "Value": image, "Type": "String", "DataType": "aws:ec2:image", "Overwrite": true});
        let request = Request::post(signed::endpoint(self, "SSM", "ssm") + "/")
            .header(CONTENT_TYPE, "application/x-amz-json-1.1")
            .header("x-amz-target", "AmazonSSM.PutParameter")
            .body(body.to_string());
        signals::read::<IgnoredAny>(self, "ssm:PutParameter", "ssm", request).await.map(drop)
    }

    /// Makes the change, which only a person's credentials allow.
    pub async fn revert(&self, revert: &Revert) -> Result<()> {
        if let Some((name, image)) = revert.parameter.as_ref().zip(revert.to.image.as_ref()) {
            self.put_image_parameter(name, image).await?;
        }
        if !revert.sets_version {
            return Ok(());
        }
        let describe =
            self.autoscaling().describe_auto_scaling_groups().auto_scaling_group_names(&revert.group);
        let found = AwsCall::repeatable("autoscaling:DescribeAutoScalingGroups")
            .send(|| describe.clone().send())
            .await?;
        let mixed =
            found.auto_scaling_groups.into_iter().flatten().find_map(|group| group.mixed_instances_policy);
        let template = LaunchTemplateSpecification::builder()
            .launch_template_id(&revert.to.template_id)
            .version(revert.to.version.to_string())
            .build();
        let update = self.autoscaling().update_auto_scaling_group().auto_scaling_group_name(&revert.group);
        let update = match mixed {
            // The policy is sent whole. A launch template by itself would replace it.
            Some(mut mixed) => {
                mixed
                    .launch_template
                    .iter_mut()
                    .for_each(|it| it.launch_template_specification = Some(template.clone()));
                update.mixed_instances_policy(mixed)
            }
            None => update.launch_template(template),
        };
        AwsCall::repeatable("autoscaling:UpdateAutoScalingGroup").send(|| update.clone().send()).await?;
        Ok(())
    }
}
