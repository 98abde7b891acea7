//! Has a Deployment's new pod Ready before the old one stops.
//!
//! Without its hash label a pod is no longer its ReplicaSet's, which starts another. It still serves, and no count
//! changes that an autoscaler or a GitOps tool would set back.

use super::Purpose;
use crate::{
    blocker::{Blocker, Reason},
    error::{ApiError, ApiErrorKind},
    node_changes::NodeChange,
    objects::{Deployment, Detached, Node, Pod, Volume},
    policy::PodAction,
    record::EntryKind,
    replicas::{Replicas, second_copy_objection},
    retire::{Action, Flow, Need, NodePatch, Planner, caught},
};

fn refused(pod: &Pod, error: &ApiError) -> Blocker {
    Blocker::on(pod, Reason::StartNewFirstRefused).about(&error.message)
}

impl Planner<'_> {
    /// Its rule says so, and there is time.
    pub(super) fn starts_new_first(&self, pod: &Pod, purpose: Purpose) -> bool {
        self.action_for(pod) == PodAction::StartNewFirst
            && self.eviction_planner(&[], purpose, |it| it.waits_end_at(pod).is_none_or(|at| self.now < at))
    }

    /// `None`: the pod may go, because its successor is Ready or it can have none.
    pub(super) fn await_successor(
        &mut self,
        pod: &Pod,
        node: &Node,
        replicas: Option<&Replicas<'_>>,
        to_detach: &mut Vec<(Pod, Detached)>,
    ) -> Flow<Option<Blocker>> {
        let drain = self.status().drain.as_ref();
        let has_come_back =
            |pod: &Pod| pod.node.as_ref() == Some(&node.name) && drain.is_some_and(|it| it.is_latecomer(pod));
        if let Some(((detached, workload), replicas)) =
            pod.detached.as_ref().zip(pod.workload()).zip(replicas)
        {
            let wanted = detached.ready_before.min(self.desired_replicas(&workload)?.unwrap_or(u32::MAX));
            let starting = Blocker::on(pod, Reason::ReplicaStarting);
            return Ok(match replicas.failure() {
                _ if replicas.ready().filter(|new| !has_come_back(new)).count() as u32 >= wanted => None,
                Some(why) => Some(Blocker::on(pod, Reason::LastReadyPod).about(why)),
                None => Some(starting),
            });
        }
        // Its successor would land here too.
        if has_come_back(pod) || !self.seen.known_node().is_some_and(|node| node.unschedulable) {
            return Ok(None);
        }
        let deployment = match pod.deployment() {
            Some(name) => caught(self.read::<Option<Deployment>>(Need::Deployment(name)))?,
            None => Ok(&None),
        };
        let deployment = match deployment {
            Err(error) if error.kind == ApiErrorKind::Refused => return Ok(self.keep_refused(pod, &error)),
            deployment => deployment?.as_ref(),
        };
        let volumes = self.read::<Vec<Volume>>(Need::Volumes(pod.claim_names().collect()))?;
        if let Some(objection) = second_copy_objection(pod, deployment, volumes) {
            let owner = pod
                .owner
                .as_ref()
                .map_or(format!("pod {}", pod.name), |it| format!("{it} in {}", pod.name.namespace));
            self.note(
                EntryKind::Warning,
                format!("StartNewFirst is refused for {owner}, and a plain eviction follows: {objection}"),
            );
            return Ok(None);
        }
        let Some((deployment, hash)) = deployment.zip(pod.labels.get(Detached::HASH_LABEL)) else {
            return Ok(None);
        };
        to_detach.push((
            pod.clone(),
            Detached {
                deployment: deployment.name.name.clone(),
                hash: hash.clone(),
                replica_set_uid: pod.controller_uid.clone(),
                ready_before: replicas.map_or(1, |replicas| replicas.serving().count() as u32),
            },
        ));
        Ok(Some(Blocker::on(pod, Reason::ReplicaStarting)))
    }

    /// An involuntary drain says so and evicts.
    fn keep_refused(&mut self, pod: &Pod, error: &ApiError) -> Option<Blocker> {
        if self.is_leaving() {
            self.note(EntryKind::Warning, refused(pod, error).to_string());
        }
        (!self.is_leaving()).then(|| refused(pod, error))
    }

    /// The pods whose turn has come, but for their successors.
    pub(super) fn pods_to_detach(&self, purpose: Purpose) -> Vec<(Pod, Detached)> {
        let (mut wanted, kept) = (self.cursor.scratch.drain.survey.to_detach.clone(), &Default::default());
        if !wanted.is_empty() {
            self.eviction_planner(&self.waited_for(purpose), purpose, |planner| {
                let planner = crate::drain::EvictionPlanner { kept, ..planner };
                wanted.retain(|(pod, _)| planner.due().any(|due| due.uid == pod.uid));
            });
        }
        wanted
    }

    /// The node is annotated first, so that a sweep finds the pods whatever crashes or is deleted.
    pub(super) fn detach_pods(&mut self, pods: &[(Pod, Detached)]) -> Flow {
        let protected = caught(self.patch_own_node(NodePatch::adding([NodeChange::DetachedPods])))?;
        let mut results = Vec::new();
        for (pod, detached) in pods {
            results.push(match &protected {
                Ok(()) => caught(self.act(Action::DetachPod(Box::new(pod.clone()), detached.clone())))?,
                Err(error) => Err(error.clone()),
            });
        }
        for ((pod, _), result) in pods.iter().zip(results) {
            match result {
                Ok(()) => {
                    self.record.status.drain.iter_mut().for_each(|drain| drain.advance(self.now));
                    self.note(EntryKind::Remedy, format!("starting a new pod before {} stops", pod.name));
                }
                Err(error) if error.kind == ApiErrorKind::Refused => {
                    let blocker = self.keep_refused(pod, &error);
                    let kept = &mut self.cursor.scratch.drain.survey.kept;
                    kept.remove(&pod.uid);
                    kept.extend(blocker.map(|blocker| (pod.uid.clone(), blocker)));
                }
                // The next survey shows whether it took effect.
                Err(_) => {}
            }
        }
        Ok(())
    }
}
