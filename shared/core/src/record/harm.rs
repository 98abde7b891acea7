//! What a retirement cost the pods and their data, and the outcome that says so.

use super::{Drain, Outcome, STATE_LAG, Status};
use crate::{
    CauseKind,
    kubernetes::ObjectName,
    policy::LocalVolumes,
    text::{count, some_of},
};

/// The most pod names that a list keeps: more than most nodes run, and well within the size of a wake-up.
const KEPT_NAMES: usize = 250;

impl Drain {
    /// Whether every pod that left did so within its PDB and its annotations, and none went down with the machine.
    pub fn is_clean(&self) -> bool {
        self.forced == 0
            && self.disrupted_pods.is_empty()
            && self.lost_pods.is_empty()
            && !self.cut_short
            && !self.dead_node
    }

    /// Whether no pod and no local volume went down with the machine.
    pub(super) fn has_lost_nothing(&self) -> bool {
        !self.dead_node && self.lost_pods.is_empty() && self.local_volumes.as_ref().is_none_or(Vec::is_empty)
    }

    pub fn lose(&mut self, pods: impl IntoIterator<Item = ObjectName>) {
        let room = KEPT_NAMES.saturating_sub(self.lost_pods.len());
        self.lost_pods.extend(pods.into_iter().take(room));
    }

    /// Records that the pods of the last look have gone with the machine, unless the drain had ended by then.
    pub(crate) fn lose_remaining(&mut self) {
        if self.drained_at.is_none() {
            self.cut_short = true;
            self.lose(self.remaining_pods.clone());
        }
    }

    /// Takes note of the pods that the machine's shutdown has stopped.
    pub fn note_shutdown(&mut self, pods: Vec<ObjectName>) {
        self.shut_down |= !pods.is_empty();
        self.cut_short |= self.shut_down;
        self.lose(pods);
    }

    /// Records that the pod was deleted past its PDB. Returns whether that was not recorded yet.
    pub fn delete_past_pdb(&mut self, pod: &ObjectName) -> bool {
        let is_news = !self.deleted_pods.contains(pod);
        self.forced += u32::from(is_news);
        if self.deleted_pods.len() < KEPT_NAMES {
            self.deleted_pods.insert(pod.clone());
        }
        is_news
    }

    pub(crate) fn forget_deletion(&mut self, pod: &ObjectName) {
        self.forced -= u32::from(self.deleted_pods.remove(pod));
    }

    /// Takes back the deletion of a pod that was evicted after all. Only the first under a name can be taken back, so
    /// that a merge can tell which copy is the later. Returns whether it was the first.
    pub(crate) fn spare(&mut self, pod: &ObjectName) -> bool {
        let is_first = self.spared_pods.insert(pod.clone());
        if is_first {
            self.forget_deletion(pod);
        }
        is_first
    }

    /// Merges in the harm that another copy of this drain has recorded, which no later reconcile could infer.
    pub fn keep_harm(&mut self, other: &Self) {
        other.spared_pods.iter().for_each(|pod| _ = self.spare(pod));
        for pod in &other.deleted_pods {
            if other.spared_pods.contains(pod) || !self.spared_pods.contains(pod) {
                self.delete_past_pdb(pod);
            }
        }
        self.disrupted_pods.extend(other.disrupted_pods.iter().cloned());
        // Pods that were only given up on a dead kubelet may have been stopped by it since.
        let has_drained_since =
            self.pods > 0 && self.drained_at > other.drained_at.or(Some(other.progress_at));
        if other.cut_short || !has_drained_since {
            self.lose(other.lost_pods.iter().cloned());
        }
        self.host_paths.extend(other.host_paths.iter().cloned());
        self.cut_short |= other.cut_short;
        self.node_changed |= other.node_changed;
        self.shut_down |= other.shut_down;
        self.local_volumes = self.local_volumes.take().or_else(|| other.local_volumes.clone());
    }

    /// Describes the pods that were stopped against their protection, in clauses that each begin with a semicolon.
    pub(super) fn forced_stops(&self) -> String {
        let deleted = (self.forced > 0).then(|| {
            format!(
                "; {} had to be deleted despite a PDB{}",
                count(self.forced as usize, "pod"),
                named(&self.deleted_pods)
            )
        });
        let disrupted = (!self.disrupted_pods.is_empty()).then(|| {
            let pods = count(self.disrupted_pods.len(), "pod");
            format!("; {pods} that should have kept running had to be stopped{}", named(&self.disrupted_pods))
        });
        deleted.into_iter().chain(disrupted).collect()
    }
}

fn named<'a>(objects: impl IntoIterator<Item = &'a ObjectName>) -> String {
    Some(some_of(objects))
        .filter(|names| !names.is_empty())
        .map(|names| format!(": {names}"))
        .unwrap_or_default()
}

impl Status {
    /// Returns the outcome, and its reason, for an instance that has left in the way that `how` says.
    pub fn departure(&self, how: &str, local_volumes: LocalVolumes, is_pooled: bool) -> (Outcome, String) {
        let nodeless = format!("{how}; it had no node in the cluster");
        let Some(drain) = &self.drain else {
            // A Node goes soon after its machine, so finding none only then proves no drain.
            let never_served = is_pooled || self.has(CauseKind::LaunchHook) || self.termination.is_some();
            return match self.node {
                None if never_served && !self.is_interrupted() => (Outcome::Drained, nodeless),
                _ => (Outcome::Undrained, format!("{how} before its node was drained")),
            };
        };
        let lost =
            if drain.lost_pods.is_empty() { named(&drain.remaining_pods) } else { named(&drain.lost_pods) };
        // While EC2 cannot be asked, a machine that is off looks like a dead kubelet.
        let down_at = self.cause_of(CauseKind::InstanceDown).map(|cause| cause.at + STATE_LAG);
        let was_off = drain.dead_node && down_at.is_some_and(|at| Some(at) < drain.drained_at);
        let is_undrained = drain.cut_short || drain.drained_at.is_none() || was_off;
        let (outcome, why) = if (drain.dead_node && !was_off) || !(is_undrained || drain.lost_pods.is_empty())
        {
            (Outcome::Forced, format!("{how}; its kubelet was dead, and its pods were lost{lost}"))
        } else if is_undrained {
            let left = drain.lost_pods.len().max(drain.remaining as usize);
            let left = if left > 0 { count(left, "pod") } else { "pods".into() };
            (Outcome::Undrained, format!("{how} before {left} had been moved{lost}"))
        } else if drain.left_schedulable {
            (
                Outcome::Undrained,
                format!("{how}; its node could not be cordoned, so pods may have come to it"),
            )
        } else if !drain.is_clean() {
            (Outcome::Forced, how.to_owned())
        } else if self.node.is_none() {
            (Outcome::Drained, nodeless)
        } else if drain.pods == 0 {
            (Outcome::Drained, format!("{how} with no pods to move"))
        } else {
            (Outcome::Drained, format!("{how} after {} had been moved", count(drain.pods as usize, "pod")))
        };
        match (drain.local_volumes.as_deref(), local_volumes) {
            (Some([]), _) => (outcome, why),
            (None, _) => (outcome, format!("{why}; its local volumes could not be checked")),
            (Some(claims), LocalVolumes::Discard) => (
                outcome,
                format!(
                    "{why}; the policy discards {}{}",
                    count(claims.len(), "local volume"),
                    named(claims)
                ),
            ),
            (Some(claims), LocalVolumes::Hold) => (
                if outcome == Outcome::Drained { Outcome::Forced } else { outcome },
                format!("{why}; {} went down with it{}", count(claims.len(), "local volume"), named(claims)),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merge_keeps_the_latest_of_a_deletion_its_taking_back_and_a_second_deletion() {
        let (pod, mut drain) = (ObjectName::new("shop", "db-0"), Drain::default());
        drain.delete_past_pdb(&pod);
        let deleted = drain.clone();
        drain.spare(&pod);
        let spared = drain.clone();
        drain.delete_past_pdb(&pod);
        let steps = [Drain::default(), deleted, spared, drain];
        assert_eq!(steps.each_ref().map(Drain::is_clean), [true, false, true, false]);
        for (one, ours) in steps.iter().enumerate() {
            for (other, theirs) in steps.iter().enumerate() {
                let mut merged = ours.clone();
                merged.keep_harm(theirs);
                assert_eq!(merged, steps[one.max(other)], "{one} and {other}");
            }
        }
    }
}
