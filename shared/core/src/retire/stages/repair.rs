//! The steps of a repair. Health is read again before each, and a node that has recovered is let be.

use crate::{
    account::InstanceStatus,
    blocker::{Blocker, Reason, Step},
    policy::RepairAction,
    record::{CauseKind, EntryKind, Outcome, RepairStep},
    repair::{self, STATUS_CHECK},
    retire::{Call, Flow, Need, Planner, Wait},
};

impl Planner<'_> {
    /// The one of `repair.actions` that is being tried.
    pub(in crate::retire) fn repair_action(&self) -> Option<RepairAction> {
        let index = self.status().repair_step.as_ref().map_or(0, |step| step.index);
        self.seen.limits().repair.actions.get(index as usize).copied()
    }

    pub(super) fn repairs_working_node(&self) -> bool {
        let status = self.status();
        status.admitted_for() == Some(CauseKind::Repair)
            && status.cause_of(CauseKind::Repair).is_some_and(|cause| repair::is_of_working_node(&cause.key))
    }

    /// Reads the Node afresh, and withdraws the cause if nothing is wrong any more.
    pub(in crate::retire) fn check_health(&mut self) -> Flow {
        let (seen, status) = (self.seen, self.status());
        // A fault that clears as the load leaves would come back with it. Only a reboot may have cured it.
        let has_evicted = status
            .drain
            .as_ref()
            .is_some_and(|drain| drain.first_eviction_at.is_some() || drain.remaining < drain.pods);
        if has_evicted
            && self.repairs_working_node()
            && status.repair_step.as_ref().is_none_or(|step| step.tried_at.is_none())
        {
            return Ok(());
        }
        let key = status.cause_of(CauseKind::Repair).map(|cause| cause.key.as_str());
        let checks = if key == Some(STATUS_CHECK) {
            self.read::<Option<InstanceStatus>>(Need::InstanceStatus)?.as_ref()
        } else {
            None
        };
        self.read::<()>(Need::Node)?;
        let Some(instance) = seen.instance() else { return Ok(()) };
        let conditions =
            repair::unhealthy_conditions(instance, seen.node()?, checks, seen.rules()?, self.now);
        // A reboot restarts the clocks of the Node's conditions, and so does each flap.
        let was_tried = status.repair_step.is_some();
        if conditions
            .iter()
            .any(|condition| was_tried || key == Some(condition.key) || condition.due_at <= self.now)
        {
            return Ok(());
        }
        self.record.status.join_failed = false;
        self.withdraw(CauseKind::Repair, Outcome::Recovered, "the node is healthy again")
    }

    /// Done if the route is to go on and reboot or replace.
    pub(in crate::retire) fn take_repair_step(&mut self) -> Flow {
        let step = self.status().repair_step.clone().unwrap_or_default();
        let Some(action) = self.repair_action() else {
            return self.give_up("the node is still unhealthy after every action in repair.actions");
        };
        let next = match step.tried_at.map(|at| at + self.seen.limits().repair.after.0) {
            Some(limit) if self.now < limit => {
                let tried = if action == RepairAction::Reboot { "its reboot" } else { "the notification" };
                return self
                    .wait_for(Blocker::new(Reason::RepairSettling).about(tried).then(Step::GoOn, limit));
            }
            Some(_) => RepairStep { index: step.index + 1, tried_at: None },
            None if action == RepairAction::Notify => {
                let cause =
                    self.status().cause_of(CauseKind::Repair).map(ToString::to_string).unwrap_or_default();
                self.note(EntryKind::Finding, format!("the node needs attention: {cause}"));
                RepairStep { tried_at: Some(self.now), ..step }
            }
            None => return Ok(()),
        };
        self.record.status.repair_step = Some(next);
        Wait::Again.end()
    }

    /// At most once: a reboot that may have been sent counts as tried.
    pub(in crate::retire) fn reboot(&mut self) -> Flow {
        let now = self.now;
        self.write_once(Call::Reboot, |status| {
            status.repair_step.get_or_insert_default().tried_at = Some(now)
        })?
        .check()
    }
}
