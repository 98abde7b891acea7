//! Whether a node's pods would fit on the other nodes, by the scheduler's required constraints.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::kubernetes::{
    Node, ObjectName, Pod, PodIndex, Resources, Topology, Volume, node_changes::Outlook,
};

const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";

pub struct Room<'a> {
    /// The nodes that take pods and what each has free, the emptiest first.
    free: Vec<(&'a Node, Resources)>,
    nodes: BTreeMap<&'a str, &'a Node>,
    volumes: BTreeMap<&'a ObjectName, &'a Volume>,
}

/// Whether the pod only reserves room: its priority is negative, so other pods preempt it.
fn is_placeholder(pod: &Pod) -> bool {
    pod.priority < 0
}

/// Whether the pod's workload would lose a Ready replica if no other node had room for it.
pub fn needs_room(pod: &Pod) -> bool {
    pod.workload().is_some() && pod.is_up() && !is_placeholder(pod)
}

/// Returns the pods that are neither finished nor terminating, by node.
pub fn live_pods_by_node(pods: &[Pod]) -> BTreeMap<&str, Vec<&Pod>> {
    let mut pods_on = BTreeMap::<&str, Vec<&Pod>>::new();
    for pod in pods.iter().filter(|pod| !pod.is_finished() && !pod.is_terminating()) {
        pods_on.entry(pod.node.as_deref().unwrap_or_default()).or_default().push(pod);
    }
    pods_on
}

/// Returns a copy of the node under a new name, to stand for its replacement.
pub fn replacement_of(node: &Node) -> Node {
    let mut new = Node { name: format!("replacement-of-{}", node.name), ..node.clone() };
    new.labels.insert(HOSTNAME_LABEL.to_owned(), new.name.clone());
    new
}

/// Returns those of a node's pods that select it by something that a new node would not have, such as its name.
pub fn unhelped_by_a_replacement<'p>(node: &Node, pods: &[&'p Pod]) -> Vec<&'p Pod> {
    let replacement = replacement_of(node);
    let is_unhelped =
        |pod: &&Pod| needs_room(pod) && !pod.placement.selects(&replacement) && pod.placement.selects(node);
    pods.iter().copied().filter(is_unhelped).collect()
}

pub fn selects_only(pod: &Pod, node: &Node, nodes: &[Node]) -> bool {
    !nodes.iter().any(|other| other.name != node.name && pod.placement.selects(other))
}

/// Whether the pod counts against its successor's anti-affinity or spread in a domain larger than its node.
pub fn may_crowd_out_its_successor(pod: &Pod) -> bool {
    let terms = pod
        .placement
        .neighbours
        .iter()
        .flat_map(|it| it.apart_from.iter().chain(it.spread.iter().map(|(term, _)| term)));
    terms.into_iter().any(|term| term.topology_key != HOSTNAME_LABEL && term.selector.matches(&pod.labels))
}

/// Whether some node would admit the pod's successor once the pod has gone, and none while it runs.
pub fn crowds_out_its_successor(pod: &Pod, pods: &PodIndex<'_>, nodes: &[Node]) -> bool {
    let by_name: BTreeMap<_, _> = nodes.iter().map(|node| (&node.name, node)).collect();
    // A pod is never counted against itself.
    let has_a_place = |successor: &Pod| {
        let host_of =
            |other: &Pod| by_name.get(other.node.as_ref().filter(|_| !other.is_terminating())?).copied();
        let topology = Topology::around(successor, pods, host_of, || nodes.iter());
        nodes.iter().any(|node| {
            Some(&node.name) != pod.node.as_ref() && pod.placement.selects(node) && topology.admits(node)
        })
    };
    has_a_place(pod) && !has_a_place(&Pod { name: ObjectName::new(&pod.name.namespace, ""), ..pod.clone() })
}

fn take(free: &mut Resources, pod: &Pod) {
    let wanted = pod.placement.requests.iter().map(|(name, amount)| (name.as_str(), *amount));
    for (name, amount) in wanted.chain([("pods", 1_000)]) {
        free.get_mut(name).into_iter().for_each(|left| *left = left.saturating_sub(amount));
    }
}

impl<'a> Room<'a> {
    /// Works out what each schedulable node has free. `None` if there are no nodes, or one reports no allocatable.
    pub fn of(nodes: &'a [Node], pods_on: &BTreeMap<&str, Vec<&Pod>>, volumes: &'a [Volume]) -> Option<Self> {
        let with_free = |node: &'a Node| {
            let mut free = node.allocatable.clone();
            let residents = pods_on.get(node.name.as_str()).into_iter().flatten();
            residents.filter(|pod| !is_placeholder(pod)).for_each(|pod| take(&mut free, pod));
            (node, free)
        };
        let mut free: Vec<_> = nodes
            .iter()
            .filter(|node| Outlook::of(node) == Outlook::Lasting && !node.unschedulable)
            .map(with_free)
            .collect();
        free.retain(|(_, free)| free.get("pods").is_none_or(|left| *left > 0));
        free.sort_by_key(|(_, free)| Reverse(free.get("cpu").copied()));
        let is_known = !nodes.is_empty() && nodes.iter().all(|node| !node.allocatable.is_empty());
        let volumes = volumes.iter().map(|volume| (&volume.claim, volume)).collect();
        let nodes = nodes.iter().map(|node| (node.name.as_str(), node)).collect();
        is_known.then_some(Self { free, nodes, volumes })
    }

    /// Returns those of a node's pods that fit on no other node, when each goes to the first node that it fits.
    pub fn without_room<'p>(&self, from: &Node, pods: &[&'p Pod], index: &PodIndex<'_>) -> Vec<&'p Pod> {
        let (mut changed, mut moved) =
            (BTreeMap::<&str, Resources>::new(), BTreeMap::<&ObjectName, &Node>::new());
        let mut finds_a_place = |pod: &'p Pod| {
            let volumes: Vec<_> =
                pod.lasting_claims().filter_map(|claim| self.volumes.get(&claim).copied()).collect();
            let host_of = |other: &Pod| {
                let stays = other.node.as_deref().filter(|host| *host != from.name || !other.must_leave());
                moved.get(&other.name).or(stays.and_then(|host| self.nodes.get(host))).copied()
            };
            let topology = Topology::around(pod, index, host_of, || self.nodes.values().copied());
            let placement = pod.placement.as_placed_on(from);
            let fits = |(node, free): &&(&'a Node, Resources)| {
                let free = changed.get(node.name.as_str()).unwrap_or(free);
                let can_attach = |volume: &&Volume| {
                    (volume.zones.is_empty()
                        || volume.zones.iter().any(|zone| Some(zone.as_str()) == node.zone()))
                        && (volume.node_affinity.is_empty()
                            || volume.node_affinity.iter().any(|term| term.matches_node(node)))
                };
                node.name != from.name
                    && free.get("pods").is_none_or(|left| *left > 0)
                    && placement.requests.iter().all(|(name, amount)| free.get(name).unwrap_or(&0) >= amount)
                    && placement.fits(node)
                    && volumes.iter().all(can_attach)
                    && topology.admits(node)
            };
            let has_cpu =
                |(_, free): &&(&Node, Resources)| free.get("cpu") >= pod.placement.requests.get("cpu");
            let Some((node, free)) = self.free.iter().take_while(has_cpu).find(fits) else { return false };
            take(changed.entry(&node.name).or_insert_with(|| free.clone()), pod);
            moved.insert(&pod.name, node);
            true
        };
        // The largest first, or small ones could take the only gap that it fits.
        let mut pods = pods.to_vec();
        pods.sort_by_key(|pod| {
            Reverse((pod.placement.requests.get("cpu"), pod.placement.requests.get("memory")))
        });
        pods.retain(|pod| !finds_a_place(pod));
        pods
    }
}
