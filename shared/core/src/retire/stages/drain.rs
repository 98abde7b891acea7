//! The one drain, whatever the cause: which pods it waits for, and when it is over.

use std::collections::BTreeSet;

use super::{extra_replica, local_volumes, outcome, pods, unmade_deletions, waits};
use crate::{
    Period,
    kubernetes::Node,
    record::{
        EntryKind, Outcome,
        blocker::{Blocker, Reason},
    },
    retire::{
        cursor::Wait,
        node_pods::Cache,
        planner::{Flow, Planner, caught},
        requests::{FindLivelierNode, ObservePods},
        terms::{Moves, Terms},
    },
    text::{count, some_of},
};

/// Is done once the pods are listed and evictions may begin.
pub(super) fn list_pods(planner: &mut Planner<'_>, node: &Node, terms: Terms) -> Flow {
    let was_freed = planner.seen.is_up() == Some(false) && outcome::was_freed(planner, node);
    let drain = planner.record.status.ensure_drain(planner.now);
    if was_freed {
        drain.lose_remaining();
    }
    let only_waits = !terms.holds_instance && !planner.status().has_usable_surge();
    let is_failing = planner.seen.is_up() == Some(false) || node.silent_since().is_some();
    let has_lost_none = planner.status().drain.as_ref().is_some_and(|drain| drain.lost_pods.is_empty());
    let has_order = planner.seen.limits().workloads.iter().any(|rule| rule.order.is_some());
    let cache = match (terms.moves, planner.status().is_drained()) {
        // What this list shows is recorded as lost, and a cached one may show pods that left long ago.
        (Moves::AllPods, false) if is_failing && has_lost_none => Cache::Never,
        // A back-out spares no pod that the list shows as unready.
        (Moves::AllPods, false) if planner.status().is_back_out() => Cache::Never,
        // A cached list may lack a pod that is to go first.
        (Moves::AllPods, false) if has_order => Cache::Never,
        (Moves::AllPods, false) => Cache::IfOccupied,
        (Moves::AllPods, true) if only_waits => Cache::IfVacant,
        (Moves::NoPod, _) => Cache::IfVacant,
        _ => Cache::Never,
    };
    planner.cursor.drain.targets = waits::read_targets(planner, terms)?;
    planner.ask(ObservePods { cache })?;
    count_pods(planner, terms);
    let pods = &planner.seen.pods;
    if let Some(pod) = pods.iter().find(|pod| pod.must_leave()).filter(|_| terms.moves == Moves::NoPod) {
        return planner.withdraw(Outcome::Cancelled, &format!("pod {} arrived", pod.name));
    }
    let has_pods_to_move = !(pods.is_fresh || cache == Cache::IfVacant)
        || !pods::waited_for(planner, terms).is_empty()
        || pods::objects_go_by(planner.seen, planner.now, terms).is_some();
    planner.cursor.drain.has_pods_to_move = has_pods_to_move;
    let is_excluded = planner.cursor.drain.last_target_of.is_none();
    if has_pods_to_move && is_excluded { waits::await_traffic_stop(planner, node) } else { Ok(()) }
}

pub(super) fn count_pods(planner: &mut Planner<'_>, terms: Terms) {
    let (pods, machine_is_going) = (pods::waited_for(planner, terms), planner.seen.is_up() == Some(false));
    let kubelet_is_dead = planner.seen.known_node().is_some_and(|node| node.silent_since().is_some());
    // A pod that keeps returning is not waited for, and is lost all the same.
    let at_stake = if terms.assists() {
        pods.clone()
    } else {
        planner.seen.pods.iter().filter(|pod| pods::must_move(planner.seen, pod)).collect()
    };
    let on_node: Vec<_> = planner.seen.pods.iter().filter(|pod| pod.must_leave()).collect();
    if planner.status().drain.is_some() && terms.moves != Moves::NoPod {
        planner.record.status.note_pods(if terms.assists() { &pods } else { &on_node }, planner.now);
    }
    for pod in planner.seen.pods.iter().filter(|pod| pod.was_killed && !pod.belongs_to_node()) {
        let message = format!("pod {} did not stop within its grace period, and was killed", pod.name);
        planner.note(EntryKind::Warning, message);
    }
    unmade_deletions::note_running_pods(planner);
    let shut_down = pods::shut_down(planner, planner.seen.pods.iter());
    let Some(drain) = &mut planner.record.status.drain else { return };
    drain.count(&pods, planner.now);
    drain.note_shutdown(shut_down);
    if machine_is_going || kubelet_is_dead {
        drain.lose(at_stake.iter().map(|pod| pod.name.clone()));
    }
    if !pods.is_empty() && !drain.dead_node {
        drain.drained_at = None;
        drain.cut_short |= machine_is_going;
    }
}

/// Records the node as drained, after a list has shown nothing left to wait for. That list is a consistent one wherever
/// a hook's release or a termination depends on it.
pub(super) fn declare_drained(planner: &mut Planner<'_>, node: &Node, terms: Terms) -> Flow {
    let (seen, now) = (planner.seen, planner.now);
    if let Some(group) = planner.cursor.drain.last_target_of.clone() {
        // A node that counts as drained would wait without a limit.
        planner.record.status.drain.iter_mut().for_each(|drain| drain.drained_at = None);
        return planner.wait_for(Blocker::new(Reason::LastHealthyTarget).about(group));
    }
    // The cleanup tries again.
    let _ = caught(extra_replica::remove_extra_replicas(planner, &[], terms))?;
    let _ = local_volumes::note_local_volumes(planner, &Vec::from_iter(seen.pods.iter()))?;
    planner.cursor.drain.was_drained = planner.status().is_drained();
    // A refusal of the step after the drain keeps its age, by which its retries slow down.
    if !(planner.status().is_drained() && planner.status().is_blocked_by(Reason::CallRefused)) {
        planner.record.status.set_blockers(Vec::new(), now);
    }
    let (left, skipped): (Vec<_>, Vec<_>) =
        seen.pods.iter().filter(|pod| pod.must_leave()).partition(|pod| pods::must_move(planner.seen, pod));
    if let Some(drain) = planner.record.status.drain.as_mut().filter(|_| !terms.assists()) {
        let returning: BTreeSet<_> = left.iter().filter_map(|pod| drain.keeps_returning(pod)).collect();
        drain.left_schedulable =
            !node.unschedulable && planner.cursor.drain.cordon_error.is_some() && seen.is_up() != Some(false);
        // A kubelet that has come back has stopped its pods after all, unless the machine's end did that first.
        let is_alive = node.silent_since().is_none() && (seen.is_up() == Some(true) || !drain.cut_short);
        if drain.remaining == 0 && is_alive && !drain.node_changed && !drain.shut_down {
            drain.drained_at.take_if(|_| drain.dead_node);
            (drain.cut_short, drain.dead_node, drain.lost_pods) = (false, false, BTreeSet::new());
        }
        drain.cut_short |= !returning.is_empty();
        drain.lose(left.iter().map(|pod| pod.name.clone()));
        let is_news = drain.drained_at.is_none();
        drain.drained_at.get_or_insert(now);
        if is_news && returning.is_empty() {
            let message = match drain.pods as usize {
                0 => format!("{} has no pods to move", node.name),
                pods => format!(
                    "drained {} ({}) in {}",
                    node.name,
                    count(pods, "pod"),
                    Period(now.duration_since(drain.started_at))
                ),
            };
            let names = some_of(skipped.iter().map(|pod| &pod.name));
            let skipped = if skipped.is_empty() { names } else { format!("; skipped: {names}") };
            planner.record.status.note(EntryKind::Drained, message + &skipped, now);
        }
        for owner in returning {
            let message = format!(
                "pods of {owner} keep coming back to the cordoned node, and are left there. Fix: narrow their tolerations"
            );
            planner.note(EntryKind::Warning, message);
        }
    }
    // Pods could still land on a node that is not cordoned, so it is let go no sooner than it has to be.
    planner
        .cursor
        .drain
        .cordon_error
        .clone()
        .filter(|_| terms.holds_instance)
        .map_or(Ok(()), |error| Err(error.into()))
}

/// Is done once the drained Node is known to be the instance's live one. A Node looks Ready for a while after its
/// instance registers under another name. Pods that stopped prove a kubelet; with none, only a list of Nodes can tell.
pub(super) fn confirm_node(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let status = planner.status();
    let is_decisive = terms.releases() || !planner.cursor.drain.was_drained;
    if !is_decisive
        || status.termination.is_some()
        || status.drain.as_ref().is_some_and(|drain| drain.pods > 0)
    {
        return Ok(());
    }
    let has_another = caught(planner.ask(FindLivelierNode))?;
    if has_another == Ok(&false) {
        return Ok(());
    }
    planner.record.status.drain.iter_mut().for_each(|drain| drain.drained_at = None);
    has_another?;
    Wait::Again.end()
}
