//! Has a Deployment's new pod serving before the old one stops.
//!
//! Without its hash label a pod is no longer its ReplicaSet's, which starts another. It still serves, and no count
//! changes that an autoscaler or a GitOps tool would set back.

use std::sync::Arc;

use jiff::SignedDuration;

use super::survey::Workload;
use crate::{
    blocker::{Blocker, Reason},
    drain::Candidate,
    error::{ApiError, ApiErrorKind},
    node_changes::NodeChange,
    objects::{Detached, Node, OwnerSpec, Pod, PodIndex},
    policy::PodAction,
    record::EntryKind,
    retire::{Action, DrainTerms, Flow, Need, NodePatch, Planner, caught},
    room, seconds,
};

/// A ReplicaSet has made its pod by then, and the scheduler has tried it more than once.
const SUCCESSOR_SHOWS_WITHIN: SignedDuration = seconds(30);

impl Planner<'_> {
    /// Whether to take this pod from its ReplicaSet, or to put it back. `ready_before` is set if its successor is due.
    pub(super) fn detachment(
        &mut self,
        &Candidate { pod, verdict, .. }: &Candidate<'_>,
        workload: &Workload<'_>,
        ready_before: Option<u32>,
    ) -> Flow<Option<(Pod, Option<Detached>)>> {
        let objection = verdict.stops_first();
        if let Some(why) =
            objection.filter(|_| self.action_for(pod) == PodAction::StartNewFirst && !self.moves_plainly(pod))
        {
            self.note_plain_move(pod, why);
        }
        if !self.is_worker() {
            return Ok(None);
        }
        if pod.detached.is_some() {
            let why = objection.map(str::to_owned).or_else(|| self.why_no_successor(pod, workload));
            return Ok(why.map(|why| self.move_plainly(pod, &why)).map(|()| (pod.clone(), None)));
        }
        let (Some(ready_before), Some(deployment)) = (ready_before, pod.deployment()) else {
            return Ok(None);
        };
        let why = match pod.labels.get(Detached::HASH_LABEL) {
            None => "it has no label pod-template-hash",
            Some(_) if !self.seen.known_node().is_some_and(|node| node.unschedulable) => {
                // The next reconcile tries the cordon again, and the deadline ends that wait.
                let error = self.cursor.scratch.drain.cordon_error.as_ref();
                if error.is_some_and(|error| error.kind != ApiErrorKind::Refused) {
                    return Ok(None);
                }
                "the node is not cordoned"
            }
            Some(_) if self.successors_land_here(pod) => "its pods come back to the cordoned node",
            Some(_) if self.is_in_its_successors_way(pod)? => {
                "its anti-affinity leaves no place for a second pod"
            }
            Some(hash) => {
                let (hash, replica_set_uid) = (hash.clone(), pod.controller_uid.clone());
                return Ok(Some((
                    pod.clone(),
                    Some(Detached { deployment: deployment.name, hash, replica_set_uid, ready_before }),
                )));
            }
        };
        self.move_plainly(pod, why);
        Ok(None)
    }

    pub(super) fn lacks_role_for_its_rule(&self, pod: &Pod, owner: &OwnerSpec) -> bool {
        self.action_for(pod) == PodAction::StartNewFirst
            && pod.deployment().is_some()
            && owner.strategy.is_none()
    }

    fn is_in_its_successors_way(&self, pod: &Pod) -> Flow<bool> {
        if !room::may_crowd_out_its_successor(pod) {
            return Ok(false);
        }
        let pods = self.read::<Vec<Pod>>(Need::PodsIn([pod.name.namespace.clone()].into()))?;
        Ok(room::crowds_out_its_successor(pod, &PodIndex::of(pods), self.read::<Vec<Node>>(Need::Nodes)?))
    }

    /// Why a successor cannot come while this pod is there. One that only lacks a node may yet get one.
    fn why_no_successor(
        &self,
        pod: &Pod,
        Workload { owner, replicas, size, .. }: &Workload<'_>,
    ) -> Option<String> {
        let is_overdue = |since| self.now >= since + SUCCESSOR_SHOWS_WITHIN;
        if (replicas.attached().count() as u32) < *size.min(&pod.detached.as_ref()?.ready_before) {
            let has_waited = self.status().drain.as_ref().is_some_and(|drain| is_overdue(drain.progress_at));
            return owner
                .creation_failure
                .clone()
                .or(has_waited.then(|| "its ReplicaSet makes no further pod".into()));
        }
        let is_in_the_way = room::may_crowd_out_its_successor(pod)
            || (!self.is_leaving() && self.goes_before_its_replacement());
        let mut homeless =
            replicas.attached().filter(|new| new.unschedulable.is_some() && is_overdue(new.created_at));
        homeless.next().filter(|_| is_in_the_way)?.trouble()
    }

    fn moves_plainly(&self, pod: &Pod) -> bool {
        let drain = self.status().drain.as_ref();
        drain.zip(pod.deployment()).is_some_and(|(drain, name)| drain.without_overlap.contains(&name))
    }

    fn move_plainly(&mut self, pod: &Pod, why: &str) {
        if !self.moves_plainly(pod) {
            self.note_plain_move(pod, why);
            self.record.status.ensure_drain(self.now).without_overlap.extend(pod.deployment());
        }
    }

    fn note_plain_move(&mut self, pod: &Pod, why: &str) {
        let owner = pod.controller().map_or(format!("pod {}", pod.name), |owner| owner.to_string());
        self.note(
            EntryKind::Warning,
            format!("no new pod can start first for {owner}, so a plain eviction follows: {why}"),
        );
    }

    /// The node is annotated first, so that a sweep finds the pods whatever crashes or is deleted.
    pub(super) fn detach_pods(&mut self, terms: DrainTerms) -> Flow {
        let survey = self.cursor.scratch.drain.survey.clone();
        let marked = caught(self.patch_own_node(NodePatch::adding([NodeChange::DetachedPods])))?;
        let mut results = Vec::new();
        for (pod, detached) in &survey.detachments {
            results.push(match &marked {
                Ok(()) => caught(self.act(Action::SetDetached(Box::new(pod.clone()), detached.clone())))?,
                Err(error) => Err(error.clone()),
            });
        }
        for ((pod, _), result) in
            survey.detachments.iter().zip(results).filter(|((_, detached), _)| detached.is_some())
        {
            match result {
                Ok(()) => {
                    self.record.status.drain.iter_mut().for_each(|drain| drain.advance(self.now));
                    self.note(EntryKind::Remedy, format!("starting a new pod before {} stops", pod.name));
                }
                Err(error) if error.kind == ApiErrorKind::Refused => self.after_refusal(pod, &error, terms),
                // The next survey shows whether it took effect.
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Whoever has asked for a successor by name would rather have the node stay.
    fn after_refusal(&mut self, pod: &Pod, error: &ApiError, terms: DrainTerms) {
        let refused = Blocker::on(pod, Reason::StartNewFirstRefused).about(&error.message);
        if terms.may_back_out && self.action_for(pod) == PodAction::StartNewFirst {
            Arc::make_mut(&mut self.cursor.scratch.drain.survey).kept.insert(pod.uid.clone(), refused);
        } else {
            self.move_plainly(pod, &refused.to_string());
        }
    }

    /// A pod that stays is its ReplicaSet's again at once. What fails here is left to the next sweep.
    pub(super) fn put_pods_back(&self) -> Flow {
        let Some(node) = self.node_at_start()?.filter(|node| NodeChange::DetachedPods.is_ours_on(node))
        else {
            return Ok(());
        };
        let mut detached =
            self.pods_on(node)?.iter().filter(|pod| pod.detached.is_some() && !pod.is_terminating());
        detached.try_for_each(|pod| self.act(Action::SetDetached(Box::new(pod.clone()), None)))
    }
}
