//! Removing nodes that hold nothing.

use offramp_core::kubernetes::{NodePool, PoolBudget};

use crate::scene::*;

fn emptying(group: ScalingGroup) -> Scene {
    let mut scene = Scene::of(group);
    scene.add_workload(Workload::daemon_set("kube-system", "logs"), &[]);
    scene.set_policy(json!({"empty": {"mode": "Act"}}));
    scene
}

#[tokio::test(start_paused = true)]
async fn empty_nodes_go_together_down_to_the_groups_minimum() {
    let mut scene = emptying(workers(20).limited(3, 20));
    scene.put(web(1));
    scene.run_for(minutes(10)).await;
    assert_eq!(scene.still_up(), 20);
    scene.run_for(minutes(4)).await;
    assert_eq!((scene.still_up(), scene.size(), scene.is_up(&scene.first)), (3, (3, 20), true));
    let staying = scene.ids[1..].iter().filter(|id| scene.is_up(id));
    assert!(staying.into_iter().all(|id| scene.reasons(id) == [Reason::MinimumSize]));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn brief_throttling_costs_a_group_no_sweep_but_without_an_answer_nothing_starts() {
    let first_start = async |throttled_calls| {
        let mut scene = emptying(workers(1));
        scene.set_policy(json!({"empty": {"mode": "Act", "after": "0s", "minAge": "0s"}}));
        scene.run_for(seconds(1)).await;
        scene.inject(
            Rule::new(InjectedFault::Fail(ApiErrorKind::Busy))
                .calls(&["is_refreshing"])
                .times(throttled_calls),
        );
        scene.run_for(minutes(5)).await;
        scene.status().started_at
    };
    let unhindered = first_start(0).await.unwrap();
    assert_near(first_start(3).await.unwrap(), unhindered, seconds(5));
    assert_eq!(first_start(1000).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_due_as_soon_as_it_is_found_still_waits_for_its_groups_update() {
    let mut scene =
        emptying(changed(ScalingGroup::managed_by_eks(GROUP, CLUSTER, 1), |group| group.updating = true));
    scene.set_policy(json!({"empty": {"mode": "Act", "after": "0s", "minAge": "0s"}}));
    scene.run_for(minutes(3)).await;
    assert_eq!((scene.status().started_at, scene.reasons(&scene.first)), (None, vec![Reason::GroupUpdating]));
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_binds_around_the_cordon_makes_it_back_out() {
    let mut scene = emptying(workers(1));
    let id = scene.first.clone();
    scene.run_until(minutes(20), |world| world.node(&id).unwrap().unschedulable).await;
    scene.run_for(seconds(2)).await;
    scene.put(web(1));
    scene.finish().await;
    assert_eq!((scene.status().outcome, scene.ways("web")), (Some(Outcome::Cancelled), vec![]));
    assert!(scene.is_up(&id) && scene.is_unchanged(&id));
}

#[tokio::test(start_paused = true)]
async fn protection_marks_and_youth_each_keep_a_node_and_say_so_once() {
    let mut scene = emptying(workers(3));
    let ids = scene.ids.clone();
    scene.account.edit(|account| account.membership(&ids[0]).unwrap().protected = true);
    scene.annotate(&ids[1], "cluster-autoscaler.kubernetes.io/scale-down-disabled");
    let young = scene.node_name(&ids[2]);
    let startup =
        Taint { key: "example.com/starting".into(), effect: "NoSchedule".into(), ..Taint::default() };
    scene
        .cluster
        .edit(|c| c.edit_node(&young, |node| (node.created_at, node.taints) = (START, vec![startup])));
    scene.run_for(minutes(14)).await;
    let reasons: Vec<_> = ids.iter().flat_map(|id| scene.reasons(id)).collect();
    assert_eq!(reasons, [Reason::ScaleInProtected, Reason::DoNotDisrupt, Reason::TooYoung]);

    scene.finish().await;
    let told =
        scene.cluster.read(|c| c.events.iter().filter(|event| event.message.contains("protected")).count());
    assert_eq!((told, scene.still_up()), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_sweep_that_finds_nothing_new_writes_only_its_lease_and_lists_no_pods() {
    let mut scene = Scene::running(web(3));
    scene.run_for(minutes(30)).await;
    assert_eq!(scene.writes(), [""; 0]);
    assert!(scene.all_calls().iter().all(|call| !call.name.contains("pods")));

    scene.set_policy(json!({"empty": {"mode": "Report"}}));
    scene.run_for(minutes(15)).await;
    let writes = scene.writes().len();
    scene.run_for(minutes(60)).await;
    assert_eq!((scene.writes().len(), scene.still_up()), (writes, 3));
}

#[tokio::test(start_paused = true)]
async fn no_more_start_in_one_sweep_than_the_limit() {
    let mut scene = emptying(workers(12));
    scene.set_policy(json!({"empty": {"mode": "Act", "maxPerSweep": 5}}));
    let first = scene.first.clone();
    scene.run_to(&first, minutes(12), |status| status.started_at.is_some()).await;
    scene.run_for(seconds(30)).await;
    for started in [5, 10, 12] {
        assert_eq!(scene.ids.iter().filter(|id| scene.status_of(id).started_at.is_some()).count(), started);
        scene.run_for(minutes(1)).await;
    }
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn karpenters_empty_nodes_are_deleted() {
    let mut scene = emptying(workers(1).limited(1, 1));
    let budgets = vec![PoolBudget { nodes: "50%".into(), ..PoolBudget::default() }];
    scene.ids = scene.add_node_pool(NodePool { name: "pool".into(), budgets, ..NodePool::default() }, 4);
    scene.run_for(minutes(20)).await;
    assert_eq!((scene.calls("delete_node").len(), scene.still_up()), (4, 0));
}

#[tokio::test(start_paused = true)]
async fn empty_nodes_that_are_all_of_a_balancers_targets_stay_in_it() {
    let mut scene = emptying(workers(2));
    scene.add_load_balancer("ingress", seconds(30));
    scene.run_for(minutes(30)).await;
    assert!(
        scene.ids.iter().all(|id| scene.is_unchanged(id) && scene.reasons(id) == [Reason::LastHealthyTarget])
    );
}

#[tokio::test(start_paused = true)]
async fn hundreds_go_within_minutes_under_throttling_and_share_their_turns() {
    let mut scene = emptying(workers(300).limited(0, 300));
    scene.run_for(minutes(10)).await;
    scene.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).calls(&["terminate_member"]).chance(0.2));
    scene.run_for(minutes(6)).await;
    assert_eq!(scene.size(), (0, 300));
    let lists = scene.calls("retirements").len();
    assert!(lists < 200, "the records were listed {lists} times");
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_the_cache_does_not_show_still_makes_it_back_out() {
    let mut scene = emptying(workers(1));
    let id = scene.first.clone();
    scene.run_until(minutes(20), |world| world.node(&id).unwrap().unschedulable).await;
    scene.run_for(seconds(2)).await;
    scene.inject(Rule::new(InjectedFault::Stale(seconds(5))).calls(&["cached_pods_on"]));
    scene.put(web(1));
    scene.run_for(seconds(30)).await;
    assert_eq!(scene.status().outcome_reason.as_deref(), Some("a pod arrived"));
    assert!(scene.is_up(&id) && scene.is_unchanged(&id));
}

#[tokio::test(start_paused = true)]
async fn a_minimum_that_was_raised_meanwhile_stops_a_shared_turn() {
    let mut scene = emptying(workers(8).limited(0, 8));
    let id = scene.first.clone();
    scene.run_until(minutes(20), |world| world.node(&id).unwrap().unschedulable).await;
    scene.edit_group(|scaling| scaling.group.min = 5);
    scene.finish().await;
    assert_eq!((scene.still_up(), scene.size().0), (5, 5));
}

#[tokio::test(start_paused = true)]
async fn a_termination_whose_answer_is_lost_costs_no_second_decrement() {
    let mut scene = emptying(workers(6).limited(0, 6));
    scene.put(web(1));
    scene.inject(Rule::new(InjectedFault::LostReply).calls(&["terminate_member"]).times(1));
    scene.run_for(minutes(15)).await;
    let calls = scene.calls("terminate_member");
    assert_eq!((calls.len(), scene.size(), scene.is_up(&scene.first)), (1, (1, 6), true));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn switching_removal_off_saves_the_nodes_that_are_already_admitted() {
    for mode in ["Ignore", "Report"] {
        let mut scene = emptying(workers(5));
        let id = scene.first.clone();
        scene.run_until(minutes(20), |world| world.node(&id).unwrap().unschedulable).await;
        scene.set_policy(json!({"empty": {"mode": mode}}));
        scene.finish().await;
        assert_eq!(scene.still_up(), 5, "{mode}");
        assert!(scene.ids.iter().all(|id| scene.is_unchanged(id)), "{mode}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_nodes_that_are_ready_together_go_in_one_call() {
    let mut scene = emptying(workers(64).limited(0, 64));
    scene.finish().await;
    let calls = scene.calls("terminate_member").len();
    assert!(calls < 8 && scene.size().0 == 0, "{calls} calls");
    for status in scene.ids.iter().map(|id| scene.status_of(id)) {
        let told = status.timeline.iter().filter(|entry| entry.kind == EntryKind::Terminating).count();
        assert_eq!((status.outcome, told), (Some(Outcome::Drained), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_gets_a_pod_a_mark_or_a_cancel_stays_out_of_its_groups_call() {
    let mut scene = emptying(workers(5).limited(0, 5));
    let ids = scene.ids.clone();
    scene.run_until(minutes(20), |world| world.node(&ids[0]).unwrap().unschedulable).await;
    // The nodes say that they wait a moment before one of them takes the Lease.
    scene
        .run_to(&ids[4], minutes(1), |status| {
            status.blockers.iter().any(|it| it.reason == Reason::CapacityBusy)
        })
        .await;
    scene.add_workload(web(1), &[&ids[3]]);
    scene.annotate(&ids[2], "offramp/do-not-disrupt");
    scene.cancel(&ids[4]);
    scene.run_for(minutes(3)).await;
    assert_eq!(Vec::from_iter(ids.iter().filter(|id| scene.is_up(id))), [&ids[2], &ids[3], &ids[4]]);
    assert!(ids[3..].iter().all(|id| scene.is_unchanged(id)));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn slow_lists_of_pods_make_smaller_calls_and_every_node_still_goes() {
    let mut scene = emptying(workers(60).limited(0, 60));
    scene.inject(Rule::new(InjectedFault::Slow(seconds(3))).calls(&["pods_on"]));
    scene.run_for(minutes(15)).await;
    assert_eq!(scene.size().0, 0);
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn after_a_refused_call_its_sender_goes_alone_and_the_others_follow() {
    let mut scene = emptying(workers(5).limited(0, 5));
    scene.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["terminate_member"]).times(1));
    scene.run_for(minutes(13)).await;
    assert_eq!((scene.calls("terminate_member").len(), scene.size().0), (3, 0));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_lands_on_an_empty_node_as_it_shuts_down_is_named() {
    let mut scene = emptying(changed(workers(1), |group| group.hooks.clear()));
    scene.courier = Box::new(|_| vec![seconds(3)]);
    let id = scene.first.clone();
    scene
        .run_until(minutes(20), |world| {
            world.retirement(&id).is_some_and(|it| it.status.termination.is_some())
        })
        .await;
    scene.run_for(seconds(1)).await;
    scene.put(web(1).tolerating_all());
    let pod = scene.pod_of("web").to_string();
    scene.run_for(seconds(4)).await;
    assert!(scene.status().drain.unwrap().lost_pods.iter().any(|lost| lost.to_string() == pod));
}
