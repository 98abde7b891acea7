//! What people are told, and what a shadow run leaves alone.

use std::sync::Arc;

use offramp_core::{
    aws::notice::{Notice, NoticeKind},
    kubernetes::Subject,
    record::{Entry, Retirement},
};
use offramp_engine::{Cluster, Engine, Observer, Parts, Shadow};

use crate::scene::*;

#[tokio::test(start_paused = true)]
async fn a_blocked_drain_is_announced_once_with_all_that_an_operator_needs() {
    let mut scene = Scene::pinned();
    scene.courier = Box::new(|_| vec![seconds(0); 3]);
    scene.scale_in();
    scene.run_for(minutes(20)).await;
    assert_eq!(
        scene.summary.as_ref().map(|summary| (summary.blocked_drains, summary.stuck_drains)),
        Some((1, 1))
    );
    let node = scene.node_name(&scene.first);
    scene.finish().await;

    let kinds: Vec<_> = scene.notifications.iter().map(|told| told.kind).collect();
    assert_eq!(
        kinds,
        [
            NotificationKind::Started,
            NotificationKind::Blocked,
            NotificationKind::Forced,
            NotificationKind::Finished
        ]
    );
    for told in &scene.notifications {
        assert_eq!((told.instance.as_ref(), told.node.as_ref()), (Some(&scene.first), Some(&node)));
        assert_eq!(told.cause, Some(CauseKind::TerminateHook));
        assert_near(told.deadline.unwrap(), START + minutes(60), seconds(1));
    }
    assert!(
        scene.notifications[1].message.contains("pod shop/web-")
            && scene.notifications[1].message.contains("PDB web")
    );
    let warnings = scene.cluster.read(|cluster| {
        let blocked =
            cluster.events.iter().filter(|event| event.warning && event.message.contains("PDB web"));
        blocked
            .map(|event| matches!(event.about, Subject::Pod { .. }))
            .collect::<std::collections::BTreeSet<_>>()
    });
    assert_eq!(warnings.len(), 2, "one on the node and one on the pod");
    assert_eq!(scene.summary.as_ref().unwrap().stuck_drains, 0);
}

#[tokio::test(start_paused = true)]
async fn a_termination_through_ec2_is_reported_as_undrained() {
    let mut scene = Scene::running(web(2));
    scene.account.edit(|account| account.terminate_instance(&scene.first)).unwrap();
    scene.finish().await;
    let outcomes: Vec<_> = scene.notifications.iter().filter_map(|told| told.outcome).collect();
    assert_eq!(outcomes, [Outcome::Undrained]);
}

#[tokio::test(start_paused = true)]
async fn nth_compatibility_sets_its_taint_and_event_reasons() {
    let mut scene = Scene::running(web(1));
    scene.set_policy(json!({"nthCompatibility": true}));
    scene.interrupt(&scene.first);
    scene.run_for(minutes(1)).await;
    assert!(scene.node(&scene.first).unwrap().has_taint("aws-node-termination-handler/spot-itn"));
    let reasons: Vec<_> =
        scene.cluster.read(|cluster| cluster.events.iter().map(|event| event.reason.clone()).collect());
    for reason in ["SpotInterruption", "PodEviction", "CordonAndDrain"] {
        assert!(reasons.iter().any(|written| written == reason), "{reasons:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn old_records_are_cleared_after_a_day() {
    let mut scene = Scene::running(web(1));
    scene.scale_in();
    scene.run_for(minutes(23 * 60)).await;
    assert!(scene.status().is_finished());
    scene.run_for(minutes(70)).await;
    assert_eq!(scene.retirement(&scene.first), None);
}

struct Nobody;

impl Observer for Nobody {
    fn happened(&self, _: &Retirement, _: &Entry) {}
}

#[tokio::test(start_paused = true)]
async fn a_shadow_run_lists_its_plan_and_changes_nothing() {
    let scene = Scene::running(plain(web(1)));
    scene.request(&scene.ids[1]);
    let revisions = (scene.account.revision(), scene.cluster.revision());
    let shadow = Shadow::over(scene.cluster.clone(), scene.account.clone());
    let engine = Engine::new(Parts {
        cluster: shadow.clone(),
        cloud: shadow.clone(),
        observer: Arc::new(Nobody),
        scope: scene.scope.clone(),
        clock: scene.clock,
        identity: "shadow".into(),
    });
    let notice = Notice {
        instance: scene.first.clone(),
        at: START,
        kind: NoticeKind::Spot { deadline: START + minutes(2) },
    };
    engine.take_notice(notice, START + seconds(20)).await.unwrap();
    engine.sweep(START + seconds(55)).await.unwrap();

    let verbs: Vec<_> =
        shadow.withheld().iter().map(|write| write.split(' ').next().unwrap().to_owned()).collect();
    assert_eq!(verbs, ["retire", "mark", "evict", "retire"]);
    assert_eq!((scene.account.revision(), scene.cluster.revision()), revisions);
}

#[tokio::test(start_paused = true)]
async fn routine_work_that_moves_no_pod_is_not_announced() {
    let mut scene = Scene::of(workers(3));
    scene.edit_group(|group| group.hooks.clear());
    scene.set_policy(json!({"empty": {"mode": "Report"}}));
    scene.run_for(minutes(3)).await;
    scene.scale_in();
    scene.run_for(minutes(5)).await;
    assert_eq!(scene.notifications, []);
}

#[tokio::test(start_paused = true)]
async fn a_shadow_run_reads_pods_from_the_cache_as_a_real_one_does() {
    let mut scene = Scene::running(web(1));
    let (sender, ports) = std::sync::mpsc::channel();
    let mut wiring = std::mem::replace(&mut scene.wiring, World::default().wiring);
    scene.wiring = Box::new(move |process| {
        let wired = wiring(process);
        sender.send(wired.clone()).unwrap();
        wired
    });
    scene.run_for(seconds(40)).await;
    let (cluster, cloud) = ports.try_recv().unwrap();
    let pods = Shadow::over(cluster, cloud).cached_pods_on(&scene.node_name(&scene.first)).await.unwrap();
    assert_eq!(
        (pods.items.len(), scene.calls("cached_pods_on").len(), scene.calls("pods_on")),
        (1, 1, vec![])
    );
}
