use offramp_core::aws::ZonalShift;
use offramp_engine::Cloud;
use serde_json::json;

use super::{
    cloud,
    stub::{Reply, error},
};

fn cluster(has_zonal_shift: bool) -> Reply {
    (200, json!({"cluster": {"zonalShiftConfig": {"enabled": has_zonal_shift}}}).to_string())
}

#[tokio::test]
async fn alarms_of_every_type_and_page_are_read_with_a_signature() {
    let alarm = |name, state| json!([{"AlarmName": name, "StateValue": state}]);
    let pages = [
        json!({"MetricAlarms": alarm("a", "OK"), "NextToken": "more"}),
        json!({"MetricAlarms": null, "CompositeAlarms": alarm("b", "ALARM"), "NextToken": null}),
        json!({"LogAlarms": alarm("c", "OK")}),
    ];
    let (cloud, stub) = cloud(move |_, earlier| (200, pages[earlier].to_string())).await;
    let states = cloud.alarm_states(&["a", "b", "c", "d"].map(String::from)).await.unwrap();
    assert_eq!(json!(states), json!({"a": "OK", "b": "ALARM", "c": "OK"}));
    let second = &stub.asked()[1];
    assert!(
        second.body.contains("more") && second.header("authorization").contains("/monitoring/aws4_request")
    );
    let third: serde_json::Value = stub.asked()[2].body.parse().unwrap();
    assert_eq!(third, json!({"AlarmNames": ["c", "d"], "AlarmTypes": ["LogAlarm"]}));
}

#[tokio::test]
async fn a_region_that_refuses_log_alarms_still_gives_the_others() {
    let (cloud, _stub) = cloud(|asked, _| match asked.body.contains("LogAlarm") {
        true => error(asked, 400, "ValidationError", "no such type"),
        false => (200, json!({"MetricAlarms": [{"AlarmName": "a", "StateValue": "OK"}]}).to_string()),
    })
    .await;
    let states = cloud.alarm_states(&["a".into(), "absent".into()]).await.unwrap();
    assert_eq!(json!(states), json!({"a": "OK"}));
}

#[tokio::test]
async fn a_throttled_or_failed_read_is_sent_once_more() {
    for (failures, status, code, is_read) in [
        (1, 429, "SlowDown", true),
        (1, 400, "com.amazon.coral.availability#ThrottlingException", true),
        (1, 503, "Unavailable", true),
        (2, 503, "Unavailable", false),
        (1, 400, "AccessDeniedException", false),
    ] {
        let (cloud, _stub) = cloud(move |asked, earlier| match earlier < failures {
            true => error(asked, status, code, "no"),
            false => (200, "{}".into()),
        })
        .await;
        assert_eq!(cloud.alarm_states(&["a".into()]).await.is_ok(), is_read, "{failures} of {code}");
    }
}

#[tokio::test]
async fn a_cluster_that_was_never_described_is_not_taken_to_have_no_shift() {
    let shifted = json!({
        "arn": "arn:aws:eks:eu-west-1:1:cluster/demo",
        "zonalShifts": [{"appliedStatus": "APPLIED", "awayFrom": "euw1-az2"}],
        "autoshifts": null,
    });
    let page = json!({"items": [{"arn": null, "zonalShifts": null}, shifted], "nextToken": null});
    let (cloud, _stub) = cloud(move |asked, earlier| match earlier {
        0 => error(asked, 403, "AccessDeniedException", "no"),
        1 => cluster(true),
        _ => (200, page.to_string()),
    })
    .await;
    assert!(cloud.zonal_shifts(&[]).await.unwrap_err().message.contains("eks:DescribeCluster"));
    assert_eq!(
        cloud.zonal_shifts(&[]).await,
        Ok(vec![ZonalShift { group: None, away_from: "euw1-az2".into() }])
    );
}

#[tokio::test]
async fn only_applied_shifts_of_our_own_groups_count() {
    let group = |name: &str, status| {
        let arn = format!("arn:aws:autoscaling:eu-west-1:1:autoScalingGroup:1:autoScalingGroupName/{name}");
        json!({"arn": arn, "autoshifts": [{"appliedStatus": status, "awayFrom": "euw1-az2"}]})
    };
    let pages = [
        json!({"items": [group("web", "NOT_APPLIED"), group("theirs", "APPLIED")], "nextToken": "a+b"}),
        json!({"items": [group("db", "APPLIED")]}),
    ];
    let (cloud, stub) = cloud(move |_, earlier| match earlier {
        0 => cluster(false),
        _ => (200, pages[earlier - 1].to_string()),
    })
    .await;
    assert_eq!((cloud.zonal_shifts(&[]).await, stub.asked().len()), (Ok(vec![]), 1));
    let shifts = cloud.zonal_shifts(&["web".into(), "db".into()]).await.unwrap();
    assert_eq!(shifts, [ZonalShift { group: Some("db".into()), away_from: "euw1-az2".into() }]);
}

#[tokio::test]
async fn a_query_goes_unsigned_and_its_failure_says_why() {
    let replies = [
        (400, json!({"status": "error", "error": "parse error"}).to_string()),
        (200, "<html>Sign in</html>".to_owned()),
        (403, json!({"message": "The signature is wrong.\nx-amz-security-token:secret"}).to_string()),
    ];
    let (cloud, stub) = cloud(move |_, earlier| replies[earlier].clone()).await;
    for ending in
        ["Prometheus says: parse error", "as Prometheus does (HTTP 200)", "The signature is wrong.)"]
    {
        let error = cloud.query_prometheus(&format!("{}/prom/", stub.url), "up == 0").await.unwrap_err();
        assert!(error.message.ends_with(ending), "{error}");
    }
    let asked = &stub.asked()[0];
    assert_eq!((asked.path.as_str(), asked.field("query").as_str()), ("/prom/api/v1/query", "up == 0"));
    assert!(!asked.headers.contains_key("authorization"));
}

#[tokio::test]
async fn an_address_that_ends_in_the_path_gets_it_once() {
    let empty = json!({"status": "success", "data": {"resultType": "vector", "result": []}});
    let (cloud, stub) = cloud(move |_, _| (200, empty.to_string())).await;
    let series = cloud.query_prometheus(&format!("{}/workspaces/ws-1/api/v1/query", stub.url), "up").await;
    assert_eq!((series, stub.asked()[0].path.as_str()), (Ok(vec![]), "/workspaces/ws-1/api/v1/query"));
}
