//! The adapter against moto, so that our own stand-in for AWS is not its only judge.

#![allow(clippy::unwrap_used, reason = "a failed set-up fails the test")]

#[allow(dead_code)]
#[path = "../support/moto.rs"]
mod moto;
#[allow(dead_code)]
#[path = "../support/stub.rs"]
mod stub;

use aws_sdk_elasticloadbalancingv2::types::{ProtocolEnum, TargetDescription};
use aws_sdk_sqs::config as sdk;
use moto::{Moto, ROLE};
use offramp_aws::AwsCloud;
use offramp_core::{
    InstanceId, Timestamp,
    aws::{ClusterState, InstanceState, LaunchSource, TargetState, Transition},
    minutes,
    record::wake::WakeUp,
    seconds,
};
use offramp_engine::{ApiErrorKind, Cloud, Members, Resize};

/// moto takes seconds to start, so one server serves all of these, each on resources of its own.
#[tokio::test]
async fn the_adapter_agrees_with_moto() {
    let moto = Moto::start();
    moto.add_cluster("demo").await;
    let cloud = AwsCloud::new(moto.account.clone(), "demo");
    groups_and_instances_are_read(&moto, &cloud).await;
    groups_are_resized_and_shrunk_by_name(&moto, &cloud).await;
    hooks_are_read(&moto, &cloud).await;
    clusters_and_node_groups_are_read(&moto, &cloud).await;
    targets_are_read(&moto, &cloud).await;
    wake_ups_arrive_after_their_delay(&moto).await;
}

async fn member_ids(moto: &Moto, group: &str) -> Vec<InstanceId> {
    moto.account.find_group(group, None).await.unwrap().members.into_iter().map(|member| member.id).collect()
}

async fn groups_and_instances_are_read(moto: &Moto, cloud: &AwsCloud) {
    moto.add_group("ours", 3, &[("offramp/managed", "demo")]).await;
    moto.add_group("theirs", 1, &[("offramp/managed", "other")]).await;
    let managed = "offramp/managed=demo".parse().unwrap();
    let [group] = &cloud.groups_tagged(&managed).await.unwrap()[..] else { panic!("not one group") };
    assert_eq!((group.name.as_str(), group.min, group.desired, group.max), ("ours", 0, 3, 6));
    assert!(matches!(&group.launch, Some(LaunchSource::Template { name, .. }) if name == "ours"));
    assert_eq!(cloud.groups_tagged(&"offramp/managed".parse().unwrap()).await.unwrap().len(), 2);
    let named = cloud.groups(&["ours".into(), "missing".into()], Members::Without).await.unwrap();
    assert_eq!((named.len(), named[0].members.len()), (1, 0));

    let mut ids = member_ids(moto, "ours").await;
    ids.push(InstanceId::numbered(404));
    let instances = cloud.instances(&ids).await.unwrap();
    assert_eq!(instances.len(), 3);
    for instance in &instances {
        assert_eq!((instance.state, instance.group()), (InstanceState::Running, Some("ours")));
        assert_eq!(instance.zone, "eu-west-1a");
        assert!(instance.launched_at > Timestamp::now() - minutes(30) && instance.private_dns_name.is_some());
    }
    assert_eq!(cloud.instances_tagged(&managed).await.unwrap().len(), 3);
    let members = cloud.members(&ids).await.unwrap();
    assert!(members.len() == 3 && members.iter().all(|m| m.group == "ours" && m.lifecycle.in_service()));
    assert_eq!(cloud.instance_statuses(None).await.unwrap(), []);
    assert_eq!(cloud.instance_statuses(ids.last()).await.unwrap(), []);

    let version = moto.account.ec2().create_launch_template_version().launch_template_name("ours");
    let data = aws_sdk_ec2::types::RequestLaunchTemplateData::builder().image_id("ami-87654321").build();
    version.launch_template_data(data).send().await.unwrap();
    let [template] = &cloud.launch_templates(group).await.unwrap()[..] else { panic!("not one template") };
    assert_eq!((template.default_version, template.latest_version), (1, 2));
}

async fn groups_are_resized_and_shrunk_by_name(moto: &Moto, cloud: &AwsCloud) {
    moto.add_group("sized", 1, &[]).await;
    let old = member_ids(moto, "sized").await.remove(0);
    let size = async || {
        let group = moto.account.find_group("sized", None).await.unwrap();
        (group.desired, group.max, group.members.len())
    };
    cloud.resize("sized", Resize { desired: Some(3), max: Some(3) }).await.unwrap();
    assert_eq!(size().await, (3, 3, 3));
    cloud.terminate_member(&old, true).await.unwrap();
    assert_eq!(size().await, (2, 3, 2));
    assert!(!member_ids(moto, "sized").await.contains(&old));

    let other = member_ids(moto, "sized").await.remove(0);
    cloud.reboot(&other).await.unwrap();
    cloud.terminate_instance(&other).await.unwrap();
    assert!(!cloud.instances(&[other]).await.unwrap()[0].state.is_up());
    assert_eq!(cloud.reboot(&InstanceId::numbered(404)).await.unwrap_err().kind, ApiErrorKind::Refused);
}

async fn hooks_are_read(moto: &Moto, cloud: &AwsCloud) {
    moto.add_group("hooked", 0, &[]).await;
    let hook = moto.account.autoscaling().put_lifecycle_hook().auto_scaling_group_name("hooked");
    let hook = hook.lifecycle_hook_name("drain").lifecycle_transition("autoscaling:EC2_INSTANCE_TERMINATING");
    hook.heartbeat_timeout(300).send().await.unwrap();
    let [hook] = &cloud.hooks("hooked").await.unwrap()[..] else { panic!("not one hook") };
    assert_eq!(
        (hook.name.as_str(), hook.transition, hook.heartbeat_timeout),
        ("drain", Transition::Terminate, seconds(300))
    );
    assert!(hook.global_timeout > hook.heartbeat_timeout);
    assert_eq!(cloud.hooks("missing").await.unwrap(), []);
}

async fn clusters_and_node_groups_are_read(moto: &Moto, cloud: &AwsCloud) {
    assert_eq!(cloud.cluster_state().await.unwrap(), ClusterState::Active);
    assert_eq!(
        AwsCloud::new(moto.account.clone(), "missing").cluster_state().await.unwrap(),
        ClusterState::Gone
    );
    let node_group = moto.account.eks().create_nodegroup().cluster_name("demo").nodegroup_name("apps");
    node_group.node_role(ROLE).subnets("subnet-1").send().await.unwrap();
    assert!(!cloud.is_node_group_busy("apps").await.unwrap());
    assert!(!cloud.is_node_group_busy("missing").await.unwrap());

    for cluster in ["demo", "other"] {
        let tags = [("eks:nodegroup-name", "apps"), ("eks:cluster-name", cluster)];
        moto.add_group(&format!("eks-apps-{cluster}"), 0, &tags).await;
    }
    let find = async |name, cluster| moto.account.find_group(name, cluster).await.map(|group| group.name);
    assert_eq!(find("apps", Some("demo")).await.unwrap(), "eks-apps-demo");
    assert!(find("apps", None).await.unwrap_err().message.contains("could mean"));
    assert!(find("missing", Some("demo")).await.unwrap_err().message.contains("check the name"));
}

async fn targets_are_read(moto: &Moto, cloud: &AwsCloud) {
    moto.add_group("served", 1, &[]).await;
    let instance = member_ids(moto, "served").await.remove(0);
    let vpc = moto.account.ec2().describe_vpcs().send().await.unwrap().vpcs.unwrap().remove(0).vpc_id;
    let client = aws_sdk_elasticloadbalancingv2::Client::new(moto.account.config());
    let created =
        client.create_target_group().name("web").protocol(ProtocolEnum::Http).port(80).set_vpc_id(vpc);
    let arn = created.send().await.unwrap().target_groups.unwrap().remove(0).target_group_arn.unwrap();
    let target = TargetDescription::builder().id(instance.as_str()).build();
    client.register_targets().target_group_arn(&arn).targets(target).send().await.unwrap();
    let [target] = &cloud.targets(&arn).await.unwrap()[..] else { panic!("not one target") };
    assert_eq!((&target.instance, target.state), (&instance, TargetState::Healthy));
    client.delete_target_group().target_group_arn(&arn).send().await.unwrap();
    assert_eq!(cloud.targets(&arn).await.unwrap(), []);
}

async fn wake_ups_arrive_after_their_delay(moto: &Moto) {
    let sqs = moto.account.sqs();
    let url = sqs.create_queue().queue_name("wake").send().await.unwrap().queue_url.unwrap();
    let cloud = AwsCloud::new(moto.account.clone(), "demo").with_wake_queue(&url);
    cloud.wake(&WakeUp::Canary, minutes(60)).await.unwrap();
    cloud.wake(&WakeUp::Canary, seconds(-1)).await.unwrap();
    let received = sqs.receive_message().queue_url(&url).max_number_of_messages(10).send().await.unwrap();
    let [message] = received.messages() else { panic!("not one message") };
    assert_eq!(WakeUp::decode(message.body().unwrap()).unwrap(), WakeUp::Canary);
}
