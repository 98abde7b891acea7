//! Before a voluntary drain touches anything, looks for pods that it would lose or leave with nowhere to go.

use std::{cmp::Reverse, collections::BTreeSet};

use super::{pods, replacement, verdicts};
use crate::{
    drain::Verdict,
    kubernetes::{
        Node, Pod, PodIndex, Volume,
        node_changes::Outlook,
        room::{self, Room},
    },
    minutes,
    policy::Strategy,
    record::{
        Status,
        blocker::{Blocker, Reason},
    },
    retire::{
        causes,
        cursor::OwnerSpecs,
        planner::{Flow, Planner},
        requests::{GetNode, ListCachedPodsOn, ListNodes, ListPodsIn},
        terms::Terms,
    },
};

/// The most nodes whose pods are listed. Any further node is taken to be empty.
const NODES_READ: usize = 30;

fn has_yet_to_drain(status: &Status, terms: Terms) -> bool {
    terms.may_back_out && status.drain.is_none()
}

/// Gives up before a replacement is launched, if no replacement could help.
pub(super) fn check_pods(planner: &mut Planner<'_>, node: &Node, terms: Terms) -> Flow {
    if !has_yet_to_drain(planner.status(), terms) || planner.status().surge.is_some() {
        return Ok(());
    }
    let pods = pods::pods_to_move(planner, node)?;
    for pod in &pods {
        if let Verdict::NotRunAgain { why, can_finish: false } =
            verdicts::verdict(planner.seen, planner.status(), pod, &pods, &OwnerSpecs::new(), 1, &[])
        {
            return planner.give_up(&Blocker::on(pod, Reason::NotRunAgain).about(why).to_string());
        }
    }
    let pods = room::unhelped_by_a_replacement(node, &pods);
    if pods.is_empty() || terms.reboots {
        return Ok(());
    }
    for pod in pods {
        if room::selects_only(pod, node, planner.ask(ListNodes)?) {
            return planner
                .give_up(&Blocker::on(pod, Reason::NoRoom).about(Blocker::SELECTS_ITS_NODE).to_string());
        }
    }
    Ok(())
}

/// Is done once every pod that serves has a place to go.
pub(super) fn check_room_for_pods(planner: &mut Planner<'_>, node: &Node, terms: Terms) -> Flow {
    if has_yet_to_drain(planner.status(), terms) {
        check_move(planner, node)?;
    }
    // Karpenter launches whatever the pods need, and `DrainFirst` asks to wait for the group's own launch.
    let comes_later = match causes::goes_before_its_replacement(planner.seen, planner.status()) {
        true => planner.seen.limits().replace.strategy == Strategy::DrainFirst,
        false => planner.gets_nodes_on_demand(),
    };
    if !has_yet_to_drain(planner.status(), terms) || comes_later {
        return Ok(());
    }
    let mut pods = pods::pods_to_move(planner, node)?;
    pods.retain(|pod| room::needs_room(pod));
    let mut volumes = verdicts::read_lasting_volumes(planner, pods.iter().copied())?.to_vec();
    // The preflight has dealt with zones that the group will refill, and with volumes that go with the machine.
    volumes.retain(|volume| {
        !volume.is_pinned() && !causes::goes_before_its_replacement(planner.seen, planner.status())
    });
    let Some(pod) = without_room(planner, node, &pods, &volumes)? else { return Ok(()) };
    planner.block(Blocker::on(pod, Reason::NoRoom), minutes(1)).end()
}

/// Gives a move up if a pod could not run on the new pool's nodes. The old pool's others have room only for now.
fn check_move(planner: &mut Planner<'_>, node: &Node) -> Flow {
    let surge = planner.status().surge.as_ref().filter(|_| planner.status().is_move());
    let Some(name) = surge.and_then(|surge| Some(surge.replacement()?.node.clone())) else { return Ok(()) };
    let Some(new) = planner.ask(GetNode { name })? else { return Ok(()) };
    let is_unwelcome = |pod: &&Pod| !pod.placement.is_welcome_on(new);
    let pods = pods::pods_to_move(planner, node)?;
    let Some(pod) = pods.into_iter().filter(|pod| room::needs_room(pod)).find(is_unwelcome) else {
        return Ok(());
    };
    let why = format!(
        "pod {} cannot run on the new node {}, by its node selector, node affinity or tolerations",
        pod.name, new.name
    );
    replacement::fail_to_join(planner, &why)
}

/// Returns a pod that fits on no other node. The replacement is tried first, to avoid reading the whole cluster.
fn without_room<'p>(
    planner: &Planner<'_>,
    node: &Node,
    pods: &[&'p Pod],
    volumes: &[Volume],
) -> Flow<Option<&'p Pod>> {
    let replacement = planner.status().surge.as_ref().and_then(|surge| surge.replacement());
    let have_neighbours = pods.iter().filter(|pod| pod.placement.neighbours.is_some());
    let namespaces: BTreeSet<_> = have_neighbours.map(|pod| pod.name.namespace.clone()).collect();
    if pods.is_empty() {
        return Ok(None);
    }
    if let Some(replacement) = replacement.filter(|_| namespaces.is_empty()) {
        let only = planner.ask(GetNode { name: replacement.node.clone() })?.as_slice();
        if without_room_among(planner, node, pods, only, volumes, &[])?.is_none() {
            return Ok(None);
        }
    }
    let neighbours = planner.ask(ListPodsIn { namespaces })?;
    without_room_among(planner, node, pods, planner.ask(ListNodes)?, volumes, neighbours)
}

fn without_room_among<'p>(
    planner: &Planner<'_>,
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
    let residents = planner.ask(ListCachedPodsOn {
        nodes: open.iter().take(NODES_READ).map(|node| node.name.clone()).collect(),
    })?;
    let room = Room::of(nodes, &room::live_pods_by_node(residents), volumes);
    Ok(room.and_then(|room| room.without_room(from, pods, &PodIndex::of(neighbours)).first().copied()))
}
