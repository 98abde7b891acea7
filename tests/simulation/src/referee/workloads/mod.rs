//! Whether drains leave workloads serving, judged by the Ready pods that the world has.
//!
//! This file keeps what has happened to each workload. `terms` says what binds a drain at this moment, `evictions`
//! has one function for each check of an eviction, and `recovery` checks the end of a retirement.

mod evictions;
mod recovery;
mod terms;

use std::collections::BTreeMap;

use offramp_core::{
    InstanceId, Timestamp,
    objects::{Pod, WorkloadRef},
    policy::PodAction,
};

use super::{Check, Referee, Truth, rulebook};

#[derive(Default)]
pub(super) struct Ledger {
    /// What each retirement has evicted, and the world has not had Ready again since.
    debts: BTreeMap<(InstanceId, WorkloadRef), recovery::Debt>,
    courses: BTreeMap<WorkloadRef, Course>,
}

/// What has happened to one workload.
#[derive(Default)]
struct Course {
    /// Its desired size and its revision.
    spec: (u32, Option<String>),
    ready: Vec<String>,
    /// When it lost a Ready pod or was changed, and by which voluntary retirement if it was by one.
    upsets: Vec<(Timestamp, Option<InstanceId>)>,
    /// When a pod last became Ready.
    gained_at: Option<Timestamp>,
}

fn pods_of<'a>(workload: &'a WorkloadRef, truth: &Truth<'a>) -> impl Iterator<Item = &'a Pod> + use<'a> {
    let is_its = |pod: &&Pod| {
        pod.owner.as_ref().is_some_and(|it| it.kind == workload.kind && it.name == workload.name)
    };
    truth.cluster.pods_in(&workload.namespace).filter(is_its)
}

fn serving<'a>(workload: &'a WorkloadRef, truth: &Truth<'a>) -> impl Iterator<Item = &'a Pod> + use<'a> {
    pods_of(workload, truth).filter(|pod| rulebook::is_serving(pod))
}

fn desired(workload: &WorkloadRef, truth: &Truth) -> usize {
    truth.cluster.workload(workload).map_or(0, |it| it.scale.replicas as usize)
}

/// The policy lets it go with its machine.
pub(super) fn is_skipped(pod: &Pod, id: &InstanceId, truth: &Truth) -> bool {
    truth.wishes(id, pod).action == PodAction::Skip
}

impl Referee {
    pub(super) fn watch_workloads(&mut self, truth: &Truth) {
        let now = self.now;
        for found in truth.cluster.workloads() {
            let Some(workload) = rulebook::workload_of(&found.template) else { continue };
            let ready: Vec<_> = serving(&workload, truth).map(|pod| pod.uid.clone()).collect();
            let spec = (found.scale.replicas, found.template.revision().cloned());
            let course = self.workloads.courses.entry(workload).or_insert_with(|| Course {
                spec: spec.clone(),
                ready: ready.clone(),
                ..Course::default()
            });
            if course.spec != spec || course.ready.iter().any(|uid| !ready.contains(uid)) {
                course.upsets.push((now, None));
            }
            if ready.iter().any(|uid| !course.ready.contains(uid)) {
                course.gained_at = Some(now);
            }
            (course.spec, course.ready) = (spec, ready);
        }
        self.settle_debts(truth);
    }

    /// Whether the workload was changed or lost a Ready pod, by a voluntary retirement or something else that `by` accepts.
    fn was_upset_since(
        &self,
        workload: &WorkloadRef,
        since: Timestamp,
        by: impl Fn(Option<&InstanceId>) -> bool,
    ) -> bool {
        let mut upsets = self.workloads.courses.get(workload).into_iter().flat_map(|course| &course.upsets);
        upsets.any(|(at, id)| *at >= since && by(id.as_ref()))
    }

    fn has_just_grown(&self, workload: &WorkloadRef) -> bool {
        self.is_recent(self.workloads.courses.get(workload).and_then(|course| course.gained_at))
    }

    /// No other Ready pod of its workload is on a node that stays.
    pub(super) fn may_be_kept(&self, pod: &Pod, truth: &Truth) -> bool {
        let Some(workload) = rulebook::workload_of(pod) else { return false };
        let stays = |pod: &Pod| truth.node_under(pod).is_some_and(|node| !self.marks.is_closed(node));
        desired(&workload, truth) > 1
            && (self.has_just_grown(&workload) || !serving(&workload, truth).any(stays))
    }

    pub(super) fn set_detached(&mut self, pod: &Pod, is_detached: bool, truth: &Truth) {
        if !is_detached || self.disturb(pod, truth).is_none() {
            return;
        }
        let has_one_writer = pod
            .claim_names()
            .any(|claim| truth.cluster.volumes.get(&claim).is_some_and(|it| it.single_writer));
        let deployment = pod.deployment().and_then(|name| truth.cluster.deployment(&name));
        let is_unsafe = has_one_writer || deployment.is_none_or(|deployment| deployment.recreate);
        self.forbid(
            Check::SecondCopyIsSafe,
            is_unsafe,
            format_args!("had a second copy of {} started", pod.name),
        );
    }

    pub(super) fn leftover_pods(&mut self, truth: &Truth) {
        for pod in truth.cluster.pods().filter(|pod| truth.node_under(pod).is_some()) {
            let is_left = pod.detached.is_some() && !rulebook::is_stopping(pod);
            self.forbid(
                Check::PodIsReattached,
                is_left,
                format_args!("left {} without its ReplicaSet", pod.name),
            );
        }
    }
}
