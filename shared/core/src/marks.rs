//! Everything that Offramp does to a Node object, and how it is undone.
//!
//! Each change is written together with an annotation that lists it. The node itself thus says what is ours
//! to undo, whatever crashed or was deleted meanwhile, and a mark that someone else had set is never listed.

use std::collections::BTreeSet;

use crate::objects::{Node, Taint};

/// Lists the marks that Offramp put on a node.
pub const MARKS_ANNOTATION: &str = "offramp/marks";
/// A person sets this on a node to ask for its retirement. The value is the reason.
pub const RETIRE_ANNOTATION: &str = "offramp/retire";
pub const RETIRING_TAINT: &str = "offramp/retiring";
pub const NEXT_TAINT: &str = "offramp/next";
pub const OUT_OF_SERVICE_TAINT: &str = "node.kubernetes.io/out-of-service";
pub const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub const NO_SCALE_DOWN_ANNOTATION: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
/// Keeps a value of [`EXCLUDE_LABEL`] that means false, while ours stands in for it.
const EXCLUSION_WAS_ANNOTATION: &str = "offramp/exclusion-was";
pub const DO_NOT_REPAIR: &str = "karpenter.sh/do-not-repair";
/// With a name after it, another party's annotation that holds a node's drain or termination.
pub const HOLD_PREFIX: &str = "hold.offramp/";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Cordon,
    Retiring,
    /// Out of the load balancers.
    Excluded,
    OutOfService,
    /// A soft taint on a node that waits its turn.
    Next,
    /// Cluster Autoscaler leaves both nodes of a replacement alone.
    NoScaleDown,
    NthSpot,
    NthRebalance,
    NthMaintenance,
    NthLifecycle,
    /// Some of its pods may have been taken from their ReplicaSets, which a sweep then puts back.
    DetachedPods,
}

pub type Marks = BTreeSet<Mark>;

enum Form {
    Cordon,
    Exclusion,
    Annotation(&'static str),
    Taint { key: &'static str, value: Option<&'static str>, effect: &'static str },
}

/// The cordon keeps pods away. A hard taint would also keep out DaemonSet pods, such as a CSI node plugin
/// that is replaced during the drain.
const fn taint(key: &'static str) -> Form {
    Form::Taint { key, value: None, effect: "PreferNoSchedule" }
}

/// The names are stored on nodes and must stay as they are.
const FORMS: [(Mark, &str, Form); 11] = [
    (Mark::Cordon, "cordon", Form::Cordon),
    (Mark::Retiring, "retiring", taint(RETIRING_TAINT)),
    (Mark::Excluded, "excluded", Form::Exclusion),
    (
        Mark::OutOfService,
        "out-of-service",
        Form::Taint { key: OUT_OF_SERVICE_TAINT, value: Some("nodeshutdown"), effect: "NoExecute" },
    ),
    (Mark::Next, "next", taint(NEXT_TAINT)),
    (Mark::NoScaleDown, "no-scale-down", Form::Annotation(NO_SCALE_DOWN_ANNOTATION)),
    (Mark::NthSpot, "nth-spot", taint("aws-node-termination-handler/spot-itn")),
    (Mark::NthRebalance, "nth-rebalance", taint("aws-node-termination-handler/rebalance-recommendation")),
    (Mark::NthMaintenance, "nth-maintenance", taint("aws-node-termination-handler/scheduled-maintenance")),
    (Mark::NthLifecycle, "nth-lifecycle", taint("aws-node-termination-handler/asg-lifecycle-termination")),
    (Mark::DetachedPods, "detached-pods", Form::Annotation("offramp/detached-pods")),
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

pub fn all() -> impl Iterator<Item = Mark> {
    FORMS.iter().map(|(mark, ..)| *mark)
}

/// The marks that Offramp put on this node.
pub fn ours(node: &Node) -> Marks {
    let listed = node.annotations.get(MARKS_ANNOTATION).map_or("", String::as_str);
    FORMS
        .iter()
        .filter(|(_, name, _)| listed.split(',').any(|l| l == *name))
        .map(|(mark, ..)| *mark)
        .collect()
}

/// The node with exactly these marks of ours, or `None` if it is that way already.
pub fn with_marks(node: &Node, wanted: &Marks) -> Option<Node> {
    let held = ours(node);
    if held.is_empty() && wanted.is_empty() {
        return None;
    }
    let mut changed = node.clone();
    let mut names = Vec::new();
    for (mark, name, form) in &FORMS {
        match (wanted.contains(mark), held.contains(mark), form.is_on(node)) {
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
        changed.annotations.remove(MARKS_ANNOTATION);
    } else {
        changed.annotations.insert(MARKS_ANNOTATION.into(), names.join(","));
    }
    (changed != *node).then_some(changed)
}

/// Offramp drains it, or has.
pub fn is_retiring(node: &Node) -> bool {
    ours(node).iter().any(|mark| matches!(mark, Mark::Cordon | Mark::Retiring))
}

/// The step of a retirement that waits for a hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HeldStep {
    Drain,
    Terminate,
}

/// The keys of the node's holds. A value that names neither step holds the earlier one.
pub fn holds(node: &Node) -> impl Iterator<Item = (&str, HeldStep)> {
    node.annotations.iter().filter(|(key, _)| key.starts_with(HOLD_PREFIX)).map(|(key, value)| {
        let is_later = value.trim().eq_ignore_ascii_case("terminate");
        (key.as_str(), if is_later { HeldStep::Terminate } else { HeldStep::Drain })
    })
}

/// The service controller keeps a node in its load balancers if the label's value is one of Go's words for false.
pub fn is_excluded(node: &Node) -> bool {
    node.labels
        .get(EXCLUDE_LABEL)
        .is_some_and(|value| !matches!(&**value, "0" | "f" | "F" | "false" | "False" | "FALSE"))
}

pub fn vetoes_repair(node: &Node) -> bool {
    node.annotations.get(DO_NOT_REPAIR).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

pub fn cordoned_by_another(node: &Node) -> bool {
    node.unschedulable && !ours(node).contains(&Mark::Cordon) && !is_in_impaired_zone(node)
}

/// EKS has cordoned it for a zonal shift, and means its pods to stay.
pub fn is_in_impaired_zone(node: &Node) -> bool {
    node.taints.iter().any(|taint| taint.key == "eks-arc-zonal-shift/impaired-zone")
}

/// The key of the annotation with which someone asks to leave this node be.
pub fn do_not_disrupt(node: &Node) -> Option<&'static str> {
    ["offramp/do-not-disrupt", "karpenter.sh/do-not-disrupt", NO_SCALE_DOWN_ANNOTATION]
        .into_iter()
        .filter(|key| node.annotations.get(*key).is_some_and(|value| value.eq_ignore_ascii_case("true")))
        .find(|key| *key != NO_SCALE_DOWN_ANNOTATION || !ours(node).contains(&Mark::NoScaleDown))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_mark() -> Marks {
        all().collect()
    }

    #[test]
    fn undoing_restores_the_node_exactly() {
        let node = Node::default();
        let marked = with_marks(&node, &every_mark()).unwrap();
        assert_eq!(ours(&marked), every_mark());
        assert_eq!(with_marks(&marked, &every_mark()), None);
        assert_eq!(with_marks(&marked, &Marks::new()), Some(node));
    }

    #[test]
    fn what_someone_else_had_set_stays() {
        let mut node = Node { unschedulable: true, ..Node::default() };
        node.labels.insert(EXCLUDE_LABEL.into(), "theirs".into());
        node.annotations.insert(NO_SCALE_DOWN_ANNOTATION.into(), "true".into());
        let marked = with_marks(&node, &every_mark()).unwrap();
        assert!(cordoned_by_another(&marked));
        assert_eq!(do_not_disrupt(&marked), Some(NO_SCALE_DOWN_ANNOTATION));
        assert_eq!(with_marks(&marked, &Marks::new()), Some(node));
    }

    #[test]
    fn an_exclusion_label_that_says_false_is_overwritten_and_then_restored() {
        let node = Node { labels: [(EXCLUDE_LABEL.into(), "False".into())].into(), ..Node::default() };
        let marked = with_marks(&node, &every_mark()).unwrap();
        assert_eq!(marked.labels[EXCLUDE_LABEL], "true");
        assert_eq!(with_marks(&marked, &Marks::new()), Some(node));
    }

    #[test]
    fn our_own_scale_down_mark_is_no_request_to_leave_the_node_be() {
        let marked = with_marks(&Node::default(), &Marks::from([Mark::NoScaleDown])).unwrap();
        assert_eq!(do_not_disrupt(&marked), None);
    }
}
