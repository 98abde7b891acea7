//! How long the calls of a round of evictions may take, and what ends the round early.

use jiff::{SignedDuration, Timestamp};

use crate::{
    kubernetes::{Eviction, Refusal},
    seconds,
};

/// How long a call may take before it counts as unanswered.
const CALL_LIMIT: SignedDuration = seconds(12);
const ONLY_ROUND_CALL_LIMIT: SignedDuration = seconds(4);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sending {
    /// The latest time at which a call may start.
    pub last_start: Timestamp,
    /// Until when calls are awaited. It is set if no later round follows in this invocation.
    pub cut_off_at: Option<Timestamp>,
}

impl Sending {
    /// Returns the time limit of a call that starts now, and what running into it counts as.
    pub fn call_limit(self, now: Timestamp) -> (SignedDuration, Refusal) {
        match self.cut_off_at {
            Some(at) => (at.duration_since(now).min(ONLY_ROUND_CALL_LIMIT), Self::no_answer_yet()),
            None => (CALL_LIMIT, Refusal::Unanswered),
        }
    }

    pub(super) fn no_answer_yet() -> Refusal {
        Refusal::Failed("no answer yet".into())
    }

    /// Whether no further call is to start after this answer.
    pub fn ends_at(self, answer: &Eviction) -> bool {
        match answer {
            Eviction::Refused(Refusal::Throttled { .. }) => true,
            Eviction::Refused(Refusal::Failed(_)) => self.cut_off_at.is_some(),
            _ => false,
        }
    }
}
