//! Follows EKS's update of a managed node group to its end.

use jiff::SignedDuration;

use super::{Updates, rolls::harm_since};
use crate::{
    aws::{NodeGroup, UpdateState},
    error::{ApiError, ApiErrorKind},
    minutes,
    roll::{Roll, RollInstance, RollPhase, RollState},
    text::{clip, count, printable, some_of},
};

/// How long EKS and Auto Scaling may go on showing an earlier state.
const SHOWS_WITHIN: SignedDuration = minutes(2);

impl Updates<'_> {
    /// Records what `UpdateNodegroupVersion` answered. Unless it is final, the next sweep asks again.
    pub fn note_answer(&self, roll: &mut Roll, answer: Result<String, ApiError>, was_busy: bool) {
        match answer {
            Ok(id) => {
                roll.status.update.iter_mut().for_each(|update| update.id = Some(id.clone()));
                self.follow(roll, &UpdateState::InProgress);
            }
            // The update under way may be from an earlier request.
            Err(error) if error.kind == ApiErrorKind::Refused && !was_busy => {
                self.fail(roll, &format!("EKS refuses the update: {error}"));
            }
            Err(error) => self.hold(roll, &error.message, false),
        }
    }

    pub fn follow(&self, roll: &mut Roll, state: &UpdateState) {
        self.score(roll);
        let id = roll.status.update.as_ref().and_then(|update| update.id.clone()).unwrap_or_default();
        match state {
            UpdateState::Successful => self.conclude(roll),
            UpdateState::Failed(errors) if errors.is_empty() => {
                self.fail(roll, &format!("EKS's update {id} has ended unfinished, and gives no reason"));
            }
            UpdateState::Failed(errors) => {
                self.fail(roll, &format!("EKS's update {id} has failed: {}", errors.join("; ")));
            }
            UpdateState::InProgress => {
                let progress =
                    format!("{}; EKS is updating the group to {}", tally(roll), roll.status.target);
                let in_vain =
                    |how| format!("{progress}. The roll is {how}, but EKS cannot be stopped, and goes on");
                let (phase, message) = match &roll.spec {
                    spec if spec.aborted => (RollPhase::Stopping, in_vain("aborted")),
                    spec if spec.paused => (RollPhase::Paused, in_vain("paused")),
                    _ => (RollPhase::Running, progress.clone()),
                };
                roll.set_phase(phase, message, self.now);
            }
        }
    }

    /// Follows an update that EKS does not describe, by its node group. `why` says what `DescribeUpdate` answered.
    pub fn follow_by_group(&self, roll: &mut Roll, node_group: Option<&NodeGroup>, why: &str) {
        let state = match node_group {
            Some(it) if it.is_busy => UpdateState::InProgress,
            Some(it) if has_arrived(roll, it) => UpdateState::Successful,
            _ if self.was_just_sent(roll) => UpdateState::InProgress,
            _ => UpdateState::Failed(vec![format!("the group has other versions, and {why}")]),
        };
        self.follow(roll, &state);
    }

    /// Ends, or is about to end, a Roll whose request got no answer, if it is not to be sent again.
    pub(super) fn ends_unanswered(&self, roll: &mut Roll, node_group: &NodeGroup) -> bool {
        if has_arrived(roll, node_group) && !roll.status.instances.iter().any(RollInstance::is_open) {
            self.conclude(roll);
        } else if roll.spec.aborted && self.was_just_sent(roll) {
            self.hold(roll, "it is aborted, and ends unless EKS has begun", false);
        } else if roll.spec.aborted {
            roll.set_phase(RollPhase::Aborted, format!("aborted with {}", tally(roll)), self.now);
        } else {
            return false;
        }
        true
    }

    fn was_just_sent(&self, roll: &Roll) -> bool {
        roll.status.update.as_ref().is_some_and(|it| self.now.duration_since(it.sent_at).abs() < SHOWS_WITHIN)
    }

    /// Notes which instances have left, and how. EKS drains them, so only a record can tell of harm.
    pub(super) fn score(&self, roll: &mut Roll) {
        let (group, status) = (self.group(roll), &mut roll.status);
        for instance in &mut status.instances {
            let member = group.and_then(|group| group.members.iter().find(|member| member.id == instance.id));
            let record = self.records.iter().find(|it| it.instance == instance.id).map(|it| &it.status);
            // Its record may begin only after the group has let it go.
            let is_leaving = record.is_some_and(|it| it.is_active());
            if member.is_none_or(|it| it.lifecycle.is_terminating()) && (instance.is_open() || is_leaving) {
                instance.state = if is_leaving { RollState::Retiring } else { RollState::Replaced };
            }
            let harm = record.and_then(|it| harm_since(it, status.started_at));
            instance.harm = instance.harm.take().or(harm);
        }
        status.replaced = status.instances.iter().filter(|it| it.state == RollState::Replaced).count() as u32;
    }

    /// Ends a Roll whose update has succeeded, once its instances are seen to have gone.
    pub(super) fn conclude(&self, roll: &mut Roll) {
        let status = &mut roll.status;
        let Some(update) = &mut status.update else { return };
        let since = *update.succeeded_at.get_or_insert(self.now);
        let is_overdue = self.now.duration_since(since).abs() >= SHOWS_WITHIN;
        for instance in status.instances.iter_mut().filter(|it| is_overdue && it.state == RollState::Waiting)
        {
            (instance.state, instance.blocker) =
                (RollState::SetAside, Some("EKS has not replaced it".into()));
            status.set_aside += 1;
        }
        let instances = &roll.status.instances;
        let left = some_of(instances.iter().filter(|it| it.state == RollState::SetAside).map(|it| &it.id));
        let harmed =
            some_of(instances.iter().filter_map(|it| Some(format!("{} ({})", it.id, it.harm.as_ref()?))));
        let mut message = format!("{}; EKS has updated the group to {}", tally(roll), roll.status.target);
        for (what, names) in [("not replaced", &left), ("not drained cleanly", &harmed)] {
            if !names.is_empty() {
                message += &format!("; {what}: {names}");
            }
        }
        let phase = if instances.iter().any(RollInstance::is_open) {
            RollPhase::Running
        } else if roll.spec.aborted {
            // The Rolls that come after it are not to begin.
            message = format!("aborted too late, as EKS cannot be stopped: {message}");
            RollPhase::Aborted
        } else if left.is_empty() && harmed.is_empty() {
            RollPhase::Succeeded
        } else {
            RollPhase::Incomplete
        };
        roll.set_phase(phase, message, self.now);
    }

    /// Refuses a Roll that has asked nothing of EKS, and halts any other.
    pub(super) fn fail(&self, roll: &mut Roll, why: &str) {
        let why = printable(&clip(why.trim_end_matches('.'), 1_500));
        if roll.status.update.is_none() {
            return roll.set_phase(RollPhase::Refused, why, self.now);
        }
        let mut message = format!("halted with {}: {why}", tally(roll));
        if !roll.spec.aborted {
            message += &format!(". To try again, run `{} --resume`", roll.command());
        }
        // A resume that was asked for before a halt does not end that halt.
        (roll.status.halted, roll.status.resumes) = (Some(why), roll.spec.resumes);
        roll.set_phase(RollPhase::Halted, message, self.now);
    }
}

fn has_arrived(roll: &Roll, node_group: &NodeGroup) -> bool {
    roll.status.update.as_ref().is_some_and(|update| update.request.to == node_group.versions())
}

fn tally(roll: &Roll) -> String {
    format!("{} of {} replaced", roll.status.replaced, count(roll.status.instances.len(), "instance"))
}
