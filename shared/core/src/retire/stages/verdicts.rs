//! Reads what the verdict on each of the node's pods depends on.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    drain::{Pace, PodFacts, Verdict},
    objects::{OwnerSpec, Pdb, Pod, Volume, WorkloadRef},
    policy::PodAction,
    retire::{Flow, Need, Planner},
};

pub(super) type Owners = BTreeMap<WorkloadRef, OwnerSpec>;

impl<'a> Planner<'a> {
    /// The owners of these pods and of the workloads that have been moved, beside those that are `known` already.
    pub(super) fn read_owners(&self, pods: &[&Pod], mut known: Owners) -> Flow<Owners> {
        let of_pods = pods
            .iter()
            .filter_map(|pod| pod.controller().filter(|_| pod.is_of_job()).or_else(|| pod.workload()));
        let moved = self.status().recovery.workloads.iter().map(|noted| noted.workload.clone());
        let owners: BTreeSet<_> = of_pods.chain(moved).filter(|owner| !known.contains_key(owner)).collect();
        if !owners.is_empty() {
            known
                .extend(self.read::<Owners>(Need::Owners { owners, in_a_hurry: self.is_hurried() })?.clone());
        }
        Ok(known)
    }

    /// The pods of these workloads, on all nodes.
    pub(super) fn read_replicas(&self, workloads: BTreeSet<WorkloadRef>, owners: &Owners) -> Flow<&'a [Pod]> {
        let with_selector = |workload: WorkloadRef| {
            let selector = owners.get(&workload).map(|owner| owner.selector.clone()).unwrap_or_default();
            (workload, selector)
        };
        let workloads: BTreeMap<_, _> = workloads.into_iter().map(with_selector).collect();
        if workloads.is_empty() {
            return Ok(&[]);
        }
        Ok(self.read::<Vec<Pod>>(Need::PodsOf { workloads, in_a_hurry: self.is_hurried() })?)
    }

    /// The volumes that outlast these pods.
    pub(super) fn read_lasting_volumes<'p>(&self, pods: impl Iterator<Item = &'p Pod>) -> Flow<&'a [Volume]> {
        let claims: Vec<_> = pods.flat_map(Pod::lasting_claims).collect();
        if claims.is_empty() { Ok(&[]) } else { Ok(self.read::<Vec<Volume>>(Need::Volumes(claims))?) }
    }

    pub(super) fn pdb_of(&self, pod: &Pod) -> Option<&'a Pdb> {
        self.seen.pods.pdbs().iter().find(|pdb| pdb.covers(pod))
    }

    /// `replicas` is the size of the pod's workload, and `here` are all pods that have to leave this node.
    pub(super) fn verdict(
        &self,
        pod: &Pod,
        here: &[&Pod],
        owners: &Owners,
        replicas: u32,
        volumes: &[Volume],
    ) -> Verdict {
        let is_sibling =
            |other: &&&Pod| other.owner == pod.owner && other.name.namespace == pod.name.namespace;
        let failed = self.status().drain.as_ref().map(|drain| &drain.without_overlap);
        let facts = PodFacts {
            pod,
            // The rules see to that wait. Once it is over, the pod is evicted like any other.
            action: Some(self.action_for(pod))
                .filter(|it| *it != PodAction::WaitForCompletion)
                .unwrap_or(PodAction::Evict),
            owner: &pod.controller().and_then(|owner| owners.get(&owner)).cloned().unwrap_or_default(),
            replicas,
            on_node: here.iter().filter(is_sibling).count() as u32,
            pdb: self.pdb_of(pod),
            volumes,
            overlap_has_failed: failed
                .zip(pod.deployment())
                .is_some_and(|(failed, name)| failed.contains(&name)),
        };
        match facts.verdict() {
            // A PDB that could not be read may be stricter than the owner.
            Verdict::Paced { pace: Pace::AtMost(_), stops_first } if self.seen.pods.may_have_pdb(pod) => {
                Verdict::Paced { pace: Pace::AtMost(1), stops_first }
            }
            verdict => verdict,
        }
    }
}
