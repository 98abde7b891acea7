//! Takes Offramp's changes off nodes and pods.

use crate::{
    kubernetes::node_changes::{self, NodeChange},
    record::EntryKind,
    retire::{
        planner::{Flow, Planner},
        requests::{NodePatch, PatchNode, SetDetached, WhichNode},
    },
};

/// Puts the node's detached pods back in their ReplicaSets. What fails here is left to the next sweep.
pub(super) fn put_pods_back(planner: &Planner<'_>) -> Flow {
    let Some(node) = planner.node_at_start()?.filter(|node| NodeChange::DetachedPods.is_ours_on(node)) else {
        return Ok(());
    };
    let mut detached =
        planner.pods_on(node)?.iter().filter(|pod| pod.detached.is_some() && !pod.is_terminating());
    detached.try_for_each(|pod| planner.act(SetDetached { pod: pod.clone(), detached: None }))
}

/// Removes Offramp's changes from the node. Some are left for a sweep to check and remove: the mark for detached pods,
/// and the protection of a node that is another's replacement, or that pods are to come back to.
pub(super) fn restore_node(planner: &mut Planner<'_>) -> Flow {
    let was_out = planner.node_at_start()?.is_some_and(|node| NodeChange::Retiring.is_ours_on(node));
    let was_admitted = planner.status().admitted_for().is_some();
    let is_own = |change: &NodeChange| match change {
        NodeChange::NoScaleDown => was_admitted,
        // Karpenter would remove the empty node before the pods are back.
        NodeChange::NoDisruption => {
            was_admitted && planner.status().surge.as_ref().is_none_or(|it| it.replacement().is_none())
        }
        change => *change != NodeChange::DetachedPods,
    };
    planner.patch_own_node(NodePatch::removing(node_changes::all().filter(is_own)))?;
    if was_out {
        planner.note(EntryKind::Undone, "removed Offramp's cordon, taints and label from the node");
    }
    Ok(())
}

/// A NodePool's node keeps its mark until a sweep finds that no Roll needs it, since Karpenter consolidates in seconds.
pub(super) fn restore_replacement_node(planner: &Planner<'_>) -> Flow {
    let of_group = planner.status().surge.as_ref().filter(|surge| surge.node_claim.is_none());
    let Some(new) = of_group.and_then(|surge| surge.replacement()) else { return Ok(()) };
    let node = WhichNode::Named(new.node.clone(), new.instance.clone());
    planner.act(PatchNode { node, patch: NodePatch::removing([NodeChange::NoScaleDown]) })
}
