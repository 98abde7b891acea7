//! The predictions in the worlds that seeded storms leave behind, with their policies, damage and work in hand.

use std::collections::BTreeSet;

use offramp_core::{
    CauseKind, InstanceId, SignedDuration, Timestamp,
    fleet::{Preview, Prospect},
    minutes,
    pool::Departure,
    record::{
        Retirement,
        blocker::Reason::{self, *},
    },
    retire::forecast,
    seconds,
};
use offramp_sim::{Journal, World, world::block_on};
use offramp_simulation::{Simulation, history::storm};

use crate::{departure_of, inventory};

const SEEDS: u64 = 200;
/// What a preview says that it leaves out.
const OF_THE_FLEET: [Reason; 13] = [
    ImageFailed,
    BudgetFull,
    PoolBudget,
    Brake,
    GateClosed,
    ZonalShift,
    GroupUpdating,
    RollStage,
    MinimumSize,
    ScaleInProtected,
    SweepLimit,
    NoGroup,
    PodCompleting,
];

/// For each machine in service whose record no reconcile has: its findings, and a request.
async fn predict(world: &World) -> Vec<(InstanceId, Vec<Prospect>, Prospect)> {
    let inventory = inventory(world).await;
    world.cluster.read(|cluster| {
        let (pods, volumes, pauses): (Vec<_>, Vec<_>, Vec<_>) = (
            cluster.pods().cloned().collect(),
            cluster.volumes.values().cloned().collect(),
            cluster.pauses.values().cloned().collect(),
        );
        let is_at_rest = |record: &Retirement| !record.status.is_active() && record.unreadable.is_none();
        let machines = inventory.machines(&world.scope, &cluster.policy).into_iter();
        let machines =
            machines.filter(|(id, it)| it.in_service() && cluster.retirement(id).is_none_or(is_at_rest));
        let mut preview =
            Preview::new(world.now(), &cluster.policy, &inventory.nodes, &pods, &volumes, &pauses);
        let predict = |(id, machine)| {
            let record = cluster.retirement(id).cloned().map(Retirement::convert);
            (InstanceId::clone(id), preview.findings(&machine, record), preview.request(&machine))
        };
        machines.map(predict).collect()
    })
}

/// Returns the reason that was predicted and came true, if any.
#[cfg(test)]
fn compare(world: &World, id: &InstanceId, predicted: &Prospect, seed: u64) -> Option<Reason> {
    let expected = predicted.blockers.first().map(|blocker| blocker.reason);
    let status = world.retirement(id).map(|record| record.status).filter(|it| it.has(predicted.cause.kind));
    let Some(status) = status else {
        assert_eq!(expected, Some(SwitchedOff), "seed {seed}: {id} has no {predicted:?}");
        return expected;
    };
    // A wait can end between the prediction and the sweep.
    let over_at = predicted.blockers.first().and_then(|blocker| blocker.next).map(|next| next.at);
    if over_at.is_some_and(|at| at <= world.now()) {
        return None;
    }
    let blocker = status.blockers.first().filter(|_| status.started_at.is_none());
    // The sweeper's clock may be behind.
    if blocker.and_then(|it| it.next).is_some_and(|next| next.at <= world.now()) {
        return None;
    }
    // A node is found empty a moment later than predicted, so that wait can outlast the one for its age.
    let found_at = status.causes.iter().find(|it| it.kind == predicted.cause.kind)?.at;
    let ends_just_later = |at: Timestamp, over_at: Timestamp| {
        at > over_at && at <= over_at + found_at.duration_since(predicted.cause.at)
    };
    let due_at =
        blocker.filter(|it| (expected, it.reason) == (Some(TooYoung), NotDue)).and_then(|it| it.next);
    if due_at.zip(over_at).is_some_and(|(due, over_at)| ends_just_later(due.at, over_at)) {
        return None;
    }
    // Another retirement may be counting on the instance.
    let is_of_fleet =
        blocker.is_some_and(|it| OF_THE_FLEET.contains(&it.reason) || (it.reason, it.next) == (NotDue, None));
    if !is_of_fleet {
        assert_eq!(blocker.map(|it| it.reason), expected, "seed {seed}: {id}, {predicted:?}, {status:?}");
    }
    expected.filter(|_| !is_of_fleet)
}

/// Returns whether Offramp ended the instance before anything else did.
#[cfg(test)]
async fn follow(simulation: &mut Simulation, id: &InstanceId, seed: u64) -> bool {
    let inventory = inventory(simulation).await;
    let policy = simulation.cluster.read(|cluster| cluster.policy.clone());
    let predicted =
        forecast(&inventory.machines(&simulation.scope, &policy)[id], CauseKind::Manual, simulation.now());
    let (earlier_lines, node) =
        (simulation.journal.to_string().len(), simulation.node(id).map(|node| node.name));
    let has_ended = |world: &World| world.retirement(id).is_none_or(|record| record.status.outcome.is_some());
    simulation.run_until(minutes(20), has_ended).await;
    let departure = departure_of(&simulation.journal.to_string()[earlier_lines..], id, node.as_deref());
    // The plan says that a managed node group may go either way.
    let is_either = predicted.depends_on_room && matches!(departure, Some(Departure::Member { .. }));
    if departure.is_some() && !is_either {
        assert_eq!(departure, predicted.departure, "seed {seed}: {id}");
    }
    departure.is_some()
}

#[cfg(test)]
async fn play(seed: u64, reasons: &mut BTreeSet<Reason>) -> bool {
    let mut simulation = storm(seed, Journal::recording()).await;
    // Calls that the storm's faults have slowed, and Leases that it has stranded, end first.
    simulation.run_for(minutes(2)).await;
    let until_sweep = simulation.next_sweep.unwrap().duration_since(simulation.now());
    simulation.run_for(until_sweep - SignedDuration::from_millis(1)).await;
    let (predictions, now) = (predict(&simulation).await, simulation.now());
    let is_unwanted = |findings: &[Prospect]| {
        findings.iter().all(|it| it.blockers.first().is_some_and(|it| it.reason == SwitchedOff))
    };
    let free: Vec<_> = predictions.iter().filter(|(_, findings, _)| is_unwanted(findings)).collect();
    let requested = free.get(seed as usize % free.len().max(1)).map(|(id, _, request)| (id, request));
    if let Some((id, _)) = requested {
        simulation.cluster.edit(|cluster| cluster.edit_retirement(id, |spec| spec.requested_at = Some(now)));
    }
    let has_swept = |world: &World| world.summary.as_ref().is_some_and(|it| it.swept_at > now - seconds(10));
    assert!(simulation.run_until(minutes(1), has_swept).await, "seed {seed} has no sweep");
    for (id, findings, _) in &predictions {
        // With several causes, the record has the blockers of one.
        if let [finding] = &findings[..] {
            reasons.extend(compare(&simulation, id, finding, seed));
        }
    }
    let Some((id, request)) = requested else { return false };
    reasons.extend(compare(&simulation, id, request, seed));
    simulation.retirement(id).is_some_and(|it| it.status.is_active())
        && follow(&mut simulation, id, seed).await
}

#[test]
fn the_next_sweep_and_the_retirement_go_as_predicted() {
    let mut reasons = BTreeSet::new();
    let followed = (0..SEEDS).filter(|seed| block_on(play(*seed, &mut reasons)).unwrap()).count();
    println!("{followed} followed; {reasons:?}");
    assert!(followed >= 50, "only {followed} retirements were followed to their end");
    for reason in [SwitchedOff, NotDue, ReportOnly, DoNotDisrupt, LocalVolume] {
        assert!(reasons.contains(&reason), "no history has {reason:?}: {reasons:?}");
    }
}
