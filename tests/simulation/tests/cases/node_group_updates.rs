//! EKS's own update of a managed node group, started and followed by a Roll.

use offramp_core::{
    aws::{LaunchTemplate, UpdateState, ZonalShift},
    policy::pause::PauseSpec,
};
use offramp_sim::account::{Eks, Update};

use crate::scene::*;

/// Three nodes, one version behind the cluster.
fn outdated() -> Scene {
    let mut scene = Scene::of(ScalingGroup::managed_by_eks(GROUP, CLUSTER, 3));
    scene.scope.node_group_updates = true;
    scene.account.edit(|account| account.upgrade_cluster("1.34"));
    scene
}

fn updates(scene: &Scene) -> Vec<Update> {
    scene.account.read(|account| account.eks.updates.clone())
}

fn edit_eks(scene: &Scene, change: impl FnOnce(&mut Eks)) {
    scene.account.edit(|account| change(&mut account.eks));
}

async fn start(scene: &mut Scene) {
    scene.edit_roll("roll", |_| {});
    let has_begun = |world: &World| world.account.read(|account| !account.eks.updates.is_empty());
    assert!(scene.run_until(minutes(3), has_begun).await, "{}", scene.roll("roll").message);
}

#[track_caller]
fn assert_roll(scene: &Scene, phase: RollPhase, words: &[&str]) {
    let roll = scene.roll("roll");
    assert_eq!(roll.phase, phase, "{}", roll.message);
    assert!(words.iter().all(|it| roll.message.contains(it)), "{words:?} in {}", roll.message);
}

/// Runs to the Roll's end, and returns the fewest Ready pods that `web` had.
async fn fewest_ready(scene: &mut Scene) -> usize {
    let mut fewest = usize::MAX;
    let has_ended = |world: &World| {
        fewest = fewest.min(world.cluster.read(|cluster| cluster.ready_replicas(&shop("web"))));
        world.cluster.read(|cluster| cluster.rolls().all(|roll| roll.is_finished()))
    };
    assert!(scene.run_until(minutes(90), has_ended).await);
    scene.finish().await;
    fewest
}

#[tokio::test(start_paused = true)]
async fn pinned_replicas_get_successors_with_no_policy_and_none_is_ever_down() {
    for replicas in [1, 3, 7] {
        let mut scene = outdated();
        let ids = scene.ids.clone();
        scene.add_workload(web(replicas), &Vec::from_iter(ids.iter().cycle().take(replicas as usize)));
        scene.protect("web", replicas);
        start(&mut scene).await;
        assert_eq!(fewest_ready(&mut scene).await, replicas as usize);
        assert_roll(&scene, RollPhase::Succeeded, &["3 of 3", "Kubernetes 1.34, release 1.34.1-20260220"]);
        assert_eq!((updates(&scene).len(), scene.still_up(), scene.size()), (1, 0, (3, 6)));
        assert_eq!(scene.ready("web"), replicas as usize);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_eks_taints_in_place_of_a_cordon_is_assisted_too() {
    let mut scene = outdated();
    scene.put(web(1));
    scene.protect("web", 1);
    // EKS gets no further than its first new nodes.
    scene.edit_group(|group| group.launch_failure = Some("no capacity".into()));
    start(&mut scene).await;
    let (key, value) = ("eks.amazonaws.com/nodegroup".into(), Some("unschedulable".into()));
    let taint = Taint { key, value, effect: "NoSchedule".into(), time_added: None };
    scene.edit_node(&scene.first, |node| node.taints.push(taint));
    scene.run_for(minutes(5)).await;
    assert_eq!((scene.ways("web"), scene.ready("web")), (vec![Way::Evicted], 1));
    assert_eq!(fewest_ready(&mut scene).await, 1);
    assert_roll(&scene, RollPhase::Halted, &["NodeCreationFailure"]);
}

#[tokio::test(start_paused = true)]
async fn a_successor_that_finds_no_room_at_first_is_tried_until_eks_comes() {
    let mut scene = outdated();
    scene.set_policy(json!({"drain": {"giveUpAfter": "3m"}}));
    scene.put(web(1));
    scene.protect("web", 1);
    scene.spoil_image("ImagePullBackOff");
    start(&mut scene).await;
    scene.run_for(minutes(10)).await;
    assert!(scene.status().timeline.iter().any(|entry| entry.outcome == Some(Outcome::GaveUp)));
    scene.cluster.edit(|cluster| cluster.mend_nodes());
    assert_eq!(fewest_ready(&mut scene).await, 1);
    assert_roll(&scene, RollPhase::Succeeded, &[]);
}

#[tokio::test(start_paused = true)]
async fn what_no_successor_can_cure_holds_the_update_by_name() {
    let cases: [(Change<Scene>, &str); 9] = [
        (|it| (it.put(plain(web(1))), it.protect("web", 1)).1, "pod shop/web-"),
        (|it| (it.put(web(1)), it.protect("web", 2)).1, "needs 2"),
        (|it| (it.put(Workload::stateful_set("shop", "db", 1)), it.protect("db", 1)).1, "StatefulSet db"),
        (
            |it| (it.put(web(2)), it.add_pdb(pdb("shop", "web", None, Some(Amount::Count(0))))).1,
            "maxUnavailable: 0",
        ),
        (|it| it.put(marked_job(DAY)), "karpenter.sh/do-not-disrupt"),
        (|it| it.annotate(&it.first, "karpenter.sh/do-not-disrupt"), "do-not-disrupt on ip-"),
        (|it| it.start_pod("debug", "shell", |pod| pod.action = None), "shop/shell would not be run again"),
        (|it| it.put(Workload::local_stateful_set("shop", "db", 1)), "the only copy of the data"),
        (|it| (it.put(web(1)), it.kill_kubelet(&it.first)).1, "kubelet does not respond"),
    ];
    for (obstacle, words) in cases {
        let mut scene = outdated();
        obstacle(&mut scene);
        scene.run_for(minutes(1)).await;
        scene.edit_roll("roll", |_| {});
        scene.run_for(minutes(3)).await;
        assert_roll(&scene, RollPhase::Pending, &[words, "cannot be paused, stopped or undone"]);
        let told = scene.told(NotificationKind::Finding);
        assert_eq!(told.iter().filter(|it| it.starts_with("roll roll")).count(), 1, "{told:?}");
        scene.edit_roll("roll", |spec| spec.aborted = true);
        scene.run_for(minutes(1)).await;
        assert_roll(&scene, RollPhase::Aborted, &["before EKS's update began"]);
        assert!(updates(&scene).is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_with_no_retry_to_spare_finishes_before_the_update_begins() {
    let mut scene = outdated();
    scene.put(Workload::job("shop", "report", minutes(10)).with(|job| job.retries = 0));
    scene.edit_roll("roll", |_| {});
    scene.run_for(minutes(9)).await;
    assert_roll(&scene, RollPhase::Pending, &["shop/report", "to complete"]);
    scene.finish().await;
    assert_roll(&scene, RollPhase::Succeeded, &[]);
    assert!(scene.removals("report").is_empty());
}

#[tokio::test(start_paused = true)]
async fn each_switch_holds_the_update_until_it_is_lifted() {
    let switches: [(Change<Scene>, &str); 8] = [
        (
            |it| it.set_policy(json!({"gates": [{"name": "errors", "cloudWatchAlarm": "errors"}]})),
            "gate errors",
        ),
        (
            |it| it.set_policy(json!({"windows": [{"start": "22:00", "duration": "1h"}]})),
            "maintenance window",
        ),
        (|it| it.set_policy(json!({"paused": true})), "Offramp is paused"),
        (
            |it| it.pause("freeze", PauseSpec { groups: vec![GROUP.into()], ..PauseSpec::default() }),
            "Pause freeze",
        ),
        (|it| it.edit_roll("roll", |spec| spec.paused = true), "roll roll is paused"),
        (|it| it.edit_roll("roll", |spec| spec.after = vec!["first".into()]), "waits for roll first"),
        (|it| it.edit_group(|group| group.updating = true), "busy with the node group"),
        (
            |it| {
                let shift = ZonalShift { group: None, away_from: "euw1-az2".into() };
                it.account.edit(|account| account.zonal_shifts.push(shift));
            },
            "zonal shift",
        ),
    ];
    for (switch, words) in switches {
        let mut scene = outdated();
        scene.edit_roll("roll", |_| {});
        switch(&mut scene);
        scene.run_for(minutes(5)).await;
        assert_roll(&scene, RollPhase::Pending, &[words]);
        assert!(updates(&scene).is_empty());

        scene.cluster.edit(|cluster| (cluster.policy, cluster.pauses) = Default::default());
        scene.account.edit(|account| account.zonal_shifts.clear());
        scene.edit_group(|group| group.updating = false);
        scene.edit_roll("roll", |spec| (spec.paused, spec.after) = Default::default());
        scene.finish().await;
        assert_roll(&scene, RollPhase::Succeeded, &[]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retirement_under_way_in_the_group_ends_first() {
    let mut scene = outdated();
    scene.put(web(2));
    scene.request(&scene.first);
    scene.run_for(seconds(40)).await;
    scene.edit_roll("roll", |_| {});
    scene.run_for(minutes(1)).await;
    assert_roll(&scene, RollPhase::Pending, &["the retirement of", scene.first.as_str()]);
    scene.finish().await;
    assert_roll(&scene, RollPhase::Succeeded, &["3 of 3"]);
    assert_eq!(scene.size(), (3, 6));
}

#[tokio::test(start_paused = true)]
async fn what_eks_cannot_do_is_refused_with_the_way_that_can() {
    let cases: [(Change<Scene>, &str); 5] = [
        (|it| it.scope.node_group_updates = false, "NodeGroupUpdates"),
        (
            |it| {
                it.edit_roll("roll", |spec| {
                    spec.stages = vec![serde_json::from_value(json!({"upTo": 1})).unwrap()]
                })
            },
            "stages",
        ),
        (|it| it.edit_roll("roll", |spec| spec.by_zone = true), "byZone"),
        (|it| it.edit_roll("roll", |spec| spec.older_than = "1h".parse().ok()), "olderThan"),
        (
            |it| (edit_eks(it, |eks| *eks = Eks::default()), it.edit_roll("roll", |spec| spec.all = true)).1,
            "up to date",
        ),
    ];
    for (ask, words) in cases {
        let mut scene = outdated();
        scene.edit_roll("roll", |_| {});
        ask(&mut scene);
        scene.finish().await;
        assert_roll(&scene, RollPhase::Refused, &[words, "--to NEW"]);
        assert!(updates(&scene).is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_custom_ami_gets_the_latest_template_version_and_a_second_roll_finds_nothing_to_do() {
    let mut scene = outdated();
    edit_eks(&scene, |eks| *eks = Eks::default());
    let template = LaunchTemplate { id: "lt-own".into(), latest_version: 5, ..LaunchTemplate::default() };
    scene.account.edit(|account| account.templates.insert("lt-own".into(), template));
    scene.edit_group(|group| {
        (group.node_group_settings.ami_type, group.node_group_settings.template) =
            ("CUSTOM".into(), Some(("lt-own".into(), 3)));
    });
    scene.edit_roll("roll", |_| {});
    scene.edit_roll("twin", |_| {});
    scene.edit_roll("later", |spec| spec.after = vec!["roll".into()]);
    scene.finish().await;
    let asked = Vec::from_iter(updates(&scene).iter().map(|it| it.request.to.to_string()));
    assert_eq!(asked, ["launch template lt-own version 5"]);
    let phases = ["roll", "twin", "later"].map(|name| (scene.roll(name).phase, scene.roll(name).total));
    assert_eq!(phases, [(RollPhase::Succeeded, 3), (RollPhase::Refused, 0), (RollPhase::Succeeded, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_or_an_abort_after_the_start_says_that_eks_goes_on() {
    let mut scene = outdated();
    scene.put(web(1));
    scene.protect("web", 1);
    start(&mut scene).await;
    scene.edit_roll("next", |spec| spec.after = vec!["roll".into()]);
    scene.edit_roll("roll", |spec| spec.paused = true);
    scene.run_for(seconds(70)).await;
    assert_roll(&scene, RollPhase::Paused, &["EKS cannot be stopped"]);
    scene.edit_roll("roll", |spec| spec.aborted = true);
    scene.run_for(minutes(1)).await;
    assert_roll(&scene, RollPhase::Stopping, &["EKS cannot be stopped"]);
    scene.finish().await;
    assert_roll(&scene, RollPhase::Aborted, &["too late", "3 of 3"]);
    assert_eq!(scene.roll("next").phase, RollPhase::Pending);
}

#[tokio::test(start_paused = true)]
async fn a_failed_update_halts_with_its_errors_and_a_resume_finishes_whatever_eks_has_left() {
    for keeps_failed_versions in [false, true] {
        let mut scene = outdated();
        edit_eks(&scene, |eks| eks.keeps_failed_versions = keeps_failed_versions);
        scene.put(Workload::stateful_set("shop", "db", 1));
        start(&mut scene).await;
        scene.protect("db", 1);
        scene.run_for(minutes(40)).await;
        assert_roll(&scene, RollPhase::Halted, &["PodEvictionFailure", scene.first.as_str(), "--resume"]);
        assert_eq!((scene.told(NotificationKind::RollHalted).len(), updates(&scene).len()), (1, 1));

        scene.edit_roll("roll", |spec| spec.resumes = Some(1));
        scene.run_for(minutes(5)).await;
        assert_roll(&scene, RollPhase::Pending, &["StatefulSet db"]);
        scene.cluster.edit(|cluster| cluster.delete_pdb(&shop("db")));
        scene.finish().await;
        assert_roll(&scene, RollPhase::Succeeded, &[]);
        assert_eq!((updates(&scene).len(), scene.still_up()), (2, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn an_earlier_release_that_eks_refuses_halts_the_roll() {
    let mut scene = outdated();
    edit_eks(&scene, |eks| *eks = Eks { recommended_release: "1.33.4-20251201".into(), ..Eks::default() });
    scene.edit_roll("roll", |_| {});
    scene.finish().await;
    assert_roll(&scene, RollPhase::Halted, &["EKS refuses", "The release is earlier"]);
    assert_eq!(scene.calls("start_update").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_lost_answer_starts_no_second_update_whether_or_not_eks_knows_the_token() {
    for forgets_tokens in [false, true] {
        let mut scene = outdated();
        edit_eks(&scene, |eks| eks.forgets_tokens = forgets_tokens);
        scene.inject(Rule::new(InjectedFault::LostReply).calls(&["start_update"]).times(1));
        start(&mut scene).await;
        fewest_ready(&mut scene).await;
        assert_roll(&scene, RollPhase::Succeeded, &["3 of 3"]);
        let knows_id = scene.roll("roll").update.unwrap().id.is_some();
        assert_eq!((updates(&scene).len(), knows_id), (1, !forgets_tokens));
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_never_arrived_is_not_repeated_past_a_pause_or_an_abort() {
    let mut scene = outdated();
    scene.inject(Rule::new(InjectedFault::CrashBefore).calls(&["start_update"]).times(1));
    scene.edit_roll("roll", |_| {});
    scene.run_for(seconds(40)).await;
    assert_roll(&scene, RollPhase::Running, &["asking EKS", "cannot be paused"]);
    scene.pause("freeze", PauseSpec::default());
    scene.run_for(minutes(5)).await;
    assert_roll(&scene, RollPhase::Running, &["may have begun", "Pause freeze"]);
    scene.cluster.edit(|cluster| cluster.pauses.clear());
    scene.edit_roll("roll", |spec| spec.aborted = true);
    scene.finish().await;
    assert_eq!((scene.roll("roll").phase, updates(&scene).len()), (RollPhase::Aborted, 0));
}

#[tokio::test(start_paused = true)]
async fn an_update_that_may_not_be_described_is_followed_by_its_group() {
    let mut scene = outdated();
    scene.inject(refusing("update_state"));
    start(&mut scene).await;
    fewest_ready(&mut scene).await;
    assert_roll(&scene, RollPhase::Succeeded, &["3 of 3"]);
    assert_eq!(updates(&scene)[0].state, UpdateState::Successful);
}
