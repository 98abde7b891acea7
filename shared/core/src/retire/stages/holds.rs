//! Waits that others ask for with `hold.offramp/NAME`, and the end of all waits that a person or a rule can ask for.

use jiff::{SignedDuration, Timestamp};

use crate::{
    annotations::{self, HeldStep},
    blocker::{Blocker, Reason, Step},
    record::{Cause, EntryKind, URGENT_FOR},
    retire::{Flow, Planner, REQUEUE_AFTER, Wait},
    seconds,
};

/// What is left of a deadline to answer a hook or to terminate in.
const DEADLINE_MARGIN: SignedDuration = seconds(15);

impl Planner<'_> {
    /// After this no hold or rule is waited for. Half of the last hour before maintenance is kept for the drain.
    pub(super) fn waits_end_at(&self) -> Option<Timestamp> {
        let (seen, status, now) = (self.seen, self.status(), self.now);
        let has_no_time = self.is_leaving() && self.deadline().is_none() && !self.cursor.scratch.expects_hook;
        if has_no_time || seen.in_teardown(now) || seen.is_torn_down() || seen.is_up() == Some(false) {
            return Some(now);
        }
        Some(status.causes.iter().filter_map(Cause::window_opens_at).min()? - URGENT_FOR / 2)
    }

    /// A hold on the drain that came too late for it still holds the termination.
    pub(in crate::retire) fn await_holds(&mut self, step: HeldStep) -> Flow {
        let (now, node) = (self.now, self.seen.node()?);
        let holds = node.into_iter().flat_map(annotations::holds).filter(|(_, held)| *held <= step);
        let mut blockers: Vec<_> = holds.map(|(key, _)| Blocker::new(Reason::Held).about(key)).collect();
        if blockers.is_empty() || (step == HeldStep::Drain && self.status().is_drained()) {
            return Ok(());
        }
        let by_deadline = self.deadline().map(|deadline| match step {
            HeldStep::Drain => deadline.halfway(),
            HeldStep::Terminate => deadline.at - DEADLINE_MARGIN,
        });
        let limit = by_deadline.into_iter().chain(self.waits_end_at()).min();
        if limit.is_some_and(|at| now >= at) {
            for blocker in blockers {
                self.note(
                    EntryKind::Warning,
                    format!("could wait no longer, although {}", blocker.problem()),
                );
            }
            return Ok(());
        }
        for blocker in &mut blockers {
            self.note(EntryKind::Waiting, blocker.problem());
            blocker.next = limit.map(|at| crate::blocker::Next { step: Step::GoOn, at });
        }
        self.record.status.set_blockers(blockers, now);
        let requeue_after = if self.status().is_interrupted() { seconds(5) } else { REQUEUE_AFTER };
        Wait::Until(limit.into_iter().fold(now + requeue_after, Timestamp::min)).end()
    }
}
