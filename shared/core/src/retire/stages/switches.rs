//! Stop means stop: a retirement reads for itself what may stop it, and waits for no sweep to.

use std::collections::{BTreeMap, BTreeSet};

use super::verdicts::Owners;
use crate::{
    blocker::{Blocker, Reason},
    gate::{GateState, Signal},
    pause::Pause,
    pool::Pool,
    record::{Cause, CauseKind, Outcome},
    retire::{DrainTerms, Flow, Halt, Need, Planner, REQUEUE_AFTER, Wait},
    roll::Roll,
};

impl Planner<'_> {
    /// A drain that has begun to evict does less harm if it ends than if it stands.
    fn can_be_held(&self) -> bool {
        let status = self.status();
        !status.is_urgent(self.now)
            && status
                .drain
                .as_ref()
                .is_none_or(|drain| drain.first_eviction_at.is_none() && drain.forced == 0)
    }

    pub(super) fn check_roll(&mut self) -> Flow {
        let status = self.status();
        let Some(cause) =
            status.cause_of(CauseKind::Roll).filter(|it| status.admitted_for() == Some(it.kind))
        else {
            return Ok(());
        };
        let cause = cause.clone();
        let why = match self.read::<Vec<Roll>>(Need::Rolls([cause.key.clone()].into()))?.first() {
            None => "its roll is gone",
            Some(roll) if roll.spec.aborted => "the roll was aborted",
            Some(roll) => {
                return roll.pause().filter(|_| self.can_be_held()).map_or(Ok(()), |it| self.wait_for(it));
            }
        };
        self.record.status.withdraw(|it: &Cause| it.is_same(&cause), Outcome::Cancelled, why, self.now);
        Wait::Again.end()
    }

    /// Done unless a Pause or a closed gate holds it. Its replacement stays meanwhile, since most gates soon open.
    pub(in crate::retire) fn check_switches(&mut self) -> Flow {
        let kind = self.status().admitted_for().filter(|kind| *kind != CauseKind::Surplus);
        let Some(kind) = kind.filter(|_| self.can_be_held()) else { return Ok(()) };
        let (rules, names) = (self.seen.rules()?, Pool::names_of(self.seen.instance(), self.seen.group()));
        if let Some(pause) =
            Blocker::by_pauses(self.read::<Vec<Pause>>(Need::Pauses)?, kind, &names, self.now)
        {
            return self.wait_for(pause);
        }
        let signals: BTreeSet<_> = rules.gates_for(kind).filter_map(|gate| gate.signal()).collect();
        // Empty nodes go by the hundred, seconds after a sweep has asked, and evict nothing.
        if signals.is_empty() || kind == CauseKind::Empty {
            return Ok(());
        }
        let states = self.read::<BTreeMap<Signal, GateState>>(Need::Gates(signals))?;
        let Some(closed) = rules.closed_gates(kind, states).filter(|it| !it.is_empty()) else {
            return Ok(());
        };
        self.record.status.set_blockers(closed, self.now);
        Wait::Until(self.now + REQUEUE_AFTER).end()
    }

    /// A retirement that is held does not reach the stages that would see its moved pods fail, so it looks here.
    pub(super) fn back_out_while_held(&mut self, terms: DrainTerms) -> Flow {
        let is_held =
            self.status().blockers.iter().any(|it| it.reason.is_a_stop() || it.reason == Reason::Held);
        if !is_held || !terms.may_back_out || self.status().recovery.workloads.is_empty() {
            return Ok(());
        }
        match self.look_at_moved_pods(terms) {
            Err(Halt::Wait(Wait::Until(_)) | Halt::Failed(_)) => Ok(()),
            flow => flow,
        }
    }

    fn look_at_moved_pods(&mut self, terms: DrainTerms) -> Flow {
        let Some(node) = self.seen.known_node().filter(|_| !self.status().is_drained()) else {
            return self.await_recovery(terms);
        };
        let (leaving, mut recovery) = (self.pods_to_move(node)?, self.status().recovery.clone());
        let owners = self.read_owners(&[], Owners::new())?;
        let all =
            self.read_replicas(recovery.workloads.iter().map(|it| it.workload.clone()).collect(), &owners)?;
        self.track_recovery(&mut recovery, &leaving, all, &owners, terms)
    }
}
