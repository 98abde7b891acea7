//! Stops repair when the fault is unlikely to lie with the nodes, so that replacing them would add to it.

use std::collections::BTreeMap;

use super::{Fleet, Machine, Records};
use crate::{
    minutes,
    policy::{Amount, Mode},
    record::CauseKind,
    repair::{self, MAX_FAILED_JOINS},
    summary::{CircuitBreaker, CircuitBreakerKind},
};

#[derive(Default)]
struct Tally {
    nodes: usize,
    unhealthy: usize,
    limit: Option<Amount>,
}

pub(super) struct Health {
    pub unhealthy: usize,
    pub breakers: Vec<CircuitBreaker>,
}

impl Health {
    pub fn breaker_on(&self, machine: &Machine<'_>) -> Option<&CircuitBreaker> {
        self.breakers.iter().find(|breaker| breaker.stops(&machine.instance.zone, machine.pool()))
    }
}

impl Fleet<'_> {
    /// Counts every node that is unhealthy now, due or not, since an outage does not reach all at once.
    pub(super) fn health(&self, records: &Records) -> Health {
        let mut tallies: BTreeMap<(bool, Option<&str>), Tally> = BTreeMap::new();
        for (id, machine) in self.machines.iter().filter(|(_, machine)| machine.in_service()) {
            let is_leaving =
                records.status(id).is_some_and(|status| status.is_active() && status.is_involuntary());
            if is_leaving || repair::is_booting(machine.instance, machine.node, &machine.rules, self.now) {
                continue;
            }
            let is_unhealthy = !self.unhealthy_conditions(machine).is_empty();
            let scopes = [
                Some(((false, None), self.policy.rules.repair.max_unhealthy)),
                machine.pool().map(|pool| ((false, Some(pool)), machine.rules.repair.max_unhealthy)),
                Some(((true, Some(machine.instance.zone.as_str())), Amount::Percent(100))),
            ];
            for (scope, limit) in scopes.into_iter().flatten() {
                let tally = tallies.entry(scope).or_default();
                tally.nodes += 1;
                tally.unhealthy += usize::from(is_unhealthy);
                tally.limit = Some(limit);
            }
        }
        let unhealthy = tallies.get(&(false, None)).map_or(0, |cluster| cluster.unhealthy);
        let breaker =
            |((is_zone, scope), Tally { nodes, unhealthy, limit }): ((bool, Option<&str>), Tally)| {
                let limit = limit?;
                let (kind, is_tripped, message) = if is_zone {
                    let message = format!("all {nodes} nodes in zone {} are unhealthy", scope?);
                    (CircuitBreakerKind::ZoneUnhealthy, unhealthy == nodes, message)
                } else {
                    let message = format!(
                        "{unhealthy} of {nodes} nodes in {} are unhealthy, more than {limit}",
                        place(scope)
                    );
                    (CircuitBreakerKind::TooManyUnhealthy, unhealthy > limit.rounded_down(nodes), message)
                };
                (is_tripped && unhealthy > 1).then(|| CircuitBreaker {
                    kind,
                    scope: scope.map(Into::into),
                    message,
                })
            };
        Health { unhealthy, breakers: tallies.into_iter().filter_map(breaker).collect() }
    }

    pub(super) fn watches_health(&self) -> bool {
        self.machines.values().any(|machine| machine.rules.repair.mode != Mode::Ignore)
    }

    /// How many retirements began for this cause in the last hour, in one group or in all.
    pub(super) fn started_this_hour(&self, records: &Records, kind: CauseKind, pool: Option<&str>) -> usize {
        let statuses = records.all.values().map(|record| &record.status);
        statuses
            .filter(|status| pool.is_none() || status.group.as_deref() == pool)
            .flat_map(|status| status.attempts())
            .filter(|e| {
                e.admitted_for == Some(kind) && e.started_at.is_some_and(|at| self.now < at + minutes(60))
            })
            .count()
    }

    /// The circuit breakers that count what repair has done lately.
    pub(super) fn breaker_by_history(
        &self,
        records: &Records,
        machine: &Machine<'_>,
    ) -> Option<CircuitBreaker> {
        let pool = machine.pool();
        let limits =
            [(None, self.policy.rules.repair.max_per_hour), (pool, machine.rules.repair.max_per_hour)];
        for (scope, limit) in limits {
            if self.started_this_hour(records, CauseKind::Repair, scope) >= limit as usize {
                let message = format!("{} has reached its limit of {limit} repairs an hour", place(scope));
                return Some(CircuitBreaker {
                    kind: CircuitBreakerKind::HourlyLimit,
                    scope: scope.map(Into::into),
                    message,
                });
            }
        }
        let joined = self.machines.values().filter(|other| other.pool() == pool && other.is_ready());
        let last_join = joined.filter_map(|other| other.node).map(|node| node.created_at).max();
        (repair::failed_joins(records.all.values(), pool?, last_join) >= MAX_FAILED_JOINS).then(|| {
            CircuitBreaker {
                kind: CircuitBreakerKind::FailedJoins,
                scope: pool.map(Into::into),
                message: format!("{MAX_FAILED_JOINS} instances in a row failed to join in {}", place(pool)),
            }
        })
    }
}

fn place(group: Option<&str>) -> String {
    group.map_or("the cluster".to_owned(), |group| format!("group {group}"))
}
