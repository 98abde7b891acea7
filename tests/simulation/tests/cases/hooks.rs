//! Holding, releasing and abandoning lifecycle hooks.

use crate::scene::*;

fn with_launch_hook(group: ScalingGroup) -> ScalingGroup {
    group.with_hook(Hook::new("offramp-launch", Transition::Launch))
}

/// Grows the group by one, and returns the new instance.
async fn launch(scene: &mut Scene) -> InstanceId {
    let before: Vec<_> = scene.account.read(|account| account.machines.keys().cloned().collect());
    scene
        .account
        .edit(|account| account.set_desired(GROUP, account.groups[GROUP].group.desired + 1))
        .unwrap();
    scene.run_for(seconds(6)).await;
    scene.account.read(|account| account.machines.keys().find(|id| !before.contains(id)).cloned().unwrap())
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_cluster_releases_nothing_and_draining_resumes_when_it_is_back() {
    for fault in [
        InjectedFault::Timeout,
        InjectedFault::Fail(ApiErrorKind::Unknown),
        InjectedFault::Fail(ApiErrorKind::Refused),
    ] {
        let mut scene = Scene::of(workers(7));
        let leaving = scene.ids[..5].to_vec();
        scene.add_workload(web(5), &leaving.iter().collect::<Vec<_>>());
        scene.inject(Rule::new(fault).api(Api::Cluster).lasting(minutes(10)));
        leaving
            .iter()
            .for_each(|id| scene.account.edit(|account| account.terminate_member(id, true)).unwrap());
        scene.run_for(minutes(10)).await;
        assert_eq!(scene.calls("complete"), []);
        assert_eq!(scene.account.read(|account| account.actions().count()), 5);

        scene.finish().await;
        assert!(leaving.iter().all(|id| scene.answers(id)[0].0 == HookResult::Continue));
        assert!(scene.ways("web").len() >= 5 && scene.ways("web").iter().all(|way| *way == Way::Evicted));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_gets_its_answer_at_the_deadline_even_if_the_cluster_never_comes_back() {
    let mut scene = Scene::pinned();
    scene.set_policy(json!({"drain": {"hookDeadline": "90m"}}));
    scene.scale_in();
    scene.run_for(minutes(1)).await;
    scene.inject(Rule::new(InjectedFault::Timeout).api(Api::Cluster));
    scene.run_for(minutes(100)).await;
    assert_eq!(scene.answer().0, HookResult::Abandon);
    assert_near(scene.answer().1, START + minutes(90), minutes(1));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn continue_waits_for_a_terminating_pod_through_a_refused_read() {
    let mut scene = Scene::running(
        plain(web(1)).with(|web| (web.template.grace, web.behaviour.stops_in) = (seconds(120), seconds(90))),
    );
    scene.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["pods_on"]).times(1));
    scene.scale_in();
    scene.run_for(minutes(2)).await;
    assert!(scene.calls("pods_on").iter().any(|call| call.fault.is_some()));
    scene.finish().await;
    assert_eq!((scene.ways("web"), scene.answer().0), (vec![Way::Evicted], HookResult::Continue));
    assert_near(scene.answer().1, scene.removals("web")[0].at + seconds(90), seconds(16));
}

#[tokio::test(start_paused = true)]
async fn a_drain_goes_on_when_its_pdb_opens_after_minutes() {
    let mut scene = Scene::pinned();
    scene.scale_in();
    scene.run_for(minutes(8)).await;
    scene.cluster.edit(|cluster| cluster.edit_workload(&shop("web"), |web| web.scale.replicas = 2));
    scene.finish().await;
    assert_eq!((scene.ways("web"), scene.answer().0), (vec![Way::Evicted], HookResult::Continue));
    assert_near(scene.answer().1, scene.removals("web")[0].at + seconds(5), seconds(1));
}

#[tokio::test(start_paused = true)]
async fn a_moving_drain_goes_again_the_moment_its_pdb_opens() {
    let mut scene = Scene::running(web(5).with(|web| web.behaviour.starts_in = seconds(7)));
    scene.protect("web", 4);
    scene.trust_ready_pods();
    scene.scale_in();
    scene.finish().await;
    let removals = scene.removals("web");
    assert_eq!((removals.len(), scene.calls("evict").len()), (5, 5));
    removals.windows(2).for_each(|pair| assert_near(pair[1].at, pair[0].at + seconds(7), seconds(1)));
}

#[tokio::test(start_paused = true)]
async fn a_pdb_that_never_opens_gets_last_call_and_names_the_pod() {
    let mut scene = Scene::pinned();
    scene.scale_in();
    scene.finish().await;
    assert_eq!(
        (scene.ways("web"), scene.answer().0),
        (vec![Way::Deleted(seconds(30))], HookResult::Continue)
    );
    assert_near(scene.removals("web")[0].at, START + minutes(59) + seconds(20), seconds(3));
    assert!(scene.entries(EntryKind::Forced)[0].1.contains(&scene.removals("web")[0].pod.name.to_string()));
    assert_eq!(scene.status().outcome, Some(Outcome::Forced));
}

#[tokio::test(start_paused = true)]
async fn without_last_call_the_hook_is_abandoned_once_at_a_deadline_counted_from_when_it_was_seen() {
    let mut scene = Scene::pinned();
    scene.set_policy(json!({"remedies": {"lastCall": false}}));
    scene.next_sweep = None;
    scene.courier = Box::new(|_| vec![minutes(4)]);
    scene.scale_in();
    scene.run_for(minutes(70)).await;
    assert_eq!((scene.answer().0, scene.calls("complete").len()), (HookResult::Abandon, 1));
    assert_near(scene.answer().1, START + minutes(64), seconds(3));
    assert!(scene.entries(EntryKind::HookAnswered)[0].1.contains("still had 1 pod: shop/web-"));
    assert_eq!(scene.status().outcome, Some(Outcome::Undrained));
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_retaining_group_gets_abandon_and_no_last_call() {
    let mut scene = Scene::pinned();
    scene.edit_group(|group| group.group.retains_on_abandon = true);
    scene.scale_in();
    scene.finish().await;
    assert_eq!((scene.ways("web"), scene.answer().0), (vec![], HookResult::Abandon));
    assert_eq!(scene.status().outcome, Some(Outcome::LeftCordoned));

    scene.interrupt(&scene.first);
    scene.finish().await;
    assert!(matches!(scene.ways("web")[..], [Way::Deleted(_), ..]), "{:?}", scene.ways("web"));
}

#[tokio::test(start_paused = true)]
async fn heartbeats_survive_a_crash_after_every_few_calls_for_hours() {
    let long =
        |web: &mut Workload| (web.template.grace, web.behaviour.stops_in) = (minutes(180), minutes(180));
    let mut scene = Scene::running(web(1).with(long));
    scene.set_policy(json!({"drain": {"hookDeadline": "24h"}}));
    scene.scale_in();
    for round in 0..58 {
        scene.clear_faults();
        scene.inject(Rule::new(InjectedFault::CrashAfter).skip(round % 20).times(1));
        scene.run_for(minutes(3)).await;
    }
    assert!(scene.status().deadline.unwrap() < START + minutes(500));
    scene.finish().await;

    let (result, answered_at) = scene.answer();
    assert_eq!((result, scene.ways("web")), (HookResult::Continue, vec![Way::Evicted]));
    let beats = scene.account.read(|account| account.ended_actions[0].0.heartbeats.clone());
    assert!(beats.windows(2).all(|pair| pair[1].duration_since(pair[0]) <= seconds(150)));
    assert!(scene.calls("heartbeat").iter().all(|call| call.at <= answered_at));
    assert!(scene.calls("wake").len() > 200);
}

#[tokio::test(start_paused = true)]
async fn an_old_instance_with_no_node_is_released_in_the_first_invocation() {
    let mut scene = Scene::of(workers(2));
    let name = scene.node_name(&scene.first);
    scene.account.edit(|account| account.machines.get_mut(&scene.first).unwrap().joins = false);
    scene.cluster.edit(|cluster| cluster.remove_node(&name));
    scene.scale_in();
    scene.run_until(minutes(1), |world| !world.receipts.is_empty()).await;
    assert_eq!(scene.answer().0, HookResult::Continue);
    assert!(scene.entries(EntryKind::HookAnswered)[0].1.ends_with("the instance has no node in the cluster"));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_young_instances_hook_is_held_and_its_node_cordoned_on_sight() {
    let mut scene = Scene::of(workers(1));
    scene.account.edit(|account| account.timings.boot = seconds(50));
    scene.first = launch(&mut scene).await;
    scene.run_for(seconds(12)).await;
    scene.scale_in();
    scene.run_for(seconds(30)).await;
    assert_eq!((scene.node(&scene.first), scene.answers(&scene.first)), (None, vec![]));

    scene.finish().await;
    assert_eq!(scene.entries(EntryKind::Cordoned).len(), 1);
    assert_near(scene.answer().1, START + seconds(65), seconds(10));
}

#[tokio::test(start_paused = true)]
async fn a_launch_hook_continues_soon_after_the_node_is_ready() {
    let mut scene = Scene::of(with_launch_hook(workers(1)));
    scene.account.edit(|account| account.timings.boot = seconds(170));
    scene.first = launch(&mut scene).await;
    let id = scene.first.clone();
    scene.run_until(minutes(10), |world| world.node(&id).is_some_and(|node| node.is_ready())).await;
    let ready_at = scene.now();
    scene.finish().await;
    assert_eq!((scene.answer().0, scene.status().outcome), (HookResult::Continue, Some(Outcome::Joined)));
    assert_near(scene.answer().1, ready_at, seconds(15));
    assert_eq!(scene.notifications, []);
}

#[tokio::test(start_paused = true)]
async fn launches_that_never_join_are_abandoned_until_three_have_failed() {
    let mut scene = Scene::of(with_launch_hook(workers(1)));
    scene.edit_group(|group| group.broken_image = true);
    scene.first = launch(&mut scene).await;
    scene.run_for(minutes(120)).await;
    assert_near(scene.answers(&scene.first)[0].1, START + minutes(15), seconds(30));

    let results = scene.account.read(|account| {
        let launches =
            account.ended_actions.iter().filter(|(action, _)| action.hook.transition == Transition::Launch);
        launches
            .map(|(_, ending)| matches!(ending, Ending::Answered(HookResult::Abandon, _)))
            .collect::<Vec<_>>()
    });
    assert_eq!((results, scene.launches()), (vec![true, true, true, false], 4));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_launch_into_the_warm_pool_is_not_expected_to_join() {
    let mut scene = Scene::of(with_launch_hook(workers(2)));
    let hook = Hook::new("offramp-launch", Transition::Launch);
    scene.kill_kubelet(&scene.first);
    let action =
        scene.account.edit(|account| account.hold(&scene.first, hook, None, Destination::WarmPool)).unwrap();
    let event = json!({
        "LifecycleActionToken": action.token, "AutoScalingGroupName": GROUP, "LifecycleHookName": "offramp-launch",
        "EC2InstanceId": scene.first, "LifecycleTransition": "autoscaling:EC2_INSTANCE_LAUNCHING", "Destination": "WarmPool",
    });
    scene.send_event(event.to_string());
    scene.run_for(minutes(2)).await;
    assert_eq!(scene.answer().0, HookResult::Continue);
    assert_near(scene.answer().1, START, seconds(2));
    assert_eq!(scene.notifications, []);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_returns_from_the_warm_pool_is_uncordoned_and_drained_afresh() {
    for group in [workers(2), with_launch_hook(workers(2))] {
        let mut scene = Scene::of(changed(group, |group| group.reuses_instances = true));
        let id = scene.first.clone();
        scene.put(web(1));
        scene.account.edit(|account| account.send_away(&id, Destination::WarmPool, "scale-in"));
        scene.account.edit(|account| account.set_desired(GROUP, 1)).unwrap();
        scene.finish().await;
        assert_eq!(scene.status().outcome, Some(Outcome::Drained));

        scene.account.edit(|account| account.set_desired(GROUP, 2)).unwrap();
        scene.finish().await;
        assert!(scene.is_unchanged(&id));
        scene.put(Workload::deployment("shop", "api", 1));
        scene.scale_in();
        scene.finish().await;
        assert_eq!(scene.ways("api"), [Way::Evicted]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_sweep_finds_a_hook_whose_event_was_lost_even_while_the_cluster_is_unreadable() {
    let mut scene = Scene::running(web(2));
    scene.courier = Box::new(|_| Vec::new());
    scene.inject(Rule::new(InjectedFault::Timeout).api(Api::Cluster).lasting(minutes(12)));
    scene.scale_in();
    scene.run_for(minutes(12)).await;
    scene.finish().await;
    assert_eq!((scene.answer().0, scene.ways("web")), (HookResult::Continue, vec![Way::Evicted; 2]));
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_is_blocked_for_an_hour_waits_in_the_queue() {
    let mut scene = Scene::pinned();
    scene.next_sweep = None;
    scene.scale_in();
    scene.run_for(minutes(58)).await;
    let billed: SignedDuration = scene.billed.values().sum();
    assert!(billed < minutes(3), "{billed:#} of virtual time");
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_iam_does_not_let_us_answer_ends_its_retirement_all_the_same() {
    let mut scene = Scene::running(web(1));
    scene.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["heartbeat", "complete"]));
    scene.scale_in();
    scene.run_for(minutes(15)).await;
    assert!(scene.is_idle() && scene.status().is_finished());
    assert!(scene.entries(EntryKind::Warning)[0].1.contains("has timed out"));
}

#[tokio::test(start_paused = true)]
async fn a_node_with_no_provider_id_is_neither_touched_nor_taken_for_absent() {
    let mut scene = Scene::running(web(1));
    let name = scene.node_name(&scene.first);
    scene.account.edit(|account| account.machines.get_mut(&scene.first).unwrap().joins = false);
    scene.cluster.edit(|cluster| cluster.edit_node(&name, |node| node.instance = None));
    scene.scale_in();
    scene.run_for(minutes(30)).await;
    assert_eq!((scene.answers(&scene.first), scene.calls("change_node")), (vec![], vec![]));
    assert!(scene.status().message.contains("has no spec.providerID"));
}

#[tokio::test(start_paused = true)]
async fn a_waiting_launch_hook_lists_the_nodes_about_once_a_minute() {
    let mut scene = Scene::of(changed(with_launch_hook(workers(1)), |group| group.broken_image = true));
    launch(&mut scene).await;
    scene.run_for(minutes(10)).await;
    assert!(scene.calls("find_node").len() <= 14, "{}", scene.calls("find_node").len());
}

/// A hook that waits for two hours, and an event that takes this long to arrive.
fn with_late_event(delay: SignedDuration) -> Scene {
    let hook =
        Hook { heartbeat_timeout: minutes(120), ..Hook::new("offramp-terminate", Transition::Terminate) };
    let mut scene = Scene::of(changed(workers(3), |group| group.hooks = vec![hook]));
    scene.next_sweep = None;
    scene.courier = Box::new(move |_| vec![delay]);
    scene
}

#[tokio::test(start_paused = true)]
async fn a_hook_whose_event_comes_an_hour_late_still_gets_its_drain() {
    let mut scene = with_late_event(minutes(62));
    scene.put(web(3).with(|web| web.behaviour.stops_in = seconds(2)));
    scene.add_pdb(pdb("shop", "web", None, Some(Amount::Count(1))));
    scene.scale_in();
    scene.run_for(minutes(70)).await;
    assert_eq!((scene.ways("web"), scene.answer().0), (vec![Way::Evicted; 3], HookResult::Continue));
    assert_eq!(scene.status().outcome, Some(Outcome::Drained));
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_repeated_event_does_not_put_a_hooks_deadline_off() {
    let mut scene = Scene::pinned();
    scene.courier = Box::new(|_| vec![seconds(0), minutes(30), minutes(55)]);
    scene.scale_in();
    scene.finish().await;
    assert_near(scene.answer().1, START + minutes(59), minutes(1));
}

async fn launch_node_that_takes_no_pods(change: Change<Node>) -> Scene {
    let mut scene = Scene::of(with_launch_hook(workers(1)));
    scene.first = launch(&mut scene).await;
    scene.run_to_new_node().await;
    scene.edit_node(&scene.first, change);
    scene.run_for(minutes(5)).await;
    assert!(scene.node(&scene.first).is_some_and(|node| node.is_ready()));
    assert_eq!(scene.answers(&scene.first), []);
    scene
}

fn add_startup_taint(node: &mut Node) {
    let key = "node.cilium.io/agent-not-ready".into();
    node.taints.push(Taint { key, effect: "NoSchedule".into(), ..Taint::default() });
}

#[tokio::test(start_paused = true)]
async fn a_launch_hook_waits_until_the_startup_taint_is_gone() {
    let mut scene = launch_node_that_takes_no_pods(add_startup_taint).await;
    scene.edit_node(&scene.first, |node| node.taints.clear());
    let cleared_at = scene.now();
    scene.finish().await;
    assert_eq!(scene.answer().0, HookResult::Continue);
    assert_near(scene.answer().1, cleared_at, seconds(20));
}

#[tokio::test(start_paused = true)]
async fn at_its_deadline_a_launch_hook_abandons_a_node_that_never_started_and_keeps_a_cordoned_one() {
    let nodes: [(Change<Node>, HookResult); 2] =
        [(add_startup_taint, HookResult::Abandon), (|node| node.unschedulable = true, HookResult::Continue)];
    for (change, result) in nodes {
        let mut scene = launch_node_that_takes_no_pods(change).await;
        scene.run_for(minutes(15)).await;
        let (answer, at) = scene.answers(&scene.first)[0];
        assert_eq!(answer, result);
        assert_near(at, START + minutes(15), seconds(30));
    }
}

#[tokio::test(start_paused = true)]
async fn a_groups_own_taint_does_not_hold_its_launch_hook() {
    let mut scene = Scene::of(with_launch_hook(workers(0)));
    scene.first = launch(&mut scene).await;
    scene.run_to_new_node().await;
    let dedicated = Taint { key: "nvidia.com/gpu".into(), effect: "NoSchedule".into(), ..Taint::default() };
    scene.edit_node(&scene.first, |node| node.taints.push(dedicated));
    scene.run_for(minutes(1)).await;
    assert_eq!(scene.answer().0, HookResult::Continue);
}
