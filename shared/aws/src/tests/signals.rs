use offramp_core::account::ZonalShift;
use offramp_engine::Cloud;
use serde_json::json;

use super::cloud;

#[tokio::test]
async fn alarms_of_every_type_and_page_are_read_with_a_signature() {
    let alarm = |name, state| json!([{"AlarmName": name, "StateValue": state}]);
    let pages = [
        json!({"MetricAlarms": alarm("a", "OK"), "NextToken": "more"}),
        json!({"CompositeAlarms": alarm("b", "ALARM"), "LogAlarms": alarm("c", "OK")}),
    ];
    let (cloud, stub) = cloud(move |_, earlier| (200, pages[earlier].to_string())).await;
    let states = cloud.alarm_states(&["a", "b", "c", "d"].map(String::from)).await.unwrap();
    assert_eq!(json!(states), json!({"a": "OK", "b": "ALARM", "c": "OK"}));
    let second = &stub.asked()[1];
    assert!(
        second.body.contains("more") && second.header("authorization").contains("/monitoring/aws4_request")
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
    let (cloud, stub) = cloud(move |_, earlier| (200, pages[earlier].to_string())).await;
    assert_eq!((cloud.zonal_shifts(&[]).await, stub.asked().len()), (Ok(vec![]), 0));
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
