//! Reads what the verdict on each of the node's pods depends on.

use std::collections::{BTreeMap, BTreeSet};

use super::pods;
use crate::{
    drain::{Pace, PodFacts, Verdict},
    kubernetes::{Pod, Volume, WorkloadRef},
    policy::PodAction,
    record::Status,
    retire::{
        cursor::OwnerSpecs,
        observation::Observation,
        planner::{Flow, Planner},
        requests::{GetOwners, GetVolumes, ListPodsOf},
    },
};

/// Returns `known`, with the owners of these pods and of the moved workloads added.
pub(super) fn read_owners(planner: &Planner<'_>, pods: &[&Pod], mut known: OwnerSpecs) -> Flow<OwnerSpecs> {
    let of_pods =
        pods.iter().filter_map(|pod| pod.controller().filter(|_| pod.is_of_job()).or_else(|| pod.workload()));
    let moved = planner.status().recovery.workloads.iter().map(|noted| noted.workload.clone());
    let owners: BTreeSet<_> = of_pods.chain(moved).filter(|owner| !known.contains_key(owner)).collect();
    if !owners.is_empty() {
        known.extend(planner.ask(GetOwners { owners })?.clone());
    }
    Ok(known)
}

/// Lists the pods of these workloads, on all nodes.
pub(super) fn read_replicas<'a>(
    planner: &Planner<'a>,
    workloads: BTreeSet<WorkloadRef>,
    owners: &OwnerSpecs,
) -> Flow<&'a [Pod]> {
    let with_selector = |workload: WorkloadRef| {
        let selector = owners.get(&workload).map(|owner| owner.selector.clone()).unwrap_or_default();
        (workload, selector)
    };
    let workloads: BTreeMap<_, _> = workloads.into_iter().map(with_selector).collect();
    if workloads.is_empty() {
        return Ok(&[]);
    }
    Ok(planner.ask(ListPodsOf { workloads })?)
}

/// Reads the volumes that outlast these pods.
pub(super) fn read_lasting_volumes<'a, 'p>(
    planner: &Planner<'a>,
    pods: impl Iterator<Item = &'p Pod>,
) -> Flow<&'a [Volume]> {
    let claims: Vec<_> = pods.flat_map(Pod::lasting_claims).collect();
    if claims.is_empty() { Ok(&[]) } else { Ok(planner.ask(GetVolumes { claims })?) }
}

/// Returns the pod's verdict. `replicas` is the size of its workload, and `here` are all pods that have to leave.
pub(super) fn verdict(
    seen: &Observation,
    status: &Status,
    pod: &Pod,
    here: &[&Pod],
    owners: &OwnerSpecs,
    replicas: u32,
    volumes: &[Volume],
) -> Verdict {
    let is_sibling = |other: &&&Pod| other.owner == pod.owner && other.name.namespace == pod.name.namespace;
    let failed = status.drain.as_ref().map(|drain| &drain.without_overlap);
    let facts = PodFacts {
        pod,
        // The rules handle that wait. Once it is over, the pod is evicted like any other.
        action: Some(pods::action_for(seen, pod))
            .filter(|it| *it != PodAction::WaitForCompletion)
            .unwrap_or(PodAction::Evict),
        owner: &pod.controller().and_then(|owner| owners.get(&owner)).cloned().unwrap_or_default(),
        replicas,
        on_node: here.iter().filter(is_sibling).count() as u32,
        pdb: pods::pdb_of(seen, pod),
        volumes,
        overlap_has_failed: failed.zip(pod.deployment()).is_some_and(|(failed, name)| failed.contains(&name)),
    };
    match facts.verdict() {
        // A PDB that could not be read may be stricter than the owner.
        Verdict::Paced { pace: Pace::AtMost(_), stops_first } if seen.pods.may_have_pdb(pod) => {
            Verdict::Paced { pace: Pace::AtMost(1), stops_first }
        }
        verdict => verdict,
    }
}
