//! Finds the claims whose data would go with a node.

use std::collections::BTreeMap;

use offramp_core::{
    InstanceId,
    kubernetes::{Host, Node, ObjectName, Pod, Volume},
};

/// A cluster's bound volumes, and the nodes that could have them.
#[derive(Default)]
pub struct Storage<'a> {
    pinned: Vec<Volume>,
    nodes: &'a [Node],
    names: BTreeMap<&'a InstanceId, Vec<String>>,
}

impl<'a> Storage<'a> {
    /// Indexes the pinned volumes. `nodes` must be all of the cluster's.
    pub fn new(volumes: &[Volume], nodes: &'a [Node]) -> Self {
        let mut names = BTreeMap::<_, Vec<_>>::new();
        for node in nodes {
            if let Some(instance) = &node.instance {
                names.entry(instance).or_default().push(node.name.clone());
            }
        }
        Self { pinned: volumes.iter().filter(|volume| volume.is_pinned()).cloned().collect(), nodes, names }
    }

    /// Returns the claims whose volumes exist only on this node's machine. `pods` are those on the node.
    pub fn claims_only_on(&self, node: &Node, pods: &[&Pod]) -> Vec<ObjectName> {
        let host = Host {
            node: Some(node),
            names: node.instance.as_ref().and_then(|id| self.names.get(id)).cloned().unwrap_or_default(),
            claims: pods
                .iter()
                .filter(|pod| !pod.belongs_to_node())
                .flat_map(|pod| pod.claim_names())
                .collect(),
        };
        let mut claims = host.local_claims(&self.pinned, self.nodes);
        let goes_with = |pod: &&Pod, claim: &ObjectName| {
            pod.name.namespace == claim.namespace && pod.ephemeral_claims.contains(&claim.name)
        };
        claims.retain(|claim| !pods.iter().any(|pod| goes_with(pod, claim)));
        claims
    }
}
