//! Whether a new node's DaemonSet pods have started.

use jiff::{SignedDuration, Timestamp};

use crate::{
    kubernetes::{Node, Pod},
    retire::planner::{Flow, Planner},
    seconds,
};

/// How soon a DaemonSet has created its pod on a new node.
const CREATED_WITHIN: SignedDuration = seconds(60);

pub(super) fn ready_since(node: &Node) -> Timestamp {
    node.condition("Ready").and_then(|ready| ready.since).unwrap_or(node.created_at)
}

fn is_sibling(pod: &Pod, other: &Pod) -> bool {
    pod.name.namespace == other.name.namespace && pod.owner == other.owner
}

fn agents_on<'a>(planner: &Planner<'a>, node: &Node) -> Flow<Vec<&'a Pod>> {
    let pods = planner.pods_on(node)?;
    Ok(pods
        .iter()
        .filter(|pod| pod.belongs_to_node() && !pod.tied_to_node && !pod.is_terminating())
        .collect())
}

/// Returns which DaemonSet is not Ready on the new node, ignoring any that is not Ready on the old node either.
pub(super) fn unready_agent(planner: &Planner<'_>, new: &Node, old: Option<&Node>) -> Flow<Option<String>> {
    let (agents, before) =
        (agents_on(planner, new)?, old.map_or(Ok(Vec::new()), |old| agents_on(planner, old))?);
    let is_excused = |pod: &Pod| before.iter().any(|old| is_sibling(pod, old) && !old.ready);
    if let Some(pod) = agents.iter().find(|pod| !pod.ready && !is_excused(pod)) {
        let state = pod.failure_reason().map_or("not Ready".to_owned(), |reason| format!("in {reason}"));
        return Ok(Some(format!("the DaemonSet pod {} on {} is {state}", pod.name, new.name)));
    }
    let is_missing = |old: &&&Pod| {
        old.ready
            && !agents.iter().any(|pod| is_sibling(pod, old))
            && planner.now < ready_since(new) + CREATED_WITHIN
    };
    let missing = before.iter().find(is_missing).and_then(|old| old.owner.as_ref());
    Ok(missing.map(|owner| format!("{owner} has no pod on {} yet", new.name)))
}
