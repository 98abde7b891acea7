//! Raises the causes that no event brings, and withdraws those that no longer hold.

use jiff::{SignedDuration, Timestamp};

use super::{Fleet, Machine, Records};
use crate::{
    CauseKind, InstanceId,
    aws::ScheduledEvent,
    fleet::repair::{self, NO_NODE, STATUS_CHECK, UnhealthyCondition},
    kubernetes::{annotations::RETIRE_ANNOTATION, node_changes::NodeChange},
    minutes,
    policy::Mode,
    pool::{Pool, PoolKind},
    record::{Cause, Outcome, Status},
    roll::Roll,
};

/// The key prefix of the Health causes that come from EC2's scheduled events.
const FROM_EC2: &str = "ec2:";
/// How long EC2 may still list an event after Health has closed it.
const CLOSURE_LAG: SignedDuration = minutes(10);
/// How long after its window opened maintenance counts as over, even if its closure was lost.
const MAINTENANCE_OVER_AFTER: SignedDuration = minutes(3 * 24 * 60);
/// The longest expected time between sweeps. An instance first missed within it of its join timeout never joined.
const SWEEP_GAP: SignedDuration = minutes(3);

impl Fleet<'_> {
    pub(super) fn find_causes(&self, records: &mut Records, rolls: &[Roll]) {
        self.keep_needed_claims(records);
        for record in records.all.values_mut() {
            self.review(&mut record.status, self.machines.get(&record.instance));
        }
        for (id, machine) in self.machines.iter().filter(|(_, machine)| machine.in_service()) {
            if records.unreadable.contains(*id) {
                continue;
            }
            let status = records.status_mut(id);
            let is_leaving = status.is_active() && (status.is_involuntary() || status.termination.is_some());
            // The inventory is older than the records, and a drained node may be left cordoned for good.
            let has_left = status.outcome().is_some_and(|outcome| !outcome.stays())
                && (machine.node.is_some_and(|node| NodeChange::Retiring.is_ours_on(node))
                    || status.finished_at().is_none_or(|at| self.now < at + SWEEP_GAP));
            if !is_leaving && !has_left {
                self.find_request(status, machine);
                self.find_scheduled_events(status, machine);
                let was_a_blip = self.find_unhealthy(status, machine);
                self.find_other_drain(status, machine, rolls);
                if (self.find_emptiness(status, machine) || was_a_blip) && status.is_finished() {
                    records.expired.insert((*id).clone());
                }
            }
            if records.all.get(*id).is_some_and(|r| r.version.is_none() && r.status.is_blank()) {
                records.all.remove(*id);
            }
        }
    }

    /// Keeps a NodePool's unused replacement if the node that it was for leaves after all. Nothing else makes up for that.
    fn keep_needed_claims(&self, records: &mut Records) {
        let stays = |id: &InstanceId| {
            self.machines.get(id).is_some_and(Machine::in_service)
                && !records.status(id).is_some_and(|it| it.is_active() && it.is_involuntary())
        };
        let is_needed = |status: &Status| {
            status.group_kind == PoolKind::NodePool
                && !status.is_active()
                && status.causes.iter().filter_map(Cause::launched_for).any(|old| !stays(&old))
        };
        let needed = records.all.iter().filter(|(_, it)| is_needed(&it.status));
        for id in Vec::from_iter(needed.map(|(id, _)| id.clone())) {
            let (status, why) = (records.status_mut(&id), "the node that it was to replace has left");
            status.surge = None;
            status.withdraw(|cause| cause.kind == CauseKind::Surplus, Outcome::Cancelled, why, self.now);
        }
    }

    /// Checks a record that is not active against its instance, and requeues or withdraws its causes.
    fn review(&self, status: &mut Status, machine: Option<&Machine<'_>>) {
        let machine = machine.filter(|machine| machine.instance.state.is_up());
        let has_a_future = machine.is_some() || status.outstanding_surge().is_some();
        if status.is_finished() && has_a_future && status.standing_causes().next().is_some() {
            status.begin_attempt();
        }
        if status.is_finished() || status.is_active() || status.causes.is_empty() {
            return;
        }
        match machine {
            Some(machine) => status.drop_overtaken_causes(machine.instance, machine.node, self.now),
            // Only a reconcile can give the capacity back.
            None if status.outstanding_surge().is_some() => status.start_unadmitted(self.now),
            // A record that is newer than the inventory may be of an instance that the inventory missed.
            None if status
                .causes
                .iter()
                .any(|c| c.kind != CauseKind::Manual && self.now < c.at + minutes(1)) => {}
            None => {
                let why = "the instance is gone, or Offramp does not manage it (see `offramp attach`)";
                status.withdraw(|_| true, Outcome::Cancelled, why, self.now);
            }
        }
    }

    fn find_request(&self, status: &mut Status, machine: &Machine<'_>) {
        let cause = Cause::new(CauseKind::Manual, RETIRE_ANNOTATION, self.now);
        match machine
            .node
            .map(|node| node.annotations.get(RETIRE_ANNOTATION).filter(|value| *value != "false"))
        {
            Some(Some(reason)) => {
                let has_reason = !matches!(reason.as_str(), "" | "true");
                status.add_cause(if has_reason { cause.with_detail(reason) } else { cause }, self.now);
            }
            Some(None) => {
                status.withdraw(
                    |c| c.is_same(&cause),
                    Outcome::Cancelled,
                    "the annotation was removed",
                    self.now,
                );
                status.closed_causes.retain(|closed| closed.key != RETIRE_ANNOTATION);
            }
            None => {}
        }
    }

    fn find_scheduled_events(&self, status: &mut Status, machine: &Machine<'_>) {
        let Some(instance_statuses) = &self.readings.instance_statuses else { return };
        let events = instance_statuses
            .get(&machine.instance.id)
            .map_or(&[][..], |instance_status| &instance_status.events);
        let causes: Vec<_> = events.iter().map(|event| self.health_cause(event)).collect();
        let is_over = |cause: &Cause| match cause.kind {
            CauseKind::Health if cause.key.starts_with(FROM_EC2) => {
                !causes.iter().any(|listed| listed.is_same(cause))
            }
            _ => {
                let is_past =
                    |at| cause.is_done_by_reboot(self.now) || self.now > at + MAINTENANCE_OVER_AFTER;
                let is_any_open = causes.iter().any(|listed| listed.deadline <= Some(self.now));
                !is_any_open && cause.window_opens_at().is_some_and(is_past)
            }
        };
        status.withdraw(is_over, Outcome::Cancelled, "EC2 no longer lists the scheduled event", self.now);

        let came_as_notice =
            status.causes.iter().any(|c| c.kind == CauseKind::Health && !c.key.starts_with(FROM_EC2));
        let just_closed = status.closed_causes.iter().any(|closed| {
            closed.kind == CauseKind::Health
                && self.now < closed.retry_at.unwrap_or(closed.closed_at + CLOSURE_LAG)
        });
        if (came_as_notice && !status.is_finished()) || just_closed {
            return;
        }
        for cause in causes {
            if machine.rules.health.for_code(cause.detail.as_deref().unwrap_or_default()).0 != Mode::Ignore {
                status.add_cause(cause, self.now);
            }
        }
    }

    /// Turns a scheduled event into a cause with Health's code, so that one timing in the policy serves both sources.
    fn health_cause(&self, event: &ScheduledEvent) -> Cause {
        let code = match event.code.as_str() {
            "instance-retirement" => "AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED",
            "instance-stop" => "AWS_EC2_INSTANCE_STOP_SCHEDULED",
            "instance-reboot" => "AWS_EC2_INSTANCE_REBOOT_MAINTENANCE_SCHEDULED",
            "system-reboot" => "AWS_EC2_SYSTEM_REBOOT_MAINTENANCE_SCHEDULED",
            "system-maintenance" => "AWS_EC2_INSTANCE_NETWORK_MAINTENANCE_SCHEDULED",
            other => other,
        };
        let cause =
            Cause::new(CauseKind::Health, format!("{FROM_EC2}{}", event.id), self.now).with_detail(code);
        Cause { deadline: event.not_before, ..cause }
    }

    pub(super) fn unhealthy_conditions(&self, machine: &Machine<'_>) -> Vec<UnhealthyCondition> {
        let instance_status = self
            .readings
            .instance_statuses
            .as_ref()
            .and_then(|instance_statuses| instance_statuses.get(&machine.instance.id));
        repair::unhealthy_conditions(
            machine.instance,
            machine.node,
            instance_status,
            &machine.rules,
            self.now,
        )
    }

    /// Raises, updates or withdraws the `Repair` cause. It keeps the time of the first fault, since a condition's own
    /// restarts when it flaps. Returns whether the record can be deleted: its only fault cleared before it was due.
    fn find_unhealthy(&self, status: &mut Status, machine: &Machine<'_>) -> bool {
        let is_repair = |cause: &Cause| cause.kind == CauseKind::Repair;
        if machine.rules.repair.mode == Mode::Ignore {
            status.withdraw(is_repair, Outcome::Cancelled, "repair.mode is Ignore", self.now);
            return false;
        }
        let known = status.cause_of(CauseKind::Repair).filter(|_| !status.is_finished()).cloned();
        let is_being_repaired = status.is_active() && status.admitted_for() == Some(CauseKind::Repair);
        let is_unread = known.as_ref().is_some_and(|cause| cause.key == STATUS_CHECK)
            && self.readings.instance_statuses.is_none();
        if is_being_repaired || is_unread {
            return false;
        }
        let unhealthy_conditions = self.unhealthy_conditions(machine);
        if let Some(known) = &known {
            let same = unhealthy_conditions.iter().find(|unhealthy| unhealthy.key == known.key);
            let due_at = match same {
                Some(unhealthy) if unhealthy.key == NO_NODE => known.deadline,
                same => same.map(|unhealthy| unhealthy.due_at.min(known.at + unhealthy.tolerated_for)),
            };
            let by_another =
                unhealthy_conditions.iter().find(|other| other.key != known.key && other.key != NO_NODE);
            if let Some(due_at) = due_at
                .into_iter()
                .chain(by_another.map(|other| other.due_at))
                .min()
                .filter(|_| same.is_some())
            {
                let is_due = |at: Timestamp| at <= self.now;
                if !(is_due(due_at) && known.deadline.is_some_and(is_due)) {
                    status
                        .causes
                        .iter_mut()
                        .filter(|cause| is_repair(cause))
                        .for_each(|cause| cause.deadline = Some(due_at));
                }
                return false;
            }
            if unhealthy_conditions.first().is_some_and(|other| other.due_at <= self.now)
                && known.deadline <= Some(self.now)
            {
                return false;
            }
            let was_a_blip = known.deadline > Some(self.now) && status.knows_only_one_cause();
            let why = if unhealthy_conditions.is_empty() {
                "the node is healthy again"
            } else {
                "the node is now unhealthy in another way"
            };
            status.withdraw(is_repair, Outcome::Recovered, why, self.now);
            return was_a_blip;
        }
        let is_worth_noting =
            |unhealthy: &UnhealthyCondition| unhealthy.due_at <= self.now || !status.is_active();
        if let Some(UnhealthyCondition { key, detail, mut due_at, tolerated_for }) =
            unhealthy_conditions.into_iter().next().filter(is_worth_noting)
        {
            // Nothing records when a Node was deleted, so its time counts from now.
            if key == NO_NODE && self.now > due_at + SWEEP_GAP {
                due_at = self.now + tolerated_for;
            }
            let cause = Cause::new(CauseKind::Repair, key, self.now).with_detail(&detail);
            status
                .add_cause(Cause { deadline: Some(due_at.min(self.now + tolerated_for)), ..cause }, self.now);
        }
        false
    }

    /// Raises or withdraws the `OtherDrain` cause. Its key names the Roll, if any, that has had EKS drain the node.
    fn find_other_drain(&self, status: &mut Status, machine: &Machine<'_>, rolls: &[Roll]) {
        let Some(held_pods) = self.readings.held_pods.as_ref().filter(|_| !status.is_active()) else {
            return;
        };
        if machine.node.is_some_and(|node| held_pods.contains_key(&node.name)) {
            let mut updating = rolls.iter().filter(|roll| roll.is_running() && roll.status.update.is_some());
            let roll = updating.find(|roll| Some(roll.pool()) == machine.pool_id());
            let mut cause = Cause::new(CauseKind::OtherDrain, roll.map_or("", |it| &it.name), self.now);
            // EKS cordons all old nodes when its update begins, and may reach this one hours later.
            if machine.pool().is_some_and(Pool::is_drained_by_eks) {
                cause =
                    cause.with_detail("an EKS update fails if these pods are still held when it gets here");
            }
            let is_earlier = |other: &Cause| other.kind == cause.kind && other.key != cause.key;
            status.add_cause(cause.clone(), self.now);
            status.withdraw(is_earlier, Outcome::Cancelled, "EKS's update has begun or ended", self.now);
        } else {
            let why = "no pod holds up a drain of this node any more";
            status.withdraw(|cause| cause.kind == CauseKind::OtherDrain, Outcome::Recovered, why, self.now);
        }
    }
}
