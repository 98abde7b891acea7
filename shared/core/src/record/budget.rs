//! What a retirement's status says of its part in the budget.

use super::{BudgetPlace, LaunchFallback, Status, Surge};
use crate::CauseKind;

impl Status {
    /// Whether its drained node waits for a Roll's soak.
    pub fn is_kept(&self) -> bool {
        self.recovery.kept && self.is_active() && self.outcome().is_none() && !self.is_involuntary()
    }

    /// Whether it was admitted under the budget, and is not over. A kept node's pods have settled, so it does not count.
    pub(crate) fn is_under_way(&self) -> bool {
        self.is_active()
            && !self.is_kept()
            && self.admitted_for().is_some_and(|kind| kind.is_voluntary() && kind != CauseKind::Empty)
    }

    pub fn holds_budget(&self) -> bool {
        self.is_under_way() && self.budget_place.is_none()
    }

    /// Whether it has no place, and its instance has yet to be terminated, so that two may run for one.
    pub(crate) fn runs_beyond_budget(&self) -> bool {
        self.is_under_way()
            && self.budget_place.is_some()
            && !self.termination.as_ref().is_some_and(|call| call.confirmed)
    }

    /// Whether it may launch its replacement, and may not yet touch its node's pods.
    pub(crate) fn is_ahead(&self) -> bool {
        self.budget_place == Some(BudgetPlace::Awaited) && self.outcome().is_none() && !self.is_involuntary()
    }

    /// Whether its replacement has booted ahead, and it lacks only a place in the budget.
    pub(crate) fn awaits_place(&self) -> bool {
        self.is_ahead() && self.surge.as_ref().and_then(Surge::replacement).is_some()
    }

    /// Whether it holds a place for a Roll, and has yet to launch. Nothing boots ahead of it.
    pub(crate) fn is_about_to_launch(&self) -> bool {
        self.holds_budget()
            && self.admitting_roll().is_some()
            && self.outcome().is_none()
            && !self.is_draining()
            && !self.surge.as_ref().is_some_and(Surge::is_standing)
            && self.launch_fallback != Some(LaunchFallback::DrainFirst)
    }

    /// Whether an admission could now start more than it could with the status `before`.
    pub fn calls_for_admission(&self, before: &Self) -> bool {
        let has_ceased = |is: fn(&Self) -> bool| is(before) && !is(self);
        [Self::is_under_way, Self::holds_budget, Self::runs_beyond_budget, Self::is_about_to_launch]
            .into_iter()
            .any(has_ceased)
            || (self.awaits_place() && !before.awaits_place())
    }
}
