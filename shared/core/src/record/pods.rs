//! What became of each pod, for `offramp history`.

use jiff::Timestamp;

use super::{Outcome, PodEnd, PodEntry, Status, attempt::keep_last};
use crate::{
    basics::time::whole_second,
    kubernetes::{Pod, WorkloadRef},
    record::blocker::Blocker,
};

/// The most pod entries that are kept: as many as a node can run with prefix delegation.
const KEPT_PODS: usize = 250;

impl Status {
    /// Adds an entry for each new pod, and ends those of pods that have left. `pods` are all that have yet to leave.
    pub(crate) fn note_pods(&mut self, pods: &[&Pod], now: Timestamp) {
        let cause = self.main_cause();
        for pod in pods {
            if !self.pods.iter().any(|entry| entry.is_of(&pod.uid)) {
                let (held_by, how, ended_at, ready_again_at) = Default::default();
                let (uid, owner, seen_at) = (pod.uid.clone(), pod.owner.clone(), whole_second(now));
                let pod = pod.name.clone();
                self.pods.push(PodEntry {
                    pod,
                    uid,
                    owner,
                    cause,
                    seen_at,
                    held_by,
                    how,
                    ended_at,
                    ready_again_at,
                });
            }
        }
        for entry in self.pods.iter_mut().filter(|entry| entry.how.is_none()) {
            if pods.iter().find(|pod| pod.uid == entry.uid).is_none_or(|pod| pod.is_terminating()) {
                entry.end(PodEnd::Left, cause, now);
            }
        }
        keep_last(&mut self.pods, KEPT_PODS);
    }

    pub(crate) fn has_seen_pods_since(&self, at: Timestamp) -> bool {
        self.pods.iter().any(|entry| entry.seen_at >= whole_second(at))
    }

    /// Whether a drain has seen a pod of this name on the node.
    pub(crate) fn has_seen(&self, pod: &crate::kubernetes::ObjectName) -> bool {
        self.pods.iter().any(|entry| entry.pod == *pod)
    }

    pub(crate) fn has_evicted(&self, pod: &Pod) -> bool {
        self.pods.iter().any(|entry| entry.is_of(&pod.uid) && entry.how == Some(PodEnd::Evicted))
    }

    /// Whether this very pod is recorded as deleted, and not another of its name. The call may not have been made.
    pub(crate) fn names_as_deleted(&self, pod: &Pod) -> bool {
        let Some(drain) = &self.drain else { return false };
        drain.deleted_pods.contains(&pod.name)
            && pod.created_at < drain.started_at
            && self.pods.iter().all(|entry| entry.pod != pod.name || entry.uid == pod.uid)
    }

    pub(crate) fn note_pod_end(&mut self, pod: &Pod, how: PodEnd, now: Timestamp) {
        let cause = self.main_cause();
        self.pods
            .iter_mut()
            .filter(|entry| entry.is_of(&pod.uid))
            .for_each(|entry| entry.end(how, cause, now));
    }

    pub(crate) fn note_held_pods(&mut self, blockers: &[Blocker]) {
        for entry in self.pods.iter_mut().filter(|entry| entry.how.is_none()) {
            let blocker = blockers.iter().find(|blocker| blocker.pod.as_ref() == Some(&entry.pod));
            entry.held_by = blocker.map(|blocker| blocker.reason).or(entry.held_by);
        }
    }

    pub(crate) fn note_ready_again(&mut self, workload: &WorkloadRef, at: Timestamp) {
        let since = self.started_at().map(whole_second);
        let is_its = |entry: &&mut PodEntry| {
            entry.pod.namespace == workload.namespace
                && entry
                    .owner
                    .as_ref()
                    .is_some_and(|it| (&it.kind, &it.name) == (&workload.kind, &workload.name))
                && entry.ended_at >= since
        };
        for entry in self.pods.iter_mut().filter(is_its) {
            entry.ready_again_at = entry.ready_again_at.or(entry.ended_at.map(|ended_at| at.max(ended_at)));
        }
    }

    /// Merges in the ended pod entries of a status that lost a write conflict.
    pub(super) fn keep_pods(&mut self, lost: &Self) {
        for theirs in lost.pods.iter().filter(|entry| entry.how.is_some()) {
            match self
                .pods
                .iter_mut()
                .find(|ours| ours.uid == theirs.uid && (ours.is_of(&theirs.uid) || *ours == theirs))
            {
                Some(ours)
                    if theirs.how != Some(PodEnd::Stayed)
                        && matches!(ours.how, None | Some(PodEnd::Left)) =>
                {
                    *ours = theirs.clone()
                }
                Some(_) => {}
                None => self.pods.push(theirs.clone()),
            }
        }
        keep_last(&mut self.pods, KEPT_PODS);
    }

    /// Brings this attempt's entries in line with its outcome and the harm that its drain has recorded.
    pub(super) fn close_pods(&mut self, outcome: Outcome, at: Timestamp) {
        let (cause, Some(drain)) = (self.main_cause(), &self.drain) else { return };
        let since = self.state.start().map(|start| whole_second(start.at));
        for entry in self.pods.iter_mut().filter(|entry| entry.how.is_none() || Some(entry.seen_at) >= since)
        {
            let how = match entry.how {
                _ if outcome.left() && drain.lost_pods.contains(&entry.pod) => PodEnd::Lost,
                Some(PodEnd::Left) if drain.deleted_pods.contains(&entry.pod) => PodEnd::DeletedPastPdb,
                Some(how) => how,
                None if outcome.left() => PodEnd::Lost,
                None => PodEnd::Stayed,
            };
            entry.end(how, cause, at);
        }
        self.pods.retain(|entry| entry.how != Some(PodEnd::Stayed) || entry.held_by.is_some());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{kubernetes::ObjectName, minutes};

    #[test]
    fn a_later_pod_of_a_deleted_ones_name_is_not_taken_for_it() {
        let (mut status, now) = (Status::default(), Timestamp::UNIX_EPOCH + minutes(1));
        let first = Pod { name: ObjectName::new("shop", "db-0"), uid: "first".into(), ..Pod::default() };
        status.note_pods(&[&first], now);
        status.ensure_drain(now).delete_past_pdb(&first.name);
        assert!(status.names_as_deleted(&first));
        assert!(!status.names_as_deleted(&Pod { uid: "second".into(), ..first }));
    }
}
