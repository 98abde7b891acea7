//! The marks that a pass puts on its node and on that node's replacement.

use offramp_core::{
    marks::{self, Mark, Marks},
    objects::Node,
    record::{CauseKind, EntryKind},
};

use super::Pass;
use crate::{ApiErrorKind, Cluster, Result};

/// A kubelet writes its Node every so often, so one conflict says nothing.
const TRIES: usize = 4;

/// Changes our marks on a node, and returns it as it then is. `None`: it is gone.
pub(super) async fn change_marks(
    cluster: &dyn Cluster,
    mut node: Node,
    change: impl Fn(&mut Marks) + Send + Sync,
) -> Result<Option<Node>> {
    let mut tries = 1;
    loop {
        let mut wanted = marks::ours(&node);
        change(&mut wanted);
        let Some(changed) = marks::with_marks(&node, &wanted) else { return Ok(Some(node)) };
        match cluster.change_node(&node, &changed).await {
            Err(fault) if fault.kind == ApiErrorKind::Conflict && tries < TRIES => tries += 1,
            changed => return changed.map(Some),
        }
        match cluster.node(&node.name).await? {
            Some(fresh) if fresh.instance == node.instance => node = fresh,
            _ => return Ok(None),
        }
    }
}

impl Pass<'_> {
    /// Returns whether anything changed.
    pub(super) async fn mark_node(&mut self, change: impl Fn(&mut Marks) + Send + Sync) -> Result<bool> {
        let Some(node) = self.node()?.cloned() else { return Ok(false) };
        let before = marks::ours(&node);
        match change_marks(&*self.engine.cluster, node, change).await? {
            Some(node) => {
                let has_changed = marks::ours(&node) != before;
                self.node = Ok(Some(node));
                Ok(has_changed)
            }
            // Only a search by provider id can say that the instance has no node.
            None => Err(crate::ApiError::cluster(
                ApiErrorKind::Conflict,
                "the node went while it was being marked",
            )),
        }
    }

    /// One write takes the node out of the load balancers and keeps new pods away.
    pub(super) async fn cordon(&mut self) -> Result<()> {
        let nth_mark = |kind| match kind {
            CauseKind::Spot => Some(Mark::NthSpot),
            CauseKind::Rebalance => Some(Mark::NthRebalance),
            CauseKind::Health => Some(Mark::NthMaintenance),
            CauseKind::TerminateHook => Some(Mark::NthLifecycle),
            _ => None,
        };
        let mut wanted = Marks::from([Mark::Excluded, Mark::Cordon, Mark::Retiring]);
        if self.policy.as_ref().is_ok_and(|policy| policy.nth_compatibility) {
            wanted.extend(self.status().causes.iter().filter_map(|cause| nth_mark(cause.kind)));
        }
        let change = |marks: &mut Marks| {
            marks.remove(&Mark::Next);
            marks.extend(&wanted);
        };
        let marked = match self.mark_node(change).await {
            // An admission policy may guard taints or labels, and the cordon is what matters.
            Err(fault) if fault.kind == ApiErrorKind::Refused => {
                let cordoned = self.mark_node(|marks| marks.extend([Mark::Cordon])).await?;
                self.note(
                    EntryKind::Warning,
                    format!("the node is cordoned, but its taint and label were refused: {fault}"),
                );
                cordoned
            }
            marked => marked?,
        };
        if marked && let Some(name) = self.node()?.map(|node| node.name.clone()) {
            self.note(EntryKind::Cordoned, format!("cordoned {name} and excluded it from load balancers"));
        }
        Ok(())
    }

    /// A node that serves as another's replacement keeps that mark until a sweep sees that it is free.
    pub(super) async fn unmark_node(&mut self) -> Result<()> {
        let was_out = self.node()?.is_some_and(|node| marks::ours(node).contains(&Mark::Retiring));
        let is_own_mark = self.status().admitted_for.is_some();
        self.mark_node(|marks| marks.retain(|mark| *mark == Mark::NoScaleDown && !is_own_mark)).await?;
        if was_out {
            self.note(EntryKind::Undone, "removed Offramp's cordon, taints and label from the node");
        }
        Ok(())
    }

    pub(super) async fn unmark_returning_node(&mut self) -> Result<()> {
        if self.node()?.is_some_and(|node| marks::ours(node).contains(&Mark::Retiring)) {
            self.save().await?;
            self.unmark_node().await?;
        }
        Ok(())
    }

    pub(super) async fn unmark_replacement(&mut self) -> Result<()> {
        let Some(capacity) = &self.status().capacity else { return Ok(()) };
        let Some(name) = &capacity.replacement_node else { return Ok(()) };
        let cluster = &*self.engine.cluster;
        if let Some(node) = cluster.node(name).await?.filter(|node| node.instance == capacity.replacement) {
            change_marks(cluster, node, |marks| marks.retain(|mark| *mark != Mark::NoScaleDown)).await?;
        }
        Ok(())
    }
}
