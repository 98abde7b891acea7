//! A Roll's retirement holds a place in the budget only from its cordon until the moved pods serve.

use crate::{
    record::{
        BudgetPlace, Outcome,
        blocker::{Blocker, Reason},
    },
    retire::{
        cursor::Wait,
        planner::{Flow, Planner, REQUEUE_AFTER},
        requests::ListRolls,
    },
    roll::Canary,
};

/// Is done once it has a place. A sweep gives it one, or else says what it waits for and ends a wait that is too long.
pub(super) fn await_place(planner: &mut Planner<'_>) -> Flow {
    let status = planner.status();
    if !status.is_ahead() {
        return Ok(());
    }
    if !status.awaits_place() {
        return unless_ahead(planner, "the node gets no replacement before its drain");
    }
    if status.blockers.is_empty() || status.is_blocked_by(Reason::ReplacementJoining) {
        return planner.wait_for(Blocker::new(Reason::RollStage).about("its replacement is Ready"));
    }
    Wait::Until(planner.now + REQUEUE_AFTER).end()
}

/// Sends a retirement that is ahead of its turn back to the queue. Its launch may work once fewer are under way, so
/// this is neither a failure nor a reason to drain first.
pub(super) fn unless_ahead(planner: &mut Planner<'_>, why: &str) -> Flow {
    match planner.status().is_ahead() {
        true => {
            planner.conclude(Outcome::Cancelled, &format!("{why}. Offramp tries again in the node's turn"))
        }
        false => Ok(()),
    }
}

/// Lets the next drain begin while the moved pods settle. A canary keeps its place, as it has yet to prove the image.
pub(super) fn pass_place_on(planner: &mut Planner<'_>) -> Flow {
    let status = planner.status();
    let may_overlap =
        status.holds_budget() && status.has_usable_surge() && planner.seen.limits().replace.ahead != Some(0);
    if let Some(cause) = status.admitting_roll().filter(|_| may_overlap)
        && planner
            .ask(ListRolls)?
            .iter()
            .any(|it| it.name == cause.key && it.status.canary == Some(Canary::Ready))
    {
        planner.record.status.budget_place = Some(BudgetPlace::PassedOn);
    }
    Ok(())
}
