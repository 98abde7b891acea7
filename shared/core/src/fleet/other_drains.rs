//! Finds the pods that can never be evicted from a node that someone else has cordoned.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::Machines;
use crate::{
    aws::ZonalShift,
    kubernetes::{Pdb, Pod, node_changes},
    record::blocker::{Blocker, Reason, diagnosis::Surroundings},
};

pub fn cordoned_nodes<'a>(machines: &Machines<'a>) -> BTreeSet<&'a String> {
    let nodes = machines.values().filter(|machine| machine.in_service()).filter_map(|machine| machine.node);
    nodes.filter(|node| node_changes::cordoned_by_another(node)).map(|node| &node.name).collect()
}

/// Returns the namespaces in which a PDB allows nothing, or may overlap with another.
pub fn namespaces_to_read(pdbs: &[Pdb]) -> BTreeSet<&String> {
    let may_overlap =
        |namespace: &String| pdbs.iter().filter(|pdb| pdb.name.namespace == *namespace).count() > 1;
    let suspects = pdbs.iter().filter(|pdb| pdb.allowed == 0 || may_overlap(&pdb.name.namespace));
    suspects.map(|pdb| &pdb.name.namespace).collect()
}

/// Whether [`lasting_blocker`] depends on the unready pods of the pod's namespace.
pub fn needs_peers(pod: &Pod, pdbs: &[Pdb], now: Timestamp) -> bool {
    obstacle(pod, pdbs, &[], now).is_some_and(|blocker| blocker.reason == Reason::PdbProgressing)
}

pub fn lasting_blocker(pod: &Pod, pdbs: &[Pdb], peers: &[Pod], now: Timestamp) -> Option<Blocker> {
    use Reason::{PdbHeldByUnreadyPods, PdbNeverAllows, PdbsOverlap};
    obstacle(pod, pdbs, peers, now)
        .filter(|blocker| matches!(blocker.reason, PdbNeverAllows | PdbsOverlap | PdbHeldByUnreadyPods))
}

/// Returns `held`, emptied during a cluster's zonal shift, or `None` if there is a cordon and shifts are unreadable.
/// EKS's cordons for a shift are not drains, and cannot be told from anyone else's.
pub fn outside_zonal_shifts(
    held: Option<BTreeMap<String, Vec<Blocker>>>,
    machines: &Machines<'_>,
    shifts: Option<&Result<Vec<ZonalShift>, String>>,
) -> Option<BTreeMap<String, Vec<Blocker>>> {
    match shifts {
        Some(Ok(shifts)) if shifts.iter().any(|shift| shift.group.is_none()) => Some(BTreeMap::new()),
        Some(Err(_)) if has_cordon(machines) => None,
        _ => held,
    }
}

pub(super) fn has_cordon(machines: &Machines<'_>) -> bool {
    machines.values().filter_map(|machine| machine.node).any(node_changes::cordoned_by_another)
}

fn obstacle(pod: &Pod, pdbs: &[Pdb], peers: &[Pod], now: Timestamp) -> Option<Blocker> {
    let is_to_evict = pod.must_leave() && !pod.is_terminating();
    is_to_evict.then(|| Surroundings { node: None, pdbs, peers, now }.obstacle(pod, None))?
}
