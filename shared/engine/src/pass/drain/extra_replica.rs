//! The opt-in way past a PDB that pins a Deployment: one more replica for as long as the eviction takes.

use offramp_core::{
    blocker::{Blocker, Reason},
    drain::{extra_replica_objection, sole_pdb},
    objects::{Node, ObjectName, Pod},
    record::EntryKind,
};

use super::{Pace, Pass, Purpose, View};
use crate::{ApiErrorKind, Result};

pub(super) fn deployment_of(pod: &Pod) -> Option<ObjectName> {
    let owner = pod.owner.as_ref().filter(|owner| owner.kind == "Deployment")?;
    Some(ObjectName::new(&pod.name.namespace, &owner.name))
}

impl Pass<'_> {
    /// Adds the replicas that are needed and takes back those that have done their work. A failure here only
    /// leaves a pod held, so it does not stop the drain.
    pub(super) async fn tend_extra_replicas(
        &mut self,
        view: &View,
        node: &Node,
        purpose: Purpose,
    ) -> Result<()> {
        if self.pace == Pace::Hurried || self.records.is_err() {
            return Ok(());
        }
        let mut pods = self.waited_for(view, purpose);
        pods.retain(|pod| !pod.is_terminating());
        let still_here: Vec<_> = pods.iter().filter_map(|pod| deployment_of(pod)).collect();
        let mut tended = self.return_extra_replicas(&still_here).await;
        if self.may_add_replicas() {
            let surroundings = view.surroundings(Some(node), &[], self.now());
            pods.retain(|pod| {
                surroundings
                    .obstacle(pod, None)
                    .is_some_and(|blocker| blocker.reason == Reason::PdbNeverAllows)
            });
            for pod in pods {
                tended = tended.and(self.add_extra_replica(pod, view).await);
            }
        }
        match tended {
            Err(fault) if fault.kind == ApiErrorKind::Refused => {
                let fix = "apply `offramp manifest --extra-replica`";
                self.note(EntryKind::Warning, format!("an extra replica was refused: {fault}. Fix: {fix}"));
            }
            Err(fault) => tracing::warn!(%fault, "could not change a Deployment's replicas"),
            Ok(()) => {}
        }
        Ok(())
    }

    fn may_add_replicas(&self) -> bool {
        self.certain_rules().is_some_and(|rules| rules.remedies.extra_replica) && !self.in_teardown()
    }

    /// The first pass leaves the remedy to the worker, and must not call for a person before that has tried it.
    pub(super) fn extra_replica_is_untried(&self, blocker: &Blocker) -> bool {
        self.pace == Pace::Hurried
            && blocker.reason == Reason::PdbNeverAllows
            && blocker.is_of_deployment()
            && self.may_add_replicas()
    }

    async fn add_extra_replica(&mut self, pod: &Pod, view: &View) -> Result<()> {
        let cluster = self.engine.cluster.clone();
        let Some((name, pdb)) = deployment_of(pod).zip(sole_pdb(pod, view.pdbs())) else { return Ok(()) };
        let Some(deployment) = cluster.deployment(&name).await? else { return Ok(()) };
        if self.raised_to(deployment.extra_replica_note.as_deref()).is_some() {
            return Ok(());
        }
        let volumes = cluster.volumes(&pod.claim_names().collect::<Vec<_>>()).await?;
        if let Some(objection) = extra_replica_objection(&deployment, pdb, &volumes) {
            self.note(EntryKind::Remedy, format!("no extra replica for Deployment {name}: {objection}"));
            return Ok(());
        }
        if !self.status().extra_replicas.contains(&name) {
            self.status_mut().extra_replicas.push(name.clone());
        }
        self.confirm().await?;
        // A forced drain does not wait for the Lease.
        let backed_up = self.engine.back_up(&self.record).await;
        if !self.status().is_involuntary() {
            backed_up?;
        }
        let replicas = deployment.replicas + 1;
        cluster.scale_deployment(&deployment, replicas, Some(&format!("{}={replicas}", self.id()))).await?;
        self.note(
            EntryKind::Remedy,
            format!("gave Deployment {name} an extra replica, so that its PDB lets a pod go"),
        );
        let now = self.now();
        self.status_mut().drain.iter_mut().for_each(|drain| drain.advance(now));
        Ok(())
    }

    /// The replica count that this retirement set, by the note that it wrote with it.
    fn raised_to(&self, extra_replica_note: Option<&str>) -> Option<u32> {
        extra_replica_note?.strip_prefix(self.id().as_str())?.strip_prefix('=')?.parse().ok()
    }

    /// A count that someone has set since is theirs, and stays.
    pub(in crate::pass) async fn return_extra_replicas(&mut self, except: &[ObjectName]) -> Result<()> {
        let cluster = self.engine.cluster.clone();
        let mut first_fault = None;
        for name in self.status().extra_replicas.clone().into_iter().filter(|name| !except.contains(name)) {
            let returned = async {
                let Some(deployment) = cluster.deployment(&name).await? else { return Ok(false) };
                let Some(raised_to) = self.raised_to(deployment.extra_replica_note.as_deref()) else {
                    return Ok(false);
                };
                let replicas =
                    deployment.replicas - u32::from(deployment.replicas == raised_to && raised_to > 0);
                cluster.scale_deployment(&deployment, replicas, None).await.map(|()| true)
            };
            match returned.await {
                Ok(true) => {
                    self.note(EntryKind::Undone, format!("took back the extra replica of Deployment {name}"))
                }
                Ok(false) => {}
                Err(fault) => {
                    first_fault.get_or_insert(fault);
                    continue;
                }
            }
            self.status_mut().extra_replicas.retain(|other| *other != name);
        }
        first_fault.map_or(Ok(()), Err)
    }
}
