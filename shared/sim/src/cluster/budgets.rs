//! The disruption controller, and the API server's rules for an eviction.

use std::collections::BTreeSet;

use offramp_core::{
    Amount,
    kubernetes::{ObjectName, Pdb, Pod, PodIndex, PodPhase, Refusal, Selector},
};
use offramp_engine::Eviction;

use super::{CALL_LIMIT, KubeState, Way};
use crate::labels;

#[derive(Debug)]
pub(super) struct Budget {
    pub(super) pdb: Pdb,
    pub(super) version: u64,
    /// Expected and healthy pods that a dump's status counts although the dump lacks them.
    unseen: (u32, u32),
    covered: BTreeSet<ObjectName>,
    /// Its pods have changed since its status was worked out.
    is_stale: bool,
}

/// Returns a PDB, named after the workload whose pods it covers.
pub fn pdb(
    namespace: &str,
    app: &str,
    min_available: Option<Amount>,
    max_unavailable: Option<Amount>,
) -> Pdb {
    let selector = Some(Selector::of(&labels(&[("app", app)])));
    Pdb { name: ObjectName::new(namespace, app), selector, min_available, max_unavailable, ..Pdb::default() }
}

impl KubeState {
    pub fn pdbs(&self) -> impl Iterator<Item = &Pdb> {
        self.budgets.values().map(|budget| &budget.pdb)
    }

    /// Adds or replaces a PDB. Its status is worked out here.
    pub fn add_pdb(&mut self, pdb: Pdb) {
        self.add_pdbs(vec![pdb]);
    }

    pub(super) fn add_pdbs(&mut self, pdbs: Vec<Pdb>) {
        self.match_changed_pods();
        let index = PodIndex::of(self.pods());
        let budget = |pdb: Pdb| {
            let covered = index.covered_by(&pdb).into_iter().map(|pod| pod.name.clone()).collect();
            let (expected, healthy) = self.count(&pdb, &covered);
            let unseen = (pdb.expected.saturating_sub(expected), pdb.healthy.saturating_sub(healthy));
            let unseen = (unseen.0, unseen.1.min(unseen.0));
            let pdb = Pdb { observed: false, ..pdb };
            (pdb.name.clone(), Budget { pdb, version: 0, unseen, covered, is_stale: true })
        };
        let budgets: Vec<_> = pdbs.into_iter().map(budget).collect();
        for (name, budget) in budgets {
            self.pdb_index.add(&budget.pdb);
            budget.covered.iter().for_each(|pod| self.pdb_index.remember(pod, &name));
            self.budgets.insert(name, budget);
        }
    }

    pub fn delete_pdb(&mut self, name: &ObjectName) {
        let version = self.next_version();
        if self.budgets.remove(name).is_some() {
            self.feeds.pdb_gone(name, version);
        }
    }

    /// Counts the expected and the healthy pods. Only a whole `minAvailable` counts pods; the rest count replicas.
    fn count(&self, pdb: &Pdb, covered: &BTreeSet<ObjectName>) -> (u32, u32) {
        let (mut pods, mut healthy, mut replicas, mut owners) = (0, 0, 0, Vec::new());
        for pod in self.residents.named(Some(covered)).map(|resident| &resident.pod) {
            pods += 1;
            healthy += u32::from(pod.ready && !pod.is_terminating());
            if !owners.contains(&&pod.owner) {
                owners.push(&pod.owner);
                replicas += self.workload_of(pod).map_or(0, |workload| workload.scale.replicas);
            }
        }
        (if matches!(pdb.min_available, Some(Amount::Count(_))) { pods } else { replicas }, healthy)
    }

    fn covering<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Pdb> {
        let candidates = self.pdb_index.candidates(pod).into_iter().filter_map(|name| self.budgets.get(name));
        candidates.map(|budget| &budget.pdb).filter(|pdb| pdb.covers(pod))
    }

    fn match_changed_pods(&mut self) {
        for pod in std::mem::take(&mut self.residents.uncounted) {
            for name in self.pdb_index.forget(&pod) {
                self.budgets.entry(name).and_modify(|budget| budget.is_stale |= budget.covered.remove(&pod));
            }
            let covering = self.pod(&pod).into_iter().flat_map(|pod| self.covering(pod));
            for name in covering.map(|pdb| pdb.name.clone()).collect::<Vec<_>>() {
                self.pdb_index.remember(&pod, &name);
                self.budgets.entry(name).and_modify(|budget| {
                    budget.is_stale = true;
                    budget.covered.insert(pod.clone());
                });
            }
        }
    }

    pub(super) fn step_budgets(&mut self) {
        self.match_changed_pods();
        let all = std::mem::take(&mut self.has_new_specs);
        let is_due = |budget: &mut Budget| {
            (std::mem::take(&mut budget.is_stale) || all).then(|| budget.pdb.name.clone())
        };
        let due: Vec<_> = self.budgets.values_mut().filter_map(is_due).collect();
        let restated = |Budget { pdb, unseen, covered, .. }: &Budget| {
            if pdb.sync_failure.is_some() {
                return (!pdb.observed).then(|| Pdb { observed: true, allowed: 0, ..pdb.clone() });
            }
            let (expected, healthy) = self.count(pdb, covered);
            let (expected, healthy) = (expected + unseen.0, healthy + unseen.1);
            if pdb.observed && (pdb.expected, pdb.healthy) == (expected, healthy) {
                return None;
            }
            let of_expected = |amount: Amount| amount.rounded_up(expected as usize) as u32;
            let desired_healthy = match (pdb.min_available, pdb.max_unavailable) {
                (Some(amount), _) => of_expected(amount),
                (None, Some(amount)) => expected.saturating_sub(of_expected(amount)),
                (None, None) => 0,
            };
            let allowed = if expected == 0 { 0 } else { healthy.saturating_sub(desired_healthy) };
            Some(Pdb { observed: true, expected, healthy, desired_healthy, allowed, ..pdb.clone() })
        };
        for mut pdb in due.iter().filter_map(|name| restated(&self.budgets[name])).collect::<Vec<_>>() {
            let version = self.next_version();
            pdb.version = version.to_string();
            self.feeds.pdb_changed(&pdb);
            self.budgets
                .entry(pdb.name.clone())
                .and_modify(|budget| (budget.pdb, budget.version) = (pdb, version));
        }
    }

    /// Returns why an eviction of the pod of this name would be refused now.
    pub fn refusal(&self, name: &ObjectName) -> Option<Refusal> {
        let resident = self.residents.get(name)?;
        let pod = &resident.pod;
        if resident.behaviour.eviction_takes >= CALL_LIMIT {
            return Some(Refusal::Unanswered);
        }
        if resident.behaviour.refusal.is_some() {
            return resident.behaviour.refusal.clone();
        }
        if pod.phase == PodPhase::Pending || pod.is_finished() || pod.is_terminating() {
            return None;
        }
        let mut covering = self.covering(pod);
        let pdb = covering.next()?;
        if covering.next().is_some() {
            return Some(Refusal::SeveralPdbs);
        }
        let healthy_budget = pdb.healthy >= pdb.desired_healthy && pdb.desired_healthy > 0;
        let free = !pod.ready && (pdb.always_allows_unready || healthy_budget);
        (!free && pdb.allowed == 0).then_some(Refusal::Pdb)
    }

    /// Evicts a pod. As on a real server, the PDB is checked before the UID.
    pub(super) fn evict(&mut self, pod: &Pod) -> Eviction {
        if let Some(refusal) = self.refusal(&pod.name) {
            let now = self.now();
            self.residents.edit(&pod.name, |it| it.refused_at.push(now));
            return Eviction::Refused(refusal);
        }
        match self.pod(&pod.name).filter(|current| current.uid == pod.uid).map(|current| current.grace) {
            Some(grace) => {
                self.remove_pod(&pod.name, grace, Way::Evicted);
                Eviction::Accepted
            }
            None => Eviction::Gone,
        }
    }
}
