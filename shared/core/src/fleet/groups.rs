//! Each group's line in `offramp status`.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{Fleet, Machine, Records};
use crate::{CauseKind, fleet::summary::GroupSummary, pool::PoolId, record::blocker::Reason, text::clip};

/// The most groups that the summary lists, since its Lease has limited room.
const LISTED: usize = 300;

impl Fleet<'_> {
    /// Returns each group's summary, sorted by name. If there are too many, those with no work are left out first.
    pub(super) fn groups(&self, records: &Records) -> Vec<GroupSummary> {
        let (ledger, mut by_pool) = (self.ledger(records), BTreeMap::<_, Vec<&Machine<'_>>>::new());
        for machine in self.machines.values() {
            machine.pool_id().into_iter().for_each(|pool| by_pool.entry(pool).or_default().push(machine));
        }
        let summarise = |(pool, machines): (PoolId<'_>, Vec<&Machine<'_>>)| {
            let usage = machines.first().map(|machine| ledger.of(machine)).unwrap_or_default();
            let open = || {
                machines
                    .iter()
                    .filter_map(|it| records.status(&it.instance.id))
                    .filter(|it| !it.is_finished())
            };
            let blockers = open()
                .filter(|it| !it.is_active() || it.blocked_since.is_some())
                .filter_map(|it| it.blockers.first());
            let holding = blockers.filter(|it| !it.reason.comes_from_mode());
            let is_unhealthy = |machine: &&&Machine<'_>| {
                machine.in_service() && !self.unhealthy_conditions(machine).is_empty()
            };
            GroupSummary {
                name: pool.name.into_owned(),
                kind: pool.kind,
                size: usage.nodes,
                outdated: open().filter(|status| status.has(CauseKind::Roll)).count(),
                unhealthy: machines.iter().filter(is_unhealthy).count(),
                budget: machines.first().map_or(0, |machine| machine.rules.budget.of(usage.nodes)),
                budget_used: usage.retiring + usage.unavailable,
                held_by: holding
                    .min_by_key(|it| (it.reason == Reason::BudgetFull, it.reason))
                    .map(|it| clip(&it.problem(), 160)),
            }
        };
        let mut groups: Vec<_> = by_pool.into_iter().map(summarise).collect();
        groups.sort_by_key(|it| {
            Reverse(it.held_by.is_some() || it.outdated + it.unhealthy + it.budget_used > 0)
        });
        groups.truncate(LISTED);
        groups.sort_by(|a, b| a.name.cmp(&b.name));
        groups
    }
}
