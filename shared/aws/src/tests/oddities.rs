//! One absurd entry beside sound ones.

use offramp_core::{
    InstanceId,
    aws::{Transition, ownership::TagMatch},
    minutes,
};
use offramp_engine::{ApiErrorKind, Cloud, Members, Resize};

use super::{
    cloud,
    reads::{RUNNING, SIZES, ec2_answer},
    stub::query_answer,
};

fn ids<const N: usize>() -> [InstanceId; N] {
    std::array::from_fn(|index| InstanceId::numbered(index as u64))
}

fn any_tag() -> TagMatch {
    TagMatch { key: "k".into(), value: None }
}

#[tokio::test]
async fn an_absurd_group_is_listed_as_one_that_cannot_scale() {
    let group = |name: &str, sizes: &str, member: &str| {
        format!(
            "<member><AutoScalingGroupName>{name}</AutoScalingGroupName>{sizes}<Tags><member><Key>k</Key></member></Tags>\
             <Instances><member><InstanceId>{member}</InstanceId></member></Instances></member>"
        )
    };
    let id = InstanceId::numbered(1).to_string();
    let groups = [
        group("sound", SIZES, &id),
        group("huge", &SIZES.replace('5', "2147483647"), &id),
        group("negative", &SIZES.replace('2', "-2"), &id),
        group("no-maximum", "<MinSize>0</MinSize><DesiredCapacity>2</DesiredCapacity>", &id),
        group("odd-member", SIZES, "i-*"),
        group("", SIZES, &id),
    ];
    let answer = format!("<AutoScalingGroups>{}</AutoScalingGroups>", groups.concat());
    let (cloud, stub) = cloud(move |asked, _| query_answer(asked, &answer)).await;
    let found = cloud.groups_tagged(&any_tag()).await.unwrap();
    let seen: Vec<_> = found.iter().map(|it| (&*it.name, !it.weighted && !it.suspends("Launch"))).collect();
    assert_eq!(
        seen,
        [("sound", true), ("huge", true), ("negative", false), ("no-maximum", false), ("odd-member", false)]
    );
    assert!(found.iter().all(|group| !group.is_torn_down()) && found[2].members.len() == 1);

    let resize = Resize { desired: Some(2), max: None };
    assert_eq!(cloud.resize("negative", resize).await.unwrap_err().kind, ApiErrorKind::Refused);
    assert_eq!(stub.asked().len(), 1);
    assert_eq!(cloud.resize("sound", resize).await, Ok(()));

    let names: Vec<_> = found.into_iter().map(|group| group.name).chain(["nameless".into()]).collect();
    assert!(cloud.groups(&names, Members::With).await.is_err());
}

#[tokio::test]
async fn an_absurd_instance_is_still_up_and_its_dates_can_be_added_to() {
    let instance = |id: &str, fields: &str| {
        format!(
            "<item><instanceId>{id}</instanceId>{fields}<tagSet><item><key>k</key></item></tagSet></item>"
        )
    };
    let [far, bare, missing] = ids();
    let instances = [
        instance(far.as_str(), &format!("{RUNNING}<launchTime>9999-12-31T23:59:59Z</launchTime>")),
        instance(bare.as_str(), ""),
        instance("i-*", RUNNING),
    ];
    let answer = format!(
        "<reservationSet><item><instancesSet>{}</instancesSet></item></reservationSet>",
        instances.concat()
    );
    let (cloud, _stub) = cloud(move |asked, _| ec2_answer(asked, &answer)).await;
    let found = cloud.instances_tagged(&any_tag()).await.unwrap();
    assert_eq!(found.iter().map(|it| &it.id).collect::<Vec<_>>(), [&far, &bare]);
    assert!(found.iter().all(|it| it.state.is_up() && it.launched_at.checked_add(minutes(1 << 28)).is_ok()));
    assert_eq!(cloud.instances(&[far.clone(), bare.clone()]).await.unwrap().len(), 2);
    // The entry with the odd id could be the one that is missing.
    assert!(cloud.instances(&[far, bare, missing]).await.is_err());
}

#[tokio::test]
async fn a_member_with_no_group_gets_that_of_its_tag() {
    let [id] = ids();
    let member = format!(
        "<AutoScalingInstances><member><InstanceId>{id}</InstanceId></member></AutoScalingInstances>"
    );
    let instance = format!(
        "<reservationSet><item><instancesSet><item><instanceId>{id}</instanceId><tagSet><item>\
         <key>aws:autoscaling:groupName</key><value>workers</value></item></tagSet></item></instancesSet></item></reservationSet>"
    );
    let (cloud, _stub) = cloud(move |asked, _| match asked.field("Action").as_str() {
        "DescribeInstances" => ec2_answer(asked, &instance),
        _ => query_answer(asked, &member),
    })
    .await;
    let member = cloud.members(&[id]).await.unwrap().remove(0);
    assert_eq!((&*member.group, &*member.lifecycle.0), ("workers", "Unknown"));
}

#[tokio::test]
async fn an_absurd_hook_gets_limits_that_aws_allows() {
    let hook = |name: &str, timeout: i32| {
        format!(
            "<member><LifecycleHookName>{name}</LifecycleHookName><HeartbeatTimeout>{timeout}</HeartbeatTimeout>\
             <GlobalTimeout>{timeout}</GlobalTimeout></member>"
        )
    };
    let hooks = [hook("sound", 300), hook("negative", -1), hook("huge", i32::MAX), hook("", 300)];
    let answer = format!("<LifecycleHooks>{}</LifecycleHooks>", hooks.concat());
    let (cloud, _stub) = cloud(move |asked, _| query_answer(asked, &answer)).await;
    let found = cloud.hooks("workers").await.unwrap();
    let limits: Vec<_> =
        found.iter().map(|it| (it.heartbeat_timeout.as_secs(), it.global_timeout.as_secs())).collect();
    assert_eq!(limits, [(300, 300), (30, 3000), (30, 48 * 3600)]);
    assert!(found.iter().all(|hook| hook.transition == Transition::Terminate));
}
