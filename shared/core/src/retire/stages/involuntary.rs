//! The stages for an instance that leaves regardless: release its hooks, wait until it is gone, and free its pods.

use jiff::{SignedDuration, Timestamp};

use super::{local_volumes, outcome, pods};
use crate::{
    CauseKind,
    aws::{InstanceState, Lifecycle, notice::Destination},
    error::{Api, ApiErrorKind},
    kubernetes::{Node, ObjectName, Pod, node_changes::NodeChange},
    minutes,
    pool::Pool,
    record::{
        Cause, Drain, EntryKind, FailingCall, Outcome, Status,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
        calls::Store,
        cursor::Wait,
        hooks,
        planner::{Flow, Planner, caught},
        requests::{GetNodes, ListPodsOn, NodePatch, TerminateThroughEc2},
    },
    seconds,
};

/// How long after its launch an instance may still join, so that its hook is held.
const JOIN_WINDOW: SignedDuration = minutes(3);
/// How long to watch an instance that has been let go.
const DEPARTURE_LIMIT: SignedDuration = minutes(30);
/// How long Auto Scaling may still show the earlier state after a call.
const LIFECYCLE_LAG: SignedDuration = seconds(30);

/// Is done unless the retirement is over, or the instance may yet become a node.
pub(super) fn check_departure(planner: &mut Planner<'_>) -> Flow {
    let now = planner.now;
    if !planner.status().is_involuntary() && planner.status().termination.is_none() {
        planner.record.status.terminating_at.get_or_insert(now);
        planner.note(EntryKind::Terminating, "something else is terminating the instance");
    }
    if ending_while_up(planner).is_some_and(|(outcome, _)| outcome.left()) {
        // The outcome says so if they cannot be read.
        let _ = local_volumes::note_local_volumes(planner, &[])?;
    }
    if let Some((outcome, why)) = ending_while_up(planner) {
        return planner.conclude(outcome, &why);
    }
    if may_stay_after_hooks(planner.status()) && planner.seen.lifecycle().is_some_and(Lifecycle::is_staying) {
        // It may be back for good, and its pods with it.
        return await_departure(planner);
    }
    if planner.seen.node()?.is_some() {
        return hooks::look_for_hook(planner);
    }
    if let Some(limit) =
        may_join_until(planner).filter(|_| planner.status().has_open_hook(CauseKind::TerminateHook))
    {
        return planner.block(Blocker::new(Reason::NodeJoining).then(Step::GoOn, limit), seconds(5)).end();
    }
    if planner.seen.is_up() == Some(true) {
        // It has no Node, or no longer, so no pod goes down with the machine.
        planner.record.status.drain.get_or_insert(Drain { drained_at: Some(now), ..Drain::begin(now) });
    }
    local_volumes::note_local_volumes(planner, &[]).map(drop)
}

/// Whether only terminate hooks said that the instance would go, and all of them have ended.
fn may_stay_after_hooks(status: &Status) -> bool {
    status.is_involuntary() && status.termination.is_none() && status.has_only_ended_hooks()
}

/// Returns until when the instance may still join. If EC2 gives no launch time, its hook's start is used.
fn may_join_until(planner: &Planner<'_>) -> Option<Timestamp> {
    let launched_at = match planner.seen.instance() {
        Some(instance) => instance.state.is_up().then_some(instance.launched_at)?,
        None => planner.status().cause_of(CauseKind::TerminateHook)?.at,
    };
    let is_pooled = planner.seen.lifecycle().is_some_and(Lifecycle::is_pooled);
    Some(launched_at + JOIN_WINDOW)
        .filter(|until| planner.now < *until && !is_pooled && planner.status().node.is_none())
}

/// Returns the outcome and its reason, if the retirement ends while its machine is still up.
fn ending_while_up(planner: &Planner<'_>) -> Option<(Outcome, String)> {
    let (seen, status, now) = (planner.seen, planner.status(), planner.now);
    if status.has_open_hook(CauseKind::TerminateHook) || seen.account().error().is_some() {
        return None;
    }
    let mut hooks = status.involuntary_causes().filter_map(|cause| cause.hook.as_ref());
    let times_of =
        |cause: &Cause| [Some(cause.at), cause.hook.as_ref().map_or(cause.deadline, |hook| hook.settled_at)];
    let own = [status.termination.as_ref().map(|termination| termination.at), status.terminating_at];
    let let_go_at = status.involuntary_causes().flat_map(times_of).chain(own).flatten().max()?;
    let is_running = seen.instance().is_some_and(|instance| instance.state == InstanceState::Running);
    let is_terminating = seen.instance().is_some_and(|it| it.state == InstanceState::ShuttingDown);
    // An instance that EC2 is terminating stays nowhere, whatever its group says.
    match seen.lifecycle().filter(|_| !is_terminating) {
        // The pods that it still has are to be told before it is taken.
        Some(state) if state.0.ends_with(":Retained") && status.is_interrupted() => None,
        Some(state) if state.0.ends_with(":Retained") => Some((
            Outcome::LeftCordoned,
            "Auto Scaling has retained the instance. Fix: terminate it to try again".into(),
        )),
        // Only a look at its Node's pods can tell how it went.
        Some(state) if state.is_pooled() && status.drain.is_none() && seen.known_node().is_some() => None,
        Some(state) if state.is_pooled() && !state.0.contains("Pending") && !state.is_terminating() => {
            Some(outcome::outcome_of_leaving(planner, "the instance returned to the warm pool"))
        }
        Some(state)
            if state.in_service()
                && is_running
                && may_stay_after_hooks(planner.status())
                && now > let_go_at + LIFECYCLE_LAG =>
        {
            let by_design = hooks.any(|hook| hook.destination != Destination::Ec2);
            Some((
                Outcome::Survived,
                format!("the instance is {} in service", if by_design { "back" } else { "still" }),
            ))
        }
        _ if now > let_go_at + DEPARTURE_LIMIT => Some(outcome::outcome_of_leaving(
            planner,
            "Offramp stopped waiting for the instance to shut down",
        )),
        _ => None,
    }
}

pub(super) fn release_terminate_hooks(planner: &mut Planner<'_>) -> Flow {
    let why = match planner.seen.node()? {
        None => "the instance has no node in the cluster",
        Some(_) if planner.status().drain.as_ref().is_some_and(|drain| drain.dead_node) => {
            "the kubelet is dead, so its pods cannot be waited for"
        }
        Some(_) => "the node is drained",
    };
    hooks::release_hooks(planner, CauseKind::TerminateHook, why)
}

pub(super) fn await_departure(planner: &mut Planner<'_>) -> Flow {
    skip_eks_drain_of_dead_node(planner)?;
    let blocker = Blocker::new(Reason::InstanceLeaving);
    let is_deleted = planner.seen.known_node().is_some_and(|node| node.deleting);
    let held = planner.seen.pods.iter().find(|pod| pod.must_leave() && !pod.is_terminating());
    planner.wait_for(match held.filter(|_| is_deleted) {
        Some(pod) => blocker.about(format!("Karpenter first has to evict the skipped pod {}", pod.name)),
        None if is_in_anothers_hook(planner) => {
            blocker.about("a lifecycle hook that is not Offramp's holds it")
        }
        None => blocker,
    })
}

/// Whether the instance has waited in a terminate hook for a while, and in none of ours.
fn is_in_anothers_hook(planner: &Planner<'_>) -> bool {
    let status = planner.status();
    let answers = status.causes.iter().filter_map(|cause| cause.hook.as_ref()?.settled_at);
    planner.seen.lifecycle().is_some_and(|state| state.is_terminating() && !state.waits_for().is_empty())
        && status.open_hooks().next().is_none()
        && answers.chain(status.terminating_at).max().is_some_and(|at| planner.now > at + LIFECYCLE_LAG)
}

/// Terminates a dead node through EC2 if EKS's hook holds it. That hook waits up to half an hour for pods that a dead
/// kubelet never stops, and their volumes stay attached meanwhile.
fn skip_eks_drain_of_dead_node(planner: &mut Planner<'_>) -> Flow {
    let seen = planner.seen;
    let is_dead = seen.known_node().is_some_and(|node| node.silent_since().is_some());
    let is_of_eks = seen.pool().is_some_and(Pool::is_drained_by_eks);
    let is_our_doing = planner.status().termination.is_some() && seen.is_up() == Some(true);
    if is_dead && is_of_eks && is_our_doing && is_in_anothers_hook(planner) {
        match caught(planner.act(TerminateThroughEc2))? {
            Ok(()) => planner.note(
                EntryKind::Remedy,
                "terminated the instance through EC2, since EKS's lifecycle hook cannot drain a dead node",
            ),
            Err(error) if error.kind == ApiErrorKind::Refused => planner.note(
                EntryKind::Warning,
                format!("EKS's lifecycle hook holds the dead node until it times out: {error}"),
            ),
            Err(_) => {}
        }
    }
    Ok(())
}

/// Frees the pods and volumes of a machine that is off, so that they can be used elsewhere.
pub(super) fn free_pods(planner: &mut Planner<'_>) -> Flow {
    match planner.seen.node()? {
        Some(node) => take_out_of_service(planner, node)?,
        None if planner.status().is_draining() && !planner.status().is_drained() => {
            let orphans = caught(orphaned_pods(planner))?.unwrap_or_default();
            let drain = planner.record.status.ensure_drain(planner.now);
            drain.lose(drain.remaining_pods.clone().into_iter().chain(orphans));
        }
        None => {}
    }
    hooks::release_hooks(planner, CauseKind::TerminateHook, "the instance is down")?;
    hooks::release_hooks(planner, CauseKind::LaunchHook, "the instance is down")?;
    // A refusal would last, so the outcome says that the volumes could not be checked.
    match local_volumes::note_local_volumes(planner, &[])? {
        Err(error) if error.kind != ApiErrorKind::Refused => Err(error.into()),
        _ => Ok(()),
    }
}

/// Returns the pods of the instance's deleted Node, which outlast it for a while, unless another Node has its name.
fn orphaned_pods(planner: &Planner<'_>) -> Flow<Vec<ObjectName>> {
    let Some(node) = planner.status().node.clone() else { return Ok(Vec::new()) };
    let pods = planner.ask_within(planner.briefly(Api::Cluster), ListPodsOn { nodes: vec![node.clone()] })?;
    let is_reused = !pods.is_empty() && read_node(planner, &node)?.is_some();
    let lost = pods.iter().filter(|pod| !is_reused && pods::must_move(planner.seen, pod));
    Ok(lost.map(|pod| pod.name.clone()).collect())
}

fn read_node<'a>(planner: &Planner<'a>, name: &str) -> Flow<Option<&'a Node>> {
    Ok(planner
        .ask_within(planner.briefly(Api::Cluster), GetNodes { names: [name.to_owned()].into() })?
        .first())
}

fn take_out_of_service(planner: &mut Planner<'_>, node: &Node) -> Flow {
    let pods = planner.pods_on(node)?;
    let stranded: Vec<_> =
        pods.iter().filter(|pod| pods::must_move(planner.seen, pod)).map(|pod| pod.name.clone()).collect();
    let shut_down = pods::shut_down(planner, pods.iter());
    // The taint has removed pods while no record could be stored.
    let is_open = |drain: &Drain| drain.drained_at.is_none() && !drain.cut_short;
    let drain = planner.status().drain.as_ref();
    let is_freed = |node: &Node| outcome::was_freed(planner, node);
    // It may have come between the reads of the Node and of its pods.
    let misses_pods = drain.map_or(1, |drain| drain.remaining as usize) > stranded.len();
    let was_freed_unrecorded = drain.is_none_or(is_open)
        && (is_freed(node) || (misses_pods && read_node(planner, &node.name)?.is_some_and(is_freed)));
    let (status, now) = (&mut planner.record.status, planner.now);
    if !status.is_involuntary() && status.termination.is_none() {
        status.add_cause(Cause::new(CauseKind::InstanceDown, "", now), now);
    }
    let drain = status.ensure_drain(now);
    if was_freed_unrecorded {
        drain.lose_remaining();
    }
    let needs_taint =
        planner.seen.is_confirmed_down() && (!drain.claims.is_empty() || pods.iter().any(Pod::must_leave));
    (drain.pods, drain.remaining) = (drain.pods.max(stranded.len() as u32), stranded.len() as u32);
    drain.cut_short |= !stranded.is_empty();
    drain.left_schedulable = false;
    drain.drained_at = drain.drained_at.or(Some(now)).filter(|_| stranded.is_empty());
    let named = drain.lost_pods.len();
    drain.lose(stranded);
    drain.note_shutdown(shut_down);
    planner.cursor.drain.has_new_losses |= drain.lost_pods.len() > named;
    planner.store(Store::BestEffort)?;
    // The taint leaves no trace of the pods, so their names get a second chance to be stored.
    if planner.cursor.drain.has_new_losses && planner.seen.storage.is_err() && planner.seen.reconciles == 1 {
        return Wait::Again.end();
    }
    let changes = [NodeChange::Cordon, NodeChange::Retiring, NodeChange::Excluded]
        .into_iter()
        .chain(needs_taint.then_some(NodeChange::OutOfService));
    match caught(planner.patch_own_node(NodePatch::adding(changes)))? {
        Ok(()) if needs_taint => planner.note(
            EntryKind::OutOfService,
            "EC2 confirms that the instance is down: tainted the node out-of-service, so that its pods and volumes can move",
        ),
        Err(error)
            if error.kind == ApiErrorKind::Refused
                && now >= planner.record.status.fail(FailingCall::Terminate, now) =>
        {
            planner.note(EntryKind::Warning, format!("could not taint the node out-of-service, so its pods and volumes move later: {error}"));
        }
        // With nothing to free, the outcome need not wait for the Node.
        Err(error) if needs_taint || error.kind == ApiErrorKind::Conflict => return Err(error.into()),
        _ => {}
    }
    Ok(())
}
