//! NodePools for which Offramp may create NodeClaims, beside a Karpenter that drifts and consolidates.

use offramp_core::{
    aws::ZonalShift,
    kubernetes::{NodePool, PoolBudget},
    pool::PoolId,
};
use offramp_sim::{account::FIRST_IMAGE, cluster::Karpenter};

use crate::{scene::*, upgrades::run_to_roll};

pub const POOL: &str = "apps";
const NEW_IMAGE: &str = "ami-0b";

/// A NodePool that leaves its drift to Offramp.
pub fn held_pool() -> NodePool {
    let hold = PoolBudget { nodes: "0".into(), reasons: vec!["Drifted".into()], ..PoolBudget::default() };
    NodePool { name: POOL.into(), budgets: vec![hold], ..NodePool::default() }
}

pub fn edit_karpenter(scene: &Scene, change: impl FnOnce(&mut Karpenter)) {
    scene.cluster.edit(|cluster| change(&mut cluster.karpenter));
}

/// Each node has two pods of `web`, so that none is empty.
pub fn claimed(pool: NodePool, size: usize) -> Scene {
    let mut scene = Scene::of(workers(0));
    let ids = scene.add_claimed_pool(pool, size);
    scene.add_workload(web(size as u32 * 2), &Vec::from_iter(ids.iter().chain(&ids)));
    (scene.first, scene.ids) = (ids[0].clone(), ids);
    edit_karpenter(&scene, |it| (it.consolidate_after, it.drift_lag) = (Some(seconds(30)), minutes(4)));
    scene
}

fn publish(scene: &Scene, image: &str) {
    scene.cluster.edit(|cluster| cluster.publish_pool_image(POOL, image));
}

fn roll_pool(scene: &Scene, name: &str, stages: &[&str]) {
    let stages = stages.iter().map(|stage| stage.parse().unwrap()).collect();
    let spec = RollSpec { stages, ..RollSpec::of(&PoolId::of_node_pool(POOL)) };
    scene.cluster.edit(|cluster| cluster.edit_roll(name, |new| *new = spec));
}

fn drifted(size: usize, stages: &[&str]) -> Scene {
    let scene = claimed(held_pool(), size);
    publish(&scene, NEW_IMAGE);
    roll_pool(&scene, "roll", stages);
    scene
}

/// The AMI of each NodeClaim.
pub fn images(scene: &Scene) -> Vec<String> {
    scene.cluster.read(|it| it.karpenter.claims().filter_map(|claim| claim.shown.image.clone()).collect())
}

fn claims_made(scene: &Scene) -> usize {
    scene.calls("create_node_claim").len()
}

#[tokio::test(start_paused = true)]
async fn a_drifted_pool_is_rolled_in_stages_before_karpenter_has_judged_it() {
    let mut scene = drifted(3, &["1,soak=30m", "2,approve"]);
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    scene.run_for(minutes(28)).await;
    assert_eq!((claims_made(&scene), scene.still_up(), scene.is_cordoned(&scene.first)), (1, 3, true));
    run_to_roll(&mut scene, "roll", RollPhase::AwaitingApproval).await;
    scene.run_for(minutes(30)).await;
    assert_eq!(claims_made(&scene), 2);
    scene.cluster.edit(|cluster| cluster.edit_roll("roll", |spec| spec.approved = Some(2)));
    scene.finish().await;
    assert_eq!(
        (scene.roll("roll").phase, scene.still_up(), scene.ready("web")),
        (RollPhase::Succeeded, 0, 6)
    );
    assert!(images(&scene).iter().all(|image| image == NEW_IMAGE));
}

#[tokio::test(start_paused = true)]
async fn a_canary_is_safe_from_consolidation_from_its_launch_to_the_end_of_its_soak() {
    for stage in ["1,soak=10m", "1,soak=10m,keep-old=false"] {
        let mut scene = drifted(2, &[stage]);
        let canary = scene.run_to_new_node().await;
        while scene.roll("roll").soak.is_none_or(|soak| scene.now() + seconds(5) < soak.until) {
            scene.cluster.edit(|cluster| cluster.consolidate(&canary));
            scene.run_for(seconds(2)).await;
            scene.assert_safe();
        }
        assert!(scene.is_up(&canary) && claims_made(&scene) == 1, "{stage}");
        scene.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_image_halts_a_pool_after_one_node_with_the_pods_back_on_the_old_ones() {
    let mut scene = drifted(3, &["1,soak=30m"]);
    scene.cluster.edit(|cluster| cluster.startup.crashes_pods_after = Some(minutes(3)));
    scene.finish().await;
    let status = scene.roll("roll");
    assert_eq!((status.phase, claims_made(&scene), scene.ready("web")), (RollPhase::Halted, 1, 6));
    assert!(status.message.contains("revert the NodePool or its EC2NodeClass"), "{}", status.message);
    assert!(images(&scene).iter().all(|image| image == FIRST_IMAGE));
}

#[tokio::test(start_paused = true)]
async fn the_only_old_node_outlasts_consolidation_until_its_pods_are_back() {
    let mut scene = drifted(1, &["1,soak=30m"]);
    edit_karpenter(&scene, |it| it.consolidate_after = Some(seconds(1)));
    scene.cluster.edit(|cluster| cluster.startup.crashes_pods_after = Some(minutes(3)));
    scene.finish().await;
    assert_eq!((scene.ready("web"), images(&scene)), (2, vec![FIRST_IMAGE.to_owned()]));
    assert!(scene.is_unchanged(&scene.first));
}

#[tokio::test(start_paused = true)]
async fn a_roll_is_refused_without_a_hold_on_drift_or_without_the_role() {
    for (pool, has_role, fix) in [
        (NodePool { budgets: Vec::new(), ..held_pool() }, true, "reasons: [Drifted]"),
        (held_pool(), false, "offramp manifest --node-pools"),
    ] {
        let mut scene = claimed(pool, 2);
        edit_karpenter(&scene, |it| it.is_role_installed = has_role);
        publish(&scene, NEW_IMAGE);
        roll_pool(&scene, "roll", &[]);
        scene.run_for(minutes(20)).await;
        let status = scene.roll("roll");
        assert!(status.phase == RollPhase::Refused && status.message.contains(fix), "{status:?}");
        // With no hold, Karpenter has replaced the nodes itself.
        assert_eq!((claims_made(&scene), scene.still_up()), (0, if has_role { 0 } else { 2 }));
        scene.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn drift_of_a_pools_image_or_template_starts_a_roll() {
    let changes: [Change<Scene>; 2] = [
        |scene| publish(scene, NEW_IMAGE),
        |scene| {
            scene
                .cluster
                .edit(|it| it.edit_pool_template(POOL, |it| drop(it.labels.insert("a".into(), "b".into()))))
        },
    ];
    for change in changes {
        let mut scene = claimed(held_pool(), 2);
        scene.set_policy(json!({"drift": {"mode": "Act"}}));
        change(&mut scene);
        scene.run_for(minutes(60)).await;
        scene.finish().await;
        let phases = scene.cluster.read(|it| Vec::from_iter(it.rolls().map(|roll| roll.status.phase)));
        assert_eq!((phases, scene.still_up(), scene.ready("web")), (vec![RollPhase::Succeeded], 0, 4));
    }
}

#[tokio::test(start_paused = true)]
async fn a_static_or_full_pool_is_drained_first() {
    for replicas in [Some(2), None] {
        let mut scene = claimed(NodePool { replicas, ..held_pool() }, 2);
        edit_karpenter(&scene, |it| it.limits = [(POOL.into(), 2)].into());
        scene.request(&scene.first);
        scene.finish().await;
        assert_eq!((scene.status().outcome, claims_made(&scene)), (Some(Outcome::Drained), 0));
        assert_eq!((images(&scene).len(), scene.ready("web")), (if replicas.is_some() { 2 } else { 1 }, 4));
    }
}

#[tokio::test(start_paused = true)]
async fn every_chosen_retirement_gets_its_replacement_first_under_the_hold_on_drift() {
    let causes: [Change<Scene>; 4] = [
        |scene| scene.request(&scene.first),
        |scene| scene.schedule_retirement(DAY * 14),
        |scene| scene.advise_rebalance(),
        |scene| scene.set_condition("KernelDeadlock", "True"),
    ];
    for cause in causes {
        let mut scene = claimed(held_pool(), 1);
        scene.set_policy(json!({"rebalance": {"mode": "Act"}, "repair": {"mode": "Act", "presets": ["NodeProblemDetector"]}}));
        cause(&mut scene);
        scene.run_to_first_removal().await;
        assert!(scene.node(&scene.replacement()).unwrap().is_ready());
        scene.finish().await;
        assert_eq!(
            (scene.status().outcome, claims_made(&scene), images(&scene).len()),
            (Some(Outcome::Drained), 1, 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancel_gives_the_claim_back_at_any_moment() {
    for after in [1, 20, 52, 70] {
        let mut scene = claimed(held_pool(), 1);
        edit_karpenter(&scene, |it| it.consolidate_after = None);
        scene.request(&scene.first);
        assert!(
            scene
                .run_until(minutes(2), |world| world.cluster.read(|it| it.karpenter.claims().count() == 2))
                .await
        );
        scene.run_for(seconds(after)).await;
        scene.cancel(&scene.first);
        scene.finish().await;
        assert_eq!(
            (images(&scene).len(), scene.ready("web"), scene.is_unchanged(&scene.first)),
            (1, 2, true)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_gets_no_instance_or_no_node_halts_the_roll_with_no_pod_moved() {
    let failures: [Change<Karpenter>; 2] = [|it| it.lacks_capacity = true, |it| it.broken_image = true];
    for failure in failures {
        let mut scene = drifted(2, &[]);
        edit_karpenter(&scene, failure);
        scene.finish().await;
        assert_eq!(
            (scene.roll("roll").phase, scene.ways("web"), images(&scene).len()),
            (RollPhase::Halted, vec![], 2)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_refused_claim_karpenter_launches_for_the_pods_and_the_old_node_waits_for_them() {
    let mut scene = claimed(held_pool(), 1);
    scene.inject(refusing("create_node_claim"));
    scene.request(&scene.first);
    scene.run_to_phase(Phase::Terminating).await;
    assert_eq!((scene.ready("web"), scene.entries(EntryKind::Warning).len()), (2, 1));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn the_emptied_node_of_a_back_out_stays_protected_when_it_gets_another_cause() {
    let mut scene = drifted(1, &["1,soak=30m"]);
    scene.set_policy(json!({"empty": {"mode": "Report"}}));
    edit_karpenter(&scene, |it| it.consolidate_after = Some(seconds(1)));
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    let canary = scene.replacement();
    scene
        .edit_node(&canary, |node| drop(node.annotations.insert("hold.offramp/logs".into(), "drain".into())));
    scene.cluster.edit(|cluster| cluster.edit_roll("roll", |spec| spec.aborted = true));
    scene.run_for(minutes(15)).await;
    assert!(scene.status().has(CauseKind::Empty) && scene.is_up(&scene.first));
    scene.edit_node(&canary, |node| drop(node.annotations.remove("hold.offramp/logs")));
    scene.finish().await;
    assert_eq!((scene.ready("web"), images(&scene)), (2, vec![FIRST_IMAGE.to_owned()]));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_leaves_the_claim_to_the_pods_of_a_node_that_karpenter_is_removing() {
    let mut scene = claimed(held_pool(), 1);
    scene.add_pdb(pdb("shop", "web", None, Some(Amount::Count(1))));
    scene.request(&scene.first);
    let (new, old) = (scene.run_to_new_node().await, scene.node_name(&scene.first));
    scene.cluster.edit(|cluster| cluster.delete_node(&old));
    scene.cancel(&scene.first);
    scene.finish().await;
    assert_eq!((scene.is_up(&new), images(&scene).len(), scene.ready("web")), (true, 1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_answer_was_lost_is_waited_for_through_a_refused_read() {
    let mut scene = claimed(held_pool(), 1);
    scene.inject(Rule::new(InjectedFault::LostReply).calls(&["create_node_claim"]));
    scene.inject(refusing("node_claim").skip(1).times(2));
    scene.request(&scene.first);
    scene.run_to_first_removal().await;
    assert!(scene.node(&scene.replacement()).unwrap().is_ready());
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_failed_image_stays_out_although_the_claims_were_unreadable_when_it_failed() {
    let mut scene = claimed(held_pool(), 2);
    scene.spoil_image("CrashLoopBackOff");
    scene.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).calls(&["node_claims"]));
    scene.request(&scene.first);
    scene.run_for(minutes(20)).await;
    scene.clear_faults();
    let other = scene.ids[1].clone();
    scene.request(&other);
    scene.finish().await;
    assert_eq!((scene.reasons(&other), claims_made(&scene)), (vec![Reason::ImageFailed], 1));
}

#[tokio::test(start_paused = true)]
async fn a_new_template_is_rolled_before_karpenter_has_judged_it() {
    let mut scene = claimed(held_pool(), 2);
    scene
        .cluster
        .edit(|it| it.edit_pool_template(POOL, |it| drop(it.labels.insert("tier".into(), "b".into()))));
    roll_pool(&scene, "roll", &[]);
    scene.finish().await;
    assert_eq!(
        (scene.roll("roll").phase, scene.still_up(), scene.ready("web")),
        (RollPhase::Succeeded, 0, 4)
    );
}

#[tokio::test(start_paused = true)]
async fn an_unused_replacement_stays_if_its_old_node_is_interrupted_before_its_turn() {
    let mut scene = claimed(held_pool(), 1);
    scene.request(&scene.first);
    let new = scene.run_to_new_node().await;
    // A zonal shift holds the unused replacement in the queue.
    let shift = ZonalShift { group: None, away_from: "euw1-az1".into() };
    scene.account.edit(|account| account.zonal_shifts.push(shift));
    scene.cancel(&scene.first);
    scene.run_to(&new, minutes(5), |status| status.has(CauseKind::Surplus)).await;
    scene.interrupt(&scene.first);
    scene.run_for(minutes(5)).await;
    scene.account.edit(|account| account.zonal_shifts.clear());
    scene.finish().await;
    assert_eq!((scene.is_up(&new), scene.ready("web"), scene.status_of(&new).started_at), (true, 2, None));
}
