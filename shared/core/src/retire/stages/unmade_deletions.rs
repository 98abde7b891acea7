//! Takes back a recorded deletion that a crash or a refusal kept from being made, once the pod is evicted after all.
//!
//! The eviction of a deleted pod is accepted too, so a consistent list must first have shown the pod running.

use super::{pods, survey};
use crate::{
    drain::{Removal, Round},
    error::Api,
    kubernetes::Pod,
    record::EntryKind,
    retire::{
        node_pods::Cache,
        planner::{Flow, Planner, caught},
        requests::{ObservePods, TimeLimit},
        terms::Terms,
    },
    seconds,
};

const BRIEFLY: TimeLimit = TimeLimit { api: Api::Cluster, time: seconds(2) };

/// Whether the round needs that list. One with deletions has no time for it.
pub(super) fn is_in_doubt(planner: &Planner<'_>, round: &Round) -> bool {
    let may_be_deleted = |pod: &Pod| {
        planner.status().names_as_deleted(pod) && !planner.cursor.drain.never_deleted.contains(&pod.name)
    };
    !planner.seen.pods.is_fresh
        && round.deletions.is_empty()
        && round.lanes.iter().flatten().any(may_be_deleted)
}

/// Returns whether the list has come. Evictions that are short of time go without it, and the deletion stays on record.
pub(super) fn list_pods(planner: &Planner<'_>, round: &Round, terms: Terms) -> Flow<bool> {
    let is_pressed = pods::is_hurried(planner)
        || round.lanes.iter().flatten().any(|pod| survey::has_no_time(planner, pod, terms));
    match caught(planner.ask_within(is_pressed.then_some(BRIEFLY), ObservePods { cache: Cache::Never }))? {
        Err(error) if !is_pressed => Err(error.into()),
        listed => Ok(listed.is_ok()),
    }
}

pub(super) fn note_running_pods(planner: &mut Planner<'_>) {
    let seen = planner.seen;
    if seen.pods.is_fresh {
        let is_in_flight = |pod: &Pod| seen.failed_evictions.get(&pod.uid).is_some_and(|call| call.in_flight);
        let running = seen.pods.iter().filter(|pod| !pod.is_terminating() && !is_in_flight(pod));
        let named = running.filter(|pod| planner.status().names_as_deleted(pod));
        planner.cursor.drain.never_deleted = named.map(|pod| pod.name.clone()).collect();
    }
}

pub(super) fn take_back(planner: &mut Planner<'_>, accepted: &Removal) {
    let name = &accepted.pod().name;
    if planner.cursor.drain.never_deleted.remove(name)
        && matches!(accepted, Removal::Evict(_))
        && planner.record.status.ensure_drain(planner.now).spare(name)
    {
        planner.note(EntryKind::Warning, format!("pod {name} was evicted after all, and not deleted"));
    }
}
