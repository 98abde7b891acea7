//! Whether a node's pods would fit on the other nodes, by the scheduler's required constraints.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use offramp_core::{
    objects::{Node, ObjectName, Pod, PodIndex, Resources, Topology, Volume},
    text::some_of,
};

pub struct Room<'a> {
    /// The nodes that take pods and what each has free, the emptiest first.
    free: Vec<(&'a Node, Resources)>,
    nodes: BTreeMap<&'a str, &'a Node>,
    volumes: BTreeMap<&'a ObjectName, &'a Volume>,
}

fn take(free: &mut Resources, pod: &Pod) {
    let wanted = pod.placement.requests.iter().map(|(name, amount)| (name.as_str(), *amount));
    for (name, amount) in wanted.chain([("pods", 1_000)]) {
        free.get_mut(name).into_iter().for_each(|left| *left = left.saturating_sub(amount));
    }
}

impl<'a> Room<'a> {
    /// `None` if the nodes do not say what they have.
    pub fn of(nodes: &'a [Node], pods_on: &BTreeMap<&str, Vec<&Pod>>, volumes: &'a [Volume]) -> Option<Self> {
        let with_free = |node: &'a Node| {
            let mut free = node.allocatable.clone();
            pods_on.get(node.name.as_str()).into_iter().flatten().for_each(|pod| take(&mut free, pod));
            (node, free)
        };
        let mut free: Vec<_> =
            nodes.iter().filter(|node| node.is_ready() && !node.unschedulable).map(with_free).collect();
        free.retain(|(_, free)| free.get("pods").is_none_or(|left| *left > 0));
        free.sort_by_key(|(_, free)| Reverse(free.get("cpu").copied()));
        let is_known = !nodes.is_empty() && nodes.iter().all(|node| !node.allocatable.is_empty());
        let volumes = volumes.iter().map(|volume| (&volume.claim, volume)).collect();
        let nodes = nodes.iter().map(|node| (node.name.as_str(), node)).collect();
        is_known.then_some(Self { free, nodes, volumes })
    }

    /// Those of a node's pods that find no place, when each goes to the first node that it fits.
    pub fn homeless<'p>(&self, from: &Node, pods: &[&'p Pod], index: &PodIndex<'_>) -> Vec<&'p Pod> {
        let (mut changed, mut moved) =
            (BTreeMap::<&str, Resources>::new(), BTreeMap::<&ObjectName, &Node>::new());
        let mut finds_a_place = |pod: &'p Pod| {
            let volumes: Vec<_> =
                pod.claim_names().filter_map(|claim| self.volumes.get(&claim).copied()).collect();
            let host_of = |other: &Pod| {
                let stays = other.node.as_deref().filter(|host| *host != from.name || !other.must_leave());
                moved.get(&other.name).or(stays.and_then(|host| self.nodes.get(host))).copied()
            };
            let topology = Topology::around(pod, index, host_of, || self.nodes.values().copied());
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
                    && pod
                        .placement
                        .requests
                        .iter()
                        .all(|(name, amount)| free.get(name).unwrap_or(&0) >= amount)
                    && pod.placement.fits(node)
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
        pods.iter().copied().filter(|pod| !finds_a_place(pod)).collect()
    }
}

/// Names the scheduling constraints of these pods that neither `check` nor `replay` follows.
pub fn unmodelled_constraints<'a>(pods: impl Iterator<Item = &'a Pod>) -> Option<String> {
    let named = |pod: &Pod| {
        let field = pod.placement.neighbours.as_ref()?.unmodelled?;
        Some(format!(
            "{field} of {}/{}",
            pod.name.namespace,
            pod.owner.as_ref().map_or(&pod.name.name, |it| &it.name)
        ))
    };
    let fields: BTreeSet<_> = pods.filter(|pod| pod.must_leave()).filter_map(named).collect();
    (!fields.is_empty()).then(|| {
        format!("pods may find less room than shown, as these are not followed: {}", some_of(fields))
    })
}
