//! How a record's attempts begin and end.

use jiff::{SignedDuration, Timestamp};

use super::{
    Attempt, Cause, Ending, EntryKind, FailedImage, Outcome, Recovery, Start, State, Status, URGENT_FOR,
};
use crate::{
    CauseKind, minutes,
    policy::{Mode, Rules},
};

/// How long a cause waits after its first `GaveUp`, so that someone can act on the reason.
const RETRY_AFTER_GIVING_UP: SignedDuration = minutes(60);
/// How long a cancelled cause is not raised again. It is as long as a finished record is kept.
pub(super) const RETRY_AFTER_CANCELLING: SignedDuration = minutes(24 * 60);
const KEPT_ATTEMPTS: usize = 10;

impl Status {
    /// Discards a decided outcome and goes back to `Running`, because there is more to do.
    pub(crate) fn reopen(&mut self) {
        if let State::CleaningUp(start, _) = self.state {
            self.state = State::Running(start);
        }
    }

    /// Starts work that needs no admission.
    pub(crate) fn start_unadmitted(&mut self, now: Timestamp) {
        if self.state == State::Queued {
            self.state = State::Running(Start { at: now, admitted_for: None });
        }
    }

    /// Starts work. Only an involuntary cause gets its `Started` entry here; admission adds a voluntary one's.
    pub(super) fn start(&mut self, now: Timestamp) {
        if self.state == State::Queued {
            (self.blockers, self.blocked_since) = (Vec::new(), None);
        }
        self.start_unadmitted(now);
        self.reconciled_at = Some(now);
        let first = self.causes.first().filter(|cause| cause.kind.is_involuntary()).map(Cause::to_string);
        if let Some(cause) =
            first.filter(|_| !self.this_attempt().any(|entry| entry.kind == EntryKind::Started))
        {
            self.note(EntryKind::Started, format!("retiring: {cause}"), now);
        }
    }

    /// Starts work on a cause that has waited in the queue.
    pub fn admit(&mut self, cause: &Cause, now: Timestamp) {
        self.start(now);
        self.state = State::Running(Start { at: now, admitted_for: Some(cause.kind) });
        let verb = if cause.kind == CauseKind::OtherDrain { "helping with" } else { "retiring:" };
        self.note(EntryKind::Started, format!("{verb} {cause}"), now);
    }

    /// Clears all that belonged to the finished attempt. Causes that still stand wait in the queue again.
    pub fn begin_attempt(&mut self) {
        let causes = self.standing_causes().cloned().collect();
        let surge = self.surge.clone().filter(|_| self.is_still_unused_replacement());
        let mut earlier = std::mem::take(self);
        earlier.earlier_attempts.push(earlier.attempt());
        keep_last(&mut earlier.earlier_attempts, KEPT_ATTEMPTS);
        *self = Self {
            causes,
            surge,
            node: earlier.node,
            group: earlier.group,
            group_kind: earlier.group_kind,
            timeline: earlier.timeline,
            pods: earlier.pods,
            notified: earlier.notified,
            failed_image: earlier.failed_image,
            closed_causes: earlier.closed_causes,
            earlier_attempts: earlier.earlier_attempts,
            observed_spec: earlier.observed_spec,
            token: earlier.token,
            ..Self::default()
        };
    }

    /// Returns the causes of a finished attempt that still apply, because its instance stayed.
    pub fn standing_causes(&self) -> impl Iterator<Item = &Cause> {
        let stayed = self.outcome().is_some_and(Outcome::stays);
        self.causes.iter().filter(move |cause| stayed && cause.kind.queues())
    }

    fn attempt(&self) -> Attempt {
        Attempt {
            admitted_for: self.admitted_for(),
            started_at: self.started_at(),
            finished_at: self.finished_at(),
            outcome: self.outcome(),
            join_failed: self.join_failed,
        }
    }

    /// Returns the earlier attempts and this one.
    pub fn attempts(&self) -> impl Iterator<Item = Attempt> {
        self.earlier_attempts.iter().cloned().chain([self.attempt()])
    }

    /// Returns when the instance last left service. A warm pool may have started it again since.
    pub(crate) fn left_at(&self) -> Option<Timestamp> {
        let earlier = self.earlier_attempts.iter().filter(|it| it.outcome.is_some_and(Outcome::left));
        let latest =
            self.state.ending().filter(|it| it.outcome.left()).and_then(|it| it.at.or(self.finished_at()));
        earlier.filter_map(|it| it.finished_at).chain(latest).max()
    }

    /// Ends all voluntary work as `GaveUp`, with a retry time. Health, repair and other-drain causes stay, and wait.
    pub fn give_up(&mut self, why: &str, now: Timestamp) {
        // Each attempt launches a node and moves the other pods, so the pause between attempts grows.
        let attempts =
            self.earlier_attempts.iter().filter(|attempt| attempt.outcome == Some(Outcome::GaveUp)).count();
        let pause = (RETRY_AFTER_GIVING_UP * 4_i32.pow(attempts.min(3) as u32)).min(RETRY_AFTER_CANCELLING);
        for cause in self.causes.clone().iter().filter(|cause| cause.kind.queues()) {
            let last_chance =
                cause.deadline.filter(|_| cause.kind == CauseKind::Health).map(|opens| opens - URGENT_FOR);
            let retry_at = last_chance.filter(|at| *at > now).map_or(now + pause, |at| at.min(now + pause));
            self.close(cause, now, Some(retry_at));
        }
        self.causes.retain(|cause| {
            !cause.kind.queues()
                || matches!(cause.kind, CauseKind::Health | CauseKind::Repair | CauseKind::OtherDrain)
        });
        self.note_failed_image(now);
        self.conclude(Outcome::GaveUp, why, now);
    }

    /// Records a failed recovery against the group's image, unless the pods were moving back to old nodes.
    fn note_failed_image(&mut self, now: Timestamp) {
        let failure =
            self.recovery.failure.as_ref().filter(|_| self.admitted_for() != Some(CauseKind::Surplus));
        if let Some(why) = failure.filter(|_| self.group.is_some()) {
            let replacement = self.surge.as_ref().and_then(|it| Some(it.replacement()?.instance.clone()));
            let pool = self.surge.as_ref().filter(|_| self.is_move()).map(|surge| surge.pool().into());
            self.failed_image = Some(FailedImage {
                at: now,
                why: crate::text::clip(why, 300),
                replacement,
                launch: None,
                pool,
            });
        }
    }

    /// Decides the outcome. The first decision holds. A queued retirement has nothing to undo, and so finishes.
    pub fn conclude(&mut self, outcome: Outcome, why: &str, now: Timestamp) {
        // However it ends, the pods that it has stopped by force are named.
        let forced_stops = self.drain.as_ref().map(super::Drain::forced_stops).unwrap_or_default();
        let reason = Some(crate::text::clip(&format!("{why}{forced_stops}"), 1_000));
        let ending = Ending { outcome, reason, at: Some(now) };
        match self.state {
            State::Queued => self.finish_as(ending, now),
            State::Running(start) => {
                self.state = State::CleaningUp(start, ending);
                // It is read again, because only a reboot from now on puts the node back in service.
                self.boot_id.take_if(|_| outcome == Outcome::LeftCordoned);
            }
            State::CleaningUp(..) | State::Finished { .. } => {}
        }
    }

    /// Records that a workload did not recover after the instance went or was rebooted.
    pub(crate) fn report_unrecovered(&mut self, why: &str, now: Timestamp) {
        self.recovery = Recovery { failure: Some(why.to_owned()), ..Recovery::default() };
        // The ending of an instance that has left says it again, as harm.
        let fix = if self.outcome().is_some_and(Outcome::left) { "" } else { ". Fix: check its pods" };
        self.note(EntryKind::Warning, format!("{why}{fix}"), now);
        self.note_failed_image(now);
        if let State::CleaningUp(_, ending) = &mut self.state {
            let before = ending.reason.take().unwrap_or_default();
            ending.reason = Some(crate::text::clip(&format!("{before}; {why}"), 2_000));
            if ending.outcome == Outcome::Drained {
                ending.outcome = Outcome::Unrecovered;
            }
        }
    }

    /// Ends the cleanup.
    pub fn finish(&mut self, now: Timestamp) {
        if let State::CleaningUp(_, ending) = &self.state {
            self.finish_as(ending.clone(), now);
        }
    }

    fn finish_as(&mut self, ending: Ending, now: Timestamp) {
        let outcome = ending.outcome;
        self.close_pods(outcome, ending.at.unwrap_or(now));
        self.state = State::Finished { start: self.state.start(), ending, at: now };
        for cause in self.causes.clone().iter().filter(|cause| !outcome.stays() || !cause.kind.queues()) {
            self.close(cause, now, None);
        }
        if outcome.left() {
            // EC2's state-change event may still be on its way, and must not begin another attempt.
            self.close(&Cause::new(CauseKind::InstanceDown, "", now), now, None);
        }
        self.blockers.clear();
        self.blocked_since = None;
        self.failing.clear();
        self.recovery.workloads.clear();
        if !self.is_still_unused_replacement()
            && let Some(surge) = &mut self.surge
        {
            surge.earlier_members.clear();
        }
        let message =
            super::Entry::ending_message(outcome, self.outcome_reason().unwrap_or("nothing is left to do"));
        self.note(EntryKind::Finished, message, now).outcome = Some(outcome);
    }

    /// Returns the policy setting that is not `Act` for the cause for which the retirement was admitted, if any.
    pub fn switched_off_by(&self, rules: &Rules) -> Option<&'static str> {
        let causes = self.causes.iter().filter(|cause| Some(cause.kind) == self.admitted_for());
        let switches = causes.map(|cause| match cause.kind {
            CauseKind::Repair => (rules.repair.mode, "repair.mode"),
            CauseKind::Empty => (rules.empty.mode, "empty.mode"),
            CauseKind::Rebalance => (rules.rebalance.mode, "rebalance.mode"),
            CauseKind::Health => {
                (rules.health.for_code(cause.detail.as_deref().unwrap_or_default()).0, "health.mode")
            }
            _ => (Mode::Act, ""),
        });
        switches.max().filter(|(mode, _)| *mode != Mode::Act).map(|(_, setting)| setting)
    }

    /// Whether it is still queued for the only cause that it has ever had.
    pub(crate) fn knows_only_one_cause(&self) -> bool {
        self.causes.len() == 1
            && self.started_at().is_none()
            && self.closed_causes.is_empty()
            && self.earlier_attempts.is_empty()
    }
}

impl Outcome {
    /// Whether the instance stays in service, so that all changes to its node are undone.
    pub fn stays(self) -> bool {
        !self.left() && self != Self::LeftCordoned
    }
}

pub(super) fn keep_last<T>(items: &mut Vec<T>, count: usize) {
    items.drain(..items.len().saturating_sub(count));
}
