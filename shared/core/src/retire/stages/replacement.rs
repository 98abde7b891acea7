//! Finds the node that a scale-up has brought, once it can take the old one's pods.

use jiff::SignedDuration;

use super::{agents, assignments::ReplacementAssignments, capacity_lock, restore};
use crate::{
    InstanceId,
    aws::Members,
    kubernetes::{Node, Resources, node_changes::NodeChange},
    record::{
        EntryKind, Replacement, Surge,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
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

/// Keeps Cluster Autoscaler off the replacement, or looks for another if it is no longer fit.
pub(super) fn keep_replacement(planner: &mut Planner<'_>, replacement: &Replacement) -> Flow {
    let (old, node) = (planner.seen.node()?, planner.ask(GetNode { name: replacement.node.clone() })?);
    let is_fit =
        |node: &&Node| node.instance.as_ref() == Some(&replacement.instance) && node.is_initialized_like(old);
    if let Some(node) = node.as_ref().filter(is_fit) {
        let (node, patch) =
            (WhichNode::Other(Box::new(node.clone())), NodePatch::adding([NodeChange::NoScaleDown]));
        return planner.act(PatchNode { node, patch });
    }
    restore::restore_replacement_node(planner)?;
    planner.change_surge(|surge| surge.set_replacement(None));
    Wait::Again.end()
}

pub(super) fn await_replacement(planner: &mut Planner<'_>, surge: &Surge) -> Flow {
    let (old, now, timeout) = (planner.seen.node()?, planner.now, planner.seen.limits().replace.join_timeout);
    let Some(group) = capacity_lock::read_group(planner, &surge.group, Members::With)? else {
        return Wait::Again.end();
    };
    let limit = surge.changed_at + timeout.0;
    let new = capacity_lock::new_members(
        planner,
        group,
        surge,
        planner.seen.is_first_reconcile_this_minute(now) || now >= limit,
    )?;
    let mut ready: Vec<_> = new.iter().filter_map(|(id, node)| Some((id, node.as_ref()?))).collect();
    let is_ready = |id, node: &Node| group.has_in_service(id) && node.is_initialized_like(old);
    ready.retain(|(id, node)| is_ready(id, node));
    let wanted = if ready.is_empty() { Resources::new() } else { extended_requests(planner, old)? };
    let (mut fit, mut unfit) = (Vec::new(), None);
    for (id, node) in ready {
        let lacking = node.lacks(&wanted).map(|resource| format!("the new node does not offer {resource}"));
        match lacking.map_or_else(|| agents::unready_agent(planner, node, old), |why| Ok(Some(why)))? {
            Some(why) => unfit = unfit.or(Some(why)),
            None => fit.push((id, node)),
        }
    }
    if !fit.is_empty() {
        let lock = capacity_lock::lock(planner, &surge.group)?;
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
            unfit = Some("the new node goes to a retirement that has waited longer".to_owned());
        }
        if let Some((id, node)) = fit.into_iter().min_by_key(|(id, _)| surge.launched() != Some(*id)) {
            let replacement = Replacement { instance: id.clone(), node: node.name.clone() };
            planner.change_surge(|surge| surge.set_replacement(Some(replacement)));
            planner
                .note(EntryKind::ReplacementReady, format!("the replacement {} ({id}) is Ready", node.name));
            return Wait::Again.end();
        }
    }
    let is_node_starting =
        unfit.is_some() || new.iter().any(|(id, node)| node.as_ref().is_some_and(|node| !is_ready(id, node)));
    let state = match unfit {
        Some(why) => why,
        None if new.is_empty() => "no instance has launched".to_owned(),
        None => "an instance has launched, but is no Ready, schedulable node".to_owned(),
    };
    if now < limit {
        let requeue_after = next_check_after(now.duration_since(surge.changed_at), is_node_starting);
        return planner
            .block(
                Blocker::new(Reason::ReplacementJoining).about(state).then(Step::GiveUp, limit),
                requeue_after,
            )
            .end();
    }
    let activities = caught(planner.ask(DescribeActivities { group: surge.group.clone() }))?;
    let mut recent = activities
        .into_iter()
        .flatten()
        .filter(|activity| activity.started_at + seconds(60) >= surge.changed_at);
    let because =
        recent.find_map(|activity| Some(format!(" ({})", activity.failure.as_ref()?))).unwrap_or_default();
    planner.record.status.join_failed = true;
    planner.give_up(&format!("no replacement within {timeout}: {state}{because}"))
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
