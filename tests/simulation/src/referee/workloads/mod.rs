//! Whether drains leave workloads serving, judged by the Ready pods that the world has.
//!
//! This file keeps what has happened to each workload. `terms` says what binds a drain at this moment, `evictions`
//! and `pace` have one function for each check of an eviction, and `recovery` checks the end of a retirement.

mod evictions;
mod pace;
mod recovery;
mod terms;

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    InstanceId, Timestamp,
    kubernetes::{Pod, WorkloadRef},
    policy::PodAction,
};

use offramp_sim::cluster::{CALL_LIMIT, Removal, Way, Workload};

use super::{Check, Referee, Truth, rulebook, truth::Spell};

#[derive(Default)]
pub(super) struct Ledger {
    /// What each voluntary retirement has evicted.
    debts: BTreeMap<(InstanceId, WorkloadRef), recovery::Debt>,
    courses: BTreeMap<WorkloadRef, Course>,
    /// By UID, how many pods of its workload served when a successor was started for it.
    serving_when_detached: BTreeMap<String, usize>,
    /// The UIDs of the evicted pods that nothing runs again.
    pub last_runs: BTreeSet<String>,
}

/// What has happened to one workload.
#[derive(Default)]
struct Course {
    /// Its desired size and its revision.
    spec: (u32, Option<String>),
    /// The UID of each Ready pod, and since when it has been so.
    ready: Vec<(String, Option<Timestamp>)>,
    /// When it lost a Ready pod or was changed.
    upsets: Vec<(Timestamp, Cause)>,
    /// One of its pods has no node.
    without_room: Spell,
    /// When that had last gone on for long enough to give a successor up.
    long_homeless_at: Option<Timestamp>,
    /// Its quota has no room for another pod.
    at_quota: Spell,
    /// A webhook refuses the evictions of its pods, or does not answer.
    guarded: Spell,
    /// The instance whose drain last had nothing to wait for, and when.
    waited_in_vain: Option<(InstanceId, Timestamp)>,
    /// When a pod last became Ready.
    gained_at: Option<Timestamp>,
}

/// What has upset a workload.
#[derive(PartialEq)]
enum Cause {
    /// The drain of this instance, while it was bound by the workload's needs.
    Drain(InstanceId),
    /// A pod that was made at this time has failed by itself.
    Crash(Timestamp),
    Other,
}

fn pods_of<'a>(workload: &'a WorkloadRef, truth: &Truth<'a>) -> impl Iterator<Item = &'a Pod> + use<'a> {
    let is_its = |pod: &&Pod| {
        pod.owner.as_ref().is_some_and(|it| it.kind == workload.kind && it.name == workload.name)
    };
    truth.cluster.pods_in(&workload.namespace).filter(is_its)
}

fn ready<'a>(workload: &'a WorkloadRef, truth: &Truth<'a>) -> impl Iterator<Item = &'a Pod> + use<'a> {
    pods_of(workload, truth).filter(|pod| rulebook::is_ready(pod))
}

fn desired(workload: &WorkloadRef, truth: &Truth) -> usize {
    truth.cluster.workload(workload).map_or(0, |it| it.scale.replicas as usize)
}

fn may_run_twice(pod: &Pod, truth: &Truth) -> bool {
    let has_one_writer = rulebook::lasting_claims(pod)
        .any(|claim| truth.cluster.volumes.get(&claim).is_some_and(|it| it.single_writer));
    let deployment = pod.deployment().and_then(|name| truth.cluster.deployment(&name));
    !has_one_writer && !pod.has_named_resource_claim && deployment.is_some_and(|it| !it.recreate)
}

/// Nothing would run it again, and no rule says that it may be evicted all the same.
pub(super) fn is_last_run(pod: &Pod, id: &InstanceId, truth: &Truth) -> bool {
    let is_its_job = |it: &&Workload| {
        it.owner.kind == "Job"
            && Some(&it.owner) == pod.owner.as_ref()
            && it.scale.name.namespace == pod.name.namespace
    };
    rulebook::must_leave(pod)
        && rulebook::workload_of(pod).is_none()
        && truth.cluster.workloads().find(is_its_job).is_none_or(|job| job.retries <= 0)
        && matches!(truth.wishes(id, pod).action, PodAction::Auto | PodAction::StartNewFirst)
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
            let pods: Vec<_> = pods_of(&workload, truth).collect();
            let ready: Vec<_> = pods
                .iter()
                .filter(|pod| rulebook::is_ready(pod))
                .map(|pod| (pod.uid.clone(), pod.ready_changed_at))
                .collect();
            let spec = (found.scale.replicas, found.template.revision().cloned());
            let course = self.workloads.courses.entry(workload.clone()).or_insert_with(|| Course {
                spec: spec.clone(),
                ready: ready.clone(),
                ..Course::default()
            });
            // A pod that was on its way to being Ready has lost its node.
            let is_orphaned = |pod: &&Pod| {
                pod.node.is_some()
                    && truth.node_under(pod).is_none()
                    && !pod.ready
                    && !rulebook::is_stopping(pod)
            };
            if course.spec != spec || pods.iter().any(is_orphaned) {
                course.upsets.push((now, Cause::Other));
            }
            for (uid, since) in course.ready.iter().filter(|it| !ready.contains(it)) {
                let is_on_ready_node =
                    |pod: &Pod| truth.node_under(pod).is_some_and(|it| rulebook::readiness(it) == "True");
                // A Node and its pods stay Ready through a quick reboot, until the kubelet is back.
                let has_died =
                    |it: &Removal| it.pod.uid == *uid && it.way == Way::Killed && Some(it.at) >= *since;
                let crashed = pods
                    .iter()
                    .find(|pod| pod.uid == *uid && !rulebook::is_stopping(pod) && is_on_ready_node(pod))
                    .filter(|_| !truth.cluster.removals.iter().any(has_died));
                course.upsets.push((now, crashed.map_or(Cause::Other, |pod| Cause::Crash(pod.created_at))));
            }
            course.at_quota.note(found.quota.is_some_and(|most| most <= pods.len()), now);
            if course.without_room.has_lasted(pace::HOMELESS_AFTER, now) {
                course.long_homeless_at = Some(now);
            }
            course.without_room.note(pods.iter().any(|pod| pod.node.is_none()), now);
            let behaviour = &found.behaviour;
            course.guarded.note(behaviour.refusal.is_some() || behaviour.eviction_takes >= CALL_LIMIT, now);
            if ready.iter().any(|it| !course.ready.contains(it)) {
                course.gained_at = Some(now);
            }
            (course.spec, course.ready) = (spec, ready);
        }
    }

    fn was_upset_since(&self, workload: &WorkloadRef, since: Timestamp, by: impl Fn(&Cause) -> bool) -> bool {
        let upsets = self.workloads.courses.get(workload).into_iter().flat_map(|course| &course.upsets);
        upsets.rev().take_while(|(at, _)| *at >= since).any(|(_, cause)| by(cause))
    }

    pub(super) fn was_just_guarded(&self, pod: &Pod) -> bool {
        let course = rulebook::workload_of(pod).and_then(|workload| self.workloads.courses.get(&workload));
        course.is_some_and(|course| course.guarded.is_recent(self.now))
    }

    fn has_just_grown(&self, workload: &WorkloadRef) -> bool {
        self.is_recent(self.workloads.courses.get(workload).and_then(|course| course.gained_at))
    }

    pub(super) fn set_detached(&mut self, pod: &Pod, is_detached: bool, truth: &Truth) {
        if !is_detached || self.disturb(pod, truth).is_none() {
            return;
        }
        self.note_detached(pod, truth);
        let is_unsafe = !may_run_twice(pod, truth);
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
