//! The phase that people see. It follows from the rest of the status, and no decision rests on it.

use super::{Phase, State, Status};
use crate::{CauseKind, record::blocker::Reason};

impl Status {
    pub(super) fn current_phase(&self) -> Phase {
        match &self.state {
            State::Queued => Phase::Queued,
            State::Finished { .. } => Phase::Finished,
            State::CleaningUp(_, ending) if ending.outcome.stays() => Phase::Undoing,
            State::CleaningUp(_, ending) if ending.outcome.left() => Phase::Terminating,
            _ if self.is_let_go() => Phase::Terminating,
            _ if self.is_blocked_by(Reason::NodeJoining) => Phase::Joining,
            _ if self.is_involuntary() => Phase::Draining,
            _ if self.is_blocked_by(Reason::KeptForSoak) => Phase::Kept,
            _ if self.has(CauseKind::LaunchHook) => Phase::Joining,
            _ if self.admitted_for() == Some(CauseKind::OtherDrain) => Phase::Assisting,
            _ if self.repair_step.as_ref().is_some_and(|step| step.tried_at.is_some()) => Phase::Repairing,
            _ if self.is_draining() && (!self.awaits_replacement() || self.terminating_at.is_some()) => {
                Phase::Draining
            }
            _ if self.has_surge() => Phase::Replacing,
            _ if [Reason::CapacityBusy, Reason::GroupSuspended].iter().any(|it| self.is_blocked_by(*it)) => {
                Phase::Replacing
            }
            _ => Phase::Queued,
        }
    }

    /// Whether the instance is on its way down, and Offramp only waits for it to go.
    pub(crate) fn is_let_go(&self) -> bool {
        let is_done_with = self.is_blocked_by(Reason::InstanceLeaving)
            || (self.is_drained() && self.open_hooks().next().is_none() && !self.is_blocked_by(Reason::Held));
        self.termination.as_ref().is_some_and(|call| call.confirmed)
            || ((self.is_involuntary() || self.terminating_at.is_some()) && is_done_with)
    }
}
