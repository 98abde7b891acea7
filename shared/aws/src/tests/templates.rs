use futures::future::try_join_all;
use offramp_core::aws::{Group, LaunchSource};
use offramp_engine::Cloud;

use super::{
    cloud,
    reads::ec2_answer,
    stub::{Asked, Reply, Stub, error},
};

fn launching(name: &str) -> Group {
    let source =
        LaunchSource::Template { id: format!("lt-{name}"), name: name.into(), version: "$Latest".into() };
    Group { launch: Some(source), ..Group::default() }
}

fn templates(asked: &Asked, names: &[&str], latest: usize) -> Reply {
    let item = |name: &&str| {
        format!(
            "<item><launchTemplateId>lt-{name}</launchTemplateId><launchTemplateName>{name}</launchTemplateName>\
             <defaultVersionNumber>1</defaultVersionNumber><latestVersionNumber>{latest}</latestVersionNumber></item>"
        )
    };
    ec2_answer(
        asked,
        &format!("<launchTemplates>{}</launchTemplates>", String::from_iter(names.iter().map(item))),
    )
}

fn version(asked: &Asked, image: &str) -> Reply {
    let item = format!("<item><launchTemplateData><imageId>{image}</imageId></launchTemplateData></item>");
    ec2_answer(asked, &format!("<launchTemplateVersionSet>{item}</launchTemplateVersionSet>"))
}

fn calls(stub: &Stub) -> [usize; 2] {
    ["DescribeLaunchTemplates", "DescribeLaunchTemplateVersions"]
        .map(|action| stub.asked().iter().filter(|asked| asked.field("Action") == action).count())
}

#[tokio::test]
async fn groups_share_one_call_and_a_version_that_names_its_ami_is_read_once() {
    let (cloud, stub) = cloud(|asked, _| match asked.field("Action").as_str() {
        "DescribeLaunchTemplates" => templates(asked, &["a", "b", "c"], 2),
        _ => version(asked, "ami-0a"),
    })
    .await;
    let groups = ["a", "b", "c"].map(launching);
    for expected in [[1, 3], [2, 3]] {
        let found = try_join_all(groups.iter().map(|group| cloud.launch_templates(group))).await.unwrap();
        assert_eq!(Vec::from_iter(found.concat().into_iter().map(|it| it.name)), ["a", "b", "c"]);
        assert_eq!(calls(&stub), expected);
    }
}

#[tokio::test]
async fn a_new_version_and_a_parameters_new_image_are_seen_at_once() {
    let (cloud, _stub) = cloud(|asked, earlier| match asked.field("LaunchTemplateVersion.1").as_str() {
        "" => templates(asked, &["a"], if earlier == 0 { 1 } else { 2 }),
        "1" => version(asked, "ami-0a"),
        _ if asked.field("ResolveAlias") == "true" => version(asked, &format!("ami-0{earlier}")),
        _ => version(asked, "resolve:ssm:/amis/a"),
    })
    .await;
    for expected in [None, Some("ami-04"), Some("ami-06")] {
        let mut found = cloud.launch_templates(&launching("a")).await.unwrap();
        assert_eq!(found[0].parameter_images.remove(&2), expected.map(|image| Ok(image.to_owned())));
    }
}

#[tokio::test]
async fn a_version_that_could_not_be_read_is_asked_for_again() {
    let (cloud, _stub) = cloud(|asked, earlier| match asked.field("Action").as_str() {
        "DescribeLaunchTemplates" => templates(asked, &["a"], 1),
        _ if earlier == 1 => error(asked, 403, "UnauthorizedOperation", "denied"),
        _ if asked.field("ResolveAlias") == "true" => version(asked, "ami-0b"),
        _ => version(asked, "resolve:ssm:/amis/a"),
    })
    .await;
    let image =
        async || cloud.launch_templates(&launching("a")).await.unwrap()[0].parameter_images[&1].clone();
    assert!(image().await.unwrap_err().contains("denied"));
    assert_eq!(image().await.unwrap(), "ami-0b");
}

/// The AMI of each of the groups `a`, `b` and `c`, read side by side once their versions are known, and the calls
/// that resolved a parameter. `a` and `b` name the same one.
async fn resolved_by(resolve: fn(&Asked) -> Reply) -> (Vec<Option<Result<String, String>>>, usize) {
    let (cloud, stub) = cloud(move |asked, _| match asked.field("LaunchTemplateId").as_str() {
        "" => templates(asked, &["a", "b", "c"], 1),
        _ if asked.field("ResolveAlias") == "true" => resolve(asked),
        "lt-c" => version(asked, "resolve:ssm:/amis/gpu"),
        _ => version(asked, "resolve:ssm:/amis/workers"),
    })
    .await;
    let groups = ["a", "b", "c"].map(launching);
    let read = async || try_join_all(groups.iter().map(|group| cloud.launch_templates(group))).await.unwrap();
    read().await;
    let earlier = calls(&stub)[1];
    let images = read().await.concat().into_iter().map(|mut it| it.parameter_images.remove(&1)).collect();
    (images, calls(&stub)[1] - earlier)
}

#[tokio::test]
async fn groups_that_name_the_same_parameter_share_one_call_and_its_refusal() {
    let (images, calls) = resolved_by(|asked| match asked.field("LaunchTemplateId").as_str() {
        "lt-c" => version(asked, "ami-0c"),
        _ => version(asked, "ami-0a"),
    })
    .await;
    assert_eq!(images, ["ami-0a", "ami-0a", "ami-0c"].map(|image| Some(Ok(image.to_owned()))));
    assert_eq!(calls, 2);

    let (images, calls) = resolved_by(|asked| error(asked, 403, "UnauthorizedOperation", "denied")).await;
    assert!(images.into_iter().all(|image| image.unwrap().unwrap_err().contains("denied")));
    assert_eq!(calls, 2);
}

#[tokio::test]
async fn one_groups_deleted_version_does_not_hide_the_parameter_from_another() {
    let deleting_a: fn(&Asked) -> Reply = |asked| match asked.field("LaunchTemplateId").as_str() {
        "lt-a" => error(asked, 400, "InvalidLaunchTemplateId.VersionNotFound", ""),
        _ => version(asked, "ami-0b"),
    };
    let deleting_b: fn(&Asked) -> Reply = |asked| match asked.field("LaunchTemplateId").as_str() {
        "lt-b" => error(asked, 400, "InvalidLaunchTemplateId.NotFound", ""),
        _ => version(asked, "ami-0b"),
    };
    assert_eq!(resolved_by(deleting_a).await.0[1], Some(Ok("ami-0b".to_owned())));
    assert_eq!(resolved_by(deleting_b).await.0[0], Some(Ok("ami-0b".to_owned())));
}

#[tokio::test]
async fn only_a_call_by_id_proves_a_template_deleted() {
    let (cloud, _stub) = cloud(|asked, _| match asked.field("LaunchTemplateId.1").as_str() {
        "lt-unlisted" => templates(asked, &["unlisted"], 1),
        "lt-deleted" => error(asked, 400, "InvalidLaunchTemplateId.NotFound", ""),
        _ if asked.field("Action") == "DescribeLaunchTemplates" => templates(asked, &["listed"], 1),
        _ => version(asked, "ami-0a"),
    })
    .await;
    let groups = ["listed", "unlisted", "deleted"].map(launching);
    let found = try_join_all(groups.iter().map(|group| cloud.launch_templates(group))).await.unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(Vec::len)), [1, 1, 0]);
}
