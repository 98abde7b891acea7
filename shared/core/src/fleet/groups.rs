//! Each group's line in `offramp status`.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::{Fleet, Machine, Records};
use crate::{
    CauseKind,
    fleet::summary::{GROUPS_LISTED, GroupSummary},
    pool::PoolId,
    record::blocker::Reason,
    text::clip,
};

/// The most kubelet versions, and the most AMIs, that the summary lists for a group.
const VERSIONS_LISTED: usize = 3;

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
            let serving = || machines.iter().filter(|machine| machine.in_service());
            // A Roll may also take instances that are up to date.
            let is_outdated = |machine: &&&Machine<'_>| {
                records.status(&machine.instance.id).is_some_and(|it| it.has(CauseKind::Roll))
                    && self.launcher(&pool).is_some_and(|launcher| machine.drift(launcher).is_some())
            };
            let outdated = serving().filter(is_outdated).count();
            GroupSummary {
                node_group: machines.iter().find_map(|it| it.group?.node_group()).map(str::to_owned),
                kubelets: tally(serving().filter_map(|it| it.node?.kubelet_version.as_deref())),
                images: tally(serving().filter_map(|it| it.instance.image.as_deref())),
                name: pool.name.into_owned(),
                kind: pool.kind,
                size: usage.nodes,
                outdated,
                repair: machines.first().map(|machine| machine.rules.repair.mode),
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
        groups.truncate(GROUPS_LISTED);
        groups.sort_by(|a, b| a.name.cmp(&b.name));
        groups
    }

    /// Returns the names of the groups and NodePools that have no instance, so that commands can tell them from typos.
    pub(super) fn empty_groups(&self) -> Vec<String> {
        let in_use = BTreeSet::from_iter(self.machines.values().filter_map(Machine::pool_id));
        let groups =
            self.inventory.groups.values().filter(|it| !in_use.contains(&PoolId::of_group(&it.name)));
        let groups = groups.flat_map(|it| it.node_group().into_iter().chain([it.name.as_str()]));
        let node_pools = self.readings.pools.iter().flatten().map(|it| PoolId::of_node_pool(&it.name));
        let pools = groups.map(PoolId::of_group).chain(node_pools.filter(|it| !in_use.contains(it)));
        pools.map(|it| it.argument()).take(GROUPS_LISTED).collect()
    }
}

fn tally<'a>(versions: impl Iterator<Item = &'a str>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::<String, usize>::new();
    versions.for_each(|version| *counts.entry(clip(version, 30)).or_default() += 1);
    let mut counts = Vec::from_iter(counts);
    if counts.len() > VERSIONS_LISTED {
        counts.sort_by_key(|(_, count)| Reverse(*count));
        let rest = counts.drain(VERSIONS_LISTED - 1..).map(|(_, count)| count).sum();
        counts.push(("other".into(), rest));
    }
    counts.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rarest_of_many_versions_are_counted_together() {
        let of = |versions: &str| serde_json::json!(tally(versions.split(' '))).to_string();
        assert_eq!(of("c a b a"), r#"{"a":2,"b":1,"c":1}"#);
        assert_eq!(of("d d d a b c c"), r#"{"c":2,"d":3,"other":2}"#);
    }
}
