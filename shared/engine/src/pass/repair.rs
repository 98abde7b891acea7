//! The repair ladder. Health is read again before each act, and a node that has recovered is let be.

use offramp_core::{
    blocker::{Blocker, Reason, Step},
    objects::Node,
    policy::{RepairAction, Rules},
    record::{CauseKind, EntryKind, Outcome, Phase, RepairStep},
    repair::{self, STATUS_CHECK},
    summary::{CircuitBreaker, FLEET_LEASE, FleetSummary},
};

use super::{Pass, Wait};
use crate::{ApiErrorKind, Result};

impl Pass<'_> {
    pub(super) async fn repair(&mut self, rules: &Rules) -> Result<Wait> {
        if self.has_recovered(rules).await? {
            return Ok(Wait::Again);
        }
        let now = self.now();
        let rung = self.status().rung.clone().unwrap_or_default();
        let Some(&action) = rules.repair.actions.get(rung.index as usize) else {
            return Ok(self.give_up("the node is still unhealthy after every action in repair.actions"));
        };
        if let Some(settled_at) = rung.tried_at.map(|at| at + rules.repair.after.0) {
            if now >= settled_at {
                self.status_mut().rung = Some(RepairStep { index: rung.index + 1, tried_at: None });
                return Ok(Wait::Again);
            }
            self.status_mut().phase = Phase::Repairing;
            let tried = if action == RepairAction::Reboot { "its reboot" } else { "the notification" };
            return Ok(
                self.wait_for(Blocker::new(Reason::RepairSettling).about(tried).then(Step::GoOn, settled_at))
            );
        }
        match action {
            RepairAction::Replace => return self.replace(rules).await,
            RepairAction::Notify => {
                let cause =
                    self.status().cause_of(CauseKind::Repair).map(ToString::to_string).unwrap_or_default();
                self.note(EntryKind::Finding, format!("the node needs attention: {cause}"));
                self.status_mut().rung = Some(RepairStep { tried_at: Some(now), ..rung });
            }
            RepairAction::Reboot => {
                // Pods that still run are moved first. A dead kubelet can stop none.
                if self.node()?.is_some_and(Node::is_ready)
                    && let Some(wait) = self.drain_by_choice().await?
                {
                    return Ok(wait);
                }
                self.reboot(rung).await?;
            }
        }
        Ok(Wait::Again)
    }

    /// A brake that has tripped since admission. In a wider failure an unready node's pods may well be
    /// running, so it must not be taken for dead.
    pub(super) async fn brake(&self) -> Result<Option<CircuitBreaker>> {
        let is_braked = match self.status().admitted_for {
            Some(CauseKind::Repair) => true,
            Some(CauseKind::Manual | CauseKind::OtherDrain) => false,
            _ => self.node()?.is_some_and(|node| !node.is_ready()),
        };
        let Some(instance) = self.instance().filter(|_| is_braked) else { return Ok(None) };
        let note = self.engine.cluster.lease(FLEET_LEASE).await?.and_then(|lease| lease.note);
        let summary: FleetSummary =
            note.and_then(|note| serde_json::from_str(&note).ok()).unwrap_or_default();
        Ok(summary
            .brakes
            .into_iter()
            .find(|brake| brake.stops(&instance.zone, self.status().group.as_deref())))
    }

    /// At most once: a reboot that may have been sent counts as tried.
    async fn reboot(&mut self, rung: RepairStep) -> Result<()> {
        self.status_mut().rung = Some(RepairStep { tried_at: Some(self.now()), ..rung.clone() });
        if let Err(fault) = self.confirm().await {
            self.status_mut().rung = Some(rung);
            return Err(fault);
        }
        let rebooted = self.engine.cloud.reboot(self.id()).await;
        match &rebooted {
            Ok(()) => self.note(EntryKind::Rebooted, "rebooted the instance"),
            Err(fault) if fault.kind != ApiErrorKind::Unknown => self.status_mut().rung = Some(rung),
            Err(_) => {}
        }
        rebooted
    }

    pub(super) fn repairs_working_node(&self) -> bool {
        let cause = self
            .status()
            .cause_of(CauseKind::Repair)
            .filter(|_| self.status().admitted_for == Some(CauseKind::Repair));
        cause.is_some_and(|cause| repair::is_of_working_node(&cause.key))
    }

    /// Reads the node afresh, and withdraws the cause if nothing is wrong any more.
    pub(super) async fn has_recovered(&mut self, rules: &Rules) -> Result<bool> {
        // A fault that clears as the load leaves would come back with it. Only a reboot may have cured it.
        let status = self.status();
        let has_evicted = status
            .drain
            .as_ref()
            .is_some_and(|drain| drain.first_eviction_at.is_some() || drain.remaining < drain.pods);
        if has_evicted
            && self.repairs_working_node()
            && status.rung.as_ref().is_none_or(|rung| rung.tried_at.is_none())
        {
            return Ok(false);
        }
        let by_status_check =
            self.status().cause_of(CauseKind::Repair).is_some_and(|cause| cause.key == STATUS_CHECK);
        let instance_status = if by_status_check {
            self.engine.cloud.instance_statuses(Some(self.id())).await?.pop()
        } else {
            None
        };
        self.read_node().await;
        let (now, Some(instance)) = (self.now(), self.instance()) else { return Ok(false) };
        let unhealthy_conditions =
            repair::unhealthy_conditions(instance, self.node()?, instance_status.as_ref(), rules, now);
        // A reboot restarts the clocks of the node's conditions, and so does each flap.
        let was_tried = self.status().rung.is_some();
        let key = self.status().cause_of(CauseKind::Repair).map(|cause| cause.key.as_str());
        if unhealthy_conditions
            .iter()
            .any(|unhealthy| was_tried || key == Some(unhealthy.key) || unhealthy.due_at <= now)
        {
            return Ok(false);
        }
        self.status_mut().join_failed = false;
        self.withdraw(CauseKind::Repair, Outcome::Recovered, "the node is healthy again")?;
        Ok(true)
    }
}
