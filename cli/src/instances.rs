//! From an instance to its Node. An instance has several when it has registered again under another name.

use std::collections::BTreeMap;

use offramp_core::{InstanceId, objects::Node};

/// The Node that each instance's kubelet serves.
pub fn live_nodes<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> BTreeMap<&'a InstanceId, &'a Node> {
    let mut live = BTreeMap::<_, &Node>::new();
    for node in nodes {
        let Some(instance) = &node.instance else { continue };
        let known = live.entry(instance).or_insert(node);
        if node.liveness() > known.liveness() {
            *known = node;
        }
    }
    live
}
