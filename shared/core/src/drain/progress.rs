//! What counts as a drain's progress, and which pods only came back.

use jiff::{SignedDuration, Timestamp};

use super::ignores_cordon;
use crate::{kubernetes::Pod, record::Drain, seconds};

/// How often one owner's pods are evicted for coming back to the cordoned node.
pub(super) const MAX_RETURNS: u32 = 3;
/// How long an operator has to move a pod before its PDB or webhook calls for a person.
const OPERATORS_TIME: SignedDuration = seconds(600);
const KEPT_OWNERS: usize = 100;
const NAMED_PODS: usize = 10;

impl Drain {
    pub fn begin(now: Timestamp) -> Self {
        Self { started_at: now, progress_at: now, ..Self::default() }
    }

    /// Restarts the drain at a cordon. Pods that came while the node was schedulable do not count as returning.
    pub(crate) fn restart(&mut self, now: Timestamp) {
        self.started_at = now;
        self.returns.clear();
    }

    pub fn advance(&mut self, now: Timestamp) {
        if !self.last_call {
            self.progress_at = now;
        }
    }

    pub fn gives_operators_time(&self, now: Timestamp) -> bool {
        now < self.progress_at + OPERATORS_TIME
    }

    /// Whether the pod was created after the cordon and landed here all the same.
    pub fn is_latecomer(&self, pod: &Pod) -> bool {
        // An ordinary pod can still land just after the cordon. Later, only one that names its node can.
        let closed_at = self.started_at + if ignores_cordon(pod) { seconds(0) } else { seconds(60) };
        !self.left_schedulable && pod.created_at > closed_at
    }

    fn returning_owner(&self, pod: &Pod) -> Option<String> {
        let owner = pod.owner.as_ref().filter(|_| self.is_latecomer(pod))?;
        Some(format!("{owner} in {}", pod.name.namespace))
    }

    /// Counts an eviction as progress, or as a return if the pod is a latecomer. A stream of latecomers would otherwise
    /// keep a stuck drain from ever timing out.
    pub fn count_eviction(&mut self, pod: &Pod, now: Timestamp) {
        if !self.is_latecomer(pod) {
            self.advance(now);
        } else if let Some(owner) = self.returning_owner(pod) {
            // Each Job of a CronJob is a new owner.
            if self.returns.len() < KEPT_OWNERS || self.returns.contains_key(&owner) {
                *self.returns.entry(owner).or_default() += 1;
            }
        }
    }

    /// Updates the counts, claims and host paths from the pods that are still waited for.
    pub fn count(&mut self, pods: &[&Pod], now: Timestamp) {
        let (remaining, latecomers) =
            (pods.len() as u32, pods.iter().filter(|pod| self.is_latecomer(pod)).count() as u32);
        if remaining - latecomers < self.remaining.saturating_sub(self.latecomers.unwrap_or(0)) {
            self.advance(now);
        }
        self.pods += remaining.saturating_sub(self.remaining);
        (self.remaining, self.latecomers) = (remaining, Some(latecomers).filter(|count| *count > 0));
        self.remaining_pods = pods.iter().take(NAMED_PODS).map(|pod| pod.name.clone()).collect();
        for pod in pods {
            self.claims.extend(pod.claim_names());
            self.ephemeral_claims.extend(pod.ephemeral_claim_names());
            self.host_paths.extend(pod.data_on_node());
        }
    }

    /// Returns the pod's owner if the pod is not to be evicted, because that would only bring another.
    pub fn keeps_returning(&self, pod: &Pod) -> Option<String> {
        let is_spent = |owner: &String| self.returns.get(owner).is_some_and(|count| *count >= MAX_RETURNS);
        self.returning_owner(pod).filter(is_spent).filter(|_| !pod.is_terminating())
    }
}
