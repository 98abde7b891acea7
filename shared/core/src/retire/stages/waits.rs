//! The waits around the evictions, for load balancers, volumes and agents. A deadline shortens each.

use jiff::{SignedDuration, Timestamp};

use crate::{
    fleet::traffic::TargetHealth,
    kubernetes::{Node, ObjectName},
    record::{
        EntryKind,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
        planner::{Flow, Planner, REQUEUE_AFTER, caught},
        requests::{GetAttachedVolumes, ReadTargetHealth},
        terms::Terms,
    },
    seconds,
    text::some_of,
};

const UNREAD: &str = "they have not been read yet";

pub(super) fn read_targets(planner: &mut Planner<'_>, terms: Terms) -> Flow<Option<TargetHealth>> {
    let now = planner.now;
    let Some(drain) = &planner.status().drain else { return Ok(None) };
    let is_past_use = !terms.holds_instance && drain.first_eviction_at.is_some();
    if drain.deregistered || is_past_use || terms.assists() {
        return Ok(Some(TargetHealth::default()));
    }
    let in_a_hurry =
        !terms.watches || planner.deadline().is_some_and(|deadline| deadline.at < now + seconds(150));
    let targets = caught(planner.ask_once(ReadTargetHealth { in_a_hurry }))?.ok().cloned().flatten();
    if let Some((drain, targets)) = planner.record.status.drain.as_mut().zip(targets.as_ref()) {
        drain.deregistered = targets.registered_in().is_none();
    }
    Ok(targets)
}

/// Returns the target group in which the instance is registered, or `UNREAD` if that is not known.
fn registered_in(planner: &Planner<'_>) -> Option<String> {
    planner.cursor.drain.targets.as_ref().map_or(Some(UNREAD), TargetHealth::registered_in).map(str::to_owned)
}

/// Is done once load balancers have stopped sending to the node, since evicting first would fail requests. A Network
/// Load Balancer goes on sending new connections for a while after a target reads as draining.
pub(super) fn await_traffic_stop(planner: &mut Planner<'_>, node: &Node) -> Flow {
    let (seen, status, now) = (planner.seen, planner.status(), planner.now);
    let Some(drain) = status.drain.as_ref().filter(|drain| drain.first_eviction_at.is_none()) else {
        return Ok(());
    };
    let can_serve = node.unschedulable && node.is_ready() && seen.is_up() != Some(false);
    // The pods need most of a short notice.
    let by_deadline = planner.deadline().map(|deadline| deadline.at.duration_since(drain.started_at) / 8);
    let limit = drain.started_at
        + by_deadline.unwrap_or(SignedDuration::MAX).min(seen.limits().traffic.stop_timeout.0);
    let Some(detail) = registered_in(planner).filter(|_| can_serve && !seen.in_teardown(now) && now < limit)
    else {
        return Ok(());
    };
    let requeue_after = seconds(if now < drain.started_at + seconds(20) { 2 } else { 5 });
    planner
        .block(Blocker::new(Reason::TrafficStopping).about(detail).then(Step::GoOn, limit), requeue_after)
        .end()
}

/// Is done once the evicted pods' volumes have detached, the target is deregistered and the flush delay is over.
pub(super) fn await_detach(planner: &mut Planner<'_>, node: &Node) -> Flow {
    let Some(drain) =
        planner.status().drain.clone().filter(|drain| !drain.dead_node && node.silent_since().is_none())
    else {
        return Ok(());
    };
    let (seen, rules, now) = (planner.seen, planner.seen.limits(), planner.now);
    let drained_at = drain.drained_at.unwrap_or(now);
    let in_use = |claim: &&ObjectName| {
        seen.pods.iter().any(|pod| !pod.is_finished() && pod.claim_names().any(|used| used == **claim))
    };
    let claims: Vec<_> = drain.claims.iter().filter(|claim| !in_use(claim)).cloned().collect();
    if !claims.is_empty() {
        let attached = match caught(planner.ask(GetAttachedVolumes { claims, node: node.name.clone() }))? {
            Ok(volumes) => {
                some_of(volumes.iter().map(|volume| format!("{} of {}", volume.name, volume.claim)))
            }
            Err(_) => "they cannot be read".to_owned(),
        };
        if attached.is_empty() {
            planner.record.status.drain.iter_mut().for_each(|drain| drain.claims.clear());
        } else {
            let requeue_after = now.duration_since(drained_at).clamp(seconds(1), seconds(5));
            wait_until(
                planner,
                Blocker::new(Reason::VolumeAttached).about(attached),
                drained_at + rules.drain.volume_timeout.0,
                requeue_after,
            )?;
        }
    }
    if let Some(detail) = registered_in(planner).filter(|_| !seen.in_teardown(now)) {
        let is_early = planner.cursor.drain.targets.is_none() && now < drain.started_at + seconds(20);
        let limit = drain.started_at + rules.traffic.deregister_timeout.0;
        wait_until(
            planner,
            Blocker::new(Reason::TargetDraining).about(detail),
            limit,
            seconds(if is_early { 2 } else { 5 }),
        )?;
    }
    wait_until(
        planner,
        Blocker::new(Reason::FlushDelay),
        drained_at + rules.drain.flush_delay.0,
        REQUEUE_AFTER,
    )
}

fn wait_until(
    planner: &mut Planner<'_>,
    blocker: Blocker,
    limit: Timestamp,
    requeue_after: SignedDuration,
) -> Flow {
    let limit = planner.deadline().map_or(limit, |deadline| limit.min(deadline.at - seconds(2)));
    if planner.now < limit {
        return planner.block(blocker.then(Step::GoOn, limit), requeue_after).end();
    }
    if blocker.reason != Reason::FlushDelay {
        planner.note(EntryKind::Warning, format!("stopped {}", blocker.problem()));
    }
    Ok(())
}
