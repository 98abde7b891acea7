//! Which notices are acted on, and for which node.

use offramp_engine::{Disposition, Handled, MessageError};

use crate::scene::*;

fn ec2_event(kind: &str, detail: serde_json::Value) -> String {
    json!({"source": "aws.ec2", "detail-type": kind, "time": START, "detail": detail}).to_string()
}

fn spot(id: &InstanceId) -> String {
    ec2_event(
        "EC2 Spot Instance Interruption Warning",
        json!({"instance-id": id, "instance-action": "terminate"}),
    )
}

fn bare_hook(scene: &Scene) -> serde_json::Value {
    let hook = Hook::new("offramp-terminate", Transition::Terminate);
    let action =
        scene.account.edit(|account| account.hold(&scene.first, hook, None, Destination::Ec2)).unwrap();
    json!({
        "LifecycleActionToken": action.token, "AutoScalingGroupName": GROUP, "LifecycleHookName": action.hook.name,
        "EC2InstanceId": scene.first, "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING", "Time": START,
    })
}

#[tokio::test(start_paused = true)]
async fn junk_and_a_test_message_in_the_batch_do_not_hold_up_a_good_event() {
    let mut scene = Scene::running(web(2));
    let hook = bare_hook(&scene).to_string();
    scene.send_event(
        json!({"Service": "AWS Auto Scaling", "Event": "autoscaling:TEST_NOTIFICATION"}).to_string(),
    );
    let junk = scene.send_event("not JSON");
    scene.send_event(hook);
    scene.run_for(minutes(30)).await;

    assert_eq!(scene.answer().0, HookResult::Continue);
    let failed = scene.receipts.iter().filter(|receipt| receipt.result.is_err());
    assert!(
        failed.clone().all(|r| r.message.id == junk && matches!(r.result, Err(MessageError::Malformed(_))))
    );
    assert_eq!(
        scene.account.read(|account| account
            .event_queue
            .dead_letters
            .iter()
            .map(|m| m.id)
            .collect::<Vec<_>>()),
        [junk]
    );
}

#[tokio::test(start_paused = true)]
async fn a_bare_hook_message_gives_the_same_writes_as_its_wrapped_twins() {
    let mut writes = Vec::new();
    for form in 0..3 {
        let mut scene = Scene::running(web(2));
        let hook = bare_hook(&scene);
        let kind = "EC2 Instance-terminate Lifecycle Action";
        let forms = [
            json!({"source": "aws.autoscaling", "detail-type": kind, "time": START, "detail": hook}),
            json!({"Type": "Notification", "Message": hook.to_string()}),
            hook,
        ];
        scene.send_event(forms[form].to_string());
        scene.finish().await;
        writes.push(scene.writes());
    }
    assert!(writes[0].contains(&"complete"));
    assert!(writes.iter().all(|other| *other == writes[0]));
}

#[tokio::test(start_paused = true)]
async fn each_health_entity_and_page_stands_alone() {
    let mut scene = Scene::of(workers(3));
    let foreign = scene.add_group(ScalingGroup::attached("theirs", "other", 1)).remove(0);
    scene.set_policy(json!({"health": {"mode": "Report"}}));
    let page = |page: &str, entities: Vec<String>| {
        let entities: Vec<_> = entities.iter().map(|value| json!({"entityValue": value})).collect();
        let detail = json!({
            "eventArn": "arn:shared", "service": "EC2", "eventTypeCategory": "scheduledChange", "page": page,
            "eventTypeCode": "AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED", "affectedEntities": entities,
        });
        json!({"source": "aws.health", "detail-type": "AWS Health Event", "time": START, "detail": detail})
            .to_string()
    };
    let ids = scene.ids.clone();
    scene.send_event(page("2", vec![ids[2].to_string()]));
    let arn = format!("arn:aws:ec2:eu-west-1:111122223333:instance/{}", ids[1]);
    scene.send_event(page(
        "1",
        vec![ids[0].to_string(), arn, "vol-0123456789abcdef0".into(), foreign.to_string()],
    ));
    scene.run_for(minutes(2)).await;

    assert!(ids.iter().all(|id| scene.status_of(id).has(CauseKind::Health)));
    assert_eq!(scene.retirement(&foreign), None);
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_node_that_only_has_the_instances_name_is_not_touched() {
    let mut scene = Scene::of(workers(2));
    let (ours, other) = (scene.node(&scene.first).unwrap(), scene.node(&scene.ids[1]).unwrap());
    scene.cluster.edit(|cluster| {
        cluster.edit_node(&ours.name, |node| node.instance = other.instance.clone());
        cluster.edit_node(&other.name, |node| node.instance = ours.instance.clone());
    });
    scene.interrupt(&scene.first);
    scene.run_for(seconds(5)).await;

    let written: Vec<_> = scene.calls("change_node").into_iter().map(|call| call.subject).collect();
    assert_eq!(written, [other.name]);
}

#[tokio::test(start_paused = true)]
async fn events_of_other_clusters_and_groups_are_acknowledged_without_a_write() {
    let mut scene = Scene::of(workers(1));
    let our_hook = Hook::new("offramp-terminate", Transition::Terminate);
    let theirs = scene.add_group(ScalingGroup::attached("theirs", "other", 2));
    let plain = scene.add_group(ScalingGroup::plain("web-servers", 2).with_hook(our_hook));
    for ids in [theirs, plain] {
        scene.interrupt(&ids[0]);
        scene.account.edit(|account| account.terminate_member(&ids[1], true)).unwrap();
    }
    scene.run_for(minutes(10)).await;

    assert_eq!(scene.writes(), [""; 0]);
    assert!(
        scene.receipts.len() >= 4
            && scene.receipts.iter().all(|r| r.result.is_ok() && r.message.receives == 1)
    );
}

#[tokio::test(start_paused = true)]
async fn only_our_hook_on_an_untagged_node_of_our_cluster_is_called_unprotected() {
    let ours = format!("kubernetes.io/cluster/{CLUSTER}");
    for (tags, is_unprotected) in [
        (vec![(&*ours, "owned")], true),
        (vec![(&*ours, "owned"), ("aws:eks:cluster-name", "other")], false),
        (vec![], false),
    ] {
        let mut scene = Scene::of(workers(1));
        let group = ScalingGroup::plain("stripped", 1)
            .with_hook(Hook::new("offramp-terminate", Transition::Terminate));
        let ids = scene.add_group(tags.iter().fold(group, |group, (key, value)| group.tagged(key, value)));
        scene.account.edit(|account| account.terminate_member(&ids[0], true)).unwrap();
        scene.run_for(minutes(1)).await;

        let Ok(Handled::Notices(notices)) = &scene.receipts[0].result else { panic!("no notice was taken") };
        assert_eq!(matches!(notices[0].1, Disposition::Unprotected(_)), is_unprotected, "{tags:?}");
        assert_eq!(scene.writes(), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_ownership_lookup_is_retried_and_never_read_as_foreign() {
    let mut scene = Scene::running(web(2));
    scene.inject(
        Rule::new(InjectedFault::Fail(ApiErrorKind::Busy))
            .calls(&["instances", "groups", "members"])
            .lasting(minutes(2)),
    );
    scene.scale_in();
    scene.run_for(minutes(1)).await;
    assert!(
        matches!(&scene.receipts[0].result, Ok(Handled::Notices(n)) if matches!(n[0].1, Disposition::Deferred(_)))
    );
    assert_eq!(scene.calls("heartbeat"), []);

    scene.finish().await;
    assert_eq!((scene.answer().0, scene.ways("web")), (HookResult::Continue, vec![Way::Evicted; 2]));
}

#[tokio::test(start_paused = true)]
async fn doubled_events_in_any_order_give_one_drain_and_one_notification_each() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut scene = Scene::running(web(3).with(|web| web.behaviour.stops_in = seconds(20)));
        scene.batch_size = 1;
        scene.courier = Box::new(|_| vec![seconds(0), seconds(0), minutes(20)]);
        let id = scene.first.clone();
        for step in order {
            match step {
                0 => scene.account.edit(|account| account.recommend_rebalance(&id)),
                1 => scene.interrupt(&id),
                _ => scene.scale_in(),
            }
        }
        scene.run_for(seconds(10)).await;
        assert_eq!(scene.status().deadline, Some(START + minutes(2)), "{order:?}");
        scene.finish().await;

        assert_eq!((scene.ways("web"), scene.answer().0), (vec![Way::Evicted; 3], HookResult::Continue));
        assert_eq!(scene.told(NotificationKind::Started).len(), 1, "{order:?}");
        assert_eq!(scene.told(NotificationKind::Finished).len(), 1, "{order:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_comes_after_the_drain_is_still_completed() {
    let mut scene = Scene::running(web(1));
    scene.interrupt(&scene.first);
    scene.run_for(seconds(60)).await;
    scene.scale_in();
    scene.finish().await;
    assert_near(scene.answer().1, START + seconds(60), seconds(10));
}

#[tokio::test(start_paused = true)]
async fn an_event_for_a_vanished_instance_is_acknowledged() {
    let mut scene = Scene::of(workers(1));
    scene.send_event(spot(&InstanceId::numbered(404)));
    scene.finish().await;
    // For a minute, it may be an instance that is too new to be listed.
    let last = &scene.receipts.last().unwrap().result;
    assert!(matches!(last, Ok(Handled::Notices(n)) if matches!(n[0].1, Disposition::Ignored(_))));
    assert!(scene.receipts.iter().all(|receipt| receipt.result.is_ok()));
    assert!(scene.writes().iter().all(|write| *write == "wake"));
}

#[tokio::test(start_paused = true)]
async fn a_refused_patch_and_a_slow_drain_delay_no_other_node_of_the_batch() {
    let mut scene = Scene::of(workers(12));
    let ids = scene.ids[..10].to_vec();
    scene.add_workload(unpaced(web(10)), &ids.iter().collect::<Vec<_>>());
    let slow_pod = scene
        .cluster
        .read(|c| c.pods_on(&c.node_of(&ids[1]).unwrap().name).next().unwrap().name.name.clone());
    let refused = Rule::new(InjectedFault::Fail(ApiErrorKind::Refused))
        .calls(&["change_node"])
        .about(scene.node_name(&ids[0]));
    scene.inject(refused.lasting(seconds(30)));
    scene.inject(Rule::new(InjectedFault::Slow(seconds(8))).calls(&["evict"]).about(slow_pod).times(1));
    scene.trust_ready_pods();
    ids.iter().for_each(|id| scene.interrupt(id));
    scene.run_for(seconds(2)).await;

    assert!(ids[2..].iter().all(|id| scene.status_of(id).drain.unwrap().first_eviction_at.is_some()));
    scene.run_for(seconds(15)).await;
    let reasons = scene.reasons(&ids[0]);
    assert!(
        !reasons.is_empty() && reasons.iter().all(|reason| *reason == Reason::CallRefused),
        "{reasons:?}"
    );
    scene.finish().await;
    assert!(scene.ways("web").iter().all(|way| *way == Way::Evicted));
}

#[tokio::test(start_paused = true)]
async fn a_message_comes_again_if_its_work_could_be_neither_stored_nor_passed_on() {
    let mut scene = Scene::running(web(1));
    scene.inject(
        Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown))
            .calls(&["wake", "store_retirement"])
            .lasting(seconds(10)),
    );
    scene.scale_in();
    scene.run_for(seconds(10)).await;
    scene.finish().await;
    assert!(matches!(scene.receipts[0].result, Err(MessageError::Retry(_))));
    assert_eq!(scene.answer().0, HookResult::Continue);
}

#[tokio::test(start_paused = true)]
async fn a_spot_drain_goes_ahead_while_ec2_throttles_every_call() {
    let mut scene = Scene::running(web(3));
    scene.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).calls(&[
        "instances",
        "instances_tagged",
        "members",
        "groups",
    ]));
    scene.interrupt(&scene.first);
    scene.run_for(seconds(3)).await;
    assert_eq!(scene.ways("web"), [Way::Evicted]);
    scene.finish().await;
    assert_eq!(scene.ways("web"), [Way::Evicted; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_of_notices_shares_its_reads_of_aws() {
    let mut scene = Scene::of(workers(10));
    scene.concurrency = 1;
    scene.ids.clone().iter().for_each(|id| scene.interrupt(id));
    scene.run_until(seconds(5), |world| world.receipts.len() == 10).await;
    assert!(scene.calls("instances").len() <= 2 && scene.calls("groups").len() <= 2);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_outlives_its_spot_notice_is_uncordoned_and_can_leave_again() {
    let mut scene = Scene::running(web(1));
    let notice = spot(&scene.first);
    scene.send_event(&notice);
    scene.finish().await;
    assert!(scene.is_unchanged(&scene.first));
    assert_eq!(scene.status().outcome, Some(Outcome::Survived));

    scene.send_event(notice);
    scene.run_for(minutes(1)).await;
    assert!(scene.is_unchanged(&scene.first));
    scene.scale_in();
    scene.finish().await;
    assert_eq!(scene.status().outcome, Some(Outcome::Drained));
}
