//! Lets a Roll's replacements boot before their turn, once its canary has passed.

use jiff::SignedDuration;

use super::{Admission, Decision};
use crate::{
    CauseKind,
    fleet::{Machine, Records, budget::Usage},
    minutes,
    policy::Rules,
    record::{
        Cause, Outcome, Status,
        blocker::{Blocker, Reason},
    },
    roll::{Canary, Roll},
};

/// How long nothing boots ahead after a Roll has had to give a replacement back, as for want of quota.
const PAUSE_AFTER_GIVING_BACK: SignedDuration = minutes(60);

fn is_of_budget(blocker: &Blocker) -> bool {
    matches!(blocker.reason, Reason::BudgetFull | Reason::PoolBudget)
}

impl Admission<'_> {
    /// Applies the limits. A Roll's instance starts with a place only while few replacements run, and else may boot
    /// ahead.
    pub(super) fn by_limits_and_room_ahead(
        &self,
        records: &Records,
        machine: &Machine<'_>,
        cause: &Cause,
    ) -> Decision {
        let by_limits = self.by_limits(machine, cause);
        let has_begun = records.status(&machine.instance.id).is_some_and(Status::is_active);
        if cause.kind != CauseKind::Roll || has_begun || !machine.is_ready() {
            return by_limits.unwrap_or(Decision::Start);
        }
        let (pool, cluster) = (self.ledger.of(machine), self.ledger.cluster);
        let scopes = [(pool, &*machine.rules), (cluster, &self.fleet.policy.rules)];
        let is_crowded = |(usage, rules): (Usage, &Rules)| usage.in_use() >= usage.limit(rules);
        let has_room_ahead = |(usage, rules): (Usage, &Rules)| {
            let budget = usage.limit(rules);
            usage.in_use() < budget + rules.replace.ahead(budget)
        };
        let is_moving = match &by_limits {
            Some(Decision::Wait(blockers)) => pool.retiring > 0 && blockers.iter().all(is_of_budget),
            other => other.is_none(),
        };
        match by_limits {
            None if !scopes.into_iter().any(is_crowded) => Decision::Start,
            _ if is_moving
                && pool.about_to_launch == 0
                && scopes.into_iter().all(has_room_ahead)
                && self.may_boot_ahead(records, machine, cause) =>
            {
                Decision::BootAhead
            }
            Some(decision) => decision,
            None => Blocker::new(Reason::RollStage).about("other replacements are under way").into(),
        }
    }

    fn may_boot_ahead(&self, records: &Records, machine: &Machine<'_>, cause: &Cause) -> bool {
        let replaces_first = machine.pool().is_some_and(|it| machine.rules.replace.adds_first(it.arrival()));
        let has_given_back = |roll: &Roll| {
            let since = roll.attempt_began_at().max(Some(self.fleet.now - PAUSE_AFTER_GIVING_BACK));
            let statuses = roll.status.instances.iter().filter_map(|it| records.status(&it.id));
            statuses.flat_map(Status::attempts).any(|attempt| {
                (attempt.admitted_for, attempt.outcome) == (Some(CauseKind::Roll), Some(Outcome::Cancelled))
                    && attempt.finished_at.is_none_or(|at| Some(at) > since)
            })
        };
        let is_proved = |roll: &Roll| roll.status.canary == Some(Canary::Ready) && !has_given_back(roll);
        (replaces_first || cause.to.is_some())
            && self.rolls.iter().any(|it| it.name == cause.key && is_proved(it))
    }

    /// Gives a place to a retirement that has booted ahead, if all that an admission asks still holds.
    pub(super) fn consider_for_place(&mut self, records: &mut Records, machine: &Machine<'_>) {
        let (id, now) = (&machine.instance.id, self.fleet.now);
        let causes = &records.status_mut(id).causes;
        let urgent = causes.iter().find(|cause| cause.is_urgent(now));
        let Some(cause) = urgent.or(causes.iter().find(|cause| cause.kind == CauseKind::Roll)).cloned()
        else {
            return;
        };
        let (decision, status) = (self.judge(records, machine, &cause), records.status_mut(id));
        match decision {
            Decision::Start => {
                self.ledger.give_place(machine);
                status.budget_place = None;
                // The wait for a place is no time without progress.
                status.change_surge(now, |_| {});
                status.set_blockers(Vec::new(), now);
                records.admitted.insert(id.clone());
            }
            Decision::Wait(blockers) => {
                if blockers.iter().any(|blocker| blocker.reason == Reason::PodCompleting) {
                    status.completion_wait_since.get_or_insert(now);
                }
                // Behind other drains it waits as long as they take, since each has a limit of its own.
                let is_next = self.ledger.cluster.retiring > 0 && blockers.iter().all(is_of_budget);
                let limit = machine.rules.drain.give_up_after;
                let has_waited = status.surge.as_ref().is_some_and(|surge| now >= surge.changed_at + limit.0);
                match blockers.first() {
                    Some(first) if has_waited && !is_next => {
                        status.conclude(Outcome::Cancelled, &format!("no turn within {limit}: {first}"), now);
                    }
                    Some(first) if !status.is_blocked_by(first.reason) => status.set_blockers(blockers, now),
                    _ => {}
                }
            }
            Decision::BootAhead | Decision::Unknown | Decision::OnlyReport(_) => {}
        }
    }
}
