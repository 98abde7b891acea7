//! Converts between the stored form of a status and the planners'. What Offramp has stored converts without loss.

use super::{
    Capacity, Ending, EntryKind, MaxSize, Outcome, Raise, Recovery, Replacement, RetirementStatus, Start,
    State, Status, Surge, SurgeState,
};

impl From<RetirementStatus> for Status {
    fn from(stored: RetirementStatus) -> Self {
        // Schema revision 1 has these two times on the timeline alone.
        let is_active = stored.is_active();
        let recent = || {
            stored.timeline.iter().rev().take_while(|entry| is_active && entry.kind != EntryKind::Finished)
        };
        let terminating = recent().find(|entry| entry.kind == EntryKind::Terminating);
        let terminating_at = stored.terminating_at.or(terminating.map(|entry| entry.at));
        let outcome_at = stored.outcome_at.or(recent().next().map(|entry| entry.at));

        let start = stored.started_at.map(|at| Start { at, admitted_for: stored.admitted_for });
        let ending = |outcome| Ending { outcome, reason: stored.outcome_reason, at: outcome_at };
        let state = match (start, stored.outcome, stored.finished_at) {
            (start, outcome, Some(at)) => {
                State::Finished { start, ending: ending(outcome.unwrap_or(Outcome::Cancelled)), at }
            }
            (Some(start), Some(outcome), None) => State::CleaningUp(start, ending(outcome)),
            (Some(start), None, None) => State::Running(start),
            (None, _, None) => State::Queued,
        };
        Self {
            state,
            terminating_at,
            surge: stored.capacity.map(Surge::from),
            repair_step: stored.rung,
            earlier_attempts: stored.earlier_episodes,
            reconciled_at: stored.looked_at,
            budget_place: stored.budget_place,
            causes: stored.causes,
            blockers: stored.blockers,
            blocked_since: stored.blocked_since,
            node: stored.node,
            group: stored.group,
            group_kind: stored.group_kind.unwrap_or_default(),
            boot_id: stored.boot_id,
            drain: stored.drain,
            recovery: stored.recovery.unwrap_or_default(),
            launch_fallback: stored.launch_fallback,
            completion_wait_since: stored.completion_wait_since,
            extra_replicas: stored.extra_replicas,
            termination: stored.termination,
            failing: stored.failing,
            join_failed: stored.join_failed,
            nodeless_at: stored.nodeless_at,
            unready_since: stored.unready_since,
            failed_image: stored.failed_image,
            closed_causes: stored.closed_causes,
            observed_spec: stored.observed_spec,
            token: stored.token,
            phase: stored.phase,
            cause: stored.cause,
            message: stored.message,
            conditions: stored.conditions,
            deadline: stored.deadline,
            timeline: stored.timeline,
            pods: stored.pods,
            notified: stored.notified,
        }
    }
}

impl From<Status> for RetirementStatus {
    fn from(status: Status) -> Self {
        Self {
            started_at: status.started_at(),
            admitted_for: status.admitted_for(),
            outcome: status.outcome(),
            outcome_at: status.state.ending().and_then(|ending| ending.at),
            outcome_reason: status.outcome_reason().map(str::to_owned),
            finished_at: status.finished_at(),
            terminating_at: status.terminating_at,
            capacity: status.surge.map(Capacity::from),
            rung: status.repair_step,
            earlier_episodes: status.earlier_attempts,
            looked_at: status.reconciled_at,
            budget_place: status.budget_place,
            causes: status.causes,
            blockers: status.blockers,
            blocked_since: status.blocked_since,
            node: status.node,
            group: status.group,
            group_kind: Some(status.group_kind).filter(|kind| !kind.is_default()),
            boot_id: status.boot_id,
            drain: status.drain,
            recovery: Some(status.recovery).filter(|recovery| *recovery != Recovery::default()),
            launch_fallback: status.launch_fallback,
            completion_wait_since: status.completion_wait_since,
            extra_replicas: status.extra_replicas,
            termination: status.termination,
            failing: status.failing,
            join_failed: status.join_failed,
            nodeless_at: status.nodeless_at,
            unready_since: status.unready_since,
            failed_image: status.failed_image,
            closed_causes: status.closed_causes,
            observed_spec: status.observed_spec,
            token: status.token,
            phase: status.phase,
            cause: status.cause,
            message: status.message,
            conditions: status.conditions,
            deadline: status.deadline,
            timeline: status.timeline,
            pods: status.pods,
            notified: status.notified,
        }
    }
}

impl From<Capacity> for Surge {
    fn from(stored: Capacity) -> Self {
        let replacement = stored
            .replacement
            .map(|instance| Replacement { instance, node: stored.replacement_node.unwrap_or_default() });
        let state = match (stored.raise, stored.handed_to) {
            (Raise::Pending, _) => SurgeState::RoomMade,
            (Raise::Intended, _) => SurgeState::Requested,
            (Raise::Unconfirmed, _) => SurgeState::Unconfirmed { replacement },
            (Raise::Confirmed, None) => SurgeState::standing(replacement),
            (Raise::Confirmed, Some(to)) => SurgeState::Transferring { to, replacement },
            (Raise::Returning, by) => SurgeState::Releasing { by, replacement },
            (Raise::Returned, by) => SurgeState::Released { by, replacement },
        };
        Self {
            state,
            group: stored.group,
            node_claim: stored.node_claim,
            changed_at: stored.changed_at,
            desired_before: stored.desired_before,
            desired_without_surges: stored.desired_unraised,
            earlier_members: stored.known,
            zonal_launch: stored.zonal_launch,
            max_size: MaxSize {
                state: stored.lift,
                original: stored.max_unlifted,
                before: stored.max_before,
            },
        }
    }
}

impl From<Surge> for Capacity {
    fn from(surge: Surge) -> Self {
        let (replacement, replacement_node) =
            surge.replacement().cloned().map(|new| (new.instance, new.node)).unzip();
        Self {
            raise: match surge.state {
                SurgeState::RoomMade => Raise::Pending,
                SurgeState::Requested => Raise::Intended,
                SurgeState::Unconfirmed { .. } => Raise::Unconfirmed,
                SurgeState::Launching | SurgeState::Ready(_) | SurgeState::Transferring { .. } => {
                    Raise::Confirmed
                }
                SurgeState::Releasing { .. } => Raise::Returning,
                SurgeState::Released { .. } => Raise::Returned,
            },
            replacement,
            replacement_node,
            handed_to: surge.released_by().cloned(),
            group: surge.group,
            node_claim: surge.node_claim,
            changed_at: surge.changed_at,
            desired_before: surge.desired_before,
            desired_unraised: surge.desired_without_surges,
            known: surge.earlier_members,
            zonal_launch: surge.zonal_launch,
            lift: surge.max_size.state,
            max_unlifted: surge.max_size.original,
            max_before: surge.max_size.before,
        }
    }
}

impl RetirementStatus {
    /// Applies `change` to the planners' form of this status, and converts the result back.
    pub fn edit<T>(&mut self, change: impl FnOnce(&mut Status) -> T) -> T {
        let mut status = std::mem::take(self).into();
        let result = change(&mut status);
        *self = status.into();
        result
    }
}
