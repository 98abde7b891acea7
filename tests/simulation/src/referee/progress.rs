//! Every wait has a blocker, and in the end only those remain that a person or the calendar has to lift.

use std::collections::BTreeMap;

use offramp_core::{InstanceId, SignedDuration, Timestamp, blocker::Reason, minutes, record::Retirement};

use super::{Referee, Safety, Truth};

/// A sweep that revives a retirement, and then a pass, fit into this.
const UNEXPLAINED: SignedDuration = minutes(5);

/// Several times what the busiest small world needs.
const CALLS_A_MINUTE_PER_INSTANCE: usize = 1_500;

#[derive(Default)]
pub(super) struct Ledger {
    pub hooks_seen: usize,
    /// When this minute began, and the calls made in it.
    rate: (Timestamp, usize),
    unexplained_since: BTreeMap<InstanceId, Timestamp>,
}

fn may_wait_for_ever(reason: Reason) -> bool {
    use Reason::*;
    matches!(
        reason,
        ReportOnly
            | SwitchedOff
            | NotDue
            | Paused
            | Teardown
            | OutsideWindow
            | PoolBudget
            | Brake
            | NotInService
            | MinimumSize
            | ScaleInProtected
            | PendingPods
            | NoGroup
            | DoNotDisrupt
            | GroupSuspended
            | LocalVolume
    )
}

impl Referee {
    /// A loop that never waits, or wake-ups that multiply.
    pub fn count_call(&mut self, at: Timestamp) {
        let (since, calls) = self.progress.rate;
        self.progress.rate = if at < since + minutes(1) { (since, calls + 1) } else { (at, 1) };
        if calls == CALLS_A_MINUTE_PER_INSTANCE * self.lately.len().max(1) {
            self.report(Safety::EverythingEnds, "the engine floods its APIs");
        }
    }

    pub(super) fn watch_waits(&mut self, truth: &Truth) {
        // The wait of a deleted record is not that of a later one for the same instance.
        self.progress
            .unexplained_since
            .retain(|id, _| truth.cluster.retirements().any(|record| record.instance == *id));
        for Retirement { instance, spec, status, unreadable, .. } in truth.cluster.retirements() {
            if unreadable.is_some()
                || status.is_finished()
                || !status.blockers.is_empty()
                || (status.timeline.is_empty() && spec.requested_at.is_none())
            {
                self.progress.unexplained_since.remove(instance);
                continue;
            }
            let since = *self.progress.unexplained_since.entry(instance.clone()).or_insert(self.now);
            if self.now > since + UNEXPLAINED && self.failures_since(self.now - UNEXPLAINED).next().is_none()
            {
                self.report(
                    Safety::EverythingEnds,
                    format_args!("{instance} waits in {} with no blocker", status.phase),
                );
            }
        }
    }

    /// Something that has yet to end.
    pub fn unsettled(&self, truth: &Truth) -> Option<String> {
        if let Some(id) = self.duties.repairable_since.keys().next() {
            return Some(format!("{id} is unhealthy"));
        }
        let open = |record: &&Retirement| {
            let rests = record.status.blockers.iter().any(|blocker| may_wait_for_ever(blocker.reason));
            record.unreadable.is_none()
                && (record.status.is_active() || !(record.status.is_finished() || rests))
        };
        let record = truth.cluster.retirements().find(open).map(|Retirement { instance, status, .. }| {
            format!("{instance} is {}: {}", status.phase, status.message)
        });
        let roll = || {
            truth.cluster.rolls().find(|roll| {
                !roll.is_finished() && !roll.spec.paused && !roll.is_stalled() && roll.unreadable.is_none()
            })
        };
        record.or_else(|| {
            roll()
                .map(|roll| format!("roll {} is {:?}: {}", roll.name, roll.status.phase, roll.status.message))
        })
    }
}
