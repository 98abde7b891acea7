//! Volumes that exist only on this machine. A voluntary retirement backs out for them, and any other names them.

use std::collections::BTreeSet;

use crate::{
    error::{Api, ApiError},
    kubernetes::{Host, Node, ObjectName, Pod, Volume},
    policy::LocalVolumes,
    record::{EntryKind, Outcome, Status, blocker::Blocker},
    retire::{
        causes,
        observation::Observation,
        planner::{Flow, Planner, caught},
        requests::{GetVolumes, ListNodes, ListPinnedVolumes, ListPodsOn, TimeLimit},
    },
    seconds,
    text::{count, some_of},
};

/// Returns the claims whose volume exists only on this machine: of those in `among`, or else of all bound ones.
fn local_claims(
    planner: &Planner<'_>,
    pods: &[&Pod],
    among: Option<Vec<ObjectName>>,
    limit: Option<TimeLimit>,
) -> Flow<Vec<ObjectName>> {
    let (node, drain, is_of_all) =
        (planner.seen.known_node(), planner.status().drain.as_ref(), among.is_none());
    let claims_of = |pod: &Pod| Vec::from_iter(pod.claim_names().filter(|_| !pod.belongs_to_node()));
    let mut host =
        Host { node, names: planner.id().usual_node_names(planner.seen.instance()), ..Host::default() };
    // With a limit, the drain is in a hurry.
    let seeks_earlier_nodes =
        is_of_all && (limit.is_none() || node.is_none_or(|it| !host.names.contains(&it.name)));
    host.names.extend(planner.status().node.clone());
    host.claims.extend(
        pods.iter().flat_map(|pod| claims_of(pod)).chain(drain.iter().flat_map(|it| it.claims.clone())),
    );
    let mut ephemeral = drain.map(|it| it.ephemeral_claims.clone()).unwrap_or_default();
    let mut volumes = match among {
        Some(claims) => planner.ask_within(limit, GetVolumes { claims })?.clone(),
        None => planner.ask_within(limit, ListPinnedVolumes)?.to_vec(),
    };
    let may_be_here = |volume: &Volume| volume.follows_its_pod() || volume.is_pinned_to(&host);
    if let Some(node) = node.filter(|_| is_of_all && volumes.iter().any(may_be_here)) {
        let pods = planner.ask_within(limit, ListPodsOn { nodes: vec![node.name.clone()] })?;
        host.claims.extend(pods.iter().flat_map(claims_of));
        ephemeral.extend(pods.iter().flat_map(Pod::ephemeral_claim_names));
    }
    volumes.retain(|volume| !ephemeral.contains(&volume.claim));
    let pinned: Vec<_> = volumes.iter().filter(|volume| volume.is_pinned_to(&host)).collect();
    let may_be_shared = pinned.iter().any(|volume| volume.may_be_shared_with(&host));
    let needs_nodes = may_be_shared || (seeks_earlier_nodes && !volumes.is_empty());
    let nodes: &[Node] =
        match needs_nodes.then(|| caught(planner.ask_within(limit, ListNodes))).transpose()? {
            Some(Ok(nodes)) => nodes,
            Some(Err(error)) if may_be_shared || pinned.is_empty() => return Err(error.into()),
            // The list could only add to claims that are known to be local already.
            Some(Err(_)) | None => &[],
        };
    host.add_names_of(planner.id(), nodes);
    Ok(host.local_claims(&volumes, nodes))
}

/// Returns the directories of the node that these pods write to, or that those which have left did.
fn host_paths(status: &Status, pods: &[&Pod]) -> BTreeSet<ObjectName> {
    let of_evicted = status.drain.iter().flat_map(|drain| drain.host_paths.iter().cloned());
    pods.iter().flat_map(|pod| pod.data_on_node()).chain(of_evicted).collect()
}

/// Gives up if pods keep data on the node. A sweep sees no pod's volumes, and would readmit it at once if cancelled.
fn give_up_for_host_paths(planner: &mut Planner<'_>, pods: &[&Pod]) -> Flow {
    let blocker = Blocker::by_local_volumes(&Vec::from_iter(host_paths(planner.status(), pods)));
    blocker
        .filter(|_| holds_for_local_volumes(planner.seen, planner.status()))
        .map_or(Ok(()), |it| planner.give_up(&it.to_string()))
}

/// Checks for data in host paths before a replacement is launched.
pub(super) fn check_host_paths(planner: &mut Planner<'_>, node: &Node) -> Flow {
    let status = planner.status();
    if status.drain.is_some()
        || status.surge.is_some()
        || !holds_for_local_volumes(planner.seen, planner.status())
    {
        return Ok(());
    }
    give_up_for_host_paths(planner, &Vec::from_iter(planner.pods_on(node)?))
}

fn holds_for_local_volumes(seen: &Observation, status: &Status) -> bool {
    !causes::is_leaving(seen, status) && seen.limits().drain.local_volumes == LocalVolumes::Hold
}

/// Backs out if the node has local volumes. It runs just before a cordon and before a termination.
pub(super) fn back_out_for_local_volumes(planner: &mut Planner<'_>) -> Flow {
    if !holds_for_local_volumes(planner.seen, planner.status()) {
        return Ok(());
    }
    give_up_for_host_paths(planner, &Vec::from_iter(planner.seen.pods.iter()))?;
    let claims = local_claims(planner, &[], None, None)?;
    planner.record.status.drain.iter_mut().for_each(|drain| drain.local_volumes = Some(claims.clone()));
    back_out_for(planner, &claims)
}

/// Backs out if pods that are about to be evicted have local volumes. Each claim is looked up once in a reconcile.
pub(super) fn back_out_for_claims_of(planner: &mut Planner<'_>, pods: &[&Pod]) -> Flow {
    give_up_for_host_paths(planner, pods)?;
    let claims: BTreeSet<_> = pods.iter().flat_map(|pod| pod.lasting_claims()).collect();
    let unseen: Vec<_> = claims.difference(&planner.cursor.drain.movable_claims).cloned().collect();
    if unseen.is_empty() || !holds_for_local_volumes(planner.seen, planner.status()) {
        return Ok(());
    }
    back_out_for(planner, &local_claims(planner, pods, Some(unseen.clone()), None)?)?;
    planner.cursor.drain.movable_claims.extend(unseen);
    Ok(())
}

/// Backs out if there are any claims. The causes go back to the queue, where they take no place in the budget.
fn back_out_for(planner: &mut Planner<'_>, claims: &[ObjectName]) -> Flow {
    match Blocker::by_local_volumes(claims) {
        // A repair that starts with a lesser action would be admitted again at once.
        Some(blocker) if planner.status().repair_step.is_some() => planner.give_up(&blocker.to_string()),
        Some(blocker) => planner.conclude(Outcome::Cancelled, &blocker.to_string()),
        None => Ok(()),
    }
}

/// Records the data that is lost with the machine. If that cannot be read, a later reconcile tries again.
pub(super) fn note_local_volumes(planner: &mut Planner<'_>, pods: &[&Pod]) -> Flow<Result<(), ApiError>> {
    let is_unread = planner.status().drain.as_ref().is_none_or(|drain| drain.local_volumes.is_none());
    if !is_unread || holds_for_local_volumes(planner.seen, planner.status()) {
        return Ok(Ok(()));
    }
    Ok(caught(local_claims(planner, pods, None, Some(TimeLimit { api: Api::Cluster, time: seconds(3) })))?
        .map(|claims| {
            let claims = Vec::from_iter(claims.into_iter().chain(host_paths(planner.status(), pods)));
            // A volume may be tied to the name of an earlier Node, which only EC2 can tell.
            if claims.is_empty() && planner.seen.account().instance.is_err() {
                return;
            }
            if !claims.is_empty() {
                // The Node may have gone before any drain began.
                planner.record.status.ensure_drain(planner.now);
                let (volumes, names) = (count(claims.len(), "local volume"), some_of(&claims));
                let is_wanted = planner.seen.limits().drain.local_volumes == LocalVolumes::Hold;
                let can_be_saved = is_wanted && planner.seen.is_up() == Some(true);
                let fix = if can_be_saved { ". Fix: copy what you need while the instance runs" } else { "" };
                let kind = if names.contains(':') { "" } else { "claim " };
                planner.note(
                    EntryKind::Warning,
                    format!("the data of {volumes} will be lost with the instance: {kind}{names}{fix}"),
                );
            }
            planner
                .record
                .status
                .drain
                .iter_mut()
                .for_each(|drain| drain.local_volumes = Some(claims.clone()));
        }))
}
