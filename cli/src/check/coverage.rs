//! Which PDBs cover which pods, worked out once, since a namespace may hold tens of thousands.

use std::{borrow::Cow, collections::HashMap};

use offramp_core::kubernetes::{ObjectName, Pdb, Pod, PodIndex};

pub struct Coverage<'a> {
    /// Each PDB, with the pods that can explain why it allows no disruption.
    pdbs: Vec<(Pdb, Vec<Pod>)>,
    by_pod: HashMap<&'a ObjectName, Vec<usize>>,
    /// The indexes of the PDBs that select none of the pods.
    idle: Vec<usize>,
    /// The PDBs that select none of the pods, although their status counts healthy ones.
    pub with_unseen_pods: Vec<ObjectName>,
}

impl<'a> Coverage<'a> {
    pub fn of(pods: &'a [Pod], index: &PodIndex<'a>, pdbs: &[Pdb]) -> Self {
        let mut by_owner = HashMap::<_, Vec<&Pod>>::new();
        let owner_of = |pod: &'a Pod| pod.owner.as_ref().map(|it| (&pod.name.namespace, &it.kind, &it.name));
        for pod in pods.iter().filter(|pod| pod.deployment().is_none()) {
            by_owner.entry(owner_of(pod)).or_default().push(pod);
        }
        let mut coverage = Self {
            pdbs: Vec::new(),
            by_pod: HashMap::with_capacity(pods.len()),
            idle: Vec::new(),
            with_unseen_pods: Vec::new(),
        };
        for (number, pdb) in pdbs.iter().enumerate() {
            let covered = index.covered_by(pdb);
            covered.iter().for_each(|pod| coverage.by_pod.entry(&pod.name).or_default().push(number));
            if covered.is_empty() {
                coverage.idle.push(number);
                coverage.with_unseen_pods.extend((pdb.healthy > 0).then(|| pdb.name.clone()));
            }
            let pdb = with_status(pdb, &covered);
            let peers = match covered.iter().find(|pod| pod.is_up() && pdb.pins_a_role(pod)) {
                Some(pinned) => by_owner.get(&owner_of(pinned)).cloned().unwrap_or_default(),
                None => covered.into_iter().filter(|pod| !pod.is_up()).collect(),
            };
            coverage.pdbs.push((pdb, peers.into_iter().cloned().collect()));
        }
        coverage
    }

    pub fn pdbs_of(&self, pod: &Pod) -> Cow<'_, [Pdb]> {
        match self.by_pod.get(&pod.name).map_or(&[][..], Vec::as_slice) {
            [only] => std::slice::from_ref(&self.pdbs[*only].0).into(),
            numbers => numbers.iter().map(|number| self.pdbs[*number].0.clone()).collect(),
        }
    }

    /// Returns the PDBs that select no pod, here or by their controller's count.
    pub fn selecting_nothing(&self) -> impl Iterator<Item = &Pdb> {
        self.idle.iter().map(|number| &self.pdbs[*number].0).filter(|pdb| pdb.healthy == 0)
    }

    pub fn peers_of(&self, pod: &Pod) -> &[Pod] {
        self.by_pod
            .get(&pod.name)
            .and_then(|numbers| numbers.first())
            .map_or(&[], |first| &self.pdbs[*first].1)
    }
}

/// Returns the PDB with a status, computed here if its controller has not yet done so.
fn with_status(pdb: &Pdb, covered: &[&Pod]) -> Pdb {
    if pdb.observed || pdb.sync_failure.is_some() {
        return Pdb { observed: true, ..pdb.clone() };
    }
    let live = || covered.iter().filter(|pod| !pod.is_finished() && !pod.is_terminating());
    let (expected, healthy) = (live().count(), live().filter(|pod| pod.ready).count());
    let desired = match (pdb.min_available, pdb.max_unavailable) {
        (Some(least), _) => least.rounded_up(expected),
        (None, Some(most)) => expected.saturating_sub(most.rounded_up(expected)),
        (None, None) => 0,
    };
    let [expected, healthy, desired_healthy] = [expected, healthy, desired].map(|count| count as u32);
    let allowed = healthy.saturating_sub(desired_healthy);
    Pdb { observed: true, expected, healthy, desired_healthy, allowed, ..pdb.clone() }
}
