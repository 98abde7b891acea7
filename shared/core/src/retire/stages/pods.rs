//! Which of the node's pods a drain waits for, and the terms on which they are evicted.

use jiff::{SignedDuration, Timestamp};

use crate::{
    drain::{
        Candidate, EvictionPlanner, EvictionTerms, Verdict,
        replicas::{Replicas, WarmUp},
    },
    kubernetes::{Node, ObjectName, OwnerSpec, Pdb, Pod},
    minutes,
    policy::PodAction,
    record::{Cause, Drain, Status, URGENT_FOR, blocker::Reason},
    retire::{
        causes,
        observation::Observation,
        planner::{Flow, Planner},
        terms::{DeadWhen, Terms},
    },
    seconds,
};

/// The time from notice to deadline below which successors may not have time to start one after another.
const SHORT_NOTICE: SignedDuration = minutes(5);
/// How long a failed survey is tried again before pods that have no time left go without one.
const SURVEY_RETRIED_FOR: SignedDuration = seconds(5);

/// One workload of the node's pods.
pub(super) struct WorkloadView<'a> {
    pub owner: &'a OwnerSpec,
    pub warm_up: WarmUp,
    pub size: u32,
    /// Its pods, without those on this node that cannot be counted on.
    pub replicas: Replicas<'a>,
    pub candidates: Vec<Candidate<'a>>,
}

pub(super) fn action_for(seen: &Observation, pod: &Pod) -> PodAction {
    seen.certain_rules().map(|rules| rules.treatment(pod).action).unwrap_or_default()
}

/// Returns the pods that a shutdown of the machine has stopped since this retirement's causes arose.
pub(super) fn shut_down<'p>(planner: &Planner<'_>, pods: impl Iterator<Item = &'p Pod>) -> Vec<ObjectName> {
    let since = planner.status().causes.iter().map(|cause| cause.at).min().unwrap_or(planner.now);
    let stopped =
        pods.filter(|pod| pod.was_shut_down_since(since) && action_for(planner.seen, pod) != PodAction::Skip);
    stopped.map(|pod| pod.name.clone()).collect()
}

/// Whether the pod has to leave before the machine does, and no rule skips it.
pub(super) fn must_move(seen: &Observation, pod: &Pod) -> bool {
    pod.must_leave() && action_for(seen, pod) != PodAction::Skip
}

pub(super) fn waited_for<'a>(planner: &Planner<'a>, terms: Terms) -> Vec<&'a Pod> {
    let (pods, status) = (&planner.seen.pods, planner.status());
    let drain = status.drain.as_ref().filter(|_| terms.leaves_returning_pods);
    let is_left = |pod: &Pod| {
        drain.is_some_and(|drain| drain.keeps_returning(pod).is_some()) && !pods.may_have_pdb(pod)
    };
    let to_move = pods.iter().filter(|pod| must_move(planner.seen, pod) && !is_left(pod));
    to_move
        .filter(|pod| !terms.assists() || gets_successor(planner, pod) || has_remedy_for(planner, pod))
        .collect()
}

/// Returns until when to wait for stopped pods to be deleted. Only the node's kubelet deletes them at once.
pub(super) fn objects_go_by(seen: &Observation, now: Timestamp, terms: Terms) -> Option<Timestamp> {
    let due = seen.pods.iter().filter_map(Pod::removal_due_by);
    // The node's clock may be ahead.
    let near = due.filter(|at| (now..now + seconds(10)).contains(at) && *at != now);
    near.max().filter(|_| terms.releases())
}

pub(super) fn is_hurried(planner: &Planner<'_>) -> bool {
    planner.deadline().is_some_and(|it| it.at < it.noticed_at + SHORT_NOTICE)
}

/// Whether nothing would run the pod again. Without a verdict, that is so unless a workload replaces it.
pub(super) fn is_lost_if_stopped(planner: &Planner<'_>, pod: &Pod) -> bool {
    match planner.cursor.drain.survey.verdicts.get(&pod.uid) {
        Some(verdict) => matches!(verdict, Verdict::NotRunAgain { .. }),
        None => pod.workload().is_none(),
    }
}

pub(super) fn drain_so_far(status: &Status, now: Timestamp) -> Drain {
    status.drain.clone().unwrap_or(Drain::begin(now))
}

pub(super) fn pods_to_move<'a>(planner: &Planner<'a>, node: &Node) -> Flow<Vec<&'a Pod>> {
    Ok(planner
        .pods_on(node)?
        .iter()
        .filter(|pod| must_move(planner.seen, pod) && !pod.is_terminating())
        .collect())
}

/// Whether a PDB pins this Deployment's pod in an update that a Roll has started. A successor on another node opens
/// the PDB for one eviction only, so a pod that was pinned is waited for until it goes.
pub(super) fn gets_successor(planner: &Planner<'_>, pod: &Pod) -> bool {
    let status = planner.status();
    let is_pinned = || {
        let obstacle = planner.seen.pods.surroundings(None, &[], planner.now).obstacle(pod, None);
        obstacle.is_some_and(|blocker| blocker.reason == Reason::PdbNeverAllows)
    };
    let was_pinned = status.drain.as_ref().is_some_and(|drain| drain.remaining_pods.contains(&pod.name));
    status.causes.iter().any(Cause::is_own_update)
        && pod.deployment().is_some()
        && !pod.is_terminating()
        && (pod.detached.is_some() || was_pinned || is_pinned())
}

/// Whether a remedy that is switched on could free this pod from someone else's drain.
fn has_remedy_for(planner: &Planner<'_>, pod: &Pod) -> bool {
    let Some(remedies) =
        planner.seen.certain_rules().map(|rules| &rules.remedies).filter(|it| it.assist_other_drains)
    else {
        return false;
    };
    let deployment = pod.deployment();
    let reason = planner
        .seen
        .pods
        .surroundings(None, &[], planner.now)
        .obstacle(pod, None)
        .map(|blocker| blocker.reason);
    !pod.is_terminating()
        && (deployment.as_ref().is_some_and(|name| planner.status().extra_replicas.contains(name))
            || (remedies.extra_replica && deployment.is_some() && reason == Some(Reason::PdbNeverAllows))
            || (remedies.delete_unready_after.is_some() && !pod.ready && reason.is_some()))
}

pub(super) fn pdb_of<'a>(seen: &'a Observation, pod: &Pod) -> Option<&'a Pdb> {
    seen.pods.pdbs().iter().find(|pdb| pdb.covers(pod))
}

pub(in crate::retire) fn eviction_planner<T>(
    planner: &Planner<'_>,
    pods: &[&Pod],
    terms: Terms,
    ask: impl FnOnce(EvictionPlanner<'_>) -> T,
) -> T {
    let (seen, status, now) = (planner.seen, planner.status(), planner.now);
    let remedies = seen.certain_rules().map(|rules| &rules.remedies);
    let terms = EvictionTerms {
        now,
        is_uncordoned: seen.known_node().is_some_and(|node| !node.unschedulable),
        deadline: planner.deadline(),
        waits_from: status.completion_wait_since.or(status.started_at()).unwrap_or(now),
        // Someone else's drain has its own rules, unless a Roll has started it. A dead node's pods complete nothing.
        waits_end_at: match terms.runs_its_pods
            && (!terms.assists() || status.causes.iter().any(Cause::is_own_update))
        {
            true => waits_end_at(planner),
            false => Some(now),
        },
        retries_until: planner.cursor.unsurveyed_since.map(|at| at + SURVEY_RETRIED_FOR),
        teardown: seen.in_teardown(now) && !terms.assists(),
        backs_out: status.is_back_out(),
        honours_do_not_disrupt: terms.honours_do_not_disrupt,
        delete_unready_after: remedies
            .and_then(|remedies| remedies.delete_unready_after)
            .map(|after| after.0),
    };
    let unbegun = Drain::begin(now);
    let drain = status.drain.as_ref().unwrap_or(&unbegun);
    let (pdbs, attempts, kept) =
        (seen.pods.pdbs(), &seen.failed_evictions, &planner.cursor.drain.survey.kept);
    ask(EvictionPlanner { pods, pdbs, attempts, drain, rules: seen.certain_rules(), kept, terms })
}

/// Returns when to stop waiting for pods whose end no kubelet will confirm.
pub(super) fn dead_node_limit(planner: &Planner<'_>, node: &Node, terms: Terms) -> Option<Timestamp> {
    let dead_since = match terms.dead_when {
        DeadWhen::Never => None,
        DeadWhen::NotReady => node.unready_since(),
        DeadWhen::Silent => node.silent_since(),
    }?;
    // The node's own clock may be wrong by any amount.
    let dead_since = Some(dead_since).filter(|since| *since < planner.now + minutes(1)).unwrap_or_default();
    Some(
        dead_since.max(planner.status().drain.as_ref()?.started_at)
            + planner.seen.limits().drain.dead_node_timeout.0,
    )
}

pub(super) fn successors_land_here(seen: &Observation, status: &Status, pod: &Pod) -> bool {
    let Some(drain) = &status.drain else { return false };
    seen.pods.iter().any(|other| drain.keeps_returning(other).is_some() && other.workload() == pod.workload())
}

/// Returns when waits for holds and rules end. Half of the last hour before maintenance is kept for the drain.
pub(super) fn waits_end_at(planner: &Planner<'_>) -> Option<Timestamp> {
    let (seen, status, now) = (planner.seen, planner.status(), planner.now);
    let has_no_time = causes::is_leaving(planner.seen, planner.status())
        && planner.deadline().is_none()
        && !planner.cursor.expects_hook
        // Only AWS can tell whether a hook will hold an instance that someone else terminates.
        && (status.is_involuntary() || seen.account().error().is_none());
    if has_no_time || seen.in_teardown(now) || seen.is_torn_down() || seen.is_up() == Some(false) {
        return Some(now);
    }
    Some(status.causes.iter().filter_map(Cause::window_opens_at).min()? - URGENT_FOR / 2)
}
