//! Everything that Offramp does to a Node object, and how it is undone.
//!
//! Each change is written together with an annotation that lists it. The node itself thus says what is ours
//! to undo, whatever crashed or was deleted meanwhile, and a change that someone else had made is never listed.

use std::collections::BTreeSet;

use crate::kubernetes::{NODE_GROUP_LABEL, Node, Taint};

/// The annotation that lists the changes that Offramp made to a node.
pub const CHANGES_ANNOTATION: &str = "offramp/marks";
pub const RETIRING_TAINT: &str = "offramp/retiring";
pub const NEXT_TAINT: &str = "offramp/next";
pub const OUT_OF_SERVICE_TAINT: &str = "node.kubernetes.io/out-of-service";
pub const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub const NO_SCALE_DOWN_ANNOTATION: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
pub const NO_DISRUPTION_ANNOTATION: &str = "karpenter.sh/do-not-disrupt";
/// The annotation that saves a false value of [`EXCLUDE_LABEL`] while Offramp has overwritten it.
const EXCLUSION_WAS_ANNOTATION: &str = "offramp/exclusion-was";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeChange {
    Cordon,
    Retiring,
    /// The label that takes the node out of the load balancers.
    Excluded,
    OutOfService,
    /// A soft taint on a node that waits its turn.
    Next,
    /// The annotation that keeps Cluster Autoscaler from removing the old node or its replacement.
    NoScaleDown,
    NthSpot,
    NthRebalance,
    NthMaintenance,
    NthLifecycle,
    /// A mark that some of its pods may be detached from their ReplicaSets, so that a sweep puts them back.
    DetachedPods,
    /// A mark that AWS is about to take the instance, so that other drains let its pods go first.
    Interrupted,
    /// The annotation that keeps Karpenter from removing a drained node that a back-out may need.
    NoDisruption,
    /// A soft taint on a node whose image has failed.
    FailedImage,
}

pub type NodeChanges = BTreeSet<NodeChange>;

enum Form {
    Cordon,
    Exclusion,
    Annotation(&'static str),
    Taint { key: &'static str, value: Option<&'static str>, effect: &'static str },
}

/// Returns a `PreferNoSchedule` taint. The cordon keeps pods away; a hard taint would also keep out DaemonSet pods,
/// such as a CSI node plugin that is replaced during the drain.
const fn taint(key: &'static str) -> Form {
    Form::Taint { key, value: None, effect: "PreferNoSchedule" }
}

/// Each change with its name and its form on the Node. The names are stored on nodes and must not change.
const FORMS: [(NodeChange, &str, Form); 14] = [
    (NodeChange::Cordon, "cordon", Form::Cordon),
    (NodeChange::Retiring, "retiring", taint(RETIRING_TAINT)),
    (NodeChange::Excluded, "excluded", Form::Exclusion),
    (
        NodeChange::OutOfService,
        "out-of-service",
        Form::Taint { key: OUT_OF_SERVICE_TAINT, value: Some("nodeshutdown"), effect: "NoExecute" },
    ),
    (NodeChange::Next, "next", taint(NEXT_TAINT)),
    (NodeChange::NoScaleDown, "no-scale-down", Form::Annotation(NO_SCALE_DOWN_ANNOTATION)),
    (NodeChange::NthSpot, "nth-spot", taint("aws-node-termination-handler/spot-itn")),
    (
        NodeChange::NthRebalance,
        "nth-rebalance",
        taint("aws-node-termination-handler/rebalance-recommendation"),
    ),
    (
        NodeChange::NthMaintenance,
        "nth-maintenance",
        taint("aws-node-termination-handler/scheduled-maintenance"),
    ),
    (
        NodeChange::NthLifecycle,
        "nth-lifecycle",
        taint("aws-node-termination-handler/asg-lifecycle-termination"),
    ),
    (NodeChange::DetachedPods, "detached-pods", Form::Annotation("offramp/detached-pods")),
    (NodeChange::Interrupted, "interrupted", Form::Annotation("offramp/interrupted")),
    (NodeChange::NoDisruption, "no-disruption", Form::Annotation(NO_DISRUPTION_ANNOTATION)),
    (NodeChange::FailedImage, "failed-image", taint("offramp/failed-image")),
];

impl Form {
    fn is_on(&self, node: &Node) -> bool {
        match *self {
            Self::Cordon => node.unschedulable,
            Self::Exclusion => is_excluded(node),
            Self::Annotation(key) => node.annotations.contains_key(key),
            Self::Taint { key, .. } => node.has_taint(key),
        }
    }

    fn set(&self, node: &mut Node, on: bool) {
        match *self {
            Self::Cordon => node.unschedulable = on,
            Self::Exclusion if on => {
                let was = node.labels.insert(EXCLUDE_LABEL.into(), "true".into());
                node.annotations.extend(was.map(|was| (EXCLUSION_WAS_ANNOTATION.into(), was)));
            }
            Self::Exclusion => {
                node.labels.remove(EXCLUDE_LABEL);
                let was = node.annotations.remove(EXCLUSION_WAS_ANNOTATION);
                node.labels.extend(was.map(|was| (EXCLUDE_LABEL.into(), was)));
            }
            Self::Annotation(key) if on => drop(node.annotations.insert(key.into(), "true".into())),
            Self::Annotation(key) => drop(node.annotations.remove(key)),
            Self::Taint { key, value, effect } if on => node.taints.push(Taint {
                key: key.into(),
                value: value.map(Into::into),
                effect: effect.into(),
                time_added: None,
            }),
            Self::Taint { key, .. } => node.taints.retain(|taint| taint.key != key),
        }
    }
}

impl NodeChange {
    pub(crate) fn is_ours_on(self, node: &Node) -> bool {
        ours(node).contains(&self)
    }
}

pub fn all() -> impl Iterator<Item = NodeChange> {
    FORMS.iter().map(|(change, ..)| *change)
}

/// Returns the changes that Offramp made to this node.
pub fn ours(node: &Node) -> NodeChanges {
    let listed = node.annotations.get(CHANGES_ANNOTATION).map_or("", String::as_str);
    FORMS
        .iter()
        .filter(|(_, name, _)| listed.split(',').any(|l| l == *name))
        .map(|(change, ..)| *change)
        .collect()
}

/// Returns the node with exactly these changes of ours, or `None` if it is that way already.
pub fn with_changes(node: &Node, wanted: &NodeChanges) -> Option<Node> {
    let held = ours(node);
    if held.is_empty() && wanted.is_empty() {
        return None;
    }
    let mut changed = node.clone();
    let mut names = Vec::new();
    for (change, name, form) in &FORMS {
        match (wanted.contains(change), held.contains(change), form.is_on(node)) {
            (true, _, false) => {
                form.set(&mut changed, true);
                names.push(*name);
            }
            (true, true, true) => names.push(*name),
            (false, true, _) => form.set(&mut changed, false),
            (_, false, _) => {}
        }
    }
    if names.is_empty() {
        changed.annotations.remove(CHANGES_ANNOTATION);
    } else {
        changed.annotations.insert(CHANGES_ANNOTATION.into(), names.join(","));
    }
    (changed != *node).then_some(changed)
}

/// Whether Offramp is draining the node, or has drained it.
pub fn is_retiring(node: &Node) -> bool {
    ours(node).iter().any(|change| matches!(change, NodeChange::Cordon | NodeChange::Retiring))
}

/// How long a node's pods can expect to stay, from the shortest time to the longest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outlook {
    /// Offramp drains it, and has minutes at most.
    Interrupted,
    /// Offramp drains it, by the same rules as any other node.
    Retiring,
    /// Offramp drains it and could not mark it, so only its Retirement says so. [`Self::of`] never returns this.
    Unmarked,
    /// Offramp drains it, and it has also failed or is someone else's to drain. Its pods may go at any time.
    Contested,
    /// It has failed, or someone else drains it or has marked it for removal. Its pods may go at any time.
    Uncertain,
    Lasting,
}

impl Outlook {
    pub fn of(node: &Node) -> Self {
        let is_true = |kind| node.condition(kind).is_some_and(|it| it.status == "True");
        let is_marked = node.deleting
            || node.is_disrupted_by_karpenter()
            || node.has_taint("ToBeDeletedByClusterAutoscaler")
            || node.has_taint(OUT_OF_SERVICE_TAINT)
            || ["DrainInProgress", "Drained", "MaintenanceInProgress"].into_iter().any(is_true)
            || cordoned_by_another(node);
        match (is_retiring(node), is_marked || !node.is_ready()) {
            _ if NodeChange::Interrupted.is_ours_on(node) => Self::Interrupted,
            (true, false) => Self::Retiring,
            (true, true) => Self::Contested,
            (false, true) => Self::Uncertain,
            (false, false) => Self::Lasting,
        }
    }

    /// Returns the rank of a node that is being drained. It goes by the marks alone, as those are what other drains see.
    pub fn of_draining(node: &Node) -> Self {
        match Self::of(node) {
            Self::Interrupted => Self::Interrupted,
            Self::Retiring | Self::Contested => Self::Retiring,
            Self::Unmarked | Self::Uncertain | Self::Lasting => Self::Unmarked,
        }
    }
}

/// Whether the node is excluded from load balancers. The service controller ignores a label that parses as false.
pub fn is_excluded(node: &Node) -> bool {
    node.labels
        .get(EXCLUDE_LABEL)
        .is_some_and(|value| !matches!(&**value, "0" | "f" | "F" | "false" | "False" | "FALSE"))
}

pub fn cordoned_by_another(node: &Node) -> bool {
    let is_by_another = node.unschedulable && !NodeChange::Cordon.is_ours_on(node);
    (is_by_another || has_update_taint(node)) && !is_in_impaired_zone(node)
}

pub fn is_cordoned(node: &Node) -> bool {
    node.unschedulable || has_update_taint(node)
}

/// Whether the node has the taint that EKS's update may use in place of a cordon.
fn has_update_taint(node: &Node) -> bool {
    node.taints.iter().any(|it| it.key == NODE_GROUP_LABEL && it.value.as_deref() == Some("unschedulable"))
}

/// Whether EKS has cordoned the node for a zonal shift, during which its pods are meant to stay.
pub fn is_in_impaired_zone(node: &Node) -> bool {
    node.taints.iter().any(|taint| taint.key == "eks-arc-zonal-shift/impaired-zone")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::annotations::do_not_disrupt;

    fn every_change() -> NodeChanges {
        all().collect()
    }

    #[test]
    fn undoing_restores_the_node_exactly() {
        let node = Node::default();
        let changed = with_changes(&node, &every_change()).unwrap();
        assert_eq!(ours(&changed), every_change());
        assert_eq!(with_changes(&changed, &every_change()), None);
        assert_eq!(with_changes(&changed, &NodeChanges::new()), Some(node));
    }

    #[test]
    fn what_someone_else_had_set_stays() {
        let mut node = Node { unschedulable: true, ..Node::default() };
        node.labels.insert(EXCLUDE_LABEL.into(), "theirs".into());
        node.annotations.insert(NO_SCALE_DOWN_ANNOTATION.into(), "true".into());
        let changed = with_changes(&node, &every_change()).unwrap();
        assert!(cordoned_by_another(&changed));
        assert_eq!(do_not_disrupt(&changed), Some(NO_SCALE_DOWN_ANNOTATION));
        assert_eq!(with_changes(&changed, &NodeChanges::new()), Some(node));
    }

    #[test]
    fn an_exclusion_label_that_says_false_is_overwritten_and_then_restored() {
        let node = Node { labels: [(EXCLUDE_LABEL.into(), "False".into())].into(), ..Node::default() };
        let changed = with_changes(&node, &every_change()).unwrap();
        assert_eq!(changed.labels[EXCLUDE_LABEL], "true");
        assert_eq!(with_changes(&changed, &NodeChanges::new()), Some(node));
    }

    #[test]
    fn our_own_annotations_are_no_request_to_leave_the_node_be() {
        let changed = with_changes(&Node::default(), &every_change()).unwrap();
        assert_eq!(do_not_disrupt(&changed), None);
    }
}
