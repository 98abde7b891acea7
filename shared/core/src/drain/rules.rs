//! How the policy's rules for workloads hold a pod back.

use jiff::Timestamp;

use super::EvictionPlanner;
use crate::{
    blocker::{Blocker, Reason, Step},
    objects::Pod,
    policy::{PodAction, Treatment},
};

impl EvictionPlanner<'_> {
    pub(super) fn treatment(&self, pod: &Pod) -> Option<Treatment<'_>> {
        self.rules.map(|rules| rules.treatment(pod))
    }

    pub(super) fn action(&self, pod: &Pod) -> PodAction {
        self.treatment(pod).map(|treatment| treatment.action).unwrap_or_default()
    }

    /// `None`: the pod is critical and no rule places it, so it goes last.
    pub(super) fn order(&self, pod: &Pod) -> Option<i32> {
        self.treatment(pod).and_then(|treatment| treatment.order).or((!pod.is_critical()).then_some(0))
    }

    pub(super) fn first_order(&self) -> Option<i32> {
        self.pods.iter().filter_map(|pod| self.order(pod)).min()
    }

    /// When the wait for this pod to complete ends, if nothing cuts it short. A stream of latecomers gets none.
    pub fn completion_limit(&self, pod: &Pod) -> Option<Timestamp> {
        let treatment = self.treatment(pod).filter(|it| it.action == PodAction::WaitForCompletion)?;
        (!self.drain.is_latecomer(pod))
            .then(|| self.terms.waits_from.max(pod.created_at) + treatment.max_wait)
    }

    /// When the rules stop holding this pod back.
    pub fn waits_end_at(&self, pod: &Pod) -> Option<Timestamp> {
        self.latest_eviction_at(pod).into_iter().chain(self.terms.waits_end_at).min()
    }

    pub(super) fn held_by_rules(&self, pod: &Pod, first_order: Option<i32>) -> Option<Blocker> {
        let (now, ends_at) = (self.terms.now, self.waits_end_at(pod));
        let completing = self.completion_limit(pod).filter(|at| now < *at).zip(self.treatment(pod));
        let blocker = match completing {
            _ if ends_at.is_some_and(|at| now >= at) => return None,
            Some((at, treatment)) => {
                Blocker::on(pod, Reason::PodCompleting).about(treatment.source()).then(Step::Evict, at)
            }
            None if self.order(pod) > first_order => Blocker::on(pod, Reason::LowerOrderFirst),
            None => self.kept.get(&pod.uid)?.clone(),
        };
        let sooner = ends_at.filter(|at| blocker.next.is_none_or(|next| *at < next.at));
        Some(blocker.then_if(Step::Evict, sooner))
    }
}
