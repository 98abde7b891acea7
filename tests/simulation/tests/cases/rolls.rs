//! Rolling one group.

use crate::scene::*;

#[tokio::test(start_paused = true)]
async fn a_roll_killed_after_any_write_resumes_with_no_second_surge() {
    for write in 0..90 {
        let mut scene = Scene::of(workers(2).limited(2, 2));
        scene.put(web(2));
        scene.inject(
            Rule::new(InjectedFault::CrashAfter).writes().except(&["record_event"]).skip(write).times(1),
        );
        scene.publish_and_roll();
        scene.run_for(minutes(20)).await;
        scene.finish().await;
        assert_eq!(
            (scene.roll("roll").phase, scene.launches(), scene.size()),
            (RollPhase::Succeeded, 2, (2, 2)),
            "{write}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_abort_at_any_time_leaves_nothing_behind() {
    for after in (40..280).step_by(20) {
        let mut scene = Scene::of(workers(4).limited(4, 4));
        scene.put(web(2));
        scene.publish_and_roll();
        scene.run_for(seconds(after)).await;
        scene.edit_roll("roll", |spec| spec.aborted = true);
        let is_over =
            |world: &World| world.cluster.read(|cluster| cluster.rolls().all(|roll| roll.is_finished()));
        assert!(scene.run_until(minutes(60), is_over).await);
        assert_eq!((scene.roll("roll").phase, scene.size()), (RollPhase::Aborted, (4, 4)), "{after}");
        assert!(scene.ids.iter().all(|id| !scene.is_up(id) || scene.is_unchanged(id)), "{after}");
        scene.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_roll_can_be_paused_and_a_second_one_is_refused() {
    let mut scene = Scene::of(workers(3));
    scene.publish_and_roll();
    scene.run_for(minutes(1)).await;
    scene.edit_roll("roll", |spec| spec.paused = true);
    scene.edit_roll("second", |spec| spec.all = true);
    scene.run_for(minutes(30)).await;
    assert_eq!(
        (scene.roll("roll").phase, scene.roll("second").phase, scene.still_up()),
        (RollPhase::Paused, RollPhase::Refused, 3)
    );
    scene.edit_roll("roll", |spec| spec.paused = false);
    scene.finish().await;
    assert_eq!((scene.roll("roll").phase, scene.launches()), (RollPhase::Succeeded, 3));
}

#[tokio::test(start_paused = true)]
async fn nodes_that_an_autoscaler_adds_in_mid_roll_stay() {
    let mut scene = Scene::of(workers(3).limited(3, 3));
    scene.publish_and_roll();
    scene.run_for(seconds(45)).await;
    let grown = offramp_engine::Resize { desired: Some(13), max: Some(13) };
    assert_eq!(scene.size(), (4, 4));
    scene.account.edit(|account| account.resize(GROUP, grown)).unwrap();
    scene.run_for(minutes(2)).await;
    let rebalanced = scene.ids[2].clone();
    scene.account.edit(|account| account.supersede(&rebalanced));
    scene.finish().await;
    assert_eq!(
        (scene.roll("roll").phase, scene.size(), scene.still_up()),
        (RollPhase::Succeeded, (12, 12), 0)
    );
    assert_eq!(scene.cluster.read(|cluster| cluster.nodes().count()), 12);
}

#[tokio::test(start_paused = true)]
async fn other_groups_booting_and_interrupted_nodes_do_not_stall_it() {
    let mut scene = Scene::of(workers(3));
    scene.add_group(ScalingGroup::attached("spot", CLUSTER, 10));
    scene.publish_and_roll();
    for _ in 0..16 {
        scene.account.edit(|account| {
            let serving = account
                .members_of("spot")
                .filter(|m| m.stage() == Some(Stage::InService) && m.reclaim.is_none());
            let ids: Vec<_> = serving.take(3).map(|machine| machine.instance.id.clone()).collect();
            ids.iter().for_each(|id| account.interrupt(id, Interruption::Spot));
        });
        scene.run_for(minutes(1)).await;
    }
    assert_eq!(scene.roll("roll").phase, RollPhase::Succeeded);
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_template_change_in_mid_roll_is_reported_and_an_up_to_date_group_is_left_alone() {
    let mut scene = Scene::of(workers(2));
    scene.publish_and_roll();
    scene.run_for(seconds(100)).await;
    assert_eq!(scene.launches(), 1);
    assert_eq!(
        scene.roll("roll").instances[0].reason,
        "has launch template workers version 1; the group uses launch template workers version 2"
    );
    scene.account.edit(|account| account.publish_template_version(GROUP));
    scene.finish().await;
    assert!(scene.roll("roll").message.contains("changed to launch template workers version 3"));

    for (name, total) in [("catch-up", 1), ("again", 0)] {
        scene.edit_roll(name, |_| {});
        scene.finish().await;
        assert_eq!((scene.roll(name).phase, scene.roll(name).total), (RollPhase::Succeeded, total));
    }
    assert_eq!(scene.launches(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_cannot_be_drained_is_set_aside_and_the_roll_goes_on() {
    let mut scene = Scene::pinned();
    scene.publish_and_roll();
    scene.finish().await;
    let roll = scene.roll("roll");
    let set_aside = roll.instances.iter().find(|instance| instance.state == RollState::SetAside).unwrap();
    assert_eq!((roll.phase, roll.replaced, &set_aside.id), (RollPhase::Incomplete, 2, &scene.first));
    assert!(set_aside.blocker.as_ref().unwrap().contains("PDB web"));
    assert!(scene.is_unchanged(&scene.first) && scene.size() == (3, 6));
}

#[tokio::test(start_paused = true)]
async fn replacements_that_fail_to_join_halt_the_roll() {
    for (strategy, survivors) in [("ReplaceFirst", 3), ("DrainFirst", 2)] {
        let mut scene = Scene::of(changed(workers(3), |group| group.broken_image = true));
        scene.set_policy(json!({"replace": {"strategy": strategy}}));
        scene.publish_and_roll();
        scene.run_for(minutes(40)).await;
        scene.finish().await;
        assert_eq!(
            (scene.roll("roll").phase, scene.still_up(), scene.size()),
            (RollPhase::Halted, survivors, (3, 6))
        );
        assert!(scene.ids.iter().all(|id| !scene.is_up(id) || scene.is_unchanged(id)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_roll_is_refused_during_an_instance_refresh_and_for_a_managed_group() {
    let groups = [
        (changed(workers(3), |group| group.refreshing = true), "instance refresh"),
        (ScalingGroup::managed_by_eks(GROUP, CLUSTER, 2), "--to NEW"),
    ];
    for (group, words) in groups {
        let mut scene = Scene::of(workers(3));
        scene.publish_and_roll();
        scene.edit_group(|ours| (ours.refreshing, ours.group.tags) = (group.refreshing, group.group.tags));
        scene.run_for(minutes(1)).await;
        assert_eq!(scene.roll("roll").phase, RollPhase::Refused);
        assert!(scene.roll("roll").message.contains(words));
    }
}

#[tokio::test(start_paused = true)]
async fn older_than_takes_only_the_instances_past_that_age() {
    let mut scene = Scene::of(workers(2));
    scene.account.edit(|account| account.set_desired(GROUP, 3)).unwrap();
    scene.run_for(minutes(5)).await;
    scene.edit_roll("roll", |spec| spec.older_than = "12h".parse().ok());
    scene.finish().await;
    let roll = scene.roll("roll");
    assert_eq!(
        (roll.phase, roll.total, roll.instances[0].reason.as_str()),
        (RollPhase::Succeeded, 2, "older than 12h")
    );
    assert_eq!((scene.still_up(), scene.launches()), (0, 3));
}

#[tokio::test(start_paused = true)]
async fn spot_notices_in_mid_roll_leave_the_group_at_its_size() {
    let mut scene = Scene::of(workers(4).limited(4, 4));
    scene.put(web(2));
    scene.publish_and_roll();
    scene.run_for(seconds(50)).await;
    [0, 3].iter().for_each(|index| scene.interrupt(&scene.ids[*index]));
    scene.finish().await;
    assert_eq!((scene.roll("roll").phase, scene.size(), scene.launches()), (RollPhase::Succeeded, (4, 4), 4));
}

#[tokio::test(start_paused = true)]
async fn a_roll_that_is_applied_again_every_hour_runs_once() {
    let mut scene = Scene::of(workers(2));
    for _ in 0..27 {
        scene.edit_roll("roll", |spec| spec.all = true);
        scene.run_for(minutes(60)).await;
    }
    assert_eq!((scene.launches(), scene.roll("roll").phase), (2, RollPhase::Succeeded));
}

#[tokio::test(start_paused = true)]
async fn a_finished_roll_is_deleted_after_the_time_that_it_asks_for() {
    let mut scene = Scene::of(workers(2));
    scene.edit_roll("roll", |spec| spec.ttl_after_finished = "2h".parse().ok());
    for left in [1, 0] {
        scene.run_for(minutes(65)).await;
        assert_eq!(scene.cluster.read(|cluster| cluster.rolls().count()), left);
    }
}

#[tokio::test(start_paused = true)]
async fn new_pods_shun_a_node_that_a_marked_pod_holds_in_the_queue() {
    let mut scene = Scene::running(marked_job(minutes(30)));
    scene.publish_and_roll();
    scene.run_for(minutes(20)).await;
    scene.add_workload(Workload::deployment("shop", "batch", 6), &[]);
    let node = scene.node(&scene.first).unwrap();
    assert_eq!(scene.cluster.read(|cluster| cluster.pods_on(&node.name).count()), 1);
    assert!(node.has_taint(node_changes::NEXT_TAINT) && !node.unschedulable);
    scene.finish().await;
    assert_eq!((scene.ways("report"), scene.roll("roll").phase), (vec![], RollPhase::Succeeded));
}

#[tokio::test(start_paused = true)]
async fn a_roll_whose_instance_went_unseen_is_incomplete() {
    let mut scene = Scene::of(changed(workers(2), |group| group.hooks.clear()));
    scene.publish_and_roll();
    scene.run_for(seconds(40)).await;
    scene.courier = Box::new(|_| vec![]);
    scene.account.edit(|account| account.terminate_instance(&scene.ids[1])).unwrap();
    scene.finish().await;
    let roll = scene.roll("roll");
    let harmed: Vec<_> = roll.instances.iter().filter(|it| it.harm.is_some()).map(|it| &it.id).collect();
    assert_eq!((roll.phase, harmed), (RollPhase::Incomplete, vec![&scene.ids[1]]));
}

#[tokio::test(start_paused = true)]
async fn a_lost_reply_does_not_start_two_rolls_of_one_group() {
    let mut scene = Scene::of(workers(2));
    scene.inject(Rule::new(InjectedFault::LostReply).calls(&["store_roll"]).times(1));
    scene.publish_and_roll();
    scene.edit_roll("second", |_| {});
    scene.finish().await;
    assert_eq!(scene.roll("roll").phase, RollPhase::Succeeded);
    assert_eq!(scene.roll("second").phase, RollPhase::Refused);
}
