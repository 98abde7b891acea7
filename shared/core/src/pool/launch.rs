//! What an Auto Scaling group launches, and how a member differs from that.

use crate::aws::{Group, Instance, LaunchSource, LaunchTemplate, Member};

pub(super) fn target(group: &Group, templates: &[LaunchTemplate]) -> String {
    let with_image = |source| {
        let image = parameter_image(source, templates).and_then(|image| image.as_ref().ok());
        describe(&resolve(source, templates)) + &image.map(|image| format!(" ({image})")).unwrap_or_default()
    };
    let images = group.image_overrides.iter().map(|(_, image)| image.clone());
    let mut sources: Vec<_> = group.launch_sources().map(with_image).chain(images).collect();
    sources.dedup();
    sources.join(", ")
}

pub(super) fn unknown_image(group: &Group, templates: &[LaunchTemplate]) -> Option<String> {
    let why = group.launch_sources().find_map(|source| parameter_image(source, templates)?.as_ref().err())?;
    Some(format!("the SSM parameter that names the AMI of {} cannot be read: {why}", group.name))
}

pub(super) fn drift(
    group: &Group,
    member: &Member,
    instance: Option<&Instance>,
    templates: &[LaunchTemplate],
) -> Option<String> {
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
    if let Some(same) = has.as_ref().and_then(|has| wanted.iter().find(|wanted| is_same(has, wanted))) {
        return image_drift(group, member, instance?.image.as_ref()?, parameter_image(same, templates));
    }
    let has = has.as_ref().map_or("an earlier launch configuration".to_owned(), describe);
    Some(format!("has {has}; the group uses {}", describe(wanted.first()?)))
}

/// Returns how the member's AMI differs from the group's. An AMI can change while the template's version does not.
fn image_drift(
    group: &Group,
    member: &Member,
    has: &String,
    by_parameter: Option<&Result<String, String>>,
) -> Option<String> {
    let overrides = |of_type: Option<&String>| {
        let matching = group.image_overrides.iter().filter(|(other, _)| other.as_ref() == of_type);
        matching.map(|(_, image)| image).collect::<Vec<_>>()
    };
    let mut wanted = overrides(Some(&member.instance_type));
    if wanted.is_empty() {
        wanted.push(by_parameter?.as_ref().ok()?);
        wanted.extend(overrides(None));
    }
    let differs = wanted.iter().all(|image| image.starts_with("ami-") && *image != has);
    differs.then(|| format!("has {has}; the group uses {}", wanted[0]))
}

fn parameter_image<'a>(
    source: &LaunchSource,
    templates: &'a [LaunchTemplate],
) -> Option<&'a Result<String, String>> {
    let LaunchSource::Template { version, .. } = source else { return None };
    let template = templates.iter().find(|template| template.is_named_by(source))?;
    template.parameter_images.get(&template.number_of(version)?)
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

pub(super) fn resolve(source: &LaunchSource, templates: &[LaunchTemplate]) -> LaunchSource {
    let LaunchSource::Template { version, .. } = source else { return source.clone() };
    let Some(template) = templates.iter().find(|it| it.is_named_by(source)) else { return source.clone() };
    let version = template.number_of(version).map_or(version.clone(), |number| number.to_string());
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
    use std::collections::BTreeMap;

    use jiff::Timestamp;

    use super::*;
    use crate::{
        InstanceId,
        aws::{InstanceState, Lifecycle},
    };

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
            parameter_images: BTreeMap::from([
                (4, Ok("ami-new".into())),
                (5, Ok("ami-old".into())),
                (6, Err("denied".into())),
            ]),
            ..LaunchTemplate::default()
        });
        let instance = Instance {
            id: member.id.clone(),
            state: InstanceState::Running,
            launched_at: Timestamp::UNIX_EPOCH,
            zone: member.zone.clone(),
            private_dns_name: None,
            image: Some("ami-old".into()),
            tags: BTreeMap::new(),
            operated_by_aws: false,
            tags_in_metadata: false,
        };
        drift(&group, &member, Some(&instance), &templates)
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
    fn a_new_image_outdates_an_instance_of_the_same_version() {
        let by_parameter =
            |version| reason(launching(template("x86", version)), "m5.large", Some(template("x86", version)));
        assert_eq!(by_parameter("4").unwrap(), "has ami-old; the group uses ami-new");
        assert_eq!((by_parameter("5"), by_parameter("6")), (None, None));

        let by_override = |of_type: &str, image: &str| {
            let image_overrides = vec![(Some(of_type.into()), image.into())];
            reason(
                Group { image_overrides, ..launching(template("x86", "2")) },
                "m5.large",
                Some(template("x86", "2")),
            )
        };
        assert_eq!(by_override("m5.large", "ami-new").unwrap(), "has ami-old; the group uses ami-new");
        assert_eq!((by_override("m5.large", "ami-old"), by_override("c5.large", "ami-new")), (None, None));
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
