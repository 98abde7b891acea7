//! What a snapshot shows to be missing from it.

use std::collections::{BTreeSet, HashSet};

use offramp_core::{
    kubernetes::{Node, ObjectName, Pod},
    text::some_of,
};

use super::report::Report;
use crate::input::snapshot::{COMMAND, Snapshot};

/// The command that lists PDBs. Unlike `kubectl get pdb`, it names the kind even if there is none.
const LIST_PDBS: &str = "kubectl get --raw /apis/policy/v1/poddisruptionbudgets";

/// Returns the nodes that pods are on and that the snapshot does not have.
pub fn unlisted_nodes(snapshot: &Snapshot) -> BTreeSet<&String> {
    let listed: HashSet<_> = snapshot.nodes.iter().map(|node| &node.name).collect();
    snapshot.pods.iter().filter_map(|pod| pod.node.as_ref()).filter(|name| !listed.contains(name)).collect()
}

impl Report {
    /// Records what the snapshot lacks. `unlisted` are nodes that may be among `checked` and are known only by name.
    pub fn add_gaps_of(&mut self, snapshot: &Snapshot, checked: &[&Node], unlisted: &BTreeSet<&String>) {
        let names: HashSet<_> = checked.iter().map(|node| &node.name).collect();
        let is_checked = |pod: &&Pod| pod.node.as_ref().is_some_and(|node| names.contains(node));
        let claims = snapshot.claims_without_volumes(snapshot.pods.iter().filter(is_checked));
        let gaps = [
            (!unlisted.is_empty())
                .then(|| format!("nodes could not be checked, as the snapshot lacks {}", some_of(unlisted))),
            missing_pods(snapshot, &self.pdbs_with_unseen_pods),
            (!claims.is_empty()).then(|| {
                let claims = some_of(&claims);
                format!("volumes could not be checked, as the snapshot has no PersistentVolume for {claims}")
            }),
            snapshot.has_further_pages.then(|| "a list in the snapshot is only its first page".to_owned()),
        ];
        gaps.into_iter().flatten().for_each(|gap| self.lacks(format!("{gap}; make it with: {COMMAND}")));
        if !snapshot.pdbs.is_empty() || snapshot.listed_kinds.contains("PodDisruptionBudget") {
            return;
        }
        let remedy =
            format!("To include them, or to show that there are none, add the output of: {LIST_PDBS}");
        if leaves_kinds_out(snapshot) {
            self.lacks(format!(
                "PDBs could not be checked, as the snapshot was made without some kinds. {remedy}"
            ));
        } else {
            // kubectl writes the same list for a cluster that has none as for a role that may not list them.
            self.unchecked
                .push(format!("the snapshot has no PDBs, as when your role may not list them. {remedy}"));
        }
    }
}

/// Whether the snapshot was not made by [`COMMAND`], so that a kind's absence says nothing of the cluster.
fn leaves_kinds_out(snapshot: &Snapshot) -> bool {
    let is_from_cluster_info = snapshot.listed_kinds.contains("Pod");
    is_from_cluster_info
        || (snapshot.deployments.is_empty() && snapshot.pods.iter().any(|pod| pod.deployment().is_some()))
}

fn missing_pods(snapshot: &Snapshot, pdbs: &[ObjectName]) -> Option<String> {
    let Some(first) = snapshot.pods.first() else {
        return Some("pods could not be checked, as the snapshot has none".to_owned());
    };
    // A kubelet reports a boot id, and its node has a network agent.
    let lacks_agents = snapshot
        .nodes
        .iter()
        .any(|node| node.boot_id.is_some() && node.instance.is_some() && !node.is_out_of_scope())
        && !snapshot.pods.iter().any(Pod::belongs_to_node);
    let namespace = &first.name.namespace;
    if lacks_agents && snapshot.pods.iter().all(|pod| pod.name.namespace == *namespace) {
        return Some(format!(
            "the snapshot has only the pods of namespace {namespace}, and no node's agents"
        ));
    }
    (!pdbs.is_empty()).then(|| format!("the snapshot lacks the pods that PDB {} counts", some_of(pdbs)))
}
