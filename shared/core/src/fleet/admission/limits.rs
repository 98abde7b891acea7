//! What holds a machine in the queue because of the others: circuit breakers, their surges, and budgets.

use super::{Admission, Decision};
use crate::{
    CauseKind,
    fleet::{Machine, Records},
    kubernetes::Node,
    pool::Pool,
    record::{
        Cause, Surge, SurgeState,
        blocker::{Blocker, Reason},
    },
};

/// The most empty nodes that one sweep starts. At Auto Scaling's rate limit, the last starts before it is overdue.
const MOST_EMPTIED_A_SWEEP: u32 = 512;

impl Admission<'_> {
    /// Returns the blocker of a circuit breaker. In a mass failure, only a manual request retires an unhealthy node.
    pub(super) fn by_circuit_breakers(
        &mut self,
        records: &Records,
        machine: &Machine<'_>,
        cause: &Cause,
    ) -> Option<Blocker> {
        let is_repair = cause.kind == CauseKind::Repair;
        let obeys_breakers = match cause.kind {
            CauseKind::Repair => true,
            CauseKind::Manual => false,
            CauseKind::Surplus => machine.node.is_some() && !machine.is_ready(),
            _ => !machine.is_ready(),
        };
        if let Some(breaker) = self.health.breaker_on(machine).filter(|_| obeys_breakers) {
            return Some(Blocker::new(Reason::Brake).about(&breaker.message));
        }
        let breaker = is_repair.then(|| self.fleet.breaker_by_history(records, machine))??;
        let blocker = Blocker::new(Reason::Brake).about(&breaker.message);
        if !self.history_breakers.contains(&breaker) {
            self.history_breakers.push(breaker);
        }
        Some(blocker)
    }

    /// Returns a blocker if the instance may be another retirement's replacement, or both would count on one launch.
    pub(super) fn by_other_retirements(&self, machine: &Machine<'_>, cause: &Cause) -> Option<Blocker> {
        let id = &machine.instance.id;
        let cannot_wait = cause.kind == CauseKind::Repair || cause.is_urgent(self.fleet.now);
        let counts_on_it = |(surge, is_kept): &(Surge, bool)| match (&surge.state, surge.replacement()) {
            _ if cause.kind == CauseKind::Surplus => false,
            // The replacement is outdated itself, and the soak waits for it to go.
            _ if cause.kind == CauseKind::Roll && *is_kept => false,
            (SurgeState::Releasing { by, .. }, _) => by.as_ref() == Some(id),
            _ if cannot_wait => false,
            (_, Some(replacement)) => replacement.instance == *id,
            (_, None) => {
                !surge.is_released()
                    && surge.node_claim.is_none()
                    && machine.pool_id() == Some(surge.pool())
                    && !surge.earlier_members.contains(id)
            }
        };
        let why = "the node is new, and may be about to take another node's pods";
        self.surges.iter().any(counts_on_it).then(|| Blocker::new(Reason::NotDue).about(why))
    }

    fn by_node_pool(&self, name: &str, machine: &Machine<'_>, cause: &Cause) -> Option<Decision> {
        if machine.node.is_some_and(Node::is_disrupted_by_karpenter) {
            return Some(
                Blocker::new(Reason::GroupUpdating).about("Karpenter's own replacement of this node").into(),
            );
        }
        // Karpenter's budgets hold neither a Node that someone deletes nor scheduled maintenance.
        if matches!(cause.kind, CauseKind::Manual | CauseKind::Surplus) || cause.is_urgent(self.fleet.now) {
            return None;
        }
        let Some(pools) = &self.fleet.readings.pools else { return Some(Decision::Unknown) };
        let (pool, usage) = (pools.iter().find(|pool| pool.name == name), self.ledger.of(machine));
        if cause.kind == CauseKind::Empty && pool.is_some_and(|pool| pool.replicas.is_some()) {
            return Some(Blocker::new(Reason::MinimumSize).about(name).into());
        }
        let is_going = |node: &Node| node.deleting || node.is_disrupted_by_karpenter();
        let going = self
            .fleet
            .machines
            .values()
            .filter(|it| it.pool_id() == machine.pool_id() && it.node.is_some_and(is_going));
        let others_out = if machine.is_ready() { usage.unavailable + going.count() } else { 0 };
        let allowed = pool.map_or(0, |pool| pool.allowance(usage.nodes, cause.kind, self.fleet.now));
        (usage.retiring + usage.emptying + others_out >= allowed)
            .then(|| Blocker::new(Reason::PoolBudget).about(name).into())
    }

    pub(super) fn by_limits(&self, machine: &Machine<'_>, cause: &Cause) -> Option<Decision> {
        if cause.is_back_out() {
            return None;
        }
        let usage = self.ledger.of(machine);
        if let Some(verdict) =
            machine.pool().and_then(Pool::node_pool).and_then(|name| self.by_node_pool(name, machine, cause))
        {
            return Some(verdict);
        }
        if cause.kind != CauseKind::Empty {
            return self.fleet.budget_blocker(&self.ledger, machine, cause.kind).map(Into::into);
        }
        let at_minimum =
            machine.group.filter(|g| g.desired as usize <= g.min as usize + usage.emptying + usage.retiring);
        let blocker = if machine.member.is_some_and(|member| member.protected_from_scale_in) {
            Blocker::new(Reason::ScaleInProtected)
        } else if let Some(group) = at_minimum {
            Blocker::new(Reason::MinimumSize).about(&group.name)
        } else if machine.pool().is_none() && !machine.rules.replace.terminate_ungrouped {
            Blocker::new(Reason::NoGroup)
        } else if self.emptied >= machine.rules.empty.max_per_sweep.min(MOST_EMPTIED_A_SWEEP) {
            Blocker::new(Reason::SweepLimit)
        } else {
            return None;
        };
        Some(blocker.into())
    }
}
