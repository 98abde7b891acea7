//! Terminations and reboots.

use offramp_core::{
    CauseKind, InstanceId,
    aws::notice::NoticeKind,
    minutes,
    policy::{Mode, RepairAction},
};
use offramp_sim::account::Stage;

use super::{Check, Referee, Truth, admissions::SWEEP, capacity::Attempt};

impl Referee {
    /// What a terminate or a reboot needs, whatever else it does.
    fn act_on(&mut self, id: &InstanceId, deed: &str, gives_back: bool, truth: &Truth) -> Attempt {
        self.require_ours(id, deed, truth);
        let status = truth.status(id);
        let lately = self.lately(id);
        // An instance that has no Node, in a group that we have raised, may be the one that we added.
        let is_spare = gives_back
            && lately.dead.is_recent(self.now)
            && truth.account.group_of(id).is_some_and(|it| self.capacity.is_raised(&it.group.name));
        self.forbid(
            Check::NodeIsAdmitted,
            !is_spare && !self.is_on_its_way(id, truth),
            format_args!("{deed} {id}, which was not admitted"),
        );
        // The fault of a node that works may clear as its pods leave, and be back with the next ones.
        let admission =
            self.admissions.get(id).filter(|it| it.kind == CauseKind::Repair && it.ended_at.is_none());
        let was_working = admission.is_some_and(|it| {
            !lately.unready.within(self.now.duration_since(it.at) + SWEEP, self.now)
                || lately.troubled.within(self.now.duration_since(it.at) + SWEEP, self.now)
        });
        let is_needed = lately.unhealthy.is_recent(self.now) || (was_working && lately.closed.holds());
        let is_justified = (is_needed && truth.rules(id).repair.mode == Mode::Act)
            || is_spare
            || self.is_forced_out(id, truth);
        if admission.is_some() {
            self.forbid(
                Check::RepairIsNeeded,
                !is_justified && !self.is_wanted_anyway(id, truth),
                format_args!("{deed} {id} for a repair that it does not need"),
            );
        }
        (id.clone(), status.and_then(|status| status.started_at))
    }

    /// Something else than a repair asks for this very instance to go.
    fn is_wanted_anyway(&self, id: &InstanceId, truth: &Truth) -> bool {
        let lately = self.lately(id);
        let is_advised = |told: &super::Told| {
            told.notice.kind == NoticeKind::Rebalance && self.now < told.arrives_at + minutes(61)
        };
        truth.cluster.retirement(id).is_some_and(|it| it.spec.requested_at > it.spec.cancelled_at)
            || lately.annotated.within(SWEEP, self.now)
            || lately.scheduled.within(SWEEP, self.now)
            || self.notices_of(id).any(is_advised)
            || Self::rolls_of(id, truth).any(|roll| !roll.spec.aborted)
    }

    pub(super) fn terminate(&mut self, id: &InstanceId, decrement: bool, process: &str, truth: &Truth) {
        self.note_sizes(truth);
        let attempt = self.act_on(id, "terminated", decrement, truth);
        let group = truth.account.group_of(id).map(|scaling| &scaling.group);
        let stage = truth.account.machines.get(id).and_then(|machine| machine.stage());
        let refused = stage.is_some_and(|stage| stage.word().starts_with("Warmed"))
            || (decrement && group.is_none_or(|group| group.desired <= group.min));
        if refused {
            return;
        }
        self.require_drained(id, "terminated", process, truth);
        self.spare_volumes(id, None, "terminated", truth);
        self.require_recovered(id, decrement || group.is_none(), truth);
        let is_repeated = self.capacity.terminated.contains(&attempt) && stage != Some(Stage::Retained);
        self.forbid(Check::TerminatedOnce, is_repeated, format_args!("terminated {id} twice"));
        self.capacity.terminated.push(attempt);
        let is_moved = self.end_move(id, decrement || group.is_none(), truth);
        let Some(group) = group.filter(|_| decrement) else { return };
        self.require_lease(process, "decremented a group", truth);
        // Neither an empty node nor a moved one gives a raise of this group back.
        let empty = is_moved || self.admitted_for(id) == Some(CauseKind::Empty);
        let book = self.capacity.books.entry(group.name.clone()).or_default();
        book.size.0 = group.desired - 1;
        book.raised -= i64::from(!empty);
        book.taken_back += i64::from(empty && book.raised > 0);
        let (excess, doubt) = (-book.raised, book.doubt.instances);
        if !empty {
            self.require_raised(excess, doubt, &format!("decremented {} for {id}", group.name));
        }
    }

    /// Cutting a hook short is right only for a node that can stop no pod.
    pub(super) fn terminate_through_ec2(&mut self, id: &InstanceId, process: &str, truth: &Truth) {
        let stage = truth.account.machines.get(id).and_then(|machine| machine.stage());
        if !stage.is_some_and(|stage| stage.word().starts_with("Terminating")) {
            return self.terminate(id, false, process, truth);
        }
        self.require_ours(id, "terminated", truth);
        let is_alive = !self.lately(id).dead.is_recent(self.now);
        self.forbid(
            Check::TerminatedOnce,
            is_alive,
            format_args!("cut the hook of the live node {id} short"),
        );
    }

    pub(super) fn reboot(&mut self, id: &InstanceId, process: &str, truth: &Truth) {
        let attempt = self.act_on(id, "rebooted", false, truth);
        self.require_drained(id, "rebooted", process, truth);
        let allowed =
            truth.rules(id).repair.actions.iter().filter(|action| **action == RepairAction::Reboot).count();
        let earlier = self.capacity.rebooted.iter().filter(|earlier| **earlier == attempt).count();
        self.forbid(
            Check::RebootsAreCounted,
            earlier >= allowed,
            format_args!("rebooted {id} more often than the policy says"),
        );
        self.capacity.rebooted.push(attempt);
    }
}
