//! Pods whose volumes tie them to a zone.

use std::collections::BTreeSet;

use super::{capacity_lock, pods};
use crate::{
    aws::Members,
    kubernetes::{Node, NodePool, Pod, Volume},
    pool::{PoolId, zones::ZoneNeed},
    record::blocker::{Blocker, Reason},
    retire::{
        causes,
        planner::{Flow, Planner},
        requests::{GetVolumes, ListNodePools, ListNodesInZone},
    },
};

fn zonal_volumes<'a, 'p>(planner: &Planner<'a>, pods: &[&'p Pod]) -> Flow<Vec<(&'p Pod, &'a Volume)>> {
    let claims: Vec<_> = pods.iter().flat_map(|pod| pod.lasting_claims()).collect();
    if claims.is_empty() {
        return Ok(Vec::new());
    }
    let with_its_pod = |volume: &'a Volume| {
        Some((*pods.iter().find(|pod| pod.claim_names().any(|claim| claim == volume.claim))?, volume))
    };
    let volumes = planner.ask(GetVolumes { claims })?;
    Ok(volumes.iter().filter(|volume| !volume.zones.is_empty()).filter_map(with_its_pod).collect())
}

/// Returns the blocker of a pod that no other node in its volume's zone could run.
fn stranded_pod(planner: &Planner<'_>, node: &Node, volumes: &[(&Pod, &Volume)]) -> Flow<Option<Blocker>> {
    for (pod, volume) in volumes {
        let placement = pod.placement.as_placed_on(node);
        let can_run_it = |other: &Node| {
            other.name != node.name && other.is_ready() && !other.unschedulable && placement.fits(other)
        };
        let mut has_a_place = false;
        for zone in BTreeSet::from_iter(&volume.zones) {
            has_a_place |= planner.ask(ListNodesInZone { zone: zone.clone() })?.iter().any(can_run_it);
        }
        if !has_a_place {
            return Ok(Some(Blocker::on(pod, Reason::NoNodeInZone).about(volume.zones.join(" or "))));
        }
    }
    Ok(None)
}

pub(super) fn zone_need(planner: &Planner<'_>) -> Flow<ZoneNeed> {
    let has_a_choice = planner.seen.group().is_some_and(|group| group.zones.len() > 1)
        || planner.status().move_to().is_some();
    let Some(node) = planner.seen.node()?.filter(|_| has_a_choice) else { return Ok(ZoneNeed::None) };
    let pods = planner.pods_on(node)?;
    let volumes = zonal_volumes(
        planner,
        &Vec::from_iter(pods.iter().filter(|pod| pods::must_move(planner.seen, pod))),
    )?;
    Ok(match stranded_pod(planner, node, &volumes)? {
        Some(_) => ZoneNeed::OnlyNode,
        None if volumes.is_empty() => ZoneNeed::None,
        None => ZoneNeed::Volume,
    })
}

/// Is done once each pod with a zonal volume has another node in its zone, or will get one. Karpenter launches one
/// unless the pool has a fixed size, and so may a group.
pub(super) fn check_zones(planner: &mut Planner<'_>, node: &Node, pods: &[&Pod]) -> Flow {
    if let Some(name) = planner.destination().as_ref().and_then(PoolId::node_pool) {
        let is_static = |pool: &NodePool| pool.name == name && pool.replicas.is_some();
        if pods.iter().all(|pod| pod.claims.is_empty()) || !planner.ask(ListNodePools)?.iter().any(is_static)
        {
            return Ok(());
        }
    }
    let Some(blocker) = stranded_pod(planner, node, &zonal_volumes(planner, pods)?)? else { return Ok(()) };
    if let Some(group) =
        planner.seen.group().filter(|_| causes::goes_before_its_replacement(planner.seen, planner.status()))
        && capacity_lock::read_group(planner, &group.name, Members::With)?
            .is_some_and(|it| it.refills_zone_of(planner.id()))
    {
        return Ok(());
    }
    planner.wait_for(blocker)
}
