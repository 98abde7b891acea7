//! The opt-in way past a PDB that pins a Deployment: one more replica for as long as the eviction takes.

use crate::{
    blocker::{Blocker, Reason},
    drain::{extra_replica_objection, second_copy_objection, sole_pdb},
    error::ApiErrorKind,
    objects::{Deployment, Node, ObjectName, Pod, Volume},
    record::EntryKind,
    retire::{Action, Call, DrainTerms, Flow, Need, Planner, caught},
};

impl Planner<'_> {
    /// Adds the replicas that are needed and removes those that have done their work. A failure here only leaves a
    /// pod held, so it does not stop the drain.
    pub(super) fn tend_extra_replicas(&mut self, node: &Node, terms: DrainTerms) -> Flow {
        if !self.is_worker() || self.seen.storage.is_err() {
            return Ok(());
        }
        let mut pods = self.waited_for(terms);
        pods.retain(|pod| !pod.is_terminating());
        let still_here: Vec<_> = pods.iter().filter_map(|pod| pod.deployment()).collect();
        let mut tended = caught(self.remove_extra_replicas(&still_here))?;
        if self.may_add_replicas() {
            let surroundings = self.seen.pods.surroundings(Some(node), &[], self.now);
            pods.retain(|pod| {
                surroundings
                    .obstacle(pod, None)
                    .is_some_and(|blocker| blocker.reason == Reason::PdbNeverAllows)
                    && self.cursor.scratch.drain.survey.needs_remedy(pod, terms)
            });
            for pod in pods {
                tended = tended.and(caught(self.add_extra_replica(pod))?);
            }
        }
        if let Some(error) = tended.err().filter(|error| error.kind == ApiErrorKind::Refused) {
            self.note(
                EntryKind::Warning,
                format!(
                    "an extra replica was refused: {error}. Fix: apply `offramp manifest --extra-replica`"
                ),
            );
        }
        Ok(())
    }

    fn may_add_replicas(&self) -> bool {
        self.seen.certain_rules().is_some_and(|rules| rules.remedies.extra_replica)
            && !self.seen.in_teardown(self.now)
    }

    pub(in crate::retire) fn tries_extra_replica(&self, blocker: &Blocker) -> bool {
        blocker.reason == Reason::PdbNeverAllows && blocker.is_of_deployment() && self.may_add_replicas()
    }

    /// Whether a remedy that is switched on could free this pod from someone else's drain.
    pub(super) fn has_remedy_for(&self, pod: &Pod) -> bool {
        let Some(remedies) =
            self.seen.certain_rules().map(|rules| &rules.remedies).filter(|it| it.assist_other_drains)
        else {
            return false;
        };
        let deployment = pod.deployment();
        let reason = self
            .seen
            .pods
            .surroundings(None, &[], self.now)
            .obstacle(pod, None)
            .map(|blocker| blocker.reason);
        !pod.is_terminating()
            && (deployment.as_ref().is_some_and(|name| self.status().extra_replicas.contains(name))
                || (remedies.extra_replica && deployment.is_some() && reason == Some(Reason::PdbNeverAllows))
                || (remedies.delete_unready_after.is_some() && !pod.ready && reason.is_some()))
    }

    fn add_extra_replica(&mut self, pod: &Pod) -> Flow {
        let Some((name, pdb)) = pod.deployment().zip(sole_pdb(pod, self.seen.pods.pdbs())) else {
            return Ok(());
        };
        let deployment = self.read::<Option<Deployment>>(Need::Deployment(name.clone()))?;
        let Some(deployment) = deployment else { return Ok(()) };
        if let Some(scaled_to) = self.scaled_to(deployment) {
            if deployment.replicas < scaled_to {
                let message = format!(
                    "something has taken the extra replica of Deployment {name} back, as Argo CD's self-heal does. \
                     Fix: use StartNewFirst for it, leave `replicas` out of Git, or list it under ignoreDifferences"
                );
                self.note(EntryKind::Warning, message);
            }
            return Ok(());
        }
        let volumes = self.read::<Vec<Volume>>(Need::Volumes(pod.lasting_claims().collect()))?;
        let is_autoscaled = *self.read::<bool>(Need::IsAutoscaled(name.clone()))?;
        let objection = second_copy_objection(pod, deployment.recreate, volumes);
        if let Some(objection) = objection.or(extra_replica_objection(deployment, pdb, is_autoscaled)) {
            self.note(EntryKind::Remedy, format!("no extra replica for Deployment {name}: {objection}"));
            return Ok(());
        }
        let replicas = deployment.replicas + 1;
        let call = Call::AddReplica {
            deployment: deployment.clone(),
            replicas,
            needs_backup: !self.status().is_involuntary(),
            note: format!("{}={replicas}", self.id()),
        };
        self.write_once(call, |status| status.add_extra_replicas([name]))?.check()
    }

    /// The replica count that this retirement set, by the annotation that it wrote with it.
    fn scaled_to(&self, deployment: &Deployment) -> Option<u32> {
        deployment
            .extra_replica_note
            .as_ref()?
            .strip_prefix(self.id().as_str())?
            .strip_prefix('=')?
            .parse()
            .ok()
    }

    /// Each is tried, and the first error is returned. Intake leaves them alone: a worker's scale-up may still be on
    /// its way, and would be taken for one that was never made.
    pub(super) fn remove_extra_replicas(&mut self, except: &[ObjectName]) -> Flow {
        if !self.is_worker() {
            return Ok(());
        }
        let mut result = Ok(());
        for name in self.status().extra_replicas.clone().iter().filter(|name| !except.contains(name)) {
            result = result.and(caught(self.remove_extra_replica(name))?);
        }
        Ok(result?)
    }

    /// A count that someone has set since is theirs, and stays.
    fn remove_extra_replica(&mut self, name: &ObjectName) -> Flow {
        let deployment = self.read::<Option<Deployment>>(Need::Deployment(name.clone()))?.as_ref();
        if let Some((deployment, scaled_to)) =
            deployment.and_then(|deployment| Some((deployment, self.scaled_to(deployment)?)))
        {
            let replicas = deployment.replicas - u32::from(deployment.replicas == scaled_to && scaled_to > 0);
            self.act(Action::RestoreReplicas { deployment: Box::new(deployment.clone()), replicas })?;
            self.note(EntryKind::Undone, format!("took back the extra replica of Deployment {name}"));
        }
        self.record.status.extra_replicas.retain(|other| other != name);
        Ok(())
    }
}
