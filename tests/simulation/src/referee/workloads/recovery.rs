//! What a voluntary retirement owes the workloads that it has evicted, and the holds on its end.

use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    kubernetes::{Pod, WorkloadRef},
    record::{Outcome, Retirement},
    seconds,
};

use super::{Cause, desired, evictions::Eviction, pace::HOLD_MARGIN, pods_of, ready};
use crate::referee::{
    Allowance, CLOCK_SKEW, Check, FRESH, Referee, Truth,
    rulebook::{self, WarmUp},
};

pub(super) struct Debt {
    /// How many were Ready just before the first eviction.
    ready: usize,
    /// Pods that were made since then may be this retirement's doing.
    began_at: Timestamp,
    at: Timestamp,
    /// Of the evicted pod.
    revision: Option<String>,
}

impl Referee {
    pub(super) fn note_debt(&mut self, Eviction { id, pod, is_by_choice }: Eviction, truth: &Truth) {
        let Some(workload) = rulebook::workload_of(pod) else { return };
        if !rulebook::is_ready(pod) {
            // It may be another retirement's successor.
            let upset = (self.now, Cause::Drain(id.clone()));
            return self.workloads.courses.entry(workload).or_default().upsets.push(upset);
        }
        if self.release(id, truth).is_some() || self.is_out_of_time(id, pod, HOLD_MARGIN, truth) {
            return;
        }
        let now = self.now;
        let is_rolled = pod.detached.is_none()
            && pods_of(&workload, truth).any(|it| it.detached.is_none() && it.revision() != pod.revision());
        let is_owed =
            is_by_choice && !(self.has_just_grown(&workload) || self.is_latecomer(pod, truth) || is_rolled);
        let Some(course) = self.workloads.courses.get_mut(&workload) else { return };
        course.ready.retain(|(uid, _)| *uid != pod.uid);
        course.upsets.push((now, Cause::Drain(id.clone())));
        if is_owed {
            let began_at = self.admissions.get(id).map_or(now, |admission| admission.at);
            let count = |test: &dyn Fn(&Pod) -> bool| ready(&workload, truth).filter(|it| test(it)).count();
            // A pod and the copy that was started for it count once, and one between two crashes not at all.
            let copies =
                count(&|it| it.detached.is_some()).min(count(&|it| it.created_at + seconds(1) > began_at));
            let settle_time = truth.rules(id).drain.settle_time.0;
            let sound = count(&|it| it.restarted_at.is_none_or(|at| at + settle_time <= now));
            let debt = Debt {
                ready: sound.saturating_sub(copies),
                began_at,
                at: now,
                revision: pod.revision().cloned(),
            };
            self.workloads.debts.entry((id.clone(), workload)).or_insert(debt);
        }
    }

    /// As many pods have settled on other nodes as were Ready before, or as the workload now wants.
    fn is_paid(
        &self,
        id: &InstanceId,
        workload: &WorkloadRef,
        debt: &Debt,
        settle_time: SignedDuration,
        truth: &Truth,
    ) -> bool {
        let Some(spec) = truth.cluster.workload(workload) else { return true };
        let warm_up = WarmUp { min_ready: spec.min_ready, settle_time };
        let node = truth.cluster.node_of(id).filter(|node| node.unschedulable).map(|node| &node.name);
        let lasting = ready(workload, truth).filter(|pod| node.is_none() || pod.node.as_ref() != node);
        let settled =
            lasting.filter(|pod| warm_up.settled_from(pod).is_some_and(|at| at <= self.now + CLOCK_SKEW));
        settled.count() >= debt.ready.min(desired(workload, truth))
    }

    /// Something that this retirement has evicted has not settled elsewhere.
    pub(in crate::referee) fn has_debt(&self, id: &InstanceId, truth: &Truth) -> bool {
        self.workloads.debts.iter().any(|((of, workload), debt)| {
            of == id && !self.is_paid(id, workload, debt, truth.rules(id).drain.settle_time.0, truth)
        })
    }

    /// Requires that all that this retirement has evicted has settled, unless something else is to blame.
    fn require_no_debt(&mut self, id: &InstanceId, allowance: Option<Allowance>, deed: &str, truth: &Truth) {
        self.require_paid(id, truth.rules(id).drain.settle_time.0, allowance, deed, truth);
    }

    /// The retirement passes its place in the budget on.
    pub(in crate::referee) fn require_ready_again(&mut self, id: &InstanceId, truth: &Truth) {
        let deed = format!("passed the place of {id} on");
        let is_occupied = self.emptied_at(id).is_none() && self.is_by_choice(id, truth);
        let case = Check::BudgetHasRoom.case().excused_by(self.release(id, truth));
        self.forbid(case, is_occupied, format_args!("{deed} before its node was empty"));
        self.require_paid(id, SignedDuration::ZERO, self.release(id, truth), &deed, truth);
    }

    fn require_paid(
        &mut self,
        id: &InstanceId,
        settle_time: SignedDuration,
        allowance: Option<Allowance>,
        deed: &str,
        truth: &Truth,
    ) {
        let Some(since) = self.admissions.get(id).map(|it| it.at).max(self.record_lost_at(id)) else {
            return;
        };
        if truth.rules(id).drain.recovery_timeout.0.is_zero() {
            return;
        }
        let debts = self.workloads.debts.iter().filter(|((of, _), debt)| of == id && debt.at >= since);
        let debts: Vec<_> = debts.collect();
        if debts.is_empty() {
            return;
        }
        let with_blame = |((_, workload), debt): (&(_, WorkloadRef), &Debt)| {
            // The crash of a successor is what the wait is for.
            let is_anothers = |cause: &Cause| match cause {
                Cause::Drain(by) => by != id,
                Cause::Crash(made_at) => *made_at < debt.began_at,
                Cause::Other => true,
            };
            // Only a rollout gives a Deployment a pod of another revision.
            let has_bad_release = workload.kind == "Deployment"
                && pods_of(workload, truth).any(|pod| {
                    pod.revision() != debt.revision.as_ref()
                        && (pod.restarts > 0 || pod.waiting_reason.is_some())
                });
            (
                has_bad_release || self.was_upset_since(workload, debt.at - FRESH, is_anothers),
                workload.to_string(),
            )
        };
        let unpaid = debts
            .into_iter()
            .filter(|((_, workload), debt)| !self.is_paid(id, workload, debt, settle_time, truth));
        let debt = unpaid.map(with_blame).min();
        let (is_upset, workload) = debt.clone().unwrap_or_default();
        self.forbid(
            Check::WorkloadRecovers.unless(is_upset, Allowance::WorkloadUpset).excused_by(allowance),
            debt.is_some(),
            format_args!("{deed} before {workload} had settled"),
        );
    }

    /// The instance is about to be terminated, or its Node deleted. `has_successor`: its pods need not wait for that.
    pub(in crate::referee) fn require_recovered(
        &mut self,
        id: &InstanceId,
        has_successor: bool,
        truth: &Truth,
    ) {
        if !self.is_by_choice(id, truth) {
            return;
        }
        if has_successor {
            self.require_no_debt(id, self.release(id, truth), &format!("ended {id}"), truth);
            // It has been judged, and what fails later is no part of this retirement.
            self.workloads.debts.retain(|(of, _), _| of != id);
        }
        let held = self.lately(id).held;
        let case = Check::HoldHolds
            .unless(held.holds() && !held.has_lasted(FRESH * 2, self.now), Allowance::JustChanged)
            .excused_by(self.urgency(id, truth));
        self.forbid(case, held.holds(), format_args!("ended {id} although it has a hold"));
    }

    /// The attempt finishes, and so gives up its place in the budget.
    pub(in crate::referee) fn check_recovery_reported(&mut self, record: &Retirement, truth: &Truth) {
        let id = &record.instance;
        if record.status.outcome == Some(Outcome::Drained) {
            self.require_no_debt(id, self.urgency(id, truth), &format!("recorded {id} as Drained"), truth);
        }
        self.workloads.debts.retain(|(of, _), _| of != id);
    }
}
