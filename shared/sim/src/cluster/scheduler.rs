//! Where pods go, and where their volumes are attached.

use std::collections::BTreeSet;

use offramp_core::kubernetes::{Node, ObjectName, Pod, PodIndex, Selector, Taint, Topology};

use super::{KubeState, nodes::UNSCHEDULABLE_TAINT, residents::Tenants};
use crate::Actor;

const NO_NODE: &str = "no node is available: each is cordoned, tainted, full or in the wrong place";

impl KubeState {
    fn has_room(node: &Node, pod: &Pod, neighbours: &Tenants) -> bool {
        let fits = |resource: &str, amount| node.allocatable.get(resource).is_none_or(|have| amount <= *have);
        let used = |resource| neighbours.requests.get(resource).unwrap_or(&0);
        fits("pods", (neighbours.count + 1) * 1_000)
            && pod.placement.requests.iter().all(|(resource, wanted)| fits(resource, used(resource) + wanted))
    }

    /// Returns the requested share of the node's CPU plus that of its memory, in thousandths.
    fn load(node: &Node, neighbours: &Tenants) -> i64 {
        let share = |resource: &str| {
            neighbours.requests.get(resource)?.checked_div(node.allocatable.get(resource)? / 1_000)
        };
        ["cpu", "memory"].into_iter().filter_map(share).fold(0, i64::saturating_add)
    }

    /// Whether the pod's volumes can be used on this node.
    pub(super) fn has_volumes_at(&self, pod: &Pod, node: &Node) -> bool {
        let in_zone = |zones: &[String]| zones.is_empty() || zones.iter().any(|z| Some(&**z) == node.zone());
        let admits = |terms: &[Selector]| terms.is_empty() || terms.iter().any(|t| t.matches_node(node));
        let mut volumes = pod.claim_names().filter_map(|claim| self.volumes.get(&claim));
        volumes.all(|volume| in_zone(&volume.zones) && admits(&volume.node_affinity))
    }

    /// Picks the pod's node: one with no soft taint, then with the fewest pods of the same owner, then the fewest of
    /// all. In an imported cluster, terminating siblings do not count and the least load comes before the fewest pods.
    pub(super) fn best_node(&self, pod: &Pod) -> Option<String> {
        let vacant = Tenants::default();
        let neighbours = |node: &Node| self.residents.tenants(&node.name).unwrap_or(&vacant);
        let cordon =
            Taint { key: UNSCHEDULABLE_TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() };

        let topology = pod.placement.neighbours.as_ref().map(|_| {
            let host_of = |other: &Pod| {
                Some(&self.hosts.get(other.node.as_ref().filter(|_| !other.is_terminating())?)?.node)
            };
            Topology::around(pod, &PodIndex::of(self.pods_in(&pod.name.namespace)), host_of, || self.nodes())
        });
        let suits = |node: &&Node| {
            node.is_ready()
                && (!node.unschedulable || pod.placement.tolerates(&cordon))
                && pod.placement.fits(node)
                && self.has_volumes_at(pod, node)
                && topology.as_ref().is_none_or(|topology| topology.admits(node))
                && Self::has_room(node, pod, neighbours(node))
        };
        let rank = |node: &&Node| {
            let shunned = node.taints.iter().any(|taint| !pod.placement.tolerates(taint));
            let siblings = neighbours(node).by_owner.get(&pod.owner).copied().unwrap_or(0);
            if !self.is_imported {
                return (shunned, siblings, 0, neighbours(node).count);
            }
            let is_leaving =
                |other: &&Pod| (other.is_terminating() || other.detached.is_some()) && !other.is_finished();
            let leaving = || self.pods_on(&node.name).filter(is_leaving).filter(|it| it.owner == pod.owner);
            let staying = if siblings > 0 { siblings - leaving().count() as i64 } else { 0 };
            (shunned, staying, Self::load(node, neighbours(node)), neighbours(node).count)
        };
        self.nodes().filter(suits).min_by_key(rank).map(|node| node.name.clone())
    }

    pub(super) fn step_scheduler(&mut self) -> bool {
        let waiting = |pod: &&Pod| pod.node.is_none() && !pod.is_terminating() && !pod.is_finished();
        let (now, mut bound) = (self.now(), false);
        for name in self.pods_on("").filter(waiting).map(|pod| pod.name.clone()).collect::<Vec<_>>() {
            let pod = &self.residents[&name].pod;
            match self.best_node(pod) {
                Some(node) => {
                    self.edit_pod(&name, |resident| {
                        (resident.pod.node, resident.pod.unschedulable) = (Some(node), None);
                        (resident.started_at, resident.runs_since) = (now, now);
                    });
                    self.bind_local_volumes(&self.residents[&name].pod.clone());
                    bound = true;
                }
                None if pod.unschedulable.is_none() => {
                    self.edit_pod(&name, |resident| resident.pod.unschedulable = Some(NO_NODE.into()));
                    self.note(Actor::Kubernetes, None, format_args!("pod {name} cannot be scheduled"));
                }
                None => {}
            }
        }
        bound
    }

    /// Returns the PersistentVolumes that are attached to a node.
    pub fn attached_to<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a str> {
        let claims = self.attachments.keys().filter(move |(host, _)| host == node);
        claims.filter_map(|(_, claim)| Some(self.volumes.get(claim)?.name.as_str()))
    }

    /// Whether one of the pod's single-writer volumes is still attached to another node.
    pub(super) fn is_attached_elsewhere(&self, pod: &Pod) -> bool {
        pod.claim_names().filter(|claim| self.volumes.get(claim).is_some_and(|v| v.single_writer)).any(
            |claim| {
                self.attachments.iter().any(|((node, held), detaches_at)| {
                    *held == claim
                        && Some(node) != pod.node.as_ref()
                        && detaches_at.is_none_or(|at| !self.timer.reached(at))
                })
            },
        )
    }

    pub(super) fn step_attachments(&mut self) {
        let users = self.residents.with_claims().map(|it| &it.pod).filter(|pod| !pod.is_finished());
        let used: BTreeSet<(String, ObjectName)> = users
            .filter(|pod| pod.ready || !self.is_attached_elsewhere(pod))
            .flat_map(|pod| pod.claim_names().filter_map(|claim| Some((pod.node.clone()?, claim))))
            .filter(|(_, claim)| self.volumes.get(claim).is_none_or(|volume| !volume.on_host))
            .collect();
        let detaches_at = self.now() + self.detach_time;
        self.attachments
            .retain(|key, at| used.contains(key) || !self.timer.reached(*at.get_or_insert(detaches_at)));
        self.attachments.extend(used.into_iter().map(|key| (key, None)));
    }
}
