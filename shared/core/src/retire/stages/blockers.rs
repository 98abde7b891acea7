//! Why each pod is still on the node.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{extra_replica, pods};
use crate::{
    kubernetes::{Node, Pod},
    record::{
        Status,
        blocker::{Blocker, Reason, Step},
        events,
    },
    retire::{
        causes, limits,
        planner::{Flow, Planner, caught},
        requests::ListPodsIn,
        terms::Terms,
    },
    seconds,
};

/// The most blockers that get an Event at once, which is as many as the record keeps.
const EVENTS_AT_ONCE: usize = 20;

/// Records why each pod is still on the node. The PDBs' other pods are read only if `is_thorough`.
pub(super) fn set_pod_blockers(
    planner: &mut Planner<'_>,
    node: &Node,
    terms: Terms,
    is_thorough: bool,
) -> Flow {
    let (status, now, pods) = (planner.status(), planner.now, pods::waited_for(planner, terms));
    let is_stalled = status.drain.as_ref().is_some_and(|drain| now > drain.progress_at + seconds(5));
    let peers = if is_thorough && is_stalled { read_peers(planner, &pods)? } else { None };
    let surroundings = planner.seen.pods.surroundings(Some(node), peers.unwrap_or_default(), now);
    let mut blockers =
        pods::eviction_planner(planner, &pods, terms, |planner| planner.blockers(&surroundings));
    // A pod that is stopping has a limit of its own, but a stream of them has none.
    let is_completing = blockers.iter().any(|blocker| blocker.reason == Reason::PodCompleting);
    let gives_up_at = limits::gives_up_at(planner.seen, planner.status())
        .filter(|_| !causes::is_leaving(planner.seen, planner.status()) && !is_completing);
    let overdue_drain = status.drain.as_ref().filter(|_| gives_up_at.is_some_and(|at| now >= at));
    for pod in pods.iter().filter(|pod| overdue_drain.is_some_and(|drain| drain.is_latecomer(pod))) {
        blockers.retain(|blocker| blocker.pod.as_ref() != Some(&pod.name));
        blockers.push(Blocker::on(pod, Reason::PodsKeepReturning));
    }
    let limit = drain_limit(planner, node, gives_up_at, terms);
    for blocker in &mut blockers {
        let before = status.blockers.iter().find(|before| before.pod == blocker.pod);
        let needed_peers = |before: &&Blocker| {
            matches!(before.reason, Reason::PdbHeldByUnreadyPods | Reason::ReplacementUnschedulable)
                || (before.reason == Reason::PdbNeverAllows && before.pdbs == blocker.pdbs)
        };
        if let Some(before) = before
            .filter(needed_peers)
            .filter(|_| peers.is_none() && blocker.reason == Reason::PdbProgressing)
        {
            (blocker.reason, blocker.detail) = (before.reason, before.detail.clone());
        }
        // Only its peers can tell whether a pod has a role that its operator can move.
        let has_role = |pod: &&Pod| {
            blocker.pod.as_ref() == Some(&pod.name)
                && planner.seen.pods.pdbs().iter().any(|pdb| pdb.covers(pod) && pdb.pins_a_role(pod))
        };
        if peers.is_none()
            && blocker.reason == Reason::PdbNeverAllows
            && may_await_operator(planner.status(), planner.now)
            && pods.iter().any(has_role)
        {
            (blocker.reason, blocker.detail) = before
                .map_or((Reason::PdbProgressing, None), |before| (before.reason, before.detail.clone()));
        }
        // Intake leaves the remedy to the worker, and must not call for a person before that has tried it.
        if extra_replica::tries_extra_replica(planner.seen, planner.now, blocker) {
            if before.is_none_or(|before| before.reason != blocker.reason) && !terms.changes_capacity {
                blocker.reason = Reason::PdbProgressing;
            } else {
                blocker.note_extra_replica_failed();
            }
        }
        let comes_first = |(_, at): &(Step, _)| {
            blocker.next.is_none_or(|next| *at < next.at) && blocker.reason != Reason::PodStopping
        };
        if let Some((step, at)) = limit.filter(comes_first) {
            *blocker = blocker.clone().then(step, at);
        }
    }
    let is_news = |blocker: &&Blocker| {
        blocker.reason.needs_attention() && !status.blockers.iter().any(|before| before.is_same(blocker))
    };
    let on_its_pod = |blocker: &Blocker| {
        Some(events::held(pods.iter().find(|pod| Some(&pod.name) == blocker.pod.as_ref())?, blocker, now))
    };
    let new_events: Vec<_> =
        blockers.iter().take(EVENTS_AT_ONCE).filter(is_news).filter_map(on_its_pod).collect();
    planner.events.extend(new_events);
    if planner.seen.is_torn_down() {
        count_other_nodes_progress(planner, &blockers);
    }
    planner.record.status.note_held_pods(&blockers);
    planner.record.status.set_blockers(blockers, now);
    Ok(())
}

/// Returns what ends the wait for the pods, short of a deadline.
pub(in crate::retire) fn drain_limit(
    planner: &Planner<'_>,
    node: &Node,
    gives_up_at: Option<Timestamp>,
    terms: Terms,
) -> Option<(Step, Timestamp)> {
    pods::dead_node_limit(planner, node, terms)
        .map(|at| (Step::GoOn, at))
        .or(gives_up_at.map(|at| (Step::GiveUp, at)))
}

fn may_await_operator(status: &Status, now: Timestamp) -> bool {
    status.drain.as_ref().is_some_and(|drain| drain.gives_operators_time(now))
}

/// Lists the pods of the namespaces in which a PDB lacks healthy pods or pins a role. Returns `None` if that fails.
fn read_peers<'a>(planner: &Planner<'a>, pods: &[&Pod]) -> Flow<Option<&'a [Pod]>> {
    let closed = planner.seen.pods.pdbs().iter().filter(|pdb| pdb.allowed == 0);
    let unwell = closed.filter(|pdb| {
        let mut held = pods.iter().filter(|pod| pdb.covers(pod) && !pod.is_terminating());
        held.any(|pod| {
            pdb.healthy < pdb.expected
                || (pdb.pins_a_role(pod) && may_await_operator(planner.status(), planner.now))
        })
    });
    let namespaces: BTreeSet<_> = unwell.map(|pdb| pdb.name.namespace.clone()).collect();
    Ok(caught(planner.ask(ListPodsIn { namespaces }))?.ok().map(Vec::as_slice))
}

/// Counts a change to a progressing PDB as progress. The nodes of a group that is being deleted take turns under one
/// PDB, and none has stalled while its pods move on any of them.
fn count_other_nodes_progress(planner: &mut Planner<'_>, blockers: &[Blocker]) {
    let pods = &planner.seen.pods;
    let is_progressing = |pod: &&Pod| {
        blockers.iter().any(|it| it.reason == Reason::PdbProgressing && it.pod.as_ref() == Some(&pod.name))
    };
    let moving =
        pods.pdbs().iter().filter(|pdb| pods.iter().filter(is_progressing).any(|pod| pdb.covers(pod)));
    let mut versions: Vec<_> = moving.map(|pdb| pdb.version.clone()).collect();
    versions.sort();
    if let Some(drain) = planner
        .record
        .status
        .drain
        .as_mut()
        .filter(|drain| !versions.is_empty() && drain.pdb_versions != versions)
    {
        drain.advance(planner.now);
        drain.pdb_versions = versions;
    }
}
