//! Whether a node's pods would fit on the other nodes, by their requests, selectors and tolerations.

use std::{cmp::Reverse, collections::BTreeMap};

use offramp_core::objects::{Node, Pod, Resources, Volume};

pub struct Room<'a> {
    /// The nodes that take pods and what each has free, the emptiest first.
    free: Vec<(&'a Node, Resources)>,
    volumes: BTreeMap<&'a offramp_core::objects::ObjectName, &'a Volume>,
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
        free.sort_by_key(|(_, free)| Reverse(free.get("cpu").copied()));
        let is_known = !nodes.is_empty() && nodes.iter().all(|node| !node.allocatable.is_empty());
        is_known
            .then(|| Self { free, volumes: volumes.iter().map(|volume| (&volume.claim, volume)).collect() })
    }

    /// Those of a node's pods that find no place, when each goes to the first node that it fits.
    pub fn homeless<'p>(&self, from: &Node, pods: &[&'p Pod]) -> Vec<&'p Pod> {
        let mut changed = BTreeMap::<&str, Resources>::new();
        let mut finds_a_place = |pod: &Pod| {
            let volumes: Vec<_> =
                pod.claim_names().filter_map(|claim| self.volumes.get(&claim).copied()).collect();
            let fits = |(node, free): &&(&'a Node, Resources)| {
                let free = changed.get(node.name.as_str()).unwrap_or(free);
                let is_in_zone = |volume: &&Volume| {
                    volume.zones.is_empty()
                        || volume.zones.iter().any(|zone| Some(zone.as_str()) == node.zone())
                };
                node.name != from.name
                    && free.get("pods").is_none_or(|left| *left > 0)
                    && pod
                        .placement
                        .requests
                        .iter()
                        .all(|(name, amount)| free.get(name).unwrap_or(&0) >= amount)
                    && pod.placement.fits(node)
                    && volumes.iter().all(is_in_zone)
            };
            let Some((node, free)) = self.free.iter().find(fits) else { return false };
            take(changed.entry(&node.name).or_insert_with(|| free.clone()), pod);
            true
        };
        pods.iter().copied().filter(|pod| !finds_a_place(pod)).collect()
    }
}
