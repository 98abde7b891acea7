//! Which of a group's instances a roll replaces, and why.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{RollInstance, RollSpec, RollState};
use crate::account::{Group, Instance, LaunchSource, LaunchTemplate, Member};

/// Why this group cannot be rolled now.
pub fn refusal(group: &Group, refreshing: bool) -> Option<String> {
    let name = &group.name;
    if let Some(node_group) = group.node_group() {
        Some(format!(
            "{name} belongs to the EKS managed node group {node_group}, whose new AMIs and templates come through \
             EKS: run `aws eks update-nodegroup-version`"
        ))
    } else if refreshing {
        Some(format!("an instance refresh is under way in {name}: wait for it, or cancel it"))
    } else if group.is_torn_down() {
        Some(format!("{name} is being deleted or has a maximum size of 0"))
    } else if group.suspends("Launch") {
        Some(format!("{name} cannot launch replacements: resume its Launch process"))
    } else {
        None
    }
}

/// What the group launches from now, with `$Latest` and `$Default` resolved.
pub fn target(group: &Group, templates: &[LaunchTemplate]) -> String {
    let overrides = group.launch_overrides.iter().map(|(_, source)| source);
    let mut sources: Vec<_> =
        group.launch.iter().chain(overrides).map(|s| describe(&resolve(s, templates))).collect();
    sources.dedup();
    sources.join(", ")
}

/// Oldest first. Standby and warm-pool instances are left alone.
pub fn outdated(
    group: &Group,
    templates: &[LaunchTemplate],
    instances: &[Instance],
    spec: &RollSpec,
    now: Timestamp,
) -> Vec<RollInstance> {
    let launched: BTreeMap<_, _> =
        instances.iter().map(|instance| (&instance.id, instance.launched_at)).collect();
    let mut members: Vec<_> = group.members.iter().filter(|member| member.lifecycle.is_capacity()).collect();
    members.sort_by_key(|member| (launched.get(&member.id), &member.id));
    let to_replace = |member: &Member| {
        let too_old =
            spec.older_than.filter(|age| launched.get(&member.id).is_some_and(|at| *at + age.0 <= now));
        let reason = drift(group, member, templates)
            .or(too_old.map(|age| format!("older than {age}")))
            .or(spec.all.then(|| "all instances were asked for".to_owned()))?;
        Some(RollInstance {
            id: member.id.clone(),
            reason,
            state: RollState::Waiting,
            blocker: None,
            harm: None,
        })
    };
    members.into_iter().filter_map(to_replace).collect()
}

fn drift(group: &Group, member: &Member, templates: &[LaunchTemplate]) -> Option<String> {
    let overrides_for = |instance_type: Option<&String>| {
        let matching = group.launch_overrides.iter().filter(|(of_type, _)| of_type.as_ref() == instance_type);
        matching.map(|(_, source)| source).collect::<Vec<_>>()
    };
    // An override that selects by attributes names no type, so any instance may have come from it.
    let mut wanted = overrides_for(Some(&member.instance_type));
    if wanted.is_empty() {
        wanted.extend(group.launch.iter().chain(overrides_for(None)));
    }
    let wanted: Vec<_> = wanted.into_iter().map(|source| resolve(source, templates)).collect();
    let has = member.launch.as_ref().map(|source| resolve(source, templates));
    if has.as_ref().is_some_and(|has| wanted.iter().any(|wanted| is_same(has, wanted))) {
        return None;
    }
    let has = has.as_ref().map_or("an earlier launch configuration".to_owned(), describe);
    Some(format!("has {has}; the group uses {}", describe(wanted.first()?)))
}

fn is_same(one: &LaunchSource, other: &LaunchSource) -> bool {
    match (one, other) {
        (
            LaunchSource::Template { id, version, .. },
            LaunchSource::Template { id: other_id, version: other, .. },
        ) => {
            // A version that could not be resolved proves nothing.
            id == other_id && (version == other || other.starts_with('$'))
        }
        _ => one == other,
    }
}

fn resolve(source: &LaunchSource, templates: &[LaunchTemplate]) -> LaunchSource {
    let LaunchSource::Template { id, name, version } = source else { return source.clone() };
    let is_it =
        |template: &&LaunchTemplate| if id.is_empty() { template.name == *name } else { template.id == *id };
    let Some(template) = templates.iter().find(is_it) else { return source.clone() };
    let version = match version.as_str() {
        "$Latest" => template.latest_version.to_string(),
        "$Default" | "" => template.default_version.to_string(),
        number => number.to_owned(),
    };
    LaunchSource::Template { id: template.id.clone(), name: template.name.clone(), version }
}

fn describe(source: &LaunchSource) -> String {
    match source {
        LaunchSource::Template { name, version, .. } => format!("launch template {name} version {version}"),
        LaunchSource::Configuration(name) => format!("launch configuration {name}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{InstanceId, account::Lifecycle};

    fn template(name: &str, version: &str) -> LaunchSource {
        LaunchSource::Template { id: format!("lt-{name}"), name: name.into(), version: version.into() }
    }

    fn reason(group: Group, instance_type: &str, launch: Option<LaunchSource>) -> Option<String> {
        let member = Member {
            id: InstanceId::numbered(1),
            group: String::new(),
            lifecycle: Lifecycle("InService".into()),
            protected_from_scale_in: false,
            instance_type: instance_type.into(),
            zone: "eu-west-1a".into(),
            launch,
        };
        let templates = ["x86", "arm"].map(|name| LaunchTemplate {
            id: format!("lt-{name}"),
            name: name.into(),
            default_version: 2,
            latest_version: 3,
        });
        let group = Group { members: vec![member], ..group };
        outdated(&group, &templates, &[], &RollSpec::default(), Timestamp::UNIX_EPOCH)
            .pop()
            .map(|found| found.reason)
    }

    fn launching(source: LaunchSource) -> Group {
        Group { launch: Some(source), ..Group::default() }
    }

    #[test]
    fn latest_and_default_are_resolved_before_comparing() {
        assert_eq!(
            reason(launching(template("x86", "$Default")), "m5.large", Some(template("x86", "2"))),
            None
        );
        assert_eq!(
            reason(launching(template("x86", "$Latest")), "m5.large", Some(template("x86", "2"))).unwrap(),
            "has launch template x86 version 2; the group uses launch template x86 version 3"
        );
    }

    #[test]
    fn an_override_decides_for_its_instance_type() {
        let mixed = || Group {
            launch_overrides: vec![(Some("m6g.large".into()), template("arm", "$Latest"))],
            ..launching(template("x86", "2"))
        };
        assert_eq!(reason(mixed(), "m6g.large", Some(template("arm", "3"))), None);
        assert_eq!(reason(mixed(), "m5.large", Some(template("x86", "2"))), None);
        assert!(reason(mixed(), "m6g.large", Some(template("arm", "2"))).unwrap().ends_with("arm version 3"));
    }

    #[test]
    fn a_replaced_launch_configuration_outdates_its_instances() {
        let current = LaunchSource::Configuration("v2".into());
        assert_eq!(reason(launching(current.clone()), "m5.large", Some(current.clone())), None);
        assert_eq!(
            reason(launching(current), "m5.large", None).unwrap(),
            "has an earlier launch configuration; the group uses launch configuration v2"
        );
    }
}
