//! Stops repair when the fault is unlikely to lie with the nodes, so that replacing them would add to it.

use std::collections::BTreeMap;

use super::{Fleet, Machine, Records};
use crate::{
    Amount, CauseKind,
    fleet::{
        repair::{self, MAX_FAILED_JOINS},
        summary::{CircuitBreaker, CircuitBreakerKind},
    },
    minutes,
    policy::Mode,
    pool::PoolId,
};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Place<'a> {
    /// A pool, or with `None` the whole cluster.
    Pool(Option<PoolId<'a>>),
    Zone(&'a str),
}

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
        self.breakers.iter().find(|breaker| breaker.stops(&machine.instance.zone, machine.pool_id()))
    }
}

impl Fleet<'_> {
    /// Counts the unhealthy nodes, and returns the breakers that they trip. Nodes not yet due for repair count too,
    /// since an outage does not reach all at once.
    pub(super) fn health(&self, records: &Records) -> Health {
        let mut tallies: BTreeMap<Place<'_>, Tally> = BTreeMap::new();
        for (id, machine) in self.machines.iter().filter(|(_, machine)| machine.in_service()) {
            let is_leaving =
                records.status(id).is_some_and(|status| status.is_active() && status.is_involuntary());
            if is_leaving || repair::is_booting(machine.instance, machine.node, &machine.rules, self.now) {
                continue;
            }
            let is_unhealthy = !self.unhealthy_conditions(machine).is_empty();
            let scopes = [
                Some((Place::Pool(None), self.policy.rules.repair.max_unhealthy)),
                machine.pool_id().map(|pool| (Place::Pool(Some(pool)), machine.rules.repair.max_unhealthy)),
                Some((Place::Zone(&machine.instance.zone), Amount::Percent(100))),
            ];
            for (scope, limit) in scopes.into_iter().flatten() {
                let tally = tallies.entry(scope).or_default();
                tally.nodes += 1;
                tally.unhealthy += usize::from(is_unhealthy);
                tally.limit = Some(limit);
            }
        }
        let unhealthy = tallies.get(&Place::Pool(None)).map_or(0, |cluster| cluster.unhealthy);
        let breaker = |(at, Tally { nodes, unhealthy, limit })| match (at, limit?) {
            _ if unhealthy < 2 => None,
            (Place::Zone(zone), _) => (unhealthy == nodes).then(|| {
                let message = format!("all {nodes} nodes in zone {zone} are unhealthy");
                CircuitBreaker {
                    scope: Some(zone.into()),
                    ..CircuitBreaker::on(None, CircuitBreakerKind::ZoneUnhealthy, message)
                }
            }),
            (Place::Pool(pool), limit) => (unhealthy > limit.rounded_down(nodes)).then(|| {
                let message = format!(
                    "{unhealthy} of {nodes} nodes in {} are unhealthy, more than {limit}",
                    place(pool.as_ref())
                );
                CircuitBreaker::on(pool.as_ref(), CircuitBreakerKind::TooManyUnhealthy, message)
            }),
        };
        Health { unhealthy, breakers: tallies.into_iter().filter_map(breaker).collect() }
    }

    pub(super) fn watches_health(&self) -> bool {
        self.machines.values().any(|machine| machine.rules.repair.mode != Mode::Ignore)
    }

    /// Returns how many retirements began for this cause in the last hour, in one group or in all.
    pub(super) fn started_this_hour(
        &self,
        records: &Records,
        kind: CauseKind,
        pool: Option<&PoolId<'_>>,
    ) -> usize {
        let statuses = records.all.values().map(|record| &record.status);
        statuses
            .filter(|status| pool.is_none() || status.pool().as_ref() == pool)
            .flat_map(|status| status.attempts())
            .filter(|e| {
                e.admitted_for == Some(kind) && e.started_at.is_some_and(|at| self.now < at + minutes(60))
            })
            .count()
    }

    /// Returns the circuit breaker that recent attempts have tripped: the hourly limit, or repeated failures to join.
    pub(super) fn breaker_by_history(
        &self,
        records: &Records,
        machine: &Machine<'_>,
    ) -> Option<CircuitBreaker> {
        let id = machine.pool_id();
        let pool = id.as_ref();
        let limits =
            [(None, self.policy.rules.repair.max_per_hour), (pool, machine.rules.repair.max_per_hour)];
        for (scope, limit) in limits {
            if self.started_this_hour(records, CauseKind::Repair, scope) >= limit as usize {
                let message = format!("{} has reached its limit of {limit} repairs an hour", place(scope));
                return Some(CircuitBreaker::on(scope, CircuitBreakerKind::HourlyLimit, message));
            }
        }
        let joined = self.machines.values().filter(|other| other.pool_id() == id && other.is_ready());
        let last_join = joined.filter_map(|other| other.node).map(|node| node.created_at).max();
        (repair::failed_joins(records.all.values(), pool?, last_join) >= MAX_FAILED_JOINS).then(|| {
            let message = format!("{MAX_FAILED_JOINS} instances in a row failed to join in {}", place(pool));
            CircuitBreaker::on(pool, CircuitBreakerKind::FailedJoins, message)
        })
    }
}

fn place(pool: Option<&PoolId<'_>>) -> String {
    pool.map_or("the cluster".to_owned(), PoolId::to_string)
}
