//! Has a Deployment's new pod serving before the old one stops.
//!
//! Without its hash label a pod is no longer its ReplicaSet's, which starts another. It still serves, and no count
//! changes that an autoscaler or a GitOps tool would set back.

use std::sync::Arc;

use jiff::SignedDuration;

use super::pods::{self, WorkloadView};
use crate::{
    drain::Candidate,
    error::{ApiError, ApiErrorKind},
    kubernetes::{
        Detached, OwnerSpec, Pod, PodIndex,
        node_changes::{self, NodeChange},
        room,
    },
    policy::PodAction,
    record::{
        EntryKind, Status,
        blocker::{Blocker, Reason},
    },
    retire::{
        causes,
        observation::Observation,
        planner::{Flow, Planner, caught},
        requests::{ListNodes, ListPodsIn, NodePatch, SetDetached},
        terms::Terms,
    },
    seconds,
};

/// How soon a ReplicaSet has created its pod and the scheduler has tried it more than once.
const SUCCESSOR_SHOWS_WITHIN: SignedDuration = seconds(30);

/// Returns the change, if any, that detaches this pod or puts it back. `ready_before` is set if its successor is due.
pub(super) fn detachment(
    planner: &mut Planner<'_>,
    &Candidate { pod, verdict, .. }: &Candidate<'_>,
    workload: &WorkloadView<'_>,
    ready_before: Option<u32>,
    terms: Terms,
) -> Flow<Option<(Pod, Option<Detached>)>> {
    let objection = verdict.stops_first();
    if let Some(why) = objection.filter(|_| {
        pods::action_for(planner.seen, pod) == PodAction::StartNewFirst
            && !moves_plainly(planner.status(), pod)
    }) {
        note_plain_move(planner, pod, why);
    }
    if !terms.changes_capacity {
        return Ok(None);
    }
    if pod.detached.is_some() {
        let why = objection.map(str::to_owned).or_else(|| why_no_successor(planner, pod, workload));
        return Ok(why.map(|why| move_plainly(planner, pod, &why)).map(|()| (pod.clone(), None)));
    }
    let (Some(ready_before), Some(deployment)) = (ready_before, pod.deployment()) else {
        return Ok(None);
    };
    let why = match pod.labels.get(Detached::HASH_LABEL) {
        None => "it has no label pod-template-hash",
        Some(_) if !planner.seen.known_node().is_some_and(node_changes::is_cordoned) => {
            // The next reconcile tries the cordon again, and the deadline ends that wait.
            let error = planner.cursor.drain.cordon_error.as_ref();
            if error.is_some_and(|error| error.kind != ApiErrorKind::Refused) {
                return Ok(None);
            }
            "the node is not cordoned"
        }
        Some(_) if pods::successors_land_here(planner.seen, planner.status(), pod) => {
            "its pods come back to the cordoned node"
        }
        Some(_) if is_in_its_successors_way(planner, pod)? => {
            "its anti-affinity leaves no place for a second pod"
        }
        Some(hash) => {
            let (hash, replica_set_uid) = (hash.clone(), pod.controller_uid.clone());
            return Ok(Some((
                pod.clone(),
                Some(Detached { deployment: deployment.name, hash, replica_set_uid, ready_before }),
            )));
        }
    };
    move_plainly(planner, pod, why);
    Ok(None)
}

pub(super) fn lacks_role_for_its_rule(seen: &Observation, pod: &Pod, owner: &OwnerSpec) -> bool {
    pods::action_for(seen, pod) == PodAction::StartNewFirst
        && pod.deployment().is_some()
        && owner.strategy.is_none()
}

fn is_in_its_successors_way(planner: &Planner<'_>, pod: &Pod) -> Flow<bool> {
    if !room::may_crowd_out_its_successor(pod) {
        return Ok(false);
    }
    let pods = planner.ask(ListPodsIn { namespaces: [pod.name.namespace.clone()].into() })?;
    Ok(room::crowds_out_its_successor(pod, &PodIndex::of(pods), planner.ask(ListNodes)?))
}

/// Returns why a successor cannot come while this pod is there. One that only lacks a node may yet get one.
fn why_no_successor(
    planner: &Planner<'_>,
    pod: &Pod,
    WorkloadView { owner, replicas, size, .. }: &WorkloadView<'_>,
) -> Option<String> {
    let is_overdue = |since| planner.now >= since + SUCCESSOR_SHOWS_WITHIN;
    if (replicas.attached().count() as u32) < *size.min(&pod.detached.as_ref()?.ready_before) {
        let has_waited = planner.status().drain.as_ref().is_some_and(|drain| is_overdue(drain.progress_at));
        return owner
            .creation_failure
            .clone()
            .or(has_waited.then(|| "its ReplicaSet creates no new pod".into()));
    }
    let is_in_the_way = room::may_crowd_out_its_successor(pod)
        || (!causes::is_leaving(planner.seen, planner.status())
            && causes::goes_before_its_replacement(planner.seen, planner.status()));
    let mut without_room =
        replicas.attached().filter(|new| new.unschedulable.is_some() && is_overdue(new.created_at));
    without_room.next().filter(|_| is_in_the_way)?.trouble()
}

fn moves_plainly(status: &Status, pod: &Pod) -> bool {
    let drain = status.drain.as_ref();
    drain.zip(pod.deployment()).is_some_and(|(drain, name)| drain.without_overlap.contains(&name))
}

fn move_plainly(planner: &mut Planner<'_>, pod: &Pod, why: &str) {
    if !moves_plainly(planner.status(), pod) {
        note_plain_move(planner, pod, why);
        planner.record.status.ensure_drain(planner.now).without_overlap.extend(pod.deployment());
    }
}

fn note_plain_move(planner: &mut Planner<'_>, pod: &Pod, why: &str) {
    let owner = pod.controller().map_or(format!("pod {}", pod.name), |owner| owner.to_string());
    planner.note(
        EntryKind::Warning,
        format!("{owner} cannot start a new pod first, so the old one is evicted first: {why}"),
    );
}

/// Applies the survey's detachments. The node is annotated first, so that a sweep finds the pods after any crash.
pub(super) fn detach_pods(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let survey = planner.cursor.drain.survey.clone();
    let marked = caught(planner.patch_own_node(NodePatch::adding([NodeChange::DetachedPods])))?;
    let mut results = Vec::new();
    for (pod, detached) in &survey.detachments {
        results.push(match &marked {
            Ok(()) => caught(planner.act(SetDetached { pod: pod.clone(), detached: detached.clone() }))?,
            Err(error) => Err(error.clone()),
        });
    }
    for ((pod, _), result) in
        survey.detachments.iter().zip(results).filter(|((_, detached), _)| detached.is_some())
    {
        match result {
            Ok(()) => {
                planner.record.status.drain.iter_mut().for_each(|drain| drain.advance(planner.now));
                planner.note(EntryKind::Remedy, format!("starting a new pod before {} stops", pod.name));
            }
            Err(error) if error.kind == ApiErrorKind::Refused => after_refusal(planner, pod, &error, terms),
            // The next survey shows whether it took effect.
            Err(_) => {}
        }
    }
    Ok(())
}

/// Handles a refused detachment. A voluntary drain keeps a pod set to `StartNewFirst`; any other is simply evicted.
fn after_refusal(planner: &mut Planner<'_>, pod: &Pod, error: &ApiError, terms: Terms) {
    let refused = Blocker::on(pod, Reason::StartNewFirstRefused).about(&error.message);
    if terms.may_back_out && pods::action_for(planner.seen, pod) == PodAction::StartNewFirst {
        Arc::make_mut(&mut planner.cursor.drain.survey).kept.insert(pod.uid.clone(), refused);
    } else {
        move_plainly(planner, pod, &refused.to_string());
    }
}
