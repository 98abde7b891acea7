//! One write takes the node out of the load balancers and keeps new pods away.

use jiff::SignedDuration;

use super::preflight;
use crate::{
    CauseKind,
    error::ApiErrorKind,
    kubernetes::{
        Node,
        node_changes::{self, NodeChange},
    },
    record::{EntryKind, hook::Deadline},
    retire::{
        calls::Store,
        planner::{Flow, Planner, caught},
        requests::{NodePatch, PatchNode, WhichNode},
        terms::{Terms, marks_by_cause},
    },
    seconds,
};

/// How long a hook's drain waits for a cordon that fails.
const PATIENCE: SignedDuration = seconds(20);
/// The time limit of an involuntary cordon, so that a hanging admission webhook cannot use up a short notice.
const INVOLUNTARY_LIMIT: SignedDuration = seconds(4);
const RETRY_SLOW_CORDON_AFTER: SignedDuration = seconds(30);

/// Cordons the node. An involuntary drain goes on even if this fails, since its pods must be told to stop.
pub(super) fn cordon(planner: &mut Planner<'_>, node: &Node, terms: Terms) -> Flow {
    if terms.may_back_out && !node.labels.contains_key(node_changes::EXCLUDE_LABEL) {
        planner.cursor.drain.last_target_of = preflight::last_target_of(planner)?;
    }
    let Err(error) = caught(try_cordon(planner, node, terms))? else { return Ok(()) };
    let has_waited = |deadline: Deadline| {
        let patience = (deadline.at.duration_since(deadline.noticed_at) / 4).min(PATIENCE);
        deadline.cause != CauseKind::TerminateHook || planner.now >= deadline.noticed_at + patience
    };
    let cannot_wait = terms.is_interrupted
        || planner.seen.is_up() == Some(false)
        || planner.deadline().is_some_and(has_waited);
    if error.kind == ApiErrorKind::Conflict || !cannot_wait {
        return Err(error.into());
    }
    planner.note(EntryKind::Warning, "the node cannot be cordoned, and is drained all the same");
    planner.cursor.drain.cordon_error = Some(error);
    Ok(())
}

fn try_cordon(planner: &mut Planner<'_>, node: &Node, terms: Terms) -> Flow {
    let (now, is_open, is_tainted) =
        (planner.now, !node.unschedulable, NodeChange::Retiring.is_ours_on(node));
    let is_first_plan = !std::mem::replace(&mut planner.cursor.drain.has_begun_cordon, true);
    let status = &mut planner.record.status;
    if !status.is_draining() {
        status.set_blockers(Vec::new(), now);
    }
    let drain = status.ensure_drain(now);
    if is_first_plan && is_open && (is_tainted || drain.pods == 0) {
        drain.restart(now);
    }
    drain.left_schedulable |= is_open;
    // Stored before the cordon, so that a sweep never finds a change that no record accounts for.
    if is_open || !is_tainted {
        planner.store(Store::BestEffort)?;
    }
    if let Some((_, error)) =
        planner.seen.slow_cordon.as_ref().filter(|(at, _)| is_open && now < *at + RETRY_SLOW_CORDON_AFTER)
    {
        return Err(error.clone().into());
    }
    patch_for_drain(planner, terms)?;
    let (before, after) =
        (node_changes::ours(node), planner.seen.node()?.map(node_changes::ours).unwrap_or_default());
    if after != before {
        let message = match &planner.cursor.drain.last_target_of {
            Some(group) => format!(
                "cordoned {}, which stays in {group} until that has another healthy target",
                node.name
            ),
            None => format!("cordoned {} and excluded it from load balancers", node.name),
        };
        planner.note(EntryKind::Cordoned, message);
    }
    // The wait for traffic to stop counts from the exclusion.
    let is_new = |change| after.contains(&change) && !before.contains(&change);
    // Also after a cordon whose answer was lost in a crash, since nothing else tells when that was.
    let drain = planner.record.status.ensure_drain(now);
    if std::mem::take(&mut drain.left_schedulable)
        || (is_new(NodeChange::Excluded) && drain.first_eviction_at.is_none())
        // Marks that were refused at first change the node's rank among the drains.
        || (is_new(NodeChange::Retiring) && is_new(NodeChange::Interrupted))
    {
        drain.restart(now);
    }
    Ok(())
}

fn patch_for_drain(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let mut patch = NodePatch {
        add: [NodeChange::Cordon, NodeChange::Retiring].into(),
        remove: [NodeChange::Next].into(),
    };
    patch.add.extend(planner.cursor.drain.last_target_of.is_none().then_some(NodeChange::Excluded));
    patch.add.extend(marks_by_cause(planner.seen, planner.status(), terms));
    let node = WhichNode::Own { limit: (!terms.is_voluntary).then_some(INVOLUNTARY_LIMIT) };
    match caught(planner.act(PatchNode { node: node.clone(), patch }))? {
        // An admission policy may guard taints or labels, and the cordon is what matters.
        Err(error) if error.kind == ApiErrorKind::Refused => {
            planner.act(PatchNode { node, patch: NodePatch::adding([NodeChange::Cordon]) })?;
            planner.note(
                EntryKind::Warning,
                format!("the node is cordoned, but its taint and label were refused: {error}"),
            );
            Ok(())
        }
        patched => Ok(patched?),
    }
}
