//! The last checks before a voluntary drain cordons its node.

use super::{local_volumes, pods, zones};
use crate::{
    kubernetes::{Node, annotations},
    record::{
        EntryKind,
        blocker::{Blocker, Reason},
    },
    retire::{
        causes,
        planner::{Flow, Planner},
        requests::ReadTargetHealth,
        terms::Terms,
    },
    seconds,
};

/// Before the cordon, makes sure that the pods may leave and have somewhere to go.
pub(super) fn preflight(planner: &mut Planner<'_>, node: &Node, terms: Terms) -> Flow {
    if planner.status().drain.is_some() {
        return Ok(());
    }
    // With maintenance an hour away, a drain that leaves a pod pending beats none.
    if node.is_ready() && !planner.status().is_urgent(planner.now) {
        let pods = planner.pods_on(node)?;
        let pods: Vec<_> = pods.iter().filter(|pod| pods::must_move(planner.seen, pod)).collect();
        let on_node =
            annotations::do_not_disrupt(node).map(|key| Blocker::new(Reason::DoNotDisrupt).about(key));
        // A back-out frees the pods that do not serve first, and then waits for the others.
        let on_pod = pods.iter().find_map(|pod| Blocker::by_annotation(pod, planner.now));
        let on_pod = on_pod.filter(|_| !planner.status().is_back_out());
        if let Some(blocker) = on_node.or(on_pod).filter(|_| terms.honours_do_not_disrupt) {
            return planner.wait_for(blocker);
        }
        zones::check_zones(planner, node, &pods)?;
        // A successor may be what gives a load balancer its next healthy target.
        if !pods.iter().any(|pod| pod.ready && pod.deployment().is_some()) || !terms.may_back_out {
            check_load_balancers(planner)?;
        }
        if planner.gets_nodes_on_demand()
            && planner.status().surge.is_none()
            && !pods.is_empty()
            && !causes::goes_before_its_replacement(planner.seen, planner.status())
        {
            planner.note(
                EntryKind::Waiting,
                "the node is drained first, as Karpenter launches only for pods that are pending",
            );
        }
    }
    local_volumes::back_out_for_local_volumes(planner)
}

pub(super) fn check_load_balancers(planner: &mut Planner<'_>) -> Flow {
    let group = last_target_of(planner)?;
    group.map_or(Ok(()), |group| planner.wait_for(Blocker::new(Reason::LastHealthyTarget).about(group)))
}

/// Returns a target group that would have no healthy target without this node.
pub(super) fn last_target_of(planner: &mut Planner<'_>) -> Flow<Option<String>> {
    match planner.ask(ReadTargetHealth { in_a_hurry: false })? {
        Some(health) => Ok(health.last_healthy.clone()),
        None => planner
            .block(Blocker::new(Reason::TrafficStopping).about("they have not been read yet"), seconds(2))
            .end(),
    }
}
