//! Before a voluntary drain touches anything, looks for pods that it would lose or leave with nowhere to go.

use std::{cmp::Reverse, collections::BTreeSet};

use super::verdicts::Owners;
use crate::{
    blocker::{Blocker, Reason},
    drain::Verdict,
    minutes,
    node_changes::Outlook,
    objects::{Node, Pod, PodIndex, Volume},
    policy::{RepairAction, Strategy},
    pool::Arrival,
    record::CauseKind,
    retire::{DrainTerms, Flow, Need, Planner},
    room::{self, Room},
};

/// Each costs a list of its pods. Any further node is taken to be empty.
const NODES_READ: usize = 30;

impl<'a> Planner<'a> {
    fn has_yet_to_drain(&self, terms: DrainTerms) -> bool {
        // Taking a replacement back returns its pods to where they came from.
        terms.may_back_out
            && self.status().drain.is_none()
            && self.status().admitted_for() != Some(CauseKind::Surplus)
    }

    pub(super) fn pods_to_move(&self, node: &Node) -> Flow<Vec<&'a Pod>> {
        Ok(self.pods_on(node)?.iter().filter(|pod| self.must_move(pod) && !pod.is_terminating()).collect())
    }

    /// Gives up before a replacement is launched, if no replacement could help.
    pub(in crate::retire) fn check_pods(&mut self, node: &Node, terms: DrainTerms) -> Flow {
        if !self.has_yet_to_drain(terms) || self.status().surge.is_some() {
            return Ok(());
        }
        let pods = self.pods_to_move(node)?;
        for pod in &pods {
            if let Verdict::NotRunAgain { why, can_finish: false } =
                self.verdict(pod, &pods, &Owners::new(), 1, &[])
            {
                return self.give_up(&Blocker::on(pod, Reason::NotRunAgain).about(why).to_string());
            }
        }
        let pods = room::unhelped_by_a_replacement(node, &pods);
        if pods.is_empty() || self.is_rebooting() {
            return Ok(());
        }
        for pod in pods {
            if room::selects_only(pod, node, self.read::<Vec<Node>>(Need::Nodes)?) {
                return self
                    .give_up(&Blocker::on(pod, Reason::NoRoom).about(Blocker::SELECTS_ITS_NODE).to_string());
            }
        }
        Ok(())
    }

    fn is_rebooting(&self) -> bool {
        self.status().admitted_for() == Some(CauseKind::Repair)
            && self.repair_action() == Some(RepairAction::Reboot)
    }

    /// Done once every pod that serves has a place to go.
    pub(in crate::retire) fn check_room_for_pods(&mut self, node: &Node, terms: DrainTerms) -> Flow {
        // Karpenter launches whatever the pods need, and `DrainFirst` asks to wait for the group's own launch.
        let comes_later = match self.goes_before_its_replacement() {
            true => self.seen.limits().replace.strategy == Strategy::DrainFirst,
            false => self.seen.arrival() == Some(Arrival::ForPendingPods),
        };
        if !self.has_yet_to_drain(terms) || comes_later {
            return Ok(());
        }
        let mut pods = self.pods_to_move(node)?;
        pods.retain(|pod| room::needs_room(pod));
        let mut volumes = self.read_lasting_volumes(pods.iter().copied())?.to_vec();
        // The preflight has dealt with zones that the group will refill, and with volumes that go with the machine.
        volumes.retain(|volume| !volume.is_pinned() && !self.goes_before_its_replacement());
        let Some(pod) = self.homeless(node, &pods, &volumes)? else { return Ok(()) };
        self.block(Blocker::on(pod, Reason::NoRoom), minutes(1)).end()
    }

    /// Most often the replacement can take them all, and the rest of the cluster need not be read.
    fn homeless<'p>(&self, node: &Node, pods: &[&'p Pod], volumes: &[Volume]) -> Flow<Option<&'p Pod>> {
        let replacement = self.status().surge.as_ref().and_then(|surge| surge.replacement());
        let have_neighbours = pods.iter().filter(|pod| pod.placement.neighbours.is_some());
        let namespaces: BTreeSet<_> = have_neighbours.map(|pod| pod.name.namespace.clone()).collect();
        if pods.is_empty() {
            return Ok(None);
        }
        if let Some(replacement) = replacement.filter(|_| namespaces.is_empty()) {
            let only = self.read::<Option<Node>>(Need::NodeNamed(replacement.node.clone()))?.as_slice();
            if self.homeless_among(node, pods, only, volumes, &[])?.is_none() {
                return Ok(None);
            }
        }
        let neighbours = self.read::<Vec<Pod>>(Need::PodsIn(namespaces))?;
        self.homeless_among(node, pods, self.read::<Vec<Node>>(Need::Nodes)?, volumes, neighbours)
    }

    fn homeless_among<'p>(
        &self,
        from: &Node,
        pods: &[&'p Pod],
        nodes: &[Node],
        volumes: &[Volume],
        neighbours: &[Pod],
    ) -> Flow<Option<&'p Pod>> {
        let placements: Vec<_> = pods.iter().map(|pod| pod.placement.as_placed_on(from)).collect();
        let could_help = |node: &&Node| {
            Outlook::of(node) == Outlook::Lasting
                && node.name != from.name
                && placements.iter().any(|placement| placement.fits(node))
        };
        let mut open: Vec<_> = nodes.iter().filter(could_help).collect();
        open.sort_by_key(|node| Reverse(node.created_at));
        let residents = self.read::<Vec<Pod>>(Need::PodsOnNodes(
            open.iter().take(NODES_READ).map(|node| node.name.clone()).collect(),
        ))?;
        let room = Room::of(nodes, &room::live_pods_by_node(residents), volumes);
        Ok(room.and_then(|room| room.homeless(from, pods, &PodIndex::of(neighbours)).first().copied()))
    }
}
