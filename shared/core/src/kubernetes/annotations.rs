//! The annotations with which people and other tools ask something of Offramp on a Node.

use crate::kubernetes::{
    Node,
    node_changes::{NO_DISRUPTION_ANNOTATION, NO_SCALE_DOWN_ANNOTATION, NodeChange},
};

/// The annotation that a person sets on a node to ask for its retirement. The value is the reason.
pub const RETIRE_ANNOTATION: &str = "offramp/retire";
pub const DO_NOT_REPAIR: &str = "karpenter.sh/do-not-repair";
/// The prefix of the annotations with which other parties hold a node's drain or termination.
pub const HOLD_PREFIX: &str = "hold.offramp/";

/// The step of a retirement that waits for a hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HeldStep {
    Drain,
    Terminate,
}

/// Returns the key of each hold on the node, and the step that it holds: the drain, unless the value is `terminate`.
pub fn holds(node: &Node) -> impl Iterator<Item = (&str, HeldStep)> {
    node.annotations.iter().filter(|(key, _)| key.starts_with(HOLD_PREFIX)).map(|(key, value)| {
        let is_later = value.trim().eq_ignore_ascii_case("terminate");
        (key.as_str(), if is_later { HeldStep::Terminate } else { HeldStep::Drain })
    })
}

pub fn vetoes_repair(node: &Node) -> bool {
    node.annotations.get(DO_NOT_REPAIR).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// Returns the key of the node's do-not-disrupt annotation, unless Offramp set it itself.
pub fn do_not_disrupt(node: &Node) -> Option<&'static str> {
    [
        ("offramp/do-not-disrupt", None),
        (NO_DISRUPTION_ANNOTATION, Some(NodeChange::NoDisruption)),
        (NO_SCALE_DOWN_ANNOTATION, Some(NodeChange::NoScaleDown)),
    ]
    .into_iter()
    .filter(|(key, _)| node.annotations.get(*key).is_some_and(|value| value.eq_ignore_ascii_case("true")))
    .find_map(|(key, change)| change.is_none_or(|change| !change.is_ours_on(node)).then_some(key))
}
