//! Finds what would fail EKS's update of a managed node group, or be lost in it. EKS heeds nothing but PDBs.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{PinnedVolumes, other_drains};
use crate::{
    Labels,
    drain::{Pace, PodFacts, Verdict, replicas::Replicas},
    kubernetes::{
        Host, Node, ObjectName, OwnerSpec, Pdb, Pod, PodIndex, Volume, WorkloadRef, annotations, room,
    },
    policy::{LocalVolumes, Rules},
    record::blocker::{Blocker, Reason, diagnosis::Surroundings},
};

/// The nodes to be drained, and what has been read about them, in the order of the fields.
#[derive(Default)]
pub struct UpdateCheck<'a> {
    pub nodes: Vec<(&'a Node, &'a Rules)>,
    pub all_nodes: &'a [Node],
    /// The pods on `nodes`.
    pub pods: Vec<Pod>,
    pub pdbs: Vec<Pdb>,
    pub pinned: PinnedVolumes,
    /// The volumes of [`Self::claims_to_read`].
    pub volumes: Vec<Volume>,
    pub owners: BTreeMap<WorkloadRef, OwnerSpec>,
    /// The pods of [`Self::namespaces_to_read`].
    pub peers: Vec<Pod>,
    /// The pods of [`Self::workloads_to_read`].
    pub siblings: Vec<Pod>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct UpdateOutlook {
    pub blockers: Vec<Blocker>,
    /// The pods that a PDB pins, and that a successor will free.
    pub pinned: Vec<ObjectName>,
}

impl UpdateCheck<'_> {
    fn to_evict(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| pod.must_leave() && !pod.is_terminating())
    }

    pub fn claims_to_read(&self) -> Vec<ObjectName> {
        self.to_evict().filter(|pod| pod.deployment().is_some()).flat_map(Pod::lasting_claims).collect()
    }

    pub fn owners_to_read(&self) -> BTreeSet<WorkloadRef> {
        let owner = |pod: &Pod| pod.controller().filter(|_| pod.is_of_job()).or_else(|| pod.workload());
        self.to_evict().filter_map(owner).collect()
    }

    /// Returns the namespaces in which a PDB may hold one of the pods.
    pub fn namespaces_to_read(&self) -> BTreeSet<String> {
        let suspects = other_drains::namespaces_to_read(&self.pdbs);
        let namespaces = self.to_evict().map(|pod| &pod.name.namespace);
        namespaces.filter(|namespace| suspects.contains(namespace)).cloned().collect()
    }

    /// Returns the workloads whose pods have to stop before their successors start, each with its selector.
    pub fn workloads_to_read(&self) -> BTreeMap<WorkloadRef, Labels> {
        let mut workloads = BTreeMap::new();
        for (_, rules, here) in self.by_node() {
            let stopping = here.iter().filter(|pod| self.verdict(pod, &here, rules).stops_first().is_some());
            let owned = stopping.filter_map(|pod| self.owners.get_key_value(&pod.workload()?));
            let several = owned.filter(|(_, owner)| owner.replicas != Some(1));
            workloads.extend(several.map(|(workload, owner)| (workload.clone(), owner.selector.clone())));
        }
        workloads
    }

    fn by_node(&self) -> impl Iterator<Item = (&Node, &Rules, Vec<&Pod>)> {
        let mut pods_on = room::live_pods_by_node(&self.pods);
        self.nodes
            .iter()
            .map(move |&(node, rules)| (node, rules, pods_on.remove(&*node.name).unwrap_or_default()))
    }

    /// Judges the nodes. A wait for a pod to complete is counted from `asked_at`.
    pub fn outlook(&self, asked_at: Timestamp, now: Timestamp) -> UpdateOutlook {
        let (mut outlook, peers) = (UpdateOutlook::default(), PodIndex::of(&self.peers));
        for (node, rules, here) in self.by_node() {
            outlook.blockers.extend(self.of_node(node, rules, &here));
            let around = Surroundings { node: Some(node), pdbs: &self.pdbs, peers: &self.peers, now };
            for pod in &here {
                if let Some(protected) = Blocker::by_annotation(pod, now) {
                    outlook.blockers.push(protected);
                    continue;
                }
                if !pod.must_leave() {
                    continue;
                }
                let verdict = self.verdict(pod, &here, rules);
                let obstacle = (around.blocker(pod, None))
                    .filter(|it| it.reason.needs_attention() && around.awaits_operator(pod, it).is_none());
                match obstacle {
                    Some(it)
                        if it.reason == Reason::PdbNeverAllows && self.is_freed(pod, verdict, &peers) =>
                    {
                        outlook.pinned.push(pod.name.clone());
                    }
                    Some(obstacle) => outlook.blockers.push(obstacle),
                    None if verdict == Verdict::WaitForCompletion => {
                        let treatment = rules.treatment(pod);
                        let completing = Blocker::on(pod, Reason::PodCompleting).about(treatment.source());
                        outlook.blockers.extend((now < asked_at + treatment.max_wait).then_some(completing));
                    }
                    None => outlook.blockers.extend(self.loss_of(pod, node, verdict)),
                }
            }
        }
        outlook.blockers.sort_by_key(|blocker| blocker.reason);
        outlook
    }

    fn of_node(&self, node: &Node, rules: &Rules, here: &[&Pod]) -> Option<Blocker> {
        let about = |reason, key: &str| Blocker::new(reason).about(format!("{key} on {}", node.name));
        let claims = self.pinned.claims.get(&node.name).cloned().unwrap_or_default();
        let mut host = Host { node: Some(node), names: vec![node.name.clone()], claims };
        node.instance.iter().for_each(|id| host.add_names_of(id, self.all_nodes));
        let mut data = host.local_claims(&self.pinned.volumes, self.all_nodes);
        data.extend(here.iter().flat_map(|pod| pod.data_on_node()));
        (annotations::do_not_disrupt(node).map(|key| about(Reason::DoNotDisrupt, key)))
            .or(annotations::holds(node).next().map(|(key, _)| about(Reason::Held, key)))
            .or(Blocker::by_local_volumes(&data).filter(|_| rules.drain.local_volumes == LocalVolumes::Hold))
    }

    fn size(&self, pod: &Pod) -> u32 {
        let Some(workload) = pod.workload() else { return 1 };
        let counted = || Replicas::of(&workload, &self.siblings).attached().count().max(1) as u32;
        self.owners.get(&workload).and_then(|owner| owner.replicas).unwrap_or_else(counted)
    }

    fn pdb_of(&self, pod: &Pod) -> Option<&Pdb> {
        self.pdbs.iter().find(|pdb| pdb.covers(pod))
    }

    fn verdict(&self, pod: &Pod, here: &[&Pod], rules: &Rules) -> Verdict {
        let unread = OwnerSpec::default();
        let facts = PodFacts {
            pod,
            action: rules.treatment(pod).action,
            owner: pod.controller().and_then(|owner| self.owners.get(&owner)).unwrap_or(&unread),
            replicas: self.size(pod),
            on_node: here.iter().filter(|other| other.controller() == pod.controller()).count() as u32,
            pdb: self.pdb_of(pod),
            volumes: &self.volumes,
            overlap_has_failed: false,
        };
        facts.verdict()
    }

    /// Whether one successor can run beside the pod, and is enough to open its PDB.
    fn is_freed(&self, pod: &Pod, verdict: Verdict, peers: &PodIndex<'_>) -> bool {
        let can_create =
            |owner: WorkloadRef| self.owners.get(&owner).is_some_and(|it| it.creation_failure.is_none());
        verdict == Verdict::StartNewFirst
            && pod.workload().is_some_and(can_create)
            && self
                .pdb_of(pod)
                .is_some_and(|pdb| pdb.sync_failure.is_none() && pdb.desired_healthy <= pdb.healthy)
            && !(room::may_crowd_out_its_successor(pod)
                && room::crowds_out_its_successor(pod, peers, self.all_nodes))
    }

    /// Returns a blocker if the eviction would succeed, and take what does not come back or cannot be spared.
    fn loss_of(&self, pod: &Pod, node: &Node, verdict: Verdict) -> Option<Blocker> {
        let is_tied = || {
            !room::unhelped_by_a_replacement(node, &[pod]).is_empty()
                && room::selects_only(pod, node, self.all_nodes)
        };
        match verdict {
            Verdict::Skip => None,
            Verdict::NotRunAgain { why, can_finish } => Some(
                Blocker::on(pod, if can_finish { Reason::PodCompleting } else { Reason::NotRunAgain })
                    .about(why),
            ),
            _ if is_tied() => Some(Blocker::on(pod, Reason::NoRoom).about(Blocker::SELECTS_ITS_NODE)),
            // A PDB keeps its floor in EKS's drain too.
            Verdict::Paced { pace: Pace::AtMost(down), stops_first: Some(_) } if pod.is_up() => {
                let (replicas, size) = (Replicas::of(&pod.workload()?, &self.siblings), self.size(pod));
                let has_none_to_spare = replicas.ready().count() as u32 <= size.saturating_sub(down).max(1);
                let why = replicas.failure().filter(|_| has_none_to_spare)?;
                Some(Blocker::on(pod, Reason::LastReadyPod).about(why))
            }
            _ => None,
        }
    }
}
