//! Scheduled maintenance and rebalance advice.

use crate::scene::*;

fn schedule(
    scene: &Scene,
    ids: &[InstanceId],
    code: &str,
    after: SignedDuration,
) -> offramp_core::aws::ScheduledEvent {
    scene.account.edit(|account| account.schedule_event(ids, code, account.now() + after))
}

#[tokio::test(start_paused = true)]
async fn a_retirement_weeks_off_replaces_the_node_now_even_if_its_notice_was_lost() {
    for copies in [1, 0] {
        let mut scene = Scene::running(web(2));
        scene.courier = Box::new(move |_| vec![seconds(0); copies]);
        schedule(&scene, &scene.ids[..1], "instance-retirement", DAY * 14);
        scene.run_for(minutes(10)).await;
        assert!(scene.removals("web")[0].at >= scene.entries(EntryKind::ReplacementReady)[0].0);
        assert_eq!(
            (scene.status().outcome, scene.status().cause),
            (Some(Outcome::Drained), Some(CauseKind::Health))
        );
        assert_eq!((scene.size(), scene.launches()), ((3, 6), 1));
        scene.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_marked_node_is_announced_now_and_left_until_the_last_hour() {
    let mut scene = Scene::running(web(1));
    scene.annotate(&scene.first, "karpenter.sh/do-not-disrupt");
    schedule(&scene, &scene.ids[..1], "instance-stop", DAY * 5);
    scene.run_for(minutes(2)).await;
    assert_eq!(scene.told(NotificationKind::Blocked).len(), 1);
    scene.run_for(DAY * 5 - minutes(63)).await;
    assert_eq!((scene.ways("web"), scene.launches()), (vec![], 0));
    assert!(scene.is_idle(), "no message has to outlive the queue's retention");

    scene.run_for(minutes(15)).await;
    assert_eq!((scene.ways("web"), scene.status().outcome), (vec![Way::Evicted], Some(Outcome::Drained)));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn the_timing_can_be_set_per_event_code_and_group() {
    let mut scene = Scene::of(workers(3));
    let reboot = json!([{"code": "AWS_EC2_SYSTEM_REBOOT_MAINTENANCE_SCHEDULED", "before": "2h"}]);
    scene.set_policy(json!({"overrides": [{"groups": [GROUP], "health": {"events": reboot}}]}));
    schedule(&scene, &scene.ids[..1], "system-reboot", minutes(5 * 60));
    schedule(&scene, &scene.ids[1..2], "instance-stop", minutes(5 * 60));
    scene.run_for(minutes(170)).await;
    assert_eq!((scene.reasons(&scene.first), scene.is_up(&scene.ids[1])), (vec![Reason::NotDue], false));
    scene.run_for(minutes(20)).await;
    assert!(!scene.is_up(&scene.first));
}

#[tokio::test(start_paused = true)]
async fn a_closure_undoes_only_our_marks_and_a_replay_does_nothing() {
    let mut scene = Scene::pinned();
    scene.set_policy(json!({"budget": {"nodes": 2}}));
    let (ours, theirs) = (scene.first.clone(), scene.ids[1].clone());
    scene.add_workload(plain(Workload::deployment("shop", "api", 1)), &[&theirs]);
    scene.protect("api", 1);
    let name = scene.node_name(&theirs);
    scene.cluster.edit(|cluster| cluster.edit_node(&name, |node| node.unschedulable = true));
    scene.courier = Box::new(|event| match event["detail"]["statusCode"].as_str() {
        Some("upcoming" | "open") => vec![seconds(0), minutes(40)],
        _ => vec![seconds(0)],
    });
    let event = schedule(&scene, &scene.ids[..2], "instance-retirement", DAY * 14);
    scene.run_for(minutes(10)).await;
    assert!([&ours, &theirs].iter().all(|id| scene.status_of(id).phase == Phase::Draining));

    scene.account.edit(|account| account.close_event(&event));
    scene.run_for(minutes(60)).await;
    let node = scene.node(&theirs).unwrap();
    assert!(scene.is_unchanged(&ours) && node.unschedulable && node_changes::ours(&node).is_empty());
    assert_eq!((scene.size(), scene.launches(), scene.still_up()), ((3, 6), 2, 3));
    scene.cluster.edit(|cluster| cluster.edit_node(&name, |node| node.unschedulable = false));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_instance_in_no_group_is_drained_left_running_and_uncordoned_after_its_reboot() {
    let mut scene = Scene::of(workers(2));
    let tags = offramp_sim::labels(&[("offramp/managed", CLUSTER), ("eks:cluster-name", CLUSTER)]);
    scene.first = InstanceId::numbered(77);
    let id = scene.first.clone();
    scene.account.edit(|account| account.add_instance(&id, "eu-west-1a", tags).joins = true);
    scene.put(web(1));
    schedule(&scene, std::slice::from_ref(&id), "system-reboot", minutes(120));
    scene.run_for(minutes(100)).await;
    assert_eq!(
        (scene.status().outcome, scene.ways("web")),
        (Some(Outcome::LeftCordoned), vec![Way::Evicted])
    );
    assert!(scene.node(&id).unwrap().unschedulable);
    scene.run_for(minutes(40)).await;
    assert!(scene.is_up(&id) && scene.is_unchanged(&id));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn one_notice_for_fifty_nodes_stays_inside_a_budget_of_one_while_spot_skips_the_line() {
    let mut scene = Scene::of(workers(18));
    let mut all = scene.ids.clone();
    for name in ["b", "c"] {
        all.extend(scene.add_group(ScalingGroup::attached(name, CLUSTER, 16)));
    }
    scene.set_policy(json!({"budget": {"nodes": 1}}));
    scene.inject(Rule::new(InjectedFault::CrashAfter).calls(&["store_lease"]).skip(6).times(1));
    schedule(&scene, &all, "instance-retirement", DAY * 14);
    let holders = |world: &World| {
        world.cluster.read(|c| {
            c.retirements().filter(|r| r.status.clone().edit(|status| status.holds_budget())).count()
        })
    };
    assert!(!scene.run_until(minutes(20), |world| holders(world) > 1).await);

    let last = all.iter().rfind(|id| scene.status_of(id).phase == Phase::Queued).unwrap().clone();
    assert!(
        scene.node(&last).is_some_and(|node| node.has_taint(node_changes::NEXT_TAINT) && !node.unschedulable)
    );
    scene.interrupt(&last);
    scene.run_for(seconds(2)).await;
    assert!(scene.node(&last).unwrap().unschedulable);
    assert!(!scene.run_until(minutes(240), |world| holders(world) > 1).await);
    assert!(all.iter().all(|id| !scene.is_up(id)));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn replacements_on_advice_stop_at_the_hourly_limit() {
    let mut scene = Scene::of(workers(1));
    scene.set_policy(json!({"rebalance": {"maxPerHour": 2}}));
    for _ in 0..5 {
        scene.account.edit(|account| {
            let serving = account.members_of(GROUP).find(|machine| machine.stage() == Some(Stage::InService));
            account.recommend_rebalance(&serving.unwrap().instance.id.clone());
        });
        scene.run_for(minutes(8)).await;
    }
    assert_eq!((scene.launches(), scene.told(NotificationKind::Finding).len()), (2, 3));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn ignored_advice_writes_nothing() {
    let mut scene = Scene::of(workers(2));
    scene.set_policy(json!({"rebalance": {"mode": "Ignore"}}));
    scene.account.edit(|account| account.recommend_rebalance(&scene.first));
    scene.finish().await;
    assert_eq!(scene.writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_group_with_capacity_rebalancing_launches_for_itself() {
    let mut scene = Scene::running(web(1));
    scene.edit_group(|group| group.group.capacity_rebalancing = true);
    scene.account.edit(|account| account.recommend_rebalance(&scene.first));
    scene.finish().await;
    assert_eq!((scene.launches(), scene.calls("resize"), scene.ways("web")), (1, vec![], vec![Way::Evicted]));
}

#[tokio::test(start_paused = true)]
async fn attempts_on_a_node_that_cannot_be_drained_grow_rare_and_resume_in_the_last_hour() {
    let mut scene = Scene::pinned();
    scene.set_policy(json!({"drain": {"giveUpAfter": "5m"}}));
    schedule(&scene, &scene.ids[..1], "instance-retirement", DAY);
    scene.run_for(DAY - minutes(65)).await;
    assert_eq!(scene.launches(), 4);
    scene.run_for(minutes(10)).await;
    assert_eq!(scene.launches(), 5);
}

#[tokio::test(start_paused = true)]
async fn switching_a_cause_off_stops_a_replacement_that_is_under_way() {
    let causes: [(&str, Change<Scene>); 2] = [
        ("health", |scene| scene.schedule_retirement(DAY * 14)),
        ("rebalance", |scene| scene.advise_rebalance()),
    ];
    for (section, cause) in causes {
        for (mode, phase) in [("Ignore", Phase::Replacing), ("Report", Phase::Draining)] {
            let mut scene = Scene::running(web(2).with(|web| web.behaviour.starts_in = minutes(2)));
            scene.protect("web", 1);
            cause(&mut scene);
            scene.run_to_phase(phase).await;
            scene.set_policy(json!({section: {"mode": mode}}));
            scene.run_for(minutes(20)).await;
            assert!(scene.is_up(&scene.first) && scene.is_unchanged(&scene.first), "{section} {mode}");
            assert_eq!(scene.size(), (3, 6), "{section} {mode}");
            scene.assert_safe();
        }
    }
}
