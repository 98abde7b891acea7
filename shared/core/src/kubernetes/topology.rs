//! Whether a node meets a pod's affinity, anti-affinity and spread constraints.

use std::collections::BTreeMap;

use super::{Node, Pod, PodIndex, PodsInDomain};

/// How many pods match each of one pod's constraints, by topology domain.
pub struct Topology<'a> {
    /// For each constraint, its label and how many matching pods each of the label's values has.
    apart_from: Vec<Counts<'a>>,
    beside: Vec<Counts<'a>>,
    /// The counts for each spread constraint, with the most that a domain may hold before the pod is added.
    spread: Vec<(Counts<'a>, usize)>,
}

type Counts<'a> = (&'a str, BTreeMap<&'a str, usize>);

impl<'a> Topology<'a> {
    /// Counts the pods for each of `pod`'s constraints. `host_of` gives the node on which a pod is counted. `nodes` is
    /// called only for a spread constraint.
    pub fn around<Nodes: Iterator<Item = &'a Node>>(
        pod: &'a Pod,
        pods: &PodIndex<'_>,
        host_of: impl Fn(&Pod) -> Option<&'a Node>,
        nodes: impl Fn() -> Nodes,
    ) -> Self {
        let count = |term: &'a PodsInDomain| {
            let mut counts = BTreeMap::<&str, usize>::new();
            let others = pods.matching(&pod.name.namespace, &term.selector).into_iter();
            let hosts =
                others.filter(|other| other.name != pod.name && !other.is_finished()).filter_map(&host_of);
            hosts
                .filter_map(|node| node.labels.get(&term.topology_key))
                .for_each(|domain| *counts.entry(domain).or_default() += 1);
            (term.topology_key.as_str(), counts)
        };
        let with_limit = |(term, max_skew): &'a (PodsInDomain, u32)| {
            let (key, counts) = count(term);
            // By default a cordoned or tainted node's domain still counts.
            let domains =
                nodes().filter(|node| pod.placement.selects(node)).filter_map(|node| node.labels.get(key));
            let mut held = domains.map(|domain| counts.get(domain.as_str()).copied().unwrap_or(0));
            let fewest = held.try_fold(usize::MAX, |fewest, count| (count > 0).then_some(fewest.min(count)));
            let itself = usize::from(term.selector.matches(&pod.labels));
            ((key, counts), fewest.unwrap_or(0).saturating_add(*max_skew as usize).saturating_sub(itself))
        };
        let asked = pod.placement.neighbours.as_deref().into_iter();
        // The first of a set of pods that want to be together may go anywhere.
        let beside = asked.clone().flat_map(|it| &it.beside).map(|term| (term, count(term)));
        Self {
            apart_from: asked.clone().flat_map(|it| &it.apart_from).map(count).collect(),
            beside: beside
                .filter(|(term, (_, counts))| !(counts.is_empty() && term.selector.matches(&pod.labels)))
                .map(|(_, counts)| counts)
                .collect(),
            spread: asked.flat_map(|it| &it.spread).map(with_limit).collect(),
        }
    }

    pub fn admits(&self, node: &Node) -> bool {
        let near = |(key, counts): &Counts<'_>| {
            node.labels.get(*key).map(|domain| counts.get(domain.as_str()).copied().unwrap_or(0))
        };
        self.apart_from.iter().all(|counts| near(counts).unwrap_or(0) == 0)
            && self.beside.iter().all(|counts| near(counts).is_some_and(|count| count > 0))
            && self.spread.iter().all(|(counts, most)| near(counts).is_some_and(|count| count <= *most))
    }
}
