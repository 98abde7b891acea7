//! How the policy's rules, and its own workload's needs, hold a pod back.

use jiff::Timestamp;

use super::{EvictionPlanner, LAST_CALL_MARGIN};
use crate::{
    kubernetes::Pod,
    policy::{PodAction, Treatment},
    record::blocker::{Blocker, Reason, Step},
};

impl EvictionPlanner<'_> {
    pub(super) fn treatment(&self, pod: &Pod) -> Option<Treatment<'_>> {
        self.rules.map(|rules| rules.treatment(pod))
    }

    /// Returns the pod's eviction order. `None` is for a critical pod that no rule places, which goes last.
    pub(super) fn order(&self, pod: &Pod) -> Option<i32> {
        self.treatment(pod).and_then(|treatment| treatment.order).or((!pod.is_critical()).then_some(0))
    }

    pub(super) fn first_order(&self) -> Option<i32> {
        self.pods.iter().filter_map(|pod| self.order(pod)).min()
    }

    /// Returns when the wait for this pod to complete ends, if nothing cuts it short. Latecomers get no wait.
    pub fn completion_limit(&self, pod: &Pod) -> Option<Timestamp> {
        let treatment = self.treatment(pod).filter(|it| it.action == PodAction::WaitForCompletion)?;
        (!self.drain.is_latecomer(pod))
            .then(|| self.terms.waits_from.max(pod.created_at) + treatment.max_wait)
    }

    /// Returns when the rules stop holding this pod back.
    fn rules_end_at(&self, pod: &Pod) -> Option<Timestamp> {
        self.latest_eviction_at(pod).into_iter().chain(self.terms.waits_end_at).min()
    }

    /// Returns when the pod stops being held for its workload. An outage is at stake, so that is later than for rules.
    pub fn holds_end_at(&self, pod: &Pod) -> Option<Timestamp> {
        let by_deadline = self.latest_eviction_at(pod).map(|at| at + LAST_CALL_MARGIN * 2);
        // While the rules are unknown the pod may be one to skip, which only a deadline overrides.
        let early = self.terms.waits_end_at.filter(|_| self.rules.is_some() || by_deadline.is_none());
        let ends_at = by_deadline.into_iter().chain(early).min()?;
        Some(ends_at).max(self.terms.retries_until)
    }

    pub(super) fn held_by_rules(&self, pod: &Pod, first_order: Option<i32>) -> Option<Blocker> {
        let now = self.terms.now;
        let until = |ends_at: Option<Timestamp>| {
            move |blocker: Blocker| {
                let sooner = ends_at.filter(|at| blocker.next.is_none_or(|next| *at < next.at));
                ends_at.is_none_or(|at| now < at).then(|| blocker.then_if(Step::Evict, sooner))
            }
        };
        let by_rule = match self.completion_limit(pod).filter(|at| now < *at).zip(self.treatment(pod)) {
            Some((at, treatment)) => {
                Some(Blocker::on(pod, Reason::PodCompleting).about(treatment.source()).then(Step::Evict, at))
            }
            None => (self.order(pod) > first_order).then(|| Blocker::on(pod, Reason::LowerOrderFirst)),
        };
        let kept = self.kept.get(&pod.uid).filter(|_| !pod.ignores_pdb);
        let by_workload = || kept.cloned().and_then(until(self.holds_end_at(pod)));
        by_rule.and_then(until(self.rules_end_at(pod))).or_else(by_workload)
    }
}
