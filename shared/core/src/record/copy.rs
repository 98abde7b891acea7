//! The copy of a status that a wake-up carries, to hold hooks and drain while the record cannot be read.

use jiff::{SignedDuration, Timestamp};

use super::{Start, State, Status};
use crate::{aws::notice::Notice, minutes};

/// How long a copy stands in for a record that cannot be read or has been deleted.
const COPY_LIFETIME: SignedDuration = minutes(60);

impl Status {
    /// Returns the copy for a wake-up, if a hook or an involuntary cause is being worked on. It leaves out all that
    /// concerns a group's capacity, so that a stale copy can never change any.
    pub fn copy(&self) -> Option<Self> {
        let causes: Vec<_> = self.causes.iter().filter(|cause| !cause.kind.queues()).cloned().collect();
        let at = self.started_at().filter(|_| self.is_active() && !causes.is_empty())?;
        Some(Self {
            state: State::Running(Start { at, admitted_for: None }),
            phase: self.phase,
            node: self.node.clone(),
            group: self.group.clone(),
            causes,
            blockers: self.blockers.iter().take(1).cloned().collect(),
            blocked_since: self.blocked_since,
            drain: self.drain.clone(),
            extra_replicas: self.extra_replicas.clone(),
            terminating_at: self.terminating_at,
            timeline: self.timeline.iter().rev().take(3).rev().cloned().collect(),
            reconciled_at: self.reconciled_at,
            ..Self::default()
        })
    }

    /// Takes over what only the copy knows. `unstored` are the notices that it has and this status may lack.
    pub fn catch_up_with(&mut self, copy: Self, unstored: &[Notice], was_deleted: bool, now: Timestamp) {
        let is_recent = copy.reconciled_at.is_some_and(|at| now < at + COPY_LIFETIME);
        let (unstored, started_at): (Vec<_>, _) =
            (unstored.iter().map(Notice::cause).collect(), copy.started_at());
        let mut is_behind = false;
        // A hook that has been answered leaves nothing to do, unless no record tells of its harm.
        let has_untold_harm =
            self.is_blank() && !was_deleted && copy.drain.as_ref().is_some_and(|it| !it.is_clean());
        for cause in copy.causes {
            // Deleting a record does not stop the machine from going.
            let is_missing =
                (was_deleted && is_recent) || unstored.iter().any(|notice| notice.is_same(&cause));
            let is_over = cause.hook.is_some() && cause.open_hook().is_none();
            if is_missing && (!is_over || has_untold_harm) {
                is_behind |= self.add_cause(cause, now);
            }
        }
        if is_behind {
            self.add_extra_replicas(copy.extra_replicas);
            self.node = self.node.take().or(copy.node);
        }
        let Some(copied) = copy.drain else { return };
        let missed_its_departure = is_behind && self.is_involuntary();
        let is_current = is_behind || self.started_at() == started_at;
        let has_harm = is_current && !copied.is_clean();
        match &mut self.drain {
            // The copy has seen pods that the record never had.
            Some(drain) if missed_its_departure && drain.pods < copied.pods => {
                let stored = std::mem::replace(drain, copied);
                drain.keep_harm(&stored);
            }
            Some(drain) if has_harm || (is_current && !copied.spared_pods.is_empty()) => {
                drain.keep_harm(&copied)
            }
            None if has_harm || missed_its_departure => self.drain = Some(copied),
            _ => {}
        }
    }

    /// Whether to send another wake-up. While records cannot be stored, one is sent only for hooks and recent
    /// involuntary causes. A sweep restarts the rest.
    pub fn needs_wake_up(&self, can_be_stored: bool, now: Timestamp) -> bool {
        let is_recent = |cause: &super::Cause| {
            cause.kind.is_involuntary() && cause.hook.is_none() && now < cause.at + COPY_LIFETIME
        };
        can_be_stored || self.open_hooks().next().is_some() || self.causes.iter().any(is_recent)
    }
}
