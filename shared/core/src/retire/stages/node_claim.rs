//! Gets a replacement from a NodePool, by a NodeClaim. Its name comes from the attempt, so a repeat does no harm. A
//! claim that is left over costs nothing for long: a sweep takes its mark off, and Karpenter consolidates it.

use super::{
    capacity_lock, replacement,
    transfer::{self, Obstacle},
};
use crate::{
    error::{ApiError, ApiErrorKind},
    kubernetes::{Node, NodePool},
    pool::PoolId,
    record::{
        EntryKind, Outcome, Replacement, SHOWS_WITHIN, Surge, SurgeState,
        blocker::{Blocker, Reason},
    },
    retire::{
        calls::{Call, Sent},
        cursor::Wait,
        effects,
        planner::{Flow, Planner, caught},
        requests::{DeleteNodeClaim, GetNode, GetNodeClaim, ListNodePools},
    },
    seconds,
};

/// Is done if the node is to be drained with no replacement. Otherwise it creates the claim, and waits.
pub(super) fn claim_node(planner: &mut Planner<'_>, pool: &PoolId<'_>) -> Flow {
    let Some(old) = planner.seen.node()? else {
        return match planner.status().move_to() {
            Some(_) => capacity_lock::wait_for_capacity(planner, "the old instance has no Node", seconds(10)),
            None => Ok(()),
        };
    };
    let name = claim_name(planner, &pool.name);
    let exists = match caught(planner.ask(GetNodeClaim { name: name.clone() }))? {
        Ok(claim) => claim.is_some(),
        // The role for NodeClaims is optional.
        Err(error) if error.kind == ApiErrorKind::Refused && planner.status().admitting_roll().is_none() => {
            // A claim that was sent may exist, and has to be waited for.
            return if planner.status().surge.is_some() { Err(error.into()) } else { Ok(()) };
        }
        Err(error) => return after_refusal(planner, &error),
    };
    let intent = Surge::of_node_claim(&pool.name, &name, planner.now);
    if exists {
        planner.record.status.surge = Some(intent);
        effects::confirm_node_claim(planner);
        return Wait::Again.end();
    }
    replacement::protect_old_node(planner)?;
    let lock = capacity_lock::lock(planner, pool)?;
    let Some(node_pool) = planner.ask(ListNodePools)?.iter().find(|it| it.name == pool.name) else {
        return planner.give_up(&format!("{pool} does not exist"));
    };
    // Karpenter checks its limits only for its own claims, and counts one only once it has launched.
    let launching = lock.active().filter(|other| other.awaits_replacement()).count();
    if let Some(why) = node_pool.why_no_launch_beside(old, launching + 1) {
        return capacity_lock::wait_for_capacity(planner, &why, seconds(10));
    }
    create(planner, node_pool, old, intent, &name)
}

fn create(planner: &mut Planner<'_>, pool: &NodePool, old: &Node, intent: Surge, name: &str) -> Flow {
    let manifest = pool.claim_to_replace(name, planner.id(), old, planner.pods_on(old)?);
    planner.write_once(Call::CreateNodeClaim { manifest }, |status| status.surge = Some(intent))?.check()
}

fn claim_name(planner: &Planner<'_>, pool: &str) -> String {
    let started_at = planner.status().started_at().unwrap_or(planner.now).as_second();
    // Karpenter uses the name as a label's value, which has 63 characters at most.
    let stem: String = pool.chars().take(30).collect();
    format!("{}-{}-{started_at:x}", stem.trim_end_matches(['-', '.']), planner.id())
}

pub(super) fn after_creation(planner: &mut Planner<'_>, sent: &Sent) -> Flow {
    match sent {
        Sent::Rejected(error) => after_refusal(planner, error),
        sent => sent.check().and(Wait::Again.end()),
    }
}

fn after_refusal(planner: &mut Planner<'_>, error: &ApiError) -> Flow {
    let why = format!("a NodeClaim could not be created: {error}");
    match (error.kind, planner.status().admitting_roll()) {
        (ApiErrorKind::Refused, Some(_)) => replacement::fail_to_join(planner, &why),
        // As without the role, Karpenter launches a node for the pods that the drain leaves pending.
        (ApiErrorKind::Refused, None) => {
            planner.record.status.note_once(EntryKind::Warning, why, planner.now);
            Ok(())
        }
        _ => Err(error.clone().into()),
    }
}

pub(super) fn await_node(planner: &mut Planner<'_>, surge: &Surge, name: &str) -> Flow {
    let Some(claim) = planner.ask(GetNodeClaim { name: name.to_owned() })?.as_ref().filter(|it| !it.deleting)
    else {
        let why = format!(
            "NodeClaim {name} was deleted. Karpenter does that when it finds no capacity or no node registers, and \
             says which in its Events"
        );
        return replacement::fail_to_join(planner, &why);
    };
    let node = match claim.node.clone().filter(|_| claim.initialized) {
        Some(name) => planner.ask(GetNode { name })?.as_ref(),
        None => None,
    };
    let state = match node.zip(claim.instance.clone()) {
        Some((node, _)) if !replacement::is_open(planner, node)? => format!("{} takes no pods", node.name),
        Some((node, instance)) => match replacement::why_unfit(planner, node)? {
            Some(why) => why,
            None => return replacement::accept(planner, Replacement { instance, node: node.name.clone() }),
        },
        None => format!("NodeClaim {name}: {}", claim.progress.as_deref().unwrap_or("it has not launched")),
    };
    replacement::wait_to_join(planner, surge, &state, claim.node.is_some())?;
    let timeout = planner.seen.limits().replace.join_timeout;
    replacement::fail_to_join(planner, &format!("no replacement within {timeout}: {state}"))
}

/// Gives back a claim that has not taken over. One with a Node gets a retirement of its own.
pub(super) fn give_back(planner: &mut Planner<'_>, surge: &Surge, name: &str) -> Flow<Obstacle> {
    let status = planner.status();
    // The pods of a node that something else is removing need the replacement all the same.
    let is_removed = planner.seen.known_node().is_some_and(|node| node.deleting)
        || planner.seen.is_up() == Some(false)
        || planner
            .seen
            .lifecycle()
            .is_some_and(|it| it.is_terminating() || it.0.starts_with("ReplacingRootVolume"));
    if status.outcome().is_some_and(Outcome::left) || is_removed || status.returns_replacement() {
        planner.change_surge(Surge::close);
        return Ok(None);
    }
    planner.seen.account().error().cloned().map_or(Ok(()), Err)?;
    if let SurgeState::Transferring { to, .. } = &surge.state {
        return transfer::transfer_surge(planner, to, surge).map(|()| None);
    }
    match planner.ask(GetNodeClaim { name: name.to_owned() })?.as_ref().filter(|claim| !claim.deleting) {
        None if surge.state == SurgeState::Requested && planner.now < surge.changed_at + SHOWS_WITHIN => {
            return Ok(Some("its NodeClaim may be on its way"));
        }
        None => planner.change_surge(Surge::close),
        Some(claim) => match claim.node.as_ref().and(claim.instance.as_ref()) {
            Some(instance) if transfer::is_busy(planner, instance)? => {
                return Ok(Some("the new instance is being terminated anyway"));
            }
            Some(instance) => transfer::begin_transfer(planner, instance),
            None => {
                planner.act(DeleteNodeClaim { claim: claim.clone() })?;
                planner.change_surge(Surge::close);
                planner.note(EntryKind::Undone, format!("deleted NodeClaim {name} again"));
            }
        },
    }
    Ok(None)
}

/// Is done unless the NodePool is full. It then launches only once a node is being deleted, so the drain goes first.
pub(super) fn check_limits(planner: &mut Planner<'_>, pool: &PoolId<'_>) -> Flow {
    let status = planner.status();
    let is_decided = status.drain.is_some() || status.launch_fallback.is_some() || status.surge.is_some();
    let Some(node) = planner.seen.known_node().filter(|_| !is_decided) else { return Ok(()) };
    let found = planner.ask(ListNodePools)?.iter().find(|it| it.name == pool.name);
    match found.and_then(|it| it.why_no_launch_beside(node, 1)) {
        Some(why) if status.move_to().is_some() => {
            planner.wait_for(Blocker::new(Reason::CapacityBusy).about(why))
        }
        Some(why) => replacement::drain_first(planner, &why),
        None => Ok(()),
    }
}
