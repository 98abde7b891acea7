//! Looks at the workloads of the node's pods before each round of evictions, so that none loses its last Ready pod.
//!
//! Retirements do not talk to each other. So a Ready pod goes only if one that will outlast it is Ready too: one on
//! a node that is not retiring, or else a newer one. The newest of those on retiring nodes thus stays.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::Purpose;
use crate::{
    blocker::{Blocker, Reason},
    error::ApiErrorKind,
    node_changes,
    objects::{Detached, Node, Pod, WorkloadRef},
    policy::PodAction,
    record::{CauseKind, Recovery},
    replicas::Replicas,
    retire::{Flow, Need, Planner, caught},
    seconds,
};

const SURVEY_EVERY: SignedDuration = seconds(2);
/// Where pods are slow to list, surveys come less often, down to this.
const LONGEST_PAUSE: SignedDuration = seconds(8);
/// By then, an eviction elsewhere that counted on this node's pods before its cordon has been sent.
const CORDON_KNOWN_AFTER: SignedDuration = seconds(30);

/// What the latest survey allows.
#[derive(Debug, Clone, Default)]
pub(super) struct Survey {
    pub due_at: Timestamp,
    /// The UIDs of the pods that it has judged.
    pub judged: BTreeSet<String>,
    /// Those that stay for now.
    pub kept: BTreeMap<String, Blocker>,
    /// Those among them that are to get a successor first.
    pub to_detach: Vec<(Pod, Detached)>,
}

impl<'a> Planner<'a> {
    /// Whether rule 11 holds. Only maintenance that is near, or a node that no longer runs its pods, overrides it.
    pub(super) fn protects_workloads(&self) -> bool {
        let status = self.status();
        status.admitted_for().is_some_and(|kind| kind.is_voluntary() && kind != CauseKind::Empty)
            && !self.is_leaving()
            && !status.is_urgent(self.now)
            && self.seen.known_node().is_some_and(Node::is_ready)
    }

    pub(super) fn action_for(&self, pod: &Pod) -> PodAction {
        self.seen.certain_rules().map(|rules| rules.treatment(pod).action).unwrap_or_default()
    }

    fn pods_to_survey(&self, purpose: Purpose) -> Vec<&'a Pod> {
        let (mut pods, protects) = (self.waited_for(purpose), self.protects_workloads());
        pods.retain(|pod| {
            !pod.is_terminating()
                && ((protects && pod.workload().is_some()) || self.starts_new_first(pod, purpose))
        });
        pods
    }

    pub(super) fn needs_survey(&self, purpose: Purpose) -> bool {
        let (pods, last) = (self.pods_to_survey(purpose), &self.cursor.scratch.drain.survey);
        let is_owed = self.protects_workloads() && !self.status().recovery.workloads.is_empty();
        let is_evicting = self.waited_for(purpose).iter().any(|pod| !pod.is_terminating());
        pods.iter().any(|pod| !last.judged.contains(&pod.uid))
            || (self.now >= last.due_at && (!pods.is_empty() || (is_owed && is_evicting)))
    }

    /// Returns whether it has noted a workload, which must be stored before any of its pods is evicted.
    pub(super) fn survey(&mut self, node: &Node, purpose: Purpose, began_at: Timestamp) -> Flow<bool> {
        let pods = self.pods_to_survey(purpose);
        let judged = pods.iter().map(|pod| pod.uid.clone()).collect();
        let (mut survey, mut recovery) =
            (Survey { judged, ..Survey::default() }, self.status().recovery.clone());
        if self.is_worker() {
            match caught(self.judge_pods(&pods, node, purpose, &mut survey, &mut recovery))? {
                // A deadline does not wait for a read.
                Err(_) if self.is_leaving() => (survey.kept, survey.to_detach) = Default::default(),
                judged => judged?,
            }
        } else {
            let left_to_worker = |pod: &&Pod| (pod.uid.clone(), Blocker::on(pod, Reason::ReplicaStarting));
            survey.kept = pods.iter().map(left_to_worker).collect();
        }
        survey.due_at = self.now + (self.now.duration_since(began_at) * 4).clamp(SURVEY_EVERY, LONGEST_PAUSE);
        self.cursor.scratch.drain.survey = survey;
        let before = std::mem::replace(&mut self.record.status.recovery, recovery);
        Ok(self.status().recovery.workloads.iter().any(|noted| !before.workloads.contains(noted)))
    }

    fn judge_pods(
        &mut self,
        pods: &[&Pod],
        node: &Node,
        purpose: Purpose,
        survey: &mut Survey,
        recovery: &mut Recovery,
    ) -> Flow {
        let protects = self.protects_workloads();
        let noted = recovery.workloads.iter().filter(|_| protects).map(|noted| noted.workload.clone());
        let workloads = pods.iter().filter_map(|pod| pod.workload()).chain(noted).collect();
        let all = self.read::<Vec<Pod>>(Need::PodsOf { workloads, in_a_hurry: self.is_leaving() })?;
        for watched in pods {
            let workload = watched.workload();
            let replicas = workload.as_ref().map(|workload| Replicas::of(workload, all));
            let pod = all.iter().find(|pod| pod.uid == watched.uid).unwrap_or(watched);
            let mut blocker = None;
            if self.starts_new_first(pod, purpose) && pod.is_serving() {
                blocker = self.await_successor(pod, node, replicas.as_ref(), &mut survey.to_detach)?;
            }
            if let Some((workload, replicas)) =
                workload.zip(replicas).filter(|_| protects && blocker.is_none())
            {
                blocker = self.keep_if_last(pod, &workload, &replicas)?;
            }
            survey.kept.extend(blocker.map(|blocker| (pod.uid.clone(), blocker)));
        }
        if protects { self.track_recovery(recovery, pods, all, node) } else { Ok(()) }
    }

    /// `None`: its kind has no scale, or an older role may not read it.
    pub(super) fn desired_replicas(&self, workload: &WorkloadRef) -> Flow<Option<u32>> {
        match caught(self.read::<Option<u32>>(Need::DesiredReplicas(workload.clone())))? {
            Err(error) if error.kind == ApiErrorKind::Refused => Ok(None),
            desired => Ok(*desired?),
        }
    }

    fn keep_if_last(
        &self,
        pod: &Pod,
        workload: &WorkloadRef,
        replicas: &Replicas<'_>,
    ) -> Flow<Option<Blocker>> {
        if !pod.is_serving() || self.is_outlasted(pod, replicas)? {
            return Ok(None);
        }
        let noted = self.status().recovery.workloads.iter().find(|noted| noted.workload == *workload);
        let known = noted.map_or(0, |noted| noted.ready).max(replicas.iter().count() as u32);
        if self.desired_replicas(workload)?.unwrap_or(known) < 2 {
            return Ok(None);
        }
        Ok(Some(match replicas.failure() {
            Some(why) => Blocker::on(pod, Reason::LastReadyPod).about(why),
            None => Blocker::on(pod, Reason::ReplicaStarting),
        }))
    }

    fn is_outlasted(&self, pod: &Pod, replicas: &Replicas<'_>) -> Flow<bool> {
        let is_newer = |other: &Pod| (other.created_at, &other.uid) > (pod.created_at, &pod.uid);
        let is_cordon_known = self
            .status()
            .drain
            .as_ref()
            .is_some_and(|drain| self.now >= drain.started_at + CORDON_KNOWN_AFTER);
        let (beside, mut elsewhere): (Vec<_>, Vec<_>) =
            replicas.serving().partition(|other| other.node == pod.node);
        // One that was not Ready when its eviction was sent may be by now, and is about to stop all the same.
        let is_doomed =
            |other: &Pod| self.seen.failed_evictions.get(&other.uid).is_some_and(|call| call.in_flight);
        if beside.into_iter().any(|other| is_newer(other) && self.must_move(other) && !is_doomed(other)) {
            return Ok(true);
        }
        let need = |other: &Pod| Need::NodeNamed(other.node.clone().unwrap_or_default());
        elsewhere.sort_by_key(|other| !self.reads.iter().any(|(asked, _)| *asked == need(other)));
        for other in elsewhere {
            let lasts = |node: &Node| {
                node.is_ready()
                    && !node.deleting
                    && (!node_changes::is_retiring(node) || (is_newer(other) && is_cordon_known))
            };
            if self.read::<Option<Node>>(need(other))?.as_ref().is_some_and(lasts) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
