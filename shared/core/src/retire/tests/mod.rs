//! Each row is a scene, and what one reconcile does in it.

pub(crate) mod scene;

use self::scene::{NOW, Scene, timeout};
use super::{Caller, Sent, requests::Lock};
use crate::{
    CauseKind::{self, Empty, Manual, Spot, TerminateHook},
    InstanceId,
    aws::{InstanceState, ownership::MANAGED_TAG},
    error::{ApiError, ApiErrorKind},
    kubernetes::{KARPENTER_POOL, ObjectName},
    record::{MaxSize, MaxSizeRaise, Outcome, Record, Surge, SurgeState},
    seconds,
};

type Row = (CauseKind, fn(&mut Scene), &'static str);

fn check(rows: &[Row]) {
    let differs = |(index, (cause, arrange, expected)): (usize, &Row)| {
        let mut scene = Scene::new(*cause);
        arrange(&mut scene);
        let story = scene.reconcile(NOW);
        (story != *expected).then(|| format!("row {index}: {story}"))
    };
    assert_eq!(rows.iter().enumerate().filter_map(differs).collect::<Vec<_>>(), [""; 0]);
}

fn in_no_group(scene: &mut Scene) {
    scene.group = None;
}

fn of_karpenter(scene: &mut Scene) {
    scene.group = None;
    scene.instance.tags.insert(KARPENTER_POOL.into(), "default".into());
}

fn without_pods(scene: &mut Scene) {
    scene.pods = Ok(Vec::new());
}

fn with_a_local_volume(scene: &mut Scene) {
    scene.pods.iter_mut().flatten().for_each(|pod| pod.claims.push("data".into()));
    scene.local_claims.push(ObjectName { namespace: "shop".into(), name: "data".into() });
}

#[test]
#[rustfmt::skip]
fn a_hook_is_released_only_on_proof_that_the_node_is_drained() {
    check(&[
        (TerminateHook, |_| {}, "cordon, evict shop/web, answer Continue, waits: InstanceLeaving"),
        (TerminateHook, without_pods, "cordon, answer Continue, waits: InstanceLeaving"),
        (TerminateHook, |scene| scene.node = Ok(None), "answer Continue, waits: InstanceLeaving"),
        (TerminateHook, |scene| scene.node = Err(timeout()), "waits: ClusterUnreadable"),
        (TerminateHook, |scene| scene.pods = Err(timeout()), "cordon, waits: ClusterUnreadable"),
        (TerminateHook, |scene| scene.caller = Caller::Intake, "cordon, evict shop/web, waits: PodStopping"),
        (TerminateHook, |scene| scene.pods.iter_mut().flatten().for_each(|pod| pod.finalizers.push("keep".into())),
            "cordon, evict shop/web, waits: PodStopping"),
    ]);
}

#[test]
#[rustfmt::skip]
fn an_interruption_waits_for_nothing_but_its_pods() {
    check(&[
        (Spot, |_| {}, "cordon, evict shop/web, waits: InstanceLeaving"),
        (Spot, |scene| scene.storage = Err(timeout()), "cordon, evict shop/web, waits: InstanceLeaving"),
        (Spot, |scene| scene.policy.paused = true, "cordon, evict shop/web, waits: InstanceLeaving"),
        (Spot, with_a_local_volume, "cordon, evict shop/web, waits: InstanceLeaving"),
        (Spot, |scene| scene.instance.state = InstanceState::Terminated, "cordon, ends Undrained"),
        (Spot, |scene| drop(scene.instance.tags.remove(MANAGED_TAG)), "ends Cancelled"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_voluntary_retirement_gets_its_replacement_first() {
    check(&[
        (Manual, |_| {}, "scale to Some(2), max None"),
        (Manual, |scene| scene.group.iter_mut().for_each(|group| group.max = 1), "scale to Some(2), max Some(2)"),
        (Manual, |scene| scene.group.iter_mut().for_each(|group| group.suspended.push("Launch".into())), "waits: GroupSuspended"),
        (Manual, |scene| scene.lock = Lock::Busy, "waits: CapacityBusy"),
        (Manual, |scene| scene.policy.paused = true, "waits: Paused"),
        (Manual, |scene| scene.storage = Err(timeout()), "waits: ClusterUnreadable"),
        (Manual, |scene| scene.caller = Caller::Intake, ""),
        (Manual, |scene| scene.sent = Sent::Rejected(ApiError::cloud(ApiErrorKind::Refused, "denied")),
            "scale to Some(2), max None, ends GaveUp"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_owner_decides_how_an_instance_ends() {
    check(&[
        (Manual, |scene| scene.group.iter_mut().for_each(|group| group.weighted = true),
            "cordon, evict shop/web, Terminate(Member { decrement: false }), waits: InstanceLeaving"),
        (Manual, of_karpenter, "cordon, evict shop/web, Terminate(DeleteNode), waits: InstanceLeaving"),
        (Manual, in_no_group, "cordon, evict shop/web, ends LeftCordoned"),
        (Manual, |scene| { in_no_group(scene); with_a_local_volume(scene) }, "ends Cancelled"),
        (Empty, |_| {}, "cordon, ends Cancelled"),
        (Empty, without_pods, "cordon, waits: EmptyRecheck"),
    ]);
}

#[test]
fn a_scale_up_whose_outcome_is_unknown_is_not_sent_again() {
    let mut scene = Scene::new(Manual);
    scene.sent = Sent::Unknown(ApiError::cloud(ApiErrorKind::Unknown, "no answer"));
    assert_eq!(scene.reconcile(NOW), "scale to Some(2), max None, waits: CloudUnreadable");
    assert_eq!(scene.reconcile(NOW + seconds(10)), "waits: CapacityBusy");
}

#[test]
fn a_maximum_is_not_lowered_from_a_read_that_still_shows_room_that_another_has_given_back() {
    let surge = |state, raise| Surge {
        node_claim: None,
        group: "workers".into(),
        state,
        changed_at: NOW,
        desired_before: 2,
        desired_without_surges: Some(1),
        earlier_members: Vec::new(),
        max_size: MaxSize { state: raise, original: 1, before: 2 },
        zonal_launch: None,
    };
    let (mut scene, mut other) = (Scene::new(Manual), Record::blank(InstanceId::numbered(2)));
    other.status.surge = Some(surge(SurgeState::RoomMade, MaxSizeRaise::None));
    scene.lock = Lock::Held(vec![other]);
    let released = SurgeState::Released { by: None, replacement: None };
    scene.record.status.surge = Some(surge(released, MaxSizeRaise::Raised));
    scene.record.status.conclude(Outcome::Cancelled, "cancelled", NOW);
    scene.stale_group.clone_from(&scene.group);
    scene.group.iter_mut().for_each(|group| group.max = 2);
    assert_eq!(scene.reconcile(NOW + seconds(1)), "lower max to Some(1), ends Cancelled");
}

#[test]
fn an_empty_node_shrinks_its_group_unless_that_is_at_its_minimum() {
    for (min, expected) in [(0, "terminate with 0 others, waits: InstanceLeaving"), (1, "ends Cancelled")] {
        let mut scene = Scene::new(Empty);
        without_pods(&mut scene);
        scene.group.iter_mut().for_each(|group| group.min = min);
        scene.reconcile(NOW);
        assert!(scene.reconcile(NOW + seconds(5)).starts_with(expected));
    }
}

#[test]
fn the_wait_for_a_late_pod_counts_from_the_answer_to_the_cordon() {
    let mut scene = Scene::new(Empty);
    without_pods(&mut scene);
    scene.patch_takes = seconds(3);
    scene.reconcile(NOW);
    scene.patch_takes = seconds(0);
    assert_eq!(scene.reconcile(NOW + seconds(7)), "waits: EmptyRecheck");
    assert!(scene.reconcile(NOW + seconds(8)).starts_with("terminate"));
}

fn go_down(scene: &mut Scene) -> String {
    (scene.instance.state, scene.node) = (InstanceState::Terminated, Ok(None));
    scene.reconcile(NOW + seconds(120))
}

#[test]
fn a_node_that_could_not_be_cordoned_and_then_vanished_was_not_drained() {
    for (patched, expected) in [(Ok(()), "ends Drained"), (Err(timeout()), "ends Undrained")] {
        let mut scene = Scene::new(Spot);
        without_pods(&mut scene);
        scene.patched = patched;
        scene.reconcile(NOW);
        assert_eq!(go_down(&mut scene), expected);
    }
}

#[test]
fn pods_that_were_left_on_a_node_whose_instance_registered_again_are_lost() {
    let mut scene = Scene::new(Spot);
    scene.caller = Caller::Intake;
    scene.reconcile(NOW);
    without_pods(&mut scene);
    scene.node.iter_mut().flatten().for_each(|node| node.name = "renamed".into());
    scene.reconcile(NOW + seconds(1));
    assert_eq!(go_down(&mut scene), "ends Undrained");
    assert!(scene.record.status.outcome_reason().unwrap().contains("shop/web"));
}

#[test]
fn an_instance_that_stops_into_the_warm_pool_with_pods_on_it_was_not_drained() {
    let mut scene = Scene::new(CauseKind::InstanceDown);
    scene.instance.state = InstanceState::Stopping;
    let members = scene.group.iter_mut().flat_map(|group| &mut group.members);
    members.for_each(|member| member.lifecycle.0 = "Warmed:Stopped".into());
    scene.caller = Caller::Intake;
    scene.reconcile(NOW);
    scene.reconcile(NOW + seconds(1));
    assert_eq!(scene.record.status.outcome(), Some(Outcome::Undrained));
    assert!(scene.record.status.outcome_reason().unwrap().contains("shop/web"));
}
