//! A Node's pods and their PDBs, as a list gave them and watches have changed them since.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::{
    basics::time::bounded,
    drain::{Removal, counts_as_healthy},
    kubernetes::{Eviction, Node, ObjectName, Pdb, Pod},
    record::blocker::diagnosis::Surroundings,
    seconds,
};

/// When a list from the API server's cache will do. A consistent list may have to read every pod of the cluster
/// from etcd.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cache {
    Never,
    /// If it has pods to evict: evictions go by UID, and a watch brings the list up to date.
    IfOccupied,
    /// If it has no pods to evict. This is only for where no hook's release or termination depends on that.
    IfVacant,
}

impl Cache {
    pub fn accepts(self, cached: &[Pod]) -> bool {
        self != Self::Never && cached.iter().any(Pod::must_leave) == (self == Self::IfOccupied)
    }
}

#[derive(Debug, Clone, Default)]
pub struct NodePods {
    /// The pods, by UID.
    pods: BTreeMap<String, Pod>,
    /// The PDBs that cover these pods. Evictions go ahead without them, since the API server still checks each.
    pdbs: Vec<Pdb>,
    /// Some PDBs could not be listed.
    pub lacks_pdbs: bool,
    /// A consistent list gave these pods, and nothing has been done or awaited since.
    pub is_fresh: bool,
}

impl NodePods {
    pub fn new(pods: Vec<Pod>, is_fresh: bool) -> Self {
        Self {
            pods: pods.into_iter().map(|pod| (pod.uid.clone(), pod)).collect(),
            is_fresh,
            ..Self::default()
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values()
    }

    pub fn pdbs(&self) -> &[Pdb] {
        &self.pdbs
    }

    pub(super) fn may_have_pdb(&self, pod: &Pod) -> bool {
        self.lacks_pdbs || self.pdbs.iter().any(|pdb| pdb.covers(pod))
    }

    pub(super) fn surroundings<'a>(
        &'a self,
        node: Option<&'a Node>,
        peers: &'a [Pod],
        now: Timestamp,
    ) -> Surroundings<'a> {
        Surroundings { node, pdbs: &self.pdbs, peers, now }
    }

    /// Applies an eviction's effect before the watches report it, so that the next round does not ask again.
    pub fn note_answer(&mut self, removal: &Removal, answer: &Eviction, now: Timestamp) {
        let grace = match (removal, answer) {
            (_, Eviction::Refused(_)) => return,
            (_, Eviction::Gone) => seconds(0),
            (Removal::Evict(pod), Eviction::Accepted) => pod.grace,
            (Removal::Delete(deletion), Eviction::Accepted) => deletion.grace,
        };
        let pod = removal.pod();
        self.is_fresh = false;
        if let Some(known) = self.pods.get_mut(&pod.uid) {
            known.stops_by = Some(now + bounded(grace));
        }
        let spends_budget = *answer == Eviction::Accepted && counts_as_healthy(pod);
        for pdb in self.pdbs.iter_mut().filter(|pdb| spends_budget && pdb.covers(pod)) {
            pdb.allowed = pdb.allowed.saturating_sub(1);
        }
    }

    pub fn set_pod(&mut self, mut pod: Pod) {
        // The watch may still be behind an eviction that was accepted.
        pod.stops_by = pod.stops_by.or(self.pods.get(&pod.uid).and_then(|known| known.stops_by));
        self.pods.insert(pod.uid.clone(), pod);
    }

    pub fn remove_pod(&mut self, uid: &str) {
        self.pods.remove(uid);
    }

    pub fn set_pdb(&mut self, pdb: Pdb) {
        self.remove_pdb(&pdb.name);
        self.add_pdbs(vec![pdb]);
    }

    /// Adds the PDBs that cover a pod here. The rest are dropped, since every plan goes through them all.
    pub fn add_pdbs(&mut self, pdbs: Vec<Pdb>) {
        self.pdbs.extend(pdbs.into_iter().filter(|pdb| self.pods.values().any(|pod| pdb.covers(pod))));
    }

    pub fn remove_pdb(&mut self, name: &ObjectName) {
        self.pdbs.retain(|known| known.name != *name);
    }
}
