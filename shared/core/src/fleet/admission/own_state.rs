//! What holds one machine in the queue, whatever the rest of the fleet does.

use jiff::{SignedDuration, Timestamp};

use super::{Admission, Decision, groups_to_change};
use crate::{
    CauseKind,
    fleet::{Machine, Records, empty},
    kubernetes::{Host, annotations},
    minutes,
    policy::{LocalVolumes, Mode, RepairAction, Window},
    pool::Pool,
    record::{
        Cause, URGENT_FOR,
        blocker::{Blocker, Reason, Step},
    },
};

/// How long a rebalance recommendation is acted on if no interruption follows.
const ADVICE_LIFETIME: SignedDuration = minutes(60);

/// Whether this is a back-out's first attempt, which pods do not hold in the queue. A sweep cannot tell which pods
/// serve; the drain can, and queues the back-out again if serving pods hold it.
fn is_first_try_to_back_out(records: &Records, machine: &Machine<'_>, cause: &Cause) -> bool {
    let mut attempts = records.status(&machine.instance.id).into_iter().flat_map(|it| &it.earlier_attempts);
    cause.is_back_out() && !attempts.any(|attempt| attempt.admitted_for == Some(CauseKind::Surplus))
}

fn by_lifecycle(machine: &Machine<'_>) -> Option<Blocker> {
    let state = machine.member.map_or("not running in its group", |member| &member.lifecycle.0);
    (!machine.in_service()).then(|| Blocker::new(Reason::NotInService).about(state))
}

impl Admission<'_> {
    pub(super) fn by_own_state(
        &mut self,
        records: &Records,
        machine: &Machine<'_>,
        cause: &Cause,
    ) -> Option<Decision> {
        let retry_at = records.status(&machine.instance.id).and_then(|it| it.retry_at(cause, self.fleet.now));
        if cause.kind == CauseKind::OtherDrain {
            return Some(self.judge_other_drain(machine, cause, retry_at));
        }
        let gave_up = |at| {
            Blocker::new(Reason::NotDue)
                .about("the last attempt failed, so the next one waits")
                .then(Step::Start, at)
        };
        self.by_cause(records, machine, cause)
            .or_else(|| self.fleet.by_failed_image(&self.failed_images, machine, cause).map(Decision::from))
            .or_else(|| retry_at.map(gave_up).map(Decision::from))
            .or_else(|| self.by_switches(machine, cause).map(Decision::from))
            .or_else(|| self.fleet.by_outside_switches(machine, cause, self.rolls))
            .or_else(|| self.by_local_volumes(machine, cause))
            .or_else(|| self.by_do_not_disrupt(records, machine, cause))
    }

    /// Applies the policy's mode and timing for this kind of cause. `None` if they let it start.
    fn by_cause(&mut self, records: &Records, machine: &Machine<'_>, cause: &Cause) -> Option<Decision> {
        let (now, rules) = (self.fleet.now, &machine.rules);
        let by_mode = |mode, setting: &str| match mode {
            Mode::Ignore => Some(Blocker::new(Reason::SwitchedOff).about(setting)),
            Mode::Report => Some(Blocker::new(Reason::ReportOnly).about(setting)),
            Mode::Act => None,
        };
        let not_before = |at: Option<Timestamp>, why: &str| {
            at.filter(|at| now < *at).map(|at| Blocker::new(Reason::NotDue).about(why).then(Step::Start, at))
        };
        match cause.kind {
            CauseKind::Repair => {
                let veto = machine.node.filter(|node| annotations::vetoes_repair(node));
                let veto = veto.map(|_| Blocker::new(Reason::DoNotDisrupt).about(annotations::DO_NOT_REPAIR));
                not_before(cause.deadline, "the node may yet recover by itself")
                    .or(by_mode(rules.repair.mode, "repair.mode"))
                    .or(veto)
                    .map(Into::into)
            }
            CauseKind::Health => {
                let code = cause.detail.as_deref().unwrap_or_default();
                let (mode, before) = rules.health.for_code(code);
                let setting = match mode == rules.health.mode {
                    true => "health.mode".to_owned(),
                    false => format!("the mode of {code} in health.events"),
                };
                let due_at = cause.deadline.zip(before).map(|(opens, before)| opens - before.0);
                by_mode(mode, &setting)
                    .or(not_before(due_at, "the maintenance is still too far ahead"))
                    .map(Into::into)
            }
            CauseKind::Rebalance => {
                self.advice_is_only_reported(records, machine, cause).map(Decision::OnlyReport)
            }
            CauseKind::Empty => {
                let (Some(node), Some(pending), Some(_)) =
                    (machine.node, &mut self.pending_pods, &self.fleet.readings.pods)
                else {
                    return Some(Decision::Unknown);
                };
                let blocker = empty::node_blocker(node, &rules.empty, cause.at, pending, now)?;
                pending.retain(|pod| blocker.pod.as_ref() != Some(&pod.name));
                Some(blocker.into())
            }
            _ => None,
        }
    }

    fn advice_is_only_reported(
        &self,
        records: &Records,
        machine: &Machine<'_>,
        cause: &Cause,
    ) -> Option<String> {
        let rules = &machine.rules.rebalance;
        let replaced =
            self.fleet.started_this_hour(records, CauseKind::Rebalance, machine.pool_id().as_ref());
        let why = if rules.mode != Mode::Act {
            format!(
                "rebalance.mode is {:?}. To replace the node, run `offramp retire {}`",
                rules.mode,
                machine.name()
            )
        } else if machine.pool().is_some_and(Pool::rebalances_itself) {
            "the group replaces the instance by itself".to_owned()
        } else if machine.pool().is_none() {
            "the instance is in no group, so nothing would replace it".to_owned()
        } else if replaced >= rules.max_per_hour as usize {
            format!("the group has reached its limit of {} such replacements an hour", rules.max_per_hour)
        } else if self.fleet.now > cause.at + ADVICE_LIFETIME {
            "it is over an hour old".to_owned()
        } else {
            return None;
        };
        Some(format!("the rebalance recommendation is not acted on: {why}"))
    }

    fn by_switches(&self, machine: &Machine<'_>, cause: &Cause) -> Option<Blocker> {
        let fleet = self.fleet;
        if let Some(blocker) = by_lifecycle(machine) {
            return Some(blocker);
        }
        // Taking back an unused replacement is undoing, which neither a pause nor a window holds up.
        if cause.kind == CauseKind::Surplus {
            return None;
        }
        if let Some(stop) = self.stop_switch(machine) {
            return Some(stop);
        }
        let roll = self.rolls.iter().find(|roll| cause.kind == CauseKind::Roll && roll.name == cause.key);
        if let Some(pause) = roll.and_then(|roll| roll.pause()) {
            return Some(pause);
        }
        if let Some(blocker) =
            self.held_back.get(&machine.instance.id).filter(|_| cause.kind == CauseKind::Roll)
        {
            return Some(blocker.clone());
        }
        if let Some(work) =
            groups_to_change(machine, cause).find_map(|name| *fleet.readings.other_work.get(name)?)
        {
            return Some(Blocker::new(Reason::GroupUpdating).about(work));
        }
        if let Some(operator) = machine.group.and_then(|group| group.operator.as_ref()) {
            let work = format!("its operator {operator}, which alone may change it");
            return Some(Blocker::new(Reason::GroupUpdating).about(work));
        }
        if cause.kind != CauseKind::Empty
            && cause.to.is_none()
            && machine.group.is_some_and(|group| group.suspends("Launch"))
        {
            return Some(Blocker::new(Reason::GroupSuspended).about("Launch"));
        }
        let opens_at = Window::next_for(&machine.rules.windows, cause.kind, fleet.now)?;
        (fleet.now < opens_at && !cause.is_urgent(fleet.now))
            .then(|| Blocker::new(Reason::OutsideWindow).then(Step::Start, opens_at))
    }

    fn stop_switch(&self, machine: &Machine<'_>) -> Option<Blocker> {
        if self.fleet.teardown || machine.group.is_some_and(|group| group.is_torn_down()) {
            Some(Blocker::new(Reason::Teardown))
        } else {
            self.fleet.policy.is_paused(self.fleet.now).then(|| Blocker::new(Reason::Paused).about("Offramp"))
        }
    }

    fn by_local_volumes(&self, machine: &Machine<'_>, cause: &Cause) -> Option<Decision> {
        let keeps_pods_and_disks = match machine.rules.repair.actions.first() {
            Some(RepairAction::Notify) => true,
            Some(RepairAction::Reboot) => !machine.is_ready(),
            _ => false,
        };
        if machine.rules.drain.local_volumes == LocalVolumes::Discard
            || (cause.kind == CauseKind::Repair && keeps_pods_and_disks)
        {
            return None;
        }
        let pinned = match &self.fleet.readings.volumes {
            Some(Ok(pinned)) if pinned.volumes.is_empty() => return None,
            Some(Ok(pinned)) => pinned,
            Some(Err(why)) => return Some(Blocker::new(Reason::ClusterUnreadable).about(why).into()),
            None => return Some(Decision::Unknown),
        };
        let mut host = Host {
            node: machine.node,
            names: machine.instance.id.usual_node_names(Some(machine.instance)),
            claims: pinned.claims.get(machine.name()).cloned().unwrap_or_default(),
        };
        host.add_names_of(&machine.instance.id, &self.fleet.inventory.nodes);
        Blocker::by_local_volumes(&host.local_claims(&pinned.volumes, &self.fleet.inventory.nodes))
            .map(Into::into)
    }

    fn by_do_not_disrupt(&self, records: &Records, machine: &Machine<'_>, cause: &Cause) -> Option<Decision> {
        let node = machine.node.filter(|_| !cause.is_urgent(self.fleet.now))?;
        let protected = match annotations::do_not_disrupt(node) {
            Some(key) => Blocker::new(Reason::DoNotDisrupt).about(key),
            // The pods of a dead node are disrupted already.
            None if !node.is_ready() || is_first_try_to_back_out(records, machine, cause) => return None,
            None => {
                let Some(pods) = &self.fleet.readings.pods else { return Some(Decision::Unknown) };
                pods.protected_pod(&node.name)?.clone()
            }
        };
        let overridden_at = cause.window_opens_at().map(|opens| opens - URGENT_FOR);
        let starts_at = overridden_at.into_iter().chain(protected.next.map(|next| next.at)).min();
        Some(protected.then_if(Step::Start, starts_at).into())
    }

    /// Returns a blocker while the node's pods are waited for to complete. The wait begins when the node's turn has
    /// come, and is spent in the queue, where it uses no budget.
    pub(super) fn by_completions(
        &self,
        records: &Records,
        machine: &Machine<'_>,
        cause: &Cause,
    ) -> Option<Blocker> {
        let now = self.fleet.now;
        let can_wait = !cause.is_urgent(now) && !is_first_try_to_back_out(records, machine, cause);
        let node = machine.node.filter(|node| node.is_ready() && can_wait)?;
        let since = records.status(&machine.instance.id).and_then(|status| status.completion_wait_since);
        self.fleet.readings.pods.as_ref()?.completing(&node.name, &machine.rules, since.unwrap_or(now), now)
    }

    /// Decides on someone else's drain: it is always reported, and assisted where an enabled remedy fits. In an update
    /// that a Roll has started, successors need no policy, and are tried again at once: EKS does not wait.
    fn judge_other_drain(
        &self,
        machine: &Machine<'_>,
        cause: &Cause,
        retry_at: Option<Timestamp>,
    ) -> Decision {
        let held_pods = self.fleet.readings.held_pods.as_ref().zip(machine.node);
        let Some(held) = held_pods.and_then(|(held, node)| held.get(&node.name)) else {
            return by_lifecycle(machine).map_or(Decision::Unknown, Into::into);
        };
        let remedies = &machine.rules.remedies;
        let has_remedy = |blocker: &Blocker| match blocker.reason {
            Reason::PdbNeverAllows => remedies.extra_replica && blocker.is_of_deployment(),
            Reason::PdbHeldByUnreadyPods => remedies.delete_unready_after.is_some(),
            _ => false,
        };
        let is_pinned =
            |blocker: &Blocker| blocker.reason == Reason::PdbNeverAllows && blocker.is_of_deployment();
        let can_help = (remedies.assist_other_drains && retry_at.is_none() && held.iter().any(has_remedy))
            || (cause.is_own_update() && held.iter().any(is_pinned));
        if can_help && self.stop_switch(machine).is_none() {
            Decision::Start
        } else {
            Decision::Wait(held.clone())
        }
    }
}
