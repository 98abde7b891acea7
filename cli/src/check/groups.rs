//! What a node's labels say of its group. Kubernetes does not know a plain Auto Scaling group's name.

use std::collections::BTreeSet;

use offramp_core::{kubernetes::Node, pool::POOL_LABELS, text::some_of};

use crate::exit::Problem;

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
    let known: BTreeSet<_> = all.iter().flat_map(names).collect();
    let hint =
        if known.is_empty() { String::new() } else { format!("; the nodes' labels name {}", some_of(known)) };
    Err(Problem::misuse(
        format!("no node is known to be in group {group}{hint}"),
        "name the nodes, or leave out --group to check them all",
    ))
}
