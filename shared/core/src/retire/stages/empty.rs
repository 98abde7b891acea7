//! Removing an empty node: cordon it, and look again that it is empty.

use jiff::SignedDuration;

use super::preflight;
use crate::{
    kubernetes::{Pod, annotations},
    record::{
        Outcome,
        blocker::{Blocker, Reason, Step},
    },
    retire::planner::{Flow, Planner},
    seconds,
};

/// How soon a pod that the scheduler placed just before the cordon shows up.
const RECHECK_AFTER: SignedDuration = seconds(5);

pub(super) fn check_empty(planner: &mut Planner<'_>) -> Flow {
    let Some(node) = planner.seen.node()? else {
        return planner.conclude(Outcome::Cancelled, "the node is gone");
    };
    let is_protected =
        matches!(&planner.seen.account().member, Ok(Some(member)) if member.protected_from_scale_in);
    if is_protected || annotations::do_not_disrupt(node).is_some() {
        return planner.withdraw(
            Outcome::Cancelled,
            "the node is now protected from scale-in, or annotated do-not-disrupt",
        );
    }
    // A node that runs only an ingress DaemonSet is empty too.
    if planner.status().drain.is_none() { preflight::check_load_balancers(planner) } else { Ok(()) }
}

pub(super) fn recheck_empty(planner: &mut Planner<'_>) -> Flow {
    let due = planner.status().drain.as_ref().map_or(planner.now, |drain| drain.started_at) + RECHECK_AFTER;
    if planner.now < due {
        planner.wait_for(Blocker::new(Reason::EmptyRecheck).then(Step::GoOn, due))
    } else {
        Ok(())
    }
}

pub(super) fn back_out_if_occupied(planner: &mut Planner<'_>) -> Flow {
    let Some(node) = planner.seen.node()? else { return Ok(()) };
    if planner.pods_on(node)?.iter().any(Pod::must_leave) {
        return planner.withdraw(Outcome::Cancelled, "a pod arrived");
    }
    Ok(())
}
