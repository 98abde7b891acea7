//! What a pod asks of the other pods on a node or in a zone, as the scheduler enforces it.

use super::Selector;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Neighbours {
    /// Required anti-affinity: no such pod may be in the domain.
    pub apart_from: Vec<PodsInDomain>,
    /// Required affinity: one such pod must be in the domain.
    pub beside: Vec<PodsInDomain>,
    /// `DoNotSchedule` spread constraints, each with its `maxSkew`.
    pub spread: Vec<(PodsInDomain, u32)>,
    /// The first constraint that is not modelled, by its field's name.
    pub unmodelled: Option<&'static str>,
}

/// Pods of the same namespace, on the nodes that share a label's value.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PodsInDomain {
    pub selector: Selector,
    pub topology_key: String,
}
