//! Whether a managed node group is outdated, and what EKS is to update it to.

use std::collections::BTreeSet;

use super::launch;
use crate::{
    InstanceId,
    aws::{Group, NodeGroup, NodeGroupVersions},
    text::printable,
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OutdatedNodeGroup {
    pub to: NodeGroupVersions,
    /// How it differs, such as `has Kubernetes 1.32; the cluster has 1.33`.
    pub reason: String,
    /// The instances that the update replaces.
    pub instances: Vec<InstanceId>,
}

impl NodeGroup {
    /// Returns how it is outdated, or `None` if it is not. `group` is its Auto Scaling group, with the members, and
    /// `left` are the instances that earlier updates were to replace. The error says why no update can help.
    pub fn outdated(
        &self,
        group: &Group,
        left: &BTreeSet<InstanceId>,
    ) -> Result<Option<OutdatedNodeGroup>, String> {
        let Self { name, version, release, cluster_version, .. } = self;
        let (mut to, mut reasons) = (self.versions(), Vec::new());
        if !self.has_custom_ami() {
            let recommended = self.recommended_release.as_ref().ok_or_else(|| {
                printable(&format!(
                    "AWS recommends no release of {name}'s AMI type {} for Kubernetes {cluster_version}. Fix: move \
                     its nodes to a group of another type with `offramp roll {name} --to NEW`",
                    self.ami_type
                ))
            })?;
            // AWS withdraws a bad release by recommending an earlier one, so any difference counts.
            if version != cluster_version {
                reasons.push(format!("has Kubernetes {version}; the cluster has {cluster_version}"));
            } else if release != recommended {
                reasons.push(format!("has release {release}; AWS recommends {recommended}"));
            }
            (to.version, to.release_version) = (Some(cluster_version.clone()), Some(recommended.clone()));
        }
        if let Some((template, used)) = self.template.as_ref().filter(|(it, used)| it.latest_version > *used)
        {
            let latest = template.latest_version;
            reasons.push(format!(
                "has version {used} of launch template {}; the latest is {latest}",
                template.name
            ));
            to.launch_template_version = Some(latest);
        }
        let mut members = Vec::from_iter(group.counted_members());
        if reasons.is_empty() {
            // After a failed update, EKS may report versions that only some of the nodes have. EKS's own template
            // does not prove that by itself, as a change of labels may add a version to it too.
            members.retain(|member| {
                left.contains(&member.id) && launch::drift(group, member, None, &[]).is_some()
            });
            reasons
                .extend(members.first().map(|_| "has nodes that an unfinished update has left".to_owned()));
        }
        if reasons.is_empty() && version != cluster_version {
            return Err(printable(&format!(
                "{name} has a custom AMI for Kubernetes {version}, and the cluster has {cluster_version}. Fix: add a \
                 version with a newer AMI to its launch template"
            )));
        }
        Ok((!reasons.is_empty()).then(|| OutdatedNodeGroup {
            to,
            reason: printable(&reasons.join(", and ")),
            instances: members.into_iter().map(|member| member.id.clone()).collect(),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::aws::{LaunchSource, LaunchTemplate, Lifecycle, Member};

    fn current() -> NodeGroup {
        let template =
            LaunchTemplate { id: "lt-1".into(), name: "web".into(), latest_version: 4, ..Default::default() };
        NodeGroup {
            name: "web".into(),
            ami_type: "AL2023_x86_64_STANDARD".into(),
            version: "1.33".into(),
            release: "1.33.5-20260110".into(),
            template: Some((template, 4)),
            cluster_version: "1.33".into(),
            recommended_release: Some("1.33.5-20260110".into()),
            ..NodeGroup::default()
        }
    }

    fn changed(change: fn(&mut NodeGroup)) -> NodeGroup {
        let mut node_group = current();
        change(&mut node_group);
        node_group
    }

    /// A group at version 2 of EKS's own template, whose members have these versions.
    fn behind(versions: &[u64]) -> Group {
        let launch = |version: u64| {
            Some(LaunchSource::Template {
                id: "lt-eks".into(),
                name: "eks".into(),
                version: version.to_string(),
            })
        };
        let member = |(number, version): (u64, &u64)| Member {
            id: InstanceId::numbered(number),
            group: "eks-web".into(),
            lifecycle: Lifecycle("InService".into()),
            protected_from_scale_in: false,
            instance_type: String::new(),
            zone: String::new(),
            launch: launch(*version),
        };
        Group { launch: launch(2), members: (1..).zip(versions).map(member).collect(), ..Group::default() }
    }

    #[test]
    fn any_difference_pins_all_three_versions_and_takes_every_node() {
        assert_eq!(current().outdated(&behind(&[2, 2]), &BTreeSet::new()), Ok(None));
        for (node_group, words) in [
            (changed(|it| it.version = "1.31".into()), "has Kubernetes 1.31; the cluster has 1.33"),
            (changed(|it| it.release = "1.33.4-20251201".into()), "AWS recommends 1.33.5-20260110"),
            (changed(|it| it.release = "1.33.5-20260201".into()), "AWS recommends 1.33.5-20260110"),
            (
                changed(|it| it.template.as_mut().unwrap().1 = 3),
                "version 3 of launch template web; the latest is 4",
            ),
        ] {
            let outdated = node_group.outdated(&behind(&[2, 2]), &BTreeSet::new()).unwrap().unwrap();
            assert!(outdated.reason.contains(words), "{outdated:?}");
            assert_eq!((outdated.to, outdated.instances.len()), (current().versions(), 2));
        }
    }

    #[test]
    fn a_custom_ami_takes_only_a_template_version() {
        let mut custom = NodeGroup { ami_type: "CUSTOM".into(), recommended_release: None, ..current() };
        assert_eq!(custom.outdated(&behind(&[2]), &BTreeSet::new()), Ok(None));
        custom.cluster_version = "1.34".into();
        assert!(
            custom
                .outdated(&behind(&[2]), &BTreeSet::new())
                .unwrap_err()
                .contains("add a version with a newer AMI")
        );
        custom.template.as_mut().unwrap().0.latest_version = 5;
        let to = custom.outdated(&behind(&[2]), &BTreeSet::new()).unwrap().unwrap().to;
        assert_eq!(to.to_string(), "launch template lt-1 version 5");
    }

    #[test]
    fn an_ami_type_with_no_release_for_the_cluster_needs_a_move() {
        let ended = changed(|it| it.recommended_release = None);
        assert!(ended.outdated(&behind(&[2]), &BTreeSet::new()).unwrap_err().contains("--to NEW"));
    }

    #[test]
    fn an_earlier_version_of_the_template_of_eks_counts_only_after_a_failed_update() {
        assert_eq!(current().outdated(&behind(&[1, 2]), &BTreeSet::new()), Ok(None));
        let outdated =
            current().outdated(&behind(&[1, 2]), &[1, 2].map(InstanceId::numbered).into()).unwrap().unwrap();
        assert_eq!((outdated.to, outdated.instances), (current().versions(), vec![InstanceId::numbered(1)]));
    }
}
