use super::*;

/// A sample with some fields replaced. Null removes one.
fn changed(name: &str, changes: &[(&str, Value)]) -> Result<Parsed, Malformed> {
    let mut event = samples()[name].clone();
    for (pointer, value) in changes {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        let parent = event.pointer_mut(parent).unwrap().as_object_mut().unwrap();
        if value.is_null() {
            parent.remove(key)
        } else {
            parent.insert(key.into(), value.clone())
        };
    }
    read(&event)
}

fn only(parsed: Result<Parsed, Malformed>) -> Notice {
    match parsed {
        Ok(Parsed::Notices(mut notices)) if notices.len() == 1 => notices.remove(0),
        other => panic!("not one notice: {other:?}"),
    }
}

#[test]
fn what_aws_leaves_out_or_writes_differently_changes_nothing() {
    for (name, pointer, value) in [
        ("instance-stopping", "/version", Value::Null),
        ("spot-interruption", "/time", json!("2026-05-12T11:30:00.000+02:00")),
        ("spot-interruption", "/detail/instance-action", json!("stop")),
        ("capacity-reservation", "/resources", json!("a string")),
        ("capacity-reservation", "/detail/instance-termination-time", json!("soon")),
        ("health-retirement", "/resources", Value::Null),
        ("health-retirement", "/resources", json!(["i-0a1b2c3d4e5f60009"])),
        ("health-retirement", "/detail/affectedEntities", Value::Null),
        (
            "health-retirement",
            "/detail/affectedEntities",
            json!([7, {}, {"entityValue": FIRST}, {"entityValue": "i-*"}]),
        ),
        ("health-retirement", "/detail/statusCode", json!("open")),
        ("health-retirement", "/detail/page", json!(2)),
        ("health-retirement", "/detail/startTime", json!("Sat, 26 May 2026 02:00:00 GMT")),
        ("health-retirement", "/detail/startTime", json!("2026-05-26T02:00:00Z")),
        ("scale-in", "/detail/Destination", Value::Null),
        ("scale-in", "/detail/LifecycleTransition", Value::Null),
        ("launch", "/detail/Destination", Value::Null),
    ] {
        assert_eq!(changed(name, &[(pointer, value)]), changed(name, &[]), "{name} {pointer}");
    }
}

#[test]
fn a_time_that_is_missing_absurd_or_in_the_future_is_the_time_of_receipt() {
    for value in [
        Value::Null,
        json!(7),
        json!("noon"),
        json!("-009999-06-01T00:00:00Z"),
        json!("9999-12-30T00:00:00Z"),
        json!("2026-05-12T10:00:00Z"),
    ] {
        let notice = only(changed("spot-interruption", &[("/time", value)]));
        assert_eq!(
            (notice.at, notice.kind),
            (received(), NoticeKind::Spot { deadline: received() + seconds(120) })
        );
    }
}

#[test]
fn a_reservation_keeps_its_stated_deadline_up_to_a_day() {
    for (stated, deadline) in
        [("2026-05-12T10:00:00Z", "2026-05-12T10:00:00Z"), ("2100-01-01T00:00:00Z", "2026-05-13T09:30:00Z")]
    {
        let parsed = changed("capacity-block", &[("/detail/instance-termination-time", json!(stated))]);
        assert_eq!(only(parsed).kind, NoticeKind::CapacityReservation { deadline: time(deadline) });
    }
}

#[test]
fn an_instance_listed_twice_is_open_while_either_entry_is() {
    let entities =
        json!([{"entityValue": FIRST, "status": "PENDING"}, {"entityValue": FIRST, "status": "RESOLVED"}]);
    let parsed = changed("health-retirement", &[("/detail/affectedEntities", entities)]);
    assert_eq!(parsed, changed("health-retirement", &[]));
}

#[test]
fn events_that_ask_for_no_replacement_are_irrelevant() {
    for (name, pointer, value) in [
        ("health-retirement", "/detail/eventTypeCategory", "accountNotification"),
        ("health-retirement", "/detail/backupEvent", "true"),
        ("health-degraded-drive", "/detail/eventScopeCode", "PUBLIC"),
        ("health-degraded-drive", "/detail/eventTypeCode", "AWS_EC2_OPERATIONAL_ISSUE"),
        ("health-degraded-drive", "/detail/eventTypeCode", "AWS_EC2_INSTANCE_CONNECTIVITY_ISSUE"),
        ("spot-interruption", "/source", "someone.else"),
        ("ignored-test-notification", "/Event", "autoscaling:EC2_INSTANCE_TERMINATE"),
        ("direct-scale-in-through-sns", "/Type", "SubscriptionConfirmation"),
    ] {
        let parsed = changed(name, &[(pointer, json!(value))]);
        assert!(matches!(parsed, Ok(Parsed::Irrelevant(_))), "{name} {value}: {parsed:?}");
    }
    let host = [
        ("/detail/affectedEntities", json!([{"entityValue": "h-0123456789abcdef0"}])),
        ("/resources", json!([])),
    ];
    assert_eq!(
        changed("health-retirement", &host),
        irrelevant(r#"the Health event "AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED" names no instance"#)
    );
}

#[test]
fn a_malformed_body_is_told_what_is_wrong() {
    assert_eq!(parse("junk", sent()), malformed("the body is not JSON: expected value at line 1 column 1"));
    assert_eq!(parse("[]", sent()), malformed("the body is not a JSON object"));
    assert!(parse("{}", sent()).unwrap_err().0.contains("it has no detail-type"));
    assert!(parse(&"[".repeat(200_000), sent()).unwrap_err().0.contains("recursion limit"));
    for (name, pointer, value, reason) in [
        ("rebalance", "/detail", Value::Null, "the body has no detail"),
        ("rebalance", "/detail", json!("{}"), "detail is not a JSON object"),
        ("rebalance", "/detail/instance-id", json!(7), "instance-id in detail is not a string"),
        ("scale-in", "/detail/LifecycleHookName", json!(""), "LifecycleHookName in detail is empty"),
        (
            "scale-in",
            "/detail/LifecycleHookName",
            json!("x".repeat(1601)),
            "LifecycleHookName is longer than 1600 bytes",
        ),
        (
            "scale-in",
            "/detail/LifecycleTransition",
            json!("a\nb"),
            r#"the LifecycleTransition "a\nb" is unknown"#,
        ),
        ("direct-scale-in", "/LifecycleTransition", Value::Null, "the body has no LifecycleTransition"),
        (
            "direct-scale-in-through-sns",
            "/Message",
            json!("7"),
            "the SNS notification's Message is not a JSON object",
        ),
        (
            "rebalance",
            "/detail/instance-id",
            json!("i-*"),
            r#"instance-id: "i-*" is not an EC2 instance id, which looks like i-0123456789abcdef0"#,
        ),
    ] {
        assert_eq!(changed(name, &[(pointer, value)]), malformed(reason));
    }
}

#[test]
fn a_test_notification_is_ignored_whatever_else_it_carries() {
    for (name, pointer) in [
        ("direct-scale-in", "/Event"),
        ("direct-scale-in", "/LifecycleTransition"),
        ("scale-in", "/detail/Event"),
        ("scale-in", "/detail/LifecycleTransition"),
    ] {
        let parsed = changed(name, &[(pointer, json!("autoscaling:TEST_NOTIFICATION"))]);
        assert_eq!(parsed, irrelevant("Auto Scaling is testing a hook's target"), "{name} {pointer}");
    }
}
