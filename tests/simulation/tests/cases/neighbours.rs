//! Operators, Karpenter, load balancers and EKS's agents, as their own documentation describes them.

use offramp_core::{
    aws::TargetState,
    kubernetes::{NodePool, Pdb, PoolBudget},
};

use crate::scene::*;

/// Three brokers of an operator that keeps their PDB closed, one of them on the first node.
fn brokers(moved_in: Option<SignedDuration>) -> Scene {
    let mut scene = Scene::of(workers(3));
    let brokers = Workload::new("StrimziPodSet", "shop", "kafka", 3).with(|it| {
        it.template.owner_api_version = "core.strimzi.io/v1beta2".into();
        it.behaviour.moved_by_operator_in = moved_in;
    });
    let ids = scene.ids.clone();
    scene.add_workload(brokers, &ids.iter().collect::<Vec<_>>());
    let owner = Some(offramp_core::kubernetes::Owner { kind: "Kafka".into(), name: "kafka".into() });
    scene.add_pdb(Pdb { owner, ..pdb("shop", "kafka", None, Some(Amount::Count(0))) });
    scene
}

fn in_pool(pool: NodePool, size: usize) -> Scene {
    let mut scene = Scene::of(workers(1));
    scene.ids = scene.add_node_pool(pool, size);
    scene.first = scene.ids[0].clone();
    scene
}

fn pool(nodes: &str, reasons: &[&str]) -> NodePool {
    let reasons = reasons.iter().map(ToString::to_string).collect();
    let budgets = vec![PoolBudget { nodes: nodes.into(), reasons, ..PoolBudget::default() }];
    NodePool { name: "pool".into(), budgets, ..NodePool::default() }
}

#[tokio::test(start_paused = true)]
async fn an_operator_that_answers_a_refused_eviction_is_asked_and_given_time() {
    let mut scene = brokers(Some(minutes(3)));
    scene.scale_in();
    scene.run_for(minutes(2)).await;
    assert_eq!(scene.reasons(&scene.first), [Reason::OperatorMoving]);
    assert_eq!(scene.told(NotificationKind::Blocked), [""; 0]);
    let asked: Vec<_> = scene.calls("evict").iter().map(|call| call.at).collect();
    assert_near(asked[0], START, seconds(5));
    let gaps = asked.windows(2).map(|pair| pair[1].duration_since(pair[0]));
    assert!(gaps.into_iter().all(|gap| (seconds(29)..=minutes(1)).contains(&gap)), "{asked:?}");
    scene.finish().await;
    assert_eq!((scene.status().outcome, scene.calls("delete_pod")), (Some(Outcome::Drained), vec![]));
    assert!(scene.answer().1 < START + minutes(4));
}

#[tokio::test(start_paused = true)]
async fn an_operator_that_never_answers_calls_for_a_person_in_the_end() {
    let mut scene = brokers(None);
    scene.scale_in();
    scene.run_for(minutes(12)).await;
    assert_eq!(scene.reasons(&scene.first), [Reason::PdbNeverAllows]);
    assert!(scene.was_told("shop/kafka"));
}

#[tokio::test(start_paused = true)]
async fn a_pdb_that_cannot_sync_is_quoted_with_the_rule_that_would_work() {
    let mut scene = Scene::running(web(3));
    let sync_failure = Some("widgets.example does not implement the scale subresource".into());
    scene.add_pdb(Pdb { sync_failure, ..pdb("shop", "web", None, Some(Amount::Count(1))) });
    scene.scale_in();
    scene.run_for(minutes(2)).await;
    assert!(scene.reasons(&scene.first).iter().all(|reason| *reason == Reason::PdbNeverAllows));
    assert!(
        scene.was_told("does not implement the scale") && scene.was_told("whole number in `minAvailable`")
    );
}

#[tokio::test(start_paused = true)]
async fn a_protection_with_a_duration_holds_until_it_ends_and_says_when() {
    let until = START + minutes(45);
    let mut scene = Scene::running(web(1).with(|it| {
        it.template.do_not_disrupt = Some("karpenter.sh/do-not-disrupt".into());
        (it.template.created_at, it.template.protected_until) = (START, Some(until));
    }));
    scene.schedule_retirement(DAY * 14);
    scene.run_for(minutes(40)).await;
    let blocker = scene.status().blockers.remove(0);
    assert_eq!((blocker.reason, blocker.next.map(|next| next.at)), (Reason::DoNotDisrupt, Some(until)));
    scene.run_for(minutes(10)).await;
    scene.finish().await;
    assert_near(scene.status().started_at.unwrap(), until, minutes(1));
    assert_eq!(scene.status().outcome, Some(Outcome::Drained));
}

#[tokio::test(start_paused = true)]
async fn karpenters_mark_on_a_daemon_set_keeps_its_nodes_but_the_autoscalers_does_not() {
    for (key, still_up) in
        [("karpenter.sh/do-not-disrupt", 3), ("cluster-autoscaler.kubernetes.io/safe-to-evict", 1)]
    {
        let mut scene = Scene::of(workers(3).limited(1, 3));
        scene.set_policy(json!({"empty": {"mode": "Act"}}));
        let agent = Workload::daemon_set("shop", "agent");
        scene.add_workload(agent.with(|it| it.template.do_not_disrupt = Some(key.into())), &[]);
        scene.run_for(minutes(30)).await;
        assert_eq!(scene.still_up(), still_up, "{key}");
    }
}

#[tokio::test(start_paused = true)]
async fn do_not_repair_stops_a_repair_and_nothing_else() {
    let mut scene = Scene::of(workers(10));
    scene.set_policy(json!({"repair": {"mode": "Act"}}));
    scene.annotate(&scene.first, offramp_core::kubernetes::annotations::DO_NOT_REPAIR);
    scene.kill_kubelet(&scene.first);
    scene.run_for(minutes(40)).await;
    assert_eq!((scene.reasons(&scene.first), scene.launches()), (vec![Reason::DoNotDisrupt], 0));
    scene.request(&scene.first);
    scene.finish().await;
    assert!(!scene.is_up(&scene.first));
}

#[tokio::test(start_paused = true)]
async fn a_freeze_on_drift_holds_no_request_imminent_maintenance_or_repair() {
    let causes: [Change<Scene>; 3] = [
        |scene| scene.request(&scene.first),
        |scene| scene.schedule_retirement(minutes(50)),
        |scene| scene.kill_kubelet(&scene.first),
    ];
    for (cause, number) in causes.into_iter().zip(0..) {
        let mut scene = in_pool(pool("0", &["Drifted"]), 10);
        scene.set_policy(json!({"repair": {"mode": "Act"}}));
        cause(&mut scene);
        scene.run_for(minutes(30)).await;
        assert!(!scene.is_up(&scene.first), "{number}: {}", scene.status().message);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_budget_that_names_unhealthy_nodes_holds_a_repair() {
    for (reasons, is_held) in [(&["Unhealthy"][..], true), (&[], false)] {
        let mut scene = in_pool(pool("0", reasons), 10);
        scene.set_policy(json!({"repair": {"mode": "Act"}}));
        scene.kill_kubelet(&scene.first);
        scene.run_for(minutes(30)).await;
        assert_eq!(scene.is_up(&scene.first), is_held, "{}", scene.status().message);
        assert_eq!(scene.reasons(&scene.first) == [Reason::PoolBudget], is_held);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_karpenter_has_tainted_is_left_to_it_and_counts_against_the_pool() {
    for (tainted, reason) in [(0, Reason::GroupUpdating), (1, Reason::PoolBudget)] {
        let mut scene = in_pool(pool("1", &[]), 20);
        scene.set_policy(json!({"budget": {"nodes": 5}}));
        let taint =
            Taint { key: "karpenter.sh/disrupted".into(), effect: "NoSchedule".into(), ..Taint::default() };
        scene.edit_node(&scene.ids[tainted], |node| node.taints.push(taint));
        scene.schedule_retirement(DAY * 14);
        scene.run_for(minutes(10)).await;
        assert_eq!(scene.reasons(&scene.first), [reason]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_timeline_says_that_a_karpenter_node_is_drained_first() {
    let mut scene = in_pool(pool("1", &[]), 2);
    scene.put(web(1));
    scene.request(&scene.first);
    scene.finish().await;
    assert!(scene.status().timeline.iter().any(|entry| entry.message.contains("Karpenter launches only")));
}

#[tokio::test(start_paused = true)]
async fn a_pool_with_a_fixed_size_keeps_its_empty_nodes() {
    for (replicas, keeps_all) in [(Some(3), true), (None, false)] {
        let mut scene = in_pool(NodePool { replicas, ..pool("3", &[]) }, 3);
        scene.set_policy(json!({"empty": {"mode": "Act"}}));
        scene.run_for(minutes(30)).await;
        assert_eq!(scene.still_up() == 3, keeps_all);
    }
}

#[tokio::test(start_paused = true)]
async fn a_classic_load_balancer_stops_sending_before_a_pod_is_evicted_whatever_the_label_said() {
    for label in [None, Some("false")] {
        let mut scene = Scene::running(web(2));
        let (name, id) = (scene.add_classic_load_balancer("web", minutes(5)), scene.first.clone());
        scene.edit_node(&id, |node| {
            node.labels.extend(label.map(|it| (node_changes::EXCLUDE_LABEL.into(), it.into())))
        });
        let state = |world: &World| world.account.read(|account| account.target_groups[&name].state(&id));
        scene.request(&id);
        scene
            .run_until(minutes(30), |world| world.cluster.read(|cluster| !cluster.removals.is_empty()))
            .await;
        assert_eq!(state(&scene), Some(TargetState::Draining));
        scene.run_until(minutes(30), |world| state(world).is_none()).await;
        assert!(scene.is_up(&id), "its connections were cut");
        scene.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rule_for_a_conditions_reason_wins_and_the_reason_is_shown() {
    let mut scene = Scene::of(workers(20));
    let kind = "AcceleratedHardwareReady";
    scene.set_policy(json!({"repair": {
        "presets": ["EksNodeMonitoringAgent"],
        "conditions": [{"type": kind, "status": "False", "reasons": ["NvidiaXID79Error"], "after": "2m"}],
    }}));
    for (id, reason) in scene.ids.iter().zip(["NvidiaXID79Error", "NvidiaXID48Error"]) {
        let name = scene.node_name(id);
        scene.cluster.edit(|cluster| cluster.set_condition(&name, kind, "False"));
        scene.edit_node(id, |node| node.conditions.last_mut().unwrap().reason = Some(reason.into()));
    }
    scene.run_for(minutes(5)).await;
    let reasons = |scene: &Scene| [0, 1].map(|at| scene.reasons(&scene.ids[at])[0]);
    assert_eq!(reasons(&scene), [Reason::ReportOnly, Reason::NotDue]);
    assert!(scene.status().causes[0].detail.as_ref().unwrap().contains("NvidiaXID79Error"));
    scene.run_for(minutes(7)).await;
    assert_eq!(reasons(&scene), [Reason::ReportOnly; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_planned_lifecycle_event_is_only_reported_unless_the_policy_lists_it() {
    let code = "AWS_EC2_PLANNED_LIFECYCLE_EVENT";
    for (events, stays) in [(json!([]), true), (json!([{"code": code, "mode": "Act"}]), false)] {
        let mut scene = Scene::running(web(1));
        scene.set_policy(json!({"health": {"events": events}}));
        let event = json!({
            "source": "aws.health", "detail-type": "AWS Health Event", "time": START, "resources": [scene.first],
            "detail": {
                "eventArn": "arn:aws:health:eu-west-1::event/EC2/planned", "service": "EC2",
                "eventTypeCode": code, "eventTypeCategory": "scheduledChange", "statusCode": "upcoming",
                "startTime": (START + DAY * 120).strftime("%a, %d %b %Y %H:%M:%S GMT").to_string(),
                "affectedEntities": [{"entityValue": scene.first}],
            },
        });
        scene.send_event(event.to_string());
        scene.run_for(minutes(10)).await;
        assert_eq!(scene.is_up(&scene.first), stays, "{}", scene.status().message);
        assert_eq!(scene.reasons(&scene.first) == [Reason::ReportOnly], stays);
    }
}
