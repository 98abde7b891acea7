//! Plays a script in a world, until nothing more happens.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    kubernetes::ObjectName,
    minutes,
    policy::Policy,
    record::{
        RetirementStatus,
        blocker::{Blocker, Reason},
    },
};
use offramp_sim::{Actor, World};

use super::{
    script::Script,
    services::SimulatedService,
    stage,
    story::{Delivery, Story},
};
use crate::input::snapshot::Snapshot;

/// How long a replay goes on after an event while there is work.
const LONGEST: SignedDuration = minutes(4 * 60);
/// How long a replay with no other work waits for a queued retirement to start.
const PATIENCE: SignedDuration = minutes(2);
/// The longest single sleep. Tokio's timers reach only about two years ahead.
const LONGEST_SLEEP: SignedDuration = minutes(365 * 24 * 60);

/// The waits that have a line already.
type Told = BTreeSet<(InstanceId, Reason, Option<ObjectName>)>;

pub async fn play(
    script: &Script,
    snapshot: Option<Snapshot>,
    policy: Option<Policy>,
    has_bad_image: bool,
) -> Story {
    let from_snapshot = snapshot.is_some();
    let mut world = stage::build(script, snapshot, has_bad_image);
    if let Some(policy) = policy {
        world.cluster.edit(|cluster| cluster.policy = policy);
    }
    let mut story = Story::opening(script, &world, from_snapshot);
    if has_bad_image {
        story.services =
            SimulatedService::all_on(story.instances.iter().filter_map(|fate| fate.node.as_deref()), &world);
    }
    // Sweeps delete day-old records, and the script may span longer.
    let mut records = BTreeMap::<InstanceId, RetirementStatus>::new();
    let mut remember = |world: &World| {
        world.cluster.read(|cluster| {
            records.extend(cluster.retirements().map(|r| (r.instance.clone(), r.status.clone())))
        });
    };
    let (mut deliveries, mut told) = (Vec::new(), BTreeSet::new());
    for cue in &script.cues {
        run_until_idle(&mut world, cue.at, &mut told, &mut story.services).await;
        remember(&world);
        skip_to(&mut world, cue.at).await;
        let place = world.journal.lines().len();
        world.account.edit(|account| cue.notices().iter().for_each(|notice| stage::enact(account, notice)));
        // The queue would only bring a malformed one back until it is a dead letter.
        let message = cue.parsed.is_ok().then(|| world.send_event(cue.event.body.clone()));
        deliveries.push(Delivery { place, message });
    }
    run_until_idle(&mut world, Timestamp::MAX, &mut told, &mut story.services).await;
    remember(&world);
    story.complete(script, &deliveries, &world, records);
    story
}

async fn run_until_idle(
    world: &mut World,
    until: Timestamp,
    told: &mut Told,
    services: &mut [SimulatedService],
) {
    let end = until.min(world.now() + LONGEST);
    let left = |world: &World| end.duration_since(world.now());
    let has_queued =
        |world: &World| world.cluster.read(|c| c.retirements().any(|record| !record.status.is_finished()));
    let is_starting =
        |world: &World| world.cluster.read(|c| c.retirements().any(|record| record.status.is_active()));
    while world.now() < end {
        world
            .run_until(left(world), |world| {
                note_waits(world, told);
                services.iter_mut().for_each(|service| service.count(world));
                world.is_idle()
            })
            .await;
        if !has_queued(world) || !world.run_until(PATIENCE.min(left(world)), is_starting).await {
            return;
        }
    }
}

/// Adds a journal line for each new wait that ends by itself. A record's timeline has no entry for those.
fn note_waits(world: &World, told: &mut Told) {
    // The lines from Kubernetes and EC2 already show a stopping pod or instance.
    let is_untold = |blocker: &&Blocker| {
        !blocker.reason.needs_attention()
            && !matches!(blocker.reason, Reason::PodStopping | Reason::InstanceLeaving)
    };
    world.cluster.read(|cluster| {
        for record in cluster.retirements().filter(|record| record.status.is_active()) {
            // One pod stands for those of its workload.
            let mut seen = BTreeSet::new();
            for blocker in record.status.blockers.iter().filter(is_untold) {
                let Blocker { reason, pod, owner, .. } = blocker;
                // A PDB and the pace take turns at holding a pod, which is one wait.
                let wait = if *reason == Reason::PdbProgressing { Reason::ReplicaStarting } else { *reason };
                if seen.insert((wait, pod.as_ref().map(|pod| &pod.namespace), owner))
                    && told.insert((record.instance.clone(), wait, pod.clone()))
                {
                    let text = match (pod, blocker.pdbs.first()) {
                        // Without the PDB's counts, which lag behind the eviction on the line before.
                        (Some(pod), Some(pdb)) if *reason == Reason::PdbProgressing => {
                            format!("pod {pod} is evicted as soon as PDB {} allows", pdb.name)
                        }
                        _ => Blocker { owner: None, ..blocker.clone() }.problem(),
                    };
                    world.journal.note(world.now(), Actor::Offramp, Some(&record.instance), text);
                }
            }
        }
    });
}

/// Advances the clock to `at` without running a sweep each minute.
async fn skip_to(world: &mut World, at: Timestamp) {
    world.next_sweep = world.next_sweep.map(|next| next.max(at));
    while world.now() < at {
        world.run_for(at.duration_since(world.now()).min(LONGEST_SLEEP)).await;
    }
}
