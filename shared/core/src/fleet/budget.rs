//! The budget, counted afresh from the records and the unready nodes in each sweep.

use std::collections::BTreeMap;

use super::{Fleet, Machine, Records};
use crate::{
    CauseKind,
    fleet::repair,
    minutes,
    policy::Rules,
    pool::PoolId,
    record::{
        BudgetPlace, Outcome, Record, Status, Surge,
        blocker::{Blocker, Reason},
    },
    text::count,
};

#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Usage {
    pub nodes: usize,
    /// Voluntary retirements that hold a place.
    pub retiring: usize,
    /// Those among them that are a Roll's, and have yet to launch.
    pub about_to_launch: usize,
    /// Those among them whose node is not Ready, and that are not stuck.
    retiring_unready: usize,
    /// Those among them whose instance has left, and that have only the group's maximum to lower.
    lowering_max_size: usize,
    /// A Roll's retirements that boot ahead, or have passed their place on.
    placeless: usize,
    /// The instances that such retirements have added here.
    added: usize,
    /// Other nodes that are not Ready, are left cordoned or, in a group's count, are leaving involuntarily.
    pub unavailable: usize,
    booting: usize,
    launching: usize,
    /// Empty nodes on their way out, whose group has not shrunk yet.
    pub emptying: usize,
}

impl Usage {
    /// Returns the budget. What boots ahead must not raise it.
    pub fn limit(self, rules: &Rules) -> usize {
        rules.budget.of(self.nodes.saturating_sub(self.added.saturating_sub(self.launching)))
    }

    /// Returns the nodes that are out of service, or have a replacement running beside them.
    pub fn in_use(self) -> usize {
        self.retiring + self.unavailable + self.placeless
    }

    fn take_place(&mut self, machine: &Machine<'_>) {
        self.retiring += 1;
        self.retiring_unready += usize::from(!machine.is_ready());
        self.unavailable = self.unavailable.saturating_sub(usize::from(!machine.is_ready()));
    }
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    pub cluster: Usage,
    pools: BTreeMap<PoolId<'static>, Usage>,
}

impl Fleet<'_> {
    /// Counts the budget's use in the cluster and in each group. Nodes that are booting or leaving involuntarily count
    /// only in their own group: a busy cluster always has some, and they must not stall the other groups.
    pub(super) fn ledger(&self, records: &Records) -> Ledger {
        let mut ledger = Ledger::default();
        for Record { instance, status, .. } in records.all.values() {
            let is_emptying = status.is_active() && status.admitted_for() == Some(CauseKind::Empty);
            let machine = self.machines.get(instance);
            let is_unready = machine.is_none_or(|machine| !machine.is_ready());
            // A dead node's pods are blockers until `drain.deadNodeTimeout` has passed.
            let patience =
                machine.map_or(&self.policy.rules, |machine| &machine.rules).drain.dead_node_timeout.0;
            let is_stuck =
                status.blocked_since.is_some_and(|since| self.now >= since + patience + minutes(1))
                    && !status.blockers.iter().any(|blocker| blocker.reason.is_outage());
            let is_lowering_max_size = status.outcome().is_some_and(Outcome::left)
                && status.outstanding_surge().is_some_and(Surge::is_released);
            if let Some(surge) =
                status.surge.as_ref().filter(|it| it.is_usable() && status.runs_beyond_budget())
            {
                ledger.pools.entry(surge.pool().into_owned()).or_default().added += 1;
                ledger.cluster.added += 1;
            }
            let pool = status.pool().filter(|_| status.is_active());
            let pool = pool.map(|pool| ledger.pools.entry(pool.into_owned()).or_default());
            for usage in pool.into_iter().chain([&mut ledger.cluster]) {
                usage.retiring += usize::from(status.holds_budget());
                usage.retiring_unready += usize::from(status.holds_budget() && is_unready && !is_stuck);
                usage.lowering_max_size += usize::from(status.holds_budget() && is_lowering_max_size);
                usage.about_to_launch += usize::from(status.is_about_to_launch());
                usage.placeless += usize::from(status.runs_beyond_budget());
                usage.emptying += usize::from(is_emptying && status.termination.is_none());
            }
        }
        for (id, machine) in self.machines {
            let is_launching = machine.member.is_some_and(|member| member.lifecycle.is_pending());
            if !machine.in_service() && !is_launching {
                continue;
            }
            let status = records.status(id).filter(|status| status.is_active());
            let is_counted = status
                .filter(|status| status.budget_place != Some(BudgetPlace::Awaited))
                .is_some_and(|status| status.admitted_for().is_some_and(CauseKind::is_voluntary));
            let is_leaving = status.is_some_and(|status| status.is_involuntary());
            let is_booting =
                is_launching || repair::is_booting(machine.instance, machine.node, &machine.rules, self.now);
            let is_out = !machine.is_ready() || is_stranded(machine, records);
            let is_unready = !is_counted && !is_booting && !is_leaving && is_out;
            ledger.cluster.nodes += usize::from(!is_launching);
            ledger.cluster.launching += usize::from(is_launching);
            ledger.cluster.unavailable += usize::from(is_unready);
            if let Some(pool) = machine.pool_id() {
                let usage = ledger.pools.entry(pool.into_owned()).or_default();
                usage.nodes += usize::from(!is_launching);
                usage.launching += usize::from(is_launching);
                usage.unavailable += usize::from(is_unready || (is_leaving && !is_counted));
                usage.booting += usize::from(is_booting && !is_leaving);
            }
        }
        ledger
    }

    /// Returns a blocker if the group's or the cluster's budget is full. An unready node waits only for retirements of
    /// other unready nodes, or two dead nodes would block each other, and a slow drain both.
    pub(super) fn budget_blocker(
        &self,
        ledger: &Ledger,
        machine: &Machine<'_>,
        kind: CauseKind,
    ) -> Option<Blocker> {
        let used = |usage: Usage, more: usize| match (machine.is_ready(), kind) {
            (false, _) => usage.retiring_unready,
            // The maximum cannot come down until the unused replacement has gone.
            (true, CauseKind::Surplus) => usage.retiring - usage.lowering_max_size,
            (true, _) => usage.retiring + usage.unavailable + more,
        };
        let full = |place: &str, limit| {
            Blocker::new(Reason::BudgetFull).about(format!("{place} ({})", count(limit, "node")))
        };
        if let Some(pool) = machine.pool() {
            let usage = ledger.of(machine);
            let limit = usage.limit(&machine.rules);
            // Where the replacement comes after the drain, the place is free only once it has joined.
            let drains_first = !machine.rules.replace.adds_first(pool.arrival());
            let unlaunched = machine
                .group
                .filter(|group| !group.weighted)
                .map_or(0, |group| (group.desired as usize).saturating_sub(group.counted_members().count()));
            if used(usage, if drains_first { usage.booting + unlaunched } else { 0 }) >= limit {
                return Some(full(&pool.id().to_string(), limit));
            }
        }
        let limit = ledger.cluster.limit(&self.policy.rules);
        (used(ledger.cluster, 0) >= limit).then(|| full("the cluster", limit))
    }
}

/// Whether the machine is a group's member that we left cordoned, with no replacement and no retirement under way.
fn is_stranded(machine: &Machine<'_>, records: &Records) -> bool {
    let id = &machine.instance.id;
    let was_left = |status: &Status| {
        status.outcome() == Some(Outcome::LeftCordoned)
            && status.surge.as_ref().is_none_or(|c| c.replacement().is_none())
    };
    machine.member.is_some()
        && machine.node.is_some_and(|node| node.unschedulable)
        && (records.unreadable.contains(id) || records.status(id).is_some_and(was_left))
}

impl Ledger {
    pub fn of(&self, machine: &Machine<'_>) -> Usage {
        machine.pool_id().and_then(|pool| self.pools.get(&pool.into_owned()).copied()).unwrap_or_default()
    }

    fn usages_of(&mut self, machine: &Machine<'_>) -> impl Iterator<Item = &mut Usage> {
        let pool = machine.pool_id().map(|pool| self.pools.entry(pool.into_owned()).or_default());
        pool.into_iter().chain([&mut self.cluster])
    }

    pub fn admit(&mut self, machine: &Machine<'_>, kind: CauseKind) {
        for usage in self.usages_of(machine) {
            if kind == CauseKind::Empty {
                usage.emptying += 1;
            } else if kind.is_voluntary() {
                usage.take_place(machine);
                usage.about_to_launch += usize::from(kind == CauseKind::Roll);
            }
        }
    }

    pub fn admit_ahead(&mut self, machine: &Machine<'_>) {
        self.usages_of(machine).for_each(|usage| usage.placeless += 1);
    }

    pub fn give_place(&mut self, machine: &Machine<'_>) {
        for usage in self.usages_of(machine) {
            usage.take_place(machine);
            usage.placeless = usage.placeless.saturating_sub(1);
        }
    }
}
