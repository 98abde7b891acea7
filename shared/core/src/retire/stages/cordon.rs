//! One write takes the node out of the load balancers and keeps new pods away.

use jiff::SignedDuration;

use crate::{
    error::ApiErrorKind,
    hook::Deadline,
    node_changes::{self, NodeChange},
    objects::Node,
    pool::Pool,
    record::{CauseKind, EntryKind},
    retire::{Action, Flow, NodePatch, Planner, Store, Target, caught, route::Route},
    seconds,
};

/// How long a hook's drain waits for a cordon that fails.
const PATIENCE: SignedDuration = seconds(20);
/// An admission webhook that hangs on the cordon must not use up a short notice.
const INVOLUNTARY_LIMIT: SignedDuration = seconds(4);
const RETRY_SLOW_CORDON_AFTER: SignedDuration = seconds(30);

impl Planner<'_> {
    /// An involuntary drain goes on even if this fails, since its pods must be told to stop.
    pub(in crate::retire) fn cordon(&mut self, node: &Node, route: Route) -> Flow {
        if self.terms_of(route).may_back_out && !node.labels.contains_key(node_changes::EXCLUDE_LABEL) {
            self.cursor.scratch.drain.last_target_of = self.last_target_of()?;
        }
        let Err(error) = caught(self.try_cordon(node, route))? else { return Ok(()) };
        let has_waited = |deadline: Deadline| {
            let patience = (deadline.at.duration_since(deadline.noticed_at) / 4).min(PATIENCE);
            deadline.cause != CauseKind::TerminateHook || self.now >= deadline.noticed_at + patience
        };
        let cannot_wait = self.status().is_interrupted() || self.deadline().is_some_and(has_waited);
        if error.kind == ApiErrorKind::Conflict || !cannot_wait {
            return Err(error.into());
        }
        self.note(EntryKind::Warning, "the node cannot be cordoned, and is drained all the same");
        self.cursor.scratch.drain.cordon_error = Some(error);
        Ok(())
    }

    fn try_cordon(&mut self, node: &Node, route: Route) -> Flow {
        let (now, is_open, is_tainted) =
            (self.now, !node.unschedulable, NodeChange::Retiring.is_ours_on(node));
        let is_first_plan = self.actions.is_empty();
        let status = &mut self.record.status;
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
            self.store(Store::BestEffort)?;
        }
        if let Some((_, error)) =
            self.seen.slow_cordon.as_ref().filter(|(at, _)| is_open && now < *at + RETRY_SLOW_CORDON_AFTER)
        {
            return Err(error.clone().into());
        }
        self.patch_for_drain(route)?;
        let (before, after) =
            (node_changes::ours(node), self.seen.node()?.map(node_changes::ours).unwrap_or_default());
        if after != before {
            let message = match &self.cursor.scratch.drain.last_target_of {
                Some(group) => format!(
                    "cordoned {}, which stays in {group} until that has another healthy target",
                    node.name
                ),
                None => format!("cordoned {} and excluded it from load balancers", node.name),
            };
            self.note(EntryKind::Cordoned, message);
        }
        // The wait for traffic to stop counts from the exclusion.
        let is_newly_excluded = after.difference(&before).any(|change| *change == NodeChange::Excluded);
        // Also after a cordon whose answer a crash has taken, since nothing else tells when that was.
        let drain = self.record.status.ensure_drain(now);
        if std::mem::take(&mut drain.left_schedulable)
            || (is_newly_excluded && drain.first_eviction_at.is_none())
        {
            drain.restart(now);
        }
        Ok(())
    }

    fn patch_for_drain(&mut self, route: Route) -> Flow {
        let nth_taint = |kind| match kind {
            CauseKind::Spot => Some(NodeChange::NthSpot),
            CauseKind::Rebalance => Some(NodeChange::NthRebalance),
            CauseKind::Health => Some(NodeChange::NthMaintenance),
            CauseKind::TerminateHook => Some(NodeChange::NthLifecycle),
            _ => None,
        };
        let mut patch = NodePatch {
            add: [NodeChange::Cordon, NodeChange::Retiring].into(),
            remove: [NodeChange::Next].into(),
        };
        patch.add.extend(self.cursor.scratch.drain.last_target_of.is_none().then_some(NodeChange::Excluded));
        patch.add.extend(self.status().is_interrupted().then_some(NodeChange::Interrupted));
        patch
            .add
            .extend(self.seen.pool().and_then(Pool::mark_to_stay).filter(|_| route.terms().may_back_out));
        if self.seen.policy().is_some_and(|policy| policy.nth_compatibility) {
            patch.add.extend(self.status().causes.iter().filter_map(|cause| nth_taint(cause.kind)));
        }
        let target = Target::OwnNode { limit: self.status().is_involuntary().then_some(INVOLUNTARY_LIMIT) };
        match caught(self.act(Action::PatchNode(target.clone(), patch)))? {
            // An admission policy may guard taints or labels, and the cordon is what matters.
            Err(error) if error.kind == ApiErrorKind::Refused => {
                self.act(Action::PatchNode(target, NodePatch::adding([NodeChange::Cordon])))?;
                self.note(
                    EntryKind::Warning,
                    format!("the node is cordoned, but its taint and label were refused: {error}"),
                );
                Ok(())
            }
            patched => Ok(patched?),
        }
    }
}
