//! What only a voluntary retirement does: it checks that it may go on, and gives up when it is stuck.

use jiff::{SignedDuration, Timestamp};

use super::{capacity_lock, switches};
use crate::{
    record::{
        Outcome,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
        planner::{Flow, Planner, REQUEUE_AFTER},
        requests::GetFleetSummary,
        terms::Terms,
    },
    seconds,
};

/// How long a sweep's check of the circuit breakers is trusted.
const BREAKERS_HOLD_FOR: SignedDuration = seconds(150);

pub(super) fn check_allowed(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let seen = planner.seen;
    seen.account().error().cloned().map_or(Ok(()), Err)?;
    if planner.status().termination.is_some() {
        return capacity_lock::wait_for_unknown_write(planner);
    }
    switches::back_out_while_held(planner, terms)?;
    switches::check_roll(planner)?;
    // Retiring an unused replacement is cleanup, which goes on regardless.
    if !terms.cleans_up {
        if seen.in_teardown(planner.now) || seen.is_torn_down() {
            return planner.conclude(Outcome::Cancelled, "teardown is on, so Offramp replaces no node");
        }
        if seen.policy().is_some_and(|policy| policy.is_paused(planner.now)) {
            return planner.wait_for(Blocker::new(Reason::Paused).about("Offramp"));
        }
    }
    if let Some(setting) = planner.status().switched_off_by(seen.rules()?) {
        return planner.conclude(Outcome::Cancelled, &format!("{setting} is no longer Act"));
    }
    if let Some(state) = seen.lifecycle().filter(|state| !state.in_service()) {
        return planner.conclude(Outcome::Cancelled, &format!("the instance is {}", state.0));
    }
    check_circuit_breakers(planner, terms)?;
    await_steady_node(planner, terms)
}

/// Ends the retirement of an unused replacement if the group is no longer larger by it.
pub(super) fn check_spare(planner: &mut Planner<'_>) -> Flow {
    match planner.status().has_usable_surge() {
        true => Ok(()),
        false => planner.withdraw(Outcome::Cancelled, "the group no longer has an instance to spare"),
    }
}

/// Waits while the node is briefly not Ready, since its pods then read as unready too and would lose their protection.
fn await_steady_node(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let since = planner.status().unready_since.filter(|_| terms.awaits_steady_node);
    let Some(limit) = since.map(|since| since + planner.seen.limits().drain.dead_node_timeout.0) else {
        return Ok(());
    };
    planner
        .wait_for(Blocker::new(Reason::NodeNotReady).then(Step::GoOn, limit.max(planner.now + REQUEUE_AFTER)))
}

/// Is done unless a circuit breaker stops it. In a wider failure an unready node's pods may well be running.
fn check_circuit_breakers(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let Some(instance) = planner.seen.instance().filter(|_| terms.obeys_circuit_breakers) else {
        return Ok(());
    };
    let summary = planner.ask(GetFleetSummary)?;
    // The sweep that admitted it has judged them too, and may not have stored its summary yet.
    let is_recent = |at: Timestamp| planner.now.duration_since(at).abs() < BREAKERS_HOLD_FOR;
    if !is_recent(summary.swept_at) && !planner.status().started_at().is_some_and(is_recent) {
        let why = "Offramp has not yet ruled out a wider failure";
        return planner.wait_for(Blocker::new(Reason::Brake).about(why));
    }
    match summary.brakes.iter().find(|breaker| breaker.stops(&instance.zone, planner.status().pool())) {
        Some(breaker) => planner.wait_for(Blocker::new(Reason::Brake).about(&breaker.message)),
        None => Ok(()),
    }
}
