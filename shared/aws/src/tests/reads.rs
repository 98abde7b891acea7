use offramp_core::{
    InstanceId,
    aws::{LaunchSource, TargetState},
};
use offramp_engine::{Cloud, Members};
use serde_json::json;

use super::{
    cloud,
    stub::{Asked, Reply, error, query_answer},
};

pub fn ec2_answer(asked: &Asked, result: &str) -> Reply {
    let action = asked.field("Action");
    (200, format!("<{action}Response>{result}</{action}Response>"))
}

fn instance(number: u64, more: &str) -> String {
    let id = InstanceId::numbered(number);
    format!(
        "<reservationSet><item><instancesSet><item><instanceId>{id}</instanceId>{more}\
         <launchTime>2026-03-02T10:00:00Z</launchTime><privateDnsName/></item></instancesSet></item></reservationSet>"
    )
}

pub const RUNNING: &str = "<instanceState><name>running</name></instanceState>";
pub const SIZES: &str = "<MinSize>1</MinSize><MaxSize>5</MaxSize><DesiredCapacity>2</DesiredCapacity>";

fn group(fields: &str) -> String {
    format!(
        "<AutoScalingGroups><member><AutoScalingGroupName>workers</AutoScalingGroupName>{fields}</member></AutoScalingGroups>"
    )
}

#[tokio::test]
async fn nothing_is_asked_about_no_ids() {
    let (cloud, stub) = cloud(|asked, _| error(asked, 400, "Unexpected", "")).await;
    assert_eq!(cloud.instances(&[]).await, Ok(vec![]));
    assert_eq!(cloud.members(&[]).await, Ok(vec![]));
    assert_eq!(cloud.groups(&[String::new()], Members::With).await, Ok(vec![]));
    assert_eq!(stub.asked().len(), 0);
}

#[tokio::test]
async fn ids_go_in_batches_and_to_ec2_as_a_filter() {
    let (cloud, stub) = cloud(|asked, _| query_answer(asked, "")).await;
    let ids: Vec<_> = (0..230).chain(0..10).map(InstanceId::numbered).collect();
    cloud.instances(&ids).await.unwrap();
    cloud.members(&ids).await.unwrap();
    let batches = |prefix: &str| {
        let sizes = stub
            .asked()
            .into_iter()
            .map(|asked| asked.form().keys().filter(|key| key.starts_with(prefix)).count());
        let mut sizes: Vec<_> = sizes.filter(|size| *size > 0).collect();
        sizes.sort_unstable();
        sizes
    };
    assert_eq!(batches("Filter.1.Value."), [30, 200]);
    assert_eq!(batches("InstanceIds.member."), [30, 50, 50, 50, 50]);
    assert!(batches("InstanceId.").is_empty());
}

#[tokio::test]
async fn every_page_is_read_past_an_empty_one_and_a_throttled_one() {
    let (cloud, _stub) = cloud(|asked, earlier| match asked.field("NextToken").as_str() {
        "" => ec2_answer(asked, &(instance(1, RUNNING) + "<nextToken>a</nextToken>")),
        "a" if earlier == 1 => error(asked, 503, "RequestLimitExceeded", ""),
        "a" => ec2_answer(asked, "<reservationSet/><nextToken>b</nextToken>"),
        _ => {
            ec2_answer(asked, &instance(2, &format!("{RUNNING}<operator><managed>true</managed></operator>")))
        }
    })
    .await;
    let found = cloud.instances(&[1, 2].map(InstanceId::numbered)).await.unwrap();
    let seen: Vec<_> =
        found.iter().map(|found| (found.operated_by_aws, found.private_dns_name.is_some())).collect();
    assert_eq!(seen, [(false, false), (true, false)]);
}

#[tokio::test]
async fn an_answer_that_never_ends_is_a_fault() {
    let (cloud, _stub) = cloud(|asked, _| query_answer(asked, "<NextToken>again</NextToken>")).await;
    assert!(cloud.members(&[InstanceId::numbered(1)]).await.unwrap_err().message.contains("same page"));
}

#[tokio::test]
async fn finished_scheduled_events_are_left_out() {
    let event = |id: &str, description: &str| {
        format!(
            "<item><instanceEventId>{id}</instanceEventId><code>instance-stop</code><description>{description}</description></item>"
        )
    };
    let status = |number, fields: String| {
        format!("<item><instanceId>{}</instanceId>{fields}</item>", InstanceId::numbered(number))
    };
    let statuses = [
        status(1, format!("<eventsSet>{}{}</eventsSet>", event("a", "[Completed] Stop"), event("b", "[Canceled] Stop"))),
        status(2, format!("<eventsSet>{}{}</eventsSet>", event("c", "[Completed] Stop"), event("d", "Stop"))),
        status(3, "<systemStatus><status>initializing</status></systemStatus>".into()),
        status(4, "<instanceStatus><status>impaired</status><details><item><impairedSince>2026-03-02T10:00:00Z</impairedSince></item></details></instanceStatus>".into()),
    ];
    let answer = format!("<instanceStatusSet>{}</instanceStatusSet>", statuses.concat());
    let (cloud, _stub) = cloud(move |asked, _| ec2_answer(asked, &answer)).await;
    let [scheduled, impaired] = &cloud.instance_statuses(None).await.unwrap()[..] else {
        panic!("not two instance_statuses")
    };
    assert_eq!(
        (scheduled.events.len(), scheduled.events[0].id.as_str(), scheduled.impaired),
        (1, "d", false)
    );
    assert_eq!((impaired.impaired, impaired.impaired_since), (true, "2026-03-02T10:00:00Z".parse().ok()));
}

#[tokio::test]
async fn the_regions_statuses_are_asked_for_by_filter_and_only_a_newer_check_may_be_refused() {
    let slow = "<instanceStatusSet><item><instanceId>i-00000000000000001</instanceId>\
                <performanceStatus><status>impaired</status></performanceStatus></item></instanceStatusSet>";
    for (refused, is_read) in [("attached-ebs-status.status", true), ("system-status.status", false)] {
        let (cloud, _stub) = cloud(move |asked, _| match asked.field("Filter.1.Name").as_str() {
            name if name == refused || name.is_empty() => error(asked, 400, "InvalidParameterValue", "no"),
            "performance-status.status" => ec2_answer(asked, slow),
            _ => ec2_answer(asked, ""),
        })
        .await;
        let found = cloud.instance_statuses(None).await.ok().and_then(|mut all| all.pop());
        let found = found.map(|status| (status.impaired, status.reported_checks));
        assert_eq!(found, is_read.then(|| (false, vec!["performance-status"])));
    }
}

#[tokio::test]
async fn a_mixed_group_is_read_whole_and_a_deleted_template_is_left_out() {
    let template = |id| {
        format!(
            "<LaunchTemplateSpecification><LaunchTemplateId>{id}</LaunchTemplateId></LaunchTemplateSpecification>"
        )
    };
    let fields = format!(
        "{SIZES}<Status>Delete in progress</Status><CapacityRebalance>true</CapacityRebalance>\
         <SuspendedProcesses><member><ProcessName>Launch</ProcessName></member></SuspendedProcesses>\
         <InstanceLifecyclePolicy><RetentionTriggers><TerminateHookAbandon>retain</TerminateHookAbandon></RetentionTriggers></InstanceLifecyclePolicy>\
         <MixedInstancesPolicy><LaunchTemplate>{}<Overrides><member><InstanceType>m5.large</InstanceType></member>\
         <member><InstanceType>m7g.large</InstanceType>{}</member></Overrides></LaunchTemplate></MixedInstancesPolicy>",
        template("lt-1"),
        template("lt-2"),
    );
    let (cloud, _stub) = cloud(move |asked, _| match asked.field("LaunchTemplateId.1").as_str() {
        "" => query_answer(asked, &group(&fields)),
        "lt-1" => error(asked, 400, "InvalidLaunchTemplateId.NotFound", ""),
        _ => ec2_answer(asked, "<launchTemplates><item><launchTemplateId>lt-2</launchTemplateId><defaultVersionNumber>3</defaultVersionNumber><latestVersionNumber>4</latestVersionNumber></item></launchTemplates>"),
    })
    .await;
    let group = cloud.groups(&["workers".into()], Members::With).await.unwrap().remove(0);
    assert!(
        group.deleting && group.capacity_rebalancing && group.retains_on_abandon && group.suspends("Launch")
    );
    let source =
        |id: &str| LaunchSource::Template { id: id.into(), name: String::new(), version: "$Default".into() };
    assert_eq!(group.launch, Some(source("lt-1")));
    assert_eq!(group.launch_overrides, [(Some("m7g.large".into()), source("lt-2"))]);
    let [template] = &cloud.launch_templates(&group).await.unwrap()[..] else { panic!("not one template") };
    assert_eq!((template.id.as_str(), template.default_version, template.latest_version), ("lt-2", 3, 4));
}

#[tokio::test]
async fn a_group_has_no_hooks_only_if_it_is_really_gone() {
    let (cloud, _stub) = cloud(|asked, _| match asked.field("AutoScalingGroupNames.member.1").as_str() {
        "" => error(asked, 400, "ValidationError", "some other reason"),
        "workers" => query_answer(asked, &group(SIZES)),
        _ => query_answer(asked, ""),
    })
    .await;
    assert_eq!(cloud.hooks("gone").await, Ok(vec![]));
    assert!(cloud.hooks("workers").await.is_err());
}

#[tokio::test]
async fn activities_come_newest_first_and_any_unfinished_refresh_counts() {
    let (cloud, _stub) = cloud(|asked, _| {
        let activity = |minute, status| format!("<member><StartTime>2026-03-02T10:0{minute}:00Z</StartTime><StatusCode>{status}</StatusCode><StatusMessage>why</StatusMessage></member>");
        let status = asked.field("AutoScalingGroupName");
        let refreshes = format!("<InstanceRefreshes><member><Status>{status}</Status></member></InstanceRefreshes>");
        query_answer(asked, &format!("<Activities>{}{}</Activities>{refreshes}", activity(1, "InProgress"), activity(2, "Failed")))
    })
    .await;
    let failures: Vec<_> =
        cloud.activities("workers").await.unwrap().into_iter().map(|found| found.failure).collect();
    assert_eq!(failures, [Some("why".into()), None]);
    for (status, counts) in
        [("Baking", true), ("Cancelling", true), ("SomethingNew", true), ("Successful", false)]
    {
        assert_eq!(cloud.is_refreshing(status).await, Ok(counts), "{status}");
    }
}

#[tokio::test]
async fn target_groups_are_those_of_the_clusters_vpc_that_hold_instances() {
    let (cloud, _stub) = cloud(|asked, _| {
        let group = |arn, vpc, kind| format!("<member><TargetGroupArn>{arn}</TargetGroupArn><VpcId>{vpc}</VpcId><TargetType>{kind}</TargetType></member>");
        let target = |id| format!("<member><Target><Id>{id}</Id></Target><TargetHealth><State>unhealthy.draining</State></TargetHealth></member>");
        let classic = |name, vpc| format!("<member><LoadBalancerName>{name}</LoadBalancerName><VPCId>{vpc}</VPCId></member>");
        let serving = |note| format!("<member><InstanceId>i-0123456789abcdef0</InstanceId><State>InService</State><Description>{note}</Description></member>");
        let result = match (asked.field("Action").as_str(), asked.field("Marker").as_str()) {
            ("", _) => return (200, json!({"cluster": {"resourcesVpcConfig": {"vpcId": "vpc-1"}}}).to_string()),
            ("DescribeTargetHealth", _) => format!("<TargetHealthDescriptions>{}{}</TargetHealthDescriptions>", target("10.0.0.1"), target("i-0123456789abcdef0")),
            ("DescribeLoadBalancers", _) => format!("<LoadBalancerDescriptions>{}{}</LoadBalancerDescriptions>", classic("theirs", "vpc-2"), classic("ours", "vpc-1")),
            ("DescribeInstanceHealth", _) => format!("<InstanceStates>{}{}</InstanceStates>", serving("N/A"), serving("Instance deregistration currently in progress.")),
            (_, "") => format!("<TargetGroups>{}{}</TargetGroups><NextMarker>m</NextMarker>", group("a", "vpc-2", "instance"), group("b", "vpc-1", "ip")),
            _ => format!("<TargetGroups>{}</TargetGroups>", group("c", "vpc-1", "instance")),
        };
        query_answer(asked, &result)
    })
    .await;
    let classic = format!("{}ours", offramp_core::aws::CLASSIC_PREFIX);
    assert_eq!(cloud.target_groups().await.unwrap(), ["c", &classic]);
    let states: Vec<_> = cloud.targets(&classic).await.unwrap().iter().map(|target| target.state).collect();
    assert_eq!(states, [TargetState::Healthy, TargetState::Draining]);
    let states: Vec<_> = cloud.targets("c").await.unwrap().iter().map(|target| target.state).collect();
    assert_eq!(states, [TargetState::Draining]);
}
