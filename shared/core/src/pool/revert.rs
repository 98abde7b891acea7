//! What a group launched before, and the change that has it launch that again.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::launch;
use crate::{
    InstanceId,
    aws::{Group, Instance, LaunchSource, LaunchTemplate},
};

/// The launch template version and the AMI that an instance was launched from.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LaunchSettings {
    pub template_id: String,
    pub template_name: String,
    pub version: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
}

impl LaunchSettings {
    /// Returns what most of these members were launched from. Auto Scaling forgets an earlier launch configuration.
    pub(crate) fn of_most(
        group: &Group,
        ids: &BTreeSet<&InstanceId>,
        instances: &BTreeMap<InstanceId, Instance>,
    ) -> Option<Self> {
        let mut counts = BTreeMap::<Self, usize>::new();
        for member in group.members.iter().filter(|member| ids.contains(&member.id)) {
            if let Some(LaunchSource::Template { id, name, version }) = member.launch.clone()
                && let Ok(version) = version.parse()
            {
                let image = instances.get(&member.id).and_then(|instance| instance.image.clone());
                *counts.entry(Self { template_id: id, template_name: name, version, image }).or_default() +=
                    1;
            }
        }
        counts.into_iter().max_by_key(|(_, count)| *count).map(|(settings, _)| settings)
    }

    pub fn source(&self) -> LaunchSource {
        let (id, name) = (self.template_id.clone(), self.template_name.clone());
        LaunchSource::Template { id, name, version: self.version.to_string() }
    }
}

impl fmt::Display for LaunchSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "launch template {} version {}", self.template_name, self.version)?;
        self.image.iter().try_for_each(|image| write!(f, " ({image})"))
    }
}

/// The change that has a group launch earlier settings again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Revert {
    pub group: String,
    pub to: LaunchSettings,
    /// The group has to name that template and version again.
    pub sets_version: bool,
    /// The `$Latest` or `$Default` that the group then no longer follows.
    pub stops_following: Option<String>,
    /// The SSM parameter that has to name that AMI again.
    pub parameter: Option<String>,
    #[serde(skip)]
    has_mixed_policy: bool,
    /// An override has a template or an AMI of its own, so one setting does not tell what the group launched.
    #[serde(skip)]
    has_overrides: bool,
}

impl Revert {
    /// `templates` are the group's. It sees a changed parameter only if they have that of the earlier version.
    pub fn of(group: &Group, templates: &[LaunchTemplate], to: &LaunchSettings) -> Self {
        let parameter = templates.iter().filter(|it| it.id == to.template_id).find_map(|template| {
            let image = template.parameter_images.get(&to.version)?.as_ref().ok()?;
            template.parameters.get(&to.version).filter(|_| to.image.as_ref().is_some_and(|it| it != image))
        });
        let sets_version =
            group.launch.as_ref().map(|it| launch::resolve(it, templates)) != Some(to.source());
        let stops_following = match &group.launch {
            Some(LaunchSource::Template { version, .. }) if sets_version && version.starts_with('$') => {
                Some(version.clone())
            }
            _ => None,
        };
        Self {
            group: group.name.clone(),
            to: to.clone(),
            sets_version,
            stops_following,
            parameter: parameter.cloned(),
            has_mixed_policy: group.has_mixed_policy,
            has_overrides: !group.launch_overrides.is_empty() || !group.image_overrides.is_empty(),
        }
    }

    /// Whether the group launches those settings already.
    pub fn is_empty(&self) -> bool {
        !self.sets_version && self.parameter.is_none() && !self.has_overrides
    }

    /// Whether `offramp roll --rollback` can make the change.
    pub fn can_be_made(&self) -> bool {
        !self.has_overrides && !self.needs_new_version()
    }

    /// Whether the parameter is AWS's or another account's, or is named with a label or a version.
    fn needs_new_version(&self) -> bool {
        self.parameter.as_ref().is_some_and(|name| name.starts_with("/aws/") || name.contains(':'))
    }
}

/// Says what to change, with the AWS CLI's command where one does it.
impl fmt::Display for Revert {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let LaunchSettings { template_id: id, template_name: name, version, image } = &self.to;
        let image = image.as_deref().unwrap_or_default();
        if self.has_overrides {
            return write!(
                f,
                "undo the change to its mixed instances policy; most instances had {}",
                self.to
            );
        }
        if self.needs_new_version() {
            return write!(
                f,
                "set the group to a new version of launch template {name} that names {image} itself (`aws ec2 \
                 create-launch-template-version --launch-template-id {id} --source-version {version} \
                 --launch-template-data ImageId={image}`)"
            );
        }
        let how = match self.has_mixed_policy {
            true => "in its mixed instances policy".to_owned(),
            false => format!(
                "(`aws autoscaling update-auto-scaling-group --auto-scaling-group-name '{}' --launch-template \
                 LaunchTemplateId={id},Version={version}`)",
                self.group.replace('\'', r"'\''")
            ),
        };
        let of_group = self
            .sets_version
            .then(|| format!("set the group to launch template {name} version {version} {how}"));
        let of_parameter = self.parameter.as_ref().map(|name| {
            format!(
                "set the parameter {name} to {image} (`aws ssm put-parameter --name {name} --value {image} --type \
                 String --data-type aws:ec2:image --overwrite`)"
            )
        });
        f.write_str(&Vec::from_iter(of_group.into_iter().chain(of_parameter)).join(" and "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn revert(version: &str, parameter: Option<&str>, change: fn(&mut Group)) -> Revert {
        let (id, name) = ("lt-1".to_owned(), "web".to_owned());
        let launch = LaunchSource::Template { id: id.clone(), name: name.clone(), version: version.into() };
        let mut group = Group { name: "it's web".into(), launch: Some(launch), ..Group::default() };
        change(&mut group);
        let template = LaunchTemplate {
            id: id.clone(),
            name: name.clone(),
            default_version: 1,
            latest_version: 2,
            parameter_images: parameter.iter().map(|_| (1, Ok("ami-new".into()))).collect(),
            parameters: parameter.iter().map(|name| (1, (*name).into())).collect(),
        };
        let to = LaunchSettings {
            template_id: id,
            template_name: name,
            version: 1,
            image: Some("ami-old".into()),
        };
        Revert::of(&group, &[template], &to)
    }

    #[test]
    fn each_way_of_naming_an_image_has_its_own_way_back() {
        assert!(revert("$Default", None, |_| {}).is_empty());
        let overridden: fn(&mut Group) = |group| group.image_overrides.push((None, "ami-new".into()));
        for (revert, can_be_made, words) in [
            (
                revert("$Latest", None, |_| {}),
                true,
                r"'it'\''s web' --launch-template LaunchTemplateId=lt-1,Version=1",
            ),
            (
                revert("2", None, |group| group.has_mixed_policy = true),
                true,
                "version 1 in its mixed instances policy",
            ),
            (revert("1", Some("/amis/web"), |_| {}), true, "put-parameter --name /amis/web --value ami-old"),
            (revert("2", Some("/amis/web"), |_| {}), true, "Version=1`) and set the parameter /amis/web"),
            (
                revert("1", Some("/aws/service/eks/image_id"), |_| {}),
                false,
                "--source-version 1 --launch-template-data",
            ),
            (revert("1", Some("arn:aws:ssm:eu-west-1:1:parameter/web"), |_| {}), false, "ImageId=ami-old"),
            (
                revert("1", None, overridden),
                false,
                "most instances had launch template web version 1 (ami-old)",
            ),
        ] {
            assert_eq!((revert.is_empty(), revert.can_be_made()), (false, can_be_made), "{revert}");
            assert!(revert.to_string().contains(words), "{revert}");
        }
    }
}
