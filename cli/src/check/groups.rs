//! What a node's labels say of its group. Kubernetes does not know a plain Auto Scaling group's name.

use offramp_core::{kubernetes::Node, pool::POOL_LABELS};

use crate::{exit::Problem, input::names::unknown_name};

pub fn names(node: &Node) -> impl Iterator<Item = &str> {
    POOL_LABELS.iter().filter_map(|label| node.labels.get(*label)).map(String::as_str)
}

pub fn labelled<'a>(group: &str, nodes: &'a [Node]) -> Vec<&'a Node> {
    nodes.iter().filter(|node| names(node).any(|name| name == group)).collect()
}

/// Returns `members`, or an error if there are none, so that a misspelt group never passes a check.
pub fn require_members<'a>(
    group: &str,
    all: &[Node],
    members: Vec<&'a Node>,
) -> Result<Vec<&'a Node>, Problem> {
    if !members.is_empty() {
        return Ok(members);
    }
    Err(unknown_name(
        &format!("no node is known to be in group {group}"),
        group,
        all.iter().flat_map(names),
        "name the nodes, or leave out --group to check them all",
    ))
}
