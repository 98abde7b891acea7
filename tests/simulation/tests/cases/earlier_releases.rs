//! An upgrade in mid-retirement or mid-roll: the resource has only what an earlier release stored.

use offramp_core::record::wake::WakeUp;
use offramp_engine::Cloud;
use serde_json::Value;

use crate::{
    scene::*,
    upgrades::{run_to_roll, staged},
};

/// Each has every field of its release set.
const RELEASES: [&str; 2] = [
    include_str!("../../../../shared/core/tests/formats/v1/retirement.json"),
    include_str!("../../../../shared/core/tests/formats/revision-2/retirement.json"),
];

fn keep_fields_of(known: &Value, value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|key, value| {
            keep_fields_of(&known[key], value);
            !known[key].is_null()
        }),
        Value::Array(items) => items.iter_mut().for_each(|item| keep_fields_of(&known[0], item)),
        _ => {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_retirement_that_an_earlier_release_began_is_finished() {
    let moments: [fn(&RetirementStatus) -> bool; 3] = [
        |status| status.phase != Phase::Queued,
        |status| status.drain.as_ref().is_some_and(|drain| drain.first_eviction_at.is_some()),
        |status| status.drain.as_ref().is_some_and(|drain| drain.drained_at.is_some()),
    ];
    // The first release noted no workloads, so nothing can be waited for after its drain.
    for (release, moments) in [(RELEASES[0], &moments[..2]), (RELEASES[1], &moments[..])] {
        let known: Value = serde_json::from_str(release).unwrap();
        for ((cause, begin), moment) in
            CAUSES.into_iter().flat_map(|it| moments.iter().map(move |moment| (it, moment)))
        {
            let mut scene = Scene::running(web(3));
            let id = scene.first.clone();
            begin(&mut scene);
            scene.run_to(&id, minutes(10), moment).await;
            let mut stored = json!(scene.status());
            keep_fields_of(&known["status"], &mut stored);
            let status = serde_json::from_value(stored).unwrap();
            scene.cluster.edit(|cluster| cluster.damage_retirement(&id, |record| record.status = status));
            assert!(scene.fewest_ready("web").await >= 2, "{cause}");
            scene.finish().await;
            assert_eq!((scene.status().outcome, scene.ready("web")), (Some(Outcome::Drained), 3), "{cause}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_wave_that_is_still_in_the_queue_carries_its_retirements_on() {
    let mut scene = Scene::of(workers(3).limited(0, 3));
    scene.set_policy(json!({"empty": {"mode": "Act"}}));
    let ids = scene.ids.clone();
    let are_cordoned = |world: &World| ids.iter().all(|id| world.node(id).unwrap().unschedulable);
    assert!(scene.run_until(minutes(20), are_cordoned).await);
    scene.run_for(seconds(1)).await;
    scene.next_sweep = None;
    scene.account.edit(|account| account.wake_queue.messages.clear());
    let tokens = ids.iter().map(|id| (id.clone(), scene.status_of(id).token.unwrap())).collect();
    scene.account.wake(&WakeUp::Wave { tokens }, seconds(0)).await.unwrap();
    scene.run_for(minutes(1)).await;
    assert_eq!(scene.still_up(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_roll_that_an_earlier_release_left_in_its_soak_sits_it_out_and_succeeds() {
    let known: Value =
        serde_json::from_str(include_str!("../../../../shared/core/tests/formats/revision-2/roll.json"))
            .unwrap();
    // That release kept no old node.
    let mut scene = staged(4, &["1,soak=30m,keep-old=false", "50%,soak=10m"]);
    run_to_roll(&mut scene, "roll", RollPhase::Soaking).await;
    scene.run_for(minutes(10)).await;
    let (mut stored, until) = (json!(scene.roll("roll")), scene.roll("roll").soak.unwrap().until);
    keep_fields_of(&known["status"], &mut stored);
    let status: RollStatus = serde_json::from_value(stored).unwrap();
    assert!(
        status.canary.is_none() && !status.has_moved_pods && status.soak.as_ref().unwrap().nodes.is_empty()
    );
    scene.cluster.edit(|cluster| cluster.damage_roll("roll", |roll| roll.status = status));
    scene.edit_roll("roll", |spec| spec.stages[0].keep_old = None);
    let left = until.duration_since(scene.now());
    scene.run_for(left).await;
    assert_eq!((scene.roll("roll").phase, scene.launches()), (RollPhase::Soaking, 1));
    scene.finish().await;
    assert_eq!((scene.roll("roll").phase, scene.still_up(), scene.size()), (RollPhase::Succeeded, 0, (4, 8)));
}
