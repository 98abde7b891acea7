//! Undoes what a retirement has changed. Each undo is tried in every reconcile, whatever becomes of the others.

use crate::{
    blocker::{Blocker, Step},
    error::ApiError,
    node_changes::{self, NodeChange},
    record::{EntryKind, FailingCall, Outcome},
    retire::{Action, Flow, NodePatch, Planner, REQUEUE_AFTER, Store, Target, Wait, caught},
    seconds,
    text::some_of,
};

impl Planner<'_> {
    pub(in crate::retire) fn undo(&mut self) -> Flow {
        self.seen.storage.clone()?;
        if self.status().open_hooks().next().is_some() {
            // Whatever ended it, a hook that still waits must be seen to.
            self.record.status.reopen();
            return Wait::Until(self.now + seconds(1)).end();
        }
        // Stored first, so that a cause that has arrived meanwhile stops the undoing.
        self.store(Store::Required)?;
        if !self.is_worker() && !self.status().extra_replicas.is_empty() {
            // A worker may be adding one at this moment, and it would outlast the record.
            return Wait::Until(self.now + seconds(15)).end();
        }
        let mut results = vec![(FailingCall::ScaleDownDeployment, caught(self.remove_extra_replicas(&[]))?)];
        if self.status().outcome().is_some_and(Outcome::stays) {
            results.push((FailingCall::RestoreNode, caught(self.restore_node())?));
            let _ = caught(self.put_pods_back())?;
        }
        results.push((FailingCall::RestoreReplacementNode, caught(self.restore_replacement_node())?));
        self.cursor.scratch.failing_undos =
            results.into_iter().filter_map(|(call, result)| self.keep_trying(call, result)).collect();
        Ok(())
    }

    /// A node that serves as another's replacement stays protected from scale-down until a sweep sees that it is free.
    /// It also makes sure that no detached pod is left.
    pub(super) fn restore_node(&mut self) -> Flow {
        let was_out = self.node_at_start()?.is_some_and(|node| NodeChange::Retiring.is_ours_on(node));
        let is_own = |change: &NodeChange| match change {
            NodeChange::NoScaleDown => self.status().admitted_for().is_some(),
            change => *change != NodeChange::DetachedPods,
        };
        self.patch_own_node(NodePatch::removing(node_changes::all().filter(is_own)))?;
        if was_out {
            self.note(EntryKind::Undone, "removed Offramp's cordon, taints and label from the node");
        }
        Ok(())
    }

    pub(super) fn restore_replacement_node(&self) -> Flow {
        let Some(new) = self.status().surge.as_ref().and_then(|surge| surge.replacement()) else {
            return Ok(());
        };
        self.act(Action::PatchNode(
            Target::Named(new.node.clone(), new.instance.clone()),
            NodePatch::removing([NodeChange::NoScaleDown]),
        ))
    }

    /// The blocker of an undo that has failed, until its time is up.
    fn keep_trying(&mut self, call: FailingCall, result: Result<(), ApiError>) -> Option<Blocker> {
        let status = &mut self.record.status;
        let Err(error) = result else {
            status.stop_failing(call);
            return None;
        };
        let limit = status.fail(call, self.now);
        if self.now < limit {
            return Some(Blocker::by_error(&error).then(Step::GoOn, limit));
        }
        let what = match call {
            FailingCall::ScaleDownDeployment => format!(
                "Deployment {} may keep an extra replica",
                some_of(std::mem::take(&mut status.extra_replicas))
            ),
            _ => {
                "a node keeps Offramp's cordon, taints or annotation until a sweep can remove them".to_owned()
            }
        };
        self.note(EntryKind::Warning, format!("{what}: {error}"));
        None
    }

    /// Only once all is undone, or has been tried for long enough, is the retirement finished.
    pub(in crate::retire) fn finish(&mut self) -> Flow {
        let (status, now) = (&mut self.record.status, self.now);
        let blockers = std::mem::take(&mut self.cursor.scratch.failing_undos);
        if blockers.is_empty() {
            status.finish(now);
            return Ok(());
        }
        status.set_blockers(blockers, now);
        let lasted = status.failing.iter().map(|failing| now.duration_since(failing.since)).min();
        Wait::Until(now + lasted.unwrap_or_default().clamp(seconds(2), REQUEUE_AFTER)).end()
    }

    /// Shows the failing undos beside whatever the surge waits for.
    pub(in crate::retire) fn with_failing_undos(&mut self, wait: Wait) -> Wait {
        let mut blockers = std::mem::take(&mut self.cursor.scratch.failing_undos);
        if !blockers.is_empty() {
            blockers.extend(self.status().blockers.iter().filter(|_| wait != Wait::Again).cloned());
            self.record.status.set_blockers(blockers, self.now);
        }
        wait
    }
}
