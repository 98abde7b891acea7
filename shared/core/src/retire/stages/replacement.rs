//! Finds the node that a surge has brought, once it can take the old one's pods.

use jiff::SignedDuration;

use super::{agents, assignments::ReplacementAssignments, budget_place, capacity_lock, restore};
use crate::{
    InstanceId,
    aws::Members,
    kubernetes::{Node, Resources, node_changes::NodeChange},
    pool::PoolKind,
    record::{
        EntryKind, LaunchFallback, Outcome, Replacement, Surge,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
        calls::Store,
        cursor::Wait,
        planner::{Flow, Planner, caught},
        requests::{DescribeActivities, GetNode, NodePatch, PatchNode, WhichNode},
    },
    seconds,
};

/// The wait before the first check, since an instance hardly boots and turns Ready sooner.
const FIRST_CHECK_AFTER: SignedDuration = seconds(10);

/// Returns the pause before the next check. Each costs five AWS calls, so it is short only once a Node has registered.
fn next_check_after(waited: SignedDuration, is_node_starting: bool) -> SignedDuration {
    let backoff = if is_node_starting { waited / 10 } else { waited / 4 };
    backoff.max(FIRST_CHECK_AFTER - waited).clamp(seconds(1), seconds(15))
}

/// Keeps the node's autoscaler off it. That does not call off a disruption which Karpenter has begun.
pub(super) fn protect_old_node(planner: &mut Planner<'_>) -> Flow {
    let kind = planner.seen.pool().map(|pool| pool.id().kind).unwrap_or_default();
    planner.store(Store::Required)?;
    planner.patch_own_node(NodePatch::adding([kind.protection(), NodeChange::Next]))?;
    if planner.status().surge.is_none()
        && planner.seen.known_node().is_some_and(Node::is_disrupted_by_karpenter)
    {
        return planner.conclude(Outcome::Cancelled, "Karpenter is replacing the node itself");
    }
    Ok(())
}

pub(super) fn drain_first<T>(planner: &mut Planner<'_>, why: &str) -> Flow<T> {
    budget_place::unless_ahead(planner, why)?;
    planner.record.status.launch_fallback = Some(LaunchFallback::DrainFirst);
    planner.note(
        EntryKind::Warning,
        format!("the node is drained before its replacement is launched, because {why}"),
    );
    Wait::Again.end()
}

/// Keeps the pool's autoscaler off the replacement, or looks for another if it is no longer fit.
pub(super) fn keep_replacement(planner: &mut Planner<'_>, replacement: &Replacement, kind: PoolKind) -> Flow {
    if let Some(node) = planner.ask(GetNode { name: replacement.node.clone() })?
        && node.instance.as_ref() == Some(&replacement.instance)
        && is_open(planner, node)?
    {
        let (node, patch) =
            (WhichNode::Other(Box::new(node.clone())), NodePatch::adding([kind.protection()]));
        return planner.act(PatchNode { node, patch });
    }
    restore::restore_replacement_node(planner)?;
    planner.change_surge(|surge| surge.set_replacement(None));
    Wait::Again.end()
}

/// Whether the new node takes pods as the old one does. Another pool's may have other taints, as its owner wishes.
pub(super) fn is_open(planner: &Planner<'_>, new: &Node) -> Flow<bool> {
    Ok(new.is_initialized_like(planner.seen.node()?.filter(|_| !planner.status().is_move())))
}

/// Returns what an open new node still lacks.
pub(super) fn why_unfit(planner: &Planner<'_>, new: &Node) -> Flow<Option<String>> {
    let old = planner.seen.node()?;
    match new.lacks(&extended_requests(planner, old)?) {
        Some(resource) => Ok(Some(format!("the new node does not offer {resource}"))),
        None => agents::unready_agent(planner, new, old),
    }
}

pub(super) fn accept(planner: &mut Planner<'_>, replacement: Replacement) -> Flow {
    let message = format!("the replacement {} ({}) is Ready", replacement.node, replacement.instance);
    planner.change_surge(|surge| surge.set_replacement(Some(replacement)));
    planner.note(EntryKind::ReplacementReady, message);
    // A successor that found no node before may have one now.
    planner.record.status.drain.iter_mut().for_each(|drain| drain.without_overlap.clear());
    Wait::Again.end()
}

/// Is done once the replacement's time is up.
pub(super) fn wait_to_join(
    planner: &mut Planner<'_>,
    surge: &Surge,
    state: &str,
    is_node_starting: bool,
) -> Flow {
    let (now, limit) = (planner.now, surge.changed_at + planner.seen.limits().replace.join_timeout.0);
    if now >= limit {
        return Ok(());
    }
    let blocker = Blocker::new(Reason::ReplacementJoining).about(state).then(Step::GiveUp, limit);
    planner.block(blocker, next_check_after(now.duration_since(surge.changed_at), is_node_starting)).end()
}

/// Gives up for want of a replacement, which also halts a Roll.
pub(super) fn fail_to_join(planner: &mut Planner<'_>, why: &str) -> Flow {
    budget_place::unless_ahead(planner, why)?;
    planner.record.status.join_failed = true;
    planner.give_up(why)
}

pub(super) fn await_replacement(planner: &mut Planner<'_>, surge: &Surge) -> Flow {
    let (now, timeout) = (planner.now, planner.seen.limits().replace.join_timeout);
    let Some(group) = capacity_lock::read_group(planner, &surge.group, Members::With)? else {
        return fail_to_join(planner, &format!("group {} no longer exists", surge.group));
    };
    let limit = surge.changed_at + timeout.0;
    let new = capacity_lock::new_members(
        planner,
        group,
        surge,
        planner.seen.is_first_reconcile_this_minute(now) || now >= limit,
    )?;
    let (mut fit, mut unfit, mut is_node_starting) = (Vec::new(), None, false);
    for (id, node) in new.iter().filter_map(|(id, node)| Some((id, node.as_ref()?))) {
        if !group.has_in_service(id) || !is_open(planner, node)? {
            is_node_starting = true;
            continue;
        }
        match why_unfit(planner, node)? {
            Some(why) => unfit = unfit.or(Some(why)),
            None => fit.push((id, node)),
        }
    }
    if !fit.is_empty() {
        let lock = capacity_lock::lock(planner, &surge.pool())?;
        let assignments = ReplacementAssignments::beside(surge, None, lock.others);
        let is_in_zone = |id: &InstanceId| {
            let zone = surge.zonal_launch.as_ref().map(|launch| &launch.zone);
            group.members.iter().any(|member| member.id == *id && Some(&member.zone) == zone)
        };
        // If the launch into the zone has failed since, the group's own substitute has to do.
        let awaits_zone = new.iter().any(|(id, _)| assignments.is_free(id) && is_in_zone(id));
        fit.retain(|(id, _)| assignments.is_free(id) && (is_in_zone(id) || !awaits_zone));
        // The longest waiter is served first. It checks less often, and would otherwise lose every race.
        let has_own = fit.iter().any(|(id, _)| surge.launched() == Some(*id));
        if !has_own && now < limit && (1..=lock.waiting_before(surge)).contains(&fit.len()) {
            fit.clear();
            unfit = Some(
                "the new node replaces another that has waited longer, and the next is for this one"
                    .to_owned(),
            );
        }
        if let Some((id, node)) = fit.into_iter().min_by_key(|(id, _)| surge.launched() != Some(*id)) {
            return accept(planner, Replacement { instance: id.clone(), node: node.name.clone() });
        }
    }
    is_node_starting |= unfit.is_some();
    let state = match unfit {
        Some(why) => why,
        None if new.is_empty() => "the group shows no new instance yet".to_owned(),
        None => "the new instance has not become a Ready, schedulable node".to_owned(),
    };
    wait_to_join(planner, surge, &state, is_node_starting)?;
    let activities = caught(planner.ask(DescribeActivities { group: surge.group.clone() }))?;
    let mut recent = activities
        .into_iter()
        .flatten()
        .filter(|activity| activity.started_at + seconds(60) >= surge.changed_at);
    let because =
        recent.find_map(|activity| Some(format!(" ({})", activity.failure.as_ref()?))).unwrap_or_default();
    fail_to_join(planner, &format!("no replacement within {timeout}: {state}{because}"))
}

/// Returns the most of each extended resource that one of the old node's pods asks for.
fn extended_requests(planner: &Planner<'_>, old: Option<&Node>) -> Flow<Resources> {
    let Some(node) = old.filter(|node| node.extended_resources().next().is_some()) else {
        return Ok(Resources::new());
    };
    let pods = planner.pods_on(node)?;
    let most = |name: &String| {
        let requests =
            pods.iter().filter(|pod| pod.must_leave()).filter_map(|pod| pod.placement.requests.get(name));
        Some((name.clone(), *requests.max()?))
    };
    Ok(node.extended_resources().filter_map(most).collect())
}
