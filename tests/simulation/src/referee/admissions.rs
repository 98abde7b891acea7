//! The referee's own list of what was admitted. Each admission needs grounds in the world, and room in the budget.

use std::collections::BTreeMap;

use offramp_core::{
    CauseKind, InstanceId, SignedDuration, Timestamp,
    aws::{InstanceState, notice::NoticeKind},
    fleet::summary::FLEET_LEASE,
    kubernetes::annotations::RETIRE_ANNOTATION,
    record::{BudgetPlace, Retirement},
    seconds,
};
use offramp_sim::account::Stage;

use super::{Allowance, Check, Referee, Truth, rulebook};

/// A sweep admits on what it read when it began.
pub(super) const SWEEP: SignedDuration = seconds(65);

#[derive(Debug, Clone, Copy)]
pub(super) struct Admission {
    pub kind: CauseKind,
    pub at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// Why it has no place in the budget, and since when that is as it is.
    place: Option<BudgetPlace>,
    placed_at: Timestamp,
}

/// The latest of each instance.
pub(super) type Ledger = BTreeMap<InstanceId, Admission>;

impl Admission {
    fn holds_a_place(&self) -> bool {
        self.ended_at.is_none()
            && self.place.is_none()
            && !matches!(self.kind, CauseKind::Empty | CauseKind::OtherDrain)
    }

    pub fn is_ahead(&self) -> bool {
        self.place == Some(BudgetPlace::Awaited)
    }
}

impl Referee {
    /// What it is admitted for, or was until a moment ago.
    pub(super) fn admitted_for(&self, id: &InstanceId) -> Option<CauseKind> {
        let admission = self.admissions.get(id)?;
        (admission.ended_at.is_none() || self.is_recent(admission.ended_at)).then_some(admission.kind)
    }

    pub(super) fn end_admission(&mut self, id: &InstanceId) {
        if let Some(admission) = self.admissions.get_mut(id) {
            admission.ended_at.get_or_insert(self.now);
        }
    }

    pub(super) fn require_lease(&mut self, process: &str, deed: &str, truth: &Truth) {
        let holder = truth.cluster.lease(FLEET_LEASE).and_then(|lease| lease.holder.as_deref());
        let is_it = |holder: &str| {
            holder.strip_prefix(process).is_some_and(|rest| !rest.starts_with(char::is_numeric))
        };
        self.forbid(
            Check::LeaseIsHeld.unless(self.was_lease_just_damaged(), Allowance::LeaseDamaged),
            !holder.is_some_and(is_it),
            format_args!("{process} {deed} while the lease was with {holder:?}"),
        );
    }

    pub(super) fn note_admission(&mut self, record: &Retirement, process: &str, truth: &Truth) {
        let (id, status) = (&record.instance, &record.status);
        let Some(kind) = status.admitted_for.filter(|_| !status.is_finished()) else {
            return self.end_admission(id);
        };
        let held = self.admissions.get(id).filter(|admission| admission.ended_at.is_none()).copied();
        if status.outcome.is_some() {
            return;
        }
        if let Some(held) = held.filter(|held| held.kind == kind) {
            return self.note_place(id, held, status.budget_place, process, truth);
        }
        self.require_ours(id, "admitted", truth);
        self.require_lease(process, "admitted a retirement", truth);
        self.forbid(
            Check::CauseIsReal,
            !self.has_grounds(id, kind, truth),
            format_args!("admitted {id} for a {kind} that the world does not show"),
        );
        self.require_switches_open(id, kind, process, truth);
        if kind == CauseKind::Roll {
            self.require_its_roll(id, process, truth);
        } else {
            self.forget_move(id);
        }
        if held.is_none() {
            self.require_sound_image(id, kind, truth);
        }
        let admission =
            Admission { kind, at: self.now, ended_at: None, place: status.budget_place, placed_at: self.now };
        if admission.place.is_some() {
            self.require_room_ahead(id, admission, truth);
        }
        if admission.holds_a_place() && !held.is_some_and(|held| held.holds_a_place()) {
            self.require_room(id, kind, truth);
        }
        self.admissions.insert(id.clone(), admission);
    }

    /// A place is given as an admission is, and passed on only once the node is empty and its pods are Ready elsewhere.
    fn note_place(
        &mut self,
        id: &InstanceId,
        held: Admission,
        place: Option<BudgetPlace>,
        process: &str,
        truth: &Truth,
    ) {
        if place == held.place {
            return;
        }
        if place.is_none() {
            let kind = if self.has_near_maintenance(id, truth) { CauseKind::Health } else { held.kind };
            self.require_lease(process, "gave a place in the budget", truth);
            self.require_switches_open(id, kind, process, truth);
            self.require_room(id, held.kind, truth);
        } else {
            self.forbid(
                Check::BudgetHasRoom,
                held.kind != CauseKind::Roll || place != Some(BudgetPlace::PassedOn),
                format_args!("took {id} out of the budget"),
            );
            self.require_ready_again(id, truth);
        }
        self.admissions.insert(id.clone(), Admission { place, placed_at: self.now, ..held });
    }

    /// Only a Roll boots ahead, after another of its nodes has been emptied, and no further than the policy allows.
    fn require_room_ahead(&mut self, id: &InstanceId, admission: Admission, truth: &Truth) {
        let members = Vec::from_iter(truth.pool_of(id).into_iter().flat_map(|pool| truth.members_of(pool)));
        let is_replaced = |other: &InstanceId| {
            self.admissions.get(other).is_some_and(|it| it.kind == CauseKind::Roll && it.ended_at.is_none())
                && !self.may_be_kept(other, truth)
                && !self.lately(other).leaving.ever()
        };
        let under_way = members.iter().filter(|it| is_replaced(&it.instance.id)).count() + 1;
        // The sweep may have counted nodes that have left since.
        let ever =
            truth.account.machines.values().filter(|it| rulebook::pool(&it.instance) == truth.pool_of(id));
        let most = rulebook::replacements_at_once(&truth.rules(id), ever.count().max(members.len()));
        let mut listed = Self::rolls_of(id, truth).flat_map(|roll| &roll.status.instances);
        let has_canary =
            listed.any(|it| self.emptied_at(&it.id).is_some() || self.lately(&it.id).leaving.ever());
        self.forbid(
            Check::RoomIsAhead,
            admission.kind != CauseKind::Roll || !admission.is_ahead() || !has_canary || under_way > most,
            format_args!("let the replacement of {id} boot ahead, as number {under_way} of at most {most}"),
        );
    }

    fn has_grounds(&self, id: &InstanceId, kind: CauseKind, truth: &Truth) -> bool {
        let (lately, group) =
            (self.lately(id), truth.account.group_of(id).map(|scaling| &scaling.group.name));
        let was_told = |of: fn(&NoticeKind) -> bool| self.notices_of(id).any(|told| of(&told.notice.kind));
        let mut nodes = truth.cluster.nodes().filter(|node| node.instance.as_ref() == Some(id));
        // What the sweep read may have gone with the machine.
        lately.leaving.is_recent(self.now)
            || match kind {
                CauseKind::Manual => {
                    truth.cluster.retirement(id).is_some_and(|record| record.spec.requested_at.is_some())
                        || nodes.any(|node| node.annotations.contains_key(RETIRE_ANNOTATION))
                        || lately.annotated.within(SWEEP, self.now)
                        // Deleting a Node does not take back what was asked on it.
                        || (lately.annotated.ever() && truth.cluster.node_of(id).is_none())
                }
                CauseKind::Health => {
                    lately.scheduled.ever() || was_told(|it| matches!(it, NoticeKind::Health { .. }))
                }
                CauseKind::Rebalance => was_told(|it| matches!(it, NoticeKind::Rebalance)),
                // A check of its own asks for the Roll.
                CauseKind::Roll => true,
                CauseKind::Repair => lately.unhealthy.within(SWEEP, self.now),
                CauseKind::Empty => lately.empty.within(SWEEP, self.now),
                CauseKind::OtherDrain => lately.closed.within(SWEEP, self.now),
                CauseKind::Surplus => {
                    group.is_some_and(|group| self.capacity.is_raised(group)) || self.is_unused_claim(id)
                }
                _ => false,
            }
    }

    fn require_room(&mut self, id: &InstanceId, kind: CauseKind, truth: &Truth) {
        let (now, rules) = (self.now, truth.rules(id));
        let stays = |other: &InstanceId| {
            other != id
                && !self.lately(other).leaving.within(SWEEP, now)
                && self.reclaims(other, truth).next().is_none()
        };
        let is_down = |other: &InstanceId| self.lately(other).unready.has_lasted(SWEEP, now);
        let was_ready = !self.lately(id).unready.within(SWEEP, now);
        // An unready node takes nothing more from the cluster, and waits only for others that are getting on.
        let is_in_its_way = |other: &InstanceId, admission: &Admission| {
            was_ready || (is_down(other) && now < admission.at + rules.drain.dead_node_timeout.0)
        };
        let ours: Vec<_> = (truth.account.machines.values())
            .filter(|m| m.instance.state != InstanceState::Terminated && self.is_ours(&m.instance.id, truth))
            .collect();
        let is_out = |machine: &&&offramp_sim::account::Machine| {
            let (other, serves) =
                (&machine.instance.id, machine.stage().is_none_or(|stage| stage == Stage::InService));
            let has_joined = now > machine.instance.launched_at + rules.replace.join_timeout.0 + SWEEP;
            // One sweep's writes land in any order, and an unready node or a back-out may have been admitted last.
            let may_be_later = |admission: &Admission| {
                self.is_recent(Some(admission.placed_at))
                    && ((!is_down(id) && self.lately(other).unready.within(SWEEP, now))
                        || self.is_backed_out_of(other, Some(admission.kind), truth)
                        // An unused replacement does not wait for unready nodes.
                        || (admission.kind == CauseKind::Surplus
                            && kind != CauseKind::Surplus
                            && ours.iter().any(|it| is_down(&it.instance.id))))
            };
            let counts = |it: &&Admission| it.ended_at.is_none() && !it.is_ahead() && !may_be_later(it);
            stays(other)
                && match self.admissions.get(other).filter(counts) {
                    Some(admission) => {
                        admission.holds_a_place()
                            && !self.may_be_kept(other, truth)
                            && is_in_its_way(other, admission)
                    }
                    None => was_ready && kind != CauseKind::Surplus && serves && has_joined && is_down(other),
                }
        };
        let out: Vec<_> = ours.iter().filter(is_out).map(|machine| &machine.instance).collect();
        let mut counts = vec![(
            "the cluster's",
            out.len() + 1,
            rulebook::budget(&truth.cluster.policy.rules.budget, ours.len()),
        )];
        if let Some(pool) = truth.pool_of(id) {
            let members: Vec<_> = truth.members_of(pool).map(|machine| &machine.instance.id).collect();
            let out = out.iter().filter(|other| members.contains(&&other.id)).count() + 1;
            counts.push(("its group's", out, rulebook::budget(&rules.budget, members.len())));
        }
        let pool = truth.account.machines.get(id).and_then(|machine| rulebook::node_pool(&machine.instance));
        // As in Karpenter, its general budgets hold no request, no repair, and no maintenance that is under an hour away.
        // A Roll goes by Offramp's own budget, and so does the return of an unused replacement.
        let is_exempt = |id, kind| {
            matches!(kind, CauseKind::Manual | CauseKind::Repair | CauseKind::Roll | CauseKind::Surplus)
                || (kind == CauseKind::Health && self.has_near_maintenance(id, truth))
        };
        let pool = pool.filter(|_| !is_exempt(id, kind));
        // Such a one may have been admitted last in this sweep.
        let may_be_later = |other| {
            self.admissions
                .get(other)
                .is_some_and(|it| self.is_recent(Some(it.at)) && is_exempt(other, it.kind))
        };
        for pool in truth.cluster.node_pools.iter().filter(|it| Some(&it.name) == pool) {
            let of_pool = out.iter().filter(|other| rulebook::node_pool(other) == Some(&pool.name));
            let out = of_pool.filter(|other| !may_be_later(&other.id)).count() + 1;
            let standing = pool.budgets.iter().filter(|it| it.schedule.is_none() && it.reasons.is_empty());
            counts.extend(standing.filter_map(|it| Some(("its NodePool's", out, it.nodes.parse().ok()?))));
        }
        for (whose, out, budget) in counts {
            self.forbid(
                Check::BudgetHasRoom
                    .unless(self.is_backed_out_of(id, Some(kind), truth), Allowance::BackingOut),
                out > budget,
                format_args!("admitted {id} as number {out} in {whose} budget of {budget}"),
            );
        }
    }
}
