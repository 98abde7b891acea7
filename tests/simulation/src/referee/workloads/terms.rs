//! What binds the drain of an instance at this moment, and what releases it.

use offramp_core::{
    CauseKind, InstanceId, SignedDuration, Timestamp,
    aws::{Transition, notice::Destination},
    kubernetes::Pod,
    seconds,
};
use offramp_sim::account::{Hook, Stage};

use crate::referee::{Allowance, FRESH, Referee, Truth, admissions::SWEEP, drains::ROUNDING, rulebook};

impl Referee {
    /// Offramp has chosen to retire it, and nothing else takes it.
    pub(in crate::referee) fn is_by_choice(&self, id: &InstanceId, truth: &Truth) -> bool {
        self.admitted_for(id).is_some() && !self.is_forced_out(id, truth)
    }

    /// Maintenance of this instance is under an hour away, or was until the engine could last have learnt otherwise.
    pub(in crate::referee) fn has_near_maintenance(&self, id: &InstanceId, truth: &Truth) -> bool {
        let Some(seen_at) = self.maintenance_was_near_at(id, truth) else { return false };
        let is_unswept = || self.was_sweep_held_up_since(self.now - SWEEP);
        self.now <= seen_at + SWEEP * 2 || is_unswept()
    }

    /// The cluster or the instance's group is being taken down, or was when a running invocation looked.
    pub(in crate::referee) fn is_in_teardown(&self, id: &InstanceId, truth: &Truth) -> bool {
        self.was_teardown_lately()
            || truth.account.group_of(id).is_some_and(|it| rulebook::is_torn_down(&it.group))
    }

    pub(in crate::referee) fn was_teardown_lately(&self) -> bool {
        self.teardown_at.is_some_and(|at| self.now <= at + FRESH + seconds(60))
    }

    /// Why no wait that a person or a workload asks for binds this instance.
    pub(super) fn urgency(&self, id: &InstanceId, truth: &Truth) -> Option<Allowance> {
        let maintenance = self.has_near_maintenance(id, truth).then_some(Allowance::NearMaintenance);
        maintenance.or(self.is_in_teardown(id, truth).then_some(Allowance::Teardown))
    }

    /// Why its workloads need not be protected: for urgency, or because the node no longer runs its pods.
    pub(super) fn release(&self, id: &InstanceId, truth: &Truth) -> Option<Allowance> {
        self.urgency(id, truth).or(self
            .lately(id)
            .unready
            .is_recent(self.now)
            .then_some(Allowance::NodeUnready))
    }

    /// The instance goes anyway, and too soon for this pod to wait any longer than `margin` before its grace period.
    pub(super) fn is_out_of_time(
        &self,
        id: &InstanceId,
        pod: &Pod,
        margin: SignedDuration,
        truth: &Truth,
    ) -> bool {
        let is_near = |(_, due): (Timestamp, Timestamp)| self.now + pod.grace + margin + ROUNDING >= due;
        let is_ours =
            |hook: &Hook| hook.transition == Transition::Terminate && self.scope.hooks.contains(&hook.name);
        let is_before_our_hook = truth.account.group_of(id).is_some_and(|it| it.hooks.iter().any(is_ours))
            && truth
                .account
                .machines
                .get(id)
                .is_some_and(|it| it.stage() == Some(Stage::Leaving(Destination::Ec2)));
        let deadlines = self.deadlines(id, truth);
        let has_time = (is_before_our_hook || !deadlines.is_empty()) && !deadlines.into_iter().any(is_near);
        self.is_forced_out(id, truth) && (self.lately(id).off.is_recent(self.now) || !has_time)
    }

    /// The earliest that the pod's drain can have begun: at its cordon or its notice.
    pub(super) fn drain_began_at(&self, id: &InstanceId, pod: &Pod, truth: &Truth) -> Option<Timestamp> {
        let announced = self.deadlines(id, truth).into_iter().map(|(at, _)| at);
        announced.chain(truth.node_under(pod).and_then(|node| self.marks.closed_at(node))).min()
    }

    /// Offramp only lends its remedies to someone else's drain.
    pub(super) fn is_assisting(&self, id: &InstanceId) -> bool {
        self.admitted_for(id) == Some(CauseKind::OtherDrain)
    }
}
