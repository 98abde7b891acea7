//! The steps of a repair. Health is read again before each, and a node that has recovered is left alone.

use crate::{
    CauseKind,
    fleet::repair::{self, STATUS_CHECK},
    kubernetes::annotations,
    policy::RepairAction,
    record::{
        EntryKind, Outcome, RepairStep,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
        calls::Call,
        cursor::Wait,
        planner::{Flow, Planner},
        requests::{DescribeInstanceStatus, ObserveNode},
        terms::{Terms, repair_action},
    },
};

/// Reads the Node afresh, and withdraws the cause if nothing is wrong any more.
pub(super) fn check_health(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let (seen, status) = (planner.seen, planner.status());
    if status.drain.is_none() && seen.known_node().is_some_and(annotations::vetoes_repair) {
        return planner
            .conclude(Outcome::Cancelled, &format!("the node is annotated {}", annotations::DO_NOT_REPAIR));
    }
    // A fault that clears as the load leaves would come back with it. Only a reboot may have cured it.
    let has_evicted = status
        .drain
        .as_ref()
        .is_some_and(|drain| drain.first_eviction_at.is_some() || drain.remaining < drain.pods);
    if has_evicted
        && terms.repairs_working_node
        && status.repair_step.as_ref().is_none_or(|step| step.tried_at.is_none())
    {
        return Ok(());
    }
    let key = status.cause_of(CauseKind::Repair).map(|cause| cause.key.as_str());
    let checks = if key == Some(STATUS_CHECK) { planner.ask(DescribeInstanceStatus)?.as_ref() } else { None };
    planner.ask(ObserveNode)?;
    let Some(instance) = seen.instance() else { return Ok(()) };
    let conditions = repair::unhealthy_conditions(instance, seen.node()?, checks, seen.rules()?, planner.now);
    // A reboot restarts the clocks of the Node's conditions, and so does each flap.
    let was_tried = status.repair_step.is_some();
    if conditions
        .iter()
        .any(|condition| was_tried || key == Some(condition.key) || condition.due_at <= planner.now)
    {
        return Ok(());
    }
    planner.record.status.join_failed = false;
    planner.withdraw(Outcome::Recovered, "the node is healthy again")
}

/// Is done if the route is to go on and reboot or replace.
pub(super) fn take_repair_step(planner: &mut Planner<'_>) -> Flow {
    let step = planner.status().repair_step.clone().unwrap_or_default();
    let Some(action) = repair_action(planner.seen, planner.status()) else {
        return planner.give_up("the node is still unhealthy after every action in repair.actions");
    };
    let next = match step.tried_at.map(|at| at + planner.seen.limits().repair.after.0) {
        Some(limit) if planner.now < limit => {
            let tried = if action == RepairAction::Reboot { "its reboot" } else { "the notification" };
            return planner
                .wait_for(Blocker::new(Reason::RepairSettling).about(tried).then(Step::GoOn, limit));
        }
        Some(_) => RepairStep { index: step.index + 1, tried_at: None },
        None if action == RepairAction::Notify => {
            let cause =
                planner.status().cause_of(CauseKind::Repair).map(ToString::to_string).unwrap_or_default();
            planner.note(
                EntryKind::Finding,
                format!("the node needs a {cause}. Fix: repair it, or replace it with `offramp retire`"),
            );
            RepairStep { tried_at: Some(planner.now), ..step }
        }
        None => return Ok(()),
    };
    planner.record.status.repair_step = Some(next);
    Wait::Again.end()
}

/// Reboots the instance at most once: a reboot that may have been sent counts as tried.
pub(super) fn reboot(planner: &mut Planner<'_>) -> Flow {
    let now = planner.now;
    planner
        .write_once(Call::Reboot, |status| status.repair_step.get_or_insert_default().tried_at = Some(now))?
        .check()
}
