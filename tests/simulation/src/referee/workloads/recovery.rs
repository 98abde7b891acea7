//! What a voluntary retirement owes the workloads that it has evicted, and the holds on its end.

use offramp_core::{
    InstanceId, Timestamp,
    objects::WorkloadRef,
    record::{Outcome, Retirement},
};

use super::{desired, evictions::Eviction, pods_of, serving};
use crate::referee::{Allowance, Check, FRESH, Referee, Truth, rulebook};

pub(super) struct Debt {
    /// How many were Ready just before the first eviction.
    ready: usize,
    at: Timestamp,
}

impl Referee {
    pub(super) fn note_debt(&mut self, Eviction { id, pod, is_by_choice }: Eviction, truth: &Truth) {
        let Some(workload) = rulebook::workload_of(pod).filter(|_| rulebook::is_serving(pod)) else { return };
        if !is_by_choice || self.release(id, truth).is_some() {
            return;
        }
        let now = self.now;
        let is_rolled = pod.detached.is_none()
            && pods_of(&workload, truth).any(|it| it.detached.is_none() && it.revision() != pod.revision());
        let is_owed = !(self.has_just_grown(&workload) || self.is_latecomer(pod, truth) || is_rolled);
        let Some(course) = self.workloads.courses.get_mut(&workload) else { return };
        course.ready.retain(|uid| *uid != pod.uid);
        course.upsets.push((now, Some(id.clone())));
        if is_owed {
            // A pod and the copy that was started for it count once.
            let began_at = self.admissions.get(id).map_or(now, |admission| admission.at);
            let has_copy =
                pod.detached.is_some() && serving(&workload, truth).any(|it| it.created_at > began_at);
            let ready = serving(&workload, truth).count() - usize::from(has_copy);
            self.workloads.debts.entry((id.clone(), workload)).or_insert(Debt { ready, at: now });
        }
    }

    pub(super) fn settle_debts(&mut self, truth: &Truth) {
        self.workloads.debts.retain(|(id, workload), debt| {
            let node = truth.cluster.node_of(id).filter(|node| node.unschedulable).map(|node| &node.name);
            let lasting = serving(workload, truth).filter(|pod| node.is_none() || pod.node.as_ref() != node);
            lasting.count() < debt.ready.min(desired(workload, truth))
        });
    }

    /// Requires that what this retirement has evicted is Ready again, unless something else is to blame.
    fn require_no_debt(&mut self, id: &InstanceId, allowance: Option<Allowance>, deed: &str, truth: &Truth) {
        let Some(since) = self.admissions.get(id).map(|it| it.at).max(self.record_lost_at(id)) else {
            return;
        };
        if truth.rules(id).drain.recovery_timeout.0.is_zero() {
            return;
        }
        let debts = self.workloads.debts.iter().filter(|((of, _), debt)| of == id && debt.at >= since);
        let with_blame = |((_, workload), debt): (&(_, WorkloadRef), &Debt)| {
            (self.was_upset_since(workload, debt.at - FRESH, |by| by != Some(id)), workload.to_string())
        };
        let debt = debts.map(with_blame).min();
        let (is_upset, workload) = debt.clone().unwrap_or_default();
        self.forbid(
            Check::WorkloadRecovers.unless(is_upset, Allowance::WorkloadUpset).excused_by(allowance),
            debt.is_some(),
            format_args!("{deed} before {workload} had recovered"),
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
