//! What the records keep of each pod, and for how long.

use offramp_core::record::PodEnd;

use crate::scene::*;

fn archived(scene: &Scene) -> Vec<RetirementStatus> {
    scene.cluster.read(|cluster| cluster.archive.iter().map(|it| it.status.clone()).collect())
}

#[tokio::test(start_paused = true)]
async fn a_moved_pod_is_kept_with_its_cause_and_the_times_that_the_world_saw() {
    let mut scene = Scene::running(web(1));
    let pod = scene.pod_of("web");
    scene.request(&scene.first);
    scene.run_until(minutes(10), |world| world.cluster.read(|cluster| !cluster.removals.is_empty())).await;
    let evicted_at = scene.now();
    scene.run_until(minutes(10), |world| world.cluster.read(|it| it.ready_replicas(&shop("web")) == 1)).await;
    let ready_at = scene.now();
    scene.finish().await;
    let [entry] = &scene.status().pods[..] else { panic!("{:?}", scene.status().pods) };
    assert_eq!((&entry.pod, entry.cause, entry.how), (&pod, Some(CauseKind::Manual), Some(PodEnd::Evicted)));
    assert_near(entry.ended_at.unwrap(), evicted_at, seconds(1));
    assert_near(entry.ready_again_at.unwrap(), ready_at, seconds(2));
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_was_forced_or_lost_is_kept_as_that_with_what_held_it() {
    for (last_call, how) in [(true, PodEnd::DeletedPastPdb), (false, PodEnd::Lost)] {
        let mut scene = Scene::pinned();
        scene.set_policy(json!({"remedies": {"lastCall": last_call}}));
        scene.interrupt(&scene.first);
        scene.finish().await;
        let entry = scene.status().pods.remove(0);
        assert_eq!((entry.how, entry.held_by), (Some(how), Some(Reason::PdbNeverAllows)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_finished_record_moves_whole_to_the_archive_and_expires_there() {
    let mut scene = Scene::running(web(1));
    scene.set_policy(json!({"history": {"keepFor": "48h"}}));
    scene.interrupt(&scene.first);
    scene.finish().await;
    let finished = scene.status();
    scene.inject(Rule::new(InjectedFault::LostReply).calls(&["archive_retirement"]).times(1));
    scene.run_for(DAY + minutes(10)).await;
    assert_eq!((scene.retirement(&scene.first), archived(&scene)), (None, vec![finished]));
    scene.run_for(DAY - minutes(60)).await;
    assert_eq!(archived(&scene).len(), 1);
    scene.run_for(minutes(200)).await;
    assert_eq!(archived(&scene), []);
    let totals = scene.summary.clone().unwrap().totals.unwrap().retirements;
    assert_eq!(
        totals.iter().map(|it| (it.cause, it.count)).collect::<Vec<_>>(),
        [(Some(CauseKind::Spot), 1)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_record_that_cannot_be_archived_is_not_deleted() {
    let mut scene = Scene::running(web(1));
    scene.set_policy(json!({"history": {"keepFor": "72h"}}));
    scene.interrupt(&scene.first);
    scene.inject(refusing("archive_retirement"));
    scene.run_for(DAY * 2).await;
    assert!(!scene.calls("archive_retirement").is_empty());
    assert_eq!(scene.status().outcome, Some(Outcome::Drained));
}
