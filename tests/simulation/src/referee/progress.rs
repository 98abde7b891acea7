//! Every wait has a blocker, and in the end only those remain that a person or the calendar has to lift.

use std::collections::BTreeMap;

use offramp_core::{
    CauseKind, InstanceId, SignedDuration, Timestamp,
    aws::InstanceState,
    kubernetes::{PoolBudget, annotations::DO_NOT_REPAIR},
    minutes,
    policy::Mode,
    record::{
        Cause, Retirement,
        blocker::{Blocker, Reason},
    },
    roll::{Roll, RollPhase},
};
use offramp_sim::account::Stage;

use super::{Allowance, Check, Referee, Truth, admissions::SWEEP, rulebook};

/// A sweep that revives a retirement, and then a pass, fit into this.
const UNEXPLAINED: SignedDuration = minutes(5);

/// No cause stays out for longer after an attempt that gave up or was cancelled.
const LONGEST_RETRY: SignedDuration = minutes(24 * 60);

/// Several times what the busiest small world needs.
const CALLS_A_MINUTE_PER_INSTANCE: usize = 1_500;

#[derive(Default)]
pub(super) struct Ledger {
    pub hooks_seen: usize,
    /// When this minute began, and the calls made in it.
    rate: (Timestamp, usize),
    unexplained_since: BTreeMap<InstanceId, Timestamp>,
    /// When each instance's latest attempt ended with the instance still there, or was cancelled.
    pub backed_out_at: BTreeMap<InstanceId, Timestamp>,
}

fn mode_of(cause: &Cause, id: &InstanceId, truth: &Truth) -> Mode {
    let rules = truth.rules(id);
    match cause.kind {
        CauseKind::Health => rulebook::health_mode(&rules, cause.detail.as_deref().unwrap_or_default()),
        CauseKind::Repair => rules.repair.mode,
        CauseKind::Empty => rules.empty.mode,
        CauseKind::Rebalance => rules.rebalance.mode,
        _ => Mode::Act,
    }
}

/// A Roll that it comes after is missing, has failed, or is itself held.
fn is_stalled(roll: &Roll, truth: &Truth) -> bool {
    let will_not_succeed = |name: &String| {
        let other = truth.cluster.rolls().find(|other| other.name == *name);
        other.is_none_or(|it| {
            it.status.phase != RollPhase::Succeeded
                && (it.status.finished_at.is_some() || it.status.started_at.is_none())
        })
    };
    roll.status.started_at.is_none() && roll.spec.after.iter().any(will_not_succeed)
}

impl Referee {
    /// A loop that never waits, or wake-ups that multiply.
    pub fn count_call(&mut self, at: Timestamp) {
        let (since, calls) = self.progress.rate;
        self.progress.rate = if at < since + minutes(1) { (since, calls + 1) } else { (at, 1) };
        let is_flood = calls == CALLS_A_MINUTE_PER_INSTANCE * self.lately.len().max(1);
        if is_flood || self.progress.rate.1 == 1 {
            self.forbid(Check::CallsAreBounded, is_flood, "the engine floods its APIs");
        }
    }

    pub(super) fn watch_waits(&mut self, truth: &Truth) {
        // The wait of a deleted record is not that of a later one for the same instance.
        self.progress.unexplained_since.retain(|id, _| truth.cluster.retirement(id).is_some());
        for Retirement { instance, spec, status, unreadable, .. } in truth.cluster.retirements() {
            let is_explained = unreadable.is_some()
                || status.is_finished()
                || !status.blockers.is_empty()
                || (status.timeline.is_empty() && spec.requested_at.is_none());
            // A wait is judged when it gets its blocker, and for as long as that is overdue.
            let since = match is_explained {
                true => self.progress.unexplained_since.remove(instance),
                false => Some(*self.progress.unexplained_since.entry(instance.clone()).or_insert(self.now))
                    .filter(|since| self.now > *since + UNEXPLAINED),
            };
            let Some(since) = since else { continue };
            // A sweep revives what a failure has dropped.
            let has_failed = self.troubles_of(instance, since).any(|it| it.is_failure())
                && (self.was_set_back_since(instance, self.now - SWEEP * 3)
                    || self.was_sweep_held_up_since(self.now - SWEEP));
            self.forbid(
                Check::WaitHasBlocker.unless(has_failed, Allowance::CallsFailed),
                !is_explained,
                format_args!("{instance} waits in {} with no blocker", status.phase),
            );
        }
    }

    /// Whether the world shows what the blocker says. `None`: no wait for this reason may last.
    fn confirms(&self, blocker: &Blocker, record: &Retirement, truth: &Truth) -> Option<bool> {
        let (id, now, mut causes) = (&record.instance, self.now, record.status.causes.iter());
        let (machine, node) = (truth.account.machines.get(id)?, truth.cluster.node_of(id));
        let group = truth.account.group_of(id).map(|scaling| &scaling.group);
        let pool_name = rulebook::node_pool(&machine.instance);
        let pool = truth.cluster.node_pools.iter().find(|pool| Some(&pool.name) == pool_name);
        let others = || self.lately.iter().filter(|(other, it)| *other != id && !it.down.holds());
        Some(match blocker.reason {
            Reason::ReportOnly => causes.any(|it| mode_of(it, id, truth) == Mode::Report),
            Reason::SwitchedOff => causes.any(|it| mode_of(it, id, truth) == Mode::Ignore),
            Reason::NotDue => {
                blocker.next.filter(|next| next.at > now + SWEEP * 10)?;
                let health = truth.rules(id).health;
                let before = health
                    .events
                    .iter()
                    .filter_map(|it| it.before)
                    .chain(health.before)
                    .min_by_key(|it| it.0);
                let mut maintenance = machine.scheduled.iter().filter_map(|event| event.not_before);
                let cancelled_at = self.progress.backed_out_at.get(id).copied().max(record.spec.cancelled_at);
                cancelled_at.is_some_and(|at| now < at + LONGEST_RETRY)
                    || before.is_some_and(|before| maintenance.any(|at| now < at - before.0))
            }
            Reason::Paused => {
                truth.cluster.policy.paused
                    || Self::rolls_of(id, truth).any(|roll| roll.spec.paused || roll.unreadable.is_some())
            }
            Reason::ImageFailed => self.has_met_failed_image(id, truth),
            Reason::Teardown => self.is_in_teardown(id, truth),
            Reason::OutsideWindow => causes.any(|it| self.is_outside_windows(id, it.kind, now, truth)),
            Reason::PoolBudget => {
                let is_in_pool = |other| {
                    truth
                        .account
                        .machines
                        .get(other)
                        .is_some_and(|it| rulebook::node_pool(&it.instance) == pool_name)
                };
                let is_shut = pool.is_none_or(|it| {
                    // The hold on drift is for Karpenter alone.
                    let is_hold = |it: &PoolBudget| it.schedule.is_none() && it.reasons == ["Drifted"];
                    it.budgets.iter().any(|it| it.nodes.trim_end_matches('%') == "0" && !is_hold(it))
                });
                pool_name.is_some()
                    && (is_shut
                        || others().any(|(other, it)| {
                            is_in_pool(other) && (it.unready.holds() || it.closed.holds())
                        }))
            }
            Reason::Brake => {
                let repairs = self
                    .admissions
                    .values()
                    .filter(|it| it.kind == CauseKind::Repair && now < it.at + minutes(61));
                others().any(|(_, it)| it.unhealthy.holds())
                    || repairs.count() >= truth.rules(id).repair.max_per_hour as usize
                    || self.lately.values().filter(|it| !it.had_node).count() >= 3
            }
            Reason::NotInService => {
                machine.instance.state != InstanceState::Running
                    || machine.stage().is_some_and(|it| it != Stage::InService)
            }
            Reason::MinimumSize => {
                group.is_some_and(|it| it.desired <= it.min) || pool.is_some_and(|it| it.replicas.is_some())
            }
            Reason::ScaleInProtected => machine.membership.as_ref().is_some_and(|it| it.protected),
            Reason::PendingPods => truth.cluster.pods().any(|pod| pod.node.is_none()),
            Reason::NoGroup => group.is_none() && pool_name.is_none(),
            Reason::DoNotDisrupt => node.is_some_and(|node| {
                self.is_left_alone(node)
                    || rulebook::is_set(node, DO_NOT_REPAIR)
                    || truth.cluster.pods_on(&node.name).any(|pod| rulebook::is_protected(pod, now))
            }),
            Reason::GroupSuspended => group.is_some_and(|it| !it.suspended.is_empty()),
            Reason::LocalVolume => {
                truth.cluster.local_volumes_on(id).next().is_some()
                    || super::harm::is_named_by_a_volume(id, truth)
            }
            _ => return None,
        })
    }

    fn rests(&self, record: &Retirement, truth: &Truth) -> bool {
        let mut blockers = record.status.blockers.iter();
        !record.status.is_active() && blockers.any(|it| self.confirms(it, record, truth) == Some(true))
    }

    /// In a settled world, every reason that a record gives for waiting is so.
    pub(super) fn require_real_waits(&mut self, truth: &Truth) {
        for record in truth.cluster.retirements().filter(|record| !record.status.is_finished()) {
            for blocker in &record.status.blockers {
                self.forbid(
                    Check::LastingWaitIsReal,
                    self.confirms(blocker, record, truth) == Some(false),
                    format_args!(
                        "{} waits for {:?}, which the world does not show",
                        record.instance, blocker.reason
                    ),
                );
            }
        }
    }

    /// Something that has yet to end.
    pub fn unsettled(&self, truth: &Truth) -> Option<String> {
        if let Some(id) = self.duties.repairable_since.keys().next() {
            return Some(format!("{id} is unhealthy"));
        }
        let open = |record: &&Retirement| {
            record.unreadable.is_none() && !record.status.is_finished() && !self.rests(record, truth)
        };
        let record = truth.cluster.retirements().find(open).map(|Retirement { instance, status, .. }| {
            format!("{instance} is {}: {}", status.phase, status.message)
        });
        let awaits_image = |roll: &Roll| {
            let mut records = roll.status.instances.iter().filter_map(|it| truth.cluster.retirement(&it.id));
            records.any(|it| {
                self.rests(it, truth) && it.status.blockers.iter().any(|it| it.reason == Reason::ImageFailed)
            })
        };
        let roll = || {
            truth.cluster.rolls().find(|roll| {
                !roll.is_finished()
                    && !roll.spec.paused
                    && !is_stalled(roll, truth)
                    && !truth.cluster.rolls().any(|it| {
                        (it.name == roll.name || roll.spec.after.contains(&it.name)) && awaits_image(it)
                    })
                    && roll.unreadable.is_none()
            })
        };
        record.or_else(|| {
            roll()
                .map(|roll| format!("roll {} is {:?}: {}", roll.name, roll.status.phase, roll.status.message))
        })
    }
}
