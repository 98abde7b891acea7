//! One workload's pods: how many serve, why the others do not, and whether it has recovered from a drain.

use jiff::{SignedDuration, Timestamp};

use crate::{
    kubernetes::{OwnerSpec, Pod, WorkloadRef},
    minutes,
    policy::Rules,
    record::EvictedWorkload,
    seconds,
};

/// The least time from Ready to serving. kube-proxy syncs once a second, and may just have done so.
const LEAST_WARM_UP: SignedDuration = seconds(2);
/// The same without a readiness probe, where Ready says only that the containers have started.
const LEAST_WARM_UP_WITHOUT_PROBE: SignedDuration = seconds(10);
/// How soon after a pod's end its controller has created the new one.
const REPLACED_WITHIN: SignedDuration = seconds(5);
/// The restarts that are not yet a failure. Many programs crash once or twice while a dependency is starting.
const TOLERATED_CRASHES: u32 = 2;
/// How long a new pod may wait with an error. A throttled image pull has been retried by then.
const TOLERATED_WAITING: SignedDuration = minutes(1);

/// When one workload's pods count as serving, and when as settled.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct WarmUp {
    pub min_ready: SignedDuration,
    pub settle_time: SignedDuration,
}

impl WarmUp {
    pub fn of(owner: &OwnerSpec, rules: &Rules) -> Self {
        Self { min_ready: owner.min_ready, settle_time: rules.drain.settle_time.0 }
    }

    fn has_been_ready_for(self, pod: &Pod, longer: SignedDuration) -> Option<Timestamp> {
        let least = if pod.has_no_probe { LEAST_WARM_UP_WITHOUT_PROBE } else { LEAST_WARM_UP };
        let wait = self.min_ready.max(least.min(self.settle_time)) + longer;
        let since = pod.ready_changed_at.max(pod.restarted_at).unwrap_or(pod.created_at);
        // Kubernetes cuts its times to the whole second.
        pod.is_up().then(|| if wait.is_zero() { Timestamp::UNIX_EPOCH } else { since + wait + seconds(1) })
    }

    /// Returns from when the pod serves, if it stays Ready.
    pub fn serves_at(self, pod: &Pod) -> Option<Timestamp> {
        self.has_been_ready_for(pod, SignedDuration::ZERO)
    }

    pub fn settles_at(self, pod: &Pod) -> Option<Timestamp> {
        self.has_been_ready_for(pod, self.settle_time)
    }

    pub fn serves(self, pod: &Pod, now: Timestamp) -> bool {
        self.serves_at(pod).is_some_and(|at| at <= now)
    }

    pub fn has_settled(self, pod: &Pod, now: Timestamp) -> bool {
        self.settles_at(pod).is_some_and(|at| at <= now)
    }
}

/// The pods that are neither finished nor stopping.
pub struct Replicas<'a>(Vec<&'a Pod>);

/// When a drain's evictions happened, and how many of one workload's Ready pods they took.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Evictions {
    pub began_at: Timestamp,
    pub ended_at: Timestamp,
    /// When the wait for their successors ends.
    pub due_at: Timestamp,
    pub pods: u32,
}

impl Pod {
    /// Whether the pod was created at this time or later, as far as whole seconds can tell.
    pub fn is_made_since(&self, at: Timestamp) -> bool {
        self.created_at + seconds(1) > at
    }

    /// Returns what keeps the pod from being Ready, unless it is only slow to start.
    pub fn trouble(&self) -> Option<String> {
        let (name, node) = (&self.name.name, self.node.as_deref().unwrap_or_default());
        match (&self.unschedulable, self.failure_reason()) {
            _ if self.ready => None,
            (Some(why), _) => Some(format!("pod {name} cannot be scheduled: {why}")),
            (None, reason) => Some(format!("pod {name} is in {} on {node}", reason?)),
        }
    }

    /// Returns why the pod is not worth waiting for. One that has no node yet may get one from an autoscaler.
    fn plain_failure(&self, now: Timestamp) -> Option<String> {
        let has_failed = match self.failure_reason() {
            Some("CrashLoopBackOff") => self.restarts >= TOLERATED_CRASHES,
            Some(_) => now >= self.created_at + TOLERATED_WAITING,
            None => self.restarts > TOLERATED_CRASHES && !self.ready,
        };
        let crashes = || {
            format!("pod {} keeps crashing on {}", self.name.name, self.node.as_deref().unwrap_or("its node"))
        };
        has_failed.then(|| self.trouble().unwrap_or_else(crashes))
    }
}

impl<'a> Replicas<'a> {
    pub fn of(workload: &WorkloadRef, pods: impl IntoIterator<Item = &'a Pod>) -> Self {
        let is_live = |pod: &&Pod| workload.owns(pod) && !pod.is_terminating() && !pod.is_finished();
        Self(pods.into_iter().filter(is_live).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &'a Pod> + use<'a, '_> {
        self.0.iter().copied()
    }

    pub fn ready(&self) -> impl Iterator<Item = &'a Pod> + use<'a, '_> {
        self.iter().filter(|pod| pod.ready)
    }

    /// Returns the pods that their controller counts, which are those not detached.
    pub fn attached(&self) -> impl Iterator<Item = &'a Pod> + use<'a, '_> {
        self.iter().filter(|pod| pod.detached.is_none())
    }

    /// Returns what keeps one of the pods from being Ready, unless they are only slow to start.
    pub fn failure(&self) -> Option<String> {
        self.attached().find_map(Pod::trouble)
    }

    /// Returns why no more pods have settled.
    pub fn shortfall(&self, warm_up: WarmUp, now: Timestamp) -> String {
        let unsettled = self.attached().filter(|pod| !warm_up.has_settled(pod, now));
        self.failure().unwrap_or_else(|| match unsettled.min_by_key(|pod| (pod.ready, pod.created_at)) {
            Some(pod) if pod.ready => format!("pod {} is Ready, but not yet for long enough", pod.name.name),
            Some(Pod { name, node: Some(node), .. }) => format!("pod {} is not Ready on {node}", name.name),
            Some(pod) => format!("pod {} has no node yet", pod.name.name),
            None => "its controller has created no new pod".to_owned(),
        })
    }

    /// Returns the next moment at which one of the pods begins to serve or settles.
    pub fn next_change(&self, warm_up: WarmUp, now: Timestamp) -> Option<Timestamp> {
        let times = self.iter().flat_map(|pod| [warm_up.serves_at(pod), warm_up.settles_at(pod)]);
        times.flatten().filter(|at| *at > now).min()
    }

    /// Returns why a pod that replaced an evicted one will not come to serve.
    pub(crate) fn plain_failure(
        &self,
        before: &EvictedWorkload,
        began_at: Timestamp,
        now: Timestamp,
    ) -> Option<String> {
        let mut successors =
            self.attached().filter(|pod| pod.is_made_since(began_at) && !before.is_rollout(pod));
        successors.find_map(|pod| pod.plain_failure(now))
    }

    /// Whether the workload has recovered from these evictions. `desired` is its present size, if that is readable.
    pub(crate) fn have_recovered(
        &self,
        before: &EvictedWorkload,
        desired: Option<u32>,
        evictions: Evictions,
        warm_up: WarmUp,
        now: Timestamp,
    ) -> bool {
        let (settled, unsettled): (Vec<_>, Vec<_>) =
            self.attached().partition(|pod| warm_up.has_settled(pod, now));
        let wanted = before.ready.min(desired.unwrap_or(u32::MAX)) as usize;
        // Other drains may keep a large workload short for ever, although this one's pods are all back.
        let is_short_by_others = || {
            let new = self
                .iter()
                .filter(|pod| pod.is_made_since(evictions.began_at) && warm_up.has_settled(pod, now));
            new.count() as u32 >= evictions.pods
                && settled.len() + unsettled.len() >= wanted
                && unsettled.iter().all(|pod| pod.created_at > evictions.ended_at + REPLACED_WITHIN)
        };
        // A rollout is waited for like a successor, which its pod may be. That it fails is not the drain's doing.
        let is_of_failed_rollout = |pod: &&Pod| {
            before.is_rollout(pod) && (now >= evictions.due_at || pod.plain_failure(now).is_some())
        };
        let is_short_by_a_rollout =
            || !settled.is_empty() && !unsettled.is_empty() && unsettled.iter().all(is_of_failed_rollout);
        settled.len() >= wanted || is_short_by_a_rollout() || is_short_by_others()
    }
}

impl EvictedWorkload {
    /// Whether the pod comes from someone's rollout, and not from the drain. Only a ReplicaSet replaces an evicted pod
    /// by one of the same revision: under other owners the drain itself brings the newest.
    fn is_rollout(&self, pod: &Pod) -> bool {
        self.workload.has_replica_sets()
            && pod.revision().is_some_and(|revision| !self.revisions.contains(revision))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        kubernetes::Owner,
        record::blocker::diagnosis::tests::{NOW, pod},
    };

    const USUAL: WarmUp = WarmUp { min_ready: SignedDuration::ZERO, settle_time: seconds(30) };

    fn made(second: i64, ready: bool, revision: &str) -> Pod {
        let labels = [("pod-template-hash".into(), revision.into())].into();
        Pod { created_at: NOW + seconds(second), ready, labels, ..pod("web") }
    }

    fn noted(pod: &Pod) -> EvictedWorkload {
        EvictedWorkload {
            workload: pod.workload().unwrap(),
            ready: 3,
            on_node: 1,
            revisions: vec!["old".into()],
        }
    }

    /// Three were Ready, and one was evicted in the first ten seconds.
    fn recovered(pods: &[Pod], desired: Option<u32>, second: i64) -> bool {
        let (before, now) = (noted(&pods[0]), NOW + seconds(second));
        let evictions =
            Evictions { began_at: NOW, ended_at: NOW + seconds(10), due_at: NOW + minutes(10), pods: 1 };
        Replicas::of(&before.workload, pods).have_recovered(&before, desired, evictions, USUAL, now)
    }

    #[test]
    fn a_pod_serves_and_settles_later_than_it_is_ready() {
        let probed = made(100, true, "old");
        let unprobed = Pod { has_no_probe: true, ..probed.clone() };
        let restarted = Pod { restarted_at: Some(NOW + seconds(200)), ..probed.clone() };
        for (pod, min_ready, settle_time, expected) in [
            (&probed, 0, 30, (103, 133)),
            (&unprobed, 0, 30, (111, 141)),
            (&unprobed, 15, 30, (116, 146)),
            (&unprobed, 0, 4, (105, 109)),
            (&probed, 60, 0, (161, 161)),
            (&unprobed, 0, 0, (0, 0)),
            (&restarted, 0, 30, (203, 233)),
        ] {
            let warm_up = WarmUp { min_ready: seconds(min_ready), settle_time: seconds(settle_time) };
            let second = |at: Option<Timestamp>| at.unwrap().as_second();
            assert_eq!((second(warm_up.serves_at(pod)), second(warm_up.settles_at(pod))), expected);
        }
    }

    #[test]
    fn a_workload_is_waited_for_until_it_has_its_settled_pods_or_wants_fewer() {
        let old = made(-900, true, "old");
        let with = |third: Pod| [old.clone(), old.clone(), third];
        assert!(!recovered(&with(made(1, false, "old")), Some(3), 500));
        assert!(!recovered(&with(made(1, true, "old")), Some(5), 20));
        assert!(recovered(&with(made(1, true, "old")), Some(5), 40));
        assert!(recovered(&with(made(1, false, "old")), Some(2), 20));
        for desired in [Some(3), None] {
            assert!(!recovered(&[old.clone(), old.clone()], desired, 500));
        }
    }

    #[test]
    fn a_failed_rollout_or_another_nodes_drain_does_not_hold_it() {
        let (old, new) = (made(-900, true, "old"), made(5, false, "new"));
        let crashing = Pod { restarts: 3, ..new.clone() };
        assert!(recovered(&[old.clone(), old.clone(), crashing], Some(3), 20));
        let rolling = [old.clone(), old.clone(), new.clone()];
        assert_eq!([599, 600].map(|second| recovered(&rolling, Some(3), second)), [false, true]);
        assert!(!recovered(&[old.clone(), made(1, false, "old"), new], Some(3), 600));
        assert!(recovered(&[old.clone(), made(1, true, "old"), made(40, false, "old")], Some(3), 50));
        assert!(!recovered(&[old, made(1, false, "old"), made(40, true, "old")], Some(3), 90));
    }

    #[test]
    fn a_stateful_sets_new_revision_is_the_drains_own_doing() {
        let owner = Some(Owner { kind: "StatefulSet".into(), name: "web".into() });
        let pods = [made(-900, true, "old"), made(-900, true, "old"), made(5, false, "new")];
        assert!(!recovered(&pods.map(|pod| Pod { owner: owner.clone(), ..pod }), Some(3), 500));
    }

    #[test]
    fn only_repeated_crashes_or_a_lasting_wait_are_plain_failure() {
        for (waiting, restarts, age, expected) in [
            (Some("CrashLoopBackOff"), 1, 500, false),
            (Some("CrashLoopBackOff"), 2, 20, true),
            (None, 2, 500, false),
            (None, 3, 60, true),
            (Some("ErrImagePull"), 0, 20, false),
            (Some("ImagePullBackOff"), 0, 60, true),
            (Some("ContainerCreating"), 0, 500, false),
        ] {
            let new = [Pod { waiting_reason: waiting.map(Into::into), restarts, ..made(0, false, "old") }];
            let before = noted(&new[0]);
            let failure =
                Replicas::of(&before.workload, &new).plain_failure(&before, NOW, NOW + seconds(age));
            assert_eq!(failure.is_some(), expected, "{waiting:?} {restarts}");
        }
    }
}
