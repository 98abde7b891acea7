use offramp_core::{InstanceId, aws::Launch};
use offramp_engine::{ApiErrorKind, Cloud, Members};

use super::{
    cloud,
    stub::{error, query_answer},
};

#[tokio::test]
async fn a_launch_that_is_under_way_is_asked_for_again_with_the_same_token() {
    let id = InstanceId::numbered(7);
    let launched =
        format!("<Instances><member><InstanceIds><member>{id}</member></InstanceIds></member></Instances>");
    let (cloud, stub) = cloud(move |asked, earlier| match earlier {
        0 => error(asked, 500, "IdempotentCallInProgress", "wait"),
        _ => query_answer(asked, &launched),
    })
    .await;
    assert_eq!(cloud.launch("workers", "eu-west-1b", "token-1").await, Ok(Launch::Started(id)));
    assert_eq!(stub.asked().len(), 2);
    for asked in stub.asked() {
        let fields = ["ClientToken", "AvailabilityZones.member.1", "RequestedCapacity", "RetryStrategy"];
        assert_eq!(fields.map(|name| asked.field(name)), ["token-1", "eu-west-1b", "1", "none"]);
    }
}

#[tokio::test]
async fn a_success_may_launch_nothing_and_an_empty_one_proves_nothing() {
    let failed = "<Errors><member><ErrorCode>InsufficientInstanceCapacity</ErrorCode></member></Errors>";
    let (cloud, _stub) =
        cloud(move |asked, earlier| query_answer(asked, if earlier == 0 { failed } else { "" })).await;
    assert_eq!(
        cloud.launch("workers", "a", "t").await,
        Ok(Launch::Failed("InsufficientInstanceCapacity".into()))
    );
    assert_eq!(cloud.launch("workers", "a", "u").await.unwrap_err().kind, ApiErrorKind::Unknown);
}

#[tokio::test]
async fn a_denial_inside_a_success_is_a_refused_call() {
    for (codes, is_refused) in [
        (&["UnauthorizedOperation"][..], true),
        (&["Client.UnauthorizedOperation", "AccessDenied"], true),
        (&["UnauthorizedOperation", "InsufficientInstanceCapacity"], false),
        (&["SpotMaxPriceTooLow"], false),
        (&["InvalidAMIID.NotFound"], false),
    ] {
        let errors: Vec<_> =
            codes.iter().map(|code| format!("<member><ErrorCode>{code}</ErrorCode></member>")).collect();
        let errors = format!("<Errors>{}</Errors>", errors.concat());
        let (cloud, _stub) = cloud(move |asked, _| query_answer(asked, &errors)).await;
        let wanted =
            if is_refused { Err(ApiErrorKind::Refused) } else { Ok(Launch::Failed(codes[0].into())) };
        assert_eq!(cloud.launch("workers", "a", "t").await.map_err(|error| error.kind), wanted, "{codes:?}");
    }
}

#[tokio::test]
async fn launch_configurations_warm_pools_and_mixed_markets_rule_a_launch_out() {
    let shares = |base, percent| {
        format!(
            "<MixedInstancesPolicy><InstancesDistribution><OnDemandBaseCapacity>{base}</OnDemandBaseCapacity>\
             <OnDemandPercentageAboveBaseCapacity>{percent}</OnDemandPercentageAboveBaseCapacity>\
             </InstancesDistribution></MixedInstancesPolicy>"
        )
    };
    for (settings, is_supported) in [
        (String::new(), true),
        (shares(0, 0), true),
        (shares(2, 100), true),
        (shares(2, 0), false),
        (shares(0, 50), false),
        ("<LaunchConfigurationName>old</LaunchConfigurationName>".into(), false),
        ("<WarmPoolConfiguration><MinSize>0</MinSize></WarmPoolConfiguration>".into(), false),
    ] {
        let group = format!(
            "<AutoScalingGroups><member><AutoScalingGroupName>workers</AutoScalingGroupName><MinSize>0</MinSize>\
             <MaxSize>1</MaxSize><DesiredCapacity>0</DesiredCapacity>{settings}</member></AutoScalingGroups>"
        );
        let (cloud, _stub) = cloud(move |asked, _| query_answer(asked, &group)).await;
        let found = cloud.groups(&["workers".into()], Members::Without).await.unwrap();
        assert_eq!(found[0].can_launch_in_zone, is_supported, "{settings}");
    }
}
