//! One workload's pods: how many serve, why the others do not, and whether it has recovered from a drain.

use jiff::{SignedDuration, Timestamp};

use crate::{
    objects::{Deployment, Pod, Volume, WorkloadRef},
    record::EvictedWorkload,
    seconds,
};

/// A controller has made its new pod within this time of the old one's end.
const REPLACED_WITHIN: SignedDuration = seconds(5);
/// One whose size cannot be read is taken to want no more pods once it has made none for this long.
const SETTLED_AFTER: SignedDuration = seconds(60);

/// The pods that are neither finished nor stopping.
pub struct Replicas<'a>(Vec<&'a Pod>);

/// When a drain's evictions happened, and how many of one workload's Ready pods they took.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Evictions {
    pub began_at: Timestamp,
    pub ended_at: Timestamp,
    pub pods: u32,
}

impl<'a> Replicas<'a> {
    pub fn of(workload: &WorkloadRef, pods: impl IntoIterator<Item = &'a Pod>) -> Self {
        let is_live = |pod: &&Pod| workload.owns(pod) && !pod.is_terminating() && !pod.is_finished();
        Self(pods.into_iter().filter(is_live).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &'a Pod> + use<'a, '_> {
        self.0.iter().copied()
    }

    pub fn serving(&self) -> impl Iterator<Item = &'a Pod> + use<'a, '_> {
        self.iter().filter(|pod| pod.ready)
    }

    /// Those that serve and that the controller counts.
    pub fn ready(&self) -> impl Iterator<Item = &'a Pod> + use<'a, '_> {
        self.serving().filter(|pod| pod.detached.is_none())
    }

    fn unready(&self) -> impl Iterator<Item = &'a Pod> + use<'a, '_> {
        self.iter().filter(|pod| !pod.ready && pod.detached.is_none())
    }

    /// What keeps a pod from being Ready, if it is more than a start that takes time.
    pub fn failure(&self) -> Option<String> {
        self.unready().find_map(|pod| {
            let (name, node) = (&pod.name.name, pod.node.as_deref().unwrap_or_default());
            match (&pod.unschedulable, pod.failure_reason()) {
                (Some(why), _) => Some(format!("pod {name} cannot be scheduled: {why}")),
                (None, reason) => Some(format!("pod {name} is in {} on {node}", reason?)),
            }
        })
    }

    /// Why no more pods are Ready.
    pub fn shortfall(&self) -> String {
        self.failure().unwrap_or_else(|| match self.unready().min_by_key(|pod| pod.created_at) {
            Some(Pod { name, node: Some(node), .. }) => format!("pod {} is not Ready on {node}", name.name),
            Some(pod) => format!("pod {} has no node yet", pod.name.name),
            None => "its controller has made no further pod".to_owned(),
        })
    }

    /// `desired` is its present size, if that can be read.
    pub(crate) fn have_recovered(
        &self,
        before: &EvictedWorkload,
        desired: Option<u32>,
        evictions: Evictions,
        now: Timestamp,
    ) -> bool {
        let (ready, unready) = (self.ready().count() as u32, self.unready().count() as u32);
        let wanted = before.ready.min(desired.unwrap_or(u32::MAX));
        let is_of_a_rollout = |pod: &Pod| pod.revision().is_some_and(|it| !before.revisions.contains(it));
        // Other drains may keep a large workload short for ever, although this one's pods are all back.
        let is_short_by_others = || {
            let new = self.ready().filter(|pod| pod.created_at + seconds(1) > evictions.began_at);
            new.count() as u32 >= evictions.pods
                && ready + unready >= wanted
                && self.unready().all(|pod| pod.created_at > evictions.ended_at + REPLACED_WITHIN)
        };
        ready >= wanted
            || (unready > 0 && self.unready().all(is_of_a_rollout))
            || (desired.is_none() && unready == 0 && now >= evictions.ended_at + SETTLED_AFTER)
            || is_short_by_others()
    }
}

/// Why two copies of this pod must not run at once, or no second one can be started.
pub fn second_copy_objection(
    pod: &Pod,
    deployment: Option<&Deployment>,
    volumes: &[Volume],
) -> Option<&'static str> {
    [
        (pod.deployment().is_none(), "only a Deployment can run a second copy of a pod"),
        (deployment.is_some_and(|it| it.recreate), "its strategy is Recreate, so two copies must not run"),
        (volumes.iter().any(|volume| volume.single_writer), "it has a single-writer volume"),
    ]
    .into_iter()
    .find_map(|(applies, objection)| applies.then_some(objection))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnosis::tests::{NOW, pod};

    fn made(second: i64, ready: bool, revision: &str) -> Pod {
        let labels = [("pod-template-hash".into(), revision.into())].into();
        Pod { created_at: NOW + seconds(second), ready, labels, ..pod("web") }
    }

    /// Three were Ready, and one was evicted in the first ten seconds.
    fn recovered(pods: &[Pod], desired: Option<u32>, second: i64) -> bool {
        let workload = pod("web").workload().unwrap();
        let before = EvictedWorkload { workload, ready: 3, on_node: 1, revisions: vec!["old".into()] };
        let evictions = Evictions { began_at: NOW, ended_at: NOW + seconds(10), pods: 1 };
        Replicas::of(&before.workload, pods).have_recovered(
            &before,
            desired,
            evictions,
            NOW + seconds(second),
        )
    }

    #[test]
    fn a_workload_is_waited_for_until_it_has_its_ready_pods_or_wants_fewer() {
        let old = made(-900, true, "old");
        let with = |third: Pod| [old.clone(), old.clone(), third];
        assert!(!recovered(&with(made(1, false, "old")), Some(3), 500));
        assert!(recovered(&with(made(1, true, "old")), Some(5), 20));
        assert!(recovered(&with(made(1, false, "old")), Some(2), 20));
        assert!(!recovered(&[old.clone(), old.clone()], Some(3), 500));
    }

    #[test]
    fn a_rollout_or_another_nodes_drain_does_not_hold_it() {
        let old = made(-900, true, "old");
        assert!(recovered(&[old.clone(), old.clone(), made(5, false, "new")], Some(3), 20));
        assert!(!recovered(&[old.clone(), made(1, false, "old"), made(5, false, "new")], Some(3), 20));
        assert!(recovered(&[old.clone(), made(1, true, "old"), made(40, false, "old")], Some(3), 50));
        assert!(!recovered(&[old, made(1, false, "old"), made(40, true, "old")], Some(3), 50));
    }

    #[test]
    fn one_whose_size_cannot_be_read_has_a_minute_to_make_a_pod() {
        let pods = [made(-900, true, "old"), made(-900, true, "old")];
        assert_eq!([recovered(&pods, None, 69), recovered(&pods, None, 70)], [false, true]);
    }
}
