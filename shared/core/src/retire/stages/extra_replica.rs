//! The opt-in way past a PDB that pins a Deployment: one more replica for as long as the eviction takes.

use jiff::Timestamp;

use super::pods;
use crate::{
    drain::{Verdict, extra_replica_objection, second_copy_objection, sole_pdb},
    error::ApiErrorKind,
    kubernetes::{Deployment, Node, ObjectName, Pod},
    record::{
        EntryKind,
        blocker::{Blocker, Reason},
    },
    retire::{
        calls::Call,
        observation::Observation,
        planner::{Flow, Planner, caught},
        requests::{FindAutoscaler, GetDeployment, GetVolumes, RestoreReplicas},
        terms::Terms,
    },
};

/// Adds the replicas that are needed and removes those that have done their work. A failure here only leaves a
/// pod held, so it does not stop the drain.
pub(super) fn tend_extra_replicas(planner: &mut Planner<'_>, node: &Node, terms: Terms) -> Flow {
    if !terms.changes_capacity || planner.seen.storage.is_err() {
        return Ok(());
    }
    let mut pods = pods::waited_for(planner, terms);
    pods.retain(|pod| !pod.is_terminating());
    let still_here: Vec<_> = pods.iter().filter_map(|pod| pod.deployment()).collect();
    let mut tended = caught(remove_extra_replicas(planner, &still_here, terms))?;
    if may_add_replicas(planner.seen, planner.now) {
        let surroundings = planner.seen.pods.surroundings(Some(node), &[], planner.now);
        // A pod with any other verdict gets a successor, which opens its PDB.
        let verdicts = &planner.cursor.drain.survey.verdicts;
        pods.retain(|pod| {
            surroundings.obstacle(pod, None).is_some_and(|blocker| blocker.reason == Reason::PdbNeverAllows)
                && verdicts.get(&pod.uid).map_or(terms.assists(), |it| matches!(it, Verdict::Paced { .. }))
        });
        for pod in pods {
            tended = tended.and(caught(add_extra_replica(planner, pod, terms))?);
        }
    }
    if let Some(error) = tended.err().filter(|error| error.kind == ApiErrorKind::Refused) {
        planner.note(
            EntryKind::Warning,
            format!("an extra replica was refused: {error}. Fix: apply `offramp manifest --extra-replica`"),
        );
    }
    Ok(())
}

fn may_add_replicas(seen: &Observation, now: Timestamp) -> bool {
    seen.certain_rules().is_some_and(|rules| rules.remedies.extra_replica) && !seen.in_teardown(now)
}

pub(in crate::retire) fn tries_extra_replica(seen: &Observation, now: Timestamp, blocker: &Blocker) -> bool {
    blocker.reason == Reason::PdbNeverAllows && blocker.is_of_deployment() && may_add_replicas(seen, now)
}

fn add_extra_replica(planner: &mut Planner<'_>, pod: &Pod, terms: Terms) -> Flow {
    let Some((name, pdb)) = pod.deployment().zip(sole_pdb(pod, planner.seen.pods.pdbs())) else {
        return Ok(());
    };
    let deployment = planner.ask(GetDeployment { name: name.clone() })?;
    let Some(deployment) = deployment else { return Ok(()) };
    if let Some(scaled_to) = scaled_to(planner, deployment) {
        if deployment.replicas < scaled_to {
            let message = format!(
                "something has taken the extra replica of Deployment {name} back, as Argo CD's self-heal does. \
                     Fix: use StartNewFirst for it, leave `replicas` out of Git, or list it under ignoreDifferences"
            );
            planner.note(EntryKind::Warning, message);
        }
        return Ok(());
    }
    let volumes = planner.ask(GetVolumes { claims: pod.lasting_claims().collect() })?;
    let is_autoscaled = *planner.ask(FindAutoscaler { deployment: name.clone() })?;
    let objection = second_copy_objection(pod, deployment.recreate, volumes);
    if let Some(objection) = objection.or(extra_replica_objection(deployment, pdb, is_autoscaled)) {
        planner.note(EntryKind::Remedy, format!("no extra replica for Deployment {name}: {objection}"));
        return Ok(());
    }
    let replicas = deployment.replicas + 1;
    let call = Call::AddReplica {
        deployment: deployment.clone(),
        replicas,
        needs_backup: terms.is_voluntary,
        note: format!("{}={replicas}", planner.id()),
    };
    planner.write_once(call, |status| status.add_extra_replicas([name]))?.check()
}

/// Returns the replica count that this retirement set, from the annotation that it wrote with it.
fn scaled_to(planner: &Planner<'_>, deployment: &Deployment) -> Option<u32> {
    deployment
        .extra_replica_note
        .as_ref()?
        .strip_prefix(planner.id().as_str())?
        .strip_prefix('=')?
        .parse()
        .ok()
}

/// Tries to remove each extra replica, and returns the first error. Intake leaves them alone: a worker's scale-up may
/// still be in flight, and would be taken for one that was never made.
pub(super) fn remove_extra_replicas(planner: &mut Planner<'_>, except: &[ObjectName], terms: Terms) -> Flow {
    if !terms.changes_capacity {
        return Ok(());
    }
    let mut result = Ok(());
    for name in planner.status().extra_replicas.clone().iter().filter(|name| !except.contains(name)) {
        result = result.and(caught(remove_extra_replica(planner, name))?);
    }
    Ok(result?)
}

/// Takes back one extra replica. A count that someone else has set since stays.
fn remove_extra_replica(planner: &mut Planner<'_>, name: &ObjectName) -> Flow {
    let deployment = planner.ask(GetDeployment { name: name.clone() })?.as_ref();
    if let Some((deployment, scaled_to)) =
        deployment.and_then(|deployment| Some((deployment, scaled_to(planner, deployment)?)))
    {
        let replicas = deployment.replicas - u32::from(deployment.replicas == scaled_to && scaled_to > 0);
        planner.act(RestoreReplicas { deployment: deployment.clone(), replicas })?;
        planner.note(EntryKind::Undone, format!("took back the extra replica of Deployment {name}"));
    }
    planner.record.status.extra_replicas.retain(|other| other != name);
    Ok(())
}
